"""The function that `jit` returns: it picks a trace for each call, makes one, or falls back."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable
from types import MethodType
from typing import Any, overload

import optree

from tensorbackend.capture import reaching
from tensorbackend.capture.watch import Miss
from tensorbackend.capture.wrappers import name_taken_by
from tensorbackend.errors import (
    ArgumentError,
    BackendUnavailableError,
    DTypeError,
    FallbackWarning,
    GuardError,
    IndexingError,
    LinAlgError,
    NativeCodeError,
    TensorBackendError,
    UnsupportedError,
)
from tensorbackend.jitted.copies import shared_traces
from tensorbackend.jitted.inputs import Inputs
from tensorbackend.jitted.report import Report, Stats
from tensorbackend.jitted.tracer import trace_call
from tensorbackend.jitted.version import Call, Settings, generate
from tensorbackend.program.sites import Site, site_of, user_site
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.fallback import warn_of
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import CURRENT

_MOST_VERSIONS = 64
# So many new traces for changed values within so many calls, and the function is taken never to settle.
_RESTLESS_TRACES, _RESTLESS_CALLS = 12, 60
_FIRST = Miss("the first call")


class Jitted:
    """A function that runs as compiled kernels. See `jit`."""

    _traced_parts = ("_function",)

    def __init__(self, function: Callable[..., Any], backend: str | Backend | Context | None, strict: bool) -> None:
        if not callable(function):
            raise DTypeError(f"jit takes a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._backend, self._strict = function, backend, strict
        self._report = Report(getattr(function, "__qualname__", None) or repr(function))
        self._versions: list[Call] = []
        """The most recently used first. Replaced, never changed, so that readers need no lock."""
        self._latest: Call = lambda args, kwargs: _FIRST
        self._varying: set[str] = set()
        self._calls = 0
        self._restless: deque[int] = deque(maxlen=_RESTLESS_TRACES)
        self._warned = False
        self._tracing = _Lock()
        self._shared: deque[Callable[..., Any]] | None = None
        """If it was unpickled, the traces that it has in common with other copies."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if CURRENT.get() is not None:
            return reaching(self._function)(*args, **kwargs)
        self._calls += 1
        latest = self._latest
        try:
            result = latest(args, kwargs)
        except TensorBackendError as error:
            result = self._recover(error, args, kwargs)
        if type(result) is Miss:
            result = self._search(args, kwargs, latest, result)
        return result if result is not _Itself else self._function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return name_taken_by(self) or (_unpickled, (self._function, self._backend, self._strict))

    def __repr__(self) -> str:
        return f"<jitted {self._report.name}>"

    def stats(self) -> Stats:
        """Counts of `traces`, `compiles` (kernels built) and `fallbacks` (calls that ran the function itself)."""
        return self._report.stats()

    def explain(self) -> str:
        """Why each trace and each fallback happened, with the line behind it."""
        return self._report.explain()

    def _search(self, args: tuple[Any, ...], kwargs: dict[str, Any], tried: Call, miss: Miss) -> Any:
        """Try the other versions, and then trace a new one."""
        if any(map(_is_traced, optree.tree_leaves([args, kwargs]))):
            return self._function(*args, **kwargs)  # The values of a `ProgramBuilder`.
        seen = [tried]
        while True:
            versions = self._versions
            for version in versions:
                if version not in seen:
                    seen.append(version)
                    if type(result := self._try(version, args, kwargs)) is not Miss:
                        self._use(version)
                        return result
                    miss = max(miss, result, key=_closeness)
                    self._varying.update([result.varying] if result.varying else [])
            with self._tracing:
                # Another thread may have traced this very call while we waited.
                if all(version in seen for version in self._versions):
                    version, failure = self._trace(args, kwargs, miss)
                    break
        if failure is not None:
            try:
                return self._fall_back(failure, version, args, kwargs)
            finally:
                del failure  # Its traceback leads to this frame, and that cycle would keep the arguments alive.
        if type(result := self._try(version, args, kwargs)) is not Miss:
            return result
        # Rounding can tip a decision, and the function may have changed what it read.
        reason = UnsupportedError(f"its new trace does not hold for the call that it was made from: {result.reason}")
        return self._fall_back(reason, None, args, kwargs)

    def _try(self, version: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return version(args, kwargs)
        except TensorBackendError as error:
            return self._recover(error, args, kwargs)

    def _recover(self, error: TensorBackendError, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Answer a run that failed, which has written nothing."""
        if isinstance(error, GuardError):
            return Miss(str(error), unsettled=True, is_decision=True)
        try:
            if isinstance(error, UnsupportedError | IndexingError | LinAlgError | ArgumentError):
                return self._fall_back(error, None, args, kwargs)
            raise error
        finally:
            del error  # As in `_search`.

    def _use(self, version: Call) -> None:
        self._versions = [version, *(other for other in self._versions if other is not version)][:_MOST_VERSIONS]
        self._latest = version

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], miss: Miss) -> tuple[Call, Exception | None]:
        """A new version; or why there is none, with a version that falls back for calls like this one."""
        plainly = self._report.fell_back
        is_new_variable = miss.varying is not None and miss.varying not in self._varying
        self._varying.update([miss.varying] if miss.varying else [])
        # Whoever asks for strictness would rather trace for each new int or string than get an error.
        if miss.unsettled and not is_new_variable and (miss.is_decision or not self._strict):
            self._restless.append(self._calls)
            if len(self._restless) == _RESTLESS_TRACES and self._calls - self._restless[0] <= _RESTLESS_CALLS:
                reason = UnsupportedError(f"it needs a new trace for nearly every call: {_described(miss)}")
                return lambda args, kwargs: plainly(_Itself), reason
        self._report.traced(_described(miss))
        settings = Settings(self._backend, self._strict, self._report.built, self._shared is not None)
        traced = trace_call(self._function, args, kwargs, settings, self._varying)
        if isinstance(traced, tuple):
            try:
                return self._own(_falling_back(traced[0], plainly)), traced[1]
            finally:
                del traced  # As in `_search`.
        if self._shared is not None:
            self._shared.appendleft(traced)
        self._use(version := self._own(traced))
        return version, None

    def _own(self, version: Callable[..., Any]) -> Call:
        return version if self._shared is None else functools.partial(version, function=self._function)

    def _fall_back(
        self, failure: Exception, version: Call | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run the function itself. That also shows whether `failure` was its own error or our inability."""
        if self._strict or isinstance(failure, BackendUnavailableError):
            raise failure
        site = site_of(failure) or _definition(self._function)
        if isinstance(failure, UnsupportedError):
            self._announce(failure, site, version)
            return self._function(*args, **kwargs)
        try:
            result = self._function(*args, **kwargs)
        except Exception as own:
            # Ours says more, and is good wherever the function's own would be caught.
            if isinstance(failure, TensorBackendError) and isinstance(failure, _catchable(own)):
                try:
                    raise failure from None
                finally:
                    del failure  # As in `_search`.
            raise own from None
        self._announce(failure, site, version)
        return result

    def _announce(self, failure: Exception, site: Site | None, version: Call | None) -> None:
        reason = str(failure) if isinstance(failure, UnsupportedError) else f"{type(failure).__name__}: {failure}"
        reason += f"\n  at {site}" if site and "\n  at " not in reason else ""
        self._report.fell_back(None, reason)
        if isinstance(failure, NativeCodeError):
            warn_of(failure)
        elif not self._warned:
            where = site or user_site() or Site("<unknown>", 0)
            message = f"jit runs {self._report.name} as plain Python: {reason}"
            warnings.warn_explicit(message, FallbackWarning, where.filename, where.line)
            self._warned = True
        if version is not None:
            self._use(version)


class _Itself:
    """A version's answer when the function is to be run as it is."""


class _Lock:
    """Lets one thread trace at a time. A forked child starts afresh: the holder may have been left behind."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process = os.getpid()

    def __enter__(self) -> None:
        if self._process != os.getpid():
            self._lock, self._process = threading.RLock(), os.getpid()
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def _unpickled(function: Callable[..., Any], backend: str | Backend | Context | None, strict: bool) -> Jitted:
    jitted = Jitted(function, backend, strict)
    jitted._shared = shared_traces(function, backend, strict)
    jitted._versions = list(map(jitted._own, jitted._shared.copy()))
    return jitted


def _falling_back(inputs: Inputs, plainly: Callable[[Any], Any]) -> Call:
    inputs.watch.forget_contents()  # Comparing them would slow the function, and running it is always right.
    return generate(inputs.watch, ["return plainly(itself)"], {"plainly": plainly, "itself": _Itself})


def _catchable(error: Exception) -> type:
    """The first class of `error` that is public, and so what a caller would name in `except`."""
    return next(kind for kind in type(error).__mro__ if not kind.__name__.startswith(("_", "UFunc")))


def _closeness(miss: Miss) -> tuple[bool, ...]:
    """The version that came nearest to serving a call explains best why none did."""
    return miss is not _FIRST, miss.is_decision, miss.unsettled


def _described(miss: Miss) -> str:
    return miss.reason + (f"\n  at {miss.site}" if miss.site else "")


def _definition(function: Any) -> Site | None:
    code = getattr(function, "__code__", None)
    return None if code is None else Site(code.co_filename, code.co_firstlineno)


def _is_traced(leaf: Any) -> bool:
    return type(leaf) is SymInt or (type(leaf) is Array and leaf._storage.value.trace is not None)


@overload
def jit(f: Callable[..., Any], *, backend: str | Backend | Context | None = None, strict: bool = False) -> Jitted: ...
@overload
def jit(*, backend: str | Backend | Context | None = None, strict: bool = False) -> Callable[..., Jitted]: ...
def jit(
    f: Callable[..., Any] | None = None, *, backend: str | Backend | Context | None = None, strict: bool = False
) -> Any:
    """`f`, traced once and run as fused kernels, with the results, writes and errors that `f` itself has.

    It runs on `backend`, else where its arrays are, else on the current context. A new array size needs no new trace.
    Python floats and ints are run-time values until Python needs them; bools, strings and None are static.
    What cannot be compiled runs as plain Python after one `FallbackWarning`, or with `strict` raises.
    """
    return functools.partial(jit, backend=backend, strict=strict) if f is None else Jitted(f, backend, strict)
