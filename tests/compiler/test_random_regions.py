"""Loops and branches give the same results, calls and failures however they are run."""

import os
import warnings

import numpy as np
import pytest

import tensorbackend as tb
from compiler.random_regions import meaning, random_inputs, random_program
from processors import RUNNABLE, BackendFor
from tensorbackend.ops.control import HOST
from tensorbackend.program.regions import Interrupted
from tensorbackend.runtime.engine import Engine, Graph, QueueingEngine
from tensorbackend.runtime.executable import Executable
from tensorbackend_numpy import NumpyBackend

SEEDS = range(*map(int, os.environ.get("REGION_SEEDS", "12").split(":")))


class Queueing(QueueingEngine):
    """The CPU's engine, as one that replays graphs."""

    def __init__(self, engine):
        vars(self).update({name: getattr(engine, name) for name in vars(Engine) if name[0] != "_"})

    def write(self, array, content):
        array.reshape(-1).view(np.uint8)[: content.nbytes] = list(content.tobytes())

    def address(self, array):
        return array.ctypes.data

    def shifted(self, array, offset):
        return self.view(array, array.dtype, offset, array.shape, array.strides) if array.size else array

    def is_capturing(self):
        return False

    def graph(self, work, on_build):
        runs = [(self.prepare(steps, on_build), buffers) for steps, buffers in work]
        return Graph(lambda: [enter(*buffers) for enter, buffers in runs], work)


class WithGraphs(NumpyBackend):
    _has_routines = False

    def _engine(self, threads, device):
        return Queueing(super()._engine(threads, device))


def copied(inputs):
    """With the same strides."""

    def twin(x):
        if x.base is None:
            return x.copy("K")
        offset = x.ctypes.data - x.base.ctypes.data
        return np.ndarray(x.shape, x.dtype, x.base.copy(), offset, x.strides)

    return [x if type(x) is int else twin(x) for x in inputs]


def outcome(run, inputs):
    """What a run gave, or its savepoint and error; and the calls that it made."""
    calls = []

    def callback(x, size):
        calls.append((np.array(x).tolist(), size))
        if len(calls) == 25:
            raise EOFError

    token = HOST.set([callback])
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return None, [(x.dtype, x.shape, x.tolist()) for x in run(inputs)], calls
    except Interrupted as error:
        values = [(x.dtype, x.shape, x.tolist()) for x in error.values]
        return type(error.__cause__), (error.point, values, tuple(error.sizes)), calls
    except (tb.TensorBackendError, EOFError) as error:
        return type(error), None, calls
    finally:
        HOST.reset(token)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("way", ["interpreted", "routine", "driven"])
def test_a_random_program_keeps_its_meaning(way, seed, monkeypatch):
    for name, value in ("graphs.TURNS", 2), ("loop_driver.TURNS", 2), ("graphs._LEAST_LAUNCHES", 0.5):
        monkeypatch.setattr(f"tensorbackend.runtime.{name}", value)
    (program, writes), rng = random_program(seed), np.random.default_rng(seed)
    backend = BackendFor(list(RUNNABLE.values())[seed % 3]) if way == "routine" else WithGraphs()
    context, executable = tb.Context(backend, threads=1 + seed % 2), Executable(program, writes)

    def run(inputs):
        if way == "interpreted" or (way == "routine" and seed % 4 == 0):
            builds = None if way == "interpreted" else list
            return executable.interpreted(context, executable.bind_sizes(inputs), builds)(*inputs)
        return executable.prepare(context, inputs, list)(*inputs)

    for _ in range(2):
        inputs = random_inputs(program, rng)
        expected = outcome(lambda given: meaning(program, context._xp, given), inputs)
        for ours in copied(inputs), copied(inputs):
            assert outcome(run, ours) == expected
            for position, (before, after) in enumerate(zip(inputs[:-1], ours, strict=False)):
                if position in writes and expected[0] is None:
                    assert after.tolist() == expected[1][writes[position]][2]
                elif position not in writes or expected[1] is None:
                    np.testing.assert_array_equal(after, before)
