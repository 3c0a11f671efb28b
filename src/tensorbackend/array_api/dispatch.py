"""How a function of the namespace is run: recorded in a trace, or else by the backend's library."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from tensorbackend.array_api.devices import context_for
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.direct import call_directly
from tensorbackend.tracing.eager import eagerly
from tensorbackend.tracing.trace import CURRENT

_Function = TypeVar("_Function", bound=Callable[..., Any])


def standard(composed: _Function) -> _Function:
    """For a function of the standard that gives arrays. Its body says how it is composed of primitives."""
    code = composed.__code__
    extension = composed.__module__.rpartition(".")[2]
    name = f"{extension}.{composed.__name__}" if extension in ("linalg", "fft") else composed.__name__
    # The library may take more, which would then fail under `jit`.
    most = math.inf if code.co_flags & inspect.CO_VARARGS else code.co_argcount
    keywords = frozenset(code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount])
    reads_data, is_cast = not name.endswith("_like"), name == "astype"

    @wraps(composed)
    def function(*args: Any, **kwargs: Any) -> Any:
        if (trace := CURRENT.get()) is not None:
            return trace.call(composed, args, kwargs)
        if len(args) <= most and (not kwargs or keywords.issuperset(kwargs)):
            if "device" not in kwargs:
                answer = call_directly(Array, name, args, kwargs)
            else:
                device = (rest := dict(kwargs)).pop("device")
                answer = call_directly(Array, name, args, rest, None if device is None else context_for(device))
            if type(answer) is Array:
                if not reads_data:
                    answer._varies = False
                elif is_cast and not kwargs.get("copy", True) and type(x := args[0]) is Array:
                    return x if x.dtype == answer.dtype else answer  # NumPy copies a scalar regardless.
                return answer
            if isinstance(answer, tuple | list):
                return tuple(answer) if type(answer) is list else answer
        return eagerly(composed, *args, **kwargs)

    return cast(_Function, function)
