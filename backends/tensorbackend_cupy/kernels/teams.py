"""Kernels with loops: a team of threads shares each row's outer loops, and joins its results by shuffles.

The team's shape is a run-time value, so one entry point serves for a thread, part of a warp, a warp or a block to a
row, with neighbouring threads along the loop or, for column reductions, across the rows. When there are too few rows
to fill the device, several blocks share each: a launch for each loop leaves their partial results in scratch memory,
and later launches join those. Shapes follow from sizes alone, so the bits of a sum are the same on every device.

Where several loops read the same row, as in softmax, the entry point `held` keeps a short enough row in registers,
and `held_by_block` a longer one, in a block of up to 1,024 threads. Very short rows are left to short_rows.py.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import NamedTuple

from tensorbackend.kernels.form import Kernel, Load, Loop, Reduction, Store, walk
from tensorbackend.kernels.launch import Launch
from tensorbackend_cupy.kernels import sizes
from tensorbackend_cupy.kernels.scalars import TYPES, accumulator
from tensorbackend_cupy.kernels.short_rows import ShortRows
from tensorbackend_cupy.kernels.sizes import BLOCK, WARP, Configuration, Schedule, ceil_divide
from tensorbackend_cupy.kernels.writer import Writer, cost, index_widths, is_packed, lanes_for

# Enough to fill a large device about twice.
_BLOCKS_WANTED = 2048
_CHUNKS_PER_THREAD = 4
# Splitting costs a launch, which must save at least this many steps of each thread.
_STEPS_WORTH_SPLITTING = 16
# A thread keeps so many chunks in all, and its code has a copy of each body for each point that it keeps.
_MOST_HELD, _HELD_BUDGET, _BLOCK_BUDGET = 8, 800, 1600
_LARGEST_BLOCK = WARP * WARP
_PARTIAL_BYTES = 8
_WHOLE = -1  # The phase of a launch that is not split.


class _Shape(NamedTuple):
    """The `Teams` structure, but for its phase."""

    members: int
    member_shift: int
    rows_per_block: int
    row_shift: int
    parts: int


class Teams:
    headers = ("teams",)

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._widths = index_widths(kernel)
        self.entries = tuple(f"teams{bits}" for bits in self._widths)
        self._loops = [statement for statement in kernel.body if isinstance(statement, Loop)]
        self._inner = [
            statement for loop in self._loops for statement in walk(loop.body) if isinstance(statement, Loop)
        ]
        self._row_stores = [statement for statement in kernel.body if isinstance(statement, Store)]
        self._reductions = [reduction for loop in self._loops for reduction in loop.reductions]
        self._nests = [kernel.rows, *(loop.axes for loop in (*self._loops, *self._inner))]
        # One width for all loops, so that the thread that loads an element in one is the one that stores it in another.
        self._lanes = 1 if self._inner else min(lanes_for(kernel, loop.axes[-1], loop.body) for loop in self._loops)
        self._held = min(self._chunks_held(_MOST_HELD, _HELD_BUDGET), _CHUNKS_PER_THREAD)
        # The largest block leaves a thread 64 registers, of which arithmetic in double precision needs most.
        most = _MOST_HELD // 2 if "float64" in kernel.dtypes.values() else _MOST_HELD
        self._held_by_block = self._held and self._chunks_held(most, _BLOCK_BUDGET)
        self._short_rows = ShortRows.of(kernel)
        optional = {"held": self._held, "held_by_block": self._held_by_block, ShortRows.entry: self._short_rows}
        self.entries += tuple(name for name, exists in optional.items() if exists)

    def _chunks_held(self, most: int, budget: int) -> int:
        """How many chunks of a row a thread can keep from one loop to the next; 0 if that would gain nothing."""
        loads = [load for loop in self._loops for load in self._streams(loop)]
        count, along = len({load.access for load in loads}), self._loops[0].axes[-1]
        if self._inner or len({loop.axes for loop in self._loops}) > 1 or count == len(loads):
            return 0
        if not all(is_packed(self.kernel, load, along) for load in loads):
            return 0
        each = self._lanes * max(cost(loop.body) for loop in self._loops)
        chunks = min(most // count, budget // each)
        return chunks and 1 << chunks.bit_length() - 1

    def _streams(self, loop: Loop) -> list[Load]:
        """The loop's loads that no other row or point shares."""
        accesses, axes = self.kernel.accesses, {*self.kernel.rows, *loop.axes}
        return [s for s in loop.body if isinstance(s, Load) and axes <= set(accesses[s.access].axes)]

    def text(self) -> str:
        kernel, out = self.kernel, Writer(self.kernel)
        loops = [sizes.nest_field(f"loop{number}", loop.axes) for number, loop in enumerate(self._loops)]
        out.structure(
            "Sizes", [*sizes.launch_fields(kernel), sizes.nest_field("rows", kernel.rows), *loops, "Teams teams;"]
        )
        out.line("template <class I, int LANES>")
        with out.block(f"DEVICE void teams({out.parameters('i64* partials', 'const Sizes& s')})"):
            out.line("const int parts = s.teams.parts, part = blockIdx.y, phase = s.teams.phase;")
            self._write_body(out, self._write_loop)
        for bits in self._widths:
            out.entry(f"teams{bits}", f"teams<i{bits}, {self._lanes}>", "i64* partials", "const Sizes s")
        if self._held:
            out.line("", "template <class I, int LANES, int HELD, bool BY_BLOCK>")
            with out.block(f"DEVICE void holding({out.parameters('const Sizes& s')})"):
                self._write_body(out, partial(self._write_held_loop, held=set()))
            out.entry("held", f"holding<i32, {self._lanes}, {self._held}, false>", "const Sizes s")
        if self._held_by_block:
            function = f"holding<i32, {self._lanes}, {self._held_by_block}, true>"
            out.entry("held_by_block", function, "const Sizes s", kind="LARGE_ENTRY")
        return out.text + (self._short_rows.text() if self._short_rows else "")

    def _write_body(self, out: Writer, write_loop: Callable[[Writer, Loop, int], None]) -> None:
        out.line(
            "const int members = s.teams.members, mask = (members - 1) << s.teams.member_shift;",
            "const int member = (threadIdx.x & mask) >> s.teams.member_shift;",
            "const I rows = s.rows.count, rows_per_block = s.teams.rows_per_block;",
            "const I team = I(threadIdx.x >> s.teams.row_shift) & (rows_per_block - 1);",
            "const I row = I(blockIdx.x) * rows_per_block + team;",
            "// Threads past the last row stay, for the barriers.",
            "const bool live = row < rows;",
        )
        out.apply_offsets()
        out.positions(self.kernel.rows, "rows", "least(row, rows - 1)")
        number = 0
        for statement in self.kernel.body:
            if isinstance(statement, Loop):
                write_loop(out, statement, number)
                number += 1
            elif not isinstance(statement, Store):
                out.statement(statement, "live")
        if self._row_stores:
            out.line("// Another member may not yet have loaded what is replaced here.", "__syncthreads();")
        for store in self._row_stores:
            out.statement(store, "live && member == 0")

    def _write_loop(self, out: Writer, loop: Loop, number: int) -> None:
        out.line(*map(accumulator, loop.reductions))
        with out.block(f"if (live && phase <= {number})"):
            out.before_loop(loop)
            count = f"I(s.loop{number}.count)"
            with out.block(f"for (I chunk = part * members + member; chunk < {count}; chunk += parts * members)"):
                out.chunk(loop, f"loop{number}")
                out.settle(loop, every=4)
        if loop.reductions:
            with out.block("else if (live)"):
                out.line("#pragma unroll 4")
                with out.block("for (int other = member; other < parts; other += members)"):
                    for r in loop.reductions:
                        out.line(f"r{r.result}.take({self._partial(r, 'other')});", f"r{r.result}.settle();")
        out.line(*(f"const {TYPES[r.dtype]} v{r.result} = {_across_team(r)};" for r in loop.reductions))
        with out.block(f"if (phase == {number})"):
            out.line(*(f"if (live && member == 0) {self._partial(r, 'part')} = v{r.result};" for r in loop.reductions))
            out.line("return;")

    def _write_held_loop(self, out: Writer, loop: Loop, number: int, held: set[int]) -> None:
        """`held` has the accesses that earlier loops have loaded, and gains this one's."""
        nest = f"loop{number}"
        if loads := {load.access: load for load in self._streams(loop) if load.access not in held}:
            held.update(loads)
            out.line(*(f"{out.pack_type(load)} held{access}[HELD] = {{}};" for access, load in loads.items()))
            with _each_held_chunk(out, nest):
                out.find_chunk(loop, nest)
                out.line(*(f"if (inside) held{access}[n] = {out.load_pack(load)};" for access, load in loads.items()))
        out.line(*map(accumulator, loop.reductions))
        with _each_held_chunk(out, nest):
            out.chunk(loop, nest, held, "inside")
            out.line(*(f"if (n % 4 == 3 && n + 1 < HELD) r{r.result}.settle();" for r in loop.reductions))
        for r in loop.reductions:
            by_block = f"across_block<{r.combine.title()}>(r{r.result}.result())"
            out.line(f"const {TYPES[r.dtype]} v{r.result} = BY_BLOCK ? {by_block} : {_across_team(r)};")

    def _partial(self, reduction: Reduction, part: str) -> str:
        number = self._reductions.index(reduction)
        return f"*({TYPES[reduction.dtype]}*)&partials[({number} * rows + row) * parts + {part}]"

    def schedule(self, launch: Launch) -> Schedule:
        wide = 32 not in self._widths or sizes.is_wide(launch, self._nests)
        rows = sizes.nest_words(launch, self.kernel.rows, 1, wide)
        loops = [sizes.nest_words(launch, loop.axes, self._lanes, wide) for loop in self._loops]
        chunks, longest = max((words[0], number) for number, words in enumerate(loops))
        shape = self._shape(launch, rows[0], chunks, self._loops[longest])
        members = _power_of_two(ceil_divide(chunks, self._held_by_block or 1))
        is_long = shape.members == BLOCK and shape.parts == 1 and self._held * BLOCK < chunks
        by_block = self._held_by_block and is_long and members <= _LARGEST_BLOCK and not wide
        if by_block:
            shape = _Shape(members, 0, 1, 0, 1)
        words = [*sizes.launch_words(launch), *rows, *(word for loop in loops for word in loop), *shape]
        blocks = ceil_divide(rows[0], shape.rows_per_block)

        def call(phase: int, parts: int) -> Configuration:
            return Configuration("teams64" if wide else "teams32", (blocks, parts), (sizes.structure([*words, phase]),))

        if self._short_rows and not wide and (grid := self._short_rows.grid(launch)):
            return Schedule((call(_WHOLE, 1)._replace(entry=ShortRows.entry, grid=grid),))
        if by_block:
            return Schedule((call(_WHOLE, 1)._replace(entry="held_by_block", threads=members),))
        # All that a thread can hold is computed, so most of it must be of use.
        is_short = shape.parts == 1 and shape.members > 1 and chunks <= self._held * shape.members < 2 * chunks
        if is_short and not wide:
            return Schedule((call(_WHOLE, 1)._replace(entry="held"),))
        if shape.parts == 1:
            return Schedule((call(_WHOLE, 1),), 0)
        calls = [call(phase, shape.parts) for phase in range(len(loops))]
        if self._row_stores:
            calls.append(call(len(loops), 1))
        return Schedule(tuple(calls), len(self._reductions) * rows[0] * shape.parts * _PARTIAL_BYTES)

    def _shape(self, launch: Launch, rows: int, chunks: int, loop: Loop) -> _Shape:
        filling = _power_of_two(ceil_divide(_BLOCKS_WANTED * BLOCK, rows))
        by_columns = self._rows_are_adjacent(launch, loop)
        if by_columns:
            members = max(BLOCK // _power_of_two(rows), min(filling, _power_of_two(chunks), BLOCK // WARP))
        else:
            # Unless one thread can take a whole row, fewer than eight would not fill a cache line between them.
            fewest = 1 if chunks <= _CHUNKS_PER_THREAD else 8
            sharing = ceil_divide(chunks, self._held) if self._held else chunks // _CHUNKS_PER_THREAD
            wanted = max(_power_of_two(sharing), fewest, filling)
            members = min(wanted, _power_of_two(chunks), BLOCK)
        rows_per_block = BLOCK // members

        steps = ceil_divide(chunks, members)
        step_cost = max([1, *(prod(launch.extents[axis] for axis in inner.axes) for inner in self._inner)])
        parts = _BLOCKS_WANTED // ceil_divide(rows, rows_per_block)
        if parts < 4 or steps * step_cost < _STEPS_WORTH_SPLITTING * len(self._loops):
            parts = 1
        # One team joins all the parts, so they must not be too many for it.
        parts = max(min(parts, steps, steps * step_cost // _CHUNKS_PER_THREAD, 64 * members), 1)
        if by_columns:
            return _Shape(members, rows_per_block.bit_length() - 1, rows_per_block, 0, parts)
        return _Shape(members, 0, rows_per_block, members.bit_length() - 1, parts)

    def _rows_are_adjacent(self, launch: Launch, loop: Loop) -> bool:
        """Whether the loop's largest operand has a shorter step to the next row than along the loop."""
        if not self.kernel.rows:
            return False
        across, along = self.kernel.rows[-1], loop.axes[-1]
        best = (0, False)
        for statement in walk(loop.body):
            if isinstance(statement, Load | Store):
                axes = self.kernel.accesses[statement.access].axes
                strides = dict(zip(axes, map(abs, launch.windows[statement.access].strides), strict=True))
                if strides.get(along):
                    size = prod(launch.extents[axis] for axis, stride in strides.items() if stride)
                    best = max(best, (size, 0 < strides.get(across, 0) < strides[along]))
        return best[1]


@contextmanager
def _each_held_chunk(out: Writer, nest: str) -> Iterator[None]:
    """Chunks past the end are computed too. With no branch, the compiler computes only once what loops share."""
    out.line("#pragma unroll")
    with out.block("for (int n = 0; n < HELD; ++n)"):
        out.line(
            f"const I chunk = least<I>(member + n * members, I(s.{nest}.count) - 1);",
            "const bool inside = live && chunk == member + n * members;",
        )
        yield


def _across_team(r: Reduction) -> str:
    return f"across_team<{r.combine.title()}>(r{r.result}.result(), mask)"


def _power_of_two(n: int) -> int:
    """The least that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()
