"""Holds the tables to the primitives that exist, so that a new one, or a new dtype for one, cannot go unchecked."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import tensorbackend as tb
from tensorbackend.program.dtypes import DTYPES, NAMES, real_of
from tensorbackend.program.op import FAMILIES
from tensorbackend_conformance.batches import batchable
from tensorbackend_conformance.derivatives import DOUBLE, differentiable
from tensorbackend_conformance.rows import Row, program_of

Tables = Mapping[str, Sequence[Row]]
Use = tuple[tb.Op, tuple[tb.Spec, ...], tuple[tb.Spec, ...]]
"""An op, with the specs of its operands and of its results."""

_WITHOUT_DERIVATIVE = {
    "tensorbackend.missing_derivative.v1",  # It only ever raises.
    "tensorbackend.barrier.v1",  # It orders the work of a derivative that has been taken already.
    *("tensorbackend.sparse_rearrange.v1", "tensorbackend.sparse_combine.v1"),  # Derivatives go around them.
}
_WITHOUT_BATCHING_RULE = {
    *("tensorbackend.loop.v1", "tensorbackend.if.v1"),  # The sweep goes into their bodies.
    *("tensorbackend.nonzero.v1", "tensorbackend.as_size.v1"),  # They give a size, of which a batch has many.
    "tensorbackend.budget.v1",  # So does this.
    "tensorbackend.factor.v1",  # Its users do without it.
    *(f"tensorbackend.sparse_{name}.v1" for name in ("assemble", "rearrange", "combine")),  # They give sizes too.
    "tensorbackend.sparse_factors.v1",  # Each matrix has its own.
}


def check_primitives(tables: Tables) -> Iterator[str]:
    found = {op.family for op, _, _ in _uses(tables, NAMES)}
    for family, op_class in FAMILIES.items():
        if op_class.__module__.startswith("tensorbackend.") and family not in found:
            yield f"{family} has no case"


def check_dtypes(tables: Tables) -> Iterator[str]:
    uses = list(_uses(tables, NAMES))
    covered = {(op.family, place, x.dtype.name) for op, operands, _ in uses for place, x in enumerate(operands)}
    # The last use has the widest dtype, which is the least likely to be that of an index or a mask too.
    latest = {(op.family, len(operands)): (op, operands) for op, operands, _ in uses}
    accepted = {
        (op.family, place, x.dtype.name)
        for op, operands in latest.values()
        for specs in _retyped(operands)
        if _accepts(op, specs)
        for place, x in enumerate(specs)
    }
    for family, place, dtype in sorted(accepted - covered):
        yield f"{family} takes {dtype} as operand {place}, but has no such case"


def check_differentiated(tables: Tables) -> Iterator[str]:
    for dtype in DOUBLE:
        checked = {row.op_class for table in tables.values() for row in differentiable(table, dtype)}
        smooth = {
            type(op)
            for op, operands, results in _uses(tables, [dtype])
            if all(any(x.dtype.kind in "fc" for x in specs) for specs in (operands, results))
        }
        for family in sorted({op_class.family for op_class in smooth - checked} - _WITHOUT_DERIVATIVE):
            yield f"{family} has no case for its derivative in {dtype}"


def check_batched(tables: Tables) -> Iterator[str]:
    checked = {row.op_class for table in tables.values() for row in batchable(table)}
    for op_class in dict.fromkeys(type(op) for op, operands, _ in _uses(tables, NAMES) if operands):
        if op_class.family in _WITHOUT_BATCHING_RULE:
            continue
        if op_class.batch is tb.Op.batch:
            yield f"{op_class.family} has no batching rule"
        elif op_class not in checked:
            yield f"{op_class.family} has no case for its batching rule"


def _uses(tables: Tables, dtypes: Sequence[str]) -> Iterator[Use]:
    """What tracing the rows really records, which is not always what they claim."""
    for dtype, table in itertools.product(dtypes, tables.values()):
        rows = [row for row in table if dtype in row.dtypes]
        claimed = {row.op_class for row in rows}
        for together in (tuple(row for row in rows if not row.error), *[(row,) for row in rows if row.error]):
            program = program_of(together, dtype)
            for node in program.nodes:
                if type(node.op) in claimed:
                    operands, results = (
                        tuple(program._specs[v] for v in each) for each in (node.operands, node.results)
                    )
                    yield node.op, operands, results


def _retyped(operands: Sequence[tb.Spec]) -> Iterator[list[tb.Spec]]:
    """The same shapes with other dtypes: any for one or two operands, and for more, one in place of each."""
    if len(operands) <= 2:
        choices = list(itertools.product(DTYPES.values(), repeat=len(operands)))
    else:
        changes = [{real_of(x.dtype): real_of(new), x.dtype: new} for x in operands for new in DTYPES.values()]
        choices = [tuple(change.get(x.dtype, x.dtype) for x in operands) for change in changes]
    for dtypes in choices:
        yield [tb.Spec(dtype, x.shape) for dtype, x in zip(dtypes, operands, strict=True)]


def _accepts(op: tb.Op, specs: Sequence[tb.Spec]) -> bool:
    try:
        op.infer(tb.Guards(), *specs)
    except tb.TensorBackendError:
        return False
    return True
