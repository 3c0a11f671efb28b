"""`np.linalg` and `np.fft`, traced, give what NumPy gives."""

import numpy as np
import pytest

import tensorbackend as tb
from linalg.samples import assert_same, normal, positive, with_values

la, fft = np.linalg, np.fft
SQUARE, TALL, WIDE, STACK = (4, 4), (5, 3), (3, 5), (2, 4, 4)
ANY, SQUARES = [SQUARE, TALL, WIDE, (2, 5, 3)], [SQUARE, STACK]

# A function of one array, and the shapes to try. These are a single call to the library, so every bit agrees.
EXACT = {
    "svd": (la.svd, [*ANY, (0, 3), (3, 0)]),
    "thin svd": (lambda a: la.svd(a, full_matrices=False), ANY),
    "svdvals": (lambda a: (la.svdvals(a), la.svd(a, compute_uv=False)), ANY),
    "hermitian svd": (lambda a: (la.svd(a, hermitian=True), la.svd(a, hermitian=True, compute_uv=False)), SQUARES),
    "qr": (lambda a: (la.qr(a), la.qr(a, "complete"), la.qr(a, "r")), [*ANY, (0, 3), (3, 0)]),
    "eigh": (lambda a: (la.eigh(a), la.eigh(a, "u"), la.eigvalsh(a), la.eigvalsh(a, UPLO="U")), [*SQUARES, (0, 0)]),
    "eig": (lambda a: (la.eig(a), la.eigvals(a)), SQUARES),
    "real eig": (lambda a: (la.eig(a + a.mT), la.eigvals(a + a.mT)), SQUARES),
    "cholesky": (lambda a: [la.cholesky(a + 20 * np.eye(4, dtype=a.dtype), upper=u) for u in (False, True)], SQUARES),
    "det": (lambda a: (la.det(a), la.slogdet(a)), [*SQUARES, (0, 0)]),
    "inv": (la.inv, [*SQUARES, (0, 0)]),
    "solve": (lambda a: (la.solve(a, a.mT), la.solve(a, np.arange(4)), la.solve(a, np.ones((3, 1, 4, 2)))), SQUARES),
    "lstsq": (lambda a: (la.lstsq(a, a[:, 0] ** 2), la.lstsq(a, a**2, rcond=0.5)), [SQUARE, TALL, WIDE]),
    "rank": (lambda a: (la.matrix_rank(a), la.matrix_rank(a, 1.5), la.matrix_rank(a, rtol=0.5)), ANY),
    "diagonal": (lambda a: (la.diagonal(a), la.diagonal(a, offset=-1), la.matrix_transpose(a)), ANY),
    "tensorinv": (lambda a: (la.tensorinv(a, 1), la.tensorsolve(a, a[:, 0, 0], axes=(1,))), [(6, 2, 3)]),
    "fft": (lambda x: (fft.fft(x), fft.ifft(x, 3, 0), fft.fft(x, 9, norm="ortho")), [(6,), TALL]),
    "fftn": (lambda x: (fft.fftn(x), fft.ifft2(x, (2, 7)), fft.fftn(x, (3, -1), (1, 0), "forward")), [TALL, STACK]),
    "repeated axes": (lambda x: fft.fftn(x, axes=(0, 1, 0)), [TALL]),
    "rfft": (lambda x: (fft.rfft(x.real), fft.rfft(x.real, 8, 0), fft.ihfft(x.real, norm="forward")), [(6,), TALL]),
    "irfft": (lambda x: (fft.irfft(x), fft.irfft(x, 3), fft.irfft(x, 15, 0), fft.hfft(x, 7)), [(6,), TALL]),
    "rfftn": (lambda x: (fft.rfftn(x.real), fft.rfft2(x.real, (3, 7)), fft.irfftn(x), fft.irfft2(x)), [TALL, STACK]),
    "shift": (lambda x: (fft.fftshift(x), fft.ifftshift(x), fft.fftshift(x, 0), fft.ifftshift(x, (-1,))), [TALL]),
}

VECTOR_ORDERS, MATRIX_ORDERS = (None, 0, 1, 2, 3, -1.5, np.inf, -np.inf), ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
CLOSE = {
    "norm": (lambda x: (la.norm(x), la.norm(x, keepdims=True), la.vector_norm(x)), [(), (0,), (5,), TALL, STACK]),
    "vector orders": (lambda x: [la.norm(x, p, -1) for p in VECTOR_ORDERS], [(5,), STACK]),
    "vector axes": (lambda x: la.vector_norm(x, axis=(2, 0), keepdims=True, ord=1), [STACK]),
    "matrix orders": (lambda x: [la.matrix_norm(x, ord=p) for p in MATRIX_ORDERS], [TALL, STACK]),
    "matrix axes": (lambda x: [la.norm(x, p, (2, 0), True) for p in MATRIX_ORDERS], [(2, 3, 4)]),
    "cond": (lambda a: [la.cond(a, p) for p in (None, *MATRIX_ORDERS)], SQUARES),
    "singular cond": (lambda a: [la.cond(0 * a, p) for p in (None, 1, "fro")], SQUARES),
    "pinv": (lambda a: (la.pinv(a), la.pinv(a, 0.4), la.pinv(a / 2, rtol=None)), ANY),
    "hermitian pinv": (lambda a: la.pinv(a, hermitian=True), SQUARES),
    "power": (lambda a: [la.matrix_power(a, n) for n in (0, 1, 2, 3, 6, -2)], SQUARES),
    "multi_dot": (lambda a: (la.multi_dot([a, a.T, a, a[0]]), la.multi_dot([a[0], a.T, a[:, 0]])), [TALL]),
    "cross": (lambda a: (la.cross(a, a[0]), la.cross(a.T, a.T[:, ::-1], axis=0)), [TALL]),
    "products": (lambda a: (la.outer(a[0], a[1]), la.trace(a, offset=1), la.vecdot(a, a), la.tensordot(a, a)), [TALL]),
}
DTYPES = ["float32", "float64", "complex64", "complex128", "int16"]


def interpreted(function, *args):
    return tb.interpret(tb.trace(function, *args), *args)


def as_tuple(function):
    return lambda *args: tuple(found) if isinstance(found := function(*args), list) else found


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", [*EXACT, *CLOSE])
def test_the_interpreter_gives_numpys_results(case, dtype):
    function, shapes = (EXACT | CLOSE)[case]
    for shape in shapes:
        x = normal(*shape, dtype=dtype)
        with np.errstate(all="ignore"):
            got, want = interpreted(as_tuple(function), x), as_tuple(function)(x)
        # NumPy takes float32, alone among dtypes, through a complex transform in double precision.
        is_exact = case in EXACT and not ("fft" in case and dtype == "float32")
        # Early releases take the other axes of `rfftn` in the opposite order.
        is_exact &= case != "rfftn" or np.lib.NumpyVersion(np.__version__) >= "2.2.0"
        assert_same(got, want, ulps=0 if is_exact else 8, types=False)


@pytest.mark.parametrize("case", [*EXACT, *CLOSE])
def test_jit_gives_numpys_results_and_types(case):
    function, shapes = (EXACT | CLOSE)[case]
    x = normal(*shapes[0])
    with np.errstate(all="ignore"):
        assert_same(tb.jit(as_tuple(function), strict=True)(x), as_tuple(function)(x), ulps=200)


def test_one_trace_serves_tall_and_wide_matrices():
    def function(a):
        spectra = fft.irfft(fft.rfft(a, 6)), fft.fftshift(fft.fft2(a)), fft.fftfreq(a.shape[0], 0.5)
        return la.svd(a), la.qr(a), la.pinv(a), la.lstsq(a, a[:, 0] ** 2), la.norm(a, 2), la.matrix_rank(a), spectra

    program = tb.trace(function, normal(5, 3))
    for shape in [(9, 4), (3, 8), (6, 6)]:
        assert_same(tb.interpret(program, normal(*shape)), function(normal(*shape)), ulps=8, types=False)


def test_the_dtype_of_eig_follows_the_data_on_every_call():
    compiled = tb.jit(la.eigvals, strict=True)
    for a in (np.diag([1.0, 2.0]), np.array([[0.0, 1.0], [-1.0, 0.0]]), np.diag([3.0, 2.0])):
        assert_same(compiled(a), la.eigvals(a))


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_large_solve_and_slogdet_share_one_factorisation(dtype):
    def function(a, b):
        return la.solve(a, b), la.solve(a, b[:, 0]), la.slogdet(a)

    a, b = normal(160, 160, dtype=dtype), normal(160, 2, dtype=dtype)
    program = tb.trace(function, a, b)
    assert sum(node.op.family == "tensorbackend.factor.v1" for node in program.nodes) == 1
    for n in (160, 3):
        assert_same(tb.interpret(program, a[:n, :n], b[:n]), function(a[:n, :n], b[:n]), 4, types=False)
    with pytest.raises(la.LinAlgError, match="Singular"):
        tb.interpret(program, 0 * a, b)
    assert_same(interpreted(la.slogdet, 0 * a), la.slogdet(0 * a), types=False)


ERRORS = {
    "singular solve": lambda a: la.solve(0 * a, a),
    "unused singular inverse": lambda a: (la.inv(0 * a), a)[1],
    "not positive": lambda a: la.cholesky(-positive(a)),
    "not positive above": lambda a: la.cholesky(-positive(a), upper=True),
    "nan svd": lambda a: la.svd(a * np.nan),
    "nan eig": lambda a: la.eig(a * np.nan),
    "not square": lambda a: la.det(a[:2]),
    "vector": lambda a: la.qr(a[0]),
    "half": lambda a: la.inv(a.astype(np.float16)),
    "mismatch": lambda a: la.solve(a, a[:2]),
    "lstsq mismatch": lambda a: la.lstsq(a, a[:2]),
    "qr mode": lambda a: la.qr(a, "best"),
    "triangle": lambda a: la.eigh(a, "X"),
    "vector order": lambda a: la.norm(a[0], "fro"),
    "matrix order": lambda a: la.norm(a, 3),
    "too many axes": lambda a: la.norm(a[None], 2),
    "fractional power": lambda a: la.matrix_power(a, 0.5),
    "empty cond": lambda a: la.cond(a[:0]),
    "no points": lambda a: fft.fft(a, 0),
    "fft norm": lambda a: fft.ifft(a, norm="both"),
    "complex rfft": lambda a: fft.rfft(a * 1j),
    "fft axis": lambda a: fft.fft(a, axis=2),
}


@pytest.mark.parametrize("case", ERRORS)
def test_errors_are_numpys(case):
    with pytest.raises(Exception) as numpys:
        ERRORS[case](normal(3, 3))
    with pytest.raises(numpys.type) as ours:
        interpreted(ERRORS[case], normal(3, 3))
    assert isinstance(ours.value, tb.TensorBackendError)


def test_an_svd_that_does_not_converge_is_tried_with_the_slower_driver(monkeypatch):
    def fail(*args, **options):
        raise la.LinAlgError("SVD did not converge")

    import array_api_compat.numpy.linalg as library

    monkeypatch.setattr(library, "svd", fail)
    a = np.stack([with_values([3.0, 2.0, 1.0], rows=4)] * 2)
    u, s, vh = interpreted(lambda a: la.svd(a, full_matrices=False), a)
    np.testing.assert_allclose(s, [[3, 2, 1]] * 2)
    np.testing.assert_allclose((u * s[:, None]) @ vh, a)
