"""Kernels and the interpreter against NumPy, where a plain formula would go wrong."""

import platform
from fractions import Fraction

import numpy as np
import pytest

import tensorbackend as tb
from elementwise.comparing import assert_same, compiled, edges, interpreted, operands, ordinary, plainly
from tensorbackend import array_api as xp
from tensorbackend.ops import installed
from tensorbackend.ops.elementwise import UFUNCS, Cast, ChainMultiply, IntegerPower, MakeComplex, Where
from tensorbackend.tracing.ufuncs import COMPOSED

on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="NumPy's answer is the processor's")


@pytest.fixture(params=[interpreted, compiled])
def run(request):
    return request.param


def test_every_numpy_ufunc_is_a_primitive_or_composed():
    ufuncs = {ufunc.__name__ for ufunc in vars(np).values() if isinstance(ufunc, np.ufunc) and not ufunc.signature}
    assert ufuncs - UFUNCS.keys() - COMPOSED.keys() == {"isnat"}


# A ufunc, and the dtypes of its operands in NumPy's letters. These give NumPy's bits.
EXACT = {
    "divmod": "bb qq QQ ee ff dd",
    "fmod": "bb qq dd",
    "left_shift": "bb QQ",
    "right_shift": "bb qq HH",
    "bitwise_count": "b q Q",
    "absolute": "b e",
    "less": "qQ Qq ee DD",
    "greater_equal": "qQ Qq FF",
    "equal": "qQ",
    "not_equal": "Qq DD",
    "sign": "b B d",
    "divide": "ee",
    "ldexp": "ei fq di dq",
    "frexp": "e d",
    "modf": "e d",
    "heaviside": "dd",
    "deg2rad": "e f b",
    "degrees": "e d",
}


@pytest.mark.parametrize(("name", "dtypes"), [(name, row) for name, rows in EXACT.items() for row in rows.split()])
def test_exact_ufuncs_give_numpys_bits(run, name, dtypes):
    ufunc, arrays = getattr(np, name), operands(*dtypes)
    assert_same(run(ufunc, *arrays), plainly(ufunc, *arrays))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remainders_are_exact_beside_a_multiple_of_the_divisor(dtype):
    y = ordinary(dtype, 3000)
    multiples = (y * np.round(1.015 ** np.arange(3000))).astype(dtype)
    x = np.stack([np.nextafter(multiples, 0), multiples, np.nextafter(multiples, np.inf)])
    assert_same(compiled(np.divmod, x, y), np.divmod(x, y))


@on_x86
@pytest.mark.parametrize("dtypes", ["ee", "ff", "dd", "DD"])
def test_extremes_treat_nan_and_the_signs_of_zeros_as_numpy_does(run, dtypes):
    def extremes(x, y):
        return np.maximum(x, y), np.minimum(x, y)

    arrays = operands(*dtypes)
    assert_same(run(extremes, *arrays), plainly(extremes, *arrays))


COMPLEX = ["absolute", "sign", "reciprocal", "sqrt", "exp", "log", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh"]


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("name", COMPLEX)
def test_complex_kernels_keep_special_values_and_branch_cuts_and_do_not_overflow(name, dtype):
    ufunc, (z,) = getattr(np, name), operands(dtype)
    assert_same(compiled(ufunc, z), plainly(ufunc, z), ulps=8)


@on_x86
def test_complex_products_and_quotients_are_numpys(run):
    def both(z, w):
        return z * w, z / w

    z, w = operands("complex128", "complex128")
    assert_same(run(both, z, w), plainly(both, z, w))


# An exponent, and whether it is known to be imaginary.
EXPONENTS = {
    "a product": (lambda x, y: -0.5j * x * y, True),
    "a real divisor": (lambda x, y: 2j * x / y, True),
    "an imaginary divisor": (lambda x, y: x / (2j * y), False),
    "a sum of views": (lambda x, y: (1j * x)[::-1] - y * 1j, True),
    "damped": (lambda x, y: 1j * x - y, False),
    "two turns": (lambda x, y: (1j * x) * (1j * y), False),
    "a constant off the axes": (lambda x, y: (1 + 1j) * x, False),
}


@pytest.mark.parametrize("case", EXPONENTS)
def test_the_shortcut_for_imaginary_exponents_changes_no_value(case):
    exponent, is_imaginary = EXPONENTS[case]
    x, y = operands("float64", "float64")
    program = tb.trace(lambda x, y: np.exp(exponent(x, y)), x, y)
    assert ("phase(" in str(program)) == is_imaginary
    assert_same(tb.compile(program)(x, y), compiled(np.exp, compiled(exponent, x, y)))


def test_the_complex_logarithm_is_accurate_on_the_unit_circle():
    z = np.exp(1j * np.linspace(0.1, 6, 200))
    exact = [float(Fraction(x.real) ** 2 + Fraction(x.imag) ** 2 - 1) / 2 for x in z]
    np.testing.assert_allclose(compiled(np.log, z).real, exact, rtol=1e-15)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_float16_widens_exactly(dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    assert_same(compiled(Cast(dtype), halves), plainly(lambda x: x.astype(dtype), halves))


def test_float16_keeps_its_nan_payloads_through_where_and_float32():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    moved = compiled(lambda x: Cast("float16")(Cast("float32")(Where()(x != x, x, -x))), halves)
    np.testing.assert_array_equal(moved.view(np.uint16), np.where(np.isnan(halves), halves, -halves).view(np.uint16))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_narrowing_to_float16_rounds_once(dtype):
    steps = np.append(np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(dtype), np.array(65536, dtype))
    ties = (steps[1:] + steps[:-1]) / 2
    x = np.concatenate([ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf), edges(dtype)])
    assert_same(compiled(Cast("float16"), x), plainly(lambda x: x.astype(np.float16), x))


CASTS = {
    "the top half of uint64": ([2.0**63, 2.0**64 - 2048, 0.9], "float64", "uint64", [2**63, 2**64 - 2048, 0]),
    "toward zero": ([-1.9, 1.9, -0.0], "float32", "int8", [-1, 1, 0]),
    "narrow integers wrap": ([256.5, -1.0], "float64", "uint8", [0, 255]),
    "nan is true": ([np.nan, -0.0, 1e-320], "float64", "bool", [True, False, True]),
    "either part is true": ([1j, 1, 0], "complex64", "bool", [True, True, False]),
    "a large integer": ([2**64 - 1, 65519], "uint64", "float16", [np.inf, 65504]),
}


@pytest.mark.parametrize("case", CASTS)
def test_casts_in_kernels(case):
    values, source, target, wanted = CASTS[case]
    assert_same(compiled(Cast(target), np.array(values, source)), np.array(wanted, target))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_constant_powers_are_as_good_as_pow(run, dtype):
    def powers(x):
        return tuple(x**n for n in (0, 1, 3, 12, 99, -2, -12, -99, 0.5, -0.5, 1.5, -1.5, -3.5))

    # The last few have results that are in range, though their positive powers are not.
    brink = np.finfo(dtype).max ** np.array([1 / 2, 1 / 12, 1 / 99], dtype) * 1.01
    x = np.concatenate([*operands(dtype), brink])
    assert_same(run(powers, x), plainly(powers, x), ulps=2 if run is compiled else 0)


@pytest.mark.parametrize("dtype", ["int8", "uint64", "complex128"])
def test_constant_powers_of_integers_wrap_and_those_of_complex_numbers_multiply(run, dtype):
    def powers(x):
        return tuple(np.power(x, n) for n in (0, 1, 2, 3, 13, *([-1, -6] if dtype == "complex128" else [])))

    (x,) = operands(dtype)
    assert_same(run(powers, x), plainly(powers, x))


@pytest.mark.skipif(not installed.power_has_shortcuts(), reason="this NumPy has none")
@pytest.mark.parametrize("exponent", [2.0, -1.0, 0.5])
def test_one_exponent_given_at_run_time_takes_numpys_shortcuts(run, exponent):
    (x,), y = operands("float64"), np.array(exponent)
    assert_same(run(np.power, x, y), plainly(np.power, x, y))


def test_the_power_operator_has_shortcuts_that_the_ufunc_lacks(run):
    def powers(mask, x):
        return mask**2, np.power(mask, 2), x**0.5, np.power(x, 0.5)

    arrays = np.array([True, False]), np.array([-np.inf, -0.0], np.float16)
    assert_same(run(powers, *arrays), plainly(powers, *arrays))


@pytest.mark.parametrize("base", [np.float64(-np.inf), np.float32(-0.0), np.array([-np.inf, -0.0, 4], np.float16)])
@pytest.mark.parametrize("root", [lambda x, half: x**half, lambda x, half: x**0.5], ids=["argument", "literal"])
def test_only_an_array_to_the_power_of_one_half_is_a_square_root(root, base):
    assert_same(plainly(tb.jit(root, strict=True), base, 0.5), plainly(root, base, 0.5))


def test_an_integer_to_a_negative_power_raises_unless_there_is_nothing_to_compute(run):
    with pytest.raises(ValueError, match="negative integer powers"):
        run(np.power, np.arange(3), np.array([1, -1, 2]))
    with pytest.raises(ValueError, match="negative integer powers"):
        run(lambda x: x**-1, np.arange(3))
    assert run(lambda x: x**-1, np.arange(0)).shape == (0,)
    assert run(np.power, np.arange(0), np.array([-1])).shape == (0,)


def test_a_squared_magnitude_has_the_bits_of_its_two_steps():
    z = ordinary("complex128", 100)
    assert_same(interpreted(lambda z: abs(z) ** 2, z), abs(z) ** 2)
    assert_same(compiled(lambda z: abs(z) ** 2, z), abs(z) ** 2, ulps=4)


def test_zero_times_anything_is_zero_in_the_chain_rule(run):
    x, y = np.array([0, np.inf, 0, np.nan, 2]), np.array([np.inf, 0, np.nan, 1, 3])
    assert_same(run(ChainMultiply(), x, y), np.array([0, 0, 0, np.nan, 6]))


@pytest.mark.parametrize("name", ["positive", "conj", "ceil", "floor", "trunc", "round", "abs", "clip"])
def test_a_function_that_changes_nothing_still_gives_a_new_array(name):
    x = np.arange(3)
    result = np.asarray(getattr(xp, name)(x))
    assert result.dtype == x.dtype and not np.shares_memory(result, x)


@pytest.mark.parametrize("name", ["positive", "heaviside", "modf", "deg2rad", "frexp", "square"])
def test_composed_ufuncs_give_scalars_for_0_d_operands(name):
    ufunc = getattr(np, name)
    arrays = [np.array(2.5)] * ufunc.nin
    assert_same(tb.jit(lambda *arrays: ufunc(*arrays), strict=True)(*arrays), ufunc(*arrays))


@on_x86
@pytest.mark.skipif(not np.signbit(np.clip(-np.zeros(2), 0, 1)[0]), reason="this NumPy breaks ties of zeros otherwise")
@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
def test_clip_treats_nan_and_ties_as_numpy_does(run, dtype):
    x, bound = operands(dtype, dtype)
    got = run(lambda x, bound: (xp.clip(x, bound, -bound), xp.clip(x, 0, 1)), x, bound)
    assert_same(got, plainly(lambda: (np.clip(x, bound, -bound), np.clip(x, 0, 1))))


def test_clip_keeps_the_dtype_and_ignores_bounds_beyond_it(run):
    x = np.array([0, 100, 255], np.uint8)
    assert_same(run(lambda x: xp.clip(x, -5, 200), x), np.array([0, 100, 200], np.uint8))
    assert_same(run(lambda x: xp.clip(x, 1.5, 1000), x), np.array([1, 100, 255], np.uint8))


MISUSES = {
    "two dtypes": (UFUNCS["add"], "float32", "float64"),
    "a kind that it lacks": (UFUNCS["subtract"], "bool", "bool"),
    "too few operands": (UFUNCS["add"], "float32"),
    "half parts": (MakeComplex(), "float16", "float16"),
    "a negative power of an integer": (IntegerPower(-1), "int64"),
    "an exponent that is not an int": (IntegerPower(2.0), "float64"),
}


@pytest.mark.parametrize("case", MISUSES)
def test_primitives_refuse_what_their_kernels_cannot_take(case):
    op, *dtypes = MISUSES[case]
    with pytest.raises(TypeError):
        tb.trace(op, *[tb.Spec(dtype, (3,)) for dtype in dtypes])
