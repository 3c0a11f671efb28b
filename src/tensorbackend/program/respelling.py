"""Makes a program of a part of a trace, such as a loop's body. Sizes from the rest of the trace become its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorbackend.program.payload import map_sizes
from tensorbackend.program.program import Node, Program, symbols_read
from tensorbackend.program.sizes import Extent, Symbol, substitute, symbols_of
from tensorbackend.program.spec import Spec


def age_of(symbol: Symbol) -> tuple[int, str]:
    """Sorts the names of one kind as they were made: k9 before k10."""
    return len(symbol.name), symbol.name


def free_symbols(program: Program) -> set[Symbol]:
    """Those that it uses and no node of its own gives."""
    found = set(symbols_of(extent for value in program._inputs for extent in program._specs[value].shape))
    found.update(*[symbols_read(node, program._specs) for node in program.nodes])
    found.update(*[guard.symbols for guard in program.guards])
    return found.difference([symbol for node in program.nodes for symbol in node.new_symbols])


def respelled(program: Program, spelled: dict[Symbol, Extent], size_inputs: Sequence[Symbol]) -> Program:
    """`program` with the sizes of the outside replaced, and new inputs for `size_inputs`. Unused values go."""
    spelled = dict(spelled)

    def extent(old: Extent) -> Extent:
        return substitute(old, spelled)

    numbers: dict[int, int] = {}
    specs: list[Spec] = []

    def define(values: Sequence[int]) -> tuple[int, ...]:
        for value in values:
            numbers[value] = len(specs)
            specs.append(Spec(program._specs[value].dtype, map(extent, program._specs[value].shape)))
        return tuple([numbers[value] for value in values])

    inputs = define(program._inputs)
    constants = define(program._constants)
    sizes = tuple(enumerate(size_inputs, len(specs)))
    specs += [Spec("int64")] * len(sizes)
    nodes = []
    for node in program.nodes:
        # A derivative may have had a `Position` give a symbol that another op made.
        binds = [(s._replace(bound=node.op._size_bound) if axis is None else s, i, axis) for s, i, axis in node.binds]
        binds = [(s._replace(bound=None if s.bound is None else extent(s.bound)), i, axis) for s, i, axis in binds]
        spelled.update({old[0]: new[0].size for old, new in zip(node.binds, binds, strict=True)})
        operands = tuple([numbers[value] for value in node.operands])
        nodes.append(Node(map_sizes(node.op, extent), operands, define(node.results), node.site, tuple(binds)))
    guards = [replace(guard, relation=guard.relation.map(extent)) for guard in program.guards]
    return Program(
        tuple(nodes),
        tuple([guard for guard in guards if guard.relation.verdict({}) is not True]),
        tuple(specs),
        inputs + tuple([value for value, _ in sizes]),
        tuple([numbers[value] for value in program._outputs]),
        constants,
        tuple([(numbers[value], symbol) for value, symbol in program._size_inputs]) + sizes,
        {numbers[value]: array for value, array in program._bindings.items() if value in numbers},
    )
