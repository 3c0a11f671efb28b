"""What the standard's, NumPy's and SciPy's spellings of linear algebra share."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.errors import DTypeError, LinAlgError, ShapeError
from tensorbackend.ops.linalg import Factor, PseudoInverse, Solve
from tensorbackend.ops.reductions import Sum
from tensorbackend.program.dtypes import FLOAT64, INT64, DType
from tensorbackend.program.sizes import Extent
from tensorbackend.tracing.apply import guards_of
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import as_array, cast, size_value
from tensorbackend.tracing.layout import arranged, broadcast_to, failure, join_shapes, trace_for
from tensorbackend.tracing.symint import holds, larger
from tensorbackend.tracing.ufuncs import reduced

# Below this size a second factorisation costs less than the extra call that would save it.
_WORTH_SHARING = 150


def stack_of(obj: Any, name: str) -> Array:
    """`obj` as a stack of matrices, of any dtype."""
    x = as_array(obj)
    if x.ndim < 2:
        raise failure(LinAlgError(f"{x.ndim}-dimensional array given. Array must be at least two-dimensional"), name, x)
    return x


def squares_of(obj: Any, name: str) -> Array:
    x = stack_of(obj, name)
    if not holds(x._spec.shape[-2] == x._spec.shape[-1], trace_for(x), name):
        raise failure(LinAlgError("Last 2 dimensions of the array must be square"), name, x)
    return x


def inexact_dtype(name: str, *arrays: Array) -> DType:
    """The dtype that `numpy.linalg` gives for these operands: integers count as float64."""
    if any(x.dtype == np.float16 for x in arrays):
        raise failure(DTypeError("array type float16 is unsupported in linalg"), name, *arrays)
    return np.result_type(*[x.dtype if x.dtype.kind in "fc" else FLOAT64 for x in arrays])


def matrices(obj: Any, name: str, *, square: bool = False) -> Array:
    """`obj` as the primitives take it."""
    x = squares_of(obj, name) if square else stack_of(obj, name)
    return cast(x, inexact_dtype(name, x))


def longer_side(x: Array) -> Array:
    m, n = x._spec.shape[-2:]
    return size_value(larger(m, n, guards_of(x._storage.value)), FLOAT64, trace_for(x))


def default_rtol(x: Array) -> Array:
    return longer_side(x) * float(np.finfo(x.dtype).eps)


def shared_factors(a: Array) -> tuple[Array, ...]:
    """The `*factors` for an op on `a`. Either answer is right at any size, so the examples decide, with no guard."""
    trace = trace_for(a)
    # NumPy factors single precision in double.
    if trace is None or a.ndim != 2 or a.dtype.char not in "dD":
        return ()
    length: Extent = a._spec.shape[0]
    return Factor()(a) if trace.guards._guess(length >= _WORTH_SHARING) else ()


def system(a: Array, b: Array, name: str) -> tuple[Array, Array]:
    """Square `a`, and `b` as columns, broadcast to the same stack. A vector `b` becomes one column."""
    trace = trace_for(a, b)
    columns = arranged(b, [0, None]) if b.ndim == 1 else b
    if b.ndim == 0 or not holds(a._spec.shape[-1] == columns._spec.shape[-2], trace, name):
        raise failure(ShapeError("the right-hand side needs a row for each row of the matrix"), name, a, b)
    batch = join_shapes([a._spec.shape[:-2], columns._spec.shape[:-2]], trace, name)
    if batch is None:
        raise failure(ShapeError("operands could not be broadcast together"), name, a, b)
    a, columns = (broadcast_to(x, (*batch, *x._spec.shape[-2:]), name, trace) for x in (a, columns))
    return a, columns


def solved(a: Array, b: Array) -> Array:
    """For square matrices and a right-hand side of their dtype."""
    a, columns = system(a, b, "solve")
    x: Array = Solve()(a, columns, *shared_factors(a))
    return x[..., 0] if b.ndim == 1 else x


def above(s: Array, ratio: Any) -> Array:
    """Which of the descending singular values exceed `ratio` times the first."""
    ratio = as_array(ratio)
    largest = reduced(Sum, s[..., :1], [s.ndim - 1], keepdims=True)  # Zero if there are none.
    return s > arranged(ratio, [*range(ratio.ndim), None]) * largest


def rank_from(a: Array, s: Array, rtol: Any) -> Array:
    """The rank of matrices with the singular values `s`."""
    return reduced(Sum, cast(above(s, default_rtol(a) if rtol is None else rtol), INT64), [s.ndim - 1])


def pseudo_inverse(a: Array, factors: tuple[Array, Array, Array], ratio: Any) -> Array:
    u, s, vh = factors
    return PseudoInverse()(a, u, s, vh, broadcast_to(above(s, ratio), s._spec.shape, "pinv"))
