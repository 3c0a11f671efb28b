"""Linear filters: sliding sums of products, and recursions with constant coefficients. The caller adds margins."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorbackend.errors import AxisError, DTypeError, ShapeError
from tensorbackend.ops.base import require_axes, require_kind, require_same_dtype, require_shape
from tensorbackend.ops.views import Broadcast, Reshape, Slice, Update, stacked
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.sizes import Extent
from tensorbackend.program.spec import Spec


@dataclass(frozen=True)
class Correlate(Op):
    """`y[i] = sum(x[i + k] * weights[k] for k)` along every axis, wherever all the weights lie on `x`.

    The first `stack` axes only pair each array with its weights. A real weight of at most `negligible` in size
    adds nothing, even if it meets a NaN. A plan makes this one kernel, which stores no window.
    """

    family = "tensorbackend.correlate.v1"
    stack: int = 0
    negligible: float | None = None

    def infer(self, guards: Guards, x: Spec, weights: Spec) -> Spec:
        require_same_dtype(x, weights)
        if x.dtype.char not in "fdFD" and x.dtype != INT64:
            raise DTypeError(f"needs int64, or single or double precision, not {x.dtype}")
        if self.negligible is not None:
            require_kind(x, "f")
        if x.ndim != weights.ndim or not 0 <= self.stack < x.ndim:
            raise ShapeError(f"needs two arrays with one number of axes, above {self.stack}")
        require_shape(guards, weights.shape[: self.stack], x.shape[: self.stack])
        pairs = list(zip(x.shape, weights.shape, strict=True))[self.stack :]
        for length, width in pairs:
            guards.require(width <= length + 1, "the weights must fit into the array")
        return Spec(x.dtype, (*x.shape[: self.stack], *[length - width + 1 for length, width in pairs]))

    def evaluate(self, xp: Any, x: Any, weights: Any) -> Any:
        stack, widths = (slice(None),) * self.stack, weights.shape[self.stack :]
        places = [length - width + 1 for length, width in zip(x.shape[self.stack :], widths, strict=True)]
        total = xp.zeros((*x.shape[: self.stack], *places), dtype=x.dtype, device=xp.device)

        def block(starts: tuple[int, ...], lengths: Any) -> tuple[slice, ...]:
            return *stack, *[slice(start, start + length) for start, length in zip(starts, lengths, strict=False)]

        def products(part: Any, factors: Any) -> Any:
            if self.negligible is None:
                return part * factors
            return xp.where(xp.abs(factors) <= self.negligible, xp.zeros_like(factors), part * factors)

        # Python takes the shorter of the two loops.
        one, axes = (1,) * len(places), tuple(range(self.stack, x.ndim))
        if math.prod(widths) <= math.prod(places):
            for k in itertools.product(*map(range, widths)):
                total += products(x[block(k, places)], weights[block(k, one)])
        else:
            for i in itertools.product(*map(range, places)):
                terms = products(x[block(i, widths)], weights)
                total[block(i, one)] = xp.sum(terms, axis=axes, dtype=x.dtype, keepdims=True)
        return total

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, weights: Any) -> tuple[Any, ...]:
        margins = (0,) * self.stack + tuple([width - 1 for width in weights._spec.shape[self.stack :]])
        shape = tuple([length + margin for length, margin in zip(x._spec.shape, margins, strict=True)])
        zeros = Broadcast(shape)(xp.zeros((1,) * x.ndim, dtype=x.dtype, device=x.device))
        padded = Update(margins, (1,) * x.ndim)(zeros, cotangent)
        reverse = xp.flip(xp.conj(weights), axis=tuple(range(self.stack, x.ndim)))
        # Where the cotangent is 0 the result was dropped, and so is a NaN that went into it.
        by_cotangent = Correlate(self.stack, 0.0 if x.dtype.kind == "f" else None)
        return self(padded, reverse), by_cotangent(xp.conj(x), cotangent)

    def batch(self, xp: Any, mapped: Mapped, *operands: Any) -> Any:
        return replace(self, stack=self.stack + 1)(*stacked(mapped, operands))


@dataclass(frozen=True)
class RecursiveFilter(Op):
    """Passes `x` along `axis` through sections, one after another. It gives the output, and the state that is left.

    In each, `y[t] = sum(forward[k] * x[t - k] for k) - sum(feedback[k] * y[t - 1 - k] for k) + state[t]`.
    `forward` is `[*stack, sections, order + 1]` and `feedback` is `[*stack, sections, order]`. The axes of `x` begin
    with the stack's. `state` is as `x`, but with `order` along `axis`, and with the sections as a new last axis.
    """

    family = "tensorbackend.recursive_filter.v1"
    axis: int

    def infer(self, guards: Guards, forward: Spec, feedback: Spec, x: Spec, state: Spec) -> tuple[Spec, Spec]:
        require_same_dtype(x, forward, feedback, state)
        if x.dtype.char not in "fdFD":
            raise DTypeError(f"needs single or double precision, not {x.dtype}")
        require_axes(x, [self.axis])
        if not 0 <= feedback.ndim - 2 <= self.axis:
            raise AxisError(f"needs coefficients of 2 to {self.axis + 2} axes, but got {feedback.ndim}")
        *stack, sections, order = feedback.shape
        require_shape(guards, forward.shape, (*stack, sections, order + 1))
        require_shape(guards, x.shape[: len(stack)], tuple(stack))
        require_shape(guards, state.shape, (*x.shape[: self.axis], order, *x.shape[self.axis + 1 :], sections))
        guards.require(order >= 1)
        guards.require(sections >= 1)
        return x, state

    def evaluate(self, xp: Any, *arrays: Any) -> Any:
        return xp.call(recursive_filter, *arrays, axis=self.axis)

    def vjp(self, xp: Any, cotangent: Any, result: Any, forward: Any, feedback: Any, x: Any, state: Any) -> Any:
        sections = [
            (forward[..., s : s + 1, :], feedback[..., s : s + 1, :], state[..., s : s + 1])
            for s in range(int(forward.shape[-2]))
        ]
        signals = [x]
        for ahead, back, start in sections[:-1]:
            signals.append(self(ahead, back, signals[-1], start)[0])
        signals.append(result[0])
        carried, of_state = (xp.zeros_like(y) if c is None else c for c, y in zip(cotangent, result, strict=True))
        found = []
        for s, (ahead, back, _) in reversed(list(enumerate(sections))):
            carried, *others = self._reversed(xp, carried, of_state[..., s], ahead, back, *signals[s : s + 2])
            found.append(others)
        aheads, backs, starts = zip(*found[::-1], strict=True)
        return xp.concat(aheads, axis=-2), xp.concat(backs, axis=-2), carried, xp.stack(starts, axis=-1)

    def _reversed(self, xp: Any, of_y: Any, of_state: Any, forward: Any, feedback: Any, x: Any, y: Any) -> Any:
        """The cotangents of one section's input, coefficients and first state.

        With `*` for a full convolution, the section solves `[1, *feedback] * y + last state = forward * x + state`,
        where the last state lies behind `y`. The multipliers of those equations obey its recursion, backward in time.
        """
        axis, length, order = self.axis, x._spec.shape[self.axis], feedback._spec.shape[-1]
        slide, feedback = Correlate(feedback.ndim - 2), xp.conj(feedback)

        def along(taps: Any) -> Any:
            *stack, _, count = taps._spec.shape
            return Reshape((*stack, *[count if each == axis else 1 for each in range(len(stack), x.ndim)]))(taps)

        inflow = slide(
            _part(xp.concat([xp.zeros_like(y), of_state], axis=axis), axis, 1, length + order - 1), along(feedback)
        )
        unit = xp.concat([xp.ones_like(feedback[..., :1]), xp.zeros_like(feedback)], axis=-1)
        backward, _ = self(unit, feedback, xp.flip(of_y - inflow, axis=axis), xp.zeros_like(of_state)[..., None])
        multipliers = xp.concat([xp.flip(backward, axis=axis), of_state], axis=axis)
        of_forward, of_feedback = (Reshape(forward._spec.shape)(slide(multipliers, xp.conj(z))) for z in (x, y))
        of_x = slide(multipliers, along(xp.conj(forward)))
        return of_x, of_forward, -_part(of_feedback, forward.ndim - 1, 1, order), _part(multipliers, axis, 0, order)

    def batch(self, xp: Any, mapped: Mapped, *operands: Any) -> Any:
        if any(mapped[:2]) or operands[0].ndim > 2:
            return RecursiveFilter(self.axis + 1)(*stacked(mapped, operands))
        return RecursiveFilter(self.axis + 1)(*operands[:2], *stacked(mapped[2:], operands[2:]))


def _part(x: Any, axis: int, start: Extent, length: Extent) -> Any:
    shape = x._spec.shape
    starts = tuple([start if each == axis else 0 for each in range(x.ndim)])
    return Slice(starts, (1,) * x.ndim, (*shape[:axis], length, *shape[axis + 1 :]))(x)


def recursive_filter(
    forward: np.ndarray, feedback: np.ndarray, x: np.ndarray, state: np.ndarray, *, axis: int
) -> tuple[np.ndarray, np.ndarray]:
    from scipy import signal

    last = state.copy()
    if not x.size:
        return x.copy(), last
    if forward.ndim > 2:
        each = [recursive_filter(*one, axis=axis - 1) for one in zip(forward, feedback, x, state, strict=True)]
        return np.stack([y for y, _ in each]), np.stack([left for _, left in each])
    rows = np.ones((len(forward), 2, forward.shape[1]), x.dtype)
    rows[:, 0], rows[:, 1, 1:] = forward, feedback
    if len(rows) > 1 and forward.shape[1] == 3:  # This takes a sample through all sections at once, which is faster.
        x, last = signal.sosfilt(rows.reshape(-1, 6), x, axis, np.moveaxis(state, -1, 0))
        return x, np.moveaxis(last, 0, -1)
    for section, (b, a) in enumerate(rows):
        x, last[..., section] = signal.lfilter(b, a, x, axis, state[..., section])
    return x, last
