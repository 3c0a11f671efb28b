"""The discrete cosine and sine transforms."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tensorbackend.errors import ArgumentError, DTypeError
from tensorbackend.ops.base import require_axes
from tensorbackend.ops.fft import OPPOSITE
from tensorbackend.ops.views import shifted
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.spec import Spec

TRANSPOSED = {1: 1, 2: 3, 3: 2, 4: 4}
"""For each type, that of its inverse."""


@dataclass(frozen=True)
class CosineTransform(Op):
    """As `scipy.fft.dctn`, or `dstn` if `sine`, of real numbers.

    Along each axis, `y[k] = 2 * sum(x[n] * cos(pi * (k + a) * (n + b) / m) for n)`, with `a`, `b` and `m` by the type.
    An end of `x` that lies on a mirror of the cosines counts half. With `orthogonal`, the ends on mirrors are weighted
    on both sides such that the matrix is a multiple of an orthogonal one.
    """

    family = "tensorbackend.cosine_transform.v1"
    sine: bool
    type: int
    axes: tuple[int, ...]
    norm: str
    orthogonal: bool

    def infer(self, guards: Guards, x: Spec) -> Spec:
        if x.dtype.char not in "fd":
            raise DTypeError(f"needs float32 or float64, not {x.dtype}")
        require_axes(x, self.axes)
        if self.type not in TRANSPOSED or self.norm not in OPPOSITE or not self.axes:
            raise ArgumentError(f"needs a type from 1 to 4, a norm out of {', '.join(OPPOSITE)}, and an axis")
        for axis in self.axes:
            guards.require(x.shape[axis] >= 1 + (self.type == 1 and not self.sine), "invalid number of data points")
        return x

    def evaluate(self, xp: Any, x: Any) -> Any:
        for axis in self.axes:
            x = xp.moveaxis(self._along_rows(xp, xp.moveaxis(x, axis, -1)), -1, axis)
        return x

    def _along_rows(self, xp: Any, x: Any) -> Any:
        """A Fourier transform over the whole period, with the shifts `a` and `b` as phases."""
        length, whole = x.shape[-1], float(self.sine)
        a, b = whole if self.type < 3 else 0.5, whole if self.type % 2 else 0.5
        period = 2 * (length + (2 * self.sine - 1) * (self.type == 1))
        scale = 2 / {"backward": 1, "ortho": math.sqrt(period), "forward": period}[self.norm]
        places, turn = xp.arange(length, dtype=xp.complex128, device=xp.device), -2j * math.pi / period
        before, after = xp.exp(turn * a * places), xp.exp(turn * b * (places + a)) * (scale * (1j if self.sine else 1))
        for end in self._ends(self.type):
            before[end] *= math.sqrt(0.5) if self.orthogonal else 0.5
        for end in self._ends(TRANSPOSED[self.type]) if self.orthogonal else ():
            after[end] *= math.sqrt(0.5)
        dtype = xp.complex64 if x.dtype == xp.float32 else xp.complex128
        spectrum = xp.fft.fft(x * xp.astype(before, dtype), n=period, axis=-1)[..., :length]
        return xp.asarray(xp.real(spectrum * xp.astype(after, dtype)), copy=True)

    def _ends(self, kind: int) -> list[int]:
        """The ends of the input that lie on a mirror, for a transform of that type."""
        return {1: [] if self.sine else [0, -1], 3: [-1] if self.sine else [0]}.get(kind, [])

    def implementation(self, backend_name: str) -> Callable[..., Any] | None:
        if backend_name != "numpy":
            return None
        from scipy import fft

        options = {"type": self.type, "norm": self.norm, "orthogonalize": self.orthogonal}
        if len(self.axes) == 1:  # The general one takes several microseconds longer to start.
            return partial(fft.dst if self.sine else fft.dct, axis=self.axes[0], **options)
        return partial(fft.dstn if self.sine else fft.dctn, axes=self.axes, **options)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        transposed = replace(self, type=TRANSPOSED[self.type])

        def scaled(z: Any, kind: int, factor: float) -> Any:
            for axis in () if self.orthogonal else self.axes:
                places = xp.arange(z.shape[axis])[(..., *[None] * (z.ndim - 1 - axis))]
                for end in self._ends(kind):
                    z = xp.where(places == (z.shape[axis] - 1 if end else 0), z * factor, z)
            return z

        # The other type halves its own ends, where the transpose should halve ours.
        return (scaled(transposed(scaled(cotangent, transposed.type, 2.0)), self.type, 0.5),)

    def batch(self, xp: Any, mapped: Mapped, x: Any) -> Any:
        return replace(self, axes=shifted(self.axes))(x)
