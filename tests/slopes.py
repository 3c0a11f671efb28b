"""The law of derivatives: every way of taking one agrees with finite differences of what NumPy computes."""

import numpy as np
import optree

import tensorbackend as tb

STEP = 1e-6


def draw(like, seed):
    """Random values nested, shaped and typed as `like`."""
    rng = np.random.default_rng(seed)

    def one(x):
        values = rng.standard_normal(np.shape(x)) + (1j * rng.standard_normal(np.shape(x)) if np.iscomplexobj(x) else 0)
        return np.asarray(values) if isinstance(x, np.ndarray) else type(x)(values)

    return optree.tree_map(one, like)


def inner(a, b):
    return sum(np.sum(np.real(np.conj(x) * y)) for x, y in zip(*map(optree.tree_leaves, (a, b)), strict=True))


def slope(f, x, v):
    ahead, behind = (f(optree.tree_map(lambda x, v, h=h: x + h * v, x, v)) for h in (STEP, -STEP))
    return optree.tree_map(lambda a, b: (a - b) / (2 * STEP), ahead, behind)


def assert_close(got, want, tolerance=2e-6):
    assert optree.tree_structure(got) == optree.tree_structure(want)
    for x, y in zip(*map(optree.tree_leaves, (got, want)), strict=True):
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, equal_nan=False, strict=True)


def check_derivatives(f, x, *, wrap=lambda f: f, plain=None):
    """`f` gives a real scalar, and `plain` is its meaning. Checks both modes, and both ways to the second order."""
    plain, v = plain or f, draw(x, 1)

    def derivatives(x, v):
        value, gradient = tb.value_and_grad(f)(x)
        twice_reverse = tb.grad(lambda x: inner(tb.grad(f)(x), v))(x)
        return value, gradient, tb.jvp(f, (x,), (v,))[1], tb.hvp(f, x, v), twice_reverse

    value, gradient, tangent, product, twice_reverse = wrap(derivatives)(x, v)
    assert_close(value, plain(x), 1e-12)
    assert_close([inner(gradient, v), tangent], [slope(plain, x, v)] * 2)
    assert_close([product, twice_reverse], [slope(tb.grad(plain), x, v)] * 2)
