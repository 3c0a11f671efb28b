"""Keeps the host's arrays apart from a device's while tracing, and gives the latter CuPy's meaning.

A value's side follows from its operands. Whatever that does not settle is settled where the user's code calls one of
our functions: what may be mixed, where a new array is made, and what is an array rather than a scalar.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorbackend.errors import DTypeError
from tensorbackend.ops.transfer import Side, Transfer
from tensorbackend.program.sites import user_site
from tensorbackend.runtime.context import Context
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.layout import in_order, laid_out, memory_order
from tensorbackend.tracing.nested import is_undecided, leaves, mapped
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import CURRENT, Trace, Value

CONVERSIONS = frozenset(["array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray"])
"""CuPy's take the host's arrays. NumPy's refuse a device's."""
_INDEXING = frozenset(["__getitem__", "__setitem__", "take", "put", "at"])
"""Their second argument may be on the host."""


class Sides:
    """What a trace has once it has met a device."""

    def __init__(self, host: Context, device: Context) -> None:
        self.contexts: dict[Side, Context] = {"host": host, "device": device}
        self.array_type = device._backend._array_type
        self.is_inside = False
        """Our own code is at work, for which all arrays are alike."""
        self._is_off = False
        self.waited_for: int | None = None
        """The number of the last value that plain code would have waited for in this segment."""
        self.making: Side | None = None
        """Where `array_api` has been told to make an array."""

    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, library: Side | None = None) -> Any:
        """What the user's code gets for an operator or a method, or for a function of the `library` of that side."""
        if self._is_off or (self.is_inside and library is None):
            return function(*args, **kwargs)
        args, kwargs = _admitted(name, args, kwargs, library)
        arrays = [x for x in leaves((args, kwargs), opens=False) if type(x) is Array and x._kind is not Kind.NUMBER]
        side = _common_side(name, arrays, library)
        if side is not None:
            # An index becomes a size, which the host knows.
            fixed = 2 if name in _INDEXING else 0
            rest, kwargs = mapped(lambda x: _number_for(x, side), (args[fixed:], kwargs), opens=False)
            args = (*args[:fixed], *rest)
        if side == "device" and name == "__getitem__":
            args = args[0], _for_a_view(args[1])
        with inside():
            answer = function(*args, **kwargs)
        return answer if side is None else mapped(lambda x: _result_on(x, side), answer, opens=False)

    def all_on_device(self, run: Callable[[], Any]) -> Any:
        """What `run` gives, which is NumPy code that stands in for CuPy's."""
        before, self._is_off = self._is_off, True
        try:
            answer = run()
        finally:
            self._is_off = before
        return mapped(lambda x: _result_on(x, "device"), answer, opens=False)


def sides_of(trace: Trace | None) -> Sides | None:
    return None if trace is None else trace.root.sides


@contextmanager
def inside() -> Iterator[None]:
    """For our own code that uses operators on traced arrays."""
    if (sides := sides_of(CURRENT.get())) is None:
        yield
        return
    before, sides.is_inside = sides.is_inside, True
    try:
        yield
    finally:
        sides.is_inside = before


@contextmanager
def making_on(side: Side) -> Iterator[None]:
    """New arrays are made on `side`. Only the host is noted, since an array with no side counts as the device's."""
    sides = sides_of(CURRENT.get())
    assert sides is not None
    before, sides.making = sides.making, "host" if side == "host" else None
    try:
        yield
    finally:
        sides.making = before


def side_of(x: Array) -> Side | None:
    """None for a Python number, and for an array that goes wherever it is used, as those of `array_api` do."""
    return None if x._kind is Kind.NUMBER else x._storage.value.side


def on_side(value: Value, side: Side | None) -> Value:
    """`value`, if it is there or `side` is None."""
    if side is None or value.side == side or sides_of(value.trace) is None:
        return value
    if value.side is None and side == "host":
        return value.labelled(side)
    return apply(Transfer(value.side, side), value)


def transferred(x: Array, side: Side, order: tuple[int, ...] | None = None) -> Array:
    """A new array on the other side, with its axes in that order in memory, or else as they are."""
    trace = CURRENT.get()
    assert trace is not None
    if x.ndim:
        trace.root.frontend.note_transfer()
    order = memory_order(x) if order is None else order
    value = apply(Transfer("host" if side == "device" else "device", side), in_order(x, order))
    if side == "host" and trace.parent is None:
        trace.sides.waited_for = value.number
    return laid_out(value, order) if x.ndim else wrap(value)


def _is_host_array(x: Any) -> bool:
    return type(x) is Array and x._kind is Kind.ARRAY and side_of(x) == "host"


def _admitted(name: str, args: Any, kwargs: dict[str, Any], library: Side | None) -> tuple[Any, dict[str, Any]]:
    """The arguments, with those on the device that CuPy would put there by itself."""

    def uploaded(tree: Any) -> Any:
        return mapped(lambda x: transferred(x, "device") if _is_host_array(x) else x, tree, opens=False)

    def indexing(key: Any) -> Any:
        # An index array is as small as any other operand, so it does not keep a loop from being compiled.
        moved = lambda x: wrap(on_side(x._value, "device")) if _is_host_array(x) else x  # noqa: E731
        return mapped(moved, key, opens=False)

    if library == "device" and name in CONVERSIONS:
        dtype = kwargs.get("dtype", args[1] if len(args) > 1 else None)
        if args and _is_host_array(args[0]) and dtype is not None and np.dtype(dtype).itemsize < args[0].itemsize:
            args = (as_array(args[0], dtype), *args[1:])  # Then there is less to copy.
        return uploaded((args, kwargs))
    if name == "tolist" and side_of(args[0]) == "device":
        return (wrap(on_side(args[0]._value, "host")),), kwargs
    if library == "device" and name.endswith("_like") and args and _is_host_array(args[0]):
        return (indexing(args[0]), *args[1:]), kwargs
    if name not in _INDEXING or len(args) < 2 or type(args[0]) is not Array:
        return args, kwargs
    target, key, *rest = args
    if side_of(target) == "device":
        picks = name != "__setitem__" or any(type(x) is Array and x.ndim for x in leaves(key, opens=False))
        return (target, indexing(key), *(indexing(rest) if picks else rest)), kwargs
    if name == "__setitem__" and type(new := rest[0]) is Array and side_of(new) == "device" and not new.ndim:
        return (target, key, wrap(new._value, Kind.NUMBER if new.dtype.kind == "f" else Kind.SCALAR)), kwargs
    return args, kwargs


def _common_side(name: str, arrays: list[Array], library: Side | None) -> Side | None:
    on_host = library == "host" and name in CONVERSIONS
    on_device = library == "device" or any(side_of(x) == "device" for x in arrays)
    if name == "__setitem__" and side_of(arrays[0]) == "host":
        on_device = any(side_of(x) == "device" and x._kind is Kind.ARRAY for x in arrays)
    if on_device and (on_host or any(map(_is_host_array, arrays))):
        what = "an operator" if name.startswith("_") else name
        raise DTypeError(
            f"{what} cannot mix arrays on the host with those on a device. "
            f"Move them with cupy.asarray or .get(), or name a backend with backend=.\n  at {user_site()}"
        )
    if on_device:
        return "device"
    is_free = any(x._kind is Kind.ARRAY and side_of(x) is None for x in arrays)
    return "host" if any(map(_is_host_array, arrays)) or (not is_free and (library or arrays)) else None


def _number_for(x: Any, side: Side) -> Any:
    """A number moves before it is broadcast."""
    if type(x) is not Array or x._kind is Kind.ARRAY or x._storage.value.side in (None, side):
        return x
    return wrap(on_side(x._value, side), x._kind)


def _for_a_view(key: Any) -> Any:
    """In CuPy even one element is a view."""
    items = key if type(key) is tuple else (key,)

    def is_integer(item: Any) -> bool:
        if type(item) is Array:
            return item._kind is Kind.SCALAR and item.dtype.kind in "iu" and side_of(item) != "device"
        return type(item) in (int, SymInt) or isinstance(item, np.integer) or is_undecided(item)

    return (*items, ...) if all(map(is_integer, items)) else key


def _result_on(x: Any, side: Side) -> Any:
    if side == "device" and type(x) is not Array and isinstance(x, np.number | np.bool):
        x = as_array(x)
    if type(x) is not Array or x._kind is Kind.NUMBER:
        return x
    if x._kind is Kind.SCALAR and side == "device":
        return wrap(on_side(x._value, side))  # CuPy has no scalars.
    x._storage.value = on_side(x._storage.value, side)
    return x
