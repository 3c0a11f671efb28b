"""Execution domains, and the choice of one for a call."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from contextvars import ContextVar
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.errors import ArgumentError, DTypeError
from tensorbackend.program.dtypes import DTYPES, as_dtype
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.engine import Engine
from tensorbackend.runtime.namespace import Namespace
from tensorbackend.runtime.registry import find_backend, installed_backends, owner_of

if TYPE_CHECKING:
    from tensorbackend.transfer.logical import LogicalTensor

ENTERED: ContextVar[tuple[Context, ...]] = ContextVar("tensorbackend.contexts", default=())
_NATIVE = frozenset(DTYPES.values())
_defaults: dict[tuple[Backend, Any], Context] = {}


class Context:
    """An execution domain: a backend and a device, with its own threads, buffers and kernels.

    `with` makes it current for this thread or task alone.
    """

    def __init__(self, backend: str | Backend = "numpy", *, threads: int | None = None, device: Any = None) -> None:
        if threads is not None and (type(threads) is bool or not isinstance(threads, int | np.integer) or threads < 1):
            raise ArgumentError(f"threads must be a positive integer or None, not {threads!r}", phase="run")
        self._backend = find_backend(backend)
        self._backend.check()
        self._device = self._backend.device(device)
        self._threads = None if threads is None else int(threads)
        self._xp = Namespace(self._backend, self._device)
        self._compiles_eager_ops = os.environ.get("TENSORBACKEND_EAGER") == "compile"
        self._is_direct = self._backend._is_numpy and not self._compiles_eager_ops
        """Eager calls go straight to the library."""
        self._lock = threading.Lock()
        self._started: list[Engine | None] = []

    @property
    def _engine(self) -> Engine | None:
        """The fast path, started on first use; None for a backend that has none."""
        if not self._started:
            with self._lock:
                if not self._started:
                    self._started.append(self._backend._engine(self._threads, self._device))
        return self._started[0]

    def asarray(self, array: Any) -> Any:
        """`array`, which may be any backend's or anything NumPy converts, as this context's. Copies only if it must."""
        if type(array) is np.ndarray and self._backend._is_numpy and array.dtype in _NATIVE and array.flags.aligned:
            return array
        if hasattr(type(array), "_with_payload"):
            return array._with_payload(self.asarray(array.payload))
        array = unwrapped(array)
        owner = _owner(array, self, *reversed(ENTERED.get()))
        on_host = isinstance(array, np.ndarray | np.generic)
        if owner is self._backend and not on_host and owner.device_of(array) == self._device:
            return array
        host = np.asarray(array if on_host or owner is None else owner.to_host(array))
        dtype = as_dtype(host.dtype)
        if not (host.dtype.isnative and host.flags.aligned):
            host = host.astype(dtype)
        with self._backend.on_device(self._device):
            return self._backend.from_host(host, self._device)

    @cached_property
    def _array_class(self) -> type:
        return type(self.asarray(np.empty(0)))

    def _kept(self, arrays: Iterable[Any]) -> list[Any]:
        """As `asarray`, for arrays that later calls use. Those may be on other streams, so the copies must be over."""
        if kept := list(map(self.asarray, arrays)):
            self._backend._wait(self._device)
        return kept

    def reconstruct(self, snapshot: LogicalTensor) -> Any:
        """A new, writable array with the snapshot's dtype, shape and bits; or a `StructuredTensor` over one."""
        if not hasattr(snapshot, "_copy"):
            raise DTypeError(f"reconstruct takes a LogicalTensor, not {type(snapshot).__name__}", phase="run")
        return snapshot._copy(self.asarray)

    def stats(self) -> dict[str, int]:
        """Counts of `threads`, `kernels` held, `compiles` done and `pooled_bytes` in idle buffers."""
        engine = self._engine
        return {"threads": 1, "kernels": 0, "compiles": 0, "pooled_bytes": 0} if engine is None else engine.stats()

    def clear(self) -> None:
        """Drop cached kernels and idle buffers. Arrays and compiled functions stay valid."""
        if self._started and (engine := self._engine) is not None:
            engine.clear()

    def __enter__(self) -> Context:
        ENTERED.set((*ENTERED.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        ENTERED.set(ENTERED.get()[:-1])

    def __reduce__(self) -> tuple[Any, ...]:
        backend = self._backend
        is_installed = backend.name in installed_backends() and find_backend(backend.name) is backend
        return _unpickled, (backend.name if is_installed else backend, self._threads, self._device)

    def __repr__(self) -> str:
        return f"Context({self._backend.name!r}, threads={self._threads}, device={self._device!r})"


@lru_cache(maxsize=8)
def _unpickled(backend: str | Backend, threads: int | None, device: Any) -> Context:
    """Only its settings travel. A worker that is sent them with every task starts one set of threads."""
    return Context(backend, threads=threads, device=device)


def current_context() -> Context:
    """The innermost context entered, or else the environment's."""
    entered = ENTERED.get()
    return entered[-1] if entered else context_on(find_backend(os.environ.get("TENSORBACKEND_BACKEND") or "numpy"))


def context_on(backend: Backend, device: Any = None) -> Context:
    """The innermost entered context with that backend and device (any, if None), or else the process's own."""
    for context in reversed(ENTERED.get()):
        if context._backend is backend and device in (None, context._device):
            return context
    if device is None:
        backend.check()
        device = backend.device(None)
    return _defaults.get((backend, device)) or _defaults.setdefault((backend, device), Context(backend, device=device))


def choose_context(arrays: Iterable[Any], backend: str | Backend | Context | None = None) -> Context:
    """Where a call runs: on the backend named, else where its arrays are, else on the current context."""
    if isinstance(backend, Context):
        return backend
    named = None if backend is None else find_backend(backend)
    places: dict[tuple[Backend, Any], None] = {}
    for array in arrays:
        # A NumPy scalar is a number, which any backend takes.
        owner = None if isinstance(array, np.generic) else owner_of_array(array)
        if owner is not None and named in (None, owner):
            places[owner, owner.device_of(array)] = None
    if len(places) > 1:
        found = " and ".join(b.name if device in (None, "cpu") else f"{b.name} device {device}" for b, device in places)
        raise DTypeError(
            f"the arrays are on different backends or devices: {found}. "
            "Move them to one with Context.asarray, or name a backend with backend=.",
            phase="run",
        )
    if places:
        return context_on(*next(iter(places)))
    return current_context() if named is None else context_on(named)


def owner_of_array(array: Any) -> Backend | None:
    """The backend whose array this is: an entered context's, which need not be installed, or an installed one."""
    return _owner(array, *reversed(entered)) if (entered := ENTERED.get()) else owner_of(array)


def unwrapped(array: Any) -> Any:
    """The backend's array inside one of our eager ones, whose class this layer cannot import. Others pass through."""
    return array._concrete() if hasattr(type(array), "_concrete") else array


def to_host(array: Any) -> np.ndarray:
    """Any backend's array, or anything NumPy converts, as a NumPy array that may share its memory."""
    array = unwrapped(array)
    owner = owner_of_array(array)
    return np.asarray(array if owner is None else owner.to_host(array))


def _owner(array: Any, *contexts: Context) -> Backend | None:
    return next((context._backend for context in contexts if context._backend.owns(array)), None) or owner_of(array)
