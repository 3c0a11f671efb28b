"""`tensorbackend.linalg`, and SciPy's functions."""

import numpy as np
import pytest
import scipy.fft
import scipy.linalg

import tensorbackend as tb
from linalg.samples import assert_same, normal, positive, with_values
from tensorbackend.ops.linalg import lapack
from tensorbackend.ops.linalg.exponential import scale_and_square


def dominant(a):
    return a + 20 * np.eye(a.shape[-1], dtype=a.dtype)


def triangular_systems(library, a):
    a = dominant(a)
    return tuple(
        library.solve_triangular(layout, b, trans, lower, unit)
        for layout, b in [(a, a[..., :2]), (a.mT, a[..., :3, :].mT), (a[..., ::-1, ::-1], a.reshape(-1)[:4])]
        for trans, lower, unit in [(0, False, False), ("T", True, False), (2, False, True), ("N", True, True)]
    )


class Stacking:
    """SciPy's functions as its recent releases have them. Ours are like that with any."""

    lu = scipy.linalg.lu

    def expm(a):
        return scipy.linalg.expm(a if a.dtype.kind in "fc" else a.astype(float))

    def solve_triangular(a, b, *options):
        if a.ndim == 2:
            return scipy.linalg.solve_triangular(a, b, *options)
        return np.stack([Stacking.solve_triangular(a[i], b[i] if b.ndim > 2 else b, *options) for i in range(len(a))])


OURS = {
    "expm": (lambda library, a: library.expm(a), [(4, 4), (2, 3, 3), (1, 1), (0, 0)]),
    "lu": (lambda library, a: library.lu(a), [(4, 4), (5, 3), (2, 3, 5)]),
    "lu options": (lambda library, a: (library.lu(a, True), library.lu(a, p_indices=True)), [(5, 3), (2, 4, 4)]),
    "solve_triangular": (triangular_systems, [(4, 4), (2, 4, 4), (9, 4, 4)]),
}


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128", "int64"])
@pytest.mark.parametrize("case", OURS)
def test_plain_arrays_give_what_scipy_gives(case, dtype):
    function, shapes = OURS[case]
    for shape in shapes:
        a = normal(*shape, dtype=dtype)
        assert_same(function(tb.linalg, a), function(Stacking, a), ulps=16)


SCIPYS = {
    "expm and lu": lambda a: (scipy.linalg.expm(a), scipy.linalg.lu(a)),
    "solve": lambda a: (scipy.linalg.solve(a, a[0]), scipy.linalg.solve_triangular(a, a.T, lower=True)),
    "structured solve": lambda a: tuple(scipy.linalg.solve(positive(a), a, assume_a=s) for s in ("pos", "her")),
    "inverse": lambda a: (scipy.linalg.inv(a), scipy.linalg.det(a), scipy.linalg.det(a.real.astype(np.float32))),
    "cholesky": lambda a: (scipy.linalg.cholesky(positive(a)), scipy.linalg.cho_factor(positive(a), lower=True)),
    "cho_solve": lambda a: scipy.linalg.cho_solve(scipy.linalg.cho_factor(positive(a)), a[0]),
    "svd": lambda a: (scipy.linalg.svd(a[:3]), scipy.linalg.svd(a, full_matrices=False), scipy.linalg.svdvals(a)),
    "qr": lambda a: tuple(scipy.linalg.qr(a[:, :3], mode=mode) for mode in ("full", "economic", "r")),
    "eigh": lambda a: (scipy.linalg.eigh(a, driver="evd"), scipy.linalg.eigvalsh(a, lower=False)),
    "fft": lambda a: (scipy.fft.fft(a, 7), scipy.fft.ifftn(a, axes=0), scipy.fft.irfft2(scipy.fft.rfft2(a.real))),
    "frequencies": lambda a: scipy.fft.fftshift(a[0] * scipy.fft.fftfreq(a.shape[0], 0.1)),
}


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("case", SCIPYS)
def test_scipys_functions_trace(case, dtype):
    a = normal(5, 5, dtype=dtype)
    ulps = 1e10 if case == "inverse" else 200  # One determinant is found in single precision.
    assert_same(tb.jit(SCIPYS[case], strict=True)(a), SCIPYS[case](a), ulps)


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (np.linalg.LinAlgError, lambda: tb.linalg.solve_triangular(np.diag([1.0, 0.0]), np.ones(2))),
        (np.linalg.LinAlgError, lambda: tb.linalg.expm(np.ones((2, 3)))),
        (ValueError, lambda: tb.linalg.solve_triangular(np.eye(2), np.ones(3))),
        (ValueError, lambda: tb.linalg.lu(np.full((2, 2), np.nan))),
        (ValueError, lambda: tb.linalg.truncated_svd(np.ones((2, 2, 2)))),
        (ValueError, lambda: tb.linalg.truncated_svd(np.eye(2), max_rank=-1)),
        (ValueError, lambda: tb.linalg.truncated_svd(np.eye(2), cutoff=-0.1)),
    ],
)
def test_bad_input_is_refused(error, call):
    with pytest.raises(error):
        call()


@pytest.mark.parametrize(
    ("options", "rank"),
    [
        ({}, 4),
        ({"max_rank": 2}, 2),
        ({"max_rank": 9}, 4),
        ({"cutoff": 0.1}, 3),
        ({"max_rank": 1, "cutoff": 0.1}, 1),
        ({"cutoff": 2.0}, 0),
        ({"max_rank": 0}, 0),
    ],
)
def test_truncated_svd_keeps_the_leading_part(options, rank):
    values = np.array([8.0, 4.0, 1.0, 0.5])
    a = with_values(values, rows=6, dtype="complex128")
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    want = u[:, :rank], s[:rank], vh[:rank], np.sum(values[rank:] ** 2)
    assert_same(tb.linalg.truncated_svd(a, **options), want, ulps=16)


def test_a_new_rank_needs_no_new_trace():
    def split(a, max_rank, cutoff):
        u, s, vh, discarded = tb.linalg.truncated_svd(a, max_rank=max_rank, cutoff=cutoff)
        return (u * s) @ vh, s, discarded

    compiled = tb.jit(split, strict=True)
    for values, max_rank, cutoff in [([4, 2, 1e-9], 5, 1e-6), ([4, 3, 2, 1], 3, 1e-3), ([1, 1e-4, 0], 5, 1e-2)]:
        a = with_values(values, rows=7)
        assert_same(compiled(a, max_rank, cutoff), split(a, max_rank, cutoff), ulps=32)
    assert compiled.stats()["traces"] == 1


def test_everything_traces_from_specs_alone():
    def function(a, b):
        square = a @ a.T
        kept = tb.linalg.truncated_svd(a, max_rank=2, cutoff=1e-3)
        return kept, tb.linalg.lu(a), tb.linalg.expm(square), tb.linalg.solve_triangular(square, b)

    program = tb.trace(function, tb.Spec("float64", ("m", "n")), tb.Spec("float64", ("m",)))
    a, b = normal(3, 5), normal(3)
    assert_same(tb.interpret(program, a, b), function(a, b), ulps=16, types=False)


def test_scaling_and_squaring_scales_each_matrix_by_itself():
    xp = tb.Context()._xp
    a, e = normal(4, 5, 5) * np.array([0, 1e-3, 1, 30])[:, None, None], normal(4, 5, 5, seed=1)
    found = zip(scale_and_square(xp, a), scale_and_square(xp, a, e), strict=True)
    for got, matrix, direction in zip(found, a, e, strict=True):
        assert_same(got, scipy.linalg.expm_frechet(matrix, direction), ulps=500)


def test_scipys_lapack_serves_where_numpys_cannot_be_found(monkeypatch):
    a, b = dominant(normal(150, 150)), normal(150, 2)

    def function(a, b):
        return np.linalg.solve(a, b), tb.linalg.solve_triangular(a, b), tb.grad(lambda a: np.linalg.slogdet(a)[1])(a)

    program = tb.trace(function, a, b)
    want = tb.interpret(program, a, b)
    monkeypatch.setattr(lapack, "_numpys", lambda: None)
    monkeypatch.setattr(lapack, "routine", lapack.routine.__wrapped__)
    assert_same(tb.interpret(program, a, b), want, ulps=1000)
