"""Ops that bring a number to the host: to check it, or to use it as a size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorbackend import errors
from tensorbackend.ops.base import require_kind, require_shape
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Op
from tensorbackend.program.sizes import Extent
from tensorbackend.program.spec import Spec

_ERRORS: dict[str, type[errors.TensorBackendError]] = {
    "value": errors.ArgumentError,
    "overflow": errors.NumberOverflowError,
    "linalg": errors.LinAlgError,
    "guard": errors.GuardError,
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
