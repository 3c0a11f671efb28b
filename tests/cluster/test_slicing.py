"""A memory limit on one machine."""

import io
import sys

import numpy as np
import pytest

import tensorbackend as tb
from allocations import with_peak
from cluster.networks import operands_for, tetrahedron
from tensorbackend.einsum.slicing import Slicing, cut_to_fit
from tensorbackend.einsum_api import batches

SIZES = {"a": 6, "b": 4, "c": 5, "d": 8, "e": 3, "f": 1}
# Each with a limit in elements.
SLICED = {
    "summed labels": ("abc,ade,bd,ce->", 8),
    "output labels": ("ab,bd->da", 8),
    "both": ("abc,ade,bd,ce->ea", 4),
    "one element at a time": ("ab,be,ec->ac", 1),
    "a label on three operands": ("ab,ad,ac,bdc->a", 6),
    "a diagonal": ("aab,bd,dc->ac", 3),
    "an operand summed alone": ("abc,ad,bd->", 4),
    "one operand": ("abc->ca", 5),
    "a scalar and a size of 1": (",af,fd,ab->db", 4),
    "it fits": ("ab,bc,cd->ad", 1000),
}


@pytest.mark.parametrize("case", SLICED)
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: tb.jit(f, strict=True)], ids=["eager", "jit"])
def test_slices_add_up_to_the_contraction(case, wrap):
    equation, elements = SLICED[case]
    operands = operands_for(equation, SIZES)
    result = wrap(lambda *xs: tb.einsum(equation, *xs, memory_limit=8 * elements))(*operands)
    expected = np.einsum(equation, *operands)
    assert type(result) is type(expected)
    np.testing.assert_allclose(result, expected, rtol=1e-11, atol=1e-12, strict=True)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16, np.complex64])
def test_the_dtype_is_numpys(dtype):
    operands = operands_for("ab,bd,dc,ca->a", SIZES, dtype)
    wide = [x.astype(np.result_type(x, np.float32)) if x.dtype.kind == "f" else x for x in operands]
    result = tb.einsum("ab,bd,dc,ca->a", *operands, memory_limit=4 * np.dtype(dtype).itemsize)
    np.testing.assert_allclose(result, np.einsum("ab,bd,dc,ca->a", *wide).astype(dtype), rtol=2e-3, strict=True)


def test_operands_may_broadcast_differ_in_dtype_lie_any_way_or_be_empty():
    a, b, c = operands_for("eab,bd,fdc->", SIZES)
    for operands in [(np.asfortranarray(a)[::-1], b.astype(np.float32), c), (a, b[:, :0], c[:, :0]), (a, b[:1], c)]:
        result = tb.einsum("...ab,bd,...dc->...ca", *operands, memory_limit=100)
        np.testing.assert_allclose(result, np.einsum("...ab,bd,...dc->...ca", *operands), atol=1e-12, strict=True)


@pytest.mark.parametrize("case", ["summed labels", "both", "a diagonal"])
def test_gradients_pass_through_the_slices(case):
    equation, elements = SLICED[case]
    operands = operands_for(equation, SIZES)

    def gradient(limit):
        return tb.grad(lambda xs: np.sum(tb.einsum(equation, *xs, memory_limit=limit) ** 2))

    for sliced in (gradient(8 * elements), tb.jit(gradient(8 * elements), strict=True)):
        for result, expected in zip(sliced(operands), gradient(None)(operands), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-10)


def limited(equation, *operands):
    return tb.einsum(equation, *operands, memory_limit=2**19)


@pytest.mark.parametrize("f", [limited, tb.jit(limited, strict=True)], ids=["eager", "jit"])
def test_the_peak_follows_the_limit(f):
    network = tetrahedron(36)  # Unsliced, its largest intermediate has 13 MB.
    with tb.Context() as context:
        f(*network)
        context.clear()
        result, peak = with_peak(f, *network)
    assert peak < 4 * 2**20
    assert result == pytest.approx(np.einsum(*network, optimize=["einsum_path", (0, 1), (0, 2), (0, 1)]))


def test_any_network_is_cut_to_fit_and_no_further():
    rng = np.random.default_rng(0)
    for _ in range(40):
        terms = tuple(tuple(rng.choice(8, 3).tolist()) for _ in range(5))
        sizes, limit = tuple(rng.integers(1, 13, 8).tolist()), int(rng.integers(1, 200))
        whole = Slicing(terms, tuple(set(terms[0])), sizes, ((0, 1), (2, 3), (5, 4), (6, 7)))
        slicing = cut_to_fit(whole, limit, 1)
        assert slicing.largest() <= limit
        assert [number for batch in slicing.batches() for number in batch] == list(range(slicing.count))
    product = Slicing(((0, 1), (1, 2)), (0, 2), (1024,) * 3, ((0, 1),))
    assert cut_to_fit(product, 2**18, 1).count == 4


def test_the_callers_path_is_followed():
    huge, tiny = np.full((4, 4), 1e200), np.full((4, 4), 1e-200)
    first, second = (
        tb.einsum("ab,bc,cd->ad", huge, huge, tiny, optimize=path, memory_limit=32)
        for path in ([(0, 1), (0, 1)], [(1, 2), (0, 1)])
    )
    assert np.isinf(first).all()
    np.testing.assert_allclose(second, 16e200)


REFUSED = {
    "less than an element": (7, ValueError, "one element takes 8 bytes"),
    "too many slices": (8, ValueError, r"would take \d+ slices"),
    "negative": (-1, ValueError, "positive"),
    "nan": (float("nan"), ValueError, "positive"),
    "text": ("1GB", TypeError, "number of bytes"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_limit_that_cannot_be_met_is_an_error(case):
    limit, error, message = REFUSED[case]
    with pytest.raises(error, match=message):
        tb.einsum("a,b,c,d->abcd", *[np.ones(1000)] * 4, memory_limit=limit)


def test_sizes_that_differ_are_named_as_without_a_limit():
    with pytest.raises(tb.ShapeError, match="b"):
        tb.einsum("ab,bc", np.ones((2, 3)), np.ones((4, 2)), memory_limit=8)


def test_without_cotengra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cotengra", None)
    assert tb.einsum("a,b->ab", np.ones(7), np.ones(11), memory_limit=1000).sum() == 77
    with pytest.raises(tb.UnsupportedError, match=r'pip install "\.\[dask\]"'):
        tb.einsum("a,b->ab", np.ones(7), np.ones(11), memory_limit=100)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_only_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(batches, "_SECONDS_BETWEEN_REPORTS", 0)
    monkeypatch.setattr(sys, "stderr", stream)
    tb.einsum("a,b->ab", np.ones(4), np.ones(4), memory_limit=32)
    assert "4 of 4 slices" in stream.getvalue() if is_terminal else not stream.getvalue()


def test_the_bits_do_not_depend_on_what_the_process_ran_before():
    (x,), results = operands_for("ab", {"a": 50_000, "b": 17}), set()
    for earlier in ([], [np.ones((20, 50_000))]):  # Long rows have the kernel built to add along them.
        with tb.Context():
            results.add([tb.einsum("ab->a", y, memory_limit=2**20) for y in (*earlier, x)][-1].tobytes())
    assert len(results) == 1
