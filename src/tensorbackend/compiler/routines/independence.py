"""Proves that the turns of a loop can run in any order: they carry only arrays, and each keeps to its own part."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tensorbackend.compiler.routines.registers import is_tiny
from tensorbackend.kernels.routine import Ask, Body, Leave, Reserve, Sample, Start, Swap, walk
from tensorbackend.ops.checks import Position
from tensorbackend.ops.control import Loop, Savepoint
from tensorbackend.ops.views import Slice, Update
from tensorbackend.program.program import Node, Program
from tensorbackend.program.regions import Nesting
from tensorbackend.program.sizes import Extent, Shape, Symbol, never_negative, substitute, symbols_of
from tensorbackend.program.spec import Spec


class _Window(NamedTuple):
    starts: Shape
    steps: tuple[int, ...]
    shape: Shape


class _EntangledError(Exception):
    """A carry is used in some other way than by reading and writing slices."""


def turns_are_independent(node: Node, specs: tuple[Spec, ...], statements: Body) -> bool:
    """`statements` are the loop's code. Any copy of a carry would show there, so its edits are all in place."""
    op = node.op
    assert isinstance(op, Loop)
    if op.length is None or op.stops or node.binds or any(is_tiny(specs[value].shape) for value in node.results):
        return False
    for statement in walk(statements):
        # Later turns may have written by the time that a check fails, which a savepoint would show.
        if isinstance(statement, Start | Ask | Reserve | Swap | Sample) or (
            isinstance(statement, Leave) and statement.label is not None
        ):
            return False
    (body,), sweep = op.bodies, _Sweep(op.carries)
    try:
        if sweep.follow(body, {at: at for at in range(op.carries)}) != {at: at for at in range(op.carries)}:
            return False
    except _EntangledError:
        return False
    *outside, counter = [symbol for _, symbol in body._size_inputs]
    return all(
        any(_are_apart(windows, axis, counter, set(outside)) for axis in range(len(windows[0].starts)))
        for windows in sweep.windows
        if windows
    )


class _Sweep:
    def __init__(self, carries: int) -> None:
        self.windows: list[list[_Window]] = [[] for _ in range(carries)]
        """All that is read or written of each carry."""
        self._indices: dict[Symbol, Extent] = {}

    def follow(self, body: Program, inputs: Mapping[int, int]) -> dict[int, int]:
        """From which carry some inputs are, by position, to which the outputs are."""
        carries = {body._inputs[position]: carry for position, carry in inputs.items()}
        for node in body.nodes:
            op, used = node.op, {at: carries[value] for at, value in enumerate(node.operands) if value in carries}
            if isinstance(op, Position) and op.role == "element":
                if never_negative(index := substitute(op.index, self._indices), {}):
                    self._indices[node.binds[0][0]] = index
            elif not used or isinstance(op, Savepoint):
                continue
            elif isinstance(op, Slice | Update) and used.keys() == {0}:
                shape = op.shape if isinstance(op, Slice) else body._specs[node.operands[1]].shape
                starts = tuple([substitute(start, self._indices) for start in op.starts])
                self.windows[used[0]].append(_Window(starts, op.steps, shape))
                carries.update({node.results[0]: used[0]} if isinstance(op, Update) else {})
            elif isinstance(op, Nesting):
                carries.update({node.results[at]: carry for at, carry in self._through(op, used).items()})
            else:
                raise _EntangledError
        return {at: carries[value] for at, value in enumerate(body._outputs) if value in carries}

    def _through(self, op: Nesting, used: Mapping[int, int]) -> dict[int, int]:
        first, *others = [self.follow(body, used) for body in op.bodies]
        if isinstance(op, Loop):
            others = [{at: carry for at, carry in used.items() if at < op.carries + op.sliced}]
        if any(other != first for other in others):
            raise _EntangledError
        return first


def _are_apart(windows: list[_Window], axis: int, counter: Symbol, outside: set[Symbol]) -> bool:
    """Whether along `axis` all the windows lie in a band that moves by its own width from turn to turn."""
    first = windows[0].starts[axis]
    stride = substitute(first, {counter: 1}) - substitute(first, {counter: 0})
    width = stride if never_negative(stride, {}) else -stride
    rests = [window.starts[axis] - stride * counter.size for window in windows]
    if not symbols_of([stride]) <= outside or counter in symbols_of(rests):
        return False
    if any(window.steps[axis] != 1 for window in windows):
        return False
    inner = dict.fromkeys(symbols_of(rests) - outside, 0)
    return any(
        all(
            never_negative(rest - edge, {}) and never_negative(edge + width - rest - window.shape[axis], {})
            for rest, window in zip(rests, windows, strict=True)
        )
        for edge in dict.fromkeys([substitute(rest, inner) for rest in rests])
    )
