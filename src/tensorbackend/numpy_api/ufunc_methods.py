"""A ufunc called with keywords, and its methods `reduce`, `accumulate`, `reduceat`, `outer` and `at`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.indexing import taken
from tensorbackend.array_api.manipulation import flattened, reduction_axes
from tensorbackend.array_api.statistics import accumulated, reduction_loop
from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.numpy_api.arguments import (
    MISSING,
    array_of,
    copy_in_order,
    deliver,
    dtype_of,
    is_fortran,
    kind_kept,
    mask_of,
    on_axis,
    order_letter,
    target_of,
    unboxed,
)
from tensorbackend.ops import installed
from tensorbackend.ops.cumulative import Cumulative, CumulativeMax, CumulativeMin, CumulativeProd, CumulativeSum
from tensorbackend.ops.elementwise import MakeComplex
from tensorbackend.ops.reductions import Max, Min, Prod, Reduce, Sum
from tensorbackend.ops.views import Concatenate
from tensorbackend.program.dtypes import BOOL, INT64, DType
from tensorbackend.program.sizes import maximum
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, implements, wrap
from tensorbackend.tracing.convert import as_array, as_element, cast, filled, iota
from tensorbackend.tracing.indexing import put
from tensorbackend.tracing.layout import arranged, broadcast_to, failure, normal_axes, trace_for, with_kept_axes
from tensorbackend.tracing.symint import can_assume, holds, public
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import promoted, reduced, select, store, ufunc, weak_type

_REDUCERS: dict[str, type[Reduce]] = {"add": Sum, "multiply": Prod, "maximum": Max, "minimum": Min}
_ON_BOOLS: dict[str, type[Reduce]] = {
    **dict.fromkeys(("add", "maximum", "fmax", "logical_or", "bitwise_or"), Max),
    **dict.fromkeys(("multiply", "minimum", "fmin", "logical_and", "bitwise_and"), Min),
}
_ACCUMULATORS: dict[type[Reduce], type[Cumulative]] = {
    Sum: CumulativeSum,
    Prod: CumulativeProd,
    Max: CumulativeMax,
    Min: CumulativeMin,
}
_IDEMPOTENT = ("maximum", "minimum", "fmax", "fmin")
"""Taking the initial value once more changes nothing, so it can stand for what a mask leaves out."""
# A ufunc with no primitive that reduces is applied once for each element along the axis.
_LONGEST_FOLD = 256


@implements("ufunc.__call__")
def call(
    function: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    casting: Any = "same_kind",
    order: Any = "K",
    dtype: Any = None,
    subok: bool = True,
    signature: Any = None,
    **core_axes: Any,
) -> Any:
    name = function.__name__
    outs = out if isinstance(out, tuple) else (out,) * function.nout
    keeps_arrays = outs[0] is ...
    if keeps_arrays:
        np.positive(0, out=...)  # Not every release takes it.
        outs = (None,) * function.nout
    targets = [None if given is None else target_of(given, name) for given in outs]
    if dtype is not None:
        signature = (None,) * function.nin + (dtype_of(dtype),) * function.nout
    if signature is not None or casting != "same_kind":
        inputs = _in_loop(function, inputs, targets, signature, casting)
    if name == "vecdot" and core_axes.keys() == {"axis"}:
        inputs = tuple([xp.moveaxis(array_of(x), core_axes["axis"], -1) for x in inputs])
    elif core_axes:
        raise refuse(f"np.{name} is not supported with {' or '.join(core_axes)}=")
    if name == "power" and where is not True and (pair := promoted(function, *inputs))[1].dtype.kind == "i":
        # A negative exponent raises, but only where it is used.
        inputs = pair[0], select(mask_of(where), pair[1], 0)
    results = ufunc(name, *inputs)
    letter = order_letter(order, "K")
    if letter == "A":
        letter = "F" if all(is_fortran(as_array(x)) for x in inputs) else "C"

    finished = []
    for new, target, given in zip(results if function.nout > 1 else [results], targets, outs, strict=True):
        if target is None:
            # Where NumPy leaves memory unset, any value will do.
            new = new if where is True else kind_kept(select(mask_of(where), new, new.dtype.type(0)), new)
            new = new if letter == "K" else kind_kept(copy_in_order(new, letter), new)
        elif function.signature is not None:
            deliver(new, target, name, casting)
        elif where is True or not np.can_cast(new.dtype, target.dtype, casting):
            store(target, new, name, casting=casting)
        else:
            store(target, select(mask_of(where), cast(new, target.dtype), target), name)
        finished.append(given if target is not None else array_of(new) if keeps_arrays else new)
    return tuple(finished) if function.nout > 1 else finished[0]


def _in_loop(
    function: np.ufunc, inputs: tuple[Any, ...], targets: list[Array | None], signature: Any, casting: Any
) -> tuple[Array, ...]:
    """The inputs at the dtypes of the loop that the keywords ask for."""
    given = [weak_type(x) or as_array(x).dtype for x in inputs] + [None if t is None else t.dtype for t in targets]
    options = {} if signature is None else {"signature": signature}
    loop = function.resolve_dtypes(tuple(given), casting=casting, **options)
    return tuple([as_array(x, dtype_of(dtype)) for x, dtype in zip(inputs, loop, strict=False)])


@implements("ufunc.outer")
def outer(function: np.ufunc, a: Any, b: Any, /, **options: Any) -> Any:
    if (weak_type(a) or weak_type(b)) and installed.outer_keeps_numbers_weak():
        return call(function, a, b, **options)
    a, b = array_of(a), array_of(b)
    return call(function, arranged(a, [*range(a.ndim), *[None] * b.ndim]), b, **options)


@implements("ufunc.reduce")
def reduce(
    function: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = MISSING,
    where: Any = True,
) -> Any:
    name, x = function.__name__, as_array(array)
    out = out[0] if isinstance(out, tuple) else out
    if out is ...:
        np.add.reduce(0, out=...)  # Not every release takes it.
    if isinstance(axis, list):
        raise DTypeError("axis must be an integer or a tuple of integers, not a list")
    axes = reduction_axes(axis, x.ndim)
    x = cast(x, _total_dtype(function, x, dtype, out))
    start = None if initial is MISSING or initial is None else as_element(initial, x.dtype)
    identity = None if initial is None else function.identity
    if start is not None and start.ndim:
        raise failure(ArgumentError("the initial value must be a scalar"), name, x, start)
    if where is not True:
        if start is None and identity is None:
            raise ArgumentError(f"reduction operation {name!r} has no identity, so a where mask needs 'initial'")
        if function.identity is None and name not in _IDEMPOTENT:
            raise refuse(f"np.{name}.reduce is not supported with where=")
        mask = broadcast_to(mask_of(where), x._spec.shape, name, trace_for(x))
        x = select(mask, x, start if function.identity is None else np.array(function.identity).astype(x.dtype)[()])
    if start is None and identity is None and not all(holds(x._spec.shape[a] >= 1, trace_for(x)) for a in axes):
        raise failure(ShapeError(f"zero-size array to reduction operation {name} which has no identity"), name, x)

    total = _total(function, x, axes, start)
    if keepdims and axes:
        total = with_kept_axes(total, axes, x.ndim)
    return array_of(total) if out is ... else deliver(total, out, name)


def _total_dtype(function: np.ufunc, x: Array, dtype: Any, out: Any) -> DType:
    if function.nin != 2 or function.nout != 1:
        raise ArgumentError(f"{function.__name__} cannot reduce: it needs two inputs and one output")
    stored = None if out is None or out is ... else target_of(out, function.__name__).dtype
    loop = reduction_loop(function, x.dtype, None if dtype is None else dtype_of(dtype), stored)
    if loop[0] != loop[1]:
        raise refuse(f"np.{function.__name__} cannot be traced as a reduction of {x.dtype}")
    return dtype_of(loop[0])


def _reducer(name: str, dtype: DType) -> type[Reduce] | None:
    if dtype == BOOL:
        return _ON_BOOLS.get(name)
    return _REDUCERS.get({"fmax": "maximum", "fmin": "minimum"}.get(name, name) if dtype.kind in "iu" else name)


def _total(function: np.ufunc, x: Array, axes: tuple[int, ...], start: Array | None) -> Array:
    name = function.__name__
    if name in ("maximum", "minimum", "fmax", "fmin") and start is not None:
        x = _never_empty(x, axes, start)
    if (kind := _reducer(name, x.dtype)) is not None:
        total = _standard_total(kind, x, axes) if axes or start is None else reduced(kind, x, axes)
    elif name in ("fmax", "fmin") and x.dtype.kind == "f":
        missing = ufunc("isnan", x)
        extreme = reduced(
            Max if name == "fmax" else Min, select(missing, -np.inf if name == "fmax" else np.inf, x), axes
        )
        total = unboxed(select(reduced(Min, missing, axes), np.nan, extreme))
    elif name in ("logical_xor", "bitwise_xor") and x.dtype == BOOL:
        total = (reduced(Sum, cast(x, INT64), axes) & 1) == 1
    elif name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
        places = cast(iota(8 * x.itemsize, trace_for(x)), x.dtype)
        bits = _total(function, cast((x[..., None] >> places) & 1, BOOL), axes, None)
        total = reduced(Sum, cast(bits, x.dtype) << places, [bits.ndim - 1])
    elif name == "logaddexp":
        peak = reduced(Max, _never_empty(x, axes, as_array(-np.inf, x.dtype)), axes, keepdims=True)
        shift = select(ufunc("isfinite", peak), peak, 0)
        total = ufunc("log", reduced(Sum, ufunc("exp", x - shift), axes)) + reduced(Sum, shift, axes)
    else:
        return _folded(function, x, axes, start)
    return total if start is None else ufunc(name, start, total)


def _standard_total(kind: type[Reduce], x: Array, axes: tuple[int, ...]) -> Array:
    if kind in (Sum, Prod):
        return (xp.sum if kind is Sum else xp.prod)(x, axis=axes, dtype=x.dtype)
    if x.dtype == BOOL:
        return (xp.any if kind is Max else xp.all)(x, axis=axes)
    return (xp.max if kind is Max else xp.min)(x, axis=axes)


def _never_empty(x: Array, axes: tuple[int, ...], filler: Array) -> Array:
    """`x`, with a layer of `filler` on each of those axes that may have no elements."""
    trace = trace_for(x, filler)
    for axis in axes:
        shape = x._spec.shape
        if not can_assume(shape[axis] >= 1, trace, "a reduction that is not empty"):
            layer = filled((*shape[:axis], 1, *shape[axis + 1 :]), filler._value, trace)
            x = wrap(apply(Concatenate(axis), x._value, layer._value))
    return x


def _folded(function: np.ufunc, x: Array, axes: tuple[int, ...], start: Array | None) -> Array:
    if len(axes) > 1 and function.identity is None and function.__name__ not in ("fmax", "fmin", "lcm"):
        raise ArgumentError(f"reduction operation {function.__name__!r} is not reorderable, so it takes one axis")
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rest = tuple([x.shape[axis] for axis in kept])
    layers = xp.reshape(arranged(x, [*axes, *kept]), (math.prod(x.shape[axis] for axis in axes), *rest))
    if start is None and function.identity is not None:
        start = as_array(function.identity, x.dtype)
    if start is not None:
        layers = xp.concat([xp.broadcast_to(start, (1, *rest)), layers])
    return unboxed(copy_in_order(_running(function, layers)[-1]))


def _running(function: np.ufunc, layers: Array) -> list[Array]:
    """The totals so far along the first axis, one call of the ufunc for each."""
    if len(layers) > _LONGEST_FOLD:
        raise refuse(f"np.{function.__name__} can reduce or accumulate at most {_LONGEST_FOLD} traced elements")
    totals: list[Array] = []
    for layer in layers:
        totals.append(ufunc(function.__name__, totals[-1], layer) if totals else layer)
    return totals


@implements("ufunc.accumulate")
def accumulate(function: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    name, x = function.__name__, array_of(array)
    out = out[0] if isinstance(out, tuple) else out
    axis = _only_axis(x, axis, "accumulate")
    x = cast(x, _total_dtype(function, x, dtype, out))
    kind = _reducer(name, x.dtype)
    if kind is not None:
        totals = accumulated(_ACCUMULATORS[kind], x, axis)
    elif holds(x._spec.shape[axis] == 0, trace_for(x)):
        totals = copy_in_order(x)
    else:
        totals = xp.stack(_running(function, xp.moveaxis(x, axis, 0)), axis=axis)
    return deliver(totals, out, name)


def _only_axis(x: Array, axis: Any, method: str) -> int:
    if not x.ndim:
        raise DTypeError(f"cannot {method} on a scalar")
    axes = normal_axes(axis, x.ndim)
    if len(axes) != 1:
        raise ArgumentError(f"{method} does not allow multiple axes")
    return axes[0]


@implements("ufunc.reduceat")
def reduceat(function: np.ufunc, array: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    x, starts = array_of(array), array_of(indices, INT64)
    out = out[0] if isinstance(out, tuple) else out
    axis = _only_axis(x, axis, "reduceat")
    x = cast(x, _total_dtype(function, x, dtype, out))
    length = x.shape[axis]
    # A negative start is out of bounds here.
    totals = copy_in_order(x[on_axis(axis, select(starts < 0, starts - length, starts))])
    # Each total begins as its segment's first element. The others are then combined into it.
    counts = ufunc("maximum", xp.concat([starts, flattened(array_of(length))])[1:] - starts - 1, 0)
    segment, parts = _in_parts(function.__name__, x, axis, starts + 1, counts)
    at(function, totals, on_axis(axis, segment), parts)
    return deliver(totals, out, function.__name__)


def _in_parts(name: str, x: Array, axis: int, starts: Array, counts: Array) -> tuple[Array, Array]:
    """Cuts segments into parts of the average length, which reduce as rows do. Gives each part's segment and total."""
    kind = _reducer("add" if name == "subtract" else name, x.dtype)
    if kind is None:
        raise refuse(f"np.{name}.reduceat is not supported on {x.dtype}")
    trace = trace_for(x, starts)
    # NumPy multiplies and subtracts from left to right. In another order, floats could overflow.
    is_ordered = name in ("multiply", "subtract") and x.dtype.kind in "fc"
    width = 1 if is_ordered else x._spec.shape[axis] // maximum(starts._spec.shape[0], 1) + 1
    steps, stride = iota(width, trace), public(width, trace)
    shares = (counts + stride - 1) // stride
    segment = xp.repeat(xp.arange(starts.shape[0]), shares)
    done = (xp.arange(segment.shape[0]) - taken(xp.cumulative_sum(shares) - shares, segment, 0)) * stride
    rows = taken(x, (taken(starts, segment, 0) + done)[:, None] + steps, axis)
    if is_ordered:
        return segment, rows[on_axis(axis + 1, 0)]
    is_inside = steps < (taken(counts, segment, 0) - done)[:, None]
    rows = select(is_inside[..., *[None] * (x.ndim - axis - 1)], rows, _neutral(kind, x.dtype))
    return segment, _signed_sum(rows, axis + 1) if kind is Sum else reduced(kind, rows, [axis + 1])


def _signed_sum(x: Array, axis: int) -> Array:
    """A sum in which negative zeros add up to a negative zero. `Sum` begins with a positive one."""
    if x.dtype.kind == "c":
        return MakeComplex()(_signed_sum(x.real, axis), _signed_sum(x.imag, axis))
    total = reduced(Sum, x, [axis])
    if x.dtype.kind != "f":
        return total
    zero = x.dtype.type(0)
    # To choose between the total and a zero would lose the derivative.
    return -(select(reduced(Min, ufunc("signbit", x), [axis]), zero, -zero) - total)


def _neutral(kind: type[Reduce], dtype: DType) -> Any:
    """The number that changes no total."""
    if kind is Sum:
        return -dtype.type(0)
    if kind is Prod or dtype == BOOL:
        return dtype.type(kind in (Prod, Min))
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if kind is Max else np.iinfo(dtype).max)
    end = -np.inf if kind is Max else np.inf
    return dtype.type(complex(end, end) if dtype.kind == "c" else end)


@implements("ufunc.at")
def at(function: np.ufunc, a: Any, indices: Any, b: Any = None, /) -> None:
    name, target = function.__name__, target_of(a, "ufunc.at")
    kind = _reducer("add" if name == "subtract" else name, target.dtype)
    if kind is None or b is None:
        raise refuse(f"np.{name}.at is not supported on {target.dtype}")
    b = as_array(b)
    computed = function.resolve_dtypes((target.dtype, b.dtype, None))[-1]
    # NumPy casts after each step, and we before the first. That is the same if integers wrap or nothing is cut off.
    wraps_alike = computed.kind in "iu" and target.dtype.kind in "iu" and kind in (Sum, Prod)
    if not (computed == target.dtype or wraps_alike or computed.kind == target.dtype.kind in "fc"):
        raise refuse(f"np.{name}.at is not supported with values of {b.dtype} for an array of {target.dtype}")
    b = cast(b, target.dtype)
    put(target, indices, -b if name == "subtract" else b, kind.combine)
