"""How much memory each step of a contraction may take, in elements.

The measure is the plain way to follow the path: a `tensordot` for each pair, which copies an operand unless it already
lies as a matrix. A layout that is quicker for an extra copy must not need much more than that.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorbackend.einsum.costs import Costs
from tensorbackend.einsum.network import Network, Order

_ALLOWANCE = 1.1


class MemoryBudget:
    def __init__(self, network: Network, labels: Sequence[frozenset[int]], costs: Costs) -> None:
        first = len(network.terms)
        self._counts = list(map(costs.count, labels))
        self._held = [0] * first + self._counts[first:]
        """The operands are the caller's, and count only if they are copied."""
        self._waiting: dict[int, int] = {}
        """During the step that makes each tensor, what is held for later steps."""
        held = peak = 0
        for (result, pair), copied in zip(enumerate(network.pairs, first), _plain_copies(network, labels), strict=True):
            held += self._counts[result]
            peak = max(peak, held + sum(self._counts[tensor] for tensor in copied))
            held -= sum(self._held[tensor] for tensor in pair)
            self._waiting[result] = held - self._counts[result]
        self._pairs = dict(enumerate(network.pairs, first))
        self._limit = _ALLOWANCE * peak

    def excess(self, result: int, copied: Sequence[int], partials: int = 0) -> float:
        """What the step that makes `result` takes beyond the limit, if it first copies those of its operands.

        `partials` is the size of its product, if that is then summed further.
        """
        before = sum(self._held[tensor] for tensor in self._pairs[result])
        after = before + sum(self._counts[tensor] - self._held[tensor] for tensor in copied)
        # An original is dropped as soon as it has been copied.
        passing = max([self._counts[result] + partials, *(self._held[tensor] for tensor in copied)])
        return max(self._waiting[result] + after + passing - self._limit, 0)


def _plain_copies(network: Network, labels: Sequence[frozenset[int]]) -> list[list[int]]:
    """For each pair, the operands that `tensordot` is sure to copy, when it takes the later tensor first."""
    orders: list[Order | None] = list(network.terms)
    copies: list[list[int]] = []
    for result, pair in enumerate(network.pairs, len(network.terms)):
        left, right = orders[max(pair)], orders[min(pair)]
        shared = labels[pair[0]] & labels[pair[1]]
        # It cannot keep a shared label, and what does that instead may leave any order.
        if left is None or right is None or shared & labels[result]:
            orders.append(None)
            copies.append([])
            continue
        inner = tuple([label for label in left if label in shared])
        orders.append(tuple([label for label in left + right if label not in shared]))
        sides = (max(pair), left), (min(pair), right)
        copies.append(
            [tensor for tensor, order in sides if inner and inner not in (order[: len(inner)], order[-len(inner) :])]
        )
    return copies
