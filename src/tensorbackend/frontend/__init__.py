"""Runs users' Python for a trace without patching anything.

A function is rebuilt over globals that we control. What it reads through them, its closure and its arguments is
replaced by a shadow: an array by a traced one, `np.sum` by a stand-in, a helper by a rebuilt one. A call that can be
neither followed nor trusted is made for real. For `jit`, each read is also written down, so that a later call can check
that it would read the same.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from tensorbackend.frontend import trust
from tensorbackend.frontend.capture import Capture
from tensorbackend.frontend.functions import builtins_of
from tensorbackend.frontend.once import Pure, traced_call
from tensorbackend.tracing import nested
from tensorbackend.tracing.trace import CURRENT

__all__ = ["followed", "shadow_of", "traced_call"]


def followed(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, such that the current trace sees all that it does."""
    return partial(_call, f)


def _call(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    trace = CURRENT.get()
    if trace is None:
        return f(*args, **kwargs)
    if (capture := trace.root.frontend) is not None:
        return _inside(capture, f, args, kwargs)
    capture = Pure(trace.root)
    with capture.following_python():
        args, kwargs = nested.mapped(lambda leaf: _shadow(capture, leaf), (args, kwargs))
        returned = nested.opened(nested.of_one_type(_inside(capture, f, args, kwargs)))
        capture.finish(None)
    return returned


def _shadow(capture: Capture, leaf: Any) -> Any:
    return capture.for_use(capture.root(leaf, "an argument"))


def shadow_of(capture: Capture, f: Any) -> Any:
    """Of a function that `jit`, `grad` or their like has been given."""
    if (found := builtins_of(f)) is not None and found.capture is not capture and found.capture.plain is not None:
        f = found.capture.plain.real(f)  # A pullback has kept it from an earlier trace.
    # What traced code passes is a shadow already, or its own.
    is_real = capture.depth == 0 or (type(f) is FunctionType and type(f.__globals__) is dict)
    if is_real and nested.state_of(f) is None and builtins_of(f) is None:
        capture.note_owner(trust.package_of(f))
        return capture.root(f)
    return f


def _inside(capture: Capture, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    f = shadow_of(capture, f)
    capture.depth += 1
    try:
        return capture.for_use(f, True)(*args, **kwargs)
    finally:
        capture.depth -= 1
