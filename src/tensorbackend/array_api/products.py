"""The products of the main namespace."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorbackend.array_api import statistics
from tensorbackend.array_api.dispatch import standard
from tensorbackend.array_api.manipulation import moveaxis
from tensorbackend.einsum.steps import contract_pairs, likely_size, tensor_of
from tensorbackend.errors import ShapeError
from tensorbackend.ops.products import MatMul
from tensorbackend.program.dtypes import DTYPES
from tensorbackend.program.sizes import product
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, implements, result, wrap
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import arranged, broadcast_to, failure, join_shapes, normal_axes, trace_for
from tensorbackend.tracing.symint import holds
from tensorbackend.tracing.trace import Value
from tensorbackend.tracing.ufuncs import common_dtype, composed, ufunc
from tensorbackend.tracing.views import reshaped, transposed

# With fewer elements than this, NumPy's own way is as good as any: copy both operands into matrices.
_WORTH_PLANNING = 1 << 13


@composed("matmul")
@standard
def matmul(x1: Array, x2: Array, /) -> Array:
    """The matrix product. Leading axes broadcast. A vector is a row on the left, and a column on the right."""
    left, right = _promoted(x1, x2)
    if not (left.ndim and right.ndim):
        raise failure(ShapeError("an operand has no axes. Use * to scale"), "matmul", left, right)
    inner = right.ndim - min(right.ndim, 2)
    _require_matching(left, [left.ndim - 1], right, [inner], "matmul")
    if right.ndim <= 2:
        # A stack times one matrix is one tall product.
        return result(_contracted(left, [left.ndim - 1], right, [0]))
    trace = trace_for(left, right)
    batch = join_shapes([left._spec.shape[:-2], right._spec.shape[:-2]], trace, "matmul")
    if batch is None:
        raise failure(ShapeError("the stacks could not be broadcast together"), "matmul", left, right)
    matrices = [left if left.ndim > 1 else arranged(left, [None, 0]), right]
    stacks = [broadcast_to(x, batch + x._spec.shape[-2:], "matmul", trace)._value for x in matrices]
    return wrap(reshaped(apply(MatMul(), *stacks), batch + left._spec.shape[-2:-1] + right._spec.shape[-1:]))


@implements("ndarray.mT")
@standard
def matrix_transpose(x: Array, /) -> Array:
    """A view with the last two axes swapped."""
    x = as_array(x)
    if x.ndim < 2:
        raise failure(ShapeError("needs a matrix or a stack of them"), "matrix_transpose", x)
    return arranged(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


@standard
def tensordot(x1: Array, x2: Array, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2) -> Array:
    """The sum of products over paired axes: two sequences of them, or so many that end `x1` and begin `x2`."""
    left, right = _promoted(x1, x2)
    pairs = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    if len(pairs) != 2:
        raise failure(ShapeError(f"axes must be a number or two sequences, not {axes}"), "tensordot", left, right)
    left_axes, right_axes = normal_axes(pairs[0], left.ndim), normal_axes(pairs[1], right.ndim)
    _require_matching(left, left_axes, right, right_axes, "tensordot")
    trace = trace_for(left, right)
    is_large = max(likely_size(product(x._spec.shape), trace) for x in (left, right)) >= _WORTH_PLANNING
    if trace is None or not is_large or left.dtype == np.float16:
        return wrap(_contracted(left, left_axes, right, right_axes))
    paired = dict(zip(right_axes, left_axes, strict=True))
    terms = range(left.ndim), [paired.get(axis, left.ndim + axis) for axis in range(right.ndim)]
    output = tuple([label for term in terms for label in term if label not in left_axes])
    tensors, extents = list(map(tensor_of, (left, right), terms)), left._spec.shape + right._spec.shape
    return contract_pairs(tensors, output, [(0, 1)], extents, trace, keeps_order=True)


@composed("vecdot")
@standard
def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """The dot products of the vectors along `axis`, with those of `x1` conjugated. The other axes broadcast."""
    left, right = (moveaxis(x, axis, -1) for x in _promoted(x1, x2))
    _require_matching(left, [left.ndim - 1], right, [right.ndim - 1], "vecdot")
    dtype = left.dtype
    if dtype == np.float16:  # NumPy rounds the sum alone.
        left = cast(left, DTYPES["float32"])
    terms = (ufunc("conjugate", left) if dtype.kind == "c" else left) * right
    return cast(statistics.sum(terms, axis=-1, dtype=terms.dtype), dtype)


def _promoted(x1: Array, x2: Array) -> tuple[Array, Array]:
    left, right = as_array(x1), as_array(x2)
    dtype = common_dtype(left, right)
    return cast(left, dtype), cast(right, dtype)


def _require_matching(
    left: Array, left_axes: Sequence[int], right: Array, right_axes: Sequence[int], name: str
) -> None:
    trace = trace_for(left, right)
    if len(left_axes) != len(right_axes) or not all(
        holds(left._spec.shape[a] == right._spec.shape[b], trace, name)
        for a, b in zip(left_axes, right_axes, strict=True)
    ):
        problem = f"sums axes {list(left_axes)} of operand 0 with {list(right_axes)} of operand 1, but they differ"
        raise failure(ShapeError(problem), name, left, right)


def _contracted(left: Array, left_axes: Sequence[int], right: Array, right_axes: Sequence[int]) -> Value:
    """One matrix product that sums over the paired axes. The result has the others of `left`, then of `right`."""

    def matrix(x: Array, rows: Sequence[int], columns: Sequence[int]) -> Value:
        shape = tuple([product(x._spec.shape[axis] for axis in axes) for axes in (rows, columns)])
        return reshaped(transposed(x._value, (*rows, *columns)), shape)

    rows = [axis for axis in range(left.ndim) if axis not in left_axes]
    columns = [axis for axis in range(right.ndim) if axis not in right_axes]
    value = apply(MatMul(), matrix(left, rows, left_axes), matrix(right, right_axes, columns))
    return reshaped(value, (*[left._spec.shape[axis] for axis in rows], *[right._spec.shape[axis] for axis in columns]))
