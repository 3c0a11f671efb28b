"""Compiled loops without their source, in another process, and over very many turns."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, real

TEXT = """
def decay(x, n):
    for i in range(n):
        x = x * 0.5 if x[0] > 1 else x + i
    return x
"""


def test_without_a_source_a_short_loop_is_unrolled_and_a_long_one_falls_back():
    exec(TEXT, scope := {})
    jitted = tb.jit(decay := scope["decay"])
    assert_same(jitted(real(3), 5), decay(real(3), 5))
    assert jitted.stats().fallbacks == 0
    with pytest.warns(tb.FallbackWarning, match="source was not found"):
        assert_same(jitted(real(3), 50_000), decay(real(3), 50_000))


def test_a_function_that_is_sent_by_value_takes_its_source_along(tmp_path):
    cloudpickle = pytest.importorskip("cloudpickle")
    (path := tmp_path / "gone.py").write_text(TEXT)
    exec(compile(TEXT, str(path), "exec"), scope := {"__name__": "__main__"})
    sent = cloudpickle.dumps(tb.jit(scope["decay"]))
    path.unlink()
    script = "import pickle, sys, numpy as np; f = pickle.load(sys.stdin.buffer); y = f(np.ones(3), 50_000)"
    script += "; pickle.dump((y, f.explain()), sys.stdout.buffer)"
    got, why = pickle.loads(subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True).stdout)
    assert_same(got, scope["decay"](np.ones(3), 50_000))
    assert "compiled loop" in why and "0 fallbacks" in why


PEAKS = """
import tracemalloc
import numpy as np
import tensorbackend as tb

@tb.jit(strict=True)
def f(u, n):
    for step in range(n):
        u = np.roll(u, 1) * 0.5 + u[: step % 50 + 1].mean() * 0.5
        u[0] += np.sort(u)[3]
        u /= np.abs(u).max()
    return u

f(np.linspace(-1, 1, 1000), 200)
for n in 5000, 200, 20_000:
    tracemalloc.start()
    f(np.linspace(-1, 1, 1000), n)
    print(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
"""


def test_memory_does_not_grow_with_the_turns(tmp_path):
    # In a process of its own, since tracemalloc also counts for the threads and tables that other tests leave behind.
    (path := tmp_path / "peaks.py").write_text(PEAKS)
    _, few, many = map(int, subprocess.run([sys.executable, path], capture_output=True, check=True).stdout.split())
    assert many < few + 50_000
