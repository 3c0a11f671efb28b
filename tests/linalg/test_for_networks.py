"""Full pivoting, and the gauge and the broadening of a truncated SVD."""

import numpy as np
import pytest

import tensorbackend as tb
from linalg.samples import assert_same, normal, with_values
from slopes import assert_close, check_derivatives, draw, inner, slope

MATRICES = {
    "tall": normal(9, 4),
    "wide": normal(4, 9, dtype="complex64"),
    "large": normal(70, 60, dtype="complex128"),
    "one row": normal(1, 4, dtype="float32"),
    "one column": normal(4, 1),
    "low rank": normal(40, 3) @ normal(3, 50),
    "exactly low rank": np.outer([1, 2, 0, 4], [0, 1, 2]),
    "zero": np.zeros((3, 2)),
    "empty": np.zeros((0, 3)),
    "a stack": normal(2, 3, 5),
}


@pytest.mark.parametrize("case", MATRICES)
def test_each_pivot_is_the_largest_entry_that_is_left(case):
    a = MATRICES[case]
    p, lower, upper, q = tb.linalg.full_pivot_lu(a)
    assert_same(lower @ upper, p @ a @ q.mT, ulps=64)
    for matrix in p, q:
        assert np.isin(matrix, (0, 1)).all() and (matrix @ matrix.mT == np.eye(matrix.shape[-1])).all()
    assert (np.triu(lower) == np.eye(*lower.shape[-2:])).all() and not np.tril(upper, -1).any()
    for k in range(min(a.shape[-2:])):
        left = abs(lower[..., k:] @ upper[..., k:, :]).max(axis=(-2, -1))
        assert (left <= (1 + 1e-5) * abs(upper[..., k, k])).all()


def test_the_pivots_show_the_rank():
    pivots = abs(tb.linalg.full_pivot_lu(MATRICES["low rank"])[2].diagonal())
    assert pivots[2] > 0.1 and pivots[3] < 1e-14


def factors_loss(a):
    _, lower, upper, _ = tb.linalg.full_pivot_lu(a)
    return np.sum(np.sin(lower).real) + np.sum(np.cos(upper).real)


@pytest.mark.parametrize("a", [normal(5, 3), normal(3, 4, dtype="complex128")], ids=["tall", "wide"])
def test_full_pivoting_has_derivatives(a):
    check_derivatives(factors_loss, a)


@pytest.mark.parametrize("case", ["low rank", "exactly low rank"])
def test_only_the_factors_beyond_the_rank_have_no_derivative(case):
    def loss(a):
        p, lower, upper, q = tb.linalg.full_pivot_lu(a)
        return np.sum(np.sin(p.T @ lower[:, :rank] @ upper[:rank] @ q))

    a = MATRICES[case] * 1.0
    rank, direction = np.linalg.matrix_rank(a), draw(a, 1)
    assert_close(inner(tb.grad(loss)(a), direction), slope(loss, a, direction))


def test_a_derivative_through_a_block_of_zeros_warns():
    with pytest.warns(tb.DegenerateSpectrumWarning):
        tb.grad(lambda a: np.sum(tb.linalg.full_pivot_lu(a)[2]))(np.diag([1.0, 0, 0]))


def test_one_trace_serves_every_shape():
    def function(a, broadening):
        return tb.linalg.full_pivot_lu(a), tb.linalg.truncated_svd(a, fix_gauge=True, broadening=broadening)

    compiled = tb.jit(function, strict=True)
    for a, broadening in (normal(5, 3), 1e-3), (normal(4, 7), 1e-9):
        assert_same(compiled(a, broadening), function(a, broadening), ulps=16)
    assert compiled.stats()["traces"] == 1


CHAIN = 2 * np.eye(6) - np.eye(6, k=1) - np.eye(6, k=-1)


@pytest.mark.parametrize("a", [normal(6, 4), normal(3, 5, dtype="complex128"), CHAIN], ids=["real", "complex", "ties"])
def test_the_gauge_does_not_depend_on_how_the_factors_were_found(a):
    u, s, vh, _ = tb.linalg.truncated_svd(a, fix_gauge=True)
    largest = np.take_along_axis(u, abs(u).argmax(axis=0)[None], axis=0)
    assert (largest.real > 0).all() and not largest.imag.any()
    assert_same((u * s) @ vh, a, ulps=64)
    mixing = np.linalg.qr(normal(a.shape[1], a.shape[1], dtype=a.dtype)).Q
    assert_same(tb.linalg.truncated_svd(a @ mixing, fix_gauge=True)[0], u, ulps=500)


def test_a_matrix_with_no_rank_has_a_gauge():
    for shape in (0, 3), (2, 3):
        assert tb.linalg.truncated_svd(np.zeros(shape), fix_gauge=True)[0].shape == (shape[0], 0)


def vectors_loss(a, **options):
    u, s, vh, discarded = tb.linalg.truncated_svd(a, max_rank=2, **options)
    return np.sum(np.sin(u * s).real) + np.sum(np.exp(vh).real) + discarded


@pytest.mark.parametrize("options", [{"fix_gauge": True}, {"broadening": 1e-14}], ids=str)
def test_the_options_keep_the_derivatives_of_distinct_values(options):
    check_derivatives(lambda a: vectors_loss(a, **options), normal(5, 3, dtype="complex128"))


def test_broadening_bounds_the_derivative_of_close_values():
    def turn(a):
        return tb.linalg.truncated_svd(a, fix_gauge=True, broadening=1e-4)[0][1, 0]

    for gap in 0.0, 1e-9, 1e-2:
        even, odd = (d / (d * d + 1e-4) for d in (gap, 2 + gap))
        want = np.array([[0, even - odd], [even + odd, 0]]) / 2
        assert_close(tb.grad(turn)(np.diag([1 + gap, 1.0])), want, 1e-9)


def test_broadening_gives_no_warning_for_repeated_or_zero_values():
    a = with_values([2.0, 2.0, 0.0], rows=5)
    assert abs(tb.grad(lambda a: vectors_loss(a, broadening=1e-8))(a)).max() < 100


@pytest.mark.parametrize(
    "call",
    [
        lambda: tb.linalg.full_pivot_lu(np.full((2, 2), np.nan)),
        lambda: tb.linalg.full_pivot_lu(np.ones(2)),
        lambda: tb.linalg.truncated_svd(np.eye(2), broadening=-1.0),
    ],
)
def test_bad_input_raises(call):
    with pytest.raises(ValueError):
        call()
