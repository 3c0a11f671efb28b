"""Chooses the order of every intermediate's axes, so that most steps are one product on data where it lies.

A product can read a tensor in place if the labels that it sums are adjacent and the innermost axis is in the matrix.
Any other labels can join the stack, even some to be summed, which a kernel then does. The search goes up the tree and
keeps the few cheapest orders of each tensor. Where an order is open, because the tensor is copied or computed
elementwise, it is chosen for the steps to come.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from tensorbackend.einsum.costs import Costs
from tensorbackend.einsum.memory import MemoryBudget
from tensorbackend.einsum.network import Contraction, Matrices, Multiply, Network, Order, Product, label_sets, runs

# How many orders are kept of a tensor: more for those that make up at least this share of all the elements.
_FEW_ORDERS, _MANY_ORDERS, _LARGE_SHARE = 2, 6, 0.002
# A copy of one of the largest tensors raises the peak of memory, so it has to gain more.
_PEAK_SHARE, _PEAK_SURCHARGE = 0.25, 1.5
_PARTIAL_SHARE = 0.5
"""How large a product that leaves some sums for later may be, beside the operand that it spares a copy."""
_EXCESS = 30
"""The charge for each element of memory that a step has no room for. Copying one costs less than 2."""


class _Option(NamedTuple):
    """One way to get a tensor."""

    cost: float
    """Of all the steps that lead to it."""
    order: Order
    step: Contraction | None = None
    operands: tuple[_Option, ...] = ()


class _Access(NamedTuple):
    """One way for a product to read a tensor."""

    cost: float
    option: _Option
    matrices: Matrices
    stack: Order
    inner: Order
    is_copied: bool


@lru_cache(maxsize=256)
def plan_steps(network: Network, keeps_order: bool) -> tuple[Contraction, ...]:
    """A step for each pair. With `keeps_order`, a result that lies otherwise than the output is charged a copy."""
    search = _Search(network, keeps_order)
    steps: dict[int, Contraction] = {}
    waiting = [(len(search.options) - 1, search.options[-1][0])]
    while waiting:
        tensor, option = waiting.pop()
        if option.step is not None:
            steps[tensor] = option.step
            waiting += zip(network.pairs[tensor - len(network.terms)], option.operands, strict=True)
    return tuple([steps[tensor] for tensor in sorted(steps)])


class _Search:
    """`options` has the best ways to get each tensor, the very best first."""

    def __init__(self, network: Network, keeps_order: bool) -> None:
        self.network, self.keeps_order = network, keeps_order
        self.costs = Costs(network.sizes)
        self.labels = label_sets(network.terms, network.output, network.pairs)
        self.inner: dict[int, frozenset[int]] = {}
        self.batch: dict[int, frozenset[int]] = {}
        """For each tensor, the labels that it shares with its partner: those that are summed, and those that stay."""
        self.ends = {label: len(self.labels) + place for place, label in enumerate(network.output)}
        """When each label is summed."""
        results = list(enumerate(network.pairs, len(network.terms)))
        for result, (left, right) in results:
            shared = self.labels[left] & self.labels[right]
            self.inner[left] = self.inner[right] = shared - self.labels[result]
            self.batch[left] = self.batch[right] = shared & self.labels[result]
            self.ends.update(dict.fromkeys(self.inner[left], result))
        self.large = _LARGE_SHARE * sum(map(self.costs.count, self.labels))
        self.huge = _PEAK_SHARE * max(map(self.costs.count, self.labels))
        self.budget = MemoryBudget(network, self.labels, self.costs)
        self.users = {tensor: result for result, pair in results for tensor in pair}
        self.options = [[_Option(0, term)] for term in network.terms]
        for result, (left, right) in results:
            candidates = itertools.chain(self.kernels(left, right, result), self.products(left, right, result))
            self.options.append(self.best(candidates, result))

    def best(self, candidates: Iterable[_Option], tensor: int) -> list[_Option]:
        cheapest: dict[Order, _Option] = {}
        for option in candidates:
            if option.order not in cheapest or option.cost < cheapest[option.order].cost:
                cheapest[option.order] = option
        ranked = sorted(cheapest.values(), key=lambda option: option.cost + self.outlook(option.order, tensor))
        kept = ranked[: _MANY_ORDERS if self.costs.count(self.labels[tensor]) >= self.large else _FEW_ORDERS]
        # If it has to be copied after all, any order will do.
        plainest = min(ranked, key=lambda option: option.cost)
        return kept if any(option is plainest for option in kept) else [*kept, plainest]

    def outlook(self, order: Order, tensor: int) -> float:
        """What `order` is likely to add to the next step."""
        if tensor not in self.inner:
            output = self.network.output
            return 0 if order == output else self.costs.kernel(output, order) * (1 if self.keeps_order else 0.05)
        if not self.inner[tensor]:
            return 0
        user, batch = self.users[tensor], self.costs.count(self.batch[tensor])
        copy = self.costs.kernel(order) + _EXCESS * self.budget.excess(user, [tensor])
        lying = [
            10 * (self.costs.count(side.stack) - batch) + self.costs.adding(self.partial_count(side.inner, tensor))
            for side in self.in_place(_Option(0, order), tensor, tensor)
        ]
        return min([copy, *lying])

    def partial_count(self, summed: Order, tensor: int) -> int:
        """The elements of a product of `tensor` that sums only over those labels; 0 if there are no others to sum."""
        if len(summed) == len(self.inner[tensor]):
            return 0
        parts = self.costs.count(self.inner[tensor]) // self.costs.count(summed)
        return parts * self.costs.count(self.labels[self.users[tensor]])

    def suited(self, labels: Order, tensor: int) -> list[Order]:
        """Orders of some labels of `tensor` that help its users: the next to be summed at one end or the other."""
        if len(labels) < 2:
            return [labels]
        batch = self.batch.get(tensor, frozenset())
        signs = (1, -1) if tensor in self.inner else (1,)
        return [tuple(sorted(labels, key=lambda x: (x not in batch, sign * self.ends[x], x))) for sign in signs]

    # Kernels.

    def kernels(self, left: int, right: int, result: int) -> Iterator[_Option]:
        """Where no element would be used twice in a sum, so that BLAS has nothing to gain."""
        small, large = sorted((right, left), key=lambda tensor: self.costs.count(self.labels[tensor]))
        inner = self.inner[left]
        if inner and not self.labels[small] <= self.labels[large]:
            return
        for first, second in itertools.product(self.options[left], self.options[right]):
            guide, other = (first.order, second.order) if large == left else (second.order, first.order)
            order = (*_without(other, self.labels[large]), *guide)
            summed = _among(order, inner)
            if inner:
                cost = self.costs.summing_kernel(order, summed, guide, other)
                step = Multiply(left, right, order, summed)
                yield _Option(first.cost + second.cost + cost, _without(order, inner), step, (first, second))
                continue
            for each in dict.fromkeys([order, *self.suited(order, result)]):
                cost = first.cost + second.cost + self.costs.kernel(each, guide, other)
                yield _Option(cost, each, Multiply(left, right, each, ()), (first, second))

    # Products.

    def products(self, left: int, right: int, result: int) -> Iterator[_Option]:
        inner = self.inner[left]
        if not inner:
            return
        lying = [[side for each in self.options[t] for side in self.in_place(each, t, result)] for t in (left, right)]
        larger = max(left, right, key=lambda tensor: self.costs.count(self.labels[tensor]))
        natural = _among(self.options[larger][0].order, inner)
        for order in dict.fromkeys([*(side.inner for sides in lying for side in sides), natural]):
            firsts, seconds = (
                [*(side for side in sides if side.inner == order), *self.copied(tensor, order, result)]
                for tensor, sides in zip((left, right), lying, strict=True)
            )
            for first, second in itertools.product(firsts, seconds):
                yield from self.joined(first, second, result)

    def in_place(self, option: _Option, tensor: int, result: int) -> Iterator[_Access]:
        order, inner, batch = option.order, self.inner[tensor], self.batch[tensor]
        if order[-1] in batch:
            return
        adjacent = [tuple(group) for is_inner, group in itertools.groupby(order, inner.__contains__) if is_inner]
        summed = adjacent[-1] if order[-1] in inner else max(adjacent[::-1], key=self.costs.count)
        if self.partial_count(summed, tensor) > _PARTIAL_SHARE * self.costs.count(order):
            return
        is_free = [label not in inner and label not in batch for label in order]
        groups = itertools.groupby(zip(order, is_free, strict=True), key=lambda item: item[1])
        pieces = [tuple([label for label, _ in group]) for free, group in groups if free]
        whole = pieces[-1] if is_free[-1] else max(pieces[::-1], key=self.costs.count, default=())
        # With only its last part in the matrix, the rest can go further out in the result.
        last = runs(whole, _among(whole, self.inner.get(result, frozenset())))[-1] if whole else whole
        for free in dict.fromkeys([whole, last]):
            matrix = (*summed, *free) if is_free[-1] else (*free, *summed)
            cost = option.cost + self.costs.scattering(order, matrix)
            yield _Access(cost, option, Matrices(tensor, free, is_free[-1]), _without(order, matrix), summed, False)

    def copied(self, tensor: int, inner: Order, result: int) -> Iterator[_Access]:
        option = min(self.options[tensor], key=lambda option: option.cost)
        shared = _without(_among(option.order, self.batch[tensor] | self.inner[tensor]), inner)
        natural = _without(option.order, {*inner, *shared})
        is_fused = _is_open(option)
        weight = _PEAK_SURCHARGE if not is_fused and self.costs.count(option.order) >= self.huge else 1
        choices = [natural, *self.suited(natural, result)]
        if result in self.users and self.budget.excess(self.users[result], [result]):
            # With only these in the matrix, they come next to those of the stack that the next step sums.
            choices.append(_among(natural, self.inner[result]))
        for free in dict.fromkeys(choices):
            stack = (*shared, *_without(natural, free))
            for sums_rows in (False, True) if free else (False,):
                order = (*stack, *inner, *free) if sums_rows else (*stack, *free, *inner)
                cost = weight * self.costs.kernel(order, option.order) - is_fused * 0.9 * self.costs.kernel(order)
                yield _Access(option.cost + cost, option, Matrices(tensor, free, sums_rows), stack, inner, True)

    def joined(self, first: _Access, second: _Access, result: int) -> Iterator[_Option]:
        lying = [side for side in (first, second) if not side.is_copied]
        lying.sort(key=lambda side: -self.costs.count(side.stack))
        natural = tuple(dict.fromkeys(label for side in (*lying, first, second) for label in side.stack))
        copied = [side.matrices.tensor for side in (first, second) if side.is_copied and not _is_open(side.option)]
        partials = self.partial_count(first.inner, first.matrices.tensor)
        base = first.cost + second.cost + self.costs.adding(partials)
        base += _EXCESS * self.budget.excess(result, copied, partials) if copied or partials else 0
        for stack in dict.fromkeys([natural, self.suited(natural, result)[-1]]):
            orders = [
                _among(stack, set(side.stack)) if side.is_copied else side.option.order for side in (first, second)
            ]
            cost = base + self.costs.calls(stack, *orders)
            late = _among(stack, self.inner[first.matrices.tensor]) if partials else ()
            kept = _without(stack, late) if partials else stack
            for left, right in (first.matrices, second.matrices), (second.matrices, first.matrices):
                own = self.costs.product(stack, left, right, first.inner)
                step, order = Product(left, right, stack, first.inner, late), (*kept, *left.free, *right.free)
                yield _Option(cost + own, order, step, (first.option, second.option))


def _is_open(option: _Option) -> bool:
    """Whether a copy would become part of the kernel that computes the tensor."""
    return isinstance(option.step, Multiply) and not option.step.inner


def _among(order: Order, labels: frozenset[int] | set[int]) -> Order:
    return tuple([label for label in order if label in labels])


def _without(order: Order, labels: frozenset[int] | set[int] | Order) -> Order:
    return tuple([label for label in order if label not in labels])
