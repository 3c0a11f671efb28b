"""What the primitives of linear algebra share: checks for `infer`, and matrix algebra for any namespace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorbackend.errors import DTypeError, LinAlgError
from tensorbackend.ops.base import require_same_dtype, require_shape
from tensorbackend.ops.views import Slice
from tensorbackend.program.guards import Guards
from tensorbackend.program.sizes import Extent, minimum
from tensorbackend.program.spec import AtMost, Spec


def require_matrices(a: Spec) -> None:
    if a.dtype.char not in "fdFD":
        raise DTypeError(f"needs single or double precision, real or complex, not {a.dtype}")
    if a.ndim < 2:
        raise LinAlgError(f"{a.ndim}-dimensional array given. Array must be at least two-dimensional")


def require_square(guards: Guards, a: Spec) -> None:
    require_matrices(a)
    guards.require(a.shape[-2] == a.shape[-1], "the last 2 dimensions of the array must be square")


def require_system(guards: Guards, a: Spec, b: Spec) -> None:
    """`b` holds right-hand sides for `a`, as columns."""
    require_matrices(a)
    require_same_dtype(a, b)
    require_shape(guards, b.shape[:-1], a.shape[:-1])


def require_like(guards: Guards, x: Spec, wanted: Spec) -> None:
    require_same_dtype(x, wanted)
    require_shape(guards, x.shape, wanted.shape)


def transposed(a: Spec) -> Spec:
    """A result is kept in C order, so one that LAPACK writes is given as its transpose if a copy would count."""
    return Spec(a.dtype, (*a.shape[:-2], *a.shape[:-3:-1]))


def shorter_side(guards: Guards, a: Spec) -> Extent:
    m, n = a.shape[-2:]
    return n if guards._prove(n <= m) else m if guards._prove(m <= n) else minimum(m, n)


def new_shorter_side(guards: Guards, a: Spec) -> Extent | AtMost:
    """`shorter_side` as a result's axis. A sweep would nest minima without end, so a long one gets a symbol."""
    k = shorter_side(guards, a)
    return k if len(str(k)) <= 48 or any(k is side for side in a.shape[-2:]) else AtMost(k)


def checked(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a library's routine, and make its `LinAlgError` ours."""
    try:
        return function(*arguments, **options)
    except np.linalg.LinAlgError as error:
        raise LinAlgError(str(error), phase="run") from None


def for_each(function: Callable[..., Any], results: Sequence[tuple[Any, Any]], a: np.ndarray, *others: Any) -> Any:
    """A routine for one matrix that is not empty, on a stack of any. `results` has the shape and dtype of each one's.

    A result that it is not called for is zero.
    """
    batch, is_empty = a.shape[:-2], not all(x.size for x in (a, *others))
    if not batch and not is_empty:
        return function(a, *others)
    stacks = tuple([np.zeros((*batch, *shape), dtype) for shape, dtype in results])
    for index in () if is_empty else np.ndindex(batch):
        found = function(a[index], *[x[index] for x in others])
        for stack, result in zip(stacks, found if len(stacks) > 1 else [found], strict=True):
            stack[index] = result
    return stacks if len(stacks) > 1 else stacks[0]


def is_complex(xp: Any, x: Any) -> bool:
    return x.dtype in (xp.complex64, xp.complex128)


def conjugate(xp: Any, x: Any) -> Any:
    return xp.conj(x) if is_complex(xp, x) else x


def adjoint(xp: Any, x: Any) -> Any:
    return conjugate(xp, x).mT


def epsilon(xp: Any, x: Any) -> float:
    return float(xp.finfo(x.dtype).eps)


def rows(x: Any) -> Any:
    """A vector for each matrix, shaped to scale that matrix's rows."""
    return x[..., :, None]


def columns(x: Any) -> Any:
    """A vector for each matrix, shaped to scale that matrix's columns."""
    return x[..., None, :]


# The rest is for derivatives, which are traced. None of it compares sizes, so one trace serves tall and wide alike.


def on_diagonal(xp: Any, a: Any) -> Any:
    return xp.arange(a.shape[-2])[:, None] == xp.arange(a.shape[-1])


def or_zeros(xp: Any, cotangent: Any, like: Any) -> Any:
    return xp.zeros_like(like) if cotangent is None else cotangent


def column_products(xp: Any, x: Any, y: Any) -> Any:
    """The inner product of each column of `x` with the same column of `y`."""
    return xp.sum(conjugate(xp, x) * y, axis=-2)


def split(x: Any, length: Any, axis: int) -> tuple[Any, Any]:
    """The first `length` rows or columns, and the others; None for those if there are none at any size."""
    return split_alike([x], length, axis)[0]


def split_alike(arrays: list[Any], length: Any, axis: int) -> list[tuple[Any, Any]]:
    """As `split` of each, with None for all or none: of two equal sizes, more may be provable about one."""
    if not any(may_exceed(x.shape[axis], length) for x in arrays):
        return [(x, None) for x in arrays]

    def part(x: Any, start: Any, count: Any) -> Any:
        starts, shape = [0] * x.ndim, list(x.shape)
        starts[axis], shape[axis] = start, count
        return Slice(tuple(starts), (1,) * x.ndim, tuple(shape))(x)

    return [(part(x, 0, length), part(x, length, x.shape[axis] - length)) for x in arrays]


def may_exceed(length: Any, other: Any) -> bool:
    """False if one traced length is known never to exceed another. Unlike a comparison, this adds no guard."""
    excess = length - other
    return excess > 0 if type(excess) is int else not excess._trace.guards._prove(excess._extent <= 0)


def hermitian_from(xp: Any, a: Any, *, lower: bool) -> Any:
    """The Hermitian matrix that one triangle of `a` stands for."""
    beyond = xp.tril(a, k=-1) if lower else xp.triu(a, k=1)
    return xp.where(on_diagonal(xp, a), xp.real(a), beyond + adjoint(xp, beyond))


def onto_triangle(xp: Any, cotangent: Any, *, lower: bool) -> Any:
    """The transpose of `hermitian_from`: the other triangle is never read, so its cotangent is zero."""
    both = cotangent + adjoint(xp, cotangent)
    return xp.where(on_diagonal(xp, both), both / 2, xp.tril(both) if lower else xp.triu(both))
