"""What the derivatives of loops and branches share: finding the values inside that a derivative passes through."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorbackend.program.op import Op
from tensorbackend.tracing.regions import Closed
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.transforms.bodies import Body, Recipe, close
from tensorbackend.transforms.survey import Channel, Survey
from tensorbackend.transforms.sweeps import Forward, demanded, reached
from tensorbackend.transforms.tape import OpEntry, change_last

Slot = tuple[int, Channel]
"""A position among the operands or the results of an op, and one of the things that a sweep carries for that value."""


@dataclass(frozen=True, eq=False)
class Compound(OpEntry):
    """The entry of an op with bodies."""

    recipes: tuple[Recipe, ...]

    @classmethod
    def record(
        cls, trace: Trace, make: Callable[[Closed], Op], operands: Sequence[Value], *bodies: Body
    ) -> tuple[Value, ...]:
        """Apply the op that is made of `bodies`, with this class as its rule."""
        closed, recipes = close(*bodies)
        # Equal programs have equal derivatives, unless a tape says more of one than its program does.
        is_plain = all(type(entry) is OpEntry for recipe in recipes for entry in recipe.entries)
        operands = [trace.adopt(value) for value in operands]
        count = len(trace.recorder.nodes)
        results = trace.record(make(closed), [*operands, *closed.closure], merge=is_plain)
        if len(trace.recorder.nodes) > count:
            change_last(trace, cls, recipes=recipes)
        return results

    @property
    def carries(self) -> int:
        """How many of the first results become the first operands again."""
        return getattr(self.node.op, "carries", 0)

    def ops(self) -> Iterator[Op]:
        return (op for recipe in self.recipes for entry in recipe.entries for op in entry.ops())

    def activate(self, active: set[int]) -> None:
        for recipe in self.recipes:
            inside = self._active_inside(recipe, active)
            ends = (*recipe.inputs[: self.carries], *recipe.outputs[self.carries :])
            active.update([result for result, end in zip(self.results, ends, strict=True) if end in inside])

    def outline(self, survey: Survey) -> None:
        rows = range(self.carries, self.carries + getattr(self.node.op, "sliced", 0))
        for index, recipe in enumerate(self.recipes):
            body = survey.body(self, index)
            for position, (operand, number) in enumerate(zip(self.operands, recipe.inputs, strict=True)):
                survey.join(survey[operand], body[number], is_only=position >= self.carries, is_row=position in rows)
                body[number].is_active |= position < self.carries and self.specs[operand].dtype.kind in "fc"
            for entry in recipe.entries:
                entry.outline(body)
            for position, (number, result) in enumerate(zip(recipe.outputs, self.results, strict=True)):
                if position < self.carries:
                    survey.join(body[number], body[recipe.inputs[position]])
                survey.join(body[recipe.inputs[position] if position < self.carries else number], survey[result])

    def demand(self, needed: set[int], active: set[int]) -> None:
        for recipe in self.recipes:
            inside = self.moving_inside(recipe, active, needed)
            needed.update([x for x, n in zip(self.operands, recipe.inputs, strict=True) if n in inside and x in active])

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
    trace: Trace, recipe: Recipe, moving: set[int], survey: Survey, inputs: Sequence[Value], given: Mapping[Slot, Value]
) -> Forward:
    """A body and its forward derivative, recorded in `trace`."""
    sweep = Forward(trace, recipe.replayed(trace, inputs), {}, moving, survey)
    for (position, channel), value in given.items():
        sweep.give(recipe.inputs[position], channel, value)
    sweep.run(recipe.entries)
    return sweep


def slots(positions: Iterable[int], numbers: Sequence[int], masks: Callable[[int], list[Channel]]) -> list[Slot]:
    """For each of those positions among `numbers`, its derivative and its `masks`."""
    return [(p, channel) for p in positions for channel in (Channel.DERIVATIVE, *masks(numbers[p]))]


def positions_in(numbers: Sequence[int], chosen: Collection[int], start: int = 0, stop: int | None = None) -> list[int]:
    """Where the `chosen` are among `numbers`, within a range of positions."""
    return [position for position in range(len(numbers))[start:stop] if numbers[position] in chosen]
