"""Batches, and the plain loop that `vmap` is compared with."""

import numpy as np
import optree
from numpy.testing import assert_allclose

RNG = np.random.default_rng(0)
X, Y, W, CUBE = (RNG.standard_normal(shape) for shape in [(5, 3), (5, 3), (3, 3), (5, 3, 3)])
PLACES = np.array([2, 0, -1, 1, 1])


def looped(f, in_axes=0):
    def loop(*args):
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(args)
        size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
        rows = [
            [x if a is None else np.moveaxis(x, a, 0)[i] for x, a in zip(args, axes, strict=True)] for i in range(size)
        ]
        return optree.tree_map(lambda *each: np.stack(each), *[f(*row) for row in rows])

    return loop


def assert_alike(got, wanted):
    assert optree.tree_structure(got) == optree.tree_structure(wanted)
    for x, y in zip(optree.tree_leaves(got), optree.tree_leaves(wanted), strict=True):
        assert type(x) is type(y)
        assert_allclose(x, y, rtol=1e-10, atol=1e-12, strict=True)


def marks(x, i):
    x[i] = 7
    return x[i - 1]
