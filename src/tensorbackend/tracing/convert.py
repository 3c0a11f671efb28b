"""From whatever users pass to arrays, and the application of ops to those."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from tensorbackend.errors import DTypeError, ShapeError
from tensorbackend.ops import installed
from tensorbackend.ops.checks import Require
from tensorbackend.ops.creation import Constant, Iota, SizeValue
from tensorbackend.ops.elementwise import UFUNCS, Cast, Real
from tensorbackend.ops.views import Broadcast, Concatenate, inverse
from tensorbackend.program.dtypes import FLOAT64, INT64, DType, as_dtype
from tensorbackend.program.op import Op, is_builtin, name_of
from tensorbackend.program.payload import map_fields
from tensorbackend.program.sizes import Extent, Shape
from tensorbackend.runtime.context import choose_context, current_context, owner_of_array
from tensorbackend.tracing.apply import apply, eager, unshared
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.layout import arranged, failure, in_order, laid_out, memory_order
from tensorbackend.tracing.nested import is_undecided, state_of
from tensorbackend.tracing.storage import Layout, Storage, layout_of
from tensorbackend.tracing.symint import SymInt, extent_of, holds, trace_in
from tensorbackend.tracing.trace import CURRENT, Trace, Value, refuse
from tensorbackend.tracing.views import reshaped

PYTHON_NUMBERS = (bool, int, float, complex)


def as_array(obj: Any, dtype: Any = None) -> Array:
    """`obj` as an `Array`: itself, if it is one of that dtype. A library's array is not copied while eager.

    A Python number gets `dtype` or NumPy's default, and becomes a scalar. As in `np.array`, it must fit.
    """
    dtype = None if dtype is None else as_dtype(dtype)
    if type(obj) is SymInt:
        return size_value(obj._extent, dtype or INT64, obj._trace)
    if type(obj) is not Array and (state := state_of(obj)) is not None:
        return state.converted(dtype) if is_undecided(obj) else as_array(state.as_array(obj), dtype)
    if type(obj) is not Array:
        if type(obj) in PYTHON_NUMBERS or (isinstance(obj, np.generic) and dtype is None):
            return wrap(constant(np.array(obj, dtype)), Kind.SCALAR)
        if isinstance(obj, list | tuple) and _holds_arrays(obj):
            return _stacked(obj, dtype)
        if isinstance(obj, np.generic) or owner_of_array(obj) is None:
            _check_plain(obj)
            return wrap(constant(np.array(obj, dtype)), Kind.SCALAR if isinstance(obj, np.generic) else Kind.ARRAY)
        obj = _from_native(obj)
    if obj._kind is Kind.NUMBER:
        return as_element(obj, obj.dtype if dtype is None else dtype)
    return obj if dtype is None else cast(obj, dtype)


def as_element(obj: Any, dtype: DType, *, overflow: str = "overflow") -> Array:
    """`obj` as `x[0] = obj` or `np.array([obj], dtype)` takes it: as `as_array`, but a NumPy scalar may have to fit.

    `overflow` is the error of `Require` for a traced number that is out of bounds.
    """
    if type(obj) is not Array:
        return as_array(np.array([obj], dtype)[0]) if isinstance(obj, np.generic) else as_array(obj, dtype)
    if obj._kind is Kind.NUMBER:
        if obj.dtype.kind == "c" and dtype.kind in "iuf":
            raise DTypeError(f"cannot store a Python complex in an array of {dtype}")
        is_checked, obj = dtype.kind in "iu", wrap(obj._value, Kind.SCALAR)
    else:
        is_checked = obj._kind is Kind.SCALAR and dtype.kind in "iu" and installed.checks_stored_scalars(dtype)
    if is_checked and not np.can_cast(obj.dtype, dtype):
        _require_fit(obj._value, dtype, overflow)
    return cast(obj, dtype)


def operand_of(obj: Any, dtype: DType, otherwise: Callable[[int], Any]) -> Array:
    """As `as_array`, but a Python int that does not fit is left to `otherwise`, which calls the NumPy function at hand.

    Some of those raise and some wrap around, and that differs between releases.
    """
    if type(obj) in (int, SymInt) and dtype.kind in "iu" and not _fits(extent_of(obj), dtype, trace_in(obj)):
        obj = np.asarray(otherwise(int(obj)))[()]
    return as_array(obj, dtype)


def _fits(extent: Extent, dtype: DType, trace: Trace | None) -> bool:
    if dtype == INT64 and not isinstance(extent, int):
        return True
    limits = np.iinfo(dtype)
    return holds(extent >= int(limits.min), trace) and holds(extent <= int(limits.max), trace)


def _require_fit(number: Value, dtype: DType, overflow: str) -> None:
    """Raise what NumPy does, on every call on which the whole part of a 0-d value is no integer of `dtype`."""

    def require(comparison: str, other: Value, error: str, problem: str) -> None:
        apply(Require(error, problem), apply(UFUNCS[comparison], number, other))

    least, greatest = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if number.spec.dtype.kind in "fc":
        number = apply(Real(), number) if number.spec.dtype.kind == "c" else number
        number = apply(UFUNCS["trunc"], number if number.spec.dtype == FLOAT64 else apply(Cast(FLOAT64), number))
        require("equal", number, "value", "cannot convert float NaN to integer")
        # A float holds the power of two above the greatest integer, though perhaps not that integer.
        bounds = {"greater_equal": least, "less": greatest + 1}
    else:
        own = np.iinfo(number.spec.dtype)
        bounds = {"greater_equal": max(least, own.min), "less_equal": min(greatest, own.max)}
    for comparison, bound in bounds.items():
        require(
            comparison, constant(np.array(bound, number.spec.dtype)), overflow, f"a number is out of bounds for {dtype}"
        )


def is_numeric(obj: Any) -> bool:
    """Whether `obj` is a number or an array, traced or not."""
    kind = type(obj)
    return (
        kind in (Array, SymInt, *PYTHON_NUMBERS)
        or is_undecided(obj)
        or isinstance(obj, np.number | np.bool)
        or owner_of_array(obj) is not None
    )


def as_kept(obj: Any, dtype: DType | None = None) -> Array:
    """A leaf of a nested value as an array of its own kind. A Python number takes `dtype` where NumPy would."""
    if type(obj) is Array and obj._kind is not Kind.NUMBER:
        return obj
    if not is_numeric(obj):
        raise DTypeError(
            f"expected arrays and numbers, in tuples, lists, dicts and dataclasses, but got a {type(obj).__name__}"
        )
    x = as_array(obj) if type(obj) is not int or dtype is None or dtype.kind == "b" else as_array(obj, dtype)
    if type(obj) not in (int, float, complex, SymInt) and getattr(obj, "_kind", None) is not Kind.NUMBER:
        return x
    if dtype is not None and np.result_type(dtype, x.dtype.type(0).item()) == dtype:
        x = as_array(obj, dtype)
    return wrap(x._value, Kind.NUMBER) if x.dtype.char in "dD" else x


def cast(x: Array, dtype: DType) -> Array:
    """`x` itself if it has that dtype; otherwise a new array, laid out alike and of the same kind."""
    if x.dtype == dtype:
        return x
    order = memory_order(x)
    new = laid_out(apply(Cast(dtype), in_order(x, order)), order)
    new._kind = Kind.ARRAY if x._kind is Kind.ARRAY else Kind.SCALAR
    return new


def constant(array: np.ndarray) -> Value:
    """A value for a host array that nobody else holds."""
    array = array.astype(as_dtype(array.dtype), copy=False)
    if array.ndim == 0:
        return apply(Constant(array.flat[0]))
    if (trace := CURRENT.get()) is not None:
        return trace.constant(array)
    context = current_context()
    return eager(context.asarray(array), context, varies=False)


def filled(shape: Shape, element: Value, trace: Trace | None = None) -> Array:
    """A new array with a 0-d value everywhere. `trace` is for when the shape alone is traced."""
    if trace is not None and CURRENT.get() is None:
        element = trace.adopt(element)
    return wrap(unshared(apply(Broadcast(shape), reshaped(element, (1,) * len(shape))) if shape else element))


def iota(length: Extent, trace: Trace | None = None) -> Array:
    return wrap(apply(Iota(length), trace=trace))


def size_value(extent: Extent, dtype: DType = INT64, trace: Trace | None = None) -> Array:
    """A size as a scalar. Like a Python int, it must fit an integer dtype."""
    if isinstance(extent, int):
        return as_array(extent, dtype)
    trace = CURRENT.get() or trace
    if dtype.kind in "iu" and not _fits(extent, dtype, trace):
        assert trace is not None
        raise OverflowError(f"Python integer {trace.guards._hint(extent)} out of bounds for {dtype}")
    return cast(wrap(apply(SizeValue(extent), trace=trace), Kind.SCALAR), dtype)


def with_layout(value: Value, layout: Layout | None) -> Array:
    """The array that a real one with `layout` is, given the value of its axes in memory order."""
    if layout is None:
        return wrap(value)
    return arranged(Array(Storage(value, layout.packed)), inverse(layout.order))


def call(op: Op, *operands: Any) -> Any:
    """`op(*operands)`: arrays of ours, or, outside a trace and given only a library's arrays, the library's."""
    found: list[SymInt] = []

    def unwrapped(item: Any) -> Any:
        if (trace := CURRENT.get()) is not None and trace.root.frontend is not None:
            item = trace.root.frontend.payload(item)
        if type(item) is Array:
            raise refuse(f"a traced array cannot be in the payload of {name_of(op)}: pass it as an operand")
        if type(item) is SymInt:
            found.append(item)
            return item._extent
        return item

    op = map_fields(op, unwrapped)
    arrays = [as_array(operand) for operand in operands]
    frontend = (trace := CURRENT.get()) and trace.root.frontend
    with frontend.effect_of(op) if frontend and op.effects and not is_builtin(op) else nullcontext():
        values = apply(op, *(x._value for x in arrays), trace=trace_in(found))
    results = [wrap(value) for value in (values if isinstance(values, tuple) else [values])]
    if not is_builtin(op):
        for position, operand in op.aliases.items():
            if results[position]._value.trace is not None:
                reason = f"may share memory through {name_of(op)}"
                results[position]._storage.unwritable = arrays[operand]._storage.unwritable = reason
    is_plain = CURRENT.get() is None and not found and not any(type(x) in (Array, SymInt) for x in operands)
    given = [x._concrete() for x in results] if is_plain else results
    return tuple(given) if isinstance(values, tuple) else given[0]


def _from_native(array: Any) -> Array:
    _check_plain(array)
    if isinstance(array, np.ndarray):
        as_dtype(array.dtype)  # Objects and text must be refused before their bytes are taken.
    layout = layout_of(array)
    lying = array if layout is None else array.transpose(layout.order)
    if (trace := CURRENT.get()) is not None:
        x = with_layout(trace.capture(lying), layout)
        x._storage.unwritable = "the traced function did not create or receive"
        return x
    context = choose_context([array])
    x = with_layout(eager(context.asarray(lying), context), layout)
    x._writeable = getattr(getattr(array, "flags", None), "writeable", True)
    return x


def _check_plain(obj: Any) -> None:
    """Refuse an array type with a meaning of its own, which would be lost."""
    kind = type(obj)
    if kind not in (np.ndarray, np.memmap) and isinstance(obj, np.ndarray):
        raise refuse(f"{kind.__name__} is a subclass of ndarray with a meaning of its own")
    if hasattr(kind, "__array_ufunc__") and not isinstance(obj, np.ndarray) and owner_of_array(obj) is None:
        raise refuse(f"{kind.__name__} is not an array of any installed backend")


def _holds_arrays(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether a nested sequence has anything but numbers that NumPy can be left to read."""
    return any(
        _holds_arrays(item) if isinstance(item, list | tuple) else type(item) is SymInt or _is_array(item)
        for item in items
    )


def _is_array(item: Any) -> bool:
    return type(item) is Array or is_undecided(item) or (hasattr(item, "shape") and not isinstance(item, np.generic))


def _stacked(items: list[Any] | tuple[Any, ...], dtype: DType | None) -> Array:
    rows = [as_array(item) if dtype is None else as_element(item, dtype) for item in items]
    dtype = dtype or as_dtype(np.result_type(*{row.dtype for row in rows}))
    if any(row.ndim != rows[0].ndim for row in rows):
        raise failure(
            ShapeError("setting an array element with a sequence: the shape is inhomogeneous"), "array", *rows
        )
    return wrap(apply(Concatenate(0), *(reshaped(cast(row, dtype)._value, (1, *row._spec.shape)) for row in rows)))


def like_given(results: Any, *given: Any) -> Any:
    """The library's own arrays, unless the caller is being traced or uses ours."""
    if CURRENT.get() is not None or any(type(x) is Array for x in given):
        return results
    if isinstance(results, tuple):
        return tuple([like_given(x) for x in results])
    data = results._concrete()
    return data[()] if results._kind is Kind.SCALAR and isinstance(data, np.ndarray) else data
