"""xarray's objects inside a function, and as its arguments and results."""

import numpy as np
import pytest
import xarray as xr

import tensorbackend as tb
from libraries import cases
from libraries.cases import real

WRAPS = pytest.mark.parametrize("wrap", [lambda f: f, tb.jit], ids=["plain", "jit"])


def labelled(x, start=0):
    return xr.DataArray(x, {"time": start + np.arange(len(x)) / 2}, ("time", "site"), "u", {"units": "K"})


LOSSES = {
    "item": (cases.grad, lambda x: (labelled(x) ** 2).sum().item()),
    "float of a ufunc": (cases.grad, lambda x: float(np.sin(labelled(x)).sel(time=0.5).std())),
    "NumPy's own functions": (cases.grad, lambda x: (labelled(x).shift(time=1, fill_value=0.0) ** 2).max().values[()]),
    "np.mean skips NaN": (cases.grad, lambda x: np.mean(labelled(np.where(x > 0, x, np.nan)) ** 2).item()),
    "a generator": (
        cases.grad,
        lambda x: xr.Variable.concat((xr.Variable("n", row**2) for row in x), "n").sum().item(),
    ),
    "compiled": (cases.jit_of_grad, lambda x: np.sum(np.asarray(np.sin(labelled(x)).isel(time=len(x) - 1)))),
}


@pytest.mark.parametrize("case", LOSSES)
def test_labels_that_the_function_makes(case):
    check, f = LOSSES[case]
    check(f, real(4, 3))


def test_jit_keeps_labels():
    def anomaly(u):
        return np.sin(u) - u.mean("time")

    compiled = tb.jit(anomaly)
    for u in labelled(real(4, 3)), labelled(real(6, 2), 7):
        xr.testing.assert_identical(compiled(u), anomaly(u))


@WRAPS
def test_a_gradient_has_its_arguments_labels(wrap):
    gradient = wrap(tb.value_and_grad(lambda u: (u**2).sum()))
    for u in labelled(real(4, 3)), labelled(real(6, 2), 7):
        loss, got = gradient(u)
        xr.testing.assert_allclose(loss, (u**2).sum())
        xr.testing.assert_identical(got, u.copy(data=2 * u.data))
        assert type(got.data) is type(loss.data) is np.ndarray


def test_a_dataset_and_what_is_done_to_it():
    def loss(data):
        data["u"] *= 2
        data["v"] = data["u"].variable * data["count"].variable
        data.attrs["seen"] = True
        return data["v"].sum()

    given, plain = (xr.Dataset({"u": labelled(real(4, 3)), "count": ("time", np.arange(4))}) for _ in range(2))
    got = tb.grad(loss)(given)
    loss(plain)
    xr.testing.assert_identical(given, plain)
    xr.testing.assert_equal(got, xr.Dataset({"u": 0 * plain["u"] + 2 * plain["count"], "count": plain["count"]}))


def test_what_is_assigned_to_an_argument():
    def loss(u):
        u.data, u.name = u.data * 2, "v"
        u.attrs["seen"], u.encoding["dtype"] = True, "f4"
        return np.sum(u.data**2)

    u = labelled(x := real(4, 3))
    attrs = u.attrs
    np.testing.assert_allclose(tb.grad(loss)(u), 8 * x)
    assert (u.name, attrs, u.encoding) == ("v", {"units": "K", "seen": True}, {"dtype": "f4"})
    assert np.array_equal(u.data, 2 * x) and np.array_equal(x, real(4, 3))


def test_another_name_for_an_argument_is_a_constant():
    u = labelled(real(4, 3))
    xr.testing.assert_allclose(tb.grad(lambda v, w: np.sum(v.data * w.data))(u, u), u)


def test_stop_gradient_goes_through_labels():
    u = labelled(real(4, 3))
    xr.testing.assert_allclose(tb.grad(lambda u: np.sum(u.data * tb.stop_gradient(u).data))(u), u)


def test_tangents_go_by_their_dimensions_and_jacobians_are_bare():
    u, v = labelled(real(3, 3)), labelled(real(3, 3, seed=1))
    xr.testing.assert_allclose(tb.jvp(lambda u: u**2, (u,), (v.T,))[1], 2 * u * v)
    xr.testing.assert_allclose(tb.vjp(lambda u: u**2, u)[1](v.data)[0], 2 * u * v)
    hessian = tb.hessian(lambda u: np.sum(u.data**3))(u)
    np.testing.assert_allclose(hessian.reshape(9, 9), np.diag(6 * u.data.ravel()))
