"""Each way of writing a loop or a branch compiles, with one trace for all lengths and paths."""

import numpy as np
import pytest

import tensorbackend as tb
from agreement import real
from control.statements import ON_MATRICES, ON_VECTORS

VECTORS = [(real(n, seed=n),) for n in (120, 37, 250)]
MATRICES = [(real(n, m, seed=n),) for n, m in ((20, 15), (7, 30), (12, 12))]


@pytest.mark.parametrize("function", ON_VECTORS, ids=lambda f: f.__name__)
def test_on_vectors(rolls, function):
    rolls(function, *VECTORS)


@pytest.mark.parametrize("function", ON_MATRICES, ids=lambda f: f.__name__)
def test_on_matrices(rolls, function):
    rolls(function, *MATRICES)


class Wave:
    def __init__(self, n):
        self.u, self.before, self.time, self.energies = real(n), real(n), 0, []

    def step(self, dt):
        after = 2 * self.u - self.before + dt * (np.roll(self.u, 1) - 2 * self.u + np.roll(self.u, -1))
        self.before, self.u = self.u, after
        self.time += dt

    def run(self, steps, dt):
        for _ in range(steps):
            self.step(dt)
            self.energies.append(np.sum(self.u**2))


def test_a_method_steps_its_object(rolls):
    rolls(Wave.run, (Wave(50), 200, 0.1), (Wave(31), 7, 0.2), (Wave(50), 0, 0.1))


def test_no_turns_leave_everything_as_it_was(rolls):
    def f(x, n):
        total = 0
        for i in range(n):
            total, x = total + x[0], x + i
        return total, x

    rolls(f, *[(real(5), n) for n in (200, 0, 1, -3)])


def test_a_variable_that_no_turn_has_assigned_is_unbound(rolls):
    def f(x, n):
        for i in range(n):
            last = x[i]
        return last

    jitted = rolls(f, (real(200), 200), (real(200), 3))
    with pytest.raises(UnboundLocalError):
        jitted(real(200), 0)


def test_a_program_gives_a_sum_that_no_turn_added_to():
    def f(x):
        total = 0
        for value in x:
            if value > 0:
                total += value
        return total

    run = tb.compile(tb.trace(f, tb.Spec("float64", ["n"])))
    assert run(-np.ones(9)) == 0 and run(np.ones(9)) == 9


def test_the_dtype_of_a_stacked_list_follows_what_was_put_in_it(rolls):
    def f(x):
        return np.array([value if value > 0 else 0 for value in x])

    rolls(f, (real(200),), (-np.ones(200),), (real(0),), traces=3)


def test_the_body_of_a_scan_may_branch_on_its_carry():
    def f(xs):
        return tb.scan(lambda total, x: ((total + x if x > 0 else total),) * 2, 0.0, xs)[1]

    for function in f, tb.jit(f, strict=True):
        assert list(function(np.array([-1.0, 2, -3, 4]))) == [0, 2, 2, 6]


def test_steps_of_any_size(rolls):
    def f(x, start, stop, step):
        for i in range(start, stop, step):
            x[i] += 1
        for i in reversed(range(start, stop, step)):
            x[i + 1] *= 2

    calls = (0, 299, 2), (-7, 299, 7), (5, 300, 1), (0, 900, 11), (298, -50, -3), (9, -400, -2)
    rolls(f, *[(real(300), *each) for each in calls], traces=6)
