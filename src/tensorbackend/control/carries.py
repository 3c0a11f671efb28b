"""The state of a loop, between the user's nested arrays and a body's flat values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

from tensorbackend.control.bodies import Body
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import as_array, as_kept
from tensorbackend.tracing.nested import opened
from tensorbackend.tracing.trace import Value
from tensorbackend.tracing.ufuncs import weak_type
from tensorbackend.transforms.linearize import leaves_like
from tensorbackend.transforms.rules import require_like


class Carry:
    """A loop's state. A Python number in it takes the dtype that the body gives it."""

    def __init__(self, init: Any) -> None:
        accessors, self._leaves, self._nesting = optree.tree_flatten_with_accessor(opened(init))
        self._names = [accessor.codify("the carry") for accessor in accessors]
        self._arrays = [as_kept(leaf) for leaf in self._leaves]
        self._returned: list[Array] = []

    @property
    def values(self) -> list[Value]:
        return [x._value for x in self._arrays]

    @property
    def is_settled(self) -> bool:
        """Whether what the body gave last is like what it took, in dtypes and ranks."""
        return all((a.dtype, a.ndim) == (b.dtype, b.ndim) for a, b in zip(self._returned, self._arrays, strict=True))

    def nested(self, values: Sequence[Value]) -> Any:
        """What a body receives."""
        return self._nesting.unflatten([wrap(value, x._kind) for value, x in zip(values, self._arrays, strict=True)])

    def flat(self, returned: Any) -> list[Value]:
        """The values of what a body gave for its next turn."""
        leaves = leaves_like(self._nesting, returned, "carry that the body returns")
        self._returned = [as_kept(leaf, x.dtype) for leaf, x in zip(leaves, self._arrays, strict=True)]
        return [x._value for x in self._returned]

    def settled(self, trace_body: Callable[[], Body], first: int = 0) -> Body:
        """A body that returns a carry like the one that it takes. It is traced again if a Python number must widen.

        `first` is the position of the carry among its outputs.
        """
        body = trace_body()
        while self._widen():
            body = trace_body()
        for name, value, x in zip(self._names, body.outputs[first:], self._arrays, strict=False):
            require_like(value.spec, x._spec, f"after each turn, {name}")
        return body

    def final(self, values: Sequence[Value]) -> Any:
        """What the loop gives."""
        pairs = zip(values, self._returned, self._arrays, strict=True)
        return self._nesting.unflatten(
            [wrap(value, old._kind if new._kind is Kind.NUMBER else new._kind) for value, new, old in pairs]
        )

    def _widen(self) -> bool:
        changed = False
        for position, (leaf, old, new) in enumerate(zip(self._leaves, self._arrays, self._returned, strict=True)):
            if weak_type(leaf) and new.dtype != old.dtype and np.can_cast(old.dtype, new.dtype, "same_kind"):
                # An int is held as an int64, which may be all that made the result so wide. Try a Python float first.
                is_trial = old.dtype.kind == "i" and new.dtype.name in ("float64", "complex128")
                widened = wrap(as_array(leaf, new.dtype)._value, Kind.NUMBER if is_trial else Kind.SCALAR)
                self._leaves[position] = self._arrays[position] = widened
                changed = True
        return changed
