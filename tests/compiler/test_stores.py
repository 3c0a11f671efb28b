"""Writes to arguments: only what NumPy would store is stored, at the cost of that, and a failure takes it back."""

import math
import random
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import tensorbackend as tb
from allocations import with_peak
from compiler.strict_engine import StrictBackend
from processors import RUNNABLE
from tensorbackend.runtime.executable import Executable
from tensorbackend_numpy import NumpyBackend
from tensorbackend_numpy.engine import NumpyEngine

MASK = np.arange(24).reshape(4, 6) % 5 == 1
INDEX = np.array([3, 1, 3])

# Each assigns numbers that `x` does not hold yet. `x` and `y` have the shape of `m`.
ASSIGNMENTS = [
    "x[m] = -1",
    "x[m] = y[m]",
    "x[m] = -1; x[m[::-1]] = -2",
    "x[m[:, 1]] = y[0]",
    "x[1:][m[1:]] = -1",
    "x.T[m.T] = -1",
    "x[None, ::-1].T[m.T[..., None]] = -1",
    "v = x[1:]; v[m[1:]] = -1; v[m[:3]] = -2",
    "x[1:][m[1:] & (x[:-1] == x[:-1])] = -1",
    "np.add(y, 1, out=x, where=m)",
    "np.add(y.T, 1, out=x.T, where=m[:, 1])",
    "np.copyto(x, y, where=m)",
    "np.copyto(x[:, 2:], y[:, 2:], where=m[0, :4])",
    "np.putmask(x, m, y)",
    "np.putmask(x.T, m.T, y[0])",
    "np.place(x[1:], m[1:], y[0])",
    "np.put(x, i, -1)",
    "np.put(x[:, 1:].T, i, -1)",
    "x.flat[7:9] = -1",
    "x[1] = y[0]",
    "x[1:3, ::2] = -1; x[0, 1] = -2",
    "x[1:-1, 1:-1] = 0 * x[2:, 2:] - 1",
    "x[1:-1, 1:-1] = 0 * x[2:, 2:] - 1; x[0, 2] = -2; x[m] = -3",
    "old = x.copy(); x[1] = -1; x[2] = 0 * old[1] - 2",
    "x[i] = y[0]",
    "x[:, i] = -1",
    "x[2, i] = -1",
    "x[i, i] = -1",
    "np.add.at(x[1], i, -1)",
    "np.put_along_axis(x, i[None], -1, 1)",
    "x.reshape(2, 2, 6)[1, 0] = -1",
    "x[1:].reshape(3, 2, 3)[:, 1][m[1:, :3]] = -1",
    "np.fill_diagonal(x, -1)",
    "np.einsum('ii->i', x[:, :4])[1:3] = -1",
    "d = np.einsum('ii->i', x[:, :4]); d[m[0, :4]] = -1; d[m[1, :4]] = -2",
]
BY_DTYPE = {
    "complex128": [
        "x.real = -1",
        "x.imag = y.real",
        "x[1].real = -1; x[2].imag = -2",
        "x.imag[m] = -1",
        "r = x.real; r[m] = -1; r[m[::-1]] = -2",
        "y.real = -5; x.real = y.real",
        "x.view(float)[1, 3] = -1",
        "np.einsum('ii->i', x[:, :4]).imag = -1",
    ],
    "float64": [*ASSIGNMENTS, "x.view(complex)[1, 1] = -1 - 1j", "x.view(complex).imag[2] = -1"],
    "int64": ["x.view('uint64')[m] = 2**40", "x.view('uint64')[1] = 2**40"],
}
CASES = [(dtype, text) for dtype, texts in BY_DTYPE.items() for text in texts]


def function_of(text):
    exec("def function(x, y, m, i):\n    " + text, scope := {"np": np})
    return scope["function"]


def arguments(dtype, is_strided=False):
    memory = (np.arange(48) + 1).astype(dtype) * (1 + 1j if dtype == "complex128" else 1)
    x = memory.reshape(4, 12)[:, 3:9] if is_strided else memory[:24].reshape(4, 6)
    return memory.view(memory.real.dtype), (x, -100 - x.copy(), MASK, INDEX)


@contextmanager
def another_thread(memory, own):
    """Between any two calls, it counts up in the elements that are its `own`. A store to one of those loses counts."""
    start, turns = memory[own], [0]

    def count(frame, event, argument):
        memory[own] += 1
        turns[0] += 1

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(before)
    np.testing.assert_array_equal(memory[own], start + turns[0])
    memory[own] = start


@pytest.fixture(params=["kernels", "library calls"])
def jit(request, monkeypatch):
    if request.param == "library calls":
        monkeypatch.setattr(
            Executable,
            "prepare",
            lambda self, context, inputs, on_build: self.interpreted(context, self.bind_sizes(inputs), on_build),
        )
    return lambda function, backend=StrictBackend: tb.jit(function, strict=True, backend=tb.Context(backend()))


def check_beside_a_thread(jitted, function, make):
    (expected, theirs), (memory, ours) = make(), make()
    function(*theirs)
    jitted(*make()[1])
    with another_thread(memory, expected == memory):
        jitted(*ours)
    np.testing.assert_array_equal(memory, expected)


@pytest.mark.parametrize("is_strided", [False, True], ids=["dense", "strided"])
@pytest.mark.parametrize("dtype, text", CASES)
def test_nothing_else_is_stored(jit, dtype, text, is_strided):
    function = function_of(text)
    check_beside_a_thread(jit(function), function, lambda: arguments(dtype, is_strided))


@pytest.mark.parametrize("text", ["a[1] = -1", "a[m] = -1", "b[i] = -1; a[0] = -2", "a[::2, 1:] = -1"])
def test_nothing_else_is_stored_in_arguments_that_overlap(jit, text):
    def make():
        memory = np.arange(1.0, 49)
        return memory, (memory.reshape(4, 12)[:, ::2], memory[::3], MASK, INDEX)

    function = function_of(f"a, b = x, y; {text}; return b.sum()")
    check_beside_a_thread(jit(function), function, make)


@pytest.mark.parametrize("text", ["x[m] = -1", "x[2] = -1", "x[i] = -1"])
def test_nothing_else_is_stored_in_an_argument_that_had_to_be_moved(jit, text):
    def make():
        memory = np.arange(1.0, 25).astype(np.dtype(float).newbyteorder())
        return memory, (memory.reshape(4, 6), None, MASK, INDEX)

    function = function_of(text)
    check_beside_a_thread(jit(function), function, make)


@pytest.mark.parametrize("seed", range(20))
def test_random_assignments_agree_with_numpy_and_a_failure_takes_them_back(jit, seed, monkeypatch):
    if seed % 4 < 2:
        monkeypatch.setattr("tensorbackend.runtime.journal._LEAST_MERGED_BYTES", 0)
        monkeypatch.setattr("tensorbackend.runtime.journal._MOST_COPIES", 0.5)
    rng = random.Random(seed)
    reads = ["kept.append(x[1].copy())", "kept.append(x.copy())", "kept.append(np.sort(x[2]))", "y += x", "x[0] = x[1]"]
    lines = [rng.choice(rng.choice([ASSIGNMENTS, reads])) for _ in range(6)]
    plain = function_of("; ".join(["kept = []", *lines, "return kept"]))

    def function(x, y, m, i, late):
        kept = plain(x, y, m, i)
        return kept, y[late + (x.sum() != x.sum())]

    jitted = jit(function)
    (expected, theirs), (memory, ours) = (arguments("float64", seed % 2) for _ in range(2))
    np.testing.assert_equal(jitted(*ours, INDEX), function(*theirs, INDEX))
    np.testing.assert_equal((memory, ours), (expected, theirs))

    def with_copies(x, y, *others):
        x, y = x.copy(), y.copy()
        return x, y, function(x, y, *others)

    (expected, theirs), (memory, ours) = (arguments("float64", seed % 2) for _ in range(2))
    executable = Executable(tb.trace(with_copies, *ours, INDEX), {0: 0, 1: 1})
    constants = [executable.program._bindings[value] for value in executable.program._constants]
    with pytest.raises(IndexError):
        executable.run(tb.Context(StrictBackend()), [*ours, INDEX + 9, *constants], lambda: None)
    np.testing.assert_equal((memory, ours), (expected, theirs))


@pytest.mark.parametrize("processor", RUNNABLE)
@pytest.mark.parametrize("dtype", ["bool", "float16", "float64", "complex64"])
def test_masked_stores_and_searches_in_machine_code(dtype, processor, monkeypatch):
    def function(x, mask):
        x[mask] = 1
        x.T[1:][mask.T[:-1]] = 0
        return mask.any(1), mask.all(1)

    monkeypatch.setattr(NumpyBackend, "_engine", lambda *_: NumpyEngine(2, RUNNABLE[processor]))
    jitted, rng = tb.jit(function, strict=True, backend=tb.Context()), np.random.default_rng(0)
    for shape in (3, 5), (70, 1131):
        x, mask = rng.integers(0, 3, shape).astype(dtype), rng.random(shape) < 0.3
        mask[5:9], mask[20:24] = True, False
        expected = x.copy()
        np.testing.assert_equal(jitted(x, mask), function(expected, mask))
        np.testing.assert_array_equal(x, expected)


def test_masked_assignments_are_one_kernel_and_allocate_nothing():
    def clip(x):
        x[x < 0] = 0
        x[x > 1] = 1

    context, x = tb.Context(StrictBackend()), np.linspace(-1, 2, 30)
    tb.jit(clip, strict=True, backend=context)(x)
    np.testing.assert_array_equal(x, np.linspace(-1, 2, 30).clip(0, 1))
    assert len(context._engine.launched) == 1 and not context._engine.allocated


SMALL_WRITES = [
    "x[3] = 0.9 * x[2]",
    "x[3] = 1; x[4] = x[3] + x[5]; x[3, 0] = 2",
    "old = x[3].copy(); x[3] = 1; x[4] = old",
    "x[i] += 1",
    "x[3][x[2] > 0] = 2",
    "x[3, i] = 5",
    "x.reshape(-1)[150:160] = 2",
    "np.put(x, i, 3)",
]


@pytest.mark.parametrize("ending", ["return np.sort(x[3])", "return y[(x[3] > 0).astype(int)]", "return x[3].sum()"])
@pytest.mark.parametrize("text", SMALL_WRITES)
def test_a_small_write_costs_what_is_written(jit, text, ending):
    function, x, y = function_of(f"{text}; {ending}"), np.ones((4000, 50)), np.arange(2.0)
    jitted, expected = jit(function), x.copy()
    jitted(x.copy(), y, MASK, INDEX)
    peaks = []
    for _ in range(2):  # tracemalloc counts for the whole process, in which a table may happen to grow.
        result, peak = with_peak(jitted, x, y, MASK, INDEX)
        peaks.append(peak)
        np.testing.assert_equal((result, x), (function(expected, y, MASK, INDEX), expected))
    assert min(peaks) < x.nbytes / 10
    assert all(math.prod(step.extents) <= 150 for step in jitted._settings.backend._engine.launched)


def test_a_write_waits_for_the_checks_before_it(jit):
    def function(x, index):
        x = x.copy()
        x[index] = -1
        return x, np.sort(x)

    x, context = np.arange(6.0), tb.Context(StrictBackend())
    executable = Executable(tb.trace(function, x, INDEX), {0: 0})
    run = executable.prepare(context, inputs := [x, np.array([0, 1, 9])], lambda: None)
    with another_thread(x, np.ones(6, bool)), pytest.raises(IndexError):
        run(*inputs)
