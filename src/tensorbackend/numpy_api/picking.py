"""Reading and writing elements that indices or conditions choose."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.indexing import one_axis
from tensorbackend.array_api.manipulation import along, flattened
from tensorbackend.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from tensorbackend.numpy_api.arguments import (
    MISSING,
    array_of,
    check_cast,
    copy_in_order,
    deliver,
    is_sequence,
    mask_of,
    one_of,
    order_letter,
    require,
    target_of,
    unboxed,
)
from tensorbackend.numpy_api.creation import count_to, zeros_like
from tensorbackend.numpy_api.joining import cycled
from tensorbackend.numpy_api.shapes import broadcast_to
from tensorbackend.ops import installed
from tensorbackend.program.dtypes import BOOL, INT64, DType
from tensorbackend.tracing import ufuncs
from tensorbackend.tracing.array import Array, Kind, implements
from tensorbackend.tracing.convert import as_array, cast, operand_of
from tensorbackend.tracing.layout import copy, failure, is_contiguous, normal_axis, reshape
from tensorbackend.tracing.once import before_warning
from tensorbackend.tracing.trace import CURRENT
from tensorbackend.tracing.ufuncs import common_dtype, ufunc, weak_type


@implements("where")
def where(condition: Any, x: Any = MISSING, y: Any = MISSING, /) -> Any:
    if (x is MISSING) != (y is MISSING):
        raise ArgumentError("either both or neither of x and y should be given")
    if x is MISSING:
        return nonzero(condition)
    return xp.where(condition, x, y)


@implements("nonzero")
def nonzero(a: Any) -> tuple[Array, ...]:
    return xp.nonzero(a)


@implements("flatnonzero")
def flatnonzero(a: Any) -> Array:
    return nonzero(flattened(array_of(a)))[0]


@implements("argwhere")
def argwhere(a: Any) -> Array:
    x = array_of(a)
    return xp.stack(nonzero(x)).T if x.ndim else argwhere(flattened(x))[:, :0]


def _indices(given: Any, length: Any, mode: Any) -> Array:
    """Positions as int64, brought into range unless `mode` is "raise"."""
    one_of("mode", mode, ("raise", "wrap", "clip", None))
    index = as_array(given, None if hasattr(given, "dtype") else INT64)
    check_cast(index.dtype, INT64, "same_kind")
    index = cast(index, INT64)
    return index % length if mode == "wrap" else ufunc("clip", index, 0, length - 1) if mode == "clip" else index


@implements("take")
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
    x, axis = one_axis(array_of(a), axis)
    return deliver(xp.take(x, _indices(indices, x.shape[axis], mode), axis=axis), out, "take")


def _along_axis(x: Array, indices: Any, axis: int) -> tuple[Array, ...]:
    index = array_of(indices)
    if index.dtype.kind not in "iu":
        raise failure(IndexingError("`indices` must be an integer array"), "indexing", x, index)
    if index.ndim != x.ndim:
        raise failure(ShapeError("`indices` and `arr` must have the same number of dimensions"), "indexing", x, index)
    return tuple([index if a == axis else along(count_to(n), a, x.ndim) for a, n in enumerate(x.shape)])


@implements("take_along_axis")
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Array:
    x, axis = one_axis(array_of(arr), axis)
    return xp.take_along_axis(x, indices, axis=axis)


@implements("put_along_axis")
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    x = target_of(arr, "put_along_axis")
    if axis is None:
        if not is_contiguous(x) and installed.error_of(np.put_along_axis, np.zeros((2, 2)).T, np.arange(1), 0, None):
            raise failure(ArgumentError("with no axis, the array must be C-contiguous"), "put_along_axis", x)
        write_flat(x, _along_axis(flattened(x), indices, 0), values)
    else:
        x[_along_axis(x, indices, normal_axis(axis, x.ndim))] = values


def write_flat(x: Array, key: Any, values: Any) -> None:
    """Assign to `x` as if it were flat, even where no flat view of it exists."""
    changed = copy(flattened(x))
    changed[key] = values
    x[...] = reshape(changed, x._spec.shape)


@implements("put")
def put(a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    x = target_of(a, "put")
    index, values = flattened(_indices(ind, x.size, mode)), flattened(as_array(v, x.dtype))
    if values.size:
        write_flat(x, index, cycled(values, count_to(index.size)))


def _masked_write(name: str, a: Any, mask: Any, given: Any, turns: Callable[[Array], Array]) -> None:
    """Where the flat mask is true, write the value that `turns` of that mask says."""
    x, mask = target_of(a, name), flattened(as_array(as_array(mask), BOOL))
    if hasattr(given, "dtype") and as_array(given)._kind is Kind.ARRAY:
        check_cast(given.dtype, x.dtype, "safe")
    values = flattened(as_array(given, x.dtype))
    if mask.size != x.size:
        raise failure(ShapeError("mask and data must be the same size"), name, x, mask)
    if values.size:
        x[...] = reshape(ufuncs.select(mask, cycled(values, turns(mask)), flattened(x)), x._spec.shape)
    elif name == "place":
        require(~mask, "Cannot insert from an empty array!")


@implements("putmask")
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    _masked_write("putmask", a, mask, values, lambda chosen: count_to(chosen.size))


@implements("place")
def place(arr: Any, mask: Any, vals: Any) -> None:
    _masked_write("place", arr, mask, vals, lambda chosen: xp.cumulative_sum(chosen) - 1)


@implements("copyto")
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    x = target_of(dst, "copyto")
    if weak_type(src) is int and x.dtype.kind in "iu":
        source = array_of(operand_of(src, x.dtype, lambda number: _copied(number, x.dtype, casting)))
    else:
        source = array_of(src, common_dtype(src, x) if weak_type(src) else None)
    check_cast(source.dtype, x.dtype, casting)
    x[...] = source if where is True else ufuncs.select(broadcast_to(mask_of(where), x.shape), cast(source, x.dtype), x)


def _copied(number: int, dtype: DType, casting: Any) -> np.ndarray:
    if casting == "unsafe":
        before_warning()
    np.copyto(target := np.zeros((), dtype), number, casting)
    return target


@implements("compress")
def compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Any:
    if (mask := array_of(condition)).ndim != 1:
        raise failure(ShapeError("condition must be a 1-d array"), "compress", mask)
    return take(a, nonzero(mask)[0], axis, out)


@implements("ndarray.compress")
def _compress_method(x: Array, /, condition: Any, axis: Any = None, out: Any = None) -> Any:
    return compress(condition, x, axis, out)


@implements("extract")
def extract(condition: Any, arr: Any) -> Array:
    return take(arr, flatnonzero(condition))


@implements("choose")
def choose(a: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Any:
    options = list(choices)
    if not options:
        raise ArgumentError("choose needs at least one choice")
    dtype, index = common_dtype(*options), _indices(as_array(a), len(options), mode)
    if mode in ("raise", None):
        require((index >= 0) & (index < len(options)), "invalid entry in choice array")
    options = [operand_of(option, dtype, lambda n: np.choose(0, [n, dtype.type(0)])) for option in options]
    chosen = options[0]
    for number, option in enumerate(options):
        chosen = ufuncs.select(index == number, option, chosen)
    return deliver(unboxed(copy_in_order(chosen)), out, "choose")


@implements("select")
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Array:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ArgumentError("select needs as many choices as conditions, and at least one")
    dtype = common_dtype(*choicelist, default)
    *choicelist, chosen = (
        operand_of(x, dtype, lambda n: np.select([np.False_], [dtype.type(0)], n)) for x in (*choicelist, default)
    )
    for condition, choice in reversed(list(zip(map(as_array, condlist), choicelist, strict=True))):
        if condition.dtype != BOOL:
            raise failure(DTypeError("the conditions should be boolean arrays"), "select", condition)
        chosen = ufuncs.select(condition, choice, chosen)
    return copy_in_order(chosen)


@implements("piecewise")
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Array:
    x, masks = array_of(x), array_of(condlist, BOOL)
    masks = masks[None] if not masks.ndim or (masks.ndim == 1 and x.ndim) else masks
    conditions = list(masks)
    if len(conditions) == len(funclist) - 1:
        conditions.append(~masks.any(0))
    if len(conditions) != len(funclist):
        raise ArgumentError(f"with {len(masks)} condition(s), {len(masks)} or {len(masks) + 1} functions are expected")
    fill = _fill_pieces
    if (trace := CURRENT.get()) is not None and (capture := trace.root.frontend) is not None:
        fill = capture.rebuilt(capture.watch.fixed(fill, "np.piecewise"))  # So that its `if` becomes a branch.
    return fill(zeros_like(x), x, conditions, list(funclist), args, kw)


def _fill_pieces(y: Any, x: Any, conditions: list[Any], functions: list[Any], args: Any, kw: Any) -> Any:
    """If Python takes over, this goes on with real arrays."""
    for place, function in enumerate(functions):
        if not callable(function):
            y[conditions[place]] = function
        elif conditions[place].any():
            y[conditions[place]] = function(x[conditions[place]], *args, **kw)
    return y


@implements("unravel_index")
def unravel_index(indices: Any, shape: Any, order: Any = "C") -> tuple[Array, ...]:
    lengths = list(shape) if is_sequence(shape) else [shape]
    step = 1 if order_letter(order, "C", "CF") == "F" else -1
    rest = _indices(as_array(indices), None, "raise")
    parts = []
    for length in lengths[::step]:
        rest, part = divmod(rest, length)
        parts.append(part)
    require(rest == 0, "an index is out of bounds for an array of that shape")
    return tuple(parts[::step])


@implements("ravel_multi_index")
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C") -> Array:
    lengths = list(dims) if is_sequence(dims) else [dims]
    modes = list(mode) if is_sequence(mode) else [mode] * len(lengths)
    if not len(multi_index) == len(lengths) == len(modes):
        raise ArgumentError(f"multi_index and mode must be sequences of length {len(lengths)}")
    total = as_array(0)
    steps = list(zip(multi_index, lengths, modes, strict=True))
    for given, length, edge in steps[:: 1 if order_letter(order, "C", "CF") == "C" else -1]:
        index = _indices(as_array(given), length, edge)
        require((index >= 0) & (index < length), "invalid entry in coordinates array")
        total = total * length + index
    return total
