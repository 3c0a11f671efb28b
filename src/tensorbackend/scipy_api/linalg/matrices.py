"""The special matrices whose Python in SciPy cannot be followed, as it sets strides or needs the sizes' values."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.errors import ShapeError
from tensorbackend.numpy_api.arguments import array_of, copy_in_order
from tensorbackend.numpy_api.conversion import with_rank
from tensorbackend.numpy_api.empties import is_empty
from tensorbackend.numpy_api.joining import concatenate
from tensorbackend.ops.indexing import Gather
from tensorbackend.scipy_api.linalg.arguments import stacked_alike
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.layout import failure, trace_for
from tensorbackend.tracing.symint import holds
from tensorbackend.tracing.trace import refuse


@implements("scipy.linalg.toeplitz")
def toeplitz(c: Any, r: Any = None) -> Array:
    c = _vectors(c, "toeplitz", stacks_since=(1, 17))
    r = c.conjugate() if r is None else _vectors(r, "toeplitz", stacks_since=(1, 17))
    c, r = stacked_alike("toeplitz", (c, 1), (r, 1))
    m, n = c.shape[-1], r.shape[-1]
    return _laid_out(concatenate([c[..., ::-1], r[..., 1:]], -1), xp.arange(n) + (m - 1 - xp.arange(m))[:, None])


@implements("scipy.linalg.circulant")
def circulant(c: Any) -> Array:
    c = _vectors(c, "circulant", stacks_since=(1, 15))
    places = xp.arange(c.shape[-1])
    return _laid_out(concatenate([c[..., ::-1], c[..., :0:-1]], -1), places + (c.shape[-1] - 1 - places)[:, None])


@implements("scipy.linalg.hankel")
def hankel(c: Any, r: Any = None) -> Array:
    c = _vectors(c, "hankel")
    r = xp.zeros_like(c) if r is None else _vectors(r, "hankel")
    return _laid_out(concatenate([c, r[1:]]), xp.arange(c.shape[0])[:, None] + xp.arange(r.shape[0]))


@implements("scipy.linalg.leslie")
def leslie(f: Any, s: Any) -> Array:
    f, s = _vectors(f, "leslie"), _vectors(s, "leslie")
    if not holds(f._spec.shape[0] == s._spec.shape[0] + 1, trace_for(f, s), "leslie"):
        raise failure(ShapeError("needs one survival rate fewer than fecundities"), "leslie", f, s)
    places = xp.arange(f.shape[0])
    return copy_in_order(concatenate([f[None], xp.where(places[:-1, None] == places, s[:, None], xp.zeros_like(s[0]))]))


@implements("scipy.linalg.block_diag")
def block_diag(*arrs: Any) -> Array:
    blocks = [with_rank(x, 2) for x in map(array_of, arrs or [[]])]
    if any(x.ndim > 2 for x in blocks) and _release() < (1, 16):
        raise refuse("scipy.linalg.block_diag of stacks is not supported")
    blocks = stacked_alike("block_diag", *[(x, 2) for x in blocks])
    shape = *blocks[0].shape[:-2], *[sum(x.shape[axis] for x in blocks) for axis in (-2, -1)]
    whole, row, column = xp.zeros(shape, dtype=np.result_type(*[x.dtype for x in blocks])), 0, 0
    for x in blocks:
        whole[..., row : row + x.shape[-2], column : column + x.shape[-1]] = x
        row, column = row + x.shape[-2], column + x.shape[-1]
    return whole


def _release() -> tuple[int, ...]:
    import scipy

    return tuple(map(int, scipy.__version__.split(".")[:2]))


def _vectors(obj: Any, name: str, stacks_since: tuple[int, int] | None = None) -> Array:
    """Before that release, SciPy flattens a stack, and may warn."""
    x = array_of(obj)
    if x.ndim == 0 or is_empty(x) or (x.ndim > 1 and (stacks_since is None or _release() < stacks_since)):
        raise refuse(f"scipy.linalg.{name} of an array with {x.ndim} axes, or an empty one, is not supported")
    return x


def _laid_out(entries: Array, places: Array) -> Array:
    """`entries[..., places]` in C order. The places are known to be inside, so nothing checks them."""
    return copy_in_order(xp.moveaxis(Gather()(xp.moveaxis(entries, -1, 0), places), (0, 1), (-2, -1)))
