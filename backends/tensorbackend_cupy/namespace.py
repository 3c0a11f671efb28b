"""array-api-compat's namespace for CuPy, corrected wherever its answers are not NumPy's."""

from __future__ import annotations

from functools import partial
from typing import Any

from tensorbackend.ops.elementwise import UFUNCS, Ufunc
from tensorbackend_cupy.library import Library
from tensorbackend_cupy.linalg import Linalg
from tensorbackend_cupy.ufuncs import Ufuncs


class Corrected:
    """A module in which some names are replaced."""

    def __init__(self, module: Any, corrections: dict[str, Any]) -> None:
        self._module = module
        self.__dict__.update(corrections)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def make_namespace(library: Library, ufuncs: Ufuncs, linalg: Linalg) -> Corrected:
    compat = library.module("array_api_compat.cupy:")
    corrections: dict[str, Any] = {}
    for name, op in UFUNCS.items():
        corrections[name] = partial(ufuncs.apply, name)
        if isinstance(op, Ufunc) and op.standard:
            corrections[op.standard] = corrections[name]
    transforms = {name: partial(_complex_fft, getattr(compat.fft, name)) for name in ("fftn", "ifftn")}
    corrections |= {
        "astype": ufuncs.astype,
        "round": lambda x: ufuncs.apply("rint", x) if x.dtype.kind in "fc" else x.copy(),
        "linalg": Corrected(compat.linalg, linalg.corrections),
        "fft": Corrected(compat.fft, {**transforms, "irfft": partial(_inverse_real_fft, compat)}),
    }
    return Corrected(compat, corrections)


def _complex_fft(transform: Any, x: Any, /, *, s: Any = None, axes: Any = None, norm: str = "backward") -> Any:
    if x.size == 0 and x.dtype.kind == "c" and s is None and axes is not None and all(x.shape[axis] for axis in axes):
        return x.copy()  # CuPy refuses an empty batch.
    return transform(x, s=s, axes=axes, norm=norm)


def _inverse_real_fft(compat: Any, x: Any, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Any:
    if x.dtype.kind == "c" and x.size:
        # NumPy ignores the imaginary parts of the frequencies that are their own mirror images. cuFFT may not.
        x = x.copy()
        imaginary = compat.moveaxis(x.imag, axis, 0)
        imaginary[0] = 0
        length = 2 * (len(imaginary) - 1) if n is None else n
        if length % 2 == 0:
            imaginary[length // 2 : length // 2 + 1] = 0
    return compat.fft.irfft(x, n=n, axis=axis, norm=norm)
