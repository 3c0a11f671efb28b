"""The loop form's scalar vocabulary in LLVM IR. An operation gives a vector if any of its operands is one."""

from __future__ import annotations

import struct

from tensorbackend.kernels.form import FLOATS, FUNCTIONS, Combine, Let, Statement
from tensorbackend_numpy.native.ir import BITS, Function, Value
from tensorbackend_numpy.native.machine import Processor

TYPES = {"bool": "i1", "float32": "float", "float64": "double"} | {
    f"{sign}int{bits}": f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}

# The instruction for floats, for signed integers, and for unsigned integers and bool.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
}
_COMPARISONS = {
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {"abs": "fabs"} | {name: name for name in ("fma", "sqrt", "copysign", "floor", "ceil", "trunc", "rint")}

CHAIN = "chain"
"""Beyond the vocabulary: a product in which zero times anything is +0.0."""
QUICK_CHAIN = "quick chain"
"""The same, or else NaN."""


def _kind(dtype: str) -> int:
    return 0 if dtype in FLOATS else 1 if dtype.startswith("int") else 2


def constant(code: Function, dtype: str, literal: int) -> Value:
    """From an integer, or from the bits of a float."""
    scalar = TYPES[dtype]
    if dtype in FLOATS:
        return code.constant(f"bitcast (i{BITS[scalar]} {literal} to {scalar})", scalar)
    return code.constant(int(literal), scalar)


def is_call(statement: Statement) -> bool:
    """Whether it is a math function, which takes tens of instructions."""
    if not isinstance(statement, Let):
        return False
    return statement.op in FUNCTIONS or (statement.op == "rem" and statement.dtype in FLOATS)


def apply(op: str, dtype: str, operand_dtype: str, operands: list[Value]) -> Value:
    """One operation whose result is a `dtype` and whose last operand is an `operand_dtype`. Not for `is_call`."""
    first, code = operands[0], operands[0].code
    if op in _BINARY:
        result = first.binary(_BINARY[op][_kind(dtype)], operands[1])
        return _freeze(result) if op in ("shl", "shr") else result
    if op in _COMPARISONS:
        return first.binary(_COMPARISONS[op][_kind(operand_dtype)], operands[1], "i1")
    if op in _INTRINSICS:
        return code.intrinsic(_INTRINSICS[op], *operands)
    if op == QUICK_CHAIN:
        return code.intrinsic("fma", *operands, first.like("0.0"))
    if op == CHAIN:
        x, y = (factor.binary("fcmp oeq", factor.like("0.0"), "i1") for factor in operands)
        return (x | y).select(code.constant("0.0", first.scalar), first.binary("fmul", operands[1]))
    if op == "neg":
        return code.let(first.scalar, first.lanes, f"fneg {first}") if dtype in FLOATS else first.like(0) - first
    if op == "not":
        return ~first
    if op == "select":
        return first.select(operands[1], operands[2])
    if op == "bitcast":
        return _bitcast(first, dtype)
    assert op == "cast", op
    return cast(first, operand_dtype, dtype)


def _freeze(value: Value) -> Value:
    """Any value, where LLVM's "poison" would let it delete the code that uses it."""
    return value.code.let(value.scalar, value.lanes, f"freeze {value}")


def _bitcast(value: Value, dtype: str) -> Value:
    if value.scalar == "i1":
        return cast(value, "bool", dtype)
    return value.ne(0) if dtype == "bool" else value.convert("bitcast", TYPES[dtype])


def cast(value: Value, source: str, target: str) -> Value:
    scalar = TYPES[target]
    if value.scalar == scalar:
        return value
    if target == "bool":
        return value.binary("fcmp une", value.like("0.0"), "i1") if source in FLOATS else value.ne(0)
    widens = BITS[scalar] > BITS[value.scalar]
    if source in FLOATS and target in FLOATS:
        return value.convert("fpext" if widens else "fptrunc", scalar)
    if source in FLOATS:
        return _freeze(value.convert("fptosi" if _kind(target) == 1 else "fptoui", scalar))
    if target in FLOATS:
        return value.convert("sitofp" if _kind(source) == 1 else "uitofp", scalar)
    return value.convert(("sext" if _kind(source) == 1 else "zext") if widens else "trunc", scalar)


def call(name: str, dtype: str, operands: list[Value], processor: Processor, inline: bool) -> Value:
    # Imported late, because the first call of a function waits for every module that it loads.
    from tensorbackend_numpy.vector_math import math_function

    code, lanes = operands[0].code, max(operand.lanes for operand in operands)
    symbol, definitions = math_function(name, dtype, lanes or 1, processor.has_fma)
    code.module.definitions.update(definitions)
    vectors = [operand.spread(lanes or 1) for operand in operands]
    result = code.call(
        symbol, *vectors, returns=TYPES[dtype], lanes=lanes or 1, attributes="" if inline else "noinline"
    )
    return result if lanes else result.lane(0)


def identity(code: Function, how: Combine, dtype: str) -> Value:
    if dtype in FLOATS:
        number = {"sum": 0.0, "prod": 1.0, "max": float("-inf"), "min": float("inf")}[how]
        # LLVM spells the constants of both float types as doubles.
        return code.constant("0x" + struct.pack(">d", number).hex(), TYPES[dtype])
    count = 1 << BITS[TYPES[dtype]]
    least = -count // 2 if _kind(dtype) == 1 else 0
    return constant(code, dtype, {"sum": 0, "prod": 1, "max": least, "min": least + count - 1}[how])


def combine(how: Combine, dtype: str, total: Value, value: Value) -> Value:
    if dtype == "bool":
        return total | value if how in ("sum", "max") else total & value
    if how in ("sum", "prod"):
        return total.binary(_BINARY["add" if how == "sum" else "mul"][_kind(dtype)], value)
    if dtype not in FLOATS:
        return total.code.intrinsic(("s" if _kind(dtype) == 1 else "u") + how, total, value)
    # Half the instructions of llvm.maximum, which also orders the two zeros. A NaN total loses no comparison.
    better = value.binary("fcmp ogt" if how == "max" else "fcmp olt", total, "i1").select(value, total)
    return value.binary("fcmp uno", value, "i1").select(value, better)
