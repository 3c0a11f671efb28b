"""What a reverse pass keeps, counted in grids."""

import numpy as np
import pytest

import tensorbackend as tb
from allocations import with_peak
from slopes import assert_close


def scanned(u, turns, checkpoint):
    return tb.scan(checkpoint(lambda u, _: (np.sin(u), None)), u, length=turns)[0]


def nested(u, turns, checkpoint):
    return tb.scan(checkpoint(lambda u, _: (scanned(u, 20, lambda f: f), None)), u, length=turns // 20)[0]


def unrolled(u, turns, checkpoint):
    @checkpoint
    def chunk(u):
        for _ in range(20):
            u = np.sin(u)
        return u

    for _ in range(turns // 20):
        u = chunk(u)
    return u


@pytest.mark.parametrize("loop", [scanned, nested, unrolled])
def test_checkpoints_keep_about_the_square_root_of_the_turns(wrap, loop):
    u = np.linspace(0, 1, 2**15)
    gradient = wrap(tb.grad(lambda u: np.sum(loop(u, 400, tb.checkpoint))))
    with tb.Context() as context:
        gradient(u)
        context.clear()
        got, peak = with_peak(gradient, u)
    assert 20 < peak / u.nbytes < 120
    want = np.ones_like(u)
    for _ in range(400):
        want, u = want * np.cos(u), np.sin(u)
    assert_close(got, want, 1e-10)
