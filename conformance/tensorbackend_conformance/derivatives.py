"""Derivatives of the first and second order, against finite differences of what NumPy computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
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
    arguments = operands, x, u, v, weights = _arguments(row, dtype)
    if not weights:
        return
    program = derivatives_of(row, dtype)
    found = dict(zip(_WAYS, interpreted(program, *arguments, backend=context), strict=True))
    if compiles:
        (found["compiled grad"],) = compiled(program.prune([0]), *arguments, backend=context)

    def terms_at(along_u: float, along_v: float) -> np.ndarray:
        moved = [a + along_u * b + along_v * c for a, b, c in zip(x, u, v, strict=True)]
        return np.concatenate(
            [np.ravel(term) for term in _terms(_outputs(row, row.expected, operands, moved), weights)]
        )

    h, k = _STEP, _SECOND_STEP
    slopes = (terms_at(0, h) - terms_at(0, -h)) / (2 * h)
    curvatures = (terms_at(k, k) - terms_at(k, -k) - terms_at(-k, k) + terms_at(-k, -k)) / (4 * k * k)
    for way, result in found.items():
        terms, tolerance = (curvatures, _SECOND_TOLERANCE) if " of " in way else (slopes, _TOLERANCE)
        if not abs((got := download(context, result)) - terms.sum()) <= tolerance * (1 + abs(terms).sum()) < np.inf:
            yield f"{way} gave {got} along a direction, but finite differences give {terms.sum()}"


def _arguments(row: Row, dtype: str) -> tuple[Arrays, Arrays, Arrays, Arrays, Arrays]:
    """The operands, the point that stands for the inexact ones, two directions, and a weight for each output."""
    operands = [(sample.tame or sample.make)(DTYPES[dtype]) for sample in row.operands]
    x = [operand + (row.shift or 0) for operand in operands if _is_inexact(operand)]
    return operands, x, _drawn(x, 20), _drawn(x, 30), _drawn(_outputs(row, row.expected, operands, x), 10)


def derivatives_of(row: Row, dtype: str) -> tb.Program:
    """Takes the `_arguments`, and gives a derivative for each of the `_WAYS`."""

    def derivatives(operands: Arrays, x: Arrays, u: Arrays, v: Arrays, weights: Arrays) -> Any:
        def loss(x: Arrays) -> Any:
            return sum(np.sum(term) for term in _terms(_outputs(row, row.apply, operands, x), weights))

        return _directional(loss, x, u, v)

    return tb.trace(derivatives, *map(specs_like, _arguments(row, dtype)))


def _outputs(row: Row, function: Callable[..., Any], operands: Arrays, x: Arrays) -> Arrays:
    """Those that have a derivative, with `x` in the place of the inexact operands."""
    moved = dict(zip([place for place, operand in enumerate(operands) if _is_inexact(operand)], x, strict=True))
    results = as_tuple(function(*[moved.get(place, operand) for place, operand in enumerate(operands)]))
    return [y for y in (row.invariants(*results) if row.invariants else results) if _is_inexact(y)]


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
