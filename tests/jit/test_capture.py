"""Whatever a function reads from outside is read again on each call, and whatever it changes is changed again."""

import collections
import dataclasses
import functools
import math
import random
import threading
import time
import types
from math import sqrt

import numpy as np
import pytest
from numpy import zeros
from scipy.special import erf, log1p

import tensorbackend as tb
from agreement import assert_same, check, real

SCALE = 2.0
WEIGHTS = np.arange(3.0)
CONFIG = {"gain": 1.5, "table": [np.ones(3)]}
STEP = 0


@pytest.fixture
def rebind(monkeypatch):
    return lambda name, value: monkeypatch.setitem(globals(), name, value)


def helper(x):
    return x * SCALE + WEIGHTS * 2 + CONFIG["gain"] * CONFIG["table"][0]


def through_helper(x):
    return helper(x) + 1


CHANGES = {
    "number": lambda rebind: rebind("SCALE", 5.0),
    "type of number": lambda rebind: rebind("SCALE", 1j),
    "array": lambda rebind: rebind("WEIGHTS", np.full(3, 7.0)),
    "shape of array": lambda rebind: rebind("WEIGHTS", np.full((2, 3), 7.0)),
    "array in place": lambda rebind: WEIGHTS.fill(9),
    "dict item": lambda rebind: CONFIG.update(gain=-1.0),
    "nested array in place": lambda rebind: CONFIG["table"][0].fill(4),
    "helper": lambda rebind: rebind("helper", lambda x: -x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_global_is_seen_on_the_next_call(change, rebind):
    rebind("WEIGHTS", WEIGHTS.copy())
    rebind("CONFIG", {"gain": 1.5, "table": [np.ones(3)]})
    compiled, x = tb.jit(through_helper, strict=True), real(3)
    before = compiled(x)
    CHANGES[change](rebind)
    assert_same(compiled(x), through_helper(x))
    assert not np.array_equal(compiled(x), before)


def test_a_variable_that_keeps_changing_becomes_an_input():
    t, w = 0.0, np.ones(1)
    compiled = tb.jit(lambda x: x * t + w.sum(), strict=True)
    for step in range(30):
        t, w = step / 7, np.ones(step + 1)
        assert_same(compiled(np.ones(2)), np.ones(2) * t + w.sum())
    assert compiled.stats().traces <= 3
    assert "variable t" in compiled.explain()


class Base:
    offset = 1.0

    def shift(self, x):
        return x + self.offset + zeros(len(x))


class Model(Base):
    def __init__(self):
        self.w, self.steps, self.state = np.ones(3), 0, np.zeros(3)

    @property
    def doubled(self):
        return self.w * 2

    def shift(self, x):
        return super().shift(x) * SCALE

    def __call__(self, x):
        return self.shift(x) * self.doubled

    def advance(self, x):
        self.steps += 1
        self.state += x * self.steps
        self.last = self.state.sum()
        return self.state


def test_attributes_are_followed_through_methods_properties_and_super(monkeypatch, rebind):
    model, x = Model(), real(3)
    compiled = tb.jit(model, strict=True)
    for change in (
        lambda: None,
        lambda: model.w.fill(3),
        lambda: setattr(model, "w", real(3)),
        lambda: monkeypatch.setattr(Base, "offset", 4.0),
        lambda: rebind("SCALE", 3.0),
    ):
        change()
        assert_same(compiled(x), model(x))


@pytest.mark.parametrize("bound", [True, False])
def test_changes_to_an_object_are_replayed(bound):
    ours, theirs = Model(), Model()
    compiled = tb.jit(ours.advance if bound else Model.advance, strict=True)
    for seed in range(5):
        x = real(3, seed=seed)
        assert (compiled(x) if bound else compiled(ours, x)) is ours.state
        theirs.advance(x)
        assert_same(ours, theirs)
    assert compiled.stats().traces <= 2


def test_jit_decorates_a_method():
    @dataclasses.dataclass
    class Spring:
        k: float

        @tb.jit(strict=True)
        def force(self, x):
            return -self.k * x

    assert [Spring(k).force(np.ones(1))[0] for k in (1.0, 2.0, 3.0)] == [-1, -2, -3]
    assert Spring.force.stats().traces == 1


def test_assignments_to_globals_and_closures_are_replayed(rebind):
    rebind("STEP", 0)
    total = np.zeros(2)

    @tb.jit(strict=True)
    def tick(x):
        global STEP
        nonlocal total
        STEP += 1
        total = total + x * STEP

    for _ in range(4):
        tick(np.ones(2))
    assert (STEP, type(STEP), total.tolist()) == (4, int, [10, 10])


def test_a_write_to_a_captured_array_reaches_it():
    grid = np.zeros(4)

    @tb.jit(strict=True)
    def deposit(x):
        grid[1:3] += x

    deposit(np.ones(2)), deposit(np.ones(2))
    assert grid.tolist() == [0, 2, 2, 0]


def test_a_class_made_inside_has_its_globals_watched(rebind):
    class Scaled:
        def __init__(self, x):
            self.x = x * SCALE + WEIGHTS * 2

    rebind("WEIGHTS", np.ones(3))
    compiled = tb.jit(lambda x: Scaled(x), strict=True)
    for change in (lambda: None, lambda: rebind("SCALE", 4.0), lambda: WEIGHTS.fill(5)):
        change()
        assert_same(compiled(np.ones(3)), Scaled(np.ones(3)))


class Grid(Base):
    def __init__(self, n):
        self.x, self.u = np.linspace(0, 1, n), np.zeros(n)

    def __add__(self, other):
        total = self.__class__(len(self.u))
        total.u[:] = self.u + other.u
        return total

    @functools.cached_property
    def squares(self):
        return self.x**2


def objects_made_inside(x):
    grid = Grid(len(x))
    grid.u[1:] = grid.shift(x)[1:] * grid.squares[1:]
    return grid + grid


def with_dtype(dtype):
    return lambda x: np.zeros(len(x), dtype) + x.astype(dtype)


def local_import(x):
    import numpy

    out = numpy.zeros(2)
    out[0] = x[0]
    return out


def filled_buffer(x):
    out = zeros((len(x), 2), dtype=float)
    out[:, 1] = x
    return out


UNDISPATCHED = {
    "zeros": filled_buffer,
    "objects made inside": objects_made_inside,
    "captured dtype": with_dtype(np.float32),
    "import inside": local_import,
    "nested list": lambda x: np.array([[x[0], 1], [2.5, x[1]]]),
    "ufunc of a list": lambda x: np.exp([x[0], x[1]]),
    "constant[traced]": lambda x: WEIGHTS[(x > 0).astype(int)],
    "arange": lambda x: np.arange(x.shape[0]) * x,
    "math": lambda x: x / math.sqrt(x.shape[0]) + sqrt(abs(x[0])) + math.log(2 + x[1] ** 2, 3),
    "builtins": lambda x: (float(x[0]), int(x[1] * 10), complex(x[0], 2), min(len(x), 4), max(2, x.size)),
    "another library's ufuncs": lambda x: (erf(x), log1p(x * 1e-20 + 0j) * 1e20),
    "scalar type": lambda x: np.float32(x[0]) * np.float32(2),
    "types": lambda x: (type(x) is np.ndarray, isinstance(x[0], float), x.dtype.type is np.float64, float is float),
    "partial": functools.partial(lambda xp, x: xp.ones(x.shape) + x, types.SimpleNamespace(ones=np.ones)),
    "seeded": lambda x: x[0] + np.random.default_rng(3).normal(size=2),
}


@pytest.mark.parametrize("case", UNDISPATCHED)
def test_calls_that_no_protocol_reaches_are_traced_for_every_size(case):
    check(UNDISPATCHED[case], *[(real(n, seed=n),) for n in (3, 5, 8)], traces=1)


def test_tracing_patches_no_module():
    seen = []

    def look():
        seen.append(type(np.zeros(1)))

    def function(x):
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        return x + np.zeros(1)

    tb.jit(function, strict=True)(np.ones(1))
    assert seen == [np.ndarray]


GENERATOR = np.random.default_rng(0)
IMPURE = {
    "global generator": lambda x: x + np.random.rand(),
    "fresh generator": lambda x: x + np.random.default_rng().random(),
    "captured generator": lambda x: x + GENERATOR.random(),
    "random": lambda x: x + random.random(),
    "clock": lambda x: x + time.perf_counter_ns(),
    "library": lambda x: x + __import__("scipy.stats").stats.norm.rvs(),
}


@pytest.mark.parametrize("case", IMPURE)
def test_random_numbers_are_never_frozen(case):
    for strict in (True, False):
        compiled = tb.jit(IMPURE[case], strict=strict)
        assert len({compiled(np.zeros(1))[0] for _ in range(3)}) == 3
    with pytest.raises(tb.UnsupportedError, match="something new on each call"):
        tb.trace(IMPURE[case], np.zeros(1))
    with pytest.raises(tb.UnsupportedError, match="something new on each call"):
        tb.scan(lambda x, _: (IMPURE[case](x), None), np.zeros(1), length=2)


def test_a_program_may_draw_from_a_seed():
    assert_same(tb.interpret(tb.trace(UNDISPATCHED["seeded"], real(2)), real(3)), UNDISPATCHED["seeded"](real(3)))


@dataclasses.dataclass(frozen=True)
class Surrogate(tb.Op):
    family = "tests.surrogate.v1"

    def infer(self, guards, x):
        return x

    def evaluate(self, xp, x):
        return xp.sign(x)

    def vjp(self, xp, cotangent, result, x):
        return (cotangent * SCALE,)


def test_what_an_ops_rule_reads_is_watched(rebind):
    slope = tb.jit(tb.grad(lambda x: np.sum(Surrogate()(x))), strict=True)
    for scale in (2.0, 3.0, 4.0):
        rebind("SCALE", scale)
        assert slope(real(2)).tolist() == [scale] * 2


Pair = collections.namedtuple("Pair", "q p")


@dataclasses.dataclass(frozen=True)
class State:
    q: np.ndarray
    t: float


def edit_containers(sites, table):
    sites[1] = sites[0] * sites[1]
    sites.append(sites.pop(0))
    table["new"] = table.pop("old") + 1
    return sites


CONTAINERS = {
    "writes": (edit_containers, ([real(2), real(2, seed=1)], {"old": real(2), "name": "kept"})),
    "named tuple": (lambda pair: pair._replace(q=pair.q + pair.p), (Pair(real(2), 0.5),)),
    "dataclass": (lambda state: dataclasses.replace(state, t=state.t + 1), (State(real(2), 0.5),)),
    "ordered": (lambda d: collections.OrderedDict(z=d["a"] * 2, a=None), (collections.OrderedDict(a=real(2)),)),
}


@pytest.mark.parametrize("case", CONTAINERS)
def test_containers_keep_their_types_and_get_their_changes(case):
    function, args = CONTAINERS[case]
    check(function, args, args, traces=1)


def test_a_list_passed_twice_is_one_list():
    def function(a, b):
        a[0] = a[0] + 1
        return b[0] * 2

    check(function, ([real(2)], [real(2)]), lambda: (shared := [real(2)], shared), traces=2)


def test_cupy_calls_trace_without_a_gpu():
    cupy = pytest.importorskip("cupy")

    def function(x):
        xp = cupy.get_array_module(x)
        out = cupy.zeros(x.shape, dtype=cupy.float64)
        out[1:] = cupy.concatenate([cupy.sin(x[:1]), xp.exp(x[2:])])
        return cupy.linalg.norm(out)

    x = real(4)
    want = np.linalg.norm([np.sin(x[0]), *np.exp(x[2:])])
    np.testing.assert_allclose(tb.interpret(tb.trace(function, tb.Spec("float64", ("n",))), x), want)


def test_a_write_to_the_keywords_of_a_partial_is_made_for_real():
    shifted = functools.partial(lambda x, by: x + by, by=1)

    def f(x):
        shifted.keywords["by"] += 1
        return shifted(x)

    jitted = tb.jit(f, strict=True)
    assert [jitted(np.zeros(1))[0] for _ in range(3)] == [2, 3, 4]
    assert shifted.keywords == {"by": 4}
