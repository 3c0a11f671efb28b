"""Cut a launch into tiles. The cuts depend on the sizes alone, so no result depends on the number of threads."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from tensorbackend.kernels.launch import Launch
from tensorbackend_numpy.codegen.choice import scatter_of
from tensorbackend_numpy.codegen.emit import Phase
from tensorbackend_numpy.codegen.nests import Nest, Schedule, rows_of
from tensorbackend_numpy.codegen.totals import plane_count
from tensorbackend_numpy.codegen.widths import register_lanes, vector_widths
from tensorbackend_numpy.native.ir import WORD
from tensorbackend_numpy.native.machine import Processor
from tensorbackend_numpy.native.table import (
    ANY_THREADS,
    INSTRUCTION_NS,
    PARALLEL_NS,
    POLL_NS,
    SCRATCH,
    Cut,
    Grid,
    chunk_nanoseconds,
    chunk_tiles,
    tile_count,
)
from tensorbackend_numpy.streaming import streamable

_WHOLE, _SKIPPED = Phase(runs=True, joins=0, saves=False), Phase(runs=False, joins=0, saves=False)
_CLEARED = Phase(runs=False, joins=0, saves=True)
_SAVED, _ADDED = Phase(runs=True, joins=0, saves=True), Phase(runs=True, joins=1, saves=True)
# With fewer tiles of rows than this, long loops are cut into parts too.
_FEW_TILES = 16
_MOST_SAVED_TOTALS = 1 << 15
# A reduction down the columns of a large array reads bands of so many rows and columns, which prefetch well.
_BAND_ROWS, _BAND_COLUMNS = 8, 1024


class Tiler:
    """Makes the steps that run a scheduled kernel, whose code is at `function`."""

    def __init__(self, schedule: Schedule, function: int, processor: Processor) -> None:
        self.kernel, self.function = schedule.kernel, function
        self.rows = rows_of(self.kernel)
        self.loops = self.rows.children
        self.walks = dict(zip(self.rows.all(), schedule.walks, strict=True))
        self.widths = {
            nest: max(vector_widths(nest, walk.vector, processor))
            for nest, walk in self.walks.items()
            if walk.vector is not None
        }
        self.ordered = scatter_of(self.kernel) is not None
        self.instruction_ns = INSTRUCTION_NS / (register_lanes(self.rows, processor) if self.widths else 1)
        self.outer_rows = [axis for axis in self.kernel.rows if axis not in self.walks[self.rows].order]
        self._whole = [word for _ in self.loops for word in _WHOLE]
        self._cut_axes = {
            nest: (*(self.outer_rows if nest is self.rows else ()), *walk.order)[::-1]
            for nest, walk in self.walks.items()
        }
        self._moved = [
            [(index, x.axes.index(axis)) for index, x in enumerate(self.kernel.accesses) if axis in x.axes]
            for axis in range(self.kernel.axis_count)
        ]
        """For each axis, the accesses that have it, and its place among their strides."""
        across = self.walks[self.rows].vector
        accesses = self.kernel.accesses
        self._columns = {
            loop: {transfer.access for transfer in loop.transfers if accesses[transfer.access].contiguous == across}
            for loop in self.loops
            if across is not None
        }
        """For each loop, the accesses that have lanes side by side."""

    def steps(self, launch: Launch) -> list[Grid]:
        extents = launch.extents
        nanoseconds = self.rows.work(extents) * self.instruction_ns
        blocks = list(extents)
        if nanoseconds >= PARALLEL_NS or self.outer_rows:
            row_ns = nanoseconds / prod([extents[axis] for axis in self.kernel.rows])
            self.block(self.rows, blocks, chunk_nanoseconds(nanoseconds) / row_ns)
            if self.loops and self._should_split(launch, blocks, nanoseconds):
                return self._split_steps(launch)
        cuts = self.cuts(launch, self.rows, extents, blocks)
        pointers, operands = _pointers(launch) + [(SCRATCH, 0)] * len(self.loops), _operand_numbers(launch)
        numbers = [*extents, *blocks, *operands, self.streams(launch, blocks, nanoseconds), *self._whole]
        return [self.step(pointers, numbers, nanoseconds, cuts, chunk_tiles(cuts, nanoseconds))]

    def block(self, nest: Nest, blocks: list[int], points: float) -> None:
        """Shrink `blocks` along the axes of `nest`, outermost first, until a tile has about so many points."""
        walk = self.walks[nest]
        width = self.widths.get(nest, 1)
        if nest is self.rows:
            for axis in self.outer_rows:
                blocks[axis] = 1
        if walk.vector is not None:
            points /= width
        for axis in reversed(walk.order):
            unit = width if axis == walk.vector else 1
            units = -(-blocks[axis] // unit)
            if units > points:
                # Equal blocks, rather than full ones and a sliver.
                units = -(-units // -(-units // max(int(points), 1)))
                blocks[axis] = min(units * unit, blocks[axis])
            points /= max(units, 1)

    def _should_split(self, launch: Launch, blocks: list[int], nanoseconds: float) -> bool:
        tiles = prod([-(-launch.extents[axis] // blocks[axis]) for axis in self.kernel.rows])
        tile_ns = nanoseconds / tiles
        if tile_ns > POLL_NS or (tiles < _FEW_TILES and tile_ns >= PARALLEL_NS * len(self.loops)):
            return True
        return any(self.reads_columns(launch, loop) for loop in self._columns)

    def reads_columns(self, launch: Launch, loop: Nest) -> bool:
        """Whether the loop walks down the columns of an array too large for that to go well."""
        across = self.walks[self.rows].vector
        if across is None or launch.extents[across] <= 2 * self.widths[self.rows]:
            return False
        for index in self._columns[loop]:
            access = self.kernel.accesses[index]
            strides = zip(access.axes, launch.windows[index].strides, strict=True)
            # A window that slides along the lanes stays in the cache.
            length = prod([launch.extents[a] for a, stride in strides if a in loop.axes and stride != access.itemsize])
            if length > 4 * _BAND_ROWS and length * launch.extents[across] > 1 << 13:
                return True
        return False

    def cuts(self, launch: Launch, nest: Nest, extents: Sequence[int], blocks: Sequence[int]) -> list[Cut]:
        """Cut `extents` into `blocks` along the axes of `nest`."""
        cuts = []
        for axis in self._cut_axes[nest]:
            block = blocks[axis]
            if block < extents[axis]:
                steps, windows = [0] * (len(launch.windows) + len(self.loops)), launch.windows
                for access, position in self._moved[axis]:
                    steps[access] = block * windows[access].strides[position]
                cuts.append(Cut(-(-extents[axis] // block), axis, block, steps))
        return cuts

    def step(
        self,
        pointers: list[tuple[int, int]],
        numbers: list[int],
        nanoseconds: float,
        cuts: list[Cut],
        per_chunk: int,
        scratch_bytes: int = 0,
    ) -> Grid:
        axes, threads = self.kernel.axis_count, 1 if self.ordered else ANY_THREADS
        return Grid(self.function, pointers, axes, numbers, nanoseconds, cuts, per_chunk, threads, 0, scratch_bytes)

    def streams(self, launch: Launch, blocks: list[int], nanoseconds: float) -> bool:
        """Only long runs, because a cache line that is shared with ordinary stores is slow."""
        if nanoseconds <= PARALLEL_NS or not (stores := streamable(self.kernel, launch)):
            return False
        innermost = {walk.vector for walk in self.walks.values() if walk.order and walk.order[-1] == walk.vector}
        axes = {self.kernel.accesses[index].contiguous for index in stores}
        return all(axis is not None and axis in innermost and blocks[axis] >= 512 for axis in axes)

    def _split_steps(self, launch: Launch) -> list[Grid]:
        """Each top loop in steps of its own, and then the rest of the rows."""
        split = _Split(self, launch)
        for loop in self.loops:
            split.run_loop(loop)
        split.finish()
        return split.steps


def _pointers(launch: Launch) -> list[tuple[int, int]]:
    return [window[:2] for window in launch.windows]


def _operand_numbers(launch: Launch) -> list[int]:
    return [*[stride for window in launch.windows for stride in window.strides], *launch.params]


class _Split:
    """The steps of a launch whose top loops are cut into parts, each of which saves its totals for every row."""

    def __init__(self, tiler: Tiler, launch: Launch) -> None:
        self.tiler, self.launch = tiler, launch
        self.steps: list[Grid] = []
        self.phases = [_SKIPPED] * len(tiler.loops)
        self.pointers, self.operands = _pointers(launch), _operand_numbers(launch)
        self.saved = [(SCRATCH, 0)] * len(tiler.loops)
        self.scratch_bytes = 0
        self.row_count = prod([launch.extents[axis] for axis in tiler.kernel.rows])

        # Lanes are adjacent, with room for those past the end.
        across = tiler.walks[tiler.rows].vector
        rows, extents = tiler.kernel.rows, launch.extents
        size = 1 if across is None else extents[across] + -extents[across] % tiler.widths[tiler.rows]
        strides = []
        for axis in rows:
            strides.append(1 if axis == across else size)
            size *= 1 if axis == across else extents[axis]
        self.plane_bytes = size * WORD
        self.layout = [self.plane_bytes, *strides]

    def _add(self, blocks: list[int], nanoseconds: float, inner: list[Cut], parts: list[Cut]) -> None:
        """A step over every row and part. The `inner` tiles of each run in order on one thread."""
        tiler, launch = self.tiler, self.launch
        outer = tiler.cuts(launch, tiler.rows, launch.extents, blocks) + parts
        numbers = [*launch.extents, *blocks, *self.operands, tiler.streams(launch, blocks, nanoseconds)]
        for phase in self.phases:
            numbers += phase
        numbers += self.layout
        pointers, per_chunk = self.pointers + self.saved, tile_count(inner) * chunk_tiles(outer, nanoseconds)
        self.steps.append(tiler.step(pointers, numbers, nanoseconds, inner + outer, per_chunk, self.scratch_bytes))

    def _add_rows(self, parts: list[Cut], joins: int) -> None:
        """A step that runs no loop."""
        row_ns = (self.tiler.rows.instructions + 12 * joins) * self.tiler.instruction_ns
        blocks = list(self.launch.extents)
        if row_ns * self.row_count >= PARALLEL_NS or self.tiler.outer_rows:
            self.tiler.block(self.tiler.rows, blocks, chunk_nanoseconds(row_ns * self.row_count) / row_ns)
        self._add(blocks, row_ns * self.row_count * tile_count(parts), [], parts)

    def run_loop(self, loop: Nest) -> None:
        tiler, launch, extents = self.tiler, self.launch, self.launch.extents
        index = tiler.loops.index(loop)
        length = prod([extents[axis] for axis in loop.axes])
        if length == 0:
            return
        point_ns = loop.work(extents) / length * tiler.instruction_ns
        nanoseconds = point_ns * length * self.row_count
        in_bands = tiler.reads_columns(launch, loop)

        blocks = list(extents)
        tiler.block(tiler.rows, blocks, _BAND_COLUMNS if in_bands else 1)
        points = chunk_nanoseconds(nanoseconds) / point_ns / prod([blocks[axis] for axis in tiler.kernel.rows])
        if loop.reductions:
            points = max(points, length * self.row_count / _MOST_SAVED_TOTALS, 16 * _BAND_ROWS if in_bands else 1)
        tiler.block(loop, blocks, points)
        part_blocks = list(blocks)
        if in_bands:
            tiler.block(loop, blocks, _BAND_ROWS)
            for axis in loop.axes:
                part_blocks[axis] += -part_blocks[axis] % blocks[axis]
        inner = tiler.cuts(launch, loop, part_blocks, blocks)

        self.saved[index] = SCRATCH, self.scratch_bytes
        parts, part_bytes, part_count = [], self.plane_bytes * sum(map(plane_count, loop.reductions)), 1
        for cut in tiler.cuts(launch, loop, extents, part_blocks):
            steps = list(cut.steps)
            steps[len(launch.windows) + index] = part_bytes * part_count
            parts.append(Cut(cut.tiles, cut.axis, cut.block, steps))
            part_count *= cut.tiles
        self.scratch_bytes += part_bytes * part_count

        adds_up = bool(inner and loop.reductions)
        if adds_up:
            self.phases[index] = _CLEARED
            self._add_rows(parts, 1)
        self.phases[index] = _ADDED if adds_up else _SAVED
        self._add(blocks, nanoseconds, inner, parts)
        if loop is not tiler.loops[-1] and loop.reductions and part_count > 1:
            self.phases[index] = Phase(runs=False, joins=part_count, saves=True)
            self._add_rows([], part_count)
            part_count = 1
        self.phases[index] = Phase(runs=False, joins=part_count, saves=False)

    def finish(self) -> None:
        self._add_rows([], self.phases[-1].joins)
