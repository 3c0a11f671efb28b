"""NumPy's functions on objects that are like arrays, when the call cannot be made outside."""

from __future__ import annotations

from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend import calls
from tensorbackend.frontend.objects import Member, Object
from tensorbackend.tracing.nested import leaves, state_of
from tensorbackend.tracing.trace import refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

_DISPATCHED = type(np.sum)


def overridden(capture: Capture, call: calls.Call, *, is_ours: bool) -> Any:
    """What NumPy would have the objects do, followed. NotImplemented if it would only convert them.

    `is_ours` says that we have a version of the function.
    """
    function, args, kwargs = call[:3]
    given = leaves((args, kwargs), opens=False)
    if isinstance(ufunc := getattr(function, "__self__", function), np.ufunc):
        given_as = (capture.for_use(ufunc, True), "__call__") if ufunc is function else (ufunc, function.__name__)
        for x in _having("__array_ufunc__", given):
            if (answer := x.__array_ufunc__(*given_as, *args, **kwargs)) is not NotImplemented:
                return answer
    elif type(function) is _DISPATCHED:
        takers = _having("__array_function__", given)
        kinds = tuple([capture.root(state_of(x).kind) for x in takers])
        for x in takers:
            if (answer := x.__array_function__(function, kinds, args, kwargs)) is not NotImplemented:
                return answer
        function = getattr(function, "__wrapped__", None)
    if call.name.startswith("numpy.") and _having("__array__", given):
        if type(function) is FunctionType:  # `np.mean` calls an object's own `mean`, for instance.
            return capture.rebuilt(capture.watch.fixed(function, call.name))(*args, **kwargs)
        if not is_ours:
            raise refuse(capture.objection(call) or f"{call.name} cannot be traced")
    return NotImplemented


def _having(method: str, given: list[Any]) -> list[Any]:
    return [x for x in given if isinstance(state := state_of(x), Object) and state.member(method)[0] is Member.FUNCTION]
