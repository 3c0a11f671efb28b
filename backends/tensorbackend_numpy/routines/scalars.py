"""The scalar vocabulary of routines in LLVM IR, where it goes beyond that of kernels."""

from __future__ import annotations

import math
import struct

from tensorbackend.kernels.form import BYTES, Let
from tensorbackend_numpy.codegen import arithmetic
from tensorbackend_numpy.native.ir import Function, Value
from tensorbackend_numpy.native.ir import type_of as type_in_lanes
from tensorbackend_numpy.native.machine import Processor
from tensorbackend_numpy.routines.division import bits_of, floor_divided, resized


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
        return resized(operands[0], bits_of(scalar))
    if let.op in ("floor_div", "floor_mod"):
        return floor_divided(operands[0], operands[1], last is not None)[let.op == "floor_mod"]
    if let.op == "shr" and last is not None and let.dtype.startswith("int") and 0 <= last < bits_of(scalar):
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
