"""Proves that the turns of a loop can run in any order: they carry only arrays, and each keeps to its own part."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tensorbackend.compiler.routines.registers import is_tiny
from tensorbackend.compiler.routines.sizes import as_remainder
from tensorbackend.kernels.form import Let
from tensorbackend.kernels.routine import Ask, Leave, Read, Repeat, Reserve, Sample, Start, Swap, Write, walk
from tensorbackend.ops.checks import Position
from tensorbackend.ops.control import Loop, Savepoint
from tensorbackend.ops.views import Reshape, Slice, Update
from tensorbackend.program.program import Node, Program
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.sizes import Extent, Shape, Symbol, never_negative, substitute, symbols_of
from tensorbackend.program.spec import Spec

_MOST_PAIRS = 100


class _Window(NamedTuple):
    starts: Shape
    steps: tuple[int, ...]
    shape: Shape
    is_written: bool


class _EntangledError(Exception):
    """A carry is used in some other way than by reading and writing slices."""


def suits_cores(loop: Repeat) -> bool:
    """Whether a loop's code is all scalar. Any copy of a carry would show there, so its edits are all in place."""
    # Later turns may have written by the time that a check fails, which a savepoint would show.
    return not any(
        isinstance(statement, Start | Ask | Reserve | Swap | Sample)
        or (isinstance(statement, Leave) and statement.label is not None)
        for statement in walk(loop.body)
    )


def suits_device(loop: Repeat, results: Collection[int]) -> bool:
    """Whether a loop's code needs no Python, and edits the memories of its `results` in place.

    A copy of a whole carry would start at the same element in every turn.
    """
    moving = {loop.counter}
    for statement in walk(loop.body):
        match statement:
            case Ask() | Sample():
                return False
            case Let() if not moving.isdisjoint(statement.operands):
                moving.add(statement.result)
            case Swap(first, second) if first in results or second in results:
                return False
            case Read(_, _, memory, offset) | Write(_, _, memory, offset) if memory in results and offset not in moving:
                return False
            case Start() if any(span.memory in results and span.offset not in moving for span in statement.spans):
                return False
    return True


def turns_are_independent(node: Node, specs: Sequence[Spec], overwritten: Collection[int] = ()) -> bool:
    """If so, and its code `suits_cores` or `suits_device`, they may run at once. `overwritten` carries do not count."""
    op = node.op
    assert isinstance(op, Loop)
    results = [value for at, value in enumerate(node.results) if at not in overwritten]
    if op.length is None or op.stops or node.binds or any(is_tiny(specs[value].shape) for value in results):
        return False
    (body,), footprints = op.bodies, _Footprints(op.carries)
    carries = {at: at for at in range(op.carries) if at not in overwritten}
    try:
        if footprints.follow(body, carries) != carries:
            return False
    except _EntangledError:
        return False
    *outside, counter = [symbol for _, symbol in body._size_inputs]
    return all(
        _keep_apart(list(dict.fromkeys(windows)), counter, set(outside)) for windows in footprints.windows if windows
    )


class _Footprints:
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
                index = substitute(op.index, self._indices)
                if never_negative(index, {}) or all(never_negative(each, {}) for each in as_remainder(index) or [-1]):
                    self._indices[node.binds[0][0]] = index
            elif not used or isinstance(op, Savepoint):
                continue
            elif isinstance(op, Slice | Update) and used.keys() == {0}:
                shape = op.shape if isinstance(op, Slice) else body._specs[node.operands[1]].shape
                starts = tuple([substitute(start, self._indices) for start in op.starts])
                self.windows[used[0]].append(_Window(starts, op.steps, shape, isinstance(op, Update)))
                carries.update({node.results[0]: used[0]} if isinstance(op, Update) else {})
            elif isinstance(op, Reshape) and op.shape == body._specs[node.operands[0]].shape:
                carries[node.results[0]] = used[0]
            elif isinstance(op, ControlFlow):
                carries.update({node.results[at]: carry for at, carry in self._through(op, used).items()})
            else:
                raise _EntangledError
        return {at: carries[value] for at, value in enumerate(body._outputs) if value in carries}

    def _through(self, op: ControlFlow, used: Mapping[int, int]) -> dict[int, int]:
        first, *others = [self.follow(body, used) for body in op.bodies]
        if isinstance(op, Loop):
            others = [{at: carry for at, carry in used.items() if at < op.carries + op.sliced}]
        if any(other != first for other in others):
            raise _EntangledError
        return first


def _keep_apart(windows: list[_Window], counter: Symbol, outside: set[Symbol]) -> bool:
    """Whether no turn touches what another writes."""
    axes = range(len(windows[0].starts))
    if any(_share_a_band(windows, axis, counter, outside) for axis in axes) or _spell_counter(
        windows, counter, outside
    ):
        return True
    pairs = [(ours, theirs) for ours in windows if ours.is_written for theirs in windows]
    return len(pairs) <= _MOST_PAIRS and all(
        any(_share_a_band(pair, axis, counter, outside) or _never_meet(*pair, axis, counter, outside) for axis in axes)
        for pair in pairs
    )


def _spell_counter(windows: Sequence[_Window], counter: Symbol, outside: set[Symbol]) -> bool:
    """Whether all start at the digits of the counter, as under `np.ndindex`, and are one element long there."""
    first = windows[0].starts
    digits = [x for at, x in enumerate(first) if all(each.starts[at] == x and each.shape[at] == 1 for each in windows)]
    divisions = dict(filter(None, map(as_remainder, digits)))
    rest: Extent = counter.size
    while rest not in digits and rest in divisions and symbols_of([divisions[rest]]) <= outside:
        rest //= divisions[rest]
    return rest in digits


def _never_meet(written: _Window, other: _Window, axis: int, counter: Symbol, outside: set[Symbol]) -> bool:
    """Whether along `axis` they take turns, as odd and even elements do, or `other` stays to one side."""
    (start, length), (other_start, other_length) = [(x.starts[axis], x.shape[axis]) for x in (written, other)]
    if written.steps[axis] != 1 or other.steps[axis] != 1:
        return False
    if symbols_of([other_start, other_length]) <= outside:
        gaps = start - other_start - other_length, other_start - start - length
        return any(never_negative(gap, {}) for gap in gaps)
    stride, shift = substitute(start, {counter: 1}) - substitute(start, {counter: 0}), other_start - start
    if not (isinstance(stride, int) and isinstance(shift, int) and stride and length == other_length == 1):
        return False
    return symbols_of([start - stride * counter.size]) <= outside and shift % stride != 0


def _share_a_band(windows: Sequence[_Window], axis: int, counter: Symbol, outside: set[Symbol]) -> bool:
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
