"""The int64 tables that tell the driver what to run.

A step calls one native function, `void(frame, numbers)`, once for each tile of a grid. `numbers` is the same for every
tile. `frame` holds the tile's pointers, then its origin along each axis. Threads take whole chunks of tiles.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from enum import IntEnum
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

ANY_THREADS = 1 << 20


class Cut(NamedTuple):
    """One dimension of a grid."""

    tiles: int
    axis: int
    block: int
    """How far each tile moves the origin along `axis`."""
    steps: Sequence[int]
    """How far each tile moves each pointer, in bytes."""


class Grid(NamedTuple):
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
    most_threads: int = ANY_THREADS
    """With 1, the tiles run in order."""
    blas_threads: int = 0
    """As `Header.BLAS`."""
    scratch_bytes: int = 0
    keep: object = None
    """What `numbers` points into."""


class Header(IntEnum):
    """A table starts with these words. The index of each argument that it uses follows, then the steps."""

    SUCCESSOR = 0  # The address of a table to run instead, or 0.
    COUNTDOWN = 1  # Calls left until Python is asked for a successor.
    WORKERS = 2  # The address of the workers' shared state, or 0 if no step is parallel.
    BLAS = 3  # The address of the BLAS threads' state, or 0 if they need no holding back.
    NANOSECONDS = 4
    SCRATCH_BYTES = 5
    ARGUMENTS = 6
    BUFFERS = 7
    STEPS = 8
    IS_NEW = 9  # It has not run yet.
    END = 10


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
    WHILE_WAITING = 10  # A function of the data, which the caller calls now and then while it waits for others, or 0.
    END = 11


def tile_count(cuts: Sequence[Cut]) -> int:
    count = 1
    for cut in cuts:
        count *= cut.tiles
    return count


def chunk_nanoseconds(nanoseconds: float) -> float:
    """Enough chunks to keep many threads level, each long enough to hide the cost of claiming it."""
    return min(max(nanoseconds / 128, PARALLEL_NS / 4), 250_000)


def chunk_tiles(cuts: Sequence[Cut], nanoseconds: float) -> int:
    return max(int(chunk_nanoseconds(nanoseconds) / nanoseconds * tile_count(cuts)), 1) if cuts else 1


def encode(steps: Sequence[Grid], countdown: int, workers: int) -> array[int]:
    slots = {SCRATCH: 0, ADDRESS: 1}
    records: list[int] = []
    any_parallel, blas, total_ns, most_scratch = False, 0, 0.0, 0
    for function, pointers, axes, numbers, nanoseconds, cuts, per_chunk, threads, blas_threads, scratch, _ in steps:
        start, tiles = len(records), tile_count(cuts)
        chunks = -(-tiles // per_chunk)
        threads = min(chunks, int(2 * nanoseconds / PARALLEL_NS) or 1, threads) if workers and chunks > 1 else 1
        chunk_ns = min(int(nanoseconds / chunks) + 1, POLL_NS)
        records += (0, function, len(pointers), axes, len(cuts), tiles, per_chunk, chunks, chunk_ns, threads, 0)
        for buffer, offset in pointers:
            records += (slots.setdefault(buffer, len(slots)), offset)
        for count, axis, block, moves in cuts:
            records += (count, axis, block, *moves)
        records += numbers
        records[start] = len(records) - start
        any_parallel |= threads > 1
        blas |= blas_threads
        total_ns += nanoseconds
        most_scratch = max(most_scratch, scratch)
    header = [0, countdown, workers if any_parallel else 0, blas, int(min(total_ns, POLL_NS)), most_scratch]
    return array("q", [*header, max(slots) + 1, len(slots) - 2, len(steps), 1, *list(slots)[2:], *records])


def address_of(words: array[int]) -> int:
    return words.buffer_info()[0]
