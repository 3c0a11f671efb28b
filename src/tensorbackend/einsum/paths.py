"""The order in which operands are contracted, chosen from labels and sizes alone."""

from __future__ import annotations

import operator
import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

from tensorbackend.einsum.equation import Equation, Label
from tensorbackend.einsum.network import Order, label_sets
from tensorbackend.einsum.steps import likely_size
from tensorbackend.errors import ArgumentError, DTypeError
from tensorbackend.program.guards import Guard
from tensorbackend.program.sites import user_site
from tensorbackend.program.sizes import Extent, Relation, Size, product
from tensorbackend.tracing.trace import Trace

Pairs = list[tuple[int, int]]
"""Each pair makes a new tensor, numbered on from the operands."""


# A path is chosen again when a part of it takes so many times the operations of another way, and so many more. The
# surplus is about what a new trace costs in a few dozen calls.
_TOLERATED_RATIO, _TOLERATED_SURPLUS = 8, 1 << 25

# Around these the generator is left alone: to put it back would repeat what other threads drew meanwhile.
_DRAW_NOTHING = ("auto", "greedy", "optimal", "dp")


def strategy_of(optimize: Any) -> Any:
    """`optimize` as a path in opt_einsum's form, as the name of a search, or as the caller's own optimiser.

    A step of a path names positions in a list, from which they go, and to which their result is appended.
    """
    if optimize is None or isinstance(optimize, bool):
        return "auto"
    if isinstance(optimize, str) or callable(optimize):
        return optimize
    try:
        steps = list(optimize)
        if steps and isinstance(steps[0], str) and steps.pop(0) != "einsum_path":
            return optimize[0]  # NumPy's name and limit. The limit there only keeps a path from being found.
        return tuple([tuple(map(operator.index, step)) for step in steps])
    except TypeError:
        problem = (
            f"einsum's optimize is a bool, a name, a path such as [(0, 1), (0, 1)] or an optimiser, not {optimize!r}"
        )
        raise DTypeError(problem) from None


def choose_pairs(equation: Equation, sizes: Mapping[Any, int], optimize: Any) -> Pairs:
    count, strategy = len(equation.terms), strategy_of(optimize)
    if isinstance(strategy, tuple):
        return as_pairs(strategy, count)
    if count <= 2 and strategy == "auto":
        return as_pairs([range(count)], count)
    search = _searched if isinstance(strategy, Hashable) else _searched.__wrapped__
    return as_pairs(search(equation, tuple(sizes.items()), strategy), count)


@lru_cache(maxsize=256)
def _searched(equation: Equation, sizes: tuple[tuple[Label, int], ...], strategy: Any) -> Sequence[Sequence[int]]:
    import opt_einsum

    if isinstance(strategy, str):
        try:
            opt_einsum.paths.get_path_fn(strategy)
        except KeyError as error:
            raise ArgumentError(f"einsum cannot optimise by {strategy!r}. {error.args[0]}") from None
    letters = {label: opt_einsum.get_symbol(number) for number, (label, _) in enumerate(sizes)}
    *terms, output = ("".join(letters[label] for label in term) for term in (*equation.terms, equation.output))
    lengths = dict(sizes)
    shapes = [tuple([max(lengths[label], 1) for label in term]) for term in equation.terms]
    with nullcontext() if strategy in _DRAW_NOTHING else _global_generator_kept():
        return opt_einsum.contract_path(f"{','.join(terms)}->{output}", *shapes, shapes=True, optimize=strategy)[0]


@contextmanager
def _global_generator_kept() -> Iterator[None]:
    """Random searches seed and draw from Python's global generator. Whether one runs depends on what we have cached,
    so the user's own draws must not be able to tell."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


def as_pairs(path: Sequence[Sequence[int]], count: int) -> Pairs:
    """A step of more than two goes from left to right."""
    alive, pairs = list(range(count)), Pairs()
    for step in path:
        if not step or len(set(step)) != len(step) or not all(0 <= position < len(alive) for position in step):
            raise ArgumentError(f"einsum's path has the step {tuple(step)}, where {len(alive)} operands are left")
        first, *others = (alive[position] for position in step)
        for position in sorted(step, reverse=True):
            del alive[position]
        for other in others:
            pairs.append((first, other))
            first = count + len(pairs) - 1
        alive.append(first)
    if len(alive) != 1:
        raise ArgumentError(f"einsum's path leaves {len(alive)} operands. It must contract them all")
    return pairs


def guard_path(terms: Sequence[Order], output: Order, pairs: Pairs, extents: Sequence[Extent], trace: Trace) -> None:
    """Have `jit` trace again for sizes at which two consecutive steps would be far better done another way."""
    for taken, other in _comparisons(terms, output, pairs, extents):
        # The search may have had its reasons for what already looks worse.
        ratio = _TOLERATED_RATIO * -(-likely_size(taken, trace) // likely_size(other, trace))
        margin = other * ratio + _TOLERATED_SURPLUS - taken
        is_known = isinstance(margin, Size) and all(s in trace.sizes and not s.from_data for s in margin.symbols)
        if is_known and trace.guards._guess(relation := Relation(margin, ">=", 0)):
            trace.guards._assume(Guard(relation, "the path that einsum chose", user_site()))


def _comparisons(
    terms: Sequence[Order], output: Order, pairs: Pairs, extents: Sequence[Extent]
) -> Iterator[tuple[Extent, Extent]]:
    """The operations of each `(a b) c`, with those of `(a c) b` and then of `(b c) a`."""
    labels = label_sets(terms, output, pairs)

    def operations(first: frozenset[int], second: frozenset[int]) -> Extent:
        return product([extents[label] for label in sorted(first | second)])

    for result, pair in enumerate(pairs, len(terms)):
        for made, third in pair, pair[::-1]:
            if made >= len(terms):
                a, b, c = (labels[tensor] for tensor in (*pairs[made - len(terms)], third))
                taken = operations(a, b) + operations(labels[made], c)
                for early, late in (a, b), (b, a):
                    yield taken, operations(early, c) + operations((early | c) & (late | labels[result]), late)
