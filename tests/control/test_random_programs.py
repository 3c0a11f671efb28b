"""Random programs with nested loops, branches, exits, views and writes give CPython's very bits."""

import warnings

import pytest

import tensorbackend as tb
from rewriter.random_loops import SIZES, function, outcome, program
from tensorbackend.frontend.control.rolling import Rolling


def disagreements(seed, backend=None):
    source = program(seed)
    jitted = tb.jit(function(source), backend=backend)
    for size in SIZES:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tb.FallbackWarning)
            got, want = outcome(jitted, seed, size), outcome(function(source), seed, size)
        yield from ((size, key, got[key], want[key], source) for key in want if got[key] != want[key])
    return jitted


@pytest.mark.parametrize("seed", range(40))
def test_rolled(seed):
    assert not list(disagreements(seed))


@pytest.mark.parametrize("seed", range(40, 55))
def test_unrolled(seed, monkeypatch):
    monkeypatch.setattr(Rolling, "is_on", False)
    assert not list(disagreements(seed))
