"""A loop that cannot be compiled as one, and is too long to unroll, runs in Python. Its turns may still be compiled.

To the rest of the function it is one outside call, which is given the loop's variables.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from itertools import islice
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorbackend.frontend import calls, rewriter
from tensorbackend.frontend.control import sources
from tensorbackend.frontend.control.constructs import Construct
from tensorbackend.frontend.control.slots import UNBOUND, Snapshot, empty
from tensorbackend.frontend.mirrors import contents
from tensorbackend.frontend.rewriter import Jump
from tensorbackend.tracing.nested import DICTS, is_undecided, state_of

if TYPE_CHECKING:
    from tensorbackend.frontend.control.rolling import Rolling

STEPPED = "a loop in Python"
"""The name of that call."""


class Unrolling(NamedTuple):
    """A loop that is being unrolled, and could be stepped instead."""

    loop: Construct
    turns: int
    reason: str
    """Why it is not compiled as a loop."""
    cuts: int
    cost: float
    """As they were when it began."""


def as_function(loop: Construct) -> FunctionType | None:
    """See `rewriter.outlines`."""
    body = loop.blocks[0]
    if str(body.__globals__["__name__"]).startswith("tensorbackend."):
        return None  # Our own functions are not followed when they are called.
    if (code := rewriter.outlined(body.__code__, loop.site, tuple(sorted(loop.cells)))) is None:
        return None
    return FunctionType(code, body.__globals__, None, None, tuple([loop.cells[name] for name in code.co_freevars]))


def step(flow: Rolling, loop: Construct, iterable: Any, start: int) -> Jump | None:
    """Gives the signal that ended it."""
    capture, function = flow.capture, as_function(loop)
    assert function is not None
    empty(loop.dead)
    given = capture.stepper(loop.key), function, sources.recipe_of(iterable), start
    cuts = capture.cuts
    try:
        for cell in function.__closure__ or ():
            _settle(flow, loop, cell)
        return _signal(calls.outside(capture, calls.Call(_run, given, {}, STEPPED, holds=True)))
    except Exception:
        if capture.cuts == cuts and capture.plain is None:
            capture.cannot_step(loop.key)
        raise


def go_on(flow: Rolling, function: FunctionType, items: Any) -> Jump | None:
    """Once Python has taken over. It would be several times slower in the rewritten blocks."""
    assert flow.capture.plain is not None
    return _signal(flow.capture.plain.call(function, items))


def _settle(flow: Rolling, loop: Construct, cell: Any) -> None:
    """Have a variable hold what can be handed over."""
    box = contents(cell)
    if box and is_undecided(box[0]) and flow.decide(state_of(box[0]).when(lambda each: each is UNBOUND)):
        empty([cell])
    elif box and type(box[0]) is list:
        # If a container stayed the trace's own, all that the loop puts in it would have to be read back.
        if (state := flow.shadow_list(Snapshot(flow.capture, loop.blocks), box)) is not None:
            state.has_looped = True
    elif box and type(box[0]) in (*DICTS, set, deque, Counter) and id(box[0]) not in flow.capture.origins:
        slots = Snapshot(flow.capture, loop.blocks).slots_of(box) or ()
        call = calls.Call(_copied, (box.pop(),), {}, STEPPED, holds=True)
        shadow = calls.outside(flow.capture, call) if slots else None
        for slot in slots:
            slot.set(shadow)


def _copied(container: Any) -> Any:
    return container.copy()


def _run(stepper: Callable[..., Any], function: Callable[..., Any], recipe: Any, start: int) -> Any:
    items = sources.real(recipe)
    return stepper(function, islice(items, start, None) if start else items)


def _signal(answer: Any) -> Jump | None:
    return None if answer is None else Jump(int(answer[0]), answer[1])
