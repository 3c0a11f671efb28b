"""Packs the temporaries of a run into as little memory as their lifetimes allow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

_ALIGNMENT = 256


class Block(NamedTuple):
    size: int
    """In bytes."""
    first: int
    last: int
    """The steps from which, and up to which, it is in use."""


def pack(blocks: Sequence[Block], results: Sequence[Block]) -> tuple[list[tuple[int, int]], int]:
    """A home and an offset for each block, and the size of the arena.

    A home is one of `results`, whose memory is idle until their first step, or else the arena, which is numbered
    after them. Two blocks overlap only if no step uses both.
    """
    residents: list[list[tuple[int, int, int, int]]] = [[] for _ in range(len(results) + 1)]
    homes = [(0, 0)] * len(blocks)
    arena = 0
    # The largest are the hardest to fit; of equal ones, the latest have the fewest homes.
    for number in sorted(range(len(blocks)), key=lambda number: (-blocks[number].size, -blocks[number].last)):
        size, first, last = blocks[number]
        idle = [home for home, result in enumerate(results) if last < result.first and size <= result.size]
        for home in (*idle[:4], len(results)):
            taken = sorted([(start, stop) for start, stop, a, b in residents[home] if a <= last and first <= b])
            offset = _first_gap(taken, size)
            if home == len(results) or offset + size <= results[home].size:
                break
        residents[home].append((offset, offset + -(-size // _ALIGNMENT) * _ALIGNMENT, first, last))
        homes[number] = home, offset
        if home == len(results):
            arena = max(arena, offset + size)
    return homes, arena


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, stop in taken:
        if offset + size <= start:
            break
        offset = max(offset, stop)
    return offset
