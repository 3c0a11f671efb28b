"""`vmap` gives what a loop and `np.stack` give."""

import math
import re
from dataclasses import dataclass

import numpy as np
import optree
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorbackend as tb
from tensorbackend.transforms import mapping
from tensorbackend.transforms.batching.sweep import Sweep
from transforms.batches import CUBE, PLACES, W, X, Y, assert_alike, looped, marks


@pytest.fixture
def together(monkeypatch):
    """The function must be traced once for all examples."""

    def fail(f, arguments, out_axes, reason, copies=False):
        raise AssertionError(reason)

    monkeypatch.setattr(mapping, "_in_turn", fail)
    monkeypatch.setattr("tensorbackend.transforms.batching.together._WORTH_COMPILING", 0)


@pytest.fixture
def loops(monkeypatch, together):
    """Counts the parts of that trace that loop over the batch."""
    found, original = [], Sweep._loop_over_batch
    monkeypatch.setattr(Sweep, "_loop_over_batch", lambda self, steps: (found.append(steps), original(self, steps))[1])
    return found


def writes(x, y):
    x[1:] += y[:-1]
    x[x < 0] = 0
    z = np.zeros(4)
    z[1:] = x
    return z


def marks_row(a, i):
    a[i, 1:] += a[0, :2]
    return a[:, i]


def flattens(a):
    a.reshape(-1)[0] = 9  # A view or a copy, going by the strides.
    return a.sum()


def piecewise(x):
    if x[0] > 0:
        return np.sin(x) @ W
    if x[1] > 0:
        return x / float(x[1])
    return -x


def writes_in_arms(x, y):
    if y[0] > 0:
        x[0] = 5
        x[1] += x[0]
    elif y[1] > 0:
        x[1:] = y[:2] * x[0]
        y[2] = 0
    else:
        y[:2] = 1
    return x * y


def steps(x, count):
    history = []
    for i in range(count):
        x = np.tanh(x) + i
        history.append(x)
    return np.array(history)


def shared_choice(x, flag):
    return np.cumsum(x) if flag[0] > 0 else np.sort(x)


def scanned(x):
    return tb.scan(lambda carry, y: (tb.cond(y > 0, np.cos, np.sin, carry) + y, carry), 0.5, x, reverse=True)


WHOLE_BATCH = {
    "arithmetic": (lambda x, y: np.sum(np.exp(x) * y) + x, 0, X, Y),
    "shared argument": (lambda w, x: np.tanh(w @ x) @ w, (None, 0), W, X),
    "other axes": (lambda a, x: a @ x, (-1, 1), CUBE.T, X.T),
    "scalars": (lambda t, i: (math.sin(t) * i, t > 0, 3), 0, X[:, 0], PLACES),
    "numbers of several types": (lambda x: (max(x[0], 0.0), x[1] if x[1] > 0 else 0), 0, X),
    "nested result": (lambda x: {"a": [x.max(), None], "b": (W, x.argmin())}, 0, X),
    "linear algebra": (lambda a, x: (np.linalg.solve(a, x), np.linalg.det(a), np.linalg.solve(W, x)), 0, CUBE, X),
    "table": (lambda i: (W[i], W[1, i], W[i, i], X.T[:, i + 1]), 0, PLACES),
    "writes": (writes, 0, X, Y),
    "writes at an index": (marks, 0, X, PLACES),
    "writes to a row": (marks_row, 0, CUBE, PLACES),
    "writes through a view": (flattens, 0, CUBE),
    "writes to a copy": (flattens, 1, CUBE),
    "branches": (piecewise, 0, np.vstack([X, [[-1, 0, 0], [-1, 1, 0]]])),
    "writes in branches": (writes_in_arms, 0, X, np.vstack([Y[:2], [[1, 1, 1], [-1, 1, 1], [-1, -1, 1]]])),
    "shared branch": (shared_choice, (0, None), X, Y[0]),
    "shared loop": (steps, (0, None), X, 200),
    "scan and cond": (scanned, 0, X),
    "vmap": (lambda a, x: tb.vmap(lambda row, t: row * t + x)(a, x), 0, CUBE, X),
    "grad": (tb.grad(lambda w, x: np.sum(np.tanh(x @ w)[1:] ** 2)), (None, 0), W, X),
    "checkpoint": (tb.grad(lambda x, w: np.sum(tb.checkpoint(lambda x: np.sin(x @ w))(x) ** 2)), (0, None), X, W),
    "jit": (tb.jit(lambda x: x * 2), 0, X),
}


def newton(a):
    x = abs(a) + 1
    while abs(x * x - abs(a)) > 1e-9:
        x = (x + abs(a) / x) / 2
    return x


def first_negative(x):
    for i, value in enumerate(x):
        if value < 0:
            return i
    return -1


def doubles_positives(x):
    x[x > 0] *= 2
    return x.sum()


def solves_if_it_can(a):
    return np.linalg.inv(a) if abs(np.linalg.det(a)) > 0 else a


OWN_WAY = {
    "mask": (lambda x: np.sum(x[x > 0] ** 2) * x, 0, X),
    "writes under a mask": (doubles_positives, 0, X),
    "while": (newton, 0, X[:, 0]),
    "early return": (first_negative, 0, np.tile(X, 2)),
    "own count": (lambda x, n: sum(x * k for k in range(n + 2)), 0, X, PLACES),
    "own slice": (lambda x, i: x[:i].sum(), 0, X, PLACES),
    "arm that may raise": (solves_if_it_can, 0, CUBE * (PLACES > 0)[:, None, None]),
    "while_loop": (lambda t: tb.while_loop(lambda c: c < 9, lambda c: c * 2, abs(t)), 0, X[:, 0]),
    "op with no rule": (lambda x, y: np.searchsorted(np.sort(x), y), 0, X, Y),
}


def check(wrap, f, in_axes, *args):
    ours, theirs = ([x.copy("K") if isinstance(x, np.ndarray) else x for x in args] for _ in range(2))
    assert_alike(wrap(tb.vmap(f, in_axes))(*ours), looped(f, in_axes)(*theirs))
    assert_alike(ours, theirs)


@pytest.mark.parametrize("name", WHOLE_BATCH)
def test_each_op_takes_the_whole_batch(wrap, loops, name):
    check(wrap, *WHOLE_BATCH[name])
    assert not loops


@pytest.mark.parametrize("name", OWN_WAY)
def test_examples_may_go_their_own_ways(wrap, loops, name):
    check(wrap, *OWN_WAY[name])
    assert loops


def keeps_peaks(x, times):
    peaks, level = np.zeros(len(times)), x[0]
    for i in range(len(times)):
        level = np.sin(level) * x[1] + times[i]
        if level > 1:
            peaks[i] = level
        elif level < 0:
            peaks[i] = x[2]
    return peaks


def counts_halvings(x, times):
    counts = np.zeros(len(times))
    for i in range(len(times)):
        level = abs(x[0]) + times[i]
        while level > 0.1:
            level /= 2
            counts[i] += 1
    return counts


def relaxed(x, times):
    for time in times:
        x = np.tanh(x) * x[0] + time
    return x.sum()


@pytest.mark.parametrize("f", [keeps_peaks, counts_halvings, tb.hessian(relaxed)])
def test_no_turn_of_a_loop_goes_over_what_all_turns_write(together, f):
    """Or else the time would grow as the square of the number of turns."""
    times, f = np.linspace(-1, 1, 150), tb.jit(f)
    graph = tb.compile(tb.trace(tb.vmap(f, (0, None)), X, times))
    assert_alike(graph(X, times), looped(f, (0, None))(X, times))
    turns = r"(?:n2|k\d+)"
    bodies = re.findall(rf"( +)loop {turns} times:\n((?:\1 .*\n?)+)", graph.describe("numpy"))
    assert bodies and not any(re.search(rf"over .*{turns}", body) for _, body in bodies)


def test_without_jit_a_few_examples_that_go_their_own_ways_are_not_compiled(monkeypatch):
    sweeps = []
    monkeypatch.setattr(Sweep, "run", sweeps.append)
    assert_alike(tb.vmap(newton)(X[0]), looped(newton)(X[0]))
    assert not sweeps


@pytest.mark.parametrize("f", [writes, lambda x, y: newton(x[0]) * y[x > 0].sum()])
def test_one_trace_serves_every_size_of_batch(together, f):
    mapped = tb.jit(tb.vmap(f), strict=True)
    for size in 1, 5, 2:
        assert_alike(mapped(X[:size].copy(), Y[:size]), looped(f)(X[:size].copy(), Y[:size]))
    assert len(mapped(X[:0].copy(), Y[:0])) == 0
    assert mapped.stats().traces == 1


@pytest.mark.parametrize("name", ["table", "linear algebra", "branches", "mask"])
def test_an_empty_batch_gives_empty_results(together, name):
    f, _, *args = (WHOLE_BATCH | OWN_WAY)[name]
    assert_alike(tb.vmap(f)(*[x[:0] for x in args]), optree.tree_map(lambda x: x[:0], looped(f)(*args)))


def test_a_program_needs_no_examples(together):
    program = tb.trace(tb.vmap(lambda x, y: x @ y), tb.Spec("float64", ("b", "n")), tb.Spec("float64", ("c", "m")))
    assert_allclose(tb.interpret(program, X, Y), np.sum(X * Y, axis=1))
    with pytest.raises(tb.ShapeError):
        tb.interpret(program, X, Y[:, :2])


@dataclass(frozen=True)
class Line:
    slope: np.ndarray
    offset: float = 1.0
    name: str = "line"


def test_axes_are_nested_as_the_arguments_are(wrap, together):
    def f(parts, line, *, shift):
        return Line(parts["x"] * parts["w"][0] * line.slope + shift, line.offset, line.name), parts["w"]

    for axes in 0, Line(0):
        mapped = tb.vmap(f, in_axes=({"x": 1, "w": None}, axes), out_axes=(Line(-1, None, None), None))
        line, w = wrap(mapped)({"x": X.T, "w": W}, Line(Y, 2.0), shift=PLACES)
        assert_allclose(line.slope, (X * W[0] * Y + PLACES[:, None]).T)
        assert (line.offset, line.name) == (2.0, "line")
        assert_array_equal(w, W)


def test_results_have_memory_of_their_own(wrap):
    x = X.copy()
    same, shared = wrap(tb.vmap(lambda row: (row, W)))(x)
    same[...] = shared[0] = 0
    assert x.all() and shared[1].all()


@pytest.mark.parametrize("way", [lambda f: f, tb.jit], ids=["plain", "jit"])
def test_the_dtype_is_that_of_the_numbers_that_do_occur(way):
    mapped = way(tb.vmap(lambda t: t if t > 0 else 0))
    assert [mapped(x).dtype for x in (X[0], -abs(X[0]))] == [float, int]


def test_shapes_from_data_may_agree():
    windows = tb.jit(tb.vmap(lambda x, i: x[i : i + 2], (None, 0)), strict=True)
    for starts in np.arange(300) % 13, np.arange(200) % 7:
        assert_array_equal(windows(X.ravel(), starts), X.ravel()[starts[:, None] + [0, 1]])
    assert windows.stats().traces == 1
    with pytest.raises(tb.ShapeError, match=r"\(2,\) for example 0 and \(1,\) for example 14"):
        windows(X.ravel(), np.arange(200) % 15)
    assert_array_equal(tb.vmap(lambda x: x[x > 0])(np.array([[1, -1, 2], [0, 3, 4]])), [[1, 2], [3, 4]])


ERRORS = {
    "sizes": (
        lambda p, y: tb.vmap(lambda p, y: y, (0, 1))(p, y),
        ({"x": X}, Y),
        r"several:\n  argument 0\['x'\]: 5 along axis 0\n  argument 1: 3 along axis 1",
    ),
    "shapes": (
        tb.vmap(lambda x: (x, x[x > 0])),
        (np.array([[1, 1], [1, 1], [0, 1]]),),
        r"the result\[1\] has shape \(2,\) for example 0 and \(1,\) for example 2",
    ),
    "count": (tb.vmap(np.add, (0,)), (X, Y), "in_axes has 1 entries, but the call has 2"),
    "nesting": (tb.vmap(np.sum, ([0, 0],)), ((X, Y),), r"argument 0, to match in_axes, must be nested as \[\*, \*\]"),
    "axis": (tb.vmap(np.sum, 2), (X,), "in_axes is 2 for argument 0, which has 2 axes"),
    "number": (tb.vmap(np.add), (X, 2.0), "cannot map argument 1, which has no axes"),
    "nothing": (tb.vmap(np.sum, None), (X,), "in_axes chooses none"),
    "out axis": (tb.vmap(np.sum, out_axes=1), (X,), "out_axes is 1 for the result, which has 1 axes"),
    "not shared": (tb.vmap(np.sum, out_axes=None), (X,), "out_axes is None for the result, but that differs"),
    "empty": (tb.vmap(print), (X[:0],), "empty batch"),
}


@pytest.mark.parametrize("way", [lambda f: f, tb.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("name", ERRORS)
def test_errors_name_their_cause(way, name):
    f, args, message = ERRORS[name]
    with pytest.raises((ValueError, TypeError), match=message):
        way(f)(*args)


# Derivatives of a mapped function.


@tb.custom_vjp
def skewed(x, w):
    return np.sin(x) * w


skewed.defvjp(lambda x, w: (skewed(x, w), (x, w)), lambda kept, g: (g * kept[0] ** 2 * kept[1], 3 * g * kept[0]))


def recurrent(x, w):
    time = w[0, 0]
    while time < 3:
        x, time = np.tanh(x @ w), time + 1
    return x


DIFFERENTIATED = {
    "products": lambda x, w: np.tanh(x @ w)[np.argmax(x)],
    "stop_gradient": lambda x, w: x * tb.stop_gradient(x @ w),
    "checkpoint": tb.checkpoint(lambda x, w: np.sin(x @ w) * x),
    "custom rule": lambda x, w: skewed(x, w[0]) * x,
    "custom rule in a scan": lambda x, w: tb.scan(lambda c, row: (skewed(c, row), None), x, w)[0],
    "custom rule in a vmap": lambda x, w: tb.vmap(skewed, (None, 0))(x, w),
    "mask": lambda x, w: np.sum(skewed(x[x > 0], w[0][x > 0])),
    "dropped root": lambda x, w: np.sqrt(x[0]) * w if x[0] > 0 else x * w,
    "while": lambda x, w: newton(x @ w[0]),
    "loop": recurrent,
}


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_derivatives_are_those_of_the_loop(together, name):
    def derivatives(transform):
        def loss(args):
            return np.sum(transform(DIFFERENTIATED[name], (0, None))(*args) ** 2)

        return tb.jvp(tb.grad(loss), ((X[:3], W / 2),), ((Y[:3], W.T),))

    with np.errstate(all="ignore"):
        assert_alike(derivatives(tb.vmap), derivatives(looped))


# Extension ops.


@dataclass(frozen=True)
class Peak(tb.Op):
    family = "tests.peak.v1"
    rule: str

    def infer(self, guards, x):
        return tb.Spec(x.dtype, x.shape[:-1])

    def evaluate(self, xp, x):
        return xp.max(x, axis=-1)

    def batch(self, xp, mapped, x):
        return {"right": self(x), "wrong": x, "none": NotImplemented}[self.rule]


@pytest.mark.parametrize("rule", ["right", "none"])
def test_an_extension_op_has_its_rule_or_a_loop(wrap, loops, rule):
    assert_array_equal(wrap(tb.vmap(Peak(rule)))(CUBE), CUBE.max(axis=-1))
    assert len(loops) == (rule == "none")


def test_a_wrong_rule_is_named(wrap):
    with pytest.raises(tb.TensorBackendError, match=r"rule of tests.peak.v1 failed: its result must have shape \(5,\)"):
        wrap(tb.vmap(Peak("wrong")))(X)
