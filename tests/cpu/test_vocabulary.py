"""Every operation of the loop form, in whole vectors and in tails, against NumPy."""

import numpy as np
import pytest

from cpu.arrays import fenced
from sketch import Sketch
from tensorbackend.kernels.form import ARITHMETIC, FLOATS, INTEGERS, SCALAR_TYPES


def c_division(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


NUMBERS = FLOATS + INTEGERS
BITWISE = ("bool", *INTEGERS)
OPERATIONS = {
    "add": (np.add, NUMBERS),
    "sub": (np.subtract, NUMBERS),
    "mul": (np.multiply, NUMBERS),
    "neg": (np.negative, NUMBERS),
    "div": (c_division, NUMBERS),
    "rem": (np.fmod, NUMBERS),
    "lt": (np.less, SCALAR_TYPES),
    "le": (np.less_equal, SCALAR_TYPES),
    "eq": (np.equal, SCALAR_TYPES),
    "ne": (np.not_equal, SCALAR_TYPES),
    "and": (np.bitwise_and, BITWISE),
    "or": (np.bitwise_or, BITWISE),
    "xor": (np.bitwise_xor, BITWISE),
    "not": (np.invert, BITWISE),
    "shl": (np.left_shift, INTEGERS),
    "shr": (np.right_shift, INTEGERS),
    "sqrt": (np.sqrt, FLOATS),
    "abs": (np.abs, FLOATS),
    "copysign": (np.copysign, FLOATS),
    "floor": (np.floor, FLOATS),
    "ceil": (np.ceil, FLOATS),
    "trunc": (np.trunc, FLOATS),
    "rint": (np.rint, FLOATS),
}
LENGTH = 133


def samples(dtype, seed):
    rng, array = np.random.default_rng(seed), fenced((LENGTH,), dtype)
    if dtype in FLOATS:
        special = [0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, 2.5, -1.5, np.finfo(dtype).smallest_subnormal]
        array[:] = np.where(rng.random(LENGTH) < 0.4, rng.choice(special, LENGTH), 100 * rng.standard_normal(LENGTH))
    else:
        array[:] = rng.integers(0, 2 if dtype == "bool" else 2**64, LENGTH, np.uint64).astype(dtype)
    return array


def check(engine, sketch, results):
    outputs = {name: fenced((LENGTH,), value.dtype) for name, (value, _) in results.items()}
    for name, (value, _) in results.items():
        sketch.store(outputs[name], "i", value)
    sketch.run(engine)
    for name, (_, expected) in results.items():
        np.testing.assert_array_equal(outputs[name], expected, err_msg=name, strict=True)
        assert np.array_equal(np.signbit(outputs[name][expected == 0]), np.signbit(expected[expected == 0])), name


def test_every_operation_is_covered():
    assert set(OPERATIONS) | {"select", "cast", "bitcast", "fma"} == set(ARITHMETIC)


@pytest.mark.parametrize("dtype", SCALAR_TYPES)
@np.errstate(all="ignore")
def test_operations_give_numpys_bits(engine, dtype):
    a, b = samples(dtype, 1), samples(dtype, 2)
    seconds = dict.fromkeys(OPERATIONS, b)
    if dtype in INTEGERS:
        seconds |= dict.fromkeys(["div", "rem"], np.where((b == 0) | (b + 1 == 0), 3, b))
        seconds |= dict.fromkeys(["shl", "shr"], b % 8)
    sketch = Sketch("i", i=LENGTH)
    x = sketch.load(a, "i")
    results = {}
    for name, (function, dtypes) in OPERATIONS.items():
        if dtype in dtypes:
            others = [seconds[name]][: ARITHMETIC[name] - 1]
            results[name] = x.call(name, *(sketch.load(other, "i") for other in others)), function(a, *others)
    y = sketch.load(b, "i")
    results["select"] = (x < y).select(x, y), np.where(a < b, a, b)
    if dtype in FLOATS:
        bits = f"uint{a.itemsize * 8}"
        results["bitcast"] = x.bitcast(bits), a.view(bits)
        results["not contracted"] = x * y + x, a * b + a
    check(engine, sketch, results)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_wide_division_is_exact_on_both_sides_of_what_a_double_holds(engine, dtype):
    a, b = fenced((LENGTH,), dtype), fenced((LENGTH,), dtype)
    places = np.arange(LENGTH)
    sign = np.where(places % 3 == 0, -1, 1) if dtype == "int64" else 1
    # Whole vectors of each size, and one short of a multiple, where a rounded quotient is most at risk.
    sizes, divisors = 2 ** np.array([20, 50, 51, 52, 55])[places // 32], np.resize([1, 7, 2**19 + 1, 1021, 3], LENGTH)
    a[:], b[:] = (sizes // divisors * divisors - 1) * sign, divisors * np.roll(sign, 1)
    sketch = Sketch("i", i=LENGTH)
    x, y = sketch.load(a, "i"), sketch.load(b, "i")
    check(engine, sketch, {"div": (x / y, c_division(a, b)), "rem": (x.call("rem", y), np.fmod(a, b))})


@pytest.mark.parametrize("source", SCALAR_TYPES)
def test_casts_agree_with_numpy(engine, source):
    a = samples(source, 3)
    if source in FLOATS:
        a[:] = np.where(np.abs(a) < 127, np.abs(a), 0)
    sketch = Sketch("i", i=LENGTH)
    x = sketch.load(a, "i")
    check(engine, sketch, {target: (x.cast(target), a.astype(target)) for target in SCALAR_TYPES})


def test_fma_rounds_once(engine):
    a = np.full(LENGTH, 1 + 2.0**-30)
    sketch = Sketch("i", i=LENGTH)
    x = sketch.load(a, "i")
    check(engine, sketch, {"fma": (x.call("fma", x, -(x * x)), np.full(LENGTH, 2.0**-60))})


def test_any_byte_but_zero_is_true(engine):
    raw = np.arange(LENGTH, dtype=np.uint8)
    sketch = Sketch("i", i=LENGTH)
    check(engine, sketch, {"bool": (sketch.load(raw.view(bool), "i").cast("int32"), (raw != 0).astype("int32"))})
