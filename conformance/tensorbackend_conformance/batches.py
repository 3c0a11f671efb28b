"""Batching rules, against what NumPy computes for one example after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import tensorbackend as tb
from tensorbackend.frontend import traced_call
from tensorbackend.ops.checks import Check
from tensorbackend.ops.control import If, Loop
from tensorbackend.ops.indexing import Nonzero
from tensorbackend.ops.sparse import SparseAssemble, SparseCombine, SparseRearrange
from tensorbackend.program.dtypes import DTYPES
from tensorbackend.program.sizes import Size
from tensorbackend.tracing.array import wrap
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.transforms.batching.sweep import over_batch
from tensorbackend_conformance import rules
from tensorbackend_conformance.case import described, download, dtypes_of, interpreted, specs_like, unraised
from tensorbackend_conformance.rows import Row, as_tuple, program_of

_RAGGED = Nonzero, Loop, If, SparseAssemble, SparseCombine, SparseRearrange
_SIZE = 3
_NEAR = rules.near(4096)


def batchable(table: Sequence[Row]) -> list[Row]:
    """Results whose lengths come from data make no stack."""

    def has_fixed_shapes(row: Row) -> bool:
        outputs = program_of((row,), _dtype_of(row)).outputs
        return all(isinstance(length, int | Size) for spec in outputs for length in spec.shape)

    return [row for row in table if row.operands and (row.op_class not in _RAGGED or has_fixed_shapes(row))]


def _dtype_of(row: Row) -> str:
    """A rule only moves axes, so one will do."""
    return next(name for name in ("float64", "complex128", "int64", *row.dtypes) if name in row.dtypes)


def check_batches(table: Sequence[Row], context: tb.Context) -> Iterator[str]:
    for row in batchable(table):
        count = len(row.operands)
        for mapped in dict.fromkeys([tuple(range(count)), *[(place,) for place in range(count)]]):
            try:
                yield from (f"{row}, mapping {mapped}: {problem}" for problem in _faults(row, mapped, context))
            except Exception as error:
                yield f"{row}, mapping {mapped}: {described(error)}"


def _faults(row: Row, mapped: tuple[int, ...], context: tb.Context) -> Iterator[str]:
    dtype = DTYPES[_dtype_of(row)]
    if not {dtype.name, *[spec.dtype.name for spec in program_of((row,), dtype.name).outputs]} <= dtypes_of(context):
        return
    operands = [(sample.tame or sample.make)(dtype) for sample in row.operands]
    is_varied = not row.error and not issubclass(row.op_class or tb.Op, Check)
    examples = [
        [_varied(x, index) if place in mapped and is_varied else x for place, x in enumerate(operands)]
        for index in range(_SIZE)
    ]
    given = [np.stack([each[place] for each in examples]) if place in mapped else x for place, x in enumerate(operands)]

    # Not through `vmap`, whose loop would make up for a rule that fails.
    def batched(*arrays: Any) -> list[Any]:
        def example(_: Trace, rows: list[Value]) -> list[Value]:
            own = dict(zip(mapped, map(wrap, rows), strict=True))
            return [as_array(y)._value for y in as_tuple(row.apply(*[own.get(at, x) for at, x in enumerate(arrays)]))]

        stacks = [arrays[place]._value for place in mapped]
        return list(map(wrap, traced_call(over_batch, example, stacks, stacks[0].spec.shape[0])))

    def run() -> list[np.ndarray]:
        return [
            download(context, y) for y in interpreted(tb.trace(batched, *specs_like(given)), *given, backend=context)
        ]

    if row.error:
        yield from unraised(row.error, run)
        return
    stacks = run()
    for index, example in enumerate(examples):
        got, wanted = [stack[index, ...] for stack in stacks], as_tuple(row.expected(*example))
        if row.invariants is not None:
            got, wanted = list(row.invariants(*got)), row.invariants(*wanted)
        for pair in zip(got, wanted, strict=True):
            if problem := rules.fault(np.asarray(pair[0]), np.asarray(pair[1]), _NEAR):
                yield f"example {index}: {problem}"


def _varied(x: np.ndarray, index: int) -> np.ndarray:
    """Another operand that is as valid: as sorted, as definite, or with indices in the same range."""
    if x.dtype.kind in "fc":
        return np.asarray(x * (1 - index / 8))
    return np.roll(x, index, axis=-1) if x.ndim else x
