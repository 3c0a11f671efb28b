"""The scalar vocabulary of routines in LLVM IR, where it goes beyond that of kernels."""

from __future__ import annotations

import math
import struct

from tensorbackend.kernels.form import BYTES, Let
from tensorbackend_numpy.codegen import arithmetic
from tensorbackend_numpy.native.ir import Function, Module, Value, Variable
from tensorbackend_numpy.native.ir import type_of as type_in_lanes
from tensorbackend_numpy.native.machine import Processor


def type_of(dtype: str) -> str:
    return arithmetic.TYPES.get(dtype) or "i" + dtype.removeprefix("int")


def apply(
    code: Function, let: Let, operands: list[Value], operand_dtype: str, last: int | None, lanes_for: Processor | None
) -> Value:
    """`operand_dtype` is that of the last operand, and `last` its literal if it is a constant.

    With `lanes_for`, math functions are those of kernels, which LLVM can call on whole vectors.
    """
    scalar = type_of(let.dtype)
    is_wide = let.dtype not in arithmetic.TYPES or operand_dtype not in arithmetic.TYPES
    if let.op == "const":
        return code.constant(let.literal, scalar) if is_wide else arithmetic.constant(code, let.dtype, let.literal)
    if let.op == "cast" and is_wide:
        return _resized(operands[0], _bits(scalar))
    if let.op in ("floor_div", "floor_mod"):
        return _floor_divided(operands[0], operands[1], last is not None)[let.op == "floor_mod"]
    if let.op == "shr" and last is not None and let.dtype.startswith("int") and 0 <= last < _bits(scalar):
        return operands[0].binary("ashr", operands[1])
    if not arithmetic.is_call(let):
        return arithmetic.apply(let.op, let.dtype, operand_dtype, operands)
    if let.op == "rem" and last is not None and _is_whole_power_of_two(let.dtype, last):
        x, y = operands
        whole = code.intrinsic("trunc", x.binary("fdiv", y)).binary("fmul", y)
        return code.intrinsic("copysign", x.binary("fsub", whole), x)
    if lanes_for is not None:
        return _vector_math(let, operands, lanes_for)
    name = ("fmod" if let.op == "rem" else let.op) + "f" * (let.dtype == "float32")
    # As a builtin, LLVM would fold it or trade it for another function, which may round differently.
    return code.call(name, *operands, returns=scalar, attributes="nobuiltin nounwind willreturn memory(none)")


def _vector_math(let: Let, operands: list[Value], processor: Processor) -> Value:
    """A lane's result does not depend on how many there are, so it does not matter which turns LLVM puts in vectors."""
    code, scalar, module = operands[0].code, operands[0].scalar, operands[0].code.module
    name, lanes = f"{let.op}.{let.dtype}", processor.vector_bytes // BYTES[let.dtype]
    for symbol, width in (name, 0), (f"{name}.{lanes}", lanes):
        if symbol not in module.definitions:
            kind = type_in_lanes(scalar, width)
            with module.function(symbol, *[kind] * len(operands), returns=kind, attributes="noinline") as inner:
                arguments = [Value(inner, scalar, width, argument.text) for argument in inner.arguments]
                inner.give(arithmetic.call(let.op, let.dtype, arguments, processor, True))
    variant = f'"vector-function-abi-variant"="_ZGV_LLVM_N{lanes}{"v" * len(operands)}_{name}({name}.{lanes})"'
    return code.call(name, *operands, returns=scalar, attributes=f"nounwind willreturn memory(none) {variant}")


def _is_whole_power_of_two(dtype: str, bits: int) -> bool:
    """Dividing by one is exact, which makes a remainder far cheaper than the C library's."""
    (number,) = struct.unpack(
        "<d" if dtype == "float64" else "<f", bits.to_bytes(8 if dtype == "float64" else 4, "little")
    )
    return number >= 1 and math.frexp(number)[0] == 0.5


def _bits(scalar: str) -> int:
    return int(scalar[1:])


def _resized(value: Value, bits: int) -> Value:
    old = _bits(value.scalar)
    return value if old == bits else value.convert("sext" if bits > old else "trunc", f"i{bits}")


def _floor_divided(a: Value, b: Value, is_constant: bool) -> tuple[Value, Value]:
    code, bits = a.code, _bits(a.scalar)
    quotient, rest, done = Variable(a.like(0)), Variable(a), code.name()
    if not is_constant:
        # An index that wraps round mostly does not, and dividing is slow.
        code.jump_if((b > 0) & a.binary("icmp ult", b, "i1"), done)
    x, y = _resized(a, 64), _resized(b, 64)
    with code.when((y > 0) & _resized(x, bits).eq(a) & _resized(y, bits).eq(b)):
        q, r = _floored(x, y)
        quotient.set(_resized(q, bits))
        rest.set(_resized(r, bits))
        code.jump(done)
    # LLVM leaves 128 bits to a helper that not every process has, and writes more than that out.
    slow = bits if bits != 128 else 192
    with code.when(b.ne(0)):
        q = _resized(
            code.call(_slow_division(code.module, slow), _resized(a, slow), _resized(b, slow), returns=f"i{slow}"), bits
        )
        quotient.set(q)
        rest.set(a - q * b)
    code.place(done)
    return quotient.get(), rest.get()


def _floored(a: Value, b: Value) -> tuple[Value, Value]:
    """For a divisor that is neither 0 nor -1."""
    quotient, rest = a.binary("sdiv", b), a.binary("srem", b)
    is_above = rest.ne(0) & (rest.binary("xor", b) < 0)
    return is_above.select(quotient - 1, quotient), is_above.select(rest + b, rest)


def _slow_division(module: Module, bits: int) -> str:
    name, scalar = f"floor_div{bits}", f"i{bits}"
    if name not in module.definitions:
        attributes = "noinline optnone willreturn memory(none)"
        with module.function(name, scalar, scalar, returns=scalar, attributes=attributes) as code:
            a, b = code.arguments
            with code.when(b.eq(-1)):
                code.give(a.like(0) - a)
            quotient = a.binary("sdiv", b)
            is_above = (quotient * b).ne(a) & (a.binary("xor", b) < 0)
            code.give(is_above.select(quotient - 1, quotient))
    return name
