"""Math functions on LLVM vectors, as IR text to paste into a kernel's module."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from tensorbackend.kernels.form import ARITHMETIC, FUNCTIONS
from tensorbackend_numpy.vector_math import (
    c_library,
    exponential,
    inverse_trigonometric,
    logarithm,
    power,
    remainder,
    trigonometric,
)
from tensorbackend_numpy.vector_math.builder import Float, Function

__all__ = ["math_function"]

# Written for speed, on any processor. They are short, and always inlined.
_FAST: dict[str, Callable[..., Float]] = {
    "exp": exponential.exp,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
}

# Written to match the C library's accuracy, which takes fused multiply-add. LLVM decides whether to inline them.
_CAREFUL: dict[str, Callable[..., Float]] = {
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "erf": exponential.erf,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "pow": power.power,
    "hypot": power.hypot,
    "rem": remainder.remainder,
    "tan": trigonometric.tan,
    "asin": inverse_trigonometric.asin,
    "acos": inverse_trigonometric.acos,
    "atan": inverse_trigonometric.atan,
    "atan2": inverse_trigonometric.atan2,
}


def math_function(name: str, dtype: str, lanes: int, fma: bool) -> tuple[str, dict[str, str]]:
    """The symbol of an internal function on `<lanes x T>`, and all the IR that it needs, by symbol.

    `name` is one of the loop form's `FUNCTIONS`, or "rem". `fma` says whether the processor has fused multiply-add.
    A symbol always has the same text, so the results of several calls can be merged. A lane's result depends neither
    on the other lanes nor on their number.
    """
    symbol, definitions = _write(name, dtype, lanes, fma)
    return symbol, dict(definitions)


@cache
def _write(name: str, dtype: str, lanes: int, fma: bool) -> tuple[str, dict[str, str]]:
    function = Function(name, (FUNCTIONS | ARITHMETIC)[name], dtype, lanes, fma)
    algorithm = (_FAST | _CAREFUL if fma else _FAST).get(name, c_library.in_every_lane)
    result = algorithm(*function.arguments)
    symbol = f"tb.{name}.{lanes}x{dtype}{'.fma' if fma else ''}"
    text = function.finish(symbol, result, "nounwind" if algorithm in _CAREFUL.values() else "alwaysinline nounwind")
    return symbol, {**function.needs, symbol: text}
