"""Derivatives and loops keep their arrays on the device, and give NumPy's answers there."""

import numpy as np
import pytest

import tensorbackend as tb
from cupy_stand_in.mirror import wrap
from tensorbackend.transforms import reversal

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


def recurrence(x):
    y, kept = x * 1, []
    for i in range(1, len(x)):
        y[i] += xp.sin(y[i - 1])
        if y[i] > 0:
            kept.append(y[i] * x[i])
    return xp.sum(y * y) + xp.sum(np.stack(kept))


def test_the_logs_and_checkpoints_of_a_python_loop_stay_on_the_device(backend, monkeypatch):
    monkeypatch.setattr(reversal, "LEAST_LIMIT", 0)
    x = np.random.default_rng(0).standard_normal(12)
    program, want = tb.trace(tb.grad(recurrence), x), tb.grad(recurrence)(x)
    for got in tb.interpret(program, wrap(x)), tb.jit(tb.grad(recurrence), strict=True)(wrap(x)):
        np.testing.assert_allclose(got.get(), want, 1e-12)
