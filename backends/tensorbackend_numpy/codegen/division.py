"""Integer division of vectors. Processors have none, and divide floats several times as fast as integers one by one.

The rounded quotient of two integers that a float holds exactly never reaches the next whole number, so truncating it
gives the integer quotient.
"""

from __future__ import annotations

from tensorbackend.kernels.form import BYTES
from tensorbackend_numpy.codegen.arithmetic import apply, cast, constant
from tensorbackend_numpy.native.ir import Value, Variable

_SMALL = 1 << 51
"""Integers of less than this size are the low bits of a double, once `_SHIFT` is added."""
_SHIFT = 0x4338000000000000
"""The bits of 1.5 * 2**52."""


def divide(op: str, dtype: str, x: Value, y: Value) -> Value:
    """The loop form's "div" or "rem", for integers of which at least one is a vector."""
    if BYTES[dtype] < 8:
        real = "float32" if BYTES[dtype] < 4 else "float64"
        quotient = cast(cast(x, dtype, real).binary("fdiv", cast(y, dtype, real)), real, dtype)
    else:
        quotient = _wide_quotient(dtype, x, y)
    return quotient if op == "div" else x - quotient * y


def _wide_quotient(dtype: str, x: Value, y: Value) -> Value:
    code, lanes = x.code, x.lanes or y.lanes
    shift = constant(code, "float64", _SHIFT)
    dividend, divisor = ((each + _SHIFT).convert("bitcast", "double").binary("fsub", shift) for each in (x, y))
    whole = code.intrinsic("trunc", dividend.binary("fdiv", divisor))
    quotient = Variable(whole.binary("fadd", shift).convert("bitcast", "i64") - _SHIFT)
    # Moved up by half the range, a small signed integer has no high bits.
    lift = _SMALL // 2 if dtype == "int64" else 0
    high_bits = ((x + lift) | (y + lift)) & -_SMALL
    with code.when(code.call(f"llvm.vector.reduce.or.v{lanes}i64", high_bits, returns="i64").ne(0)):
        quotient.set(apply("div", dtype, dtype, [x, y]))
    return quotient.get()
