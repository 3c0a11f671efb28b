"""Symbolic sizes compute what integers compute, and the prover claims only what is true."""

import itertools
import operator
import random

import pytest

import tensorbackend as tb
from tensorbackend.program.guards import Guards
from tensorbackend.program.sizes import Relation, Symbol, divide_exactly, evaluate, maximum, minimum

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
