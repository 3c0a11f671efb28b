"""Smooth functions of a root, where that root is exactly zero."""

import numpy as np
import pytest
from numpy.linalg import norm

import tensorbackend as tb
from slopes import assert_close, check_derivatives
from tensorbackend.transforms import roots

SWAP = np.array([1.0, -1.0, 1.0])


def distances(x):
    return norm(x[:, None, None] * SWAP - x[:, None] * SWAP, axis=-1)


def looked_at(x):
    r = norm(x)
    return r**2 if r < 1 else r


def matern(r):
    return (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r)


# Each has a twin with no root, and the same derivatives at zero up to the second.
TWINS = {
    "std": (lambda x: np.std(x) ** 2, np.var),
    "hypot": (lambda x: np.hypot(x[0], x[1]) ** 2, lambda x: x[:2] @ x[:2]),
    "nested hypot": (lambda x: np.hypot(np.hypot(x[0], x[1]), x[2]) ** 2, lambda x: x @ x),
    "sqrt": (lambda x: np.sqrt(np.sum(x * x)) ** 2, lambda x: x @ x),
    "sqrt undone": (lambda x: np.sum(np.sqrt(x) ** 2), np.sum),
    "norm times norm": (lambda x: 3 * norm(x) * norm(x), lambda x: 3 * x @ x),
    "norm of abs": (lambda x: np.cos(norm(abs(x))), lambda x: 1 - x @ x / 2),
    "dot of abs": (lambda x: abs(x) @ abs(x), lambda x: x @ x),
    "complex abs": (lambda x: np.sum(np.cosh(abs(x * (1 + 1j)))), lambda x: 3 + x @ x),
    "cube": (lambda x: norm(x) ** 3, lambda x: 0 * x[0]),
    "looked at": (looked_at, lambda x: x @ x),
    "kernel": (lambda x: np.sum(matern(distances(x))), lambda x: -4.5 * np.sum((x[:, None] - x) ** 2)),
    "softplus": (lambda x: np.sum(np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))), lambda x: np.sum(np.logaddexp(0, x))),
    "checkpoint": (tb.checkpoint(lambda x: np.cos(norm(x))), lambda x: 1 - x @ x / 2),
    "scan": (lambda x: tb.scan(lambda c, e: (c + np.cos(abs(e)), None), 0.0, x)[0], lambda x: 3 - x @ x / 2),
}


def derivatives(f, x):
    v = np.array([1.0, 2.0, 4.0])
    return tb.grad(f)(x), tb.hvp(f, x, v), tb.grad(lambda x: tb.grad(f)(x) @ v)(x)


@pytest.mark.parametrize("case", TWINS)
def test_the_curvature_at_zero_is_right(case):
    f, twin = TWINS[case]
    assert_close(derivatives(f, np.zeros(3)), derivatives(twin, np.zeros(3)), 1e-12)


def test_compiled_it_is_right_where_only_some_roots_are_zero():
    check_derivatives(lambda x: np.sum(np.cos(abs(x))) ** 2, np.array([0.0, 0.7, 0.0]), wrap=tb.jit)


@pytest.mark.parametrize("potential", [np.reciprocal, np.log, lambda r: np.sin(r) / r])
def test_a_masked_diagonal_stays_harmless(potential):
    def energy(x):
        r = distances(x)
        return np.sum(np.where(r > 0, potential(r), 0) @ x)

    with np.errstate(all="ignore"):
        check_derivatives(energy, np.array([0.0, 1.0, 2.5]))


def test_an_infinite_curvature_on_a_diagonal_stays_harmless():
    def energy(x):
        squares = x[:, None] ** 2 + x**2 - 2 * x[:, None] * x
        return np.sum(np.sqrt(np.maximum(squares, 0)) ** 1.5)

    def twin(x):
        return 2 * np.sum(abs(x - np.roll(x, 1)) ** 1.5)

    x = np.array([0.25, 1.0, 2.5])
    assert_close(derivatives(energy, x), derivatives(twin, x), 1e-12)


def test_many_roots_cost_in_proportion(monkeypatch):
    monkeypatch.setattr(roots, "_REACH", 3)

    def count(steps):
        def f(x):
            for _ in range(steps):
                x = np.sin(abs(x)) * x
            return np.sum(x)

        return len(tb.trace(lambda x: tb.hvp(f, x, x), np.ones(3)).nodes)

    assert count(6) - count(5) == count(4) - count(3)
