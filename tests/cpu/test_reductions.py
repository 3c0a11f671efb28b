"""Accuracy, special values and reproducibility of reductions."""

import math

import numpy as np
import pytest

from cpu.arrays import fenced, random
from sketch import Sketch
from tensorbackend.kernels.form import FLOATS, SCALAR_TYPES
from tensorbackend_numpy.engine import NumpyEngine


def reduced(engine, x, combine, axis):
    kept = "ji"[axis]
    out = fenced((x.shape[1 - axis],), x.dtype)
    sketch = Sketch(kept, i=x.shape[0], j=x.shape[1])
    with sketch.loop("ij"[axis]):
        total = sketch.reduce(combine, sketch.load(x, "ij"))
    sketch.store(out, kept, total)
    sketch.run(engine)
    return out


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", FLOATS)
def test_long_sums_lose_next_to_nothing(engine, dtype, axis):
    x = np.random.default_rng(0).uniform(0.1, 0.2, (40, 30_001)).astype(dtype)
    exact = np.array([math.fsum(row) for row in x.tolist()])
    total = reduced(engine, x if axis else x.T.copy(), "sum", axis)
    assert np.max(np.abs(total - exact) / np.spacing(exact.astype(dtype))) <= 1


@pytest.mark.parametrize("rows", [3, 50_000])
@pytest.mark.parametrize("length", [3, 7])
def test_short_sums_have_numpys_bits(engine, rows, length):
    x = np.random.default_rng(0).standard_normal((rows, length))
    x[0] = -0.0
    assert reduced(engine, x, "sum", 1).tobytes() == x.sum(1).tobytes()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("combine", ["sum", "max", "min"])
@np.errstate(all="ignore")
def test_special_values_spread_from_any_position(engine, combine, axis):
    n = 301
    for special in ([np.nan], [np.inf], [-np.inf], [np.inf, -np.inf], [1e308, 1e308]):
        x = np.ones((n, n))
        for shift, value in enumerate(special):
            x[np.arange(n), (np.arange(n) + 150 * shift) % n] = value
        np.testing.assert_array_equal(reduced(engine, x, combine, axis), getattr(x, combine)(axis))


@pytest.mark.parametrize("dtype", SCALAR_TYPES)
def test_every_type_reduces_in_parts_and_over_nothing(engine, dtype):
    combines = (
        ["max", "min"]
        if dtype == "bool"
        else ["sum", "max", "min"]
        if dtype in FLOATS
        else ["sum", "prod", "max", "min"]
    )
    least, most = (
        (False, True)
        if dtype == "bool"
        else (-np.inf, np.inf)
        if dtype in FLOATS
        else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    initials = {"sum": 0, "prod": 1, "max": least, "min": most}
    whole, kernels = random((300_001,), dtype), []
    whole[whole % 2 == 0] = 1
    for x in (whole, whole[:37], whole[:0]):
        outs = {combine: fenced((), dtype) for combine in combines}
        sketch = Sketch("", i=len(x))
        with sketch.loop("i"):
            value = sketch.load(x, "i")
            totals = {combine: sketch.reduce(combine, value) for combine in combines}
        for combine, total in totals.items():
            sketch.store(outs[combine], "", total)
        kernels.append(sketch.launch())
        sketch.run(engine)
        for combine, out in outs.items():
            assert out == np.asarray(getattr(x, combine)(initial=initials[combine])).astype(dtype), combine


@pytest.mark.parametrize(("shape", "axis"), [((2, 400_003), 1), ((5_003, 131), 0), ((300, 2_001), 1)])
def test_bits_do_not_depend_on_threads(shape, axis):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape) * 10.0 ** rng.integers(-8, 8, shape)
    assert len({reduced(NumpyEngine(threads), x, "sum", axis).tobytes() for threads in (1, 2, 3)}) == 1
