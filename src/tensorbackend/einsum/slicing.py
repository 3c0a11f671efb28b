"""Which labels of a contraction to cut, and into how many parts, chosen from labels and sizes alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from typing import Any

from tensorbackend.errors import ArgumentError, UnsupportedError

Labels = tuple[int, ...]

_MOST_SLICES = 2**32
# In multiplications: what a batch should hold to be worth sending, and what passing one operand to a slice costs.
_BATCH_WORK, _OPERAND_WORK = 2**32, 2**17
_FEWEST_BATCHES, _MOST_BATCHES = 64, 2**14


@dataclass(frozen=True)
class Slicing:
    """A contraction whose labels are numbers, cut into slices of one shape.

    Slices are numbered so that those which add up to one block of the result are consecutive.
    """

    terms: tuple[Labels, ...]
    output: Labels
    sizes: tuple[int, ...]
    pairs: tuple[tuple[int, int], ...]
    """Each makes a new tensor, numbered on from the operands."""
    cuts: tuple[tuple[int, int], ...] = ()
    """A label and its number of equal parts. The output's come first, in its order."""

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """The size of each label within a slice."""
        parts = dict(self.cuts)
        return tuple(size // parts.get(label, 1) for label, size in enumerate(self.sizes))

    @cached_property
    def count(self) -> int:
        return prod(parts for _, parts in self.cuts)

    @cached_property
    def per_block(self) -> int:
        """How many slices add up to each block of the result."""
        return prod(parts for label, parts in self.cuts if label not in self.output)

    def parts_of(self, number: Any) -> dict[int, Any]:
        """Which part of each cut label a slice has. `number` may be traced."""
        found = {}
        for label, parts in reversed(self.cuts):
            number, found[label] = number // parts, number % parts
        return found

    def window(self, labels: Labels, parts: dict[int, int]) -> tuple[Any, ...]:
        """The index that picks those parts from an array with those labels."""
        spans = [(parts.get(label, 0), self.widths[label]) for label in labels]
        return *[slice(part * width, (part + 1) * width) for part, width in spans], ...

    def batches(self) -> list[range]:
        """The slices that are added up together. They fix the rounding, so they do not depend on who runs them."""
        work = sum(prod(self.widths[label] for label in involved) for involved, _ in self.steps())
        worthwhile = min(_BATCH_WORK // (work + _OPERAND_WORK * len(self.terms)), self.count // _FEWEST_BATCHES)
        length = max(worthwhile, -(-self.count // _MOST_BATCHES))
        return [range(start, min(start + length, self.count)) for start in range(0, self.count, length)]

    def steps(self) -> Iterator[tuple[set[int], set[int]]]:
        """For each tensor that is computed, the labels that it is computed over and those that it keeps."""
        tensors = list(map(set, self.terms))
        uses = Counter([*self.output, *(label for tensor in tensors for label in tensor)])
        for position in self.summed_alone():
            involved = tensors[position]
            tensors[position] = {label for label in involved if uses[label] > 1}
            yield involved, tensors[position]
        for first, second in self.pairs:
            uses.subtract(tensors[first] & tensors[second])
            involved = tensors[first] | tensors[second]
            tensors.append({label for label in involved if uses[label] > 1})
            yield involved, tensors[-1]

    def summed_alone(self) -> list[int]:
        """The operands that have a label of their own to sum over, before they meet any other."""
        uses = Counter([*self.output, *(label for term in self.terms for label in set(term))])
        return [i for i, term in enumerate(self.terms) if any(uses[x] == 1 and self.sizes[x] > 1 for x in term)]

    def largest(self) -> int:
        """The elements of the largest tensor that a slice computes."""
        return max((prod(self.widths[label] for label in kept) for _, kept in self.steps()), default=0)

    def path(self) -> list[tuple[int, ...]]:
        """The pairs in opt_einsum's form."""
        alive, path = list(range(len(self.terms))), list[tuple[int, ...]]()
        for made, pair in enumerate(self.pairs, len(self.terms)):
            path.append(tuple(map(alive.index, pair)))
            alive = [*(tensor for tensor in alive if tensor not in pair), made]
        return path or [(0,)]


@lru_cache(maxsize=64)
def cut_to_fit(whole: Slicing, limit: int, itemsize: int) -> Slicing:
    """`whole`, cut so that no slice computes a tensor of more than `limit` bytes."""
    if limit < itemsize:
        raise ArgumentError(f"einsum cannot keep to memory_limit={limit}: one element takes {itemsize} bytes")
    if whole.largest() * itemsize <= limit:
        return whole
    factors = _choose_factors(whole, limit // itemsize)
    # The search is greedy, so a late choice can make an early one needless.
    for factor in sorted(factors, key=lambda factor: -factor[1]):
        others = factors.copy()
        others.remove(factor)
        if _with_cuts(whole, others).largest() * itemsize <= limit:
            factors = others
    slicing = _with_cuts(whole, factors)
    if slicing.count > _MOST_SLICES:
        raise ArgumentError(
            f"einsum cannot keep to memory_limit={limit}: the largest intermediate has {whole.largest() * itemsize} "
            f"bytes, and fitting it would take {slicing.count} slices. Raise the limit, or pass a better path."
        )
    return slicing


def _with_cuts(whole: Slicing, factors: Sequence[tuple[int, int]]) -> Slicing:
    parts = dict.fromkeys([*whole.output, *range(len(whole.sizes))], 1)
    for label, factor in factors:
        parts[label] *= factor
    return replace(whole, cuts=tuple((label, count) for label, count in parts.items() if count > 1))


def _choose_factors(whole: Slicing, elements: int) -> list[tuple[int, int]]:
    """Labels, each with a prime factor of its size.

    cotengra takes an index apart completely, which would turn products of matrices into products of vectors. So it is
    shown each prime factor as an index of its own.
    """
    try:
        import cotengra
    except ImportError as error:
        raise UnsupportedError(
            'einsum needs cotengra to meet this memory_limit: pip install ".[dask]" in your clone of tensorbackend',
            phase="compile",
        ) from error

    factors = [(label, factor) for label, size in enumerate(whole.sizes) for factor in _prime_factors(size)]
    indices: list[list[str]] = [[] for _ in whole.sizes]
    for number, (label, _) in enumerate(factors):
        indices[label].append(str(number))

    def spread(labels: Labels) -> tuple[str, ...]:
        return tuple(index for label in dict.fromkeys(labels) for index in indices[label])

    # It does not count what an operand is summed to on its own, so each such sum is shown as a product with a scalar.
    count, alone = len(whole.terms), whole.summed_alone()
    numbers = [*range(count), *range(count + 2 * len(alone), 2 * count + 2 * len(alone))]
    for step, position in enumerate(alone):
        numbers[position] = count + len(alone) + step
    pairs = [(position, count + step) for step, position in enumerate(alone)]
    pairs += [(numbers[first], numbers[second]) for first, second in whole.pairs]
    sizes = {str(number): factor for number, (_, factor) in enumerate(factors)}
    terms = [*map(spread, whole.terms), *[()] * len(alone)]
    tree = cotengra.ContractionTree.from_path(terms, spread(whole.output), sizes, ssa_path=pairs)
    chosen, _ = cotengra.SliceFinder(tree, target_size=elements, seed=0).search()
    return sorted(factors[int(index)] for index in chosen)


def _prime_factors(number: int) -> Iterator[int]:
    factor = 2
    while factor * factor <= number:
        while number % factor == 0:
            number //= factor
            yield factor
        factor += 1
    if number > 1:
        yield number
