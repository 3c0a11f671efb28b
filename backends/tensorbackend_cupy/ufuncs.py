"""Elementwise functions with NumPy's answers.

CuPy's own ufunc is used where its source shows the same rule. Elsewhere it does not always give NumPy's answer (float
`//` and `%`, long shifts, complex division and the special values of complex functions, float to integer), so the
op's generated kernel runs instead. The few that have no kernel visit the host.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.ops.elementwise import UFUNCS, Cast
from tensorbackend_cupy.library import Library
from tensorbackend_cupy.single_ops import SingleOps

# NumPy's letters for kinds of dtype, and the ufuncs that CuPy gets right for those.
_AGREEING = {
    "biufc": "add subtract negative conjugate equal not_equal isnan isinf isfinite",
    "biuf": "multiply divide absolute less less_equal greater greater_equal maximum minimum floor ceil trunc"
    " logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert",
    "iuf": "power",
    "iu": "gcd lcm",
    "f": "sqrt cbrt hypot reciprocal rint signbit copysign fmod exp exp2 expm1 log log2 log10 log1p"
    " sin cos tan sinh cosh tanh arctan2",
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
        if len(set(dtypes)) == 1 and dtypes[0].kind in AGREEING_KINDS.get(name, ""):
            return getattr(cupy, name)(*arrays)
        if dtypes[0].kind in op.kinds and op.takes(*dtypes) and op.fuses(*dtypes):
            return self._single_ops.elementwise(op, *cupy.broadcast_arrays(*arrays))
        with np.errstate(all="ignore"):
            return self._upload(np.asarray(ufunc(*(array.get() for array in arrays))))

    def astype(self, x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
        source, target = x.dtype, np.dtype(dtype)
        # CuPy saturates where NumPy wraps, rounds twice on the way to float16, and flushes subnormals.
        if source != target and source.kind in "fc":
            return self._single_ops.elementwise(Cast(target), x)
        return x.astype(target, copy=copy)


def _dtype_of(operand: Any) -> Any:
    """As `resolve_dtypes` takes it: the type of a Python number stands for a weak one."""
    if hasattr(operand, "dtype"):
        return operand.dtype
    return np.dtype(bool) if isinstance(operand, bool) else type(operand)
