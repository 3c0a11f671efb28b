"""Threads, forks, signals and the lifetimes of kernels and workers."""

import gc
import os
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from sketch import Sketch
from tensorbackend.errors import ArgumentError
from tensorbackend_numpy import NumpyBackend
from tensorbackend_numpy.cores import cgroup_quotas, default_threads
from tensorbackend_numpy.engine import NumpyEngine

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="looks at the threads in /proc")
LENGTH = 400_001


@pytest.fixture
def engine():
    """Nothing here depends on the width of vectors."""
    return NumpyEngine(2)


def summing(length, x):
    sketch = Sketch("", i=length)
    with sketch.loop("i"):
        total = sketch.reduce("sum", sketch.load(x, "i"))
    sketch.store(np.empty(()), "", total)
    return sketch.launch()


def summer(engine, length=LENGTH, stride=8):
    """A function that adds up so many numbers."""
    like = np.lib.stride_tricks.as_strided(np.ones(1), (1,), (stride,))
    run = engine.prepare([summing(length, like)], lambda: None)

    def total(x):
        out = np.empty(())
        run(x, out)
        return out

    return total


def native_threads():
    return set(os.listdir("/proc/self/task"))


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def python(source):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True, timeout=80)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_many_threads_share_one_run():
    total = summer(NumpyEngine(3))

    def repeat(value):
        x = np.full(LENGTH, float(value))
        return {float(total(x)) for _ in range(150)}

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(repeat, range(6))) == [{value * LENGTH} for value in range(6)]


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_its_own_workers(engine):
    total, x = summer(engine), np.ones(LENGTH)
    assert total(x) == LENGTH
    child = os.fork()
    if child == 0:
        try:
            signal.alarm(60)
            # Other libraries may have started threads of their own for the child.
            before = native_threads()
            is_right = total(x) == LENGTH
            workers = len(native_threads() - before)
            os._exit(workers if is_right and summer(engine, 5, 0)(x) == 5 else 100)
        finally:
            os._exit(101)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    assert total(x) == LENGTH


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that signals")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_signal_stops_a_run_that_would_take_minutes(threads):
    engine = NumpyEngine(threads)
    endless = summer(engine, 10**13, 0)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            endless(np.ones(1))
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert summer(engine)(np.ones(LENGTH)) == LENGTH


@linux_only
def test_workers_start_when_needed_sleep_when_idle_and_end_with_their_engine():
    before, engine = native_threads(), NumpyEngine(3)
    assert summer(engine, 9)(np.ones(9)) == 9
    assert not native_threads() - before
    total = summer(engine)
    del engine
    assert total(np.ones(LENGTH)) == LENGTH
    workers = native_threads() - before
    assert len(workers) == 2
    assert eventually(lambda: all(") S " in Path(f"/proc/self/task/{each}/stat").read_text() for each in workers))
    del total
    assert eventually(lambda: not native_threads() & workers)


def test_the_process_can_exit_in_the_middle_of_a_run():
    source = """
import threading, time, numpy as np
from cpu.test_long_jobs import NumpyEngine, summer
threading.Thread(target=summer(NumpyEngine(2), 10**13, 0), args=(np.ones(1),), daemon=True).start()
time.sleep(0.1)
"""
    python(source)


def test_llvm_is_not_loaded_until_a_kernel_is_needed():
    source = """
import sys, numpy as np, tensorbackend_numpy
engine = tensorbackend_numpy.NumpyBackend()._engine(None, "cpu")
engine.allocate((100_000,), np.dtype(float)), engine.stats(), engine.clear()
print("llvmlite" in sys.modules)
"""
    assert python(source) == "False"


def test_a_kernel_and_the_idle_buffers_go_with_its_last_user(engine):
    first, second = summing(9, np.ones(9)), summing(9, np.ones(9))
    for launch in (first, second):
        engine.prepare([launch], lambda: None)
    engine.allocate((LENGTH,), np.dtype(float))
    del first, launch
    assert engine.stats()["kernels"] == 1 and engine.stats()["pooled_bytes"] > 0
    del second
    assert engine.stats()["kernels"] == 0 and engine.stats()["pooled_bytes"] == 0


def test_runs_outlive_clear(engine):
    total = summer(engine)
    engine.clear()
    gc.collect()
    assert engine.stats()["kernels"] == 0
    assert total(np.ones(LENGTH)) == LENGTH


def test_new_sizes_leave_nothing_behind(engine):
    launch = summing(9, np.ones(9))
    engine.prepare([launch], lambda: None)
    kept = []
    for first in 1, 3000:  # tracemalloc counts for the whole process, in which a table may happen to grow.
        tracemalloc.start()
        try:
            for length in range(first, first + 2999):
                engine.prepare([launch._replace(extents=(length,))], lambda: None)
            gc.collect()
            kept.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    assert min(kept) < 50_000


def test_a_second_engine_finds_the_kernel_on_disk(empty_cache):
    engines = [NumpyEngine(1), NumpyEngine(1)]
    assert [summer(engine, 9)(np.ones(9)) for engine in engines] == [9, 9]
    assert [engine.stats()["compiles"] for engine in engines] == [1, 0]


@pytest.mark.parametrize("arguments", [(), (np.ones(9),), (np.ones(9), np.float64(0)), (None, np.empty(()))])
def test_a_run_refuses_what_is_not_its_arrays(engine, arguments):
    with pytest.raises(TypeError):
        engine.prepare([summing(9, np.ones(9))], lambda: None)(*arguments)


def test_the_source_of_a_kernel_is_its_llvm_ir():
    assert "define void @kernel" in NumpyBackend()._kernel_source(summing(9, np.ones(9)).kernel)


@linux_only
def test_the_environment_limits_the_threads(monkeypatch):
    monkeypatch.delenv("TENSORBACKEND_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1,4")
    assert default_threads() == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "4096")
    assert default_threads() <= len(os.sched_getaffinity(0))
    monkeypatch.setenv("TENSORBACKEND_NUM_THREADS", "5")
    assert default_threads() == 5
    monkeypatch.setenv("TENSORBACKEND_NUM_THREADS", "many")
    with pytest.raises(ArgumentError, match="many"):
        default_threads()


CGROUPS = {
    "unlimited": ("0::/job", {"job/cpu.max": "max 100000"}, []),
    "a parent's limit": ("0::/job/task", {"job/cpu.max": "250000 100000"}, [3]),
    "version 1": (
        "3:cpu,cpuacct:/\n2:memory:/",
        {"cpu/cpu.cfs_quota_us": "200\n", "cpu/cpu.cfs_period_us": "100"},
        [2],
    ),
    "version 1, unlimited": ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
}


@pytest.mark.parametrize("case", CGROUPS)
def test_cgroup_quotas_round_up(tmp_path, case):
    membership, files, expected = CGROUPS[case]
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_quotas(membership, tmp_path) == expected
