"""Finds what differs along a batch, and the stretches of a block that have to loop over it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorbackend.ops.checks import Require
from tensorbackend.ops.control import If, Loop
from tensorbackend.ops.creation import Constant, Iota, SizeValue
from tensorbackend.ops.elementwise import Elementwise
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.reductions import Reduce
from tensorbackend.ops.views import Barrier, Broadcast, Concatenate, Copy, Reshape, Slice, Transpose, Update
from tensorbackend.program.op import Op
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.sizes import Symbol, symbols_of
from tensorbackend.transforms.batching.blocks import Block, Step, bodies_of, is_plain
from tensorbackend.transforms.batching.positions import is_positional
from tensorbackend.transforms.custom import Custom
from tensorbackend.transforms.tape import OpEntry

_HARMLESS = (
    *(Elementwise, Reduce, MatMul, Gather, Scatter, Constant, Iota, SizeValue),
    *(Broadcast, Concatenate, Copy, Reshape, Slice, Transpose, Update),
)
"""They end, and touch no memory but their own, whatever their operands hold."""


class Stretch(NamedTuple):
    """Consecutive steps. Unless it is `looped`, there is one."""

    steps: list[Step]
    looped: bool


class Variation:
    def __init__(self, block: Block, mapped: Iterable[int]) -> None:
        self.block = block
        self.mapped = set(mapped)
        """The values that differ along the batch."""
        self.ragged: set[Symbol] = set()
        """The sizes that do, such as the number of elements that a mask picks."""
        self.bodies: dict[OpEntry, list[Variation]] = {}
        """For each loop or branch that the whole batch can go through together."""
        while True:
            for step in block.steps:
                self._visit(step)
            self.stretches = self._stretches()
            # Whatever comes out of a loop over the batch has a row for each turn, and so has a custom rule's cotangent.
            tied = [step for steps, looped in self.stretches if looped for step in steps if self.varies(step)]
            tied += [step for step in block.steps if isinstance(step.entry, Custom) and self.varies(step)]
            if (results := {number for step in tied for number in step.entry.results}) <= self.mapped:
                break
            self.mapped |= results

    @property
    def has_one_shape(self) -> bool:
        """Whether each output has the same shape throughout the batch."""
        specs = self.block.specs
        return self.ragged.isdisjoint(symbols_of(extent for n in self.block.outputs for extent in specs[n].shape))

    @property
    def diverges(self) -> bool:
        """Whether any part of it, at any depth, goes its own way for each example."""
        return any(each.looped for each in self.stretches) or any(x.diverges for xs in self.bodies.values() for x in xs)

    @property
    def edits_apart(self) -> bool:
        """Whether it writes into arrays in a loop over the batch, which has to copy them whole to stack them again."""
        nodes = [step.node for steps, looped in self.stretches if looped for step in steps if self.varies(step)]
        return any(node and _edits(node.op) for node in nodes) or any(
            x.edits_apart for xs in self.bodies.values() for x in xs
        )

    def origins(self) -> list[int | None]:
        """For each output that is a mapped input with some slices replaced, the position of that input."""
        found = {number: place for place, number in enumerate(self.block.inputs) if number in self.mapped}
        for step in self.block.steps:
            if not isinstance(entry := step.entry, OpEntry):
                continue
            if isinstance(entry.node.op, If) and entry in self.bodies:
                sources = common_origins(self.bodies[entry])
            else:
                sources = {0: 0} if isinstance(entry.node.op, Update | Copy) else {}
            found |= {
                entry.results[y]: found[entry.operands[x]] for y, x in sources.items() if entry.operands[x] in found
            }
        return [found.get(number) for number in self.block.outputs]

    def varies(self, step: Step) -> bool:
        return not (self.mapped.isdisjoint(step.reads) and self.ragged.isdisjoint(step.symbols))

    def _visit(self, step: Step) -> None:
        if not isinstance(entry := step.entry, OpEntry):
            return
        op, results = entry.node.op, entry.results
        flags = [number in self.mapped for number in entry.operands]
        is_ragged = not self.ragged.isdisjoint(step.symbols)
        self.bodies.pop(entry, None)
        if isinstance(op, ControlFlow) and not is_ragged and (found := _through_bodies(entry, flags)) is not None:
            self.bodies[entry], flags = found
            self.mapped.update([number for number, flag in zip(results, flags, strict=True) if flag])
        elif isinstance(op, Barrier) and not is_ragged:
            self.mapped.update([number for number, flag in zip(results, flags, strict=False) if flag])
        elif is_ragged or any(flags):
            self.mapped.update(results)
            if is_ragged or type(op).batch is Op.batch:
                self.ragged.update([symbol for symbol, _, _ in entry.node.binds])

    def _stretches(self) -> list[Stretch]:
        """A ragged size cannot leave the turn that finds it, so one loop reaches from there to its last use."""
        steps, found, start = self.block.steps, [], 0
        last = {symbol: place for place, step in enumerate(steps) for symbol in step.symbols & self.ragged}
        while start < len(steps):
            place = end = start
            while place <= end:
                end = max([end, *[last[symbol] for symbol in steps[place].symbols & self.ragged]])
                place += 1
            part, start = steps[start : end + 1], end + 1
            ragged = [step for step in part if not self.ragged.isdisjoint(step.symbols)]
            if all(step.node and is_positional(step.node, self.block.specs, self.ragged) for step in ragged):
                found += [Stretch([step], self._diverges_at(step)) for step in part]
            else:
                found.append(Stretch(part, True))
        return found

    def _diverges_at(self, step: Step) -> bool:
        return step.node is not None and isinstance(step.node.op, ControlFlow) and step.entry not in self.bodies


def common_origins(arms: Sequence[Variation]) -> dict[int, int]:
    """The results of a branch that in both arms are the same operand, with some slices replaced."""
    pairs = enumerate(zip(*[arm.origins() for arm in arms], strict=True))
    return {result: one for result, (one, other) in pairs if one is not None and one == other}


def _edits(op: Op) -> bool:
    if isinstance(op, ControlFlow):
        return any(_edits(node.op) for body in op.bodies for node in body.nodes)
    return isinstance(op, Update | Scatter)


def _through_bodies(entry: OpEntry, flags: Sequence[bool]) -> tuple[list[Variation], list[bool]] | None:
    """The variation of each body, and which results are mapped. None if each example has to go its own way."""
    op, blocks = entry.node.op, bodies_of(entry)

    def varied(block: Block, flags: Sequence[bool]) -> tuple[Variation, list[bool]]:
        inside = Variation(block, [number for number, flag in zip(block.inputs, flags, strict=True) if flag])
        return inside, [number in inside.mapped for number in block.outputs]

    if isinstance(op, Loop):
        while True:
            inside, ends = varied(blocks[0], flags)
            carried = [a or b for a, b in zip(flags[: op.carries], ends, strict=False)]
            if (op.stops and carried[0]) or not inside.has_one_shape or inside.edits_apart:
                return None
            if carried == flags[: op.carries]:
                return [inside], carried + ends[op.carries :]
            flags = [*carried, *flags[op.carries :]]
    if flags[0] and (entry.node.binds or not is_plain(entry) or not all(map(_is_harmless, blocks))):
        return None
    (first, one), (second, other) = [varied(block, flags) for block in blocks]
    if not (first.has_one_shape and second.has_one_shape):
        return None
    return [first, second], [flags[0] or a or b for a, b in zip(one, other, strict=True)]


def _is_harmless(arm: Block) -> bool:
    """Whether it may run for the examples that take the other arm too."""
    for step in arm.steps:
        entry = step.entry
        assert isinstance(entry, OpEntry)
        op = entry.node.op
        if isinstance(op, ControlFlow):
            if op._repeats or entry.node.binds or not all(map(_is_harmless, bodies_of(entry))):
                return False
        elif not isinstance(op, Require) and (op._checks or not isinstance(op, _HARMLESS)):
            return False
    return True
