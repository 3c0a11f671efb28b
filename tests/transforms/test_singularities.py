"""At a root, a pole or a kink, a derivative is right, or NaN, or what the manual's table says."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy import cbrt, cos, exp, hypot, log, sin, sqrt, where
from numpy.linalg import norm
from scipy import special

import tensorbackend as tb

ZEROS, ONES, EYE = np.zeros(3), np.ones(3), np.eye(3)
EDGE, INSIDE = np.array([0.0, 0.5, 1.25]), np.array([0.25, 1.0, 2.5])
KEPT = EDGE > 0

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def derivative(f, modes):
    """Of the sum of `f`, along one direction. Each letter is a Reverse or a Forward pass, the innermost last."""
    inner = derivative(f, modes[1:]) if modes[1:] else lambda x: np.sum(f(x))

    def outer(x):
        v = np.array([1, 2, 4], x.dtype)
        return np.real(tb.grad(inner)(x) @ v) if modes[0] == "R" else tb.jvp(inner, (x,), (v,))[1]

    return outer


def cos_of_root(u):
    return 1 - u / 2 + u**2 / 24 - u**3 / 720 + u**4 / 40320


def matern(r):
    return (1 + r) * exp(-r)


def far(r):
    for _ in range(10):
        r = r * 1.25 / 1.25
    return r


def turns(step, x, count=1):
    return tb.scan(lambda carry, _: (step(carry), None), x, length=count)[0]


def softplus(x):
    return np.maximum(x, 0) + np.log1p(exp(-abs(x)))


@tb.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (x**3, x), lambda x, cotangent: (3 * x * x * cotangent,))


@tb.custom_vjp
def rolled_cube(x):
    return np.roll(x, 1) ** 3


rolled_cube.defvjp(lambda x: (rolled_cube(x), x), lambda x, cotangent: (3 * x * x * np.roll(cotangent, -1),))


def same(x):
    return x


def dot(x):
    return x @ x


# A function; a point; a twin that is smooth there; and how many orders must be right, the others being right or NaN.
UNDONE = {
    "cube of a cube root": (lambda x: cbrt(x) ** 3, ZEROS, same, 0),
    "SciPy's cube root": (lambda x: special.cbrt(x) ** 3, ZEROS, same, 0),
    "cosine of a root": (lambda x: cos(sqrt(x)), ZEROS, cos_of_root, 0),
    "complex root": (lambda x: cos(sqrt(x + 0j)).real, ZEROS, cos_of_root, 0),
    "two spellings of a root": (lambda x: sqrt(x) * sqrt(4 * x), ZEROS, lambda x: 2 * x, 0),
    "root far from its square": (lambda x: far(sqrt(x)) ** 2, ZEROS, same, 0),
    "root before a product": (lambda x: (EYE @ sqrt(x)) ** 2, ZEROS, same, 0),
    "root before a transform": (lambda x: abs(np.fft.fft(sqrt(x))) ** 2, EDGE, lambda x: 3 * x, 0),
    "root before a solve": (lambda x: np.linalg.solve(EYE, sqrt(x)) ** 2, ZEROS, same, 0),
    "gathered root": (lambda x: cbrt(x)[[0, 2, 0]] ** 3, EDGE, lambda x: 2 * x[0] + x[2], 0),
    "clipped elsewhere": (lambda x: cbrt(np.clip(x, -1, 1)) ** 3, ZEROS, same, 0),
    "fractional power": (lambda x: (x**0.25) ** 4, ZEROS, same, 0),
    "power of an array": (lambda x: (x ** (ONES / 4)) ** 4, ZEROS, same, 0),
    "root of a fractional power": (lambda x: (x**1.5) ** (2 / 3), ZEROS, same, 0),
    "root of a cube": (lambda x: cbrt(x**3), ZEROS, same, 0),
    "root of unlike factors": (lambda x: cbrt(sin(x) * x * x), ZEROS, lambda x: x - x**3 / 18, 0),
    "root of a prod": (lambda x: cbrt(np.prod(x[0] * ONES)), ZEROS, lambda x: x[0], 0),
    "root of a determinant": (lambda x: cbrt(np.linalg.det(x[0] * EYE)), ZEROS, lambda x: x[0], 0),
    "arccos": (lambda x: np.arccos(x) ** 2, ONES, lambda x: 2 * (1 - x) + (1 - x) ** 2 / 3 + 4 * (1 - x) ** 3 / 45, 0),
    "arccosh": (lambda x: np.cosh(np.arccosh(x)), ONES, same, 0),
    "arctanh": (lambda x: np.tanh(np.arctanh(x)), ONES, same, 0),
    "logit": (lambda x: special.expit(special.logit(x)), ZEROS, same, 0),
    "mixture": (lambda x: special.logsumexp(log(x) + INSIDE), EDGE, lambda x: log(x @ exp(INSIDE)), 0),
    "root of a rough product": (lambda x: ((1 + x) * x**1.5) ** (2 / 3), ZEROS, same, 0),
    "root of a product with a root": (lambda x: (x * x * sqrt(x)) ** 0.4, ZEROS, same, 0),
    "root of unlike rough factors": (lambda x: (x * np.expm1(sqrt(x))) ** (2 / 3), ZEROS, same, 0),
    "saturation": (lambda x: 1 / (1 + 2 / x), EDGE, lambda x: x / (x + 2), 0),
    "cube with its own rule": (lambda x: cube(cbrt(x)), ZEROS, same, 0),
    "rule that moves elements": (lambda x: rolled_cube(cbrt(x))[1:], EDGE, lambda x: x[:2], 0),
    "power through a log": (lambda x: exp(2 * log(x) - x), ZEROS, lambda x: x * x * exp(-x), 1),
    "log of such a power": (lambda x: exp(log(exp(2 * log(x))) / 2), ZEROS, same, 0),
    "root of such a power": (lambda x: cbrt(exp(3 * log(x))), ZEROS, same, 0),
    "root in a checkpoint": (lambda x: tb.checkpoint(cbrt)(x) ** 3, ZEROS, same, 0),
    "root in a loop": (lambda x: turns(cbrt, x) ** 3, ZEROS, same, 0),
    "root among the rows": (lambda x: tb.scan(lambda c, e: (c, cbrt(e)), 0.0, x)[1] ** 3, ZEROS, same, 0),
    "cube in a loop": (lambda x: turns(lambda c: c**3, cbrt(x)), ZEROS, same, 0),
    "root in a branch": (lambda x: tb.cond(x[0] < 1, cbrt, sin, x) ** 3, ZEROS, same, 0),
    "fourth power of a root": (lambda x: sqrt(x) ** 4, ZEROS, dot, 1),
    "power of a sum": (lambda x: (sqrt(x) + x) ** 4, ZEROS, dot, 1),
    "root of a fourth power": (lambda x: sqrt(x**4), ZEROS, dot, 1),
    "root of four factors": (lambda x: sqrt(sin(x) * x * x * x), ZEROS, dot, 1),
    "abs of a square": (lambda x: abs(x * x), ZEROS, dot, 1),
    "hypot of squares": (lambda x: hypot(3 * x * x, 4 * x * x), ZEROS, lambda x: 5 * x @ x, 1),
    "root of abs": (lambda x: sqrt(abs(x)) ** 4, ZEROS, dot, 1),
    "3-norm": (lambda x: norm(x[:1], 3) ** 2, ZEROS, lambda x: x[0] ** 2, 1),
    "angle": (lambda x: np.arccos(cos(x)) ** 2, ZEROS, dot, 1),
    "Hill function": (lambda x: 1 / (1 + x**-2), EDGE, lambda x: x * x / (x * x + 1), 1),
    "norm far from its square": (lambda x: far(norm(x)) ** 2, ZEROS, dot, 1),
    "square after a sum": (lambda x: np.mean(norm(x[None], axis=1)) ** 2, ZEROS, dot, 1),
    "norm in a checkpoint": (lambda x: cos(tb.checkpoint(norm)(x)), ZEROS, lambda x: cos_of_root(x @ x), 1),
    "abs in a loop": (lambda x: cos(turns(abs, x)), ZEROS, cos, 1),
    "two spellings of a norm": (lambda x: norm(x) * sqrt(x @ x), ZEROS, dot, 1),
    "two elements": (lambda x: np.add(*abs(x[0] * INSIDE)[:2]) ** 2, ZEROS, lambda x: (1.25 * x[0]) ** 2, 1),
    "sixth power of a root": (lambda x: sqrt(x) ** 6, ZEROS, lambda x: x**3, 2),
    "root of a dot": (lambda x: cos(sqrt(x @ x)), ZEROS, lambda x: cos_of_root(x @ x), 2),
    "square of a softplus": (lambda x: softplus(x) ** 2, ZEROS, lambda x: np.logaddexp(0, x) ** 2, 2),
    "norm": (lambda x: exp(x[0]) * cos(norm(x)), ZEROS, lambda x: exp(x[0]) * cos_of_root(x @ x), 3),
    "std": (lambda x: cos(np.std(x)), ONES, lambda x: cos_of_root(np.var(x)), 3),
    "complex abs": (lambda x: cos(abs(x * (1 + 1j))), ZEROS, lambda x: cos_of_root(2 * x * x), 3),
    "cosine in a loop": (lambda x: turns(cos, abs(x)), ZEROS, cos, 2),
    "cosine in a checkpoint": (lambda x: tb.checkpoint(cos)(abs(x)), ZEROS, cos, 3),
}


def check(f, x, twin, orders, modes, wrap=same):
    got = wrap(lambda x: [derivative(f, mode)(x) for mode in modes])(x)
    wanted = {order: derivative(twin, "R" * order)(x) for order in set(map(len, modes))}
    for mode, value in zip(modes, got, strict=True):
        # The manual promises no derivative of a jvp at a kink.
        is_promised = len(mode) <= orders and (len(mode) == 1 or mode[-1] == "R")
        if is_promised or not np.isnan(value):
            assert value == pytest.approx(wanted[len(mode)], rel=1e4 * float(np.finfo(x.dtype).eps), abs=1e-12), mode


@pytest.mark.parametrize("case", UNDONE)
def test_what_undoes_a_singularity_is_right_or_nan(case):
    orders = UNDONE[case][3]
    check(*UNDONE[case], ["R", "F", *["FR", "RR", "RF", "FF"] * (orders > 0), *["FRR"] * (orders > 1)])


def test_so_are_the_third_and_fourth_derivatives_in_any_mode():
    check(*UNDONE["norm"][:3], 2, ["FFR", "FFF", "RRRR"])


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_so_are_other_dtypes(dtype):
    check(lambda x: cos(sqrt(x)).real, ZEROS.astype(dtype), lambda x: cos_of_root(x).real, 0, ["R", "F", "FR"])
    check(lambda x: cos(abs(x)), ZEROS.astype(dtype), lambda x: cos(x.real), 2, ["R", "F", "FR", "FF"])


def test_so_is_a_power_of_an_infinity_made_finite():
    check(lambda x: exp(log(x)) ** 2, ZEROS, dot, 0, ["R", "F", "FR", "RR"])


def test_so_is_a_while_loop():
    def f(x):
        return tb.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, cbrt(s[1])), (0, x))[1] ** 3

    check(f, ZEROS, same, 0, ["F"])


@pytest.mark.parametrize("case", ["mixture", "gathered root", "root in a loop", "square after a sum", "std"])
def test_so_are_compiled_derivatives(case):
    check(*UNDONE[case], ["R", "F", "FR"], lambda f: tb.jit(f, strict=True))


def test_curvature_passes_through_ops_that_were_recorded_before():
    def with_aux(x):
        return tb.grad(lambda x: (cos(norm(x)), sin(norm(x))), has_aux=True)(x)[0]

    def pulled_twice(x):
        pull = tb.vjp(lambda x: cos(norm(x)), x)[1]
        return [pull(1.0)[0], pull(1.0)[0]][1]

    for gradient in with_aux, pulled_twice:
        assert list(tb.jvp(gradient, (ZEROS,), (ONES,))[1]) == [-1, -1, -1]


# A function of a square root, and its slope at zero. NaN where the ops that follow the root do not tell.
LIMITS = {
    "cosine": (cos, -0.5),
    "Matern": (lambda r: matern(3 * r), -4.5),
    "compact support": (lambda r: np.maximum(1 - r, 0) ** 4 * (4 * r + 1), -10),
    "flat": (lambda r: (1 - cos(r)) ** 2, 0),
    "repeated": (lambda r: cos(r[:, None] * INSIDE[:2]), -0.53125),
    "gathered": (lambda r: cos(r[[0, 0, 1, 2]]), -1),
    "then mixed": (lambda r: np.sum(cos(r) - cos(r[1:]).sum() / 3) ** 2, -1),
    "in a loop": (lambda r: turns(cos, r), np.nan),
    "own rule": (cube, np.nan),
    "dot": (dot, np.nan),
    "one element": (lambda r: r[0] * r[0], 1),
    "two elements": (lambda r: r * r[0] * ~KEPT, np.nan),
    "kink": (lambda r: abs(r) * abs(2 * r), np.nan),
    "tie": (lambda r: np.maximum(r, 0) ** 2, np.nan),
    "rough": (lambda r: (r**1.5) ** (4 / 3), np.nan),
}


@pytest.mark.parametrize("case", LIMITS)
def test_the_gradient_of_a_function_of_a_square_root_is_its_limit(case):
    f, slope = LIMITS[case]
    assert tb.grad(lambda x: np.sum(f(sqrt(x))))(EDGE)[0] == pytest.approx(slope, nan_ok=True)


def test_a_kernel_of_distances_needs_no_clamp(wrap):
    points = np.array([[0.5, 1.0], [-1.25, 0.25], [2.0, 0.75]])

    def expanded(x):
        products = x @ x.T
        return np.diag(products)[:, None] + np.diag(products) - 2 * products

    def weighted(x):
        return np.einsum("ijk,kl,ijl->ij", x[:, None] - x, np.eye(2), x[:, None] - x)

    def gradient(squares):
        return tb.grad(lambda x: np.linalg.slogdet(tb.checkpoint(lambda d: matern(sqrt(d)))(squares(x)))[1])

    wanted = gradient(lambda x: np.sum((x[:, None] - x) ** 2, axis=-1))(points)
    assert np.isfinite(wanted).all()
    for squares in expanded, weighted:
        np.testing.assert_allclose(wrap(gradient(squares))(points), wanted)


def test_only_the_element_in_doubt_is_nan(wrap):
    def f(x):
        return cbrt(x) ** 3

    got = wrap(lambda x: (tb.grad(lambda x: np.sum(f(x)))(x), tb.jvp(f, (x,), (ONES,))[1], tb.jvp(f, (x,), (x,))[1]))
    np.testing.assert_allclose(got(EDGE), [[np.nan, 1, 1], [np.nan, 1, 1], EDGE])


def squares(x):
    d = (x[:, None] - x)[..., None] * np.array([0.6, -0.8])
    return np.sum(d * d, axis=-1)


def gram(x):
    return x[:, None] ** 2 + x**2 - 2 * x[:, None] * x


def cleaned(d):
    d[d < 0] = 0
    return d


def apart(potential):
    return lambda x: 2 * potential(abs(x - np.roll(x, 1)))


def damped(x):
    return x * cos(sqrt(x))


# The singularity is dropped, stays where it is, or is too weak to matter.
HARMLESS = {
    "where": (lambda x: where(x > 0, cos(sqrt(x)), x) ** 2, EDGE, lambda x: np.sum(cos(sqrt(x[1:])) ** 2) + x[0] ** 2),
    "slice": (lambda x: far(cbrt(x) ** 3)[1:] ** 2, EDGE, lambda x: x[1:] ** 2),
    "mask": (lambda x: exp(log(x))[KEPT] ** 2, EDGE, lambda x: x[1:] ** 2),
    "gather": (lambda x: (cbrt(x) ** 3)[[1, 2, 2]] ** 2, EDGE, lambda x: x[[1, 2, 2]] ** 2),
    "after a rule": (lambda x: cube(cbrt(x))[1:] ** 2, EDGE, lambda x: x[1:] ** 2),
    "weight of zero": (lambda x: np.sum(KEPT * cbrt(x) ** 3) ** 2, EDGE, lambda x: np.sum(x[1:]) ** 2),
    "row": (lambda x: cos(sqrt(x)[:, None] * ONES @ EYE)[1:], EDGE, lambda x: 3 * cos(sqrt(x[1:]))),
    "max": (lambda x: np.max(cbrt(x) ** 3) ** 2, EDGE, lambda x: x[2] ** 2),
    "floor of a log": (lambda x: exp(np.maximum(log(x), -9)), EDGE, lambda x: x[1:]),
    "after a loop": (lambda x: turns(damped, x, 2)[1:] ** 2, EDGE, lambda x: damped(damped(x[1:])) ** 2),
    "branch": (lambda x: tb.cond(x[0] > 1, lambda r: r**3, lambda r: x, cbrt(x)), ZEROS, same),
    "constant operand": (lambda x: cbrt(KEPT * sin(x)) ** 3, INSIDE, lambda x: KEPT * sin(x)),
    "overflow": (lambda x: 1 / (1 + exp(1000 * sqrt(x) / x)), ONES, lambda x: 0 * x),
    "flat": (lambda x: exp(-1 / x), ZEROS, lambda x: 0 * x),
    "high power": (lambda x: x * x * sqrt(x) + norm(x) ** 3, ZEROS, lambda x: 0 * x),
    "distances": (lambda x: sqrt(squares(x)), INSIDE, apart(same)),
    "far distances": (lambda x: far(sqrt(squares(x * x))) ** 2, INSIDE, lambda x: squares(x * x)),
    "cube roots of distances": (lambda x: cos(cbrt(squares(x))), INSIDE, apart(lambda r: cos(cbrt(r * r)))),
    "clipped Gram matrix": (lambda x: matern(sqrt(np.clip(gram(x), 0, None))), INSIDE, apart(matern)),
    "cleaned Gram matrix": (lambda x: matern(sqrt(cleaned(gram(x)))), INSIDE, apart(matern)),
    "abs of a Gram matrix": (lambda x: matern(sqrt(abs(gram(x)))), INSIDE, apart(matern)),
    "angles": (lambda x: np.arccos(cos(x[:, None] - x)) ** 2, INSIDE, apart(np.square)),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_a_harmless_singularity_adds_exactly_nothing(case):
    f, x, twin = HARMLESS[case]
    for modes in ("R", "F"), ("RR", "FR", "FF"):
        wanted = derivative(twin, modes[0])(x)
        assert [derivative(f, mode)(x) for mode in modes] == pytest.approx([wanted] * len(modes), rel=1e-10)


def test_compiled_masks_drop_the_same():
    def f(x):
        return sum(np.sum(HARMLESS[case][0](x)) for case in ("where", "gather", "row", "after a loop"))

    check(f, EDGE, f, 1, ["R", "F"], lambda f: tb.jit(f, strict=True))


def test_rolled_and_unrolled_loops_agree():
    def step(x):
        return cos(sqrt(x)) * np.maximum(x, 0.5) - cos(abs(x)) / 2

    def slopes(f):
        return tb.grad(lambda x: np.sum(f(x)))(EDGE), tb.jvp(f, (EDGE,), (ONES,))[1]

    unrolled = slopes(lambda x: step(step(x) ** 2) ** 2)
    assert np.isfinite(unrolled).tolist() == [[True, True, True], [False, True, True]]
    np.testing.assert_allclose(slopes(lambda x: turns(lambda c: step(c) ** 2, x, 2)), unrolled)


ORDINARY = {
    "softened": lambda x: exp(-sqrt(squares(x) + 0.1)),
    "screened": lambda x: where(EYE > 0, 0, exp(-sqrt(squares(x))) / sqrt(squares(x))),
    "normalised": lambda x: np.tanh((x - np.mean(x)) / sqrt(np.var(x) + 1e-5))[1:],
    "softmax": lambda x: np.tanh(exp(x) / np.sum(exp(x)))[1:],
    "entropy": lambda x: where(x > 0, x * log(x), 0),
}


@pytest.mark.parametrize("case", ORDINARY)
def test_an_ordinary_gradient_pays_for_no_check(case):
    program = tb.trace(tb.grad(lambda x: np.sum(ORDINARY[case](x))), INSIDE)
    assert not {"equal", "not_equal", "isinf", "isfinite"} & {node.op.family.split(".")[1] for node in program.nodes}


MANUAL = (Path(__file__).parents[2] / "docs/derivatives.md").read_text("utf-8")
KINKS = re.findall(r"^\| `(.+)` \| `(.+)` \| `(.+)` \|.*\|$", MANUAL, re.MULTILINE)


def test_the_manual_has_its_table_of_kinks():
    assert len(KINKS) > 10


@pytest.mark.parametrize(("expression", "point", "gradient"), KINKS)
def test_kinks_are_as_the_manual_says(expression, point, gradient):
    names = {name: getattr(np, name) for name in np.__all__ if name in f"sum {expression}"} | {"norm": norm}
    f = eval(f"lambda x: sum({expression})", names)
    x, wanted = (np.atleast_1d(eval(text, names)) + 0.0 for text in (point, gradient))
    v = np.arange(1.0, len(x) + 1).astype(x.dtype)
    np.testing.assert_array_equal(tb.grad(f)(x), wanted)
    assert tb.jvp(f, (x,), (v,))[1] == pytest.approx(np.vdot(wanted, v).real)
    if np.isfinite(wanted).all():
        np.testing.assert_array_equal(tb.hvp(f, x, v), 0 * v)
