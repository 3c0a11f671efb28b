"""Routines: sequential code over real scalars and memory, which is what a loop or a branch becomes.

Where a kernel promises that its points are independent, a routine promises nothing: statements run in order.

- Values are numbered and defined once, by the `Let` of kernels among others, and used only later in the same body or
  in one nested in it. What changes from turn to turn, or comes out of a branch, passes through a variable.
- Besides the types of kernels there are "int128", "int192" and so on, for sizes that may outgrow 64 bits. Signed
  integers also have "floor_div" and "floor_mod", as in Python, but dividing by 0 gives 0 and leaves the dividend.
  The divisor may be an int64 whatever the dividend is.
- Memories are numbered too. The first is the frame, through which words pass to Python and back. The arguments follow.
  Any other is a local, which lies on the stack, or a cell, which holds an array of Python's and may trade it.
- Memories do not overlap, but for arguments that are only read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorbackend.kernels import form
from tensorbackend.kernels.form import Kernel, Let, Load, Store

FRAME = 0


class Read(NamedTuple):
    result: int
    dtype: str
    memory: int
    offset: int
    """An int64 value, which counts scalars of `dtype`."""


class Write(NamedTuple):
    value: int
    dtype: str
    memory: int
    offset: int


class Get(NamedTuple):
    result: int
    variable: int


class Set(NamedTuple):
    variable: int
    value: int


class Which(NamedTuple):
    """Defines the position in `Activation.arrays` of the array that a memory holds now."""

    result: int
    memory: int


class Branch(NamedTuple):
    condition: int
    if_true: Body
    if_false: Body = ()
    is_rare: bool = False


class Repeat(NamedTuple):
    """Counts from 0 to the value `length`, if there is one, and for as long as the variable `going` is true."""

    counter: int
    length: int | None
    going: int | None
    body: Body
    is_parallel: bool = False
    """No turn reads or writes what another writes. It sets no variable from outside, and what fails has no exit."""
    is_short: bool = False
    """It mostly has so few turns that unrolling it would only add to them."""


class Exit(NamedTuple):
    """Does nothing here. Statements that name `label` can leave the routine through `body`, with the values of here."""

    label: int
    body: Body


class Leave(NamedTuple):
    """The last statement of the `if_true` of a `Branch`."""

    label: int | None


class Poll(NamedTuple):
    """Looks for Ctrl-C now and then, and leaves if a signal's handler raises. A body's loop has one of its own."""

    label: int | None


class Ask(NamedTuple):
    """Calls Python with `request`, and leaves if that raises. Python may give the `changed` cells other arrays."""

    request: int
    label: int | None
    changed: tuple[int, ...]


class Sample(NamedTuple):
    """Draws one number from the generator at a position in `HOST`, as a method such as "Generator.normal" would.

    The arguments are the method's, and valid. A "choice" gives the uniform number that picks by weight. A
    "permutation", and "distinct" for a choice without replacement, give a position up to their argument.
    """

    result: int
    dtype: str
    generator: int
    sampler: str
    arguments: tuple[int, ...]


class Reserve(NamedTuple):
    """Makes a cell hold at least `size` bytes, of which the first `kept` stay. Leaves if there is no memory."""

    cell: int
    size: int
    label: int | None
    kept: int | None = None
    is_zero: bool = False
    """It gets new zeros, whose pages are not touched."""


class Swap(NamedTuple):
    first: int
    second: int


class Span(NamedTuple):
    """A `Window` whose numbers are values."""

    memory: int
    offset: int
    strides: tuple[int, ...]


class Start(NamedTuple):
    """A `Launch`, or else a `Product` of the dtype so named, whose extents are the batch, m, n and k.

    It does nothing if a row, or an extent of the product, is 0.
    """

    work: Kernel | str
    extents: tuple[int, ...]
    spans: tuple[Span, ...]
    params: tuple[int, ...]
    label: int | None
    known: tuple[int | None, ...]
    """The extents that are constants."""
    is_steady: bool
    """Only its offsets can change during a call."""


Statement = (
    Let
    | Read
    | Write
    | Get
    | Set
    | Which
    | Branch
    | Repeat
    | Exit
    | Leave
    | Poll
    | Ask
    | Sample
    | Reserve
    | Swap
    | Start
)
Body = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Routine:
    body: Body
    variables: tuple[str, ...]
    """The type of each."""
    memories: tuple[int | None, ...]
    """For each that is a local, its bytes."""
    arguments: int
    frame_words: int
    has_savepoints: bool
    """If so, only a `Poll` looks for Ctrl-C."""


@dataclass(frozen=True, eq=False)
class LoopKernel(Kernel):
    """A kernel whose points are the turns of some nested parallel loops, one for each row. Its own body is empty.

    Each point runs all of `routine`, but of those loops only its own turns: the one at its position, and from there
    every one that is a row's extent further. What follows the outermost is for the last point alone.

    - There is no frame: sizes are parameters. Argument memory `n` is access `n - 1`.
    - Variables start as zeros.
    - Locals and cells belong to one point. A cell has as many bytes as the last parameter says, and never grows.
    - A `Start` runs all of its kernel in that point. Nothing asks Python, draws, polls or has an exit.
    - A `Leave` ends the point, and sets the int32 of one more access to 1. Other points may then end early.
    """

    routine: Routine
    loops: tuple[int, ...]
    """For each row, the counter of its `Repeat`."""
    covered: tuple[bool, ...]
    """For each row, whether its extent is sure to reach the length of its loop."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoopKernel) and self._content == other._content

    def __hash__(self) -> int:
        return hash(self._content)

    @cached_property
    def _content(self) -> str:
        # As text, because statements of different kinds can be equal as tuples.
        return repr(self)

    @property
    def can_fail(self) -> bool:
        return len(self.accesses) > self.routine.arguments

    @cached_property
    def cells(self) -> list[int]:
        memories = self.routine.memories
        return [memory for memory in range(1 + self.routine.arguments, len(memories)) if memories[memory] is None]


class Activation(Protocol):
    """What one call of a routine needs. It serves one call at a time."""

    frame: np.ndarray
    """Of int64."""
    arrays: list[np.ndarray]
    """To begin with, what each memory holds."""

    def hold(self, position: int, array: np.ndarray) -> None:
        """Put a writable array in C order among `arrays`, for a cell to use as it likes."""

    def run(self, arguments: Sequence[np.ndarray], answer: Callable[[int], Any]) -> None:
        """`answer` takes the request of each `Ask`. What it or a signal's handler raises comes out here."""

    def take(self, position: int, shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
        """The first elements of one of `arrays` that a cell holds, for the caller to keep."""

    def reset(self) -> None:
        """Forget the arguments and all large arrays."""


def walk(body: Body) -> Iterator[Statement]:
    """Every statement, each before those inside it."""
    for statement in body:
        yield statement
        if isinstance(statement, Branch):
            yield from walk(statement.if_true + statement.if_false)
        elif isinstance(statement, Repeat | Exit):
            yield from walk(statement.body)


def touched(body: Body) -> tuple[set[int], set[int]]:
    """The memories whose elements its `Read`, `Write` and `Start` statements read, and those that they write."""
    read, written = set[int](), set[int]()
    for statement in walk(body):
        if isinstance(statement, Read | Write):
            (read if isinstance(statement, Read) else written).add(statement.memory)
        elif isinstance(statement, Start):
            memories = [span.memory for span in statement.spans]
            if isinstance(statement.work, str):
                read.update(memories[:-1])
                written.add(memories[-1])
                continue
            for access in form.walk(statement.work.body):
                if isinstance(access, Store):
                    written.add(memories[access.access])
                if isinstance(access, Load) or (isinstance(access, Store) and access.combine):
                    read.add(memories[access.access])
    return read, written
