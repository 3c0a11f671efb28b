"""Operands for kernel tests."""

import ctypes
import mmap
import os
from math import prod

import numpy as np

DTYPES = [np.dtype(code) for code in "?bhiqBHIQfdFD"]


def _forbid(address, size):
    if os.name == "nt":
        no_access = 1
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def fenced(shape, dtype):
    """An array that ends where unreadable memory begins, so that a step past its end is a crash."""
    size = prod(shape) * np.dtype(dtype).itemsize
    room = size + -size % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    _forbid(ctypes.c_void_p(memory.ctypes.data + room), ctypes.c_size_t(mmap.PAGESIZE))
    array = memory[room - size : room].view(dtype).reshape(shape)
    array[...] = 1 if array.dtype.kind in "biu" else np.nan
    return array


def random(shape, dtype="float64", seed=0):
    """Fenced small whole numbers, which every order of adding gives the same sum for."""
    rng = np.random.default_rng(seed)
    array = fenced(shape, dtype)
    array[...] = rng.integers(0, 2, shape) if array.dtype == bool else rng.integers(-9, 10, shape).astype(dtype)
    if array.dtype.kind == "c":
        array.imag = rng.integers(-9, 10, shape)
    return array
