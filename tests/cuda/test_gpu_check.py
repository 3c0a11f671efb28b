"""As much of `make gpu-check` and of the CuPy examples as can run with no GPU. No figure here is a measurement."""

import json
import runpy
import sys
from pathlib import Path

import cupy
import numpy as np
import pytest
import scipy.special

import tensorbackend as tb
from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import behaviour, loops, programs, report, special, timings
from benchmarks.gpu_check.workloads import WORKLOADS
from cupy_stand_in.mirror import wrap
from cupy_stand_in.quirks import QUIRKS
from tensorbackend_cupy import nvrtc
from tensorbackend_cupy.library import Library

EXAMPLES = Path(__file__).parents[2] / "examples"
NEED_A_DEVICE = {
    behaviour.arguments_are_not_copied,
    behaviour.indices_reach_past_two_gibibytes,
    behaviour.workloads_agree_with_cupy_at_full_size,
    behaviour.running_out_of_memory_leaves_the_context_usable,
    behaviour.work_follows_the_current_stream_without_waiting,
    programs.loops_agree_with_their_peers_at_full_size,
}


@pytest.mark.parametrize("check", [check for check in behaviour.CHECKS if check not in NEED_A_DEVICE])
def test_a_check_of_behaviour_passes(gpu, check):
    check(cupy)


# What each must have done for its passing to mean anything.
SIGNS = {
    programs.streams_and_events_keep_their_order: "wait_event",
    programs.a_users_graph_captures_a_compiled_function: "graph",
    programs.a_replayed_loop_follows_its_arguments_and_stream: "graph",
}


@pytest.mark.parametrize("check", [check for check in programs.CHECKS if check not in NEED_A_DEVICE])
def test_a_check_of_programs_passes(gpu, monkeypatch, check):
    monkeypatch.setattr(programs, "DELAY", 2)
    check(cupy)
    assert SIGNS.get(check, "launch") in gpu.log.kinds


@pytest.mark.parametrize("name", ["escape_times", "blur"])
def test_a_hand_written_kernel_gives_what_its_loops_give(gpu, name):
    loop = loops.LOOPS[name]
    arguments = loop.arguments(cupy, *loop.small)
    expected = loop.function(np, *(x.get() if isinstance(x, cupy.ndarray) else x for x in arguments))
    np.testing.assert_array_equal(loop.peer(cupy, *arguments).get(), expected, strict=True)


def test_the_hand_written_kernels_build():
    built = nvrtc.build(Library(), loops.KERNELS + programs.KERNELS, "sm_90")
    assert built.image.startswith(b"\x7fELF") and "warning" not in built.log


def test_a_special_function_that_differs_is_named(backend, monkeypatch):
    monkeypatch.setattr(special, "NAMES", ["sici", "erfinv"])
    monkeypatch.setitem(QUIRKS, "cupyx.scipy.special.erfinv", lambda x: np.where(x == 1, 0, scipy.special.erfinv(x)))
    with pytest.raises(AssertionError, match=r"^erfinv\(1\.0,\)$"):
        special.special_functions_are_scipys(backend.gpu.cupy)


def test_a_part_prints_each_outcome_and_fails_if_one_does(gpu, monkeypatch, capsys):
    def wrong(cupy):
        raise AssertionError("no")

    def impossible(cupy):
        raise behaviour.NotRun("needs two GPUs")

    monkeypatch.setitem(gpu_check.CHECKS, "behaviour", [wrong, impossible, behaviour.round_trips_keep_every_bit])
    assert gpu_check.main(["--part", "behaviour"]) == 1
    records = gpu_check.Finished(1, capsys.readouterr().out).records
    assert [record["status"] for record in records] == ["FAILED", "not run", "passed"]


@pytest.mark.parametrize(("engine", "extras"), [(timings.OURS, ["copy", "host"]), ("cupy", [])])
def test_an_engine_is_timed_on_every_workload(gpu, monkeypatch, engine, extras):
    gpu.is_dry = True
    monkeypatch.setattr("cupy_stand_in.user_kernels.MOST_DRY_LAUNCHES", 10_000)
    monkeypatch.setattr(timings, "_ROUNDS", 1)
    monkeypatch.setattr(timings, "_CALLS", 2)
    monkeypatch.setattr(timings, "LOOPS", {name: x._replace(large=x.small) for name, x in loops.LOOPS.items()})
    monkeypatch.setattr(timings, "WORKLOADS", {name: w._replace(large=w.small) for name, w in WORKLOADS.items()})
    monkeypatch.setattr(timings, "_COPY_BYTES", 64)
    records = {record["name"]: record for record in timings.measure(cupy, engine)}
    assert [name for name, record in records.items() if "seconds" in record] == [*extras, *WORKLOADS, *loops.LOOPS]
    assert records["gelu"] == {"name": "gelu", "seconds": 5e-4, "bytes": 2 * 4 * 1001}


@pytest.mark.parametrize(("seconds", "status", "verdict"), [(1.1, 0, "passed | 0.91"), (1.2, 1, "FAILED | 0.83")])
def test_the_report_holds_timings_to_the_targets(backend, monkeypatch, tmp_path, seconds, status, verdict):
    def timed(seconds):
        return [{"name": name, "seconds": seconds, "bytes": 10} for name in (*WORKLOADS, *loops.LOOPS)]

    parts = {
        "tensorbackend": [
            {"name": "copy", "seconds": 2, "bytes": 20},
            {"name": "host", "seconds": 1e-5},
            *timed(seconds),
        ],
        "cupy.fuse": [{"name": "softmax", "error": "cannot | fuse"}],
        "cupy": timed(11.5),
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
    assert "gelu: level with torch.compile | not run" in text and "blur: level with a RawKernel | passed" in text
    for target in "reverse_15d: 0.85 of a copy's bandwidth", "diffuse: 10 times CuPy":
        assert f"{target} | {verdict.split()[0]}" in text
    assert "softmax_of_10: 0.7 of a copy's bandwidth | passed" in text


def test_missing_timings_are_failures():
    assert {outcome.status for outcome in report.targets({})} == {report.FAILED}


def test_a_part_that_hangs_keeps_its_records():
    finished = gpu_check.run(
        [sys.executable, "-Sc", """import time; print('{"name": 1}', flush=True); time.sleep(60)"""], 2
    )
    assert (finished.records, finished.outcome("it").detail) == ([{"name": 1}], "out of time")


def test_the_script_example_gives_what_it_gives_without_jit(backend, gpu, monkeypatch):
    def simulated():
        return runpy.run_path(str(EXAMPLES / "cupy_script.py"))["simulate"](size=16, steps=3).get()

    compiled = simulated()
    assert backend.gpu.launches
    monkeypatch.setattr(tb, "jit", lambda function: function)
    np.testing.assert_array_equal(compiled, simulated())


def test_the_raw_kernel_example_agrees_with_its_twin(backend, gpu):
    shrink = runpy.run_path(str(EXAMPLES / "cupy_raw_kernel.py"))["shrink"]
    arguments = np.linspace(-1, 1, 300), np.ones(300)
    np.testing.assert_array_equal(shrink(*wrap(arguments)).get(), shrink(*arguments))
    assert backend.gpu.launches["soft_threshold"] == 1
