"""`numpy.fft`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorbackend.array_api import fft
from tensorbackend.numpy_api.arguments import array_of, deliver
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.trace import refuse

Transform = Callable[..., Array]


def _along_one_axis(name: str, transform: Transform) -> None:
    @implements(f"fft.{name}")
    def numpys(a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Any:
        new = transform(array_of(a), n=n, axis=axis, norm=norm)
        # NumPy accepts `out` for this one and then ignores it.
        return deliver(new, None if name == "hfft" else out, name, "same_kind")


def _along_axes(name: str, transform: Transform, default: tuple[int, ...] | None) -> None:
    @implements(f"fft.{name}")
    def numpys(a: Any, s: Any = None, axes: Any = default, norm: Any = None, out: Any = None) -> Any:
        if out is not None and (s is not None or name in ("ifft2", "irfft2")):
            raise refuse(f"np.fft.{name} with out= is not supported here")
        return deliver(transform(array_of(a), s=s, axes=axes, norm=norm), out, name, "same_kind")


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _along_one_axis(_name, getattr(fft, _name))
for _name in ("fft", "ifft", "rfft", "irfft"):
    _along_axes(f"{_name}n", getattr(fft, f"{_name}n"), None)
    _along_axes(f"{_name}2", getattr(fft, f"{_name}n"), (-2, -1))


@implements("fft.fftfreq")
def fftfreq(n: Any, d: Any = 1.0, device: Any = None) -> Array:
    return fft.fftfreq(n, d=d, device=device)


@implements("fft.rfftfreq")
def rfftfreq(n: Any, d: Any = 1.0, device: Any = None) -> Array:
    return fft.rfftfreq(n, d=d, device=device)


@implements("fft.fftshift")
def fftshift(x: Any, axes: Any = None) -> Array:
    return fft.fftshift(array_of(x), axes=axes)


@implements("fft.ifftshift")
def ifftshift(x: Any, axes: Any = None) -> Array:
    return fft.ifftshift(array_of(x), axes=axes)
