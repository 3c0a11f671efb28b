"""What the core needs from a backend that generates kernels."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorbackend.kernels.launch import Launch, Product
from tensorbackend.kernels.routine import Activation, Routine
from tensorbackend.program.op import Op


class Engine(Protocol):
    """A context's fast path: its kernels, buffers and threads. Any thread may call any method at any time.

    Its arrays are the backend's own, and have `shape`, `dtype` and byte `strides` as NumPy's do.
    """

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """An uninitialised C-contiguous array. Its memory is reused only when its last view has died."""

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """A large C-contiguous array of zeros, which touches as little memory as the library can."""

    def view(
        self, array: Any, dtype: np.dtype[Any], offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Any:
        """An array over the memory of `array`, from `offset` bytes past its first element. Keeps `array` alive."""

    def prepare(self, steps: Sequence[Launch | Product], on_build: Callable[[], None]) -> Callable[..., None]:
        """A function that takes the buffers (aligned arrays in native byte order) and does `steps` in order.

        It is called for every new size, so it must be cheap, and must build nothing for a kernel that it has seen.
        `on_build` is called for each kernel that is compiled, now or later.
        """

    def load(self, routine: Routine, on_build: Callable[[], None]) -> Callable[[], Activation]:
        """Build a routine with all its kernels, so that no call can fail for lack of code. See `_has_routines`."""

    def library_call(self, op: Op, evaluate: Callable[..., Any]) -> Callable[..., Any]:
        """What a plan calls for `op`: `evaluate`, which takes the operands alone, or a quicker equivalent."""

    def stats(self) -> dict[str, int]:
        """Counts for `Context.stats`: at least `threads`, `kernels` (held), `compiles` and `pooled_bytes`."""

    def clear(self) -> None:
        """Drop kernels and idle buffers. Functions that `prepare` gave out keep working."""


class Graph(NamedTuple):
    launch: Callable[[], None]
    memory: object
    """Keeps alive all that it uses."""


class QueueingEngine(Engine):
    """An engine whose work is queued on a device, so that the host's time for each launch can be all that counts."""

    @abstractmethod
    def write(self, array: Any, content: np.ndarray) -> None:
        """Queue a store of a few bytes at the start of `array`. Unlike a transfer, it can be captured."""

    @abstractmethod
    def address(self, array: Any) -> int:
        """Of its first element."""

    @abstractmethod
    def shifted(self, array: Any, offset: int) -> Any:
        """A buffer for a prepared function, whose windows then lie `offset` bytes further on in `array`."""

    @abstractmethod
    def is_capturing(self) -> bool:
        """Whether work now goes into a graph of the caller's."""

    @abstractmethod
    def graph(
        self, work: Sequence[tuple[Sequence[Launch | Product], Sequence[Any]]], on_build: Callable[[], None]
    ) -> Graph | None:
        """What queues all these steps, each on its buffers, with one launch; None if nothing can. It runs none."""
