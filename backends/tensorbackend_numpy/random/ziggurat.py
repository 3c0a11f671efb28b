"""The common case of a `Generator`'s normal and exponential numbers, in line and with no branch on the sign.

A draw of 64 bits gives a layer and a magnitude. Below the layer's limit, the answer is the magnitude times the layer's
width. Both are found by showing NumPy's function chosen bits, and it is left all other cases.
"""

from __future__ import annotations

import ctypes
import random
from dataclasses import dataclass
from functools import cache

from tensorbackend_numpy.native.ir import Module, Value, Variable
from tensorbackend_numpy.random import exported
from tensorbackend_numpy.random.generators import RETURNS, Bits, Stream, next_of

_LAYERS = 256
# The words after those of a stand-in for a `bitgen_t`, which first gives again the bits that were taken.
_REAL, _TAKEN, _IS_PENDING = range(Bits.END, Bits.END + 3)


@dataclass(frozen=True)
class Ziggurat:
    """NumPy's name for a distribution, and the bits that it uses for each purpose."""

    name: str
    layer: int
    magnitude: int
    magnitude_bits: int
    sign: int | None

    def __call__(self, stream: Value) -> Value:
        code, module, bits = stream.code, stream.code.module, stream.pointer(Stream.BITS.value)
        if (table := f"{self.name}_layers") not in module.definitions:
            rows = [f"{{double, i64}} {{{code.real(width)}, i64 {limit}}}" for width, limit in _layers(self)]
            module.definitions[table] = f"@{table} = private constant [{_LAYERS} x {{double, i64}}] [{', '.join(rows)}]"
            _define_rare_case(module, self.name)
        taken = next_of(bits, Bits.UINT64)
        layer = Value(code, "ptr", 0, f"@{table}").word((taken.binary("lshr", self.layer) & _LAYERS - 1) * 2)
        magnitude = taken.binary("lshr", self.magnitude) & 2**self.magnitude_bits - 1
        number = magnitude.convert("sitofp", "double").binary("fmul", layer.load("double"))
        if self.sign is not None:
            sign = taken.binary("lshr", self.sign).binary("shl", 63)
            number = (number.convert("bitcast", "i64") | sign).convert("bitcast", "double")
        result = Variable(number)
        with code.when(~(magnitude < layer[1]), is_rare=True):
            result.set(code.call(f"rare_{self.name}", bits, taken, returns="double"))
        return result.get()


NORMAL = Ziggurat("standard_normal", layer=0, magnitude=9, magnitude_bits=52, sign=8)
EXPONENTIAL = Ziggurat("standard_exponential", layer=3, magnitude=11, magnitude_bits=53, sign=None)


def _define_rare_case(module: Module, name: str) -> None:
    for kind, returns in RETURNS.items():
        with module.function(f"replay_{kind.name}", "ptr", returns=returns) as code:
            (replay,) = code.arguments
            if kind is Bits.UINT64:
                with code.when(replay[_IS_PENDING].ne(0)):
                    replay[_IS_PENDING] = 0
                    code.give(replay[_TAKEN])
            code.give(next_of(replay.pointer(_REAL), kind))
    with module.function(f"rare_{name}", "ptr", "i64", returns="double", attributes="noinline") as code:
        replay = code.reserve(f"[{_IS_PENDING + 1} x i64]")
        replay[Bits.STATE.value], replay[_IS_PENDING] = replay, 1
        replay[_REAL], replay[_TAKEN] = code.arguments
        for kind in RETURNS:
            replay[kind.value] = Value(code, "ptr", 0, f"@replay_{kind.name}")
        code.give(exported.call(name, replay, returns="double"))


@cache
def _layers(ziggurat: Ziggurat) -> list[tuple[float, int]]:
    """The width of each, and a limit that is no more than NumPy's."""
    function = ctypes.PYFUNCTYPE(ctypes.c_double, ctypes.c_void_p)(exported.address(f"random_{ziggurat.name}"))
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
        script[:], before = [layer << ziggurat.layer | magnitude << ziggurat.magnitude], calls
        return function(bits), calls == before + 1

    widths, layers = [answer(layer, 1)[0] for layer in range(_LAYERS)], []
    for layer, width in enumerate(widths):
        # What lies under the layer above is under the curve too.
        share = widths[layer - 1] / width if width > 0 else 0
        limit = int(share * (1 - 1e-9) * 2**ziggurat.magnitude_bits) if 0 < share < 1 else 0
        layers.append((width, limit if limit and answer(layer, limit) == (limit * width, True) else 0))
    return layers
