"""Python's own loops on device arrays, where the host drives them."""

import inspect
import math
from contextlib import nullcontext

import cupy
import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, real
from cuda.both_ways import arguments, shown
from tensorbackend_cupy.engine import CudaEngine


def test_a_simulation_writes_prints_and_keeps_a_history(backend, capsys):
    def run(u, steps):
        old, peaks = u.copy(), []
        for step in range(steps):
            old[1:-1] = u[2:] + u[:-2] - old[1:-1]
            u, old = old, u
            if step % 4 == 0:
                peaks.append(u.max())
                print(step, f"{float(u[3]):.6f}")
            if u[1] > 1e6:
                break
        return np.stack(peaks), u

    jitted, upload = tb.jit(run, strict=True), tb.Context(backend).asarray
    for n, steps in (9, 10), (12, 7):
        want = run(theirs := real(n), steps), capsys.readouterr().out
        got = jitted(ours := upload(real(n)), steps)
        assert_same((tuple(x.get() for x in got), capsys.readouterr().out), want)
        assert_same(ours.get(), theirs)
        assert (got[1] is ours) == (want[0][1] is theirs)
    assert jitted.stats().traces == 1 and "compiled loop" in jitted.explain()


def test_an_error_leaves_the_earlier_turns_done(backend):
    @tb.jit
    def run(u, steps):
        for step in range(steps):
            u += 1
            if u[0] > 5:
                raise ValueError(step)

    upload = tb.Context(backend).asarray
    run(upload(np.zeros(4)), 4)
    with pytest.raises(ValueError, match="5"):
        run(u := upload(np.zeros(4)), 9)
    assert list(u.get()) == [6] * 4


def test_a_named_backend_draws_on_the_host(backend):
    def walk(x, steps, rng):
        for _ in range(steps):
            x += rng.standard_normal(len(x))

    states = [(np.zeros(5), 6, np.random.default_rng(0)) for _ in range(2)]
    tb.jit(walk, backend=backend, strict=True)(*states[0])
    walk(*states[1])
    assert_same(*[(x, rng.random()) for x, _, rng in states])


def timed(x, steps, a):
    for step in range(steps):
        x += math.sin(step * a) / a


def history(x, steps):
    totals = cupy.zeros(steps)
    for step in range(steps):
        x *= 0.5
        totals[step] = x.sum()
    return totals


def sometimes(x, steps):
    for step in range(steps):
        x *= 0.5
        if step % 3 == 0:
            x += 1


def by_the_clock(x, steps, a):
    t = 0.0
    while t < steps * a:
        x *= 0.5
        t += a
    return t


def decayed(x, steps):
    for _ in range(steps):
        x = cupy.sin(x)
    return x


def slopes(x, steps):
    return tb.grad(lambda x: decayed(x, steps).sum())(x)


def mapped(w, steps):
    return tb.vmap(lambda row: decayed(row, steps))(w)


def products(w, steps):
    for _ in range(steps):
        w = cupy.tanh(w @ w.T @ w)
    return w


def plain_slopes(x, steps):
    return math.prod([cupy.cos(decayed(x, turns)) for turns in range(steps)])


PLAIN = {slopes: plain_slopes, mapped: decayed}


@pytest.mark.parametrize("function", [timed, history, sometimes, by_the_clock, slopes, mapped, products])
def test_a_turn_neither_waits_nor_prepares(gpu, monkeypatch, function):
    jitted, prepare, prepared, costs = tb.jit(function, strict=True), CudaEngine.prepare, [], []
    monkeypatch.setattr(CudaEngine, "prepare", lambda *given: prepared.append(None) or prepare(*given))
    place = list(inspect.signature(function).parameters).index("steps")
    for steps in 5, 6, 18:
        ours, theirs = arguments(function, 0), arguments(function, 0)
        ours[place] = theirs[place] = steps
        gpu.log.clear(), prepared.clear()
        answer = jitted(*ours)
        costs.append((len(gpu.log.of("wait", "upload")), len(prepared)))
        assert_same(shown((answer, ours)), shown((PLAIN.get(function, function)(*theirs), theirs)))
    # A gradient reads back where its checkpoints are.
    assert costs[1] == costs[2] and costs[2][0] == 2 * (function is slopes)


def test_only_what_is_printed_and_what_ends_the_loop_is_waited_for(gpu, capsys):
    @tb.jit(strict=True)
    def cool(x, steps):
        for step in range(steps):
            x *= 0.5
            if step % 4 == 0:
                print(step, float(x[0]))
        for _ in range(steps):
            x *= 2
            if x[0] >= 1:
                break

    cool(x := cupy.ones(99), 9)
    gpu.log.clear(), capsys.readouterr()
    cool(x, 9)
    assert len(gpu.log.of("wait")) == 3 + 9 and not gpu.log.of("upload")
    assert capsys.readouterr().out == f"0 0.5\n4 {0.5**5}\n8 {0.5**9}\n" and (x == 1).all()


def hop(x, y, steps):
    at = np.zeros(6, int)
    for step in range(steps):
        x *= 2
        at += 1
        x += x[at]
        y[0] = step


def divide_by_number(x, y, steps):
    for step in range(steps):
        x *= 2
        y += 1 / (5 - step)


def divide_by_element(x, y, steps):
    for _ in range(steps):
        x -= 1
        y += 1 / float(x[-1])


FAILURES = {hop: IndexError, divide_by_number: ZeroDivisionError, divide_by_element: ZeroDivisionError}


@pytest.mark.parametrize("function", FAILURES)
def test_checks_do_not_wait_and_still_fail_in_their_turn(gpu, function):
    """Each fails in turn 5. Only in a NumPy program is an index checked."""
    xp, waits = np if function is hop else cupy, []
    jitted = tb.jit(function, backend="cupy" if function is hop else None, strict=True)
    for steps in 2, 3, 5, 6, 99:
        theirs, ours = ((xp.arange(1.0, 7), xp.zeros(6), steps) for _ in range(2))
        for run, given in (function, theirs), (jitted, ours):
            gpu.log.clear()
            with pytest.raises(FAILURES[function]) if steps > 5 else nullcontext():
                run(*given)
        waits.append(len(gpu.log.of("wait")))
        assert_same(shown(ours), shown(theirs))
    assert waits[1] == waits[2] and (function is hop or waits[2] == (function is divide_by_element))
