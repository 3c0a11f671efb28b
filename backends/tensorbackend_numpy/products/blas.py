"""Find a BLAS: the one that NumPy has loaded if possible, so that the process has one set of BLAS threads."""

from __future__ import annotations

import ctypes
import itertools
import os
from array import array
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tensorbackend.ops.linalg.lapack import address_in_scipy, libraries_of
from tensorbackend_numpy.native.c_runtime import function_address
from tensorbackend_numpy.native.driver import BlasThreads
from tensorbackend_numpy.native.machine import LOCK

BLAS_THREADS = 64
"""OpenBLAS has work space for only so many callers at once."""

_ROUTINES = [letter + name for letter in "sdcz" for name in ("gemm", "gemv", "syrk", "copy")]

# How builds of BLAS spell a Fortran routine and OpenBLAS's own functions, and the bits in their integers.
_SPELLINGS = (
    ("scipy_{}_64_", "scipy_openblas_{}64_", 64),
    ("{}_64_", "openblas_{}64_", 64),
    ("scipy_{}_", "scipy_openblas_{}", 32),
    ("{}_", "openblas_{}", 32),
)


class Blas(NamedTuple):
    routines: dict[str, int]
    """Addresses. Fortran takes integers by address, so a little-endian int64 serves for either width."""
    largest: int
    """The largest extent or stride that it takes."""
    threads: array[int] | None = None
    """A `BlasThreads`, if its threads can be held back. Otherwise they do the sharing out, and ours stay away."""


_found: list[Blas] = []


def numpy_blas() -> Blas | None:
    with suppress(OSError, AttributeError):
        libraries = libraries_of(np._core._multiarray_umath.__file__)  # type: ignore[attr-defined]
        for library, (routine, control, bits) in itertools.product(libraries, _SPELLINGS):
            if all(hasattr(library, routine.format(name)) for name in _ROUTINES):
                routines = {name: function_address(library[routine.format(name)]) for name in _ROUTINES}
                return Blas(routines, (1 << bits - 1) - 1, _thread_control(library, control))
    return None


def _thread_control(library: ctypes.CDLL, spelling: str) -> array[int] | None:
    try:
        get, set_, kind = (
            library[spelling.format(name)] for name in ("get_num_threads", "set_num_threads", "get_parallel")
        )
    except AttributeError:
        return None
    if kind() != 1:  # Only with its own threads, rather than OpenMP's or none, is the count that of the whole process.
        return None
    state = array("q", [function_address(get), function_address(set_), 0, 0, 0])

    def release_in_child() -> None:
        if state[BlasThreads.HOLDERS]:
            state[BlasThreads.HOLDERS] = 0
            set_(state[BlasThreads.SAVED])

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=release_in_child)
    return state


def scipy_blas() -> Blas:
    return Blas({name: address_in_scipy(name) for name in _ROUTINES}, (1 << 31) - 1)


def blas() -> Blas:
    if not _found:
        with LOCK:  # Threads that race through a cache each get their own answer, and so would their own count.
            _found[:] = _found or [numpy_blas() or scipy_blas()]
    return _found[0]
