"""A call that cannot be traced is made for real, once, in its turn, and the rest stays compiled."""

import contextlib
import contextvars
import copy
import dataclasses
import functools
import heapq
import itertools
import json
import math
import os
import pathlib
import queue
import random
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
import scipy.integrate
import scipy.ndimage
import scipy.optimize
import scipy.sparse
import scipy.stats
from scipy.linalg import lapack

import exhaustive
import tensorbackend as tb
from agreement import assert_same, real
from jit.random_effects import World, outside

XS = [real(4 + k % 3, seed=k) for k in range(8)]


@dataclasses.dataclass(frozen=True)
class Point:
    x: np.ndarray
    weight: float = 2.0


def modified_by_the_callee(x):
    y, items = x * 2, [3, 1, 2]
    view = y[1:]
    outside(lambda a, b: (a.sort(), b.sort()))(y, items)
    return view + 1, items


def closure_that_counts(x):
    calls = 0

    def misfit(t):
        nonlocal calls
        calls += 1
        return t**3 + t - x[0]

    return scipy.optimize.brentq(misfit, -9, 9) * x, calls > 2


CALLS = {
    "compiled routine": lambda x: lapack.dgtsv(-x[1:], 9 + x * x, x[1:], np.tanh(x))[3] / x.sum(),
    "scipy": lambda x: scipy.ndimage.median_filter(x * 2, 3) + 1,
    "an option that we lack": lambda x: np.pad(x * 2, 1, "reflect", reflect_type="odd") + 1,
    "a method that we lack": lambda x: np.frombuffer((x * 2).tobytes()) + 1,
    "an object array": lambda x: np.array([x, None], object)[0] * 2,
    "math": lambda x: x * math.gamma(2 + abs(x[0])),
    "a sparse matrix": lambda x: scipy.sparse.bsr_array(np.diag(x)) @ (x + 1),
    "a size from the callee": lambda x: np.cumsum(outside(np.unique)(np.round(x * 9)))[: len(x) // 2],
    "a size from before": lambda x: (lambda y: outside(np.flip)(y) + y)(np.append(x[x > 0], [1, 2])),
    "modified by the callee": modified_by_the_callee,
    "its own argument": lambda x: (lambda y: outside(lambda v: v)(y) is y)(x + 1),
    "a callback": lambda x: scipy.integrate.quad(lambda t: np.exp(-t * t * abs(x[0])), 0, 1)[0] * x,
    "a closure that counts": closure_that_counts,
    "an object made inside": lambda x: outside(lambda p: p.x * p.weight)(dataclasses.replace(Point(x), weight=3.0)),
    "a copy of one": lambda x: copy.deepcopy(Point(x * 2)).x + 1,
    "text": lambda x: json.loads(json.dumps({"top": float(x.max())}))["top"] * x,
    "a heap": lambda x: (heapq.heapify(h := [x[0], x[1], x[2]]), h[0] * x)[1],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", CALLS)
def test_one_foreign_call_does_not_lose_the_function(tell, case):
    tell(lambda jit: list(map(jit(CALLS[case]), XS)), traces=2)


def draws(jit):
    rng, own = np.random.default_rng(1), random.Random(2)
    np.random.seed(3)
    random.seed(4)

    @jit
    def step(x, given):
        x = x + rng.standard_normal(x.shape) * own.random() - np.random.rand(len(x))
        return x * random.gauss(0, 1) + given.integers(9) + scipy.stats.norm.rvs()

    given = np.random.default_rng(5)
    return [step(x, given) for x in XS], rng.random(), own.random(), np.random.rand(), given.random()


def surroundings(jit):
    setting, gain, stop, seen = pathlib.Path("setting"), contextvars.ContextVar("gain"), threading.Event(), []
    scaled = jit(lambda x: x * float(os.environ["GAIN"]) * int(setting.read_text()) * gain.get() + stop.is_set())
    for k, x in enumerate(XS):
        setting.write_text(str(k))
        gain.set(k / 2)
        stop.set() if k == 5 else None
        with mock.patch.dict(os.environ, GAIN=str(k)):
            seen.append(scaled(x))
    return seen


def files(jit):
    @jit
    def checkpoint(x, k):
        os.mkdir(f"run{k}")
        np.save(os.path.join(f"run{k}", "x.npy"), x * 2)
        with open("log.txt", "a") as log:
            log.write(f"{k} {x}\n")
        open("last.txt", "w").write(str(k))  # noqa: SIM115
        return pathlib.Path("last.txt").read_text()

    seen = [checkpoint(x, k) for k, x in enumerate(XS)]
    return seen, np.load("run3/x.npy"), pathlib.Path("log.txt").read_text()


def iterators(jit):
    batches, steps = iter(XS), itertools.count()
    step = jit(lambda x: next(batches).sum() * x + next(steps))
    return list(map(step, XS)), next(steps)


def context_managers(jit):
    seen = []

    @contextlib.contextmanager
    def section(name):
        seen.append(name)
        yield len(seen)
        seen.append("out")

    @jit
    def step(x):
        with section("in") as depth, contextlib.redirect_stdout(None), np.printoptions(precision=1):
            seen.append(f"{x * depth}")
            print(x)

    return list(map(step, XS)), seen


def hidden_state(jit):
    @functools.cache
    def tally():
        return np.zeros(1)

    class Meter:
        calls = 0

    @jit
    def counted(x):
        counted.calls += 1
        Meter.calls += 2
        tally()[0] += x[0]
        return x * Meter().calls + tally()

    counted.calls = 0
    return list(map(counted, XS)), counted.calls, Meter.calls, tally()


def state_changed_by_the_callee(jit):
    state, buffer, scale = {"n": 0}, np.zeros(3), 1.0

    @outside
    def advance():
        nonlocal scale
        state["n"], scale = state["n"] + 1, scale * 2
        buffer[:] = buffer[::-1] + 1

    @jit
    def step(x):
        buffer[0] = x[0]
        before = buffer * scale + state["n"]
        advance()
        return before, buffer * scale + state["n"]

    return list(map(step, XS))


def other_path_after_an_effect(jit):
    jobs = queue.Queue()
    for job in range(30):
        jobs.put(job)

    @jit
    def work(x):
        x += 1
        unused, job = np.exp(x), jobs.get()
        x *= 2
        return unused * jobs.get() if x[0] > 2 else x + job

    return [work(x.copy()) for x in XS], jobs.qsize()


STORIES = [draws, surroundings, files, iterators, context_managers, hidden_state]
STORIES += [state_changed_by_the_callee, other_path_after_an_effect]


@pytest.mark.parametrize("story", STORIES)
def test_what_is_read_is_read_on_every_call_and_what_is_done_is_done_once(tell, story):
    tell(story, traces=5)


@pytest.mark.parametrize("strict", [True, False])
def test_floating_point_errors_that_are_asked_for_are_raised(strict):
    inverse = tb.jit(lambda x: 1 / x, strict=strict)
    for _ in range(3):
        inverse(np.ones(2))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        inverse(np.zeros(2))
    with np.errstate(divide="raise"):
        assert inverse(np.ones(2))[0] == 1
    with np.errstate(all="ignore"):
        assert inverse(np.zeros(2))[0] == np.inf
    assert inverse.stats().fallbacks == 1


def test_an_outside_call_keeps_the_functions_own_errstate():
    def quiet(x):
        with np.errstate(divide="ignore"):
            return outside(np.reciprocal)(x)

    compiled = tb.jit(quiet)
    with np.testing.assert_no_warnings():
        assert [compiled(np.zeros(1))[0] for _ in range(3)] == [np.inf] * 3


def test_strict_refuses_an_outside_call_on_traced_data_alone():
    weights, seen = np.ones(5), []
    with pytest.raises(tb.UnsupportedError, match=r"(?s)scipy.ndimage.median_filter.*Without strict.*test_outside"):
        tb.jit(lambda x: seen.append(1) or scipy.ndimage.median_filter(x, 3), strict=True)(real(5))
    assert seen == []
    smoothed = tb.jit(lambda x: x * scipy.ndimage.median_filter(weights * 2, 3), strict=True)
    for weights[:] in (1, 3):
        assert_same(smoothed(real(5)), real(5) * weights * 2)


@pytest.mark.parametrize("strict", [True, False])
def test_an_ops_effect_happens_once_and_in_its_turn(strict, capsys):
    @dataclasses.dataclass(frozen=True)
    class Announce(tb.Op):
        family, effects = "tests.announce.v1", ("output",)

        def infer(self, guards, x):
            return x

        def evaluate(self, xp, x):
            print("op")
            return x + 0

    @tb.jit(strict=strict)
    def step(x, i):
        print("before")
        y = Announce()(x)
        return y[i] if y[0] > 0 else y

    step(np.ones(2), np.array([0])), step(-np.ones(2), np.array([0]))
    with pytest.raises(IndexError):
        step(np.ones(2), np.array([5]))
    assert capsys.readouterr().out == "before\nop\n" * 3


def test_explain_lists_the_outside_calls():
    compiled = tb.jit(CALLS["compiled routine"])
    compiled(real(5))
    assert "outside call: scipy.linalg.lapack.dgtsv\n  at " + __file__ in compiled.explain()


@pytest.mark.parametrize("wrap", [lambda f: f, tb.jit, lambda f: tb.jit(f, strict=True)])
def test_a_derivative_passes_by_outside_calls(wrap):
    kept, rng, twin = [], np.random.default_rng(0), np.random.default_rng(0)

    def loss(x):
        kept.append(np.sin(x))
        noise = rng.standard_normal(len(x))
        return np.sum(kept[-1] * noise) if rng.random() < 0.5 else np.sum(x * x * noise)

    slope = wrap(tb.grad(loss))
    for x in XS:
        noise = twin.standard_normal(len(x))
        assert_same(slope(x), (np.cos(x) if twin.random() < 0.5 else 2 * x) * noise)


def through_an_object(x):
    matrix.data[:, 0, 0] = x[:3]
    return np.sum(matrix @ np.ones(3))


matrix = scipy.sparse.eye_array(3, format="bsr")
LOST = {
    "scipy.ndimage.median_filter": lambda x: np.sum(scipy.ndimage.median_filter(x, 3)),
    "scipy.linalg.lapack.dpotrf": lambda x: np.sum(lapack.dpotrf(np.diag(x * x))[0]),
    "scipy.integrate.quad": lambda x: scipy.integrate.quad(lambda t: t * x[0], 0, 1)[0],
    "scipy.sparse": through_an_object,
}


@pytest.mark.filterwarnings("ignore::tensorbackend.errors.FallbackWarning")
@pytest.mark.parametrize("wrap", [lambda f: f, tb.jit, lambda f: tb.jit(f, strict=True)])
@pytest.mark.parametrize("callee", LOST)
def test_a_derivative_through_an_outside_call_is_an_error_that_names_it(wrap, callee):
    with pytest.raises(tb.UnsupportedError, match=f"({callee}).*custom_vjp"):
        wrap(tb.grad(LOST[callee]))(real(4))


def test_the_results_of_outside_calls_go_when_plain_codes_would():
    made, alive = [], []

    @outside
    def draw():
        alive.append(sum(link() is not None for link in made))
        made.append(weakref.ref(noise := np.ones(3)))
        return noise, None

    @tb.jit
    def walk(x):
        for _ in range(6):
            x = x + draw()[0]
        return x

    assert [walk(np.zeros(3))[0] for _ in range(3)] == [6] * 3
    assert max(alive) == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", exhaustive.usually_first(4, range(0, 120, 20)))
def test_random_programs_do_what_plain_python_does(first):
    for seed in range(first, first + 20):
        size = 4 + seed % 3
        ours, theirs = (World(seed, size, has_source=seed % 5 > 0) for _ in range(2))
        compiled = tb.jit(ours.function)
        for turn in range(8):
            calls = [(real(size, seed=turn), real(size, seed=turn + seed), turn % 4, turn / 8) for _ in range(2)]
            assert_same(ours.call(compiled, *calls[0]), theirs.call(theirs.function, *calls[1]))
