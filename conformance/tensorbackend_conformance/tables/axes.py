"""Primitives that work along axes: reductions, running totals, sorting and Fourier transforms."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tensorbackend.ops.cumulative import CumulativeMax, CumulativeMin, CumulativeProd, CumulativeSum, Recurrence
from tensorbackend.ops.fft import Fft, InverseRealFft, RealFft
from tensorbackend.ops.order_statistics import OrderStatistics
from tensorbackend.ops.partition import ArgPartition, Partition
from tensorbackend.ops.reductions import FindFirst, Max, Min, Prod, Sum
from tensorbackend.ops.sorting import ArgSort, IsIn, SearchSorted, Sort
from tensorbackend.program.dtypes import NAMES, DType
from tensorbackend_conformance.rows import REALS, WITHOUT_HALF, Row, of_kinds
from tensorbackend_conformance.rules import equal, exact, near
from tensorbackend_conformance.samples import Sample, plain, spaced, spiked

MATRIX, PLAIN, TERMS = spiked((13, 37)), plain((13, 37), 1), plain((13, 37), 2)
# A total is carried from one turn of the widest loop to the next, and then to its tail.
LONG = Sample(spiked((13, 141)).make, PLAIN.make)
SIZES = Sample(lambda dtype: (spaced(dtype, (13, 141)) + 1).astype(dtype), lambda dtype: PLAIN.make(dtype) + 1)
NUMBERS = of_kinds("iufc")
SOME = ("int8", "float32", "complex128")


def _of_size_one(x: np.ndarray) -> np.ndarray:
    """Floats brought near the unit circle, so that a product of them neither vanishes nor overflows."""
    if x.dtype.kind not in "fc":
        return x
    return np.where(np.isfinite(x) & (x != 0), np.sign(x) * (0.9 + abs(x) / 5), x).astype(x.dtype)


FACTORS = Sample(lambda dtype: _of_size_one(LONG.make(dtype)), lambda dtype: _of_size_one(PLAIN.make(dtype)))


def _kept(function: Any, axis: Any, x: np.ndarray) -> np.ndarray:
    return function(x, axis=axis, dtype=x.dtype)


def _recurrence(factors: np.ndarray, terms: np.ndarray) -> np.ndarray:
    result = terms.copy()
    for i in range(1, len(terms)):
        result[i] += np.where((factors[i] == 0) | (result[i - 1] == 0), 0, factors[i] * result[i - 1])
    return result


def _reductions(axes: tuple[int, ...], dtypes: tuple[str, ...]) -> list[Row]:
    numbers = [name for name in dtypes if name != "bool"]
    # Over everything, one NaN would hide all else, and a sum that cancels has few right digits.
    x = SIZES if len(axes) == 2 else LONG
    return [
        Row(Sum(axes), [x], partial(_kept, np.sum, axes), numbers, near(16)),
        Row(Max(axes), [x], partial(np.max, axis=axes), dtypes, equal),
        Row(Min(axes), [x], partial(np.min, axis=axes), dtypes, equal),
        *[Row(Prod(axes), [FACTORS], partial(_kept, np.prod, axes), numbers, near(16))] * (len(axes) == 1),
    ]


REDUCTIONS = [
    *_reductions((1,), NAMES),
    *_reductions((0,), NAMES),
    *_reductions((0, 1), SOME),
    Row(FindFirst(True), [MATRIX], partial(np.argmax, axis=1), ["bool"]),
    Row(FindFirst(False), [MATRIX], partial(np.argmin, axis=1), ["bool"]),
    Row(CumulativeSum(1), [MATRIX], partial(_kept, np.cumsum, 1), NUMBERS, near(16)),
    Row(CumulativeProd(0), [FACTORS], partial(_kept, np.cumprod, 0), NUMBERS, near(16)),
    Row(CumulativeMax(1), [MATRIX], partial(np.maximum.accumulate, axis=1), NAMES, equal),
    Row(CumulativeMin(0), [MATRIX], partial(np.minimum.accumulate, axis=0), NAMES, equal),
    Row(Recurrence(0), [TERMS, MATRIX], _recurrence, NUMBERS, near(16)),
]


def _with_ties(dtype: DType) -> np.ndarray:
    return np.concatenate([MATRIX.make(dtype), MATRIX.make(dtype)[:, ::-2]], axis=1)


def _around(pivot: int, x: Any) -> tuple[Any, ...]:
    """What every partition at `pivot` has in common."""
    return np.sort(x[:, :pivot]), x[:, pivot], np.sort(x[:, pivot + 1 :])


def _picked_by_argpartition(x: Any) -> Any:
    return np.take_along_axis(x, ArgPartition(1, (5,))(x), axis=1)


def _ranks(x: Any) -> np.ndarray:
    return np.arange(3 * int(x.shape[0])).reshape(-1, 3) ** 2 % int(x.shape[1])


TIED = Sample(_with_ties, PLAIN.make)
ASCENDING = Sample(
    lambda dtype: np.sort(MATRIX.make(dtype), axis=None)[::2], lambda dtype: np.sort(spaced(dtype, (9,)))
)

SORTING = [
    Row(Sort(1, stable=True), [TIED], partial(np.sort, axis=1, stable=True), NAMES, exact),
    Row(Sort(0, stable=False), [MATRIX], partial(np.sort, axis=0), NAMES, equal),
    Row(ArgSort(1, stable=True), [TIED], partial(np.argsort, axis=1, stable=True)),
    Row(ArgSort(0, stable=False), [PLAIN], partial(np.argsort, axis=0), WITHOUT_HALF),
    Row(SearchSorted(right=False), [ASCENDING, MATRIX], np.searchsorted),
    Row(SearchSorted(right=True), [ASCENDING, MATRIX], partial(np.searchsorted, side="right")),
    Row(IsIn(), [MATRIX, ASCENDING], np.isin),
    Row(
        lambda x: OrderStatistics()(x, _ranks(x)),
        [MATRIX],
        lambda x: np.take_along_axis(np.sort(x), _ranks(x), 1),
        NAMES,
        equal,
        primitive=OrderStatistics,
    ),
    Row(Partition(1, (5,)), [MATRIX], partial(np.partition, kth=5), NAMES, equal, invariants=partial(_around, 5)),
    Row(
        ArgPartition(1, (5,)),
        [Sample(lambda dtype: np.unique(PLAIN.make(dtype))[None, ::-1])],
        partial(np.argpartition, kth=5),
        NUMBERS,
        invariants=partial(_around, 5),
    ),
    Row(
        _picked_by_argpartition,
        [MATRIX],
        partial(np.partition, kth=5),
        ["bool", "float64"],
        equal,
        primitive=ArgPartition,
        invariants=partial(_around, 5),
    ),
]

COMPLEX = of_kinds("c")
EVEN, HALF = plain((13, 12), 3), plain((13, 19), 4)
WITH_NAN = Sample(lambda dtype: np.where(np.arange(13)[:, None] == 4, np.nan, PLAIN.make(dtype)), PLAIN.make)

FOURIER = [
    Row(Fft((1,), False, "backward"), [PLAIN], np.fft.fft, COMPLEX, near(16)),
    Row(Fft((0, 1), True, "ortho"), [PLAIN], partial(np.fft.ifft2, norm="ortho"), COMPLEX, near(16)),
    Row(Fft((0,), True, "forward"), [EVEN], partial(np.fft.ifft, axis=0, norm="forward"), COMPLEX, near(16)),
    Row(Fft((1,), False, "ortho"), [WITH_NAN], np.fft.fft, COMPLEX, invariants=lambda y: (np.isnan(y),), shift=None),
    Row(RealFft(0, "backward"), [PLAIN], partial(np.fft.rfft, axis=0), REALS, near(16)),
    Row(RealFft(1, "forward"), [EVEN], partial(np.fft.rfft, norm="forward"), REALS, near(16)),
    Row(InverseRealFft(1, 36, "ortho"), [HALF], partial(np.fft.irfft, n=36, norm="ortho"), COMPLEX, near(16)),
    Row(InverseRealFft(1, 37, "backward"), [HALF], partial(np.fft.irfft, n=37), COMPLEX, near(16)),
]
