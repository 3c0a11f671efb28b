"""Matrices that are zero outside a band, in LAPACK's storage: `a[i, j]` is `band[above + i - j, j]`.

The corners of `band` that lie outside the matrix are never read. The derivatives take memory in proportion to the
band too. They rely on `Gather` giving zero outside its operand.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tensorbackend.errors import LinAlgError
from tensorbackend.ops.base import require_same_dtype, require_shape
from tensorbackend.ops.batching import Stackable, as_more_rows
from tensorbackend.ops.creation import SizeValue
from tensorbackend.ops.indexing import Gather
from tensorbackend.ops.linalg import lapack
from tensorbackend.ops.linalg.base import (
    adjoint,
    conjugate,
    for_each,
    onto_triangle,
    require_like,
    require_matrices,
    require_square,
    transposed,
)
from tensorbackend.ops.linalg.triangular import Cholesky, SolveTriangular
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped
from tensorbackend.program.sizes import Extent
from tensorbackend.program.spec import Spec

_NOT_DEFINITE = "{}-th leading minor not positive definite"


class _Solver(Stackable):
    """Takes a matrix and right-hand sides. Those and the solutions are rows, which is how LAPACK has them in memory."""

    _checks = True

    def infer(self, guards: Guards, band: Spec, b: Spec) -> Spec:
        _require_band(guards, band)
        require_same_dtype(band, b)
        require_matrices(b)
        require_shape(guards, (*b.shape[:-2], b.shape[-1]), (*band.shape[:-2], band.shape[-1]))
        return b

    def batch(self, xp: Any, mapped: Mapped, band: Any, b: Any) -> Any:
        return super().batch(xp, mapped, band, b) if mapped[0] else as_more_rows(partial(self, band), b)


@dataclass(frozen=True)
class SolveBanded(_Solver):
    """For any matrix, with so many diagonals `above` the main one."""

    family = "tensorbackend.solve_banded.v1"
    above: Extent

    def infer(self, guards: Guards, band: Spec, b: Spec) -> Spec:
        _require_band(guards, band)
        guards.require(self.above >= 0)
        guards.require(self.above + 1 <= band.shape[-2], "the band must hold the main diagonal")
        return super().infer(guards, band, b)

    def evaluate(self, xp: Any, band: Any, b: Any) -> Any:
        return xp.call(solve_banded, band, b, above=self.above)

    def vjp(self, xp: Any, cotangent: Any, result: Any, band: Any, b: Any) -> tuple[Any, ...]:
        below = band._spec.shape[-2] - 1 - self.above
        offsets = _offsets(xp, band, self.above)
        for_b = SolveBanded(below)(_adjoint_band(xp, band, offsets), cotangent)
        return -_outer(xp, for_b, result, offsets), for_b


@dataclass(frozen=True)
class SolvePositiveBanded(_Solver):
    """For a positive definite matrix, given one triangle of it or, if `factored`, its `CholeskyBanded`."""

    family = "tensorbackend.solve_positive_banded.v1"
    lower: bool
    factored: bool = False

    def evaluate(self, xp: Any, band: Any, b: Any) -> Any:
        return xp.call(solve_positive_banded, band, b, lower=self.lower, factored=self.factored)

    def vjp(self, xp: Any, cotangent: Any, result: Any, band: Any, b: Any) -> tuple[Any, ...]:
        for_b = self(band, cotangent)
        offsets = _offsets(xp, band, 0 if self.lower else band._spec.shape[-2] - 1)
        if not self.factored:
            both = _outer(xp, for_b, result, offsets) + _outer(xp, result, for_b, offsets)
            return -xp.where(offsets == 0, both / 2, both), for_b
        # Where `a` is `factor @ factor^H`, the factor's cotangent is twice the Hermitian part of `a`'s, times itself.
        factor, down = band if self.lower else _adjoint_band(xp, band, offsets), _offsets(xp, band, 0)
        total = -sum(
            _outer(xp, left, _by_adjoint(xp, factor, right, down), down)
            for left, right in ((for_b, result), (result, for_b))
        )
        return total if self.lower else _adjoint_band(xp, total, down), for_b


@dataclass(frozen=True)
class CholeskyBanded(Stackable):
    """As `Cholesky`, for the band of one triangle. The result is transposed, and its corners are the operand's."""

    family = "tensorbackend.cholesky_banded.v1"
    _checks = True
    lower: bool

    def infer(self, guards: Guards, band: Spec) -> Spec:
        _require_band(guards, band)
        return transposed(band)

    def evaluate(self, xp: Any, band: Any) -> Any:
        return xp.call(cholesky_banded, band, lower=self.lower)

    def vjp(self, xp: Any, cotangent: Any, result: Any, band: Any) -> tuple[Any, ...]:
        cotangent, result = cotangent.mT, result.mT
        offsets = _offsets(xp, band, 0 if self.lower else band._spec.shape[-2] - 1)
        if self.lower:
            total = _through_blocks(xp, cotangent, result)
        else:
            total = _through_blocks(xp, *[_adjoint_band(xp, x, offsets) for x in (cotangent, result)])
            total = _adjoint_band(xp, total, _offsets(xp, band, 0))
        return (xp.where(_is_inside(xp, band, offsets), total, cotangent),)


@dataclass(frozen=True)
class Congruences(Stackable):
    """For two sequences of square matrices, `x[k] = c[k] + m[k] @ x[k - 1] @ m[k]^H`; or with `k + 1`, if `reverse`."""

    family = "tensorbackend.congruences.v1"
    reverse: bool = False

    def infer(self, guards: Guards, m: Spec, c: Spec) -> Spec:
        require_square(guards, c)
        require_like(guards, m, c)
        if c.ndim < 3:
            raise LinAlgError("needs sequences of matrices")
        return c

    def evaluate(self, xp: Any, m: Any, c: Any) -> Any:
        turned = partial(xp.flip, axis=-3) if self.reverse else lambda x: x
        return turned(_by_halving(xp, turned(m), turned(c)))

    def vjp(self, xp: Any, cotangent: Any, result: Any, m: Any, c: Any) -> tuple[Any, ...]:
        step = 1 if self.reverse else -1
        for_c = replace(self, reverse=not self.reverse)(adjoint(xp, _shifted(xp, m, -step)), cotangent)
        before = _shifted(xp, result, step)
        return for_c @ m @ adjoint(xp, before) + adjoint(xp, for_c) @ m @ before, for_c


@dataclass(frozen=True)
class SolveByBandwidth(_Solver):
    """`Solve` for a whole matrix that is likely to be banded. Its zeros have a derivative like any other entry."""

    family = "tensorbackend.solve_by_bandwidth.v1"

    def infer(self, guards: Guards, a: Spec, b: Spec) -> Spec:
        require_square(guards, a)
        return super().infer(guards, a, b)

    def evaluate(self, xp: Any, a: Any, b: Any) -> Any:
        return xp.call(solve_by_bandwidth, a, b)

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any, b: Any) -> tuple[Any, ...]:
        for_b = self(adjoint(xp, a), cotangent)
        return -for_b.mT @ conjugate(xp, result), for_b


def _require_band(guards: Guards, band: Spec) -> None:
    require_matrices(band)
    guards.require(band.shape[-2] >= 1, "the band must hold the main diagonal")


def _picked(xp: Any, x: Any, *indices: Any, trailing: int = 0) -> Any:
    """`x[..., i, j]` with zeros for what lies outside, where so many `trailing` axes follow those that are indexed."""
    stack, indices = x.ndim - len(indices) - trailing, xp.broadcast_arrays(*indices)
    found = Gather()(xp.permute_dims(x, (*range(stack, x.ndim), *range(stack))), *indices)
    own = found.ndim - stack
    return xp.permute_dims(found, (*range(own, found.ndim), *range(own)))


def _shifted(xp: Any, sequence: Any, step: int) -> Any:
    """Item `k` is the matrix at `k + step`, or zero."""
    return _picked(xp, sequence, xp.arange(sequence.shape[-3]) + step, trailing=2)


def _offsets(xp: Any, band: Any, above: Extent) -> Any:
    """How far each row of the band lies below the main diagonal, as a column."""
    rows = xp.arange(band.shape[-2])[:, None]
    return rows - (above if isinstance(above, int) else SizeValue(above)())


def _is_inside(xp: Any, band: Any, offsets: Any) -> Any:
    rows = offsets + xp.arange(band.shape[-1])
    return (rows >= 0) & (rows < band.shape[-1])


def _adjoint_band(xp: Any, band: Any, offsets: Any) -> Any:
    """The band of the adjoint, with zeros in its corners."""
    rows, places = xp.arange(band.shape[-2])[:, None], xp.arange(band.shape[-1])
    return conjugate(xp, xp.flip(_picked(xp, band, rows, places - offsets), axis=-2))


def _outer(xp: Any, left: Any, right: Any, offsets: Any) -> Any:
    """The band of `left^T @ conj(right)`."""
    met = _picked(xp, left, offsets + xp.arange(left.shape[-1]))
    return xp.sum(met * conjugate(xp, right)[..., None, :], axis=-3)


def _by_adjoint(xp: Any, band: Any, x: Any, offsets: Any) -> Any:
    """The adjoint of the matrix, times each row of `x`."""
    met = _picked(xp, x, offsets + xp.arange(x.shape[-1]))
    return xp.sum(conjugate(xp, xp.where(_is_inside(xp, band, offsets), band, 0))[..., None, :, :] * met, axis=-2)


def _through_blocks(xp: Any, cotangent: Any, factor: Any) -> Any:
    """The cotangent of a lower band, given that of its Cholesky factor.

    In blocks as wide as the band, the factor has `d[k]` on its diagonal and `e[k]` under that. Each `d[k]` is the dense
    factor of the matrix's block less `e[k - 1] @ e[k - 1]^H`, and only that link from block to block is sequential.
    """
    width, n = factor.shape[-2:]
    i, j = xp.arange(width)[:, None], xp.arange(width)
    starts = xp.arange((n + width - 1) // width)[:, None, None] * width

    def blocks(band: Any, down: Any) -> Any:
        return xp.where(starts + down + i < n, _picked(xp, band, down + i - j, starts + j), 0)

    d, e = xp.where((starts + i >= n) & (i == j), 1, blocks(factor, 0)), blocks(factor, width)
    over = partial(SolveTriangular(lower=True, from_right=True), d)
    slope, for_under = over(e), over(blocks(cotangent, width))
    (own,) = Cholesky().vjp(xp, blocks(cotangent, 0) - adjoint(xp, for_under) @ e, d, None)
    for_diagonal = Congruences(reverse=True)(adjoint(xp, slope), (own + adjoint(xp, own)) / 2)
    for_under = for_under - 2 * _shifted(xp, for_diagonal, 1) @ slope
    panels, places = xp.concat([onto_triangle(xp, for_diagonal, lower=True), for_under], axis=-2), xp.arange(n)
    return _picked(xp, panels, places // width, places % width + i, places % width)


def _by_halving(xp: Any, m: Any, c: Any) -> Any:
    """Two steps of `Congruences` are one such step, so all the odd items solve a problem half as long."""
    x, count = xp.asarray(c, copy=True), c.shape[-3]
    if count > 1:
        first, second, third = (
            (..., slice(start, count - (start == 0), 2), slice(None), slice(None)) for start in range(3)
        )
        x[second] = _by_halving(xp, m[second] @ m[first], c[second] + m[second] @ c[first] @ adjoint(xp, m[second]))
        x[third] = c[third] + m[third] @ x[..., 1 : count - 1 : 2, :, :] @ adjoint(xp, m[third])
    return x


def _result(name: str, failure: str, *arguments: Any, **options: Any) -> Any:
    """The last result but one of a routine, whose last says whether it failed."""
    *_, result, status = lapack.scipys(name, arguments[-1].dtype)(*arguments, **options)
    if status:
        raise LinAlgError(failure.format(status), phase="run")
    return result


def solve_banded(band: np.ndarray, b: np.ndarray, *, above: int) -> Any:
    def one(band: np.ndarray, b: np.ndarray) -> Any:
        if above == below == 1 and len(b) > 1:
            return _result("gtsv", "singular matrix", band[2, :-1], band[1], band[0, 1:], b)
        # The swaps of rows widen the upper factor.
        widened = np.zeros((below + len(band), len(b)), band.dtype, "F")
        widened[below:] = band
        return _result("gbsv", "singular matrix", below, above, widened, b, overwrite_ab=True)

    below = band.shape[-2] - 1 - above
    return for_each(one, [(b.shape[:-3:-1], b.dtype)], band, b.mT).mT


def solve_positive_banded(band: np.ndarray, b: np.ndarray, *, lower: bool, factored: bool) -> Any:
    def one(band: np.ndarray, b: np.ndarray) -> Any:
        if factored or len(band) != 2 or len(b) == 1:
            return _result("pbtrs" if factored else "pbsv", _NOT_DEFINITE, band, b, lower=lower)
        diagonal, under = (band[0], band[1, :-1]) if lower else (band[1], band[0, 1:].conj())
        return _result("ptsv", _NOT_DEFINITE, diagonal.real, under, b)

    return for_each(one, [(b.shape[:-3:-1], b.dtype)], band, b.mT).mT


def cholesky_banded(band: np.ndarray, *, lower: bool) -> Any:
    return for_each(partial(_result, "pbtrf", _NOT_DEFINITE, lower=lower), [(band.shape[-2:], band.dtype)], band).mT


def solve_by_bandwidth(a: np.ndarray, b: np.ndarray) -> Any:
    from scipy import linalg

    def one(a: np.ndarray, b: np.ndarray) -> Any:
        below, above = map(int, linalg.bandwidth(a))
        band = np.zeros((below + above + 1, len(a)), a.dtype)
        for offset in range(-below, above + 1):
            band[above - offset, max(offset, 0) : len(a) + min(offset, 0)] = a.diagonal(offset)
        return solve_banded(band, b, above=above)

    return for_each(one, [(b.shape[-2:], b.dtype)], a, b)
