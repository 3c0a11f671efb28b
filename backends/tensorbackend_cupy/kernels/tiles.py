"""Kernels that read in one order and write in another: tiles pass through shared memory.

A tile is a box that holds a run of neighbours in the order of the loads and a run in the order of the stores. Its
shape is a run-time value, and spans as many short axes as those runs need, so rank does not matter. Each thread finds
its few places within a tile once, and then its block visits many tiles.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from math import prod
from operator import mul

from tensorbackend.kernels.form import Kernel, Let, Load
from tensorbackend.kernels.launch import Launch
from tensorbackend_cupy.kernels import sizes
from tensorbackend_cupy.kernels.flat import Flat
from tensorbackend_cupy.kernels.scalars import element_type, memory_type
from tensorbackend_cupy.kernels.sizes import BLOCK, WARP, Configuration, Schedule, ceil_divide
from tensorbackend_cupy.kernels.writer import Writer, cost, is_plain

_TILE = 4 * BLOCK
_TILE_RANK = 10  # A tile spans at least two points on each of its axes.
_FIXED_FIGURES = 3  # CUT_A, CUT_B and SLOT.
# Beyond these, registers or shared memory run short, or arithmetic hides the cost of scattered loads.
_MAX_FIGURES, _MAX_STAGED_BYTES, _MAX_COST = 10, 32, 150
_CACHE_LINE = 128
# Finding its places costs a block more for each axis of the tile, so it then visits more tiles.
_MIN_BLOCKS, _TURNS_PER_AXIS, _MOST_TURNS = 512, 4, 32


def staged_loads(kernel: Kernel) -> list[Load]:
    """The loads of a kernel without loops that may gain from tiles; none if it is not to be tiled."""
    if len(kernel.rows) < 2 or _FIXED_FIGURES + len(kernel.accesses) + len(_indexed_axes(kernel)) > _MAX_FIGURES:
        return []
    last, accesses = kernel.rows[-1], kernel.accesses
    loads = [s for s in kernel.body if isinstance(s, Load) and is_plain(s) and len(accesses[s.access].axes) > 1]
    across = [load for load in loads if last in accesses[load.access].axes and accesses[load.access].contiguous != last]
    if not across and len(loads) == 1 and len(accesses[loads[0].access].axes) == len(kernel.rows) > 2:
        across = loads  # The last axis stays in place, but may prove short.
    if not across or cost(kernel.body) > _MAX_COST:
        return []
    return across[: _MAX_STAGED_BYTES // max(accesses[load.access].itemsize for load in across)]


def _indexed_axes(kernel: Kernel) -> list[int]:
    return sorted({let.literal for let in kernel.body if isinstance(let, Let) and let.op == "index"})


class _TileWriter(Writer):
    """Addresses come from the places `corner` and `here`, not from positions."""

    def strided_offset(self, number: int) -> str:
        return f"corner.at[{_FIXED_FIGURES + number}] + here.at[{_FIXED_FIGURES + number}]"


class Tiles(Flat):
    """Has `Flat`'s entry points too, for launches whose strides turn out to need no tiles."""

    headers = ("tiles",)

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.entries += ("tiles32", "tiles64")
        self._staged = staged_loads(kernel)
        self._indexed = _indexed_axes(kernel)
        self._figures = _FIXED_FIGURES + len(kernel.accesses) + len(self._indexed)
        self._tile_rank = min(len(kernel.rows), _TILE_RANK)

    def text(self) -> str:
        out = _TileWriter(self.kernel)
        out.line("")
        corners, within = (f"Walk<{rank}, {self._figures}>" for rank in (len(self.kernel.rows), self._tile_rank))
        out.structure("Tiling", ["i64 cut_extents[2];", f"{corners} corners;", f"{within} reads, writes;"])
        out.line("template <class I>")
        with out.block(f"DEVICE void tiles({out.parameters('const Sizes& s', 'const Tiling& t')})"):
            out.apply_offsets()
            self._write_body(out)
        for bits in (32, 64):
            out.entry(f"tiles{bits}", f"tiles<i{bits}>", "const Sizes s", "const Tiling t")
        return super().text() + out.text

    def _write_body(self, out: Writer) -> None:
        staged = [(load, self.kernel.accesses[load.access], load.results[0]) for load in self._staged]
        place = f"Place<I, {self._figures}>"
        out.line(
            *(f"__shared__ {element_type(access)} tile{name}[TILE + TILE / WARP];" for _, access, name in staged),
            f"__shared__ {place} corners[{_MOST_TURNS}];",
            "const int turns = (int(t.corners.count) - 1 - int(blockIdx.x)) / int(gridDim.x) + 1;",
        )
        with out.block("if (int(threadIdx.x) < turns)"):
            out.line(
                f"{place} corner[1];",
                "locate(t.corners, blockIdx.x + threadIdx.x * gridDim.x, corner);",
                "corners[threadIdx.x] = corner[0];",
            )
        out.line(
            f"{place} reads[PER_THREAD], writes[PER_THREAD];",
            "locate(t.reads, threadIdx.x, reads);",
            "locate(t.writes, threadIdx.x, writes);",
            "__syncthreads();",
            *(f"{element_type(access)} held{name}[PER_THREAD];" for _, access, name in staged),
            "// Each turn asks for a tile, and writes the one before while it waits.",
            "#pragma unroll 1",
        )
        with out.block("for (int turn = 0; turn <= turns; ++turn)"):
            with out.block("if (turn < turns)"), _each_point(out, "turn", "reads"):
                for load, access, name in staged:
                    out.line(f"held{name}[n] = load<{memory_type(access)}, {access.parts}>({out.address(load)});")
            with out.block("if (turn > 0)"), _each_point(out, "turn - 1", "writes"):
                self._write_point(out)
            out.line("__syncthreads();")
            with out.block("if (turn < turns)"), _each_point(out, "turn", "reads"):
                out.line(*(f"tile{name}[padded(here.at[SLOT])] = held{name}[n];" for _, _, name in staged))
            out.line("__syncthreads();")

    def _write_point(self, out: Writer) -> None:
        for figure, axis in enumerate(self._indexed, self._figures - len(self._indexed)):
            out.line(f"const I x{axis} = corner.at[{figure}] + here.at[{figure}];")
        for statement in self.kernel.body:
            if isinstance(statement, Load) and statement in self._staged:
                out.unpack(statement, f"tile{statement.results[0]}[padded(n * BLOCK + threadIdx.x)]")
            else:
                out.statement(statement)

    def schedule(self, launch: Launch) -> Schedule:
        extents, rows = launch.extents, self.kernel.rows
        strides = [
            dict(zip(access.axes, window.strides, strict=True))
            for access, window in zip(self.kernel.accesses, launch.windows, strict=True)
        ]
        first = self._staged[0].access
        store_order = [axis for axis in reversed(rows) if extents[axis] > 1]
        load_order = sorted(store_order, key=lambda axis: abs(strides[first].get(axis, 0)) or float("inf"))
        flat = super().schedule(launch)
        if not _gains_from_tiles(extents, load_order, store_order, self.kernel.accesses[first].itemsize):
            return flat

        tile = _tile_shape(extents, load_order, store_order)
        cuts = [axis for axis, size in tile.items() if extents[axis] % size]
        steps, slot = {}, 1
        for axis in store_order:
            is_cut = [int(cuts[place : place + 1] == [axis]) for place in range(2)]
            offsets = [each.get(axis, 0) for each in strides]
            steps[axis] = [*is_cut, slot, *offsets, *(int(axis == indexed) for indexed in self._indexed)]
            slot *= tile.get(axis, 1)

        corners = [
            (ceil_divide(extents[axis], tile.get(axis, 1)), [step * tile.get(axis, 1) for step in steps[axis]])
            for axis in _order_of_tiles(extents, tile, [store_order, load_order])
        ]
        words = [*[*(extents[axis] for axis in cuts), 1, 1][:2], *self._walk_words(corners, len(rows))]
        for order in (load_order, store_order):
            words += self._walk_words([(tile[axis], steps[axis]) for axis in order if axis in tile], self._tile_rank)
        count = prod(extent for extent, _ in corners)
        blocks = max(min(count, _MIN_BLOCKS), ceil_divide(count, min(_TURNS_PER_AXIS * len(tile), _MOST_TURNS)))
        [call] = flat.calls
        entry = call.entry.replace("flat", "tiles")
        return Schedule((Configuration(entry, (blocks,), (*call.structures, sizes.structure(words))),))

    def _walk_words(self, axes: Iterable[tuple[int, list[int]]], capacity: int) -> list[int]:
        """A `Walk`, from each axis's extent and steps. No device holds 2**31 tiles, so it divides in 32 bits."""
        moving = [(extent, steps) for extent, steps in axes if extent > 1]
        counts = list(accumulate((extent for extent, _ in moving), mul, initial=1))
        common = max(number for number, count in enumerate(counts) if BLOCK % count == 0)
        words = [counts[-1], len(moving), common, BLOCK // counts[common]]
        for extent, steps in moving:
            words += (*sizes.divisor_words(extent, wide=False), *steps)
        return words + [0] * ((capacity - len(moving)) * (3 + self._figures))


@contextmanager
def _each_point(out: Writer, turn: str, places: str) -> Iterator[None]:
    """This thread's points in the tile of that turn."""
    out.line(f"const auto corner = corners[{turn}];", "const Room room = room_from(corner, t.cut_extents);")
    out.line("#pragma unroll")
    with out.block("for (int n = 0; n < PER_THREAD; ++n)"):
        out.line(f"const auto& here = {places}[n];", "if (!room.holds(here)) continue;")
        yield


def _gains_from_tiles(extents: Sequence[int], load_order: list[int], store_order: list[int], size: int) -> bool:
    if prod(extents[axis] for axis in store_order) < _TILE:
        return False
    for load_axis, store_axis in zip(load_order, store_order, strict=True):
        if load_axis != store_axis:
            return size < _CACHE_LINE
        size *= extents[load_axis]
    return False


def _order_of_tiles(extents: Sequence[int], tile: dict[int, int], orders: list[list[int]]) -> list[int]:
    """The axes along which tiles follow each other, fastest first. Each lengthens the shorter of the two runs.

    Tiles that are in flight together then share the cache lines at their edges, on the side of the loads too.
    """
    chosen = [axis for axis, size in tile.items() if size == extents[axis]]

    def run(order: list[int]) -> tuple[int, int]:
        """How many neighbours the axes so far cover, and the axis that ends them."""
        place, axis = next((place, axis) for place, axis in enumerate(order) if axis not in chosen)
        return prod(extents[each] for each in order[:place]) * tile.get(axis, 1), axis

    while len(chosen) < len(orders[0]):
        chosen.append(min(map(run, orders), key=lambda pair: pair[0])[1])
    return chosen


def _tile_shape(extents: Sequence[int], load_order: list[int], store_order: list[int]) -> dict[int, int]:
    """The tile's size along each axis where that is above 1. Each order leaves at most one axis partly covered."""

    def covering(runs: Sequence[int]) -> dict[int, int]:
        tile: dict[int, int] = {}
        for order, run in zip((load_order, store_order), runs, strict=True):
            for axis in order:
                if run < 2:
                    break
                tile[axis] = max(tile.get(axis, 1), min(extents[axis], run))
                run //= extents[axis]
        return tile

    # Runs of a warp always fit. Where the two share axes or fall short, there is room to lengthen them.
    runs = [WARP, WARP]
    for factor in (2, 1.25):
        growing = [1, 0]
        while growing:
            side = growing.pop(0)
            longer = [int(run * factor) if place == side else run for place, run in enumerate(runs)]
            if longer[side] <= _TILE and prod(covering(longer).values()) <= _TILE:
                runs = longer
                growing.append(side)
    return covering(runs)
