"""Views and writes mean what they mean in NumPy."""

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, check, real


def random_key(rng, shape):
    def item(n):
        kind = rng.integers(6)
        if kind == 0 and n:
            return int(rng.integers(-n, n))
        if kind == 1:
            return slice(None)
        ends = [None if rng.random() < 0.4 else int(rng.integers(-n - 2, n + 3)) for _ in range(2)]
        return slice(*ends, [None, 1, 2, -1, -2, 3][rng.integers(6)])

    key = [item(n) for n in shape[: rng.integers(len(shape) + 1)]]
    if rng.random() < 0.2:
        key.insert(rng.integers(len(key) + 1), None)
    return (*key, ...)


def random_step(rng, arrays):
    """A function that adds an array to the list, or writes to one."""
    i, j = rng.integers(len(arrays), size=2)
    x, key = arrays[i], random_key(rng, arrays[i].shape)
    axes, axis = tuple(rng.permutation(x.ndim).tolist()), int(rng.integers(max(x.ndim, 1)))
    picks = rng.integers(-x.shape[axis], x.shape[axis], 3).tolist() if x.size and x.ndim else []
    fancy = (*[slice(None)] * axis, picks)

    def assign(a):
        a[i][key] = a[j].sum() % 7

    def shift(a):
        a[i][1:] += a[i][:-1]

    def scale(a):
        a[i] *= 2

    def scatter(a):
        a[i][fancy] = a[i][fancy] + 1

    def masked(a):
        a[i][a[i] > 20] -= 3

    steps = [
        *[lambda a: a.append(a[i][key])] * 3,
        lambda a: a.append(a[i].transpose(axes)),
        lambda a: a.append(a[i].reshape(-1)),
        lambda a: a.append(a[i].ravel()),
        *[assign, scale, masked],
    ]
    if x.ndim and x.size:
        steps += [shift, scatter, lambda a: a.append(a[i] + 1), lambda a: a.append(a[i][fancy])]
        steps += [lambda a: a.append(a[i].reshape(a[i].shape[0], -1)), lambda a: a.append(a[i] + a[i].T.T[:1])]
    return steps[rng.integers(len(steps))]


def arguments(extra):
    base = np.arange((4 + extra) * 5 * (6 + extra), dtype=float).reshape(4 + extra, 5, -1)
    return base.copy(), base.copy()[:, 1, ::2].T


def sharing(arrays):
    return [[np.shares_memory(a, b) for a in arrays] for b in arrays]


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_of_views_and_writes_agree_with_numpy(seed):
    rng, arrays, steps = np.random.default_rng(seed), list(arguments(0)), []
    for _ in range(10):
        steps.append(random_step(rng, arrays))
        steps[-1](arrays)

    def function(*given):
        arrays = list(given)
        for step in steps:
            step(arrays)
        return arrays

    compiled = tb.jit(function, strict=True)
    for extra in (0, 3):
        ours, theirs = arguments(extra), arguments(extra)
        try:
            want = function(*theirs)
        except (IndexError, ValueError) as error:
            with pytest.raises(type(error)):
                compiled(*ours)
            continue
        got = compiled(*ours)
        assert_same((got, ours), (want, theirs))
        assert sharing(got) == sharing(want)


ROWS, COLUMNS, MASK = np.array([[0, 2], [-1, 1]]), np.array([1, -2]), np.array([True, False, True])
KEYS = [
    *[ROWS, (ROWS, COLUMNS), (slice(None), COLUMNS), (ROWS, slice(1, 3), COLUMNS), (1, slice(None), COLUMNS)],
    *[(..., COLUMNS), (None, ROWS, None, COLUMNS), (slice(None), COLUMNS, ..., COLUMNS), (slice(None), 0, COLUMNS)],
    *[MASK, (MASK, COLUMNS), real(3, 4) > 0, (slice(None), real(4, 5) > 0), True, False, [], [[0], [1]]],
    *[np.int64(1), (np.int8(1), 2, np.array(3)), np.array(2), np.array([], int), (np.uint8([1]), ...)],
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_every_kind_of_key_reads_and_writes_as_in_numpy(key):
    def function(x, key):
        picked = x[key] * 1
        x[key] = -picked
        x[key] *= 2
        return picked

    check(function, (real(3, 4, 5), key))


def test_a_result_that_is_or_views_an_argument_still_does():
    x = real(4, 3)
    same, row = tb.jit(lambda x, i: (x, x[i].T), strict=True)(x, np.int64(2))
    assert same is x
    row[:] = 0
    assert not x[2].any()


OVERLAPS = {
    "apart": lambda base: (base[:6], base[6:]),
    "same": lambda base: (base[:6], base[:6]),
    "shifted": lambda base: (base[:6], base[2:8]),
    "reversed": lambda base: (base[:6], base[7:1:-1]),
    "interleaved": lambda base: (base[::2], base[1::2]),
    "strided": lambda base: (base[::2], base[3:9]),
}


def test_arguments_that_overlap_are_noticed_on_every_call():
    def function(a, b):
        a += 10
        return a * b, b[1:]

    compiled = tb.jit(function, strict=True)
    for split in [*OVERLAPS.values()] * 2:
        ours, theirs = np.arange(12.0), np.arange(12.0)
        got = compiled(*split(ours))
        assert_same((got, ours), (function(*split(theirs)), theirs))
        assert np.shares_memory(got[1], ours)


def test_complex_parts_are_views():
    def function(z):
        z.imag[1:] = z.real[:-1]
        z.real *= 2
        return z.imag

    check(function, (real(4) + 1j,))


PICKED = {
    "rows": lambda x, i: x[i[0]],
    "a mask": lambda x, i: x[x[:, 0, 0] >= 0],
    "elements": lambda x, i: x[i, i, 0],
    "along an axis": lambda x, i: np.take_along_axis(x[0], i, 0),
}


@pytest.mark.parametrize("case", PICKED)
def test_picked_elements_lie_in_numpys_order(case):
    def in_memory(x, i):
        return PICKED[case](x, i).ravel("K")

    check(in_memory, (np.arange(24.0).reshape(2, 3, 4).T, np.array([[0, 1, 2], [2, 2, 0]]).T))
