"""A row of a table of primitives, and the check of a table's values.

All the rows for one dtype run as one program, because each kernel takes time to build. That makes long kernels, which
get narrow loops, so each row is also compiled alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from typing import Any

import numpy as np

import tensorbackend as tb
from tensorbackend.program.dtypes import DTYPES, NAMES
from tensorbackend.program.op import name_of
from tensorbackend.program.program import describe_payload
from tensorbackend_conformance import rules
from tensorbackend_conformance.case import (
    MODES,
    compiled,
    described,
    download,
    dtypes_of,
    interpreted,
    require_kernels,
    specs_like,
    unraised,
)
from tensorbackend_conformance.layouts import Layout, contiguous
from tensorbackend_conformance.samples import Sample


def of_kinds(kinds: str) -> tuple[str, ...]:
    """The dtypes of those kinds, which are NumPy's letters: "b", "i", "u", "f", "c"."""
    return tuple(name for name in NAMES if DTYPES[name].kind in kinds)


REALS = ("float32", "float64")
WITHOUT_HALF = (*REALS, "complex64", "complex128")


@dataclass(frozen=True, eq=False)
class Row:
    """On `operands` of each of `dtypes`, `apply` must give what `expected` does, by `rule`.

    `apply` is an op, or a function that applies the `primitive`. `expected` is plain NumPy or SciPy, or the class of
    the error that must be raised.
    """

    apply: Callable[..., Any]
    operands: Sequence[Sample]
    expected: Callable[..., Any]
    dtypes: Sequence[str] = NAMES
    rule: rules.Rule = rules.exact
    _: KW_ONLY
    primitive: type[tb.Op] | None = None
    note: str = ""
    invariants: Callable[..., tuple[Any, ...]] | None = None
    """Where several answers are right: what they all share, as a function of the results."""
    shift: float | None = 0
    """Added to the tame operands to bring them where the op is smooth; None if this row has no derivative."""

    @property
    def op_class(self) -> type[tb.Op] | None:
        return type(self.apply) if isinstance(self.apply, tb.Op) else self.primitive

    @property
    def error(self) -> type[Exception] | None:
        return self.expected if isinstance(self.expected, type) and issubclass(self.expected, Exception) else None

    def __str__(self) -> str:
        if isinstance(self.apply, tb.Op):
            return f"{name_of(self.apply)}({', '.join(describe_payload(self.apply))}) {self.note}".strip()
        return f"{self.primitive.family.split('.')[1] if self.primitive else ''} {self.note}".strip()


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple) else (results,)


def operands_of(rows: Sequence[Row], dtype: str) -> dict[Sample, np.ndarray]:
    samples = dict.fromkeys(sample for row in rows for sample in row.operands)
    return {sample: sample.make(DTYPES[dtype]) for sample in samples}


@cache
def program_of(rows: tuple[Row, ...], dtype: str) -> tb.Program:
    """Takes `operands_of` the rows, and gives a tuple of results for each row."""
    operands = operands_of(rows, dtype)
    calls = [(row.apply, [list(operands).index(sample) for sample in row.operands]) for row in rows]

    def every_row(*arrays: Any) -> list[tuple[Any, ...]]:
        return [as_tuple(apply(*[arrays[place] for place in places])) for apply, places in calls]

    return tb.trace(every_row, *specs_like(operands.values()))


def check_alone(table: Sequence[Row], dtype: str, context: tb.Context) -> Iterator[str]:
    require_kernels(context)
    for row in table:
        yield from check_values([row], dtype, contiguous, context, [compiled])


def check_values(
    table: Sequence[Row], dtype: str, layout: Layout, context: tb.Context, modes: Sequence[Callable[..., Any]] = MODES
) -> Iterator[str]:
    operands, available = operands_of(table, dtype), dtypes_of(context)
    uploaded = {sample: layout(context, x) for sample, x in operands.items() if x.dtype.name in available}
    usable = [row for row in table if uploaded.keys() >= set(row.operands)]
    answers = {row: _answer(row, operands) for row in usable if row.error is None}
    together = [row for row, answer in answers.items() if all(x.dtype.name in available for x in answer)]

    def run(mode: Callable[..., Any], *rows: Row) -> list[list[np.ndarray]]:
        arrays = [uploaded[sample] for sample in dict.fromkeys(sample for row in rows for sample in row.operands)]
        outputs = mode(program_of(rows, dtype), *arrays, backend=context)
        return [[download(context, x) for x in results] for results in outputs]

    for mode in modes:
        for row, results in zip(together, _outcomes(partial(run, mode), together), strict=True):
            given = [operands[sample] for sample in row.operands]
            if problem := _fault(row, results, answers[row], given, may_flush=mode is interpreted):
                yield f"{row}, {mode.__name__}: {problem}"
        for row in usable:
            if row.error is not None:
                yield from (f"{row}, {mode.__name__}: {line}" for line in unraised(row.error, partial(run, mode, row)))
    for sample, array in uploaded.items():
        if problem := rules.fault(download(context, array), operands[sample], rules.bits):
            yield f"an operand has changed: {problem}"


def _answer(row: Row, operands: dict[Sample, np.ndarray]) -> list[np.ndarray]:
    return [np.asarray(x) for x in as_tuple(row.expected(*[operands[sample] for sample in row.operands]))]


def _outcomes(run: Callable[..., list[Any]], rows: Sequence[Row]) -> list[Any]:
    """Each row's results, or its exception. Halving the program finds which rows raise."""
    try:
        return run(*rows)
    except Exception as error:
        if len(rows) <= 1:
            return [error] * len(rows)
        halves = _outcomes(run, rows[: len(rows) // 2]) + _outcomes(run, rows[len(rows) // 2 :])
        return halves if any(isinstance(outcome, Exception) for outcome in halves) else [error] * len(rows)


def _fault(row: Row, got: Any, wanted: Any, operands: list[np.ndarray], *, may_flush: bool) -> str | None:
    if isinstance(got, Exception):
        return described(got)
    if len(got) != len(wanted):
        return f"gave {len(got)} results, expected {len(wanted)}"
    if problem := next(filter(None, map(rules.type_fault, got, wanted)), None):
        return problem
    if row.invariants is not None:
        got, wanted = (map(np.asarray, row.invariants(*results)) for results in (got, wanted))
    rule = partial(_unless_subnormal, row.rule, operands) if may_flush and row.rule is not rules.bits else row.rule
    return next(filter(None, (rules.fault(*pair, rule, operands) for pair in zip(got, wanted, strict=True))), None)


def _unless_subnormal(rule: rules.Rule, operands: list[np.ndarray], got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """A GPU library's own arithmetic flushes single precision's subnormals to zero. Compiled code may not."""
    agree = rule(got, wanted)
    for x in (*operands, wanted):
        if x.real.dtype == np.float32 and x.shape == wanted.shape:
            for part in (x.real, x.imag):
                agree = agree | ((part != 0) & (abs(part) < np.finfo(np.float32).tiny))
    return agree
