"""Decompositions by the very routine of LAPACK that SciPy would call.

Which sign a vector gets depends on the routine, on the precision and even on rounding, so nothing else gives SciPy's.
The derivatives are those of the ops that do the same in NumPy's way.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np

from tensorbackend.errors import ArgumentError
from tensorbackend.ops.batching import Stackable
from tensorbackend.ops.linalg import lapack
from tensorbackend.ops.linalg.base import (
    adjoint,
    checked,
    for_each,
    hermitian_from,
    onto_triangle,
    require_like,
    require_square,
)
from tensorbackend.ops.linalg.eigen import Eigh
from tensorbackend.ops.linalg.least_squares import LeastSquares
from tensorbackend.ops.linalg.svd import Svd
from tensorbackend.ops.linalg.triangular import Cholesky, SolveTriangular
from tensorbackend.ops.views import Update
from tensorbackend.program.dtypes import INT64, real_of
from tensorbackend.program.guards import Guards
from tensorbackend.program.sizes import Extent
from tensorbackend.program.spec import Spec

_BY_LOWER = SolveTriangular(lower=True)


@dataclass(frozen=True)
class EighByDriver(Stackable):
    """As `Eigh`; with a `subset`, only so many values from that one on, which is its first item.

    Given a positive definite `b` too, `problem` 1 is `a @ v == w * b @ v`, 2 is `a @ b @ v == w * v`, and 3 is
    `b @ a @ v == w * v`.
    """

    family = "tensorbackend.eigh_by_driver.v1"
    _vjp_warns = True
    _checks = True
    driver: Literal["ev", "evd", "evr", "evx", "gv", "gvd", "gvx"]
    lower: bool = True
    vectors: bool = True
    problem: Literal[1, 2, 3] = 1
    subset: tuple[Extent, Extent] | None = None

    def infer(self, guards: Guards, a: Spec, *b: Spec) -> Spec | tuple[Spec, Spec]:
        require_square(guards, a)
        if len(b) != self.driver.startswith("g"):
            raise ArgumentError(f"the driver {self.driver!r} does not take {1 + len(b)} matrices")
        for each in b:
            require_like(guards, each, a)
        *batch, n, count = a.shape
        if self.subset is not None:
            first, count = self.subset
            for relation in first >= 0, count >= 1, first + count <= n:
                guards.require(relation, "the subset of eigenvalues")
        values = Spec(real_of(a.dtype), (*batch, count))
        return (values, Spec(a.dtype, (*batch, n, count))) if self.vectors else values

    def evaluate(self, xp: Any, a: Any, *b: Any) -> Any:
        return checked(xp.call, eigh_by_driver, a, *b, op=self)

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any, *b: Any) -> tuple[Any, ...]:
        (for_values, for_v), (values, v) = (cotangent, result) if self.vectors else ((cotangent, None), (result, None))
        if not b:
            return (self._through_standard(xp, a, values, v, for_values, for_v),)
        # LAPACK solves a standard problem, whose vectors `y` the Cholesky factor of `b` turns into `v`.
        turned = (lambda x: x) if self.lower else partial(adjoint, xp)
        cholesky, whole = Cholesky(self.lower), hermitian_from(xp, a, lower=self.lower)
        factor = turned(cholesky(*b))
        if self.problem == 1:
            standard = _BY_LOWER(factor, adjoint(xp, _BY_LOWER(factor, whole)))
        else:
            standard = adjoint(xp, factor) @ whole @ factor
        y = None if v is None else _BY_LOWER(factor, v) if self.problem == 3 else adjoint(xp, factor) @ v
        for_y, for_factor = None, 0
        if for_v is not None:
            for_y = adjoint(xp, factor) @ for_v if self.problem == 3 else _BY_LOWER(factor, for_v)
            for_factor = for_v @ adjoint(xp, y) if self.problem == 3 else v @ adjoint(xp, -for_y)
        triangle = self._through_standard(xp, standard, values, y, for_values, for_y)
        back = partial(_BY_LOWER.by_adjoint, xp) if self.problem == 1 else xp.matmul
        half = back(factor, triangle + adjoint(xp, triangle))
        for_factor = for_factor + (-half @ standard if self.problem == 1 else whole @ half)
        for_a = onto_triangle(xp, back(factor, adjoint(xp, half)) / 2, lower=self.lower)
        return for_a, *cholesky.vjp(xp, turned(for_factor), turned(factor), *b)

    def _through_standard(self, xp: Any, a: Any, values: Any, v: Any, for_values: Any, for_v: Any) -> Any:
        op = Eigh(self.lower)
        if self.subset is None and v is not None:
            return op.vjp(xp, (for_values, for_v), (values, v), a)[0]
        first = self.subset[0] if self.subset else 0

        def among(whole: Any, part: Any) -> Any:
            return None if part is None else Update((*[0] * (part.ndim - 1), first), (1,) * part.ndim)(whole, part)

        # A vector turns towards all the others, whose signs do not matter.
        all_values, all_v = op(a)
        cotangent = among(xp.zeros_like(all_values), for_values), among(xp.zeros_like(all_v), for_v)
        return op.vjp(xp, cotangent, (all_values, all_v if for_v is None else among(all_v, v)), a)[0]


@dataclass(frozen=True)
class SvdByDriver(Svd):
    family = "tensorbackend.svd_by_driver.v1"
    driver: Literal["gesdd", "gesvd"] = "gesdd"

    def evaluate(self, xp: Any, a: Any) -> Any:
        if 0 in a.shape:
            return super().evaluate(xp, a)
        return checked(xp.call, svd_by_driver, a, mode=self.mode, driver=self.driver)


@dataclass(frozen=True)
class LeastSquaresByDriver(LeastSquares):
    """Rounding decides the rank too, since SciPy's default cuts the singular values off at one epsilon."""

    family = "tensorbackend.least_squares_by_driver.v1"
    driver: Literal["gelsd", "gelss"] = "gelsd"

    def evaluate(self, xp: Any, a: Any, b: Any, rcond: Any) -> tuple[Any, ...]:
        if 0 in (*a.shape, *b.shape):
            return super().evaluate(xp, a, b, rcond)
        return checked(xp.call, least_squares_by_driver, a, b, rcond=float(rcond), driver=self.driver)


def eigh_by_driver(a: np.ndarray, *b: np.ndarray, op: EighByDriver) -> Any:
    n = a.shape[-1]
    count = op.subset[1] if op.subset else n

    def one(*matrices: np.ndarray) -> Any:
        values, v = _by_default_driver(op, *matrices) or _by_any_driver(op, *matrices)
        if len(values) != count:  # That takes a NaN.
            raise np.linalg.LinAlgError("Eigenvalues did not converge")
        return (values, v) if op.vectors else values

    return for_each(one, [((count,), real_of(a.dtype)), ((n, count), a.dtype)][: 1 + op.vectors], a, *b)


def _by_default_driver(op: EighByDriver, a: np.ndarray, *b: np.ndarray) -> Any:
    """Without SciPy's checks, which take longer than a small problem. None for other drivers, or if it fails."""
    if op.subset is not None or op.driver not in ("evr", "gvd"):
        return None
    name = ("he" if a.dtype.kind == "c" else "sy") + op.driver
    options: dict[str, Any]
    if b:
        options = {"itype": op.problem, "jobz": "V" if op.vectors else "N", "uplo": "L" if op.lower else "U"}
    else:
        options = {"compute_v": op.vectors, "lower": op.lower, **_workspace_for_evr(name, a.dtype, len(a), op.lower)}
    values, v, *_, has_failed = lapack.scipys(name, a.dtype)(a, *b, **options)
    return None if has_failed else (values, v)


def _by_any_driver(op: EighByDriver, *matrices: np.ndarray) -> Any:
    options = {"lower": op.lower, "eigvals_only": not op.vectors, "type": op.problem, "driver": op.driver}
    subset = op.subset and (op.subset[0], sum(op.subset) - 1)
    found = lapack.for_one_matrix("eigh")(*matrices, check_finite=False, subset_by_index=subset, **options)
    return found if op.vectors else (found, None)


@lru_cache(maxsize=64)
def _workspace_for_evr(name: str, dtype: np.dtype[Any], n: int, lower: bool) -> dict[str, int]:
    """The lengths of its work arrays. They decide the size of its blocks, and so its rounding."""
    *lengths, _ = lapack.scipys(f"{name}_lwork", dtype)(n, lower=lower)
    keys = ("lwork", "lrwork", "liwork") if dtype.kind == "c" else ("lwork", "liwork")
    return {key: int(length.real) for key, length in zip(keys, lengths, strict=True)}


def svd_by_driver(a: np.ndarray, *, mode: str, driver: str) -> Any:
    (m, n), k = a.shape[-2:], min(a.shape[-2:])
    left, right = (m, n) if mode == "full" else (k, k)
    results = [((m, left), a.dtype), ((k,), real_of(a.dtype)), ((right, n), a.dtype)]
    options = {"full_matrices": mode == "full", "compute_uv": mode != "values", "lapack_driver": driver}
    return for_each(
        partial(lapack.for_one_matrix("svd"), check_finite=False, **options),
        results[1:2] if mode == "values" else results,
        a,
    )


def least_squares_by_driver(a: np.ndarray, b: np.ndarray, *, rcond: float, driver: str) -> tuple[np.ndarray, ...]:
    x, residuals, rank, s = lapack.for_one_matrix("lstsq")(a, b, rcond, check_finite=False, lapack_driver=driver)
    has_residuals = rank == a.shape[1] < a.shape[0]
    return x, residuals.real if has_residuals else np.zeros(b.shape[1], s.dtype), np.asarray(rank, INT64), s
