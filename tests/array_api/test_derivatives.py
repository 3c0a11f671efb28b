"""Derivatives of the namespace's own primitives, against differences, at points with zeros in them."""

import numpy as np
import pytest

import tensorbackend as tb
from tensorbackend import array_api as xp
from tensorbackend.ops.cumulative import CumulativeMax, CumulativeMin

POLYNOMIALS = {
    "prod": lambda x: xp.prod(x[1:3, :3]),
    "prod of rows": lambda x: xp.prod(x, axis=1),
    "prod of outer axes": lambda x: xp.prod(xp.reshape(x, (2, 2, -1))[..., :2], axis=(0, 2)),
    "cumulative_prod": lambda x: xp.cumulative_prod(x, axis=1),
    "cumulative_prod down": lambda x: xp.cumulative_prod(x, axis=0, include_initial=True),
    "cumulative_sum": lambda x: xp.cumulative_sum(x * x, axis=1),
    "repeat": lambda x: xp.repeat(x * x, xp.asarray([2, 0, 1, 3]), axis=0),
    "roll": lambda x: xp.roll(x, 2, axis=1) * x,
    "var": lambda x: xp.var(x, axis=0),
    "vecdot": lambda x: xp.vecdot(x, x[0]),
}
ORDERED = {
    "sort": lambda x: xp.sort(x, axis=0, descending=True) ** 2,
    "unique": lambda x: xp.unique_values(x) ** 2,
    "cumulative max": lambda x: CumulativeMax(1)(x) * x,
    "cumulative min": lambda x: CumulativeMin(0)(x) * x,
}


def random(seed, dtype):
    real, imag = np.random.default_rng(seed).uniform(-1.5, 1.5, (2, 4, 5))
    return real + 1j * imag if dtype is complex else real


def check_to_third_order(function, x):
    def loss(x):
        y = function(x)
        return xp.sum(xp.real(y) * xp.reshape(xp.cos(xp.arange(y.size)), y.shape) + 0.3 * xp.imag(y))

    def along(f, direction):
        return lambda x: xp.sum(xp.real(xp.conj(direction) * tb.grad(f)(x)))

    for order in range(3):
        direction, h = random(order + 1, complex if x.dtype.kind == "c" else float), 1e-6
        wanted = (float(loss(x + h * direction)) - float(loss(x - h * direction))) / (2 * h)
        if not order:
            assert float(tb.jvp(loss, (x,), (direction,))[1]) == pytest.approx(wanted, rel=1e-6, abs=1e-6)
        loss = along(loss, direction)
        assert float(loss(x)) == pytest.approx(wanted, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("name", POLYNOMIALS)
def test_products_differentiate_through_zeros(name, dtype):
    x = random(0, dtype)
    x[1, 1] = x[2, 0] = x[2, 3] = 0
    check_to_third_order(POLYNOMIALS[name], x)


@pytest.mark.parametrize("name", ORDERED)
def test_cotangents_follow_their_elements(name):
    check_to_third_order(ORDERED[name], random(0, float))


def test_the_gradient_of_a_product_compiles_once_for_every_size():
    gradient = tb.jit(tb.grad(lambda x: xp.prod(x) + xp.sum(xp.cumulative_prod(x))), strict=True)
    np.testing.assert_array_equal(gradient(np.array([2.0, 0.0, 3.0])), [1, 14, 0])
    np.testing.assert_array_equal(gradient(np.array([2.0, 5.0])), [11, 4])
    assert gradient.stats().traces == 1
