"""The few routines that `numpy.linalg` does not offer, from the LAPACK that NumPy itself has loaded.

SciPy bundles another copy, whose idle threads spin and slow NumPy's, and ours, to half their speed. It is used only
where NumPy's cannot be found, and for what a SciPy program would have used it for anyway.
"""

from __future__ import annotations

import ctypes
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], np.ndarray]
"""As `np.empty`. An engine passes its pool, because the page faults of fresh memory can cost a third of a call."""

Arguments = tuple[Any, ...]
"""The arguments of `call`."""
Task = Sequence[Arguments]
Share = Callable[[Sequence[Task], int], None]
"""Runs independent tasks of one length, with about so many multiplications in all. An engine uses its threads."""

_MOST_BANDS = 32
_LETTERS = {"f": "s", "d": "d", "F": "c", "D": "z"}
_SPELLING = "scipy_{}_64_"  # In NumPy's wheels.


def libraries_of(extension: str) -> Iterator[ctypes.CDLL]:
    """Where to look for the routines that the file of one of NumPy's extension modules calls."""
    # A symbol is looked for in a library's dependencies too, except on Windows.
    bundled = Path(np.__file__).parent.with_name("numpy.libs").glob("*openblas*.dll") if os.name == "nt" else ()
    return (ctypes.CDLL(str(path)) for path in (extension, *bundled))


@cache
def _numpys() -> ctypes.CDLL | None:
    with suppress(OSError, AttributeError):
        for library in libraries_of(np.linalg._umath_linalg.__file__):
            if all(hasattr(library, _SPELLING.format(name)) for name in ("dgetri", "dtrsm")):
                return library
    return None


def is_numpys() -> bool:
    return _numpys() is not None


@cache
def routine(name: str, dtype: np.dtype[Any]) -> Callable[..., Any]:
    name = _LETTERS[dtype.char] + name
    if (library := _numpys()) is not None:
        return library[_SPELLING.format(name)]
    return ctypes.CFUNCTYPE(None)(address_in_scipy(name))


def address_in_scipy(name: str) -> int:
    """Of a routine of BLAS or LAPACK, such as "dgemm"."""
    from scipy.linalg import cython_blas, cython_lapack

    capsule = {**cython_blas.__pyx_capi__, **cython_lapack.__pyx_capi__}[name]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    opening = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return opening(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule))


@cache
def scipys(name: str, dtype: np.dtype[Any]) -> Callable[..., Any]:
    """SciPy's own wrapper of a routine, for where the result must be SciPy's, or a call must cost next to nothing."""
    from scipy.linalg import lapack

    return getattr(lapack, _LETTERS[dtype.char] + name)


@cache
def for_one_matrix(name: str) -> Callable[..., Any]:
    """A function of `scipy.linalg`, without the wrapper that looks for a stack, which slows a small call."""
    from scipy import linalg

    return inspect.unwrap(getattr(linalg, name))


def integer() -> type[np.signedinteger[Any]]:
    """The dtype of the library's pivots."""
    return np.int32 if _numpys() is None else np.int64


def call(name: str, dtype: np.dtype[Any], *arguments: int | bytes | np.ndarray) -> None:
    """Call a Fortran routine, such as "trsm", at that dtype. Nothing is checked: arrays must be as it expects."""
    number = ctypes.c_int32 if _numpys() is None else ctypes.c_int64

    def by_address(argument: int | bytes | np.ndarray) -> Any:
        if isinstance(argument, np.ndarray):
            return ctypes.c_void_p(argument.ctypes.data)
        return argument if isinstance(argument, bytes) else ctypes.byref(number(argument))

    routine(name, dtype)(*map(by_address, arguments))


def in_turn(tasks: Sequence[Task], work: int) -> None:
    """A `Share` with no threads."""
    for task in tasks:
        for each in task:
            call(*each)


def bands(count: int, least: int) -> list[slice]:
    """So many columns in equal parts of at least `least`: one, or an even number."""
    parts = min(max(count // least // 2 * 2, 1), _MOST_BANDS)
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def fortran(a: np.ndarray) -> np.ndarray:
    """`a` as a routine can read it; a copy only if need be."""
    return np.require(a, requirements=["F", "A"])


def copied(a: np.ndarray, order: str, empty: Allocate) -> np.ndarray:
    """A copy in "C" or "F" order, for a routine to overwrite."""
    copy = empty(a.shape, a.dtype) if order == "C" else empty(a.shape[::-1], a.dtype).T
    copy[...] = a
    return copy
