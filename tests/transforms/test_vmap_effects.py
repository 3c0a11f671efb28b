"""Under `vmap`, effects happen as in the loop: once for each example, and in order."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorbackend as tb
from transforms.batches import PLACES, X, Y, assert_alike, looped, marks


def effectful(log, total, rng):
    count = 0

    def f(x):
        nonlocal count
        count += 1
        total[:] += x
        log.append(float(x[0]))
        return total * count + rng.normal(size=3)

    return f


def weighted(f, x):
    return np.sum(f(tb.stop_gradient(x)) * x)


EFFECTS = {
    "all at once": effectful,
    "draw": lambda log, total, rng: lambda x: (x + rng.normal(), rng.integers(9)),
    "print": lambda log, total, rng: lambda x: (print(x[0]), x * 2)[1],
    "append": lambda log, total, rng: lambda x: (log.append(x[0]), x)[1],
    "shared array": lambda log, total, rng: lambda x: np.add(total, x, out=total) * 1,
    "in a gradient": lambda *state: tb.grad(partial(weighted, effectful(*state))),
}


@pytest.mark.parametrize("way", [lambda f: f, tb.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("name", EFFECTS)
def test_effects_happen_as_in_the_loop(way, name, capsys):
    seen = []
    for transform in looped, lambda f: way(tb.vmap(f)):
        log, total, rng = [], np.zeros(3), np.random.default_rng(1)
        mapped = transform(EFFECTS[name](log, total, rng))
        seen.append(((mapped(X), mapped(Y[:4]), log, total, rng.random()), capsys.readouterr().out))
    assert_alike(seen[1][0], seen[0][0])
    assert seen[1][1] == seen[0][1]


def test_a_loop_that_draws_is_compiled_once():
    rng = np.random.default_rng(0)
    mapped = tb.jit(tb.vmap(lambda x: x + rng.normal(size=3)), strict=True)
    got = [mapped(np.zeros((size, 3))) for size in (300, 200)]
    assert_array_equal(np.vstack(got), np.random.default_rng(0).normal(size=(500, 3)))
    assert mapped.stats().traces == 1
    assert "vmap runs as a loop" in mapped.explain()


def test_state_is_seen_inside_a_wrapper_that_the_function_makes():
    def f(x):
        count = 0

        def counted(row):
            nonlocal count
            count += 1
            return np.sum(row) * count

        return tb.vmap(tb.grad(counted))(x)

    assert_array_equal(tb.jit(f)(X)[:, 0], [1, 2, 3, 4, 5])


@pytest.mark.parametrize("way", [lambda f: f, tb.jit], ids=["plain", "jit"])
def test_a_write_is_seen_by_later_examples_under_another_name(way):
    def f(row, whole):
        row += whole.sum()
        return row[0]

    ours, theirs = X.copy(), X.copy()
    assert_alike(way(lambda x: tb.vmap(f, (0, None))(x, x))(ours), looped(f, (0, None))(theirs, theirs))
    assert_allclose(ours, theirs)


@pytest.mark.parametrize("way", [lambda f: f, tb.jit], ids=["plain", "jit"])
def test_an_error_leaves_what_the_loop_leaves(way):
    rng = np.random.default_rng(0)

    def noisy(x, i):
        x[0] = rng.random()
        return x[i]

    for f in marks, noisy:
        x, mapped = np.zeros((5, 3)), way(tb.vmap(f))
        mapped(x.copy(), PLACES)
        with pytest.raises(IndexError, match="index 3 is out of bounds"):
            mapped(x, np.array([1, 1, 3, 1, 1]))
        assert list(x.any(axis=1)) == [True, True, f is noisy, False, False]
    assert rng.random() == np.random.default_rng(0).random(9)[-1]


def test_rows_that_overlap_are_written_in_turn():
    def bump(row):
        row += 1
        return row.sum()

    for mapped in tb.vmap(bump), tb.jit(tb.vmap(bump)):
        a = np.arange(4.0)
        assert mapped(np.lib.stride_tricks.sliding_window_view(a, 2, writeable=True)).tolist() == [3, 6, 8]
        assert a.tolist() == [1, 3, 4, 4]
