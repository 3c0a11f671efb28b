"""Prepared runs: launches and products turned into a table that the native driver takes in one call."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress

from tensorbackend.errors import NativeCodeError
from tensorbackend.kernels.launch import Launch, Product
from tensorbackend.runtime.backend import REPEATABLE
from tensorbackend_numpy.kernels import CompiledKernel, KernelCache
from tensorbackend_numpy.native.driver import driver
from tensorbackend_numpy.native.machine import Processor, host
from tensorbackend_numpy.native.table import Grid, Header, address_of, encode
from tensorbackend_numpy.native.workers import Workers

# A run may get kernels that suit its sizes better once it has had so many calls and taken so long.
_HOT_CALLS, _HOT_NS = 10, 50_000_000

_Work = tuple[CompiledKernel, Launch] | Product


class Runner:
    """The part of an engine that needs LLVM. `on_drop` is called when a kernel is freed."""

    def __init__(self, threads: int, processor: Processor | None, on_drop: Callable[[], None]) -> None:
        self.processor = processor or host()
        self.workers = Workers(threads)
        self.kernels = KernelCache(self.processor, on_drop)

    def prepare(self, steps: Sequence[Launch | Product], on_build: Callable[[], None]) -> Callable[..., None]:
        work = [(self.kernels.get(step.kernel), step) if isinstance(step, Launch) else step for step in steps]
        run = Run(work, self.workers, self.processor, on_build)
        return driver().builtin(address_of(run.table), run.attend)


class Run:
    """A table for the driver, and all that it points to."""

    def __init__(
        self,
        work: Sequence[_Work],
        workers: Workers,
        processor: Processor,
        on_build: Callable[[], None],
    ) -> None:
        self._work, self._workers, self._processor, self._on_build = work, workers, processor, on_build
        self._kept: list[object] = []
        self._is_final, self._is_repeatable = False, REPEATABLE.get()
        self.table = self._encode()

    def _encode(self) -> array[int]:
        steps: list[Grid] = []
        for item in self._work:
            if isinstance(item, Product):
                # Imported late, because the first call of a function waits for every module that it loads.
                from tensorbackend_numpy.products.steps import product_steps

                steps += product_steps(item, self._processor)
            elif self._is_repeatable:
                steps += item[0].steps_of_best(item[1], self._on_build)
            else:
                steps += item[0].steps(item[1], self._on_build)
        # A call takes a microsecond however little it does.
        countdown = max(_HOT_CALLS, int(_HOT_NS / (1000 + sum([step.nanoseconds for step in steps]))))
        table = encode(steps, countdown, self._workers.address)
        self._kept += [table, *(step.keep for step in steps if step.keep is not None)]
        return table

    def attend(self) -> None:
        """Called by the driver when its countdown has run out, or when it needs workers that have not been started."""
        if self.table[Header.COUNTDOWN] <= 0 and not self._is_final:
            self._is_final = True
            for item in self._work:
                if not (isinstance(item, Product) or self._is_repeatable):
                    with suppress(NativeCodeError):  # The kernel that it has is right too.
                        item[0].improve(item[1], self._on_build)
            self.table[Header.SUCCESSOR] = address_of(self._encode())
        else:
            self._workers.start()
