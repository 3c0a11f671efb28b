"""Every case, in the order in which they run."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from tensorbackend.program.dtypes import NAMES
from tensorbackend_conformance import accuracy, completeness, round_trips
from tensorbackend_conformance.batches import check_batches
from tensorbackend_conformance.calls import CALLS, check_call
from tensorbackend_conformance.case import Case
from tensorbackend_conformance.derivatives import DOUBLE, check_derivatives, differentiable
from tensorbackend_conformance.errors import ERRORS, GUARDS, check_misuse
from tensorbackend_conformance.layouts import contiguous, strided, transposed
from tensorbackend_conformance.lengths import check_lengths
from tensorbackend_conformance.rows import check_alone, check_values
from tensorbackend_conformance.tables import LIBRARY_AREAS, TABLES
from tensorbackend_conformance.tables.promotion import PROMOTION


def cases() -> list[Case]:
    return [
        *_round_trips(),
        *_primitives(),
        *_alone(),
        *_programs(),
        *_accuracy(),
        *_derivatives(),
        *_batches(),
        *_completeness(),
    ]


def _round_trips() -> Iterator[Case]:
    for dtype in NAMES:
        for way in (round_trips.by_asarray, round_trips.by_snapshot, round_trips.by_dlpack):
            yield Case("round_trips", dtype, way.__name__, partial(round_trips.check_transfers, way, dtype))
        yield Case("round_trips", dtype, "identity", partial(round_trips.check_identity, dtype))
        yield Case("round_trips", dtype, "structured", partial(round_trips.check_structured, dtype))
        yield Case("round_trips", dtype, "order", partial(round_trips.check_order, dtype))


def _primitives() -> Iterator[Case]:
    for area, table in TABLES.items():
        for dtype in NAMES:
            if rows := [row for row in table if dtype in row.dtypes]:
                for layout in (contiguous, strided):
                    yield Case(area, dtype, layout.__name__, partial(check_values, rows, dtype, layout))


def _alone() -> Iterator[Case]:
    for topic, table in TABLES.items():
        for dtype in NAMES:
            if topic not in LIBRARY_AREAS and (rows := [row for row in table if dtype in row.dtypes]):
                yield Case("alone", dtype, topic, partial(check_alone, rows, dtype))


def _programs() -> Iterator[Case]:
    for dtype in ("int8", "float32", "complex128"):
        for layout in (contiguous, strided, transposed):
            yield Case("lengths", dtype, layout.__name__, partial(check_lengths, dtype, layout))
    for dtype in NAMES:
        rows = [row for row in PROMOTION if dtype in row.dtypes]
        yield Case("promotion", dtype, "", partial(check_values, rows, dtype, contiguous))
    for call in CALLS:
        yield Case("calls", None, call.__name__, partial(check_call, call))
    for area, misuses in (("guards", GUARDS), ("errors", ERRORS)):
        for topic, misuse in misuses.items():
            yield Case(area, None, topic, partial(check_misuse, misuse))


def _accuracy() -> Iterator[Case]:
    for dtype in ("float32", "float64"):
        yield Case("accuracy", dtype, "functions", partial(accuracy.check_functions, dtype))
        yield Case("accuracy", dtype, "sums", partial(accuracy.check_sums, dtype))


def _derivatives() -> Iterator[Case]:
    for dtype in DOUBLE:
        for topic, table in TABLES.items():
            if rows := differentiable(table, dtype):
                yield Case("derivatives", dtype, topic, partial(check_derivatives, rows, dtype))


def _batches() -> Iterator[Case]:
    for topic, table in TABLES.items():
        yield Case("batches", None, topic, partial(check_batches, table))


def _completeness() -> Iterator[Case]:
    yield Case("completeness", None, "primitives", lambda _: completeness.check_primitives(TABLES))
    yield Case("completeness", None, "dtypes", lambda _: completeness.check_dtypes(TABLES))
    yield Case("completeness", None, "derivatives", lambda _: completeness.check_differentiated(TABLES))
    yield Case("completeness", None, "batches", lambda _: completeness.check_batched(TABLES))
