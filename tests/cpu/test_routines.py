"""Loops as native code: on several threads, with exact integers, in place, and stopped on the way."""

import itertools
import signal
import threading
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import tensorbackend as tb
from allocations import with_peak
from processors import RUNNABLE, BackendFor
from tensorbackend.compiler.routines import bodies
from tensorbackend.errors import GuardError
from tensorbackend.ops.checks import Holds
from tensorbackend.ops.control import If
from tensorbackend.ops.creation import SizeValue
from tensorbackend.program.program import Node, Program
from tensorbackend.program.sizes import Symbol, evaluate, maximum, minimum
from tensorbackend.runtime.executable import Executable
from tensorbackend_numpy import NumpyBackend


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def smooth(x):
    out = np.zeros_like(x)
    for i in range(1, len(x) - 1):
        for j in range(1, x.shape[1] - 1):
            out[i, j] = x[i - 1, j] + x[i + 1, j] - x[i, j - 1] * x[i, j + 1]
    return out


def waves(x):
    out = np.empty_like(x)
    for i in range(len(x)):
        out[i] = np.exp(x[i]) * np.sin(x[i])
    return out


def halvings(x):
    out = np.zeros(len(x), np.int64)
    for i in range(len(x)):
        left = abs(x[i]) * 1e6
        while left > 1:
            left /= 2
            out[i] += 1
    return out


def row_totals(x):
    x = x.copy()
    for i in range(len(x)):
        for j in range(1, x.shape[1]):
            x[i, j] += x[i, j - 1]
    return x


def column_totals(x):
    x = x.copy()
    for i in range(1, len(x)):
        for j in range(x.shape[1]):
            x[i, j] += x[i - 1, j]
    return x


def pairs(x):
    out = np.zeros(2 * len(x))
    for i in range(len(x)):
        out[2 * i], out[2 * i + 1] = x[i], -x[i]
    return out


def overlapping_pairs(x):
    out = np.zeros(len(x) + 1)
    for i in range(len(x)):
        out[i], out[i + 1] = x[i], -x[i]
    return out


def flattened(x):
    out = np.zeros(x.size)
    for i in range(len(x)):
        for j in range(x.shape[1]):
            out[i * x.shape[1] + j] = x[i, j] * j
    return out


def symmetrised(x):
    x = x.copy()
    for i in range(len(x)):
        for j in range(len(x)):
            x[i, j] += x[j, i]
    return x


def diagonals(x):
    out = np.zeros(2 * len(x))
    for i in range(len(x)):
        for j in range(len(x)):
            out[i + j] += x[i, j]
    return out


def squares(x):
    return tb.scan(lambda _, row: (None, row * row), None, x)[1]


# The loops from the innermost outwards, and whether the turns of each are independent.
TURNS = {
    smooth: ((250, 300), [True, True]),
    waves: ((40_001,), [True]),
    halvings: ((9_000,), [False, True]),
    row_totals: ((250, 300), [False, True]),
    column_totals: ((3, 70_000), [True, False]),
    pairs: ((70_000,), [True]),
    overlapping_pairs: ((70_000,), [False]),
    flattened: ((250, 300), [True, True]),
    symmetrised: ((250, 250), [False, False]),
    diagonals: ((250, 250), [True, False]),
    squares: ((70_000,), [True]),
}


@pytest.mark.parametrize("function", TURNS, ids=lambda function: function.__name__)
def test_only_independent_turns_are_shared_and_no_bit_depends_on_that(function, monkeypatch):
    (shape, expected), verdicts, decide = TURNS[function], [], bodies.turns_are_independent
    monkeypatch.setattr(bodies, "turns_are_independent", lambda *given: verdicts.append(decide(*given)) or verdicts[-1])
    x, graph = normal(*shape), tb.compile(tb.trace(function, normal(*shape)))
    processor = list(RUNNABLE.values())[list(TURNS).index(function) % 3]
    alone, shared = (graph(x, backend=tb.Context(BackendFor(processor), threads=threads)) for threads in (1, 3))
    assert verdicts == expected
    np.testing.assert_array_equal(alone, shared)
    np.testing.assert_allclose(shared, x * x if function is squares else function(x), rtol=1e-14 * (function is waves))


def test_of_failures_in_shared_turns_the_first_is_raised():
    def picked(x, places):
        out = np.zeros(len(places))
        for i in range(len(places)):
            out[i] = x[places[i]]
        return out

    places = np.zeros(400_000, np.int64)
    graph = tb.compile(tb.trace(picked, np.ones(5), places))
    places[150_000:] = np.arange(100, 250_100)
    with pytest.raises(IndexError, match="index 100 is"):
        graph(np.ones(5), places, backend=tb.Context(threads=3))


def eliminated(a):
    a = a + len(a) * np.eye(len(a))
    for k in range(0, len(a) - 1, 9):
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k] / a[k, k], a[k, k + 1 :])
    return a


def tail_sums(a):
    out = np.zeros((len(a), 2))
    for k in range(0, len(a), 9):
        out[k, 0], out[k, 1] = np.sum(a[k:] * a[k:]), np.max(a[k:, k:])
    return out


def tail_products(a):
    v = a[0].copy()
    for k in range(0, len(a), 20):
        v[k:] = v[k:] @ a[k:, k:] / 20 + np.sum(a[k:, :k] @ a[:k, :5], axis=1) / 100
    return v


def leading_products(a):
    stack, total = (a[:100] + 1j * a[100:200]).reshape(2, 150, 100), np.zeros((2, 150, 150), complex)
    for k in range(0, len(a) // 3, 11):
        total[:, :k, :k] += stack[:, :k, :k] @ stack[:, :k, :k].mT + a[:k, :1] @ a[:1, :k]
    return total


def powers(a):
    b = a
    for _ in range(len(a) // 30):
        b = np.tanh(b @ a / 20).T + np.mean(b, axis=0)
    return b


@pytest.mark.parametrize("function", [eliminated, tail_sums, tail_products, leading_products, powers])
def test_large_launches_give_the_same_bits_on_any_threads(function):
    a = normal(300, 300)
    graph = tb.compile(tb.trace(function, a))
    alone, shared = (graph(a, backend=tb.Context(threads=threads)) for threads in (1, 3))
    np.testing.assert_array_equal(alone, shared)
    np.testing.assert_allclose(shared, function(a), rtol=1e-8, atol=1e-9)


def looked_up(table, keys):
    out = np.zeros((len(keys), 2), np.int64)
    for i in range(len(keys)):
        out[i] = np.searchsorted(table, keys[i]), np.searchsorted(table, keys[i], "right")
    return out


@pytest.mark.parametrize("table", [[], [1.0], [-np.inf, -0.0, 0.0, 1, 1, 1, 2.5, np.inf, np.nan, np.nan]])
def test_a_search_in_a_loop_orders_numbers_as_numpy_does(table):
    table, keys = np.array(table), np.tile([np.nan, np.inf, -np.inf, 0, 1, 2, 3], 900)
    graph = tb.compile(tb.trace(looked_up, np.ones(9), keys))
    assert "library searchsorted" not in graph.describe()
    np.testing.assert_array_equal(graph(table, keys, backend=tb.Context(threads=2)), looked_up(table, keys))


A, B = Symbol("a", signed=True), Symbol("b", signed=True)
EDGES = [0, 1, -1, 2, 7, -13, 2**31, 2**32 - 1, 2**61 - 1, 0x7FFFFFFF00000001, -(2**62) - 5, 2**63 - 1, -(2**63)]


def test_sizes_are_exact_however_large():
    a, b = A.size, B.size
    wide = a * 6364136223846793005 + 1
    sizes = [
        *[a // b, a % b, (a + 1) % b, a // -3, a % 10, a // 8, -a // b],
        *[wide % 2**63, wide // 2**70, wide % (2**61 - 1), wide // b, wide % b, wide * a // b, wide * wide % b],
        *[wide * wide // (b * b + 3), wide % (a - b), maximum(wide, b * b, 5), minimum(a * b, a - b) % 1000],
    ]

    # Each size is given in pieces that fit, and by its sign.
    ops = [SizeValue(size // 2**shift % 2**62) for size in sizes for shift in (0, 62, 124)]
    ops += [Holds(size, ">=", 0) for size in sizes]
    specs = tuple([tb.Spec("bool" if isinstance(op, Holds) else "int64") for op in ops])

    def program(nodes):
        inputs = tb.Spec("bool"), tb.Spec("int64"), tb.Spec("int64")
        return Program(nodes, (), inputs + specs, (0, 1, 2), results, _size_inputs=((1, A), (2, B)))

    results = tuple(range(3, 3 + len(ops)))
    body = program(tuple([Node(op, (), (value,)) for op, value in zip(ops, results, strict=True)]))
    executable, context = Executable(program((Node(If((body, body), (a, b)), (0,), results),))), tb.Context()
    drawn = np.random.default_rng(0).integers(-(2**63), 2**63, (200, 2)) >> np.arange(400).reshape(200, 2) % 37
    for pair in [*itertools.product(EDGES, repeat=2), *drawn.tolist()]:
        values = dict(zip((A, B), pair, strict=True))
        expected = [op.relation.holds(values) if isinstance(op, Holds) else evaluate(op.size, values) for op in ops]
        assert [x.item() for x in executable.run(context, [np.array(True), *pair], list)] == expected, pair
    with pytest.raises(GuardError, match="must fit in int64"):
        executable.run(context, [np.array(True), 2**63, 1], list)


class WithoutRoutines(NumpyBackend):
    _has_routines = False


def poke(a, count):
    for i in range(count):
        if a[i, 3] >= 0:
            for j in range(count):
                a[i, 7 * j] += a[i, j] + 1


@pytest.mark.parametrize("backend", [NumpyBackend, WithoutRoutines])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-2, 1::3]])
def test_a_loop_edits_its_argument_without_a_copy(backend, view):
    ours, expected = np.zeros((1000, 1000)), np.zeros((1000, 1000))
    with tb.Context(backend()):
        jitted = tb.jit(poke, strict=True)
        jitted(ours[view], 10)
        assert with_peak(jitted, ours[view], 11)[1] < 1_000_000
    poke(expected[view], 10), poke(expected[view], 11)
    np.testing.assert_array_equal(ours, expected)


def history(x, steps):
    frames, seen = [], np.zeros((300, 300))
    for n in range(steps):
        held = seen[n % 300, 0]
        seen[n % 300, 0] = x[0] + n
        if n % 2:
            frames.append(x + held + n)
    return np.stack(frames), seen


@pytest.mark.parametrize("backend", [None, WithoutRoutines, NumpyBackend], ids=["interpreted", "driven", "routine"])
def test_a_turn_costs_what_it_assigns_and_appends(backend, monkeypatch):
    program, made, empty = tb.trace(history, normal(100), 40), [], np.empty
    run = (
        partial(tb.interpret, program)
        if backend is None
        else partial(tb.compile(program), backend=tb.Context(backend()))
    )
    expected = history(normal(100), 800)

    def counted(*given, **options):
        made.append((array := empty(*given, **options)).nbytes)
        return array

    monkeypatch.setattr(np, "empty", counted)
    monkeypatch.setattr(np, "concat", None)
    monkeypatch.setattr("tensorbackend_numpy.buffers.BufferPool._reuse", lambda *_: None)
    monkeypatch.setattr("tensorbackend_numpy.buffers.empty", counted)
    for result, wanted in zip(run(normal(100), 800), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)
    assert sum(made) < 10 * sum(x.nbytes for x in expected)


def relaxed(u, steps):
    for n in range(steps):
        u = (u + np.roll(u, 1)) / 2 if n % 3 else np.sort(u)
    return u


def test_memory_and_code_do_not_grow_with_the_turns():
    u, jitted = normal(2000), tb.jit(relaxed, strict=True)
    with tb.Context() as context:
        jitted(u, 20)
        compiles = context.stats()["compiles"]
        assert with_peak(jitted, u[:1900], 3000)[1] < 100 * u.nbytes
        assert context.stats()["compiles"] == compiles


def test_a_plan_shows_the_copies_in_a_loop():
    def kept(x, steps):
        before = x
        for n in range(steps):
            before = x.copy()
            x = before.copy()
            x[n] += 1
        return x + before

    def described(function):
        return tb.compile(tb.trace(function, normal(50), 30)).describe()

    assert "copies a whole array" in described(kept)
    assert "copies a whole array" not in described(relaxed)


@contextmanager
def interrupted():
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        yield
    timer.join()


def counting(x, limit):
    total = 0.0
    for i in range(limit):
        total += x[i % 8]
    return total


def spinning(x, limit):
    out = np.zeros(len(x))
    for i in range(len(x)):
        # Only the last turns are endless, so that a worker meets them.
        while out[i] < (3 if i < 15_000 else limit):
            out[i] += 1
    return out


def launching(x, limit):
    for _ in range(limit):
        x = np.sin(x)
    return x


@pytest.mark.parametrize("function", [counting, spinning, launching])
def test_ctrl_c_stops_a_loop_which_lets_other_threads_run(function):
    x = normal(20_000)
    graph, context = tb.compile(tb.trace(function, x, 20)), tb.Context(threads=2)
    expected = graph(x, 20, backend=context)
    with interrupted():
        graph(x, 2**62, backend=context)
    np.testing.assert_array_equal(graph(x, 20, backend=context), expected)


def in_step(a, b, steps):
    for _ in range(steps):
        a += 1
        for i in range(len(b)):
            b[i] += 1


def test_ctrl_c_leaves_what_python_could_have_left():
    a, b, jitted = np.zeros(3000), np.zeros(200_000), tb.jit(in_step, strict=True)
    with tb.Context(threads=2):
        jitted(a, b, 20)
        with interrupted():
            jitted(a, b, 2**62)
    assert a.min() == a.max() > 20 and a[0] - 1 <= b[-1] <= b[0] <= a[0] and np.all(np.diff(b) <= 0)
