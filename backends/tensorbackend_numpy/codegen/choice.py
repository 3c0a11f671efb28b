"""Choose the axis of each nest that lanes lie along, by a rough count of instructions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from tensorbackend.kernels.form import Kernel, Load, Store
from tensorbackend_numpy.codegen.nests import Nest, Walk, rows_of
from tensorbackend_numpy.codegen.widths import is_scattered, register_lanes
from tensorbackend_numpy.native.machine import Processor

MOST_ROWS = 4
"""Rows that a kernel loops over. The driver walks the others."""

# In instructions: moving one lane by itself, entering a loop, combining the lanes of a reduction, and starting a tile.
_LANE, _ENTRY, _ACROSS, _TILE = 2.0, 12.0, 30.0, 200.0


def scatter_of(kernel: Kernel) -> Store | None:
    """The store whose points may collide, if there is one."""
    return next((s for s in kernel.body if isinstance(s, Store) and s.offset is not None), None)


def best_walks(kernel: Kernel, extents: Sequence[int], processor: Processor) -> tuple[Walk, ...]:
    rows = rows_of(kernel)
    scatter = scatter_of(kernel)
    if scatter is not None:
        # Lanes keep the order of the points only if they are the innermost axis and cannot collide.
        last = kernel.rows[-1] if kernel.rows else None
        is_safe = last is not None and kernel.accesses[scatter.access].contiguous == last
        vector = last if is_safe and last is not None and not is_scattered(rows, scatter, last) else None
        return (Walk(kernel.rows[-MOST_ROWS:], vector),)
    first, *others = _best(rows, extents, processor)
    outer = [axis for axis in first.order if axis != first.vector][: 1 - MOST_ROWS]
    return first._replace(order=tuple(axis for axis in first.order if axis not in outer)), *others


def instruction_count(rows: Nest, walks: Sequence[Walk], extents: Sequence[int], processor: Processor) -> float:
    tiles = prod(extents[axis] for axis in rows.axes if axis not in walks[0].order)
    return tiles * (_TILE + _cost(rows, iter(walks), extents, processor, None))


def _best(nest: Nest, extents: Sequence[int], processor: Processor) -> list[Walk]:
    inside = [Walk(inner.axes) for inner in nest.all()][1:]
    options = []
    for axis in reversed(nest.axes):
        sunk = (*(other for other in nest.axes if other != axis), axis)
        options += [[Walk(order, axis), *inside] for order in dict.fromkeys([sunk, nest.axes])]
    options.append([Walk(nest.axes), *(walk for child in nest.children for walk in _best(child, extents, processor))])
    return min(options, key=lambda walks: _cost(nest, iter(walks), extents, processor, None))


def _cost(nest: Nest, walks: Iterator[Walk], extents: Sequence[int], processor: Processor, vector: int | None) -> float:
    """For one entry of `nest`. `vector` is the axis of the lanes around it."""
    walk = next(walks)
    lanes = register_lanes(nest, processor)
    vector = vector if walk.vector is None else walk.vector
    # A part of a vector costs as much as a whole one, and a little more for its mask.
    trips = {axis: float(extents[axis]) for axis in walk.order}
    if walk.vector is not None:
        trips[walk.vector] = extents[walk.vector] // lanes + 1.5 * bool(extents[walk.vector] % lanes)
    points = prod(trips.values())
    cost = points * (
        nest.instructions + sum(_cost(child, walks, extents, processor, vector) for child in nest.children)
    )
    if walk.order:
        finish = len(nest.reductions) * (_ENTRY if walk.vector is None else _ACROSS)
        cost += points / max(trips[walk.order[-1]], 1) * (_ENTRY + finish)
    for transfer in nest.body:
        if isinstance(transfer, Load | Store) and vector is not None and is_scattered(nest, transfer, vector):
            repeats = points
            if isinstance(transfer, Load):
                varies = nest.kernel.varies[transfer.results[0]]
                for axis in reversed(walk.order):
                    if axis in varies:
                        break
                    repeats /= max(trips[axis], 1)
            cost += repeats * lanes * _LANE * (1.5 if isinstance(transfer, Store) else 1)
    return cost
