"""Jacobians and Hessians, against formulas and against one product after another."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import tensorbackend as tb
from tensorbackend.transforms import jacobians

RNG = np.random.default_rng(0)
X, A, B = RNG.standard_normal(3), RNG.standard_normal((2, 3)), RNG.standard_normal((3, 3))
Z = X + 1j * B[0]
MODES = pytest.mark.parametrize("mode", [tb.jacfwd, tb.jacrev])


def differences(f, x, step=1e-6):
    columns = [(f(x + step * unit) - f(x - step * unit)) / (2 * step) for unit in np.eye(x.size).reshape(-1, *x.shape)]
    return np.stack(columns, axis=-1).reshape(np.shape(columns[0]) + x.shape)


def decay(p):
    y, history = p[:2].copy(), []
    while y[0] < 3:
        y += 0.05 * np.array([1 + y[1] ** 2, -p[2] * y[1]])
        history.append(y[1])
    return np.array(history)[-4:]


def sweeps(x):
    y = np.outer(x, x).ravel()
    for _ in range(40):
        for i in range(1, len(y)):
            y[i] = 0.5 * y[i] + np.sin(y[i - 1]) * (0.3 if y[i] > 0 else 0.1)
    return y


FUNCTIONS = {
    "axes": (lambda a: np.sin(a.T @ a)[None, :2], np.asfortranarray(A)),
    "number": (lambda x: np.prod(x), X),
    "indices": (lambda x: np.cumsum(np.sort(x)[[0, 2, 2]] * x[x > 0].sum()), X),
    "linear algebra": (lambda a: np.linalg.solve(a, X) * np.linalg.det(a) + np.linalg.eigvalsh(a + a.T), B),
    "complex result": (lambda x: np.fft.fft(x**2), X),
    "scan": (lambda x: tb.scan(lambda c, t: (np.sin(c * t), c), x, x)[1], X),
    "vmap": (tb.vmap(lambda row: row * (row @ row)), A),
}


@MODES
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_jacobian_has_the_axes_of_the_result_and_then_of_the_argument(wrap, mode, name):
    f, x = FUNCTIONS[name]
    assert_allclose(wrap(mode(f))(x), differences(f, x), rtol=1e-6, atol=1e-7, strict=True)


@MODES
@pytest.mark.parametrize("f", [decay, sweeps])
def test_it_goes_through_compiled_loops(mode, f):
    assert_allclose(tb.jit(mode(f), strict=True)(X), differences(f, X), rtol=1e-6, atol=1e-7)


@MODES
@pytest.mark.parametrize("inner", [tb.jacfwd, tb.jacrev])
def test_modes_nest_in_any_order(mode, inner):
    def f(x):
        return np.tanh(A @ x) * x[0]

    wanted = np.stack([differences(tb.jacrev(f), x) for x in B])
    assert_allclose(tb.vmap(mode(inner(f)))(B), wanted, atol=1e-7)
    assert_allclose(
        tb.grad(lambda x: np.sum(mode(inner(f))(x)))(X), differences(lambda x: tb.hessian(f)(x).sum(), X), 1e-6
    )


def test_a_hessian_goes_through_a_compiled_loop():
    def loss(p):
        return np.sum(decay(p) ** 2)

    assert_allclose(tb.jit(tb.hessian(loss), strict=True)(X), differences(tb.jit(tb.grad(loss)), X), 1e-5, 1e-7)


@dataclass(frozen=True)
class Parameters:
    w: np.ndarray
    scale: float
    name: str = "p"


@MODES
def test_the_arguments_nesting_lies_inside_the_results(wrap, mode):
    def f(p, unused, x, *, shift):
        return {"y": p.scale * (p.w @ x) + shift, "s": (p.scale**2, np.argmax(x))}, "aux"

    found, aux = wrap(mode(f, argnums=(0, 2), has_aux=True))(Parameters(A, 3.0), None, X.astype("float32"), shift=1.0)
    by_p, by_x = found["y"]
    assert (aux, type(by_p), by_p.name) == ("aux", Parameters, "p")
    assert_allclose(by_p.w, 3 * np.eye(2)[:, :, None] * X, 1e-6)
    assert_allclose(by_p.scale, A @ X, 1e-6)
    assert_allclose(by_x, 3 * A, 1e-6, strict=True)
    square, index = found["s"]
    assert type(square[0].scale) is float and square[0].scale == 6
    assert_array_equal(index[0].w, np.zeros((2, 3)), strict=True)


def test_a_hessian_has_a_block_for_each_pair_of_arguments(wrap):
    (by_x, by_t), aux = wrap(tb.hessian(lambda x, t: (x @ B @ x * t**2, t), (0, 1), has_aux=True))(X, 2.0)
    assert_allclose(by_x[0], 4 * (B + B.T))
    assert_allclose([by_x[1], by_t[0]], [4 * (B + B.T) @ X] * 2)
    assert_allclose([by_t[1], aux], [2 * X @ B @ X, 2])


@MODES
def test_complex_numbers(wrap, mode):
    assert_allclose(wrap(mode(lambda z: abs(z) ** 2))(Z), np.diag(2 * Z))
    assert_allclose(wrap(mode(lambda z: A @ z**2, holomorphic=True))(Z), A * 2 * Z)
    (both, real) = mode(lambda z, t: (z * t, z.imag * t), (0, 1), holomorphic=True)(1 + 2j, 3.0)
    assert (both, real) == ((3, 1 + 2j), (3j, 2))
    with pytest.raises(TypeError, match="holomorphic=True"):
        mode(np.conj)(Z)


@MODES
def test_singular_points_are_right_or_nan(wrap, mode):
    with np.errstate(all="ignore"):
        assert_allclose(wrap(mode(lambda x: np.cbrt(x) ** 3))(np.array([0.0, 8.0])), [[np.nan, 0], [0, 1]])
        assert_array_equal(wrap(mode(np.sqrt))(np.array([0.0, 4.0])), [[np.inf, 0], [0, 0.25]])
        assert_array_equal(wrap(mode(lambda r: np.where(r > 0, 1 / r, 0)))(np.array([0.0, 2.0])), [[0, 0], [0, -0.25]])
        assert_array_equal(wrap(mode(tb.jacrev(lambda x: np.cos(np.linalg.norm(x)))))(np.zeros(2)), -np.eye(2))
        each = mode(tb.jacrev(lambda x: np.cos(np.linalg.norm(x)) * np.arange(2.0)))(np.zeros(2))
    assert_array_equal(each, [0 * np.eye(2), -np.eye(2)])


def test_jacobian_picks_the_mode_with_fewer_sweeps(monkeypatch):
    sizes, original = [], jacobians.over_batch
    monkeypatch.setattr(jacobians, "over_batch", lambda *args: (sizes.append(args[-1]), original(*args))[1])
    assert_allclose(tb.jacobian(lambda x: A @ x)(X), A)
    assert_allclose(tb.jacobian(lambda y: y @ A)(X[:2]), A.T)
    assert sizes == [2, 2]


@MODES
def test_one_trace_serves_every_size(mode):
    slopes = tb.jit(mode(lambda x: np.cumsum(x**2)), strict=True)
    for x in X, B.ravel(), X[:1], X[:0]:
        assert_allclose(slopes(x), np.tri(len(x)) * 2 * x)
    assert slopes.stats().traces == 1


@MODES
def test_the_function_runs_once(wrap, mode, capsys):
    def f(x):
        print("called")
        x *= 2
        return x**2

    x = X.copy()
    assert_allclose(wrap(mode(f))(x), np.diag(8 * X))
    assert capsys.readouterr().out == "called\n" and list(x) == list(2 * X)


def test_a_backward_rule_may_call_a_library():
    root = tb.custom_vjp(lambda x: B @ x)
    root.defvjp(lambda x: (B @ x, None), lambda _, g: (optimize.root(lambda y: y - B.T @ g, X).x,))
    assert_allclose(tb.jacrev(root)(X), B)


def test_scipys_optimisers_take_them():
    t = np.linspace(0, 2, 20)

    def residuals(p, y):
        return p[0] * np.exp(-p[1] * t) - y

    fit = optimize.least_squares(residuals, [1, 1], jac=tb.jit(tb.jacobian(residuals)), args=(3 * np.exp(-t / 2),))
    assert_allclose(fit.x, [3, 0.5])

    def rosenbrock(x):
        return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    slope, curvature = tb.jit(tb.grad(rosenbrock)), tb.jit(tb.hessian(rosenbrock))
    assert_allclose(curvature(X), optimize.rosen_hess(X))
    assert_allclose(
        optimize.minimize(rosenbrock, np.zeros(3), method="trust-exact", jac=slope, hess=curvature).x, 1, 1e-4
    )
