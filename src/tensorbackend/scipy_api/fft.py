"""What `scipy.fft` has beyond `numpy.fft`: cosine and sine transforms, Hermitian ones in n dimensions, and lengths."""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.indexing import taken
from tensorbackend.array_api.transforms import checked_norm, resized, steps_of
from tensorbackend.errors import ArgumentError
from tensorbackend.numpy_api.arguments import array_of, is_sequence
from tensorbackend.ops.cosine_transform import TRANSPOSED, CosineTransform
from tensorbackend.ops.elementwise import MakeComplex
from tensorbackend.ops.fft import OPPOSITE
from tensorbackend.program.dtypes import FLOAT64
from tensorbackend.tracing.array import FUNCTIONS, Array, implements, wrap
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import copy, kept_order, trace_for
from tensorbackend.tracing.symint import extent_of, holds, public, trace_in
from tensorbackend.tracing.trace import refuse

_LONGEST = 2**32


def _register(name: str) -> None:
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
        return _transformed(name, array_of(x), type, [(axis, n)], norm, orthogonalize)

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
        steps = steps_of(array_of(x), s, axes)
        return _transformed(name, array_of(x), type, steps, norm, orthogonalize) if steps else x


def _transformed(name: str, x: Array, kind: Any, steps: list[tuple[Any, Any]], norm: Any, orthogonalize: Any) -> Array:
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
    _register(_name)


def _register_hermitian(name: str, default: tuple[int, ...] | None) -> None:
    """These are the real transforms in the other direction, with the spectrum conjugated."""

    @implements(f"scipy.fft.{name}")
    def transform(
        x: Any,
        s: Any = None,
        axes: Any = default,
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
        *,
        plan: Any = None,
    ) -> Array:
        options = {"s": s, "axes": axes, "norm": OPPOSITE[checked_norm(norm)], "plan": plan}
        if name.startswith("i"):
            return FUNCTIONS["scipy.fft.rfftn"](x, **options).conj()
        return FUNCTIONS["scipy.fft.irfftn"](array_of(x).conj(), **options)


for _name in ("hfft", "ihfft"):
    _register_hermitian(f"{_name}n", None)
    _register_hermitian(f"{_name}2", (-2, -1))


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
