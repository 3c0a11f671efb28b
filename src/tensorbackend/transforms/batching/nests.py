"""Loops and branches that a whole batch goes through together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tensorbackend.ops.control import Loop
from tensorbackend.ops.elementwise import Where
from tensorbackend.ops.views import Broadcast, Reshape, moved
from tensorbackend.program.program import Node
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.array import wrap
from tensorbackend.tracing.regions import Region, record_nest
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.transforms.batching.trust import trusted
from tensorbackend.transforms.batching.variation import Variation
from tensorbackend.transforms.bodies import Body, record_if

if TYPE_CHECKING:
    from tensorbackend.transforms.batching.sweep import Sweep


def loop(sweep: Sweep, op: Loop, node: Node, variation: Variation) -> list[Value]:
    """The whole batch takes the same turns."""
    block = variation.block
    flags = [number in variation.mapped for number in block.inputs]
    operands = sweep.like(node.operands, flags)
    shapes = [block.specs[number].shape for number in block.inputs[: op.carries]]
    # The turns go along the outermost axis of a stack, and a list grows along it. The batch's comes second there.
    axes = [int(flag and bool(shape) and block.changes(shape[0])) for flag, shape in zip(flags, shapes, strict=False)]
    axes += map(int, flags[op.carries : op.carries + op.sliced])
    own = [_moved(x, 0, axis) for x, axis in zip(operands, axes, strict=False)]
    specs = [row_of(x.spec) for x in own]
    for place, shape in enumerate(shapes):
        changes = list(map(block.changes, shape))
        changes[axes[place] : axes[place]] = [False] * flags[place]
        spec = own[place].spec
        specs[place] = Spec(spec.dtype, [None if c else n for c, n in zip(changes, spec.shape, strict=True)])

    def turn(inner: Region, inputs: list[Value]) -> list[Value]:
        inputs[: op.carries] = [_moved(x, axis, 0) for x, axis in zip(inputs, axes[: op.carries], strict=False)]
        inside = sweep.inside(inner, variation, [*inputs, *operands[len(own) :]]).run()
        carries = inside.like(block.outputs[: op.carries], flags[: op.carries])
        rows = [inside.values[number] for number in block.outputs[op.carries :]]
        return [*[_moved(x, 0, axis) for x, axis in zip(carries, axes, strict=False)], *rows]

    results = record_like(sweep.trace, op, own, Body(sweep.trace, specs, turn, (op.length,)))
    axes[op.carries :] = [int(number in variation.mapped) for number in block.outputs[op.carries :]]
    return [_moved(x, axis, 0) for x, axis in zip(results, axes, strict=True)]


def branch(sweep: Sweep, node: Node, arms: list[Variation]) -> Sequence[Value]:
    """The whole batch takes the same arm."""
    operands = [sweep.values[number] for number in node.operands]

    def arm(variation: Variation, inner: Region, choice: list[Value]) -> list[Value]:
        inside = sweep.inside(inner, variation, choice + operands[1:]).run()
        return inside.like(variation.block.outputs, map(sweep.is_mapped, node.results))

    bodies = [Body(sweep.trace, [operands[0].spec], partial(arm, variation)) for variation in arms]
    with trusted(sweep.trace):
        return record_if(sweep.trace, operands[0], *bodies)


def both_arms(sweep: Sweep, node: Node, arms: list[Variation]) -> list[Value]:
    """The examples take different arms, which are harmless. Both run for all, and each example picks its results."""
    operands = [sweep.values[number] for number in node.operands]
    choice, answers = wrap(operands[0]), []
    for variation, taken in zip(arms, (choice, ~choice), strict=True):
        inside = sweep.inside(sweep.trace, variation, operands, is_taken=False)
        inside.taken = taken if sweep.taken is None else taken & sweep.taken
        answers.append([wrap(inside.stacked(number)) for number in inside.run().variation.block.outputs])
    return [
        Where()(Broadcast(x._spec.shape)(Reshape((sweep.size, *[1] * (x.ndim - 1)))(choice)), x, y)._value
        for x, y in zip(*answers, strict=True)
    ]


def record_like(trace: Trace, op: Loop, operands: Sequence[Value], body: Body) -> list[Value]:
    """The results of a loop like `op`, with that body."""
    with trusted(trace):
        return record_nest(
            trace, lambda bodies, sizes: replace(op, bodies=bodies, sizes=sizes), operands, [(body.trace, body.outputs)]
        )


def row_of(spec: Spec) -> Spec:
    return Spec(spec.dtype, spec.shape[1:])


def _moved(value: Value, source: int, destination: int) -> Value:
    return moved(wrap(value), source, destination)._value
