"""Slices on a real local cluster and on pools."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import tensorbackend as tb
from cluster.networks import tetrahedron
from tensorbackend.einsum_api import batches, workers

LIMIT = 8 * 24**4 // 200


def after_batch(monkeypatch, count, action):
    """Do `action` once that many batches have been added up."""
    calls = iter(range(1, 10**6))
    monkeypatch.setattr(batches._Progress, "show", lambda self, done: next(calls) == count and action())


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def has_no_tasks(client):
    return not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))


@pytest.mark.parametrize(
    ("size", "output", "limit"), [(24, "", LIMIT), (24, "fa", LIMIT), (48, "", 2**22), (5, "", None)]
)
def test_a_cluster_gives_the_same_bits(client, size, output, limit):
    equation, first, second, *others = tetrahedron(size, output)
    network = equation, first[::-1], np.asfortranarray(second), *others
    with tb.Context(threads=3):
        here = tb.einsum(*network, memory_limit=limit or 2**30)
    np.testing.assert_array_equal(tb.einsum(*network, memory_limit=limit, executor=client), here, strict=True)
    np.testing.assert_allclose(here, tb.einsum(*network), rtol=1e-9)
    assert eventually(lambda: has_no_tasks(client))


def test_operands_are_sent_once_and_each_worker_compiles_once(client, monkeypatch):
    def compiles():
        from tensorbackend.einsum_api.batches import _compiled

        return _compiled.cache_info().misses

    sent, submit = [], client.submit
    monkeypatch.setattr(client, "submit", lambda f, *args, **options: sent.extend(args) or submit(f, *args, **options))
    before = client.run(compiles)
    tb.einsum(*tetrahedron(20), memory_limit=LIMIT, executor=client)
    assert len(sent) > 100 and sum(isinstance(argument, batches._Job) for argument in sent) == 1
    assert [count - before[worker] for worker, count in client.run(compiles).items()] == [1, 1]


def test_an_interrupt_cancels_the_rest(client, monkeypatch):
    after_batch(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as kept:  # Its traceback holds the futures.
        tb.einsum(*tetrahedron(24), memory_limit=LIMIT, executor=client)
    assert eventually(lambda: has_no_tasks(client)), kept


def test_killing_workers_midway_changes_no_bit(client, monkeypatch):
    network, processes = tetrahedron(24), client.run(os.getpid)
    expected = tb.einsum(*network, memory_limit=LIMIT)
    # Both at once, so that no copy of the operands is left on any.
    after_batch(monkeypatch, 20, lambda: [os.kill(process, signal.SIGKILL) for process in processes.values()])
    assert tb.einsum(*network, memory_limit=LIMIT, executor=client) == expected
    client.wait_for_workers(2)
    assert not set(client.run(os.getpid).values()) & set(processes.values())


POOLS = {
    "threads": lambda: ThreadPoolExecutor(3),
    "processes": lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")),
}


@pytest.mark.parametrize("pool", POOLS)
def test_a_pool_gives_the_same_bits(pool):
    network = tetrahedron(24, "c")
    with POOLS[pool]() as executor:
        result = tb.einsum(*network, memory_limit=LIMIT, executor=executor)
    np.testing.assert_array_equal(result, tb.einsum(*network, memory_limit=LIMIT))
    assert not workers._received


class Scripted(Executor):
    """One worker that runs a task when its result is asked for, and does `mishap` before the fifth."""

    _max_workers = 1

    def __init__(self, mishap):
        self.mishap, self.batches, self.jobs_sent = mishap, [], 0

    def submit(self, f, *args):
        future = Future()

        def result():
            if self.batches.index(future) == 4:
                self.mishap()
            future.set_result(f(*args))
            return Future.result(future)

        future.result = result
        self.batches += [future] * isinstance(args[-1], range)
        self.jobs_sent += any(isinstance(argument, batches._Job) for argument in args)
        return future


def test_a_pools_worker_that_is_replaced_is_sent_the_operands_again():
    network, executor = tetrahedron(24), Scripted(workers._received.clear)
    assert tb.einsum(*network, memory_limit=LIMIT, executor=executor) == tb.einsum(*network, memory_limit=LIMIT)
    assert executor.jobs_sent == 2


def test_a_workers_error_is_raised_and_cancels_the_rest():
    executor = Scripted(lambda: bytearray(2**62))
    with pytest.raises(MemoryError):
        tb.einsum(*tetrahedron(24), memory_limit=LIMIT, executor=executor)
    assert [future.cancelled() for future in executor.batches] == [False] * 4 + [True] * 4


def test_a_trace_cannot_hold_an_executor():
    with ThreadPoolExecutor(1) as executor:

        def f(x):
            return tb.einsum("a,a", x, x, executor=executor)

        for traced in (tb.jit(f, strict=True), tb.grad(f)):
            with pytest.raises(tb.UnsupportedError, match="cannot use an executor"):
                traced(np.ones(3))
        with pytest.warns(tb.FallbackWarning, match="cannot use an executor"):
            assert tb.jit(f)(np.ones(3)) == 3


def test_what_is_no_executor_is_refused():
    with pytest.raises(TypeError, match="Client"):
        tb.einsum("a", np.ones(1), executor="dask")
