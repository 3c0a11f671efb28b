"""Generated kernels against exact values: each real function over its whole range, and long sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import mpmath
import numpy as np

import tensorbackend as tb
from tensorbackend.ops.elementwise import UFUNCS, Special
from tensorbackend.program.dtypes import DTYPES
from tensorbackend_conformance.case import Lacks, compiled, download, specs_like
from tensorbackend_conformance.samples import any_bits

LIMIT = 4
"""In units in the last place."""
_COUNT = 301
"""Of arguments from each spread."""


class Function(NamedTuple):
    exact: Callable[..., Any]
    low: float = -math.inf
    high: float = math.inf
    """The domain, without its ends."""
    arity: int = 1


FUNCTIONS = {
    "exp": Function(mpmath.exp, -1e4, 1e4),
    "exp2": Function(lambda x: 2**x, -1e4, 1e4),
    "expm1": Function(mpmath.expm1, -1e4, 1e4),
    "log": Function(mpmath.log, 0),
    "log2": Function(lambda x: mpmath.log(x, 2), 0),
    "log10": Function(mpmath.log10, 0),
    "log1p": Function(mpmath.log1p, -1),
    "sin": Function(mpmath.sin),
    "cos": Function(mpmath.cos),
    "tan": Function(mpmath.tan),
    "sinh": Function(mpmath.sinh, -1e4, 1e4),
    "cosh": Function(mpmath.cosh, -1e4, 1e4),
    "tanh": Function(mpmath.tanh),
    "arcsin": Function(mpmath.asin, -1, 1),
    "arccos": Function(mpmath.acos, -1, 1),
    "arctan": Function(mpmath.atan),
    "arcsinh": Function(mpmath.asinh),
    "arccosh": Function(mpmath.acosh, 1),
    "arctanh": Function(mpmath.atanh, -1, 1),
    "cbrt": Function(lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x))),
    "erf": Function(mpmath.erf),
    "power": Function(mpmath.power, 0, arity=2),
    "hypot": Function(mpmath.hypot, arity=2),
    "arctan2": Function(mpmath.atan2, arity=2),
}


def check_functions(dtype: str, context: tb.Context) -> Iterator[str]:
    _require_kernels(context)
    ops = [UFUNCS.get(name) or Special(name) for name in FUNCTIONS]
    arguments = [_arguments(name, dtype) for name in FUNCTIONS]
    program = tb.trace(lambda *each: [op(*xs) for op, xs in zip(ops, each, strict=True)], *map(specs_like, arguments))
    for name, given, result in zip(FUNCTIONS, arguments, compiled(program, *arguments, backend=context), strict=True):
        errors = _errors(download(context, result), _exact(name, dtype), dtype)
        worst = int(np.argmax(errors))
        if errors[worst] > LIMIT:
            yield f"{name}({', '.join(str(x[worst]) for x in given)}) is {errors[worst]:.3g} ULP from the exact value"


def check_sums(dtype: str, context: tb.Context) -> Iterator[str]:
    """Adding one by one would be off by hundreds of units here."""
    _require_kernels(context)
    x = np.random.default_rng(0).choice(np.array([0.1, 0.7], dtype), (1_000_003,))
    total = download(context, compiled(tb.trace(np.sum, *specs_like([x])), x, backend=context))
    if (error := _errors(total[None], [mpmath.mpf(math.fsum(x.tolist()))], dtype)[0]) > LIMIT:
        yield f"a sum of {len(x)} positive numbers is {error:.3g} ULP from the exact value"


def _require_kernels(context: tb.Context) -> None:
    if context._engine is None:
        raise Lacks("the backend has no generated kernels")


@cache
def _arguments(name: str, dtype: str) -> list[np.ndarray]:
    function, info, random = FUNCTIONS[name], np.finfo(dtype), np.random.default_rng(0)
    x = _spread(dtype)
    inside = (x > function.low) & (x < function.high)
    x = np.where(inside, x, random.choice(x[inside], len(x)))
    if function.arity == 1:
        return [x]
    if name == "power":
        # Exponents that spread the results over all floats.
        exponents = random.uniform(info.minexp - info.nmant, info.maxexp + 1, len(x)) / np.log2(np.where(x == 1, 2, x))
        return [x, exponents.astype(dtype)]
    alike = (x * random.uniform(-1, 1, len(x))).astype(dtype)
    return [x, np.where((random.random(len(x)) < 0.5) & (alike != 0), alike, random.permutation(x))]


def _spread(dtype: str) -> np.ndarray:
    """Finite floats other than 0: any bits, the ranges in which formulas change, and where reductions cancel."""
    info, random = np.finfo(dtype), np.random.default_rng(1)

    def signed_sizes(low: float, high: float) -> np.ndarray:
        return random.choice([-1, 1], _COUNT) * 2 ** random.uniform(low, high, _COUNT)

    spreads = [
        any_bits(DTYPES[dtype], (_COUNT,)),
        *(random.uniform(-limit, limit, _COUNT) for limit in (1, 5, 1.2 * info.maxexp)),
        signed_sizes(-info.nmant - 2, 40),
        signed_sizes(info.minexp - info.nmant, info.minexp),
        np.sign(signed_sizes(0, 1)) + signed_sizes(-info.nmant, 0),
        np.round(signed_sizes(0, 40)) * (math.pi / 2),
    ]
    x = np.concatenate(spreads, dtype=dtype)
    return x[np.isfinite(x) & (x != 0)]


@cache
def _exact(name: str, dtype: str) -> list[Any]:
    with mpmath.workprec(100):
        points = zip(*(x.tolist() for x in _arguments(name, dtype)), strict=True)
        return [FUNCTIONS[name].exact(*map(mpmath.mpf, point)) for point in points]


def _errors(results: np.ndarray, exact_values: list[Any], dtype: str) -> list[float]:
    info = np.finfo(dtype)
    beyond = mpmath.ldexp(1, info.maxexp)

    def error(result: float, exact: Any) -> float:
        if math.isnan(result):
            return math.inf
        # An infinity counts as the next float after the greatest.
        got, exact = (mpmath.mpf(x) if abs(x) < beyond else mpmath.sign(x) * beyond for x in (result, exact))
        exponent = max(mpmath.frexp(exact)[1] - 1, info.minexp) if exact else info.minexp
        return float(mpmath.ldexp(abs(got - exact), info.nmant - exponent))

    with mpmath.workprec(100):
        return [error(*pair) for pair in zip(results.tolist(), exact_values, strict=True)]
