"""Symbolic sizes compute what integers compute, and the prover claims only what is true."""

import itertools
import operator
import random
import sys

import numpy as np
import pytest

import tensorbackend as tb
from compiler.strict_engine import StrictBackend
from tensorbackend.program.guards import Guards
from tensorbackend.program.sizes import Relation, Symbol, divide_exactly, evaluate, maximum, minimum, substitute
from tensorbackend.program.source import Source

N, M, K = Symbol("n"), Symbol("m"), Symbol("k", signed=True)
n, m, k = N.size, M.size, K.size
POINTS = [dict(zip((N, M, K), p, strict=True)) for p in itertools.product((0, 1, 2, 5, 9), (0, 1, 3, 8), (-4, 0, 3))]


def expression(rng, depth=3):
    """A size, and a function that computes it with plain ints."""
    if not depth or rng.random() < 0.2:
        leaf = rng.choice([N, M, K, *range(-2, 5)])
        return (leaf, lambda _: leaf) if isinstance(leaf, int) else (leaf.size, lambda point: point[leaf])
    (a, f), (b, g), divisor = expression(rng, depth - 1), expression(rng, depth - 1), rng.choice([2, 3, -2])
    ours, plain = rng.choice(
        [
            *[(op, op) for op in (operator.add, operator.sub, operator.mul)],
            *[(minimum, min), (maximum, max)],
            *[(lambda x, _: x // divisor,) * 2, (lambda x, _: x % divisor,) * 2],
        ]
    )
    return ours(a, b), lambda point: plain(f(point), g(point))


@pytest.mark.parametrize("seed", range(8))
def test_sizes_and_proofs_agree_with_integers(seed):
    rng, proved = random.Random(seed), 0
    for _ in range(60):
        (a, f), (b, g) = expression(rng), expression(rng)
        assert [evaluate(a, point) for point in POINTS] == list(map(f, POINTS))
        for sign, compare in {"==": operator.eq, "!=": operator.ne, "<=": operator.le, ">=": operator.ge}.items():
            if (verdict := Relation(a, sign, b).verdict({})) is not None:
                proved += 1
                assert {compare(f(point), g(point)) for point in POINTS} == {verdict}, (a, sign, b)
    assert proved > 20


@pytest.mark.parametrize("seed", range(8))
def test_what_guards_imply_holds_wherever_they_do(seed):
    rng = random.Random(seed)
    for _ in range(40):
        guards, points = Guards(), POINTS
        for _ in range(4):
            relation = Relation(expression(rng, 1)[0], rng.choice(["==", "!=", "<=", ">="]), expression(rng, 1)[0])
            verdict = guards._prove(relation)
            if verdict is None:
                guards.require(relation)
                points = [point for point in points if relation.holds(point)]
            else:
                assert all(relation.holds(point) == verdict for point in points), (guards._guards, relation)


@pytest.mark.parametrize(
    "relation",
    [minimum(n, 5) <= n, (n + 1) // 2 * 2 <= n + 1, n * m + 1 >= 1, (n + m) * (n - m) == n * n - m * m, n % 3 <= 2],
)
def test_a_provable_relation_leaves_no_guard(relation):
    guards = Guards()
    guards.require(relation)
    assert not guards._guards


def test_a_false_relation_is_refused_at_once():
    with pytest.raises(tb.ShapeError):
        Guards().require(n + 1 <= n)


def test_an_open_inequality_has_no_truth_value():
    with pytest.raises(tb.ShapeError, match="depends on the sizes"):
        bool(n <= m)


def test_polynomials_divide():
    assert divide_exactly((n - 2) * (m + 1) * 3, m + 1) == 3 * n - 6
    assert divide_exactly(n * m + 1, m) is None


NESTING = {
    "halves": lambda x: np.concatenate([x[::2], x[1::2]]),
    "thirds": lambda x: np.concatenate([x[2::3], x[::3], x[1::3]]),
    "cut": lambda x: np.concatenate([x[len(x) // 3 :], x[: len(x) // 3]]),
    "clipped": lambda x: np.concatenate([x[:7][::-1], x[7::2], x[8::2]]),
}


def calls_to_compile_and_run(turn, turns):
    """How many Python calls it takes to trace, plan and run so many turns."""

    def function(x):
        for _ in range(turns):
            x = turn(x)
        return x

    x, y, counter, before = np.arange(52.0), np.arange(77.0), itertools.count(), sys.getprofile()
    sys.setprofile(lambda *_: next(counter))
    try:
        program = tb.trace(function, tb.Spec("float64", (f"n{turns}",)) if turn is NESTING["halves"] else x)
        jitted = tb.jit(function, strict=True, backend=tb.Context(StrictBackend()))
        results = jitted(x), jitted(y), tb.interpret(program, x), len(program.fingerprint + str(program))
    finally:
        sys.setprofile(before)
    np.testing.assert_equal(results[:3], (function(x), function(y), function(x)))
    assert jitted.stats().traces == 1
    return next(counter)


@pytest.mark.parametrize("case", NESTING)
def test_sizes_that_nest_cost_in_proportion_to_the_program(case):
    short, long = (calls_to_compile_and_run(NESTING[case], turns) for turns in (6, 18))
    assert long < 4.5 * short


def test_a_size_may_nest_deeper_than_python_recurses():
    size = n
    for _ in range(1200):
        size = (size + 1) // 2 + size // 2
    source = Source()
    assert evaluate(size, {N: 52}) == source.function(["sizes"], source.size(size))({N: 52}) == 52
    assert evaluate(substitute(size, {N: m + 1}), {M: 8}) == 9 and size >= 0
