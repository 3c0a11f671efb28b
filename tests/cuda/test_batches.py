"""Batches and Jacobians keep their arrays on the device, and give NumPy's answers there."""

from dataclasses import dataclass

import numpy as np
import pytest

import tensorbackend as tb
from cupy_stand_in.mirror import wrap
from tensorbackend_cupy import nvrtc
from tensorbackend_cupy.library import Library

RNG = np.random.default_rng(0)
A, X = RNG.standard_normal((5, 3, 3)), RNG.standard_normal((5, 3))
WAYS = pytest.mark.parametrize("way", [lambda f: f, lambda f: tb.jit(f, strict=True)], ids=["plain", "jit"])


@dataclass
class System:
    a: np.ndarray
    x: np.ndarray


def example(system):
    y = np.linalg.solve(system.a, system.x)
    system.x[np.argmax(y)] = 0
    while np.sum(y * y) > 1:
        y = y / 2
    return y * np.sum(y[y > 0]) if y[0] > 0 else system.a @ y


@WAYS
def test_vmap(backend, way):
    ours, theirs = System(wrap(A), wrap(X.copy())), X.copy()
    wanted = np.stack([example(System(a, x)) for a, x in zip(A, theirs, strict=True)])
    np.testing.assert_allclose(way(tb.vmap(example))(ours).get(), wanted, 1e-12)
    np.testing.assert_array_equal(ours.x.get(), theirs)


@pytest.mark.parametrize("way", [lambda f: f, tb.jit], ids=["plain", "jit"])
def test_vmap_with_effects(backend, way):
    total = wrap(np.zeros(3))

    def running(x):
        total[...] += x
        return total * 1

    np.testing.assert_allclose(way(tb.vmap(running))(wrap(X)).get(), np.cumsum(X, axis=0))


@WAYS
def test_a_hessian(backend, way):
    def f(x, a):
        return np.tanh(a @ x) * x[0]

    np.testing.assert_allclose(way(tb.hessian(f))(wrap(X[0]), wrap(A[0])).get(), tb.hessian(f)(X[0], A[0]), 1e-12)


def test_many_tiny_systems_are_solved_by_a_kernel(backend):
    def solved(a, x):
        return np.linalg.solve(a @ a.T + np.eye(3), x) * np.linalg.det(a)

    a, x = RNG.standard_normal((70, 3, 3)), RNG.standard_normal((70, 3))
    graph = tb.compile(tb.trace(tb.vmap(solved), tb.Spec("float64", ("b", 3, 3)), tb.Spec("float64", ("b", 3))))
    np.testing.assert_allclose(graph(wrap(a), wrap(x)).get(), list(map(solved, a, x)), 1e-10)
    assert "solve" not in graph.describe(backend)
    for text in graph.kernel_sources(backend):
        nvrtc.build(Library(), text, "sm_90")
