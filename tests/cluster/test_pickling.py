"""Functions, programs and snapshots on their way to other processes."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tensorbackend as tb

cloudpickle = pytest.importorskip("cloudpickle")

SCRIPT = """
import numpy as np, tensorbackend as tb

WEIGHTS, SHIFT, calls = np.arange(3.0), 1.0, 0

def loss(x):
    return np.sum(WEIGHTS * x * x) + SHIFT

@tb.jit
def decorated(x):
    return abs(x) * WEIGHTS + SHIFT

@tb.jit
def recursive(x, turns=2):
    return x if turns == 0 else recursive(x * WEIGHTS, turns - 1)

@tb.jit
def counting(x):
    global calls
    calls = calls + 1
    WEIGHTS[0] += 1
    return x * calls + WEIGHTS

@tb.custom_vjp
def reversing(x):
    return x

reversing.defvjp(lambda x: (x, None), lambda _, g: (-WEIGHTS * g,))

class Model:
    def __init__(self):
        self.weights = WEIGHTS

    def __call__(self, x):
        return self.weights * x + SHIFT
"""
FUNCTIONS = [
    "decorated",
    "recursive",
    "counting",
    "tb.jit(lambda x: decorated(x) * SHIFT)",
    "tb.jit(tb.grad(loss))",
    "tb.jit(tb.grad(lambda x: tb.checkpoint(loss)(reversing(x))))",
    "tb.jit(Model())",
    "tb.jit(loss, backend=tb.Context(threads=1))",
]


def defined():
    exec(SCRIPT, scope := {"__name__": "__main__"})
    return scope


def copied(f):
    return pickle.loads(cloudpickle.dumps(f))


@pytest.mark.parametrize("expression", FUNCTIONS)
def test_copies_share_their_traces_and_read_their_own_globals(expression):
    scope, x = defined(), np.array([1.0, -2.0, 3.0])
    f, traces = eval(expression, scope), []
    for turn in range(5):
        scope.update(SHIFT=float(turn))
        scope["WEIGHTS"] += 1
        copy = copied(f)
        for _ in range(2):
            np.testing.assert_array_equal(copy(x), f(x))
        traces.append(copy.stats().traces)
    assert traces[2:] == [0, 0, 0]


def test_a_copy_that_only_looks_alike_gets_a_trace_of_its_own():
    x, first, second = np.array([1.0, -2.0, 3.0]), defined(), defined()
    second["abs"] = np.negative
    for scope in (first, second):
        np.testing.assert_array_equal(copied(scope["decorated"])(x), scope["decorated"](x))
    for f in (tb.grad(first["loss"]), tb.value_and_grad(first["loss"]), tb.checkpoint(first["loss"])):
        np.testing.assert_equal(copied(tb.jit(f))(x), f(x))


def test_a_compiled_graph_is_unpickled_once():
    graphs = [tb.compile(tb.trace(lambda x, k=k: x * np.full(3, k), np.ones(3))) for k in (2.0, 3.0)]
    assert copied(graphs[0]) is copied(graphs[0])
    assert [copied(graph)(np.ones(3))[0] for graph in graphs] == [2, 3]


def test_all_of_them_work_in_client_map(client):
    scope, xs = defined(), [np.full(3, float(k)) for k in range(4)]
    program = tb.trace(scope["loss"], xs[0])
    for f in [*(eval(expression, scope) for expression in FUNCTIONS if expression != "counting"), tb.compile(program)]:
        expected = [f(x) for x in xs]
        np.testing.assert_array_equal(client.gather(client.map(f, xs)), expected)
    snapshots = list(map(tb.LogicalTensor.from_array, xs))
    futures = client.map(lambda x, p: tb.interpret(p, tb.Context().reconstruct(x)), snapshots, p=program)
    assert client.gather(futures) == list(map(scope["loss"], xs))


def test_map_blocks_names_and_probes_a_jitted_function(client):
    import dask.array as da

    f, x = tb.jit(tb.grad(lambda x: np.sum(x * x * x))), np.arange(70.0).reshape(10, 7)
    blocks = da.from_array(x, chunks=4)
    lazy = blocks.map_blocks(f)
    assert lazy.dtype == x.dtype
    for scheduler in ("threads", client):
        np.testing.assert_array_equal(lazy.compute(scheduler=scheduler), 3 * x * x)
    assert blocks.map_blocks(f).name == lazy.name != blocks.map_blocks(tb.jit(lambda x: x)).name


POOLS = """
if __name__ == "__main__":
    import joblib, multiprocessing

    xs = [np.full((30_000, 3), float(k)) for k in range(3)]
    functions = [decorated, tb.jit(tb.grad(loss)), tb.compile(tb.trace(loss, xs[0]))]
    expected = [[f(x) for x in xs] for f in functions]
    for method in {"fork", "spawn"} & set(multiprocessing.get_all_start_methods()):
        with multiprocessing.get_context(method).Pool(1) as pool:
            np.testing.assert_equal([pool.map(f, xs) for f in functions], expected)
    with joblib.Parallel(2) as parallel:
        np.testing.assert_equal([parallel(map(joblib.delayed(f), xs)) for f in functions], expected)
"""


def test_a_scripts_functions_work_in_multiprocessing_and_joblib(tmp_path):
    pytest.importorskip("joblib")
    (script := tmp_path / "script.py").write_text(SCRIPT + POOLS)
    environment = {**os.environ, "PYTHONWARNINGS": "error::UserWarning"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
