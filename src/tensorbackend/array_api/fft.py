"""The standard's Fourier transform extension.

`n`, or `s` for several axes, is the number of points: the input is cropped or padded with zeros to fit. `norm` says
which direction is divided by that number, "backward" or "forward"; with "ortho" both are divided by its root.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tensorbackend.array_api.dispatch import standard
from tensorbackend.array_api.fourier import checked_norm, complex_transform, from_real, steps_of, to_real
from tensorbackend.array_api.manipulation import roll
from tensorbackend.array_api.ranges import arange
from tensorbackend.errors import ArgumentError, AxisError
from tensorbackend.ops.fft import OPPOSITE
from tensorbackend.program.dtypes import as_dtype
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import normal_axis
from tensorbackend.tracing.symint import extent_of, holds, trace_in
from tensorbackend.tracing.ufuncs import select, ufunc

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

Norm = Literal["backward", "ortho", "forward"]
Lengths = Sequence[int] | None


def __dir__() -> list[str]:
    return __all__


@standard
def fft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The discrete Fourier transform along one axis."""
    return complex_transform(as_array(x), [(axis, n)], norm, inverse=False)


@standard
def ifft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `fft`."""
    return complex_transform(as_array(x), [(axis, n)], norm, inverse=True)


@standard
def fftn(x: Array, /, *, s: Lengths = None, axes: Sequence[int] | None = None, norm: Norm = "backward") -> Array:
    """The discrete Fourier transform along `axes`, by default all."""
    x = as_array(x)
    return complex_transform(x, steps_of(x, s, axes), norm, inverse=False)


@standard
def ifftn(x: Array, /, *, s: Lengths = None, axes: Sequence[int] | None = None, norm: Norm = "backward") -> Array:
    """The inverse of `fftn`."""
    x = as_array(x)
    return complex_transform(x, steps_of(x, s, axes), norm, inverse=True)


@standard
def rfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The transform of real input, at the `n // 2 + 1` frequencies that are not negative."""
    return from_real(as_array(x), axis, n, norm)


@standard
def irfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `rfft`. `n` is the length of the result, which by default is even."""
    return to_real(as_array(x), axis, n, norm)


@standard
def rfftn(x: Array, /, *, s: Lengths = None, axes: Sequence[int] | None = None, norm: Norm = "backward") -> Array:
    """`rfft` along the last of `axes`, then `fft` along the others."""
    x = as_array(x)
    *others, last = _some(steps_of(x, s, axes))
    return complex_transform(from_real(x, *last, norm), others, norm, inverse=False)


@standard
def irfftn(x: Array, /, *, s: Lengths = None, axes: Sequence[int] | None = None, norm: Norm = "backward") -> Array:
    """The inverse of `rfftn`. `s` is the shape of the result along `axes`."""
    x = as_array(x)
    *others, last = _some(steps_of(x, s, axes))
    return to_real(complex_transform(x, others[::-1], norm, inverse=True), *last, norm)


@standard
def hfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The transform, which is real, of a signal with Hermitian symmetry, given its first half."""
    return to_real(ufunc("conjugate", x), axis, n, OPPOSITE[checked_norm(norm)])


@standard
def ihfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `hfft`."""
    return ufunc("conjugate", from_real(as_array(x), axis, n, OPPOSITE[checked_norm(norm)]))


@standard
def fftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: Any = None) -> Array:
    """The frequency of each element of `fft`, for `n` samples `d` apart."""
    counts = arange(_count(n), device=device)
    return _frequencies(select(2 * counts < n, counts, counts - n), n, d, dtype)


@standard
def rfftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: Any = None) -> Array:
    """The frequency of each element of `rfft`, for `n` samples `d` apart."""
    return _frequencies(arange(_count(n) // 2 + 1, device=device), n, d, dtype)


@standard
def fftshift(x: Array, /, *, axes: int | Sequence[int] | None = None) -> Array:
    """Moves the zero frequency to the middle of `axes`, by default all."""
    return _shifted(as_array(x), axes, 1)


@standard
def ifftshift(x: Array, /, *, axes: int | Sequence[int] | None = None) -> Array:
    """The inverse of `fftshift`."""
    return _shifted(as_array(x), axes, -1)


def _some(steps: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
    if not steps:
        raise AxisError("a real transform needs at least one axis")
    return steps


def _count(n: int) -> int:
    if not isinstance(n, int | np.integer):
        raise ArgumentError(f"n should be an integer, not {n!r}")
    if not holds(extent_of(n) >= 0, trace_in(n)):
        raise ArgumentError(f"n should not be negative, but is {n}")
    return n


def _frequencies(counts: Array, n: int, d: float, dtype: Any) -> Array:
    frequencies = counts * (1.0 / (n * d))
    return frequencies if dtype is None else cast(frequencies, as_dtype(dtype))


def _shifted(x: Array, axes: Any, sign: int) -> Array:
    axes = range(x.ndim) if axes is None else [axes] if isinstance(axes, int | np.integer) else axes
    axes = tuple([normal_axis(axis, x.ndim) for axis in axes])
    return roll(x, tuple([sign * (x.shape[axis] // 2) for axis in axes]), axis=axes)
