"""What a compiled loop shows while it runs."""

import logging
import signal
import time
import warnings

import numpy as np
import pytest

import tensorbackend as tb
from agreement import real


def test_lines_are_printed_once_and_in_order(rolls):
    def f(u, n):
        print("start", u.shape)
        for step in range(n):
            u = u * 0.99
            if step % 50 == 0:
                print(f"{step:4d}/{n} {u.sum():.6f}", u[:2], "%d" % step, sep=" | ")  # noqa: UP031
        print("end", float(u[0]))
        return u

    rolls(f, (real(5), 200), (real(6), 333), (real(5), 0))


def test_a_line_shows_while_the_loop_runs(tmp_path):
    @tb.jit
    def f(stop, path):
        with open(path, "w") as screen:
            for step in range(1000):
                if step % 400 == 0:
                    print(step, file=screen, flush=True)
                    time.sleep(stop * (step == 400))

    f(0.0, path := str(tmp_path / "log"))
    assert "compiled loop" in f.explain()

    def look(*_):
        raise TimeoutError((tmp_path / "log").read_text())

    before = signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    try:
        with pytest.raises(TimeoutError, match=r"^0\n400\n$"):
            f(1000.0, path)
    finally:
        signal.signal(signal.SIGALRM, before)


def test_logging_and_warnings(rolls, caplog):
    log = logging.getLogger("simulation")

    def f(x):
        for i, value in enumerate(x):
            if value > 2:
                log.warning("%d is %.3f", i, value)
            if value < -2.3:
                warnings.warn(f"{i} is low", stacklevel=1)

    x = real(300)
    with pytest.warns(UserWarning) as caught:
        rolls(f, (x,))
    assert caplog.messages == [f"{i} is {x[i]:.3f}" for i in np.flatnonzero(x > 2)] * 2
    assert [str(each.message) for each in caught] == [f"{i} is low" for i in np.flatnonzero(x < -2.3)] * 2


def test_frames_are_saved(tmp_path):
    @tb.jit
    def f(u, folder):
        for step in range(300):
            u += 1
            if step % 100 == 0:
                np.save(f"{folder}/{step:03d}.npy", u)

    f(np.zeros(3), str(tmp_path))
    assert [np.load(path)[0] for path in sorted(tmp_path.iterdir())] == [1, 101, 201]
    assert "compiled loop" in f.explain() and f.stats().fallbacks == 0


def test_a_clock_is_read_on_each_turn():
    @tb.jit
    def f(n):
        start, times = time.perf_counter(), np.zeros(n)
        for i in range(n):
            times[i] = time.perf_counter() - start
        return times

    for n in 500, 700:
        times = f(n)
        assert times[0] >= 0 and times[-1] > times[0] and (np.diff(times) >= 0).all()
    assert "compiled loop" in f.explain() and (f.stats().traces, f.stats().fallbacks) == (1, 0)
