"""Loops and branches that `scan`, `while_loop` and `cond` cannot spell, and the ops on sizes that their bodies hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tensorbackend as tb
from tensorbackend.ops.checks import CheckSizes, Holds, Position
from tensorbackend.ops.control import If, Loop
from tensorbackend.ops.creation import SizeValue
from tensorbackend.ops.elementwise import UFUNCS
from tensorbackend.ops.views import Concatenate, Slice, Update
from tensorbackend.program.guards import AN_INDEX
from tensorbackend.program.payload import with_sizes
from tensorbackend.program.sizes import Extent, Size, Symbol
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.regions import Region, close
from tensorbackend.tracing.trace import Trace, Value, current
from tensorbackend_conformance.rows import Row
from tensorbackend_conformance.samples import fixed, plain

_N, _LENGTH = Symbol("n"), 79
VECTOR = plain((_LENGTH,))
Built = Callable[..., Sequence[Value]]


def _loop(turn: Built, carries: Sequence[Value], length: Extent | None, *, ragged: bool = False, **options: Any) -> Any:
    """`turn` takes the counter and the carries. If `ragged`, those may change their lengths."""
    with (region := Region(current())).active():
        counter = region.count_turns(length)
        specs = [tb.Spec(x.spec.dtype, [None] * x.spec.ndim) if ragged else x.spec for x in carries]
        outputs = list(map(region.adopt, turn(counter, *map(region.take, specs))))
    closed = close([(region, outputs)])
    return apply(Loop(closed.programs, closed.sizes, len(carries), length, **options), *carries, *closed.closure)


def _if(choice: Value, *arms: Built) -> Any:
    bodies = []
    for arm in arms:
        with (region := Region(current())).active():
            region.take(choice.spec)
            bodies.append((region, list(map(region.adopt, arm()))))
    closed = close(bodies)
    return apply(If(closed.programs, closed.sizes), choice, *closed.closure)


def _part(x: Value, start: Extent, length: Extent) -> Value:
    return apply(Slice((start,), (1,), (length,)), x)


def _add(a: Value, b: Value) -> Value:
    return apply(UFUNCS["add"], a, b)


def _position(index: Extent, x: Value, role: Any) -> Size:
    return apply(Position(index, x.spec.shape[0], role)).source.node.binds[0][0].size


def _head_to_tail(counter: Extent, x: Value) -> list[Value]:
    rest = x.spec.shape[0] - 2 * counter
    return [apply(Update((2 * counter,), (1,)), x, _add(_part(x, 2 * counter, rest), _part(x, 0, rest)))]


def _heads_to_tails(x: np.ndarray, turns: Sequence[int]) -> np.ndarray:
    x = x.copy()
    for turn in turns:
        x[2 * turn :] = x[2 * turn :] + x[: len(x) - 2 * turn]
    return x


def _sliding(counter: Size, x: Value) -> list[Value]:
    return [apply(Update((0,), (1,)), x, _add(_part(x, 2 * counter, 77), _part(x, 0, 77)))]


def _grown(counter: Size, x: Value) -> list[Value]:
    return [apply(Concatenate(0), x, x, x)]


def _until_short(counter: Size, goes_on: Value, x: Value) -> list[Value]:
    length = x.spec.shape[0] - 2
    return [apply(Holds(length, ">=", 75)), _part(x, 2, length)]


def _triangle(outer: Size, x: Value) -> Sequence[Value]:
    return _loop(_head_to_tail, [x], outer)


def _every_other(counter: Size, x: Value) -> Sequence[Value]:
    return _if(apply(Holds(counter % 2, "==", 1)), lambda: _head_to_tail(counter, x), lambda: [x])


def _last_part(counter: Size, x: Value) -> list[Value]:
    start = _position(-2 * counter - 73, x, "forward")
    return [_part(x, start, x.spec.shape[0] - start)]


def _unequal_arms(choice: Value, x: Value) -> Sequence[Value]:
    return _if(choice, lambda: [_add(x, x), x], lambda: [_part(x, 2, _N.size - 2), _add(x, x)])


def _checked_arm(choice: Value, x: Value) -> Sequence[Value]:
    return _if(choice, lambda: [_part(x, 2, _LENGTH)], lambda: [x])


def _traced(function: Built, *, takes_bool: bool = False) -> tb.Program:
    """`function` of a vector of any length, after a bool if it takes one."""
    with (trace := Trace()).active():
        specs = [*[tb.Spec("bool")] * takes_bool, tb.Spec("int64", [_N.size])]
        outputs = function(*map(trace.input, specs))
    return trace.recorder.freeze([value.number for value in outputs])


def _row(note: str, function: Built, expected: Any, choice: bool | None = None) -> Row:
    (node,) = _traced(function, takes_bool=choice is not None).nodes
    operands = [VECTOR] if choice is None else [fixed(choice, "bool"), VECTOR]
    return Row(with_sizes(node.op, {_N: _LENGTH}), operands, expected, ["int64"], note=note)


REGIONS = [
    _row("by its counter", lambda x: _loop(_head_to_tail, [x], 4), lambda x: _heads_to_tails(x, range(4))),
    _row("downwards", lambda x: _loop(_head_to_tail, [x], 4, reverse=True), lambda x: _heads_to_tails(x, [3, 2, 1, 0])),
    _row("of fewer than no turns", lambda x: _loop(_head_to_tail, [x], 70 - _N.size), np.copy),
    _row(
        "that stacks its counter",
        lambda x: _loop(lambda counter, x: [x, apply(SizeValue(counter))], [x], _N.size, reverse=True),
        lambda x: (x, np.arange(len(x))),
    ),
    _row("that grows", lambda x: _loop(_grown, [x], 2, ragged=True), lambda x: np.tile(x, 9)),
    _row("that shrinks", lambda x: _loop(_last_part, [x], 2, ragged=True, reverse=True), lambda x: x[-75:][-73:]),
    *(
        _row(note, lambda on, x, n=most: _loop(_until_short, [on, x], n, ragged=True, stops=True), expected, begins)
        for note, begins, most, expected in [
            ("that stops itself", True, None, lambda _, x: (False, x[6:])),
            ("that stops before its end", True, 9, lambda _, x: (False, x[6:])),
            ("that ends before it stops", True, 2, lambda _, x: (True, x[4:])),
            ("that never begins", False, None, lambda _, x: (False, x)),
        ]
    ),
    _row("in a loop", lambda x: _loop(_triangle, [x], 4), lambda x: _heads_to_tails(x, [0, 0, 1, 0, 1, 2])),
    _row("around a branch", lambda x: _loop(_every_other, [x], 4), lambda x: _heads_to_tails(x, [1, 3])),
    _row("that runs off its array", lambda x: _loop(_sliding, [x], 3), tb.ShapeError),
    _row("of the longer arm", _unequal_arms, lambda _, x: (x + x, x), True),
    _row("of the shorter arm", _unequal_arms, lambda _, x: (x[2:], x + x), False),
    _row("whose other arm would fail", _checked_arm, lambda _, x: x, False),
    _row("whose arm fails", _checked_arm, tb.ShapeError, True),
]


def _on_length(primitive: type[tb.Op], make: Callable[[Any], tb.Op], expected: Any, note: str) -> Row:
    """`make` takes a length of 77, which is symbolic."""
    answer = expected if isinstance(expected, type) else lambda _: expected
    return Row(lambda x: make(x.shape[0])(), [_OTHER], answer, ["int64"], primitive=primitive, note=note)


def _placed(index: int, role: Any, expected: Any) -> Row:
    return _on_length(Position, lambda n: Position(n - 77 + index, n, role), expected, f"of {index} as {role}")


_OTHER, _INDICES = plain((77,)), (-(2**40), -78, -77, -1, 0, 76, 77, 2**40)

SIZES = [
    _on_length(Holds, lambda n: Holds(n, "==", 77), True, "of equals"),
    _on_length(Holds, lambda n: Holds(n, "!=", 77), False, "of unequals"),
    _on_length(Holds, lambda n: Holds(n - 78, ">=", 0), False, "of a negative size"),
    _on_length(Holds, lambda n: Holds(n * 2**57, "<=", 2**62), False, "beyond int64"),
    _on_length(CheckSizes, lambda n: CheckSizes(n, "<=", 77, "it"), (), "that holds"),
    _on_length(CheckSizes, lambda n: CheckSizes(n, "<=", 76, "it"), tb.ShapeError, "that fails"),
    _on_length(CheckSizes, lambda n: CheckSizes(n, ">=", 78, AN_INDEX), IndexError, "of an index"),
    *(_placed(i, "element", range(77)[i] if -77 <= i < 77 else IndexError) for i in _INDICES),
    *(_placed(i, "forward", range(77)[i:].start) for i in _INDICES),
    *(_placed(i, "backward", range(77)[i::-1].start + 1) for i in _INDICES),
]
