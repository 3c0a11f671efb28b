"""Einsum's two call forms, read into one label for every axis."""

from __future__ import annotations

import operator
import string
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from tensorbackend.errors import DTypeError, ShapeError

Label = Hashable
Term = tuple[Label, ...]


class Equation(NamedTuple):
    """An axis under an ellipsis has the label `(..., its place from the right)`."""

    terms: tuple[Term, ...]
    output: Term

    def __str__(self) -> str:
        terms = [spelled(term) if term else "" for term in self.terms]
        between = " " if any("," in term for term in terms) else ","
        return f"{between.join(terms)}->{spelled(self.output) if self.output else ''}"


def split_arguments(arguments: Sequence[Any]) -> tuple[list[Term], Term | None, list[Any]]:
    """The terms, the output if one is given, and the operands. Ellipses are still in the terms."""
    if arguments and isinstance(arguments[0], str):
        terms, output = _parsed(arguments[0])
        return list(terms), output, list(arguments[1:])
    if len(arguments) < 2:
        raise ShapeError("einsum needs an equation and operands, or operands each followed by its labels")
    paired = len(arguments) // 2 * 2
    output = _labels(arguments[-1]) if len(arguments) % 2 else None
    return [_labels(labels) for labels in arguments[1:paired:2]], output, list(arguments[0:paired:2])


def equation_for(terms: Sequence[Term], output: Term | None, ranks: Sequence[int]) -> Equation:
    if len(terms) != len(ranks):
        raise ShapeError(f"the equation has {len(terms)} terms, but there are {len(ranks)} operands")
    widths = []
    for position, (term, rank) in enumerate(zip(terms, ranks, strict=True)):
        widths.append(rank - len(term) + term.count(...))
        if term.count(...) > 1 or widths[-1] < 0 or (widths[-1] and ... not in term):
            raise ShapeError(f"operand {position} has {rank} axes, which the labels {spelled(term)} do not fit")
    counts, widest = Counter(label for term in terms for label in term if label is not ...), max(widths)
    if output is None:
        single = [label for label, count in counts.items() if count == 1]
        output = (..., *sorted(single, key=lambda label: (isinstance(label, str), label)))
    for label, count in Counter(output).items():
        if count > 1:
            raise ShapeError(f"the output has the label {spelled([label])} more than once")
        if label is not ... and label not in counts:
            raise ShapeError(f"the output has the label {spelled([label])}, which no operand has")
    if widest and ... not in output:
        raise ShapeError("the output needs an ellipsis for the axes that the operands' ellipses cover")
    return Equation(tuple(map(_expanded, terms, widths)), _expanded(output, widest))


def require_numpy_labels(terms: Sequence[Term], is_text: bool) -> None:
    """NumPy has 52 labels: the letters of ASCII, or numbers for them."""
    for label in {label for term in terms for label in term} - {..., *(string.ascii_letters if is_text else range(52))}:
        allowed = "letters" if is_text else "integers from 0 to 51"
        raise ShapeError(f"NumPy's labels are {allowed}, not {label!r}. tensorbackend.einsum takes any")


def spelled(labels: Sequence[Label]) -> str:
    names = ["..." if label is ... or isinstance(label, tuple) else str(label) for label in labels]
    names = [name for before, name in pairwise(["", *names]) if not before == name == "..."]
    return ("" if all(len(name) == 1 or name == "..." for name in names) else ",").join(names) or '""'


def _expanded(term: Term, width: int) -> Term:
    covered = [(..., place) for place in reversed(range(width))]
    return tuple(part for label in term for part in (covered if label is ... else [label]))


@lru_cache(maxsize=256)
def _parsed(text: str) -> tuple[tuple[Term, ...], Term | None]:
    inputs, arrow, output = text.partition("->")
    return tuple([_term(part, text) for part in inputs.split(",")]), _term(output, text) if arrow else None


def _term(text: str, whole: str) -> Term:
    pieces = [piece.replace(" ", "") for piece in text.split("...")]
    if stray := set("".join(pieces)) & set(".->,"):
        raise ShapeError(f"einsum's equation {whole!r} has a stray {min(stray)!r}")
    return tuple(label for piece in pieces for label in (..., *piece))[1:]


def _labels(labels: Any) -> Term:
    try:
        return tuple([label if label is ... or isinstance(label, str) else operator.index(label) for label in labels])
    except TypeError:
        raise DTypeError(
            f"einsum's labels are a sequence of integers, strings or an ellipsis, not {labels!r}"
        ) from None
