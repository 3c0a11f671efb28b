"""A long loop that cannot be compiled as one runs in Python, with its turns and the rest of the function compiled."""

import copy
import io
import queue
import warnings

import numpy as np
import pytest
import scipy.interpolate

import tensorbackend as tb
from agreement import assert_same, real


def stepped(function, *calls, traces):
    jitted = tb.jit(function)
    for args in calls:
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        assert_same(jitted(*ours), function(*theirs))
        assert_same(ours, theirs)
    why = jitted.explain()
    assert "Python runs a loop" in why and jitted.stats().fallbacks == 0 and jitted.stats().traces <= traces, why
    return why


def relax(u):
    for i in range(1, len(u) - 1):
        u[i] = 0.5 * (u[i - 1] + u[i + 1])


OUTSIDE = scipy.interpolate.RBFInterpolator([[0], [1], [2], [3]], [0, 1, 0, 2], degree=3)


def cubic(x):
    return OUTSIDE([[x]])[0]


def test_inner_loops_stay_compiled_around_an_outside_call():
    def f(u, n):
        total, history = 0, []
        for step in range(n):
            relax(u)
            u[0] = cubic(u[1])
            if step % 7 == 0:
                continue
            total += u.sum()
            history.append(u[3])
        return total * 2, history, step

    assert "compiled loop" in stepped(f, (real(30), 40), (real(50), 25), (real(30), 200), traces=3)


def test_exits_and_else():
    def f(u, n, limit):
        for step in range(n):
            relax(u)
            if cubic(step / 100) > limit:
                break
            if step > 120:
                return "long", u * 2
        else:
            return "ran out", u + 1
        return "broke", step

    stepped(f, *[(real(9), *each) for each in ((50, 9.0), (50, 0.5), (200, 9.0), (20, 0.3))], traces=12)


def test_a_while_loop():
    def f(u):
        turns = 0
        while cubic(abs(u).max()) > 0.1:
            u = u * 0.9
            turns += 1
        else:
            u = -u
        return u, turns

    stepped(f, (real(5) / 2,), (real(5) / 4,), (real(7) / 3,), traces=4)


def test_an_error_leaves_what_python_would():
    class Run:
        def go(self, inbox):
            self.total, turns = 0, 0
            try:
                while True:
                    self.total += inbox.get_nowait() * np.ones(3).sum()
                    turns += 1
            except queue.Empty:
                return turns

    go = tb.jit(Run.go)
    for n in 5, 40, 0:
        inbox, run = queue.Queue(), Run()
        for k in range(n):
            inbox.put(k)
        assert go(run, inbox) == n and run.total == 3 * n * (n - 1) / 2


def test_a_long_list_of_objects():
    def f(items, u):
        for name, weight in items:
            if name != "skip":
                u = u * 0.99 + weight
        return np.cumsum(u)

    items = [("skip" if k % 5 else "take", k / 7) for k in range(5000)]
    stepped(f, (items, real(4)), (items[:-9], real(6)), traces=4)


def test_a_stream_of_the_users_sees_the_state_of_each_turn():
    class Screen(io.StringIO):
        def write(self, text):
            seen.add(state["step"])

    @tb.jit
    def f(state, screen):
        for step in range(1000):
            state["step"] += 1
            if step % 400 == 0:
                print(step, file=screen)

    for _ in range(2):
        seen, state = set(), {"step": 0}
        f(state, Screen())
        assert seen == {1, 401, 801}


def test_the_error_state_reaches_the_turns():
    @tb.jit
    def f(u, n):
        for step in range(n):
            relax(u)
            u /= cubic(1) * (step < 20)

    f(real(9), 10)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        f(real(9), 30)


def test_a_traceback_names_the_users_line():
    @tb.jit
    def f(u, n):
        for step in range(n):
            u[step] = cubic(step)

    with pytest.raises(IndexError) as caught:
        f(np.zeros(150), 200)
    assert "u[step] = cubic(step)" in str(caught.traceback[-1].statement) and caught.traceback[-1].name == "f"


def through_tqdm(tqdm, x, n, bars):
    for i in tqdm.tqdm(range(n), file=bars):
        x[i % 5] += i
        relax(np.zeros(2000))


def through_trange(tqdm, x, n, bars):
    for i in tqdm.trange(n, file=bars):
        x[i % 5] += i
        relax(np.zeros(2000))


def through_a_named_bar(tqdm, x, n, bars):
    bar = tqdm.tqdm(range(n), file=bars)
    for i in bar:
        x[i % 5] += i
        relax(np.zeros(2000))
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
    assert jitted.stats().traces <= 2 + (function is through_a_named_bar), jitted.explain()


def test_a_loop_that_keeps_needing_new_traces_is_stepped():
    def f(x):
        seen = {}
        for i in range(len(x)):
            seen[i] = x[i] * 2
        return np.cumsum(x) + seen[3]

    stepped(f, *[(real(n),) for n in range(200, 240)], traces=16)


def test_a_list_of_settings_around_a_compiled_loop():
    def f(u):
        ends = []
        for edge in [0.5, 1.0, 1.5, 2.0] * 10:
            u[0] = edge
            relax(u)
            ends.append(u[-2])
        return ends

    assert "compiled loop" in stepped(f, (real(300),), (real(200),), traces=2)


def test_a_view_that_a_variable_does_not_hold_after_all():
    def f(a, n):
        row = None
        for candidate in a:
            if candidate[0] > 99:
                row = candidate
        for step in range(n):
            a[0, 0] += cubic(step / n) + (row is None)
        return row

    stepped(f, (real(200, 2), 20), (real(100, 2), 30), traces=4)


def test_a_loop_in_a_handler_can_raise_again():
    @tb.jit
    def f(n):
        try:
            raise KeyError("first")
        except KeyError:
            for step in range(n):
                if cubic(step / 100) > 0.9:
                    raise

    for _ in range(3):
        with warnings.catch_warnings(action="ignore"), pytest.raises(KeyError, match="first"):
            f(150)
