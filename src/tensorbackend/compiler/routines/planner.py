"""From a canonical loop or branch to the plan of a routine."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from tensorbackend.compiler.places import Layout, fresh
from tensorbackend.compiler.routines import exchange
from tensorbackend.compiler.routines.bodies import write_body
from tensorbackend.compiler.routines.handover import Lent, Target, Variables
from tensorbackend.compiler.routines.plan import FIRST_SIZE, FrameArray, RoutinePlan
from tensorbackend.compiler.routines.registers import is_tiny
from tensorbackend.compiler.routines.sizes import Sizes
from tensorbackend.compiler.routines.writer import Writer
from tensorbackend.kernels.routine import Exit, Routine, walk
from tensorbackend.program.program import Program


def plan_routine(
    program: Program,
    layouts: Sequence[Layout],
    donated: Collection[int],
    kept: Mapping[int, int],
    can_sample: Callable[[str], bool],
) -> RoutinePlan:
    """`program` is as `canonicalised` gives it. `kept` maps outputs to the inputs that must hold them, by position."""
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

    outputs: list[FrameArray | None] = []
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
