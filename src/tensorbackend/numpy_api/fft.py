"""`numpy.fft`, and the functions of `scipy.fft` that do the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbackend.array_api import fft
from tensorbackend.array_api.devices import placed
from tensorbackend.numpy_api.arguments import array_of, copy_in_order, deliver
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import cast
from tensorbackend.tracing.trace import refuse

Transform = Callable[..., Array]


def _along_one_axis(name: str, transform: Transform) -> None:
    @implements(f"fft.{name}")
    def numpys(a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Any:
        # NumPy accepts `out` for this one and then ignores it.
        return _delivered(transform(array_of(a), n=n, axis=axis, norm=norm), None if name == "hfft" else out, name)

    @implements(f"scipy.fft.{name}")
    def scipys(
        x: Any,
        n: Any = None,
        axis: Any = -1,
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
        *,
        plan: Any = None,
    ) -> Array:
        return _in_c_order(transform(_scipy_operand(x, plan), n=n, axis=axis, norm=norm))


def _along_axes(name: str, transform: Transform, default: tuple[int, ...] | None) -> None:
    @implements(f"fft.{name}")
    def numpys(a: Any, s: Any = None, axes: Any = default, norm: Any = None, out: Any = None) -> Any:
        if out is not None and (s is not None or name in ("ifft2", "irfft2")):
            raise refuse(f"np.fft.{name} with out= is not supported here")
        return _delivered(transform(array_of(a), s=s, axes=axes, norm=norm), out, name)

    @implements(f"scipy.fft.{name}")
    def scipys(
        x: Any,
        s: Any = None,
        axes: Any = default,
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
        *,
        plan: Any = None,
    ) -> Array:
        s, axes = ([item] if isinstance(item, int | np.integer) else item for item in (s, axes))
        return _in_c_order(transform(_scipy_operand(x, plan), s=s, axes=axes, norm=norm))


def _delivered(new: Array, out: Any, name: str) -> Any:
    return deliver(new, out, name, "same_kind")


def _in_c_order(x: Array) -> Array:
    return copy_in_order(x) if x._view else x


def _scipy_operand(x: Any, plan: Any) -> Array:
    if plan is not None:
        raise refuse("scipy.fft with plan= is not supported")
    x = array_of(x)
    return cast(x, np.dtype(np.float32)) if x.dtype == np.float16 else x


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _along_one_axis(_name, getattr(fft, _name))
for _name in ("fft", "ifft", "rfft", "irfft"):
    _along_axes(f"{_name}n", getattr(fft, f"{_name}n"), None)
    _along_axes(f"{_name}2", getattr(fft, f"{_name}n"), (-2, -1))


@implements("fft.fftfreq")
def fftfreq(n: Any, d: Any = 1.0, device: Any = None) -> Array:
    with placed(device):
        return fft.fftfreq(n, d=d)


@implements("fft.rfftfreq")
def rfftfreq(n: Any, d: Any = 1.0, device: Any = None) -> Array:
    with placed(device):
        return fft.rfftfreq(n, d=d)


def _scipys_frequencies(numpys: Transform) -> None:
    @implements(f"scipy.fft.{numpys.__name__}")
    def scipys(n: Any, d: Any = 1.0, *, xp: Any = None, device: Any = None) -> Array:
        if xp is not None and xp.__name__ not in ("numpy", "array_api_compat.numpy", "tensorbackend.array_api"):
            raise refuse(f"scipy.fft.{numpys.__name__} is not supported with xp={xp.__name__}")
        return numpys(n, d, device)


_scipys_frequencies(fftfreq)
_scipys_frequencies(rfftfreq)


@implements("fft.fftshift", "scipy.fft.fftshift")
def fftshift(x: Any, axes: Any = None) -> Array:
    return fft.fftshift(array_of(x), axes=axes)


@implements("fft.ifftshift", "scipy.fft.ifftshift")
def ifftshift(x: Any, axes: Any = None) -> Array:
    return fft.ifftshift(array_of(x), axes=axes)
