"""Calls that a loop makes while it runs, to show how it is getting on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend import calls, trust
from tensorbackend.frontend.control.draws import draw
from tensorbackend.frontend.control.slots import UNBOUND
from tensorbackend.frontend.libraries import StandIn
from tensorbackend.frontend.text import Text
from tensorbackend.ops.control import Callback
from tensorbackend.ops.views import inverse
from tensorbackend.program.dtypes import FLOAT64, INT64
from tensorbackend.program.sizes import Extent
from tensorbackend.program.source import as_tuple
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.layout import in_order, memory_order
from tensorbackend.tracing.nested import is_undecided, state_of
from tensorbackend.tracing.numbers import as_number
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import Value, current, refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture


def call_back(capture: Capture, call: calls.Call, *, is_silent: bool) -> Any:
    """Have `call` made at this point of each turn."""
    if (drawn := draw(capture, call)) is not NotImplemented:
        return drawn
    flow = capture.flow
    is_clock = trust.is_clock(call.name)
    if not flow.may_have_effects or not (is_silent or is_clock or calls.is_writer(call)):
        raise refuse(f"{call.name} cannot be traced, and is called in a loop or a branch on data")
    flow.note_effect()
    if not flow.save():
        raise refuse(f"{call.name} is called from code that Python could not go on in")
    if capture.plain is not None:
        return calls.outside(capture, call)
    writer = _Writer(capture)
    expression = f"{capture.watch.constant(call.via)}{writer.arguments(call)}"
    specs = (Spec(INT64 if call.name.endswith("_ns") else FLOAT64),) * is_clock
    given = f"[{capture.watch.constant(np.array)}({expression})]" if is_clock else f"({expression}, None)[1]"
    capture.hosted.append(f"lambda *out: {given}")
    results = current().record(Callback(len(capture.hosted) - 1, tuple(writer.sizes[::-1]), specs), writer.operands)
    time = as_number(wrap(results[0], Kind.SCALAR)) if is_clock else None
    del writer
    flow.save()
    return time


class _Writer:
    """Expressions over `out`, which holds the operands from the front and the sizes from the back."""

    def __init__(self, capture: Capture) -> None:
        self._capture, self._constant = capture, capture.watch.constant
        self.operands: list[Value] = []
        self.sizes: list[Extent] = []

    def arguments(self, call: calls.Call) -> str:
        keywords = ", ".join(f"{self._constant(name)}: {self._build(value)}" for name, value in call.kwargs.items())
        return f"({self._build(call.function)}, {as_tuple(map(self._build, call.args))}, {{{keywords}}})"

    def _build(self, obj: Any) -> str:
        capture, kind, state = self._capture, type(obj), state_of(obj)
        if kind in (Array, calls.ShownArray):
            return self._array(obj if kind is Array else obj.copy)
        if kind is SymInt:
            self.sizes.append(obj._extent)
            return f"out[-{len(self.sizes)}]"
        if is_undecided(obj):
            if not capture.flow.suppose(state.when(lambda each: each is not UNBOUND)):
                state.decided()
            *others, (_, last) = [pair for pair in state.alternatives if pair[1] is not UNBOUND]
            cases = [f"{self._build(x)} if {self._build(when)} else " for when, x in others]
            return f"({''.join(cases)}{self._build(last)})"
        if isinstance(state, Text) and state.recipe is not None:
            return self._constant(calls.called) + self.arguments(state.recipe)
        if state is not None and state.place is not None and state.is_foreign and not state.pending(obj):
            return state.place.name
        if kind is StandIn or (state is None and capture.is_constant(obj)):
            return self._constant(obj.real if kind is StandIn else obj)
        if kind in (tuple, list, dict):
            items = as_tuple(map(self._build, obj.items() if kind is dict else obj))
            return f"{kind.__name__}({items})"
        raise refuse(f"a {obj.__class__.__name__} is shown in a loop or a branch on data")

    def _array(self, x: Array) -> str:
        order = memory_order(x)
        self.operands.append(in_order(x, order))
        given = self._capture.where_it_belongs(f"out[{len(self.operands) - 1}]", x)
        if x._kind is not Kind.ARRAY:
            return f"{given}[()]" if x._kind is Kind.SCALAR else f"{given}.item()"
        return self._capture.as_given(f"{given}.copy().transpose({inverse(order)})", x._kind)
