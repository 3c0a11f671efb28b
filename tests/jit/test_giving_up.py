"""Tracing goes on while it pays, and a call that cannot compile affects no other."""

import contextlib
import sys
import threading
import warnings

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, real
from jit.random_effects import outside
from tensorbackend.jit import costs, fallback, limits


def test_sixteen_variants_are_no_reason_to_give_up():
    def gate(psi, u, site):
        return np.moveaxis(np.tensordot(u, psi, (1, site)), 0, site)

    compiled, psi, u = tb.jit(gate), real(*[2] * 16), real(2, 2)
    for site in [*range(16)] * 2:
        assert_same(compiled(psi, u, site), gate(psi, u, site))
    assert (compiled.stats().traces, compiled.stats().fallbacks) == (16, 0)


def relax(u):
    """A loop that cannot be compiled, and so takes a decision on each turn."""
    for _ in iter(lambda: np.abs(u).max() > 1, False):  # noqa: B023
        u = 0.97 * u
    return u


def test_traces_that_never_serve_again_are_given_up_by_their_cost():
    short, long = tb.jit(relax), tb.jit(relax)
    with pytest.warns(tb.FallbackWarning, match=r"(?s)nearly every call.*np.where"):
        for turns in range(30):
            for compiled, start in (short, 0.5), (long, 150.5):
                assert_same(compiled(x := np.full(3, 0.97 ** -(start + turns))), relax(x))
    assert long.stats().traces <= 5 < 15 <= short.stats().traces


def test_what_has_served_calls_goes_on_serving_them():
    compiled = tb.jit(relax)
    with pytest.warns(tb.FallbackWarning):
        for turns in range(200, 220):
            compiled(np.full(3, 1.5)), compiled(np.full(3, 0.97**-turns))
    fallbacks = compiled.stats().fallbacks
    assert_same(compiled(np.full(3, 1.5)), relax(np.full(3, 1.5)))
    assert compiled.stats().fallbacks == fallbacks < 20


@pytest.mark.parametrize("after_a_call", [False, True])
@pytest.mark.parametrize("first", [0, 9])
def test_a_rare_branch_that_cannot_compile_affects_only_its_own_calls(first, after_a_call):
    def step(x):
        x = outside(np.flip)(x) if after_a_call else x
        return x.view(np.int64) if x.max() > 5 else x * 2

    compiled, starts = tb.jit(step), [first, *[9 * (k % 10 == 0) for k in range(1, 50)]]
    with pytest.warns(tb.FallbackWarning):
        for start in starts:
            assert_same(compiled(x := np.linspace(0, 1, 300_000) + start), step(x))
    assert (compiled.stats().traces, compiled.stats().fallbacks) == (2, starts.count(9))


def entered_by(call):
    entered = []
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return entered


def test_a_function_rests_while_its_outside_calls_cost_more_than_kernels_save():
    def walk(x, rng):
        for _ in range(30):
            x = 0.9 * x + outside(rng.standard_normal)(x.shape)
        return x

    compiled, ours, theirs = tb.jit(walk), np.random.default_rng(0), np.random.default_rng(0)
    for _ in range(12):
        assert_same(compiled(np.zeros(3), ours), walk(np.zeros(3), theirs))
    assert walk.__code__ in entered_by(lambda: compiled(np.zeros(3), ours)) and "runs as it is" in compiled.explain()
    assert walk.__code__ not in entered_by(lambda: compiled(np.zeros(100_000), ours))
    assert (compiled.stats().traces, compiled.stats().fallbacks) == (1, 0)


def test_calls_that_raise_alike_share_a_trace():
    def checked(x):
        if x[0] < 0:
            raise ValueError(f"{x[0]} is negative")
        return x

    compiled = tb.jit(checked)
    for start in range(1, 6):
        with pytest.raises(ValueError, match=f"-{start}.0 is negative"):
            compiled(-np.full(2, float(start)))
    assert compiled(np.ones(2))[0] == 1 and (compiled.stats().traces, compiled.stats().fallbacks) == (2, 0)


def test_a_long_list_goes_to_numpy_whole():
    compiled = tb.jit(lambda items, x: x * np.mean(items) + sum(items))
    for start in range(3):
        items = [float(start + k) for k in range(5000 + start)]
        assert_same(compiled(items, real(3)), real(3) * np.mean(items) + sum(items))
    assert compiled.stats().traces == 1


COUNT = 0


class Walker:
    def __init__(self):
        self.path = []


@pytest.mark.parametrize("strict", [False, True])
def test_a_long_loop_with_outside_calls_keeps_every_kind_of_state(strict, monkeypatch):
    lock, total = threading.Lock(), 0.0

    def walk(x, dt, rng):
        global COUNT
        nonlocal total
        y, walker, kept = x * 2, Walker(), []
        with lock:
            for i in range(1, len(x)):
                y[i] = 0.5 * y[i - 1] + dt * x[i]
                COUNT, total = COUNT + 1, total + dt
                if i % 5000 == 0:
                    walker.path.append((rng.random(), dt, y))
                    kept.append(outside(lambda: (COUNT, total, len(kept)))())  # noqa: B023
        return y, walker, kept, type(dt), type(y)

    monkeypatch.setitem(globals(), "COUNT", 0)
    want = walk(real(20_000), 0.25, np.random.default_rng(0)), COUNT, total
    globals()["COUNT"], total, compiled = 0, 0.0, tb.jit(walk, strict=strict)
    with pytest.raises(tb.UnsupportedError) if strict else contextlib.nullcontext():
        got = compiled(real(20_000), 0.25, np.random.default_rng(0))
    assert not lock.locked()
    if not strict:
        assert_same((got, COUNT, total), want)
        assert got[1].path[0][2] is got[0]


def test_a_gradient_inside_a_function_that_falls_back_is_compiled():
    def train(w, x):
        def loss(w):
            return np.sum(np.tanh(x @ w) ** 2)

        x.view(np.int64)
        return w - 0.1 * tb.grad(loss)(w)

    compiled = tb.jit(train)
    with warnings.catch_warnings(action="ignore", category=tb.FallbackWarning):
        for seed in range(3):
            compiled(real(3), real(5, 3, seed=seed))
    entered = entered_by(lambda: compiled(real(3), real(5, 3, seed=6)))
    assert train.__code__ in entered and "loss" not in [code.co_name for code in entered]
    assert_same(compiled(real(3), real(5, 3, seed=7)), train(real(3), real(5, 3, seed=7)))


@pytest.fixture
def replays(monkeypatch):
    """An item for each call that is traced again in order to go on as plain Python."""
    seen, go_on = [], fallback.go_on_plainly
    monkeypatch.setattr(fallback, "go_on_plainly", lambda *args, **kwargs: seen.append(None) or go_on(*args, **kwargs))
    return seen


def test_a_derivative_that_is_given_up_after_drawing_is_replayed_once(replays, monkeypatch):
    def descend(x, rng, count):
        def loss(w):
            total = 0.0
            for _ in range(count):
                total = total + w * w * rng.normal()
            return total

        for _ in range(12):
            x = x - 0.01 * tb.grad(loss)(x)
        return x

    monkeypatch.setattr(limits, "_MOST_SCALAR_NODES", 40)  # Reaching a real limit takes seconds.
    plain, ours, theirs = tb.grad(descend), np.random.default_rng(0), np.random.default_rng(0)
    compiled = tb.jit(plain)
    with pytest.warns(tb.FallbackWarning, match="too long"):
        for _ in range(3):
            np.testing.assert_allclose(compiled(0.5, ours, 3), plain(0.5, theirs, 3), 1e-12)
    assert ours.random() == theirs.random()
    assert (len(replays), compiled.stats().traces, compiled.stats().fallbacks) == (1, 1, 3)


def test_a_derivative_that_seldom_falls_back_after_an_outside_call_stays_compiled(replays, monkeypatch):
    def loss(x):
        for turn in (1, 2, 3) * next_count():
            x = np.sin(x) + turn
        return x

    monkeypatch.setattr(limits, "_MOST_SCALAR_NODES", 40)
    monkeypatch.setattr(costs.Budget, "spend", lambda *_: None)  # As with a compiled loop, it never rests.
    counts = [1, 1, 1, 1, 20, 1, 1]
    next_count, plain = outside(iter(np.repeat(counts, 2).tolist()).__next__), tb.grad(loss)
    compiled = tb.jit(plain)
    with pytest.warns(tb.FallbackWarning):
        for _ in counts:
            np.testing.assert_allclose(compiled(0.5), plain(0.5), 1e-12)
    assert (len(replays), compiled.stats().fallbacks) == (1, 1)


def test_only_what_is_read_of_a_large_table_is_watched():
    table, column = {i: float(i) for i in range(100_000)}, [float(i) for i in range(30_000)]
    compiled = tb.jit(lambda x: x * table[7] + column[-5])
    for table[8], column[0] in (1.0, 2.0), (3.0, 4.0):
        assert_same(compiled(real(3)), real(3) * 7 + 29_995)
    assert compiled.stats().traces == 1
    column.append(0.0)
    assert_same(compiled(real(3)), real(3) * 7 + 29_996)


def test_an_int_that_only_python_uses_is_no_new_size():
    def step(x, k):
        if k % 100 == 0:
            print(k)
        return x * 2, k + 1

    compiled = tb.jit(step, strict=True)
    assert [compiled(real(3), k)[1] for k in (1, 2, 2**70)] == [2, 3, 2**70 + 1]
    assert len(compiled._latest.runs.prepared) == 1


def test_messages_use_the_functions_own_names():
    def smooth(field, steps):
        for factor in (0.5,) * steps:
            field = field * factor
        return [*field]

    compiled = tb.jit(smooth, strict=True)
    for size, steps in (3, 2), (3, 4), (5, 4):
        compiled(real(size), steps)
    assert "needs steps == 2" in compiled.explain() and "needs field.shape[0] == 3" in compiled.explain()
