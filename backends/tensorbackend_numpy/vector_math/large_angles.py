"""float64 sin, cos and tan for arguments that the vector versions cannot reduce.

The C library is good except very near to a multiple of pi/2, where glibc loses bits. A result that is tiny there is,
up to its sign, the distance to that multiple, and a huge one is its reciprocal. Integer arithmetic gives it in full.
"""

from __future__ import annotations

import math

from tensorbackend_numpy.vector_math.builder import DOUBLE, Function
from tensorbackend_numpy.vector_math.coefficients import TWO_OVER_PI

# With an exponent field of 8j + k, x is (mantissa << k) 2^(8j - 1075). The fraction of x 2/pi then takes only the
# 192 bits of 2/pi that start at byte 255 - j of this table: higher ones add whole numbers, and lower ones nothing.
_TABLE = f"@tb.two_over_pi = internal constant i1216 {int(TWO_OVER_PI * 2 ** (8 * 255 - 1075 + 192))}\n"

_REFINER = f"""\
define internal double @tb.large_angle(double %plain, double %x) noinline nounwind optnone {{
  %bits = bitcast double %x to i64
  %field = lshr i64 %bits, 52
  %k = and i64 %field, 7
  %signed_j = lshr i64 %field, 3
  %j = and i64 %signed_j, 255
  %stored = and i64 %bits, {2**52 - 1}
  %mantissa = or i64 %stored, {2**52}
  %shifted = shl i64 %mantissa, %k
  %factor = zext i64 %shifted to i192
  %byte = sub i64 255, %j
  %place = getelementptr i8, ptr @tb.two_over_pi, i64 %byte
  %window = load i192, ptr %place, align 1
  %fraction = mul i192 %factor, %window
  %sign = ashr i192 %fraction, 191
  %size = xor i192 %fraction, %sign
  %top = lshr i192 %size, 128
  %middle = lshr i192 %size, 64
  %top_word = trunc i192 %top to i64
  %middle_word = trunc i192 %middle to i64
  %high = sitofp i64 %top_word to double
  %unscaled_low = uitofp i64 %middle_word to double
  %low = fmul double %unscaled_low, 0x{DOUBLE.bits(2.0**-64):016X}
  %sum = fadd double %high, %low
  %distance = fmul double %sum, 0x{DOUBLE.bits(math.pi / 2 * 2.0**-64):016X}
  %precise = call double @llvm.copysign.f64(double %distance, double %plain)
  %square = fmul double %plain, %plain
  %near_zero = fcmp olt double %square, 1.0e-20
  %near_pole = fcmp ogt double %square, 1.0e20
  %reciprocal = fdiv double 1.0, %precise
  %unless_pole = select i1 %near_zero, double %precise, double %plain
  %result = select i1 %near_pole, double %reciprocal, double %unless_pole
  ret double %result
}}
"""


def refiner(function: Function) -> str:
    """Define the function that improves the C library's answer at |x| of 2^20 or more, and give its symbol."""
    function.needs["llvm.copysign.f64"] = "declare double @llvm.copysign.f64(double, double)\n"
    function.needs["tb.two_over_pi"] = _TABLE
    function.needs["tb.large_angle"] = _REFINER
    return "tb.large_angle"
