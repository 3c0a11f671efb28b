"""Runs loops and branches whose bodies are compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from tensorbackend.program.program import Program
from tensorbackend.program.regions import Nesting, Run
from tensorbackend.runtime.context import Context

if TYPE_CHECKING:
    from tensorbackend.runtime.executable import Executable

_KNOWN: WeakKeyDictionary[Program, Executable] = WeakKeyDictionary()


def compiled(op: Nesting, context: Context, on_build: Callable[[], None]) -> Callable[..., tuple[Any, ...]]:
    """A function from the operands of `op`, whose sizes are ints, to its results."""

    def ready(body: Program) -> Run:
        return lambda *inputs: executable_of(body).run(context, inputs, on_build)

    bodies: Sequence[Run] = list(map(ready, op.bodies))
    return lambda *operands: op.run(context._xp, bodies, operands)


def executable_of(body: Program) -> Executable:
    from tensorbackend.runtime.executable import Executable

    if body not in _KNOWN:
        _KNOWN[body] = Executable(replace(body))  # A twin, so that the entry does not keep its own key alive.
    return _KNOWN[body]
