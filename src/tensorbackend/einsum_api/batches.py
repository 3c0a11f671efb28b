"""Computes the slices of a contraction on arrays, and adds them up in an order that depends on the slicing alone."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tensorbackend.einsum.equation import Equation
from tensorbackend.einsum.operands import contract
from tensorbackend.einsum.slicing import Slicing
from tensorbackend.einsum_api.workers import results_from
from tensorbackend.frontend.builder import trace
from tensorbackend.ops.views import in_c_order
from tensorbackend.program.dtypes import BOOL, DType
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.backend import REPEATABLE
from tensorbackend.runtime.context import Context, current_context, to_host
from tensorbackend.runtime.executable import Executable
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import cast

Sums = dict[int, Any]
"""Partial sums of blocks of the result, each by the number of its block's first slice."""

_SECONDS_BETWEEN_REPORTS = 0.25


def contract_slice(slicing: Slicing, dtype: DType, *pieces: Array) -> Array:
    return contract(Equation(slicing.terms, slicing.output), [cast(x, dtype) for x in pieces], slicing.path())


def run_slices(slicing: Slicing, operands: Sequence[Any], dtype: DType, context: Context, executor: Any) -> Any:
    """The whole result, on `context`."""
    xp, batches = context._xp, slicing.batches()
    with context._backend.on_device(context._device), np.errstate(all="ignore"):
        shape = tuple(slicing.sizes[label] for label in slicing.output)
        result = xp.zeros(shape, dtype=xp.native_dtype(dtype), device=xp.device)
        if executor is None:
            job = _Job(slicing, operands, dtype)
            results = (job.run(batch, context) for batch in batches)
        else:
            results = results_from(executor, _Job(slicing, list(map(to_host, operands)), dtype), batches)
        with closing(results), closing(_Progress(slicing.count)) as progress:
            for batch, sums in zip(batches, results, strict=True):
                for number, total in sums.items():
                    window = slicing.window(slicing.output, slicing.parts_of(number))
                    _add(result[window], context.asarray(total), dtype)
                progress.show(batch.stop)
    return result


class _Job:
    """The operands of a sliced contraction. A worker moves them to its own context once."""

    def __init__(self, slicing: Slicing, operands: Sequence[Any], dtype: DType) -> None:
        self._slicing, self._operands, self._dtype = slicing, operands, dtype
        self._placed: dict[Context, list[Any]] = {}

    def __call__(self, batch: range) -> Sums:
        context = current_context()
        with context._backend.on_device(context._device), np.errstate(all="ignore"):
            return {number: to_host(total) for number, total in self.run(batch, context).items()}

    def run(self, batch: range, context: Context) -> Sums:
        if context not in self._placed:
            self._placed[context] = [_in_c_order(context, x) for x in self._operands]
        slicing, operands = self._slicing, self._placed[context]
        executable = _compiled(slicing, tuple(map(context._xp.dtype_of, operands)), self._dtype)
        constants = [context.asarray(executable.program._bindings[value]) for value in executable.program._constants]
        sums: Sums = {}
        for number in batch:
            parts = slicing.parts_of(number)
            pieces = [x[slicing.window(term, parts)] for x, term in zip(operands, slicing.terms, strict=True)]
            value = _repeatably(executable, context, pieces + constants)
            if (first := number - number % slicing.per_block) in sums:
                _add(sums[first], value, self._dtype)
            else:
                sums[first] = value
        return sums

    def __reduce__(self) -> tuple[Any, ...]:
        return _Job, (self._slicing, self._operands, self._dtype)

    def __sizeof__(self) -> int:
        """By this, Dask decides what it costs to move the job and when to spill it."""
        return sum(x.nbytes for x in self._operands)


@lru_cache(maxsize=8)
def _compiled(slicing: Slicing, dtypes: tuple[DType, ...], dtype: DType) -> Executable:
    shapes = [[slicing.widths[label] for label in term] for term in slicing.terms]
    return Executable(trace(partial(contract_slice, slicing, dtype), *map(Spec, dtypes, shapes)))


def _repeatably(executable: Executable, context: Context, inputs: Sequence[Any]) -> Any:
    token = REPEATABLE.set(True)
    try:
        return executable.run(context, inputs, lambda: None)[0]
    finally:
        REPEATABLE.reset(token)


def _in_c_order(context: Context, operand: Any) -> Any:
    """Strides decide the plan and so the rounding, and only those of C order survive the way to a worker."""
    return in_c_order(context._xp, context.asarray(operand))


def _add(total: Any, term: Any, dtype: DType) -> None:
    if dtype == BOOL:
        total |= term
    else:
        total += term


class _Progress:
    """One line on standard error, if that is a terminal and the work takes a while."""

    def __init__(self, count: int) -> None:
        self._count, self._line = count, ""
        self._began = self._shown = time.monotonic()
        self._is_terminal = sys.stderr is not None and sys.stderr.isatty()

    def show(self, done: int) -> None:
        now = time.monotonic()
        if self._is_terminal and now - self._shown >= _SECONDS_BETWEEN_REPORTS:
            left = (now - self._began) * (self._count - done) / done
            self._line = f"einsum: {done} of {self._count} slices, about {left:.0f} s left".ljust(len(self._line))
            self._shown = now
            print(f"\r{self._line}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._line:
            print(f"\r{' ' * len(self._line)}\r", end="", file=sys.stderr, flush=True)
