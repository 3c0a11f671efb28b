"""The law that most tests apply: a jitted call is indistinguishable from a plain one."""

import copy
import dataclasses

import numpy as np

import tensorbackend as tb


def real(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert list(got) == list(want)
        assert_same(list(got.values()), list(want.values()))
    elif isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, np.ndarray | np.generic | float | complex):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        tolerance = 200 * np.finfo(want.dtype).eps if want.dtype.kind in "fc" else 0
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    elif got is not want and (dataclasses.is_dataclass(want) or type(want).__eq__ is object.__eq__):
        assert_same(vars(got), vars(want))
    else:
        assert got == want


def check(function, *calls, traces=None):
    """Make each call, a tuple of arguments, both ways. Results and the arguments afterwards must agree."""
    compiled = tb.jit(function, strict=True)
    for args in calls:
        ours, theirs = (args() if callable(args) else copy.deepcopy(args) for _ in range(2))
        with np.errstate(all="ignore"):
            assert_same(compiled(*ours), function(*theirs))
        assert_same(ours, theirs)
    if traces is not None:
        assert compiled.stats().traces == traces, compiled.explain()
    return compiled
