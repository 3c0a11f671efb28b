"""What NumPy rejects, we reject alike. What we cannot follow, we refuse."""

import numpy as np
import pytest

import tensorbackend as tb
from numpy_api import judge

MISTAKES = judge.rows("""
    a.sum(2)
    a.sum([0, 1])
    np.sum(a, 0, out=v)
    np.max(empty, 0)
    np.max(a, where=mask)
    np.sum(a, where=ints)
    v[v > 9].min()
    np.nanargmax(v * np.nan)
    np.var(a, ddof=1, correction=1)
    np.add(a, b, out=ints)
    np.add(a, b, dtype=int)
    np.add(a, ints, casting="no")
    np.add(a, b, out=w)
    np.add(a, b, out=scalar)
    np.subtract.reduce(a, None)
    np.sin.reduce(a)
    np.add.accumulate(a, None)
    np.add.reduceat(v, [0, -1])
    np.add.at(v, i + 4, 1)
    np.average(a, weights=w)
    np.average(v, weights=v * 0)
    np.cov(t)
    np.cov(a, aweights=-w)
    np.quantile(a, x + 1)
    np.quantile(z, 0.5)
    np.percentile(a, 5, method="mean")
    np.bincount(i - 1)
    np.bincount(v)
    np.histogram(holes)
    np.histogram(v, [2, 1])
    np.histogram(v, 2.5)
    np.zeros(-n)
    np.zeros(x)
    np.array([v, w])
    np.array(a, int, copy=False)
    np.asarray_chkfinite(holes)
    a.astype(int, casting="safe")
    np.linspace(0, 1, -n)
    np.arange(0, n, 0)
    np.diag(t)
    np.diagonal(v)
    np.diagonal(a)[0] = 1; a
    np.fill_diagonal(t, 0)
    a.reshape(5, -1)
    a.ravel("X")
    t.transpose(0, 1)
    np.squeeze(a, 0)
    np.split(a, 4)
    np.vsplit(v, 2)
    np.concatenate([a, q])
    np.concatenate([a, b], dtype=int)
    np.concatenate([x, x])
    np.stack([v, w])
    np.vstack(row for row in a)
    np.block([[a], b])
    np.insert(v, n + 1, 0)
    np.insert(empty, -1, 0, 0)
    np.delete(v, n)
    r = f * 2; r.shape = -1; r
    np.repeat(v, i - 1)
    np.pad(a, -k)
    np.pad(a, x)
    np.pad(empty, 1, "edge")
    np.pad(a, 1, "edge", constant_values=1)
    np.lib.stride_tricks.sliding_window_view(v, n + 1)
    a[:, :3].view(complex)
    np.take(v, i + 3)
    np.take(v, u)
    np.put(v, n, 0)
    np.putmask(ints, mask, a)
    np.copyto(ints, a)
    np.choose(i, [v, u])
    np.select([a], [b])
    np.unravel_index(i, (3,))
    np.ravel_multi_index((i, i), (3, 9))
    np.partition(v, n)
    np.digitize(a, v)
    np.dot(a, b)
    np.dot(a, w, out=i)
    np.cross(a, b)
    np.clip(a, 0)
    np.gradient(v[:1])
    np.interp(x, v, w)
    np.convolve(a, v)
    a.is_integer()
""")

REFUSED = judge.rows("""
    np.histogram(v, "auto")
    np.pad(v, 2, "reflect", reflect_type="odd")
    np.quantile(v, 0.5, method="inverted_cdf", weights=abs(u))
    np.add.at(ints, i, x)
    np.power.at(v, i, 2)
    np.subtract.reduce(long)
    np.subtract.reduce(a, where=mask, initial=10)
    np.matmul(q, q, axes=[(1, 0), (0, 1), (0, 1)])
    a.astype(">f8")
    a.view(np.int64)
    np.mean(a, 0, out=i[:4])
    np.shares_memory(a[::2], a[1::2])
    a.flags.writeable = False; a
    r = v.copy(); r.resize(2); r
    np.r_["0,2", v, u]
    a.base
    np.broadcast_arrays(a, w)[1][0, 0] = 1; w
    a.shape = -1; a
    np.interp(x, v, u)
""")


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_raises_what_numpy_raises(line):
    judge.check_error(line)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("line", REFUSED)
def test_what_cannot_be_followed_is_refused(line):
    function, names = judge.function_of(line)
    function(*judge.operands(names, judge.SIZES[0]))
    with pytest.raises(tb.UnsupportedError):
        tb.jit(function, strict=True)(*judge.operands(names, judge.SIZES[0]))


def test_piecewise_calls_no_function_for_an_empty_piece():
    sizes = []

    def largest(v):
        sizes.append(v.size)
        return v.max()

    for piece in largest, lambda v: v.max():
        jitted = tb.jit(lambda x, piece: np.piecewise(x, [x > 1], [piece, 0]), strict=True)
        assert [jitted(np.array(x), piece).tolist() for x in ([2.0, 3.0], [0.0, 1.0])] == [[3, 3], [0, 0]]
    assert sizes == [2]


def test_a_negative_exponent_raises_only_where_it_is_used():
    power = tb.jit(lambda k, mask: np.power(k, k, where=mask, out=np.full(2, 7)), strict=True)
    assert power(np.array([-1, 2]), np.array([False, True])).tolist() == [7, 4]
    with pytest.raises(ValueError, match="negative integer powers"):
        power(np.array([-1, 2]), np.array([True, True]))


def test_an_optimised_einsum_sums_bools_as_numpy_does():
    def chain(mask, x):
        return np.einsum(b"i->i", np.einsum("ij,jk,kl->il", mask, mask, x, optimize=["einsum_path", (0, 1), (0, 1)])[0])

    assert tb.jit(chain)(np.ones((2, 2), bool), np.ones((2, 2))).tolist() == [2, 2]
