"""What a program assumes about its sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tensorbackend.errors import DTypeError, GuardError, IndexGuardError, ShapeError
from tensorbackend.program.sites import Site, user_site
from tensorbackend.program.sizes import (
    Extent,
    Nonpolynomial,
    Ranges,
    Relation,
    Size,
    Symbol,
    evaluate,
    extreme,
    range_of,
    substitute,
    symbols_of,
    terms_of,
)
from tensorbackend.program.source import Source

AN_INDEX = "an index"
"""The reason of a guard whose failure is an `IndexError` in NumPy."""


@dataclass(frozen=True, eq=False, repr=False)
class Guard:
    """A relation that could not be proved, and is checked as soon as its symbols are known."""

    relation: Relation
    reason: str = ""
    site: Site | None = None
    is_implied: bool = False
    """Others should imply it. It is checked all the same, but is no part of the structure."""
    is_given: bool = False
    """Of a body: it is known to hold wherever that runs, so it need not be checked. A file cannot say so."""

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of((self.relation.left, self.relation.right))

    def __repr__(self) -> str:
        return repr(self.relation)

    def check(self, sizes: Mapping[Symbol, int]) -> None:
        if not self.relation.holds(sizes):
            values = ", ".join(sorted(f"{symbol.name} = {sizes[symbol]}" for symbol in self.symbols))
            where = f"\n  at {self.site}" if self.site else ""
            kind = IndexGuardError if self.reason == AN_INDEX else GuardError
            raise kind(f"{self.reason or 'the program'} needs {self.relation}, but got {values}{where}")


SizeCheck = Callable[[Mapping[Symbol, int]], None]


def checker(guards: Sequence[Guard]) -> SizeCheck:
    """A function that checks all of `guards`, much faster than one by one."""
    source = Source()
    for guard in guards:
        relation = guard.relation
        test = f"{source.size(relation.left)} {relation.operator} {source.size(relation.right)}"
        source.lines.append(f"if not {test}: {source.name(guard)}.check(sizes)")
    return source.function(["sizes"])


class Guards:
    """Collects the relations that a program needs, and reasons from those that it has."""

    def __init__(self, example: Callable[[Symbol], int | None] = lambda symbol: None) -> None:
        self._example = example
        self._guards: list[Guard] = []
        self._assumed: set[tuple[str, Extent]] = set()
        self._equal: dict[Symbol, Extent] = {}
        self._solved_with: dict[Symbol, set[Symbol]] = {}
        """For each symbol, those in `_equal` whose values may mention it."""
        self._ranges: Ranges = {}
        self._verdicts: dict[tuple[str, Extent], bool | None] = {}
        self._simplified: dict[Extent, Extent] = {}
        self._reason = ""

    def require(self, relation: Relation | bool, reason: str = "") -> None:
        """Demand `relation`, such as `x.shape[0] == y.shape[0]` or `n >= 2`.

        Raises `ShapeError` now if it is false, and otherwise, unless it can be proved, has it checked on every call.
        """
        if not isinstance(relation, Relation | bool):
            raise DTypeError(f"require takes a comparison of sizes, but got {relation!r}")
        verdict = self._decide(relation, reason or self._reason)
        if verdict is None:
            assert isinstance(relation, Relation)
            self._assume(Guard(relation, reason or self._reason, user_site()))
        elif not verdict:
            shown = self._show(relation)
            raise ShapeError(f"{reason or 'its sizes do not fit'}{shown and f': it needs {shown}'}")

    # The rest is for the tracer and the planner.

    @classmethod
    def _knowing(cls, guards: Iterable[Guard]) -> Guards:
        known = cls()
        for guard in guards:
            known._assume(guard)
        return known

    def _simplify(self, extent: Extent) -> Extent:
        """One spelling for extents that the guards make equal."""
        if not isinstance(extent, Size) or not self._equal:
            return extent
        if extent not in self._simplified:
            self._simplified[extent] = substitute(extent, self._equal, self._simplified)
        return self._simplified[extent]

    def _prove(self, relation: Relation | bool) -> bool | None:
        """What the guards so far say of `relation`; None if they leave it open."""
        if not isinstance(relation, Relation):
            return relation
        if relation.left is relation.right:
            return relation.operator != "!="
        if self._equal and _key(relation) in self._assumed:
            return True
        relation = relation.map(self._simplify)
        if (key := _key(relation)) in self._assumed:
            return True
        if _key(relation.negated()) in self._assumed:
            return False
        if key not in self._verdicts:
            self._verdicts[key] = relation.verdict(self._ranges)
        return self._verdicts[key]

    def _extreme(self, function: Literal["min", "max"], a: Extent, b: Extent) -> Extent:
        """The smaller or the larger, as simply as the guards so far allow. It adds no guard."""
        for winner, loser in ((a, b), (b, a)):
            if self._prove(winner <= loser if function == "min" else winner >= loser):
                return winner
        return extreme(function, (self._simplify(a), self._simplify(b)), self._ranges)

    def _decide(self, relation: Relation | bool, reason: str = "") -> bool | None:
        """Prove `relation`, or else go by the example sizes and guard that outcome. None if there are no examples."""
        verdict = self._prove(relation)
        if verdict is not None or not isinstance(relation, Relation):
            return verdict
        verdict = self._guess(relation)
        if verdict is not None:
            self._assume(Guard(relation if verdict else relation.negated(), reason, user_site()))
        return verdict

    def _guess(self, relation: Relation | bool) -> bool | None:
        """Whether `relation` holds for the example sizes. Nothing is guarded."""
        if not isinstance(relation, Relation):
            return relation
        slack = self._hint(relation.slack)
        return None if slack is None else Relation(slack, relation.operator.replace("<", ">"), 0).holds({})

    def _hint(self, extent: Extent) -> int | None:
        """The value of `extent` for the example sizes. Nothing is guarded."""
        values = {}
        for symbol in symbols_of([extent]):
            if (value := self._example(symbol)) is None:
                return None
            values[symbol] = value
        return evaluate(extent, values)

    def _shown(self, extent: Extent) -> Extent:
        """For a message: its value for the example sizes, or else itself."""
        return extent if (hint := self._hint(extent)) is None else hint

    def _show(self, relation: Relation | bool) -> str:
        if not isinstance(relation, Relation):
            return ""
        return repr(relation.map(self._shown))

    def _assume(self, guard: Guard) -> None:
        self._guards.append(guard)
        self._learn(guard.relation)

    def _learn(self, fact: Relation) -> None:
        """Reason from `fact`, which something else makes sure of."""
        relation = fact.map(self._simplify)
        self._assumed.update([_key(relation), _key(fact)])
        slack = relation.slack
        if not isinstance(slack, Size):
            return
        if relation.operator == "==":
            self._eliminate(slack)
        elif len(slack.symbols) == 1:
            self._narrow(slack, relation.operator)

    def _eliminate(self, zero: Size) -> None:
        """Solve `zero == 0` for one symbol, if one stands alone in it."""
        # A size that comes from data stays: others may be written in its terms only once its producer has run.
        if any(symbol.from_data for symbol in zero.symbols):
            return
        for symbol in sorted(zero.symbols, key=lambda s: (s.signed, len(s.name), s.name), reverse=True):
            coefficient = dict(zero.terms).get((symbol,), 0)
            value = symbol.size - zero * coefficient
            if abs(coefficient) == 1 and symbol not in symbols_of([value]):
                self._equal[symbol] = value
                affected = {symbol, *self._solved_with.pop(symbol, ())}
                for other in affected:
                    self._equal[other] = substitute(self._equal[other], {symbol: value})
                for used in symbols_of([value]):
                    self._solved_with.setdefault(used, set()).update(affected)
                self._simplified.clear()
                low = range_of(symbol, self._ranges)[0]
                if low > -math.inf and isinstance(above := value - int(low), Size) and len(above.symbols) == 1:
                    self._narrow(above, ">=")
                return

    def _narrow(self, slack: Size, operator: str) -> None:
        """Learn the range of the only symbol in `slack`, if `slack` is linear in it."""
        (symbol,) = slack.symbols
        scale = dict(slack.terms).get((symbol,), 0)
        offset = slack - scale * symbol.size
        if not isinstance(offset, int):
            return
        low, high = range_of(symbol, self._ranges)
        if operator == "!=":
            low += scale * low + offset == 0
        elif scale > 0:
            low = max(low, -(offset // scale))
        else:
            high = min(high, offset // -scale)
        if (low, high) != range_of(symbol, self._ranges):
            self._ranges[symbol] = low, high
            self._verdicts.clear()
            for call in [atom for atom in self._ranges if isinstance(atom, Nonpolynomial)]:
                del self._ranges[call]


def _key(relation: Relation) -> tuple[str, Extent]:
    slack = relation.slack
    if relation.operator in (">=", "<="):
        return ">=", slack
    terms = terms_of(slack)
    return relation.operator, -slack if terms and terms[0][1] < 0 else slack
