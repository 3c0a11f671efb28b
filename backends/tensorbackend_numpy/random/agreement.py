"""Holds each sampler to the installed NumPy before it is used: the same bits, and the same state afterwards."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import numpy as np

from tensorbackend.ops.random import state_of, throwaway
from tensorbackend_numpy.codegen.arithmetic import TYPES
from tensorbackend_numpy.native.ir import Module
from tensorbackend_numpy.native.machine import Code, host
from tensorbackend_numpy.random import exported
from tensorbackend_numpy.random.generators import Streams
from tensorbackend_numpy.random.samplers import SAMPLERS, Write, write

# Odd, so that half of a 64-bit draw, or a spare normal number, is left over for the next example.
_DRAWS = 1001
_FEW = 16
_Fill = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


@cache
def agreeing_way(name: str) -> Write | None:
    """None if Python has to make such draws."""
    for way in SAMPLERS[name].ways if name in SAMPLERS else ():
        try:
            if _agrees(name, way):
                return way
        except exported.Unavailable:
            continue
    return None


def _agrees(name: str, way: Write) -> bool:
    owner, method, *dtype = name.split(".")
    ours, theirs = throwaway(owner), throwaway(owner)  # type: ignore[arg-type]
    if method == "permutation":
        got, wanted = _shuffled(way, ours, list(range(_DRAWS))), theirs.permutation(_DRAWS)
    elif method == "distinct":
        got = np.array([_distinct(way, ours, count) for count in (_FEW, 20, 10**6)])
        wanted = np.array([theirs.choice(count, _FEW, replace=False) for count in (_FEW, 20, 10**6)])
    elif method == "choice":
        p = np.arange(10) / 45
        got = np.searchsorted(p.cumsum() / p.cumsum()[-1], _sampled(way, ours, [], _DRAWS), side="right")
        wanted = theirs.choice(len(p), _DRAWS, p=p)
    else:
        examples, options = SAMPLERS[name].examples, {"dtype": dtype[0]} if dtype else {}
        columns = [np.repeat(column, _DRAWS) for column in zip(*examples, strict=True)]
        got = _sampled(way, ours, columns, _DRAWS * len(examples))
        if method == "randint":
            options = {"dtype": "int64"}
        wanted = np.concatenate([getattr(theirs, method)(*each, size=_DRAWS, **options) for each in examples])
    return np.array_equal(got, wanted) and repr(state_of(ours)) == repr(state_of(theirs))


def _shuffled(way: Write, generator: Any, items: list[int]) -> np.ndarray:
    lasts = np.arange(len(items) - 1, 0, -1)
    for last, other in zip(lasts.tolist(), _sampled(way, generator, [lasts], len(lasts)).tolist(), strict=True):
        items[last], items[other] = items[other], items[last]
    return np.array(items)


def _distinct(way: Write, generator: Any, count: int) -> np.ndarray:
    chosen, largest = list[int](), np.arange(count - _FEW, count)
    for most, drawn in zip(largest.tolist(), _sampled(way, generator, [largest], _FEW).tolist(), strict=True):
        chosen.append(most if drawn in chosen else drawn)
    return _shuffled(way, generator, chosen)


def _sampled(way: Write, generator: Any, columns: list[np.ndarray], count: int) -> np.ndarray:
    """`columns` has the values of each parameter, as int64 or float64."""
    module = Module()
    with module.function("fill", "ptr", "i64", "ptr", "ptr") as code:
        stream, length, given, results = code.arguments
        with code.range(0, length) as index:
            parameters = [given.word(length * at + index).load(TYPES[x.dtype.name]) for at, x in enumerate(columns)]
            result = write(way, stream, parameters)
            if result.scalar == "float":
                result = result.convert("fpext", "double")
            results[index] = result
    loaded = Code(str(module), host(), ("fill",), exported.imports(module), optimise=False)
    words, streams = np.array([x.view(np.int64) for x in columns], np.int64), Streams([generator])
    drawn = np.empty(count, np.int64 if result.scalar == "i64" else np.float64)
    _Fill(loaded.addresses["fill"])(streams.addresses[0], count, words.ctypes.data, drawn.ctypes.data)
    return drawn
