"""fmod, exactly."""

from __future__ import annotations

from tensorbackend_numpy.vector_math import c_library
from tensorbackend_numpy.vector_math.builder import Float


def remainder(x: Float, y: Float) -> Float:
    """While whole quotients are exact, the rounded one is right or one too large, and either leaves an exact rest."""
    size, divisor = abs(x), abs(y)
    whole = (size / divisor).apply("trunc")
    rest = (-whole).apply("fma", divisor, size)
    rest = (rest < 0).select(rest + divisor, rest)
    is_usual = (whole < 2.0**x.format.fraction_bits) & rest.equals(rest)
    return c_library.unless(~is_usual, rest.apply("copysign", x))
