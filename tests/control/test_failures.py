"""An error, an int that outgrows 64 bits or Ctrl-C in a compiled loop leaves what plain Python would."""

import math
import signal
import time
import warnings

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, real

both_ways = pytest.mark.parametrize("strict", [False, True])


@both_ways
def test_ints_outgrow_64_bits(rolls, strict):
    def fibonacci(n, digits):
        a, b = 0, 1
        for i in range(n):
            a, b = b, a + b
            digits[i] = a % 10
        return a

    def factorial(n):
        product = 1
        for i in range(2, n + 1):
            product *= i
        return product, product >> 3, -product // 7

    rolls(fibonacci, *[(n, np.zeros(300)) for n in (50, 300, 60, 92, 93)], fallbacks=3, strict=strict)
    rolls(factorial, (10,), (12,), (25,), (20,), (21,), fallbacks=2, strict=strict)


@both_ways
def test_shifts_and_powers_outgrow_64_bits(rolls, strict):
    def f(n):
        total = 0
        for i in range(n):
            total += (1 << i) + 3**i - abs(-i)
        return total

    rolls(f, (20,), (30,), (70,), (39,), traces=2, fallbacks=1, strict=strict)


def divides(x, out):
    for i in range(len(x)):
        out[i] = 1
        out[i] += 10 // int(x[i]) + 1.0 / float(x[i])


def indexes(x, out):
    for i in range(len(x)):
        out[i] = 1
        out[i] += x[int(1000 * (x[i] == 0))]


def raises(x, out):
    for i, value in enumerate(x):
        out[i] = 1
        if value == 0:
            raise ValueError(f"nothing at {i}, after {out.sum():.0f}")
        out[i] += value


def asserts(x, out):
    for i, value in enumerate(x):
        print(i) if i % 50 == 0 else None
        out[i] = value
        if not value:
            raise AssertionError


def leaves_the_domain(x, out):
    for i in range(len(x)):
        out[i] = math.log(x[i])


def catches_inside(x, out):
    for i in range(len(x)):
        try:
            out[i] = 1 / float(x[i])
        except ZeroDivisionError:
            out[i] = -1


def catches_outside(x, out):
    done = 0
    try:
        for i in range(len(x)):
            out[i] = 1 / float(x[i])
            done += 1
    except ZeroDivisionError:
        return "stopped", done
    finally:
        out[-1] = 9
    return "done", done


@both_ways
@pytest.mark.parametrize(
    "function", [divides, indexes, raises, asserts, leaves_the_domain, catches_inside, catches_outside]
)
def test_an_error_on_the_way(rolls, function, strict):
    def call(zero):
        x = np.arange(1.0, 201)
        x[zero] = 0
        return x, np.zeros(200)

    rolls(function, call([]), call([120]), call([]), call([0]), call([]), fallbacks=2, strict=strict)


def test_an_error_in_the_first_call(rolls):
    x = np.arange(200.0)[::-1].copy()
    rolls(raises, (x, np.zeros(200)), (x + 1, np.zeros(200)), traces=2)


def test_an_error_leaves_an_objects_attributes_and_lists(rolls):
    class Run:
        def __init__(self):
            self.u, self.steps, self.sums = real(10), 0, []

        def go(self, limit):
            for _ in range(1000):
                self.u = self.u * 1.01
                self.steps += 1
                self.sums.append(self.u.sum())
                if np.abs(self.u).max() > limit:
                    raise OverflowError(self.steps)

    rolls(Run.go, (Run(), 1e9), (Run(), 50.0), (Run(), 1e8))


@pytest.fixture
def ctrl_c():
    """Presses it once the function has run for a while."""
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda: signal.setitimer(signal.ITIMER_REAL, 0.1)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


def spins(state, n):
    x = 0.3
    for _ in range(n):
        x = 3.9 * x * (1 - x)
    return x


def counts(state, n):
    while state[0] < n:
        state[0] += 1


def steps(state, n):
    u = np.ones(100_000)
    for _ in range(n):
        u[1:] = np.sqrt(u[:-1] + 1)
    return u


@pytest.mark.parametrize("function", [spins, counts, steps])
def test_ctrl_c_stops_a_loop_that_would_take_for_ever(ctrl_c, function):
    jitted, state = tb.jit(function), np.zeros(1)
    jitted(state, 200)
    ctrl_c()
    with pytest.raises(KeyboardInterrupt):
        jitted(state, 10**15)
    assert state[0] > 200 or function is not counts
    jitted(state, 300)
    assert jitted.stats().traces == 1


def test_ctrl_c_can_be_caught_around_the_loop(ctrl_c):
    @tb.jit
    def f(counter, n):
        done = 0
        try:
            for _ in range(n):
                counter[0] += 1
                done += 1
        except KeyboardInterrupt:
            return "stopped", done
        return "done", done

    assert f(np.zeros(1), 200) == ("done", 200)
    ctrl_c()
    word, done = f(counter := np.zeros(1), 10**15)
    assert word == "stopped" and done > 0 and counter[0] - done in (0, 1)


def test_sleeping_in_a_loop_can_be_interrupted(ctrl_c):
    @tb.jit
    def f(counter, pause):
        for _ in range(200):
            counter[0] += 1
            time.sleep(pause)

    f(np.zeros(1), 0.0)
    ctrl_c()
    with pytest.raises(KeyboardInterrupt):
        f(counter := np.zeros(1), 1000.0)
    assert counter[0] == 1


@pytest.mark.parametrize("far", [2**63 - 1, -(2**63), 2**62])
def test_an_index_does_not_wrap_around_64_bits(rolls, far):
    def f(x, places):
        total = 0.0
        for i in range(len(places)):
            k = int(places[i])
            total += x[k + 1] if i % 3 else x[k - 1] if i % 2 else x[4 * k]
        return total

    calls = [(real(9), np.where(np.arange(200) == at, far, 1)) for at in (-1, 100, 102, 105)]
    jitted = rolls(f, calls[0])
    for call in calls[1:]:
        with pytest.raises((IndexError, OverflowError)):
            jitted(*call)


def test_a_variable_with_no_value_raises_where_it_is_read(rolls):
    def f(x):
        for value in x:
            if value > 2:
                hit = value
        x[0] = 5
        try:
            found = hit
        except NameError as error:
            return str(error)
        x[1] = 7
        return found

    rolls(f, (real(200),), (-np.ones(200),), (real(300),), traces=2)


def test_a_variable_with_no_value_raises_in_a_later_turn(rolls):
    def f(x):
        for i, value in enumerate(x):
            x[i] = 0
            if value > 0:
                last = value
            x[i] = last

    rolls(f, (abs(real(200)),), (-np.ones(200),), (abs(real(200)),))


def test_ints_beyond_53_bits_are_compared_and_divided_exactly(rolls):
    def f(start, n):
        return sum(start + i == float(start + i) for i in range(n)), [(start + i) / 3 for i in range(n)]

    jitted = rolls(f, (5, 200), (7, 200))
    with warnings.catch_warnings(action="ignore"):
        assert jitted(2**53, 200) == f(2**53, 200)


def test_a_short_array_is_indexed_past_its_end_only_in_an_arm(rolls):
    def f(y, x):
        for value in x:
            y = y * 0.5 + 1
            if value > 5:
                y[5] = y[4]
            if len(y) > 3 and value > 0:
                y[3] += y[:4].sum()
        return y

    rolls(f, (real(2), real(200)), (real(9), real(200) * 4), (real(3), real(200)), traces=2)


def test_python_takes_over_in_a_loop_that_stores_into_a_list(rolls):
    def f(x, n):
        table, power = [0.0] * n, 1
        for i in range(n):
            x[i] = 0
            power *= 3
            table[i] = x[i - 1]
        return table, power

    rolls(f, (real(200), 20), (real(200), 25), (real(200), 150), fallbacks=1)


def test_a_replay_sees_what_python_looked_at_inside_a_branch():
    def f(x, key, mode):
        if x[0] > 0:
            x = x * {1.0: 2, 3.0: 4}[float(key[0])]
        time.time()
        return x + 1 if len(mode) > 1 else x - 1

    jitted = tb.jit(f)
    for mode in np.ones(1), np.ones(2), np.ones(1):
        assert_same(jitted(np.ones(3), np.ones(1), mode), f(np.ones(3), np.ones(1), mode))
