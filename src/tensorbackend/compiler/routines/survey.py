"""What the turns of a canonical loop consist of, from which a backend with a device chooses where to run it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tensorbackend.compiler.kinds import Kind, kind_of
from tensorbackend.compiler.ownership import Extend
from tensorbackend.compiler.routines.independence import turns_are_independent
from tensorbackend.compiler.routines.overwritten import overwritten
from tensorbackend.compiler.routines.registers import ON_SIZES, is_sequential, is_tiny
from tensorbackend.ops.control import Callback, Loop, Savepoint
from tensorbackend.ops.random import Draw
from tensorbackend.ops.sorting import SearchSorted
from tensorbackend.ops.views import Copy
from tensorbackend.program.op import is_builtin
from tensorbackend.program.program import Node, Program, bodies_of
from tensorbackend.program.sizes import Extent, Ranges, Shape, Symbol, interval


@dataclass
class Survey:
    arrays: list[Shape] = field(default_factory=list)
    """The shapes of the work on arrays that are too large for registers."""
    lengths: list[Extent | None] = field(default_factory=list)
    """Of all the loops."""
    parallel: list[Shape] = field(default_factory=list)
    """The lengths of each nest of loops whose turns are independent."""
    is_parallel: bool = False
    """The outermost loop is the first of those."""
    calls_python: bool = False
    has_extensions: bool = False


def surveyed(program: Program) -> Survey:
    survey = Survey()
    for node in program.nodes:
        _visit(survey, node, program, ())
    return survey


def _visit(survey: Survey, node: Node, program: Program, nest: Shape) -> None:
    op, specs = node.op, program._specs
    shapes = [specs[value].shape for value in _worked_on(node, program)]
    if isinstance(op, Loop):
        survey.lengths.append(op.length)
        shapes += [specs[value].shape[1:] for value in node.results[op.carries :]]
        is_parallel = turns_are_independent(node, specs, overwritten(op).carries)
        nest = (*nest, op.length) if is_parallel and op.length is not None else ()
        survey.parallel += [nest] if nest else []
        survey.is_parallel |= is_parallel and len(survey.lengths) == 1
    elif kind_of(node, specs) is Kind.LIBRARY and not bodies_of(op):
        survey.calls_python |= not (isinstance(op, (*ON_SIZES, Copy, Extend, Savepoint)) or is_sequential(node, specs))
        survey.has_extensions |= not (is_builtin(op) or isinstance(op, (*ON_SIZES, Extend, Callback, Draw)))
    survey.arrays += [shape for shape in shapes if not is_tiny(shape)]
    for body in bodies_of(op):
        for inner in body.nodes:
            _visit(survey, inner, body, nest)


def _worked_on(node: Node, program: Program) -> tuple[int, ...]:
    """The values of which it visits every element."""
    op, kind = node.op, kind_of(node, program._specs)
    if kind in (Kind.VIEW, Kind.SOURCE) or bodies_of(op) or isinstance(op, Extend | Savepoint | Callback):
        return ()
    if kind in (Kind.UPDATE, Kind.SCATTER):
        return node.operands[1:]
    return node.operands[kind is Kind.GATHER or isinstance(op, SearchSorted) :] + node.results


def at_most(extent: Extent, sizes: Mapping[Symbol, int], otherwise: int) -> int:
    """The most that it can be during a call with these sizes. If the data leave that open, `otherwise`."""
    ranges: Ranges = {}
    for symbol in _bounds_first(extent):
        if symbol in sizes:
            ranges[symbol] = sizes[symbol], sizes[symbol]
        elif symbol.bound is not None and not symbol.signed:
            ranges[symbol] = 0, max(interval(symbol.bound, dict(ranges))[1], 0)
    most = interval(extent, dict(ranges))[1]
    return max(int(most), 0) if most < float("inf") else otherwise


def _bounds_first(extent: Extent | None) -> Iterator[Symbol]:
    for symbol in getattr(extent, "symbols", ()):
        yield from _bounds_first(symbol.bound)
        yield symbol


def only_held(program: Program) -> set[int]:
    """The positions of the inputs that nothing but savepoints takes."""
    used = set(program._outputs)
    for node in program.nodes:
        if bodies := bodies_of(node.op):
            first = node.op.carries + node.op.sliced if isinstance(node.op, Loop) else 1
            held = set.intersection(*map(only_held, bodies))
            used.update([value for at, value in enumerate(node.operands) if at < first or at not in held])
        elif not isinstance(node.op, Savepoint):
            used.update(node.operands)
    return {position for position, value in enumerate(program._inputs) if value not in used}
