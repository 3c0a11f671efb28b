"""CUDA graphs: ours, which replay the turns of a loop, and the user's, which capture a jitted function."""

import math

import cupy
import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, real
from cuda.both_ways import shown
from cupy_stand_in.driver import driver
from cupy_stand_in.shim import Fault
from tensorbackend.runtime.graphs import TURNS
from tensorbackend_cupy import engine, modules, nvrtc
from tensorbackend_cupy.library import Library

STEPS = 4 * TURNS + 1


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def anew(u, steps, dt):
    for _ in range(steps):
        u = u + dt * (cupy.roll(u, 1, 0) + cupy.roll(u, -1, 1) - 2 * u)
    return u


def in_place(u, steps, dt):
    for _ in range(steps):
        u[1:-1, 1:-1] += dt * laplacian(u)


def swapped(u, steps, dt):
    old = u.copy()
    for _ in range(steps):
        old[1:-1, 1:-1] = u[1:-1, 1:-1] + dt * laplacian(u)
        u, old = old, u
    return u


def forced(u, steps, dt):
    t = 0.0
    for step in range(steps):
        t += dt
        u += math.sin(t) * u.sum() / (step + 100)
    return t


def rotated(u, steps, dt):
    """Five arrays do not get back to their places in one graph."""
    a, b, c, d, e = u + 1, u + 2, u + 3, u + 4, u + 5
    for _ in range(steps):
        a, b, c, d, e = b, c, d, e, a + dt * c
    return a + e


def both(gpu, function, steps=STEPS):
    """Holds the jitted function to the plain one, and leaves the log of its second call."""
    jitted, theirs, ours = tb.jit(function, strict=True), *[cupy.asarray(real(5, 6)) for _ in range(2)]
    jitted(ours.copy(), 2, 0.2)
    expected = shown((function(theirs, steps, 0.1), theirs))
    gpu.log.clear()
    assert_same(shown((jitted(ours, steps, 0.1), ours)), expected)


@pytest.mark.parametrize(("function", "kernels"), [(anew, 1), (in_place, 1), (swapped, 1.5), (forced, 2), (rotated, 1)])
def test_turns_are_replayed_on_the_callers_stream(gpu, function, kernels):
    with cupy.cuda.Device(1):
        stream = cupy.cuda.Stream().use()
        both(gpu, function)
        assert cupy.cuda.get_current_stream() == stream
    assert [entry.size for entry in gpu.log.of("graph")] == [kernels * TURNS] * 4
    assert len(gpu.log.of("capture")) == 1 and len(gpu.log.of("launch")) < 15 and not gpu.log.of("wait", "upload")
    assert {entry[1:3] for entry in gpu.log.of("graph", "launch", "library")} == {(stream, 1)}


def test_other_turns_come_between_graphs(gpu):
    def sorted_now_and_then(u, steps, dt):
        for step in range(steps):
            u = u[::-1] * (1 - dt) + dt
            if step % 30 == 29:
                u = cupy.sort(u)
        return u

    both(gpu, sorted_now_and_then)
    assert [kind for kind in gpu.log.kinds if kind in ("capture", "graph")] == ["capture", *["graph"] * 3]


def sorting(u, steps, dt):
    for _ in range(steps):
        u = cupy.sort(u * dt, axis=0)[::-1] + 1
    return u


def multiplying(u, steps, dt):
    for _ in range(steps):
        u = cupy.tanh(u @ u.T @ u * dt + 1)
    return u


@pytest.mark.parametrize(("function", "steps"), [(anew, 2 * TURNS), (sorting, 3 * TURNS), (multiplying, 3 * TURNS)])
def test_short_loops_and_libraries_are_not_captured(gpu, function, steps):
    both(gpu, function, steps)
    assert not gpu.log.of("capture", "graph", "wait")


def test_a_spoiled_capture_costs_only_the_graph(gpu, monkeypatch):
    def spoiled(stream):
        del driver.captures[stream]
        raise cupy.cuda.runtime.CUDARuntimeError(901)

    monkeypatch.setattr(cupy.cuda.Stream, "end_capture", spoiled)
    both(gpu, anew)
    assert len(gpu.log.of("capture")) == 1 and not gpu.log.of("graph")


def test_ctrl_c_stops_a_loop_after_whole_turns(gpu, monkeypatch):
    def counting(u, steps):
        for _ in range(steps):
            u[1:] = u[:-1] + 1
            u[0] += 1

    capture = engine.captured

    def interrupted(*given):
        graph = capture(*given)

        def launch():
            graph.launch()
            if len(gpu.log.of("graph")) == 2:
                raise KeyboardInterrupt

        return graph._replace(launch=launch)

    monkeypatch.setattr(engine, "captured", interrupted)
    jitted, theirs = tb.jit(counting, strict=True), np.zeros(99)
    jitted(cupy.zeros(99), 2)
    with pytest.raises(KeyboardInterrupt):
        jitted(ours := cupy.zeros(99), 10**12)
    counting(theirs, 2 * TURNS)
    assert_same(ours.get(), theirs)


def test_the_stand_in_catches_a_graph_that_outlives_its_memory(gpu):
    entry = modules.write_bytes(gpu, 0)
    bytes_ = np.zeros(1, f"V{modules.WRITE_BYTES}")
    launch = engine.captured(cupy, [(entry, (1,), 32, [cupy.zeros(4).data, bytes_, np.int64(8)])]).launch
    with pytest.raises(Fault, match="freed"):
        launch()


def test_the_kernel_that_writes_numbers_builds():
    assert "write_bytes" in nvrtc.build(Library(), modules._WRITE, "sm_80", "--ptxas-options=-v").log


def scaled(u, steps, dt):
    weights = cupy.arange(u.shape[1]) / u.size
    u *= (1 / dt if steps > 2 else dt) * math.sqrt(dt) + steps
    return cupy.sort(u * weights + 2.5), (u[steps % 3] + steps).sum()


@pytest.mark.parametrize(("function", "steps"), [(scaled, 4), (anew, STEPS), (in_place, 3), (swapped, 3), (forced, 3)])
def test_the_user_captures_a_call_after_one_to_warm_up(gpu, function, steps):
    jitted, ours = tb.jit(function), cupy.asarray(real(5, 6))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        jitted(ours, steps, 0.1)
        gpu.log.clear()
        stream.begin_capture()
        answer = jitted(ours, steps, 0.1)
        graph = stream.end_capture()
    assert set(gpu.log.kinds[1:]) == {"captured"} and jitted.stats().fallbacks == 0
    for seed in 1, 2:
        ours.set(real(5, 6, seed=seed))
        theirs = ours.copy()
        graph.launch()
        assert_same(shown((answer, ours)), shown((function(theirs, steps, 0.1), theirs)))
