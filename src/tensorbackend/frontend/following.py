"""Decides whether a call of a library's Python is followed, run as it is, or made outside."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, MappingView
from types import CellType
from typing import TYPE_CHECKING, Any

from tensorbackend.frontend import trust
from tensorbackend.frontend.calls import (
    HOLDERS,
    Call,
    followed_frames,
    handed,
    is_forced,
    no_derivative,
    outside,
    reached,
    varies,
)
from tensorbackend.program.dtypes import UnsupportedDTypeError
from tensorbackend.program.sites import user_site
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.nested import mapped, state_of
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import refuse, withdraw

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture


def follow(capture: Capture, call: Call, run: Callable[[], Any]) -> Any:
    """A call of a library's Python, which may be as good as the user's own at handling traced arrays.

    `run` follows it. If that fails, tracing begins again and the call is made outside.
    """

    def followed() -> Any:
        capture.following += 1
        capture.followed_calls += 1
        try:
            return run()
        finally:
            capture.following -= 1

    if trust.reads_patterns(call.name):
        return outside(capture, call)
    if capture.following:
        return outside(capture, call) if _is_aside(capture, call) else followed()
    states = [state for leaf in handed(call) if (state := state_of(leaf)) is not None and state.kind in (list, dict)]
    opens = bool(states) and all(state.place and state.place.is_argument and not state.is_foreign for state in states)
    if call.name.partition(".")[0] in HOLDERS:
        return outside(capture, call)
    # An object of the library's may hold a differentiated value from an earlier call.
    why = capture.objection(call) or (
        capture.is_differentiating and _hides_derivative(call) and no_derivative(call.name)
    )
    if not why and not any(map(varies, handed(call, opens=opens))):
        return outside(capture, call)
    is_for_once = capture.trace.is_single_use or capture.is_pure
    if is_for_once and trust.takes_any_array(call.name):
        return _as_it_is(capture, call)
    key = call.name, user_site()
    if why := why or (is_for_once and no_derivative(call.name)):
        return _or_refuse(capture, call, followed, why)
    if capture.is_left_outside(key):
        return outside(capture, call)
    cuts, capture.on_trial = capture.cuts, key
    try:
        return followed()
    except Exception:
        if capture.cuts == cuts:
            capture.leave_outside(key)
        elif capture.trace.refusal is not None:
            capture.leave_outside_next_time(key)
        raise
    finally:
        capture.on_trial = None


def _as_it_is(capture: Capture, call: Call) -> Any:
    """Where no later call is to read anything again, it may have its real objects, which is many times faster."""
    function, args, kwargs = mapped(capture.unshadowed, (call.function, call.args, call.kwargs))
    why = capture.objection(call) or no_derivative(call.name)
    return _or_refuse(capture, call, lambda: without_hashed_sizes(capture, function, args, kwargs), why)


def _is_aside(capture: Capture, call: Call) -> bool:
    """Whether a library that has to be followed turns to what need not be: another library, or its real objects.

    xarray's work on its indexes is an example. It would end in many outside calls, where this makes one.
    """
    package, caller = call.name.partition(".")[0], next(followed_frames(), None)
    if package == "scipy" or caller is None or not is_forced(capture) or call.name.endswith(("__hash__", "__eq__")):
        return False
    states = [state for leaf in handed(call) if (state := state_of(leaf)) is not None and state.place is not None]
    is_real = any(state.kind is dict or (state.is_foreign and getattr(state, "is_instance", False)) for state in states)
    is_another = caller.f_globals["__name__"].partition(".")[0] != package
    return (is_real or is_another) and not lazy_parts(call) and capture.objection(call) is None


def lazy_parts(call: Call) -> list[Any]:
    """The iterators and views that traced code made and the callee gets, whose items may be traced."""
    return [x for x in reached(call) if state_of(x) is None and issubclass(type(x), Iterator | MappingView)]


def _hides_derivative(call: Call) -> bool:
    """Whether one of its lazy parts holds a differentiated value."""
    waiting, seen = lazy_parts(call), dict[int, Any]()
    while waiting:
        # A generator refers to its variables, and also to its function, whose globals `reached` leaves alone.
        for x in reached(Call(None, tuple(gc.get_referents(waiting.pop())), {}, "")):
            if type(x) is Array and x._storage.value.has_derivative:
                return True
            if id(x) not in seen and state_of(x) is None and issubclass(type(x), Iterator | MappingView | CellType):
                seen[id(x)] = x
                waiting.append(x)
    return False


def without_hashed_sizes(capture: Capture, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A library may keep what it has worked out for a shape, which must then hold no traced size."""
    trace = capture.trace
    before, trace.hashing = trace.hashing, "refused"
    try:
        try:
            return function(*args, **kwargs)
        except TypeError:
            if trace.hashing != "tried":
                raise
        trace.hashing = "fixed"
        args, kwargs = mapped(lambda leaf: int(leaf) if type(leaf) is SymInt else leaf, (args, kwargs))
        return function(*args, **kwargs)
    finally:
        trace.hashing = before


def _or_refuse(capture: Capture, call: Call, run: Callable[[], Any], why: str) -> Any:
    """What `run` gives. If something inside it cannot be traced, the error names the call that the user wrote."""
    trace = capture.trace
    before, trace.callee = trace.callee, trace.callee or call.name
    try:
        return run()
    except Exception as error:
        if capture.is_abandoned or (trace.refusal is None and not isinstance(error, UnsupportedDTypeError)):
            raise
        withdraw(None)
        raise refuse(why) from error
    finally:
        trace.callee = before
