"""Rough times for the code of a routine, which decide when it polls and when it shares a loop."""

from __future__ import annotations

from tensorbackend.kernels.form import Let
from tensorbackend.kernels.routine import Ask, Body, Branch, Read, Repeat, Sample, Set, Start, Write, walk
from tensorbackend_numpy.codegen.arithmetic import is_call
from tensorbackend_numpy.random.samplers import SAMPLERS

_SLOW = "div", "rem", "sqrt", "floor_div", "floor_mod"
_LANES = 4


def is_innermost(loop: Repeat) -> bool:
    return not any(isinstance(statement, Repeat | Start | Ask) for statement in walk(loop.body))


def turn_nanoseconds(loop: Repeat) -> int:
    """Without the loops and launches in it, which pay for themselves."""
    is_straight = not any(isinstance(statement, Branch | Set | Repeat | Sample) for statement in loop.body)
    return int(_nanoseconds(loop.body) / (_LANES if is_straight else 1)) + 1


def _nanoseconds(body: Body) -> float:
    total = 0.0
    for statement in body:
        if isinstance(statement, Branch):
            total += 0.3 + (not statement.is_rare) * max(
                _nanoseconds(statement.if_true), _nanoseconds(statement.if_false)
            )
        elif isinstance(statement, Let):
            total += 8 if is_call(statement) else 2 if statement.op in _SLOW else 0.12 * (statement.op != "const")
        elif isinstance(statement, Sample):
            total += SAMPLERS[statement.sampler].nanoseconds
        else:
            total += 0.25 * isinstance(statement, Read | Write)
    return total
