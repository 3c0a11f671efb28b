"""Products of vectors, matrices and tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.manipulation import flattened
from tensorbackend.errors import ArgumentError, ShapeError
from tensorbackend.numpy_api.arguments import array_of, copy_in_order, deliver, unboxed
from tensorbackend.numpy_api.conversion import with_rank
from tensorbackend.numpy_api.shapes import moveaxis, reshape
from tensorbackend.numpy_api.ufunc_methods import call
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.layout import arranged, failure, is_contiguous
from tensorbackend.tracing.once import before_warning
from tensorbackend.tracing.ufuncs import common_dtype, composed, ufunc


@implements("tensordot")
def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    return xp.tensordot(a, b, axes=axes)


@implements("dot")
def dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = array_of(a), array_of(b)
    if not a.ndim or not b.ndim:
        new = a * b
        goes_to_blas = new.ndim == 2 and new.dtype.kind in "fc" and new.dtype != np.float16
        new = copy_in_order(new) if goes_to_blas else new
    elif a.ndim <= 2 and b.ndim <= 2:
        new = ufunc("matmul", a, b)
    else:
        new = tensordot(a, b, (-1, max(b.ndim - 2, 0)))
    if out is not None and (out.dtype != new.dtype or not is_contiguous(array_of(out))):
        raise ArgumentError("the output array must have the right dtype, and be C-contiguous")
    return deliver(new, out, "dot")


@implements("inner")
def inner(a: Any, b: Any, /) -> Array:
    a, b = array_of(a), array_of(b)
    return dot(a, b.mT if a.ndim and b.ndim >= 2 else b)


@implements("vdot")
def vdot(a: Any, b: Any, /) -> Array:
    a = flattened(array_of(a))
    return dot(ufunc("conjugate", a) if a.dtype.kind == "c" else a, flattened(array_of(b)))


@composed("matvec")
def matvec(matrices: Any, vectors: Any) -> Array:
    return ufunc("matmul", *_with_columns("matvec", array_of(matrices), array_of(vectors)))[..., 0]


@composed("vecmat")
def vecmat(vectors: Any, matrices: Any) -> Array:
    stack, columns = _with_columns("vecmat", array_of(matrices), array_of(vectors))
    return ufunc("matmul", columns.conj().mT, stack)[..., 0, :]


def _with_columns(name: str, matrices: Array, vectors: Array) -> tuple[Array, Array]:
    """The matrices, and the vectors as columns."""
    if matrices.ndim < 2 or not vectors.ndim:
        raise failure(ShapeError("an operand does not have enough axes"), name, matrices, vectors)
    return matrices, vectors[..., None]


@implements("outer")
def outer(a: Any, b: Any, out: Any = None) -> Any:
    return call(np.multiply, flattened(array_of(a))[:, None], flattened(array_of(b)), out=out)


@implements("kron")
def kron(a: Any, b: Any) -> Array:
    a, b = array_of(a), array_of(b)
    if not b.ndim:
        return unboxed(a * b)
    a, b = with_rank(a, b.ndim), with_rank(b, a.ndim)
    slow = arranged(a, [part for axis in range(a.ndim) for part in (axis, None)])
    fast = arranged(b, [part for axis in range(a.ndim) for part in (None, axis)])
    return reshape(slow * fast, [m * n for m, n in zip(a.shape, b.shape, strict=True)])


@implements("cross")
def cross(a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None) -> Array:
    if axis is not None:
        axisa = axisb = axisc = axis
    dtype = common_dtype(array_of(a), array_of(b))
    a, b = moveaxis(array_of(a, dtype), axisa, -1), moveaxis(array_of(b, dtype), axisb, -1)
    if a.shape[-1] not in (3, 2) or b.shape[-1] not in (3, 2):
        raise failure(ShapeError("incompatible dimensions for cross product: they must be 2 or 3"), "cross", a, b)
    if a.shape[-1] == b.shape[-1] == 3:
        return moveaxis(copy_in_order(xp.linalg.cross(a, b)), -1, axisc)
    before_warning()
    np.cross(np.zeros(2), np.zeros(2))  # Not every release takes vectors of two.
    u, v = ([x[..., i] for i in range(x.shape[-1])] for x in (a, b))
    third = u[0] * v[1] - u[1] * v[0]
    if len(u) == len(v):
        return copy_in_order(third)
    # A vector of two has no third element, which is not the same as 0 times an infinity.
    others = [u[1] * v[2], -(u[0] * v[2])] if len(u) == 2 else [-(u[2] * v[1]), u[2] * v[0]]
    return moveaxis(copy_in_order(xp.stack([*others, third], axis=-1)), -1, axisc)
