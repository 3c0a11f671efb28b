"""From a tidy loop or branch to the plan of a routine."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from tensorbackend.compiler.kinds import Kind, kind_of
from tensorbackend.compiler.places import Layout, fresh
from tensorbackend.compiler.routines import exchange
from tensorbackend.compiler.routines.bodies import write_body
from tensorbackend.compiler.routines.handover import Lent, Target, Variables
from tensorbackend.compiler.routines.plan import FIRST_SIZE, Parcel, RoutinePlan
from tensorbackend.compiler.routines.registers import is_tiny
from tensorbackend.compiler.routines.sizes import Sizes
from tensorbackend.compiler.routines.writer import Writer
from tensorbackend.kernels.routine import Exit, Routine, walk
from tensorbackend.ops.checks import CheckSizes
from tensorbackend.ops.control import Loop
from tensorbackend.program.guards import Guards
from tensorbackend.program.program import Program, bodies_of
from tensorbackend.program.sizes import Extent, Symbol, symbols_of


def plan_routine(
    program: Program,
    layouts: Sequence[Layout],
    donated: Collection[int],
    kept: Mapping[int, int],
    can_sample: Callable[[str], bool],
) -> RoutinePlan:
    """`program` is as `tidied` gives it. `kept` maps outputs to the inputs that must hold them, by position."""
    specs = [program._specs[value] for value in program._inputs[: len(layouts)]]
    symbols = [symbol for _, symbol in program._size_inputs]
    given = []
    for position, (layout, spec) in enumerate(zip(layouts, specs, strict=True)):
        symbols += layout.stride_symbols(position, spec.ndim).values()
        if position in donated and layout == Layout() and not is_tiny(spec.shape):
            given.append(Lent(1 + position, "own"))
        else:
            access = "edit" if position in kept.values() else "read"
            given.append(Lent.at(1 + position, access, layout.place(position, spec, False)))  # type: ignore[arg-type]
    writer = Writer(len(layouts), FIRST_SIZE + len(symbols), can_sample)
    sizes = Sizes(writer)
    for word, symbol in enumerate(symbols, FIRST_SIZE):
        sizes.bind(symbol, exchange.get_word(writer, word))

    results = [program._specs[value] for value in program._outputs]
    targets: list[Target] = []
    for position, spec in enumerate(results):
        if position in kept:
            targets.append(given[kept[position]])
        elif is_tiny(spec.shape):
            targets.append(Variables.new(writer, spec))
        else:
            targets.append(Lent(writer.take_cell(None), "own"))
    write_body(writer, sizes, program, given, targets)

    outputs: list[Parcel | None] = []
    for position, (spec, target) in enumerate(zip(results, targets, strict=True)):
        if isinstance(target, Variables):
            outputs.append(exchange.by_value(writer, spec, target.get(writer)))
        else:
            place = fresh(spec.dtype, spec.shape)
            outputs.append(None if position in kept else exchange.by_reference(writer, sizes, target.memory, place))
    body = tuple(writer.statements)
    has_savepoints = any(isinstance(statement, Exit) for statement in walk(body))
    routine = Routine(
        body, tuple(writer.variables), tuple(writer.memories), len(layouts), writer.frame_words, has_savepoints
    )
    return RoutinePlan(routine, tuple(symbols), tuple(writer.requests), tuple(outputs), tuple(writer.lines))


def specialisable(program: Program) -> set[frozenset[Symbol]]:
    """Sets of the sizes of the call that, if they were short constants, would make some array work much cheaper."""
    found = set(_worked_on(program))
    # A new number of turns should never need new code.
    lengths = symbols_of(_outermost_lengths(program))
    return {each for each in found if each and each.isdisjoint(lengths) and not any(s.from_data for s in each)}


def has_dead_code(program: Program) -> bool:
    """Whether a check or a guard in it must fail. What follows may then read past an array's end."""
    checks = [node.op.relation for node in program.nodes if isinstance(node.op, CheckSizes)]
    if any(Guards()._prove(relation) is False for relation in [*checks, *[guard.relation for guard in program.guards]]):
        return True
    return any(has_dead_code(body) for node in program.nodes for body in bodies_of(node.op))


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
