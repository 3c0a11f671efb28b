"""NumPy's ufuncs that are not simply a primitive. Each is composed so as to give NumPy's bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.errors import ArgumentError
from tensorbackend.ops import installed
from tensorbackend.ops.checks import Require
from tensorbackend.ops.creation import Constant
from tensorbackend.ops.elementwise import UFUNCS, Cast
from tensorbackend.ops.elementwise.arithmetic import (
    Absolute,
    AbsoluteSquare,
    Add,
    Conjugate,
    Divide,
    Multiply,
    Negative,
    Subtract,
)
from tensorbackend.ops.elementwise.exponentials import Phase
from tensorbackend.ops.elementwise.floats import BinaryExponent
from tensorbackend.ops.elementwise.powers import HalfIntegerPower, IntegerPower, Power, Sqrt
from tensorbackend.ops.linalg.lengths import Length, SquaredLength
from tensorbackend.ops.reductions import Min
from tensorbackend.ops.views import Broadcast, Copy, Reshape, Slice, Transpose
from tensorbackend.program.dtypes import BOOL, DTYPES, DType
from tensorbackend.program.sizes import product
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.convert import PYTHON_NUMBERS, as_array, cast, size_value
from tensorbackend.tracing.layout import copy, failure, in_order, laid_out, memory_order, scalar_if_0d, trace_for
from tensorbackend.tracing.numbers import expect
from tensorbackend.tracing.symint import SymInt, holds
from tensorbackend.tracing.trace import Value
from tensorbackend.tracing.ufuncs import (
    composed,
    elementwise,
    primitive_ufunc,
    promoted,
    reduced,
    select,
    ufunc,
    weak_type,
)

_NEGATIVE_POWER = "Integers to negative integer powers are not allowed."
_KEEP_THE_AXIS = (Add, Subtract, Negative, Conjugate, Cast, Broadcast, Copy, Reshape, Slice, Transpose)


def _changing_only(name: str, kinds: str) -> None:
    """Register a ufunc that is a copy for dtypes of other kinds. That records no node, so a product can see past it."""

    @composed(name)
    def function(x: Any) -> Array:
        (x,) = promoted(getattr(np, name), x)
        return primitive_ufunc(name, x) if x.dtype.kind in kinds else scalar_if_0d(copy(x))


_changing_only("positive", "")
_changing_only("conjugate", "c")
_changing_only("floor", "f")
_changing_only("ceil", "f")
_changing_only("trunc", "f")


@composed("fabs")
def fabs(x: Any) -> Array:
    return ufunc("absolute", *promoted(np.fabs, x))


@composed("square")
def square(x: Any) -> Array:
    (x,) = promoted(np.square, x)
    order = memory_order(x)
    source = in_order(x, order).source
    if x.dtype.kind == "f" and source is not None and source.operands:
        if isinstance(source.node.op, Absolute):
            return laid_out(apply(AbsoluteSquare(), *source.operands), order)
        if isinstance(source.node.op, Length | Sqrt) and SquaredLength().takes(x.dtype):
            return laid_out(apply(SquaredLength(), *source.operands), order)
    return ufunc("multiply", x, x)


@composed("exp")
def exp(x: Any) -> Array:
    (x,) = promoted(np.exp, x)
    return elementwise(Phase() if x.dtype.kind == "c" and _quarter_turns(x._value) == 1 else UFUNCS["exp"], x)


@composed("power")
def power(base: Any, exponent: Any) -> Array:
    x, y = promoted(np.power, base, exponent)
    constant = _constant(exponent, y)
    has_shortcuts = y.ndim == 0 and x.dtype.name in ("float32", "float64") and installed.power_has_shortcuts()
    if constant is not None and (special := _constant_power(x, constant, has_shortcuts)) is not None:
        return special
    result = elementwise(Power(has_shortcuts), x, y, name="power")
    if y.dtype.kind == "i":
        _refuse_negative(exponent if constant is None else constant, y, result)
    return result


@composed("operator.power")
def power_operator(base: Any, exponent: Any) -> Array:
    """An array's `**` has shortcuts of its own and a scalar's has none, which shows in dtypes and at -0.0 and -inf."""
    is_array = _is_array(base)
    if is_array and type(base) is Array:
        exponent = int(exponent) if type(exponent) is SymInt and base.dtype == BOOL else exponent
        if type(exponent) is int and exponent == 2:
            return square(base)
        if base.dtype.kind in "fc" and type(exponent) is int and exponent == -1:
            return ufunc("reciprocal", base)
        if base.dtype.kind in "fc" and type(exponent) is float and exponent == 0.5:
            return ufunc("sqrt", base)
    result = power(base, exponent)
    if is_array and installed.operator_narrows_powers():
        result = _narrowed(result, as_array(base).dtype, exponent)
    may_be_half = type(exponent) is Array or (isinstance(exponent, float | np.floating) and exponent == 0.5)
    if result.dtype.kind != "f" or not may_be_half or _is_array(exponent):
        return result
    if (
        is_array
        and installed.power_has_shortcuts()
        and not (result.dtype == np.float16 and weak_type(exponent) is float)
    ):
        return result
    # At those two places, `power` has given sqrt's answer where pow's is wanted, or for float16 the other way round.
    x = as_array(base, result.dtype)
    root = ufunc("sqrt", x if is_array else select(x == -np.inf, np.inf, x + 0))
    return scalar_if_0d(select(ufunc("equal", exponent, 0.5) & ((x == 0) | (x == -np.inf)), root, result))


def _narrowed(result: Array, dtype: DType, exponent: Any) -> Array:
    """In the dtype of a release in which that depends on the exponent's value, so that this is a decision."""
    if result.dtype == dtype or (y := as_array(exponent)).ndim or y.dtype.kind not in "iuf":
        return result
    shortcuts = {"f": (2, 1, 0, -1, 0.5), "i": (2, 1, 0, -1), "u": (2, 1, 0)}[y.dtype.kind]
    for number in shortcuts if dtype.kind in "fc" else shortcuts[:1]:
        narrow = (np.ones(1, dtype) ** (weak_type(exponent) or y.dtype.type)(number)).dtype
        if narrow != result.dtype and not expect(y != number):
            return cast(result, narrow)
    return result


@composed("float_power")
def float_power(base: Any, exponent: Any) -> Array:
    x, y = promoted(np.float_power, base, exponent)
    return elementwise(Power(), x, y, name="float_power")


@composed("divmod")
def divide_with_remainder(x: Any, y: Any) -> tuple[Array, Array]:
    operands = promoted(np.divmod, x, y)
    return ufunc("floor_divide", *operands), ufunc("remainder", *operands)


@composed("modf")
def modf(x: Any) -> tuple[Array, Array]:
    (x,) = promoted(np.modf, x)
    whole = ufunc("trunc", x)
    # The fraction has the sign of x even when it is zero, and only zero has a derivative there.
    fraction = select(x == 0, x, ufunc("copysign", select(ufunc("isinf", x), 0, x - whole), x))
    return scalar_if_0d(fraction), whole


@composed("frexp")
def frexp(x: Any) -> tuple[Array, Array]:
    (x,) = promoted(np.frexp, x)
    exponent = elementwise(BinaryExponent(), x)
    return ufunc("ldexp", x, -exponent), exponent


@composed("heaviside")
def heaviside(x: Any, at_zero: Any) -> Array:
    x, at_zero = promoted(np.heaviside, x, at_zero)
    return scalar_if_0d(select(x == 0, at_zero, select(x < 0, 0, ufunc("sign", x))))


@composed("deg2rad", "radians")
def deg2rad(x: Any) -> Array:
    return _times_ratio(*promoted(np.deg2rad, x), numerator=np.pi, denominator=180)


@composed("rad2deg", "degrees")
def rad2deg(x: Any) -> Array:
    return _times_ratio(*promoted(np.rad2deg, x), numerator=180, denominator=np.pi)


@composed("clip")
def clip(x: Any, low: Any, high: Any) -> Array:
    """The ufunc behind `np.clip`, which needs both bounds."""
    x, low, high = promoted(np._core.umath.clip, x, low, high)  # type: ignore[attr-defined]
    if x.dtype.kind == "c":
        raised = select(ufunc("isnan", x) | _precedes(low, x), x, low)
        return scalar_if_0d(select(ufunc("isnan", raised) | _precedes(raised, high), raised, high))
    if low.ndim or high.ndim or x.dtype.name not in ("float32", "float64"):
        return ufunc("minimum", ufunc("maximum", x, low), high)
    # Between plain numbers NumPy keeps an x that ties with one, which shows in the sign of a zero.
    return ufunc("minimum", high, ufunc("maximum", low, x))


def _quarter_turns(value: Value, depth: int = 12) -> int | None:
    """0 if the ops that made `value` leave it on the real axis, 1 if on the imaginary one, and None if unknown.

    The other part is then zero, or NaN where an infinity was involved.
    """
    if value.spec.dtype.kind != "c":
        return 0
    if value.source is None or not depth:
        return None
    op, operands = value.source.node.op, value.source.operands
    if isinstance(op, Constant):
        return 1 if op.value.real == 0 else 0 if op.value.imag == 0 else None
    if not operands or not isinstance(op, (*_KEEP_THE_AXIS, Multiply, Divide)):
        return None
    first = _quarter_turns(operands[0], depth - 1)
    if first is None or len(operands) == 1:
        return first
    last = _quarter_turns(operands[1], depth - 1)
    if isinstance(op, Multiply):
        return None if last is None else first ^ last
    if isinstance(op, Divide):
        # An imaginary divisor would not do: dividing by its zero makes no turn.
        return first if last == 0 else None
    return first if first == last else None


def _precedes(z: Array, w: Array) -> Array:
    """The order that `clip` goes by. Unlike `<`, it looks at imaginary parts, NaN or not, only to break a tie."""
    return select(z.real == w.real, z.imag < w.imag, z.real < w.real)


def _is_array(x: Any) -> bool:
    """As opposed to a scalar or a Python number."""
    return x._kind is Kind.ARRAY if type(x) is Array else not (weak_type(x) or np.isscalar(x))


def _constant(given: Any, converted: Array) -> float | None:
    """The real number that an operand is on every call, once converted; otherwise None."""
    if type(given) not in PYTHON_NUMBERS and not issubclass(type(given), np.generic):
        return None
    number = np.array(given, converted.dtype).item()
    return None if number.imag else number.real


def _constant_power(x: Array, exponent: float, has_shortcuts: bool) -> Array | None:
    """`x ** exponent` by something quicker than `pow`, where there is such a thing."""
    if exponent == 2 and x.dtype.kind != "c":
        return square(x)
    if has_shortcuts and exponent in (-1, 0.5):
        return ufunc("reciprocal" if exponent == -1 else "sqrt", x)
    if exponent % 1 == 0 and IntegerPower(int(exponent)).takes(x.dtype):
        return elementwise(IntegerPower(int(exponent)), x)
    if exponent % 1 == 0.5 and x.dtype.kind == "f" and HalfIntegerPower(int(2 * exponent)).takes(x.dtype):
        return elementwise(HalfIntegerPower(int(2 * exponent)), x)
    return None


def _refuse_negative(given: Any, exponent: Array, result: Array) -> None:
    """Raise as NumPy does for an integer to a negative power, which is only if there is an element to compute."""
    trace, count = trace_for(result), product(result._spec.shape)
    if type(given) is int or type(given) is SymInt:
        number = given._extent if type(given) is SymInt else given
        if not holds(number >= 0, trace, "power") and not holds(count == 0, trace, "power"):
            raise failure(ArgumentError(_NEGATIVE_POWER), "power", result, exponent)
    else:
        allowed = reduced(Min, exponent >= 0, range(exponent.ndim)) | (size_value(count, trace=trace) == 0)
        apply(Require("value", _NEGATIVE_POWER), allowed._value)


def _times_ratio(x: Array, *, numerator: float, denominator: float) -> Array:
    # NumPy works out the ratio, and the product, in float32 for float16 too.
    wide = np.promote_types(x.dtype, DTYPES["float32"])
    return cast(cast(x, wide) * (wide.type(numerator) / wide.type(denominator)), x.dtype)
