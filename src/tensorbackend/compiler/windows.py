"""Writes a correlation as ops that fuse into one kernel: a gather of windows, a product and a sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorbackend.ops.creation import Constant, Iota
from tensorbackend.ops.elementwise import UFUNCS, Where
from tensorbackend.ops.filters import Correlate
from tensorbackend.ops.indexing import Gather
from tensorbackend.ops.reductions import Sum
from tensorbackend.ops.views import Broadcast, Reshape
from tensorbackend.program.dtypes import BOOL, INT64
from tensorbackend.program.op import Op
from tensorbackend.program.program import Node
from tensorbackend.program.spec import Spec


def sliding_sum(node: Node, specs: Sequence[Spec], add: Callable[[Op, tuple[int, ...], Spec], int]) -> int:
    """The value of a `Correlate`. `add` makes a node, and its spec then appears in `specs`."""
    op, (x, weights), result = node.op, node.operands, specs[node.results[0]]
    assert isinstance(op, Correlate)
    widths = specs[weights].shape
    sliding = [axis for axis in range(op.stack, result.ndim) if widths[axis] != 1]
    terms = Spec(result.dtype, (*result.shape, *[widths[axis] for axis in sliding]))
    inner = dict(zip(sliding, range(result.ndim, terms.ndim), strict=True))

    def spread(value: int, *axes: int) -> int:
        """`value` along those axes of the terms, repeated along the others."""
        dtype = specs[value].dtype
        shape = tuple([extent if axis in axes else 1 for axis, extent in enumerate(terms.shape)])
        return add(
            Broadcast(terms.shape), (add(Reshape(shape), (value,), Spec(dtype, shape)),), Spec(dtype, terms.shape)
        )

    def counter(axis: int) -> int:
        return spread(add(Iota(terms.shape[axis]), (), Spec(INT64, (terms.shape[axis],))), axis)

    def number(value: float) -> int:
        return spread(add(Constant(result.dtype.type(value)), (), Spec(result.dtype)))

    positions = [counter(axis) for axis in range(result.ndim)]
    for axis in sliding:
        positions[axis] = add(UFUNCS["add"], (positions[axis], counter(inner[axis])), Spec(INT64, terms.shape))
    factors = spread(weights, *range(op.stack), *inner.values())
    products = add(UFUNCS["multiply"], (add(Gather(), (x, *positions), terms), factors), terms)
    if op.negligible is not None:
        sizes = add(UFUNCS["absolute"], (factors,), terms)
        is_left_out = add(UFUNCS["less_equal"], (sizes, number(op.negligible)), Spec(BOOL, terms.shape))
        products = add(Where(), (is_left_out, number(0), products), terms)
    return add(Sum(tuple(inner.values())), (products,), result) if sliding else products
