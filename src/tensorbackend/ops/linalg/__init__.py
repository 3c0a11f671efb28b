"""The primitives of linear algebra. They take stacks of matrices in single or double precision, real or complex."""

from __future__ import annotations

from tensorbackend.ops.linalg.determinants import Det, SlogDet
from tensorbackend.ops.linalg.eigen import Eig, Eigh
from tensorbackend.ops.linalg.exponential import Expm
from tensorbackend.ops.linalg.least_squares import LeastSquares, PseudoInverse
from tensorbackend.ops.linalg.qr import Qr
from tensorbackend.ops.linalg.solving import Factor, Inverse, Solve, TransposedInverse
from tensorbackend.ops.linalg.svd import Svd
from tensorbackend.ops.linalg.triangular import Cholesky, Lu, SolveTriangular

__all__ = [
    "Cholesky",
    "Det",
    "Eig",
    "Eigh",
    "Expm",
    "Factor",
    "Inverse",
    "LeastSquares",
    "Lu",
    "PseudoInverse",
    "Qr",
    "SlogDet",
    "Solve",
    "SolveTriangular",
    "Svd",
    "TransposedInverse",
]
