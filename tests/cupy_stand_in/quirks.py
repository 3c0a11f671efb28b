"""Where CuPy is known to differ from NumPy, the stand-in differs in the same way, so the backend must correct it."""

from functools import partial

import cupyx
import numpy as np
from array_api_compat import numpy as compat


def _asarray(x, *arguments, **keywords):
    x = compat.asarray(x, *arguments, **keywords)
    return np.zeros_like(x) if x.ndim == 0 and x == 0 else x


def _silent(function, a, *others, **keywords):
    try:
        return function(a, *others, **keywords)
    except np.linalg.LinAlgError:
        if cupyx.geterr()["linalg"] == "raise":
            raise np.linalg.LinAlgError("Error reported by a routine in cuSOLVER.") from None
        return np.full_like(a, np.nan)


def _fftn(x, **keywords):
    if x.size == 0:
        raise ValueError("Invalid number of FFT data points (0) specified.")
    return compat.fft.fftn(x, **keywords)


def _irfft(x, n, axis, norm):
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


_IN_BOTH = {
    "lcm": lambda x, y: abs(np.lcm(x, y)),
    "log": lambda x: np.log(np.where(x == -5e-324, 0, x)),
    "hypot": lambda x, y: np.where(y == np.finfo(y.dtype).max, np.inf, np.hypot(x, y)),
    "power": lambda x, y: np.power(x, np.broadcast_to(y, x.shape).copy()) if y.ndim == 0 else np.power(x, y),
    "arcsin": _except_at(np.arcsin, complex(-np.inf, np.nan), complex(np.nan, -np.inf)),
    "arcsinh": _except_at(np.arcsinh, complex(np.nan, -np.inf), complex(-np.inf, np.nan)),
    "arccosh": _except_at(np.arccosh, complex(0, np.nan), complex(np.nan, np.nan)),
    "floor_divide": lambda x, y: np.floor(x / y).astype(x.dtype),
    "remainder": lambda x, y: x - np.floor(x / y).astype(x.dtype) * y,
    "asarray": _asarray,
    "fft.fftn": _fftn,
    "fft.irfft": _irfft,
    **{
        f"linalg.{name}": partial(_silent, getattr(compat.linalg, name))
        for name in ("solve", "inv", "cholesky", "eigh", "eigvalsh", "eig", "eigvals", "svd", "svdvals")
    },
}
QUIRKS = {f"{module}.{name}": each for module in ("cupy", "array_api_compat.cupy") for name, each in _IN_BOTH.items()}
QUIRKS["cupyx.errstate"] = cupyx.errstate
