"""Traces the bodies of a loop or a branch, and closes them into programs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorbackend.errors import ShapeError
from tensorbackend.program.guards import Guard, Guards
from tensorbackend.program.program import Program, ancestors
from tensorbackend.program.respelling import age_of, free_symbols, respelled
from tensorbackend.program.sites import user_site
from tensorbackend.program.sizes import Extent, Shape, Symbol, substitute, symbols_of
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.transforms.sweeps import Entry, Values, replay
from tensorbackend.transforms.tape import Tape, tape_of

Function = Callable[[Trace, list[Value]], Sequence[Value]]
"""Takes the trace of a body and its inputs, and gives its outputs."""


class Body:
    """A function, traced once in a child of `parent`. It may use the values of any enclosing trace."""

    def __init__(self, parent: Trace, specs: Iterable[Spec], function: Function) -> None:
        self.trace = trace = Trace(parent.context, parent)
        self.tape = trace.tape = None if (outer := tape_of(parent)) is None else Tape(outer.depth)
        with trace.active():
            self.inputs = [Value(spec, trace, trace.recorder.value(spec), True) for spec in specs]
            self.outputs = [trace.adopt(value) for value in function(trace, list(self.inputs))]
        trace.guard_view_guesses()
        self.bound = {symbol for node in trace.recorder.nodes for symbol, _, _ in node.binds}
        trace.guards._of_bodies |= self.bound
        if self.bound & symbols_of(extent for value in self.outputs for extent in value.spec.shape):
            raise ShapeError(
                "the result of a loop's body or of a branch cannot have a shape that depends on its data. "
                f"Use where, or reduce it first.\n  at {user_site()}"
            )
        program = replace(trace.recorder.freeze([value.number for value in self.outputs]), guards=self._own_guards())
        self.program = replace(program, nodes=tuple(ancestors(program)))
        self._read = {*program._outputs, *[number for node in self.program.nodes for number in node.operands]}

    def reads(self, value: Value) -> bool:
        """Whether an input is used. On a tape each is, since a derivative's rule may want any."""
        return self.tape is not None or value.number in self._read

    def _own_guards(self) -> tuple[Guard, ...]:
        """Those whose last size to come from data does so here. The others are checked outside, or deeper inside."""

        def latest(guard: Guard) -> Symbol | None:
            return max([s for s in guard.symbols if s.from_data], key=age_of, default=None)

        return tuple(
            [guard for guard in self.trace.guards._guards if latest(guard) in self.bound] if self.bound else ()
        )


class Recipe(NamedTuple):
    """A body as its derivatives need it."""

    entries: Sequence[Entry]
    inputs: tuple[int, ...]
    """One for each operand of the op."""
    outputs: tuple[int, ...]

    def replayed(self, trace: Trace, inputs: Sequence[Value]) -> Values:
        """All its values, recorded anew in `trace`."""
        values = dict(zip(self.inputs, inputs, strict=True))
        replay(trace, self.entries, values)
        return values


class Closed(NamedTuple):
    """Bodies that take all that they use from outside as inputs, and the same ones."""

    programs: tuple[Program, ...]
    sizes: Shape
    closure: list[Value]
    """The values of the parent that follow the bodies' own inputs."""
    recipes: tuple[Recipe, ...]


def close(*bodies: Body) -> Closed:
    used = {n: outer for body in bodies for n, (outer, inner) in body.trace.closure.items() if body.reads(inner)}
    programs, recipes = [], []
    for body in bodies:
        closure, recorder = body.trace.closure, body.trace.recorder
        inputs = [value.number for value in body.inputs]
        inputs += [closure[n][1].number if n in closure else recorder.value(x.spec) for n, x in used.items()]
        programs.append(replace(body.program, _inputs=tuple(inputs), _specs=tuple(recorder.specs)))
        recipes.append(Recipe(body.tape.entries if body.tape else (), tuple(inputs), body.program._outputs))
    closed, sizes = _taking_sizes(programs, bodies[0].trace.guards)
    return Closed(closed, sizes, list(used.values()), tuple(recipes))


def _taking_sizes(programs: Sequence[Program], guards: Guards) -> tuple[tuple[Program, ...], Shape]:
    """The programs with an input for each size from outside, and those sizes. They learn what is known of them."""
    outer = {symbol: guards._simplify(symbol.size) for program in programs for symbol in free_symbols(program)}
    given = sorted(symbols_of(outer.values()), key=age_of)
    # To a body, a size that came from data outside is one more argument.
    inner = [Symbol(symbol.name, symbol.signed) for symbol in given]
    spelled: dict[Symbol, Extent] = {old: new.size for old, new in zip(given, inner, strict=True)}
    spelled |= {symbol: substitute(extent, spelled) for symbol, extent in outer.items()}
    known = [guard for guard in guards._guards if guard.symbols <= spelled.keys()]
    closed = [respelled(replace(program, guards=(*known, *program.guards)), spelled, inner) for program in programs]
    return tuple(closed), tuple([symbol.size for symbol in given])
