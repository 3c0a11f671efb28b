"""A compiled or interpreted program holds, reads and touches no more memory than plain NumPy would."""

import ctypes
import math
import mmap
import subprocess
import sys

import numpy as np
import pytest

import tensorbackend as tb
from allocations import with_peak
from compiler.strict_engine import StrictBackend
from compiler.test_stores import jit  # noqa: F401
from tensorbackend_numpy import NumpyBackend

LENGTH, TURNS = 100_000, 30


def filled_by_turns(x, out):
    for k in range(TURNS):
        out[k] = np.cumsum(x + k).sum()


def added_by_turns(x, out):
    for k in range(TURNS):
        out[1:] += np.cumsum(x + k)[1:]


def masked_by_turns(x, out):
    for k in range(TURNS):
        out[1:][np.cumsum(out + x)[1:] % 3 < 1] = k


def counted_by_turns(x, out):
    total = 0
    for k in range(TURNS):
        counts = np.zeros(6 * len(x))
        counts[(x + k).astype(int)] = 1
        total = total + counts.sum()
    return total


TEMPORARIES = {
    "an element of each": (lambda x, out: np.stack([np.cumsum(x + k)[-1] for k in range(TURNS)]), 1),
    "a slice of each": (lambda x, out: [np.cumsum(x + k)[:5] * 2 for k in range(TURNS)], 1),
    "gathered": (lambda x, out: sum(np.cumsum(x + k)[x[:9].astype(int)] for k in range(TURNS)), 1),
    "their sum": (lambda x, out: sum(np.cumsum(x + k) for k in range(TURNS)), 1),
    "written": (filled_by_turns, 1),
    "added": (added_by_turns, 1),
    "masked": (masked_by_turns, 1),
    "zeros": (counted_by_turns, 6),
}


@pytest.mark.parametrize("case", TEMPORARIES)
def test_temporaries_die_as_a_run_goes(jit, case):  # noqa: F811
    (function, width), x = TEMPORARIES[case], np.arange(LENGTH) % 7.0
    jitted, ours, theirs = jit(function, NumpyBackend), np.zeros(LENGTH), np.zeros(LENGTH)
    jitted(x, ours.copy())
    jitted._settings.backend._engine.buffers.clear()
    result, peak = with_peak(jitted, x, ours)
    np.testing.assert_equal((result, ours), (function(x, theirs), theirs))
    assert peak < 12 * width * x.nbytes


def test_examples_die_as_a_trace_goes(monkeypatch):
    def function(x):
        return [np.bincount(x + k) for k in range(40)]

    monkeypatch.setattr("tensorbackend.tracing.examples._LEAST_BACKLOG_BYTES", 1 << 20)
    x = np.arange(LENGTH) % 7
    program, peak = with_peak(tb.trace, function, x)
    np.testing.assert_equal(tb.interpret(program, x), function(x))
    assert peak < 10 * x.nbytes


def test_a_trace_that_looks_after_each_small_write_copies_the_array_once(monkeypatch):
    def function(x):
        first = x[1] * 1
        for t in range(10):
            x[t + 1] = 2 * x[t]
            assert x[t + 1].max() == 2 ** (t + 1)
        assert first.max() == 1

    copies, x = [], np.ones((12, 3))
    monkeypatch.setattr("tensorbackend.ops.views.copy_of", lambda xp, x: copies.append(x.shape) or x.copy())
    tb.jit(function, strict=True)(x)
    assert copies.count(x.shape) == 1 and x[10, 0] == 1024


def marked(index):
    z = np.zeros((2000, 1000))
    z[index, index] = 1
    z[3, 5:7] = 2
    return z


def with_a_row(index):
    z = np.zeros((2000, 1000))
    z[7] = index[0]
    return z


@pytest.mark.parametrize(
    "function", [marked, with_a_row, lambda i: marked(i)[i, 4], lambda i: np.zeros((len(i), 10**6))]
)
def test_large_zeros_are_not_written(jit, function, monkeypatch):  # noqa: F811
    jitted, index, made, zeros = jit(function), np.array([4, 9]), [], np.zeros
    expected = function(index)
    jitted(index)
    monkeypatch.setattr(np, "zeros", lambda *args, **kwargs: made.append(zeros(*args, **kwargs)) or made[-1])
    result = jitted(index)
    monkeypatch.undo()
    np.testing.assert_array_equal(result, expected, strict=True)
    (large,) = [z for z in made if z.size == 2 * 10**6 and z.dtype == float]
    assert result.size < large.size or np.shares_memory(result, large)
    assert all(math.prod(step.extents) <= 1000 for step in jitted._settings.backend._engine.launched)


def test_small_zeros_are_zeros_in_memory_that_was_used():
    def function(x, index):
        z = np.zeros(len(x))
        z[index] = x.sum()
        return z, np.zeros(len(x)), -np.zeros(len(x))

    jitted = tb.jit(function, strict=True, backend=tb.Context(StrictBackend()))
    for length in 9, 600_000:
        args = np.ones(length), np.array([2, 5])
        np.testing.assert_equal(jitted(*args), function(*args))


def search_before_a_trap():
    """Only the start of each row can be read. Going further ends the process."""
    length = 1 << 22
    memory = mmap.mmap(-1, 64 * length)
    rows = np.frombuffer(memory, bool).reshape(64, length)
    rows[:, 5] = True
    protect = ctypes.CDLL(None).mprotect
    for row in rows:
        assert protect(ctypes.c_void_p(row.ctypes.data + (1 << 16)), ctypes.c_size_t(length - (1 << 16)), 0) == 0
    whole = tb.jit(
        lambda m: (m.any(), m[1:].all(), m.argmax(), m[5:].argmin(), np.argmax(m[None], axis=1)), strict=True
    )
    np.testing.assert_equal(whole(rows[0]), (True, False, 5, 1, [5]))
    by_rows = tb.jit(lambda m: (m.any(1), (~m).all(1), m.argmax(1)), strict=True)
    np.testing.assert_equal(by_rows(rows), ([True] * 64, [False] * 64, [5] * 64))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_searches_of_bools_stop_at_the_first_hit():
    script = f"import sys; sys.path[:0] = {sys.path}; import compiler.test_economy as t; t.search_before_a_trap()"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("length", [1, 70, 5000])
def test_searches_of_bools_find_a_hit_anywhere(length):
    def function(m):
        return m.any(), (~m).all(), m.argmax(), (~m).argmin(), m.any(1), (~m).all(1), m.argmax(1), m.T.argmax(1)

    jitted = tb.jit(function, strict=True)
    for position in None, 0, length // 2, length - 1:
        mask = np.zeros((3, length), bool)
        mask[1, position or 0] = position is not None
        np.testing.assert_equal(jitted(mask), function(mask))
