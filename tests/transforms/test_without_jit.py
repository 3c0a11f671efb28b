"""A gradient outside `jit` reuses what like calls recorded, and runs its rules on data. Neither may show."""

import threading
import warnings
from contextlib import suppress

import numpy as np
import pytest

import tensorbackend as tb
from allocations import with_peak
from tensorbackend.tracing import compositions
from tensorbackend.transforms import linearize

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75], [0.3, 0.9, 1.1]])


def stencil(x):
    u = x.copy()
    for _ in range(3):
        u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] * u[:-2])
        u[0, 0] = u[-1, -1]
    return (u * u).sum()


def through_views(x):
    y = x * x
    row = y.T[1]
    row *= x[0]
    return y.sum() + row[2]


LOSSES = {
    "numbers": lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
    "reductions": lambda x: np.std(x, axis=0) @ np.max(x, axis=1) + np.prod(x) / np.mean(np.exp(x)),
    "roots and logs": lambda x: np.log(np.sqrt(x * x + 1)).sum() + np.linalg.norm(x),
    "gathers": lambda x: (x[[0, 0, 2]][:, [1, 1]] * x[np.argmax(x[0]), :2]).sum(),
    "masks": lambda x: (x[x > 0.4] ** 3).sum() + np.where(x > 0, x, 0.5 * x).sum(),
    "several results": lambda x: np.linalg.svd(x)[1][0] * np.linalg.eigh(x + x.T)[1][0, 0] ** 2,
    "solves": lambda x: np.linalg.solve(x, x[0]).sum() * np.linalg.slogdet(x)[1],
    "complex": lambda x: (abs(np.fft.fft(np.exp(1j * x))) ** 2 * x).sum(),
    "joins": lambda x: np.einsum("ij,jk,k->", np.concatenate([x, 2 * x]), x, np.stack([x[0, 0], x[1, 1], x[0, 0]])),
    "stopped": lambda x: (tb.stop_gradient(x) * x).sum(),
    "stencil": stencil,
    "through views": through_views,
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", LOSSES)
def test_the_direct_pass_gives_what_the_recorded_one_does(case, dtype, monkeypatch):
    x, gradient = X.astype(dtype), tb.grad(LOSSES[case])
    with monkeypatch.context() as patch:
        patch.setattr(linearize, "pull_directly", lambda *args, **kwargs: None)
        patch.setattr(compositions, "_known", {})
        patch.setattr(compositions, "_rehearsed", lambda *args: None)
        wanted = gradient(x)
    if case != "masks":  # A length from data is not known beforehand.
        monkeypatch.setattr(linearize.Linearized, "_recorded", None)
    for got in gradient(x), gradient(x):
        assert got.dtype == dtype
        np.testing.assert_allclose(got, wanted, rtol=200 * np.finfo(dtype).eps, atol=200 * np.finfo(dtype).eps)
        got[...] = np.nan  # It shares memory with nothing that is kept.


def test_a_later_call_composes_nothing_anew(monkeypatch):
    gradient = tb.grad(lambda x, t: np.sum(t * np.std(x, axis=0) / (t + x[1:]) - t))
    gradient(X, 3.0)
    monkeypatch.setattr(compositions, "_rehearsed", None)
    for t in 4.0, 5.5:
        np.testing.assert_allclose(gradient(X + 1, t), tb.jit(gradient)(X + 1, t))


def test_calls_that_look_alike_are_told_apart():
    def results(x):
        y = x * 1
        same = [
            np.copysign(x, 0.0),
            np.copysign(x, -0.0),
            x / 0.0,
            x / -0.0,
            (x > 0) + 1,
            (x > 0) + True,
            (x > 0) + 1.0,
        ]
        views = [x[0] + x[1], x[1] + x[0], x.T - x, x - x.T, x - x, x - y, x[::-1] - x, x[:, :1] * x, x[:1] * x]
        options = [x.sum(0), x.sum(1), x.sum(axis=0), x.sum(keepdims=True), x.astype(np.float32), x.astype(complex)]
        return x.sum(), [*same, *views, *options, np.square(abs(1j * x)), np.square(-x)]

    with np.errstate(divide="ignore"):
        for got, wanted in zip(tb.grad(results, has_aux=True)(X)[1], results(X)[1], strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_zero_times_infinity_takes_the_recorded_pass():
    x = np.array([0.0, -1.0, 4.0])
    assert tb.grad(lambda x: np.where(x > 0, np.sqrt(x), 0).sum())(x).tolist() == [0, 0, 0.25]
    assert np.isnan(tb.grad(lambda x: (np.cbrt(x**3)).sum())(x)[0])


def test_a_rule_warns_once_though_both_passes_run():
    def loss(a):
        return np.linalg.eigh(a)[1][0, 0] + np.where(a[0, 1] > 1, np.sqrt(a[0, 1]), 0)

    with warnings.catch_warnings(record=True, action="always") as caught:
        tb.grad(loss)(np.eye(2))
    assert [each.category for each in caught] == [tb.DegenerateSpectrumWarning]


def _warnings_of(function, *args):
    with warnings.catch_warnings(record=True, action="always") as caught, suppress(ValueError):
        function(*args)
    return [each.category for each in caught]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 1e300,
        lambda x: np.where(x > 0, x, -1e300),
        lambda x: x.copy().fill(np.complex128(1j)),
        lambda x: np.cross(x[:, :2], x[:, 1:]),
    ],
)
def test_every_call_warns_as_the_first_does(function):
    x, gradient = X.astype(np.float32), tb.grad(lambda x: (x.sum(), function(x)), has_aux=True)
    assert _warnings_of(gradient, x) == _warnings_of(gradient, x) == _warnings_of(function, x)


def test_a_linear_loop_keeps_none_of_its_states():
    def loss(u):
        u = u.copy()
        for _ in range(30):
            u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
        return (u * u).sum()

    u, gradient = np.linspace(0, 1, 2**17), tb.value_and_grad(loss)
    gradient(u)
    (value, got), peak = with_peak(gradient, u)
    assert peak < 10 * u.nbytes
    np.testing.assert_allclose([value, got @ u / 2], loss(u))


def test_an_error_names_the_line_of_this_call():
    def first(x):
        return np.linalg.cholesky(x).sum()

    def second(x):
        return np.linalg.cholesky(x)[0, 0]

    tb.grad(first)(np.eye(3))
    with pytest.raises(np.linalg.LinAlgError, match=r"cholesky\(x\)\[0, 0\]"):
        tb.grad(second)(-np.eye(3))


def test_threads_share_what_is_kept():
    gradient, found = tb.grad(stencil), {}
    threads = [threading.Thread(target=lambda n=n: found.update({n: gradient(n * X)})) for n in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    for n in range(4):
        np.testing.assert_array_equal(found[n], gradient(n * X))
