"""Splits a program that has values on the host and on a device into stages, each of which runs on one side.

A node runs on the device if any operand is there, and else on the host. What follows from numbers alone is made on
whichever side uses it. Stages keep the program's order, so no side holds more at once than plain code would.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorbackend.ops.checks import Holds
from tensorbackend.ops.creation import Constant, Iota, SizeValue
from tensorbackend.ops.elementwise import Elementwise, Where
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.transfer import Side, Transfer
from tensorbackend.ops.views import Broadcast, Concatenate, Copy, Reshape, Slice, Transpose, Update
from tensorbackend.program.op import Op
from tensorbackend.program.program import Node, Program, bodies_of, symbols_read
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.respelling import age_of, free_symbols, respelled
from tensorbackend.program.sizes import Extent, Symbol

_SIDES: tuple[Side, ...] = ("host", "device")
"""Of even stages, and of odd ones."""
_VIEWS = (Broadcast, Reshape, Transpose)
"""These are taken after a transfer, which is then no larger."""
_LIGHT = (*_VIEWS, Constant, SizeValue, Holds, Iota, Elementwise, Copy, Slice, Update, Concatenate, Gather)
"""These cost about as much as the transfer of their results, and give the same on either side."""
_DEEPEST = 32
"""Each stage that uses a value made from numbers makes it again, so a long chain of them is left to the host."""


class SplitStage(NamedTuple):
    """Values have their numbers in the whole program."""

    side: Side
    program: Program
    """It takes `inputs`, and then the values of `symbols`."""
    inputs: tuple[int, ...]
    symbols: tuple[Symbol, ...]
    outputs: tuple[int, ...]
    gives: tuple[tuple[Symbol, int, int | None], ...]
    """The sizes that later stages need, as in `Node.binds`, by the positions of outputs."""
    writes: dict[int, int]
    """As an `Executable` takes them."""


class Split(NamedTuple):
    stages: list[SplitStage]
    sides: dict[int, Side]
    """Where each array among the inputs is, and each output of a stage. Numbers are on the host."""
    outputs: tuple[int, ...]
    """Each is the output of a stage or an input, and may be on the wrong side."""
    late_writes: dict[int, int]
    """Those that no stage can make, since a later one may fail or read what they overwrite."""
    sent: set[int]
    """The values that plain code transfers too. Any other goes only because a loop reads elements of it."""


def split(program: Program, given: Mapping[int, Side], wanted: Sequence[Side], writes: Mapping[int, int]) -> Split:
    """`given` has the side of each array by its position among the inputs, and `wanted` that of each output."""
    return _Splitter(program, {program._inputs[at]: side for at, side in given.items()}).split(wanted, writes)


def uses_device(nodes: Iterable[Node]) -> bool:
    """Whether they put something on the device by themselves."""
    return any(
        (isinstance(node.op, Transfer) and node.op.target == "device")
        or any(uses_device(body.nodes) for body in bodies_of(node.op))
        for node in nodes
    )


class _Splitter:
    def __init__(self, program: Program, given: dict[int, Side]) -> None:
        self.program, self.given = program, given
        self.bound = dict(given)
        """The side that each value keeps its users to."""
        self.original: dict[int, int] = {}
        """What the result of each transfer is a copy of."""
        self.nodes: list[Node] = []
        self.makers: dict[int, int] = {}
        """By value, positions in `nodes`."""
        self.stages: dict[int, int] = {}
        """By position in `nodes`. One that has none is run by every stage that needs it."""
        self.ready: dict[int | Symbol, int] = {}
        """The first stage that could use each value and size."""
        self.depths: dict[int, int] = {}
        self.latest = {"host": 0, "device": 1}
        self.barrier = 0
        self.has_moved = self.has_worked = False
        for node in program.nodes:
            self._visit(node)

    def _visit(self, node: Node) -> None:
        op, specs = node.op, self.program._specs
        if isinstance(op, Transfer):
            (operand,), (result,) = node.operands, node.results
            self.original[result], self.bound[result] = self.original.get(operand, operand), op.target
            if op.source is not None and specs[result].ndim and self.original[result] not in self.depths:
                self._note_transfer()
            return
        sides = {self.bound.get(value) for value in node.operands}
        node = node._replace(operands=tuple([self.original.get(value, value) for value in node.operands]))
        position = len(self.nodes)
        self.nodes.append(node)
        self.makers.update(dict.fromkeys(node.results, position))
        needed: list[int | Symbol] = [*node.operands, *symbols_read(node, specs)]
        ready = max([self.ready.get(each, 0) for each in needed], default=0)
        depth = 1 + max([self.depths.get(value, 0) for value in node.operands], default=0)
        if sides <= {None} and isinstance(op, _LIGHT) and not _must_run(node) and depth < _DEEPEST:
            self.ready.update(dict.fromkeys(node.results, ready))
            self.depths.update(dict.fromkeys(node.results, depth))
            return
        # A size has to reach the host anyway.
        side: Side = "device" if ("device" in sides or uses_device([node])) and not op._gives_size else "host"
        self.bound.update(dict.fromkeys(node.results, side))
        if isinstance(op, _VIEWS) and specs[node.results[0]].ndim:
            self.ready[node.results[0]] = ready
            return
        earlier = self.stages.values() if op.effects else ()
        stage = self.stages[position] = self.latest[side] = _next(
            side, ready, self.barrier, self.latest[side], *earlier
        )
        self.has_worked |= side == "device" and self.has_moved
        self.ready.update(dict.fromkeys([*node.results, *[symbol for symbol, _, _ in node.binds]], stage))
        # What follows may count on the guards for its sizes.
        self.barrier = stage if node.binds or op.effects else self.barrier

    def _note_transfer(self) -> None:
        """Transfers with work between them are not gathered, or the device would hold all their arrays at once."""
        if self.has_worked:
            self.latest = {"host": self.latest["device"] + 1, "device": self.latest["device"] + 2}
        self.has_moved, self.has_worked = True, False

    def split(self, wanted: Sequence[Side], writes: Mapping[int, int]) -> Split:
        outputs, made = self._outputs(wanted, set(writes.values()))
        stages: list[SplitStage] = []
        needed: set[int | Symbol] = set()
        late, may_fail = dict(writes), False
        for index in sorted(set(self.stages.values()), reverse=True):
            given = made.get(index, [])
            own = {
                position: outputs[at]
                for position, at in writes.items()
                if outputs[at] in given and not may_fail and self._can_write(index, position, outputs[at], needed)
            }
            if (stage := self._stage(index, given, needed, own)) is not None:
                stages.append(stage)
                needed.update(stage.inputs, stage.symbols)
                may_fail |= any(node.op._checks or node.op.effects for node in stage.program.nodes)
                may_fail |= not all(guard.is_given for guard in stage.program.guards)
                late = {position: at for position, at in late.items() if position not in own}
        sides = self.given | {value: stage.side for stage in stages for value in stage.outputs}
        return Split(stages[::-1], sides, tuple(outputs), late, set(map(self._viewed, self.original.values())))

    def _viewed(self, value: int) -> int:
        while value in self.makers and isinstance((node := self.nodes[self.makers[value]]).op, _VIEWS):
            value = node.operands[0]
        return value

    def _outputs(self, wanted: Sequence[Side], written: set[int]) -> tuple[list[int], dict[int, list[int]]]:
        """The value of each, and those that each stage gives. Any two that stay where they are made are two values."""
        outputs = [self.original.get(value, value) for value in self.program._outputs]
        specs, made, taken = list(self.program._specs), dict[int, list[int]](), set[int]()
        for at in sorted(range(len(outputs)), key=lambda at: at not in written):
            value, side = outputs[at], wanted[at]
            stage = self.stages.get(self.makers.get(value, -1))
            home = self.given.get(value) or (self.bound.get(value, side) if stage is None else _SIDES[stage % 2])
            is_moved = home != side and at not in written
            if is_moved and value in self.given:
                continue
            if stage is None or (not is_moved and (home != side or value in taken)):
                home = home if is_moved else side
                stage = _next(home, self.ready.get(value, 0), self.barrier, self.latest[home])
                outputs[at] = len(specs)
                specs.append(specs[value])
                self.makers[outputs[at]], self.stages[len(self.nodes)] = len(self.nodes), stage
                self.nodes.append(Node(Copy(), (value,), (outputs[at],)))
            taken.update([outputs[at]] * (not is_moved))
            made.setdefault(stage, []).append(outputs[at])
        self.program = replace(self.program, _specs=tuple(specs))
        return outputs, made

    def _can_write(self, index: int, position: int, value: int, needed: set[int | Symbol]) -> bool:
        """Whether that stage is the last to read an input, and can tell which of its elements were assigned to."""
        while value in self.makers:
            node = self.nodes[maker := self.makers[value]]
            if self.stages.get(maker, index) != index and isinstance(node.op, Update | Scatter | Where | ControlFlow):
                return False
            if not isinstance(node.op, (Update, Scatter, Copy, *_VIEWS)):
                break
            value = node.operands[0]
        return self.program._inputs[position] not in needed

    def _stage(
        self, index: int, given: list[int], needed: set[int | Symbol], writes: dict[int, int]
    ) -> SplitStage | None:
        program, side = self.program, _SIDES[index % 2]
        own = [position for position, stage in self.stages.items() if stage == index]
        binds = [(s, self.nodes[at].results[i], axis) for at in own for s, i, axis in self.nodes[at].binds]
        gives = [(symbol, value, axis) for symbol, value, axis in binds if symbol in needed]
        outputs = [*given, *[value for at in own for value in self.nodes[at].results if value in needed]]
        outputs = list(dict.fromkeys([*outputs, *[value for _, value, _ in gives]]))
        chosen = {at for at in own if _must_run(self.nodes[at])}
        waiting = [*outputs, *[value for at in chosen for value in self.nodes[at].operands]]
        read: dict[int, None] = {program._inputs[position]: None for position in writes}
        while waiting:
            maker = self.makers.get(value := waiting.pop())
            if maker is None or not self._is_run_by(maker, index):
                read[value] = None
            elif maker not in chosen:
                chosen.add(maker)
                waiting += self.nodes[maker].operands
        if not chosen:
            return None
        inputs = sorted(read.keys() - set(program._constants))
        nodes = tuple([self.nodes[at] for at in sorted(chosen)])
        constants = tuple([value for value in program._constants if value in read])
        part = Program(nodes, (), program._specs, tuple(inputs), tuple(outputs), constants, (), program._bindings)
        part, symbols = self._taking_sizes(part, index, {symbol for symbol, _, _ in binds})
        return SplitStage(
            side,
            part,
            tuple(inputs),
            symbols,
            tuple(outputs),
            tuple([(symbol, outputs.index(value), axis) for symbol, value, axis in gives]),
            {inputs.index(program._inputs[position]): outputs.index(value) for position, value in writes.items()},
        )

    def _is_run_by(self, position: int, index: int) -> bool:
        """A slice is cheaper to take again than to keep, on the side that has the whole."""
        stage = self.stages.get(position, index)
        return stage == index or (isinstance(self.nodes[position].op, Slice) and stage % 2 == index % 2)

    def _taking_sizes(self, part: Program, index: int, own: set[Symbol]) -> tuple[Program, tuple[Symbol, ...]]:
        """With an input for each size that it does not give, and the guards that it may count on or has to check."""
        guards = [g for g in self.program.guards if all(self.ready.get(s, 0) <= index for s in g.symbols)]
        due = tuple([guard for guard in guards if not own.isdisjoint(guard.symbols)])
        free = free_symbols(replace(part, guards=due))
        # The axes that were declared equal have a symbol each.
        while more := {s for g in guards if not free.isdisjoint(g.symbols) for s in g.symbols} - free - own:
            free |= more
        known = tuple([replace(guard, is_given=True) for guard in guards if guard.symbols <= free])
        symbols = tuple(sorted(free, key=age_of))
        inner = [Symbol(symbol.name, symbol.signed) for symbol in symbols]
        spelled: dict[Symbol, Extent] = {old: new.size for old, new in zip(symbols, inner, strict=True)}
        return respelled(replace(part, guards=known + due), spelled, inner), symbols


def _next(side: Side, *stages: int) -> int:
    """The first stage of `side` that is before none of `stages`."""
    return max(stages) + (_SIDES[max(stages) % 2] != side)


def _must_run(node: Node) -> bool:
    op: Op = node.op
    return bool(op._checks or op.effects or node.binds)
