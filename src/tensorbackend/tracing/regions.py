"""Traces the body of a loop or a branch, and closes it into a program."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.errors import UnsupportedError
from tensorbackend.ops.checks import CheckSizes, Holds, Require
from tensorbackend.ops.control import If
from tensorbackend.ops.creation import Constant, SizeValue
from tensorbackend.ops.elementwise import Elementwise, Where
from tensorbackend.ops.transfer import Side
from tensorbackend.ops.views import Reshape
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.guards import Guard, Guards
from tensorbackend.program.op import Op
from tensorbackend.program.program import Node, Program, ancestors
from tensorbackend.program.respelling import age_of, free_symbols, respelled
from tensorbackend.program.sites import user_site
from tensorbackend.program.sizes import Extent, Relation, Shape, Size, Symbol, substitute, symbols_of
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.context import to_host
from tensorbackend.tracing.trace import Trace, Value, refuse


class LocalGuards(Guards):
    """What is known inside one region. None of it holds outside, where the region may not run at all.

    A relation between the sizes of the call is guarded for the whole call, if it holds for the examples. Any other is
    checked where it arises.
    """

    def __init__(self, outer: Guards, check: Callable[[CheckSizes], object]) -> None:
        super().__init__(lambda symbol: None if symbol.from_data else outer._example(symbol))
        self._outer, self._check = outer, check
        self._root: Guards = getattr(outer, "_root", outer)
        self._assumed, self._equal, self._ranges = set(outer._assumed), dict(outer._equal), dict(outer._ranges)
        self._solved_with = {symbol: set(others) for symbol, others in outer._solved_with.items()}
        self.counters: list[Symbol] = list(getattr(outer, "counters", ()))
        """Of the loops around, the outermost first."""
        self.facts: list[Relation] = list(getattr(outer, "facts", ()))
        """What holds for the sake of this region and those around it, in the order in which it became known."""

    def know(self, fact: Relation) -> None:
        self.facts.append(fact)
        self._learn(fact)

    def _prove(self, relation: Relation | bool) -> bool | None:
        verdict = super()._prove(relation)
        if verdict is None and isinstance(relation, Relation) and relation.operator in ("<=", ">="):
            # The prover knows of ranges and bounds. A fact that relates several sizes has to be subtracted.
            for fact in self.facts[:-_MOST_FACTS:-1]:
                if fact.operator in ("<=", ">=") and super()._prove(relation.slack - fact.slack >= 0):
                    return True
        return verdict

    def _decide(self, relation: Relation | bool, reason: str = "") -> bool | None:
        verdict = super()._decide(relation, reason)
        if verdict is None and isinstance(relation, Relation) and self._holds_on_every_turn(relation, reason):
            self._learn(relation)
            return True
        return verdict

    def _holds_on_every_turn(self, relation: Relation, reason: str) -> bool:
        """Whether it does at the worst values of the counters, which is then guarded."""
        if relation.operator not in ("<=", ">="):
            return False
        slack = self._simplify(relation.slack)
        for counter in reversed(self.counters):
            if counter in symbols_of([slack]):
                at_zero = substitute(slack, {counter: 0})
                slope = substitute(slack, {counter: 1}) - at_zero
                if slack != at_zero + slope * counter.size:
                    return False
                if self._prove(slope >= 0):
                    slack = at_zero
                elif counter.bound is not None and self._prove(slope <= 0):
                    slack = at_zero + slope * counter.bound
                else:
                    return False
        worst = slack >= 0
        return bool(self._prove(worst) or (self._guess(worst) and super()._decide(worst, reason)))

    def _assume(self, guard: Guard) -> None:
        if self._guess(relation := guard.relation):
            if any(symbol.from_data for symbol in guard.symbols):  # They cancel out.
                guard = replace(guard, relation=Relation(relation.slack, relation.operator.replace("<", ">"), 0))
            guards: Guards = self
            while isinstance(guards, LocalGuards):
                guards._learn(guard.relation)
                guards = guards._outer
            guards._assume(guard)
        else:
            self._check(CheckSizes(relation.left, relation.operator, relation.right, guard.reason))  # type: ignore[arg-type]
            self.facts.append(relation)


_MOST_FACTS = 12
_CHEAP = 12
"""In additions, about what a branch costs that the processor has not foreseen."""


class Region(Trace):
    """The trace of a body. It may use the values of any trace around it."""

    guards: LocalGuards
    parent: Trace

    def __init__(self, parent: Trace, *, is_rolled: bool = False) -> None:
        super().__init__(parent.context, parent)
        self.is_rolled = is_rolled
        self.guards = self.recorder.guards = LocalGuards(parent.guards, lambda check: self.record(check, ()))
        self.inputs: list[Value] = []
        """Its own, as opposed to those that it takes from outside as it goes."""
        self.counter: Symbol | None = None
        self.own_symbols: set[Symbol] = set()
        """The counter, and the lengths that change from turn to turn."""
        self.given = list(self.guards.facts)
        """The facts that hold on entering it."""
        self.assumed: list[Relation] = []
        """Those of them that do not hold outside."""
        self.tape = parent.tape and parent.tape.for_body()

    def take(self, spec: Spec, side: Side | None = None) -> Value:
        """Another input. A length of None gets a symbol of its own."""
        shape = [self._own_symbol().size if extent is None else extent for extent in spec.shape]
        spec = Spec(spec.dtype, shape)
        self.inputs.append(value := Value(spec, self, self.recorder.value(spec), True))
        value.side = side
        self.root.note(value)
        return value

    def count_turns(self, length: Extent | None, counter: Symbol | None = None) -> Size:
        """Make this the body of a loop. Gives the number of the turn: `counter`, if it is that of such a loop."""
        self.counter = self.own(counter) if counter else self._own_symbol(None if length is None else length - 1)
        self.guards.counters.append(self.counter)
        if isinstance(length, Size):
            self.assume(length >= 1)
        return self.counter.size

    def assume(self, fact: Relation) -> None:
        """Before anything is recorded: the region runs only where `fact` holds."""
        self.guards.know(fact)
        self.given.append(fact)
        self.assumed.append(fact)

    def adopt(self, value: Value) -> Value:
        # A number is made again, so that a kernel of the body has it as a constant.
        if value.trace is not self and value.source is not None and type(value.source.node.op) is Constant:
            return self.record(value.source.node.op, ())
        return super().adopt(value)

    def example(self, value: Value) -> Any:
        """The answer is recorded, since a replay has no data and must see what the first run saw."""
        if not self.root.can_retrace:
            return super().example(value)

        def look() -> Any:
            try:
                return np.array(to_host(Trace.example(self, value)))
            except Exception as error:
                return copy.copy(error)  # Without its traceback, which would keep the caller's arrays.

        if isinstance(answer := self.ask(look), Exception):
            raise refuse(str(answer)) if isinstance(answer, UnsupportedError) else copy.copy(answer)
        return answer

    def own(self, symbol: Symbol) -> Symbol:
        self.own_symbols.add(symbol)
        self.homes[symbol.name] = self
        return symbol

    def _own_symbol(self, bound: Extent | None = None) -> Symbol:
        return self.own(Symbol(self.fresh_name("t"), from_data=True, bound=bound))


def choose(trace: Trace, condition: Value, *arms: Callable[[], Sequence[Value]]) -> list[Value]:
    """What the first of two functions gives if `condition` is true, and else what the second does."""
    bodies = []
    for arm in arms:
        with (region := Region(trace)).active():
            region.take(condition.spec)
            bodies.append((region, list(map(region.adopt, arm()))))
    return record_if(trace, condition, bodies)


def record_if(trace: Trace, condition: Value, arms: Sequence[tuple[Region, Sequence[Value]]]) -> list[Value]:
    """The results of a branch. Arms that only work out a few numbers are both run, which is quicker than choosing."""
    programs = [body_of(*arm) for arm in arms]
    if not all(map(_is_cheap, programs)):
        return record_control_flow(trace, If, [condition], arms)
    answers = []
    for (region, _), program, is_true in zip(arms, programs, (True, False), strict=True):
        values = {inner.number: outer for outer, inner in region.closure.values()}
        for node in program.nodes:
            operands = [values[number] for number in node.operands]
            if isinstance(node.op, Require):
                passes = trace.record(Constant(np.True_), ())
                operands = [select(trace, condition, *(operands[0], passes)[:: 1 if is_true else -1])]
            results = trace.record(node.op, operands)
            values.update(dict.fromkeys(node.results, results))
        answers.append([values[number] for number in program._outputs])
    return [select(trace, condition, a, b) for a, b in zip(*answers, strict=True)]


def select(trace: Trace, condition: Value, if_true: Value, if_false: Value) -> Value:
    """Of 0-d values."""
    if_true, if_false = trace.adopt(if_true), trace.adopt(if_false)
    if if_true.number == if_false.number:
        return if_true
    if if_true.spec.dtype == BOOL and (constant_of(if_true), constant_of(if_false)) == (True, False):
        return condition
    return trace.record(Where(), [condition, if_true, if_false])


def unchecked(trace: Trace, op: Op, operands: Sequence[Value], spec: Spec, gives: Symbol | None = None) -> Value:
    """The result of an op whose sizes are known to fit, though no guard could show it without running the loop."""
    return trace.repeat(Node(op, (), (0,), user_site(), ((gives, 0, None),) if gives else ()), [spec], operands)[0]


def refitted(trace: Trace, value: Value, shape: Shape) -> Value:
    """`value`, which has as many elements, with that shape."""
    if value.spec.shape == shape:
        return value
    return unchecked(trace, Reshape(shape), [value], Spec(value.spec.dtype, shape))


def constant_of(value: Value) -> Any:
    """The number that a value is, or None."""
    op = value.source and value.source.node.op
    return op.value if type(op) is Constant else None


def _is_cheap(program: Program) -> bool:
    specs, work = program._specs, 0
    for node in program.nodes:
        if not isinstance(node.op, Elementwise | Constant | SizeValue | Holds | Require) or node.op.effects:
            return False
        if isinstance(node.op, Elementwise):
            if node.op._checks or specs[node.results[0]].ndim:
                return False
            work += node.op.cost(*[specs[number].dtype for number in node.operands])
    return work <= _CHEAP and not any(specs[number].ndim for number in program._outputs)


class Traced(NamedTuple):
    """A body that has been closed, by the numbers of its trace's values."""

    region: Region
    inputs: tuple[int, ...]
    """One for each of the op's operands."""
    outputs: tuple[int, ...]


class Closed(NamedTuple):
    """Bodies that take all that they use from outside as inputs, and the same ones."""

    programs: tuple[Program, ...]
    sizes: Shape
    closure: list[Value]
    """The values of the parent that follow the bodies' own inputs."""
    bodies: list[Traced]


def record_control_flow(
    trace: Trace,
    make: Callable[[tuple[Program, ...], Shape], Op],
    operands: Sequence[Value],
    bodies: Sequence[tuple[Region, Sequence[Value]]],
) -> list[Value]:
    """The results of a loop or a branch, which `make` gives for the programs of `bodies` and their sizes."""
    closed = close(bodies)
    op, operands = make(closed.programs, closed.sizes), [*map(trace.adopt, operands), *closed.closure]
    tape = trace.tape
    results = list(
        trace.record(op, operands) if tape is None else tape.record_control_flow(trace, op, operands, closed.bodies)
    )
    for result, *given in zip(results, *[outputs for _, outputs in bodies], strict=True):
        result.side = next((value.side for value in given if value.side), result.side)
    return results


def close(bodies: Sequence[tuple[Region, Sequence[Value]]]) -> Closed:
    """Each body is a region with its outputs. Their own inputs must be alike."""
    opened = [body_of(region, outputs) for region, outputs in bodies]
    used: dict[int, Value] = {}
    for (region, _), program in zip(bodies, opened, strict=True):
        read = values_read(program)
        # A derivative's rule may want any.
        used |= {n: outer for n, (outer, inner) in region.closure.items() if region.tape or inner.number in read}
    programs, traced = [], []
    for (region, _), program in zip(bodies, opened, strict=True):
        closure, recorder = region.closure, region.recorder
        numbers = [value.number for value in region.inputs]
        numbers += [closure[n][1].number if n in closure else recorder.value(x.spec) for n, x in used.items()]
        programs.append(replace(program, _inputs=tuple(numbers), _specs=tuple(recorder.specs)))
        traced.append(Traced(region, tuple(numbers), program._outputs))
    closed, sizes = _taking_sizes(programs, [region for region, _ in bodies])
    return Closed(closed, sizes, list(used.values()), traced)


def body_of(region: Region, outputs: Iterable[Value]) -> Program:
    program = region.recorder.freeze([value.number for value in outputs])
    return replace(program, nodes=tuple(ancestors(program)))


def values_read(program: Program) -> set[int]:
    return {*program._outputs, *[number for node in program.nodes for number in node.operands]}


def _taking_sizes(programs: Sequence[Program], regions: Sequence[Region]) -> tuple[tuple[Program, ...], Shape]:
    """The programs with an input for each size from outside, and those sizes. They learn what is known of them."""
    guards = regions[0].parent.guards
    free = {
        symbol for p, region in zip(programs, regions, strict=True) for symbol in free_symbols(p) - region.own_symbols
    }
    free |= symbols_of(
        region.counter.bound for region in regions if region.counter and region.counter.bound is not None
    )
    outer = {symbol: guards._simplify(symbol.size) for symbol in free}
    given = sorted(symbols_of(outer.values()), key=age_of)
    # To a body, a size that came from data outside is one more argument.
    spelled: dict[Symbol, Extent] = {}
    inner: list[Symbol] = []
    for symbol in given:
        is_known = symbol.bound is not None and symbols_of([symbol.bound]) <= spelled.keys()
        bound = substitute(symbol.bound, spelled) if symbol.bound is not None and is_known else None
        inner.append(Symbol(symbol.name, symbol.signed, False, bound))
        spelled[symbol] = inner[-1].size
    spelled |= {symbol: substitute(extent, spelled) for symbol, extent in outer.items()}
    closed = []
    for program, region in zip(programs, regions, strict=True):
        relations = [guard.relation for guard in region.guards._root._guards] + region.given
        known = [
            Guard(each, is_given=True) for each in relations if symbols_of([each.left, each.right]) <= spelled.keys()
        ]
        own = {symbol: Symbol(symbol.name) for symbol in region.own_symbols}
        if (counter := region.counter) is not None and counter.bound is not None:
            own[counter] = own[counter]._replace(bound=substitute(counter.bound, spelled))
            known.append(Guard(Relation(counter.size, "<=", counter.bound), is_given=True))
        sizes = spelled | {old: new.size for old, new in own.items()}
        taken = inner if counter is None else [*inner, own[counter]]
        closed.append(respelled(replace(program, guards=tuple(known)), sizes, taken))
    return tuple(closed), tuple([symbol.size for symbol in given])
