"""Calls of `scipy.linalg`, as plain SciPy code."""

import numpy as np
from scipy import linalg


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def positive(n):
    a = normal(n, n)
    return a @ a.T / n + np.eye(n)


def band(width, n, main):
    ab = normal(width, n)
    ab[main] = abs(ab[main]) + 6 * width
    return ab


def lowest_modes(stiffness, mass):
    return linalg.eigh(stiffness, mass, subset_by_index=[0, 9])


def factor_and_solve(a, b):
    return linalg.lu_solve(linalg.lu_factor(a), b)


def banded_cholesky(ab, b):
    return linalg.cho_solve_banded((linalg.cholesky_banded(ab), False), b)


WORKLOADS = {
    "eigh": (lambda a: linalg.eigh(a), lambda: (positive(200),)),
    "generalised_eigh": (lowest_modes, lambda: (normal(300, 300), positive(300))),
    "svd_single": (lambda a: linalg.svd(a, full_matrices=False), lambda: (normal(300, 150, dtype=np.float32),)),
    "lu_solve": (factor_and_solve, lambda: (normal(400, 400), normal(400))),
    "solve_symmetric": (lambda a, b: linalg.solve(a, b, assume_a="sym"), lambda: (positive(400), normal(400))),
    "pivoted_qr": (lambda a: linalg.qr(a, mode="economic", pivoting=True), lambda: (normal(400, 150),)),
    "lstsq": (lambda a, b: linalg.lstsq(a, b)[0], lambda: (normal(2000, 40), normal(2000))),
    "tridiagonal": (lambda ab, b: linalg.solve_banded((1, 1), ab, b), lambda: (band(3, 200_000, 1), normal(200_000))),
    "banded_cholesky": (banded_cholesky, lambda: (band(8, 50_000, -1), normal(50_000))),
    "norm": (lambda x: linalg.norm(x), lambda: (normal(1_000_000),)),
    "toeplitz": (lambda c, r: linalg.toeplitz(c, r), lambda: (normal(1500), normal(1400))),
}
