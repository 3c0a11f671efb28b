"""Symbolic sizes: integer polynomials, kept in one canonical form so that equal sizes look equal.

A loop can nest sizes as deep as it has turns, each using the one before several times. Such a size is a graph with
shared parts, and nothing here may walk it as a tree or recurse all the way down.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

from tensorbackend.errors import ShapeError

_LONGEST_TEXT = 1000
_SHALLOW = 4
"""So many levels of calls are cheaper to walk than to remember."""


class Symbol(NamedTuple):
    """An integer that is known only when the program runs. A tuple, because every call looks symbols up."""

    name: str
    signed: bool = False
    """An integer argument may be negative; the length of an axis may not."""
    from_data: bool = False
    """Known only once the node that produces it has run."""
    bound: Extent | None = None
    """An upper bound. It is never the size."""

    @property
    def text(self) -> str:
        return self.name

    @property
    def size(self) -> Size:
        return Size((((self,), 1),))


@dataclass(frozen=True)
class Nonpolynomial:
    """What a polynomial cannot say; it stands in one as a symbol does."""

    function: Literal["min", "max", "floordiv"]
    arguments: tuple[Extent, ...]
    text: str = field(compare=False)
    """How it is shown and sorted. A long one is replaced by its hash."""

    def __post_init__(self) -> None:
        if len(self.text) > _LONGEST_TEXT:
            object.__setattr__(self, "text", f"{self.function}#{hashlib.sha256(self.text.encode()).hexdigest()[:16]}")

    @property
    def size(self) -> Size:
        return Size((((self,), 1),))


Atom = Symbol | Nonpolynomial
Monomial = tuple[Atom, ...]
Terms = tuple[tuple[Monomial, int], ...]


class Size:
    """An extent that is not a constant. Arithmetic that cancels every symbol gives a plain int.

    Comparing gives a `Relation`, to hand to `Guards.require`.
    """

    __slots__ = ("__weakref__", "_hash", "_latest", "_range", "atom", "depth", "symbols", "terms")
    _hash: int
    _latest: tuple[list[int], int] | None
    """The values of its symbols when it was last evaluated, and its own."""
    _range: Range | None
    """For any values of its symbols, once that has been needed."""
    depth: int
    """How deep its calls nest."""
    atom: Atom | None
    """The symbol or call that this size is, if it is nothing more."""
    symbols: frozenset[Symbol]
    terms: Terms

    def __new__(cls, terms: Terms) -> Size:
        # Equal sizes are mostly one object, which lets tuples and dicts skip `__eq__`.
        size = _sizes.get(terms)
        if size is None:
            size = super().__new__(cls)
            size.terms, size._hash = terms, hash(terms)
            (monomial, coefficient), *rest = terms
            size.atom = monomial[0] if not rest and coefficient == 1 and len(monomial) == 1 else None
            size.symbols = frozenset().union(
                *({atom} if isinstance(atom, Symbol) else symbols_of(atom.arguments) for m, _ in terms for atom in m)
            )
            size.depth, size._latest = max([part.depth + 1 for part in _parts(size)], default=0), None
            size._range = None
            _sizes[terms] = size
        return size

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # String hashes differ between processes.
        return Size, (self.terms,)

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in self.terms:
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial) + [a.text for a in monomial]
            text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
        return text[3:] if text[1] == "+" else "-" + text[3:]

    def __add__(self, other: Extent) -> Extent:
        return _add(self, other, 1) if isinstance(other, int | Size) else NotImplemented

    def __sub__(self, other: Extent) -> Extent:
        return _add(self, other, -1) if isinstance(other, int | Size) else NotImplemented

    def __rsub__(self, other: int) -> Extent:
        return _add(other, self, -1)

    def __mul__(self, other: Extent) -> Extent:
        return _multiply(self, other) if isinstance(other, int | Size) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __floordiv__(self, other: Extent) -> Extent:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: int) -> Extent:
        return _floordiv(other, self)

    def __mod__(self, other: Extent) -> Extent:
        return self - other * (self // other)

    def __rmod__(self, other: int) -> Extent:
        return other - self * (other // self)

    def __eq__(self, other: object) -> Relation:  # type: ignore[override]
        return Relation(self, "==", other) if isinstance(other, int | Size) else NotImplemented

    def __ne__(self, other: object) -> Relation:  # type: ignore[override]
        return Relation(self, "!=", other) if isinstance(other, int | Size) else NotImplemented

    def __ge__(self, other: Extent) -> Relation:
        return Relation(self, ">=", other)

    def __le__(self, other: Extent) -> Relation:
        return Relation(self, "<=", other)

    def __gt__(self, other: Extent) -> Relation:
        return Relation(self, ">=", other + 1)

    def __lt__(self, other: Extent) -> Relation:
        return Relation(self, "<=", other - 1)


_sizes: WeakValueDictionary[Terms, Size] = WeakValueDictionary()

Extent = int | Size
Shape = tuple[Extent, ...]
Range = tuple[float, float]
Ranges = dict[Atom, Range]
"""What is known of symbols. The prover also notes there what it has worked out for calls."""


class Relation:
    """A claim about sizes.

    As a bool, `==` and `!=` compare the expressions themselves, so that shapes work as tuples and keys; `<=` and `>=`
    raise unless they hold, or fail, for all sizes.
    """

    __slots__ = ("left", "operator", "right")

    def __init__(self, left: Extent, operator: str, right: Extent) -> None:
        self.left, self.operator, self.right = left, operator, right

    def __repr__(self) -> str:
        return f"{self.left} {self.operator} {self.right}"

    def __bool__(self) -> bool:
        if self.operator in ("==", "!="):
            left, right = self.left, self.right
            is_same = left is right or (hash(left) == hash(right) and terms_of(left) == terms_of(right))
            return is_same == (self.operator == "==")
        verdict = self.verdict({})
        if verdict is None:
            raise ShapeError(f"whether {self} depends on the sizes. To demand it, pass it to guards.require.")
        return verdict

    def negated(self) -> Relation:
        operator, shift = {"==": ("!=", 0), "!=": ("==", 0), ">=": ("<=", -1), "<=": (">=", 1)}[self.operator]
        return Relation(self.left, operator, self.right + shift)

    def map(self, change: Callable[[Extent], Extent]) -> Relation:
        return Relation(change(self.left), self.operator, change(self.right))

    @property
    def slack(self) -> Extent:
        """What the relation compares with zero; an inequality holds when it is not negative."""
        return self.right - self.left if self.operator == "<=" else self.left - self.right

    def verdict(self, ranges: Ranges) -> bool | None:
        """True or False if that is so for all sizes within `ranges`; None if that cannot be shown."""
        slack = self.slack
        if self.operator in (">=", "<="):
            return True if never_negative(slack, ranges) else False if never_negative(-slack - 1, ranges) else None
        above, below = never_negative(slack, ranges), never_negative(-slack, ranges)
        if above and below:
            return self.operator == "=="
        if (above and never_negative(slack - 1, ranges)) or (below and never_negative(-slack - 1, ranges)):
            return self.operator == "!="
        return None

    def holds(self, values: Mapping[Symbol, int]) -> bool:
        slack = evaluate(self.slack, values)
        return slack == 0 if self.operator == "==" else slack != 0 if self.operator == "!=" else slack >= 0


def terms_of(extent: Extent) -> Terms:
    return extent.terms if isinstance(extent, Size) else (((), extent),) if extent else ()


def symbols_of(extents: Iterable[Extent]) -> frozenset[Symbol]:
    return frozenset().union(*(extent.symbols for extent in extents if isinstance(extent, Size)))


def product(extents: Iterable[Extent]) -> Extent:
    total: Extent = 1
    for extent in extents:
        total = total * extent
    return total


def minimum(*extents: Extent) -> Extent:
    return _extreme("min", extents)


def maximum(*extents: Extent) -> Extent:
    return _extreme("max", extents)


@lru_cache(maxsize=8192)
def divide_exactly(dividend: Extent, divisor: Extent) -> Extent | None:
    """The polynomial `q` with `q * divisor == dividend`, if there is one."""
    if not terms_of(divisor):
        return None
    leading, scale = terms_of(divisor)[0]
    quotient: Extent = 0
    while terms := terms_of(dividend):
        monomial, coefficient = terms[0]
        if coefficient % scale or any(monomial.count(atom) < leading.count(atom) for atom in leading):
            return None
        rest = list(monomial)
        for atom in leading:
            rest.remove(atom)
        step = _collect([(tuple(rest), coefficient // scale)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def inner_first(size: Size, is_done: Callable[[Size], bool]) -> Iterator[Size]:
    """The sizes in the calls of `size`, at any depth, and then itself. The caller does each as it comes."""
    waiting = [size]
    while waiting:
        if is_done(top := waiting[-1]):
            waiting.pop()
        elif parts := [part for part in _parts(top) if not is_done(part)]:
            waiting += parts
        else:
            yield waiting.pop()


def _parts(size: Size) -> list[Size]:
    calls = [atom for monomial, _ in size.terms for atom in monomial if isinstance(atom, Nonpolynomial)]
    return [argument for call in calls for argument in call.arguments if isinstance(argument, Size)]


def substitute(extent: Extent, values: Mapping[Symbol, Extent], known: dict[Extent, Extent] | None = None) -> Extent:
    """`extent` with those symbols replaced that `values` has. `known` keeps answers for as long as those stay."""
    if not isinstance(extent, Size):
        return extent
    found = {} if known is None else known

    def replaced(atom: Atom) -> Extent:
        if isinstance(atom, Symbol):
            return values.get(atom, atom.size)
        return _FUNCTIONS[atom.function](*[found.get(argument, argument) for argument in atom.arguments])

    for size in inner_first(extent, lambda size: size in found or not any(s in values for s in size.symbols)):
        found[size] = sum(coefficient * product(map(replaced, monomial)) for monomial, coefficient in size.terms)
    return found.get(extent, extent)


def evaluate(extent: Extent, values: Mapping[Symbol, int]) -> int:
    """The value of `extent`. Dividing by zero gives 0, so that guards can be checked in any order."""
    if not isinstance(extent, Size):
        return extent
    if type(extent.atom) is Symbol:
        return values[extent.atom]
    if extent.depth <= _SHALLOW:
        return _total(extent, values, {})
    found: dict[Extent, int] = {}

    def is_done(size: Size) -> bool:
        # Its parts were mostly evaluated just before, for an earlier op.
        if size not in found and (latest := size._latest) and latest[0] == [values[s] for s in size.symbols]:
            found[size] = latest[1]
        return size in found

    for size in inner_first(extent, is_done):
        found[size] = _total(size, values, found)
        size._latest = [values[symbol] for symbol in size.symbols], found[size]
    return found[extent]


def _total(size: Size, values: Mapping[Symbol, int], found: Mapping[Extent, int]) -> int:
    total = 0
    for monomial, term in size.terms:
        for atom in monomial:
            if isinstance(atom, Symbol):
                term *= values[atom]
            else:
                term *= ON_INTEGERS[atom.function](
                    *[found[a] if a in found else evaluate(a, values) for a in atom.arguments]
                )
        total += term
    return total


@lru_cache(maxsize=8192)
def magnitude(stride: Extent) -> int:
    """A guess at a stride, good for putting axes in order: that order is the same for all sizes that are not tiny."""
    return abs(evaluate(stride, dict.fromkeys(symbols_of([stride]), 1_000_003)))


def never_negative(extent: Extent, ranges: Ranges, depth: int = 3) -> bool:
    """Whether `extent >= 0` can be shown for all sizes within `ranges`."""
    if not isinstance(extent, Size):
        return extent >= 0
    low, high = interval(extent, ranges)
    if low >= 0 or high < 0:
        return low >= 0
    # Intervals forget that min(n, 5) moves with n. Put in its place what limits it, one atom at a time.
    for monomial, coefficient in extent.terms if depth else ():
        for position, atom in enumerate(monomial):
            factor = _collect([(monomial[:position] + monomial[position + 1 :], coefficient)])
            low, high = interval(factor, ranges)
            if low < 0 < high:
                continue
            rest = extent - factor * atom.size
            if isinstance(atom, Nonpolynomial) and atom.function != "floordiv":
                quantifier = all if (atom.function == "min") == (low >= 0) else any
                return quantifier(never_negative(rest + factor * a, ranges, depth - 1) for a in atom.arguments)
            if isinstance(atom, Nonpolynomial) and isinstance(divisor := atom.arguments[1], int) and divisor > 0:
                # divisor * (a // divisor) lies between a - divisor + 1 and a.
                nearest = atom.arguments[0] - (divisor - 1 if low >= 0 else 0)
                if never_negative(rest * divisor + factor * nearest + divisor - 1, ranges, depth - 1):
                    return True
            if high <= 0 and (limit := _upper_limit(atom, ranges)) is not None:
                return never_negative(rest + factor * limit, ranges, depth - 1)
    return False


def range_of(symbol: Symbol, ranges: Ranges) -> Range:
    return ranges.get(symbol) or (-math.inf if symbol.signed else 0, math.inf)


def _upper_limit(atom: Atom, ranges: Ranges) -> Extent | None:
    if isinstance(atom, Symbol):
        return atom.bound
    dividend, divisor = atom.arguments
    return dividend if interval(dividend, ranges)[0] >= 0 and interval(divisor, ranges)[0] >= 0 else None


def interval(extent: Extent, ranges: Ranges, depth: int = 2 * _SHALLOW) -> Range:
    """The least and the most that it can be. Below `depth` levels of calls, it does not look into `ranges`."""
    if not isinstance(extent, Size):
        return extent, extent
    if depth and ranges:
        return _sum_interval(extent, ranges, depth - 1)
    if extent._range is None:
        for size in inner_first(extent, lambda size: size._range is not None):
            size._range = _sum_interval(size, {}, 0)
    assert extent._range is not None
    return extent._range


def _sum_interval(size: Size, ranges: Ranges, depth: int) -> Range:
    low: float = 0
    high: float = 0
    for monomial, coefficient in size.terms:
        term: Range = (coefficient, coefficient)
        for atom in monomial:
            ends = _atom_interval(atom, ranges, depth)
            corners = [a * b if a and b else 0 for a in term for b in ends]
            term = min(corners), max(corners)
        low, high = low + term[0], high + term[1]
    return low, high


def _atom_interval(atom: Atom, ranges: Ranges, depth: int) -> Range:
    if isinstance(atom, Symbol):
        return range_of(atom, ranges)
    if (known := ranges.get(atom)) is None:
        known = ranges[atom] = _call_interval(atom, ranges, depth)
    return known


def _call_interval(atom: Nonpolynomial, ranges: Ranges, depth: int) -> Range:
    lows, highs = zip(*(interval(argument, ranges, depth) for argument in atom.arguments), strict=True)
    if atom.function != "floordiv":
        pick = ON_INTEGERS[atom.function]
        return pick(lows), pick(highs)
    if lows[1] == highs[1] > 0:
        low, high = (end if abs(end) == math.inf else end // lows[1] for end in (lows[0], highs[0]))
        return low, high
    return (0, highs[0]) if min(lows) >= 0 else (-math.inf, math.inf)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Extent:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    # Highest degree first, then by name: an order that multiplication respects, which division relies on.
    kept = sorted((term for term in sums.items() if term[1]), key=lambda t: (-len(t[0]), [a.text for a in t[0]]))
    return Size(tuple(kept)) if kept and kept[0][0] else sums.get((), 0)


@lru_cache(maxsize=8192)
def _add(left: Extent, right: Extent, sign: int) -> Extent:
    return _collect([*terms_of(left), *((monomial, sign * c) for monomial, c in terms_of(right))])


@lru_cache(maxsize=8192)
def _multiply(left: Extent, right: Extent) -> Extent:
    return _collect(
        (tuple(sorted(a + b, key=lambda atom: atom.text)), c * d) for a, c in terms_of(left) for b, d in terms_of(right)
    )


def _floordiv(dividend: Extent, divisor: Extent) -> Extent:
    if not terms_of(divisor):
        return 0
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if (quotient := divide_exactly(dividend, divisor)) is not None:
        return quotient
    whole: Extent = 0
    if isinstance(divisor, int):
        whole = _collect((monomial, c // divisor) for monomial, c in terms_of(dividend) if not c % divisor)
        dividend = dividend - whole * divisor
        if isinstance(dividend, int):
            return whole + dividend // divisor
    sides = [str(e) if isinstance(e, int) or e.atom else f"({e})" for e in (dividend, divisor)]
    return whole + Nonpolynomial("floordiv", (dividend, divisor), f"({sides[0]} // {sides[1]})").size


def extreme(function: Literal["min", "max"], extents: Shape, ranges: Ranges) -> Extent:
    """The least or greatest, without the candidates that cannot win for any sizes within `ranges`."""
    sign = 1 if function == "min" else -1
    kept: list[Extent] = []
    for candidate in dict.fromkeys(c for extent in extents for c in _candidates(function, extent)):
        if not any(never_negative(sign * (candidate - other), ranges) for other in kept):
            kept = [other for other in kept if not never_negative(sign * (other - candidate), ranges)] + [candidate]
    if len(kept) == 1:
        return kept[0]
    kept.sort(key=str)
    return Nonpolynomial(function, tuple(kept), f"{function}({', '.join(map(str, kept))})").size


@lru_cache(maxsize=8192)
def _extreme(function: Literal["min", "max"], extents: Shape) -> Extent:
    return extreme(function, extents, {})


def _candidates(function: str, extent: Extent) -> Shape:
    """Among minima, 2*min(a, b) + 1 counts as 2*a + 1 and 2*b + 1, so that a loop's sizes do not nest ever deeper."""
    match terms_of(extent):
        case [((Nonpolynomial() as call,), scale), *rest] if call.function == function and scale > 0:
            if not any(monomial for monomial, _ in rest):
                return tuple([scale * argument + sum(c for _, c in rest) for argument in call.arguments])
    return (extent,)


_FUNCTIONS: dict[str, Callable[..., Extent]] = {"min": minimum, "max": maximum, "floordiv": _floordiv}
ON_INTEGERS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "floordiv": lambda a, b: a // b if b else 0}
