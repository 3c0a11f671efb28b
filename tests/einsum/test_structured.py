"""Structured tensors give what their dense forms do, and are never made dense."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import tensorbackend as tb
from agreement import real
from allocations import with_peak
from tensorbackend import StructuredTensor


def dense(x):
    """By the definition, element by element."""
    if not isinstance(x, StructuredTensor):
        return x
    full = np.zeros(x.shape, x.dtype)
    for index in np.ndindex(x.payload.shape):
        full[tuple(index[number] for number in x.axis_classes)] = x.payload[index]
    return full


def structured(classes, *shape):
    return StructuredTensor(real(*shape, seed=len(classes)), classes)


def assert_is(got, payload, classes):
    assert type(got) is StructuredTensor and type(got.payload) is np.ndarray
    assert got.axis_classes == classes
    np.testing.assert_allclose(got.payload, payload, atol=1e-12)


DIAGONAL, COPY, MIXED = structured((0, 0), 3), structured((0, 0, 0), 3), structured((1, 0, 1), 4, 3)

# The equation, the operands, and the classes of the result if it is structured.
CONTRACTIONS = {
    "scaling": ("ij,jk->ik", [DIAGONAL, real(3, 4)], None),
    "two diagonals": ("ij,jk", [DIAGONAL, DIAGONAL], (0, 0)),
    "trace": ("ii", [DIAGONAL], None),
    "sum of a row": ("ij->i", [DIAGONAL], None),
    "transpose": ("iaj->aji", [MIXED], (0, 1, 1)),
    "copy": ("ijk,ia,jb->abk", [COPY, real(3, 2), real(3, 4)], None),
    "a dense diagonal": ("ij,ij->ji", [DIAGONAL, real(3, 3)], (0, 0)),
    "a chain of ties": ("ab,cd,bxc,x->dxa", [DIAGONAL, DIAGONAL, MIXED, real(4)], (0, 1, 0)),
    "a repeat joins two classes": ("iij->ij", [structured((0, 1, 1), 3, 3)], (0, 0)),
    "outer": ("ij,kl->ikjl", [DIAGONAL, structured((0, 0), 2)], (0, 1, 0, 1)),
    "ellipsis": ("...j,j", [MIXED, real(3)], None),
    "a class that broadcasts": ("ij,ij->ij", [structured((0, 0), 1), real(3, 4)], None),
    "an array that broadcasts": ("ij,ij->i", [DIAGONAL, real(1, 3)], None),
    "empty": ("ij,jk", [structured((0, 0), 0), real(0, 2)], None),
    "integers and a number": ("ij,->ji", [StructuredTensor([1, 2], (0, 0)), 2.5], (0, 0)),
}
WAYS = {
    "plain": tb.einsum,
    "NumPy's": np.einsum,
    "NumPy's under jit": lambda text, *xs: tb.jit(lambda *xs: np.einsum(text, *xs), strict=True)(*xs),
    "traced": lambda text, *xs: tb.interpret(tb.trace(lambda *xs: tb.einsum(text, *xs), *xs), *xs),
    "sliced": lambda text, *xs: tb.einsum(text, *xs, memory_limit=200),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", CONTRACTIONS)
def test_a_contraction_is_that_of_the_dense_forms(case, way):
    text, operands, classes = CONTRACTIONS[case]
    result = WAYS[way](text, *operands)
    assert getattr(result, "axis_classes", None) == classes
    np.testing.assert_allclose(dense(result), np.einsum(text, *map(dense, operands)), atol=1e-12)


def test_a_large_network_costs_its_payloads():
    n = 100_000
    hub, scale, x = structured((0, 0, 0, 0), n), structured((0, 0), n), real(n)
    expected = (hub.payload * scale.payload * x**3).sum()

    def value(hub, **options):
        return tb.einsum("abcd,de,a,b,e->", hub, scale, x, x, x, **options)

    (found, slope), peak = with_peak(tb.value_and_grad(value), hub)
    assert peak < 40 * x.nbytes
    assert_is(slope, scale.payload * x**3, (0, 0, 0, 0))
    np.testing.assert_allclose([found, value(hub, optimize=[(0, 1)] * 4)], expected)


def test_slices_are_cut_from_the_payloads():
    pytest.importorskip("cotengra")
    hub, x = structured((0, 0, 0), 1000), real(1000)
    with ThreadPoolExecutor(1) as pool:
        sliced = tb.einsum("abc,a,b,c->", hub, x, x, x, memory_limit=x.nbytes // 2, executor=pool)
    np.testing.assert_allclose(sliced, hub.payload @ x**3)


@pytest.mark.parametrize("x", [DIAGONAL, MIXED, structured((1, 0), 2, 3), StructuredTensor(-0.0, ())], ids=repr)
def test_to_dense(x):
    for full in (x.to_dense(), tb.jit(lambda x: x.to_dense(), strict=True)(x), np.asarray(x)):
        assert (full.shape, full.dtype, full.tobytes()) == (x.shape, x.dtype, dense(x).tobytes())
        assert not np.shares_memory(full, x.payload)
    weights = real(*x.shape)
    slope = tb.grad(lambda x: (x.to_dense() * weights).sum())(x)
    np.testing.assert_allclose((dense(slope) * dense(x)).sum(), (weights * dense(x)).sum())


def test_jit_takes_captures_and_gives_them_at_any_size():
    traces, held = [], {}

    @tb.jit(strict=True)
    def f(a, v):
        assert isinstance(a, StructuredTensor)
        return tb.einsum("ij,jk,kl", a, held["b"], StructuredTensor(v * a.shape[1], [0, 0])), a

    for n in (3, 5, 8):
        a, held["b"], v = structured((0, 0), n), StructuredTensor(real(n, seed=n), (0, 0)), real(n)
        product, same = f(a, v)
        assert_is(product, a.payload * held["b"].payload * v * n, (0, 0))
        assert same is a
        traces.append(f.stats()["traces"])
    assert traces == [1, 2, 2]  # As for any array, a captured one's size is fixed until it first changes.


def test_jit_tells_classes_apart():
    f = tb.jit(lambda a: tb.einsum("ijk->ij", a), strict=True)
    for classes in [(0, 1, 1), (0, 0, 1), (1, 0, 1)]:
        x = StructuredTensor(real(3, 3), classes)
        np.testing.assert_allclose(dense(f(x)), dense(x).sum(2))


def test_loops_carry_them():
    def power(a, count):
        total = StructuredTensor(a.payload + 0, (0, 0))
        for _ in range(count):
            total = tb.einsum("ij,jk", total, a)
        return total

    def scanned(a):
        return tb.einsum("ii", tb.scan(lambda total, _: (tb.einsum("ij,jk", total, a), None), a, np.arange(2))[0])

    assert_is(tb.jit(power, strict=True)(DIAGONAL, 20), DIAGONAL.payload**21, (0, 0))
    assert_is(tb.grad(scanned)(DIAGONAL), 3 * DIAGONAL.payload**2, (0, 0))


def test_jit_sees_a_write_to_the_payload():
    x = structured((0, 0), 3)
    f = tb.jit(lambda: tb.einsum("ii", x), strict=True)
    for value in (1, 2):
        x.payload[:] = value
        assert f() == 3 * value


def test_scan_takes_and_stacks_rows():
    xs = structured((1, 0, 0), 3, 4)
    _, ys = tb.scan(lambda carry, x: (carry, tb.einsum("ij,jk", x, x)), 0.0, xs)
    assert_is(ys, xs.payload.T**2, (0, 1, 1))


@dataclass
class Model:
    site: np.ndarray
    bond: StructuredTensor


@pytest.mark.parametrize("decorate", [lambda f: f, tb.jit], ids=["plain", "jit"])
def test_a_gradient_has_the_same_classes(decorate):
    model = Model(real(3, 4, 3), MIXED)
    slope = decorate(tb.grad(lambda model: np.einsum("iaj,iaj", model.site, model.bond)))(model)
    assert_is(slope.bond, np.einsum("iai->ai", model.site), (1, 0, 1))
    np.testing.assert_allclose(slope.site, dense(MIXED))


def test_tangents_and_cotangents_are_structured():
    def square(a):
        return tb.einsum("ij,jk", a, a)

    wanted = 2 * DIAGONAL.payload**2
    assert_is(tb.jvp(square, (DIAGONAL,), (DIAGONAL,))[1], wanted, (0, 0))
    assert_is(tb.vjp(square, DIAGONAL)[1](DIAGONAL)[0], wanted, (0, 0))


@pytest.mark.parametrize("decorate", [lambda f: f, tb.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("has_effects", [False, True])
@pytest.mark.parametrize("out_axes", [0, 1, -1])
def test_vmap_maps_and_stacks_the_tensors_own_axes(out_axes, has_effects, decorate):
    seen = []

    def f(a, b, v):
        if has_effects:
            seen.append(a.axis_classes)
        return tb.einsum("ij,jk,k->ik", a, b, v)

    result = decorate(tb.vmap(f, (1, None, 0), out_axes))(MIXED, DIAGONAL, rows := real(4, 3))
    expected = np.einsum("ibj,jk,bk->bik", dense(MIXED), dense(DIAGONAL), rows)
    assert result.payload.size == 12 and seen == [(0, 0)] * 4 * has_effects
    np.testing.assert_allclose(dense(result), np.moveaxis(expected, 0, out_axes))


def test_a_spec_may_be_the_payload():
    program = tb.trace(lambda a: tb.einsum("ij,jk", a, a), StructuredTensor(tb.Spec("float64", ("n",)), (0, 0)))
    assert program.inputs == program.outputs == (tb.Spec("float64", ("n",)),)
    assert_is(tb.compile(program)(DIAGONAL), DIAGONAL.payload**2, (0, 0))


def test_numpys_einsum_writes_a_dense_out():
    out = np.ones((3, 3))
    assert np.einsum("ij,jk", DIAGONAL, DIAGONAL, out=out) is out
    np.testing.assert_allclose(out, dense(DIAGONAL) ** 2)


def test_they_pickle_and_copy():
    for other in (pickle.loads(pickle.dumps(MIXED)), copy.copy(MIXED), copy.deepcopy(MIXED)):
        assert_is(other, MIXED.payload, (1, 0, 1))


MISTAKES = {
    "an axis with no class": (lambda: StructuredTensor(real(2, 3), (0, 0)), tb.ShapeError, "each of the payload's 2"),
    "a class with no axis": (lambda: StructuredTensor(real(2), (0, 1)), tb.ShapeError, "each of the payload's 1"),
    "a negative class": (lambda: StructuredTensor(real(2), (0, -1)), tb.ShapeError, r"\(0, -1\)"),
    "floats": (lambda: StructuredTensor(real(2), (0.0, 0.0)), TypeError, "sequence of ints"),
    "bools": (lambda: StructuredTensor(real(2), (False, False)), TypeError, "sequence of ints"),
    "one int": (lambda: StructuredTensor(real(2), 0), TypeError, "sequence of ints"),
    "too many axes": (lambda: StructuredTensor(real(2), [0] * 65), tb.ShapeError, "at most 64"),
    "text": (lambda: StructuredTensor(np.array(["a"]), (0, 0)), TypeError, "not supported"),
    "assignment": (lambda: setattr(DIAGONAL, "payload", real(3)), AttributeError, "payload"),
    "sizes": (lambda: tb.einsum("ij,jk", DIAGONAL, real(4, 2)), tb.ShapeError, r"(?s)for j.*0: float64\[3, 3\]"),
    "labels": (lambda: tb.einsum("i,i", DIAGONAL, real(3)), tb.ShapeError, "operand 0 has 2 axes"),
    "a shared batch axis": (lambda: tb.vmap(lambda a: a)(DIAGONAL), ValueError, "share its class"),
    "a Jacobian": (lambda: tb.jacobian(lambda a: a.payload * 2)(DIAGONAL), TypeError, "payload in its place"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_a_mistake_is_explained(case):
    action, error, message = MISTAKES[case]
    with pytest.raises(error, match=message):
        action()
