"""The public face of a compiled program."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from tensorbackend.compiler.describe import describe
from tensorbackend.errors import DTypeError
from tensorbackend.program.program import Program
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.calls import check_well_formed, gather_inputs, nest_outputs
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.executable import Executable
from tensorbackend.runtime.registry import find_backend


def compile(program: Program) -> CompiledGraph:
    """Make `program` ready to run as fused kernels, on any backend and at any sizes."""
    return CompiledGraph(program)


class CompiledGraph:
    """A compiled program. Call it with the program's inputs; those with a default may be left out."""

    def __init__(self, program: Program) -> None:
        if not isinstance(program, Program):
            raise DTypeError(
                f"compile takes a Program, not {type(program).__name__}. Use trace to make one, or jit for a function.",
                phase="compile",
            )
        check_well_formed(program)
        self._executable = Executable(program)
        self._identity = os.urandom(16)

    @property
    def program(self) -> Program:
        """The program that was compiled."""
        return self._executable.program

    @property
    def bindings(self) -> Mapping[int, np.ndarray]:
        """The program's bindings. The plan itself holds none."""
        return self.program.bindings

    @property
    def input_count(self) -> int:
        """The number of inputs, with or without a default."""
        return len(self.program._inputs)

    @property
    def output_count(self) -> int:
        """The number of arrays returned."""
        return len(self.program._outputs)

    def __call__(self, *args: Any, backend: str | Backend | Context | None = None) -> Any:
        context, inputs = gather_inputs(self.program, args, backend)
        return nest_outputs(self.program, self._executable.run(context, inputs, _uncounted))

    def describe(self, backend: str | Backend | Context = "numpy") -> str:
        """The plan for inputs in C order, as text for people. The backend need not be able to run here."""
        found = _backend_of(backend)
        return "\n\ninner ".join(describe(plan, found.name) for plan in self._executable.plans(found))

    def kernel_sources(self, backend: str | Backend | Context = "numpy") -> list[str]:
        """Self-contained source for each distinct kernel of that plan. The backend need not be able to run here."""
        kernels = dict.fromkeys(
            kernel for plan in self._executable.plans(_backend_of(backend)) for kernel in plan.kernels()
        )
        return list(map(_backend_of(backend)._kernel_source, kernels))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._identity, self.program)

    def __repr__(self) -> str:
        return f"<CompiledGraph {self.program.inputs} -> {self.program.outputs}>"


def _uncounted() -> None:
    """A graph keeps no count of the kernels built for it."""


def _unpickled(identity: bytes, program: Program) -> CompiledGraph:
    """A graph never changes, so a worker that is sent one with every task keeps it, and plans once."""
    copies = _copies_of(identity)
    if not copies:
        copies.append(CompiledGraph(program))
    return copies[0]


@lru_cache(maxsize=8)
def _copies_of(identity: bytes) -> list[CompiledGraph]:
    return []


def _backend_of(backend: str | Backend | Context) -> Backend:
    return backend._backend if isinstance(backend, Context) else find_backend(backend)
