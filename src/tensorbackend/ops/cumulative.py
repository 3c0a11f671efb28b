"""Ops whose every element depends on all those before it along an axis."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from tensorbackend.ops.base import require_axes, require_kind, require_same_dtype, require_shape
from tensorbackend.ops.elementwise.chain import ChainMultiply, chain
from tensorbackend.ops.views import Slice, stacked
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.spec import Spec


@dataclass(frozen=True)
class Cumulative(Op):
    """Runs along `axis`, from its start. The dtype stays: the namespace widens first."""

    kinds: ClassVar[str] = "iufc"
    axis: int

    def infer(self, guards: Guards, x: Spec, *others: Spec) -> Spec:
        require_kind(x, self.kinds)
        require_axes(x, [self.axis])
        require_same_dtype(x, *others)
        for other in others:
            require_shape(guards, other.shape, x.shape)
        return x

    def batch(self, xp: Any, mapped: Mapped, *operands: Any) -> Any:
        return replace(self, axis=self.axis + 1)(*stacked(mapped, operands))


@dataclass(frozen=True)
class CumulativeSum(Cumulative):
    family = "tensorbackend.cumulative_sum.v1"

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.cumulative_sum(x, axis=self.axis, dtype=x.dtype)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        # Element i feeds the results from i on, so sum from the far end.
        return (xp.flip(self(xp.flip(cotangent, axis=self.axis)), axis=self.axis),)


@dataclass(frozen=True)
class CumulativeProd(Cumulative):
    family = "tensorbackend.cumulative_prod.v1"

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.cumulative_prod(x, axis=self.axis, dtype=x.dtype)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (chain(xp, _carried_back(xp, x, cotangent, self.axis), delayed(xp, result, self.axis, 1)),)


@dataclass(frozen=True)
class _CumulativeExtreme(Cumulative):
    kinds = "biufc"

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        # Each result is its own element, or else the result before it. A tie goes to the later element.
        is_own = (x == result) | xp.isnan(x)
        return (xp.where(is_own, _carried_back(xp, xp.astype(~is_own, x.dtype), cotangent, self.axis), 0),)


@dataclass(frozen=True)
class CumulativeMax(_CumulativeExtreme):
    family = "tensorbackend.cumulative_max.v1"

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.call(np.maximum.accumulate, x, axis=self.axis)


@dataclass(frozen=True)
class CumulativeMin(_CumulativeExtreme):
    family = "tensorbackend.cumulative_min.v1"

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.call(np.minimum.accumulate, x, axis=self.axis)


@dataclass(frozen=True)
class Recurrence(Cumulative):
    """`y[i] = factors[i] * y[i - 1] + terms[i]`, from `y[0] = terms[0]`. Zero times anything is zero.

    With it the derivatives of products need no division, so that they are right at zeros, to every order.
    """

    family = "tensorbackend.recurrence.v1"

    def evaluate(self, xp: Any, factors: Any, terms: Any) -> Any:
        def part(start: int | None, stop: int | None) -> tuple[Any, ...]:
            return (*[slice(None)] * self.axis, slice(start, stop), ...)

        times = ChainMultiply().evaluate
        factors, terms = xp.asarray(factors, copy=True), xp.asarray(terms, copy=True)
        # Each round doubles the stretch of the axis that an element has taken in.
        reach = 1
        while reach < terms.shape[self.axis]:
            late, early = part(reach, None), part(None, -reach)
            terms[late] = terms[late] + times(xp, factors[late], terms[early])
            factors[late] = times(xp, factors[late], factors[early])
            reach *= 2
        return terms

    def vjp(self, xp: Any, cotangent: Any, result: Any, factors: Any, terms: Any) -> tuple[Any, ...]:
        carried = _carried_back(xp, factors, cotangent, self.axis)
        return chain(xp, carried, delayed(xp, result, self.axis, 0)), carried


def delayed(xp: Any, x: Any, axis: int, first: int) -> Any:
    """`x` moved one place along `axis`: `first` comes in, and the last element drops out."""
    edge = xp.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), first, dtype=x.dtype, device=x.device)
    return Slice((0,) * x.ndim, (1,) * x.ndim, x._spec.shape)(xp.concat([edge, x], axis=axis))


def _carried_back(xp: Any, factors: Any, cotangent: Any, axis: int) -> Any:
    """The whole cotangent of each `y[i]`, when `y[i + 1]` holds `factors[i + 1] * y[i]`."""
    backward = delayed(xp, xp.flip(xp.conj(factors), axis=axis), axis, 0)
    return xp.flip(Recurrence(axis)(backward, xp.flip(cotangent, axis=axis)), axis=axis)
