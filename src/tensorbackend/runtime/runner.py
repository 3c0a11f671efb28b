"""Turns a plan and some sizes into a function from inputs to outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from operator import methodcaller
from typing import Any, NamedTuple, TypeVar

from tensorbackend.compiler.ownership import Once
from tensorbackend.compiler.places import Place
from tensorbackend.compiler.plan import LibraryStep, Plan, Run, Stage
from tensorbackend.errors import NativeCodeError
from tensorbackend.kernels.launch import Launch, Product
from tensorbackend.ops.checks import CheckSizes
from tensorbackend.program.guards import Guard
from tensorbackend.program.regions import Interrupted
from tensorbackend.program.sizes import Extent, Symbol, symbols_of
from tensorbackend.program.source import Source, as_tuple
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.engine import QueueingEngine
from tensorbackend.runtime.fallback import after_effect
from tensorbackend.runtime.interpreter import late_checks
from tensorbackend.runtime.journal import Journal
from tensorbackend.runtime.launches import Allocation, extents_of, launcher, shape_checker, sliding
from tensorbackend.runtime.leases import Nester
from tensorbackend.runtime.stages import Action, Binder, Slots

Prepared = Callable[..., tuple[Any, ...]]
T = TypeVar("T")

_DATA_SIZES_KEPT = 32


class Runner:
    """A plan, with what can be worked out before any size is known."""

    def __init__(self, plan: Plan, guards: Sequence[Guard], varying: Sequence[Symbol] = ()) -> None:
        """The last inputs of each call are the values of `varying`, which are as late as sizes from the data."""
        self.plan, self._varying = plan, varying
        self._checks = late_checks(guards, [s.node if isinstance(s, LibraryStep) else None for s in plan.stages])
        ops = [stage.node.op if isinstance(stage, LibraryStep) else None for stage in plan.stages]
        self._fence = next((at for at, op in enumerate(ops) if isinstance(op, CheckSizes)), len(ops))
        """Until the stage at this position has run, the sizes of later ones may be nonsense."""
        # Even of what is never stored: NumPy would refuse it, and a loop over it would never end.
        specs = set(plan.specs if self._fence == len(ops) else ())
        self._check_shapes = shape_checker(s for s in specs if symbols_of(s.shape) and not self._late_in(s.shape))
        self._launchers = {id(stage): launcher(stage) for stage in plan.stages if isinstance(stage, Run)}
        has_late = varying or any(isinstance(stage, LibraryStep) and stage.node.binds for stage in plan.stages)
        self._late = [self._late_in(_binding_extents(plan, stage)) if has_late else () for stage in plan.stages]
        self._sliding = {
            id(stage): sliding(stage, late)
            for stage, late in zip(plan.stages, self._late, strict=True)
            if late and isinstance(stage, Run)
        }
        self._undo = [_Undo.by_input(plan, steps) for steps in plan.undo]
        self._numbering = None if any(self._late) else _numbering(plan)
        is_one_routine = len(ops) == 1 and isinstance(ops[0], Once)
        self._only_routine = plan.stages[0] if is_one_routine and isinstance(plan.stages[0], LibraryStep) else None

    def _late_in(self, extents: Iterable[Extent]) -> tuple[Symbol, ...]:
        return tuple([symbol for symbol in symbols_of(extents) if symbol.from_data or symbol in self._varying])

    @property
    def is_only_runs(self) -> bool:
        """Whether a call is no more than its `launches`, and its outputs are buffers of those as they are."""
        plan = self.plan
        return len(self._launchers) == len(plan.stages) and all(map(plan.is_array, plan.outputs))

    def launches(self, sizes: dict[Symbol, int]) -> list[tuple[list[Allocation], list[Launch | Product]]]:
        return [launches(sizes) for launches in self._launchers.values()]

    def prepare(
        self, context: Context, sizes: dict[Symbol, int], on_build: Callable[[], None], nester: Nester
    ) -> Prepared:
        self._check_shapes(sizes)
        if self._varying:
            sizes = {symbol: size for symbol, size in sizes.items() if symbol not in self._varying}
        binder = Binder(self.plan, self._launchers, context, sizes, on_build, nester)
        if self._only_routine is not None:
            return self._one_routine(binder, self._only_routine)
        return self._staged(binder) if self._numbering is None else self._direct(binder, self._numbering)

    def _direct(self, binder: Binder, numbering: _Numbering) -> Prepared:
        enter, allocations = binder.ready_run(numbering.run)
        make = _straight_line(len(self.plan.inputs), numbering.given, numbering.outputs, len(allocations))
        return make(enter, *[item for allocation in allocations for item in allocation])

    def _one_routine(self, binder: Binder, step: LibraryStep) -> Prepared:
        """Its operands are inputs, and its results the outputs."""
        plan, sizes, routine = self.plan, binder.sizes, binder.nester(step.node, self.plan.specs, step.lease)
        operands = [plan.slots[place.buffer] for place in step.operands]
        positions = {buffer: position for position, buffer in enumerate(step.results)}
        positions |= {step.operands[operand].buffer: result for result, operand in step.lease.kept}
        outputs = [positions[place.buffer] for place in plan.outputs]
        return _reordering(len(plan.inputs), tuple(operands), tuple(outputs))(routine, sizes)

    def _staged(self, binder: Binder) -> Prepared:
        plan, known, varying = self.plan, binder.sizes, self._varying
        stages: list[tuple[Any, ...]] = []
        has_acted = False
        for stage, late, check, released, undo in zip(
            plan.stages, self._late, self._checks, plan.released, self._undo, strict=True
        ):
            action = self._action(binder, stage, late, is_fenced=len(stages) > self._fence)
            if has_acted:
                action = partial(_after_effect, action)
            has_acted |= isinstance(stage, LibraryStep) and bool(stage.node.op.effects)
            stages.append((action, undo, check, [plan.slots[buffer] for buffer in released]))
        outputs = [_output(binder, place, self._late_in(place.shape)) for place in plan.outputs]
        blanks = [None] * (len(plan.slots) - len(plan.inputs) + 2)

        def call(*inputs: Any) -> tuple[Any, ...]:
            slots, sizes = [*inputs, *blanks], dict(known)
            if varying:
                sizes.update(zip(varying, inputs[-len(varying) :], strict=True))
            journal = Journal(binder.context._xp)
            try:
                for action, undo, check, released in stages:
                    action(slots, sizes)
                    for each in undo:
                        each.note(journal, binder, slots, sizes)
                    if check is not None:
                        check(sizes)
                    for slot in released:
                        slots[slot] = None
            except BaseException as error:
                journal.undo()
                holding = slots[-1] or (None if isinstance(error, Exception) else slots[-2])
                if holding is not None and not isinstance(error, Interrupted):
                    raise Interrupted(*holding) from error
                raise
            return tuple([get(slots, sizes) for get in outputs])

        return call

    def _action(self, binder: Binder, stage: Stage, late: tuple[Symbol, ...], *, is_fenced: bool) -> Action:
        if not (late or is_fenced):
            return binder.action(stage)
        bind: Callable[[Binder], Action] = methodcaller("action", stage)
        if (run := self._sliding.get(id(stage))) and isinstance(binder.engine, QueueingEngine):
            bind, late = methodcaller("sliding_action", run), ()
        action = _once_known(binder, late, bind)
        return lambda slots, sizes: action(sizes)(slots, sizes)


class _Undo(NamedTuple):
    """The steps that take back what a stage stored in one input, that input's slot, and the slots that they read."""

    steps: list[LibraryStep]
    target: int
    saved: set[int]

    @classmethod
    def by_input(cls, plan: Plan, steps: Sequence[LibraryStep]) -> list[_Undo]:
        found: dict[int, _Undo] = {}
        for step in steps:
            target, *saved = [plan.slots[place.buffer] for place in step.operands]
            undo = found.setdefault(target, cls([], target, set()))
            undo.steps.append(step)
            undo.saved.update(saved)
        return list(found.values())

    def note(self, journal: Journal, binder: Binder, slots: Slots, sizes: dict[Symbol, int]) -> None:
        """Hand what the stage saved over to the journal."""
        saved = {slot: slots[slot] for slot in self.saved}
        for slot in saved:
            slots[slot] = None

        def restore(array: Any) -> None:
            late = binder.knowing(sizes)
            own = [array if slot == self.target else saved.get(slot) for slot in range(len(slots))]
            for step in self.steps:
                late.action(step)(own, sizes)

        journal.add(slots[self.target], restore, sum([x.nbytes for x in saved.values()]))


class _Numbering(NamedTuple):
    """The arrays that a plan's only run is given, and those that the plan returns. The inputs are numbered first."""

    run: Run
    given: tuple[int, ...]
    outputs: tuple[int, ...]


def _numbering(plan: Plan) -> _Numbering | None:
    """None unless the plan is one run, whose outputs are whole arrays."""
    if len(plan.stages) != 1 or not isinstance(run := plan.stages[0], Run) or not all(map(plan.is_array, plan.outputs)):
        return None
    made = {life.buffer: len(plan.inputs) + number for number, life in enumerate(run.made)}
    outputs = tuple([made.get(place.buffer, plan.slots[place.buffer]) for place in plan.outputs])
    return _Numbering(run, tuple([plan.slots[buffer] for buffer in run.given]), outputs)


@lru_cache(maxsize=512)
def _straight_line(
    inputs: int, given: tuple[int, ...], outputs: tuple[int, ...], allocations: int
) -> Callable[..., Prepared]:
    """Makes calls that allocate, enter the engine and return, with no loop. Arrays are numbered, the inputs first."""

    new = range(inputs, inputs + allocations)
    source = Source()
    source.lines += [
        f"def call{_arrays(range(inputs))}:",
        *[f"    a{number} = allocate{number}(shape{number}, dtype{number})" for number in new],
        f"    enter{_arrays([*given, *new])}",
        f"    return {_arrays(outputs)}",
    ]
    return source.function(["enter", *[f"allocate{n}, shape{n}, dtype{n}" for n in new]], "call")


@lru_cache(maxsize=512)
def _reordering(inputs: int, operands: tuple[int, ...], outputs: tuple[int, ...]) -> Callable[..., Prepared]:
    """Makes calls that pass some of their inputs to a routine, and return its results in some order."""
    source = Source()
    source.lines += [
        f"def call{_arrays(range(inputs))}:",
        f"    results = routine({_arrays(operands)}, sizes)",
        f"    return {as_tuple([f'results[{position}]' for position in outputs])}",
    ]
    return source.function(["routine", "sizes"], "call")


def _arrays(numbers: Iterable[int]) -> str:
    return as_tuple([f"a{number}" for number in numbers])


def _once_known(
    binder: Binder, symbols: tuple[Symbol, ...], bind: Callable[[Binder], T]
) -> Callable[[dict[Symbol, int]], T]:
    """Puts `bind` off until the data have given `symbols` their values, and remembers it for the latest of those."""

    @lru_cache(maxsize=_DATA_SIZES_KEPT)
    def bound(*values: int) -> T:
        return bind(binder.knowing(binder.sizes | dict(zip(symbols, values, strict=True))))

    return lambda sizes: bound(*[sizes[symbol] for symbol in symbols])


def _after_effect(action: Action, slots: Slots, sizes: dict[Symbol, int]) -> None:
    try:
        action(slots, sizes)
    except NativeCodeError as error:
        raise after_effect(error) from error


def _output(binder: Binder, place: Place, late: tuple[Symbol, ...]) -> Callable[[Slots, dict[Symbol, int]], Any]:
    if binder.plan.is_array(place):
        slot = binder.plan.slots[place.buffer]
        return lambda slots, sizes: slots[slot]
    getter = _once_known(binder, late, lambda binder: binder.getter(place))
    return lambda slots, sizes: getter(sizes)(slots)


def _binding_extents(plan: Plan, stage: Stage) -> list[Extent]:
    """Those that a stage cannot be bound without. A call finds those of its op when it is made."""
    if isinstance(stage, Run):
        return extents_of(stage)
    views = [place for place in stage.operands if not plan.is_array(place)]
    return [extent for place in views for extent in (place.offset, *place.shape, *place.strides)]
