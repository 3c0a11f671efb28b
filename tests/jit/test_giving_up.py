"""Tracing goes on while it pays, and a call that cannot compile affects no other."""

import sys
import threading
import warnings

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, real
from jit.random_effects import outside


def test_sixteen_variants_are_no_reason_to_give_up():
    def gate(psi, u, site):
        return np.moveaxis(np.tensordot(u, psi, (1, site)), 0, site)

    compiled, psi, u = tb.jit(gate), real(*[2] * 16), real(2, 2)
    for site in [*range(16)] * 2:
        assert_same(compiled(psi, u, site), gate(psi, u, site))
    assert (compiled.stats().traces, compiled.stats().fallbacks) == (16, 0)


def relax(u):
    while np.abs(u).max() > 1:
        u = 0.97 * u
    return u


def test_traces_that_never_serve_again_are_given_up_by_their_cost():
    short, long = tb.jit(relax), tb.jit(relax)
    with pytest.warns(tb.FallbackWarning, match=r"(?s)nearly every call.*tb.while_loop"):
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
            assert_same(compiled(real(3) + start), step(real(3) + start))
    assert (compiled.stats().traces, compiled.stats().fallbacks) == (2, starts.count(9))


COUNT = 0


class Walker:
    def __init__(self):
        self.path = []


@pytest.mark.parametrize("strict", [False, True])
def test_a_long_loop_after_an_outside_call_finishes_as_plain_python(strict, monkeypatch):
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
    with pytest.raises(tb.UnsupportedError) if strict else pytest.warns(tb.FallbackWarning, match="too long"):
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

    compiled, entered = tb.jit(train), []
    with warnings.catch_warnings(action="ignore", category=tb.FallbackWarning):
        for seed in range(3):
            compiled(real(3), real(5, 3, seed=seed))
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code.co_name))
    try:
        got = compiled(real(3), real(5, 3, seed=7))
    finally:
        sys.setprofile(None)
    assert "train" in entered and "loss" not in entered
    assert_same(got, train(real(3), real(5, 3, seed=7)))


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
        for _ in range(steps):
            field = field * 0.5
        return sum(field)

    compiled = tb.jit(smooth, strict=True)
    for size, steps in (3, 2), (3, 4), (5, 4):
        compiled(real(size), steps)
    assert "needs steps == 2" in compiled.explain() and "needs field.shape[0] == 3" in compiled.explain()
