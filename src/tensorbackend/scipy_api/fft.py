"""`scipy.fft`: Fourier, cosine and sine transforms, and their fast lengths."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api import fft as standard
from tensorbackend.array_api.fourier import AxisTransform, checked_norm, resized, steps_of
from tensorbackend.array_api.indexing import taken
from tensorbackend.errors import ArgumentError
from tensorbackend.numpy_api import fft as numpy_fft
from tensorbackend.numpy_api.arguments import array_of, copy_in_order, is_sequence
from tensorbackend.ops.cosine_transform import TRANSPOSED, CosineTransform
from tensorbackend.ops.elementwise import MakeComplex
from tensorbackend.ops.fft import OPPOSITE
from tensorbackend.program.dtypes import FLOAT64
from tensorbackend.tracing.array import Array, implements, wrap
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import copy, kept_order, trace_for
from tensorbackend.tracing.symint import SymInt, extent_of, holds, public, trace_in
from tensorbackend.tracing.trace import refuse

_LONGEST = 2**32


Transform = Callable[..., Array]


def _register_along_one_axis(name: str, transform: Transform) -> None:
    @implements(f"scipy.fft.{name}")
    def along_one_axis(
        x: Any,
        n: Any = None,
        axis: Any = -1,
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
        *,
        plan: Any = None,
    ) -> Array:
        _require_workers(workers)
        return _fourier(transform, x, plan, n=n, axis=axis, norm=norm)


def _register_along_axes(name: str, transform: Transform, default: tuple[int, ...] | None) -> None:
    @implements(f"scipy.fft.{name}")
    def along_axes(
        x: Any,
        s: Any = None,
        axes: Any = default,
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
        *,
        plan: Any = None,
    ) -> Array:
        _require_workers(workers)
        s, axes = ([item] if isinstance(item, int | np.integer) else item for item in (s, axes))
        steps = _steps(x := array_of(x), s, axes)
        if not steps and name.startswith(("fft", "ifft")):
            return x
        is_doubled = steps and name.startswith(("irfft", "hfft")) and s is None
        if is_doubled and not holds(x._spec.shape[steps[-1][0]] != 1, trace_for(x)):
            raise refuse(f"scipy.fft.{name} of a single frequency needs s=")
        return _fourier(transform, x, plan, s=s, axes=axes, norm=norm)


def _require_workers(workers: Any) -> None:
    """Their number changes no result, but SciPy raises for some."""
    is_integer = workers is None or isinstance(workers, int | np.integer | SymInt)
    if not is_integer or (workers is not None and (workers == 0 or workers < -(os.cpu_count() or 1))):
        raise refuse(f"scipy.fft is not supported with workers={workers}")


def _steps(x: Array, s: Any, axes: Any) -> list[AxisTransform]:
    """SciPy takes less than NumPy does."""
    if s is not None and any(n is None or isinstance(n, float) for n in s):
        raise ArgumentError("shape must be a scalar or iterable of integers")
    steps = steps_of(x, s, axes)
    if len(dict(steps)) < len(steps):
        raise ArgumentError("all axes must be unique")
    return steps


def _fourier(transform: Transform, x: Any, plan: Any, **options: Any) -> Array:
    """Unlike NumPy, SciPy widens float16 and gives C order."""
    if plan is not None:
        raise refuse("scipy.fft with plan= is not supported")
    x = array_of(x)
    y = transform(cast(x, np.dtype(np.float32)) if x.dtype == np.float16 else x, **options)
    return copy_in_order(y) if y._view else y


# The Hermitian transforms are the real ones in the other direction, with the spectrum conjugated.


def _reversed(norm: Any, **options: Any) -> dict[str, Any]:
    return {"norm": OPPOSITE[checked_norm(norm)], **options}


def _hfftn(x: Array, **options: Any) -> Array:
    return standard.irfftn(x.conj(), **_reversed(**options))


def _ihfftn(x: Array, **options: Any) -> Array:
    return standard.rfftn(x, **_reversed(**options)).conj()


_ALONG_AXES: dict[str, Transform] = {
    "fft": standard.fftn,
    "ifft": standard.ifftn,
    "rfft": standard.rfftn,
    "irfft": standard.irfftn,
    "hfft": _hfftn,
    "ihfft": _ihfftn,
}
for _name, _along_axes in _ALONG_AXES.items():
    _register_along_one_axis(_name, getattr(standard, _name))
    _register_along_axes(f"{_name}n", _along_axes, None)
    _register_along_axes(f"{_name}2", _along_axes, (-2, -1))


def _register_frequencies(numpys: Transform) -> None:
    @implements(f"scipy.fft.{numpys.__name__}")
    def frequencies(n: Any, d: Any = 1.0, *, xp: Any = None, device: Any = None) -> Array:
        if xp is not None and xp.__name__ not in ("numpy", "array_api_compat.numpy", "tensorbackend.array_api"):
            raise refuse(f"scipy.fft.{numpys.__name__} is not supported with xp={xp.__name__}")
        return numpys(n, d, device)


_register_frequencies(numpy_fft.fftfreq)
_register_frequencies(numpy_fft.rfftfreq)
implements("scipy.fft.fftshift")(numpy_fft.fftshift)
implements("scipy.fft.ifftshift")(numpy_fft.ifftshift)


def _register_cosine(name: str) -> None:
    @implements(f"scipy.fft.{name}")
    def along_one_axis(
        x: Any,
        type: Any = 2,
        n: Any = None,
        axis: Any = -1,
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
        orthogonalize: Any = None,
    ) -> Array:
        _require_workers(workers)
        return _cosine(name, array_of(x), type, [(axis, n)], norm, orthogonalize)

    @implements(f"scipy.fft.{name}n")
    def along_axes(
        x: Any,
        type: Any = 2,
        s: Any = None,
        axes: Any = None,
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
        orthogonalize: Any = None,
    ) -> Any:
        s, axes = (item if item is None or is_sequence(item) else [item] for item in (s, axes))
        _require_workers(workers)
        steps = _steps(x := array_of(x), s, axes)
        return _cosine(name, x, type, steps, norm, orthogonalize) if steps else x


def _cosine(name: str, x: Array, kind: Any, steps: list[tuple[Any, Any]], norm: Any, orthogonalize: Any) -> Array:
    kind, norm, is_sine = operator.index(kind), checked_norm(norm), name.endswith("dst")
    axes = tuple([range(x.ndim)[axis] for axis, _ in steps])
    if kind not in TRANSPOSED or len(set(axes)) < len(axes):
        raise ArgumentError(f"{name} needs a type from 1 to 4 and distinct axes, but got {kind} and {axes}")
    if x.dtype.kind == "c" and orthogonalize is not None:
        raise refuse(f"scipy.fft.{name} of complex numbers is not supported with orthogonalize=")
    given = x
    x = cast(x, np.promote_types(x.dtype, np.float32) if x.dtype.kind in "fc" else FLOAT64)
    for axis, (_, n) in zip(axes, steps, strict=True):
        length = x._spec.shape[axis] if n is None else extent_of(n)
        if not holds(length >= 1 + (kind == 1 and not is_sine), trace_for(x)):
            raise refuse(f"scipy.fft.{name} needs more points along axis {axis}")
        x = wrap(resized(x._value, axis, length, trace_in(x, n)))
    if name.startswith("i"):
        kind, norm = TRANSPOSED[kind], OPPOSITE[norm]
    op = CosineTransform(is_sine, kind, axes, norm, norm == "ortho" if orthogonalize is None else bool(orthogonalize))
    y = MakeComplex()(op(x.real), op(x.imag)) if x.dtype.kind == "c" else op(x)
    # SciPy writes into a copy if it has had to make one, and only padding puts that into C order.
    order = kept_order(given)
    if given.dtype.char in "fd" or list(order) == sorted(order) or any(y.shape[a] > given.shape[a] for a in axes):
        return y
    return copy(y, order)


for _name in ("dct", "idct", "dst", "idst"):
    _register_cosine(_name)


@implements("scipy.fft.next_fast_len")
def next_fast_len(target: Any, real: Any = False) -> int:
    """A traced size is looked up when the program runs, so that a new one needs no trace."""
    from scipy import fft

    if (trace := trace_in(target)) is None:
        return fft.next_fast_len(target, bool(real))
    least = extent_of(target)
    if not (holds(least >= 1, trace) and holds(least <= _LONGEST, trace)):
        return fft.next_fast_len(int(target), bool(real))
    lengths = as_array(_fast_lengths(bool(real)).copy())
    found = extent_of(taken(lengths, xp.searchsorted(lengths, as_array(public(least, trace))), 0))
    trace.guards.require(found >= least)
    return public(found, trace)


@cache
def _fast_lengths(is_real: bool) -> np.ndarray:
    """All with no prime factor but those for which the transforms have code of their own."""
    lengths = np.ones(1, np.int64)
    for prime in (2, 3, 5) if is_real else (2, 3, 5, 7, 11):
        powers = [prime**n for n in range(_LONGEST.bit_length()) if prime**n <= _LONGEST]
        lengths = np.concatenate([lengths[lengths <= _LONGEST // power] * power for power in powers])
    return np.sort(lengths)
