"""Where CuPy is known to differ from NumPy, the stand-in differs in the same way, so the backend must correct it."""

from functools import partial

import cupyx
import numpy as np
from array_api_compat import numpy as compat


def _ufunc(real, quirk):
    """With the operands and keywords of NumPy's `real`. The quirk gets arrays of one dtype."""

    def function(*operands, out=None, dtype=None, casting="same_kind"):
        *operands, out = operands if len(operands) > real.nin else (*operands, out)
        usual = real(*operands, dtype=dtype, casting=casting)
        answer = np.asarray(quirk(*(np.asarray(x, usual.dtype) for x in operands)), usual.dtype)
        if out is not None:
            np.copyto(out, answer, casting)
        return answer if out is None else out

    return function


def _floor_divide(x, y):
    return np.floor(x / y) if x.dtype.kind == "f" else x // y


def _take(a, indices, axis=None, out=None):
    return np.take(a, indices, axis, out, mode="wrap")


def _silent(function, a, *others, **keywords):
    try:
        return function(a, *others, **keywords)
    except np.linalg.LinAlgError:
        if cupyx.geterr()["linalg"] == "raise":
            raise np.linalg.LinAlgError("Error reported by a routine in cuSOLVER.") from None
        return np.full_like(a, np.nan)


def _fftn(x, *arguments, **keywords):
    if x.size == 0:
        raise ValueError("Invalid number of FFT data points (0) specified.")
    return np.fft.fftn(x, *arguments, **keywords)


def _irfft(x, n=None, axis=-1, norm=None):
    """What cuFFT makes of a spectrum that is not Hermitian is undefined."""
    spectrum = np.moveaxis(x, axis, 0)
    length = 2 * (len(spectrum) - 1) if n is None else n
    own_mirrors = [k for k in range(len(spectrum)) if 2 * k in (0, length)]
    return compat.fft.irfft(x, n=n, axis=axis, norm=norm) * (np.nan if spectrum[own_mirrors].imag.any() else 1)


def _except_at(function, operand, answer):
    """`function`, but for one operand."""

    def quirk(x):
        found = x.dtype.kind == "c" and x.tobytes() == np.asarray(operand, x.dtype).tobytes()
        return np.full_like(x, answer) if found else function(x)

    return quirk


_UFUNCS = {
    "lcm": lambda x, y: abs(np.lcm(x, y)),
    "log": lambda x: np.log(np.where(x == -5e-324, 0, x)),
    "hypot": lambda x, y: np.where(y == np.finfo(y.dtype).max, np.inf, np.hypot(x, y)),
    "power": lambda x, y: np.power(x, np.broadcast_to(y, x.shape).copy()) if y.ndim == 0 else np.power(x, y),
    "arcsin": _except_at(np.arcsin, complex(-np.inf, np.nan), complex(np.nan, -np.inf)),
    "arcsinh": _except_at(np.arcsinh, complex(np.nan, -np.inf), complex(-np.inf, np.nan)),
    "arccosh": _except_at(np.arccosh, complex(0, np.nan), complex(np.nan, np.nan)),
    "floor_divide": _floor_divide,
    "remainder": lambda x, y: (x - _floor_divide(x, y) * y) * (y != 0),
}
_IN_BOTH = {
    **{name: _ufunc(getattr(np, name), quirk) for name, quirk in _UFUNCS.items()},
    "fft.fftn": _fftn,
    "fft.irfft": _irfft,
    **{
        f"linalg.{name}": partial(_silent, getattr(compat.linalg, name))
        for name in ("solve", "inv", "cholesky", "eigh", "eigvalsh", "eig", "eigvals", "svd", "svdvals")
    },
}
QUIRKS = {f"{module}.{name}": each for module in ("cupy", "array_api_compat.cupy") for name, each in _IN_BOTH.items()}
QUIRKS |= {"cupy.take": _take, "cupy.ndarray.take": _take}
