"""Moving a value between the host and a device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from tensorbackend.ops.views import Copy

Side = Literal["host", "device"]


@dataclass(frozen=True)
class Transfer(Copy):
    """A copy that lies on the `target` side. Where a program runs on one backend alone, that is any copy.

    With no `source` the operand is no array of the user's: it follows from numbers, and can be made on that side.
    """

    family = "tensorbackend.transfer.v1"
    _can_be_saved = False  # Only `jit` and derivatives tell the sides apart.
    source: Side | None
    target: Side

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (cotangent if self.source is None else Transfer(self.target, self.source)(cotangent),)
