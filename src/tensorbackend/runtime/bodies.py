"""A body that Python drives. The host computes its numbers first, and those choose the plan that does the rest."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorbackend.compiler import paths
from tensorbackend.compiler.paths import Ahead
from tensorbackend.compiler.savepoints import LookForSignals, fails
from tensorbackend.errors import TensorBackendError
from tensorbackend.ops.control import Loop, Savepoint
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.program import Node, Program, pruned, symbols_read
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.respelling import age_of
from tensorbackend.program.sizes import Symbol, symbols_of
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.caches import keep
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.leases import owned_inside
from tensorbackend.runtime.numbers import Evaluator, evaluator
from tensorbackend.runtime.runner import Prepared

if TYPE_CHECKING:
    from tensorbackend.runtime.executable import Executable

_MOST_DECISIONS = 4
"""Each may double the number of plans. Later branches stay in those plans."""
_CALLS_KEPT = 64

Turn = tuple["Path", tuple[Any, ...], tuple[int, ...], tuple[Any, ...]]
"""One run of a body: its path, the numbers and the varying sizes that the plan takes, and the numbers that it gives."""


class Body:
    """It runs on `numbers`, which are the carries that the host has, and on a list of `values`.

    That has a slot for each operand, then `flag` for whether all checks have passed, and then one for each output
    that is no carry. An output that the host has takes no slot: those are the next `numbers`.
    """

    def __init__(
        self,
        op: ControlFlow,
        program: Program,
        owned: Collection[int],
        on_host: tuple[frozenset[int], frozenset[int]],
        varying: Collection[Symbol],
        executable: type[Executable],
    ) -> None:
        """`on_host` is as `host_positions` gives it. The sizes in `varying` may differ each time that it is entered."""
        self.is_loop, self.carries = isinstance(op, Loop), getattr(op, "carries", 0)
        self.donated, self.executable = owned_inside(op, owned), executable
        self.given_numbers, self.made_numbers = on_host[0], sorted(on_host[1])
        self.flag = len(program._inputs) - len(program._size_inputs)
        sizes = [symbol for _, symbol in program._size_inputs]
        self.counter = sizes.pop() if self.is_loop else None
        self.fixed = [symbol for symbol in sizes if symbol not in varying]
        self.lengths = [
            (symbol, position, axis)
            for position, value in enumerate(program._inputs[: self.carries])
            for axis, extent in enumerate(program._specs[value].shape)
            for symbol in symbols_of([extent]).difference(sizes)
        ]
        """The axes of carries that change from turn to turn."""
        self.head, self.program = _without_poll(program)
        """The savepoint at the head of a turn, if it holds only inputs."""

    def slot(self, output: int) -> int:
        return output if output < self.carries else self.flag + 1 + output - self.carries

    def evaluator(self, program: Program, nodes: Sequence[Node], *results: Sequence[int | Symbol]) -> Evaluator:
        inputs = {
            self.program._inputs[at]: f"numbers[{self.made_numbers.index(at)}]"
            if at < self.carries
            else f"values[{at}]"
            for at in self.given_numbers
        }
        return evaluator(nodes, program._specs, inputs, results)

    @cached_property
    def _first(self) -> Path | _Fork:
        return self.path_or_fork(self.program, 0)

    @cached_property
    def whole(self) -> Path:
        """The path that does everything in its turn, and so fails where the program does."""
        return Path(self, self.program, Ahead.at_start(self.program, self.given_numbers), notes_checks=False)

    def path_or_fork(self, program: Program, decisions: int) -> Path | _Fork:
        ahead = Ahead.of(program, self.given_numbers)
        position = paths.first_branch(program, ahead) if decisions < _MOST_DECISIONS else None
        if position is None:
            return Path(self, program, ahead, notes_checks=self.is_loop)
        condition = program.nodes[position].operands[:1]
        decide = self.evaluator(program, ahead.nodes_for(program, condition, with_checks=False), condition)
        return _Fork(decide, program, position, decisions + 1, [None, None])

    def turn(self, numbers: Sequence[Any], values: Sequence[Any], sizes: dict[Symbol, int]) -> Turn:
        path = self._first
        try:
            while isinstance(path, _Fork):
                arm = bool(path.decide(numbers, values, sizes)[0][0])
                if (known := path.arms[arm]) is None:
                    program = paths.with_arm(path.program, path.position, arm)
                    known = path.arms[arm] = self.path_or_fork(program, path.decisions)
                path = known
            fed, varying, following = path.compute(numbers, values, sizes)
            return path, fed, varying, following
        except (TensorBackendError, ArithmeticError, ValueError):
            return self.whole_turn(numbers, values, sizes)

    def whole_turn(self, numbers: Sequence[Any], values: Sequence[Any], sizes: dict[Symbol, int]) -> Turn:
        fed, varying, following = self.whole.compute(numbers, values, sizes)
        return self.whole, fed, varying, following

    def usual_paths(self) -> list[Path]:
        """Those that have been taken, or else the one with no branch decided."""
        waiting, found = [self._first], list[Path]()
        for each in waiting:
            waiting += filter(None, each.arms) if isinstance(each, _Fork) else ()
            found += [each] if isinstance(each, Path) else ()
        return found or [self.whole]


class _Fork(NamedTuple):
    decide: Evaluator
    program: Program
    position: int
    decisions: int
    arms: list[Path | _Fork | None]


class Path:
    """Its plan takes the values in the slots `reads`, some numbers, the `fixed` sizes and then some that vary.

    It gives the values for the slots `writes`, and then the next numbers unless the host `knows_numbers` beforehand.
    """

    def __init__(self, body: Body, program: Program, ahead: Ahead, *, notes_checks: bool) -> None:
        self.fixed, specs = body.fixed, (*program._specs, Spec(BOOL))
        inputs = *program._inputs[: body.flag], len(specs) - 1
        changing = {inputs[slot] for slot in body.given_numbers if slot < body.carries}
        nodes = paths.left_to_engine(program, ahead, changing, ahead.symbols.difference(self.fixed))
        rest = replace(program, nodes=tuple(nodes), _specs=specs)

        made = {body.slot(at): value for at, value in enumerate(program._outputs) if at not in body.made_numbers}
        self.is_pure = paths.is_pure(nodes)
        if notes_checks and self.is_pure:
            rest, made[body.flag] = paths.with_checks_noted(rest, inputs[body.flag])
        made = {slot: value for slot, value in made.items() if slot > body.flag or value != inputs[slot]}
        self.writes, self.notes_checks = list(made), body.flag in made
        numbers = [program._outputs[at] for at in body.made_numbers]
        self.knows_numbers = ahead.values.issuperset(numbers)
        early, late = (numbers, []) if self.knows_numbers else ([], numbers)
        rest = pruned(paths.without_idle_savepoints(replace(rest, _outputs=(*made.values(), *late))))

        taken, symbols = paths.needs(rest)
        self.reads = [slot for slot, value in enumerate(inputs) if value in taken and value not in changing]
        held = [inputs[slot] for slot in self.reads]
        fed, varying = sorted(taken.difference(held)), sorted(symbols.difference(self.fixed), key=age_of)
        host_nodes = ahead.nodes_for(program, fed + early, with_checks=True)
        self.compute = body.evaluator(program, host_nodes, fed, varying, early)

        owned = [slot for slot in body.donated if slot in made or not body.is_loop]
        donated = [at for at, slot in enumerate(self.reads) if slot in owned]
        self._fixed_numbers = [at for at, slot in enumerate(self.reads) if slot in body.given_numbers]
        self._make = partial(body.executable, donated=donated, varying=varying)
        self.executable = self._make(
            paths.taking(rest, held + fed, self.fixed + varying),
            by_value=[*self._fixed_numbers, *range(len(held), len(held + fed))],
            numbers=range(len(made), len(rest._outputs)),
        )
        keeps_shapes = all(slot <= body.flag and rest._specs[x] == specs[inputs[slot]] for slot, x in made.items())
        can_fail = any(fails(node, rest._specs) for node in rest.nodes)
        self.can_wait = self.is_pure and self.knows_numbers and keeps_shapes and not can_fail
        """Later turns can be worked out before this one has run."""

    @cached_property
    def for_graphs(self) -> Executable:
        """As `executable`, with few launches, and with the numbers that change in the engine's memory."""
        usual = self.executable
        program = paths.with_frames_fused(usual.program)
        if program is usual.program and usual.by_value == set(self._fixed_numbers):
            return usual
        return self._make(program, by_value=self._fixed_numbers)

    def inputs(
        self, values: Sequence[Any], fed: Sequence[Any], sizes: dict[Symbol, int], varying: Sequence[int]
    ) -> list[Any]:
        return [*[values[slot] for slot in self.reads], *fed, *[sizes[symbol] for symbol in self.fixed], *varying]


class Calls:
    """Runs turns on one context."""

    def __init__(self, context: Context, on_build: Callable[[], None]) -> None:
        self.context, self.on_build = context, on_build
        self._prepared: dict[Hashable, Prepared] = {}

    def run(self, turn: Turn, values: list[Any], sizes: dict[Symbol, int]) -> Sequence[Any]:
        """Puts its outputs in `values`, and gives the next numbers."""
        path, fed, varying, numbers = turn
        arrays, fixed = [values[slot] for slot in path.reads], [sizes[symbol] for symbol in path.fixed]
        inputs = *arrays, *map(np.asarray, fed), *fixed, *varying
        key = path, *fixed, *[x.flags.c_contiguous or (x.shape, x.strides) for x in arrays]
        if (call := self._prepared.get(key)) is None:
            call = keep(self._prepared, key, path.executable.prepare(self.context, inputs, self.on_build), _CALLS_KEPT)
        outputs = call(*inputs)
        for slot, x in zip(path.writes, outputs, strict=False):
            values[slot] = x
        return numbers if path.knows_numbers else outputs[len(path.writes) :]


def _without_poll(body: Program) -> tuple[Node | None, Program]:
    """Python looks for signals by itself. A poll stays only to mark a savepoint that the driver could not make."""
    at = next((at for at, node in enumerate(body.nodes) if isinstance(node.op, LookForSignals)), None)
    if at is None:
        return None, body
    head = body.nodes[at - 1] if at and isinstance(body.nodes[at - 1].op, Savepoint) else None
    if head is not None:
        has_sizes = symbols_read(head, body._specs) <= Ahead.at_start(body, ()).symbols
        if not (has_sizes and set(head.operands) <= set(body._inputs)):
            return None, body
    return head, replace(body, nodes=body.nodes[:at] + body.nodes[at + 1 :])
