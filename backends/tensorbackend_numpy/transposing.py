"""Run a kernel without loops in two-dimensional tiles, whatever its rank: for transposes and for short axes.

Lanes lie along a run of the axes that are innermost in the result. The other side of a tile is made of the axes that
are innermost in the operand that is laid out differently. Both sides find their elements through tables of offsets,
so one piece of code serves every permutation.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from functools import partial
from math import gcd, inf, prod
from typing import NamedTuple

from tensorbackend.kernels.form import Kernel, Let, Loop, Store
from tensorbackend.kernels.launch import Launch
from tensorbackend_numpy.codegen.choice import scatter_of
from tensorbackend_numpy.codegen.memory import CACHE_LINE
from tensorbackend_numpy.codegen.nests import Schedule, Walk, rows_of
from tensorbackend_numpy.codegen.widths import register_lanes, vector_widths
from tensorbackend_numpy.native.ir import WORD
from tensorbackend_numpy.native.machine import Processor
from tensorbackend_numpy.native.table import INSTRUCTION_NS, Cut, Grid, address_of, chunk_tiles
from tensorbackend_numpy.streaming import streamable

_DOWN, _ACROSS = 0, 1
# Elements along each side of a tile, and in all.
_ACROSS_POINTS, _MOST_ACROSS_POINTS, _DOWN_POINTS, _TILE_POINTS = 96, 1024, 256, 4096


def can_tile(kernel: Kernel) -> bool:
    has_place = any(isinstance(s, Loop) or (isinstance(s, Let) and s.op == "index") for s in kernel.body)
    return len(kernel.rows) > 1 and not has_place and scatter_of(kernel) is None


def transposes(kernel: Kernel) -> bool:
    """Whether some access runs against the order of the rows."""
    last = kernel.rows[-1]
    return any(last in access.axes and access.contiguous not in (last, None) for access in kernel.accesses)


def dense_accesses(kernel: Kernel, launch: Launch | None = None) -> frozenset[int]:
    """Those that move whole vectors. With a launch, only if they do so for a good run of it; else only the stores."""
    last = kernel.rows[-1]
    dense = {index for index, access in enumerate(kernel.accesses) if access.contiguous == last}
    if launch is None:
        return frozenset(dense & {statement.access for statement in kernel.body if isinstance(statement, Store)})
    return frozenset(
        index for index in dense if prod(_contiguous_rows(launch, [index]).values()) >= _ACROSS_POINTS // 4
    )


class _Side(NamedTuple):
    """Whole axes, innermost first, and then perhaps part of one."""

    blocks: dict[int, int]

    @property
    def points(self) -> int:
        return prod(self.blocks.values())

    def extent(self, extents: Sequence[int]) -> int:
        return prod([extents[axis] for axis in self.blocks])

    def offsets(self, strides: dict[int, int]) -> list[int]:
        offsets = [0]
        for axis, block in self.blocks.items():
            stride = strides.get(axis, 0)
            starts = range(0, block * stride, stride) if stride else [0] * block
            offsets = list(starts) if len(offsets) == 1 else [start + offset for start in starts for offset in offsets]
        return offsets


def _strides(launch: Launch, index: int) -> dict[int, int]:
    return dict(zip(launch.kernel.accesses[index].axes, launch.windows[index].strides, strict=True))


def _block(extent: int, wanted: int, multiple: int = 1) -> int:
    """About `wanted` positions of an axis, or all of it if little would remain."""
    return extent if extent < 2 * wanted else min(wanted + -wanted % multiple, extent)


def _contiguous_rows(launch: Launch, dense: Sequence[int]) -> dict[int, int]:
    """The extents of the last rows, innermost first, as far as the `dense` accesses stay contiguous."""
    layouts = [(_strides(launch, index), launch.kernel.accesses[index].itemsize) for index in dense]
    rows: dict[int, int] = {}
    size = 1
    for axis in reversed(launch.kernel.rows):
        extent = launch.extents[axis]
        for strides, unit in layouts:
            if extent > 1 and strides.get(axis) != size * unit:
                return rows
        rows[axis] = extent
        size *= extent
    return rows


def _across(rows: dict[int, int], points: int, width: int) -> _Side:
    """About so many points of the contiguous `rows`, in whole vectors if they are cut."""
    blocks: dict[int, int] = {}
    size = 1
    for axis, extent in rows.items():
        blocks[axis] = _block(extent, -(-points // size), width // gcd(width, size))
        size *= blocks[axis]
        if size >= points:
            break
    return _Side(blocks)


def _down(launch: Launch, across: _Side, order: list[int]) -> _Side:
    """The first axes in `order` that `across` lacks, until with those that it has they make a long run."""
    blocks: dict[int, int] = {}
    run = 1
    for axis in order:
        extent = launch.extents[axis]
        if axis not in across.blocks:
            blocks[axis] = _block(extent, -(-_DOWN_POINTS // run))
        run *= extent
        if run >= _DOWN_POINTS or across.blocks.get(axis, extent) < extent:
            break
    return _Side(blocks)


class Tiled:
    def __init__(self, kernel: Kernel, dense: frozenset[int], processor: Processor) -> None:
        self._kernel, self._dense = kernel, sorted(dense)
        accesses = tuple(
            access._replace(axes=(_DOWN, _ACROSS) if access.axes else (), contiguous=_ACROSS if i in dense else None)
            for i, access in enumerate(kernel.accesses)
        )
        flat = Kernel(2, (_DOWN, _ACROSS), accesses, kernel.param_count, kernel.body)
        tabled = {(i, axis) for i, access in enumerate(accesses) for axis in access.axes if axis != access.contiguous}
        # With the lanes outside, their offsets stay in registers and each walks along its own cache lines.
        self.schedule = Schedule(flat, (Walk((_ACROSS, _DOWN), _ACROSS),), frozenset(tabled))
        rows = rows_of(flat)
        self._gathered = [i for i, access in enumerate(accesses) if access.axes and i not in dense]
        self._lanes = register_lanes(rows, processor)
        self._width = max(vector_widths(rows, _ACROSS, processor))
        self._point_cost = (rows.instructions + len(accesses)) / self._lanes + 2 * len(self._gathered)

    def cost(self, launch: Launch) -> float:
        across = min(prod(_contiguous_rows(launch, self._dense).values()), _ACROSS_POINTS)
        return prod(launch.extents) * self._point_cost * (1 + self._lanes / across)

    def bind(self, function: int) -> Callable[[Launch], list[Grid]]:
        return partial(self._steps, function)

    def _steps(self, function: int, launch: Launch) -> list[Grid]:
        kernel, extents = self._kernel, launch.extents
        strides = [_strides(launch, index) for index in range(len(kernel.accesses))]
        guide = max((strides[index] for index in self._gathered), key=len, default={})
        order = sorted(kernel.rows, key=lambda axis: (abs(guide.get(axis, 0)) or inf, -kernel.rows.index(axis)))
        rows, points = _contiguous_rows(launch, self._dense), prod(extents)
        across = _across(rows, _ACROSS_POINTS, self._width)
        down = _down(launch, across, order)
        if across.points * down.points < min(points, _TILE_POINTS):
            wider = _across(rows, min(_TILE_POINTS // down.points, _MOST_ACROSS_POINTS), self._width)
            across, down = wider, _down(launch, wider, order)

        sides = (down, across)
        tables, starts = array("q"), []
        for index, access in enumerate(self.schedule.kernel.accesses):
            for axis in access.axes:
                starts.append(len(tables))
                if (index, axis) in self.schedule.tabled:
                    tables.fromlist(sides[axis].offsets(strides[index]))
        numbers = [*(side.extent(extents) for side in sides), *(side.points for side in sides)]
        numbers += [address_of(tables) + WORD * start for start in starts]
        numbers += launch.params
        numbers.append(self._streams(launch, strides, across))

        blocks = down.blocks | across.blocks
        cuts = [_cut(axis, extents[axis], sides, strides) for axis in order if blocks.get(axis, 1) < extents[axis]]
        nanoseconds = points * self._point_cost * INSTRUCTION_NS
        pointers = [window[:2] for window in launch.windows]
        return [Grid(function, pointers, 2, numbers, nanoseconds, cuts, chunk_tiles(cuts, nanoseconds), keep=tables)]

    def _streams(self, launch: Launch, strides: list[dict[int, int]], across: _Side) -> bool:
        """A tile writes a cache line here and one there, so each vector must fill its lines."""
        stores = streamable(launch.kernel, launch, scattered=True)
        for index in stores:
            steps = [stride for axis, stride in strides[index].items() if axis not in across.blocks]
            steps += [launch.windows[index].offset, self._width * self._kernel.accesses[index].itemsize]
            if any(step % CACHE_LINE for step in steps):
                return False
        # It does not pay beside an operand that is read a line here and a line there.
        return bool(stores) and set(self._dense) == set(stores)


def _cut(axis: int, extent: int, sides: tuple[_Side, _Side], strides: list[dict[int, int]]) -> Cut:
    for index, side in enumerate(sides):
        if axis in side.blocks:
            block = side.blocks[axis]
            return Cut(-(-extent // block), index, side.points, [block * each.get(axis, 0) for each in strides])
    return Cut(extent, _DOWN, 0, [each.get(axis, 0) for each in strides])
