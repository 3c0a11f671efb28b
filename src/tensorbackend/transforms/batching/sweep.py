"""The sweep: records a block again, with a first axis on each value that differs along the batch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any

from tensorbackend import array_api as xp
from tensorbackend.errors import RuleError
from tensorbackend.frontend import followed
from tensorbackend.ops.checks import CheckSizes, Require
from tensorbackend.ops.control import If, Loop
from tensorbackend.ops.views import Barrier, Copy, Slice, Update, repeated
from tensorbackend.program.op import Mapped, Op, is_builtin, name_of
from tensorbackend.program.payload import map_sizes
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import Extent, Relation, Symbol, substitute
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.regions import Region
from tensorbackend.tracing.trace import Trace, Value, refuse
from tensorbackend.transforms.batching import control_flow
from tensorbackend.transforms.batching.blocks import Block, Step, of_region
from tensorbackend.transforms.batching.overrides import BatchedCustom, resized
from tensorbackend.transforms.batching.positions import Positions
from tensorbackend.transforms.batching.trust import trusted
from tensorbackend.transforms.batching.variation import Stretch, Variation
from tensorbackend.transforms.bodies import Body, Function
from tensorbackend.transforms.checkpoints import grouping
from tensorbackend.transforms.custom import Custom
from tensorbackend.transforms.rules import require_like
from tensorbackend.transforms.sweeps import Values
from tensorbackend.transforms.tape import Look, OpEntry, Stop, change_last, detach


def over_batch(trace: Trace, function: Function, stacks: Sequence[Value], size: Extent) -> list[Value]:
    """The stacked outputs of `function`, which is traced once for a row of each of `stacks`."""
    body = Body(trace, [control_flow.row_spec(x.spec) for x in stacks], function)
    variation = variation_of(body.trace, body.outputs)
    return list(map(batched(body.trace, variation, stacks, size).stacked, variation.block.outputs))


def variation_of(region: Region, outputs: Sequence[Value]) -> Variation:
    """When each of the region's own inputs is mapped."""
    block = of_region(region, outputs)
    variation = Variation(block, block.inputs[: len(region.inputs)])
    if not variation.has_one_shape:
        raise refuse("the shape of a result depends on data that differ along the batch")
    return variation


def batched(region: Region, variation: Variation, stacks: Sequence[Value], size: Extent) -> Sweep:
    """Records `region` in its parent, with a stack for each of its own inputs."""
    return Sweep(region.parent, size, variation, [*stacks, *[outer for outer, _ in region.closure.values()]], {}).run()


class Sweep:
    def __init__(
        self, trace: Trace, size: Extent, variation: Variation, inputs: Sequence[Value], sizes: dict[Symbol, Extent]
    ) -> None:
        self.trace, self.size, self.variation = trace, size, variation
        self.values: Values = dict(zip(variation.block.inputs, inputs, strict=True))
        self.sizes = sizes
        """What the block's symbols have become."""
        self._positions = Positions()
        self.taken: Array | None = None
        """In an arm that runs for the whole batch, the examples that do take it."""

    def run(self) -> Sweep:
        self._run(self.variation.stretches, 0)
        return self

    def is_mapped(self, number: int) -> bool:
        return number in self.variation.mapped

    def stacked(self, number: int) -> Value:
        value = self.values[number]
        return value if self.is_mapped(number) else repeated(wrap(value), self.size)._value

    def like(self, numbers: Iterable[int], flags: Iterable[bool]) -> list[Value]:
        """Those values, with the batch's axis wherever a flag asks for it."""
        return [self.stacked(n) if flag else self.values[n] for n, flag in zip(numbers, flags, strict=True)]

    def extent(self, extent: Extent) -> Extent:
        return substitute(extent, self.sizes) if self.sizes else extent

    def _run(self, stretches: Sequence[Stretch], depth: int) -> None:
        for checkpoint, group in groupby(stretches, lambda each: each.steps[0].checkpoints[depth : depth + 1]):
            if checkpoint:
                with grouping(self.trace):
                    self._run(list(group), depth + 1)
                continue
            for steps, is_looped in group:
                self._loop_over_batch(steps) if is_looped else self._step(steps[0])

    def _step(self, step: Step) -> None:
        entry = step.entry
        if isinstance(entry, Custom):
            return self._custom(entry)
        if isinstance(entry, Look):
            assert self.trace.tape is not None
            number = self.trace.adopt(self.values[entry.number]).number
            return self.trace.tape.entries.append(Look(number, entry.site, entry.callee))
        assert isinstance(entry, OpEntry)
        node = entry.node
        op = map_sizes(node.op, self.extent) if self.sizes else node.op
        operands, mapped = [self.values[n] for n in node.operands], tuple(map(self.is_mapped, node.operands))
        if not self.variation.ragged.isdisjoint(step.symbols):
            with trusted(self.trace):
                result = self._positions.batch(op, mapped, list(map(wrap, operands)))
            self._positions.arrays.update({symbol: result for symbol, _, _ in node.binds})
            self.values[node.results[0]] = result._value
        elif isinstance(op, Loop):
            self._give(node, control_flow.loop(self, op, node, *self.variation.bodies[entry]))
        elif isinstance(op, If):
            self._give(
                node,
                (control_flow.both_arms if mapped[0] else control_flow.branch)(
                    self, node, self.variation.bodies[entry]
                ),
            )
        elif isinstance(op, Copy | Barrier):
            self._pass_on(entry, operands)
        elif isinstance(op, Require) and self.taken is not None:
            op(xp.all(wrap(operands[0]) | ~self.taken))
        elif isinstance(op, Update) and self.taken is not None and mapped[0]:
            base, new = wrap(operands[0]), wrap(self.stacked(node.operands[1]))
            old = Slice(op.starts, op.steps, new._spec.shape[1:]).batch(xp, (True,), base)
            self._give(node, [op.batch(xp, (True, True), base, control_flow.chosen(self.taken, new, old))._value])
        elif isinstance(op, CheckSizes) and self.trace.parent is None:
            self.trace.guards.require(op.relation, op.reason)
        elif (results := self._by_rule(op, node, mapped, operands)) is not None:
            self._give(node, results)
        else:
            self._loop_over_batch([step])

    def _give(self, node: Node, results: Sequence[Value]) -> None:
        specs = self.variation.block.specs
        for number, value in zip(node.results, results, strict=True):
            is_short = self.is_mapped(number) and value.spec.ndim == specs[number].ndim
            self.values[number] = repeated(wrap(value), self.size)._value if is_short else value
        for symbol, position, axis in node.binds:
            if axis is None:
                self.sizes[symbol] = results[position].source.node.binds[-1][0].size  # type: ignore[union-attr]
            else:
                self.sizes[symbol] = results[position].spec.shape[axis - specs[node.results[position]].ndim]

    def _pass_on(self, entry: OpEntry, operands: list[Value]) -> None:
        """A copy or a barrier. On a tape it is there for its entry, so it must not merge with another."""
        pairs = zip(entry.operands, entry.results, strict=False)
        operands[: len(entry.results)] = [self.stacked(x) if self.is_mapped(y) else self.values[x] for x, y in pairs]
        if isinstance(entry, Stop):
            results = [detach(self.trace, operands[0])]
        else:
            results = _several(self.trace.record(entry.node.op, operands, merge=False))
            change_last(self.trace, type(entry))
        self.values.update(zip(entry.results, results, strict=True))

    def _by_rule(self, op: Op, node: Node, mapped: Mapped, operands: Sequence[Value]) -> list[Value] | None:
        arrays = list(map(wrap, operands))
        if is_builtin(op) or not any(mapped):
            with trusted(self.trace) if self.taken is None else nullcontext():
                if not any(mapped):
                    return _several(self.trace.record(op, operands))
                answer = op.batch(xp, mapped, *arrays)
            return None if answer is NotImplemented else [x._value for x in _several(answer)]
        try:
            if (answer := followed(type(op).batch)(op, xp, mapped, *arrays)) is NotImplemented:
                return None
            results = [as_array(x)._value for x in _several(answer)]
            self._give(node, results)
            for number, value in zip(node.results, results, strict=True):
                spec = self.variation.block.specs[number]
                require_like(value.spec, Spec(spec.dtype, (self.size, *map(self.extent, spec.shape))), "its result")
        except Exception as error:
            raise RuleError(f"the batching rule of {name_of(op)} failed: {error}\n  at {node.site}") from error
        return results

    def inside(self, trace: Trace, variation: Variation, inputs: Sequence[Value], *, is_taken: bool = True) -> Sweep:
        """The sweep of a body. It `is_taken` if it runs only when the original would."""
        block = variation.block
        sizes = self.sizes | {symbol: self.extent(size) for symbol, size in block.sizes.items()}
        if block.counter is not None:
            sizes[block.counter] = trace.counter.size  # type: ignore[attr-defined]
        for number, value in zip(block.inputs, inputs, strict=True):
            for old, new in zip(block.specs[number].shape[::-1], value.spec.shape[::-1], strict=False):
                if block.changes(old):
                    sizes[old.atom] = new  # type: ignore[union-attr, index]
        sweep = Sweep(trace, self.size, variation, inputs, sizes)
        for fact in block.facts if is_taken else ():
            if isinstance(fact := fact.map(sweep.extent), Relation) and trace.guards._prove(fact) is None:
                trace.assume(fact)  # type: ignore[attr-defined]
        sweep.taken = self.taken
        return sweep

    def _loop_over_batch(self, steps: list[Step]) -> None:
        block, varies = self.variation.block, self.variation.varies
        for step in steps:
            if not varies(step):
                self._step(step)
        steps = [step._replace(checkpoints=()) for step in steps if varies(step)]
        made = {number: None for step in steps if step.node for number in step.entry.results}
        inputs = list({number: None for step in steps for number in step.reads if number not in made})
        inside = {id(step.entry) for step in steps}
        used = {
            *block.outputs,
            *[number for step in block.steps if id(step.entry) not in inside for number in step.reads],
        }
        outputs = tuple([number for number in made if number in used])
        stacks = [number for number in inputs if self.is_mapped(number)]
        variation = Variation(Block(steps, block.specs, tuple(inputs), outputs), ())

        def turn(inner: Region, rows: list[Value]) -> list[Value]:
            values = self.values | dict(zip(stacks, rows, strict=True))
            sweep = Sweep(inner, self.size, variation, [values[number] for number in inputs], dict(self.sizes)).run()
            return [sweep.values[number] for number in outputs]

        operands = [self.values[number] for number in stacks]
        body = Body(self.trace, [control_flow.row_spec(x.spec) for x in operands], turn, (self.size,))
        loop = Loop((), (), 0, self.size, sliced=len(stacks))
        self.values.update(zip(outputs, control_flow.record_like(self.trace, loop, operands, body), strict=True))

    def _custom(self, entry: Custom) -> None:
        for number in entry.results:
            self.values[number].varies = self.values[number].has_derivative = True
        entry = resized(entry, self.extent)
        if mapped := tuple(filter(self.is_mapped, entry.reads)):
            entry = BatchedCustom.of(entry, mapped, self.size, over_batch)
        entry.again(self.trace, self.values)


def _several(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]
