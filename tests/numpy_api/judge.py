"""Runs a line of NumPy code plainly and under `jit`, and demands that nobody could tell the two apart."""

import math
import re
import warnings
from functools import reduce

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.special

import tensorbackend as tb

SIZES = ((6, 4), (10, 8))


def _with_holes(x):
    x.flat[1::5] = np.nan
    return x


OPERANDS = {
    "a": lambda r, n, m: r.normal(size=(n, m)),
    "b": lambda r, n, m: r.normal(size=(n, m)),
    "f": lambda r, n, m: np.asfortranarray(r.normal(size=(n, m))),
    "q": lambda r, n, m: r.normal(size=(n, n)),
    "t": lambda r, n, m: r.normal(size=(n, m, 3)),
    "v": lambda r, n, m: r.normal(size=n),
    "u": lambda r, n, m: r.normal(size=n),
    "w": lambda r, n, m: r.uniform(0.5, 2, size=m),
    "long": lambda r, n, m: r.normal(size=50 * n),
    "ties": lambda r, n, m: r.integers(-4, 5, size=50 * n).astype(float),
    "z": lambda r, n, m: r.normal(size=(n, m)) + 1j * r.normal(size=(n, m)),
    "single": lambda r, n, m: r.normal(size=(n, m)).astype(np.float32),
    "half": lambda r, n, m: r.normal(size=(n, m)).astype(np.float16),
    "holes": lambda r, n, m: _with_holes(r.normal(size=(n, m))),
    "odd": lambda r, n, m: np.resize([1.5, np.inf, -0.0, np.nan, -np.inf, 0.0], n),
    "ints": lambda r, n, m: r.integers(-9, 10, size=(n, m)),
    "small": lambda r, n, m: r.integers(-100, 100, size=(n, m)).astype(np.int8),
    "octets": lambda r, n, m: r.integers(0, 256, size=(n, m)).astype(np.uint8),
    "mask": lambda r, n, m: np.arange(n * m).reshape(n, m) % 3 != 1,
    "i": lambda r, n, m: np.resize([3, 0, 2, 0, 1], n),
    "empty": lambda r, n, m: np.zeros((0, m)),
    "point": lambda r, n, m: np.array(r.normal()),
    "scalar": lambda r, n, m: np.float32(r.normal()),
    "x": lambda r, n, m: r.uniform(0.2, 0.8),
    "n": lambda r, n, m: n,
    "k": lambda r, n, m: m // 4 + 1,
}
"""What each name in a line stands for, given a generator and two sizes."""


def rows(table):
    return [line.strip() for line in table.strip().splitlines() if line.strip()]


def function_of(line):
    """The function that runs statements separated by semicolons and returns the last, and its operands' names."""
    names = [name for name in OPERANDS if re.search(rf"(?<![\w.'\"]){name}\b(?![=(])", line)]
    *statements, last = line.split("; ")
    scope = {"np": np, "math": math, "scipy": scipy}
    exec(f"def function({', '.join(names)}):\n    " + "\n    ".join([*statements, f"return {last}"]), scope)
    return scope["function"], names


def operands(names, sizes):
    return [OPERANDS[name](np.random.default_rng([*name.encode(), *sizes]), *sizes) for name in names]


def assert_same(got, want, got_args=(), want_args=()):
    assert type(got) is type(want)
    if isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair, got_args, want_args)
    elif isinstance(want, np.ndarray | np.generic | float | complex):
        _assert_same_numbers(np.asarray(got), np.asarray(want))
        if isinstance(want, np.ndarray):
            assert _memory(got, got_args) == _memory(want, want_args)
            assert all(got is ours for ours, theirs in zip(got_args, want_args, strict=True) if want is theirs)
    else:
        assert got == want


def _assert_same_numbers(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind not in "fc":
        return np.testing.assert_array_equal(got, want)
    tolerance = np.finfo(want.dtype).eps * (4 if want.dtype == np.float16 else 100)
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    if want.dtype.kind == "f":
        zeros = (got == 0) & (want == 0)
        np.testing.assert_array_equal(np.signbit(got)[zeros], np.signbit(want)[zeros], "the signs of zeros")


def _memory(x, args):
    """The order of the axes in memory, whether the array can be written to, and whether it overlaps each argument."""
    moving = [axis for axis in range(x.ndim) if x.shape[axis] > 1 and x.size and x.strides[axis]]
    order = sorted(moving, key=lambda axis: -abs(x.strides[axis]))
    return order, x.flags.writeable, [np.shares_memory(x, arg) for arg in args if isinstance(arg, np.ndarray)]


def check(line, strict=True):
    """A line that starts with `~` lets Python see a size or data, and so may be traced again at the second size."""
    function, names = function_of(line.removeprefix("~ "))
    compiled = tb.jit(function, strict=strict)
    for sizes in SIZES:
        ours, theirs = operands(names, sizes), operands(names, sizes)
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            want, got = function(*theirs), compiled(*ours)
            assert_same(got, want, ours, theirs)
        assert_same(ours, theirs)
    assert line.startswith("~") or compiled.stats().traces == 1, compiled.explain()
    assert not compiled.stats().fallbacks, compiled.explain()


def check_error(line):
    """We raise what NumPy raises."""
    function, names = function_of(line)
    with pytest.raises(Exception) as theirs, warnings.catch_warnings(action="ignore"):
        function(*operands(names, SIZES[0]))
    with pytest.raises(Exception) as ours:
        tb.jit(function, strict=True)(*operands(names, SIZES[0]))
    assert is_caught_alike(ours.value, theirs.value), f"{ours.value!r}, not {theirs.value!r}"


def is_caught_alike(ours, theirs):
    """Whether an `except` with one of Python's own classes that catches their error would catch ours."""
    kinds = [kind for kind in type(theirs).__mro__ if kind.__module__ == "builtins"]
    return all(isinstance(ours, kind) for kind in kinds) and not isinstance(ours, tb.UnsupportedError | AssertionError)


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return error


def check_outcome(line, all_sizes=SIZES):
    """For what some releases of the library take and others reject: we do as the installed one does."""
    function, names = function_of(line)
    compiled = tb.jit(function, strict=True)
    for sizes in all_sizes:
        ours, theirs = operands(names, sizes), operands(names, sizes)
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            want, got = outcome(function, *theirs), outcome(compiled, *ours)
            if isinstance(want, Exception):
                assert is_caught_alike(got, want) and not isinstance(want, NameError), f"{got!r}, not {want!r}"
            elif isinstance(got, Exception):
                raise got
            else:
                assert_same(got, want, ours, theirs)
                assert_same(ours, theirs)


def library_object(name):
    """What the installed NumPy or SciPy has under one of the names that we register, if anything."""
    root = scipy if name.startswith("scipy.") else np
    return reduce(lambda owner, part: getattr(owner, part, None), name.removeprefix("scipy.").split("."), root)
