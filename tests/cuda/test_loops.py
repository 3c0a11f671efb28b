"""Python's own loops on device arrays, where the host drives them."""

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, real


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
