"""A contraction computed a slice at a time, to fit a memory limit: here, on an executor, or as a traced loop."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorbackend.control import scan
from tensorbackend.einsum.equation import Equation, Label
from tensorbackend.einsum.operands import contract
from tensorbackend.einsum.paths import choose_pairs
from tensorbackend.einsum.slicing import Labels, Slicing, cut_to_fit
from tensorbackend.einsum_api.batches import contract_slice, run_slices
from tensorbackend.einsum_api.workers import require_executor
from tensorbackend.errors import ArgumentError, DTypeError
from tensorbackend.frontend import traced_call
from tensorbackend.program.dtypes import DType
from tensorbackend.runtime.context import choose_context
from tensorbackend.tracing.apply import eager
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.convert import as_array, cast, filled, iota
from tensorbackend.tracing.layout import arranged, copy, memory_order, reshape, trace_for
from tensorbackend.tracing.trace import refuse


def contract_in_slices(
    equation: Equation, operands: Sequence[Array], dtype: DType, optimize: Any, memory_limit: Any, executor: Any
) -> Array:
    """The contraction in `dtype`, with no intermediate of more than `memory_limit` bytes."""
    limit = _bytes(memory_limit)
    is_traced = trace_for(*operands) is not None
    if executor is not None:
        require_executor(executor)
        if is_traced:
            raise refuse(
                "einsum cannot use an executor inside jit, trace or a derivative: a program runs in one process. "
                "Call it outside them, or leave the executor out"
            )
    orders = [memory_order(x) for x in operands]
    lying = [arranged(x, order) for x, order in zip(operands, orders, strict=True)]
    terms = tuple(tuple(term[axis] for axis in order) for term, order in zip(equation.terms, orders, strict=True))
    whole = _uncut(Equation(terms, equation.output), [tuple(map(int, x.shape)) for x in lying], optimize)
    if whole is None:
        return contract(equation, [cast(x, dtype) for x in operands], optimize)
    # A long sum of float16 stops growing.
    working = np.dtype(np.float32) if dtype == np.float16 else dtype
    slicing = whole if limit is None else cut_to_fit(whole, limit, working.itemsize)
    if is_traced:
        return cast(traced_call(lambda _, *xs: _looped(slicing, xs, working), *lying), dtype)
    arrays = [x._concrete() for x in lying]
    context = choose_context([x._concrete() for x in lying if x._storage.value.varies])
    return cast(wrap(eager(run_slices(slicing, arrays, working, context, executor), context)), dtype)


def _bytes(memory_limit: Any) -> int | None:
    if memory_limit is None or (isinstance(memory_limit, float) and memory_limit == np.inf):
        return None
    if isinstance(memory_limit, bool) or not isinstance(memory_limit, int | float | np.integer | np.floating):
        raise DTypeError(f"einsum's memory_limit is a number of bytes, not {memory_limit!r}")
    if not memory_limit > 0:
        raise ArgumentError(f"einsum's memory_limit must be a positive number of bytes, not {memory_limit}")
    return int(memory_limit)


def _uncut(equation: Equation, shapes: Sequence[tuple[int, ...]], optimize: Any) -> Slicing | None:
    """None if there is nothing to compute or the sizes do not fit, both of which `contract` answers at once."""
    sizes: dict[Label, int] = {}
    for term, shape in zip(equation.terms, shapes, strict=True):
        own: dict[Label, int] = {}
        for label, length in zip(term, shape, strict=True):
            known = sizes.get(label, 1)
            if not length or own.setdefault(label, length) != length or (known != length and 1 not in (known, length)):
                return None
            sizes[label] = max(known, length)
    numbers = {label: number for number, label in enumerate(sizes)}
    # The axes that broadcast share one more label, of size 1.
    terms = tuple(
        tuple(
            numbers[label] if length == sizes[label] else len(sizes) for label, length in zip(term, shape, strict=True)
        )
        for term, shape in zip(equation.terms, shapes, strict=True)
    )
    output, lengths = tuple(numbers[label] for label in equation.output), (*sizes.values(), 1)
    network = Equation(tuple(tuple(dict.fromkeys(term)) for term in terms), output)
    used = {label: lengths[label] for term in terms for label in term}
    return Slicing(terms, output, lengths, tuple(choose_pairs(network, used, optimize)))


def _looped(slicing: Slicing, operands: Sequence[Array], dtype: DType) -> Array:
    """A loop over the blocks of the result, around a loop over the slices that add up to each."""
    if not slicing.cuts:
        return copy(contract_slice(slicing, dtype, *operands))
    stacks = [_stacked(slicing, x, term) for x, term in zip(operands, slicing.terms, strict=True)]
    shape = tuple(slicing.widths[label] for label in slicing.output)

    def one(number: Array) -> Array:
        parts = slicing.parts_of(number)
        pieces = [stack[(*(parts[label] for label in cut), ...)] for stack, cut in stacks]
        return contract_slice(slicing, dtype, *pieces)

    def block(number: Any) -> Array:
        numbers = number * slicing.per_block + iota(slicing.per_block)
        return scan(
            lambda total, number: (total + one(number), None), filled(shape, as_array(0, dtype)._value), numbers
        )[0]

    if slicing.per_block == slicing.count:
        return block(0)
    body = one if slicing.per_block == 1 else block
    blocks = scan(lambda _, number: (None, body(number)), None, iota(slicing.count // slicing.per_block))[1]
    axes = _split_axes(slicing, slicing.output)
    parts_first = sorted(axes, key=operator.itemgetter(0))
    blocks = reshape(blocks, tuple(length for _, _, length in parts_first))
    joined = arranged(blocks, list(map(parts_first.index, axes)))
    return reshape(joined, tuple(slicing.sizes[label] for label in slicing.output))


def _stacked(slicing: Slicing, x: Array, term: Labels) -> tuple[Array, list[int]]:
    """`x` with a leading axis for the parts of each axis that is cut, and the labels of those."""
    axes = _split_axes(slicing, term)
    parts_first = sorted(axes, key=operator.itemgetter(0))
    stack = arranged(reshape(x, tuple(length for _, _, length in axes)), list(map(axes.index, parts_first)))
    return stack, [term[axis] for is_within, axis, _ in axes if not is_within]


def _split_axes(slicing: Slicing, labels: Labels) -> list[tuple[bool, int, int]]:
    """Each axis that is cut as two. For each: whether it runs within a slice, the axis it came from, its length."""
    parts, axes = dict(slicing.cuts), []
    for axis, label in enumerate(labels):
        if label in parts:
            axes.append((False, axis, parts[label]))
        axes.append((True, axis, slicing.widths[label]))
    return axes
