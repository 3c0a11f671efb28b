"""The vector math functions against exact values, against C's special values, and on other processors."""

import itertools
import math

import llvmlite.binding as llvm
import numpy as np
import pytest

from tensorbackend.kernels.form import FLOATS
from tensorbackend_numpy.vector_math import math_function
from vector_math.accuracy import (
    ARITY,
    CAREFUL,
    FAST,
    compiled,
    convergent_multiples,
    kernel_text,
    largest_error,
    mpmath_errors,
    optimised,
    reference,
    samples,
)

BOUNDS = FAST | CAREFUL
VECTORISED = [*itertools.product(BOUNDS, [True]), *itertools.product(FAST, [False])]

pytestmark = pytest.mark.parametrize("dtype", FLOATS)


def assert_same(actual, expected):
    """Equal, with the same sign at zero."""
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize(("name", "fma"), VECTORISED)
def test_error_is_bounded_over_the_whole_range(name, dtype, fma):
    assert largest_error(name, dtype, fma, 10_000) <= BOUNDS[name]


@pytest.mark.parametrize(("name", "fma"), [case for case in VECTORISED if case[0] in ("sin", "cos", "tan")])
def test_angles_nearest_to_a_multiple_of_half_pi_keep_their_precision(name, dtype, fma):
    x = np.array(convergent_multiples(dtype), dtype)
    assert mpmath_errors(name, compiled(name, dtype, 8, fma)(x), x).max() <= BOUNDS[name]


@pytest.mark.parametrize(("name", "fma"), [*itertools.product(ARITY, [True]), *itertools.product(FAST, [False])])
def test_special_values_are_those_of_c(name, dtype, fma):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 2.5, 3, 1000, 2.0**info.nmant + 1, info.max, np.inf]
    values = np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    arguments = [grid.ravel() for grid in np.meshgrid(*[values] * ARITY[name])]
    with np.errstate(all="ignore"):
        expected = reference(name)(*(x.astype(np.float64) for x in arguments)).astype(dtype)
    actual = compiled(name, dtype, 8, fma)(*arguments)
    special = ~np.isfinite(expected) | np.isin(expected, [0, 1, -1])
    assert_same(actual[special], expected[special])
    np.testing.assert_allclose(actual, expected, rtol=4 * info.eps, atol=info.smallest_subnormal)


def exact_cases(dtype):
    """Arguments whose result is a float, and that result."""
    info = np.finfo(dtype)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    tens = np.arange(int(info.nmant / math.log2(5)) + 1)
    powers = [(a, b, a**b) for a in range(-200, 201) for b in range(60) if abs(a**b) <= 2**info.nmant]
    roots = [(a * a, 0.5, a) for a in range(2000)]
    triples = [(a * a - b * b, 2 * a * b, a * a + b * b) for a in range(60) for b in range(60)]
    any_float = samples("exp", dtype, 1000)[0]
    return {
        "exp2": (twos, np.ldexp(1.0, twos)),
        "log2": (np.ldexp(1.0, twos), twos),
        "log10": ([float(10 ** int(n)) for n in tens], tens),
        "hypot": np.transpose(triples),
        "pow": np.concatenate([np.transpose(powers + roots), [any_float, np.ones_like(any_float), any_float]], axis=1),
    }


@pytest.mark.parametrize("name", ["exp2", "log2", "log10", "hypot", "pow"])
def test_a_result_that_is_a_float_is_exact(name, dtype):
    with np.errstate(invalid="ignore"):
        *arguments, expected = (np.asarray(column, dtype) for column in exact_cases(dtype)[name])
    assert_same(compiled(name, dtype, 8, True)(*arguments), expected)


def test_powers_of_ten_match_their_literals(dtype):
    exponents = np.arange(-22, 23)
    literals = np.array([float(f"1e{n}") for n in exponents], dtype)
    assert_same(compiled("pow", dtype, 8, True)(np.full(len(exponents), 10), exponents), literals)
    assert_same(compiled("log10", dtype, 8, True)(literals), exponents.astype(dtype))


@pytest.mark.parametrize("fma", [True, False])
@pytest.mark.parametrize(("name", "parity"), [("sin", -1), ("cos", 1), ("tanh", -1), ("erf", -1)])
def test_bounded_functions_stay_within_one_and_keep_their_symmetry(name, parity, dtype, fma):
    (x,) = samples(name, dtype, 10_000)
    function = compiled(name, dtype, 8, fma)
    assert np.nanmax(np.abs(function(x))) == 1
    assert_same(function(-x), parity * function(x))


@pytest.mark.parametrize("fma", [True, False])
def test_tanh_saturates_where_the_exact_value_rounds_to_one(dtype, fma):
    start = (np.finfo(dtype).nmant + 3) * math.log(2) / 2
    assert (compiled("tanh", dtype, 8, fma)(np.linspace(start, 100, 100_000)) == 1).all()


@pytest.mark.parametrize("lanes", [1, 64])
@pytest.mark.parametrize("name", [*BOUNDS, "rem"])
def test_a_lane_depends_on_neither_its_neighbours_nor_their_number(name, dtype, lanes):
    arguments = samples(name, dtype, 2000)
    order = np.random.default_rng(1).permutation(len(arguments[0]))
    shuffled = compiled(name, dtype, lanes, True)(*(x[order] for x in arguments))
    assert_same(shuffled, compiled(name, dtype, 8, True)(*arguments)[order])


def test_all_definitions_merge_into_one_module(dtype):
    merged = {}
    for name, lanes, fma in itertools.product(ARITY, [2, 16], [True, False]):
        for symbol, text in math_function(name, dtype, lanes, fma)[1].items():
            assert merged.setdefault(symbol, text) == text
    llvm.parse_assembly("\n".join(merged.values())).verify()


@pytest.mark.parametrize(
    ("triple", "cpu", "instruction"),
    [("x86_64-unknown-linux-gnu", "skylake-avx512", "%zmm"), ("aarch64-unknown-linux-gnu", "generic", "fmla")],
)
@pytest.mark.parametrize("name", [*FAST, "pow"])
def test_other_processors_get_vector_code(name, dtype, triple, cpu, instruction):
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu)
    assert instruction in machine.emit_assembly(optimised(kernel_text(name, dtype, 16, True), machine))


def test_sin_and_cos_of_one_argument_share_their_arithmetic(dtype):
    (sin, for_sin), (cos, for_cos) = (math_function(name, dtype, 4, True) for name in ("sin", "cos"))
    vector = f"<4 x {'float' if dtype == 'float32' else 'double'}>"
    both = f"""define {vector} @both({vector} %x) {{
      %sin = call {vector} @{sin}({vector} %x)
      %cos = call {vector} @{cos}({vector} %x)
      %sum = fadd {vector} %sin, %cos
      ret {vector} %sum
    }}"""
    machine = llvm.Target.from_default_triple().create_target_machine()
    module = optimised("\n".join([both, *(for_sin | for_cos).values()]), machine)
    assert 0 < str(module.get_function("both")).count("@llvm.fma") <= for_sin[sin].count("@llvm.fma")
