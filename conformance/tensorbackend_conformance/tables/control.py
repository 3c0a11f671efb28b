"""Loops and branches, which must carry every dtype."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

import tensorbackend as tb
from tensorbackend.ops.control import If, Loop
from tensorbackend_conformance.rows import Row
from tensorbackend_conformance.rules import near
from tensorbackend_conformance.samples import fixed, plain, spiked

VECTOR, STACK = spiked((77,)), plain((7, 77), 1)


def _step(x: Any) -> Any:
    """One kernel serves every body."""
    return x * x


def _our_scan(first: Any, stack: Any) -> Any:
    return tb.scan(lambda carry, x: (carry * x, carry), first, stack)


def _scan(carry: np.ndarray, stack: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    history = []
    for x in stack:
        history.append(carry)
        carry = carry * x
    return carry, np.stack(history)


def _our_while(x: Any, turns: Any) -> Any:
    return tb.while_loop(lambda state: state[1] > 0, lambda state: (_step(state[0]), state[1] - 1), (x, turns))[0]


def _our_cond(choice: Any, x: Any) -> Any:
    return tb.cond(choice, _step, lambda x: x, x)


def _edit(x: Any, place: Any) -> tuple[Any, None]:
    """The derivative of a loop of these logs what each reads."""
    x[place + 1] *= x[place]
    return x, None


def _edits(x: np.ndarray, places: np.ndarray) -> np.ndarray:
    return reduce(lambda x, place: _edit(x, place)[0], places, x.copy())


CONTROL = [
    Row(
        lambda x, places: tb.scan(_edit, x, places)[0],
        [plain((77,)), fixed([3, 4, 9, 3, 4], "int64")],
        _edits,
        ["float64"],
        primitive=Loop,
        note="that edits",
    ),
    Row(_our_scan, [VECTOR, STACK], _scan, rule=near(8), primitive=Loop),
    Row(_our_while, [VECTOR, fixed(2, "int64")], lambda x, _: _step(_step(x)), rule=near(8), primitive=Loop),
    Row(_our_while, [VECTOR, fixed(0, "int64")], lambda x, _: x, primitive=Loop, note="of no turns"),
    Row(_our_cond, [fixed(True, "bool"), VECTOR], lambda _, x: _step(x), rule=near(8), primitive=If, note="true"),
    Row(_our_cond, [fixed(False, "bool"), VECTOR], lambda _, x: x, primitive=If, note="false"),
]
