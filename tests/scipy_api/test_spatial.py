"""The distances of `scipy.spatial.distance`."""

import re

import numpy as np
import pytest
from scipy.spatial import distance

import tensorbackend as tb
from agreement import real
from numpy_api import judge
from scipy_api.one_liners import check_left_to_scipy, check_slope, check_traced


def rows(table):
    return judge.rows(table.replace("ds.", "scipy.spatial.distance."))


WEIGHTED = ("euclidean", "sqeuclidean", "cityblock", "chebyshev", "minkowski", "braycurtis", "canberra", "hamming")
OTHERS = ("cosine", "correlation", "seuclidean", "mahalanobis")
BY_METRIC = [
    *[f"ds.cdist(a, b[1:], {name!r}), ds.pdist(a, {name!r}, w=w), ds.{name}(a[0], b[0], w=w)" for name in WEIGHTED],
    *[f"ds.cdist(a, b[1:], {name!r}), ds.pdist(np.r_[a, b], {name!r})" for name in OTHERS],
    "ds.cdist(a, b, 'minkowski', p=1.5, w=w), ds.pdist(a, 'mi', p=np.inf), ds.cdist(a, a, 'minkowski', p=3)",
    "ds.pdist(a, 'se', V=w), ds.cdist(a, b, 'mahalanobis', VI=np.diag(w) + 0.1), ds.cdist(a, a)",
    "ds.cosine(v, u), ds.correlation(v, u), ds.seuclidean(a[0], b[0], w), ds.mahalanobis(a[0], b[0], np.diag(w))",
    "ds.squareform(ds.pdist(a)), ds.squareform(v[:6]), ds.squareform(q, checks=False)",
]
SMOOTH = rows("\n".join(BY_METRIC))
LINES = rows("""
    ds.cdist(single, ints), ds.pdist(octets, "CityBlock"), ds.cdist(f, holes), ds.pdist(a[:1]), ds.pdist(single, "sqe")
    ds.pdist(mask, "jaccard"), ds.cdist(mask, mask & False, "jaccard", w=w), ds.pdist(ints, "hamming")
    ds.cdist(a, b, out=q), ds.cdist(a * mask, b * mask, "canberra"), ds.cdist(holes, a, "cosine")
    ds.squareform(ds.cdist(a, a)), ds.squareform(ints[:4, :4], checks=False)
    ds.squareform(i[:3], "tomatrix"), ds.squareform(v[:0]), ds.squareform(0 * a[:1, :1])
""")
LEFT_TO_SCIPY = rows("""
    ds.cdist(a, q)
    ds.pdist(v)
    ds.pdist(a, "nearest")
    ds.pdist(a, w=-w)
    ds.pdist(a, p=3)
    ds.pdist(a, "cosine", w=w)
    ds.pdist(mask, "dice")
    ds.pdist(ints, "jaccard")
    ds.pdist(holes, "chebyshev")
    ds.pdist(a[:3], "mahalanobis")
    ds.cdist(a, b, lambda p, r: p @ r)
    ds.squareform(q)
    ds.squareform(w)
""")


@pytest.mark.parametrize("line", SMOOTH + LINES)
def test_a_line_gives_what_scipy_gives(line):
    check_traced(line)


@pytest.mark.parametrize("line", LEFT_TO_SCIPY)
def test_the_rest_is_as_in_scipy(line):
    check_left_to_scipy(line)


@pytest.mark.parametrize("line", SMOOTH)
def test_the_gradient_gives_the_slope(line):
    check_slope(line)


def test_one_trace_unfolds_a_vector_of_any_length():
    compiled = tb.jit(lambda x: distance.squareform(x), strict=True)
    for length in (3, 10, 4950):
        np.testing.assert_array_equal(compiled(real(length)), distance.squareform(real(length)))
    assert compiled.stats().traces == 1


@pytest.mark.parametrize("wrap", [lambda f: f, tb.grad], ids=["value", "gradient"])
@pytest.mark.parametrize("measure", [distance.pdist, lambda x: distance.cdist(x, 2 * x)], ids=["pdist", "cdist"])
def test_no_array_of_differences_is_stored(measure, wrap):
    program = tb.trace(wrap(lambda x: np.sum(np.sin(measure(x)))), tb.Spec("float64", ("n", "d")))
    shapes = set(re.findall(r"allocate \S+ \w+\[(.*)\]", tb.compile(program).describe("numpy")))
    assert {shape for shape in shapes if "d" in shape} <= {"n, d"}


def test_many_points_are_paired_without_a_square(monkeypatch):
    monkeypatch.setattr("tensorbackend.scipy_api.spatial._MOST_IN_A_SQUARE", 2)
    check_traced(line := "scipy.spatial.distance.pdist(a), scipy.spatial.distance.pdist(a, 'cosine')")
    check_slope(line)
