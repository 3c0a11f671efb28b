"""autoray, quimb, and numba's functions, which quimb calls for NumPy's arrays."""

import autoray
import numba
import numpy as np
import pytest
import quimb.tensor as qtn

import tensorbackend as tb
from libraries import cases
from libraries.cases import real
from tensorbackend import array_api as xp


def through_autoray(x):
    square = autoray.do("zeros", (3, 3), like=x)
    square[:] = x[:3, :3]
    u, s, _ = autoray.do("linalg.svd", x.T)
    return autoray.do("trace", autoray.do("linalg.expm", square)) + autoray.do("sum", (u * s)[0] ** 2)


@pytest.mark.parametrize("check", [cases.eager, cases.jit, cases.grad, cases.jit_of_grad])
def test_autoray(check):
    check(through_autoray, real(4, 6))


def test_autoray_converts_and_creates():
    x = xp.ones(2)
    assert type(autoray.to_numpy(x)) is np.ndarray and autoray.astype(x, "float32").dtype == np.float32
    assert type(autoray.do("random.normal", size=2, like=x)) is type(autoray.do("eye", 2, like=x)) is xp.Array


def test_autoray_knows_its_own_classes():
    gradient = tb.jit(tb.grad(lambda x: x * (autoray.infer_backend(autoray.lazy.array(x)) == "autoray.lazy")))
    assert gradient(np.array(2.0)) == 1


def truncated(x):
    left, right = qtn.Tensor(x, inds="ab").split(["a"], max_bond=2, get="tensors")
    return (left @ right) @ qtn.Tensor(x * x, inds="ab")


def by_numpy(x):
    """quimb's own would have numba compile for seconds."""
    u, s, vh = np.linalg.svd(x, full_matrices=False)
    return np.sum((u[:, :2] * s[:2]) @ vh[:2] * x * x)


def test_a_split():
    x = real(4, 6)
    assert float(truncated(xp.asarray(x))) == pytest.approx(by_numpy(x))
    for gradient in tb.grad(truncated), tb.jit(tb.grad(truncated)):
        cases.assert_is_gradient(gradient(x), by_numpy, x)


def test_methods_that_work_in_place():
    def overlap(x):
        tensor = qtn.Tensor(x, inds="ab")
        tensor.transpose_("b", "a")
        return np.sum(tensor.data[0] ** 3)

    cases.assert_is_gradient(tb.jit(tb.grad(overlap))(real(4, 6)), overlap, real(4, 6))


@pytest.mark.parametrize("wrap", [lambda f: f, tb.jit], ids=["plain", "jit"])
def test_stop_gradient_refuses_an_object_that_it_cannot_open(wrap):
    with pytest.raises(TypeError, match="cannot look inside a Tensor"):
        wrap(tb.grad(lambda x: tb.stop_gradient(qtn.Tensor(x, inds="a")).norm()))(real(3))


@numba.njit
def energy(x):
    total = 0.0
    for i in range(1, len(x)):
        total += (x[i] - x[i - 1]) ** 2
    return total


@pytest.mark.parametrize("wrap", [lambda f: f, tb.jit], ids=["plain", "jit"])
def test_a_derivative_goes_through_the_python_of_a_numba_function(wrap):
    x = real(9)
    cases.assert_is_gradient(wrap(tb.grad(lambda x: energy(x * x)))(x), lambda x: energy.py_func(x * x), x)
