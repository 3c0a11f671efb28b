"""Reuse the memory of large arrays: writing to fresh pages costs more than most kernels do.

Every view of an array refers to the block under it, so a block is idle exactly when the pool's reference is the only
one. The pool takes no lock, which makes it safe in finalisers and across a fork: a thread claims a block by referring
to it, and a race can only lose track of a block, which is then freed like any array.
"""

from __future__ import annotations

from math import prod
from sys import getrefcount
from typing import Any

import numpy as np
from numpy import empty

_LEAST_BYTES = 1 << 17
_MOST_BYTES = 1 << 30
_MOST_BLOCKS = 64
_ALIGNMENT = 64
# The pool holds at most this much more than was ever in use at once.
_SLACK, _SLACK_BYTES = 1.1, 4 << 20
# An idle block that is at least this share of what is wanted has been outgrown.
_NEAR, _MOST_HEADROOM = 0.8, 4 << 20


class _Block:
    __slots__ = ("memory", "size", "start")

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = empty(size + _ALIGNMENT, np.uint8)
        self.start = -self.memory.ctypes.data % _ALIGNMENT

    def claim(self) -> np.ndarray | None:
        """The memory, if nothing else refers to it."""
        memory = self.memory
        # The attribute, the local and the argument.
        return memory if getrefcount(self.memory) == 3 else None


class BufferPool:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        """The one used longest ago comes first. Replaced, never changed in place."""
        self._peak = 0

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        size = prod(shape) * dtype.itemsize
        if size < _LEAST_BYTES:
            return empty(shape, dtype)
        if size > _MOST_BYTES:
            self.clear()
            return empty(shape, dtype)
        found = self._reuse(size, 2 * size)
        block, memory = found or self._make(size)
        if not found or block not in self._blocks[-1:]:
            self._blocks = [other for other in self._blocks if other is not block] + [block]
        return np.ndarray(shape, dtype, memory, block.start)

    def _reuse(self, size: int, most: int) -> tuple[_Block, np.ndarray] | None:
        """The tightest idle block, and of those the one most likely to be in a cache."""
        found = None
        for block in self._blocks:
            if size <= block.size <= most and (memory := block.claim()) is not None:
                found, most = (block, memory), block.size
        return found

    def _make(self, size: int) -> tuple[_Block, np.ndarray]:
        # Rounded up a little, so that a slowly growing array does not need a new block each time.
        size += -size % (1 << (size.bit_length() - 5))
        if self._drop_outgrown(size):
            # An array that has grown will grow again.
            size += min(size // 2, _MOST_HEADROOM)
        self._make_room(size)
        try:
            block = _Block(size)
        except MemoryError:
            self.clear()
            block = _Block(size)
        return block, block.memory

    def _drop_outgrown(self, size: int) -> bool:
        """Whether there was an idle block that is a little too small."""
        for block in self._blocks:
            if _NEAR * size < block.size < size and block.claim() is not None:
                self._blocks = [other for other in self._blocks if other is not block]
                return True
        return False

    def _make_room(self, size: int) -> None:
        blocks = list(self._blocks)
        idle = [block for block in blocks if block.claim() is not None]
        held = size + sum(block.size for block in blocks)
        self._peak = max(self._peak, held - sum(block.size for block in idle))
        allowed = min(self._peak * _SLACK + _SLACK_BYTES, _MOST_BYTES)
        for block in idle + [block for block in blocks if block not in idle]:
            if held <= allowed and len(blocks) < _MOST_BLOCKS:
                break
            blocks.remove(block)
            held -= block.size
        self._blocks = blocks

    def idle_bytes(self) -> int:
        return sum(block.size for block in self._blocks if block.claim() is not None)

    def clear(self) -> None:
        """Free the idle blocks. Those in use are freed with their last view."""
        self._blocks, self._peak = [], 0
