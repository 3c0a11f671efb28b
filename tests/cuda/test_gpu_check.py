"""As much of `make gpu-check` and of the CuPy examples as can run with no GPU. No figure here is a measurement."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tensorbackend as tb
from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import behaviour, report, timings
from benchmarks.gpu_check.workloads import WORKLOADS
from cupy_stand_in.mirror import wrap

EXAMPLES = Path(__file__).parents[2] / "examples"
NEED_A_DEVICE = {
    behaviour.arguments_are_not_copied,
    behaviour.indices_reach_past_two_gibibytes,
    behaviour.workloads_agree_with_cupy_at_full_size,
    behaviour.running_out_of_memory_leaves_the_context_usable,
    behaviour.work_follows_the_current_stream_without_waiting,
    behaviour.work_runs_on_the_arguments_device,
}


@pytest.fixture
def cupy(backend, monkeypatch):
    """The stand-in is what `import cupy` gives."""
    module = backend.gpu.cupy
    backend.namespace  # noqa: B018 (it imports the real one)
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


@pytest.mark.parametrize("check", [check for check in behaviour.CHECKS if check not in NEED_A_DEVICE])
def test_a_check_of_behaviour_passes(cupy, check):
    check(cupy)


def test_a_part_prints_each_outcome_and_fails_if_one_does(cupy, monkeypatch, capsys):
    def wrong(cupy):
        raise AssertionError("no")

    checks = [wrong, behaviour.work_runs_on_the_arguments_device, behaviour.round_trips_keep_every_bit]
    monkeypatch.setattr(gpu_check, "CHECKS", checks)
    assert gpu_check.main(["--part", "behaviour"]) == 1
    records = gpu_check.Finished(1, capsys.readouterr().out).records
    assert [record["status"] for record in records] == ["FAILED", "not run", "passed"]


def test_our_engine_is_timed_on_every_workload(backend, monkeypatch):
    generator = SimpleNamespace(standard_normal=lambda shape: wrap(np.ones(shape)))
    backend.gpu.overrides |= {
        "cupy.random.default_rng": lambda seed: generator,
        "cupy.cuda.runtime.deviceSynchronize": lambda: None,
        "cupy.cuda.Event": lambda: SimpleNamespace(record=int, synchronize=int),
        "cupy.cuda.get_elapsed_time": lambda start, end: 1.0,
    }
    backend.gpu.is_dry = True
    monkeypatch.setattr(timings, "WORKLOADS", {name: w._replace(large=w.small) for name, w in WORKLOADS.items()})
    monkeypatch.setattr(timings, "_COPY_BYTES", 64)
    records = {record["name"]: record for record in timings.measure(backend.gpu.cupy, timings.OURS)}
    assert [name for name, record in records.items() if "seconds" in record] == ["copy", "host", *WORKLOADS]
    assert records["gelu"] == {"name": "gelu", "seconds": 1e-4, "bytes": 2 * 4 * 1001}


@pytest.mark.parametrize(("seconds", "status", "verdict"), [(1.1, 0, "passed | 0.91"), (1.2, 1, "FAILED | 0.83")])
def test_the_report_holds_timings_to_the_targets(backend, monkeypatch, tmp_path, seconds, status, verdict):
    def timed(seconds):
        return [{"name": name, "seconds": seconds, "bytes": 10} for name in WORKLOADS]

    parts = {
        "tensorbackend": [
            {"name": "copy", "seconds": 2, "bytes": 20},
            {"name": "host", "seconds": 1e-5},
            *timed(seconds),
        ],
        "cupy.fuse": [{"name": "softmax", "error": "cannot | fuse"}],
        "cupy": timed(4),
        "jax": [{"name": "timing jax", "status": "not run", "detail": "absent"}],
    }

    def run(command, limit):
        records = parts.get(command[-1], []) if "--part" in command else []
        return gpu_check.Finished(0, "a warning\n" + "\n".join(map(json.dumps, records)))

    monkeypatch.setattr(gpu_check, "run", run)
    monkeypatch.setattr(gpu_check, "machine", lambda: "no machine")
    assert gpu_check.main(["--report", str(tmp_path / "report.md")]) == status
    text = (tmp_path / "report.md").read_text()
    for row in (f"gelu: 0.85 of a copy's bandwidth | {verdict}", "timing jax | not run | absent", "cannot / fuse"):
        assert row in text
    assert "gelu: level with torch.compile | not run" in text


def test_missing_timings_are_failures():
    assert {outcome.status for outcome in report.targets({})} == {report.FAILED}


def test_a_part_that_hangs_keeps_its_records():
    finished = gpu_check.run(
        [sys.executable, "-Sc", """import time; print('{"name": 1}', flush=True); time.sleep(60)"""], 2
    )
    assert (finished.records, finished.outcome("it").detail) == ([{"name": 1}], "out of time")


def test_the_script_example_gives_what_it_gives_without_jit(backend, cupy, monkeypatch):
    def simulated():
        return runpy.run_path(str(EXAMPLES / "cupy_script.py"))["simulate"](size=16, steps=3).get()

    compiled = simulated()
    assert backend.gpu.launches
    monkeypatch.setattr(tb, "jit", lambda function: function)
    np.testing.assert_array_equal(compiled, simulated())


def test_the_raw_kernel_example_agrees_with_its_twin(backend, cupy):
    shrink = runpy.run_path(str(EXAMPLES / "cupy_raw_kernel.py"))["shrink"]
    arguments = np.linspace(-1, 1, 300), np.ones(300)
    np.testing.assert_array_equal(shrink(*wrap(arguments)).get(), shrink(*arguments))
    assert backend.gpu.launches["soft_threshold"] == 1
