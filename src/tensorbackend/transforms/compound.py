"""What the derivatives of loops and branches share: finding the values inside that a derivative passes through."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.op import Op
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.regions import Region, Traced, close, refitted
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.transforms.bodies import Body
from tensorbackend.transforms.facts import Fact, Sign
from tensorbackend.transforms.recipes import Recipe
from tensorbackend.transforms.survey import Channel, Survey
from tensorbackend.transforms.sweeps import Forward, Values, demanded, reached, replay
from tensorbackend.transforms.tape import OpEntry, change_last

Slot = tuple[int, Channel]
"""A position among the operands or the results of an op, and one of the things that a sweep carries for that value."""

_MOST_GUESSES = 4


@dataclass(eq=False)
class Compound(OpEntry):
    """The entry of an op with bodies."""

    recipes: tuple[Recipe, ...]
    is_rewritten: bool = False
    """The recipes are no longer those of the op's bodies."""

    @classmethod
    def record(cls, trace: Trace, op: Op, operands: Sequence[Value], bodies: Sequence[Traced]) -> Sequence[Value]:
        """Apply `op`, with this class as its rule."""
        recipes = tuple(map(Recipe.of, bodies))
        # Equal programs have equal derivatives, unless a tape says more of one than its program does.
        is_plain = all(type(entry) is OpEntry for recipe in recipes for entry in recipe.entries)
        count = len(trace.recorder.nodes)
        results = trace.record(op, operands, merge=is_plain)
        if len(trace.recorder.nodes) > count:
            change_last(trace, cls, recipes=recipes)
        if results and trace.parent is None:
            cls(results[0].source.node, trace.recorder.specs, recipes).flag(trace, operands, results)
        return results

    def flag(self, trace: Trace, operands: Sequence[Value], results: Sequence[Value]) -> None:
        """Say which results have a derivative. A clock that is carried beside them may still go to any library."""
        active = {x.number for x in operands if x.has_derivative}
        if self.may_raise:
            active.update([x.number for x in results if x.spec.dtype.kind in "fc"] if active else ())
        else:
            self.activate(active)
        for value in results:
            value.has_derivative = value.number in active
            value.varies &= value.has_derivative or not trace.is_single_use

    @property
    def is_rolled(self) -> bool:
        """Whether it is one of Python's own loops or branches, or holds one."""
        entries = [entry for recipe in self.recipes for entry in recipe.entries]
        return self.recipes[0].is_rolled or any(entry.is_rolled for entry in entries)

    @property
    def may_raise(self) -> bool:  # type: ignore[override]
        return any(entry.may_raise for recipe in self.recipes for entry in recipe.opened(wholly=True).entries)

    @property
    def carries(self) -> int:
        """How many of the first results become the first operands again."""
        return getattr(self.node.op, "carries", 0)

    @property
    def sliced(self) -> range:
        """The positions of the operands of which a turn gets a row."""
        return range(self.carries, self.carries + getattr(self.node.op, "sliced", 0))

    def survey_of(self, survey: Survey, index: int = 0) -> Survey:
        # Rewriting adds results, but only newer ones.
        return survey.body(min(self.results), index)

    def ops(self) -> Iterator[Op]:
        return (op for recipe in self.recipes for entry in recipe.entries for op in entry.ops())

    def activate(self, active: set[int]) -> None:
        for recipe in self.recipes:
            inside = self._active_inside(recipe, active)
            ends = (*recipe.inputs[: self.carries], *recipe.outputs[self.carries :])
            active.update([result for result, end in zip(self.results, ends, strict=True) if end in inside])

    def spread(self, touched: set[int]) -> None:
        decides = getattr(self.node.op, "stops", True)
        for recipe in self.recipes:
            inside = {number for number, x in zip(recipe.inputs, self.operands, strict=True) if x in touched}
            count = -1
            while len(inside) != count:
                count = len(inside)
                for entry in recipe.entries:
                    entry.spread(inside)
                carries = zip(recipe.inputs[: self.carries], recipe.outputs, strict=False)
                inside.update([start for start, end in carries if end in inside])
            ends = (*recipe.inputs[: self.carries], *recipe.outputs[self.carries :])
            is_steered = decides and recipe.inputs[0] in inside
            touched.update([x for x, end in zip(self.results, ends, strict=True) if is_steered or end in inside])

    def outline(self, survey: Survey) -> None:
        if not self.results:
            return
        signs = self._signs([survey[number] for number in self.operands])
        ends = []
        for index, recipe in enumerate(self.recipes):
            body = self.survey_of(survey, index)
            self._outline_body(recipe, body, survey, [survey[number] for number in self.operands], signs)
            for number, start in zip(recipe.outputs, recipe.inputs[: self.carries], strict=False):
                survey.join(body[number], body[start])
            ends.append([body[number] for number in recipe.inputs[: self.carries] + recipe.outputs[self.carries :]])
        for result, sources in zip(self.results, zip(*ends, strict=True), strict=True):
            for source in sources:
                survey.join(source, survey[result])
            Sign.shared_by(sources).give(survey[result])

    def _outline_body(
        self, recipe: Recipe, body: Survey, outer: Survey, operands: list[Fact], signs: list[Sign]
    ) -> None:
        for position, (operand, number) in enumerate(zip(operands, recipe.inputs, strict=True)):
            outer.join(operand, body[number], is_only=position >= self.carries, is_row=position in self.sliced)
            if position < self.carries:
                body[number].is_active |= recipe.specs[number].dtype.kind in "fc"
                signs[position].give(body[number])
        for entry in recipe.entries:
            entry.outline(body)

    def _signs(self, operands: list[Fact]) -> list[Sign]:
        """Those that the carries have on every turn, as a sum of squares is never negative. By induction."""
        recipe, firsts = self.recipes[0], operands[: self.carries]
        is_float = [recipe.specs[number].dtype.kind == "f" for number in recipe.inputs]
        signs = [Sign.shared_by([x]) if is_float[at] else Sign() for at, x in enumerate(firsts)]
        for _ in range(_MOST_GUESSES):
            if not any(sign.is_magnitude for sign in signs):
                return signs
            trial = Survey()
            self._outline_body(recipe, trial, trial, [replace(x, users=[]) for x in operands], signs)
            found = [
                Sign.shared_by([first, trial[start], trial[end]])
                for first, start, end in zip(firsts, recipe.inputs, recipe.outputs, strict=False)
            ]
            if found == signs:
                return signs
            signs = found
        return [Sign()] * self.carries

    def demand(self, needed: set[int], active: set[int]) -> None:
        for recipe in self.recipes:
            inside = self.moving_inside(recipe, active, needed)
            needed.update([x for x, n in zip(self.operands, recipe.inputs, strict=True) if n in inside and x in active])

    def again(self, trace: Trace, values: Values) -> None:
        if not (self.is_rewritten or self.node.op.effects):
            super().again(trace, values)
        elif self.results and min(self.results) not in values:
            values.update(zip(self.results, self.rerun(trace, [values[n] for n in self.operands]), strict=True))

    def rerun(self, trace: Trace, operands: list[Value]) -> list[Value]:
        """The results of a new op, whose bodies are what the recipes say. They have the symbols of this one's."""
        recipe, specs = self.recipes[0], [self.specs[number] for number in self.results]
        results = self.record_like(trace, *self.traced_again(trace, operands), recipe.packed_specs(specs))
        return recipe.unpacked(trace, iter(results), specs)

    def record_like(
        self, trace: Trace, make: Callable[..., Op], operands: list[Value], bodies: list[Body], specs: list[Spec]
    ) -> list[Value]:
        """Results with those `specs`. The op gives this one's symbols among them, and a new one for each None."""
        closed, binds, named = close([(body.trace, body.outputs) for body in bodies]), [], []
        own: dict[Any, Symbol] = {symbol.size: symbol for symbol, _, _ in self.node.binds}
        for position, spec in enumerate(specs):
            shape = list(spec.shape)
            for axis, length in enumerate(spec.shape):
                if length is None or length in own:
                    symbol = own.get(length) or Symbol(trace.fresh_name("k"), from_data=True)
                    shape[axis] = symbol.size
                    binds.append((symbol, position, axis))
            named.append(Spec(spec.dtype, shape))
        node = Node(make(closed.programs, closed.sizes), (), tuple(range(len(named))), self.node.site, tuple(binds))
        results = trace.repeat(node, named, [*operands, *closed.closure])
        if trace.tape is not None:
            change_last(trace, type(self), recipes=tuple(map(Recipe.of, closed.bodies)))
        return results

    @abstractmethod
    def traced_again(self, trace: Trace, operands: list[Value]) -> tuple[Callable[..., Op], list[Value], list[Body]]:
        """What makes the op from its programs and sizes; the operands for the bodies' own inputs; and the bodies."""

    def with_more(
        self, recipes: Sequence[Recipe], taken: Sequence[int], given: Sequence[int], shared: Sequence[int]
    ) -> Compound:
        """With other recipes, which take more values and give as many, as carries if it has any. All read `shared`."""
        node, op = self.node, self.node.op
        is_loop = hasattr(op, "carries")
        first, last = (self.carries, self.carries) if is_loop else (len(node.operands), len(node.results))
        node = node._replace(
            op=replace(op, carries=first + len(taken)) if is_loop else op,  # type: ignore[type-var]
            operands=(*node.operands[:first], *taken, *node.operands[first:], *shared),
            results=(*node.results[:last], *given, *node.results[last:]),
        )
        return replace(self, node=node, recipes=tuple(recipes), is_rewritten=True)

    def push_through(
        self, sweep: Forward, make: Callable[..., Op], operands: list[Value], bodies: list[Body], wanted: list[Slot]
    ) -> None:
        """Record an op that gives this one's results, and after those of each kind what the sweep carries for them."""
        bound = {(position, axis) for _, position, axis in self.node.binds}
        is_again = self.results[0] in sweep.values

        def spec_of(position: int, channel: Channel | None) -> Spec:
            spec = self.specs[self.results[position]]
            loose = [None if (position, axis) in bound else length for axis, length in enumerate(spec.shape)]
            dtype = spec.dtype if channel in (None, Channel.DERIVATIVE) else BOOL
            return Spec(dtype, loose if is_again or channel else spec.shape)

        order = [*[(position, None) for position in range(len(self.results))], *wanted]
        order.sort(key=lambda slot: slot[0] >= self.carries > 0)
        results = self.record_like(sweep.trace, make, operands, bodies, [spec_of(*slot) for slot in order])
        for (position, channel), value in zip(order, results, strict=True):
            number = self.results[position]
            if channel is not None:
                sweep.give(number, channel, refitted(sweep.trace, value, sweep.values[number].spec.shape))
            elif not is_again or value.spec == sweep.values[number].spec:
                sweep.values[number] = value  # The first op may then go unused.

    def moving_inside(self, recipe: Recipe, active: Collection[int], needed: Collection[int]) -> set[int]:
        """The values of a body that lie between the `active` operands and the `needed` results, on any turn."""
        inside = self._active_inside(recipe, active)
        wanted = {position for position, result in enumerate(self.results) if result in needed}
        while True:
            moving = demanded(recipe.entries, inside, [recipe.outputs[position] for position in wanted])
            # With no turns at all, a carry is its own result.
            moving.update(
                [n for position, n in enumerate(recipe.inputs[: self.carries]) if position in wanted and n in inside]
            )
            more = {position for position in range(self.carries) if recipe.inputs[position] in moving}
            if more <= wanted:
                return moving
            wanted |= more

    def _active_inside(self, recipe: Recipe, active: Collection[int]) -> set[int]:
        sources = {number for number, operand in zip(recipe.inputs, self.operands, strict=True) if operand in active}
        while True:
            inside = reached(recipe.entries, sources)
            more = {recipe.inputs[position] for position in range(self.carries) if recipe.outputs[position] in inside}
            if more <= sources:
                return inside
            sources |= more


def pushed(
    trace: Region,
    recipe: Recipe,
    moving: set[int],
    survey: Survey,
    inputs: Sequence[Value],
    given: Mapping[Slot, Value],
) -> Forward:
    """A body and its forward derivative, recorded in `trace`."""
    sweep = Forward(trace, recipe._replace(entries=()).replayed(trace, inputs), {}, moving, survey)
    for (position, channel), value in given.items():
        sweep.give(recipe.inputs[position], channel, value)
    for entry in recipe.entries:
        # The derivative of a loop or a branch gives its results too.
        if not (isinstance(entry, Compound) and sweep.passes(entry)):
            replay(trace, [entry], sweep.values)
        sweep.run([entry])
    return sweep


def slots(positions: Iterable[int], numbers: Sequence[int], masks: Callable[[int], list[Channel]]) -> list[Slot]:
    """For each of those positions among `numbers`, its derivative and its `masks`."""
    return [(p, channel) for p in positions for channel in (Channel.DERIVATIVE, *masks(numbers[p]))]


def positions_in(numbers: Sequence[int], chosen: Collection[int], start: int = 0) -> list[int]:
    """Where the `chosen` are among `numbers`, from the position `start` on."""
    return [position for position in range(start, len(numbers)) if numbers[position] in chosen]
