"""The int64 tables that tell the driver what to run.

A step calls one native function, `void(frame, numbers)`, once for each tile of a grid. `numbers` is the same for every
tile. `frame` holds the tile's pointers, then its origin along each axis. Threads take whole chunks of tiles.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from enum import IntEnum
from math import prod
from typing import NamedTuple

SCRATCH = -1
"""The buffer that the driver allocates for one run."""

ADDRESS = -2
"""The buffer whose offsets are addresses."""

INSTRUCTION_NS = 0.25
"""About what a vector instruction takes."""

PARALLEL_NS = 16_000
"""Shorter work gains less from other threads than it costs to hand over."""

POLL_NS = 30_000_000
"""How much work a thread does between looks for Ctrl-C."""


class Cut(NamedTuple):
    """One dimension of a grid."""

    tiles: int
    axis: int
    block: int
    """How far each tile moves the origin along `axis`."""
    steps: Sequence[int]
    """How far each tile moves each pointer, in bytes."""


class Step(NamedTuple):
    function: int
    pointers: Sequence[tuple[int, int]]
    """A buffer and a byte offset each."""
    axis_count: int
    numbers: Sequence[int]
    nanoseconds: float
    """A rough estimate, for one thread."""
    cuts: Sequence[Cut] = ()
    """The one that changes fastest comes first."""
    chunk_tiles: int = 1
    most_threads: int = 1 << 20
    """With 1, the tiles run in order."""
    blas_threads: int = 0
    """As `Header.BLAS`."""
    scratch_bytes: int = 0
    keep: object = None
    """What `numbers` points into."""


class Header(IntEnum):
    """A table starts with these words. The index of each argument that it uses follows, then the steps."""

    SUCCESSOR = 0  # The address of a table to run instead, or 0.
    PATIENCE = 1  # Calls left until Python is asked for a successor.
    WORKERS = 2  # The address of the workers' shared state, or 0 if no step is parallel.
    BLAS = 3  # The address of the BLAS threads' state, or 0 if they need no holding back.
    NANOSECONDS = 4
    SCRATCH_BYTES = 5
    ARGUMENTS = 6
    BUFFERS = 7
    STEPS = 8
    END = 9


class Record(IntEnum):
    """A step starts with these words. Its pointers, cuts and numbers follow."""

    LENGTH = 0
    FUNCTION = 1
    POINTERS = 2
    AXES = 3
    CUTS = 4
    TILES = 5
    CHUNK_TILES = 6
    CHUNKS = 7
    CHUNK_NS = 8
    THREADS = 9  # The most that are to work on it.
    END = 10


def chunk_nanoseconds(nanoseconds: float) -> float:
    """Enough chunks to keep many threads level, each long enough to hide the cost of claiming it."""
    return min(max(nanoseconds / 128, PARALLEL_NS / 4), 250_000)


def chunk_tiles(cuts: Sequence[Cut], nanoseconds: float) -> int:
    return max(int(chunk_nanoseconds(nanoseconds) / nanoseconds * prod([cut.tiles for cut in cuts])), 1) if cuts else 1


def encode(steps: Sequence[Step], patience: int, workers: int) -> array[int]:
    slots = {SCRATCH: 0, ADDRESS: 1}
    records: list[int] = []
    any_parallel, blas = False, 0
    for step in steps:
        tiles = prod([cut.tiles for cut in step.cuts])
        chunks = -(-tiles // step.chunk_tiles)
        threads = min(chunks, int(2 * step.nanoseconds / PARALLEL_NS) or 1, step.most_threads) if workers else 1
        any_parallel |= threads > 1
        blas |= step.blas_threads
        start = len(records)
        records += (0, step.function, len(step.pointers), step.axis_count, len(step.cuts), tiles, step.chunk_tiles)
        records += (chunks, min(int(step.nanoseconds / chunks) + 1, POLL_NS), threads)
        for buffer, offset in step.pointers:
            records += (slots.setdefault(buffer, len(slots)), offset)
        for cut in step.cuts:
            records += (cut.tiles, cut.axis, cut.block, *cut.steps)
        records += step.numbers
        records[start] = len(records) - start
    nanoseconds = int(min(sum([step.nanoseconds for step in steps]), POLL_NS))
    scratch_bytes = max([step.scratch_bytes for step in steps], default=0)
    header = [0, patience, workers if any_parallel else 0, blas, nanoseconds, scratch_bytes]
    return array("q", [*header, max(slots) + 1, len(slots) - 2, len(steps), *list(slots)[2:], *records])


def address_of(words: array[int]) -> int:
    return words.buffer_info()[0]
