"""Whole networks: any layout gives the right values, paths last, and data stay where they lie."""

import pickle
import random
from functools import partial

import numpy as np
import opt_einsum
import pytest

import tensorbackend as tb
from agreement import assert_same, check, real
from benchmarks.growth import contraction, peak_bytes
from benchmarks.networks import Network, lattice, mps_overlap, random_circuit
from slopes import check_derivatives
from tensorbackend.einsum import steps


def random_network(seed):
    """An equation with hyper-edges and repeats, operands in any layout, and a random path."""
    rng = np.random.default_rng(seed)
    labels = list("abcdefgh")
    sizes = {label: int(rng.integers(1, 5)) for label in labels}
    count = int(rng.integers(2, 6))
    terms = ["".join(rng.choice(labels, rng.integers(6), replace=rng.random() < 0.2)) for _ in range(count)]
    output = "".join(label for label in rng.permutation(sorted(set("".join(terms)))) if rng.random() < 0.4)
    arrays = []
    for term in terms:
        axes = rng.permutation(len(term))
        arrays.append(np.asarray(rng.normal(size=[sizes[term[axis]] for axis in axes])).transpose(np.argsort(axes)))
    path = [tuple(rng.choice(left, 2, replace=False).tolist()) for left in range(count, 1, -1)]
    return f"{','.join(terms)}->{output}", arrays, path


@pytest.fixture
def any_likely_sizes(monkeypatch):
    """Layouts are planned for sizes that have nothing to do with the real ones, which reaches every kind of step."""
    rng = np.random.default_rng(0)
    monkeypatch.setattr(steps, "likely_size", lambda extent, trace: int(rng.choice([2, 3, 8, 100])))


@pytest.mark.usefixtures("any_likely_sizes")
@pytest.mark.parametrize("seed", range(12))
def test_random_networks(seed):
    for each in range(20 * seed, 20 * seed + 20):
        equation, arrays, path = random_network(each)
        program = tb.trace(lambda *xs, e=equation, p=path: tb.einsum(e, *xs, optimize=p), *arrays)
        want = np.einsum(equation, *arrays)
        np.testing.assert_allclose(tb.interpret(program, *arrays), want, atol=1e-11, err_msg=equation)
        if each % 5 == 0:
            np.testing.assert_allclose(tb.compile(program)(*arrays), want, atol=1e-11, err_msg=equation)


@pytest.mark.usefixtures("any_likely_sizes")
@pytest.mark.parametrize("seed", range(6))
def test_derivatives(seed):
    equation, arrays, path = random_network(seed)
    arrays = [np.asarray(0.5 * x + 0.3j * x**2) if seed % 2 else np.asarray(0.5 * x) for x in arrays]
    check_derivatives(
        lambda xs: np.sum(np.sin(np.real(tb.einsum(equation, *xs, optimize=path)) / 50)),
        arrays,
        plain=lambda xs: np.sum(np.sin(np.real(np.einsum(equation, *xs)) / 50)),
    )


def chain(*matrices, **options):
    return tb.einsum(*[x for i, matrix in enumerate(matrices) for x in (matrix, [i, i + 1])], **options)


def matrices(*sizes):
    return tuple(real(m, n, seed=m + n) / n**0.5 for m, n in zip(sizes, sizes[1:], strict=False))  # noqa: RUF007


def test_hundreds_of_operands():
    xs = matrices(*[2 + i % 5 for i in range(301)])
    want = np.linalg.multi_dot([np.linalg.multi_dot(xs[i : i + 10]) for i in range(0, 300, 10)])
    for _ in range(2):  # On library calls, and then compiled.
        np.testing.assert_allclose(chain(*xs), want, rtol=1e-8)


def test_axes_of_length_one_do_not_count_towards_the_rank():
    a, b = real(3, *[1] * 50), real(3, *[1] * 50, seed=1)
    ones = np.ones([1] * 50)
    left, right = list(range(1, 51)), list(range(51, 101))
    got = tb.einsum(a, [0, *left], b, [0, *right], ones, left, ones, right, optimize=[(0, 1)] * 3)
    assert_same(got, np.vdot(a, b))


def test_high_rank():
    a, b = real(*[2] * 16), real(*[2] * 12, seed=1)
    left, right = list(range(16)), [20, 3, 21, 15, 7, 22, 0, 9, 23, 12, 24, 5]
    check(lambda a, b: np.einsum(a, left, b, right, optimize=True), (a, b))


def test_a_path_is_chosen_again_only_when_it_matters():
    compiled = tb.jit(chain, strict=True)
    for sizes in (3, 40, 3, 40), (40, 3, 40, 3), (90, 200, 150, 100), (300, 300, 300, 300), (2, 2000, 2, 2000):
        np.testing.assert_allclose(compiled(*(xs := matrices(*sizes))), np.linalg.multi_dot(xs), atol=1e-12)
    assert compiled.stats().traces == 1
    np.testing.assert_allclose(compiled(*(xs := matrices(4000, 2, 4000, 2))), np.linalg.multi_dot(xs), atol=1e-12)
    assert compiled.stats().traces == 2
    assert "the path that einsum chose" in compiled.explain()


def test_a_program_holds_for_all_sizes():
    specs = [tb.Spec("float64", shape) for shape in [("a", "b"), ("b", "c"), ("d", "e")]]
    for examples in specs, matrices(2, 40, 2, 40):
        graph = tb.compile(tb.trace(chain, *examples))
        np.testing.assert_allclose(graph(*(xs := matrices(4000, 2, 4000, 2))), np.linalg.multi_dot(xs), atol=1e-12)
        with pytest.raises(tb.ShapeError, match="einsum's label 2"):
            graph(real(2, 3), real(3, 4), real(5, 6))


def test_sizes_that_come_from_data():
    def function(a, b):
        rows, columns = a[a[:, 0] > 0], b[:, b[0] > 0]
        return np.einsum("ij,jk,il,mk->lm", rows, columns, rows, columns, optimize=True)

    check(function, *[(real(n, 4, seed=n), real(4, n + 5, seed=n)) for n in (9, 20, 14)], traces=1)


def test_the_callers_optimiser_is_asked_once():
    asked = []

    class Backwards(opt_einsum.paths.PathOptimizer):
        def __call__(self, inputs, output, sizes, memory_limit=None):
            asked.append(len(inputs))
            return [(left - 2, left - 1) for left in range(len(inputs), 1, -1)]

    optimiser, xs = Backwards(), matrices(2, 3, 4, 5, 6)
    for _ in range(3):
        assert_same(chain(*xs, optimize=optimiser), np.linalg.multi_dot(xs))
    assert asked == [4]
    assert_same(tb.jit(lambda *xs: chain(*xs, optimize=optimiser), strict=True)(*xs), np.linalg.multi_dot(xs))


RANDOM_SEARCHES = {
    "by name": lambda: "random-greedy",
    "opt_einsum's": lambda: opt_einsum.RandomGreedy(max_repeats=4),
    "cotengra's": lambda: pytest.importorskip("cotengra").HyperOptimizer(["greedy"], max_repeats=4, parallel=False),
}


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize("search", RANDOM_SEARCHES)
def test_a_random_search_compiles_and_leaves_the_global_generators_alone(search, is_jitted):
    optimiser, xs = RANDOM_SEARCHES[search](), matrices(2, 3, 4, 5, 7 + is_jitted)

    def product(*xs):
        return chain(*xs, optimize=optimiser)

    before = random.getstate(), pickle.dumps(np.random.get_state())
    function = tb.jit(product, strict=True) if is_jitted else product
    for _ in range(3):
        assert_same(function(*xs), np.linalg.multi_dot(xs))
    assert (random.getstate(), pickle.dumps(np.random.get_state())) == before
    assert not is_jitted or function.stats().traces == 1


IN_PLACE = [
    "ji,kj->ik",
    "ijk,jl->ilk",
    "ibj,kbj->bik",
    "ab,asc,bsd->cd",
    "ab,asc,bsd,cte,dtf->ef",
    "pqx,pi,qj->ijx",
    "abcd,ai,bj,ck,dl->ijkl",
]


@pytest.mark.parametrize("equation", IN_PLACE)
def test_nothing_is_copied_where_products_can_do(equation):
    specs = [tb.Spec("float64", tuple(term)) for term in equation.partition("->")[0].split(",")]
    graph = tb.compile(tb.trace(lambda *xs: np.sum(tb.einsum(equation, *xs)), *specs))
    assert len(graph.kernel_sources()) == 1, graph.describe()


@pytest.mark.parametrize("axes", [(1, 0), (1, 1), ([2, 0], [0, 1]), ([], []), ([0, 1], [1, 0])])
def test_large_tensordots_are_planned_too_and_lie_in_c_order(axes):
    calls = [(real(n, n, n), real(n, n if axes[0] else 2, seed=1)) for n in (21, 23)]
    compiled = check(lambda a, b: np.tensordot(a, b, axes), *calls, traces=1)
    assert compiled(*calls[0]).flags.c_contiguous


SCATTERED_SUMS = {
    "apart": ("aibj,ijc->abc", {"a": 40, "i": 3, "b": 50, "j": 30, "c": 2}),
    "apart, with a kept label": ("iajbkx,kbjic->bacx", {"i": 2, "a": 9, "j": 40, "b": 3, "k": 2, "x": 60, "c": 2}),
    "both in place": ("iajx,icj->acx", {"i": 2, "a": 20, "j": 60, "x": 50, "c": 3}),
}


@pytest.mark.parametrize("dtype", [float, bool])
@pytest.mark.parametrize("case", SCATTERED_SUMS)
def test_sums_that_lie_apart_need_no_copy(case, dtype):
    equation, sizes = SCATTERED_SUMS[case]
    arrays = [real(*map(sizes.get, term), seed=len(term)) for term in equation.partition("->")[0].split(",")]
    arrays = [x > 1.3 if dtype is bool else x for x in arrays]
    program = tb.trace(lambda *xs: tb.einsum(equation, *xs), *arrays)
    assert_same(tb.interpret(program, *arrays), np.einsum(equation, *arrays))
    if dtype is float:
        assert peak_bytes(lambda *xs: tb.interpret(program, *xs), arrays) < arrays[0].nbytes / 2


def tangle(seed):
    """Ten tensors, a third of whose labels join three."""
    rng = np.random.default_rng(seed)
    terms, sizes = [""] * 10, {label: int(rng.integers(2, 8)) for label in "abcdefghijklmnopqr"}
    for label in sizes:
        for tensor in rng.choice(10, rng.choice([2, 2, 3]), replace=False):
            terms[tensor] += label
    shapes, equation = [tuple(map(sizes.get, term)) for term in terms], ",".join(terms) + "->a"
    return Network(equation, shapes, opt_einsum.contract_path(equation, *shapes, shapes=True, optimize="greedy")[0])


NETWORKS = {
    "mps": lambda: mps_overlap(14, 96, 3),
    "lattice": lambda: lattice(4, 8),
    "circuit": lambda: random_circuit(16, 14),
    **{f"tangle {seed}": partial(tangle, seed) for seed in (12, 16)},
}


@pytest.mark.parametrize("name", NETWORKS)
def test_memory_stays_near_opt_einsums(name):
    network = NETWORKS[name]()
    operands = network.operands()
    plain = opt_einsum.contract_expression(network.equation, *network.shapes, optimize=network.path)
    with tb.Context() as context:
        compiled = tb.jit(contraction(network), strict=True)
        assert_same(compiled(*operands), plain(*operands)[()])

        def peak():
            context.clear()  # So that the pool is filled again, and counted.
            return peak_bytes(compiled, operands, calls=2)

        # One of Python's own tables may happen to grow during a measurement.
        assert min(peak(), peak()) <= 1.25 * peak_bytes(plain, operands)
