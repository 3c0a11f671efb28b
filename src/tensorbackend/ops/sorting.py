"""Ops that order elements, or search among them. The order is NumPy's: NaNs last, and complex numbers by parts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorbackend.errors import ShapeError
from tensorbackend.ops.base import require_axes, require_same_dtype
from tensorbackend.program.dtypes import BOOL, INT64
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.spec import Spec


@dataclass(frozen=True)
class Sort(Op):
    """Ascending along `axis`. Unless `stable`, equal elements come in whatever order the library leaves them."""

    family = "tensorbackend.sort.v1"
    axis: int
    stable: bool

    def infer(self, guards: Guards, x: Spec) -> Spec:
        require_axes(x, [self.axis])
        return x

    def evaluate(self, xp: Any, x: Any) -> Any:
        if _has_standard_order(xp, x):
            return xp.sort(x, axis=self.axis, stable=self.stable)
        return xp.call(np.sort, x, axis=self.axis, stable=self.stable)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        order = ArgSort(self.axis, stable=True)
        return (xp.take_along_axis(cotangent, order(order(x)), axis=self.axis),)

    def batch(self, xp: Any, mapped: Mapped, x: Any) -> Any:
        return replace(self, axis=self.axis + 1)(x)


@dataclass(frozen=True)
class ArgSort(Op):
    """The positions along `axis` from which `Sort` takes its elements."""

    family = "tensorbackend.argsort.v1"
    axis: int
    stable: bool

    def infer(self, guards: Guards, x: Spec) -> Spec:
        require_axes(x, [self.axis])
        return Spec(INT64, x.shape)

    def evaluate(self, xp: Any, x: Any) -> Any:
        if _has_standard_order(xp, x):
            return xp.astype(xp.argsort(x, axis=self.axis, stable=self.stable), xp.int64, copy=False)
        return xp.call(np.argsort, x, axis=self.axis, stable=self.stable)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[None]:
        return (None,)

    def batch(self, xp: Any, mapped: Mapped, x: Any) -> Any:
        return replace(self, axis=self.axis + 1)(x)


@dataclass(frozen=True)
class SearchSorted(Op):
    """For each of `wanted`, how many elements of an ascending vector are less; or, if `right`, not greater."""

    family = "tensorbackend.searchsorted.v1"
    right: bool

    def infer(self, guards: Guards, ascending: Spec, wanted: Spec) -> Spec:
        require_same_dtype(ascending, wanted)
        if ascending.ndim != 1:
            raise ShapeError(f"searches a vector, but got {ascending.ndim} axes")
        return Spec(INT64, wanted.shape)

    def evaluate(self, xp: Any, ascending: Any, wanted: Any) -> Any:
        side = "right" if self.right else "left"
        if _has_standard_order(xp, wanted):
            return xp.astype(xp.searchsorted(ascending, wanted, side=side), xp.int64, copy=False)
        return xp.call(np.searchsorted, ascending, wanted, side=side)

    def vjp(self, xp: Any, cotangent: Any, result: Any, ascending: Any, wanted: Any) -> tuple[None, None]:
        return None, None

    def batch(self, xp: Any, mapped: Mapped, ascending: Any, wanted: Any) -> Any:
        return NotImplemented if mapped[0] else self(ascending, wanted)


@dataclass(frozen=True)
class IsIn(Op):
    """For each of `wanted`, whether it equals one of `members`. The library may sort them, or make a table."""

    family = "tensorbackend.isin.v1"

    def infer(self, guards: Guards, wanted: Spec, members: Spec) -> Spec:
        require_same_dtype(wanted, members)
        return Spec(BOOL, wanted.shape)

    def evaluate(self, xp: Any, wanted: Any, members: Any) -> Any:
        if xp.dtype_of(wanted).kind in "iu":  # The standard has it for integers alone.
            return xp.isin(wanted, members)
        return xp.call(np.isin, wanted, members)

    def vjp(self, xp: Any, cotangent: Any, result: Any, wanted: Any, members: Any) -> tuple[None, None]:
        return None, None

    def batch(self, xp: Any, mapped: Mapped, wanted: Any, members: Any) -> Any:
        return NotImplemented if mapped[1] else self(wanted, members)


def _has_standard_order(xp: Any, x: Any) -> bool:
    return xp.dtype_of(x).kind in "iuf"
