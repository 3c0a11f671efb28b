"""A loop or a branch as canonical programs: one for any sizes, and others in which short lengths are constants."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from tensorbackend.compiler.canonical import canonicalised, given_symbols
from tensorbackend.compiler.kinds import SHORT, Kind, kind_of
from tensorbackend.compiler.routines.plan import LONGEST
from tensorbackend.ops.checks import CheckSizes
from tensorbackend.ops.control import Loop
from tensorbackend.program.guards import Guards
from tensorbackend.program.program import Node, Program, bodies_of
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.sizes import Extent, Symbol, symbols_of
from tensorbackend.program.spec import Spec

Fixed = frozenset[tuple[Symbol, int]]
"""The sizes that a version takes as constants."""


def detached(node: Node) -> Node:
    """An equal loop or branch, for what is kept as long as the bodies of `node` live, and so must not hold them."""
    assert isinstance(node.op, ControlFlow)
    return node._replace(op=replace(node.op, bodies=tuple(map(replace, node.op.bodies))))


class Versions:
    def __init__(self, node: Node, specs: Sequence[Spec], unused: Collection[int]) -> None:
        self._node, self._specs, self._unused = detached(node), specs, unused
        self.symbols = given_symbols(node, specs)
        """The sizes of a call, in the order in which each version takes them."""

    @cached_property
    def general(self) -> Program:
        return canonicalised(self._node, self._specs, self._unused, {})

    @cached_property
    def _specialisable(self) -> list[list[Symbol]]:
        outside = dict(zip([symbol for _, symbol in self.general._size_inputs], self.symbols, strict=True))
        return [[outside[symbol] for symbol in symbols] for symbols in _specialisable(self.general)]

    def too_large(self, sizes: Mapping[Symbol, int]) -> list[int]:
        """The sizes of a call that no version can take."""
        return [
            sizes[symbol]
            for symbol in self.symbols
            if not (-(2**63) <= sizes[symbol] < 2**63 if symbol.signed else 0 <= sizes[symbol] <= LONGEST)
        ]

    def to_fix(self, sizes: Mapping[Symbol, int]) -> Fixed:
        short = [s for each in self._specialisable if all(1 <= sizes[s] <= SHORT for s in each) for s in each]
        return frozenset([(symbol, sizes[symbol]) for symbol in short])

    def program(self, fixed: Fixed) -> Program:
        program = canonicalised(self._node, self._specs, self._unused, dict(fixed)) if fixed else self.general
        return self.general if fixed and _has_dead_code(program) else program


def _specialisable(program: Program) -> set[frozenset[Symbol]]:
    """Sets of the sizes of the call that, if they were short constants, would make some array work much cheaper."""
    found = set(_worked_on(program))
    # A new number of turns should never need new code.
    lengths = symbols_of(_outermost_lengths(program))
    return {each for each in found if each and each.isdisjoint(lengths) and not any(s.from_data for s in each)}


def _has_dead_code(program: Program) -> bool:
    """Whether a check or a guard in it must fail. What follows may then read past an array's end."""
    checks = [node.op.relation for node in program.nodes if isinstance(node.op, CheckSizes)]
    if any(Guards()._prove(relation) is False for relation in [*checks, *[guard.relation for guard in program.guards]]):
        return True
    return any(_has_dead_code(body) for node in program.nodes for body in bodies_of(node.op))


def _outermost_lengths(program: Program) -> Iterator[Extent]:
    for node in program.nodes:
        if isinstance(node.op, Loop):
            yield node.op.length or 0
        else:
            yield from (length for body in bodies_of(node.op) for length in _outermost_lengths(body))


def _worked_on(program: Program) -> Iterator[frozenset[Symbol]]:
    specs = program._specs
    for node in program.nodes:
        for body in bodies_of(node.op):
            yield from _worked_on(body)
        kind = kind_of(node, specs)
        if kind not in (Kind.VIEW, Kind.SOURCE, Kind.LIBRARY):
            operands = node.operands[kind in (Kind.UPDATE, Kind.SCATTER, Kind.GATHER) :]
            values = operands + (node.results if kind is Kind.GATHER else ())
            yield symbols_of([extent for value in values for extent in specs[value].shape])
            # Such as the 3 of many positions, which kernels then write out.
            yield from (symbols_of(specs[value].shape[-1:]) for value in values if specs[value].ndim > 1)
