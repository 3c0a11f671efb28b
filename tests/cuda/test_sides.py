"""Each value lives where plain CuPy code would put it."""

from functools import partial

import cupy
import numpy as np
import pytest

import tensorbackend as tb
from cuda.both_ways import arguments, both_ways


def writes_both(x, h):
    x[1:] += cupy.asarray(h)[:-1]
    h[0] = float(x.sum())
    h[1] = x[2]


def writes_before_a_check(x, batch):
    x[0] = 5
    return np.linalg.inv((x.get()[:4] * np.eye(4)) + batch[:, :4])


def keeps_the_old(x):
    old = x.get()
    x *= 2
    return old, x.get()


def sets(x, h):
    x.set(h * 2)


def shares_a_sum(x):
    total = x.sum()
    other = total
    total += 1
    return other


def swaps_views(x):
    first = x[0]
    x[0] = x[1]
    x[1] = first
    return first


def scatters(x, index, picks, h):
    x[index[:2]] = 0
    x[picks[:2]] = h[:2]


def asks(x, h):
    made = np.ones(2), cupy.ones(2), x.get(), cupy.asarray(h), x.sum(), h.sum()
    return [(isinstance(each, cupy.ndarray), cupy.get_array_module(each).__name__) for each in made]


def in_batches(batch, w):
    return sum((cupy.asarray(batch[i]) @ w) ** 2 for i in range(4))


PROGRAMS = {
    "made on the device": lambda n: cupy.arange(n) * 2.0,
    "made on the host": lambda x, n: (np.arange(n), x * 2),
    "made like another": lambda x, h: (np.zeros_like(x), cupy.ones_like(h), np.ones_like(h), np.r_[h, 1.0]),
    "made from numbers": lambda a: (cupy.sqrt(a), np.sqrt(a), a * 2, cupy.array([1, a]), cupy.sin(2.0)),
    "uploaded": lambda h: cupy.asarray(h) * 2,
    "uploaded for a product": lambda batch, w: cupy.asarray(batch) @ w,
    "uploaded transposed": lambda batch: cupy.asarray(batch.T, dtype="float32"),
    "uploaded beside an argument": lambda x, h: x * cupy.asarray(h),
    "downloaded": lambda w: (cupy.asnumpy(w), w.T.get(), cupy.asnumpy([1, 2])),
    "there and back": lambda x, h: cupy.asarray(np.sort((x * 2).get()) + h) + x,
    "indices on the host": lambda x, picks: (x[picks], x[picks[0]]),
    "a mask on the host": lambda x, h: x[h > 0],
    "a size from the device": lambda x, h: h[: len(x[x > 0])] * 2,
    "a scalar of the host's": lambda x, h: x * h[0] + h.sum(),
    "a number from the device": lambda x, h: (h * float(x.sum()), np.sqrt(abs(x[0].item())), np.full(2, float(x[1]))),
    "numbers that are checked": lambda x, a: x * (1 / a),
    "indices wrap": lambda x, index: (x[index], x[index[0]], x.take(index), x[[9, -9]]),
    **{f.__name__: f for f in (writes_both, writes_before_a_check, keeps_the_old, sets, shares_a_sum, swaps_views)},
    **{f.__name__: f for f in (scatters, asks, in_batches)},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_the_same_with_no_more_traffic(gpu, name):
    jitted, ours, plain = both_ways(gpu, PROGRAMS[name], partial(tb.jit, strict=True))
    assert jitted.stats().traces == 1, jitted.explain()
    assert ours <= plain


REFUSED = {
    "operator": lambda x, h: x * h,
    "reflected": lambda x, h: h + x,
    "made on the host": lambda x: x + np.arange(6),
    "made before any device": lambda n: np.arange(n) * cupy.arange(n),
    "function": lambda h: cupy.sin(h),
    "conversion": lambda x: np.asarray(x),
    "index": lambda h, index: h[index],
    "assignment": lambda x, h: h.__setitem__(slice(None), x),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_what_cupy_refuses_is_an_error(gpu, name, strict):
    function = REFUSED[name]
    for each in function, tb.jit(function, strict=strict):
        with pytest.raises(TypeError):
            each(*arguments(function, 0))
