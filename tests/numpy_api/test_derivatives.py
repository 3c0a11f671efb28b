"""Composed functions differentiate: along a random direction, the gradient gives the slope of NumPy's own function."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist, minkowski

import tensorbackend as tb
from numpy_api import judge

LINES = judge.rows("""
    a.std(0, ddof=1), a.prod(1), np.ptp(a), np.max(a, 0, where=mask, initial=-9), np.logaddexp.reduce(a)
    np.nanvar(a + holes, 0), np.nanmax(a + holes), a.cumprod(0), np.maximum.accumulate(a)
    scipy.special.logsumexp(a, 1), scipy.special.softmax(a), scipy.special.log_softmax(a, 0)
    np.cov(a), np.corrcoef(a), np.average(b, weights=a * a), np.median(a, 0), np.percentile(a, [10, 60])
    np.bincount(i, a[:, 0]), np.histogram(b, 3, weights=a)[0], np.add.reduceat(a, [0, 2])
    np.divide(b, a * mask, out=np.zeros_like(a), where=mask), np.multiply.outer(a[0], a[1])
    np.linspace(a[0], a[1], 4), np.full(3, a[0, 0]), np.meshgrid(a[0], a[1])[1], np.r_[a[0], 1], np.vander(a[0])
    np.diag(a[0], 1), np.diag(a), np.triu(a), a[np.triu_indices(4, 1)], a.view(complex).imag
    r = a * a; np.fill_diagonal(r, a[0]); np.put(r, i, a[1]); np.add.at(r, i, a); r,
    np.pad(a, 2, "reflect"), np.pad(a, 1, "mean"), np.insert(a, 1, a[0], 0), np.delete(a, [0, 2], 1), np.tile(a, 2)
    np.sort(a), np.partition(a, 2, 0), np.unique(a), np.select([a > 0], [a * a], a), np.choose(mask, [a, -a])
    np.kron(a, a), np.cross(a[:, :3], a[:, 1:]), np.vdot(a + 1j, a).imag, np.inner(a, a), np.clip(a, -0.5, b)
    np.gradient(a, np.cumsum(w), axis=1), np.trapezoid(a, a), np.convolve(a[0], a[:, 0]), np.sinc(a), np.angle(a + 1j)
    np.interp(a[0], np.sort(a[:, 1]), a[:, 2]), np.polyval(a[0], a), np.polyfit(a[:, 0], a[:, 1], 2), np.unwrap(a)
    np.lib.stride_tricks.sliding_window_view(a, 2, 0), np.nan_to_num(a + holes), np.piecewise(a, [a > 0], [np.sqrt, 1])
""")


@pytest.mark.parametrize("line", LINES)
def test_the_gradient_gives_the_slope(line):
    function, names = judge.function_of(line)
    a, *others = judge.operands(names, judge.SIZES[0])

    def loss(a):
        return sum(np.sum(np.sin(part)) for part in function(a, *others))

    direction, step = np.random.default_rng(0).normal(size=a.shape), 1e-6
    slope = (loss(a + step * direction) - loss(a - step * direction)) / (2 * step)
    np.testing.assert_allclose(np.vdot(tb.grad(loss)(a), direction), slope, rtol=1e-5)


@pytest.mark.parametrize("order", [1.0, 2.0])
def test_a_norm_has_a_derivative_in_its_order_where_that_is_a_usual_one(order):
    x = np.array([[1.0, -2.0, 3.0]])
    slope = (np.linalg.norm(x[0], order + 1e-6) - np.linalg.norm(x[0], order - 1e-6)) / 2e-6
    for norm in lambda p: np.linalg.norm(x[0], p), lambda p: cdist(x, 0 * x, "minkowski", p=p)[0, 0]:
        np.testing.assert_allclose(tb.grad(norm)(order), slope, rtol=1e-6)


def test_a_coefficient_that_is_dropped_as_zero_gets_nan_for_a_derivative():
    product, roots = tb.grad(lambda p: np.polymul(p, [1, 2]).sum()), tb.grad(lambda p: np.roots(p).real.sum())
    np.testing.assert_allclose(product(np.array([0.0, 1.0, 0.0])), [np.nan, 3, 3])
    np.testing.assert_allclose(roots(np.array([1.0, -2.0, 0.0])), [-2, -1, np.nan])
    assert tb.grad(lambda a: np.polymul([0, a], [1, 2]).sum())(1.0) == 3


POLYNOMIALS = {
    "poly1d": (lambda c: np.poly1d(c)(0.5), [0.5, 1]),
    "sum": (lambda c: (np.poly1d(c) + np.poly1d(c + 1))(0.5), [1, 2]),
    "product": (lambda c: np.polyval(np.polymul(c, [2, 1]), 0.5), [1, 2]),
    "trimmed": (lambda c: np.trim_zeros(c).sum(), [np.nan, 1]),
}


@pytest.mark.parametrize("case", POLYNOMIALS)
def test_a_leading_zero_counts_in_a_polynomials_value(case):
    function, expected = POLYNOMIALS[case]
    np.testing.assert_allclose(tb.grad(function)(np.array([0.0, 1.0])), expected)


@pytest.mark.parametrize("coefficients", [[0.0, 0.0], [0.0, 1.0]])
def test_a_poly1d_that_has_lost_all_its_coefficients_is_refused(coefficients):
    with pytest.raises(tb.UnsupportedError, match="poly1d"):
        tb.grad(lambda c: np.poly1d(c).deriv()(0.5))(np.array(coefficients))


@pytest.mark.parametrize("weights", [None, [0.5, 3.0]])
def test_minkowski_has_a_derivative_in_p_at_two(weights):
    def length(p):
        return minkowski([1.0, 2.0], [3.0, 7.0], p, weights)

    np.testing.assert_allclose(tb.grad(length)(2.0), (length(2 + 1e-6) - length(2 - 1e-6)) / 2e-6, rtol=1e-6)


def test_a_poly1d_stays_one():
    p = np.poly1d([1.0, 2.0, 3.0])
    assert tb.grad(lambda x: x * np.polyder(p)[1] * np.polyadd(p, [1.0])[0])(1.0) == 8
