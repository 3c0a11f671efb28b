"""Ops that own programs: what loops and branches have in common, and how a run is left from inside one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from tensorbackend.errors import TensorBackendError
from tensorbackend.program.op import Op
from tensorbackend.program.program import Program
from tensorbackend.program.sizes import Shape

Run = Callable[..., Sequence[Any]]
"""A body, ready to run. It takes the body's inputs and gives its outputs."""


@dataclass(frozen=True)
class ControlFlow(Op):
    """A loop or a branch. Each body takes a value for each of the operands, and then an int for each of `sizes`."""

    _repeats: ClassVar[bool] = False
    """A body may run many times, so compiling it pays even for a single call."""

    bodies: tuple[Program, ...]
    sizes: Shape

    if not TYPE_CHECKING:  # To the rest of the library these are plain attributes of any op.

        @cached_property
        def effects(self):
            names = [name for body in self.bodies for node in body.nodes for name in node.op.effects]
            return tuple(dict.fromkeys(names))

        @cached_property
        def _checks(self):
            return any(node.op._checks for body in self.bodies for node in body.nodes)

    def run(self, xp: Any, bodies: Sequence[Run], operands: Sequence[Any]) -> tuple[Any, ...]:
        """The op's meaning, in the place of `evaluate`. Its sizes are ints by now, and any carries are its own."""
        raise NotImplementedError


def has_loop(op: Op) -> bool:
    """Whether `op` is a loop, or holds one."""
    return isinstance(op, ControlFlow) and (
        op._repeats or any(has_loop(x.op) for body in op.bodies for x in body.nodes)
    )


class Interrupted(TensorBackendError):
    """A run has failed after a `Savepoint`. Its `__cause__` says why. What it did before that point stays done."""

    def __init__(self, point: int, values: Sequence[Any], sizes: Sequence[int]) -> None:
        super().__init__("a loop or a branch was left", phase="run")
        self.point, self.values, self.sizes = point, values, sizes
        """As the savepoint has them. A value may be an input's own memory, or share memory with another."""
