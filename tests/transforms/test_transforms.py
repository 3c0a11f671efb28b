"""What callers see of the derivatives: call shapes, types, writes, effects and errors."""

import math
import pickle
from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import mpmath
import numpy as np
import pytest
import scipy.optimize
import scipy.signal

import tensorbackend as tb
import tensorbackend.array_api as xp
from slopes import assert_close, check_derivatives, draw

X = np.array([0.5, -1.0, 2.0])
Pair = namedtuple("Pair", "left right")


def squares(x):
    return np.sum(np.abs(x) ** 2)


@pytest.mark.parametrize(
    "x", [1.5, 1 + 2j, np.float32(2), np.array(2.0), X.astype("float16"), X + 1j, np.ones((2, 3)).T, np.ones((0, 2))]
)
def test_a_gradient_is_like_its_argument(wrap, x):
    value, gradient = wrap(tb.value_and_grad(squares))(x)
    assert (type(value), type(gradient)) == (type(squares(x)), type(x))
    assert_close((value, gradient), (squares(x), 2 * x), 1e-6)


def test_nesting_positions_keywords_and_aux(wrap):
    def loss(p, text, q, *, scale):
        return scale * np.sum(p["w"] * p["pair"].left) * q, {"text": text, "half": p["w"] / 2}

    p = {"w": X, "pair": Pair(2.0, [np.ones(2), None])}
    (value, aux), gradients = wrap(tb.value_and_grad(loss, (0, -1), has_aux=True))(p, "a", 3.0, scale=2)
    assert (value, aux["text"], list(aux["half"])) == (18, "a", list(X / 2))
    assert_close(gradients, ({"w": np.full(3, 12.0), "pair": Pair(9.0, [np.zeros(2), None])}, 6.0))


@dataclass
class Report:
    item: object


@dataclass(frozen=True, slots=True)
class FrozenReport:
    item: object


class PlainReport:
    def __init__(self, item):
        self.item = item


@pytest.mark.parametrize("kind", [Report, FrozenReport, PlainReport, SimpleNamespace])
def test_objects_in_aux_hold_plain_arrays(wrap, kind):
    def loss(x):
        return np.sum(x), {"outer": kind(item=[kind(item=2 * x), np.max(x)])}

    outer = wrap(tb.grad(loss, has_aux=True))(X)[1]["outer"]
    inner, peak = outer.item
    assert (type(outer), type(inner), type(inner.item), type(peak)) == (kind, kind, np.ndarray, np.float64)
    assert_close((inner.item, peak), (2 * X, X[2]))


def test_text_that_loses_no_derivative_can_be_read_back():
    def loss(x):
        assert str(x) == "1.5"
        return x * float("1.5") * float(str(tb.stop_gradient(x))) * float(f"{x + 0.3:.0f}")

    assert tb.grad(loss)(1.5) == 4.5


def test_a_compiled_graph_says_how_to_get_its_gradient():
    with pytest.raises(tb.UnsupportedError, match=r"compile\(trace\(grad"):
        tb.grad(tb.compile(tb.trace(squares, X)))(X)
    assert_close(tb.compile(tb.trace(tb.grad(squares), X))(X), 2 * X)


def test_results_are_writable_and_share_no_memory():
    gradients = tb.grad(lambda a, b: np.sum(a + b), (0, 1))(X, X)
    gradients[0][:] = 5
    assert_close(gradients, (np.full(3, 5.0), np.ones(3)))


def test_our_own_eager_arrays_give_their_like():
    gradient = tb.grad(lambda x: xp.sum(x * x))(xp.asarray(X))
    assert type(gradient) is type(xp.asarray(X))
    assert_close(np.asarray(gradient), 2 * X)


def test_a_builder_differentiates():
    builder = tb.ProgramBuilder()
    program = builder.finish(tb.grad(squares)(builder.input(tb.Spec("float64", ("n",)))))
    assert_close(tb.interpret(program, X), 2 * X)


def test_scipy_minimises_with_it(wrap):
    def rosenbrock(x):
        return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    found = scipy.optimize.minimize(wrap(tb.value_and_grad(rosenbrock)), np.zeros(2), jac=True)
    assert_close(found.x, np.ones(2), 1e-5)


ORDERS = {
    "grad of grad": lambda: tb.grad(tb.grad(np.sin)),
    "jit outside": lambda: tb.jit(tb.grad(tb.grad(np.sin)), strict=True),
    "jit between": lambda: tb.grad(tb.jit(tb.grad(tb.jit(np.sin)))),
    "grad of jvp": lambda: tb.grad(lambda x: tb.jvp(np.sin, (x,), (1.0,))[1]),
    "jvp of jvp": lambda: lambda x: tb.jvp(lambda x: tb.jvp(np.sin, (x,), (1.0,))[1], (x,), (1.0,))[1],
    "grad of vjp": lambda: tb.grad(lambda x: tb.vjp(np.sin, x)[1](1.0)[0]),
    "hvp": lambda: lambda x: tb.hvp(tb.checkpoint(np.sin), x, 1.0),
}


@pytest.mark.parametrize("case", ORDERS)
def test_they_nest_in_any_order(case):
    assert ORDERS[case]()(0.7) == pytest.approx(-math.sin(0.7))


def test_inner_and_outer_derivatives_are_not_confused(wrap):
    assert wrap(tb.grad(lambda x: x * tb.grad(lambda y: x + y)(x)))(3.0) == 1
    assert wrap(tb.grad(lambda x: x * tb.grad(lambda y: x * y)(x)))(3.0) == 6


def test_a_pullback_keeps_its_call_and_serves_anywhere(wrap):
    x = X.copy()
    (y, count), pullback, aux = tb.vjp(lambda x: ((x[x > 0] ** 2, np.argmax(x)), "aux"), x, has_aux=True)
    assert (list(y), count, aux) == ([0.25, 4], 2, "aux")
    x[:] = 9
    for scale in (1.0, 2.0):
        assert_close(wrap(lambda g: pullback((g, None)))(np.full(2, scale)), (scale * np.array([1.0, 0.0, 4.0]),))
    assert_close(tb.grad(lambda g: np.sum(pullback((g, None))[0]))(np.zeros(2)), np.array([1.0, 4.0]))


def test_a_pullback_does_not_see_a_write_to_the_output():
    y, pullback = tb.vjp(np.exp, X)
    y[:] = 0
    assert_close(pullback(np.ones(3)), (np.exp(X),))


def test_a_write_to_a_captured_array_is_followed(wrap):
    buffer = np.zeros(3)

    def loss(x):
        buffer[:] = 2 * x
        return squares(buffer)

    assert_close((wrap(tb.grad(loss))(X), buffer), (8 * X, 2 * X))
    with pytest.raises(tb.UnsupportedError, match="cannot follow a write"):
        wrap(tb.grad(loss))(buffer)


def test_the_path_that_python_takes_is_differentiated(wrap):
    def halved(x):
        while np.max(x) > 1:
            x = x / 2
        return math.sin(float(x[int(np.argmax(x))])) + np.sum(x[: len(x[x > 0])])

    gradient = wrap(tb.grad(halved))
    for scale, factor in ((1, 1 / 2), (3, 1 / 8)):
        assert_close(gradient(scale * X), factor * np.array([1, 1, math.cos(2 * scale * factor)]))


def test_without_jit_python_can_catch_errors_draw_numbers_and_use_other_libraries():
    def loss(x, data):
        try:
            x = x[np.argmax(x) + 1]
        except IndexError:
            x = x * (np.random.random() < 2)
        return np.sum(x * scipy.signal.detrend(data) * scipy.signal.detrend(tb.stop_gradient(x)))

    assert_close(tb.grad(loss)(X, X**2), scipy.signal.detrend(X**2) * scipy.signal.detrend(X))


def test_without_jit_values_can_be_printed_and_kept(capsys):
    history = []

    def loss(x):
        total = squares(x)
        history.append(float(total))
        print(x, total, f"{total:.1f}", "%.3f" % total)  # noqa: UP031
        return total

    assert_close(tb.grad(loss)(X), 2 * X)
    assert (capsys.readouterr().out, float(history[0])) == (f"{X} 5.25 5.2 5.250\n", 5.25)


def test_writes_reach_the_caller_as_in_a_plain_call(wrap):
    def loss(state, scratch, log):
        state["x"][1:] *= state["x"][:-1]
        scratch[:] = state["x"] + 1
        state["y"], log[0] = state["x"][0] * 2, state["x"][2]
        return np.sum(state["x"])

    ours, plain = ([{"x": X.copy()}, np.zeros(3), [None]] for _ in range(2))
    x = ours[0]["x"]
    assert_close(wrap(tb.grad(loss))(*ours), {"x": np.array([1 + X[1], X[0] + X[2], X[1]])})
    loss(*plain)
    assert_close(ours, plain)
    assert ours[0]["x"] is x


@pytest.mark.parametrize("target", [0, 1])
@pytest.mark.parametrize("other", [lambda x: x, lambda x: x[::-1]])
def test_a_write_to_shared_memory_is_refused(target, other):
    def loss(*arrays):
        arrays[target][0] = 7
        return np.sum(arrays[0] * arrays[1])

    x = X.copy()
    with pytest.raises(tb.UnsupportedError, match="cannot follow a write"):
        tb.grad(loss)(x, other(x))
    assert_close(x, X)


def test_stop_gradient_stops_every_order(wrap):
    def f(x):
        return np.sum(tb.stop_gradient({"x": x * x})["x"] * x * x)

    assert_close(wrap(lambda x: (tb.grad(f)(x), tb.hvp(f, x, x)))(X), (2 * X**3, 2 * X**3))
    np.testing.assert_array_equal(tb.stop_gradient(X), X, strict=True)


def test_stop_gradient_copies_with_or_without_a_decorator():
    def total(x):
        x = x + 1
        held = tb.stop_gradient(x)
        held[0], x[1] = 10, 100
        return x.sum() + held.sum()

    for function in total, tb.jit(total, strict=True), lambda x: tb.value_and_grad(total)(x)[0]:
        assert function(np.zeros(3)) == 114


@tb.grad
def decorated(x):
    return x * x


class Model:
    scale = 3.0

    @partial(tb.grad, argnums=1)
    def slope(self, x):
        return self.scale * x


def test_wrappers_pickle_bind_and_keep_their_names(wrap):
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    copy = pickle.loads(pickle.dumps(wrap(tb.value_and_grad(tb.checkpoint(squares)))))
    assert (copy.__name__, copy(2.0), wrap(Model().slope)(1.0)) == ("squares", (4, 4), 3)


RUNS = []


@dataclass(frozen=True)
class Doubled(tb.Op):
    """Counts its runs. Its rule is the field."""

    family = "tests.doubled.v1"
    rule: object = None

    def infer(self, guards, x):
        return x

    def evaluate(self, xp, x):
        RUNS.append(type(self))
        return x * 2

    def vjp(self, xp, cotangent, result, x):
        return self.rule(cotangent) if self.rule else (self(cotangent),)


@dataclass(frozen=True)
class Noisy(Doubled):
    family = "tests.noisy.v1"
    effects = ("noise",)

    def vjp(self, xp, cotangent, result, x):
        return (cotangent * 2,)


@dataclass(frozen=True)
class Opaque(tb.Op):
    family = "tests.opaque.v1"

    def infer(self, guards, x):
        return x

    def evaluate(self, xp, x):
        return xp.exp(x)


def test_effects_happen_once_and_unused_rules_never_run(wrap):
    def f(x):
        Noisy()(x)
        return np.sum(tb.checkpoint(lambda x: Noisy()(x) ** 2)(x))

    RUNS.clear()
    assert_close(wrap(tb.grad(f))(X), 8 * X)
    assert_close(wrap(lambda x: tb.jvp(Doubled(), (x,), (x + 1,)))(X), (2 * X, 2 * X + 2))
    assert [Noisy, Noisy, Doubled, Doubled] == RUNS


def test_what_python_looked_at_is_not_computed_again():
    RUNS.clear()
    doubled = Doubled(lambda g: (2 * g,))
    assert tb.grad(lambda x: doubled(x) ** 2 if doubled(x) > 0 else x)(1.0) == 8
    assert len(RUNS) == 1


def test_an_op_with_no_rule_is_fine_off_the_path(wrap):
    def f(x, y):
        return np.sum(x * Opaque()(y)), Opaque()(x)

    assert_close(wrap(tb.grad(f, has_aux=True))(X, X), (np.exp(X), np.exp(X)))


@tb.custom_vjp
def exponential(x):
    return Opaque()(x)


exponential.defvjp(lambda x: (exponential(x),) * 2, lambda y, g: (g * y,))


@partial(tb.custom_vjp, nondiff_argnums=(0,))
def clipped(limit, p, scale=1.0):
    return {"out": p[0] * scale}


clipped.defvjp(
    lambda limit, p, scale: (clipped(limit, p, scale), scale),
    lambda limit, scale, g: ([np.clip(g["out"] * scale, -limit, limit), None], None),
)


@pytest.mark.parametrize(
    "around", [lambda f: f, tb.checkpoint, lambda f: lambda x: tb.scan(lambda c, e: (c, f(e)), (), x)[1]]
)
def test_a_custom_rule_holds_to_the_second_order(wrap, around):
    check_derivatives(lambda x: np.sum(around(exponential)(x) * x), X, wrap=wrap, plain=lambda x: np.sum(np.exp(x) * x))


def test_a_custom_rule_replaces_the_functions_own(wrap):
    def f(x):
        return np.sum(clipped(1.5, [x, x], scale=2.0)["out"] * X) + np.sum(x * 2.0)

    assert_close(wrap(tb.grad(f))(X), np.clip(2 * X, -1.5, 1.5) + 2)


def test_a_forward_rule_runs_when_its_function_is_called(wrap):
    def f(x):
        spread = tb.custom_vjp(lambda x: np.sum(x))
        spread.defvjp(lambda x: (spread(x), (x.shape, scale)), lambda kept, g: (np.full(kept[0], g * kept[1]),))
        scale = 2
        total = tb.scan(lambda c, _: (c, spread(c)), x, length=1)[1][0]
        scale = 3
        return total + spread(x)

    assert_close(wrap(tb.grad(f))(X), np.full(3, 5.0))


def test_functions_and_objects_among_the_arguments_are_traced_too(wrap):
    class Filler:
        def fill(self, x):
            self.calls, buffer = self.calls + 1, np.zeros(3)
            buffer[1:] = x[:2]
            return buffer

    filler = Filler()
    filler.calls = 0
    gradient = wrap(tb.grad(lambda x, a, f: np.sum(f(a.fill(x)))))(X, filler, lambda y: np.array([y[1], y[1]]))
    assert (list(gradient), filler.calls) == ([2, 0, 0], 1)


def test_without_jit_a_custom_rule_can_wrap_any_library():
    detrend = tb.custom_vjp(lambda x: scipy.signal.detrend(x))
    detrend.defvjp(lambda x: (detrend(x), None), lambda _, g: (scipy.signal.detrend(g),))
    assert_close(tb.grad(lambda x: squares(detrend(x)))(X), 2 * scipy.signal.detrend(X))


def test_a_custom_rule_differentiates_a_while_loop(wrap):
    @tb.custom_vjp
    def root(a):
        return tb.while_loop(lambda x: abs(x * x - a) > 1e-14, lambda x: (x + a / x) / 2, a)

    root.defvjp(lambda a: (root(a),) * 2, lambda x, g: (g / (2 * x),))
    assert wrap(tb.grad(tb.grad(root)))(4.0) == pytest.approx(-1 / 32)


def test_checkpoints_change_no_derivative(wrap):
    def f(x, checkpoint):
        @checkpoint
        def inner(y):
            y[0] *= x[1]
            return np.sum(np.sin(y[y > 0] * x[0]))

        y = np.cos(x)
        return checkpoint(lambda: inner(y) * inner(y))() + np.sum(y) + x[1] * x[0]

    check_derivatives(
        partial(f, checkpoint=tb.checkpoint), draw(X, 0), wrap=wrap, plain=partial(f, checkpoint=lambda f: f)
    )


def swallowing(x):
    try:
        return np.sum(scipy.signal.medfilt(x))
    except Exception:
        return 0.0


def reading_from_outside(x):
    f = tb.custom_vjp(lambda y: y * x)
    f.defvjp(lambda y: (y * x, None), lambda _, g: (g,))
    return f(x)


def with_rule(rule):
    return tb.grad(lambda x: np.sum(Doubled(rule)(x)))(X)


MISTAKES = {
    "int": (lambda: tb.grad(squares)(3), TypeError, "argument 0, which is int64 .an integer"),
    "nested ints": (lambda: tb.grad(len)({"a": [X, np.arange(2)]}), TypeError, r"argument 0\['a'\]\[1\], which is int"),
    "text": (lambda: tb.grad(len)("a"), TypeError, "argument 0, which is str"),
    "no function": (lambda: tb.grad(X), TypeError, "expected a function"),
    "array loss": (lambda: tb.grad(np.sin)(X), TypeError, r"real scalar, but sin gave an array of shape \(3,\)"),
    "complex loss": (lambda: tb.grad(np.sum)(X * 1j), TypeError, "gave a complex"),
    "integer loss": (lambda: tb.grad(np.argmax)(X), TypeError, "gave an integer"),
    "pair as a loss": (lambda: tb.grad(lambda x: (x, "aux"))(1.0), TypeError, "has_aux=True"),
    "no loss": (lambda: tb.grad(lambda x: None)(1.0), TypeError, "gave None"),
    "no aux": (lambda: tb.grad(squares, has_aux=True)(X), TypeError, "must return a pair"),
    "bad argnums": (lambda: tb.grad(squares, 1)(X), TypeError, "1 positional arguments"),
    "repeated argnums": (lambda: tb.grad(squares, (0, -1))(X), ValueError, "twice"),
    "tangent shape": (lambda: tb.jvp(np.sin, (X,), (X[1:],)), ValueError, r"shape \(3,\), but has \(2,\)"),
    "tangent dtype": (lambda: tb.jvp(np.sin, (X,), (X * 1j,)), TypeError, "must be float64"),
    "bare primals": (lambda: tb.jvp(np.sin, X, X), TypeError, "as tuples"),
    "cotangent nesting": (lambda: tb.vjp(lambda x: (x, x), X)[1](X), TypeError, "nested as"),
    "no rule": (lambda: tb.grad(Opaque())(1.0), tb.UnsupportedError, "tests.opaque.v1 has no derivative"),
    "no forward rule": (lambda: tb.jvp(Opaque(), (X,), (X,)), tb.UnsupportedError, "tests.opaque.v1 has no derivative"),
    "rule without a tuple": (lambda: with_rule(lambda g: g), TypeError, "doubled.v1 must return a tuple of 1"),
    "rule with two": (lambda: with_rule(lambda g: (g, g)), TypeError, "but gave 2"),
    "rule's dtype": (lambda: with_rule(lambda g: (g * 1j,)), TypeError, "operand 0 must be float64"),
    "rule's shape": (lambda: with_rule(lambda g: (g[1:],)), ValueError, "operand 0 must have shape"),
    "rule not linear": (lambda: tb.jvp(lambda x: clipped(1, [x, x]), (X,), (X,)), tb.UnsupportedError, "linear"),
    "rule not set": (lambda: tb.grad(tb.custom_vjp(squares))(X), tb.UnsupportedError, "squares.defvjp"),
    "rule misses a value": (lambda: tb.grad(reading_from_outside)(1.0), tb.UnsupportedError, "reads from outside"),
    "fixed argument": (lambda: tb.grad(lambda x: clipped(x, [x, x])["out"])(1.0), tb.UnsupportedError, "nondiff"),
    "plain number": (lambda: tb.grad(lambda x: x + math.gamma(x))(1.0), tb.UnsupportedError, "(?s)be lost.*math.gamma"),
    "str": (lambda: tb.grad(lambda x: x + float(str(x)))(1.0), tb.UnsupportedError, "would be lost"),
    "repr": (lambda: tb.grad(lambda x: np.float64(repr(x)))(1.0), tb.UnsupportedError, "would be lost"),
    "f-string": (lambda: tb.grad(lambda z: complex(f"{z}").real)(1j), tb.UnsupportedError, "would be lost"),
    "swallowed refusal": (lambda: tb.grad(swallowing)(X), tb.UnsupportedError, "traced"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_mistakes_are_named(wrap, case):
    call, kind, message = MISTAKES[case]
    with pytest.raises(kind, match=message) as caught:
        wrap(call)()
    assert isinstance(caught.value, tb.TensorBackendError)


def test_forward_mode_warns_where_reverse_mode_would(wrap):
    def vector(h):
        return tb.scan(lambda c, _: (np.linalg.eigh(c)[1], None), h, length=1)[0][0, 0]

    with pytest.warns(tb.DegenerateSpectrumWarning):
        wrap(lambda h: tb.jvp(vector, (h,), (h + 1,)))(np.eye(2))


@dataclass(frozen=True)
class Waves(tb.Op):
    family = "tests.waves.v1"

    def infer(self, guards, x):
        return x, x, tb.Spec("bool", x.shape)

    def evaluate(self, xp, x):
        return xp.sin(x), xp.cos(x), x > 0

    def vjp(self, xp, cotangent, result, x):
        assert [part.dtype for part in cotangent] == [part.dtype for part in result]
        return (cotangent[0] * result[1] - cotangent[1] * result[0],)


def test_an_extension_gets_zeros_for_its_unused_results(wrap):
    def loss(x):
        return np.sum(Waves()(x)[0])

    assert_close(wrap(tb.grad(loss))(X), np.cos(X))
    assert_close(wrap(partial(tb.hvp, loss))(X, X), -np.sin(X) * X)


@pytest.mark.parametrize("x", [0.0, 1e-8, 1e-5, 0.0318, 0.0319, 0.5])
def test_the_second_derivative_of_sinc_is_accurate_near_zero(x):
    with mpmath.workdps(50):
        expected = float(mpmath.diff(mpmath.sincpi, x, 2))
    assert tb.grad(tb.grad(np.sinc))(x) == pytest.approx(expected, rel=1e-12)
