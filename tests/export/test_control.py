"""Loops, branches and their gradients, with lengths that vary inside the module."""

import numpy as np
import pytest

import tensorbackend as tb
from export.xla import assert_exported

X, Y = np.random.default_rng(0).uniform(-1, 1, (2, 12))


def scanned(x):
    last, rows = tb.scan(lambda h, row: (np.tanh(h * row + x[:3]), h.sum()), x[3:6], x.reshape(4, 3))
    return last.sum() + (rows**2).sum()


def counted(x):
    return tb.while_loop(lambda s: s[0] < 7, lambda s: (s[0] + 1, np.sin(s[1]) * x), (0, x))[1].sum()


def timed(x):
    t, y = 0.0, x
    while t < 1:
        y, t = y + 0.1 * np.cos(y * t), t + 0.1
    return y.sum()


def halved(x):
    y, n = x, x.size * 9
    while n > 1:
        y, n = np.sin(y) + x, n // 2
    return y.sum()


def converging(x):
    y, turns = x, 0
    while abs(y).max() > 0.3 and turns < 50:
        y, turns = np.sin(y) * 0.9, turns + 1
    return y.sum() * turns


def breaking(x):
    y = x
    for step in range(x.size):
        y = np.cos(y) * x if y[step] > 0 else y * y + 0.1
        if y.sum() > 2.5:
            break
    return y.sum()


def chosen(x):
    return tb.cond(x.sum() > 0, lambda: np.sin(x), lambda: x * x).sum()


def in_place(x):
    u = x.copy()
    for _ in range(x.size // 4):
        for i in range(1, x.size - 1):
            if u[i] > 0:
                u[i] = u[i - 1] * u[i + 1] + 0.3
    return (u * u).sum()


def triangular(x):
    u = x.copy()
    for i in range(x.size):
        u[i] = np.tanh(u[:i] @ x[:i]) + u[i:].max()
        u[i::2] *= 0.9
    return u.sum()


def windows(x):
    total = 0.0
    for i in range(x.size // 4):
        total = total + abs(np.fft.rfft(x[4 * i : 4 * i + 4])).sum() * i
    return total


def listed(x):
    rows = [x]
    for _ in range(x.size):
        rows.append(np.sin(rows[-1]))
    return (np.array(rows) ** 2).sum()


def masked(x):
    kept = x[x > 0]
    table = np.outer(np.sort(kept), np.cumsum(kept[::-1]))
    return np.concatenate([kept, table.ravel()[1::2], x]).mean() + (table @ kept).max()


LOSSES = [scanned, counted, timed, halved, converging, breaking, chosen, in_place, triangular, windows, listed, masked]


@pytest.mark.parametrize("f", LOSSES)
def test_values_and_gradients_hold_for_other_data(f):
    assert_exported(tb.trace(tb.value_and_grad(f), X), [X], [Y], [-X])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: tb.jvp(tb.grad(counted), (x,), (x,))[1],
        tb.grad(lambda x: (tb.grad(scanned)(x) ** 2).sum()),
        lambda x: tb.vmap(tb.grad(converging))(x.reshape(3, 4)),
    ],
    ids=["hvp", "second", "vmap"],
)
def test_transforms_nest(f):
    assert_exported(tb.trace(f, X), [X], [Y])


def test_a_loop_on_data_needs_no_bound_unless_it_is_reversed():
    def f(x):
        while abs(x).max() > 1e-3:
            x = x * x
        return x.sum()

    assert_exported(tb.trace(f, X), [X], [Y])
    with pytest.raises(tb.UnsupportedError, match=r"cannot export loop.*nothing bounds"):
        tb.to_stablehlo(tb.trace(tb.grad(f), X), X)


def test_a_gradient_beyond_one_chunk_of_turns():
    def f(x, steps):
        for _ in range(steps):
            x = x + 1e-3 * np.sin(x)
        return x.sum()

    x = np.linspace(0, 1, 4000)
    assert_exported(tb.trace(tb.grad(f), x, 300), [x, 300])


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_one_program_exports_for_any_count(steps):
    def f(x, steps):
        sums = [x[0]]
        for step in range(steps):
            x = np.sin(x) + step
            sums.append(x.sum())
        return x.sum(), np.array(sums)

    assert_exported(tb.trace(tb.value_and_grad(f, has_aux=True), X, 9), [X, steps])


def test_a_loaded_gradient_exports(tmp_path):
    tb.save(tmp_path / "f.tb", tb.trace(tb.grad(in_place), X))
    assert_exported(tb.load(tmp_path / "f.tb"), [X[:9]], [Y[:9]])
