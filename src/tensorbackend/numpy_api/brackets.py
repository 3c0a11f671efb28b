"""What indexing these objects builds: `np.r_`, `np.c_`, `np.mgrid` and `np.ogrid`."""

from __future__ import annotations

from functools import partial
from typing import Any

from tensorbackend import array_api as xp
from tensorbackend.array_api.manipulation import along
from tensorbackend.numpy_api.arguments import array_of, copy_in_order
from tensorbackend.numpy_api.conversion import with_rank
from tensorbackend.numpy_api.creation import arange, count_to, linspace
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.numbers import as_integer
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import common_dtype, ufunc, weak_type


def _bounds(item: slice) -> tuple[Any, Any, Any]:
    return 0 if item.start is None else item.start, item.stop, 1 if item.step is None else item.step


def _number_of_points(step: Any) -> Any:
    """An imaginary step is a number of points, with the end among them. For a real one, None."""
    return as_integer(abs(as_array(step))) if as_array(step).dtype.kind == "c" else None


def _range(item: slice) -> Array:
    start, stop, step = _bounds(item)
    count = _number_of_points(step)
    return arange(start, stop, step) if count is None else linspace(start, stop, count)


def _joined(key: Any, *, as_columns: bool) -> Array:
    items = list(key) if isinstance(key, tuple) else [key]
    if any(isinstance(item, str) for item in items):
        raise refuse("np.r_ and np.c_ cannot be traced with a string among their parts")
    items = [_range(item) if type(item) is slice else item if weak_type(item) else array_of(item) for item in items]
    dtype = common_dtype(*items)
    parts = [with_rank(array_of(item, dtype), 1) for item in items]
    return xp.concat([x[:, None] if x.ndim == 1 else x for x in parts], axis=-1) if as_columns else xp.concat(parts)


def _grid(key: Any, *, sparse: bool) -> Any:
    if type(key) is slice:
        return _range(key)
    given = [_bounds(item) for item in key]
    dtype = common_dtype(0, *(abs(number) for bounds in given for number in bounds))
    lines = []
    for axis, (start, stop, step) in enumerate(given):
        if (count := _number_of_points(step)) is not None:
            step = (stop - start) / (count - 1) if count != 1 else 1
        elif weak_type(stop - start) is weak_type(step) is int:
            count = -((start - stop) // step)
        else:
            count = as_integer(ufunc("ceil", (stop - start) / step))
        lines.append(along(cast(cast(count_to(count), dtype) * step + start, dtype), axis, len(given)))
    return tuple(lines) if sparse else copy_in_order(xp.stack(xp.broadcast_arrays(*lines)))


implements("r_[]")(partial(_joined, as_columns=False))
implements("c_[]")(partial(_joined, as_columns=True))
implements("mgrid[]")(partial(_grid, sparse=False))
implements("ogrid[]")(partial(_grid, sparse=True))
