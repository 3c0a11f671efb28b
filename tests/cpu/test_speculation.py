"""Products in which zero wins are computed quickly, and again where that gave NaN. No bit may show it."""

import functools
import operator

import numpy as np
import pytest

from cpu.arrays import fenced
from sketch import Sketch
from tensorbackend.ops.elementwise import ChainMultiply
from tensorbackend_numpy.kernels import general_source
from tensorbackend_numpy.native.machine import host

LENGTH = 397


def samples(dtype, rng, shape=(LENGTH,)):
    """Special values are rare enough that some vectors have none."""
    special = [0.0, 0.0, -0.0, np.inf, -np.inf, np.nan, -np.finfo(dtype).tiny, np.finfo(dtype).max]
    array = fenced(shape, dtype)
    array[...] = np.where(rng.random(shape) < np.linspace(0, 0.8, shape[-1]) ** 3, rng.choice(special, shape), 1)
    array *= rng.uniform(-1, 1, shape).astype(dtype)
    return array


def on_arrays(x, y):
    return np.where((x == 0) | (y == 0), x.dtype.type(0), x * y)


def sketched(rows, **extents):
    """Like the compiler, it defines each constant once."""
    sketch = Sketch(rows, **extents)
    define, constant = sketch.let, functools.cache(sketch.let)
    sketch.let = lambda dtype, op, *rest: (constant if op == "const" else define)(dtype, op, *rest)
    return sketch


def assert_same_bits(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)
    assert np.array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize(("seed", "dtype"), [(0, "float32"), (1, "float64"), (2, "float64")])
@np.errstate(all="ignore")
def test_a_chain_of_products_has_the_bits_that_it_would_have_as_written(engine, seed, dtype):
    rng, sketch = np.random.default_rng(seed), sketched("i", i=LENGTH)
    arrays = [samples(dtype, rng) for _ in range(4)]
    values = [(sketch.load(array, "i"), array.copy()) for array in arrays]
    steps = [(ChainMultiply().on_real, on_arrays)] * 8 + [(op, op) for op in (operator.add, operator.truediv)]
    # A choice drops a NaN, so what it chooses from must be settled by then.
    choice = lambda x, y: (x < y).select(x, y), lambda x, y: np.where(x < y, x, y)
    for turn in range(36):
        in_kernel, in_numpy = choice if turn % 12 == 11 else steps[rng.integers(len(steps))]
        (x, a), (y, b) = values[-1], values[rng.integers(4 if turn % 3 else len(values))]
        values.append((in_kernel(x, y), in_numpy(a, b)))
    # The first result replaces an operand, which a second attempt must not load.
    outputs = [arrays[0], *(fenced((LENGTH,), dtype) for _ in range(2))]
    for output, (value, _) in zip(outputs, values[-1::-15], strict=True):
        sketch.store(output, "i", value)
    assert ("llvm.fma" in general_source(sketch.launch().kernel)) == host().has_fma
    sketch.run(engine)
    for output, (_, expected) in zip(outputs, values[-1::-15], strict=True):
        assert_same_bits(output, expected)


@np.errstate(all="ignore")
def test_a_sum_gets_the_terms_of_the_second_attempt(engine):
    rng, sketch = np.random.default_rng(3), sketched("i", i=LENGTH, j=2)
    a, b, c = samples("float64", rng), samples("float64", rng, (2, LENGTH)), np.array([2.0, 0.0])
    x, times = sketch.load(a, "i"), ChainMultiply().on_real
    x.constant(0)
    with sketch.loop("j"):
        y, z = sketch.load(b, "ji"), sketch.load(c, "j")
        total = sketch.reduce("sum", functools.reduce(times, [x, y, y, x, z]))
    sketch.store(found := fenced((LENGTH,), "float64"), "i", total)
    sketch.run(engine)
    assert_same_bits(found, functools.reduce(on_arrays, [a, b, b, a, c[:, None]]).sum(axis=0))
