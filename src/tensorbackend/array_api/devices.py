"""Where arrays live, and how they move."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorbackend.errors import ArgumentError
from tensorbackend.ops.transfer import Side
from tensorbackend.ops.views import copy_of
from tensorbackend.runtime.context import Context, context_on, current_context
from tensorbackend.runtime.registry import find_backend
from tensorbackend.tracing.apply import eager
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.layout import in_order, laid_out, memory_order, trace_for
from tensorbackend.tracing.sides import making_on, side_of, sides_of, transferred
from tensorbackend.tracing.trace import CURRENT, Trace, refuse


class Device:
    """A backend and one of its devices. The host's also equals "cpu", which is what NumPy calls it."""

    __slots__ = ("_backend", "_device")

    def __init__(self, context: Context) -> None:
        self._backend, self._device = context._backend, context._device

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Device):
            return self._backend is other._backend and self._device == other._device
        return isinstance(other, str) and other == self._device

    def __hash__(self) -> int:
        return hash(self._device)

    def __repr__(self) -> str:
        return f"Device({self._backend.name!r}, {self._device!r})"


DeviceLike = Device | Context | str


def context_for(device: DeviceLike) -> Context:
    """The context that works on `device`: the innermost entered one, or else the process's own."""
    if isinstance(device, Context):
        return device
    if isinstance(device, Device):
        return context_on(device._backend, device._device)
    if isinstance(device, str) and device == "cpu":
        return context_on(find_backend("numpy"))
    raise ArgumentError(f'a device is an array\'s .device, a Context or "cpu", but got {device!r}')


@implements("ndarray.device")
def device_of(x: Array) -> Device:
    if x._data is not None and CURRENT.get() is None:
        return Device(x._context)
    trace = trace_for(x)
    if trace is not None and trace.root.sides is not None:
        return Device(trace.context_of("host")) if side_of(x) == "host" else trace.root.frontend.device_of(x)
    return Device(_home(trace) if trace else x._storage.value.context or current_context())


@contextmanager
def placed(device: DeviceLike | None) -> Iterator[None]:
    """Arrays that are made from nothing inside this are on `device`; for None, on the current context."""
    if device is not None and (side := _side_for(device, CURRENT.get())) is not None:
        with making_on(side):
            yield
    elif device is None or _is_traced_on(device, CURRENT.get()):
        yield
    else:
        with context_for(device):
            yield


@implements("ndarray.to_device")
def to_device(x: Array, device: DeviceLike, /, *, stream: Any = None) -> Array:
    """`x` itself if it is on `device`, and otherwise a copy there."""
    if stream is not None:
        raise ArgumentError(f"transfers use the device's current stream, so stream must be None, not {stream!r}")
    context = context_for(device)
    if (side := _side_for(device, trace_for(x))) is not None:
        return x if (side_of(x) or side) == side else transferred(x, side)
    if _is_traced_on(device, trace_for(x)) or device_of(x) == Device(context):
        return x
    order = memory_order(x)
    with context._backend.on_device(context._device):
        # Two backends may both keep their arrays in the host's memory, and then a transfer copies nothing.
        data = copy_of(context._xp, context.asarray(in_order(x, order).data))
    moved = laid_out(eager(data, context), order)
    moved._kind = x._kind
    return moved


def _side_for(device: DeviceLike, trace: Trace | None) -> Side | None:
    """None unless the trace keeps sides apart, and that is one of them."""
    contexts = {} if (sides := sides_of(trace)) is None else sides.contexts
    return next((side for side, context in contexts.items() if Device(context) == Device(context_for(device))), None)


def _home(trace: Trace) -> Context:
    while trace.context is None and trace.parent is not None:
        trace = trace.parent
    return trace.context or current_context()


def _is_traced_on(device: DeviceLike, trace: Trace | None) -> bool:
    if trace is not None and (wanted := Device(context_for(device))) != (home := Device(_home(trace))):
        raise refuse(f"a program runs on one device, but this one, on {home}, asks for {wanted}")
    return trace is not None
