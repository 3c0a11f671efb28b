"""Discrete Fourier transforms. Padding and cropping are the namespace's work."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorbackend.errors import ArgumentError, DTypeError
from tensorbackend.ops.base import require_axes, require_kind
from tensorbackend.ops.views import shifted
from tensorbackend.program.dtypes import real_of
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.sizes import Extent, Shape
from tensorbackend.program.spec import Spec

OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
"""For each `norm`, the one with which a transform in the other direction has the same factor."""


@dataclass(frozen=True)
class Fft(Op):
    """Complex to complex along `axes`, the last of them first."""

    family = "tensorbackend.fft.v1"
    axes: tuple[int, ...]
    inverse: bool
    norm: str

    def infer(self, guards: Guards, x: Spec) -> Spec:
        require_kind(x, "c")
        require_axes(x, self.axes)
        if not self.axes:
            raise ArgumentError("needs at least one axis")
        _require_transform(guards, [x.shape[axis] for axis in self.axes], self.norm)
        return x

    def evaluate(self, xp: Any, x: Any) -> Any:
        if len(self.axes) == 1:  # The general one takes several microseconds longer to start.
            return (xp.fft.ifft if self.inverse else xp.fft.fft)(x, axis=self.axes[0], norm=self.norm)
        return (xp.fft.ifftn if self.inverse else xp.fft.fftn)(x, axes=self.axes, norm=self.norm)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (Fft(self.axes, not self.inverse, OPPOSITE[self.norm])(cotangent),)

    def batch(self, xp: Any, mapped: Mapped, x: Any) -> Any:
        return replace(self, axes=shifted(self.axes))(x)


@dataclass(frozen=True)
class RealFft(Op):
    """From real numbers along `axis` to the frequencies that are not negative."""

    family = "tensorbackend.real_fft.v1"
    axis: int
    norm: str

    def infer(self, guards: Guards, x: Spec) -> Spec:
        if x.dtype.char not in "fd":
            raise DTypeError(f"needs float32 or float64, not {x.dtype}")
        require_axes(x, [self.axis])
        _require_transform(guards, [x.shape[self.axis]], self.norm)
        return Spec(np.promote_types(x.dtype, np.complex64), _resized(x, self.axis, x.shape[self.axis] // 2 + 1))

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.fft.rfft(x, axis=self.axis, norm=self.norm)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        length = x.shape[self.axis]
        halved = xp.where(_has_mirror(xp, result, self.axis, length), cotangent * 0.5, cotangent)
        return (InverseRealFft(self.axis, length, OPPOSITE[self.norm])(halved),)

    def batch(self, xp: Any, mapped: Mapped, x: Any) -> Any:
        return replace(self, axis=self.axis + 1)(x)


@dataclass(frozen=True)
class InverseRealFft(Op):
    """From the frequencies that are not negative to `length` real numbers."""

    family = "tensorbackend.inverse_real_fft.v1"
    axis: int
    length: Extent
    norm: str

    def infer(self, guards: Guards, x: Spec) -> Spec:
        require_kind(x, "c")
        require_axes(x, [self.axis])
        _require_transform(guards, [self.length], self.norm)
        guards.require(x.shape[self.axis] == self.length // 2 + 1)
        return Spec(real_of(x.dtype), _resized(x, self.axis, self.length))

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.fft.irfft(x, n=self.length, axis=self.axis, norm=self.norm)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        spectrum = RealFft(self.axis, OPPOSITE[self.norm])(cotangent)
        return (xp.where(_has_mirror(xp, x, self.axis, result.shape[self.axis]), spectrum * 2, spectrum),)

    def batch(self, xp: Any, mapped: Mapped, x: Any) -> Any:
        return replace(self, axis=self.axis + 1)(x)


def _require_transform(guards: Guards, lengths: list[Extent], norm: str) -> None:
    if norm not in OPPOSITE:
        raise ArgumentError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward"')
    for length in lengths:
        guards.require(length >= 1, "Invalid number of FFT data points")


def _resized(x: Spec, axis: int, length: Extent) -> Shape:
    return (*x.shape[:axis], length, *x.shape[axis + 1 :])


def _has_mirror(xp: Any, spectrum: Any, axis: int, length: Any) -> Any:
    """Which frequencies stand for a negative one too: all but zero and Nyquist's."""
    frequency = xp.arange(spectrum.shape[axis])[(..., *[None] * (spectrum.ndim - 1 - axis))]
    return (frequency > 0) & (2 * frequency < length)
