"""Sparse matrices, in plain SciPy."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve


def laplacian(side: int, format: str = "csr") -> Any:
    """Five points, on a square of that side."""
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sparse.csr_array(sparse.kronsum(line, line)).asformat(format)


def draw(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape)


def product(a: Any, x: Any) -> Any:
    return a @ x


def conjugate_gradients(a: Any, b: Any, steps: int) -> Any:
    x, residual, direction = np.zeros_like(b), b, b
    size = residual @ residual
    for _ in range(steps):
        image = a @ direction
        step = size / (direction @ image)
        x, residual = x + step * direction, residual - step * image
        size, before = residual @ residual, size
        direction = residual + size / before * direction
    return x


def springs(stiffness: Any, left: Any, right: Any, points: int) -> Any:
    rows, columns = np.concatenate([left, right, left, right]), np.concatenate([left, right, right, left])
    values = np.concatenate([stiffness, stiffness, -stiffness, -stiffness])
    return sparse.coo_array((values, (rows, columns)), shape=(points, points)).tocsr()


def _springs(points: int) -> tuple[Any, ...]:
    left = np.repeat(np.arange(points - 3), 3)
    return draw(len(left)) ** 2, left, left + np.tile([1, 2, 3], points - 3), points


def implicit_step(a: Any, u: Any, dt: float) -> Any:
    return spsolve(sparse.eye_array(len(u), format="csr") + dt * a, u)


WORKLOADS = {
    "sparse product, a million rows": (product, lambda: (laplacian(1000), draw(1000**2))),
    "sparse product, CSC": (product, lambda: (laplacian(1000, "csc"), draw(1000**2))),
    "sparse product, COO": (product, lambda: (laplacian(1000, "coo"), draw(1000**2))),
    "sparse product, 16 columns": (product, lambda: (laplacian(300), draw(300**2, 16))),
    "conjugate gradients": (conjugate_gradients, lambda: (laplacian(100), draw(100**2), 200)),
    "sparse assembly": (springs, lambda: _springs(100_000)),
    "implicit step": (implicit_step, lambda: (laplacian(100), draw(100**2), 0.1)),
}
