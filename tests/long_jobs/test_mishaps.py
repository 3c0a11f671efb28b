"""Threads, forks, Ctrl-C and lack of memory leave a jitted function usable and its earlier results intact."""

import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from inspect import CO_GENERATOR

import numpy as np
import pytest

import tensorbackend as tb

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, timers, limits and /proc")
LARGE = 300_001


def centred(x):
    return (x - x.max()) * 2


def assert_works(f, length=LARGE):
    x = np.arange(float(length))
    np.testing.assert_array_equal(f(x), centred(x))


def python(source, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    source = f"import os, numpy as np, tensorbackend as tb\n{source}"
    done = subprocess.run(
        [sys.executable, "-c", source], env=inherited | environment, capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.parametrize("strict", [True, False])
def test_threads_race_on_the_first_call_and_at_new_sizes(strict):
    f, start = tb.jit(centred, strict=strict), threading.Barrier(6)

    def work(thread):
        start.wait()
        lengths = [2 + thread + 6 * turn + LARGE * (turn % 40 == 39) for turn in range(120)]
        kept = [(x := np.arange(float(length)), f(x)) for length in lengths]
        return all(np.array_equal(result, centred(x)) for x, result in kept)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            assert all(pool.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)
    assert (f.stats().traces, f.stats().fallbacks) == (1, 0)


def in_child(check):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            check()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1]


def at_call_of(name, action):
    """Have this thread do `action` when it first enters a function of that name."""

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_name == name:
            sys.setprofile(None)
            action()

    sys.setprofile(profile)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("stage", ["centred", "make_plan", "kernel_module"])
def test_a_fork_while_another_thread_traces_or_compiles(stage):
    context, reached, resume = tb.Context(threads=2), threading.Event(), threading.Event()
    used, f = tb.jit(lambda x: x + 1, backend=context), tb.jit(centred, backend=context)
    earlier = used(np.zeros(LARGE))

    def first_call():
        # A fork waits for code generation to end, so that pause must end by itself.
        at_call_of(stage, lambda: (reached.set(), resume.wait(0.3 if stage == "kernel_module" else 60)))
        assert_works(f)

    def check():
        assert_works(f)
        assert (used(earlier) == 2).all()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(first_call)
        assert reached.wait(60)
        status = in_child(check)
        resume.set()
        other.result()
    assert status == 0
    check()


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_error_at_any_moment_of_a_first_call(error):
    def first_call(f, moment):
        """Fail on entering that many functions, and say how many were entered."""
        entered = 0

        def profile(frame, event, _):
            nonlocal entered
            # Python swallows what is raised while it finalises an object, a generator too.
            code = frame.f_code
            if event == "call" and "tensorbackend" in code.co_filename and not code.co_flags & CO_GENERATOR:
                entered += 1
                if entered == moment:
                    raise error

        x = np.ones(LARGE)
        gc.disable()  # It would finalise what earlier calls have left.
        sys.setprofile(profile)
        try:
            f(x)
        finally:
            sys.setprofile(None)
            gc.enable()
        return entered

    earlier = tb.jit(centred)(np.arange(float(LARGE)))
    moments = first_call(tb.jit(centred, backend=tb.Context(threads=1)), 0)
    for moment in np.geomspace(1, 0.9 * moments, 25).astype(int):
        f = tb.jit(centred, backend=tb.Context(threads=1))
        with pytest.raises(error):
            first_call(f, moment)
        assert_works(f)
        assert f.stats().fallbacks == 0
    np.testing.assert_array_equal(earlier, centred(np.arange(float(LARGE))))


ENDLESS = {
    "a kernel": lambda x, n: np.sum(np.sin(np.arange(n)[:, None] * x)),
    "a loop": lambda x, n: tb.scan(lambda x, _: (np.sin(x), None), x, length=n)[0].sum(),
}


@linux_only
@pytest.mark.parametrize("case", ENDLESS)
def test_ctrl_c_stops_a_call_that_would_take_minutes(case):
    f, x = tb.jit(ENDLESS[case], strict=True), np.linspace(0, 1, 10**6)
    earlier = f(x, 5)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
            f(x, 10**6)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert f(x, 5) == pytest.approx(earlier)


@pytest.mark.parametrize("strict", [True, False])
def test_an_absurd_size_is_a_memory_error_and_writes_nothing(strict):
    def grow(x, n):
        x += 1
        return np.ones(n) * x[0]

    f, x = tb.jit(grow, strict=strict), np.zeros(3)
    for turn in (1, 2):
        with pytest.raises(MemoryError):
            f(x, 2**56)
        assert f(x, 4).tolist() == [turn] * 4


@linux_only
def test_running_out_of_address_space():
    source = """
import resource
f, x = tb.jit(lambda x, k: x + k), np.zeros(2**21)
kept = [f(x, 0.0)]
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 2**27
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    while len(kept) < 100:
        kept.append(f(x, float(len(kept))))
except MemoryError:
    print(all(y.min() == y.max() == k for k, y in enumerate(kept)))
del kept
print(f(x, 7.0).max(), tb.jit(lambda x: np.sqrt(x + 4))(x).max(), f.stats().fallbacks)
"""
    assert python(source) == ["True", "7.0", "2.0", "0"]


def test_a_second_process_builds_no_kernels(tmp_path):
    source = """
f = tb.jit(tb.grad(lambda x: np.sum(np.tanh(x @ x.T))), strict=True)
print(f(np.ones((300, 7))).sum(), f.stats().compiles)
"""
    first, second = (python(source, TENSORBACKEND_CACHE_DIR=str(tmp_path), PYTHONHASHSEED=seed) for seed in "12")
    assert int(first[1]) > 0 and second == [first[0], "0"]


THREADS = {
    "a context": ("tb.Context(threads=3).__enter__()", {"OMP_NUM_THREADS": "1"}, 2),
    "affinity": ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", {}, 0),
    "OpenMP's variable": ("", {"OMP_NUM_THREADS": "1"}, 0),
}


@linux_only
@pytest.mark.parametrize("case", THREADS)
def test_jit_starts_only_the_threads_that_it_may(case):
    setting, environment, started = THREADS[case]
    source = f"""
{setting}
before = len(os.listdir("/proc/self/task"))
tb.jit(np.exp)(np.ones(2**21))
print(len(os.listdir("/proc/self/task")) - before)
"""
    assert python(source, **environment) == [str(started)]
