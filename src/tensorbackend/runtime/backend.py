"""What the core needs from an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np

from tensorbackend.errors import UnsupportedError
from tensorbackend.kernels.form import Kernel
from tensorbackend.runtime.engine import Engine

REPEATABLE = ContextVar("tensorbackend.repeatable", default=False)
"""While it is set, an engine prepares runs whose rounding does not depend on what the process has run before."""


class Backend(ABC):
    """An array library that programs can run on.

    Subclass it and name the subclass in the entry-point group `tensorbackend.backends`. Making an instance must be
    cheap and must work where the library is missing: `check` is where that is reported.
    """

    name: str

    @property
    @abstractmethod
    def namespace(self) -> Any:
        """The library's array API namespace, corrected wherever its answers are not NumPy's."""

    @abstractmethod
    def owns(self, array: object) -> bool:
        """Whether `array` is one of this library's arrays."""

    @abstractmethod
    def from_host(self, array: np.ndarray, device: Any) -> Any:
        """The same dtype, shape and bits on `device`. May share memory with `array`, which is in native byte order."""

    @abstractmethod
    def to_host(self, array: Any) -> np.ndarray:
        """The same dtype, shape and bits as a NumPy array. May share memory with `array`."""

    def check(self) -> None:  # noqa: B027
        """Raise `BackendUnavailableError`, saying what to install, if the backend cannot run here."""

    def device(self, requested: Any) -> Any:
        """The hashable device that `Context(device=requested)` means; None asks for the default."""
        return requested

    def device_of(self, array: Any) -> Any:
        """Where `array` lives, as `device` would name it."""
        return self.device(None)

    def on_device(self, device: Any) -> AbstractContextManager[Any]:
        """Entered around all work on `device`."""
        return nullcontext()

    def call(self, function: Callable[..., Any], device: Any, *arrays: Any, **options: Any) -> Any:
        """Do what the standard cannot express. `function` does it on NumPy arrays and gives one or a tuple of them.

        By default the arrays visit the host. Override this to use the library's own routines, by `function.__name__`.
        """
        results = function(*map(self.to_host, arrays), **options)
        if isinstance(results, tuple):
            return tuple(self.from_host(np.asarray(result), device) for result in results)
        return self.from_host(np.asarray(results), device)

    _is_numpy = False
    """Its arrays are NumPy's, and its namespace has the whole standard with our meaning, promotion included."""

    @property
    def _array_type(self) -> type | None:
        """The class of its arrays, if traced code is to keep them apart from the host's. See `tracing/sides.py`."""
        return None

    def _wait(self, device: Any) -> None:  # noqa: B027
        """Block until what the caller has queued on `device` is done."""

    # Generated kernels are not public: the loop form may change. Without them, compiled graphs are interpreted.

    _has_routines = False
    """Its engine runs loops and branches as native code."""

    _has_loop_kernels = False
    """Its engine is a `QueueingEngine` that launches a `LoopKernel`. See `device_loops.py`."""

    def _can_sample(self, sampler: str) -> bool:
        """Whether its routines may hold such a `Sample`."""
        return False

    def _engine(self, threads: int | None, device: Any) -> Engine | None:
        return None

    def _kernel_source(self, kernel: Kernel) -> str:
        """Self-contained source text for `kernel`. Needs neither the library nor its device."""
        raise UnsupportedError(f"the {self.name} backend generates no kernels", phase="compile")
