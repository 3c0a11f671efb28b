"""Kernels that choose between pieces, wherever the pieces meet within the vectors and the tiles."""

import numpy as np
import pytest

import tensorbackend as tb
from processors import RUNNABLE, BackendFor


def pieces(x, y, shift):
    joined = np.concatenate([x[..., shift:], y[..., :shift]], axis=-1)
    padded = np.pad(x[..., 1:-2], [(0, 0)] * (x.ndim - 1) + [(1, 2)], constant_values=7)
    return joined + 2 * np.roll(y, 1, axis=-1) + 3 * np.roll(x, -1, axis=0) + padded


@pytest.mark.parametrize("dtype", ["int8", "float32", "complex128"])
@pytest.mark.parametrize("processor", RUNNABLE)
def test_pieces_meet_anywhere(processor, dtype):
    jitted, rng = tb.jit(pieces, backend=BackendFor(RUNNABLE[processor]), strict=True), np.random.default_rng(0)
    for shape in (5,), (64,), (65,), (333,), (300_001,), (3, 129), (700, 450):
        x, y = rng.integers(0, 9, (2, *shape)).astype(dtype)
        for shift in {0, 1, 4, 15, 16, 17, 63, 64, 65, 128, shape[-1] // 2, shape[-1] - 1, shape[-1]}:
            np.testing.assert_array_equal(jitted(x, y, shift), pieces(x, y, shift), strict=True)
