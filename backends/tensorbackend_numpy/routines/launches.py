"""The places in a routine that start a kernel or a product: their words, and the tables that Python makes for them.

Short work calls the kernel as one tile. Longer work runs a table, as a plan's does. If its sizes keep changing, that
would take Python on every turn, so up to a point it is cut in a simple way by `start`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from tensorbackend.kernels.form import Kernel
from tensorbackend.kernels.launch import Launch, Product, Window
from tensorbackend.kernels.routine import Start
from tensorbackend_numpy.codegen.choice import scatter_of
from tensorbackend_numpy.codegen.emit import Phase
from tensorbackend_numpy.codegen.nests import Nest
from tensorbackend_numpy.codegen.totals import plane_count
from tensorbackend_numpy.kernels import CompiledKernel, KernelCache
from tensorbackend_numpy.native.ir import WORD, Value
from tensorbackend_numpy.native.machine import Processor
from tensorbackend_numpy.native.table import PARALLEL_NS
from tensorbackend_numpy.routines.state import LaunchSite
from tensorbackend_numpy.transposing import can_tile, transposes

# Shared work waits for any worker that the system has set aside. Thousands of launches in a row are sure to meet that.
_MOST_DIRECT_NS = 3 * PARALLEL_NS
_MOST_CUT_NS = 2_000_000
_MULTIPLICATION_NS = 0.05


class Launcher:
    """One `Start`, whose words are at `word` in the state.

    Its numbers are those of `emit.kernel_module`. For a product they are its extents and its strides.
    """

    def __init__(
        self, start: Start, word: int, kernels: KernelCache, processor: Processor, on_build: Callable[[], None]
    ) -> None:
        self.start, self.word = start, word
        self.words = [0] * LaunchSite.END
        self.most_direct_ns = 0
        """Shorter work is one tile."""
        self._axes = len(start.extents)
        self._compiled: CompiledKernel | None = None
        strides = sum(len(span.strides) for span in start.spans)
        if isinstance(start.work, Kernel):
            self._compiled = kernels.get(start.work)
            self._tiler = self._compiled.tiler(start.known, on_build)
            self.words[LaunchSite.KEY_LENGTH] = 2 * self._axes + strides + len(start.params)
            self._describe_kernel(start.work)
        else:
            from tensorbackend_numpy.products.steps import product_steps

            # That builds all that products of this dtype need.
            product_steps(Product(start.work, (), 1, 1, 1, *[Window(0, 0, (0, 0))] * 3), processor)
            self.words[LaunchSite.KEY_LENGTH] = self._axes + strides

    def _describe_kernel(self, kernel: Kernel) -> None:
        tiler, words = self._tiler, self.words
        if tiler.outer_rows:
            return
        needs_tiles = can_tile(kernel) and transposes(kernel)
        words[LaunchSite.FUNCTION], self.most_direct_ns = (
            tiler.function,
            PARALLEL_NS if needs_tiles else _MOST_DIRECT_NS,
        )
        nest = tiler.rows if kernel.rows or not tiler.loops else tiler.loops[0]
        if self.start.is_steady or not nest.axes:
            return
        most = 4 * PARALLEL_NS if needs_tiles else _MOST_CUT_NS
        if scatter_of(kernel) is not None:
            self.most_direct_ns = most
            return
        axis = tiler.walks[nest].order[0]
        words[LaunchSite.MOST_CUT_NS], words[LaunchSite.AXES], words[LaunchSite.AXIS] = most, self._axes, axis
        words[LaunchSite.UNIT] = tiler.widths[nest] if axis == tiler.walks[nest].vector else 1
        words[LaunchSite.POINTERS] = len(kernel.accesses) + len(tiler.loops)
        words[LaunchSite.NUMBERS] = words[LaunchSite.KEY_LENGTH] + len(self._last_numbers())
        if nest is not tiler.rows:
            words[LaunchSite.PHASE] = words[LaunchSite.KEY_LENGTH] + 1
            words[LaunchSite.PART_BYTES] = WORD * sum(map(plane_count, nest.reductions))
        firsts = itertools.accumulate([len(access.axes) for access in kernel.accesses], initial=2 * self._axes)
        words += [
            first + x.axes.index(axis) if axis in x.axes else -1
            for first, x in zip(firsts, kernel.accesses, strict=False)
        ]
        words += [-1] * len(tiler.loops)

    def _last_numbers(self) -> list[int]:
        """Stores do not stream, each loop runs whole, and a plane of totals is one word."""
        whole = [int(word) for _ in self._tiler.loops for word in Phase(runs=True, joins=0, saves=False)]
        return [0, *whole, *[WORD] * (bool(whole) and not self._tiler.kernel.rows)]

    # Code.

    def needed(self, extents: Sequence[Value]) -> list[Value]:
        """The extents with which there is nothing to do if one is 0."""
        work = self.start.work
        return [extents[axis] for axis in work.rows] if isinstance(work, Kernel) else list(extents)

    def frame(self, pointers: Sequence[Value]) -> list[Value | int]:
        return [*pointers, *([0] * (len(self._tiler.loops) + self._axes) if self._compiled else ())]

    def numbers(self, extents: Sequence[Value], strides: Sequence[Value], params: Sequence[Value]) -> list[Value | int]:
        return (
            [*extents, *extents, *strides, *params, *self._last_numbers()] if self._compiled else [*extents, *strides]
        )

    def nanoseconds(self, extents: Sequence[Value]) -> Value:
        """Roughly, for one thread, and at most a few seconds."""
        code, lengths = extents[0].code, [extent.convert("sitofp", "double") for extent in extents]

        def times(total: Value, axes: Sequence[int]) -> Value:
            for axis in axes:
                total = total.binary("fmul", lengths[axis])
            return total

        def work(nest: Nest) -> Value:
            total = code.real(nest.instructions * self._tiler.instruction_ns)
            for child in nest.children:
                total = total.binary("fadd", work(child))
            return times(total, nest.axes)

        total = work(self._tiler.rows) if self._compiled else times(code.real(_MULTIPLICATION_NS), range(self._axes))
        most = code.real(2.0**32)
        return total.binary("fcmp olt", most, "i1").select(total, most).convert("fptosi", "i64")

    # Tables.

    def work(self, numbers: Sequence[int]) -> tuple[CompiledKernel, Launch] | Product:
        """Its buffers are positions in the frame."""
        start = self.start
        extents, rest = tuple(numbers[: self._axes]), iter(numbers[self._axes * (2 if self._compiled else 1) :])
        places = [span[:2] for span in start.spans]
        windows = [Window(places.index(x[:2]), 0, tuple(itertools.islice(rest, len(x.strides)))) for x in start.spans]
        if isinstance(start.work, str):
            return Product(start.work, extents[:-3], *extents[-3:], *windows)  # type: ignore[arg-type]
        assert self._compiled is not None
        return self._compiled, Launch(start.work, extents, tuple(windows), tuple(rest))
