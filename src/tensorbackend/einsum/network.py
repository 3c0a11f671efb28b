"""A contraction in numbers, and the steps that carry it out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

Order = tuple[int, ...]
"""Labels as they lie in memory, from the outermost axis to the innermost."""

Pair = tuple[int, int]
"""Two tensors to contract. The result is numbered on from the operands and the earlier results."""


class Network(NamedTuple):
    """No term repeats a label, and each label is in the output or in two terms at least."""

    terms: tuple[Order, ...]
    output: Order
    pairs: tuple[Pair, ...]
    sizes: tuple[int, ...]
    """A likely size for each label. They decide what is fast, never what is right."""


class Matrices(NamedTuple):
    """How a product reads one tensor. The labels that are not `free` or inner make up its stack."""

    tensor: int
    free: Order
    sums_rows: bool
    """Each matrix is to lie as `[inner, free]`, rather than as `[free, inner]`."""


class Product(NamedTuple):
    """Gives `[*stack, *left.free, *right.free]`. An operand is repeated along the labels of the stack that it lacks."""

    left: Matrices
    right: Matrices
    stack: Order
    inner: Order
    late: Order
    """Labels of the stack that are then summed too, because they lie apart from `inner`."""


class Multiply(NamedTuple):
    """Multiplies elementwise over `order`, and sums over `inner`."""

    left: int
    right: int
    order: Order
    inner: Order


Contraction = Product | Multiply


def label_sets(terms: Sequence[Order], output: Order, pairs: Sequence[Pair]) -> list[frozenset[int]]:
    """The labels of every tensor: the operands, then the result of each pair."""
    tensors = list(map(frozenset, terms))
    uses = Counter([*output, *(label for term in terms for label in term)])
    for left, right in pairs:
        uses.subtract(tensors[left] & tensors[right])
        tensors.append(frozenset(label for label in tensors[left] | tensors[right] if uses[label] > 1))
    return tensors


def runs(order: Sequence[int], *others: Sequence[int]) -> list[Order]:
    """`order` in pieces that can each be one axis: every one of `others` has a piece just so, or has none of it."""
    if not order:
        return []
    starts = {0}
    for other in others:
        # Absent labels are all at -2, which follows nothing.
        place = {label: number for number, label in enumerate(other)}
        places = [place.get(label, -2) for label in order]
        starts.update(i for i, (a, b) in enumerate(pairwise(places), 1) if b != a + 1 and b != a)
    return [tuple(order[start:stop]) for start, stop in pairwise([*sorted(starts), len(order)])]
