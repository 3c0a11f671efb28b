"""Derivatives agree with finite differences of what NumPy or SciPy computes, in both modes and to second order."""

import numpy as np
import optree
import pytest

import exhaustive
import tensorbackend as tb
from array_api.strict_backend import StrictBackend
from linalg.samples import adjoint, normal, positive, with_values

pytestmark = pytest.mark.filterwarnings("error::tensorbackend.errors.DegenerateSpectrumWarning")

la, fft = np.linalg, np.fft
SQUARE, TALL, WIDE = (3, 3), (2, 5, 3), (3, 4)
ANY, SQUARES = [SQUARE, TALL, WIDE], [(2, 3, 3)]


def shifted(a):
    return a + 6 * np.eye(a.shape[-1])


def projector(v):
    return v @ adjoint(v)


def full_svd(a):
    u, s, vh = la.svd(a)
    k = s.shape[-1]
    return u[..., :k], s, vh[..., :k, :]


def triangular(a):
    options = [(0, False, False), (1, True, True), (2, False, False)]
    return [tb.linalg.solve_triangular(shifted(a), a[..., :2] ** 2, *given) for given in options]


def truncated(a):
    u, s, vh, discarded = tb.linalg.truncated_svd(a, max_rank=2)
    return (u * s) @ vh, discarded


# A function of one array, and the shapes to try. Raw factors are compared, so their signs and phases count.
CASES = {
    "thin svd": (lambda a: la.svd(a, full_matrices=False), [SQUARE, TALL, (2, 8)]),
    "left vectors": (lambda a: la.svd(a, full_matrices=False).U, [WIDE]),
    "full svd": (full_svd, [TALL, WIDE]),
    "singular values": (lambda a: (la.svdvals(a), la.svd(a).S), [TALL, WIDE]),
    "hermitian svd": (lambda a: la.svd(a, hermitian=True), SQUARES),
    "truncated svd": (truncated, [WIDE]),
    "eigh": (lambda a: (la.eigh(a), la.eigh(a, "U")), SQUARES),
    "eigvalsh": (lambda a: (la.eigvalsh(a), la.eigvalsh(a, "U")), SQUARES),
    "eig": (la.eig, [(2, 4, 4)]),
    "real eig": (lambda a: la.eig(a + np.diag([0, 9, 20])), [SQUARE]),
    "eigvals": (la.eigvals, SQUARES),
    "qr": (la.qr, ANY),
    "q": (lambda a: la.qr(a).Q, [TALL, WIDE]),
    "r": (lambda a: (la.qr(a, "r"), la.qr(a, "complete").R), [TALL, WIDE]),
    "complete qr": (lambda a: la.qr(a, "complete"), ANY),
    "cholesky": (lambda a: (la.cholesky(shifted(a)), la.cholesky(shifted(a), upper=True)), SQUARES),
    "solve": (lambda a: (la.solve(a, a.mT**2), la.solve(a, a[0, 0] ** 2)), SQUARES),
    "inv": (la.inv, SQUARES),
    "det": (la.det, [*SQUARES, (1, 1), (2, 2)]),
    "slogdet": (la.slogdet, SQUARES),
    "pinv": (la.pinv, [TALL, WIDE]),
    "truncating pinv": (lambda a: la.pinv(a, 0.6), [TALL, WIDE]),
    "hermitian pinv": (lambda a: la.pinv(a, 0.4, hermitian=True), SQUARES),
    "lstsq": (lambda a: [la.lstsq(a, a[:, :2] ** 2)[i] for i in (0, 1, 3)], [(5, 3), WIDE]),
    "lu": (lambda a: tb.linalg.lu(a, permute_l=True), ANY),
    "solve_triangular": (triangular, SQUARES),
    "expm": (lambda a: tb.linalg.expm(a * np.array([0.1, 3])[:, None, None]), SQUARES),
    "vector norms": (lambda a: [la.norm(a, p, -1) for p in (None, 1, 3, -2, np.inf)], [WIDE]),
    "matrix norms": (lambda a: [la.norm(a, p) for p in (None, "nuc", 2, -2, 1)], [WIDE]),
    "power and cond": (lambda a: (la.matrix_power(shifted(a), -3), la.cond(a), la.cond(a, "fro")), [SQUARE]),
    "fft": (lambda a: (fft.fft(a, 6), fft.ifft(a, 2, 0, "ortho"), fft.fftshift(fft.fft2(a, norm="forward"))), [WIDE]),
    "rfft": (lambda a: (fft.rfft(a.real), fft.rfft(a.real, axis=0), fft.ihfft(a.real, 7, norm="ortho")), [WIDE]),
    "irfft": (lambda a: (fft.irfft(a), fft.irfft(a, 7), fft.hfft(a, 3, 0), fft.irfft2(a, norm="forward")), [WIDE]),
}


def loss_of(function):
    """A real number that depends on every result, and not linearly."""

    def loss(a):
        found = np.concatenate([x.reshape(-1) for x in optree.tree_leaves(function(a))])
        weights = np.exp(2.3j * np.arange(1, found.size + 1)) / 4
        return np.sum(np.sin((found * weights).real))

    return loss


def slope(function, a, direction, step=1e-5):
    def central(h):
        return (function(a + h * direction) - function(a - h * direction)) / (2 * h)

    return (4 * central(step) - central(2 * step)) / 3


def assert_close(got, want, tolerance=1e-6):
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max() + 1e-9, equal_nan=False)


def assert_derivatives(loss, a, forward=True):
    direction = normal(*a.shape, dtype=a.dtype, seed=7)
    want, program = slope(loss, a, direction), tb.trace(tb.grad(loss), a)
    assert_close(np.vdot(tb.interpret(program, a), direction).real, want)
    if forward:
        assert_close(tb.jvp(loss, (a,), (direction,))[1], want)
    assert_close(tb.hvp(loss, a, direction), slope(lambda x: tb.interpret(program, x), a, direction))


# Each is a primitive whose results have no sign to choose, and so the conformance suite checks just the same.
PRIMITIVES = {"singular values", "eigvalsh", "eigvals", "cholesky", "solve", "inv", "slogdet", "pinv", "lu", "expm"}


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        exhaustive.case(case, dtype, is_repeat=dtype == "float64" and case in PRIMITIVES)
        for case in CASES
        for dtype in ("float64", "complex128")
    ],
)
def test_derivatives_agree_with_finite_differences(case, dtype):
    function, shapes = CASES[case]
    for shape in shapes:
        assert_derivatives(loss_of(function), normal(*shape, dtype=dtype), forward=shape == shapes[0])


@pytest.mark.parametrize("case", ["thin svd", "eigh", "eig", "qr", "det", "slogdet", "lstsq", "lu", "expm", "rfft"])
def test_single_precision_gradients_stay_single(case):
    function, shapes = CASES[case]
    gradient = tb.grad(loss_of(function))
    a = normal(*shapes[0], dtype="complex64")
    for x in (a, a.real):
        got = gradient(x)
        assert got.dtype == x.dtype
        assert_close(got, gradient(x.astype(np.promote_types(x.dtype, "float64"))), 2e-3)


@pytest.mark.parametrize("case", ["thin svd", "full svd", "qr", "complete qr", "pinv", "lu"])
def test_one_compiled_gradient_serves_tall_and_wide_matrices(case):
    loss = loss_of(CASES[case][0])
    compiled = tb.compile(tb.trace(tb.grad(loss), tb.Spec("float64", ("m", "n"))))
    for shape in [(5, 3), (2, 6), (4, 4)]:
        assert_close(compiled(normal(*shape)), tb.grad(loss)(normal(*shape)), 1e-12)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_large_systems_differentiate_through_one_factorisation(dtype):
    def loss(a):
        return np.sum(la.solve(a, a[0] ** 2).real) + la.slogdet(a).logabsdet + la.slogdet(a).sign.imag

    a = normal(150, 150, dtype=dtype) + 30 * np.eye(150)
    assert_derivatives(loss, a)
    assert sum(node.op.family == "tensorbackend.factor.v1" for node in tb.trace(tb.grad(loss), a).nodes) == 1


def leading_pair(a, full_matrices=False):
    u, s, vh = la.svd(a, full_matrices=full_matrices)
    return (u[:, :2] * np.sqrt(s)[:2]) @ vh[:2]


def hermitian_with(values, dtype):
    v = la.qr(normal(len(values), len(values), dtype=dtype)).Q
    return (v * values) @ adjoint(v)


# Where other libraries give NaN: a function, and the matrix for a dtype.
HARMLESS = {
    "zero tail": (leading_pair, lambda dtype: with_values([3.0, 2, 0, 0], 6, dtype)),
    "exactly zero tail": (lambda a: leading_pair(a, True), lambda dtype: np.diag([3, 2, 0, 0, 0])[:4].astype(dtype)),
    "repeated tail": (leading_pair, lambda dtype: with_values([3.0, 2, 1, 1], 4, dtype)),
    "repeated eigenvalues": (lambda a: projector(la.eigh(a)[1][:, :1]), lambda d: hermitian_with([-1.0, 2, 2, 2], d)),
    "singular det": (la.det, lambda dtype: np.diag([2, 3, 0]).astype(dtype)),
    "nearly singular det": (la.det, lambda dtype: with_values([3.0, 2, 0], 3, dtype)),
    "rank one det": (la.det, lambda dtype: with_values([3.0, 0, 0], 3, dtype)),
    "pinv of a unitary": (la.pinv, lambda dtype: with_values([1.0, 1, 1], 4, dtype)),
    "expm of zero": (tb.linalg.expm, lambda dtype: np.zeros((3, 3), dtype)),
    "defective expm": (tb.linalg.expm, lambda dtype: np.eye(3, k=1, dtype=dtype)),
    "unused dependent column": (lambda a: la.qr(a).Q[:, :2], lambda dtype: normal(4, 3, dtype=dtype) * [1, 1, 0]),
    "last pivot zero": (lambda a: tb.linalg.lu(a, True), lambda dtype: np.array([[4, 2], [2, 1]], dtype)),
}


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("case", HARMLESS)
def test_degeneracy_that_is_not_used_does_no_harm(case, dtype):
    function, make = HARMLESS[case]
    assert_derivatives(loss_of(function), make(dtype))


def rebuilt(a):
    u, s, vh = la.svd(a, full_matrices=False)
    return (u * s) @ vh


def rebuilt_hermitian(a):
    values, v = la.eigh(a)
    return (v * values) @ adjoint(v)


HARMFUL = {
    "repeated singular values": (rebuilt, np.diag([3.0, 3, 0.5])),
    "repeated but for rounding": (rebuilt, with_values([3.0, 3, 0.5])),
    "zeros that hide their vectors": (rebuilt, np.diag([3.0, 0, 0])),
    "one zero": (rebuilt, np.diag([3.0, 2, 0, 0])[:, :3]),
    "basis of the complement": (lambda a: la.svd(a).U, normal(4, 2)),
    "repeated eigenvalues": (lambda a: la.eigh(a)[1], np.eye(3)),
    "zero eigenvalues that hide their vectors": (rebuilt_hermitian, np.diag([0.0, 0, 1])),
    "eig": (lambda a: la.eig(a)[1], np.diag([1.0, 1, 2])),
    "defective": (la.eigvals, np.array([[1.0, 1], [0, 1]])),
    "zero pivot": (lambda a: tb.linalg.lu(a, True), normal(3, 3) * [1, 0, 1]),
    "dependent columns": (la.qr, normal(4, 3) * [1, 0, 1]),
    "a column after a dependent one": (lambda a: la.qr(a).Q[:, 2], normal(4, 3) * [1, 0, 1]),
}


@pytest.mark.parametrize("case", HARMFUL)
def test_degeneracy_that_is_used_gives_a_finite_gradient_and_a_warning(case):
    function, a = HARMFUL[case]
    loss = loss_of(function)
    for call in (tb.grad(loss), lambda a: tb.jvp(loss, (a,), (normal(*a.shape),))[1]):
        with pytest.warns(tb.DegenerateSpectrumWarning):
            assert np.isfinite(call(a)).all()


def test_the_warning_follows_the_data_of_each_call():
    gradient = tb.jit(tb.grad(loss_of(rebuilt)), strict=True)
    gradient(normal(3, 3))
    with pytest.warns(tb.DegenerateSpectrumWarning):
        gradient(np.eye(3))
    gradient(normal(3, 3))


def test_symmetric_functions_of_repeated_values_need_no_vectors():
    assert_close(tb.grad(lambda a: np.sum(la.svdvals(a) ** 2) + np.sum(la.eigvalsh(a)))(np.eye(3)), 3 * np.eye(3))


@pytest.mark.parametrize("scale", [1e-200, 1e200])
@pytest.mark.parametrize("function", [lambda a: la.svd(a, full_matrices=False).U, lambda a: la.qr(a).Q])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_extreme_scales_neither_underflow_nor_overflow(function, scale, dtype):
    a, gradient = normal(4, 3, dtype=dtype), tb.grad(loss_of(lambda a: projector(function(a)[:, :2])))
    assert_close(gradient(scale * a) * scale, gradient(a), 1e-12)


def test_a_determinant_that_underflows_still_has_its_cofactors():
    np.testing.assert_allclose(tb.grad(la.det)(1e-120 * np.eye(3)), 1e-240 * np.eye(3))


def test_a_singular_matrix_that_is_dropped_adds_nothing():
    a = np.stack([positive(normal(2, 2)), np.zeros((2, 2))])
    with np.errstate(divide="ignore"):
        gradient = tb.grad(lambda a: la.slogdet(a).logabsdet[0])(a)
    assert_close(gradient, [la.inv(a[0]).T, np.zeros((2, 2))])


@pytest.mark.parametrize("order", [None, 1, 2, 3, "fro", "nuc"])
def test_a_squared_norm_is_flat_at_zero(order):
    x = np.zeros((2, 2) if isinstance(order, str) else 3)
    np.testing.assert_array_equal(tb.grad(lambda x: la.norm(x, order) ** 2)(x), x)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_squared_norm_has_its_curvature_at_zero(dtype):
    direction = normal(2, 3, dtype=dtype)
    for loss in (lambda x: la.norm(x) ** 2, lambda x: np.sum(la.norm(x.T, axis=0) ** 2)):
        assert_close(tb.hvp(loss, 0 * direction, direction), 2 * direction)


@pytest.mark.parametrize("case", ["thin svd", "complete qr", "pinv", "lstsq", "lu"])
def test_a_shorter_side_too_long_to_spell_is_a_size_like_any_other(case):
    a, loss = normal(5, 3), loss_of(CASES[case][0])
    program = tb.trace(tb.grad(loss), tb.Spec("float64", ("rows" * 8, "columns" * 8)))
    assert_close(tb.interpret(program, a), tb.grad(loss)(a), 1e-12)


@pytest.mark.parametrize("case", CASES)
def test_a_library_with_only_the_standard_runs_them(case):
    a, backend = normal(*CASES[case][1][0], dtype="complex128"), StrictBackend()
    program = tb.trace(tb.value_and_grad(loss_of(CASES[case][0])), a)
    got, want = tb.interpret(program, a, backend=backend), tb.interpret(program, a)
    for x, y in zip(optree.tree_leaves(got), optree.tree_leaves(want), strict=True):
        assert_close(backend.to_host(x), y, 1e-12)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (0, 2, 2)])
def test_empty_matrices_have_empty_gradients(shape):
    functions = [la.svd, la.svdvals, la.qr, lambda a: la.qr(a, "complete"), la.pinv, tb.linalg.lu]
    if shape[-1] == shape[-2]:
        functions += [la.eigh, la.eig, la.eigvals, la.det, la.slogdet, la.inv, la.cholesky, tb.linalg.expm]
    for function in functions:
        gradient = tb.grad(lambda a: sum(np.sum(x.real * a.sum()) for x in optree.tree_leaves(function(a))))  # noqa: B023
        assert gradient(np.zeros(shape)).shape == shape


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("scale", [0, 1e-17])
def test_the_rows_of_r_above_a_vanishing_pivot_have_their_whole_gradient(scale, dtype):
    a, loss = normal(4, 3, dtype=dtype) * [1, 1, scale], loss_of(lambda a: la.qr(a).R[:2])
    direction = normal(4, 3, dtype=dtype, seed=7)
    assert_close(np.vdot(tb.grad(loss)(a), direction).real, slope(loss, a, direction))


@pytest.mark.parametrize("values", [la.eigvals, lambda a: la.eig(a)[0]])
def test_a_second_derivative_of_equal_eigenvalues_warns(values):
    with pytest.warns(tb.DegenerateSpectrumWarning):
        tb.hvp(lambda a: np.sum(values(a) ** 2).real, np.eye(3), normal(3, 3))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "function",
    [
        la.inv,
        la.cholesky,
        tb.linalg.expm,
        lambda a: la.qr(a).R,
        lambda a: tb.linalg.lu(a, check_finite=False)[2],
        lambda a: la.solve(a, a[1]),
        lambda a: tb.linalg.solve_triangular(a, a[1], check_finite=False),
    ],
)
def test_a_matrix_of_nans_that_is_dropped_adds_nothing(function):
    a = np.stack([np.eye(2), positive(normal(2, 2))])
    loss, spoiled = loss_of(lambda a: function(a)[1]), a * np.array([np.nan, 1])[:, None, None]
    assert_close(tb.grad(loss)(spoiled), tb.grad(loss)(a))
    assert_derivatives(loss, a)


@pytest.mark.parametrize("shape", [(3, 3), (4, 3), (3, 4)])
def test_the_lu_factors_before_a_zero_pivot_have_their_gradient(shape):
    def first(a):
        lower, upper = tb.linalg.lu(a, permute_l=True)
        return lower[:, 0], upper[0]

    a, loss, direction = normal(*shape) * np.eye(shape[1])[0], loss_of(first), normal(*shape, seed=7)
    assert_close(np.vdot(tb.grad(loss)(a), direction), slope(loss, a, direction))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("solve", [la.solve, lambda a, b: tb.linalg.solve_triangular(a, b, check_finite=False)])
def test_a_right_hand_side_of_nans_that_is_dropped_adds_nothing(solve):
    a, b = normal(3, 3), normal(3, 2)
    gradient = tb.grad(lambda a, b: np.sum(solve(a, b)[:, 1] ** 2))
    assert_close(gradient(a, b * [np.nan, 1]), gradient(a, b))


def test_a_factor_and_its_cotangent_whose_sizes_are_spelled_differently():
    def loss(x):
        product = la.qr(x[:2, :2].T).R @ np.ones((2, 4))
        assert len(product) >= 2
        return np.sum(product**2)

    x, direction = normal(6, 4), normal(6, 4, seed=7)
    assert_close(np.vdot(tb.jit(tb.grad(loss), strict=True)(x), direction), slope(loss, x, direction))
