"""Independent calls to LAPACK on an engine's workers, so that BLAS's own threads need not wake."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from tensorbackend.ops.linalg import lapack
from tensorbackend_numpy.native.c_runtime import function_address
from tensorbackend_numpy.native.driver import driver
from tensorbackend_numpy.native.ir import WORD, Module
from tensorbackend_numpy.native.machine import Code, Processor
from tensorbackend_numpy.native.table import ADDRESS, Cut, Grid, address_of, encode
from tensorbackend_numpy.native.workers import Workers
from tensorbackend_numpy.products.blas import BLAS_THREADS, blas

# A call is a routine, the addresses of its arguments, and then the values of those that are not arrays. A routine
# ignores the addresses that it does not take.
_ARGUMENTS = 14
_CALL_WORDS = 1 + 2 * _ARGUMENTS
_MULTIPLICATION_NS = 0.08
_NEVER = 1 << 62


@cache
def _caller(processor: Processor) -> Code:
    """Its frame holds the address of a task's first call. Its one number is how many calls a task has."""
    module = Module()
    with module.function("task", "ptr", "ptr") as code:
        frame, numbers = code.arguments
        with code.range(0, numbers[0]) as index:
            call = frame.pointer(0).word(index * _CALL_WORDS)
            code.call(call.pointer(0), *[call.pointer(1 + place) for place in range(_ARGUMENTS)])
    return Code(str(module), processor, ("task",), optimise=False)


def share(tasks: Sequence[lapack.Task], work: int, workers: Workers, processor: Processor) -> None:
    """A `lapack.Share`."""
    threads = blas().threads
    if threads is None or not lapack.is_numpys():
        lapack.in_turn(tasks, work)
        return
    length, words = len(tasks[0]), _encoded([call for task in tasks for call in task])
    cuts = [Cut(len(tasks), 0, 1, [length * _CALL_WORDS * WORD])]
    function, nanoseconds = _caller(processor).addresses["task"], work * _MULTIPLICATION_NS
    step = Grid(function, [(ADDRESS, address_of(words))], 1, [length], nanoseconds, cuts)
    step = step._replace(most_threads=BLAS_THREADS, blas_threads=address_of(threads))
    table = encode([step], _NEVER, workers.address)
    driver().builtin(address_of(table), workers.start)()


def _encoded(calls: Sequence[lapack.Arguments]) -> array[int]:
    words = array("q", bytes(len(calls) * _CALL_WORDS * WORD))
    for start, (name, dtype, *arguments) in zip(range(0, len(words), _CALL_WORDS), calls, strict=True):
        assert len(arguments) <= _ARGUMENTS
        words[start] = _address(name, dtype)
        values = address_of(words) + _ARGUMENTS * WORD
        for place, argument in enumerate(arguments, start + 1):
            if isinstance(argument, int | bytes):
                words[place + _ARGUMENTS] = argument if isinstance(argument, int) else ord(argument)
                words[place] = values + place * WORD
            else:
                words[place] = argument.ctypes.data
    return words


@cache
def _address(name: str, dtype: np.dtype[Any]) -> int:
    return function_address(lapack.routine(name, dtype))
