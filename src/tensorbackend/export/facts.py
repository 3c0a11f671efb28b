"""What the values and sizes of a program can be, when only the shapes of its inputs are known.

XLA needs a bound for every length. Lengths follow from counters and other integers, so those are followed too.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.compiler.routines.plan import LONGEST
from tensorbackend.export.spans import FALSE, ONE, TRUE, ZERO, Span, any_of, compared, greatest, least
from tensorbackend.ops import checks, creation, indexing, reductions, sorting, views
from tensorbackend.ops.control import If, Loop
from tensorbackend.ops.elementwise import Cast, Elementwise, Where
from tensorbackend.program.dtypes import DType
from tensorbackend.program.op import Op, is_builtin, name_of
from tensorbackend.program.program import Node, Program
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.sizes import Atom, Extent, Nonpolynomial, Relation, Size, Symbol, inner_first
from tensorbackend.runtime.context import Context

Fact = Span | np.generic | None
"""Of every element of an array. Integers and bools have a span; other numbers are one constant, or unknown."""

Outcomes = dict[int, bool]
"""Those of some 0-d bools, by their numbers or their positions."""

NO_ELEMENTS = Span(1, 0)
"""The fact of an empty array."""

ON_SPANS: dict[str, Callable[[Span, Span], Span]] = {"min": least, "max": greatest, "floordiv": operator.floordiv}

_MOVES = views.Copy, views.Broadcast, views.Reshape, views.Transpose, views.Slice, views.Update, views.Concatenate
_ON_INTEGERS: dict[str, Callable[..., Span]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": lambda a, b: Span(min(b.low + 1, 0), max(b.high - 1, 0)),
    "negative": lambda a: ZERO - a,
    "absolute": lambda a: greatest(greatest(a, ZERO - a), ZERO),
    "minimum": least,
    "maximum": greatest,
    "equal": lambda a, b: compared(a, "==", b),
    "not_equal": lambda a, b: compared(a, "!=", b),
    "less": lambda a, b: compared(a + ONE, "<=", b),
    "less_equal": lambda a, b: compared(a, "<=", b),
    "greater": lambda a, b: compared(a, ">=", b + ONE),
    "greater_equal": lambda a, b: compared(a, ">=", b),
}
_ON_BOOLS: dict[str, Callable[..., Span]] = {
    **dict.fromkeys(("logical_and", "bitwise_and"), least),
    **dict.fromkeys(("logical_or", "bitwise_or"), greatest),
    **dict.fromkeys(("logical_not", "invert"), lambda a: ONE - a),
}


class Known(NamedTuple):
    """Of one array."""

    fact: Fact
    shape: tuple[Span, ...]


class Analysis(NamedTuple):
    """What stays the same throughout one program."""

    host: Context
    """Computes constants."""
    loop: Callable[[Facts, Node], tuple[Any, list[Known]]]
    """Gives what it has found out about a loop, and its results."""


class Facts:
    """Those of one run of a program or a body, or of many that its inputs cover."""

    def __init__(
        self,
        analysis: Analysis,
        program: Program,
        inputs: Sequence[Known],
        sizes: Iterable[tuple[Symbol, Span]],
        assumed: Outcomes | None = None,
    ) -> None:
        """`inputs` leaves out those that are sizes. Only the runs count in which the outputs are as `assumed`."""
        self.analysis, self.program = analysis, program
        self._assumed = _implied(program, assumed) if assumed else {}
        self.is_possible = True
        """False if no run has those outputs."""
        self.inside: dict[int, Any] = {}
        """By the id of its node: the turns of a loop, or the facts of each arm of a branch that can be taken."""
        self._symbols, self._spans = dict(sizes), dict[Extent, Span]()
        self.values: dict[int, Fact] = {}
        for value, known in zip(array_inputs(program), inputs, strict=True):
            for axis, symbol in own_symbols(program, value):
                self._symbols.setdefault(symbol, known.shape[axis])
            self._define(value, known.fact)
        for node in program.nodes:
            self._visit(node)

    def known(self, value: int) -> Known:
        shape = tuple(map(self.span, self.program._specs[value].shape))
        return Known(NO_ELEMENTS if any(length.high <= 0 for length in shape) else self.values[value], shape)

    def span(self, extent: Extent) -> Span:
        if not isinstance(extent, Size):
            return Span(extent)
        if extent not in self._spans:
            for size in inner_first(extent, self._spans.__contains__):
                self._spans[size] = self._polynomial(size)
        return self._spans[extent]

    def holds(self, relation: Relation) -> Span:
        return compared(self.span(relation.slack), relation.operator.replace("<", ">"), ZERO)

    def body(
        self, op: ControlFlow, index: int, inputs: Sequence[Known], *counter: Span, assumed: Outcomes | None = None
    ) -> Facts:
        """Those of one of the bodies of `op`."""
        body, sizes = op.bodies[index], [*map(self.span, op.sizes), *counter]
        return Facts(self.analysis, body, inputs, zip([s for _, s in body._size_inputs], sizes, strict=True), assumed)

    def _define(self, value: int, fact: Fact) -> None:
        if value in self._assumed:
            outcome = Span(int(self._assumed[value]))
            self.is_possible &= outcome.lies_in(span_of(fact))
            fact = outcome
        self.values[value] = fact

    def _polynomial(self, size: Size) -> Span:
        total = ZERO
        for monomial, coefficient in size.terms:
            factors = list(map(self._atom, monomial))
            match monomial:
                case [Nonpolynomial("floordiv", (dividend, int(divisor)))] if divisor > 0 and not coefficient % divisor:
                    # A remainder is spelled `a - m*(a // m)`, and is small only because the two cancel.
                    rest = size - Size(((monomial, coefficient),)) + coefficient // divisor * dividend
                    if factors[0].value is None and len(getattr(rest, "terms", ())) < len(size.terms):
                        return self.span(rest) + Span(1 - divisor, 0).scaled(coefficient // divisor)
            total += reduce(operator.mul, factors, Span(coefficient))
        return total

    def _atom(self, atom: Atom) -> Span:
        if isinstance(atom, Symbol):
            return self._symbols[atom]
        return reduce(ON_SPANS[atom.function], map(self.span, atom.arguments))

    def _visit(self, node: Node) -> None:
        op, specs = node.op, self.program._specs
        results: list[Known] | None = None
        if isinstance(op, If):
            results = self._branch(node, op)
        elif isinstance(op, Loop):
            self.inside[id(node)], results = self.analysis.loop(self, node)
        elif isinstance(op, views.Barrier):
            results = list(map(self.known, node.operands[: op.count]))
        if results is not None:
            facts = [known.fact for known in results]
        elif len(node.results) == 1 and is_builtin(op):
            facts = [self._result(node)]
        else:
            facts = [None] * len(node.results)
        for value, fact in zip(node.results, facts, strict=True):
            is_empty = fact is NO_ELEMENTS and specs[value].ndim
            self._define(value, fact if is_empty else of_dtype(fact, specs[value].dtype))
        for symbol, position, axis in node.binds:
            if axis is None:
                span = self.values[node.results[position]]
            else:
                span = Span(0, LONGEST) if results is None else results[position].shape[axis]
            assert isinstance(span, Span)
            self._bind(symbol, span)

    def _bind(self, symbol: Symbol, span: Span) -> None:
        if symbol.bound is not None and span.high > (most := self.span(symbol.bound).high):
            span = least(span, Span(most))
        if symbol in self._symbols:
            span |= self._symbols[symbol]
            self._spans.clear()
        self._symbols[symbol] = span

    def _branch(self, node: Node, op: If) -> list[Known]:
        operands = list(map(self.known, node.operands))
        assumed = {position: self._assumed[v] for position, v in enumerate(node.results) if v in self._assumed}
        arms = {
            index: self.body(op, index, [Known(outcome, ()), *operands[1:]], assumed=assumed)
            for index, outcome in enumerate([TRUE, FALSE])
            if outcome.lies_in(span_of(operands[0].fact))
        }
        arms = self.inside[id(node)] = {index: arm for index, arm in arms.items() if arm.is_possible} or arms
        return [
            Known(joined(x.fact for x in each), tuple(map(_either, zip(*[x.shape for x in each], strict=True))))
            for each in zip(*[map(arm.known, arm.program._outputs) for arm in arms.values()], strict=True)
        ]

    def _result(self, node: Node) -> Fact:
        op, specs = node.op, self.program._specs
        if isinstance(op, Elementwise):
            dtypes = [specs[value].dtype for value in node.operands]
            return _elementwise(self.analysis.host, op, dtypes, [self.values[value] for value in node.operands])
        operands = list(map(self.known, node.operands))
        match op:
            case creation.Constant(value):
                return fact_of(value)
            case creation.SizeValue(size):
                return self.span(size)
            case creation.Iota(length):
                return Span(0, max(self.span(length).high - 1, 0))
            case checks.Holds():
                return self.holds(op.relation)
            case checks.Position():
                return self._position(op)
            case checks.Budget():
                return Span(LONGEST)
            case checks.AsSize():
                return operands[0].fact
            case indexing.Gather() if isinstance(operands[0].fact, Span):
                return joined([operands[0].fact, ZERO])
            case indexing.Scatter(None):
                return joined(x.fact for x in operands[:2])
            case reductions.Reduce(axes) if isinstance(fact := operands[0].fact, Span) and fact is not NO_ELEMENTS:
                count = reduce(operator.mul, [operands[0].shape[axis] for axis in axes], ONE)
                return {"sum": fact * count, "prod": None}.get(op.combine, fact if count.low > 0 else None)
            case reductions.FindFirst() | sorting.SearchSorted():
                return Span(0, max(operands[0].shape[-1].high, 0))
        return joined(x.fact for x in operands) if isinstance(op, _MOVES) else None

    def _position(self, op: checks.Position) -> Span:
        index, extent = self.span(op.index), self.span(op.extent)
        if extent.value == LONGEST:  # No axis is so long: this only names a length, which is not negative.
            index = greatest(index, ZERO)
        ways = [greatest(index, ZERO)] * (index.high >= 0) + [least(index, Span(-1)) + extent] * (index.low < 0)
        place = _either(ways) + Span(int(op.role == "backward"))
        return greatest(least(place, extent - Span(int(op.role == "element"))), ZERO)


def array_inputs(program: Program) -> list[int]:
    """Its inputs and constants, without the inputs that are sizes."""
    sizes = dict(program._size_inputs)
    return [value for value in program._inputs + program._constants if value not in sizes]


def own_symbols(program: Program, value: int) -> list[tuple[int, Symbol]]:
    """The axes of an input that give a symbol its value, as those of a carry do that change their lengths."""
    given = [symbol for _, symbol in program._size_inputs]
    atoms = [getattr(extent, "atom", None) for extent in program._specs[value].shape]
    return [(axis, atom) for axis, atom in enumerate(atoms) if isinstance(atom, Symbol) and atom not in given]


def fact_of(array: Any) -> Fact:
    """Of a NumPy array or scalar."""
    if not array.size:
        return NO_ELEMENTS
    if array.dtype.kind in "biu":
        return Span(int(array.min()), int(array.max()))
    return array.flat[0] if array.size == 1 else None


def of_dtype(fact: Fact, dtype: DType) -> Fact:
    """An integer that may have wrapped around may be any."""
    if dtype.kind not in "biu":
        return None if fact is NO_ELEMENTS else fact
    whole = any_of(dtype)
    return fact if isinstance(fact, Span) and fact is not NO_ELEMENTS and fact.lies_in(whole) else whole


def span_of(fact: Fact) -> Span:
    assert isinstance(fact, Span)
    return fact


def joined(facts: Iterable[Fact]) -> Fact:
    """What holds if any one of them does."""
    present = [fact for fact in facts if fact is not NO_ELEMENTS]
    if not present:
        return NO_ELEMENTS
    if len(spans := [fact for fact in present if isinstance(fact, Span)]) == len(present):
        return _either(spans)
    bits = {fact.tobytes() if isinstance(fact, np.generic) else None for fact in present}
    return present[0] if len(bits) == 1 else None


def _implied(program: Program, outputs: Outcomes) -> Outcomes:
    """The bools that must be so for those outputs to be."""
    found = {program._outputs[position]: outcome for position, outcome in outputs.items()}
    constants = {node.results[0]: node.op.value for node in program.nodes if isinstance(node.op, creation.Constant)}
    for node in reversed(program.nodes):
        if not isinstance(node.op, Elementwise) or (outcome := found.get(node.results[0])) is None:
            continue
        first, name = node.operands[0], name_of(node.op)
        if name == "where":
            for choice, taken, other in ((True, *node.operands[1:]), (False, *node.operands[:0:-1])):
                if constants.get(other, outcome) != outcome:
                    found |= {first: bool(choice), taken: outcome}
        elif program._specs[first].dtype.kind == "b" and name in _ON_BOOLS:
            if len(node.operands) == 1:
                found[first] = not outcome
            elif name.endswith("and") == outcome:
                found |= dict.fromkeys(node.operands, outcome)
    return found


def _either(spans: Iterable[Span]) -> Span:
    return reduce(operator.or_, spans)


def _elementwise(host: Context, op: Op, dtypes: list[DType], facts: list[Any]) -> Fact:
    if any(fact is NO_ELEMENTS for fact in facts):
        return NO_ELEMENTS
    if isinstance(op, Where):
        return joined(fact for fact, outcome in zip(facts[1:], [TRUE, FALSE], strict=True) if outcome.lies_in(facts[0]))
    if all(isinstance(fact, Span) for fact in facts):
        if isinstance(op, Cast) and op.dtype.kind in "iu":
            # A relation to an unknown holds only up to wrapping, which depends on the width.
            return Span(facts[0].low, facts[0].high)
        if rule := (_ON_BOOLS if dtypes[0].kind == "b" else _ON_INTEGERS).get(name_of(op)):
            return rule(*facts)
    numbers = [fact.value if isinstance(fact, Span) else fact for fact in facts]
    if any(number is None for number in numbers) or not op.fuses(*dtypes):  # type: ignore[attr-defined]
        return None
    with np.errstate(all="ignore"):
        return fact_of(np.asarray(op.evaluate(host._xp, *map(np.asarray, numbers, dtypes))))
