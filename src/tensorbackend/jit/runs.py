"""A segment's program, with a prepared run for each set of sizes seen lately."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorbackend.compiler.numbers import host_values
from tensorbackend.compiler.stores import write_changes
from tensorbackend.errors import GuardError, NativeCodeError, UnsupportedError
from tensorbackend.frontend.leaves import Leaf, repeats_elements
from tensorbackend.frontend.watch import Miss
from tensorbackend.jit import costs
from tensorbackend.jit.costs import CompilePolicy
from tensorbackend.jit.flight import Plainly, in_own_words
from tensorbackend.jit.inputs import on_current_device
from tensorbackend.jit.overlap import shares_memory
from tensorbackend.ops.checks import is_decision
from tensorbackend.ops.transfer import Side
from tensorbackend.ops.views import copy_of
from tensorbackend.program.program import Program
from tensorbackend.program.sizes import Symbol
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.caches import keep
from tensorbackend.runtime.context import Context, choose_context
from tensorbackend.runtime.executable import Executable
from tensorbackend.runtime.fallback import warn_of
from tensorbackend.runtime.split import SplitExecutable
from tensorbackend.tracing.storage import layout_of

if TYPE_CHECKING:
    from tensorbackend.jit.segment import Settings

_MOST_RUNS = 512
NOT_YET = Plainly(is_fallback=False)


class Placing(NamedTuple):
    """For a trace that has kept the host's arrays apart from those of a backend with devices."""

    backend: Backend
    outputs: Sequence[Side]
    needs_current_device: bool


class _Placement(NamedTuple):
    """Where calls run whose arrays differ only in their sizes."""

    context: Context
    moving: list[int]
    """The positions of the inputs that must be copied there."""
    constants: list[Any]
    is_plain: bool
    """Plain Python would run there too."""
    device: Context | None = None
    """If some of the work is to be done there, and only the rest on `context`."""


class Runs:
    def __init__(
        self,
        program: Program,
        leaves: list[Leaf],
        examples: list[Any],
        writes: dict[Leaf, int],
        names: dict[str, str],
        settings: Settings,
        *,
        is_kept: bool,
        is_whole: bool,
        uses_own_functions: bool,
        placing: Placing | None,
    ) -> None:
        self.program, self._leaves, self._names = program, leaves, names
        self.fed = [leaf for leaf in leaves if leaf.number >= 0]
        self.prepared: dict[Any, Any] = {}
        self.served = self._paid = 0
        self._is_new = True
        self._types = {i: (x.dtype, x.ndim) for i, x in enumerate(examples) if leaves[i].kind == "array"}
        self._written = set(writes)
        self._writes = {self.fed.index(leaf): output for leaf, output in writes.items()}
        by_value = [position for position, leaf in enumerate(self.fed) if leaf.kind == "number"]
        self._executable = Executable(program, self._writes, by_value)
        self._placing = placing
        self._split: SplitExecutable | None = None
        self._on_device: list[int] = []
        """The positions of the inputs there that it uses. What it only downloads may be on any device."""
        if placing is not None:
            self._plan_sides(placing, [x for leaf, x in zip(leaves, examples, strict=True) if leaf.number >= 0])
        self.follows_current_device = placing is not None and (placing.needs_current_device or not self._on_device)
        self._backend, self._on_build = settings.backend, settings.report.built
        self._is_kept, self._can_run_itself = is_kept, is_whole and not uses_own_functions
        self._budget = settings.budget
        self.policy = (
            None if settings.strict or not is_kept else CompilePolicy(program, is_traced_anyway=uses_own_functions)
        )
        # How long a loop runs does not show beforehand, and running it as it is could take for ever.
        self._budget.may_rest &= self.policy is None or not self.policy.has_loops
        self._placements: dict[Any, _Placement | Miss] = {}
        self._constants: dict[tuple[Any, Any], list[Any]] = {}

    @cached_property
    def _decides_on_arrays(self) -> bool:
        """A decision that goes by numbers alone, such as that a divisor is not 0, is likely to hold again."""
        numbers = host_values(self.program, self._executable.by_value)
        decisions = [node for node in self.program.nodes if is_decision(node.op)]
        return not all(numbers.issuperset(node.operands) for node in decisions)

    def _plan_sides(self, placing: Placing, examples: list[Any]) -> None:
        program = self.program
        given: dict[int, Side] = {
            position: "device" if placing.backend.owns(x) else "host"
            for position, (leaf, x) in enumerate(zip(self.fed, examples, strict=True))
            if leaf.kind in ("array", "span")
        }
        self._split = SplitExecutable(program, given, placing.outputs, self._writes)
        used = self._split.used_on_device
        self._on_device = [
            position
            for position, side in given.items()
            if side == "device" and (program._inputs[position] in used or position in self._writes)
        ]

    def prepare(self, key: tuple[Any, ...], kinds: int, given: tuple[Any, ...], fed: Callable[[], Any]) -> Any:
        """The run for `key`, or else a `Miss` or `NOT_YET` for the segment. `key[:kinds]` is the same for all sizes."""
        kind = key[:kinds], *[(given[position].ndim, layout_of(given[position])) for position in self._types]
        placement = self._placements.get(kind) or self._place(kind, given, fed())
        if type(placement) is Miss:
            return placement
        assert isinstance(placement, _Placement)
        context, moving, constants, is_plain, device = placement
        arrays = fed()
        inputs = [*(_moved(context, arrays, moving) if moving else arrays), *constants]
        executable, policy = self._executable, self.policy
        run: Any
        try:
            waits = not self._is_kept
            if waits or policy is not None or device is not None:
                sizes = executable.bind_sizes(inputs)
            if policy is not None:
                # A trace that took decisions may never hold again, and only running it can show that it does.
                is_familiar = policy.is_familiar(key)
                is_proved = self.served > 0 or not policy.decides
                runs_itself = self._can_run_itself and is_plain and (is_proved or not is_familiar)
                # On a device the interpreter would upload numbers, and the next call may be captured in a graph.
                is_urgent = device is not None and not self._decides_on_arrays
                waits = not policy.compiles(
                    sizes, is_repeated=is_familiar and is_proved, is_interpreted=not runs_itself, is_urgent=is_urgent
                )
                if waits and not (is_familiar or self._is_new):
                    slower = 0 if runs_itself else policy.ops * costs.INTERPRETED_OP - policy.plain
                    self._budget.spend(costs.LOOKING + slower)
                if waits and runs_itself:
                    self.served += not policy.decides
                    return NOT_YET
            for position in self._writes:
                if repeats_elements(arrays[position]):
                    raise UnsupportedError(
                        f"{self.fed[position].place.label} is written and overlaps itself", phase="run"
                    )
            if device is not None:
                assert self._split is not None
                run = self._split.prepare(context, device, sizes, self._on_build, is_interpreted=waits)
                run = self._placed(run, placement._replace(constants=[]))
            elif waits:
                run = self._placed(partial(self._interpret, context, sizes), placement)
            else:
                run = self._placed(executable.prepare(context, inputs, self._on_build), placement)
            if waits:
                return run
        except GuardError as error:
            run = Miss(in_own_words(str(error), self._names))
        keep(self.prepared, key, run, _MOST_RUNS)
        return run

    def _interpret(self, context: Context, sizes: dict[Symbol, int], *inputs: Any) -> tuple[Any, ...]:
        try:
            return self._executable.interpreted(context, sizes, self._on_build)(*inputs)
        except NativeCodeError as error:
            if self._is_kept or any(node.op.effects for node in self.program.nodes):
                raise
            warn_of(error)  # There is no plain function left to fall back on.
        return self._executable.interpreted(context, sizes, None)(*inputs)

    def settle_in(self) -> None:
        """Start counting calls. The one that it was traced from says nothing about how often it will match."""
        if self._is_new:
            self.served, self._is_new = 0, False

    @property
    def is_worth_a_turn(self) -> bool:
        """Whether a loop that Python runs gains by a jitted call. On a device, any op that fuses saves a launch."""
        if (work := self.policy) is None:
            return False
        return work.has_loops or work.plain >= costs.LEAST_TURN or (bool(self._on_device) and work.ops > 1)

    def take_savings(self) -> float:
        calls, self._paid = self.served - self._paid, self.served
        return 0 if self.policy is None else calls * self.policy.saving

    def _place(self, kind: Any, given: tuple[Any, ...], fed: tuple[Any, ...]) -> _Placement | Miss:
        if len(self._placements) >= _MOST_RUNS:
            self._placements.clear()
        if miss := self._mismatch(given):
            return self._placements.setdefault(kind, miss)
        if self._placing is not None:
            return self._placements.setdefault(kind, self._on_both_sides(self._placing, given, fed))
        pairs = list(zip(self._leaves, given, strict=True))
        arrays = [(leaf, x) for leaf, x in pairs if leaf.kind == "array"]
        deciding = [x for leaf, x in arrays if leaf.place.is_argument] or [x for _, x in arrays if not _on_host(x)]
        context = choose_context(deciding or [x for _, x in arrays], self._backend)
        moving = [
            i for i, leaf in enumerate(self.fed) if leaf.kind in ("array", "span") and _must_move(context, fed[i])
        ]
        is_plain = bool(arrays) and self._backend is None and all(_on_host(x) for _, x in arrays)
        self._budget.may_rest &= self._backend is None and context._backend.owns(np.empty(0))
        placement = _Placement(context, moving, self._constants_on(context), is_plain)
        if arrays and not moving:  # Otherwise it follows the backend's current device, which `kind` does not show.
            self._placements[kind] = placement
        return placement

    def _on_both_sides(self, placing: Placing, given: tuple[Any, ...], fed: tuple[Any, ...]) -> _Placement | Miss:
        if placing.needs_current_device and not on_current_device(placing.backend, given):
            return Miss("an array is not on the current device")
        host = choose_context([np.empty(0)])
        arrays = [fed[position] for position in self._on_device]
        if len(set(map(placing.backend.device_of, arrays))) > 1:
            raise UnsupportedError("it computes with arrays on several devices at once", phase="run")
        device = choose_context(arrays, placing.backend)
        moving = [i for i, x in enumerate(fed) if _on_host(x) and _must_move(host, x)]
        self._budget.may_rest = False
        return _Placement(host, moving, self._constants_on(host), False, device)

    def _mismatch(self, given: tuple[Any, ...]) -> Miss | None:
        for position, (dtype, ndim) in self._types.items():
            leaf, x = self._leaves[position], given[position]
            label = leaf.place.label
            if x.dtype != dtype or x.ndim != ndim:
                return Miss(f"{label} is {x.dtype} of rank {x.ndim}, and was {dtype} of rank {ndim}")
            if layout_of(x) != leaf.layout:
                return Miss(f"{label} is laid out in memory in another way")
            if leaf in self._written and _on_host(x) and not x.flags.writeable:
                return Miss(f"{label} is read-only")
        return None

    def _placed(self, run: Callable[..., tuple[Any, ...]], placement: _Placement) -> Callable[..., tuple[Any, ...]]:
        """`run`, taking the inputs where they lie and without the constants."""
        context, moving, constants, *_ = placement
        if not moving:
            return (lambda *fed: run(*fed, *constants)) if constants else run
        writes = self._writes

        def run_moved(*fed: Any) -> tuple[Any, ...]:
            moved = _moved(context, fed, moving)
            copied = [
                position for position in writes.keys() & moving if not shares_memory(fed[position], moved[position])
            ]
            with context._backend.on_device(context._device):
                before = [copy_of(context._xp, moved[position]) for position in copied]
            outputs = run(*moved, *constants)
            for position, old in zip(copied, before, strict=True):
                home = choose_context([fed[position]])
                write_changes(fed[position], home.asarray(old), home.asarray(moved[position]))
            return outputs

        return run_moved

    def _constants_on(self, context: Context) -> list[Any]:
        if (key := (context._backend, context._device)) not in self._constants:
            self._constants[key] = context._kept([self.program._bindings[value] for value in self.program._constants])
        return self._constants[key]


def _on_host(x: Any) -> bool:
    return isinstance(x, np.ndarray)


def _must_move(context: Context, x: Any) -> bool:
    if not context._backend.owns(x) or context._backend.device_of(x) != context._device:
        return True
    return _on_host(x) and not (x.flags.aligned and x.dtype.isnative and type(x) is np.ndarray)


def _moved(context: Context, fed: Sequence[Any], moving: list[int]) -> list[Any]:
    return [context.asarray(x) if position in moving else x for position, x in enumerate(fed)]
