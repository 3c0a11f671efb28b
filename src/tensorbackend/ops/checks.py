"""Ops between numbers and sizes: they check one, or turn it into the other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tensorbackend import errors
from tensorbackend.ops.base import require_kind, require_shape
from tensorbackend.ops.views import stacked
from tensorbackend.program.dtypes import BOOL, INT64
from tensorbackend.program.guards import AN_INDEX, Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.sizes import Extent, Relation
from tensorbackend.program.spec import Spec

_ERRORS: dict[str, type[errors.TensorBackendError]] = {
    "index": errors.IndexingError,
    "value": errors.ArgumentError,
    "overflow": errors.NumberOverflowError,
    "linalg": errors.LinAlgError,
    "guard": errors.GuardError,
    "body": errors.BodyError,
}


class Check(Op):
    """Raises on some 0-d operands and gives nothing.

    No node relies on a check for its safety, so a plan may put one off until it has to wait for the host anyway.
    """

    _checks = True


@dataclass(frozen=True)
class Require(Check):
    """Raises unless a bool is true. The `error` "guard" marks a decision that tracing took by looking at data."""

    family = "tensorbackend.require.v1"
    error: str
    message: str

    def infer(self, guards: Guards, condition: Spec) -> tuple[()]:
        require_kind(condition, "b")
        require_shape(guards, condition.shape, ())
        if self.error not in _ERRORS:
            raise errors.ArgumentError(f"knows no error {self.error!r}")
        return ()

    def evaluate(self, xp: Any, condition: Any) -> tuple[()]:
        if not condition:
            raise _ERRORS[self.error](self.message, phase="run")
        return ()

    def batch(self, xp: Any, mapped: Mapped, condition: Any) -> Any:
        return self(xp.all(condition))


def is_decision(op: Op) -> bool:
    """Whether `op` checks a decision that tracing took by looking at data."""
    return isinstance(op, Require) and op.error == "guard"


@dataclass(frozen=True)
class CheckIndex(Check):
    """Takes the least and the greatest of some indices, and raises unless they fit an axis, from either end."""

    family = "tensorbackend.check_index.v1"
    axis: int
    extent: Extent

    def infer(self, guards: Guards, least: Spec, greatest: Spec) -> tuple[()]:
        for end in (least, greatest):
            require_kind(end, "iu")
            require_shape(guards, end.shape, ())
        return ()

    def evaluate(self, xp: Any, least: Any, greatest: Any) -> tuple[()]:
        low, high = int(least), int(greatest)
        if high >= self.extent or low < -self.extent:
            index = high if high >= self.extent else low
            message = f"index {index} is out of bounds for axis {self.axis} with size {self.extent}"
            raise errors.IndexingError(message, phase="run")
        return ()

    def batch(self, xp: Any, mapped: Mapped, *ends: Any) -> Any:
        # These two pass on an axis of any length, and so stand in for the indices of an empty batch.
        low, high = (xp.full(1, end, dtype=xp.int64) for end in (0, -1))
        least, greatest = (xp.astype(x, xp.int64) for x in stacked(mapped, ends))
        return self(xp.min(xp.concat([least, low])), xp.max(xp.concat([greatest, high])))


@dataclass(frozen=True)
class AsSize(Op):
    """Gives its int64 operand back, and a new symbol that integer as its value."""

    family = "tensorbackend.as_size.v1"
    aliases = {0: 0}  # noqa: RUF012
    _gives_size = True

    def infer(self, guards: Guards, x: Spec) -> Spec:
        if x != Spec(INT64):
            raise errors.DTypeError(f"needs one int64, not {x}")
        return x

    def evaluate(self, xp: Any, x: Any) -> Any:
        return x


@dataclass(frozen=True)
class Budget(AsSize):
    """The bytes that a reverse pass may keep. A larger number gives the same results, so an export may take one."""

    family = "tensorbackend.budget.v1"


@dataclass(frozen=True)
class _OnSizes(Op):
    left: Extent
    operator: Literal["==", "!=", "<=", ">="]
    right: Extent

    @property
    def relation(self) -> Relation:
        return Relation(self.left, self.operator, self.right)


@dataclass(frozen=True)
class Holds(_OnSizes):
    """A comparison of sizes as a bool. It is exact, however large they are."""

    family = "tensorbackend.holds.v1"

    def infer(self, guards: Guards) -> Spec:
        return Spec(BOOL)

    def evaluate(self, xp: Any) -> Any:
        return xp.from_host(np.asarray(self.relation.holds({})))


@dataclass(frozen=True)
class CheckSizes(_OnSizes):
    """A guard that is checked where it stands, in a body. The nodes after it may rely on it for their safety."""

    family = "tensorbackend.check_sizes.v1"
    _checks = True
    reason: str

    def infer(self, guards: Guards) -> tuple[()]:
        guards._learn(self.relation)
        return ()

    def evaluate(self, xp: Any) -> tuple[()]:
        if not self.relation.holds({}):
            kind = errors.BodyIndexError if self.reason == AN_INDEX else errors.BodyError
            raise kind(f"{self.reason or 'the program'} needs {self.relation}")
        return ()


@dataclass(frozen=True)
class Position(Op):
    """Where Python puts `index`, which may count from the end, on an axis. It gives that as an int64 and as a size.

    An "element" must lie on the axis. The end of a slice is clipped: to 0...extent going "forward", and going
    "backward" to -1...extent - 1, of which the result is one more.
    """

    family = "tensorbackend.position.v1"
    _gives_size = True
    index: Extent
    extent: Extent
    role: Literal["element", "forward", "backward"]
    axis: int = 0

    if not TYPE_CHECKING:

        @property
        def _checks(self):
            return self.role == "element"

        @property
        def _size_bound(self):
            return self.extent - (self.role == "element")

    def infer(self, guards: Guards) -> Spec:
        guards.require(self.extent >= 0)
        return Spec(INT64)

    def evaluate(self, xp: Any) -> Any:
        index, extent = self.index, self.extent
        assert isinstance(index, int) and isinstance(extent, int)
        if self.role == "element":
            CheckIndex(self.axis, extent).evaluate(xp, index, index)
        place = index + extent * (index < 0) + (self.role == "backward")
        return xp.from_host(np.asarray(min(max(place, 0), extent), INT64))
