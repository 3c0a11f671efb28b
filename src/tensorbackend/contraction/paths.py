"""The order in which operands are contracted, chosen from labels and sizes alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from tensorbackend.contraction.equation import Equation, Label
from tensorbackend.errors import ArgumentError

Pairs = list[tuple[int, int]]
"""Each pair makes a new tensor, numbered on from the operands."""


def choose_pairs(equation: Equation, sizes: Mapping[Label, int], optimize: Any) -> Pairs:
    count = len(equation.terms)
    if isinstance(optimize, list | tuple):
        return _as_pairs([step for step in optimize if not isinstance(step, str)], count)
    if count <= 2:
        return _as_pairs([range(count)], count)
    name = "auto" if isinstance(optimize, bool) or optimize is None else optimize
    search = _searched if isinstance(name, str) else _searched.__wrapped__
    return _as_pairs(search(equation, tuple(sizes.items()), name), count)


@lru_cache(maxsize=256)
def _searched(equation: Equation, sizes: tuple[tuple[Label, int], ...], optimize: Any) -> Sequence[Sequence[int]]:
    import opt_einsum

    letters = {label: opt_einsum.get_symbol(number) for number, (label, _) in enumerate(sizes)}
    *terms, output = ("".join(letters[label] for label in term) for term in (*equation.terms, equation.output))
    shapes = [tuple(max(dict(sizes)[label], 1) for label in term) for term in equation.terms]
    try:
        return opt_einsum.contract_path(f"{','.join(terms)}->{output}", *shapes, shapes=True, optimize=optimize)[0]
    except KeyError as error:
        raise ArgumentError(f"einsum cannot optimise by {optimize!r}: {error}") from None


def _as_pairs(path: Sequence[Sequence[int]], count: int) -> Pairs:
    """From opt_einsum's form, in which a step names positions in a shrinking list and may take any number."""
    alive, pairs = list(range(count)), Pairs()
    for step in path:
        if not step or len(set(step)) != len(step) or not all(0 <= position < len(alive) for position in step):
            raise ArgumentError(f"einsum's path has the step {tuple(step)}, where {len(alive)} operands are left")
        first, *others = (alive[position] for position in step)
        alive = [tensor for position, tensor in enumerate(alive) if position not in step]
        for other in others:
            pairs.append((first, other))
            first = count + len(pairs) - 1
        alive.append(first)
    if len(alive) != 1:
        raise ArgumentError(f"einsum's path leaves {len(alive)} operands")
    return pairs
