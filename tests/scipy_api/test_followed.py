"""SciPy's own Python is followed: distributions, quadrature, splines and `solve_ivp`. SciPy is the judge."""

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import integrate, interpolate, optimize, special, stats

import tensorbackend as tb
from agreement import assert_same, real
from slopes import assert_close, slope

KNOTS = np.linspace(-2, 2, 9)
TABLE = np.stack([np.cos(KNOTS), KNOTS * 1j], axis=1)
SPLINES = {
    "cubic": interpolate.CubicSpline(KNOTS, np.cos(KNOTS)),
    "periodic": interpolate.CubicSpline(KNOTS, np.cos(KNOTS), bc_type="periodic"),
    "pchip": interpolate.PchipInterpolator(KNOTS, KNOTS**3, extrapolate=False),
    "descending": interpolate.PPoly(real(3, 8), KNOTS[::-1]),
    "columns": interpolate.CubicSpline(KNOTS, TABLE.T, axis=1),
    "b-spline": interpolate.make_interp_spline(KNOTS, np.cos(KNOTS), k=5),
    "fitpack": interpolate.UnivariateSpline(KNOTS, np.cos(KNOTS), s=0, ext="zeros"),
    "repeated knots": interpolate.BSpline([-2, -2, -2, 0, 0, 1, 2, 2, 2], real(6, 2), 2, extrapolate=False),
}
FROZEN = stats.t(4, scale=2)

CALLS = {
    "simpson": lambda x: integrate.simpson(x * x, x=np.cumsum(1 + x * x)),
    "trapezoid": lambda x: integrate.trapezoid(x, dx=0.1) + integrate.cumulative_trapezoid(x, initial=0),
    "cumulative_simpson": lambda x: integrate.cumulative_simpson(x, dx=0.2),
    "normal": lambda x: stats.norm.logpdf(x, x[0], 2.0) + stats.norm.cdf(x) + stats.norm.ppf(special.expit(x)),
    "beyond the support": lambda x: stats.gamma.pdf(x, 2 + x[0] ** 2) + stats.expon.cdf(x),
    "discrete": lambda x: stats.poisson.logpmf(3, 1 + x * x) + stats.poisson.cdf(2, 1 + x * x),
    "frozen": lambda x: FROZEN.cdf(x) + stats.laplace(x[0] + 0.1, 2).logpdf(x),
    "zscore": stats.zscore,
    "spline": lambda x: SPLINES["cubic"](x) + SPLINES["b-spline"](x, 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_compiles_once_and_differentiates(name):
    function = CALLS[name]
    jitted = tb.jit(function, strict=True)
    for length in 9, 13:
        assert_same(jitted(real(length)), function(real(length)))
    assert jitted.stats().traces == 1 and "outside" not in jitted.explain(), jitted.explain()

    def loss(x):
        return np.sum(np.sin(function(x)))

    x, v = real(9), real(9, seed=1)
    assert_close(tb.grad(loss)(x) @ v, slope(loss, x, v))


@pytest.mark.parametrize("name", SPLINES)
def test_a_spline_at_its_knots_and_beyond(name):
    spline, x = SPLINES[name], np.concatenate([KNOTS, 2 * real(9), [np.nan] * (name != "fitpack")])

    def orders(x):
        return [spline(x, order) for order in range(4)]

    assert_same(tb.interpret(tb.trace(orders, x), x), orders(x))


def test_a_spline_is_read_again_on_each_call():
    spline = interpolate.CubicSpline(KNOTS, np.cos(KNOTS))
    jitted = tb.jit(lambda x: spline(x), strict=True)
    for _ in range(2):
        assert_same(jitted(real(5)), spline(real(5)))
        spline.c[...] *= 2


def test_a_frozen_distribution_that_escapes_is_scipys_own():
    frozen = tb.jit(lambda x: stats.norm(x[0], 2.0), strict=True)(np.ones(2))
    assert type(frozen) is type(stats.norm()) and frozen.dist is not stats.norm and frozen.mean() == 1


def test_a_covariance_has_its_gradient_where_eigenvalues_meet():
    x = real(3)
    gradient = tb.grad(lambda cov: stats.multivariate_normal.logpdf(x, cov=(cov + cov.T) / 2))(np.eye(3))
    assert_close(gradient, (np.outer(x, x) - np.eye(3)) / 2)


def test_densities_compile_in_loops_and_batches():
    def total(x, count):
        result = 0.0
        for step in range(count):
            result += stats.gamma(2.5).logpdf(x[step % 3] ** 2)
        return result + tb.vmap(lambda v: stats.norm.logpdf(v, 1.0))(x).sum()

    jitted = tb.jit(total, strict=True)
    want = (
        sum(stats.gamma.logpdf(real(4)[step % 3] ** 2, 2.5) for step in range(7)) + stats.norm.logpdf(real(4), 1).sum()
    )
    assert_same(jitted(real(4), 7), want)
    assert "compiled loop" in jitted.explain()


def growth(t, y, rate):
    return np.array([rate[0] * y[0] * y[0], y[0] - rate[1] * y[1]])


@pytest.mark.parametrize(
    ("method", "span", "times"),
    [("RK45", (0, 2), [0.5, 1, 2]), ("RK23", (0, 2), None), ("DOP853", (0, -2), [-0.1, -2])],
)
def test_solve_ivp_takes_scipys_steps_and_fails_as_it_does(method, span, times):
    def solve(rate):
        start = np.append(rate, [1.0, 0.0])[2:] if method == "RK23" else [1.0, 0.0]
        return integrate.solve_ivp(growth, span, start, method, times, args=(rate,), rtol=1e-4)

    jitted, blowing_up = tb.jit(solve, strict=True), np.array([np.sign(span[1]) * 0.8, 1])
    for rate in np.array([0.1, 0.5]), np.array([0.2, 2]), *[blowing_up] * (method == "RK45"):
        got, want = jitted(rate), solve(rate)
        assert type(got) is type(want) and list(got) == list(want)
        assert_close([got.pop("t"), got.pop("y")], [want.pop("t"), want.pop("y")], 1e-9)
        assert got == want and got.success == (rate is not blowing_up)
        assert jitted.stats().traces == 1 + (rate is blowing_up)


def test_solve_ivp_has_the_gradient_of_the_solution():
    def final(rate):
        return integrate.solve_ivp(
            lambda t, y: -rate * y, (0, 2), np.ones(2), t_eval=[2], rtol=1e-9, atol=1e-12
        ).y.sum()

    rate = np.array([0.3, 1.1])
    assert_close(tb.jit(tb.grad(final), strict=True)(rate), -2 * np.exp(-2 * rate))


def test_what_is_not_covered_is_called_outside_or_named():
    def stiff(rate):
        return integrate.solve_ivp(lambda t, y: -rate * y, (0, 1), np.ones(2), "Radau").y[:, -1].sum()

    jitted = tb.jit(stiff)
    assert_same(jitted(np.ones(2)), stiff(np.ones(2)))
    assert "outside call: scipy.integrate.solve_ivp" in jitted.explain()
    with pytest.raises(tb.UnsupportedError, match=r"scipy\.integrate\.quad"):
        tb.grad(lambda a: integrate.quad(np.cos, 0, a)[0])(1.0)
    with pytest.raises(tb.UnsupportedError, match=r"scipy\.optimize\.minimize"):
        tb.grad(lambda x: optimize.minimize(lambda p: np.sum((p - x) ** 2), np.zeros(2)).x[0])(np.ones(2))


WITH_THE_FLAG = """
import numpy as np, tensorbackend as tb
from scipy import integrate, ndimage, special, stats

def f(x):
    y = stats.zscore(x) * special.erf(x) * special.gammaln(2 + x * x) + stats.norm.cdf(x)
    return integrate.simpson(ndimage.gaussian_filter(y, 1.0))

x, step = np.linspace(-1, 2, 7), 1e-6 * np.eye(7)[2]
print(tb.jit(f, strict=True)(x) / f(x), tb.grad(f)(x)[2] / (f(x + step) - f(x - step)) * 2e-6)
"""


def test_scipys_flag_for_the_array_api_changes_nothing(tmp_path):
    (path := tmp_path / "flag.py").write_text(WITH_THE_FLAG)
    done = subprocess.run([sys.executable, path], env={**os.environ, "SCIPY_ARRAY_API": "1"}, capture_output=True)
    assert list(map(float, done.stdout.split())) == pytest.approx([1, 1]), done.stderr.decode()


def test_a_result_keeps_the_attributes_that_are_not_among_its_items():
    def summary(x, y):
        fit, outside = stats.linregress(x, y), stats.kstest(x, "norm")
        return fit, stats.pearsonr(x, y).confidence_interval(), outside.statistic_location

    x, y = real(9), real(9, seed=1)
    (fit, *rest), (wanted, *others) = tb.jit(summary)(x, y), summary(x, y)
    assert type(fit) is type(wanted)
    assert_same((*fit, fit.intercept_stderr, *rest), (*wanted, wanted.intercept_stderr, *others))


def test_the_arguments_of_numpys_function_do_not_depend_on_where_it_was_met():
    def loss(x):
        return stats.zscore(x)[0] + np.mean(x * x, 0) + stats.f_oneway(x, np.cos(x)).statistic

    x, v = real(9), real(9, seed=1)
    assert_close(tb.grad(loss)(x) @ v, slope(loss, x, v))
    assert_close(tb.interpret(tb.trace(stats.zscore, x), x), stats.zscore(x))


@pytest.mark.parametrize(
    ("function", "fallbacks"),
    [(lambda x: optimize.minimize_scalar(lambda t: (t - x[0]) ** 2).x, 0), (stats.describe, 1)],
)
def test_what_cannot_be_followed_after_a_compiled_loop_becomes_an_outside_call(function, fallbacks):
    jitted = tb.jit(lambda x: function(x))
    for seed in range(3):
        assert_same(jitted(real(9, seed=seed)), function(real(9, seed=seed)))
    assert jitted.stats().fallbacks <= fallbacks, jitted.explain()
