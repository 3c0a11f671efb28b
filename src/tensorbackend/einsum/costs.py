"""Rough times of a contraction's steps, in nanoseconds. They serve only to compare layouts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod

from tensorbackend.einsum.network import Matrices, Order, runs

# A kernel has to be built, which a product does not, so it is charged more than its launch takes.
_KERNEL = 600
_STREAMED = 0.45
_GATHERED, _TRANSPOSED = 0.4, 0.8
"""For an operand that a kernel does not read in long runs: at each use of an element, and at the first."""
_LONG_RUN = 16
_NESTED_LOOPS, _TILE = 4, 60
_PATCH = 4
# A GPU's library takes one strided axis of a stack in a call. Each position along the others is a call of its own.
_FREE_CALLS, _CALL = 16, 1000


class Costs:
    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._counts: dict[Iterable[int], int] = {}

    def count(self, labels: Order | frozenset[int]) -> int:
        """The number of elements."""
        if (count := self._counts.get(labels)) is None:
            count = self._counts[labels] = prod([self._sizes[label] for label in labels])
        return count

    def kernel(self, order: Order, *operands: Order) -> float:
        """Of computing each element of `order` from the operands, or of copying it from one."""
        count = self.count(order)
        gathered = [self.count(operand) for operand in operands if self._is_gathered(order, operand)]
        return _KERNEL + count * (_STREAMED + _GATHERED * len(gathered)) + _TRANSPOSED * sum(gathered)

    def _is_gathered(self, order: Order, operand: Order) -> bool:
        if not order or not operand:
            return False
        last = runs(order, operand)[-1]
        return self.count(last) < min(_LONG_RUN, self.count(order)) or (last[-1] in operand and last[-1] != operand[-1])

    def summing_kernel(self, order: Order, inner: Order, *operands: Order) -> float:
        """As `kernel`, but nothing is written for most elements, and only a few axes can be loops."""
        pieces = runs(order, *operands, tuple([label for label in order if label in inner]))
        tiles = prod(map(self.count, pieces[:-_NESTED_LOOPS]))
        return self.kernel(order, *operands) + _TILE * tiles - self.count(order) * _STREAMED / 2

    def adding(self, count: int) -> float:
        """Of summing so many elements of a product over its stack, if there are any."""
        return count and 2 * _KERNEL + count * _STREAMED

    def product(self, stack: Order, left: Matrices, right: Matrices, inner: Order) -> float:
        m, n, k = self.count(left.free), self.count(right.free), self.count(inner)
        arithmetic = -(-m // _PATCH) * -(-n // _PATCH) * (0.45 * k + 0.8) * (2 if n <= _PATCH else 1)
        if min(m, n) == 1:
            arithmetic = min(arithmetic, 40 + 0.05 * m * n * k + m * n)
        reading = m * k * (0.35 if left.sums_rows else 0.2) + k * n * (0.2 if right.sums_rows else 0.35)
        return self.count(stack) * (8 + arithmetic + reading)

    def scattering(self, order: Order, matrix: Order) -> float:
        """What it adds that a matrix, with those labels, has gaps between its short rows."""
        inside = runs(order, matrix)[-1] if matrix else matrix
        if len(inside) == len(matrix):
            return 0
        return self.count(order) * min(32 / self.count(inside), 3)

    def calls(self, stack: Order, *operands: Order) -> float:
        """What it adds that `stack` is several strided axes."""
        if len(stack) < 2 or self.count(stack) <= _FREE_CALLS:
            return 0
        calls = self.count(stack) // max(map(self.count, runs(stack, *operands)))
        return max(calls - _FREE_CALLS, 0) * _CALL
