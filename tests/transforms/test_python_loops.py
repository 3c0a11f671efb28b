"""Derivatives through Python's own loops and branches: rolled, they are what they are unrolled."""

import contextlib
import io
import statistics

import numpy as np
import optree
import pytest

import tensorbackend as tb
from allocations import with_peak
from rewriter import random_loops
from slopes import assert_close, draw, inner
from tensorbackend.frontend.control.rolling import Rolling
from tensorbackend.runtime import routines
from tensorbackend.transforms import reversal


def unrolled(derivative, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rolling, "is_on", False)
        return derivative(*args)


def recurrence(x):
    y = x.copy()
    for i in range(1, len(x)):
        y[i] = np.sin(y[i - 1]) * x[i] + y[i]
    return np.sum(y * y)


def edits_until_a_break(x):
    y, i = x.copy(), 1
    while True:
        if i == len(x) or y[i - 1] > 9:
            break
        if y[i - 1] > 0:
            y[i] *= np.cos(y[i - 1])
        i += 1
    return np.sum(y * y)


def a_list_that_is_read(x):
    kept = [x[0]]
    for v in x:
        if v > 0:
            kept.append(np.sin(kept[-1]) + v)
    return np.sum(np.array(kept) ** 2)


def a_table(x):
    table = np.ones((len(x), len(x)))
    for i in range(1, len(x)):
        for j in range(1, i + 1):
            table[i, j] = np.sin(table[i - 1, j] * x[i] + table.ravel()[i * len(x) + j - 1] * x[j])
    return np.sum(table**2)


def places_from_data(x):
    y = x * 1
    for pair in np.arange(2 * len(x)).reshape(-1, 2) ** 2 % len(x):
        y[pair] = np.sin(y[pair[::-1]])
    return np.sum(y * y)


def sizes_that_change(x):
    rest, y = x, x * 1
    for k in range(len(x) - 1):
        rest = np.sin(rest[1:] * rest[0]) + 1
        y[k:] += y[: len(x) - k] * rest[-1] / 4
        if k % 3 == 0:
            y /= np.linalg.norm(y)
    return np.sum(y**3)


def swapped_buffers(x):
    old, new = x * x, np.zeros_like(x)
    for _ in range(len(x)):
        new[1:-1] = np.sin(old[2:] + old[:-2])
        old, new = new, old
    return np.sum(old**2)


@tb.custom_vjp
def reversed_slope(x):
    return np.sin(x)


reversed_slope.defvjp(lambda x: (np.sin(x), x), lambda x, cotangent: (-cotangent * np.cos(x),))


def rules_of_the_users(x):
    y = x * 1
    for i in range(1, len(x)):
        y[i] += reversed_slope(y)[i - 1] * tb.stop_gradient(y[i]) + tb.checkpoint(np.cos)(y[i - 1])
    return np.sum(y * y)


def swaps_and_edits(x):
    a, b = x.copy(), x * 2
    for i in range(1, len(x)):
        a[i] = np.sin(b[i - 1]) * a[i]
        a, b = b, a
    return a @ b


def drops_an_element_once(x):
    u = x
    for t in range(len(x)):
        u = u + 0.1 * np.sin(u)
        if t == 2:
            u = u[1:]
    return u.sum()


ELEMENTWISE = [swaps_and_edits, recurrence, edits_until_a_break, a_list_that_is_read, a_table, places_from_data]
LOSSES = [*ELEMENTWISE, sizes_that_change, drops_an_element_once, swapped_buffers, rules_of_the_users]


def name_of(f):
    return f.__name__


@pytest.fixture
def short_chunks(monkeypatch):
    """So that a few turns take several checkpoints."""
    monkeypatch.setattr(reversal, "LEAST_LIMIT", 0)


@pytest.fixture
def plans(monkeypatch):
    """The lines that describe each routine."""
    found, plan_routine = [], routines.plan_routine
    monkeypatch.setattr(routines, "plan_routine", lambda *args: found.append((x := plan_routine(*args)).lines) or x)
    return found


def depths_of_kernels(lines):
    """How many loops lie around each that has something to do."""
    loops = []
    for line in lines:
        indent = len(line) - len(line.lstrip())
        loops = [outer for outer in loops if outer < indent] + [indent] * line.lstrip().startswith("loop")
        if "kernel" in line and not line.endswith("over [0]"):
            yield len(loops)


@pytest.mark.parametrize("loss", LOSSES, ids=name_of)
def test_one_trace_gives_the_gradient_of_the_unrolled_loop(loss, short_chunks, plans):
    gradient = tb.jit(tb.grad(loss), strict=True)
    for length in (5, 11):
        x = draw(np.zeros(length), length)
        assert_close(gradient(x), unrolled(tb.grad(loss), x), 1e-11)
    assert gradient.stats().traces == 1 and not gradient.stats().fallbacks
    assert "unrolled" not in gradient.explain()
    if loss in ELEMENTWISE:
        # The outer two loops go through the checkpoints. A kernel inside a third would cost an array on each turn.
        assert max(depth for lines in plans for depth in depths_of_kernels(lines)) == 2


@pytest.mark.parametrize("loss", [edits_until_a_break, a_list_that_is_read, sizes_that_change], ids=name_of)
def test_higher_derivatives_are_programs_that_save_and_load(loss, short_chunks, tmp_path):
    def derivatives(x, v):
        return tb.jvp(tb.value_and_grad(loss), (x,), (v,)), tb.grad(lambda x: inner(tb.grad(loss)(x), v))(x)

    x, v = draw((np.zeros(6), np.zeros(6)), 0)
    tb.save(tmp_path / "file", program := tb.trace(derivatives, x, v))
    loaded = tb.load(tmp_path / "file")
    assert loaded.fingerprint == program.fingerprint
    assert_close(optree.tree_map(lambda y: y[()], tb.interpret(loaded, x, v)), unrolled(derivatives, x, v), 1e-10)


SHORT = [seed for seed in range(120) if 62 < random_loops.program(seed).count("\n") < 75]


@pytest.mark.parametrize("seed", SHORT[:5])
def test_random_programs_have_their_unrolled_gradients(seed):
    f = random_loops.function(random_loops.program(seed))

    def loss(free, p, q, n, w):
        x, y, m, h = free
        return sum(np.sum(np.sin(0.3 * part + k)) for k, part in enumerate([*f(x, y, m, p, q, h, n, w), x, y, m]))

    def outcome(derivative, size):
        x, y, m, p, q, h, n, w = random_loops.arguments(seed, size)
        with contextlib.redirect_stdout(io.StringIO()) as printed, np.errstate(all="ignore"):
            try:
                return (derivative((x, y, m, h), p, q, n, w), x, y, m, p), printed.getvalue()
            except (IndexError, ZeroDivisionError, ValueError, AssertionError):
                return (), printed.getvalue()

    gradient = tb.jit(tb.grad(loss))
    for size in random_loops.SIZES[:2]:
        got, want = outcome(gradient, size), unrolled(outcome, tb.grad(loss), size)
        assert_close(got[0], want[0], 1e-9)
        assert got[1] == want[1]


def langevin(stiffness, rng, steps, fails_at=-1):
    x, path = 1.0, []
    for step in range(steps):
        x += 0.1 * (rng.normal() - stiffness * x)
        path.append(x)
        if step % 200 == 0:
            print(f"step {step}: {x:.3f}")
        if step == fails_at:
            raise RuntimeError("diverged")
    return path[-1]


def told(f, *args):
    """The result or the error, the next number of the generator, and the lines."""
    rng = np.random.default_rng(0)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            result = f(0.01, rng, *args)
        except RuntimeError as error:
            result = str(error)
    return result, rng.random(), printed.getvalue()


def test_each_number_is_drawn_once_and_each_line_printed_once(wrap, short_chunks):
    both, noise = wrap(tb.value_and_grad(langevin)), np.random.default_rng(0).normal(size=700)
    ages = np.arange(700)[::-1]
    slope = -0.1 * (700 * 0.999**699 + 0.1 * np.sum(noise * ages * 0.999 ** (ages - 1.0)))
    (value, gradient), *rest = told(both, 700)
    assert (value, *rest) == told(langevin, 700) and gradient == pytest.approx(slope)
    assert told(both, 700, 250) == told(langevin, 700, 250)


def noisy_descent(x, rng, steps):
    count = 1
    for _ in range(steps):
        x -= 0.1 * tb.grad(lambda x: (x + rng.normal()) ** 2)(x)
        count *= 2
    return x, count


def test_a_draw_in_a_gradient_in_a_loop_is_undone_when_python_takes_over():
    descent = tb.jit(noisy_descent, strict=True)
    for steps in (20, 70):
        assert told(descent, steps) == told(noisy_descent, steps)
    assert (descent.stats().traces, descent.stats().fallbacks) == (1, 1)


def test_the_parameters_of_a_draw_have_no_derivative():
    def loss(mean, rng, steps):
        return sum(rng.normal(mean) for _ in range(steps))

    with pytest.raises(tb.UnsupportedError, match=r"mean \+ scale"):
        tb.jit(tb.grad(loss), strict=True)(0.0, np.random.default_rng(0), 10)


def test_forward_mode_goes_through_a_backward_rule_with_a_loop():
    def backward(x, cotangent):
        pulled = np.zeros_like(x)
        for i in range(len(x)):
            pulled[i] = 2 * x[i] * cotangent[i]
        return (pulled,)

    square = tb.custom_vjp(np.square).defvjp(lambda x: (x * x, x), backward)
    tangent = tb.jit(lambda x: tb.jvp(square, (x,), (x,))[1], strict=True)
    assert list(tangent(np.arange(4.0))) == [0, 2, 8, 18]


def test_without_jit_a_long_loop_is_compiled(plans):
    def loss(x):
        time = 0.0
        while time < 5000:
            x, time = x * 0.9999, time + 1
        return x * statistics.fmean([time])  # The time has no derivative, so it may go anywhere.

    assert tb.grad(loss)(1.0) == pytest.approx(5000 * 0.9999**5000) and plans


def test_memory_grows_as_the_square_root_of_the_turns_with_no_hint():
    def loss(u, end):
        time = 0
        while time < end:
            u[1:-1] += 0.1 * np.sin(u[2:] - u[:-2])
            time += 1
        return np.sum(u * u)

    u, gradient = np.linspace(0, 1, 2**14), tb.jit(tb.grad(loss), strict=True)
    gradient(u.copy(), 2)
    assert with_peak(gradient, u, 2000)[1] < 300 * u.nbytes


def summed_norms(x, turns):
    r = 0.0
    for _ in range(turns):
        r += np.linalg.norm(x)
    return np.cos(r)


def test_the_curvature_at_a_root_is_that_of_the_unrolled_loop():
    product = tb.jit(lambda x, v, turns: tb.hvp(lambda x: summed_norms(x, turns), x, v), strict=True)
    assert list(product(np.zeros(2), np.ones(2), 3)) == [-9, -9]
    assert_close(tb.jit(tb.hessian(summed_norms), strict=True)(np.zeros(2), 3), -9 * np.eye(2))


def root_of_summed_squares(x, turns):
    total = 0.0
    for i in range(turns):
        total += x[i % 2] ** 2
    return np.cos(np.sqrt(total))


def root_in_a_list(x, turns):
    kept = []
    for _ in range(turns):
        kept.append(np.sqrt(x[0]))
    return np.cos(kept[-1])


def root_in_an_array(x, turns):
    held, total = np.zeros(turns + 20), 0.0
    for i in range(turns):
        held[i] = np.sqrt(x[0])
        total += np.cos(held[1])
    return total


@pytest.mark.parametrize(
    ("loss", "want"), [(root_of_summed_squares, 0), (root_in_a_list, np.nan), (root_in_an_array, np.nan)]
)
def test_a_program_is_right_or_nan_at_a_root(loss, want):
    with np.errstate(all="ignore"):
        np.testing.assert_equal(tb.interpret(tb.trace(tb.grad(loss), np.zeros(2), 2), np.zeros(2), 2), [want, 0])


def test_a_sum_from_zero_has_the_dtype_of_its_terms(wrap):
    def total(x, n):
        s = 0.0
        for i in range(n):
            s += x[i % 4] ** 2
        return s

    assert wrap(tb.jacobian(total))(np.ones(4, "float32"), 50).dtype == np.float32


def test_writes_to_a_differentiated_argument_stay_after_an_error(wrap):
    def fails(x, n):
        for _ in range(n):
            x += 1
        raise KeyError

    with pytest.raises(KeyError):
        wrap(tb.grad(fails))(x := np.zeros(2), 5)
    assert list(x) == [5, 5]


def test_memory_is_bounded_when_a_carry_changes_its_shape(monkeypatch):
    def loss(u, n):
        for t in range(n):
            u = np.sin(u[1:]) if t == 5 else np.sin(u)
        return u.sum()

    monkeypatch.setattr(reversal, "LEAST_LIMIT", 1 << 16)
    gradient, u = tb.jit(tb.grad(loss)), np.linspace(0, 1, 1 << 12)
    with tb.Context() as context:
        gradient(u, 10)
        context.clear()
        assert with_peak(gradient, u, 4000)[1] < 600 * u.nbytes
