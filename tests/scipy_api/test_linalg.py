"""`scipy.linalg` gives SciPy's own results, signs and pivots included, and has the derivatives of those."""

import numpy as np
import optree
import pytest
import scipy
from scipy import linalg

import tensorbackend as tb
from linalg.samples import assert_same, normal, positive
from slopes import assert_close, check_derivatives, draw, inner, slope

RELEASE = tuple(map(int, scipy.__version__.split(".")[:2]))
STRUCTURES = ["gen", "sym", "her", "pos"]
if RELEASE >= (1, 15):
    STRUCTURES += ["diagonal", "tridiagonal", "banded", "upper triangular", "lower triangular"]


def heavy(a):
    """Either triangle stands for a positive definite matrix, and the two differ."""
    return a * (1 - np.eye(a.shape[-1], dtype=a.dtype)) + np.diag(np.arange(a.shape[-1]) + 19).astype(a.dtype)


def band(a, width, main):
    return a[..., :width, :] + (20 * (np.arange(width) == main)).astype(a.dtype)[:, None]


def definite_band(a, width, lower):
    is_main = np.arange(width)[:, None] == (0 if lower else width - 1)
    return np.where(is_main, a[..., :width, :].real + 20, a[..., :width, :])


def cholesky_solved(a, lower):
    return linalg.cho_solve_banded((band(a, 3, 0 if lower else 2), lower), a[..., :2])


# Each takes a square matrix with at least five rows, or a stack of them.
CALLS = {
    "eigh": lambda a: linalg.eigh(a),
    "eigh by other drivers": lambda a: [linalg.eigh(a, lower=False, driver=name) for name in ("ev", "evd", "evx")],
    "some of eigh": lambda a: linalg.eigh(a, subset_by_index=[1, a.shape[-1] - 3]),
    "some of eigvalsh": lambda a: (linalg.eigvalsh(a, subset_by_index=(0, 1)), linalg.eigvalsh(a, lower=False)),
    "generalised eigh": lambda a: linalg.eigh(a, heavy(a.mT)),
    "eigh of a product": lambda a: linalg.eigh(a, heavy(a.mT), type=2, lower=False, subset_by_index=[2, 3]),
    "eigh of the other product": lambda a: linalg.eigh(a, heavy(a.mT), type=3, driver="gv"),
    "generalised eigvalsh": lambda a: linalg.eigvalsh(a, heavy(a.mT), lower=False),
    "svd": lambda a: (linalg.svd(a), linalg.svdvals(a[..., :3])),
    "svd by gesvd": lambda a: [linalg.svd(x, False, lapack_driver="gesvd") for x in (a[..., :4], a[..., :2, :])],
    "lu_factor": lambda a: (linalg.lu_factor(a), linalg.lu_factor(a[..., :3]), linalg.lu_factor(a[..., :3, :])),
    "lu_solve": lambda a: [linalg.lu_solve(linalg.lu_factor(a), a[..., :2] ** 2, trans) for trans in range(3)],
    "pivoted qr": lambda a: linalg.qr(a[..., :4], pivoting=True),
    "wide pivoted qr": lambda a: linalg.qr(a[..., :3, :], mode="economic", pivoting=True),
    "r alone": lambda a: [linalg.qr(a[..., :3], mode="r", pivoting=pivoting) for pivoting in (False, True)],
    "solve_banded": lambda a: linalg.solve_banded((2, 1), band(a, 4, 1), a[..., :2]),
    "solveh_banded": lambda a: [
        linalg.solveh_banded(definite_band(a, width, lower), a[..., :2], lower=lower)
        for width, lower in [(2, False), (2, True), (3, False)]
    ],
    "cholesky_banded": lambda a: linalg.cholesky_banded(definite_band(a, 3, False)),
    "lower cholesky_banded": lambda a: linalg.cholesky_banded(definite_band(a, 2, True), lower=True),
    "cho_solve_banded": lambda a: [cholesky_solved(a, lower) for lower in (False, True)],
    "pinv": lambda a: (linalg.pinv(a[..., :3]), linalg.pinv(a, atol=0.1, rtol=0.3, return_rank=True)),
    "solve": lambda a: [linalg.solve(heavy(a), a[..., :2], assume_a=name) for name in STRUCTURES],
}
OF_ONE_MATRIX = {
    "eigenvalues in a range": lambda a: linalg.eigvalsh(a, subset_by_value=(-1, np.inf)),
    "vectors as sides": lambda a: (
        linalg.solve_banded((1, 1), band(a, 3, 1), a[4]),
        linalg.lu_solve(linalg.lu_factor(a), a[0] ** 2),
    ),
    "transposed solve": lambda a: [
        linalg.solve(heavy(a.real), a[0].real, lower=True, assume_a=name, transposed=True) for name in STRUCTURES
    ],
    "lstsq": lambda a: [linalg.lstsq(a[:, :3], a[:, 3]), linalg.lstsq(a[:3], a[2:5, :2], lapack_driver="gelss")],
    "norm": lambda a: [
        *[linalg.norm(a[0], order) for order in (None, 1)],
        *[linalg.norm(a, order) for order in (None, 1, np.inf, 2)],
        *[linalg.norm(a[:, :3], 1), linalg.norm(a, axis=1, keepdims=True)],
    ],
    "toeplitz": lambda a: (linalg.toeplitz(a[0]), linalg.toeplitz(a[0].real, a[1, :3]), linalg.circulant(a[2])),
    "hankel": lambda a: (linalg.hankel(a[0]), linalg.hankel(a[0], a[1, :3])),
    "block_diag": lambda a: linalg.block_diag(a[:2], a[0], a[1, 1], [[1], [2]]),
    "followed": lambda a: (linalg.companion(a[0, :4]), linalg.khatri_rao(a, a[:2]), linalg.convolution_matrix(a[1], 3)),
    "leslie": lambda a: linalg.leslie(a[0], a[1, 1:]),
}
if RELEASE >= (1, 17):
    CALLS["inv"] = lambda a: [linalg.inv(heavy(a), assume_a=name) for name in STRUCTURES[:4] + STRUCTURES[-2:]]
    CALLS["special matrices"] = lambda a: (linalg.toeplitz(a, a[..., :3]), linalg.circulant(a), linalg.block_diag(a, a))
ALL = CALLS | OF_ONE_MATRIX


def assert_scipys(got, want):
    assert optree.tree_structure(got) == optree.tree_structure(want)
    for ours, theirs in zip(*map(optree.tree_leaves, (got, want)), strict=True):
        assert_same(ours, theirs, ulps=2**30 if type(theirs) is float else 200)  # It may come from single precision.
        if np.ndim(theirs) == 2 and min(theirs.shape) > 1:
            assert np.argmin(ours.strides) == np.argmin(theirs.strides)


def loss_of(function):
    return lambda a: sum(np.sum(np.sin(np.real(x) + np.imag(x) / 2)) for x in optree.tree_leaves(function(a)))


@pytest.mark.parametrize("case", ALL)
def test_results_are_scipys_at_any_size_and_dtype(case):
    function, stack = ALL[case], (2,) * (case in CALLS and RELEASE >= (1, 16))
    program = tb.trace(function, normal(5, 5))
    for a in normal(5, 5), normal(8, 8):
        for pair in zip(*map(optree.tree_leaves, (tb.interpret(program, a), function(a))), strict=True):
            assert_same(*pair, ulps=200, types=False)
    for a in normal(6, 6, dtype="float32"), normal(*stack, 5, 5, dtype="complex128"):
        assert_scipys(tb.jit(function, strict=True)(a), function(a))


@pytest.mark.parametrize("case", ALL)
def test_gradients_are_the_slopes_of_scipys_results(case):
    loss, a = loss_of(ALL[case]), normal(5, 5, dtype="complex128")
    assert_close(inner(tb.grad(loss)(a), direction := draw(a, 1)), slope(loss, a, direction))


@pytest.mark.parametrize("case", ["eigh of a product", "cholesky_banded", "vectors as sides"])
def test_derivatives_hold_in_both_modes_and_to_second_order(case):
    check_derivatives(loss_of(ALL[case]), normal(7, 7, dtype="complex128"))


def test_vmap_takes_many_sides_or_many_matrices():
    def solutions(a, b):
        return linalg.lu_solve(linalg.lu_factor(a), b), linalg.solve_banded((1, 2), band(a, 4, 2), b)

    a, b = normal(3, 5, 5), normal(3, 5)
    for in_axes, given, each in [((None, 0), a[0], [a[0]] * 3), (0, a, a)]:
        want = tuple(map(np.stack, zip(*map(solutions, each, b), strict=True)))
        assert_same(tb.vmap(solutions, in_axes)(given, b), want, ulps=200)


def test_new_bandwidths_need_no_new_trace():
    compiled = tb.jit(lambda widths, ab: linalg.solve_banded(widths, ab, ab[0]), strict=True)
    for below, above in (2, 3), (3, 2), (2, 4):
        ab = band(normal(9, 9), below + above + 1, above)
        assert_scipys(compiled((below, above), ab), linalg.solve_banded((below, above), ab, ab[0]))
    assert compiled.stats()["traces"] == 1


def test_a_long_band_is_never_made_dense_and_its_corners_are_never_read():
    def loss(ab):
        factor = linalg.cholesky_banded(ab, lower=True, check_finite=False)
        x = linalg.cho_solve_banded((factor, True), np.ones(ab.shape[1]), check_finite=False)
        return np.mean(np.log(factor[0]) + x)

    ab = definite_band(normal(3, 100_000), 3, lower=True)
    ab[1, -1] = ab[2, -2:] = np.nan
    gradient = tb.grad(loss)(ab)
    assert_close(inner(gradient, np.sign(gradient)), slope(loss, ab, np.sign(gradient)))


@pytest.mark.parametrize("scale", [0, 1e-320, 1e-200, 1e300])
def test_the_norm_of_a_vector_has_the_whole_range(scale):
    x = np.array([3, 4j]) * scale
    assert_same(tb.jit(lambda x: linalg.norm(x), strict=True)(x), linalg.norm(x), ulps=2)


def test_a_singular_matrix_has_scipys_warning():
    compiled = tb.jit(lambda a: linalg.lu_factor(a), strict=True)
    compiled(np.eye(2))
    with pytest.warns(linalg.LinAlgWarning, match="number 2"):
        compiled(np.ones((2, 2)))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("scipy.linalg.rq", lambda a: linalg.rq(a)),
        ("scipy.linalg.sqrtm", lambda a: linalg.sqrtm(a)),
        ("fortran", lambda a: linalg.get_lapack_funcs(["geqrf"], [a])[0](a)),
    ],
)
def test_a_routine_of_lapack_is_an_error_and_never_a_zero_gradient(name, function):
    function(a := positive(normal(3, 3)))  # Once SciPy has memoised the routine, it comes with no name.
    with pytest.raises(tb.UnsupportedError, match=name):
        tb.grad(loss_of(function))(a)


ERRORS = {
    "b is not definite": (np.linalg.LinAlgError, lambda a: linalg.eigh(a, -heavy(a))),
    "the band is not definite": (np.linalg.LinAlgError, lambda a: linalg.cholesky_banded(-band(a, 2, 1))),
    "the band is singular": (np.linalg.LinAlgError, lambda a: linalg.solve_banded((1, 2), 0 * a[:4], a[0])),
    "too few diagonals": (ValueError, lambda a: linalg.solve_banded((1, 2), a[:3], a[0])),
    "too few rows": (ValueError, lambda a: linalg.solveh_banded(band(a, 2, 1), a[0, 1:])),
    "no such eigenvalue": (ValueError, lambda a: linalg.eigh(a, subset_by_index=[2, 5])),
    "no such pivot": (ValueError, lambda a: linalg.lu_solve((a, np.arange(1, 6)), a[0])),
    "not finite": (ValueError, lambda a: linalg.norm(a * np.inf)),
    "vectors in a range": (tb.UnsupportedError, lambda a: linalg.eigh(a, subset_by_value=(0, 1))),
}


@pytest.mark.parametrize("case", ERRORS)
def test_what_has_no_answer_raises(case):
    error, function = ERRORS[case]
    with pytest.raises(error):
        tb.grad(loss_of(function))(normal(5, 5))
