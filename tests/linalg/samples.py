"""Seeded inputs, and comparison of nested results."""

import numpy as np


def normal(*shape, dtype="float64", seed=0):
    rng = np.random.default_rng([seed, *shape])
    x = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        x = x + 1j * rng.standard_normal(shape)
    return np.asarray(3 * x if np.dtype(dtype).kind == "i" else x).astype(dtype)


def adjoint(x):
    return x.conj().mT


def positive(a):
    return a @ adjoint(a) + 2 * np.eye(a.shape[-1], dtype=a.dtype)


def with_values(values, rows=None, dtype="float64"):
    """A matrix with those singular values and no special structure."""
    n = len(values)
    u, v = (np.linalg.qr(normal(m, n, dtype=dtype, seed=seed)).Q for seed, m in enumerate((rows or n, n)))
    return (u * values) @ adjoint(v)


def assert_same(got, want, ulps=0, types=True):
    """The same nesting, types and shapes, and values within `ulps` epsilons of the largest."""
    if isinstance(want, tuple):
        assert type(got) is type(want)
        for pair in zip(got, want, strict=True):
            assert_same(*pair, ulps, types)
        return
    assert not types or type(got) is type(want)
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind not in "fc" or not ulps:
        return np.testing.assert_array_equal(got, want)
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=0, atol=ulps * np.finfo(want.dtype).eps * largest)
