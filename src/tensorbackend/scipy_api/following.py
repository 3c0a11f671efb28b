"""For a version of SciPy's function that has loops or objects, and so is followed as the user's code is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

FOLLOWED: set[Callable[..., Any]] = set()


def followed(function: _Function) -> _Function:
    """When Python takes over from a loop it goes on with real arrays, so it may use only what NumPy's have."""
    FOLLOWED.add(function)
    return function


class Follow(NamedTuple):
    """What a version answers, once it has seen that it can do the call, to have the front end follow `function`.

    NotImplemented has it follow SciPy's own.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
