"""Elementwise functions with NumPy's answers.

CuPy's own ufunc is used where it passes the conformance suite. Elsewhere it does not always give NumPy's answer (float
`//` and `%`, long shifts, logarithms of negative subnormals, `hypot` near overflow, complex division and the special
values of complex functions, float to integer), so the op's generated kernel runs instead. Of the few that have no
kernel, some are CuPy's with a correction, and the rest have `FORMULAS`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbackend.ops.elementwise import UFUNCS, Cast
from tensorbackend.ops.elementwise.powers import Power
from tensorbackend_cupy.formulas import FORMULAS
from tensorbackend_cupy.library import Library
from tensorbackend_cupy.single_ops import SingleOps

# NumPy's letters for kinds of dtype, and the ufuncs that CuPy gets right for those, but for `_CORRECTIONS`.
_AGREEING = {
    "biufc": "add subtract negative conjugate equal not_equal isnan isinf isfinite",
    "biuf": "multiply divide absolute less less_equal greater greater_equal maximum minimum floor ceil trunc"
    " logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert",
    "iuf": "power",
    "iu": "gcd lcm",
    "f": "sqrt cbrt reciprocal rint signbit copysign fmod exp exp2 expm1 log1p sin cos tan sinh cosh tanh arctan2",
    "fc": "arcsin arccos arctan arcsinh arccosh arctanh",
}
AGREEING_KINDS = {name: kinds for kinds, names in _AGREEING.items() for name in names.split()}


class Ufuncs:
    def __init__(self, library: Library, single_ops: SingleOps) -> None:
        self._cupy, self._upload, self._single_ops = library.cupy, library.upload, single_ops

    def apply(self, name: str, *operands: Any) -> Any:
        """NumPy's ufunc of that name, which must be in `UFUNCS`, on CuPy's arrays and Python's numbers."""
        cupy, op, ufunc = self._cupy, UFUNCS[name], getattr(np, name)
        *dtypes, _ = ufunc.resolve_dtypes((*map(_dtype_of, operands), None))
        arrays = [
            self.astype(x, dtype, copy=False) if isinstance(x, cupy.ndarray) else self._upload(np.asarray(x, dtype))
            for x, dtype in zip(operands, dtypes, strict=True)
        ]
        if name == "power" and dtypes[0].char in "fd" and arrays[1].ndim == 0:
            op = Power(one_exponent=True)
        elif len(set(dtypes)) == 1 and dtypes[0].kind in AGREEING_KINDS.get(name, ""):
            correction = _CORRECTIONS.get((name, dtypes[0].kind))
            return correction(cupy, *arrays) if correction else getattr(cupy, name)(*arrays)
        if dtypes[0].kind in op.kinds and op.takes(*dtypes) and op.fuses(*dtypes):
            return self._single_ops.elementwise(op, *cupy.broadcast_arrays(*arrays))
        if formula := FORMULAS.get((name, dtypes[0].kind)):
            return self._single_ops.formula(formula, *cupy.broadcast_arrays(*arrays))
        # Only an extension gets here, with dtypes that the op does not take.
        with np.errstate(all="ignore"):
            return self._upload(np.asarray(ufunc(*(array.get() for array in arrays))))

    def astype(self, x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
        source, target = x.dtype, np.dtype(dtype)
        # CuPy saturates where NumPy wraps, rounds twice on the way to float16, and flushes subnormals.
        if source != target and source.kind in "fc":
            return self._single_ops.elementwise(Cast(target), x)
        return x.astype(target, copy=copy)


def _signed_lcm(cupy: Any, x: Any, y: Any) -> Any:
    """NumPy lets the multiple of the magnitudes wrap. CuPy would then negate it."""
    unsigned = np.dtype(f"u{x.itemsize}")
    return cupy.lcm(cupy.absolute(x).astype(unsigned), cupy.absolute(y).astype(unsigned)).astype(x.dtype)


# Beside a NaN, C leaves the sign of an infinite part open. NumPy's follows the operand, as it does everywhere else.


def _complex_arcsin(cupy: Any, z: Any) -> Any:
    result = cupy.arcsin(z)
    result.imag[...] = cupy.copysign(result.imag, z.imag)
    return result


def _complex_arcsinh(cupy: Any, z: Any) -> Any:
    result = cupy.arcsinh(z)
    result.real[...] = cupy.copysign(result.real, z.real)
    return result


def _complex_arccosh(cupy: Any, z: Any) -> Any:
    result = cupy.arccosh(z)
    result.imag[...] = cupy.where((z.real == 0) & cupy.isnan(z.imag), np.pi / 2, result.imag)
    return result


_CORRECTIONS: dict[tuple[str, str], Callable[..., Any]] = {
    ("lcm", "i"): _signed_lcm,
    ("arcsin", "c"): _complex_arcsin,
    ("arcsinh", "c"): _complex_arcsinh,
    ("arccosh", "c"): _complex_arccosh,
}


def _dtype_of(operand: Any) -> Any:
    """As `resolve_dtypes` takes it: the type of a Python number stands for a weak one."""
    if hasattr(operand, "dtype"):
        return operand.dtype
    return np.dtype(bool) if isinstance(operand, bool) else type(operand)
