"""NumPy's rules around the elementwise and reducing primitives: promotion, broadcasting and memory order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from tensorbackend.errors import DTypeError, ShapeError
from tensorbackend.ops.elementwise import UFUNCS, Where
from tensorbackend.ops.reductions import Reduce
from tensorbackend.program.dtypes import BOOL, INT64, DType, as_dtype
from tensorbackend.program.op import Op
from tensorbackend.program.sizes import Shape
from tensorbackend.tracing.apply import apply, unshared
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.convert import PYTHON_NUMBERS, as_array, cast
from tensorbackend.tracing.layout import (
    broadcast_shape,
    broadcast_to,
    failure,
    in_order,
    laid_out,
    memory_order,
    trace_for,
    with_kept_axes,
)
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import Trace, Value, refuse

_Function = TypeVar("_Function", bound=Callable[..., Any])

COMPOSED: dict[str, Callable[..., Any]] = {}
"""Ufuncs that are more than one primitive, by name. They take the operands as the user gave them."""

_WEAK: dict[str, type] = {"f": float, "c": complex}
_COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})


def composed(*names: str) -> Callable[[_Function], _Function]:
    """Register a function to use for those ufuncs. It can reach a primitive of the same name by `primitive_ufunc`."""

    def register(function: _Function) -> _Function:
        COMPOSED.update(dict.fromkeys(names, function))
        return function

    return register


def ufunc(name: str, *operands: Any) -> Any:
    """What the ufunc of that name gives for arrays, numbers or nested lists."""
    return COMPOSED[name](*operands) if name in COMPOSED else primitive_ufunc(name, *operands)


def primitive_ufunc(name: str, *operands: Any) -> Any:
    if name not in UFUNCS:
        raise refuse(f"the ufunc {name} is not supported")
    return elementwise(UFUNCS[name], *promoted(getattr(np, name), *operands), name=name)


def promoted(function: np.ufunc, *operands: Any) -> list[Array]:
    """The operands at the dtypes of the loop that NumPy would pick."""
    operands = tuple([x if weak_type(x) else as_array(x) for x in operands])
    if function.__name__ in _COMPARISONS:
        operands = _comparable(*operands)
    if all(weak_type(x) for x in operands):
        operands = tuple([as_array(x) if type(x) is not int or abs(x) < 2**63 else x for x in operands])
    try:
        dtypes = _loop(function, *[weak_type(x) or x.dtype for x in operands])
    except TypeError as error:
        raise failure(DTypeError(str(error)), function.__name__, *map(as_array, operands)) from None
    return [as_array(x, dtype) for x, dtype in zip(operands, dtypes, strict=False)]


@cache
def _loop(function: np.ufunc, *dtypes: Any) -> tuple[DType, ...]:
    return tuple(map(as_dtype, function.resolve_dtypes(dtypes + (None,) * function.nout)))


def _comparable(*operands: Any) -> tuple[Any, ...]:
    """An integer array compares exactly with any Python int, even one that its dtype cannot hold."""
    arrays = [x for x in operands if not weak_type(x) and x.dtype.kind in "iub"]
    if len(arrays) != 1:
        return operands
    limits = np.iinfo(INT64 if arrays[0].dtype == BOOL else arrays[0].dtype)

    def widened(x: Any) -> Any:
        if type(x) is SymInt:
            return as_array(x)
        if type(x) is int and not limits.min <= x <= limits.max:
            return as_array(np.inf if x > 0 else -np.inf)
        return x

    return tuple(map(widened, operands))


def weak_type(x: Any) -> type | None:
    """int, float or complex for what promotes as a Python number does; otherwise None."""
    kind = type(x)
    if kind is Array:
        return _WEAK.get(x.dtype.kind) if x._kind is Kind.NUMBER else None
    return int if kind is SymInt else kind if kind in PYTHON_NUMBERS and kind is not bool else None


def common_dtype(*operands: Any) -> DType:
    """`np.result_type` of arrays and numbers, traced or not."""
    kinds = [weak(0) if (weak := weak_type(x)) else as_array(x).dtype for x in operands]
    return as_dtype(np.result_type(*kinds))


def elementwise(op: Op, *arrays: Array, name: str = "elementwise") -> Any:
    """`op` on arrays that already have their dtypes, broadcast together, and laid out as NumPy would."""
    shape = broadcast_shape(arrays, name)
    order = memory_order(*arrays)
    trace = trace_for(*arrays)
    values = apply(op, *[_stretched(x, shape, order, name, trace) for x in arrays])
    if op.aliases:
        values = unshared(values)
    return tuple([laid_out(value, order) for value in values]) if isinstance(values, tuple) else laid_out(values, order)


def _stretched(x: Array, shape: Shape, order: tuple[int, ...], name: str, trace: Trace | None) -> Value:
    if x.ndim or not shape or trace is None or x._value.trace is not trace:
        return in_order(broadcast_to(x, shape, name, trace), order)
    # The same number meets the same shape on every turn of an unrolled loop.
    if (key := (x._value.number, shape, order)) not in trace.memo:
        trace.memo[key] = in_order(broadcast_to(x, shape, name, trace), order)
    return trace.memo[key]


def select(condition: Any, if_true: Any, if_false: Any) -> Array:
    """`np.where` with three arguments."""
    dtype = common_dtype(if_true, if_false)
    chosen = elementwise(
        Where(), as_array(condition, BOOL), as_array(if_true, dtype), as_array(if_false, dtype), name="where"
    )
    chosen._kind = Kind.ARRAY
    return chosen


def reduced(kind: type[Reduce], x: Array, axes: Sequence[int], *, keepdims: bool = False) -> Array:
    """`x` combined along normalised `axes`, in its own dtype."""
    order = memory_order(x)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    value = in_order(x, order)
    value = apply(kind(tuple(i for i, axis in enumerate(order) if axis in axes)), value) if axes else unshared(value)
    new = laid_out(value, tuple(kept.index(axis) for axis in order if axis in kept))
    return with_kept_axes(new, axes, x.ndim) if keepdims and axes else new


def store(target: Array, new: Array, name: str, *, casting: Any = "same_kind") -> None:
    """Write a result to `out=`, or in place."""
    if not np.can_cast(new.dtype, target.dtype, casting):
        problem = f"cannot cast the output from {new.dtype} to {target.dtype} with casting rule {casting!r}"
        raise failure(DTypeError(problem), name, target, new)
    if new.ndim > target.ndim:
        raise failure(ShapeError("non-broadcastable output operand"), name, target, new)
    target._write(broadcast_to(cast(new, target.dtype), target._spec.shape, name, trace_for(target))._value)
