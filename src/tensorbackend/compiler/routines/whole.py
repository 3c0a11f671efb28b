"""Makes one routine of a program that is little more than its loops and branches, so that a call is one step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tensorbackend.compiler.kinds import Kind, kind_of
from tensorbackend.compiler.ownership import Once, aliased_results
from tensorbackend.compiler.routines.registers import ON_SIZES, is_tiny
from tensorbackend.ops.views import Copy
from tensorbackend.program.program import Node, Program, ancestors, with_size_inputs
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.respelling import age_of
from tensorbackend.program.sizes import symbols_of
from tensorbackend.program.spec import Spec

_MOST_NODES = 300


def as_one_routine(program: Program, writes: Mapping[int, int]) -> Program:
    """`program` with a `Once` for its only node, or itself if a plan does better with some of its work."""
    if len(program.nodes) > _MOST_NODES or not any(isinstance(node.op, ControlFlow) for node in program.nodes):
        return program
    specs, size_inputs = program._specs, dict(program._size_inputs)
    operands = tuple([value for value in program._inputs + program._constants if value not in size_inputs])
    shapes = [extent for value in operands + program._outputs for extent in specs[value].shape]
    symbols = sorted(symbols_of(shapes).union(size_inputs.values(), *[g.symbols for g in program.guards]), key=age_of)
    nodes = tuple(ancestors(program))
    if any(symbol.from_data for symbol in symbols) or not all(_is_slight(node, specs) for node in nodes):
        return program
    # What is written comes first, so that it is what stays in the input's memory.
    order = sorted(range(len(program._outputs)), key=lambda output: output not in writes.values())
    outputs = tuple([program._outputs[output] for output in order])
    guards = tuple([replace(guard, is_given=True) for guard in program.guards])
    body = with_size_inputs(Program(nodes, guards, specs, operands, outputs), symbols)
    results = tuple(range(len(specs), len(specs) + len(outputs)))
    whole = replace(
        program,
        nodes=(Node(Once((body,), tuple([symbol.size for symbol in symbols])), operands, results),),
        _specs=(*specs, *[specs[value] for value in outputs]),
        _outputs=tuple([results[order.index(output)] for output in range(len(outputs))]),
    )
    is_all_in_place = len(aliased_results(program, writes)) == len(aliased_results(whole, writes)) == len(writes)
    return whole if is_all_in_place else program


def _is_slight(node: Node, specs: tuple[Spec, ...]) -> bool:
    kind = kind_of(node, specs)
    if kind is Kind.LIBRARY:
        return isinstance(node.op, (ControlFlow, Copy, *ON_SIZES))
    if kind in (Kind.UPDATE, Kind.SCATTER, Kind.GATHER):
        return is_tiny(specs[node.operands[1]].shape)
    return kind in (Kind.VIEW, Kind.SOURCE) or all(is_tiny(specs[value].shape) for value in node.operands)
