"""The common case of `Generator.standard_normal`, in line and with no branch on the sign, which NumPy's mispredicts.

A draw of 64 bits gives a layer, a sign and a magnitude. Below the layer's limit, the answer is the magnitude times the
layer's width. Both are found by showing NumPy's function chosen bits, and it is left all other cases.
"""

from __future__ import annotations

import ctypes
import random
from functools import cache

from tensorbackend_numpy.native.ir import Module, Value, Variable
from tensorbackend_numpy.random import exported
from tensorbackend_numpy.random.generators import RETURNS, Bits, next_of

_LAYERS, _SIGN_BIT, _MAGNITUDE_BITS = 256, 8, 52
# The words after those of a stand-in for a `bitgen_t`, which first gives again the bits that were taken.
_REAL, _TAKEN, _IS_PENDING = range(Bits.END, Bits.END + 3)


def standard_normal(bits: Value) -> Value:
    code, module = bits.code, bits.code.module
    if "normal_layers" not in module.definitions:
        words = [f"double {code.real(width).text}, i64 {limit}" for width, limit in _layers()]
        rows = ", ".join(f"{{double, i64}} {{{row}}}" for row in words)
        module.definitions["normal_layers"] = (
            f"@normal_layers = private constant [{_LAYERS} x {{double, i64}}] [{rows}]"
        )
        _define_rare_case(module)
    taken = next_of(bits, Bits.UINT64)
    layer = Value(code, "ptr", 0, "@normal_layers").word((taken & _LAYERS - 1) * 2)
    magnitude = taken.binary("lshr", _SIGN_BIT + 1) & 2**_MAGNITUDE_BITS - 1
    size = magnitude.convert("sitofp", "double").binary("fmul", layer.load("double"))
    sign = taken.binary("lshr", _SIGN_BIT).binary("shl", 63)
    result = Variable((size.convert("bitcast", "i64") | sign).convert("bitcast", "double"))
    with code.when(~(magnitude < layer[1]), is_rare=True):
        result.set(code.call("rare_normal", bits, taken, returns="double"))
    return result.get()


def _define_rare_case(module: Module) -> None:
    for kind, returns in RETURNS.items():
        with module.function(f"replay_{kind.name}", "ptr", returns=returns) as code:
            (replay,) = code.arguments
            if kind is Bits.UINT64:
                with code.when(replay[_IS_PENDING].ne(0)):
                    replay[_IS_PENDING] = 0
                    code.give(replay[_TAKEN])
            code.give(next_of(replay.pointer(_REAL), kind))
    with module.function("rare_normal", "ptr", "i64", returns="double", attributes="noinline") as code:
        replay = code.reserve(f"[{_IS_PENDING + 1} x i64]")
        replay[Bits.STATE.value], replay[_IS_PENDING] = replay, 1
        replay[_REAL], replay[_TAKEN] = code.arguments
        for kind in RETURNS:
            replay[kind.value] = Value(code, "ptr", 0, f"@replay_{kind.name}")
        code.give(exported.call("standard_normal", replay, returns="double"))


@cache
def _layers() -> list[tuple[float, int]]:
    """The width of each, and a limit that is no more than NumPy's."""
    normal = ctypes.PYFUNCTYPE(ctypes.c_double, ctypes.c_void_p)(exported.address("random_standard_normal"))
    others, script = random.Random(0), list[int]()
    calls = 0

    def integer(_: int) -> int:
        nonlocal calls
        calls += 1
        return script.pop() if script else others.getrandbits(64)

    whole = ctypes.PYFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p)(integer)
    real = ctypes.PYFUNCTYPE(ctypes.c_double, ctypes.c_void_p)(lambda state: (integer(state) >> 11) / 2**53)
    bits = (ctypes.c_void_p * Bits.END)()
    for kind in RETURNS:
        bits[kind] = ctypes.cast(real if kind is Bits.DOUBLE else whole, ctypes.c_void_p)

    def answer(layer: int, magnitude: int) -> tuple[float, bool]:
        """With whether those bits were all that it took."""
        script[:], before = [layer | magnitude << _SIGN_BIT + 1], calls
        return normal(bits), calls == before + 1

    widths, layers = [answer(layer, 1)[0] for layer in range(_LAYERS)], []
    for layer, width in enumerate(widths):
        # What lies under the layer above is under the curve too.
        share = widths[layer - 1] / width if width > 0 else 0
        limit = int(share * (1 - 1e-9) * 2**_MAGNITUDE_BITS) if 0 < share < 1 else 0
        layers.append((width, limit if limit and answer(layer, limit) == (limit * width, True) else 0))
    return layers
