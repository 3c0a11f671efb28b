"""A program made ready to run on any context."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from tensorbackend.program.program import Program
from tensorbackend.runtime.calls import bind_sizes
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.interpreter import Interpreter

Run = Callable[..., tuple[Any, ...]]


class Executable:
    """A program with its plans.

    `writes` maps the position of an input to that of the output which must end up in its memory. `by_value` lists the
    inputs that arrive as 0-d NumPy arrays on the host, whatever the backend.
    """

    def __init__(
        self, program: Program, writes: Mapping[int, int] = MappingProxyType({}), by_value: Collection[int] = ()
    ) -> None:
        self.program = program
        self.writes = dict(writes)
        self.by_value = frozenset(by_value)

    def prepare(self, context: Context, inputs: Sequence[Any], on_build: Callable[[], None]) -> Run:
        """A function from inputs to outputs, for any inputs with the shapes, strides and ints of these."""
        bind_sizes(self.program, inputs)
        interpreter = Interpreter(self.program)

        def run(*inputs: Any) -> tuple[Any, ...]:
            with context._backend.on_device(context._device):
                moved = [context._xp.from_host(x) if i in self.by_value else x for i, x in enumerate(inputs)]
                outputs = interpreter.run(context._xp, moved)
                for target, source in self.writes.items():
                    inputs[target][...] = outputs[source]
                    outputs[source] = inputs[target]
            return tuple(outputs)

        return run

    def run(self, context: Context, inputs: Sequence[Any], on_build: Callable[[], None]) -> tuple[Any, ...]:
        return self.prepare(context, inputs, on_build)(*inputs)
