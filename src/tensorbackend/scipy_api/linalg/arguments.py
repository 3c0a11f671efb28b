"""What `scipy.linalg`'s functions do to their arguments first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.matrices import squares_of
from tensorbackend.errors import ShapeError
from tensorbackend.numpy_api.arguments import array_of, require
from tensorbackend.program.dtypes import DType
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import cast
from tensorbackend.tracing.layout import broadcast_to, failure, join_shapes, trace_for
from tensorbackend.tracing.symint import holds
from tensorbackend.tracing.trace import refuse


def operands(check_finite: Any, *given: Any) -> list[Array]:
    """At the narrowest of LAPACK's dtypes that holds them all."""
    arrays = [array_of(x) for x in given]
    for x in arrays if check_finite else ():
        require(xp.isfinite(x), "array must not contain infs or NaNs")
    dtype: DType = np.result_type(np.float32, *[x.dtype for x in arrays])
    return [cast(x, dtype) for x in arrays]


def plain_matrices(a: Any, name: str) -> Array:
    if (a := array_of(a)).ndim < 2:
        raise refuse(f"scipy.linalg.{name} of a vector or a number is not supported")
    return a


def plain_squares(a: Any, name: str) -> Array:
    return squares_of(plain_matrices(a, name), name)


def stacked_alike(name: str, *pairs: tuple[Array, int]) -> list[Array]:
    """Arrays broadcast to the same stack. Each comes with the number of its last axes that are not part of that."""
    arrays = [x for x, _ in pairs]
    if any(x.ndim < own for x, own in pairs):
        raise refuse(f"scipy.linalg.{name} with so few axes is not supported")
    trace = trace_for(*arrays)
    batch = join_shapes([x._spec.shape[:-own] for x, own in pairs], trace, name)
    if batch is None:
        raise failure(ShapeError("operands could not be broadcast together"), name, *arrays)
    return [broadcast_to(x, (*batch, *x._spec.shape[-own:]), name, trace) for x, own in pairs]


def with_columns(name: str, solver: Callable[..., Array], b: Array, *pairs: tuple[Array, int]) -> Array:
    """`solver` of those arrays, as `stacked_alike` takes them, and of `b` as columns. A vector gives a vector."""
    *arrays, sides = stacked_alike(name, *pairs, (b[:, None] if b.ndim == 1 else b, 2))
    if not holds(arrays[0]._spec.shape[-1] == sides._spec.shape[-2], trace_for(*arrays, sides), name):
        raise failure(ShapeError("the right-hand side needs a row for each row of the matrix"), name, arrays[0], b)
    x = solver(*arrays, sides)
    return x[..., 0] if b.ndim == 1 else x


def by_band(name: str, solver: Callable[..., Array], band: Array, b: Array) -> Array:
    """For the ops that take right-hand sides as rows."""
    return with_columns(name, lambda band, sides: solver(band, sides.mT).mT, b, (band, 2))
