"""Sizes as scalar code. They are exact integers, so each is computed in as many bits as its range needs."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, reduce

from tensorbackend.compiler.routines.plan import LONGEST
from tensorbackend.compiler.routines.writer import Writer
from tensorbackend.kernels.scalars import Scalar
from tensorbackend.program.sizes import (
    Atom,
    Extent,
    Nonpolynomial,
    Relation,
    Shape,
    Size,
    Symbol,
    divide_exactly,
    inner_first,
    never_negative,
    terms_of,
)

Range = tuple[int, int]
INT64_RANGE = -(2**63), 2**63 - 1
_TOO_MANY_BYTES = 2**62


class Sizes:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._values: dict[Symbol, Scalar] = {}
        self._facts: dict[Extent, Range] = {}
        """For symbols, and for other sizes without a constant term that have been checked."""
        self._nonzero: set[Extent] = set()
        self._ranges: dict[Extent, Range] = {}
        self._tested: dict[int, Relation] = {}
        """What each value that `holds` gave stands for."""
        self.only_if: dict[int, int] = {}
        """For a bool value that comes out of a branch, and is false from the second arm, the condition."""

    def bind(self, symbol: Symbol, value: Scalar, most: int = LONGEST) -> None:
        if symbol.bound is not None:
            most = min(most, max(self.range(symbol.bound)[1], 0))
        self._values[symbol] = value
        self._facts[symbol.size] = INT64_RANGE if symbol.signed else (0, most)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is learnt inside is forgotten afterwards."""
        outside = dict(self._facts), set(self._nonzero)
        yield
        self._facts, self._nonzero = outside
        self._ranges.clear()

    def learn(self, relation: Relation) -> None:
        slack = relation.slack
        if not isinstance(slack, Size):
            return
        if relation.operator == "!=":
            self._nonzero.update([slack, -slack])
            if isinstance(slack.atom, Symbol) and (known := self._facts[slack])[0] == 0:
                self._facts[slack] = 1, max(known[1], 1)
        else:
            core, sign, shift = _core(slack)
            low, high = self.range(core)
            if sign > 0 or relation.operator == "==":
                low = max(low, -shift * sign)
            if sign < 0 or relation.operator == "==":
                high = min(high, -shift * sign)
            self._facts[core] = low, max(low, high)
            self._narrow_symbols(slack)
        self._ranges.clear()

    def suppose(self, condition: int) -> None:
        """Learn what follows from a bool value being true."""
        pending, seen, lets = [condition], set(), self._writer.lets
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            op, operands = lets[value][2:4] if value in lets else (None, ())
            otherwise = lets.get(operands[2]) if op == "select" else None
            if value in self._tested:
                self.learn(self._tested[value])
            elif value in self.only_if:
                pending.append(self.only_if[value])
            elif op == "and" or (otherwise and (otherwise.op, otherwise.literal) == ("const", 0)):
                pending += operands[:2]

    def _narrow_symbols(self, slack: Size) -> None:
        """From `slack >= 0`, for each symbol that it adds or subtracts."""
        for atoms, sign in slack.terms:
            if len(atoms) == 1 and isinstance(atoms[0], Symbol) and abs(sign) == 1:
                (low, high), most = self._facts[size := atoms[0].size], self.range(slack - sign * atoms[0].size)[1]
                low, high = (max(low, -most), high) if sign > 0 else (low, min(high, most))
                self._facts[size] = low, max(low, high)

    def is_sure(self, relation: Relation) -> bool:
        low, high = self.range(relation.slack)
        if relation.operator == "!=":
            return not low <= 0 <= high or relation.slack in self._nonzero
        return low == high == 0 if relation.operator == "==" else low >= 0

    def is_index(self, index: Extent, extent: Extent) -> bool:
        """Whether it is sure to lie on an axis, counted from either end, as `i - 1` and `(i + 1) % n` are."""
        if self.range(index + extent)[0] < 0 and self.range(index)[0] < 0:
            return False
        while isinstance(index, Size) and isinstance(atom := index.atom, Nonpolynomial) and atom.function == "floordiv":
            if self.range(atom.arguments[1])[0] <= 0:
                return False
            index, extent = atom.arguments[0], extent * atom.arguments[1]
        if (operands := as_remainder(index)) and operands[1] == extent:
            return self.range(extent)[0] > 0
        return never_negative(extent - 1 - index, {})

    # Ranges.

    def range(self, extent: Extent) -> Range:
        if not isinstance(extent, Size):
            return extent, extent
        for size in inner_first(extent, self._ranges.__contains__):
            low, high = self._sum_range(size)
            core, sign, shift = _core(size)
            if core in self._facts:
                ends = sorted([sign * end + shift for end in self._facts[core]])
                low, high = max(low, ends[0]), min(high, ends[1])
            self._ranges[size] = low, max(low, high)
        return self._ranges[extent]

    def _sum_range(self, size: Size) -> Range:
        if found := _remainder_in(size):
            rest, scale, dividend, divisor = found
            parts = [self.range(rest), _times(self.range(scale), self._remainder_range(dividend, divisor))]
        else:
            parts = [reduce(_times, map(self._atom_range, atoms), (c, c)) for atoms, c in size.terms]
        return sum(low for low, _ in parts), sum(high for _, high in parts)

    def _atom_range(self, atom: Atom) -> Range:
        if isinstance(atom, Symbol):
            return self._facts[atom.size]
        lows, highs = zip(*map(self.range, atom.arguments), strict=True)
        if atom.function != "floordiv":
            pick = min if atom.function == "min" else max
            return pick(lows), pick(highs)
        if lows[1] > 0:
            corners = [a // b for a in (lows[0], highs[0]) for b in (lows[1], highs[1])]
            return min(corners), max(corners)
        most = max(-lows[0], highs[0])
        return (min(lows[0], 0), max(highs[0], 0)) if lows[1] == 0 else (-most, most)

    def _remainder_range(self, dividend: Extent, divisor: Extent) -> Range:
        low, high = self.range(divisor)
        ends = [min(low + 1, 0), max(high - 1, 0)]
        if low <= 0 <= high and divisor not in self._nonzero:
            ends += self.range(dividend)
        return min(ends), max(ends)

    def bits(self, *extents: Extent) -> int:
        most = max(max(~low, high, 0) for low, high in map(self.range, extents))
        return (most.bit_length() // 64 + 1) * 64

    # Values.

    def wrapped(self, extent: Extent, bits: int = 64) -> Scalar:
        """Its low bits, which are all of it wherever it is known to fit."""
        if not isinstance(extent, Size):
            return self._writer.integer(extent, bits)
        known = self._writer.in_reach
        if (extent, bits) not in known:
            if extent.depth > 1:  # Sizes can nest deeper than Python's calls.
                for inner in list(_inner_sizes(extent)):
                    self._computed(inner, self.bits(inner))
            self._computed(extent, bits)
        return known[extent, bits]

    def _computed(self, size: Size, bits: int) -> None:
        known = self._writer.in_reach
        if (size, bits) in known:
            return
        if (enough := self.bits(size)) < bits:
            value = self.wrapped(size, enough).cast(f"int{bits}")
        elif found := _remainder_in(size):
            rest, scale, dividend, divisor = found
            value = self._divided("floor_mod", dividend, divisor, bits)
            value = value if scale == 1 else value * self.wrapped(scale, bits)
            value = value if rest == 0 else value + self.wrapped(rest, bits)
        else:
            terms = []
            for atoms, coefficient in size.terms:
                factors = [self._atom(atom, bits) for atom in atoms]
                factors += [self.wrapped(coefficient, bits)] if coefficient != 1 or not atoms else []
                terms.append(reduce(operator.mul, factors))
            value = reduce(operator.add, terms)
        known[size, bits] = value

    def _atom(self, atom: Atom, bits: int) -> Scalar:
        if isinstance(atom, Symbol):
            return self._values[atom].cast(f"int{bits}")
        if atom.function == "floordiv":
            return self._divided("floor_div", atom.arguments[0], atom.arguments[1], bits)
        exact = self.bits(*atom.arguments)
        values = [self.wrapped(argument, exact) for argument in atom.arguments]
        best = reduce(lambda a, b: (a < b if atom.function == "min" else b < a).select(a, b), values)
        return best.cast(f"int{bits}")

    def _divided(self, op: str, dividend: Extent, divisor: Extent, bits: int) -> Scalar:
        may_negate = op == "floor_div" and self.range(divisor)[0] < 0
        exact = self.bits(dividend, divisor, -dividend if may_negate else 0)
        if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
            if op == "floor_mod":
                return self.wrapped(dividend, bits) & self.wrapped(divisor - 1, bits)
            result = self.wrapped(dividend, exact) >> self.wrapped(divisor.bit_length() - 1, exact)
        else:
            a, b = self.wrapped(dividend, exact), self.wrapped(divisor, 64 if self.bits(divisor) == 64 else exact)
            result = Scalar(self._writer, self._writer.let(a.dtype, op, (a.number, b.number)), a.dtype)
        return result.cast(f"int{bits}")

    def clamped(self, extent: Extent) -> Scalar:
        """The nearest int64."""
        bits = self.bits(extent)
        value = self.wrapped(extent, bits)
        if bits > 64:
            low, high = (self.wrapped(end, bits) for end in INT64_RANGE)
            value = (value < low).select(low, (high < value).select(high, value))
        return value.cast("int64")

    def holds(self, relation: Relation) -> Scalar:
        left, right, op = relation.left, relation.right, _COMPARISONS[relation.operator]
        left, right = (right, left) if relation.operator == ">=" else (left, right)
        forms = [(left, op, right), (0, op, relation.slack)]
        # `a < b` is recorded as `a <= b - 1`, which may take more bits.
        forms += [(left, "lt", right + 1), (left - 1, "lt", right)] * (op == "le")
        left, op, right = min(forms, key=lambda form: self.bits(form[0], form[2]))
        bits = self.bits(left, right)
        result = self.wrapped(left, bits).call(op, self.wrapped(right, bits))
        self._tested[result.number] = relation
        return result

    def bytes(self, shape: Shape, itemsize: int) -> Scalar:
        """Of an array. For one that no address could span, a number that no allocation can give."""
        lengths = [self.clamped(extent) for extent in shape]
        size = reduce(operator.mul, lengths, self._writer.integer(itemsize))
        if reduce(_times, map(self.range, shape), (itemsize, itemsize))[1] <= _TOO_MANY_BYTES:
            return size
        roughly = reduce(operator.mul, [length.cast("float64") for length in lengths]) * itemsize
        return (roughly < _TOO_MANY_BYTES).select(size, _TOO_MANY_BYTES)


_COMPARISONS = {"==": "eq", "!=": "ne", "<=": "le", ">=": "le"}


def _times(a: Range, b: Range) -> Range:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def _inner_sizes(size: Size) -> Iterator[Size]:
    seen: set[Size] = set()
    for inner in inner_first(size, seen.__contains__):
        seen.add(inner)
        if inner is not size and inner.depth:
            yield inner


@lru_cache(maxsize=4096)
def _core(size: Size) -> tuple[Extent, int, int]:
    """`size` as a core, times 1 or -1, plus a constant."""
    atoms, last = size.terms[-1]
    shift, sign = 0 if atoms else last, 1 if size.terms[0][1] > 0 else -1
    return (size - shift) * sign, sign, shift


def as_remainder(extent: Extent) -> tuple[Extent, Extent] | None:
    """`a` and `b`, if it is `a % b`."""
    found = _remainder_in(extent) if isinstance(extent, Size) else None
    return found[2:] if found and found[:2] == (0, 1) else None


@lru_cache(maxsize=4096)
def _remainder_in(size: Size) -> tuple[Extent, Extent, Extent, Extent] | None:
    """`size` as `rest + scale * (a % b)`, if that is simpler. The terms of a remainder are far larger than it is."""
    for atom in dict.fromkeys(atom for atoms, _ in size.terms for atom in atoms):
        if isinstance(atom, Nonpolynomial) and atom.function == "floordiv":
            (dividend, divisor), quotient = atom.arguments, atom.size
            multiple = sum(Size((term,)) for term in size.terms if atom in term[0])
            scale = divide_exactly(-multiple, divisor * quotient)
            if scale is not None:
                rest = size - scale * (dividend - divisor * quotient)
                if len(terms_of(rest)) < len(size.terms):
                    return rest, scale, dividend, divisor
    return None
