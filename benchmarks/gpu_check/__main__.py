"""Runs every check that needs a GPU, within eight minutes and with no network, and writes one report.

Each part is a process of its own with a time limit, which prints a JSON record a line. So a hang, or a fault that
poisons the CUDA context, costs that part's remaining records and no more.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import tensorbackend as tb
from benchmarks.gpu_check import behaviour, programs, report, special
from benchmarks.gpu_check.behaviour import NotRun
from benchmarks.gpu_check.report import FAILED, NOT_RUN, PASSED, Outcome
from benchmarks.gpu_check.timings import ENGINES, OURS, measure

_SECONDS_IN_ALL, _SECONDS_FOR_CHECKS, _SECONDS_FOR_AN_ENGINE = 460, 260, 100
_SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
_PART = [sys.executable, "-m", "benchmarks.gpu_check", "--part"]
_CONFORMANCE = [sys.executable, "-m", "tensorbackend", "conformance", "--backend", "cupy"]
CHECKS = {"behaviour": behaviour.CHECKS, "programs": programs.CHECKS, "special": special.CHECKS}
_SANITIZED = {"kernels": [*behaviour.KERNEL_CHECKS, *programs.KERNEL_CHECKS]}
_MOST_PROCESSES = 12  # Each takes some of the device's memory.


class Finished(NamedTuple):
    code: int | None
    """None if time ran out."""
    output: str

    @property
    def records(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.output.splitlines() if line.startswith('{"name"') and line[-1] == "}"]

    def outcome(self, name: str) -> Outcome:
        if self.code == 0:
            return Outcome(name, PASSED)
        return Outcome(name, FAILED, "out of time" if self.code is None else f"exit status {self.code}")


def run(command: Sequence[str], seconds: float) -> Finished:
    # JAX would otherwise take most of the device's memory at once.
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    # A file, since a pipe would stay open for as long as any grandchild lived.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            code = subprocess.run(command, stdout=log, stderr=log, env=environment, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            code = None
        log.seek(0)
        return Finished(code, log.read())


def records_of(part: str) -> Iterator[dict[str, Any]]:
    import cupy

    if part in ENGINES:
        try:
            yield from measure(cupy, part)
        except NotRun as reason:
            yield Outcome(f"timing {part}", NOT_RUN, str(reason))._asdict()
        return
    for check in (CHECKS | _SANITIZED)[part]:
        name = check.__name__.replace("_", " ")
        try:
            check(cupy)
            yield Outcome(name, PASSED)._asdict()
        except Exception as error:
            yield Outcome(name, NOT_RUN if isinstance(error, NotRun) else FAILED, repr(error)[:500])._asdict()


def run_part(part: str) -> int:
    failed = False
    for record in records_of(part):
        print(json.dumps(record), flush=True)
        failed |= record.get("status") == FAILED
    return int(failed)


def machine() -> str:
    import cupy

    runtime = cupy.cuda.runtime
    return (
        f"{runtime.getDeviceProperties(0)['name'].decode()}; CUDA driver {runtime.driverGetVersion()}, "
        f"CuPy {cupy.__version__}, tensorbackend {tb.__version__}"
    )


def check_all(path: Path) -> int:
    from tensorbackend_conformance.suite import cases

    start = time.monotonic()

    def left_of(seconds: float) -> float:
        return max(start + seconds - time.monotonic(), 1)

    commands = {f"the checks of {part}": [*_PART, part] for part in CHECKS}
    checks = []
    if sanitizer := shutil.which("compute-sanitizer"):
        for tool in _SANITIZER_TOOLS:
            options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
            commands[f"compute-sanitizer's {tool}"] = [sanitizer, *options, *_PART, "kernels"]
    else:
        checks.append(Outcome("compute-sanitizer", NOT_RUN, "not on the PATH"))
    # The suite spends its time building kernels, so its areas share the cores.
    commands |= {f"conformance: {case.area}": [*_CONFORMANCE, "--area", case.area] for case in cases()}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_PROCESSES)) as pool:
        runs = pool.map(lambda command: run(command, left_of(_SECONDS_FOR_CHECKS)), commands.values())
        finished = dict(zip(commands, runs, strict=True))
    checks += (each.outcome(name) for name, each in finished.items())
    checks += (Outcome(**record) for part in CHECKS for record in finished[f"the checks of {part}"].records)
    logs = {name: each.output[-6000:] for name, each in finished.items() if each.code != 0}

    # One at a time, with the GPU to itself.
    timings = {}
    for engine in ENGINES:
        timed = run([*_PART, engine], min(_SECONDS_FOR_AN_ENGINE, left_of(_SECONDS_IN_ALL)))
        timings[engine] = {record["name"]: record for record in timed.records}
        checks += (Outcome(**record) for record in timed.records if "status" in record)
        if timed.code != 0:
            outcome = timed.outcome(f"timing {engine}")
            checks.append(outcome if engine == OURS else outcome._replace(status=NOT_RUN))
            logs[outcome.name] = timed.output[-2000:]

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(report.markdown(machine(), checks, timings, logs), "utf-8")
    failed = [outcome.name for outcome in (*checks, *report.targets(timings)) if outcome.status == FAILED]
    print(f"Wrote {path}. {len(failed)} failed.", *failed, sep="\n  ")
    return int(bool(failed))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("reports/gpu.md"))
    parser.add_argument("--part", choices=[*CHECKS, *_SANITIZED, *ENGINES], help="run one part and print its records")
    options = parser.parse_args(arguments)
    try:
        tb.Context("cupy")
    except tb.BackendUnavailableError as error:
        print(error, file=sys.stderr)
        return 2
    return run_part(options.part) if options.part else check_all(options.report)


if __name__ == "__main__":
    sys.exit(main())
