"""The traces that unpickled copies of one function share: a worker may be sent it anew with every task.

Such a trace is handed the function with each call, and checks all that it reads through it. So sharing one with a
function that merely looks alike costs a check, and never gives a wrong answer.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

_FUNCTIONS_KEPT, _TRACES_KEPT = 32, 8


def shared_traces(function: Callable[..., Any], backend: Hashable, strict: bool) -> deque[Callable[..., Any]]:
    """The latest first."""
    while isinstance(function, partial) or hasattr(function, "__wrapped__"):
        function = function.func if isinstance(function, partial) else function.__wrapped__
    code: Any = getattr(function, "__code__", type(function))
    return _traces(code, backend, strict)


@lru_cache(maxsize=_FUNCTIONS_KEPT)
def _traces(code: Hashable, backend: Hashable, strict: bool) -> deque[Callable[..., Any]]:
    return deque(maxlen=_TRACES_KEPT)
