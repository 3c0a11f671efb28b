"""Arrays as sets of values. Distinct values are found by sorting, and so come out ascending."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from tensorbackend.array_api.creation import zeros_like
from tensorbackend.array_api.dispatch import standard
from tensorbackend.array_api.indexing import taken
from tensorbackend.array_api.manipulation import concat, flattened
from tensorbackend.array_api.searching import nonzero
from tensorbackend.array_api.sorting import argsort, sort
from tensorbackend.array_api.statistics import cumulative_sum
from tensorbackend.ops.indexing import Scatter
from tensorbackend.ops.sorting import IsIn
from tensorbackend.program.dtypes import DTYPES
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.convert import as_array, cast, iota
from tensorbackend.tracing.layout import copy, trace_for
from tensorbackend.tracing.ufuncs import common_dtype, ufunc
from tensorbackend.tracing.views import reshaped


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


@standard
def isin(x1: Array | complex, x2: Array | complex, /, *, invert: bool = False) -> Array:
    """For each element of `x1`, whether it equals any of `x2`; with `invert`, whether it equals none."""
    wanted, members = as_array(x1), as_array(x2)
    dtype = common_dtype(wanted, members)
    if dtype.kind == "f" and wanted.dtype.kind in "iu" and members.dtype.kind in "iu":
        # Signed and unsigned integers would meet as floats, which round. Only those from 0 up can be equal.
        unsigned = DTYPES["uint64"]
        found = isin(cast(wanted, unsigned), cast(members[members >= 0], unsigned)) & (wanted >= 0)
    else:
        found = wrap(apply(IsIn(), cast(wanted, dtype)._value, cast(members, dtype)._value))
    return copy(~found if invert else found, tuple(range(found.ndim)))


@standard
def unique_all(x: Array, /) -> UniqueAllResult:
    """The distinct values, where each first comes in `x` flattened, which each element is, and how many of each."""
    runs = Runs(as_array(x), stable=True)
    return UniqueAllResult(runs.values, runs.indices, runs.inverse_indices, runs.counts)


@standard
def unique_counts(x: Array, /) -> UniqueCountsResult:
    """The distinct values, and how often each comes."""
    runs = Runs(as_array(x))
    return UniqueCountsResult(runs.values, runs.counts)


@standard
def unique_inverse(x: Array, /) -> UniqueInverseResult:
    """The distinct values, and for each element of `x` its position among them."""
    runs = Runs(as_array(x), stable=False)
    return UniqueInverseResult(runs.values, runs.inverse_indices)


@standard
def unique_values(x: Array, /) -> Array:
    """The distinct values of `x`, ascending. Every NaN is distinct, and 0.0 and -0.0 are one."""
    return Runs(as_array(x)).values


class Runs:
    """The elements of `x` in order, as runs of equal ones. With `equal_nan`, all NaNs are one run.

    Positions need `stable` to be given: True for `indices`, and either for `inverse_indices`. Without it only the
    values are sorted, which is quicker.
    """

    def __init__(self, x: Array, *, stable: bool | None = None, equal_nan: bool = False) -> None:
        flat = flattened(x)
        self._shape = x._spec.shape
        if stable is None:
            self._sorted = sort(flat, stable=False)
        else:
            self._order = argsort(flat, stable=stable)
            self._sorted = taken(flat, self._order, 0)
        index = _positions(flat)
        previous = taken(self._sorted, index - 1, 0)
        differs = self._sorted != previous
        if equal_nan and x.dtype.kind in "fc":
            differs = differs & ~ufunc("isnan", previous)
        self._is_first = differs | (index == 0)

    @cached_property
    def _starts(self) -> Array:
        return nonzero(self._is_first)[0]

    @property
    def values(self) -> Array:
        return taken(self._sorted, self._starts, 0)

    @property
    def indices(self) -> Array:
        return taken(self._order, self._starts, 0)

    @property
    def inverse_indices(self) -> Array:
        run = cumulative_sum(self._is_first) - 1
        return wrap(reshaped(apply(Scatter(), zeros_like(run)._value, run._value, self._order._value), self._shape))

    @property
    def counts(self) -> Array:
        edges = concat([self._starts, as_array(self._sorted.shape)])
        return taken(edges, _positions(self._starts) + 1, 0) - self._starts


def _positions(vector: Array) -> Array:
    return iota(vector._spec.shape[0], trace_for(vector))
