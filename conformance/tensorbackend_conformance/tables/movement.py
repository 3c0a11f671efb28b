"""Primitives that make or move elements. What they move keeps every bit."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tensorbackend.ops.checks import AsSize, Budget, CheckIndex, Require
from tensorbackend.ops.creation import Constant, Iota, SizeValue
from tensorbackend.ops.indexing import Gather, Nonzero, Scatter
from tensorbackend.ops.views import Barrier, Broadcast, Concatenate, Copy, Reshape, Slice, Transpose, Update
from tensorbackend.program.dtypes import DTYPES, NAMES
from tensorbackend_conformance.rows import Row, of_kinds
from tensorbackend_conformance.rules import bits, equal, near
from tensorbackend_conformance.samples import Sample, edges, fixed, noise, spiked

# Results of one shape share a kernel, so most are 7 by 77: the widest vectors, and a tail.
MATRIX, OTHER, TALL, ROW, LARGE = map(noise, [(7, 77), (7, 77), (77, 7), (1, 77), (15, 81)], range(5))
TOP, BOTTOM = noise((2, 77), 5), noise((5, 77), 6)


def _updated(base: np.ndarray, new: np.ndarray) -> np.ndarray:
    result = base.copy()
    result[5:1:-3] = new
    return result


def _constant(value: np.generic) -> Row:
    return Row(Constant(value), [], lambda: value, [value.dtype.name], bits)


VIEWS = [
    Row(Copy(), [MATRIX], np.copy, NAMES, bits),
    Row(Barrier(1), [OTHER, MATRIX], lambda x, _: x, NAMES, bits, shift=None),
    Row(Transpose((1, 0)), [TALL], np.transpose, NAMES, bits),
    Row(Concatenate(0), [TOP, BOTTOM], lambda *parts: np.concatenate(parts), NAMES, bits),
    Row(Update((5, 0), (-3, 1)), [MATRIX, TOP], _updated, NAMES, bits),
    Row(
        lambda row, like: Broadcast(like.shape)(row),
        [ROW, MATRIX],
        lambda row, like: np.broadcast_to(row, like.shape),
        rule=bits,
        primitive=Broadcast,
    ),
    Row(lambda x: Reshape(x.shape[::-1])(x), [TALL], lambda x: x.reshape(x.shape[::-1]), rule=bits, primitive=Reshape),
    Row(
        lambda x, like: Slice((13, 3), (-2, 1), like.shape)(x),
        [LARGE, MATRIX],
        lambda x, _: x[13::-2, 3:80],
        rule=bits,
        primitive=Slice,
    ),
    *(_constant(edges(dtype)[place]) for dtype in DTYPES.values() for place in (-1, len(edges(dtype)) // 2)),
    Row(lambda x: Iota(x.shape[1])(), [MATRIX], lambda x: np.arange(x.shape[1]), ["int64"], primitive=Iota),
    Row(
        lambda x: SizeValue(x.size - 300)(), [MATRIX], lambda x: np.int64(x.size - 300), ["int64"], primitive=SizeValue
    ),
]


def _positions(count: int, low: int, high: int) -> Sample:
    return fixed(np.random.default_rng(count + high).integers(low, high, count), "int64")


def _gathered(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    inside = (rows >= 0) & (rows < len(x))
    return np.where(inside[:, None], x[np.where(inside, rows, 0)], np.zeros((), x.dtype))


def _scattered(join: Any, base: np.ndarray, new: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    result = base.copy()
    for value, *at in zip(new, *indices, strict=True):
        if all(0 <= index < length for index, length in zip(at, base.shape, strict=False)):
            result[tuple(at)] = value if join is None else join(result[tuple(at)], value)
    return result


# They repeat, and the strays lie outside: such a position reads as zero and is not written.
STRAYS, ROWS, COLUMNS = _positions(15, -2, 9), _positions(101, 0, 7), _positions(101, 0, 77)
BASE, NEW = spiked((7, 77), 7), spiked((101,), 9)
SOME = ("bool", "int8", "uint64", "float16", "float64", "complex128")

INDEXING = [
    Row(Gather(), [MATRIX, STRAYS], _gathered, NAMES, bits, note="of rows"),
    Row(Gather(), [MATRIX, ROWS, COLUMNS], lambda x, i, j: x[i, j], SOME, bits, note="of elements"),
    Row(Scatter(), [MATRIX, noise((15, 77), 9), STRAYS], partial(_scattered, None), NAMES, bits),
    Row(Scatter("sum"), [BASE, NEW, ROWS, COLUMNS], partial(_scattered, np.add), NAMES, near(4)),
    Row(Scatter("prod"), [BASE, NEW, ROWS, COLUMNS], partial(_scattered, np.multiply), SOME, near(4)),
    Row(Scatter("max"), [BASE, NEW, ROWS, COLUMNS], partial(_scattered, np.maximum), SOME, equal),
    Row(Scatter("min"), [BASE, NEW, ROWS, COLUMNS], partial(_scattered, np.minimum), SOME, equal),
    Row(Nonzero(), [NEW], np.flatnonzero, ["bool"]),
    Row(Nonzero(), [fixed([0, 0, 0])], np.flatnonzero, ["bool"], note="of none"),
    Row(AsSize(), [fixed(5)], np.copy, ["int64"]),
    Row(Budget(), [fixed(5)], np.copy, ["int64"]),
    Row(Require("value", "it holds"), [fixed(True)], lambda _: (), ["bool"]),
    Row(Require("value", "it fails"), [fixed(False)], ValueError, ["bool"]),
    Row(Require("linalg", "it fails"), [fixed(False)], np.linalg.LinAlgError, ["bool"]),
    Row(CheckIndex(0, 7), [fixed(0), fixed(6)], lambda *_: (), of_kinds("iu")),
    Row(CheckIndex(0, 7), [fixed(-7), fixed(6)], lambda *_: (), of_kinds("i")),
    Row(CheckIndex(0, 7), [fixed(0), fixed(7)], IndexError, of_kinds("iu")),
    Row(CheckIndex(0, 7), [fixed(-8), fixed(6)], IndexError, of_kinds("i")),
]
