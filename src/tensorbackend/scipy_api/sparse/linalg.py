"""`scipy.sparse.linalg`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.numpy_api.arguments import array_of, copy_in_order
from tensorbackend.ops.sparse import INEXACT, SparseFactors, SparseSolve
from tensorbackend.scipy_api.sparse.objects import COMPRESSED, covers, ensure, matrix_of, sum_duplicates
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import cast
from tensorbackend.tracing.symint import decide
from tensorbackend.tracing.trace import current

_ORDERINGS = None, "NATURAL", "MMD_ATA", "MMD_AT_PLUS_A", "COLAMD"


@covers("linalg.spsolve")
def spsolve(A: Any, b: Any, permc_spec: str | None = None, use_umfpack: bool = True) -> Array:
    m = matrix_of(A)
    ensure(m.format in COMPRESSED, "spsolve gets CSR or CSC: SciPy warns of any other format")
    ensure(type(b) in (Array, list, tuple) and permc_spec in _ORDERINGS, "spsolve gets a dense right-hand side")
    b = array_of(b)
    dtype = np.promote_types(np.promote_types(m.values.dtype, np.float32), b.dtype)
    ensure(b.ndim in (1, 2) and dtype.name in INEXACT, "spsolve gets a vector or a matrix")
    for length in (m.shape[1], b._spec.shape[0]):
        ensure(m.shape[0] == length, "spsolve gets a square system")
    ensure(m.shape[0] >= 1, "spsolve gets some equations")
    sum_duplicates(A)
    starts, indices, values = matrix_of(A).whole.mapped(lambda x: cast(x, dtype)).compressed
    token = SparseFactors()(starts, indices, values)
    x = SparseSolve(m.format == "csc", permc_spec)(starts, indices, values, cast(b, dtype), token)
    if b.ndim == 1:
        return x
    return x.flatten() if decide(b._spec.shape[1] == 1, current()) else copy_in_order(x, "F")
