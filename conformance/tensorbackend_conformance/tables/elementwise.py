"""Elementwise primitives, on every pair of edges and then on ordinary values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.special

from tensorbackend import UnsupportedError
from tensorbackend.ops.elementwise import UFUNCS, Cast, ChainMultiply, Imag, MakeComplex, Real, Special, Where
from tensorbackend.ops.elementwise.arithmetic import AbsoluteSquare
from tensorbackend.ops.elementwise.exponentials import Phase
from tensorbackend.ops.elementwise.floats import BinaryExponent
from tensorbackend.ops.elementwise.powers import HalfIntegerPower, IntegerPower, Power
from tensorbackend.ops.elementwise.special import MissingDerivative, NativeSpecial
from tensorbackend.ops.linalg.lengths import Length, SquaredLength
from tensorbackend.program.dtypes import DTYPES, NAMES, DType, real_of
from tensorbackend_conformance.rows import REALS, WITHOUT_HALF, Row, of_kinds
from tensorbackend_conformance.rules import Rule, bits, equal, exact, ulps
from tensorbackend_conformance.samples import Sample, any_bits, edges, ordinary, plane, spaced

LENGTH = 7001
"""Odd, and enough for every pair of complex edges."""
TAME_LENGTH = 11

FUNCTION = ulps(8)
"""Ours may be 4 from the exact value, and so may NumPy's. The area "accuracy" holds ours to its half."""


def _sample(first: Callable[[DType], np.ndarray], seed: int) -> Sample:
    def make(dtype: DType) -> np.ndarray:
        head = first(dtype)
        return np.concatenate([head, ordinary(dtype, LENGTH - len(head), seed)])

    return Sample(make, lambda dtype: spaced(dtype, (TAME_LENGTH,), seed))


def _changed(sample: Sample, change: Callable[[np.ndarray], np.ndarray]) -> Sample:
    tame = sample.tame or sample.make
    return Sample(lambda dtype: change(sample.make(dtype)), lambda dtype: change(tame(dtype)))


def _typed(sample: Sample, choose: Callable[[DType], DType]) -> Sample:
    tame = sample.tame or sample.make
    return Sample(lambda dtype: sample.make(choose(dtype)), lambda dtype: tame(choose(dtype)))


def _as(sample: Sample, name: str) -> Sample:
    return _typed(sample, lambda _: DTYPES[name])


def _wide_edges(dtype: DType) -> np.ndarray:
    """For one operand there is room for numbers near the ends of the integers, or complex ones near overflow."""
    if dtype.kind in "biu":
        return edges(dtype)
    if dtype.kind == "f":
        ends = np.outer(2.0 ** np.array([7, 8, 15, 16, 31, 32, 63, 64]), [-1, -0.9999, 0.9999, 1]).astype(dtype)
        return np.concatenate([edges(dtype), ends.ravel()])
    parts = edges(real_of(dtype))
    return plane(dtype, parts[~((parts != 0) & (abs(parts) <= np.finfo(dtype).tiny))])


def _to_integer(target: str, source: str) -> Row:
    """Converting a NaN or a number out of range is undefined, so any result will do for those."""

    def where_defined(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        limits, real = np.iinfo(target), WIDE.make(DTYPES[source]).real.astype(np.float64)
        return (got == wanted) | ~((real >= limits.min) & (real < float(limits.max + 1)))

    return Row(Cast(DTYPES[target]), [WIDE], partial(_cast, target), [source], where_defined)


def _joined(real: np.ndarray, imag: np.ndarray) -> np.ndarray:
    return np.stack([real, imag], axis=-1).view(np.result_type(real, np.complex64))[..., 0]


def _cast(target: str, x: np.ndarray) -> np.ndarray:
    return x.astype(target)


def _to_the(exponent: float, x: np.ndarray) -> np.ndarray:
    return np.power(x, x.dtype.type(exponent))


X = _sample(lambda dtype: np.repeat(edges(dtype), len(edges(dtype))), 1)
Y = _sample(lambda dtype: np.tile(edges(dtype), len(edges(dtype))), 2)
WIDE = _sample(_wide_edges, 3)
BITS, MORE_BITS = (_sample(partial(any_bits, shape=(LENGTH,), seed=seed), seed) for seed in (4, 5))
MASK = _as(BITS, "bool")
NATURAL = _changed(Y, lambda y: np.maximum(y, 0))
IMAGINARY = _changed(WIDE, lambda z: _joined(np.where(np.isnan(z.real), z.real, np.copysign(0, z.real)), z.imag))
EXPONENTS = Sample(lambda _: np.resize(np.arange(-2200, 2200, 7), LENGTH), lambda _: np.arange(TAME_LENGTH) - 5)


def _ufuncs(names: str, kinds: str, rule: Rule = exact, shift: float = 0, alone: Sample = X) -> list[Row]:
    """Neighbouring rows with an operand in common share a kernel."""
    return [
        Row(UFUNCS[name], [alone] if ufunc.nin == 1 else [X, Y], ufunc, of_kinds(kinds), rule, shift=shift)
        for name in names.split()
        for ufunc in [getattr(np, name)]
    ]


def _logit_rule() -> Any:
    """Near one half, early releases of SciPy lose digits that a backend need not lose."""
    is_accurate = abs(scipy.special.logit(0.50001) / (2 * np.arctanh(2 * 0.50001 - 1)) - 1) < 1e-14
    return FUNCTION if is_accurate else ulps(8, least=1)


def _another_method(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For what a backend's library computes in double precision, by sums that cancel. CUDA's `j0` promises 5e-12."""
    return ulps(8 if np.finfo(wanted.dtype).bits < 64 else 2**15, least=1)(got, wanted)


def _without_long_angles(x: np.ndarray) -> np.ndarray:
    """SciPy's Bessel functions lose their phase there."""
    return np.where(np.isfinite(x), x.clip(-1e4, 1e4), x)


def _complex_power(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """It is the exponential of `y * log(x)`, so the last place of that product decides, in NumPy too."""
    angles = abs(Y.make(wanted.dtype) * np.log(X.make(wanted.dtype)))
    return ulps(8 * np.where(np.isfinite(angles), 1 + angles, 1))(got, wanted)


def _special(names: str, dtypes: Any, rule: Rule = FUNCTION, shift: float = 0) -> list[Row]:
    return [
        Row(Special(name), [X, Y][: ufunc.nin], ufunc, dtypes, rule, shift=shift)
        for name in names.split()
        for ufunc in [getattr(scipy.special, name)]
    ]


COMPARISONS = "equal not_equal less less_equal greater greater_equal"

ARITHMETIC = [
    *_ufuncs("add", "biufc"),
    *_ufuncs("subtract negative", "iufc"),
    *_ufuncs("multiply absolute", "biuf"),
    *_ufuncs("sign floor_divide remainder fmod", "iuf"),
    *_ufuncs("divide copysign floor ceil trunc", "f"),
    *_ufuncs("sqrt", "f", shift=1),
    *_ufuncs("rint", "fc"),
    *_ufuncs("conjugate", "c"),
    *_ufuncs("multiply divide", "c", FUNCTION),
    *_ufuncs("maximum minimum fmax fmin", "biufc", equal),
    Row(ChainMultiply(), [X, Y], lambda x, y: np.where((x == 0) | (y == 0), 0, x * y), of_kinds("f")),
    Row(ChainMultiply(), [X, Y], lambda x, y: np.where((x == 0) | (y == 0), 0, x * y), of_kinds("c"), FUNCTION),
    Row(AbsoluteSquare(), [X], lambda x: abs(x) ** 2, of_kinds("f")),
    Row(AbsoluteSquare(), [X], lambda x: abs(x) ** 2, of_kinds("c"), ulps(16)),
    Row(UFUNCS["ldexp"], [X, EXPONENTS], np.ldexp, of_kinds("f")),
    Row(UFUNCS["ldexp"], [X, _changed(EXPONENTS, lambda n: (n // 8).astype(np.int32))], np.ldexp, of_kinds("f")),
    Row(Length(), [X], np.sqrt, of_kinds("f"), shift=1),
    Row(SquaredLength(), [X], lambda x: np.sqrt(x) ** 2, REALS, shift=1),
    Row(IntegerPower(13), [X], partial(_to_the, 13), of_kinds("iu")),
    *_ufuncs("reciprocal", "iuf"),
    *_ufuncs("reciprocal absolute sign sqrt", "c", FUNCTION, alone=WIDE),
    *_ufuncs("nextafter spacing", "f"),
    *_ufuncs("gcd lcm", "iu"),
    Row(BinaryExponent(), [X], lambda x: np.frexp(x)[1], of_kinds("f")),
    Row(Power(), [X, NATURAL], np.power, of_kinds("iu")),
]

LOGIC = [
    *_ufuncs(f"{COMPARISONS} logical_and logical_or logical_xor logical_not", "biufc"),
    *_ufuncs("signbit", "f"),
    *_ufuncs("bitwise_and bitwise_or bitwise_xor invert", "biu"),
    *_ufuncs("left_shift right_shift bitwise_count", "iu"),
    *(
        Row(UFUNCS[name], [X, other], getattr(np, name), [own], note="of mixed signs")
        for own, other in (("int64", _as(Y, "uint64")), ("uint64", _as(Y, "int64")))
        for name in COMPARISONS.split()
    ),
    Row(Where(), [MASK, BITS, X], np.where, NAMES, bits),
    *_ufuncs("isnan isinf isfinite", "biufc"),
]

CONVERSIONS = [
    *(Row(Cast(DTYPES[name]), [WIDE], partial(_cast, name)) for name in ("bool", "float64", "complex128")),
    # Finite differences cannot see through a narrower float.
    *(
        Row(Cast(DTYPES[name]), [WIDE], partial(_cast, name), shift=None)
        for name in ("float16", "float32", "complex64")
    ),
    *(Row(Cast(DTYPES[name]), [WIDE], partial(_cast, name), of_kinds("biu")) for name in of_kinds("iu")),
    *(_to_integer(target, source) for target in of_kinds("iu") for source in of_kinds("fc")),
    Row(Real(), [BITS], np.real, of_kinds("c"), bits),
    Row(Imag(), [BITS], np.imag, of_kinds("c"), bits),
    Row(MakeComplex(), [BITS, MORE_BITS], _joined, REALS, bits),
]

FUNCTIONS = [
    *_ufuncs("exp exp2 expm1 log1p sin cos tan sinh cosh tanh", "fc", FUNCTION, alone=WIDE),
    *_ufuncs("arcsin arccos arctan arcsinh arctanh", "fc", FUNCTION, alone=WIDE),
    *_ufuncs("arccosh", "fc", FUNCTION, shift=2, alone=WIDE),
    *_ufuncs("log log2 log10", "fc", FUNCTION, shift=1, alone=WIDE),
    *_ufuncs("power", "f", FUNCTION, shift=1),
    *_ufuncs("power", "c", _complex_power, shift=1),
    *_ufuncs("cbrt hypot arctan2", "f", FUNCTION),
    *_ufuncs("logaddexp logaddexp2", "f", ulps(8, least=0.25)),
    Row(Phase(), [IMAGINARY], np.exp, of_kinds("c"), FUNCTION, shift=None),
    Row(
        lambda x: Phase()(x * 1j),
        [_typed(X, real_of)],
        lambda x: np.exp(x * 1j),
        of_kinds("c"),
        FUNCTION,
        primitive=Phase,
    ),
    Row(
        Power(one_exponent=True),
        [X, Sample(lambda dtype: np.full(LENGTH, 0.5, dtype), lambda dtype: np.full(TAME_LENGTH, 0.5, dtype))],
        lambda x, y: np.sqrt(x) if y[0] == 0.5 else x**y,
        REALS,
        shift=None,
    ),
    *(Row(IntegerPower(n), [X], partial(_to_the, n), of_kinds("fc"), FUNCTION, shift=2) for n in (0, 2, 5, -3)),
    *(Row(HalfIntegerPower(n), [X], partial(_to_the, n / 2), of_kinds("f"), FUNCTION, shift=2) for n in (-3, 5)),
]

SPECIAL = [
    *_special("erf dawsn", WITHOUT_HALF),
    *_special("xlogy", WITHOUT_HALF, shift=1),
    *_special("expit log_expit", REALS),
    # SciPy's own tails are hundreds of units from the exact values.
    *_special("erfc ndtr", REALS, ulps(8, least=0.25)),
    *_special("xlog1py", REALS),
    Row(Special("logit"), [_changed(X, abs)], scipy.special.logit, REALS, _logit_rule()),
    *_special("gamma", REALS, shift=2),
    Row(NativeSpecial("gamma"), [X], scipy.special.gamma, REALS, FUNCTION, shift=2),
    Row(NativeSpecial("erf"), [X], scipy.special.erf, of_kinds("c"), FUNCTION),
    *_special("gammaln betaln", REALS, _another_method, shift=2),
    Row(Special("j0"), [_changed(X, _without_long_angles)], scipy.special.j0, REALS, _another_method, shift=2),
    Row(Special("sici", 1), [X], lambda x: scipy.special.sici(x)[1], WITHOUT_HALF, _another_method, shift=None),
    Row(
        lambda x: Special("jv")(np.full_like(x.real, 2), x),
        [X],
        lambda x: scipy.special.jv(np.full_like(x.real, 2), x),
        WITHOUT_HALF,
        FUNCTION,
        primitive=Special,
        note="jv",
    ),
    Row(MissingDerivative("jv", 0), [X], UnsupportedError, of_kinds("fc")),
]
