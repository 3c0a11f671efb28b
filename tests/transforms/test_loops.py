"""scan, while_loop and cond mean what the Python loops mean, and so do their derivatives."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import optree
import pytest

import tensorbackend as tb
from slopes import assert_close, check_derivatives, draw, slope


class Python:
    """The meaning."""

    @staticmethod
    def scan(f, init, xs=None, length=None, reverse=False):
        carry, rows = optree.tree_map(np.copy, init), {}
        count = length if xs is None else len(optree.tree_leaves(xs)[0])
        for i in range(count)[:: -1 if reverse else 1]:
            carry, rows[i] = f(carry, optree.tree_map(lambda x, i=i: x[i], xs))
        return carry, optree.tree_map(lambda *ys: np.stack(ys), *[rows[i] for i in range(count)])

    @staticmethod
    def while_loop(goes_on, body, carry):
        while goes_on(carry):
            carry = body(carry)
        return carry

    @staticmethod
    def cond(pred, if_true, if_false, *operands):
        return (if_true if pred else if_false)(*operands)

    checkpoint = staticmethod(lambda f: f)


def recurrent(lib, x, reverse=False, checkpoint=lambda f: f):
    def step(state, row):
        new = np.tanh(state["h"] * x[0] + row)
        return {"h": new, "turns": state["turns"] + 1}, (new[0] * row[1] * state["turns"], None)

    last, (ys, _) = lib.scan(checkpoint(step), {"h": x[1], "turns": 0}, x, reverse=reverse)
    return np.sum(last["h"] ** 2) + np.sum(np.sin(ys))


def late_activity(lib, x):
    (a, _, _), _ = lib.scan(
        lambda c, _: ((c[1] * c[0], np.sin(c[2]), c[2]), None), (np.ones(3), np.ones(3), x[0]), None, 4
    )
    return np.sum(a)


def nested(lib, x):
    def outer(c, row):
        return lib.scan(lambda c, element: (np.sin(c * row[0] + element), c), c, row)

    last, ys = lib.scan(outer, x[0, 0], x)
    return last + np.sum(ys**2)


def written_in_place(lib, x):
    def step(u, i):
        u[1:-1] += 0.1 * np.sin(u[2:] - u[:-2])
        u[0] *= x[i, 1]
        return u, None

    return np.sum(lib.scan(step, x[:, 0], np.array([0, 2, 2, 1]))[0] ** 2)


def sizes_inside(lib, x):
    def step(c, row):
        kept = x[x > c]
        return c * 0.5 + np.sum(np.sin(kept[1:] * kept[:-1])) / x.shape[0] / 9 + row[0] / 9, None

    return lib.scan(step, x[0, 0] * 0, x)[0]


def sizes_outside(lib, x):
    kept = x[x > 0]
    return np.sum(lib.scan(lambda c, element: (np.sin(c + element * kept[::-1]), c[1:]), kept, kept)[1])


def branching(lib, x):
    def step(c, row):
        return lib.cond(row[0] > 0, lambda c: c * np.sqrt(row[0]), lambda c: np.cos(c) + x[0], c), None

    return np.sum(lib.scan(step, x[2], x)[0])


def loop_in_a_branch(lib, x):
    def looped():
        return lib.scan(lambda c, row: (np.sin(c) * row[0], None), 1.0, x)[0]

    return lib.cond(x[0, 0] > 0, looped, lambda: 2.0) * lib.cond(x[0, 0] < 0, looped, lambda: x[1, 1])


def gradient_inside(lib, x):
    return np.sum(lib.scan(lambda c, row: (c - 0.1 * tb.grad(lambda c: np.sum(np.cos(c * row)))(c), None), x[0], x)[0])


def complex_carry(lib, x):
    return np.abs(lib.scan(lambda z, row: (np.exp(0.3j * z * row[0]) + row[1], None), x[0, 0] + 1j, x)[0])


def two_checkpoints(lib, x):
    half = lib.checkpoint(lambda c, row: np.sin(c * row))
    return np.sum(lib.scan(lambda c, row: (half(half(c, row), x[0]), c), x[1], x)[1])


LOSSES = {
    "recurrent": recurrent,
    "reversed": partial(recurrent, reverse=True),
    "checkpointed": lambda lib, x: recurrent(lib, x, checkpoint=lib.checkpoint),
    "checkpointed and reversed": lambda lib, x: recurrent(lib, x, True, lib.checkpoint),
    **{f.__name__: f for f in (late_activity, nested, written_in_place, sizes_inside, sizes_outside, branching)},
    **{f.__name__: f for f in (loop_in_a_branch, gradient_inside, complex_carry, two_checkpoints)},
}


@pytest.mark.parametrize("case", LOSSES)
def test_derivatives_agree_with_the_python_loop(case):
    x = draw(np.zeros((5, 3)), 0)
    check_derivatives(partial(LOSSES[case], tb), x, wrap=interpreted, plain=partial(LOSSES[case], Python))


def interpreted(f):
    return lambda *args: optree.tree_map(lambda y: y[()], tb.interpret(tb.trace(f, *args), *args))


@pytest.mark.parametrize("case", LOSSES)
def test_one_trace_serves_every_length(case):
    compiled = tb.jit(tb.value_and_grad(partial(LOSSES[case], tb)), strict=True)
    for length in (6, 67):
        x = draw(np.zeros((length, 3)), 0)
        assert_close(compiled(x), tb.value_and_grad(partial(LOSSES[case], Python))(x), 1e-8)
    assert compiled.stats()["traces"] == 1


@pytest.mark.parametrize(
    "case", ["recurrent", "checkpointed and reversed", "sizes_inside", "sizes_outside", "branching"]
)
def test_loops_work_without_jit(case):
    x, loss, meaning = draw(np.zeros((5, 3)), 0), partial(LOSSES[case], tb), partial(LOSSES[case], Python)
    assert_close((loss(x), tb.grad(loss)(x)), tb.value_and_grad(meaning)(x), 1e-10)


def newton(lib, a):
    def step(state):
        return (state[0] + a / state[0]) / 2, state[1] + 1

    return lib.while_loop(lambda state: np.max(np.abs(state[0] ** 2 - a)) > 1e-13, step, (a, 0))


def test_while_loop_runs_until_its_data_say_so(wrap):
    root = wrap(partial(newton, tb))
    for a in (np.array([2.0, 9.0]), np.ones(3), np.array([400.0, 0.5])):
        assert_close(root(a), (np.sqrt(a), np.int64(newton(Python, a)[1])), 1e-12)


def test_while_loop_has_a_forward_derivative(wrap):
    def roots(a):
        return tb.scan(lambda c, _: (newton(tb, c + a)[0], None), a, length=2)[0]

    a, v = np.array([2.0, 9.0]), np.array([1.0, -2.0])
    assert_close(
        wrap(lambda a, v: tb.jvp(roots, (a,), (v,))[1])(a, v), slope(lambda a: np.sqrt(np.sqrt(2 * a) + a), a, v)
    )


def test_while_loop_has_a_reverse_derivative(wrap):
    gradient = wrap(tb.grad(lambda a: np.sum(newton(tb, a)[0])))
    for a in (np.array([2.0, 9.0]), np.array([400.0, 0.5, 3.0])):
        assert_close(gradient(a), 0.5 / np.sqrt(a), 1e-8)


@pytest.mark.parametrize("init", [0, 0.0])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_a_python_number_takes_the_dtype_of_the_body(wrap, init, dtype):
    xs = np.arange(4).astype(dtype)
    assert_close(wrap(lambda xs: tb.scan(lambda c, x: (c + x,) * 2, init, xs))(xs), (xs.sum(), np.cumsum(xs)))
    assert_close(wrap(lambda xs: tb.cond(xs[0] == 0, lambda: init, lambda: xs[1]))(xs), xs[0])


def test_python_floats_compare_inside_a_body(wrap):
    assert wrap(lambda top: tb.while_loop(lambda c: c < top, lambda c: c * 2, 1.0))(10.0) == 16


def test_a_body_may_branch_on_what_every_turn_shares():
    @tb.jit(strict=True)
    def run(x, rate):
        return tb.scan(lambda c, _: (c * rate if rate > 0 else c, None), x, length=2)[0]

    assert [run(np.ones(1), rate)[0] for rate in (2.0, 3.0, -1.0)] == [4, 9, 1]


def test_a_body_is_traced_once_and_writes_only_to_its_own_copies(wrap):
    calls = []

    def step(c, row):
        calls.append(None)
        c[0] += row[0]
        row[...] = 0
        return c, None

    init, xs = np.zeros(2), np.ones((1000, 1))
    assert_close(wrap(lambda init, xs: tb.scan(step, init, xs)[0])(init, xs), np.array([1000.0, 0.0]))
    assert (len(calls), init.any(), xs.all()) == (1, False, True)


def test_no_turns_give_the_first_carry(wrap):
    def run(x, xs):
        last, ys = tb.scan(tb.checkpoint(lambda c, row: (c * row, c)), x, xs)
        return np.sum(last * last), ys

    got = wrap(tb.grad(run, (0, 1), has_aux=True))(np.ones(2), np.ones((0, 2)))
    assert_close(got, ((np.full(2, 2.0), np.ones((0, 2))), np.ones((0, 2))))


def test_the_length_may_be_an_argument_or_come_from_a_spec():
    def power(x, count):
        return tb.scan(lambda c, _: (c * x, None), 1.0, length=count)[0]

    gradient = tb.jit(tb.grad(power), strict=True)
    assert [gradient(2.0, count) for count in (3, 10, 0)] == [12, 5120, 0]
    assert gradient.stats()["traces"] == 1
    program = tb.trace(tb.grad(partial(LOSSES["checkpointed"], tb)), tb.Spec("float64", ("n", 3)))
    x = draw(np.zeros((70, 3)), 0)
    assert_close(tb.compile(program)(x), tb.grad(partial(recurrent, Python))(x), 1e-8)


def test_a_program_with_loops_is_plain_data(tmp_path):
    x, gradient = draw(np.zeros((5, 3)), 0), tb.grad(lambda x: branching(tb, x) + sizes_inside(tb, x))
    program = tb.trace(gradient, x)
    tb.save(tmp_path / "loops", program)
    loaded = tb.load(tmp_path / "loops")
    assert loaded.fingerprint == program.fingerprint == tb.trace(gradient, x).fingerprint
    assert "sqrt(" in str(loaded)
    assert_close(tb.compile(loaded)(x), gradient(x), 1e-10)


def test_only_the_chosen_branch_raises(wrap):
    pick = wrap(lambda x, i, wanted: tb.cond(wanted[0], lambda: x[i][0], lambda: x[0]))
    x, i = np.arange(3.0), np.array([7])
    assert pick(x, i, np.array([False])) == 0
    with pytest.raises(IndexError, match="index 7"):
        pick(x, i, np.array([True]))


SEEN = []


@dataclass(frozen=True)
class Logged(tb.Op):
    family = "tests.loops.logged.v1"
    effects = ("log",)

    def infer(self, guards, x):
        return x

    def evaluate(self, xp, x):
        SEEN.append(float(x))
        return x + 0

    def vjp(self, xp, cotangent, result, x):
        return (cotangent,)


def test_effects_in_a_body_happen_once_a_turn(wrap):
    def run(xs):
        tb.scan(lambda c, x: (Logged()(c + x), None), xs[0], xs)

    SEEN.clear()
    wrap(run)(np.ones(3))
    assert SEEN == [2, 3, 4]


def keep(c, x):
    return c, None


X = np.ones(3)
MISTAKES = {
    "no length": (lambda: tb.scan(keep, 0.0), ValueError, "xs or a length"),
    "negative length": (lambda: tb.scan(keep, 0.0, length=-1), ValueError, "-1 times"),
    "unequal lengths": (lambda: tb.scan(keep, 0.0, (X, X[1:])), ValueError, "leading axes"),
    "no axis": (lambda: tb.scan(keep, 0.0, [1.0, 2.0]), ValueError, "an axis to loop over"),
    "no pair": (lambda: tb.scan(lambda c, x: c, 0.0, X), TypeError, "must return a pair"),
    "growing carry": (lambda: tb.scan(lambda c, x: ([c[0][1:]], x), [X], X), ValueError, r"carry\[0\].*\(3,\).*\(2,\)"),
    "changing dtype": (lambda: tb.scan(lambda c, x: (c * 1j, x), X, X), TypeError, "float64, but is complex128"),
    "changing nesting": (lambda: tb.while_loop(lambda c: True, lambda c: c[0], (X, X)), TypeError, "nested as"),
    "text as a carry": (lambda: tb.scan(keep, "a", X), TypeError, "got a str"),
    "shape from data": (lambda: tb.scan(lambda c, x: (c, c[c > x]), X, X), ValueError, "depends on its data"),
    "many conditions": (lambda: tb.while_loop(lambda c: c > 0, lambda c: c, X), ValueError, "one bool"),
    "unequal branches": (lambda: tb.cond(True, lambda: X, lambda: X[1:]), ValueError, "false one must have shape"),
    "unequal nestings": (lambda: tb.cond(True, lambda: X, lambda: [X]), TypeError, "one nesting"),
    "write outside": (lambda: tb.scan(lambda c, x: (c, X.__setitem__(0, x)), X[0], X), tb.UnsupportedError, "write"),
    "effects again": (
        lambda: tb.grad(lambda c: tb.scan(lambda c, x: (Logged()(c) ** 2, None), c, X)[0])(1.0),
        tb.UnsupportedError,
        "tests.loops.logged.v1 has effects",
    ),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_mistakes_are_named(case):
    call, kind, message = MISTAKES[case]
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, tb.TensorBackendError)


@pytest.mark.parametrize("unroll", [0, 1, 2, 100, True, False])
def test_unroll_changes_no_result(wrap, unroll):
    total, running = wrap(lambda xs: tb.scan(lambda c, x: (c + x, c), 0.0, xs, unroll=unroll))(np.arange(1.0, 4))
    assert total == 6 and list(running) == [0, 1, 3]


@pytest.mark.parametrize("unroll", [-1, 1.5, "all"])
def test_unroll_must_be_a_count(unroll):
    with pytest.raises(ValueError, match="unroll"):
        tb.scan(keep, 0.0, length=2, unroll=unroll)


UNTAKEN = {
    "a fixed index": lambda x, i: tb.cond(x[0] > 0, lambda: x[5], lambda: x[0]),
    "an index from data": lambda x, i: tb.cond(i < x.shape[0], lambda: x[i], lambda: x[0]),
    "the maximum of nothing": lambda x, i: tb.cond(np.any(x > 0), lambda: x[x > 0].max(), lambda: x[0]),
}


@pytest.mark.parametrize("case", UNTAKEN)
def test_a_branch_that_is_not_taken_raises_nothing(case):
    f, short, long = UNTAKEN[case], (-np.arange(1.0, 4.0), np.int64(5)), (np.arange(1.0, 7.0), np.int64(5))
    program = tb.trace(f, tb.Spec("float64", ["n"]), tb.Spec("int64"))
    for calls in ((short, long), (long, short)):
        for run in (f, tb.jit(f, strict=True), tb.compile(program), lambda *args: tb.interpret(program, *args)):
            assert [run(*args) for args in calls] == [-1 if args is short else 6 for args in calls]
    for gradient in (tb.grad(f), tb.jit(tb.grad(f), strict=True)):
        assert list(gradient(*short)) == [1, 0, 0]


def test_a_branch_that_is_taken_raises_its_own_error():
    def in_a_loop(x, i):
        return tb.scan(lambda total, row: (total + f(row, i), None), 0.0, x[None])[0]

    f = UNTAKEN["a fixed index"]
    for run in (f, in_a_loop, tb.jit(f, strict=True), tb.jit(in_a_loop, strict=True)):
        assert run(-np.ones(3), 0) == -1
        with pytest.raises(IndexError, match="index 5 is out of bounds"):
            run(np.ones(3), 0)


def test_a_body_may_branch_in_python():
    assert tb.scan(lambda c, x: (c * x if x > 0 else c + x, None), np.float64(2), np.array([3.0, -1.0, 2.0]))[0] == 10


def test_a_loop_of_no_turns_gives_a_copy():
    def f(x, turns):
        return tb.scan(lambda x, _: (x + 1, None), x, length=turns)[0]

    x = np.ones(3)
    program = tb.trace(f, x, 2)
    for run in (f, tb.jit(f, strict=True), tb.compile(program), lambda *args: tb.interpret(program, *args)):
        assert not np.shares_memory(run(x, 0), x)
