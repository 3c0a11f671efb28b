"""Generated kernels against exact values: each real function over its whole range, and long sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import mpmath
import numpy as np

import tensorbackend as tb
from tensorbackend.ops.elementwise import UFUNCS, Special
from tensorbackend.program.dtypes import DTYPES
from tensorbackend_conformance.case import compiled, download, require_kernels, specs_like
from tensorbackend_conformance.samples import any_bits

LIMIT = 4
"""In units in the last place."""
_COUNT = 401
"""Of arguments from each spread."""


class Function(NamedTuple):
    exact: Callable[..., Any]
    low: float = -math.inf
    high: float = math.inf
    """The domain, without its ends."""
    takes: tuple[int, ...] = (0,)
    """Which of `_arguments`."""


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
    "power": Function(mpmath.power, 0, takes=(0, 2)),
    "hypot": Function(mpmath.hypot, takes=(0, 1)),
    "arctan2": Function(mpmath.atan2, takes=(0, 1)),
}


def check_functions(dtype: str, context: tb.Context) -> Iterator[str]:
    require_kernels(context)
    calls = [(UFUNCS.get(name) or Special(name), function.takes) for name, function in FUNCTIONS.items()]
    arguments = _arguments(dtype)
    program = tb.trace(lambda *xs: [op(*[xs[i] for i in takes]) for op, takes in calls], *specs_like(arguments))
    for (name, function), result in zip(FUNCTIONS.items(), compiled(program, *arguments, backend=context), strict=True):
        inside, exact = _exact_values(function, dtype)
        errors = _errors(dtype, download(context, result)[inside], exact)
        if (worst := errors.max()) > LIMIT:
            point = ", ".join(str(arguments[i][inside][errors.argmax()].item()) for i in function.takes)
            yield f"{name}({point}) is {worst:.3g} ULP from the exact value"


def check_sums(dtype: str, context: tb.Context) -> Iterator[str]:
    """Adding one by one would be off by hundreds of units here."""
    require_kernels(context)
    x = np.random.default_rng(0).choice(np.array([0.1, 0.7], dtype), (1_000_003,))
    total = download(context, compiled(tb.trace(np.sum, *specs_like([x])), x, backend=context))
    if (error := _errors(dtype, total[None], _in_units(dtype, [math.fsum(x.tolist())]))[0]) > LIMIT:
        yield f"a sum of {len(x)} positive numbers is {error:.3g} ULP from the exact value"


def _arguments(dtype: str) -> list[np.ndarray]:
    """Every function's first operand, a partner for it, and exponents that spread its powers over all floats."""
    info, random, x = np.finfo(dtype), np.random.default_rng(0), _spread(dtype)
    alike = (x * random.uniform(-1, 1, len(x))).astype(dtype)
    partner = np.where((random.random(len(x)) < 0.5) & (alike != 0), alike, random.permutation(x))
    powers_of_two = random.uniform(info.minexp - info.nmant, info.maxexp + 1, len(x))
    return [x, partner, (powers_of_two / np.log2(np.where(abs(x) == 1, 2, abs(x)))).astype(dtype)]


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
def _exact_values(function: Function, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Which arguments lie in the domain, and the values there, `_in_units`."""
    arguments = _arguments(dtype)
    inside = (arguments[0] > function.low) & (arguments[0] < function.high)
    points = zip(*(arguments[i][inside].tolist() for i in function.takes), strict=True)
    with mpmath.workprec(100):
        return inside, _in_units(dtype, [function.exact(*map(mpmath.mpf, point)) for point in points])


def _in_units(dtype: str, values: Iterable[Any]) -> np.ndarray:
    """Three rows: the power of two that makes a value's last place 1, and the value so scaled, as a sum of two."""
    info, columns = np.finfo(dtype), []
    beyond = mpmath.ldexp(1, info.maxexp)
    for value in values:
        exact = value if abs(value) < beyond else mpmath.sign(value) * beyond
        shift = info.nmant - (max(mpmath.frexp(exact)[1] - 1, info.minexp) if exact else info.minexp)
        high = float(scaled := mpmath.ldexp(exact, shift))
        columns.append((shift, high, float(scaled - high)))
    return np.array(columns).T


def _errors(dtype: str, results: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """In units in the last place. An infinity counts as the float that would follow the greatest."""
    shift, high, low = exact
    beyond = np.isinf(results)
    got = np.where(beyond, np.sign(results), results).astype(np.float64)
    errors = abs(np.ldexp(got, (shift + beyond * np.finfo(dtype).maxexp).astype(np.int32)) - high - low)
    return np.where(np.isnan(results), np.inf, errors)
