"""`norm`, which is NumPy's except where SciPy hands it to BLAS or LAPACK. Those give Python floats."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.numpy_api import linalg as numpy_linalg
from tensorbackend.numpy_api.arguments import array_of, is_fortran, require
from tensorbackend.numpy_api.empties import is_empty
from tensorbackend.program.dtypes import FLOAT64, real_of
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import cast
from tensorbackend.tracing.layout import is_contiguous
from tensorbackend.tracing.numbers import as_number, may_have_derivative

# Within this factor of 1, a sum of squares neither overflows nor loses digits. The scale brings any other there.
_SAFE, _SCALE = 2.0**400, 2.0**700


@implements("scipy.linalg.norm")
def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: Any = False, check_finite: Any = True) -> Any:
    a = array_of(a)
    if check_finite:
        require(xp.isfinite(a), "array must not contain infs or NaNs")
    if a.dtype.char in "fdFD" and axis is None and not keepdims:
        if a.ndim == 1 and ord in (None, 2) and not is_empty(a):
            return as_number(numpy_linalg.norm(a, ord) if may_have_derivative(ord) else _length(a))
        if a.ndim == 2 and ord in (1, math.inf) and not is_empty(a):
            is_packed = is_contiguous(a) or is_fortran(a)
            if is_packed and a.shape[0] > 1 and a.shape[1] > 1:
                return as_number(numpy_linalg.norm(a, ord))
    return numpy_linalg.norm(a, ord, axis, keepdims)


def _length(x: Array) -> Array:
    """As BLAS's `nrm2`, which has the range of `x` and not just that of its squares."""
    if x.dtype.char in "fF":
        return cast(numpy_linalg.norm(cast(x, np.promote_types(x.dtype, FLOAT64))), real_of(x.dtype))
    largest = xp.max(xp.maximum(abs(x.real), abs(x.imag)) if x.dtype.kind == "c" else abs(x))
    scale = xp.where(
        largest > _SAFE, 1 / _SCALE, xp.where((largest < 1 / _SAFE) & (largest > 0), _SCALE, xp.asarray(1.0))
    )
    parts = xp.stack([x.real, x.imag]) if x.dtype.kind == "c" else x
    return numpy_linalg.norm(parts * scale) / scale
