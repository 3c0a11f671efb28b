"""Runs a program whose values are on the host and on a device, stage by stage, with the transfers between."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorbackend.compiler.splitting import SplitStage, split
from tensorbackend.compiler.stores import write_changes
from tensorbackend.errors import NativeCodeError
from tensorbackend.ops.transfer import Side
from tensorbackend.ops.views import copy_of, in_c_order
from tensorbackend.program.program import Program
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.source import Source, as_tuple
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.engine import QueueingEngine
from tensorbackend.runtime.executable import Executable
from tensorbackend.runtime.fallback import warn_of
from tensorbackend.runtime.runner import Prepared

OnBuild = Callable[[], None]

_MOST_CAPTURED_BYTES = 1 << 20


class SplitExecutable:
    """As an `Executable`, for inputs on the sides in `given`, by position, and outputs on those in `wanted`."""

    def __init__(
        self, program: Program, given: Mapping[int, Side], wanted: Sequence[Side], writes: Mapping[int, int]
    ) -> None:
        wanted = list(wanted)
        for position, output in writes.items():
            wanted[output] = given[position]
        self._program, self._wanted, self._writes = program, wanted, writes
        self._split = split(program, given, wanted, writes)
        self.used_on_device = {value for x in self._split.stages if x.side == "device" for value in x.inputs}
        self.used_on_device.update([x for x, side in zip(self._split.outputs, wanted, strict=True) if side == "device"])
        self._executables = [
            Executable(x.program, x.writes, self._by_value(x), numbers=self._for_host(x)) for x in self._split.stages
        ]
        self._constants: dict[tuple[int, Any], list[Any]] = {}
        self._make = self._written_out()

    def prepare(
        self, host: Context, device: Context, sizes: dict[Symbol, int], on_build: OnBuild, *, is_interpreted: bool
    ) -> Prepared:
        """For inputs with those sizes, and like strides."""
        contexts = {"host": host, "device": device}
        stages = [
            self._runner(at, contexts[stage.side], on_build, is_interpreted)
            for at, stage in enumerate(self._split.stages)
        ]
        transfers = partial(_moved, device), partial(_moved, host), partial(_copied, device), partial(_copied, host)
        return self._make(sizes, *transfers, partial(_store, device), partial(_store, host), *stages)

    def _by_value(self, stage: SplitStage) -> list[int]:
        """The host's numbers reach a kernel as its arguments."""
        specs, sides = stage.program._specs, self._split.sides
        numbers = [at for at, value in enumerate(stage.program._inputs[: len(stage.inputs)]) if not specs[value].ndim]
        return [at for at in numbers if sides.get(stage.inputs[at]) not in ("device", stage.side)]

    def _for_host(self, stage: SplitStage) -> list[int]:
        """The outputs that the device has no use for. A number that a loop has kept on the host can stay there."""
        needed = self.used_on_device.union([self._split.outputs[at] for at in self._split.late_writes.values()])
        return [at for at, value in enumerate(stage.outputs) if value not in needed]

    def _runner(self, position: int, context: Context, on_build: OnBuild, is_interpreted: bool) -> Prepared:
        executable, stage = self._executables[position], self._split.stages[position]
        if (key := (position, context._device)) not in self._constants:
            bindings = stage.program._bindings
            self._constants[key] = context._kept([bindings[value] for value in stage.program._constants])
        constants, is_steady = self._constants[key], not any(symbol.from_data for symbol in stage.symbols)
        prepared: Any = None

        def run(*inputs: Any) -> tuple[Any, ...]:
            nonlocal prepared
            inputs = (*inputs, *constants)
            if is_interpreted:
                return executable.interpreted(context, executable.bind_sizes(inputs), on_build)(*inputs)
            if prepared is None or not is_steady:
                prepared = _prepared(executable, context, inputs, on_build, may_raise=not position)
            return prepared(*inputs)

        return run

    def _written_out(self) -> Callable[..., Prepared]:
        """Makes calls. A value is `host5` or `device5`, and each is let go of after its last use."""
        program, (stages, sides, outputs, late_writes, sent) = self._program, self._split
        source, lines = Source(), list[tuple[str, list[str]]]()
        has = {(value, sides.get(value, "host")) for value in program._inputs}
        bound: set[Symbol] = set()

        def name(value: int) -> str:
            return f"{sides.get(value, 'host')}{value}"

        def on(value: int, side: Side) -> str:
            if (value, side) not in has:
                has.add((value, side))
                # From pinned memory CuPy uploads later, and the user does not know to wait before writing to it.
                is_unasked = side == "device" and value not in sent and program._specs[value].ndim
                x = f"copy_on_host({name(value)})" if is_unasked else name(value)
                lines.append((f"{side}{value} = to_{side}({x})", [name(value)]))
            return f"{side}{value}"

        def fetch(at: int) -> None:
            value, side = outputs[at], self._wanted[at]
            if sides[value] != side and side == "host" and not program._specs[program._outputs[at]].ndim:
                # One number is often wanted twice, as an argument and for later, and each download is a wait.
                lines.append((f"out{at} = {on(value, side)}.copy()", [on(value, side)]))
                return
            line = name(value) if sides[value] == side else f"to_{side}({name(value)})"
            lines.append((f"out{at} = {line}", [name(value)]))

        for at in [at for at, value in enumerate(outputs) if value in program._inputs]:
            fetch(at)
        # Stages read the copy, so that what another stream or thread writes meanwhile is not taken for their change.
        for position in late_writes:
            x = name(value := program._inputs[position])
            lines.append((f"target{position} = {x}; before{position} = {x} = copy_on_{sides[value]}({x})", [x]))
        for number, (stage, executable) in enumerate(zip(stages, self._executables, strict=True)):
            given = [name(x) if at in executable.by_value else on(x, stage.side) for at, x in enumerate(stage.inputs)]
            sizes = [f"size_{s.name}" if s in bound else f"sizes[{source.name(s)}]" for s in stage.symbols]
            results = as_tuple(map(name, stage.outputs))
            lines.append((f"{results} = stage{number}{as_tuple(given + sizes)}", given))
            has.update([(value, stage.side) for value in stage.outputs])
            for symbol, at, axis in stage.gives:
                bound.add(symbol)
                result = name(stage.outputs[at])
                size = f"int({result})" if axis is None else f"{result}.shape[{axis}]"
                lines.append((f"size_{symbol.name} = {size}", [result]))
            for at in [at for at, value in enumerate(outputs) if value in stage.outputs]:
                fetch(at)
        for position, at in late_writes.items():
            side, target = sides[program._inputs[position]], f"target{position}"
            lines.append((f"store_on_{side}({target}, before{position}, out{at}); out{at} = {target}", []))

        last_uses = {variable: at for at, (_, used) in enumerate(lines) for variable in used}
        source.lines.append(f"def call({', '.join(map(name, program._inputs))}):")
        for at, (line, used) in enumerate(lines):
            done = [variable for variable in dict.fromkeys(used) if last_uses[variable] == at]
            source.lines.append(f"    {line}" + f"; del {', '.join(done)}" * bool(done))
        source.lines.append(f"    return {as_tuple(f'out{at}' for at in range(len(outputs)))}")
        helpers = [f"{verb}_{side}" for verb in ("to", "copy_on", "store_on") for side in ("device", "host")]
        return source.function(["sizes", *helpers, *[f"stage{number}" for number in range(len(stages))]], "call")


def _prepared(
    executable: Executable, context: Context, inputs: Sequence[Any], on_build: OnBuild, *, may_raise: bool
) -> Prepared:
    try:
        return executable.prepared(context, inputs, on_build)
    except NativeCodeError as error:
        if may_raise:
            raise
        warn_of(error)  # An earlier stage may have written, so the call cannot start again.
    return executable.interpreted(context, executable.bind_sizes(inputs), None)


def _moved(context: Context, array: Any) -> Any:
    with context._backend.on_device(context._device):
        is_small = isinstance(array, np.ndarray) and array.nbytes <= _MOST_CAPTURED_BYTES
        if is_small and isinstance(engine := context._engine, QueueingEngine) and engine.is_capturing():
            # A loop takes a whole table, of which plain code gives each kernel a number. A graph cannot hold a copy.
            there = engine.allocate(array.shape, array.dtype)
            engine.write(there, array)
            return there
        return in_c_order(context._xp, context.asarray(array))


def _copied(context: Context, array: Any) -> Any:
    with context._backend.on_device(context._device):
        return copy_of(context._xp, array)


def _store(context: Context, array: Any, before: Any, after: Any) -> None:
    with context._backend.on_device(context._device):
        write_changes(array, before, after)
