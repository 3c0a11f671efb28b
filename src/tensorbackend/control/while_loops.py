"""A loop that runs until its data say so."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorbackend.control.bodies import Body
from tensorbackend.control.branches import truth_of
from tensorbackend.control.carries import Carry
from tensorbackend.control.scans import record_loop, trace_turn
from tensorbackend.frontend import followed, traced_call
from tensorbackend.frontend.wrappers import require_callable
from tensorbackend.tracing.convert import as_kept
from tensorbackend.tracing.trace import Trace, Value


def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """`while cond_fun(carry): carry = body_fun(carry)`, from `init_val`, which may be nested. Gives the last carry.

    Both functions are traced once, so the carry must keep its shapes and dtypes. `jvp` passes through it; a reverse
    pass cannot.
    """
    require_callable(cond_fun)
    require_callable(body_fun)

    def call(trace: Trace, init: Any) -> Any:
        carry = Carry(init)

        def goes_on(state: Sequence[Value]) -> Value:
            return truth_of(followed(cond_fun)(carry.nested(state)), "the condition of a while_loop")

        def turn(_: Trace, state: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            following = carry.flat(followed(body_fun)(carry.nested(state[1:])))
            return [goes_on(following) if carry.is_settled else state[0], *following], []

        def traced() -> Body:
            return trace_turn(trace, turn, [as_kept(True)._value, *carry.values], [], None)

        body = carry.settled(traced, first=1)
        return carry.final(record_loop(trace, body, [goes_on(carry.values), *carry.values], [], None, False)[0][1:])

    return traced_call(call, init_val)
