"""What native code needs of NumPy's generators: where their state lies, and their locks."""

from __future__ import annotations

import ctypes
import threading
import time
from array import array
from collections.abc import Sequence
from enum import IntEnum
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from tensorbackend_numpy.native.ir import WORD, Value
from tensorbackend_numpy.native.table import address_of
from tensorbackend_numpy.routines.state import Locks

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_PAUSE = partial(time.sleep, 5e-5)


class Bits(IntEnum):
    """The words of NumPy's `bitgen_t`. Each function takes the first."""

    STATE = 0
    UINT64 = 1
    UINT32 = 2
    DOUBLE = 3
    RAW = 4
    END = 5


class Stream(IntEnum):
    """The words that a sampler is given for its generator."""

    BITS = 0
    GAUSS = 1  # Of a `RandomState`: the address of an int that says whether the next word holds a spare normal number.
    HAS_TOP_BITS = 2  # Its doubles are the top 53 of 64 bits.
    BINOMIAL = 3  # Room for a `binomial_t`, which only saves work and may start as zeros.
    END = 34


RETURNS = {Bits.UINT64: "i64", Bits.UINT32: "i32", Bits.DOUBLE: "double", Bits.RAW: "i64"}


def next_of(bits: Value, kind: Bits) -> Value:
    return bits.code.call(bits.pointer(kind.value), bits.pointer(Bits.STATE.value), returns=RETURNS[kind])


class Streams:
    """The words for some generators, during one call. They hold addresses of objects that this keeps alive."""

    def __init__(self, generators: Sequence[Any]) -> None:
        self._kept: list[Any] = list(generators)
        self.words = array("q", bytes(WORD * Stream.END * len(generators)))
        locks = {}
        for first, generator in zip(range(0, len(self.words), Stream.END), generators, strict=True):
            self._kept.append(bits := generator._bit_generator)
            locks[id(bits.lock)] = bits.lock
            self.words[first + Stream.BITS] = _capsule_pointer(bits.capsule, b"BitGenerator")
            self.words[first + Stream.HAS_TOP_BITS] = _has_top_bits(bits.__class__)
            if type(generator) is np.random.RandomState and (offset := gauss_offset()):
                self.words[first + Stream.GAUSS] = id(generator) + offset
        # Every thread takes them in the same order.
        methods = [method for _, lock in sorted(locks.items()) for method in (lock.acquire, lock.release)]
        self._kept += methods
        self.locks = array("q", [0] * Locks.END + list(map(id, methods)))
        self.locks[Locks.COUNT] = len(locks)
        self.locks[Locks.PAUSE] = id(_PAUSE) * (threading.active_count() > 1)
        self.addresses = address_of(self.words), address_of(self.locks)


@lru_cache(maxsize=16)
def _has_top_bits(kind: Any) -> bool:
    if not kind.__module__.startswith("numpy.random."):
        return False  # There may be no harmless way to make another.
    integers = np.random.Generator(kind(0)).integers(2**64, size=64, dtype=np.uint64)
    return np.array_equal((integers >> 11) * 2.0**-53, np.random.Generator(kind(0)).random(64))


@cache
def gauss_offset() -> int | None:
    """Where in a `RandomState` its spare normal number is flagged.

    Using it where it lies leaves nothing to copy back when Python gets a turn. No header gives the place, so it is
    looked for in one whose spare is known.
    """
    generator, spare = np.random.RandomState(np.random.SFC64(0)), 0.1234567890123

    def places(flag: int, number: float) -> set[int]:
        generator.set_state({**generator.get_state(legacy=False), "has_gauss": flag, "gauss": number})
        return {
            offset
            for offset in range(object.__basicsize__, type(generator).__basicsize__ - WORD, WORD)
            if ctypes.c_int.from_address(id(generator) + offset).value == flag
            and ctypes.c_double.from_address(id(generator) + offset + WORD).value == number
        }

    found = places(1, spare) & places(0, -spare)
    return found.pop() if len(found) == 1 else None
