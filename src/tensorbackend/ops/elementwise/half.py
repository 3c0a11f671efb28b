"""Conversions of float16, which kernels hold as bits. They agree with NumPy's to the bit, NaN payloads included."""

from __future__ import annotations

import numpy as np

from tensorbackend.kernels.scalars import Scalar

_INFINITY = 0x7C00


def from_half(bits: Scalar) -> Scalar:
    """The float32 with the value of these uint16 bits."""
    wide = bits.cast("int32")
    magnitude = wide & 0x7FFF
    normal = (magnitude << 13) + ((127 - 15) << 23)
    subnormal = (magnitude.cast("float32") * 2.0**-24).bitcast("int32")
    unsigned = (magnitude < 0x400).select(subnormal, (magnitude < _INFINITY).select(normal, normal | 0x7F800000))
    return (unsigned | ((wide >> 15) << 31)).bitcast("float32")


def to_half(x: Scalar) -> Scalar:
    """The uint16 bits of the float16 nearest to a float32 or a float64, rounded once, ties to even."""
    info = np.finfo(x.dtype)
    integer = f"int{info.bits}"
    dropped = info.nmant - 10
    size = abs(x)
    bits = size.bitcast(integer)

    rebiased = bits - ((info.maxexp - 16) << info.nmant)
    normal = (rebiased + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
    # Beside this number the last place is 2**-24, so the addition itself does the rounding.
    anchor = x.constant(2.0 ** (info.nmant - 24))
    subnormal = (size + anchor).bitcast(integer) - anchor.bitcast(integer)
    payload = (bits >> dropped) & 0x3FF
    nan = payload.eq(0).select(1, payload) | _INFINITY

    finite = (size < 2.0**-14).select(subnormal, normal)
    unsigned = x.ne(x).select(nan, (size < 65520).select(finite, _INFINITY))
    sign = (x.bitcast(integer) >> (info.bits - 16)) & 0x8000
    return (unsigned | sign).cast("uint16")
