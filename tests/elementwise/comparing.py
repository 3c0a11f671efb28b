"""Inputs that are hard for elementwise code, and a comparison that sees the signs of zeros."""

import numpy as np

import tensorbackend as tb


def interpreted(function, *arrays):
    with np.errstate(all="ignore"):
        return tb.interpret(tb.trace(function, *arrays), *arrays)


def compiled(function, *arrays):
    with np.errstate(all="ignore"):
        return tb.compile(tb.trace(function, *arrays))(*arrays)


def plainly(function, *arrays):
    with np.errstate(all="ignore"):
        return function(*arrays)


def edges(dtype):
    """The values of `dtype` at which formulas break."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = [0, 1, 2, 7, limits.bits - 1, limits.bits, limits.max, -1, -2, -7, limits.min, limits.min + 1]
        return np.array([value for value in values if value >= limits.min], dtype)
    info = np.finfo(dtype)
    overflow = float(np.log(info.max))
    sizes = [0, 0.1, 1, 2.5, 30, overflow + 0.5, 2 * overflow, info.max, info.tiny, info.smallest_subnormal, np.inf]
    sizes = np.array(sizes, info.dtype)
    reals = np.concatenate([sizes, -sizes, [info.dtype.type(np.nan)]])
    if dtype.kind == "f":
        return reals
    plane = np.empty((len(reals), len(reals)), dtype)
    plane.real, plane.imag = reals[:, None], reals
    return plane.ravel()


def ordinary(dtype, count, seed=0):
    random = np.random.default_rng(seed)
    real, imag = random.standard_normal((2, count)) * 10.0 ** random.integers(-2, 2, (2, count))
    kind = np.dtype(dtype).kind
    return (real + 1j * imag if kind == "c" else real if kind == "f" else random.integers(-99, 99, count)).astype(dtype)


def operands(*dtypes):
    """Every combination of edges, and then ordinary values."""
    grids = np.meshgrid(*map(edges, dtypes))
    return [np.concatenate([grid.ravel(), ordinary(grid.dtype, 500, seed)]) for seed, grid in enumerate(grids)]


def assert_same(got, wanted, ulps=0):
    """The same type and special values; other floats may differ by so many units in the last place of each part."""
    assert type(got) is type(wanted)
    if isinstance(wanted, tuple):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair, ulps)
        return
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.kind == "c":
        assert_same((got.real, got.imag), (wanted.real, wanted.imag), ulps)
        return
    if wanted.dtype.kind == "f":
        with np.errstate(all="ignore"):
            unit = np.spacing(np.minimum(abs(wanted), np.finfo(wanted.dtype).max / 2))
            got = np.where(abs(got - wanted) <= ulps * unit, np.copysign(wanted, got), got)
        np.testing.assert_array_equal(np.signbit(got) & ~np.isnan(got), np.signbit(wanted) & ~np.isnan(wanted))
    np.testing.assert_array_equal(got, wanted)
