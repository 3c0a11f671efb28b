"""Many tiny matrices run as one kernel, and give what the library gives."""

import numpy as np
import pytest
from numpy.linalg import LinAlgError, cholesky, det, inv, slogdet, solve
from numpy.testing import assert_allclose, assert_array_equal

import tensorbackend as tb
from tensorbackend.compiler.tiny import MANY
from tensorbackend.runtime import executable

COUNT = MANY + 3


def drawn(dtype, *shape):
    real, imag = np.random.default_rng(len(shape) + shape[-1]).standard_normal((2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


@pytest.fixture
def plans(monkeypatch):
    """Those that have been made, the latest last."""
    made, original = [], executable.make_plan
    monkeypatch.setattr(executable, "make_plan", lambda *args: (made.append(original(*args)), made[-1])[1])
    return made


def calls_of(plan):
    """The products and library calls, but for checks."""
    return [step for step in plan.steps() if not hasattr(step, "kernel") and getattr(step, "results", True)]


def compiled(f, *args):
    return tb.compile(tb.trace(f, *args))(*args)


def factors(a, b):
    definite = a @ a.conj().mT + np.eye(a.shape[-1], dtype=a.dtype)
    return cholesky(definite), cholesky(definite, upper=True), tb.linalg.solve_triangular(a, b, lower=True)


def slopes(a, b):
    return [tb.grad(lambda a: np.sum(abs(solve(a, b)) ** 2) + np.sum(det(a).real + slogdet(a)[1]))(a)]


CASES = {
    "one by one": (lambda a, b: (solve(a, b), det(a), inv(a)), "float64", 1),
    "single precision": (lambda a, b: (solve(a, b), *slogdet(a), a @ b), "float32", 2),
    "complex": (lambda a, b: (solve(a, b), det(a), *slogdet(a), a @ b), "complex128", 3),
    "larger": (lambda a, b: (solve(a, b), det(a)), "float64", 5),
    "factors": (factors, "complex128", 2),
    "derivatives": (slopes, "float64", 3),
    "complex derivatives": (slopes, "complex128", 2),
}


@pytest.mark.parametrize("name", CASES)
def test_no_library_is_called(plans, name):
    f, dtype, n = CASES[name]
    a, b = drawn(dtype, COUNT, n, n), drawn(dtype, COUNT, n, 2)
    for got, wanted in zip(compiled(f, a, b), f(a, b), strict=True):
        assert_allclose(got, wanted, rtol=1e-5 if dtype == "float32" else 1e-9, atol=1e-12, strict=True)
    assert not calls_of(plans[-1])


def test_what_builds_the_matrices_is_in_the_same_kernel(plans):
    def solved(a, b):
        return solve(a @ a.T + np.eye(4), np.tanh(b))

    a, b = drawn("float64", COUNT, 4, 4), drawn("float64", COUNT, 4)
    assert_allclose(compiled(tb.vmap(solved), a, b), list(map(solved, a, b)))
    assert len(plans[-1].kernels()) == 2  # The other looks for a singular matrix.


def test_a_few_matrices_go_to_the_library(plans):
    compiled(inv, drawn("float64", MANY - 1, 2, 2))
    assert calls_of(plans[-1])


HARD = {
    "a zero where the first pivot would be": [[0, 1, 2], [3, 0, 5], [6, 7, 0]],
    "a tiny one": [[1e-20, 1, 0], [1, 1, 0], [0, 0, 1]],
    "a product that leaves the range on the way": np.diag([1e200, 1e200, 1e-300]),
    "singular": np.arange(9).reshape(3, 3),
    "a column of zeros": [[0, 1, 2], [0, 4, 5], [0, 7, 9]],
}


def test_hard_matrices():
    a = np.resize(np.array(list(HARD.values()), float), (COUNT, 3, 3))
    for got, wanted in zip(compiled(lambda a: (det(a), *slogdet(a)), a), (det(a), *slogdet(a)), strict=True):
        assert_allclose(got, wanted, rtol=1e-12)
    regular = np.resize(a[:3], a.shape)
    assert_allclose(compiled(inv, regular), inv(regular), rtol=1e-12)
    slope = tb.grad(lambda a: np.sum(det(a)))
    assert_allclose(compiled(slope, a)[3], [[-3, 6, -3], [6, -12, 6], [-3, 6, -3]])


@pytest.mark.parametrize(("f", "message"), [(inv, "Singular matrix"), (cholesky, "not positive definite")])
def test_one_bad_matrix_raises(f, message):
    a = np.resize(np.eye(2), (COUNT, 2, 2))
    graph = tb.compile(tb.trace(f, a))
    assert_array_equal(graph(a), a)
    a[-1] = [[1, 2], [2, 4]]
    with pytest.raises(LinAlgError, match=message):
        graph(a)


def test_a_loop_solves_one_without_returning_to_python():
    def newton(x):
        while abs(x[0] ** 2 + x[1] - 3) > 1e-12:
            x = x - solve(np.array([[2 * x[0], 1], [1, -1]]), np.array([x[0] ** 2 + x[1] - 3, x[0] - x[1]]))
        return x

    graph = tb.compile(tb.trace(newton, tb.Spec("float64", (2,))))
    assert_allclose(graph(np.ones(2)), newton(np.ones(2)))
    assert "solve" not in graph.describe("numpy")
