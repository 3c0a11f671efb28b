"""Elementwise ops on tensors, by the scalar code that kernels use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbackend.errors import UnsupportedError
from tensorbackend.export.module import Tensor, Type, module_of, shape_of
from tensorbackend.export.tensors import emit, full, number, reduced, repeat
from tensorbackend.kernels.scalars import Complex, Element, storage
from tensorbackend.ops.elementwise import UFUNCS, Elementwise
from tensorbackend.ops.elementwise.scalar_math import is_signed, is_zero, width
from tensorbackend.program.op import name_of


def elementwise(op: Elementwise, *operands: Tensor) -> Tensor:
    dtypes, shape = tuple([np.dtype(x.dtype) for x in operands]), max(map(shape_of, operands), key=len)
    if op.fuses(*dtypes):
        result = op.element(dtypes, *map(parts_of, operands))
        if isinstance(result, Complex):
            return complex_of(full(shape, result.real), full(shape, result.imag))
        return full(shape, result.bitcast(op.result_dtype(*dtypes).name))
    if (rule := _WITHOUT_SCALAR_CODE.get((name_of(op), dtypes[0].kind.replace("u", "i")))) is None:
        raise UnsupportedError(f"it has no such function of {dtypes[0]}")
    return rule(*operands)


def parts_of(x: Tensor) -> Element:
    """As scalar code takes it."""
    dtype, count = storage(np.dtype(x.dtype))
    if count == 1:
        return x.bitcast(dtype)
    return Complex(*[module_of(x).emit(part, [x], [Type(dtype, shape_of(x))])[0] for part in ("real", "imag")])


def complex_of(real: Tensor, imag: Tensor) -> Tensor:
    return module_of(real).emit("complex", [real, imag], [Type(f"complex{2 * width(real)}", shape_of(real))])[0]


def joiner(combine: str, dtype: str) -> Callable[[Tensor, Tensor], Tensor]:
    """The ufunc of a reduction. XLA knows its own ops for associative, so they are used where they mean the same."""
    name = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}[combine]
    if dtype == "bool":
        name = "or" if combine in ("sum", "max") else "and"
    elif dtype.startswith("complex") and combine in ("max", "min"):
        return lambda a, b: elementwise(UFUNCS[name], a, b)
    return lambda a, b: emit(name, [a, b], shape_of(a))


def identity_of(combine: str, dtype: str) -> Any:
    kind, is_max = np.dtype(dtype).kind, combine == "max"
    if combine in ("sum", "prod") or kind == "b":
        return int(combine in ("prod", "min"))
    if kind in "iu":
        return np.iinfo(dtype).min if is_max else np.iinfo(dtype).max
    end = -np.inf if is_max else np.inf
    return complex(end, end) if kind == "c" else end


def every(x: Tensor) -> Tensor:
    """Whether all of some bools are true."""
    return reduced(x, range(len(shape_of(x))), joiner("min", "bool"), True)


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    power = base.constant(1)
    for bit in range(width(base) - is_signed(base)):
        power = ((exponent >> bit) & 1).eq(1).select(power * base, power)
        base = base * base
    return power


def _complex_power(base: Tensor, exponent: Tensor) -> Tensor:
    power = elementwise(UFUNCS["exp"], elementwise(UFUNCS["multiply"], exponent, elementwise(UFUNCS["log"], base)))
    at_zero = (parts_of(exponent).real > 0).select(number(0, base), number(complex(np.nan, np.nan), base))  # type: ignore[union-attr]
    return is_zero(parts_of(exponent)).select(number(1, base), is_zero(parts_of(base)).select(at_zero, power))


def _gcd(x: Tensor, y: Tensor) -> Tensor:
    def turn(a: Tensor, b: Tensor) -> list[Tensor]:
        return [b.eq(0).select(a, b), b.eq(0).select(0, a.call("rem", b))]

    return repeat(_sizes(x, y), lambda a, b: ~every(b.eq(0)), turn)[0].bitcast(x.dtype)


def _lcm(x: Tensor, y: Tensor) -> Tensor:
    common = _gcd(x, y).bitcast(f"uint{width(x)}")
    a, b = _sizes(x, y)
    return common.eq(0).select(0, a / common * b).bitcast(x.dtype)


def _sizes(*integers: Tensor) -> list[Tensor]:
    """Unsigned, since that of the least integer does not fit its own dtype."""
    return [elementwise(UFUNCS["absolute"], x).bitcast(f"uint{width(x)}") for x in integers]


def _complex_expm1(x: Tensor, y: Tensor) -> Tensor:
    half = (y * 0.5).call("sin")
    return complex_of(x.call("expm1") * y.call("cos") - 2 * half * half, x.call("exp") * y.call("sin"))


def _complex_log1p(x: Tensor, y: Tensor) -> Tensor:
    return complex_of((x + 1).call("hypot", y).call("log"), y.call("atan2", x + 1))


_WITHOUT_SCALAR_CODE: dict[tuple[str, str], Callable[..., Tensor]] = {
    ("power", "i"): _integer_power,
    ("power", "c"): _complex_power,
    ("gcd", "i"): _gcd,
    ("lcm", "i"): _lcm,
    ("expm1", "c"): lambda z: _complex_expm1(*parts_of(z)),  # type: ignore[misc]
    ("log1p", "c"): lambda z: _complex_log1p(*parts_of(z)),  # type: ignore[misc]
}
