"""Text that is made from traced values. It is formatted on each call, from the real ones, when it is needed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend import calls, rewriter
from tensorbackend.frontend.objects import Object
from tensorbackend.frontend.shadows import OPERATORS, new_shadow, real_part
from tensorbackend.frontend.watch import Place
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.nested import is_undecided, leaves, mapped, state_of
from tensorbackend.tracing.numbers import note_text
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import Value

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

_CONVERSIONS: dict[int, Callable[[Any], Any]] = {-1: lambda x: x, ord("s"): str, ord("r"): repr, ord("a"): ascii}
_FORMS: dict[str, Any] = {
    "concatenate": lambda *parts: "".join(parts),
    "field": lambda value, conversion, specification: format(_CONVERSIONS[conversion](value), specification),
    "percent": lambda form, values: form % values,  # The tracer knows this `%` when it sees it.
}
_EDITS = ("center", "format", "ljust", "lower", "lstrip", "replace", "rjust", "rstrip", "strip", "upper", "zfill")


class Text(Object):
    """A string whose value the trace does not depend on. Whatever needs that value makes it depend."""

    def __init__(self, capture: Capture, place: Place | None, recipe: calls.Call | None = None) -> None:
        super().__init__(capture, str, place)
        self._is_foreign, self.recipe = True, recipe
        self.floats: list[Value] = []
        """What it spells that has a derivative, which would be lost if it were parsed."""
        self._value: str | None = None
        capture.has_text = True

    def get(self, shadow: Any, name: str, frame: FrameType) -> Any:
        if name == "__class__" or not hasattr(str, name):
            return super().get(shadow, name, frame)
        return partial(made, self.capture, getattr(str, name), shadow) if name in _EDITS else self._method(shadow, name)

    def _method(self, shadow: Any, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: getattr(str(shadow), name)(*mapped(forced, args), **kwargs)

    def operate(self, shadow: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name in ("__add__", "__radd__") and isinstance(args[0], str):
            return made(self.capture, OPERATORS[name], shadow, *args)
        return OPERATORS[name](self.value(shadow), *map(forced, args))

    def made_real(self, plain: Any) -> Any:
        assert self.recipe is not None
        args, kwargs = mapped(
            lambda x: real_part(plain, x.copy if type(x) is calls.ShownArray else x), self.recipe[1:3], opens=False
        )
        return self.recipe.function(*args, **kwargs)

    def value(self, shadow: Any) -> str:
        watch = self.capture.watch
        if self._value is None:
            if self.place is None:
                calls.outside(self.capture, calls.Call(str, (shadow,), {}, "str", holds=True, is_used=False))
            assert self.place is not None
            self._value = watch.same_value(self.place, watch.look(self.place))
            for value in self.floats:
                note_text(value, self._value)
        return self._value


def forced(leaf: Any) -> Any:
    if (state := state_of(leaf)) is None or state.kind is not str:
        return leaf
    return state.value(leaf) if isinstance(state, Text) else state.real


def made(capture: Capture, function: Callable[..., str], /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, which only turns values into text."""
    if capture.plain is not None:
        return capture.plain.call(function, *args, **kwargs)
    parts = leaves((args, kwargs), opens=False)
    call = calls.Call(function, args, kwargs, "a text", holds=True)
    if not any(type(part) in (Array, SymInt) or state_of(part) for part in parts):
        return function(*args, **kwargs)
    is_rolled = bool(capture.flow.bodies) and (capture.defers_text or capture.trace.is_single_use)
    if not (is_rolled or (capture.watch.is_kept and all(map(capture.can_call_with, parts)))):
        return function(*args, **kwargs)
    floats = [x._value for x in parts if type(x) is Array and x._storage.value.has_derivative]
    floats += [value for x in parts if isinstance(state := state_of(x), Text) for value in state.floats]
    if (recipe := calls.by_value(call)) is not None and _can_format(call):
        text = new_shadow(Text(capture, None, recipe))
        capture.texts.append(text)
    else:
        text = calls.outside(capture, call)
    if isinstance(state := state_of(text), Text):
        state.floats = floats
    return text if capture.defers_text or is_rolled else forced(text)


def _can_format(call: calls.Call) -> bool:
    """Whether values of these types have such a text. If not, the error must come where the function has it."""

    def sample(leaf: Any) -> Any:
        if is_undecided(leaf):
            return sample(state_of(leaf).alternatives[-1][1])
        if type(leaf) is not Array:
            return 1 if type(leaf) is SymInt else "" if state_of(leaf) else leaf
        # No int can be made of a NaN.
        one = np.full((2,) * min(leaf.ndim, 2), np.nan if leaf.dtype.kind == "f" else 1, leaf.dtype)
        return one if leaf._kind is Kind.ARRAY else one[()] if leaf._kind is Kind.SCALAR else one.item()

    args, kwargs = mapped(sample, (call.args, call.kwargs), opens=False)
    try:
        return type(call.function(*args, **kwargs)) is str
    except Exception:
        return False


def hooks(capture: Capture) -> dict[str, Callable[..., Any]]:
    """What rewritten code calls."""

    def method(receiver: Any, name: str) -> Any:
        if type(receiver) is not str:
            return getattr(receiver, name)
        if name == "join":
            return lambda parts: made(capture, str.join, receiver, list(parts))
        return partial(made, capture, str.format, receiver)

    return {
        rewriter.TEXT: lambda form, *args: made(capture, _FORMS[form], *args),
        rewriter.TEXT_METHOD: method,
        rewriter.TEXT_VALUE: forced,
    }
