"""`cupyx.scipy.sparse`. Its calls are left to cuSPARSE, but for products with dense arrays that need a derivative."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.numpy_api.arguments import copy_in_order
from tensorbackend.ops.sparse import INEXACT
from tensorbackend.scipy_api.sparse.matrices import Matrix, times, transposed
from tensorbackend.scipy_api.sparse.objects import COMPRESSED
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import cast
from tensorbackend.tracing.nested import state_of
from tensorbackend.tracing.sides import side_of
from tensorbackend.tracing.symint import extent_of, holds
from tensorbackend.tracing.trace import current


def product(name: str, a: Any, x: Any) -> Array | None:
    """What the method of that name gives, if it is a product of CSR or CSC with a dense vector or matrix."""
    kind = getattr(state_of(a), "kind", type(a))
    format, _, sort = kind.__name__.partition("_")
    names = ("__matmul__", "__rmatmul__", "dot", *(("__mul__", "__rmul__") if sort == "matrix" else ()))
    if name not in names or format not in COMPRESSED or not kind.__module__.startswith("cupyx."):
        return None
    if type(x) is not Array or side_of(x) == "host" or x.ndim not in (1, 2) or len(a._shape) != 2:
        return None
    m = Matrix(format, (extent_of(a._shape[0]), extent_of(a._shape[1])), (a.indptr, a.indices), a.data)
    if is_reflected := name.startswith("__r"):
        m, x = transposed(m), x.T
    dtype = np.promote_types(m.values.dtype, x.dtype)
    if dtype.name not in INEXACT or not holds(x._spec.shape[0] == m.shape[1], current()):
        return None
    y = copy_in_order(times(m, cast(x, dtype)), "F")
    return y.T if is_reflected else y
