"""Given an array with no elements, every function gives or raises what the installed library does."""

import numpy as np
import pytest

import tensorbackend as tb
from numpy_api import judge
from tensorbackend.tracing.array import FUNCTIONS

pytestmark = pytest.mark.filterwarnings("ignore")

CALLS = {
    "alone": lambda f, x: f(x),
    "twice": lambda f, x: f(x, x),
    "first axis": lambda f, x: f(x, axis=0),
    "two axes": lambda f, x: f(x, axis=(0, -1)),
    "with a number": lambda f, x: f(x, 1),
    "with a number and an axis": lambda f, x: f(x, 1, axis=-1),
}
EMPTIES = [np.zeros(shape) for shape in [(0,), (0, 3), (3, 0), (0, 0), (0, 2, 2), (2, 0, 2)]] + [np.zeros((0, 0), int)]
# What these give is not specified, or is no array.
OPEN = ("ufunc.", "ndarray.", "empty", "ndenumerate", "scipy.sparse.")


@pytest.mark.parametrize("name", [n for n in FUNCTIONS if callable(judge.library_object(n)) and not n.startswith(OPEN)])
def test_a_function_of_an_empty_array(name):
    theirs = judge.library_object(name)
    for form, call in CALLS.items():
        if all(isinstance(judge.outcome(call, theirs, x), Exception) for x in (np.eye(3) + 1, np.arange(1.0, 4))):
            continue  # The function is not called like that.
        if ("fft" in name or name == "take") and "number" in form:
            continue  # NumPy pads an empty spectrum with unset memory, and may not look at an index out of bounds.
        for x in [x for x in EMPTIES if x.ndim > 1 or form != "two axes"]:
            got = judge.outcome(call, FUNCTIONS[name], tb.array_api.asarray(x, copy=True))
            want = judge.outcome(call, theirs, x.copy())
            if got is not NotImplemented and not isinstance(got, tb.UnsupportedError):
                assert summary(got, want) == summary(want, want), f"{form}, {x.dtype}{x.shape}: {got!r}, not {want!r}"


def summary(found, want):
    if isinstance(found, Exception):
        return isinstance(want, Exception) and judge.is_caught_alike(found, want) and "the error"
    if isinstance(found, list | tuple):
        return [summary(part, want) for part in found]
    return (found := np.asarray(found)).dtype, found.shape, str(found.tolist())


@pytest.mark.parametrize(
    "line",
    judge.rows("""
        np.median(t, (0, 2))
        np.median(a, 0), np.nanmedian(a, 1), np.nanquantile(a, [0.2, 0.4], 1)
        np.percentile(a, 30, 1)
        np.average(a, 0)
        scipy.special.logsumexp(a)
        scipy.special.logsumexp(a, 1)
        scipy.special.logsumexp(v[v > 9])
        np.linalg.norm(a, 1)
        np.linalg.norm(a, 2)
        np.linalg.norm(a, np.inf)
        np.linalg.norm(a, "nuc")
        np.linalg.matrix_rank(a)
        scipy.linalg.lu(a)
    """),
)
def test_a_trace_notices_when_an_axis_becomes_empty(line):
    judge.check_outcome(line, [(6, 4), (6, 0), (0, 4)])
