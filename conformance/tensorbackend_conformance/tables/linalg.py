"""Products and factorisations. Libraries pick the signs and phases of vectors, so invariants are compared."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
from numpy.linalg import LinAlgError

import tensorbackend as tb
from tensorbackend.ops.linalg.banded import (
    CholeskyBanded,
    Congruences,
    SolveBanded,
    SolveByBandwidth,
    SolvePositiveBanded,
)
from tensorbackend.ops.linalg.degeneracy import UsesDegenerate, WarnDegenerate
from tensorbackend.ops.linalg.determinants import Adjugate, Det, SlogDet
from tensorbackend.ops.linalg.drivers import EighByDriver, LeastSquaresByDriver, SvdByDriver
from tensorbackend.ops.linalg.eigen import Eig, Eigh
from tensorbackend.ops.linalg.exponential import Expm
from tensorbackend.ops.linalg.least_squares import LeastSquares, PseudoInverse
from tensorbackend.ops.linalg.pivoting import FullPivotLu, PackedLu, PivotedQr, SolvePacked
from tensorbackend.ops.linalg.qr import Qr
from tensorbackend.ops.linalg.resolvents import EigenResolvent, SingularResolvent
from tensorbackend.ops.linalg.solving import Factor, Inverse, Solve, TransposedInverse
from tensorbackend.ops.linalg.svd import BroadenedSvd, Svd
from tensorbackend.ops.linalg.triangular import Cholesky, Lu, SolveTriangular
from tensorbackend.ops.products import MatMul
from tensorbackend.program.dtypes import NAMES, DType
from tensorbackend_conformance.rows import WITHOUT_HALF, Row, of_kinds
from tensorbackend_conformance.rules import near
from tensorbackend_conformance.samples import Sample, fixed, plain, spaced, spiked


def _conditioned(*shape: int, pivoting: bool = False) -> Sample:
    """Matrices with well separated values. Either triangle stands for a positive definite one, unless `pivoting`."""

    def make(dtype: DType) -> np.ndarray:
        a = 0.3 * spaced(dtype, shape, sum(shape)) + np.eye(shape[-2], shape[-1]) * np.arange(1, shape[-1] + 1)
        return np.roll(a, 2 * pivoting, axis=-2).astype(dtype)

    return Sample(make)


SQUARE, STACK, POSITIVE = _conditioned(5, 5, pivoting=True), _conditioned(3, 5, 5, pivoting=True), _conditioned(3, 5, 5)
TALL, WIDE = _conditioned(7, 5, pivoting=True), _conditioned(3, 5, 7, pivoting=True)
SIDES, STACKED_SIDES, STACKED_ROWS = plain((5, 3)), plain((3, 5, 7)), plain((3, 7, 5))
DIRECTIONS, LONG, SHORT = plain((3, 5, 5), 1), plain((7, 5), 2), plain((5, 5), 3)
SINGULAR = fixed([[1, 2, 4], [2, 4, 8], [1, 0, 1]])
DOMINANT, SWAPS, SIDES_AS_ROWS = _conditioned(5, 5), np.array([2, 4, 2, 3, 4]), plain((3, 5))
DISTINCT, REPEATED, VECTORS = fixed([1, 2, 3]), fixed([1, 2, 2]), fixed(np.eye(3))


def _row(apply: Callable[..., Any], operands: list[Sample], expected: Callable[..., Any], **options: Any) -> Row:
    return Row(apply, operands, expected, WITHOUT_HALF, near(128), **options)


def _adjoint(a: Any) -> Any:
    return np.conj(a).mT


def _squares(x: Any) -> Any:
    return np.real(x * np.conj(x))


def _svd_invariants(u: Any, s: Any, vh: Any) -> tuple[Any, ...]:
    u, vh = u[..., :5], vh[..., :5, :]
    return s, (u * s[..., None, :]) @ vh, _squares(u), _squares(vh)


def _eigh_invariants(values: Any, v: Any) -> tuple[Any, ...]:
    return values, (v * values[..., None, :]) @ _adjoint(v), _squares(v)


def _eig_invariants(values: Any, v: Any) -> tuple[Any, ...]:
    return np.sort(values), (v * values[..., None, :]) @ np.linalg.inv(v), _squares(v) @ values[..., None]


def _qr_invariants(q: Any, r: Any) -> tuple[Any, ...]:
    return q @ r, _squares(q[..., :5]), _squares(r)


def _are_unitary(*results: Any) -> tuple[Any, ...]:
    return tuple(_adjoint(x) @ x for x in results if x.shape[-2:] == (7, 7))


def _eig(a: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(x.astype(np.result_type(a, np.complex64)) for x in np.linalg.eig(a))


def _factor(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    packed, swaps = scipy.linalg.lu_factor(a)
    return packed.T, swaps.astype(np.int64)


def _lu(a: np.ndarray) -> tuple[np.ndarray, ...]:
    places, lower, upper = scipy.linalg.lu(a, p_indices=True)
    return places.astype(np.int64), lower, upper


def _adjugate(a: np.ndarray) -> np.ndarray:
    result = np.empty_like(a)
    for i, j in np.ndindex(a.shape[-2:]):
        result[..., j, i] = (-1) ** (i + j) * np.linalg.det(np.delete(np.delete(a, i, -2), j, -1))
    return result


def _expm_along(a: np.ndarray, direction: np.ndarray) -> np.ndarray:
    return np.stack([scipy.linalg.expm_frechet(*pair)[1] for pair in zip(a, direction, strict=True)]).astype(a.dtype)


def _least_squares(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, ...]:
    x, residuals, rank, s = np.linalg.lstsq(a, b, 1e-4)
    return x, residuals, np.asarray(rank, np.int64), s


def _resolved(hermitian: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Column j is `pinv(value j - hermitian) @ given[:, j]`, for the greatest values in ascending order."""
    hermitian = hermitian.astype(np.result_type(hermitian, np.float64))
    values = np.linalg.eigvalsh(hermitian)[-given.shape[1] :]
    inverses = np.linalg.pinv(values[:, None, None] * np.eye(len(hermitian)) - hermitian, rtol=1e-9, hermitian=True)
    return np.einsum("jik,kj->ij", inverses, given).astype(given.dtype)


def _eigen_resolvent(a: np.ndarray, given: np.ndarray) -> np.ndarray:
    return _resolved(np.tril(a, -1) + _adjoint(np.tril(a, -1)) + np.diag(a.diagonal().real), given)


def _singular_resolvent(a: np.ndarray, upper: np.ndarray, lower: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    m, n = a.shape
    hermitian = np.block([[np.zeros((m, m)), a], [_adjoint(a), np.zeros((n, n))]])
    both = _resolved(hermitian, np.concatenate([upper, lower])[:, ::-1])[:, ::-1]
    return both[:m], both[m:]


def _our_singular_resolvent(a: Any, upper: Any, lower: Any) -> Any:
    u, s, vh = Svd()(a)
    k = s.shape[0]
    return SingularResolvent()(a, s, u, _adjoint(vh), upper.reshape(-1, k), lower.reshape(-1, k))


def _our_pseudo_inverse(a: Any) -> Any:
    u, s, vh = Svd()(a)
    return PseudoInverse()(a, u, s, vh, s > 0)


def _full_pivot_lu(a: np.ndarray) -> tuple[np.ndarray, ...]:
    (m, n), packed = a.shape, a.copy()
    rows, columns, k = np.arange(m), np.arange(n), min(m, n)
    for step in range(k):
        i, j = np.add(np.unravel_index(abs(packed[step:, step:]).argmax(), (m - step, n - step)), step)
        for lines, other in (packed, i), (rows, i), (packed.T, j), (columns, j):
            lines[[step, other]] = lines[[other, step]]
        packed[step + 1 :, step] /= packed[step, step]
        packed[step + 1 :, step + 1 :] -= np.outer(packed[step + 1 :, step], packed[step, step + 1 :])
    return rows, np.tril(packed, -1)[:, :k] + np.eye(m, k, dtype=a.dtype), np.triu(packed)[:k], columns


def _pivoted_qr(a: np.ndarray) -> tuple[np.ndarray, ...]:
    q, r, order = scipy.linalg.qr(a, mode="economic", pivoting=True)
    return q, r, order.astype(np.int64)


def _congruences(m: np.ndarray, c: np.ndarray) -> np.ndarray:
    x = c.copy()
    for k in range(1, len(x)):
        x[k] += m[k] @ x[k - 1] @ _adjoint(m[k])
    return x


def _band(main: int) -> Sample:
    """Of three diagonals. The `main` one is real, and outweighs the others."""

    def make(dtype: DType) -> np.ndarray:
        band = 0.3 * spaced(dtype, (3, 5), main)
        band[main] = band[main].real + 4
        return band.astype(dtype)

    return Sample(make)


PRODUCTS = [
    Row(MatMul(), [spiked((13, 77)), plain((77, 83), 1)], np.matmul, NAMES, near(16)),
    Row(MatMul(), [plain((3, 5, 7)), plain((3, 7, 5), 1)], np.matmul, WITHOUT_HALF, near(16), note="of stacks"),
]

SOLVING = [
    _row(Solve(), [STACK, STACKED_SIDES], np.linalg.solve),
    _row(Solve(adjoint=True), [SQUARE, SIDES], lambda a, b: np.linalg.solve(_adjoint(a), b)),
    _row(Solve(), [SINGULAR, VECTORS], LinAlgError),
    _row(Factor(), [SQUARE], _factor, shift=None),
    _row(lambda a, b: Solve()(a, b, *Factor()(a)), [SQUARE, SIDES], np.linalg.solve, primitive=Factor, note="to solve"),
    _row(lambda a: SlogDet()(a, *Factor()(a)), [SQUARE], np.linalg.slogdet, primitive=Factor, note="for slogdet"),
    _row(
        lambda a: TransposedInverse()(a, *Factor()(a)),
        [SQUARE],
        lambda a: np.linalg.inv(a).T,
        primitive=Factor,
        note="to invert",
    ),
    _row(Inverse(), [STACK], np.linalg.inv),
    _row(Inverse(), [SINGULAR], LinAlgError),
    _row(TransposedInverse(), [STACK], lambda a: np.linalg.inv(a).mT),
    _row(Det(), [STACK], np.linalg.det),
    _row(Det(), [SINGULAR], np.linalg.det, note="of a singular matrix"),
    _row(SlogDet(), [STACK], np.linalg.slogdet),
    _row(SlogDet(), [SINGULAR], np.linalg.slogdet, note="of a singular matrix", shift=None),
    _row(Adjugate(), [STACK], _adjugate),
    _row(Adjugate(), [SINGULAR], _adjugate, note="of a singular matrix", shift=None),
    _row(SolveTriangular(lower=True), [POSITIVE, STACKED_SIDES], lambda a, b: np.linalg.solve(np.tril(a), b)),
    _row(
        SolveTriangular(lower=False, unit_diagonal=True, from_right=True),
        [POSITIVE, STACKED_ROWS],
        lambda a, b: b @ np.linalg.inv(np.triu(a, 1) + np.eye(5, dtype=a.dtype)),
    ),
    _row(_our_pseudo_inverse, [WIDE], np.linalg.pinv, primitive=PseudoInverse),
    _row(lambda a, b: LeastSquares()(a, b, np.float64(1e-4)), [TALL, LONG], _least_squares, primitive=LeastSquares),
    # SciPy is itself about 150 epsilons from the exact value here.
    Row(Expm(), [STACK], scipy.linalg.expm, WITHOUT_HALF, near(512)),
    _row(Expm(), [STACK, DIRECTIONS], _expm_along, note="along a direction"),
]

FACTORISATIONS = [
    _row(Cholesky(), [POSITIVE], np.linalg.cholesky),
    _row(Cholesky(lower=False), [POSITIVE], partial(np.linalg.cholesky, upper=True)),
    _row(Cholesky(), [SINGULAR], LinAlgError),
    *(_row(Lu(), [a], _lu) for a in (TALL, WIDE)),
    *(_row(Qr(), [a], np.linalg.qr, invariants=_qr_invariants) for a in (TALL, WIDE)),
    _row(Qr("r"), [TALL], partial(np.linalg.qr, mode="r"), invariants=lambda r: (_adjoint(r) @ r, _squares(r))),
    _row(Qr("complete"), [TALL], partial(np.linalg.qr, mode="complete"), invariants=_qr_invariants),
    _row(Qr("complete"), [TALL], partial(np.linalg.qr, mode="complete"), invariants=_are_unitary, shift=None),
    *(_row(Svd(), [a], partial(np.linalg.svd, full_matrices=False), invariants=_svd_invariants) for a in (TALL, WIDE)),
    _row(Svd("values"), [WIDE], np.linalg.svdvals),
    _row(Svd("full"), [TALL], np.linalg.svd, invariants=_svd_invariants),
    _row(Svd("full"), [TALL], np.linalg.svd, invariants=_are_unitary, shift=None),
    _row(Eigh(), [POSITIVE], np.linalg.eigh, invariants=_eigh_invariants),
    _row(Eigh(lower=False), [POSITIVE], partial(np.linalg.eigh, UPLO="U"), invariants=_eigh_invariants),
    _row(Eigh(vectors=False), [POSITIVE], np.linalg.eigvalsh),
    _row(Eig(), [POSITIVE], _eig, invariants=_eig_invariants),
    _row(Eig(vectors=False), [POSITIVE], lambda a: _eig(a)[0], invariants=lambda values: (np.sort(values),)),
    _row(
        lambda a, given: EigenResolvent(lower=True)(a, *Eigh()(a), given),
        [_conditioned(5, 5), SHORT],
        _eigen_resolvent,
        primitive=EigenResolvent,
    ),
    _row(_our_singular_resolvent, [TALL, LONG, SHORT], _singular_resolvent, primitive=SingularResolvent),
    Row(UsesDegenerate(zeros_too=False), [DISTINCT, DISTINCT, VECTORS], lambda *_: False, WITHOUT_HALF),
    Row(UsesDegenerate(zeros_too=False), [REPEATED, REPEATED, VECTORS], lambda *_: True, WITHOUT_HALF),
    Row(UsesDegenerate(zeros_too=True), [fixed([2, 1, 0]), DISTINCT], lambda *_: True, of_kinds("f")),
    Row(WarnDegenerate("nothing"), [fixed(False)], lambda _: (), ["bool"]),
    Row(WarnDegenerate("repeated values"), [fixed(True)], tb.DegenerateSpectrumWarning, ["bool"]),
]

PIVOTING = [
    _row(PackedLu(), [TALL], _factor),
    _row(
        lambda a, b: SolvePacked(adjoint=True)(a, SWAPS, b),
        [DOMINANT, SIDES],
        lambda a, b: scipy.linalg.lu_solve((a, SWAPS), b, trans=2),
        primitive=SolvePacked,
    ),
    _row(FullPivotLu(), [TALL], _full_pivot_lu),
    _row(PivotedQr(), [TALL], _pivoted_qr, invariants=lambda q, r, order: (*_qr_invariants(q, r), order)),
]

DRIVERS = [
    _row(EighByDriver("evr", vectors=False), [DOMINANT], scipy.linalg.eigvalsh),
    _row(
        EighByDriver("gvx", subset=(1, 2)),
        [SQUARE, DOMINANT],
        partial(scipy.linalg.eigh, subset_by_index=(1, 2)),
        invariants=_eigh_invariants,
    ),
    _row(SvdByDriver(driver="gesvd"), [TALL], partial(np.linalg.svd, full_matrices=False), invariants=_svd_invariants),
    _row(
        lambda a: BroadenedSvd()(a, np.zeros((), np.finfo(a.dtype).dtype)),
        [TALL],
        partial(np.linalg.svd, full_matrices=False),
        primitive=BroadenedSvd,
        invariants=_svd_invariants,
    ),
    _row(
        lambda a, b: LeastSquaresByDriver()(a, b, np.float64(1e-4)),
        [TALL, LONG],
        _least_squares,
        primitive=LeastSquaresByDriver,
    ),
]

BANDED = [
    _row(SolveBanded(2), [_band(2), SIDES_AS_ROWS], lambda ab, b: scipy.linalg.solve_banded((0, 2), ab, b.T).T),
    _row(
        SolvePositiveBanded(lower=False), [_band(2), SIDES_AS_ROWS], lambda ab, b: scipy.linalg.solveh_banded(ab, b.T).T
    ),
    _row(CholeskyBanded(lower=True), [_band(0)], lambda ab: scipy.linalg.cholesky_banded(ab, lower=True).T),
    _row(SolveByBandwidth(), [SQUARE, SIDES_AS_ROWS], lambda a, b: np.linalg.solve(a, b.T).T),
    _row(Congruences(), [plain((5, 2, 2)), plain((5, 2, 2), 1)], _congruences),
]
