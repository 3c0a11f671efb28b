"""What a compiled loop shows while it runs."""

import io
import logging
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


def test_a_line_shows_while_the_loop_runs():
    class Screen(io.StringIO):
        def write(self, text):
            seen.append(counter[0])

    @tb.jit
    def f(counter, screen):
        for step in range(1000):
            counter[0] += 1
            if step % 400 == 0:
                print(step, end="", file=screen)

    for _ in range(2):
        seen, counter = [], np.zeros(1)
        f(counter, Screen())
        assert sorted(set(seen)) == [1, 401, 801]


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


def through_tqdm(tqdm, x, n, bars):
    for i in tqdm.tqdm(range(n), file=bars):
        x[i % 5] += i


def through_trange(tqdm, x, n, bars):
    for i in tqdm.trange(n, file=bars):
        x[i % 5] += i


def through_a_named_bar(tqdm, x, n, bars):
    bar = tqdm.tqdm(range(n), file=bars)
    for i in bar:
        x[i % 5] += i
        bar.set_postfix(first=x[0], refresh=False)


def by_updating_a_bar(tqdm, x, n, bars):
    with tqdm.tqdm(total=n, file=bars) as bar:
        for i in range(n):
            x[i % 5] += i
            bar.update(1)


@pytest.mark.parametrize("function", [through_tqdm, through_trange, through_a_named_bar, by_updating_a_bar])
def test_progress_bars(function):
    tqdm, jitted = pytest.importorskip("tqdm"), tb.jit(function)
    for n in 300, 300, 450:
        jitted(tqdm, x := np.zeros(5), n, bars := io.StringIO())
        assert x.sum() == n * (n - 1) / 2 and bars.getvalue().split("\r")[-1].count(f"{n}/{n}") == 1
    assert "compiled loop" in jitted.explain() and jitted.stats().fallbacks == 0, jitted.explain()
    assert jitted.stats().traces == 1 + (function is through_a_named_bar)
