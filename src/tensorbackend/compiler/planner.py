"""From a program to a plan."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from types import MappingProxyType

from tensorbackend.compiler.assignments import with_stores
from tensorbackend.compiler.facts import Facts
from tensorbackend.compiler.fusion import fuse
from tensorbackend.compiler.numbers import with_host_ops
from tensorbackend.compiler.ordering import ordered
from tensorbackend.compiler.ownership import aliased_results
from tensorbackend.compiler.placement import Placer
from tensorbackend.compiler.places import LAZY_ZERO_BYTES, Buffer, Layout, Place
from tensorbackend.compiler.plan import LibraryStep, Plan, Run, Scratch, Stage, Step, buffers_of
from tensorbackend.compiler.savepoints import with_releases
from tensorbackend.compiler.sharing import share_kernels
from tensorbackend.compiler.simplify import simplify
from tensorbackend.compiler.tiny import stacks_in
from tensorbackend.program.guards import Guard, Guards
from tensorbackend.program.program import Program
from tensorbackend.program.sizes import Relation, Symbol, product

_ZEROS_PER_RUN = 2


def make_plan(
    program: Program,
    layouts: Sequence[Layout] | None = None,
    writes: Mapping[int, int] = MappingProxyType({}),
    by_value: Collection[int] = (),
    fixed: Mapping[Symbol, int] = MappingProxyType({}),
    donated: Collection[int] = (),
    numbers: Collection[int] | None = None,
) -> Plan:
    """The plan for inputs (and then constants) of these layouts, at any sizes but the `fixed` ones.

    It may overwrite the `donated` inputs, and give them as outputs. Unless `numbers` is None, the host computes the
    single numbers that it needs, and gives those among the outputs at these positions that it can.
    """
    aliased = aliased_results(program, writes)
    equalities = [Guard(Relation(symbol.size, "==", value)) for symbol, value in fixed.items()]
    known = Guards._knowing([*program.guards, *equalities])
    program, on_host = simplify(program, known), set[int]()
    if numbers is not None:
        program, on_host = with_host_ops(program, by_value, numbers)
    program = with_releases(program)
    inputs = {
        value: (layouts[position] if layouts else Layout()).place(position, program._specs[value], position in by_value)
        for position, value in enumerate(program._inputs + program._constants)
    }
    program, stored = with_stores(program, writes, known, list(inputs.values()))
    program = ordered(program, failures_first=bool(writes))
    facts = Facts(program, inputs)
    fused = fuse(program, facts, known)
    placer = Placer(program, facts, known, fused.steps, inputs)
    for position in donated:
        placer.own(inputs[program._inputs[position]], is_movable=True)
    placer.aliased, placer.on_host, placer.numbers = aliased, on_host, numbers or ()
    outputs = placer.place_with_writes(writes, stored)
    schedule = _schedule(share_kernels(placer.steps), outputs, placer.storer.undo)
    buffers = [place.buffer for place in inputs.values()] + [b for step in placer.steps for b in buffers_of(step)]
    slots = {buffer: slot for slot, buffer in enumerate(dict.fromkeys(buffers))}
    return Plan(
        tuple(inputs.values()),
        *schedule,
        outputs,
        slots,
        program.guards,
        program._specs,
        fused.specialisable,
        stacks_in(program),
    )


def _may_stay_untouched(buffer: Buffer) -> bool:
    count = product(buffer.shape)
    return buffer.starts_zero and not (isinstance(count, int) and count * buffer.dtype.itemsize < LAZY_ZERO_BYTES)


def _stages(steps: list[Step], first: Mapping[Buffer, int]) -> Iterator[list[Step]]:
    """A library call stands alone. Zeros share no memory, so a run takes only a few, lest all be alive at once."""
    clears = {index for buffer, index in first.items() if _may_stay_untouched(buffer)}
    run: list[Step] = []
    count = 0
    for index, step in enumerate(steps):
        if run and (isinstance(step, LibraryStep) or (index in clears and count == _ZEROS_PER_RUN)):
            yield run
            run, count = [], 0
        if isinstance(step, LibraryStep):
            yield [step]
        else:
            run.append(step)
            count += index in clears
    yield from [run] if run else []


def _schedule(
    steps: list[Step], outputs: Sequence[Place], undo: Mapping[int, LibraryStep]
) -> tuple[tuple[Stage, ...], tuple[tuple[Buffer, ...], ...], tuple[tuple[LibraryStep, ...], ...]]:
    """Gather steps into stages, and find when each buffer is made and when it dies."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for index, step in enumerate(steps):
        for buffer in buffers_of(step):
            first.setdefault(buffer, index if buffer.origin in ("plan", "library") else -1)
            last[buffer] = index
    last.update({place.buffer: len(steps) for place in [*outputs, *(p for s in undo.values() for p in s.operands)]})
    stages: list[Stage] = []
    released, undoing = [], []
    start = 0
    for members in _stages(steps, first):
        stop = start + len(members)
        used = dict.fromkeys(buffer for step in members for buffer in buffers_of(step))
        if isinstance(members[0], LibraryStep):
            stages.append(members[0])
            released.append(tuple([buffer for buffer in used if last[buffer] < stop]))
        else:
            given = tuple([buffer for buffer in used if first[buffer] < start])
            new = [Scratch(b, first[b] - start, last[b] - start) for b in used if first[b] >= start]
            made = tuple([life for life in new if life.last >= len(members) or _may_stay_untouched(life.buffer)])
            scratch = tuple([life for life in new if life.last < len(members) and not _may_stay_untouched(life.buffer)])
            stages.append(Run(tuple([s for s in members if not isinstance(s, LibraryStep)]), given, made, scratch))
            released.append(
                tuple([buffer for buffer in (*given, *[life.buffer for life in made]) if last[buffer] < stop])
            )
        undoing.append(tuple([undo[index] for index in reversed(range(start, stop)) if index in undo]))
        start = stop
    return tuple(stages), tuple(released), tuple(undoing)
