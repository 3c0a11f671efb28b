"""How a block of statements has ended, where that may depend on data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorbackend.frontend.control.conditions import Condition
from tensorbackend.frontend.control.patterns import alternatives_of
from tensorbackend.frontend.rewriter import CONTINUE
from tensorbackend.tracing.nested import is_undecided, state_of

if TYPE_CHECKING:
    from tensorbackend.frontend.control.rolling import Rolling


def falls_through(signal: Any) -> Condition:
    return state_of(signal).when(lambda each: each is None) if is_undecided(signal) else signal is None


def jump_of(signal: Any) -> Any:
    """Where it is known not to have fallen through."""
    if not is_undecided(signal):
        return signal
    return state_of(signal).capture.flow.either([pair for pair in alternatives_of(signal) if pair[1] is not None])


def ending(flow: Rolling, signal: Any) -> Any:
    """That of a turn, with None for `continue`."""
    if not is_undecided(signal := flow.plainly(signal)):
        return None if signal is None or signal.kind == CONTINUE else signal
    jumps = [pair for pair in alternatives_of(signal) if pair[1] is not None and pair[1].kind != CONTINUE]
    if len(jumps) == len(alternatives_of(signal)):
        return signal
    return flow.either([(state_of(signal).when(lambda each: each is None or each.kind == CONTINUE), None), *jumps])
