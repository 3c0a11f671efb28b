"""Cuts a canonical body in two: the numbers that the host can compute beforehand, and the work left for the engine.

A *path* is a body in which the branches that those numbers decide are replaced by the arms that they take.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorbackend.compiler.editor import Editor
from tensorbackend.compiler.kinds import Kind, kind_of
from tensorbackend.compiler.numbers import is_scalar
from tensorbackend.compiler.places import margins_of
from tensorbackend.compiler.savepoints import fails, with_needed_savepoints
from tensorbackend.ops.checks import Check, CheckIndex
from tensorbackend.ops.control import If, Savepoint
from tensorbackend.ops.creation import Constant, SizeValue
from tensorbackend.ops.elementwise import UFUNCS, Cast, Where
from tensorbackend.ops.views import Broadcast, Reshape, Slice, Update
from tensorbackend.program.dtypes import BOOL, INT64
from tensorbackend.program.op import is_builtin
from tensorbackend.program.program import Node, Program, ancestors, symbols_read, with_size_inputs
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.sizes import Symbol, symbols_of
from tensorbackend.program.spec import Spec


class Ahead(NamedTuple):
    """What the host can compute before any of a body has run."""

    positions: list[int]
    """Of nodes."""
    values: set[int]
    symbols: set[Symbol]

    @classmethod
    def at_start(cls, body: Program, numbers: Collection[int]) -> Ahead:
        """Only what it is given: the inputs at those positions, and the sizes."""
        shapes = [extent for value in body._inputs for extent in body._specs[value].shape]
        symbols = {*symbols_of(shapes), *[symbol for _, symbol in body._size_inputs]}
        return cls([], {body._inputs[position] for position in numbers}, symbols)

    @classmethod
    def of(cls, body: Program, numbers: Collection[int]) -> Ahead:
        positions, values, symbols = ahead = cls.at_start(body, numbers)
        for at, node in enumerate(body.nodes):
            has_operands = values.issuperset(node.operands) and is_scalar(node, body._specs)
            if has_operands and symbols_read(node, body._specs) <= symbols:
                positions.append(at)
                values.update(node.results)
                symbols.update(node.new_symbols)
        return ahead

    def nodes_for(self, body: Program, values: Sequence[int], *, with_checks: bool) -> list[Node]:
        """Those of its nodes that give `values`. With the checks come all the sizes."""
        nodes = tuple([body.nodes[at] for at in self.positions])
        sizes = [value for node in nodes if node.binds and with_checks for value in node.results]
        part = replace(body, nodes=nodes, guards=(), _outputs=(*values, *sizes))
        return ancestors(part, optional=() if with_checks else range(len(nodes)))


def first_branch(body: Program, ahead: Ahead) -> int | None:
    """The position of the first branch that the host can decide, and whose arms can take its place."""
    for at, node in enumerate(body.nodes):
        if isinstance(op := node.op, If) and node.operands[0] in ahead.values:
            specs = [body._specs[value] for value in node.results]
            if not node.binds and all([arm._specs[value] for value in arm._outputs] == specs for arm in op.bodies):
                return at
    return None


def with_arm(body: Program, position: int, condition: bool) -> Program:
    """`body` with one arm in the place of the branch there. In canonical form a symbol means the same in both."""
    branch = body.nodes[position]
    assert isinstance(branch.op, If)
    arm, first = branch.op.bodies[not condition], len(body._specs)
    inner = {value: first + value for value in range(len(arm._specs))}
    inner.update(zip(arm._inputs, branch.operands, strict=False))
    outer = {result: inner[value] for result, value in zip(branch.results, arm._outputs, strict=True)}
    nodes = [
        *body.nodes[:position],
        *[node.renamed(inner)._replace(results=tuple(map(inner.__getitem__, node.results))) for node in arm.nodes],
        *[node.renamed(outer) for node in body.nodes[position + 1 :]],
    ]
    # Those about a size from the engine hold only once the arm's own checks have passed.
    known = Ahead.at_start(body, ()).symbols
    guards = dict.fromkeys([*body.guards, *[guard for guard in arm.guards if guard.symbols <= known]])
    outputs = tuple([outer.get(value, value) for value in body._outputs])
    return replace(body, nodes=tuple(nodes), guards=tuple(guards), _specs=body._specs + arm._specs, _outputs=outputs)


def left_to_engine(body: Program, ahead: Ahead, changing: Collection[int], varying: Collection[Symbol]) -> list[Node]:
    """The nodes that are not the host's. Those values and sizes differ from one run to the next.

    A kernel still computes a number that is always the same, since it may be quicker for knowing a constant.
    """
    nodes, positions, given = [], set(ahead.positions), set(changing)
    for at, node in enumerate(body.nodes):
        if at in positions and (
            kind_of(node, body._specs) is Kind.LIBRARY
            or not given.isdisjoint(node.operands)
            or not symbols_read(node, body._specs).isdisjoint(varying)
        ):
            given.update(node.results)
        else:
            nodes.append(node)
    return nodes


def without_idle_savepoints(program: Program) -> Program:
    return replace(
        program, nodes=tuple(with_needed_savepoints(program.nodes, lambda node: fails(node, program._specs)))
    )


def needs(program: Program) -> tuple[set[int], set[Symbol]]:
    """The values and the sizes that it uses and does not make."""
    values = {*program._outputs, *[value for node in program.nodes for value in node.operands]}
    values.difference_update([value for node in program.nodes for value in node.results])
    symbols = set(symbols_of([extent for value in values for extent in program._specs[value].shape]))
    symbols.update(*[symbols_read(node, program._specs) for node in program.nodes])
    return values, symbols.difference([symbol for node in program.nodes for symbol in node.new_symbols])


def taking(program: Program, values: Sequence[int], symbols: Sequence[Symbol]) -> Program:
    """With those inputs, and with only the guards that it can tell."""
    known = {*symbols, *[symbol for node in program.nodes for symbol in node.new_symbols]}
    live = {*values, *[value for node in program.nodes for value in node.results]}
    # The others may have symbols that nothing gives any more.
    specs = [spec if value in live else Spec(spec.dtype) for value, spec in enumerate(program._specs)]
    guards = tuple([guard for guard in program.guards if guard.symbols <= known])
    bare = replace(program, guards=guards, _specs=tuple(specs), _inputs=tuple(values), _size_inputs=())
    return with_size_inputs(bare, symbols)


def is_pure(nodes: Sequence[Node]) -> bool:
    """Whether they may be run on the nonsense that follows a failed check, and then run again."""
    return not any(
        (op.effects and not isinstance(op, Savepoint)) or binds or isinstance(op, ControlFlow) or not is_builtin(op)
        for op, _, _, _, binds in nodes
    )


class _Editor(Editor):
    def test(self, ufunc: str, *operands: int) -> int:
        return self.add(UFUNCS[ufunc], operands, Spec(BOOL))

    def full(self, number: np.generic, like: Spec) -> int:
        value = self.add(Constant(number), (), Spec(number.dtype))
        value = self.add(Reshape((1,) * like.ndim), [value], Spec(number.dtype, (1,) * like.ndim))
        return self.add(Broadcast(like.shape), [value], Spec(number.dtype, like.shape))


def with_checks_noted(program: Program, flag: int) -> tuple[Program, int]:
    """In the place of raising, its checks clear the bool `flag`. Also gives what becomes of that."""
    out = _Editor(program)
    for node in program.nodes:
        op, tests = node.op, list(node.operands)
        if not isinstance(op, Check) or any(out.specs[value].dtype == "uint64" for value in tests):
            out.nodes.append(node)
            continue
        if isinstance(op, CheckIndex):
            least, greatest = (out.add(Cast(INT64), [value], Spec(INT64)) for value in tests)
            low, high = (out.add(SizeValue(end), (), Spec(INT64)) for end in (-op.extent, op.extent))
            tests = [out.test("less_equal", low, least), out.test("less", greatest, high)]
        for test in tests:
            flag = out.test("bitwise_and", flag, test)
    return out.finished(), flag


def with_frames_fused(program: Program) -> Program:
    """A stencil that leaves a frame becomes a choice at each element: one kernel, and not one more for each edge."""
    out = _Editor(program)
    read: dict[int, frozenset[tuple[int, object]]] = {}
    """The slices that each value comes from, as an array and their starts."""
    for node in program.nodes:
        op, slices = node.op, frozenset().union(*[read.get(value, ()) for value in node.operands])
        if isinstance(op, Update):
            (base, new), slices = node.operands, frozenset()
            whole, part = out.specs[base], out.specs[new]
            is_stencil = any(array == base and starts != op.starts for array, starts in read.get(new, ()))
            if is_stencil and margins_of(op, whole.shape, part.shape):
                padded = out.add(op, [out.full(whole.dtype.type(0), whole), new], whole)
                inside = out.add(op, [out.full(np.False_, whole), out.full(np.True_, part)], Spec(BOOL, whole.shape))
                node = node._replace(op=Where(), operands=(inside, padded, base))
        elif isinstance(op, Slice):
            slices |= {(node.operands[0], op.starts)}
        read.update(dict.fromkeys(node.results, slices))
        out.nodes.append(node)
    return program if len(out.nodes) == len(program.nodes) else out.finished()
