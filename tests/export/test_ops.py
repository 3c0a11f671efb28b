"""Exported ops give what the interpreter does, where XLA's own would not."""

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import tensorbackend as tb
from export.xla import assert_exported

RNG = np.random.default_rng(0)
REALS = np.array([0.5, np.nan, -0.0, 3, -np.inf, 0, -2.25, np.inf, 3, 1e-9, 710.2, -0.39])
INTEGERS = np.array([7, -7, 0, 127, -128, 3, -1, 2, 7, -3, 5, 1], np.int8)
COMPLEX = np.array([1 + 2j, 1 - 1j, complex(0, np.nan), -3j, complex(np.nan, 1), 2, 1 + 2j, 0])
MATRICES = RNG.standard_normal((2, 4, 4)) + 1j * RNG.standard_normal((2, 4, 4))


def integers(x):
    a, b = x[:, None], x
    return a // b, a % b, a << b, a >> b, a ** (b & 7), np.gcd(a, b), np.lcm(a, b), x.cumprod(), a * b @ x


def functions(x):
    names = "arcsin arccos arctan sinh cosh arcsinh arccosh arctanh exp2 log2 log10 log1p trunc sign"
    own = [getattr(np, name)(x) for name in names.split()]
    return own, scipy.special.erf(x), scipy.special.erfc(x), np.hypot(x[:, None], x), x[:, None] % x, x**-1.5


def extremes(x):
    rows = x.reshape(-1, 2)
    return rows.max(1), rows.min(0), rows.argmax(1), np.fmax(x, x[::-1]), np.maximum.accumulate(rows, 1)


def ordering(x):
    ascending = np.sort(x)
    sides = [np.searchsorted(ascending, x, side) for side in ("left", "right")]
    return ascending, np.argsort(x, stable=True), sides, np.isin(x, x[:5]), x.cumsum()


def halves(x):
    return x * x + x, x.sum(), x.cumsum(), x @ x, x.astype(np.int16), np.median(x)


def bools(x):
    table = x[:, None] ^ x
    return table @ table[::-1], table.any(0), table.sum(1), x.argmax(), np.where(x, x[::-1], [True, False] * 6)


def indexing(x, index):
    last, summed, largest = x.copy(), x.copy(), x.copy()
    last[index] = x[:4] * 2
    np.add.at(summed, index, x[:4])
    np.maximum.at(largest, (index, index % 2), x[:4, 0])
    last[::-2, 1:] += 1
    return x[index, index % 2], x[:, index % 2], last, summed, largest


def fourier(z):
    return np.fft.fftn(z, axes=(0, 2), norm="ortho"), np.fft.ifft(z, 5, 1), np.fft.irfft(z, 7, 1, "forward")


def triangles(z):
    a = z @ z.conj().mT + np.eye(4)
    solved = scipy.linalg.solve_triangular(a[0], z[1], trans="C", check_finite=False)
    return np.linalg.cholesky(a), np.linalg.cholesky(a, upper=True), solved


def likelihood(x):
    factor = np.linalg.cholesky(x @ x.T + np.eye(4))
    return np.log(np.diag(factor)).sum() + abs(np.fft.rfft(x)).sum() + np.cumprod(x, 1).sum() + x.prod()


def among_the_positive(x):
    kept = x[x > 0]
    factor = np.linalg.cholesky(np.outer(kept, kept) + np.eye(kept.size))
    return factor.sum(), kept.argmin(), np.median(kept), np.isin(x, kept), np.unique(x.round()).sum()


CASES = {
    "integers": (integers, INTEGERS),
    "functions": (functions, REALS),
    "real extremes": (extremes, REALS),
    "complex extremes": (extremes, COMPLEX),
    "real order": (ordering, REALS),
    "complex order": (ordering, COMPLEX),
    "float16": (halves, np.linspace(-3, 40, 12, dtype=np.float16)),
    "bool": (bools, INTEGERS > 2),
    "indexing": (indexing, RNG.standard_normal((5, 2)), np.array([1, -4, 3, 1])),
    "fourier": (fourier, MATRICES),
    "triangles": (triangles, MATRICES),
    "gradient": (tb.grad(likelihood), MATRICES[0].real),
    "a bounded length": (among_the_positive, 3 * RNG.standard_normal(9)),
}


@pytest.mark.parametrize("case", CASES)
def test_results_are_the_interpreters(case):
    f, *args = CASES[case]
    with np.errstate(all="ignore"):
        program = tb.trace(f, *args)
    assert_exported(program, args, rtol=1e-13)
