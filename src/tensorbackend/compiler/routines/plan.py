"""A routine with all that Python needs in order to call it and to answer it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorbackend.kernels.form import Kernel
from tensorbackend.kernels.routine import Routine, Start, walk
from tensorbackend.program.dtypes import DType
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.spec import Spec

# The first words of the frame: one more than the number of a request, or else 0. The sizes of the call follow.
FAILED_CHECK, SAVEPOINT, FIRST_SIZE = 0, 1, 2

LONGEST = 2**56
"""No length reaches this, and no loop lives to count so far."""


class FrameArray(NamedTuple):
    """An array that passes through the frame, from a word on."""

    dtype: DType
    word: int
    ndim: int
    shape: tuple[int, ...] | None
    """With a shape, the words are its elements. Otherwise they are which array holds it, an offset in bytes, its shape
    and its strides."""


class Request(NamedTuple):
    """A node for Python: a library call to make, a check that has failed, or the savepoint that holds."""

    node: Node
    specs: Sequence[Spec]
    operands: tuple[FrameArray, ...]
    symbols: tuple[Symbol, ...]
    word: int
    """From here on are the values of `symbols`, and then of those that the node binds."""
    results: tuple[FrameArray, ...] = ()
    """Of one that has no shape, only the first word is set."""


@dataclass(frozen=True, eq=False)
class RoutinePlan:
    routine: Routine
    symbols: tuple[Symbol, ...]
    """The sizes of the call, and then its strides."""
    requests: tuple[Request, ...]
    outputs: tuple[FrameArray | None, ...]
    """None for one that is kept in an operand."""
    lines: tuple[str, ...]
    """For people."""

    def kernels(self) -> list[Kernel]:
        starts = [statement for statement in walk(self.routine.body) if isinstance(statement, Start)]
        return list(dict.fromkeys(start.work for start in starts if isinstance(start.work, Kernel)))
