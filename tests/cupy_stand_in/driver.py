"""Devices, streams, events and graphs. Work is done as soon as it is queued, unless its stream is capturing."""

import operator
import sys
import threading
import weakref
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

import cupy
import numpy as np

from cupy_stand_in.disguise import class_like
from cupy_stand_in.shim import Fault

_CAPTURE_UNSUPPORTED, _CAPTURE_IMPLICIT = 900, 906  # Of cudaError_t.


class Entry(NamedTuple):
    kind: str
    stream: "Stream"
    device: int
    name: str = ""
    size: int = 0
    """The bytes of a transfer, or the nodes of a graph."""


class Log(list):
    def of(self, *kinds):
        return [entry for entry in self if entry.kind in kinds]

    @property
    def kinds(self):
        return [entry.kind for entry in self]


class _Current(threading.local):
    def __init__(self):
        self.device, self.streams, self.is_quiet = 0, {}, False
        self.outer_devices, self.entered = [], []


class Driver:
    def reset(self, device_count):
        self.device_count, self.log, self.current = device_count, Log(), _Current()
        self.captures = {}
        """The graph in the making, by stream."""

    def stream(self, device_id=-1):
        return self.current.streams.get(self.current.device if device_id == -1 else device_id, Stream.null)

    def capture(self, stream=None):
        """The graph that work on this stream goes into, if any."""
        if not self.captures:
            return None
        stream = stream or self.stream()
        if stream == Stream.null and not all(each.is_non_blocking for each in self.captures):
            raise cupy.cuda.runtime.CUDARuntimeError(_CAPTURE_IMPLICIT)
        return self.captures.get(stream)

    def note(self, kind, name="", size=0, stream=None):
        if not self.current.is_quiet:
            self.log.append(Entry(kind, stream or self.stream(), self.current.device, name, size))

    def now(self, kind, name="", size=0, stream=None):
        """Note what cannot be captured."""
        if self.capture(stream) is not None:
            raise RuntimeError(f"the stream is capturing, so this {kind} ({name}) is not allowed")
        self.note(kind, name, size, stream)

    def queue(self, kind, name, work, arrays):
        """Do `work(arrays)`, now or when the graph is launched. Those are all the memory that it may touch."""
        if (graph := self.capture()) is None:
            self.note(kind, name)
            work(arrays)
        else:
            self.note("captured", name)
            graph._add(name, work, arrays)

    @contextmanager
    def quiet(self):
        before, self.current.is_quiet = self.current.is_quiet, True
        try:
            yield
        finally:
            self.current.is_quiet = before

    def synchronize(self):
        if self.captures:
            raise cupy.cuda.runtime.CUDARuntimeError(_CAPTURE_UNSUPPORTED)
        self.note("wait", "device")


driver = Driver()


@class_like(cupy.cuda.Device)
class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = driver.current.device if device is None else operator.index(getattr(device, "id", device))

    def use(self):
        if not 0 <= self.id < driver.device_count:
            raise cupy.cuda.runtime.CUDARuntimeError(101)
        driver.current.device = self.id
        return self

    def synchronize(self):
        with self:
            driver.synchronize()

    def __enter__(self):
        outer = driver.current.device
        self.use()
        driver.current.outer_devices.append(outer)
        return self

    def __exit__(self, *exception):
        driver.current.device = driver.current.outer_devices.pop()

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __int__(self):
        return self.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"


_handles = count(16)


@class_like(cupy.cuda.Stream)
class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.ptr, self.device_id = (0, -1) if null else (next(_handles), driver.current.device)
        self.is_non_blocking = non_blocking

    def use(self):
        if self.device_id not in (-1, driver.current.device):
            raise RuntimeError(f"the stream is of device {self.device_id}, which is not the current one")
        driver.current.streams[driver.current.device] = self
        return self

    def __enter__(self):
        self.use()
        driver.current.entered.append((driver.current.device, self))
        return self

    def __exit__(self, *exception):
        """As in CuPy, this goes back to the last stream that was entered, and not to one that was only used."""
        device, _ = driver.current.entered.pop()
        outer = [stream for its, stream in driver.current.entered if its == device]
        driver.current.streams[device] = outer[-1] if outer else Stream.null

    @property
    def done(self):
        driver.now("query", "stream", stream=self)
        return True

    def synchronize(self):
        driver.now("wait", "stream", stream=self)

    def record(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event):
        driver.note("wait_event", stream=self)

    def is_capturing(self):
        return driver.capture(self) is not None

    def begin_capture(self, mode=None):
        if self == Stream.null:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        if self in driver.captures:
            raise cupy.cuda.runtime.CUDARuntimeError(401)
        caller = sys._getframe(2).f_globals.get("__name__", "")
        driver.captures[self] = Graph(is_ours=caller.startswith("tensorbackend_cupy"))
        driver.note("capture", stream=self)

    def end_capture(self):
        return driver.captures.pop(self)

    def __eq__(self, other):
        return isinstance(other, Stream) and other.ptr == self.ptr

    def __hash__(self):
        return self.ptr

    def __repr__(self):
        return f"<Stream {self.ptr} (device {self.device_id})>"


Stream.null = Stream(null=True)
driver.reset(1)


@class_like(cupy.cuda.Event)
class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.ptr, self._stream = next(_handles), None

    def record(self, stream=None):
        self._stream = stream or driver.stream()
        driver.note("record", stream=self._stream)

    @property
    def done(self):
        driver.now("query", "event", stream=self._stream)
        return True

    def synchronize(self):
        driver.now("wait", "event", stream=self._stream)


@class_like(cupy.cuda.Graph)
class Graph:
    """It owns no memory. What a user's graph uses lives on, as it would in the pool; ours must see to that itself."""

    def __init__(self, is_ours):
        self._is_ours, self._device, self._nodes = is_ours, driver.current.device, []

    def _add(self, name, work, arrays):
        owners = [weakref.ref(owner_of(array)) for array in arrays]
        if self._is_ours:
            arrays = [at_address(each.ctypes.data, each.dtype, each.shape, each.strides) for each in arrays]
        self._nodes.append((name, work, arrays, owners))

    def launch(self, stream=None):
        if self._device != driver.current.device:
            raise Fault(f"a graph of device {self._device} was launched on another")
        driver.now("graph", size=len(self._nodes), stream=stream)
        for name, work, arrays, owners in self._nodes:
            if any(owner() is None for owner in owners):
                raise Fault(f"{name} in a graph uses memory that has been freed")
            work(arrays)

    def upload(self, stream=None):
        pass


class _Memory:
    def __init__(self, interface, base):
        self.__array_interface__, self.base = interface, base


def at_address(address, dtype, shape, strides, owner=None):
    interface = {"version": 3, "data": (address, False), "typestr": np.dtype(dtype).str}
    return np.asarray(_Memory({**interface, "shape": tuple(shape), "strides": strides}, owner))


def owner_of(array):
    while getattr(array, "base", None) is not None:
        array = array.base
    return array
