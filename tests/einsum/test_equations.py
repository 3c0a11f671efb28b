"""Einsum means what NumPy's does, traced or not."""

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, check, real

EQUATIONS = """
    -> i i-> ij ji ij->i ij-> ii ii->i iji->ij iij->ji iiji->j ijij-> ikjk,ji-> ii,ii->i
    , ,ij ij, i,i i,j i,i->i ij,j ij,i ij,jk ij,kj ji,jk->ki ij,ij ij,ji->ij ij,kl ij,kl->ikjl ij,kl-> ij,jk->ijk
    bij,bjk->bik ibj,jkb->kbi ijb,jkb->ikb ijk,jl->ilk ijk,lj->lki ijk,kjl ijk,ikl->lj bi,bj->bij ijk,j->ki aB,Bc Ba,cA
    ij,jk,kl ij,jk,ki i,i,i ia,ib,ic->abc ia,ib,ic->iabc ab,asc,bsd->cd i,j,k->kji ij,,jk ab,cd,bc,da->
    ... ...i->... i...->...i ...ii->...i ...ij,...jk i...,i... i...j,j->i... ...,... i...,...->...i
""".split()  # noqa: SIM905
DTYPES = ["bool", "int8", "uint8", "int64", "float16", "float32", "complex64", "complex128"]


def operands(equation, least=2, order="C"):
    """An ellipsis stands for two axes in the first operand, and one in the others."""
    terms = equation.partition("->")[0].split(",")
    terms = [term.replace("...", "z" if position else "yz") for position, term in enumerate(terms)]
    shapes = [[least + ord(label) % 4 for label in term] for term in terms]
    return tuple(np.asarray(real(*shape, seed=seed), order=order) for seed, shape in enumerate(shapes))


def memory_of(result, arrays):
    return np.argsort(result.strides).tolist(), [np.shares_memory(result, x) for x in arrays]


@pytest.mark.parametrize("equation", EQUATIONS)
def test_values_types_layouts_and_views_are_numpys(equation):
    calls = operands(equation), operands(equation, 3)
    compiled = check(lambda *xs: np.einsum(equation, *xs), *calls, traces=1)
    for xs in calls[0], operands(equation, order="F"):
        want = np.einsum(equation, *xs)
        assert memory_of(compiled(*xs), xs) == memory_of(want, xs)
        assert_same(got := tb.einsum(equation, *xs), want)
        assert memory_of(got, xs)[1] == memory_of(want, xs)[1]


@pytest.mark.parametrize("optimize", [True, "greedy", "optimal", ("greedy", 100), ["einsum_path", (1, 2), (0, 1)]])
@pytest.mark.parametrize("equation", ["ij,jk,kl", "ij,jk,ki", "ij,kl,m->"])
def test_numpys_ways_to_optimise(equation, optimize):
    check(lambda *xs: np.einsum(equation, *xs, optimize=optimize), operands(equation))


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(dtype):
    a, b = ((9 * real(*shape)).astype(int).astype(dtype) for shape in [(3, 4), (4, 5)])
    small = np.ones(4, np.int8)

    def function(a, b, small):
        return np.einsum("ij,jk", a, b), np.einsum("ij->i", a), np.einsum("ij,j->ij", a, small), np.einsum(",ij", 2, a)

    check(function, (a, b, small))
    assert_same(tb.einsum("ij,jk", a, b), np.einsum("ij,jk", a, b))


BROADCASTS = {
    "a summed label": ("ij,jk", (2, 1), (3, 4)),
    "a kept label": ("bi,bi->b", (1, 3), (5, 3)),
    "an ellipsis": ("...i,...i", (4, 1, 3), (5, 3)),
    "two ones and then more": ("i,i,i->i", (1,), (1,), (3,)),
    "all ones": ("ij,jk", (1, 1), (1, 1)),
    "a sum over one element is no view": ("ij->j", (1, 3)),
    "an empty sum": ("ij,jk", (2, 0), (0, 3)),
    "an empty result": ("ij,jk,k->i", (0, 2), (2, 3), (3,)),
    "one against none": ("i,i->i", (1,), (0,)),
}


@pytest.mark.parametrize("case", BROADCASTS)
def test_ones_broadcast_and_zeros_are_empty(case):
    equation, *shapes = BROADCASTS[case]
    xs = tuple(real(*shape) for shape in shapes)
    check(lambda *xs: np.einsum(equation, *xs), xs, tuple(real(*[3] * x.ndim) for x in xs), xs)
    assert_same(got := tb.einsum(equation, *xs), np.einsum(equation, *xs))
    assert not np.shares_memory(got, xs[0])


def written_diagonal(a, b):
    np.einsum("ii->i", a)[:] += 1


KEYWORDS = {
    "out": lambda a, b: np.einsum("ij,jk", a, b, out=b) is b,
    "out broadcasts": lambda a, b: np.einsum("ij,jk", a[:1], b, out=b),
    "out of a view": lambda a, b: np.einsum("ij->ji", a, out=b),
    "out with no axes": lambda a, b: np.einsum("ij,ij", a, b, out=np.zeros(())),
    "out widens": lambda a, b: np.einsum("ij,jk", a, b, out=np.zeros((3, 3), complex)),
    "dtype": lambda a, b: np.einsum("ij,jk", 9 * a, 9 * b, dtype=np.int16, casting="unsafe"),
    "a view with a dtype": lambda a, b: np.einsum("ij->ji", a, dtype=complex),
    "orders": lambda a, b: [np.einsum("ij,jk", a.T, b.T, order=order).ravel("K") for order in "CFAK"],
    "sublists": lambda a, b: (np.einsum(a, [30, 1], b, [1, 2]), np.einsum(a, [..., 0], b, [0, 1], [1, ...])),
    "spaces and lists": lambda a, b: np.einsum(" i j , j -> i ", a, [1, 2, 3]),
    "a diagonal can be written": written_diagonal,
}


@pytest.mark.parametrize("case", KEYWORDS)
def test_keywords_and_call_forms(case):
    check(KEYWORDS[case], (real(3, 3), real(3, 3, seed=1)))


def test_labels_are_anything():
    a, b = real(2, 3), real(3, 4)
    assert_same(tb.einsum("1é,é語->1語", a, b), a @ b)
    assert_same(tb.einsum(a, [1000, -5], b, [-5, 7]), (a @ b).T)
    assert_same(tb.einsum(a, ["in", 0], b, [0, "out"]), a @ b)
    assert_same(tb.einsum("i,,i", [1, 2], 3, (4, 5)), np.int64(42))


def test_our_own_arrays_give_our_own():
    a = real(3, 3)
    result = tb.einsum("ij,jk", tb.array_api.asarray(a), a)
    assert type(result) is tb.array_api.Array
    assert_same(np.asarray(result), a @ a)


def test_a_builders_values_are_recorded():
    a, builder = real(3, 3), tb.ProgramBuilder()
    assert_same(tb.einsum("ij,kj", tb.array_api.asarray(a), a)._concrete(), a @ a.T)
    x = builder.input(tb.Spec("float64", ("n", "n")))
    assert_same(tb.interpret(builder.finish(tb.einsum("ij,kj", x, a)), a), a @ a.T)


def test_plain_calls_compile_nothing_for_a_new_size():
    with tb.Context() as context:
        counts = []
        for n in 4, 4, 4, 4, 9, 9, 300, 300:
            a, b = real(n, 3, n), real(n, n, 3, seed=1)
            np.testing.assert_allclose(tb.einsum("isj,jis->s", a, b), np.einsum("isj,jis->s", a, b), atol=1e-10)
            counts.append(context.stats()["kernels"])
    assert counts[3] == counts[-1] > 0


MISTAKES = {
    "ij,jk->ik": 'einsum "ij,jk->ik" needs one size for j, but got 3 and 4.\n'
    r"  operand 0: float64\[2, 3\]\n  operand 1: float64\[4, 5\]",
    "ij,kk": r"one size for k, but got 4 and 5.\n  operand 1: float64\[4, 5\]",
    "...,...": r"one size for \.\.\., but got 2 and 4",
    "ij": "1 terms, but there are 2 operands",
    "ij,k": "operand 1 has 2 axes, which the labels k do not fit",
    "ij,kl->ii": "label i more than once",
    "ij,kl->m": "label m, which no operand has",
    "i...,kl->i": "needs an ellipsis",
    "i.j,kl": "stray '.'",
    "ij,kl->i->j": "stray '-'",
    "...i...,kl": "operand 0",
}


@pytest.mark.parametrize("equation", MISTAKES)
def test_errors_name_the_label_and_the_operands(equation):
    xs = real(2, 3), real(4, 5)
    with pytest.raises(ValueError):
        np.einsum(equation, *xs)
    for function in tb.einsum, tb.jit(lambda *arguments: np.einsum(*arguments)):
        with pytest.raises(tb.ShapeError, match=MISTAKES[equation]):
            function(equation, *xs)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda a: np.einsum("éj", a), ValueError),
        (lambda a: np.einsum(a, [0, 52]), ValueError),
        (lambda a: np.einsum(a, [0, 1.5]), TypeError),
        (lambda a: np.einsum("ij,jk", a, a, dtype=int), TypeError),
        (lambda a: np.einsum("ij,jk", a, a, out=np.zeros((3, 3), int)), TypeError),
        (lambda a: np.einsum("ij,jk", a, a, out=np.zeros((1, 3, 3))), ValueError),
        (lambda a: np.einsum("ij,jk", a, a, out=np.zeros((3, 4))), ValueError),
        (lambda a: tb.einsum("ij,jk", a, a, optimize="quick"), ValueError),
        (lambda a: tb.einsum("ij,jk", a, a, optimize=[(0, 2)]), ValueError),
        (lambda a: tb.einsum("ij,jk,kl", a, a, a, optimize=[(0, 1)]), ValueError),
        (lambda a: tb.einsum("ij,jk", a, a, optimize=3.5), TypeError),
        (lambda a: tb.einsum("ij,j", a, np.array(["a", "b", "c"])), TypeError),
    ],
)
def test_bad_arguments_raise_alike(call, error):
    for function in call, tb.jit(call, strict=True):
        with pytest.raises(error):
            function(real(3, 3))
