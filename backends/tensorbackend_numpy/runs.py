"""Prepared runs: launches and products turned into a table that the native driver takes in one call."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence

from tensorbackend.loops.form import Kernel
from tensorbackend.loops.launch import Launch, Product
from tensorbackend.program.dtypes import DTYPES, real_of
from tensorbackend.runtime.backend import REPEATABLE
from tensorbackend_numpy.codegen.nests import rows_of
from tensorbackend_numpy.kernels import CompiledKernel, KernelCache
from tensorbackend_numpy.native.driver import driver, driver_code
from tensorbackend_numpy.native.machine import Processor, host, side_by_side
from tensorbackend_numpy.native.table import Header, Step, address_of, encode
from tensorbackend_numpy.native.workers import Workers

# A run may get kernels that suit its sizes better once it has had so many calls and taken so long.
_PATIENCE_CALLS, _PATIENCE_NS = 10, 50_000_000

_Work = tuple[CompiledKernel, Launch] | Product


class Runner:
    """The part of an engine that needs LLVM. `on_drop` is called when a kernel is freed."""

    def __init__(self, threads: int, processor: Processor | None, on_drop: Callable[[], None]) -> None:
        self.processor = processor or host()
        self.workers = Workers(threads)
        self.kernels = KernelCache(self.processor, on_drop)
        self._product_dtypes: set[str] = set()

    def prepare(self, steps: Sequence[Launch | Product], on_build: Callable[[], None]) -> Callable[..., None]:
        work = [(self.kernels.get(step.kernel), step) if isinstance(step, Launch) else step for step in steps]
        if not REPEATABLE.get() and not all(map(self._is_built, work)):
            self._build(work, on_build)
        run = _Run(work, self.workers, self.processor, on_build)
        return driver().builtin(address_of(run.table), run.attend)

    def _is_built(self, item: _Work) -> bool:
        return item.dtype in self._product_dtypes if isinstance(item, Product) else item[0].is_built

    def _build(self, work: Sequence[_Work], on_build: Callable[[], None]) -> None:
        """Compile all that `work` lacks at once, the slowest first. Otherwise it would be done piece by piece."""
        with side_by_side(self.workers.threads):
            for dtype in {item.dtype for item in work if isinstance(item, Product)}:
                from tensorbackend_numpy.products.routines import blas_callers, direct

                direct(real_of(DTYPES[dtype]).name, self.processor)
                blas_callers(self.processor)
                self._product_dtypes.add(dtype)
            launches = [item for item in work if not isinstance(item, Product) and not item[0].is_built]
            for kernel, launch in launches:
                if _is_long(launch.kernel):
                    kernel.build_first(launch, on_build)
            driver_code()
            for kernel, launch in launches:
                kernel.build_first(launch, on_build)


def _is_long(kernel: Kernel) -> bool:
    """Whether it has loops or math functions, which take most of the time to compile."""
    rows = rows_of(kernel)
    return bool(rows.children or rows.calls)


class _Run:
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
        steps: list[Step] = []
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
        patience = max(_PATIENCE_CALLS, int(_PATIENCE_NS / (1000 + sum([step.nanoseconds for step in steps]))))
        table = encode(steps, patience, self._workers.address)
        self._kept += [table, *(step.keep for step in steps if step.keep is not None)]
        return table

    def attend(self) -> None:
        """Called by the driver when its patience has run out, or when it needs workers that have not been started."""
        if self.table[Header.PATIENCE] <= 0 and not self._is_final:
            self._is_final = True
            for item in self._work:
                if not (isinstance(item, Product) or self._is_repeatable):
                    item[0].improve(item[1], self._on_build)
            self.table[Header.SUCCESSOR] = address_of(self._encode())
        else:
            self._workers.start()
