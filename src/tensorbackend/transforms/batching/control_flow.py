"""Loops and branches that a whole batch goes through together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tensorbackend.ops.control import Loop
from tensorbackend.ops.elementwise import Where
from tensorbackend.ops.views import Broadcast, Reshape, is_list, moved
from tensorbackend.program.program import Node
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.regions import Region, record_control_flow
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.transforms.batching.trust import trusted
from tensorbackend.transforms.batching.variation import Variation, common_origins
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
    end = op.carries + op.sliced
    axes = [int(flag and bool(shape) and block.changes(shape[0])) for flag, shape in zip(flags, shapes, strict=False)]
    axes += [*map(int, flags[op.carries : end]), *_batch_axes(sweep, node.operands[end:])]
    operands = _to(operands, axes)
    own = operands[:end]
    specs = [row_spec(x.spec) for x in own]
    for place, shape in enumerate(shapes):
        changes = list(map(block.changes, shape))
        changes[axes[place] : axes[place]] = [False] * flags[place]
        spec = own[place].spec
        specs[place] = Spec(spec.dtype, [None if c else n for c, n in zip(changes, spec.shape, strict=True)])

    def turn(inner: Region, inputs: list[Value]) -> list[Value]:
        inputs[: op.carries] = _back(inputs[: op.carries], axes)
        inside = sweep.inside(inner, variation, [*inputs, *_back(operands[end:], axes[end:])]).run()
        carries = inside.like(block.outputs[: op.carries], flags[: op.carries])
        rows = [inside.values[number] for number in block.outputs[op.carries :]]
        return [*_to(carries, axes), *rows]

    results = record_like(sweep.trace, op, own, Body(sweep.trace, specs, turn, (op.length,)))
    axes[op.carries :] = [int(number in variation.mapped) for number in block.outputs[op.carries :]]
    return _back(results, axes)


def branch(sweep: Sweep, node: Node, arms: list[Variation]) -> list[Value]:
    """The whole batch takes the same arm."""
    given, giving = _batch_axes(sweep, node.operands), _batch_axes(sweep, node.results)
    operands = _to([sweep.values[number] for number in node.operands], given)

    def arm(variation: Variation, inner: Region, choice: list[Value]) -> list[Value]:
        inside = sweep.inside(inner, variation, _back(choice + operands[1:], given)).run()
        return _to(inside.like(variation.block.outputs, map(sweep.is_mapped, node.results)), giving)

    bodies = [Body(sweep.trace, [operands[0].spec], partial(arm, variation)) for variation in arms]
    with trusted(sweep.trace):
        return _back(record_if(sweep.trace, operands[0], *bodies), giving)


def both_arms(sweep: Sweep, node: Node, arms: list[Variation]) -> list[Value]:
    """The examples take different arms, which are harmless. Both run for all, and each example picks its results.

    An arm's writes reach only the examples that take it. So one arm writes on where the other has, and no choice is
    made between whole arrays, which in a loop would take longer than all else.
    """
    operands = [sweep.values[number] for number in node.operands]
    choice, answers = wrap(operands[0]), []
    edited = {operand: result for result, operand in common_origins(arms).items()}
    for variation, taken in zip(arms, (choice, ~choice), strict=True):
        inside = sweep.inside(sweep.trace, variation, operands, is_taken=False)
        inside.taken = taken if sweep.taken is None else taken & sweep.taken
        answers.append([wrap(inside.stacked(number)) for number in inside.run().variation.block.outputs])
        for operand, result in edited.items():
            operands[operand] = answers[-1][result]._value
    pairs = enumerate(zip(*answers, strict=True))
    return [(y if result in edited.values() else chosen(choice, x, y))._value for result, (x, y) in pairs]


def chosen(choice: Array, x: Array, y: Array) -> Array:
    """For each example, its row of `x` or of `y`."""
    return Where()(Broadcast(x._spec.shape)(Reshape((*choice._spec.shape, *[1] * (x.ndim - 1)))(choice)), x, y)


def record_like(trace: Trace, op: Loop, operands: Sequence[Value], body: Body) -> list[Value]:
    """The results of a loop like `op`, with that body."""
    with trusted(trace):
        return record_control_flow(
            trace, lambda bodies, sizes: replace(op, bodies=bodies, sizes=sizes), operands, [(body.trace, body.outputs)]
        )


def row_spec(spec: Spec) -> Spec:
    return Spec(spec.dtype, spec.shape[1:])


def _batch_axes(sweep: Sweep, numbers: Sequence[int]) -> list[int]:
    """Where each of these values has the batch's axis as it goes into a body or comes out."""
    specs = sweep.variation.block.specs
    return [int(sweep.is_mapped(n) and is_list([*map(sweep.extent, specs[n].shape[:1])])) for n in numbers]


def _to(values: Sequence[Value], axes: Sequence[int]) -> list[Value]:
    return [moved(wrap(x), 0, axis)._value for x, axis in zip(values, axes, strict=False)]


def _back(values: Sequence[Value], axes: Sequence[int]) -> list[Value]:
    return [moved(wrap(x), axis, 0)._value for x, axis in zip(values, axes, strict=False)]
