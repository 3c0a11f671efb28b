"""The report, as Markdown, and the targets that timings are held to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks.gpu_check.loops import LOOPS
from benchmarks.gpu_check.timings import ENGINES, OURS
from benchmarks.gpu_check.workloads import WORKLOADS

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"
_SHARE_OF_COPY = {"stream": 0.85, "permute": 0.85, "rows": 0.7}
_TIMES_CUPY, _STEPPING_TIMES_CUPY = 3, 10
_LEVEL = 0.9  # Within a tenth counts as level.
_HOST_MICROSECONDS = 15

Timings = Mapping[str, Mapping[str, Mapping[str, Any]]]
"""By engine, then by workload."""


class Outcome(NamedTuple):
    name: str
    status: str
    detail: str = ""


def targets(timings: Timings) -> list[Outcome]:
    def seconds(engine: str, name: str) -> float | None:
        return timings.get(engine, {}).get(name, {}).get("seconds")

    def at_least(name: str, goal: float, numerator: float | None, denominator: float | None) -> Outcome:
        if denominator is None:
            return Outcome(name, FAILED, "our own timing is missing")
        if numerator is None:
            return Outcome(name, NOT_RUN, "nothing to compare with")
        return Outcome(name, PASSED if numerator >= goal * denominator else FAILED, f"{numerator / denominator:.2f}")

    outcomes, ours = [], timings.get(OURS, {})
    for name, workload in WORKLOADS.items():
        own = seconds(OURS, name)
        if share := _SHARE_OF_COPY.get(workload.kind):
            copying = own and ours["copy"]["seconds"] * ours[name]["bytes"] / ours["copy"]["bytes"]
            outcomes.append(at_least(f"{name}: {share} of a copy's bandwidth", share, copying, own))
        if workload.kind in ("stream", "chain"):
            outcomes.append(at_least(f"{name}: {_TIMES_CUPY} times CuPy", _TIMES_CUPY, seconds("cupy", name), own))
            outcomes.append(at_least(f"{name}: level with torch.compile", _LEVEL, seconds("torch.compile", name), own))
    for name, loop in LOOPS.items():
        is_plain = loop.peer is loop.function
        target = f"{_STEPPING_TIMES_CUPY} times CuPy" if is_plain else "level with a RawKernel"
        goal = _STEPPING_TIMES_CUPY if is_plain else _LEVEL
        outcomes.append(at_least(f"{name}: {target}", goal, seconds("cupy", name), seconds(OURS, name)))
    host = 1e6 * (seconds(OURS, "host") or float("inf"))
    status = PASSED if host < _HOST_MICROSECONDS else FAILED
    return [*outcomes, Outcome(f"one kernel: under {_HOST_MICROSECONDS} us on the host", status, f"{host:.1f} us")]


def markdown(machine: str, checks: Sequence[Outcome], timings: Timings, logs: Mapping[str, str]) -> str:
    def milliseconds(engine: str, name: str) -> str:
        record = timings.get(engine, {}).get(name, {})
        return f"{record['seconds'] * 1000:.3f}" if "seconds" in record else record.get("error", "")[:60]

    rows = [[name, *(milliseconds(engine, name) for engine in ENGINES)] for name in ("copy", *WORKLOADS, *LOOPS)]
    sections = [
        f"# GPU check\n\n{machine}",
        "## Checks\n\n" + _table(["Check", "Outcome", "Detail"], checks),
        "## Targets\n\n" + _table(["Target", "Outcome", "Measured"], targets(timings)),
        "## Milliseconds for a call\n\nBy CUDA events, but for JAX by the clock. "
        "For a double loop, CuPy's figure is that of a RawKernel.\n\n" + _table(["", *ENGINES], rows),
        *(f"## Output of {name}\n\n```text\n{log.strip()}\n```" for name, log in logs.items()),
    ]
    return "\n\n".join(sections) + "\n"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.replace("|", "/").split()) for cell in line) + " |" for line in lines
    )
