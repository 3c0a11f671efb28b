"""The part of the kernels' vocabulary that StableHLO lacks, in terms of the rest."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from tensorbackend.kernels.scalars import Scalar
from tensorbackend.ops.elementwise.scalar_math import copysign, is_infinite, is_nan, width

_LN2 = math.log(2)
_HUGE = 2.0**28
"""Beside its square, 1 is lost in either precision."""
_ERFC_CENTRE = 3.75


def _copysign(size: Scalar, sign: Scalar) -> Scalar:
    bits = f"int{width(size)}"
    return (abs(size).bitcast(bits) | (sign.bitcast(bits) & int(np.iinfo(bits).min))).bitcast(size.dtype)


def _logarithm(base: float) -> Callable[[Scalar], Scalar]:
    def logarithm(x: Scalar) -> Scalar:
        # Code takes the floor of these, so a power of the base must give a whole number.
        rough = x.call("log") * (1 / math.log(base))
        whole = rough.call("rint")
        return x.constant(base).call("pow", whole).eq(x).select(whole, rough)

    return logarithm


def _cathetus(x: Scalar) -> Scalar:
    return ((1 - x) * (1 + x)).call("sqrt")


def _half_exp(size: Scalar) -> Scalar:
    """It overflows no sooner than its result."""
    root = (size * 0.5).call("exp")
    # XLA would turn a product of two exponentials into one.
    return (root * 0.5) * abs(root)


def _sinh(x: Scalar) -> Scalar:
    grown = abs(x).call("expm1")
    return copysign((abs(x) < 20).select((grown + grown / (grown + 1)) * 0.5, _half_exp(abs(x))), x)


def _cosh(x: Scalar) -> Scalar:
    return (abs(x) < 20).select((x.call("exp") + (-x).call("exp")) * 0.5, _half_exp(abs(x)))


def _asinh(x: Scalar) -> Scalar:
    size, square = abs(x), x * x
    near = (size + square / (1 + (1 + square).call("sqrt"))).call("log1p")
    return copysign((size < _HUGE).select(near, size.call("log") + _LN2), x)


def _acosh(x: Scalar) -> Scalar:
    excess = x - 1
    return (x < _HUGE).select((excess + excess.call("sqrt") * (x + 1).call("sqrt")).call("log1p"), x.call("log") + _LN2)


def _atanh(x: Scalar) -> Scalar:
    size = abs(x)
    return copysign(((size + size) / (1 - size)).call("log1p") * 0.5, x)


def _hypot(x: Scalar, y: Scalar) -> Scalar:
    is_less = abs(x) < abs(y)
    small, large = abs(is_less.select(x, y)), abs(is_less.select(y, x))
    ratio = small / large
    finite = small.eq(0).select(large, large * (1 + ratio * ratio).call("sqrt"))
    return (is_infinite(x) | is_infinite(y)).select(math.inf, finite)


def _erf(x: Scalar) -> Scalar:
    square, series = x * x, x.constant(0)
    for n in reversed(range(13)):
        series = series * square + (-1) ** n * 2 / (math.sqrt(math.pi) * math.factorial(n) * (2 * n + 1))
    return (abs(x) < 0.5).select(series * x, copysign(1 - _erfc(abs(x)), x))


def _erfc(x: Scalar) -> Scalar:
    size = (abs(x) < 30).select(abs(x), 30)
    twice = 2 * (size - _ERFC_CENTRE) / (size + _ERFC_CENTRE)
    first, *others = _erfc_series()
    newer = older = x.constant(0)
    for coefficient in reversed(others):
        newer, older = twice * newer - older + coefficient, newer
    scaled = (twice * newer * 0.5 - older + first) / (1 + 2 * size)
    # The square of the leading bits is exact. Rounding the whole square would cost as many digits as it has.
    head = (size * 64).call("floor") * (1 / 64)
    tail = scaled * ((head - size) * (head + size)).call("exp") * (-head * head).call("exp")
    return is_nan(x).select(x, (x < 0).select(2 - tail, tail))


@cache
def _erfc_series() -> list[float]:
    """Chebyshev coefficients of `(1 + 2x) exp(x²) erfc(x)`, which is smooth once all `x >= 0` are mapped to -1...1."""
    from scipy.fft import dct
    from scipy.special import erfcx

    count = 256  # Far more points than terms, so that their rounding averages out.
    points = np.cos(np.pi * (np.arange(count) + 0.5) / count)
    x = _ERFC_CENTRE * (1 + points) / (1 - points)
    first, *others = (dct((1 + 2 * x) * erfcx(x))[:25] / count).tolist()
    return [first / 2, *others]


COMPOSED: dict[str, Callable[..., Scalar]] = {
    "fma": lambda x, y, z: x * y + z,
    "copysign": _copysign,
    "trunc": lambda x: (x < 0).select(x.call("ceil"), x.call("floor")),
    "exp2": lambda x: x.constant(2).call("pow", x),
    "log1p": lambda x: (abs(x) < 0.25).select(x.call("log1p_near_zero"), (1 + x).call("log")),  # XLA's loses digits.
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "asin": lambda x: x.call("atan2", _cathetus(x)),
    "acos": lambda x: _cathetus(x).call("atan2", x),
    "atan": lambda x: x.call("atan2", 1),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "hypot": _hypot,
    "erf": _erf,
    "erfc": _erfc,
}
