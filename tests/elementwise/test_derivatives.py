"""Derivatives against finite differences, and their values where those of the textbook are NaN."""

import numpy as np
import pytest
from scipy import special

import tensorbackend as tb
from tensorbackend.ops.elementwise.special import _RULES, scipy_ufuncs

STEP = 1e-6


def points(complex_, seed=0):
    """Clear of every pole, branch cut and jump that the tables below have."""
    random = np.random.default_rng(seed)
    x = random.uniform(0.2, 0.8, 4)
    return x * np.array([1, -1, 1, -1]) + 1j * x[::-1] * np.array([1, 1, -1, -1]) if complex_ else x


def assert_derivatives(function, x):
    """The first and the second, in a random direction."""
    direction = points(x.dtype.kind == "c", seed=1)

    def loss(x):
        y = function(x)
        return np.sum(np.real(y) ** 2 + np.imag(y) * 0.7)

    def differences(f):
        return (f(x + STEP * direction) - f(x - STEP * direction)) / (2 * STEP)

    gradient = tb.grad(loss)
    np.testing.assert_allclose(np.vdot(gradient(x), direction).real, differences(loss), rtol=1e-6, atol=1e-8)
    np.testing.assert_allclose(tb.hvp(loss, x, direction), differences(gradient), rtol=1e-5, atol=1e-7)


HOLOMORPHIC = "reciprocal sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan"
ON_BOTH = {
    **{name: getattr(np, name) for name in f"{HOLOMORPHIC} arcsinh arctanh absolute sign conjugate".split()},
    "arccosh": lambda x: np.arccosh(4 * x + 1),
    "quotient": lambda x: (x * x[::-1] - x) / -x[::-1],
    "power": lambda x: x ** x[::-1],
    "constant powers": lambda x: x**3 + x**-2 + x**1.5 + x**-0.5 + x**1 + x**0,
    "squared magnitude": lambda x: abs(x) ** 2,
    "real to complex": lambda x: np.exp(1j * x),
}
ON_REALS = {
    name: lambda x, name=name: getattr(np, name)(3 * x - 1, x[::-1])
    for name in ("arctan2", "hypot", "logaddexp", "logaddexp2", "remainder", "fmod", "copysign", "maximum", "fmin")
} | {
    "cbrt": lambda x: np.cbrt(-x),
    "frexp": lambda x: np.frexp(9 * x)[0],
    "modf": lambda x: np.modf(-9 * x)[0],
    "steps": lambda x: np.floor(9 * x) * x + x // 0.3 + np.heaviside(x, 1),
}


@pytest.mark.parametrize("complex_", [False, True])
@pytest.mark.parametrize("case", ON_BOTH)
def test_derivatives_of_real_and_complex_functions(case, complex_):
    assert_derivatives(ON_BOTH[case], points(complex_))


@pytest.mark.parametrize("case", ON_REALS)
def test_derivatives_of_real_functions(case):
    assert_derivatives(ON_REALS[case], points(False))


@pytest.mark.parametrize("name", _RULES)
def test_derivatives_of_special_functions(name):
    if name not in scipy_ufuncs():
        pytest.skip("this release of SciPy has no such ufunc")

    def function(x):
        moving = iter([-x] if name == "ndtri_exp" else [x, x[::-1], x * 2])
        fixed = iter([2.0, 5.0])
        return scipy_ufuncs()[name](*[next(fixed if partial is None else moving) for partial in _RULES[name].partials])

    assert_derivatives(function, points(False))


def test_an_operand_without_a_derivative_raises_and_is_not_taken_for_zero():
    with pytest.raises(tb.UnsupportedError, match="jv has no derivative with respect to operand 0"):
        tb.grad(lambda v: special.jv(v, 2.0))(1.0)
    with pytest.raises(tb.UnsupportedError, match="ellipk"):
        tb.grad(special.ellipk)(0.5)


# A function, a point, and the gradient there.
CORNERS = {
    "abs at zero": (abs, 0.0, 0.0),
    "complex abs at zero": (abs, 0j, 0j),
    "zero to the zeroth": (lambda x: x ** np.zeros(1), 0.0, 0.0),
    "a power of zero": (lambda y: 0.0**y, 2.0, 0.0),
    "hypot at the origin": (lambda x: np.hypot(x, x), 0.0, 0.0),
    "an angle at the origin": (lambda x: np.arctan2(x, x), 0.0, 0.0),
    "a tie": (lambda x: np.maximum(x, 1.0), 1.0, 0.5),
    "a tie with itself": (lambda x: np.minimum(x, x), 1.0, 1.0),
    "a nan that fmax drops": (lambda x: np.fmax(x, np.nan), 1.0, 1.0),
    "a step": (np.floor, 1.5, 0.0),
    "a dropped root": (lambda x: np.where(x > 0, np.sqrt(x), x), -1.0, 1.0),
    "a dropped pole": (lambda x: np.where(x == 0, x, np.log(x) / x * np.exp(1 / x)), 0.0, 1.0),
    "logaddexp of impossible events": (lambda x: np.logaddexp(x, -np.inf), -np.inf, 0.5),
    "logaddexp of huge numbers": (lambda x: np.logaddexp(x, 1e300), 1e300, 0.5),
    "expm1 far below zero": (np.expm1, -50.0, np.exp(-50)),
    "arcsinh of a huge number": (np.arcsinh, 1e200, 1e-200),
    "entropy at zero": (lambda y: special.xlogy(0.0, y), 0.0, 0.0),
}


@pytest.mark.parametrize("case", CORNERS)
def test_gradients_at_corners(case):
    function, x, wanted = CORNERS[case]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(tb.grad(lambda x: function(x).sum())(np.array([x])), [wanted], rtol=1e-14)


# A function, and its second derivative at zero, where the first one's factors vanish or tie.
CURVATURES = {
    "squared magnitude": (lambda x: abs(x) ** 2, 2.0),
    "softplus": (lambda x: np.logaddexp(x, 0), 0.25),
    "a zero cotangent": (lambda x: np.sin(x) * np.sin(x), 2.0),
    "a power": (lambda x: x ** np.full(1, 2.0), 2.0),
    "a dropped branch": (lambda x: np.where(x < 1, x * x, np.log(np.sqrt(x))), 2.0),
}


@pytest.mark.parametrize("case", CURVATURES)
def test_second_derivatives_at_zero(case):
    function, wanted = CURVATURES[case]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(tb.hvp(lambda x: function(x).sum(), np.zeros(1), np.ones(1)), [wanted])
