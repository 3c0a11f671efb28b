"""Views that no slice gives: diagonals, sliding windows, and the same bytes as another dtype."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.errors import ArgumentError, ShapeError
from tensorbackend.numpy_api.arguments import array_of, dtype_of, kind_kept
from tensorbackend.ops.elementwise import Cast, Imag, MakeComplex, Real
from tensorbackend.ops.indexing import Gather
from tensorbackend.ops.views import Concatenate, Slice
from tensorbackend.program.dtypes import BOOL, DType, real_of
from tensorbackend.program.sizes import Extent, Shape, Symbol, evaluate
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array, iota
from tensorbackend.tracing.diagonals import diagonal_view
from tensorbackend.tracing.layout import arranged, failure, normal_axis, trace_for
from tensorbackend.tracing.symint import holds, shape_of
from tensorbackend.tracing.trace import Value, refuse
from tensorbackend.tracing.views import ViewStep, reshaped, transposed


@dataclass(frozen=True)
class Sliding(ViewStep):
    """Each run of `width` elements along the first axis, as a new last axis. It is read-only."""

    width: Extent

    def read(self, base: Value) -> Value:
        index = iota(base.spec.shape[0] - self.width + 1, base.trace)[:, None] + iota(self.width, base.trace)
        return transposed(apply(Gather(), base, index._value), (0, *range(2, base.spec.ndim + 1), 1))

    def strides_from(self, strides: Shape) -> Shape:
        return (*strides, strides[0])

    def of_array(self, base: Any, sizes: dict[Symbol, int]) -> Any:
        return np.lib.stride_tricks.sliding_window_view(base, evaluate(self.width, sizes), 0)


@dataclass(frozen=True)
class Reinterpreted(ViewStep):
    """Integers with the other signedness, or complex numbers as pairs of reals along the last axis, or the reverse."""

    source: DType
    target: DType

    def read(self, base: Value) -> Value:
        if self.source.itemsize == self.target.itemsize:
            return apply(Cast(self.target), base)
        *outer, length = base.spec.shape
        if self.source.kind == "c":
            parts = [reshaped(apply(part, base), (*outer, length, 1)) for part in (Real(), Imag())]
            return reshaped(apply(Concatenate(base.spec.ndim), *parts), (*outer, 2 * length))
        starts, steps, shape = (0,) * len(outer), (*[1] * len(outer), 2), (*outer, length // 2)
        return apply(MakeComplex(), *[apply(Slice((*starts, first), steps, shape), base) for first in (0, 1)])

    def write(self, base: Value, new: Value) -> Value:
        return Reinterpreted(self.target, self.source).read(new)

    def strides_from(self, strides: Shape) -> Shape:
        if self.source.itemsize == self.target.itemsize:
            return strides
        return (*[2 * stride if self.source.kind == "c" else stride // 2 for stride in strides[:-1]], 1)

    def of_array(self, base: Any, sizes: dict[Symbol, int]) -> Any:
        return base.view(self.target)


@implements("diagonal")
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Array:
    return diagonal_view(array_of(a), offset, axis1, axis2, writeable=False)


@implements("lib.stride_tricks.sliding_window_view")
def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Array:
    if writeable:
        raise refuse("sliding windows that can be written to are not supported")
    x, widths = array_of(x), shape_of(window_shape)
    axes = [normal_axis(a, x.ndim) for a in (range(x.ndim) if axis is None else np.atleast_1d(axis))]
    if len(axes) != len(widths):
        raise failure(ShapeError(f"{len(widths)} window lengths do not fit {len(axes)} axes"), "sliding windows", x)
    for moving, width in zip(axes, widths, strict=True):
        x = arranged(x, [moving, *range(moving), *range(moving + 1, x.ndim)])
        length, *rest = x._spec.shape
        if not (holds(width >= 0, trace_for(x)) and holds(width <= length, trace_for(x))):
            raise failure(ShapeError("a window cannot be negative, or larger than the array"), "sliding windows", x)
        x = x._viewed(Sliding(width), Spec(x.dtype, (length - width + 1, *rest, width)), writeable=False)
        x = arranged(x, [*range(1, moving + 1), 0, *range(moving + 1, x.ndim)])
    return x


@implements("ndarray.view")
def view(x: Array, /, dtype: Any = None, type: Any = None) -> Array:
    dtype, type = (None, dtype) if dtype is np.ndarray else (dtype, type)
    if type not in (None, np.ndarray):
        raise refuse(f"a view of type {type} is not supported")
    x, target = as_array(x), x.dtype if dtype is None else dtype_of(dtype)
    if target == x.dtype:
        return kind_kept(arranged(x, range(x.ndim)), x)
    step, shape = Reinterpreted(x.dtype, target), x._spec.shape
    if x.dtype.kind in "biu" and target.kind in "iu" and x.itemsize == target.itemsize:
        new = x._viewed(step, Spec(target, shape))
        if x.dtype == BOOL:
            new._storage.unwritable = "is seen both as bools and as integers"
        return kind_kept(new, x)
    if real_of(x.dtype) != real_of(target):
        raise refuse(f"a view of {x.dtype} as {target} is not supported")
    trace = trace_for(x)
    if not x.ndim or not (x._strides()[-1] == 1 or holds(shape[-1] <= 1, trace)):
        raise failure(
            ArgumentError("to change to a dtype of another size, the last axis must be contiguous"), "view", x
        )
    if target.kind == "c" and not holds(shape[-1] % 2 == 0, trace):
        raise failure(ArgumentError("the last axis must hold a whole number of complex elements"), "view", x)
    return x._viewed(step, Spec(target, (*shape[:-1], shape[-1] // 2 if target.kind == "c" else 2 * shape[-1])))
