"""The rules of views, indexing and products, and how their cotangents are added up."""

import numpy as np
import pytest

import tensorbackend as tb
from slopes import assert_close, check_derivatives, draw

ROWS, COLUMNS = np.array([0, 2, 2, -1]), np.array([1, 0, 0, 2])


def written(x, key, new):
    y = x.copy()
    y[key] = new
    return y


def combined(ufunc, x):
    y = x.copy()
    ufunc.at(y, (ROWS, COLUMNS), x[:, 1] + 0.25)
    return y


def recurrence(x):
    y = np.zeros_like(x)
    for i in range(1, len(x)):
        y[i] = np.sin(y[i - 1]) + x[i] * x[i - 1]
    return y


def through_a_view(x):
    y = x * 2
    view = y.T[1:]
    view *= x.T[:-1]
    return y


MAPS = {
    "transpose and reshape": lambda x: x.T.reshape(2, -1)[1] * x.ravel()[:6],
    "broadcast": lambda x: x[:, None, :] * x[None, :, :1],
    "overlapping slices": lambda x: x[1:] * x[:-1] + x[::-1][1:],
    "strided and empty slices": lambda x: x[::2, ::-2] * np.sum(x[3:3]) + x[1::2, :2],
    "elements": lambda x: x[0, 0] * x[1, 2] + x[0, 0] * x[-1, -1],
    "repeated gather": lambda x: x[ROWS, COLUMNS] * x[ROWS][:, 0],
    "mask": lambda x: x[x.real > 0],
    "concatenate": lambda x: np.concatenate([x, x[:1] * x[1:2], x], axis=0),
    "slice write": lambda x: written(x, np.s_[1:3, ::2], x[:2, :2] ** 2),
    "repeated scatter": lambda x: written(x, (ROWS, COLUMNS), x[:, 0] ** 2),
    "scatter of rows": lambda x: written(x, ROWS, x**2),
    "add.at": lambda x: combined(np.add, x),
    "multiply.at": lambda x: combined(np.multiply, x),
    "maximum.at": lambda x: combined(np.maximum, x.real),
    "recurrence": recurrence,
    "write through a view": through_a_view,
    "matmul": lambda x: x @ x.T.conj() @ x,
    "batched matmul": lambda x: (x.reshape(2, 2, 3) @ x[:3])[:, :1],
}


def loss_of(function):
    return lambda x: np.sum(np.abs(np.cos(function(x) * 0.3) - 2j))


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("case", MAPS)
def test_rules_agree_with_finite_differences(case, dtype):
    check_derivatives(loss_of(MAPS[case]), draw(np.zeros((4, 3), dtype), 0))


@pytest.mark.parametrize("case", MAPS)
def test_compiled_gradients_are_the_same(case):
    gradient, x = tb.grad(loss_of(MAPS[case])), draw(np.zeros((4, 3)), 0)
    assert_close(tb.jit(gradient, strict=True)(x), gradient(x), 1e-12)


@pytest.mark.parametrize("factors", [[2.0, 0.0, 3.0, 5.0], [2.0, 0.0, 0.0, 5.0], [0.0, 0.0, 0.0, 5.0]])
def test_a_scattered_product_is_right_at_zeros(factors):
    def product(x):
        y = x[:1].copy()
        np.multiply.at(y, [0, 0, 0], x[1:])
        return y[0]

    check_derivatives(product, np.array(factors))


DATA = np.array([[1.0, 2.0], [np.inf, np.nan], [3.0, 4.0]])
KEEP = np.array([True, False, True])
DROPS = {
    "where": lambda y: np.where(KEEP, y, 0),
    "mask": lambda y: y[KEEP],
    "slice": lambda y: y[::2],
    "gather": lambda y: y[[0, 2]],
    "write": lambda y: written(y, 1, 0.0),
}
PRODUCTS = {
    "elementwise": lambda w: np.sum(DATA * w, axis=1),
    "matmul on the left": lambda w: DATA @ w,
    "matmul on the right": lambda w: w @ DATA.T,
}


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("drop", DROPS)
def test_what_is_dropped_adds_nothing_even_if_infinite(wrap, drop, product):
    def loss(w):
        return np.sum(DROPS[drop](PRODUCTS[product](w) ** 2)) / 2

    w, gram = np.array([0.5, -1.0]), DATA[KEEP].T @ DATA[KEEP]
    got = wrap(lambda w: (tb.grad(loss)(w), tb.jvp(loss, (w,), (w,))[1], tb.hvp(loss, w, w)))(w)
    assert_close(got, (gram @ w, w @ gram @ w, gram @ w))


def test_a_kept_nan_reaches_the_gradient():
    assert np.isnan(tb.grad(lambda w: np.sum((DATA @ w)[1:]))(np.ones(2))[1])


@pytest.mark.parametrize("pick", [lambda x, i: x[i], lambda x, i: x[np.array([i, i + 1])]])
def test_small_reads_are_added_in_place(pick):
    program = tb.trace(tb.grad(lambda x: sum(np.sum(pick(x, i) ** 2) for i in range(50))), np.ones(1000))
    sums = [node for node in program.nodes if node.op.family == "tensorbackend.add.v1"]
    assert not any(program._specs[node.results[0]] == program.inputs[0] for node in sums)


@pytest.mark.parametrize("x", [0.0, 1e-17, -3e-13, 1e-9])
def test_sinc_has_its_slope_and_curvature_near_zero(x):
    assert tb.grad(np.sinc)(x) == pytest.approx(-(np.pi**2) / 3 * x, rel=1e-12, abs=0)
    assert tb.grad(tb.grad(np.sinc))(x) == pytest.approx(-(np.pi**2) / 3)


def test_a_result_that_is_the_argument_shares_its_memory():
    same = tb.custom_vjp(lambda x: x).defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / 2,))
    tail = tb.custom_vjp(lambda x: x[1:]).defvjp(lambda x: (x[1:], None), lambda _, cotangent: (np.r_[0, cotangent],))

    def loss(x, rule):
        y = rule(x)
        y[0] = 0
        return np.sum(x * y)

    for gradient in tb.grad(loss), tb.jit(tb.grad(loss), strict=True):
        x = np.array([1.0, 2.0])
        assert gradient(x, same).tolist() == [0, 3]
        assert x.tolist() == [0, 2]
    with pytest.raises(tb.UnsupportedError, match="overlap"):
        tb.grad(loss)(np.ones(2), tail)
