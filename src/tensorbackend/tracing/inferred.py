"""An op on operands of known sizes, with all that follows from those two alone. That is worked out once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from tensorbackend.ops.elementwise import Ufunc
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Op, is_builtin
from tensorbackend.program.payload import op_key, symbols_in
from tensorbackend.program.recorder import infer
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.namespace import Namespace

_MOST = 1 << 13
_known: dict[Hashable, Inferred | None] = {}


class Inferred:
    """Equal ones are mostly one object, so that a key that holds one is quick to hash."""

    __slots__ = ("_bound", "as_maker", "identity", "inexact", "op", "operands", "results", "rules", "several")

    def __init__(self, op: Op, identity: Hashable, operands: Sequence[Spec]) -> None:
        self.op, self.identity, self.operands = op, identity, operands
        self.results, self.several = infer(op, Guards(), operands)
        self.inexact = [spec.dtype.kind in "fc" for spec in self.results]
        self.as_maker = bool(operands) and self
        """What a call's signature holds for an operand that this made. Constants are left out, since they are many."""
        self.rules: dict[Hashable, Any] = {}
        """For `transforms` to keep its derivatives in."""
        self._bound: tuple[Any, Any] = None, None

    def on(self, xp: Namespace) -> Callable[..., Any]:
        """Its op's `evaluate`, as a function of the operands alone."""
        if (bound := self._bound)[0] is not xp:
            op: Any = self.op
            is_plain = type(op).evaluate is Ufunc.evaluate
            function = op.library_function(xp, self.operands[0].dtype) if is_plain else partial(op.evaluate, xp)
            bound = self._bound = xp, function
        return bound[1]


def inferred(op: Op, operands: Sequence[Spec]) -> Inferred | None:
    """None for users' ops, those with bodies or effects, and those in or after which a size is not an int."""
    if not is_builtin(op) or op.effects or op._gives_size or isinstance(op, ControlFlow):
        return None
    identity: Any = type(op), op_key(op)
    key = identity, *[(spec.dtype, spec.shape) for spec in operands]
    try:
        return _known[key]
    except KeyError:
        found = Inferred(op, identity, operands) if are_fixed(operands) and not symbols_in(op) else None
    return keep(_known, key, found if found and are_fixed(found.results) else None)


def keep(cache: dict[Any, Any], key: Hashable, item: Any) -> Any:
    """Put `item` in a cache that is emptied when it is full, and give it back."""
    if len(cache) >= _MOST:
        cache.clear()
    cache[key] = item
    return item


def are_fixed(specs: Sequence[Spec]) -> bool:
    return all(type(extent) is int for spec in specs for extent in spec.shape)
