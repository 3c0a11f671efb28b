"""Ops that combine elements along axes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tensorbackend.kernels.form import Combine
from tensorbackend.ops.base import require_axes, require_kind
from tensorbackend.ops.batching import Stackable
from tensorbackend.ops.cumulative import CumulativeProd, delayed
from tensorbackend.ops.elementwise.chain import ChainMultiply, chain
from tensorbackend.ops.views import inverse, shifted
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.spec import Spec


@dataclass(frozen=True)
class Reduce(Op):
    """Combines along `axes`, which ascend and are dropped. The dtype stays: the namespace widens first."""

    combine: ClassVar[Combine]
    kinds: ClassVar[str] = "iufc"
    axes: tuple[int, ...]

    def infer(self, guards: Guards, x: Spec) -> Spec:
        require_kind(x, self.kinds)
        require_axes(x, self.axes)
        return Spec(x.dtype, [extent for axis, extent in enumerate(x.shape) if axis not in self.axes])

    def batch(self, xp: Any, mapped: Mapped, x: Any) -> Any:
        return type(self)(shifted(self.axes))(x)

    def spread(self, xp: Any, reduced: Any, x: Any) -> Any:
        """`reduced` repeated to the shape of `x`."""
        return xp.broadcast_to(reduced[tuple(None if a in self.axes else slice(None) for a in range(x.ndim))], x.shape)


@dataclass(frozen=True)
class Sum(Reduce):
    family = "tensorbackend.sum.v1"
    combine = "sum"

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.sum(x, axis=self.axes, dtype=x.dtype)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (self.spread(xp, cotangent, x),)


@dataclass(frozen=True)
class Prod(Reduce):
    family = "tensorbackend.prod.v1"
    combine = "prod"

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.prod(x, axis=self.axes, dtype=x.dtype)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        # The product of the other elements is that of those before and of those after. `result / x` fails at zeros.
        def before(rows: Any) -> Any:
            return delayed(xp, CumulativeProd(last)(rows), last, 1)

        kept = tuple(axis for axis in range(x.ndim) if axis not in self.axes)
        last, moved = len(kept), xp.permute_dims(x, kept + self.axes)
        rows = xp.reshape(moved, (*moved.shape[:last], math.prod(moved.shape[last:])))
        others = ChainMultiply()(before(rows), xp.flip(before(xp.flip(rows, axis=last)), axis=last))
        others = xp.permute_dims(xp.reshape(others, moved.shape), inverse(kept + self.axes))
        return (chain(xp, self.spread(xp, cotangent, x), others),)


@dataclass(frozen=True)
class _Extreme(Reduce):
    kinds = "biufc"

    def infer(self, guards: Guards, x: Spec) -> Spec:
        result = super().infer(guards, x)
        for axis in self.axes if x.dtype.kind != "b" else ():
            guards.require(x.shape[axis] >= 1, f"zero-size array to reduction operation {self.combine}imum")
        return result

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        # Ties share the cotangent equally, which is what central differences give for two.
        chosen = (x == self.spread(xp, result, x)) | xp.isnan(x)
        count = xp.sum(chosen, axis=self.axes, dtype=x.dtype)
        return (xp.where(chosen, self.spread(xp, cotangent / count, x), 0),)


@dataclass(frozen=True)
class Max(_Extreme):
    """On bool this is "any", and may be empty."""

    family = "tensorbackend.max.v1"
    combine = "max"

    def evaluate(self, xp: Any, x: Any) -> Any:
        if xp.dtype_of(x).kind == "c":
            return xp.call(np.max, x, axis=self.axes)
        return (xp.any if x.dtype == xp.bool else xp.max)(x, axis=self.axes)


@dataclass(frozen=True)
class Min(_Extreme):
    """On bool this is "all", and may be empty."""

    family = "tensorbackend.min.v1"
    combine = "min"

    def evaluate(self, xp: Any, x: Any) -> Any:
        if xp.dtype_of(x).kind == "c":
            return xp.call(np.min, x, axis=self.axes)
        return (xp.all if x.dtype == xp.bool else xp.min)(x, axis=self.axes)


@dataclass(frozen=True)
class FindFirst(Stackable):
    """The first position along the last axis of a bool array that holds `wanted`, or 0. It reads no further."""

    family = "tensorbackend.find_first.v1"
    wanted: bool

    def infer(self, guards: Guards, x: Spec) -> Spec:
        require_kind(x, "b")
        require_axes(x, [x.ndim - 1])
        guards.require(x.shape[-1] >= 1, "the sequence is empty")
        return Spec(INT64, x.shape[:-1])

    def evaluate(self, xp: Any, x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return np.asarray(x.argmax(-1) if self.wanted else x.argmin(-1), INT64)
        # The standard searches numbers alone.
        found = (xp.argmax if self.wanted else xp.argmin)(xp.astype(x, xp.uint8), axis=-1)
        return xp.astype(found, xp.int64, copy=False)
