"""Random programs with nested loops, branches, exits, views and writes give CPython's very bits."""

import warnings

import pytest

import exhaustive
import tensorbackend as tb
from rewriter.random_loops import SIZES, function, outcome, program
from tensorbackend.frontend.control.rolling import Rolling

# The time to compile grows with the length.
SHORT = [seed for seed in range(120) if 65 < program(seed).count("\n") < 90]


def disagreements(seed):
    source = program(seed)
    jitted = tb.jit(function(source))
    for size in SIZES:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tb.FallbackWarning)
            got, want = outcome(jitted, seed, size), outcome(function(source), seed, size)
        if got["raised"] and want["raised"] and issubclass(got["raised"][0], want["raised"][0]):
            got["raised"] = want["raised"][0], got["raised"][1].partition("\n  at ")[0]  # Ours names the line too.
        yield from ((size, key, got[key], want[key], source) for key in want if got[key] != want[key])


@pytest.mark.parametrize("seed", exhaustive.usually_first(8, SHORT[:16]))
def test_rolled(seed):
    assert not list(disagreements(seed))


@pytest.mark.parametrize("seed", SHORT[16:22])
def test_unrolled(seed, monkeypatch):
    monkeypatch.setattr(Rolling, "is_on", False)
    assert not list(disagreements(seed))
