"""Brings a loop or a branch into a canonical form that is easy to plan. Afterwards:

- A symbol means the same in every body, and a body's guards are facts: those that need checking have become nodes.
- A body that can fail has the savepoint for that itself. There are no other savepoints.
- Each loop looks for signals, at its first savepoint if it has one.
- No carry or result is dead or merely passed through, and a carry that grows does so by `Extend`.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tensorbackend.compiler.ownership import Extend
from tensorbackend.compiler.savepoints import LookForSignals, fails, fails_early, with_needed_savepoints
from tensorbackend.ops.checks import CheckSizes
from tensorbackend.ops.control import If, Loop, Savepoint
from tensorbackend.ops.views import Concatenate, Update
from tensorbackend.program.guards import Guard
from tensorbackend.program.op import Op
from tensorbackend.program.payload import map_sizes
from tensorbackend.program.program import Node, Program, symbols_read, with_size_inputs
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.respelling import age_of
from tensorbackend.program.sizes import Extent, Symbol, substitute, symbols_of
from tensorbackend.program.spec import Spec


def given_symbols(node: Node, specs: Sequence[Spec]) -> list[Symbol]:
    """Those that must be known before `node` runs."""
    op = node.op
    assert isinstance(op, ControlFlow)
    shapes = [extent for value in node.operands + node.results for extent in specs[value].shape]
    found = symbols_of([*op.sizes, getattr(op, "length", None) or 0, *shapes])
    return sorted(found.difference(node.new_symbols), key=age_of)


def canonicalised(node: Node, specs: Sequence[Spec], unused: Collection[int], fixed: Mapping[Symbol, int]) -> Program:
    """A program that takes the node's operands and then its `given_symbols`, and gives the results that are used."""
    opener, given = _Opener(), given_symbols(node, specs)
    symbols = [opener.fresh(symbol.signed, False, None) for symbol in given]
    spelled = {old: fixed.get(old, new.size) for old, new in zip(given, symbols, strict=True)}
    count, values = len(node.operands), node.operands + node.results
    alone = node._replace(operands=tuple(range(count)), results=tuple(range(count, len(values))))
    outputs = tuple([value for position, value in enumerate(alone.results) if position not in unused])
    block = opener.block(Program((alone,), (), tuple([specs[v] for v in values]), alone.operands, outputs), spelled)
    _place_savepoints(block, is_loop=False)
    _bypass(block)
    return _Pruner().closed(block, range(len(outputs)), range(count), symbols)


@dataclass(eq=False)
class _Block:
    """A body while it is changed. It has no inputs for sizes."""

    specs: list[Spec]
    inputs: list[int] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    counter: Symbol | None = None
    own: dict[Symbol, int] = field(default_factory=dict)
    """The lengths that change from turn to turn, each with its carry."""

    def value(self, spec: Spec) -> int:
        self.specs.append(spec)
        return len(self.specs) - 1


@dataclass(eq=False)
class _Open(Op):
    """Stands for `op`, but for its bodies and sizes."""

    op: Any
    blocks: list[_Block]

    def fails(self) -> bool:
        is_loop = isinstance(self.op, Loop)
        return any(fails_early(b.nodes, lambda node, b=b: _fails(node, b), is_loop) for b in self.blocks)  # type: ignore[misc]


def _fails(node: Node, block: _Block) -> bool:
    return node.op.fails() if isinstance(node.op, _Open) else fails(node, block.specs)


class _Opener:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._growing: set[Symbol] = set()

    def fresh(self, signed: bool, from_data: bool, bound: Extent | None) -> Symbol:
        return Symbol(f"{'k' if from_data else 'n'}{next(self._numbers)}", signed, from_data, bound)

    def block(self, program: Program, spelled: dict[Symbol, Extent], counter: Symbol | None = None) -> _Block:
        """`spelled` has the sizes that it is given."""
        block, memo = _Block(list(program._specs), counter=counter), dict[Extent, Extent]()

        def extent(old: Extent) -> Extent:
            return substitute(old, spelled, memo)

        def define(values: Sequence[int]) -> None:
            for value in values:
                if symbols_of((spec := program._specs[value]).shape):
                    block.specs[value] = Spec(spec.dtype, map(extent, spec.shape))

        def check_guards(due: list[Guard]) -> None:
            for guard in [guard for guard in due if guard.symbols <= spelled.keys()]:
                due.remove(guard)
                sides = guard.relation.map(extent)
                check = CheckSizes(sides.left, sides.operator, sides.right, guard.reason)  # type: ignore[arg-type]
                block.nodes.append(Node(check, (), (), guard.site))

        block.inputs = list(program._inputs[: len(program._inputs) - len(program._size_inputs)])
        for position, value in enumerate(block.inputs):
            for symbol in sorted(symbols_of(program._specs[value].shape).difference(spelled), key=age_of):
                block.own[new := self.fresh(False, True, None)] = position
                spelled[symbol] = new.size
        self._growing.update(block.own)
        define(block.inputs)
        # One that is checked here holds only from then on, so it is marked as no more than implied.
        known = [guard for guard in program.guards if guard.symbols <= spelled.keys()]
        block.guards = [Guard(g.relation.map(extent), is_implied=not g.is_given, is_given=True) for g in known]
        check_guards(due := [guard for guard in program.guards if not guard.is_given])
        for node in program.nodes:
            binds = []
            for old, result, axis in node.binds:
                is_bounded = old.bound is not None and symbols_of([old.bound]) <= spelled.keys()
                new = self.fresh(old.signed, True, extent(old.bound) if old.bound is not None and is_bounded else None)
                spelled[old] = new.size
                binds.append((new, result, axis))
            define(node.results)
            op = map_sizes(node.op, extent)
            if isinstance(op, ControlFlow):
                self._growing.update([symbol for symbol, _, _ in binds])
                op = _Open(op, [self._body(op, body) for body in op.bodies])
            block.nodes += self._appended(block, node._replace(op=op, binds=tuple(binds)))
            check_guards(due)
        block.outputs = list(program._outputs)
        return block

    def _body(self, op: ControlFlow, body: Program) -> _Block:
        sizes, counter = list(op.sizes), None
        if isinstance(op, Loop):
            counter = self.fresh(False, True, None if op.length is None else op.length - 1)
            sizes.append(counter.size)
        return self.block(body, {s: size for (_, s), size in zip(body._size_inputs, sizes, strict=True)}, counter)

    def _appended(self, block: _Block, node: Node) -> list[Node]:
        if not isinstance(node.op, Concatenate) or node.op.axis or len(node.operands) < 2:
            return [node]
        (base, *pieces), spec = node.operands, block.specs[node.results[0]]
        start = block.specs[base].shape[0]
        if self._growing.isdisjoint(symbols_of([start])):
            return [node]
        nodes = [Node(Extend(spec.shape[0]), (base,), (block.value(spec),))]
        for piece in pieces:
            update = Update((start, *[0] * (spec.ndim - 1)), (1,) * spec.ndim)
            nodes.append(Node(update, (*nodes[-1].results, piece), (block.value(spec),)))
            start += block.specs[piece].shape[0]
        return [*nodes[:-1], nodes[-1]._replace(results=node.results)]


def _place_savepoints(block: _Block, is_loop: bool) -> None:
    nodes = block.nodes
    if is_loop and not any(isinstance(node.op, LookForSignals) for node in nodes):
        first = next((at for at, node in enumerate(nodes) if isinstance(node.op, Savepoint)), -1)
        nodes.insert(first + 1, Node(LookForSignals(), (), ()))
    holding = None
    for at, node in enumerate(nodes):
        if isinstance(node.op, Savepoint):
            holding = node
        elif isinstance(nest := node.op, _Open):
            if holding is not None and nest.fails():
                nodes[at] = _with_savepoint(node, nest, holding, block.specs)
            for inner in nest.blocks:
                _place_savepoints(inner, isinstance(nest.op, Loop))
    block.nodes = with_needed_savepoints(nodes, lambda node: _fails(node, block))


def _with_savepoint(node: Node, nest: _Open, savepoint: Node, specs: Sequence[Spec]) -> Node:
    """`node` with `savepoint` at the head of its bodies. An arm can then edit in place what that holds."""
    fixed = nest.op.carries + nest.op.sliced if isinstance(nest.op, Loop) else 0
    operands = list(node.operands)
    for value in savepoint.operands:
        if value not in operands[fixed:]:
            operands.append(value)
            for block in nest.blocks:
                block.inputs.append(block.value(specs[value]))
    for block in nest.blocks:
        held = tuple([block.inputs[operands.index(value, fixed)] for value in savepoint.operands])
        block.nodes.insert(0, savepoint._replace(operands=held))
        # It now comes before the checks that would make these hold.
        block.guards = [guard for guard in block.guards if not guard.is_implied]
    return node._replace(operands=tuple(operands))


def _bypass(block: _Block) -> None:
    """Let the users of what a loop or a branch merely passes through take its operand, and of twins the first."""
    renamed: dict[int, int] = {}
    for at, node in enumerate(block.nodes):
        operands = [renamed.get(value, value) for value in node.operands]
        if isinstance(nest := node.op, _Open):
            loop = nest.op if isinstance(nest.op, Loop) else None
            fixed = loop.carries + loop.sliced if loop else 0
            twins = {p: operands.index(value, fixed) for p, value in enumerate(operands) if p >= fixed}
            for inner in nest.blocks:
                same = [(inner.inputs[p], inner.inputs[first]) for p, first in twins.items() if p != first]
                _rename(inner, {old: new for old, new in same if inner.specs[old] == inner.specs[new]})
                _bypass(inner)
            for position, result in enumerate(node.results[: loop.carries] if loop else node.results):
                sources = {_input_position(inner, inner.outputs[position]) for inner in nest.blocks}
                source = sources.pop()
                if sources or source is None or block.specs[operands[source]] != block.specs[result]:
                    continue
                if loop and (source != position or (loop.stops and not position)):
                    continue
                renamed[result] = operands[source]
                if loop:
                    (body,) = nest.blocks
                    operands.append(operands[source])
                    body.inputs.append(body.value(body.specs[body.inputs[source]]))
                    _rename(body, {body.inputs[source]: body.inputs[-1]})
        block.nodes[at] = node._replace(operands=tuple(operands))
    block.outputs = [renamed.get(value, value) for value in block.outputs]


def _input_position(block: _Block, value: int) -> int | None:
    return block.inputs.index(value) if value in block.inputs else None


def _rename(block: _Block, renamed: Mapping[int, int]) -> None:
    if renamed:
        block.nodes = [node.renamed(renamed) for node in block.nodes]
        block.outputs = [renamed.get(value, value) for value in block.outputs]


@dataclass
class _Needs:
    """What a block, or a loop or a branch, takes to give some of its outputs."""

    inputs: set[int]
    """Positions."""
    symbols: set[Symbol]
    outputs: set[int]
    """Those that it must give for that."""
    acts: bool
    """It has effects or checks."""
    nodes: list[tuple[Node, _Needs | None]] = field(default_factory=list)


class _Pruner:
    def __init__(self) -> None:
        self._known: dict[tuple[_Block, frozenset[int]], _Needs] = {}

    def of_block(self, block: _Block, outputs: Collection[int]) -> _Needs:
        key = block, frozenset(outputs)
        if key in self._known:
            return self._known[key]
        values = {block.outputs[position] for position in outputs}
        needs = self._known[key] = _Needs(set(), set(), set(outputs), False)
        for node in reversed(block.nodes):
            used = {position for position, value in enumerate(node.results) if value in values}
            used.update([position for symbol, position, _ in node.binds if symbol in needs.symbols])
            inner = self.of_nest(node.op, used) if isinstance(node.op, _Open) else None
            acts = inner.acts if inner else bool(node.op.effects or node.op._checks)
            if not (used or acts):
                continue
            needs.acts |= acts
            needs.nodes.append((node, inner))
            if inner:
                values.update([node.operands[position] for position in inner.inputs])
                shapes = [extent for position in inner.outputs for extent in block.specs[node.results[position]].shape]
                needs.symbols |= inner.symbols | symbols_of(shapes)
            else:
                values.update(node.operands)
                needs.symbols |= symbols_read(node, block.specs)
            needs.symbols.difference_update(node.new_symbols)
        needs.inputs = {position for position, value in enumerate(block.inputs) if value in values}
        needs.inputs.update([position for symbol, position in block.own.items() if symbol in needs.symbols])
        return needs

    def of_nest(self, nest: _Open, results: set[int]) -> _Needs:
        op, outputs = nest.op, set(results)
        if isinstance(op, Loop):
            (body,), carries = nest.blocks, set(range(op.carries))
            outputs.update([0] * op.stops)
            while more := (self.of_block(body, outputs).inputs & carries) - outputs:
                outputs |= more
            needs = _Needs(outputs & carries, set(symbols_of([op.length or 0])), outputs, False)
        else:
            needs = _Needs({0} if isinstance(op, If) else set(), set(), outputs, False)
        parts = [self.of_block(block, outputs) for block in nest.blocks]
        needs.inputs.update(*[part.inputs for part in parts])
        for block, part in zip(nest.blocks, parts, strict=True):
            shapes = [extent for position in needs.inputs for extent in block.specs[block.inputs[position]].shape]
            needs.symbols |= (part.symbols | symbols_of(shapes)).difference(block.own, [block.counter])
            needs.acts |= part.acts
        return needs

    def closed(self, block: _Block, outputs: Sequence[int], inputs: Sequence[int], symbols: list[Symbol]) -> Program:
        needs, nodes = self.of_block(block, outputs), []
        for node, inner in reversed(needs.nodes):
            nodes.append(node if inner is None else self._closed_node(node, inner))
        taken = symbols if block.counter is None else [*symbols, block.counter]
        known = {*symbols, *[symbol for symbol, position in block.own.items() if position in inputs], *needs.symbols}
        live = {*[block.inputs[position] for position in inputs], *[value for node in nodes for value in node.results]}
        # The others may have symbols that nothing gives any more.
        specs = [spec if value in live else Spec(spec.dtype) for value, spec in enumerate(block.specs)]
        program = Program(
            tuple(nodes),
            tuple([guard for guard in block.guards if guard.symbols and guard.symbols <= known]),
            tuple(specs),
            tuple([block.inputs[position] for position in inputs]),
            tuple([block.outputs[position] for position in outputs]),
        )
        return with_size_inputs(program, taken)

    def _closed_node(self, node: Node, needs: _Needs) -> Node:
        nest = node.op
        assert isinstance(nest, _Open)
        inputs, outputs, symbols = sorted(needs.inputs), sorted(needs.outputs), sorted(needs.symbols, key=age_of)
        bodies = tuple([self.closed(block, outputs, inputs, symbols) for block in nest.blocks])
        op = replace(nest.op, bodies=bodies, sizes=tuple([symbol.size for symbol in symbols]))
        if isinstance(op, Loop):
            carries, stacks, _ = op.split([position in needs.inputs for position in range(len(node.operands))])
            op = replace(op, carries=sum(carries), sliced=sum(stacks))
        binds = [(symbol, outputs.index(result), axis) for symbol, result, axis in node.binds if result in outputs]
        operands, results = [node.operands[at] for at in inputs], [node.results[at] for at in outputs]
        return Node(op, tuple(operands), tuple(results), node.site, tuple(binds))
