"""A region or a body, as the batching sweep reads it: a flat list of entries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorbackend.ops.control import Loop
from tensorbackend.program.program import Node, Program, symbols_read
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.sizes import Extent, Relation, Size, Symbol, symbols_of
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.regions import Region, body_of
from tensorbackend.tracing.trace import Value
from tensorbackend.transforms.checkpoints import Checkpoint
from tensorbackend.transforms.compound import Compound
from tensorbackend.transforms.sweeps import Entry
from tensorbackend.transforms.tape import Look, OpEntry, tape_of


class Step(NamedTuple):
    entry: Entry
    reads: tuple[int, ...]
    symbols: frozenset[Symbol]
    """All that it binds, or that its payload or any of its values mentions."""
    checkpoints: tuple[Checkpoint, ...]
    """Those that it lies in, the outermost first."""

    @property
    def node(self) -> Node | None:
        return self.entry.node if isinstance(self.entry, OpEntry) else None


@dataclass(frozen=True)
class Block:
    steps: list[Step]
    specs: Sequence[Spec]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    sizes: dict[Symbol, Extent] = field(default_factory=dict)
    """Those of its symbols that stand for a size of the block around it."""
    counter: Symbol | None = None
    changing: frozenset[Symbol] = frozenset()
    """The lengths of carries that change from turn to turn."""
    facts: Sequence[Relation] = ()
    """What holds wherever it runs."""

    def changes(self, extent: Extent) -> bool:
        return isinstance(extent, Size) and extent.atom in self.changing


def of_region(region: Region, outputs: Sequence[Value]) -> Block:
    """Its inputs are the region's own, and then its closure. Only a tape knows of the user's rules, if there is one."""
    specs, tape = region.recorder.specs, tape_of(region)
    if tape is None:
        steps = list(_steps([OpEntry(node, specs) for node in body_of(region, outputs).nodes], specs))
    else:
        steps = list(_steps(tape.entries, specs))
        kept = [Value(specs[n], region, n, True) for step in steps if step.node is None for n in step.reads]
        live = set(map(id, body_of(region, [*outputs, *kept]).nodes))
        steps = [step for step in steps if step.node is None or id(step.node) in live]
    inputs = [*region.inputs, *[inner for _, inner in region.closure.values()]]
    return Block(steps, specs, tuple([x.number for x in inputs]), tuple([x.number for x in outputs]))


def bodies_of(entry: OpEntry) -> list[Block]:
    """Of a loop or a branch. Each has an input for each operand."""
    op = entry.node.op
    assert isinstance(op, ControlFlow)
    if is_plain(entry):
        return [_of_program(op, body, len(entry.operands)) for body in op.bodies]
    assert isinstance(entry, Compound) and not entry.is_rewritten
    return [
        Block(list(_steps(x.entries, x.specs)), x.specs, x.inputs, x.outputs, {}, x.counter, x.changing, x.facts)
        for x in entry.recipes
    ]


def is_plain(entry: Entry) -> bool:
    """Whether the ops in it say all about its derivative."""
    if isinstance(entry, Compound):
        return all(is_plain(each) for recipe in entry.recipes for each in recipe.entries)
    return type(entry) is OpEntry


def _of_program(op: ControlFlow, body: Program, operands: int) -> Block:
    symbols = [symbol for _, symbol in body._size_inputs]
    return Block(
        list(_steps([OpEntry(node, body._specs) for node in body.nodes], body._specs)),
        body._specs,
        body._inputs[:operands],
        body._outputs,
        dict(zip(symbols, op.sizes, strict=False)),
        symbols[-1] if isinstance(op, Loop) else None,
        symbols_of(extent for number in body._inputs for extent in body._specs[number].shape).difference(symbols),
        [guard.relation for guard in body.guards],
    )


def _steps(entries: Sequence[Entry], specs: Sequence[Spec], around: tuple[Checkpoint, ...] = ()) -> Iterator[Step]:
    for entry in entries:
        if isinstance(entry, Checkpoint):
            yield from _steps(entry.entries, specs, (*around, entry))
            continue
        reads = (entry.number,) if isinstance(entry, Look) else entry.reads
        symbols = symbols_of(extent for number in reads for extent in specs[number].shape)
        if isinstance(entry, OpEntry):
            symbols = symbols.union(symbols_read(entry.node, specs), [symbol for symbol, _, _ in entry.node.binds])
        yield Step(entry, reads, symbols, around)
