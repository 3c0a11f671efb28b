"""Derivatives of the first and second order, against finite differences of what NumPy computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import tensorbackend as tb
from tensorbackend.program.dtypes import DTYPES
from tensorbackend_conformance.case import compiled, described, download, interpreted, specs_like
from tensorbackend_conformance.rows import Row, as_tuple
from tensorbackend_conformance.samples import spaced

DOUBLE = ("float64", "complex128")
"""Narrower floats have too few digits for differences."""

# Differences at these steps are good to about 1e-9 and 1e-7 of the terms that they sum.
_STEP, _TOLERANCE = 1e-5, 1e-7
_SECOND_STEP, _SECOND_TOLERANCE = 1e-4, 1e-5

_WAYS = "grad", "jvp", "jvp of grad", "grad of grad"

Arrays = list[Any]


def differentiable(table: Sequence[Row], dtype: str) -> list[Row]:
    return [row for row in table if dtype in row.dtypes and row.operands and row.shift is not None and not row.error]


def check_derivatives(rows: Sequence[Row], dtype: str, context: tb.Context) -> Iterator[str]:
    # One gradient for each primitive. The other ways are made of the same rules, and take longer to compile.
    first = [row for row in rows if dtype == next(each for each in DOUBLE if each in row.dtypes)]
    to_compile = {row.op_class: row for row in reversed(first)}.values()
    for row in rows:
        try:
            yield from (f"{row}: {problem}" for problem in _faults(row, dtype, context, row in to_compile))
        except Exception as error:
            yield f"{row}: {described(error)}"


def _faults(row: Row, dtype: str, context: tb.Context, compiles: bool) -> Iterator[str]:
    operands = [(sample.tame or sample.make)(DTYPES[dtype]) for sample in row.operands]
    places = [place for place, x in enumerate(operands) if x.dtype.kind in "fc"]
    x = [operands[place] + (row.shift or 0) for place in places]

    def outputs(function: Callable[..., Any], others: Arrays, x: Arrays) -> Arrays:
        moved = dict(zip(places, x, strict=True))
        results = as_tuple(function(*[moved.get(place, other) for place, other in enumerate(others)]))
        return [y for y in (row.invariants(*results) if row.invariants else results) if _is_inexact(y)]

    numpys = partial(outputs, row.expected, operands)
    weights, u, v = _drawn(numpys(x), 10), _drawn(x, 20), _drawn(x, 30)
    if not weights:
        return

    def derivatives(others: Arrays, x: Arrays, u: Arrays, v: Arrays, weights: Arrays) -> Any:
        def loss(x: Arrays) -> Any:
            return sum(np.sum(term) for term in _terms(outputs(row.apply, others, x), weights))

        return _directional(loss, x, u, v)

    arguments = operands, x, u, v, weights
    program = tb.trace(derivatives, *map(specs_like, arguments))
    found = dict(zip(_WAYS, interpreted(program, *arguments, backend=context), strict=True))
    if compiles:
        (found["compiled grad"],) = compiled(program.prune([0]), *arguments, backend=context)

    def terms_at(along_u: float, along_v: float) -> np.ndarray:
        moved = [a + along_u * b + along_v * c for a, b, c in zip(x, u, v, strict=True)]
        return np.concatenate([np.ravel(term) for term in _terms(numpys(moved), weights)])

    h, k = _STEP, _SECOND_STEP
    slopes = (terms_at(0, h) - terms_at(0, -h)) / (2 * h)
    curvatures = (terms_at(k, k) - terms_at(k, -k) - terms_at(-k, k) + terms_at(-k, -k)) / (4 * k * k)
    for way, result in found.items():
        terms, tolerance = (curvatures, _SECOND_TOLERANCE) if " of " in way else (slopes, _TOLERANCE)
        if not abs((got := download(context, result)) - terms.sum()) <= tolerance * (1 + abs(terms).sum()) < np.inf:
            yield f"{way} gave {got} along a direction, but finite differences give {terms.sum()}"


def _directional(loss: Callable[[Arrays], Any], x: Arrays, u: Arrays, v: Arrays) -> tuple[Any, ...]:
    """The derivative along `v`, and that one's along `u`, in each of the `_WAYS`."""

    def by_jvp(x: Arrays) -> Any:
        return tb.jvp(loss, (x,), (v,))[1]

    def by_grad(x: Arrays) -> Any:
        return _inner(tb.grad(loss)(x), v)

    first, second = tb.jvp(by_grad, (x,), (u,))
    return first, by_jvp(x), second, _inner(tb.grad(by_grad)(x), u)


def _is_inexact(y: Any) -> bool:
    return type(y) is not bool and y.dtype.kind in "fc"


def _drawn(like: Arrays, seed: int) -> Arrays:
    return [spaced(x.dtype, x.shape, seed + place) for place, x in enumerate(like)]


def _terms(outputs: Arrays, weights: Arrays) -> Arrays:
    """Of a loss that is curved, so that even a linear op's rule is differentiated with a cotangent that moves."""
    weighted = [np.real(y * weight) for y, weight in zip(outputs, weights, strict=True)]
    return [term + term * term for term in weighted]


def _inner(first: Arrays, second: Arrays) -> Any:
    return sum(np.sum(np.real(np.conj(x) * y)) for x, y in zip(first, second, strict=True))
