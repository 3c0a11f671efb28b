"""What a run found, as a table of areas by dtypes and as JSON."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import tensorbackend as tb
from tensorbackend.program.dtypes import DTYPES

if TYPE_CHECKING:
    import pytest

    from tensorbackend_conformance.case import Case

_MARKS = {"failed": "FAIL", "not run": "?", "passed": "ok", "lacking": "lacks"}
"""A cell shows the first outcome that any of its cases has."""
_COLUMNS = {name: "bool" if d.kind == "b" else f"{d.kind}{8 * d.itemsize}" for name, d in DTYPES.items()}


class Result(NamedTuple):
    name: str
    area: str
    dtype: str | None
    outcome: str = "not run"
    message: str = ""


class Report:
    """A pytest plug-in that keeps the outcome of each case."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.results: dict[str, Result] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            case: Case = item.callspec.params["case"]  # type: ignore[attr-defined]
            self.results[item.nodeid] = Result(case.name, case.area, case.dtype)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            outcome, message = "failed", report.longreprtext
        elif report.skipped and isinstance(report.longrepr, tuple):
            outcome, message = "lacking", report.longrepr[2].removeprefix("Skipped: ")
        elif report.when == "call":
            outcome, message = "passed", ""
        else:
            return
        self.results[report.nodeid] = self.results[report.nodeid]._replace(outcome=outcome, message=message)

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(result.outcome for result in self.results.values())
        return {outcome: found[outcome] for outcome in _MARKS}

    @property
    def conforms(self) -> bool:
        """A run in which nothing was checked is no pass."""
        return self.counts["passed"] > 0 and not (self.counts["failed"] or self.counts["not run"])

    def __str__(self) -> str:
        cells: dict[str, dict[str | None, set[str]]] = {}
        for result in self.results.values():
            cells.setdefault(result.area, {}).setdefault(result.dtype, set()).add(result.outcome)

        def line(title: str, texts: list[str]) -> str:
            return f"{title:<13}" + "".join(f"{text:>6}" for text in texts)

        lines = [line(self.backend, [*_COLUMNS.values(), "any"])]
        lines += [
            line(area, [_mark(row.get(dtype, set())) for dtype in (*_COLUMNS, None)]) for area, row in cells.items()
        ]
        lines += ["", *sorted({f"lacks: {r.message}" for r in self.results.values() if r.outcome == "lacking"})]
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self.counts.items() if count)
        return "\n".join(
            [*lines, f"{self.backend} {'passes' if self.conforms else 'FAILS'}: {counts or 'no case ran'}"]
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "backend": self.backend,
            "versions": {"tensorbackend": tb.__version__, "numpy": np.__version__},
            "conforms": self.conforms,
            "counts": self.counts,
            "cases": [result._asdict() for result in self.results.values()],
        }


def _mark(outcomes: set[str]) -> str:
    return next((mark for outcome, mark in _MARKS.items() if outcome in outcomes), ".")
