"""Derivatives and loops keep their arrays on the device, and give NumPy's answers there."""

import numpy as np
import pytest

import tensorbackend as tb
from cupy_stand_in.mirror import wrap

xp = tb.array_api


def loss(x):
    def turn(carry, row):
        return tb.cond(row[0] > 0, lambda: xp.sin(carry * row), lambda: carry + row), carry

    limit = tb.while_loop(lambda c: c < 4, lambda c: c * 2, tb.stop_gradient(xp.abs(x[0, 0])))
    return xp.sum(tb.scan(tb.checkpoint(turn), x[0], x)[1]) * limit


@pytest.mark.parametrize("transform", [tb.grad, lambda f: tb.jit(tb.grad(f), strict=True)], ids=["plain", "jit"])
def test_a_gradient_through_loops_stays_on_the_device(backend, transform):
    x = np.random.default_rng(0).standard_normal((4, 3))
    np.testing.assert_allclose(transform(loss)(wrap(x)).get(), tb.grad(loss)(x), 1e-12)
