"""The solvers for matrices that are stored by their diagonals."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.errors import ShapeError
from tensorbackend.numpy_api.arguments import array_of
from tensorbackend.ops.linalg.banded import CholeskyBanded, SolveBanded, SolvePositiveBanded
from tensorbackend.program.dtypes import FLOAT64
from tensorbackend.scipy_api.linalg.arguments import by_band, operands
from tensorbackend.scipy_api.releases import as_scipys
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import cast
from tensorbackend.tracing.layout import failure, trace_for
from tensorbackend.tracing.symint import extent_of, holds, trace_in
from tensorbackend.tracing.trace import refuse


@as_scipys
def solve_banded(
    l_and_u: Any, ab: Any, b: Any, overwrite_ab: Any = False, overwrite_b: Any = False, check_finite: Any = True
) -> Array:
    if any(np.ndim(count) for count in l_and_u if not isinstance(count, int)):
        raise refuse("scipy.linalg.solve_banded with arrays of bandwidths is not supported")
    below, above = map(extent_of, l_and_u)
    given = _band(ab, "solve_banded"), array_of(b)
    ab, b = operands(check_finite, *[x if x.dtype.kind in "fc" else cast(x, FLOAT64) for x in given])
    fits = below >= 0, above >= 0, below + above + 1 == ab._spec.shape[-2]
    if not all(holds(each, trace_in(ab, l_and_u), "solve_banded") for each in fits):
        raise failure(ShapeError("ab needs a row for each of the l + u + 1 diagonals"), "solve_banded", ab)
    return by_band("solve_banded", SolveBanded(above), ab, b)


@as_scipys
def solveh_banded(
    ab: Any, b: Any, overwrite_ab: Any = False, overwrite_b: Any = False, lower: Any = False, check_finite: Any = True
) -> Array:
    ab, b = operands(check_finite, _band(ab, "solveh_banded"), b)
    return by_band("solveh_banded", SolvePositiveBanded(bool(lower)), ab, b)


@as_scipys
def cholesky_banded(ab: Any, overwrite_ab: Any = False, lower: Any = False, check_finite: Any = True) -> Array:
    return CholeskyBanded(bool(lower))(*operands(check_finite, _band(ab, "cholesky_banded"))).mT


@as_scipys
def cho_solve_banded(cb_and_lower: Any, b: Any, overwrite_b: Any = False, check_finite: Any = True) -> Array:
    factor, lower = cb_and_lower
    factor, b = operands(check_finite, _band(factor, "cho_solve_banded"), b)
    return by_band("cho_solve_banded", SolvePositiveBanded(bool(lower), factored=True), factor, b)


def _band(ab: Any, name: str) -> Array:
    # Each release of SciPy has its own way with one equation.
    if (ab := array_of(ab)).ndim < 2 or not holds(ab._spec.shape[-1] >= 2, trace_for(ab), name):
        raise refuse(f"scipy.linalg.{name} needs a band of at least two columns")
    return ab
