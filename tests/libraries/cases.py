"""A loss that uses a library, checked against plain NumPy and finite differences."""

import numpy as np

import tensorbackend as tb
from tensorbackend import array_api as xp


def real(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def assert_is_gradient(gradient, f, x):
    step = 1e-6 * real(*x.shape, seed=1)
    assert type(gradient) is np.ndarray
    np.testing.assert_allclose(np.sum(gradient * step), (f(x + step) - f(x - step)) / 2, rtol=1e-5)


def eager(f, x):
    np.testing.assert_allclose(np.asarray(f(xp.asarray(x, copy=True))), f(x))


def jit(f, x):
    got, want = tb.jit(f)(x), f(x)
    assert type(got) is type(want)
    np.testing.assert_allclose(got, want)


def grad(f, x):
    assert_is_gradient(tb.grad(f)(x), f, x)


def jit_of_grad(f, x):
    compiled = tb.jit(tb.grad(f))
    for y in (x, x + 0.1):
        assert_is_gradient(compiled(y), f, y)
    assert compiled.stats().traces == 1
