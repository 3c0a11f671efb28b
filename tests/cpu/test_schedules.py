"""Whatever schedule the first sizes chose, a kernel is right at all other sizes and builds nothing for them."""

import itertools

import numpy as np
import pytest

from cpu.arrays import DTYPES, fenced, random
from sketch import Sketch
from tensorbackend.kernels.form import Let, walk
from tensorbackend_numpy.codegen.stash import stash

# Each takes two extents, and gives a sketch, its output and what that should hold. All the arithmetic is exact.


def broadcast(n, m):
    x, row, column, out = random((n, m)), random((m,), seed=1), random((n,), seed=2), fenced((n, m), float)
    s = Sketch("ij", i=n, j=m)
    s.store(out, "ij", s.load(x, "ij") * s.load(row, "j") + s.load(column, "i") * s.load(np.array(2.0), ""))
    return s, out, x * row + 2 * column[:, None]


def strided(n, m):
    x, out = random((2 * n, 3 * m), "float32")[::-2, ::3], fenced((n, 2 * m), "float32")[:, 1::2]
    s = Sketch("ij", i=n, j=m)
    s.store(out, "ij", s.load(x, "ij") + (s.index("j") - s.index("i") * s.param(3)).cast("float32"))
    return s, out, x + np.arange(m) - 3 * np.arange(n)[:, None]


def transposed_in_place(n, m):
    x, y = random((n, m)), random((m, n), seed=1).T
    s = Sketch("ij", i=n, j=m)
    s.store(x, "ij", s.load(x, "ij") + s.load(y, "ij"))
    return s, x, x + y


def row_sums(n, m):
    x, out = random((n, m)), fenced((n,), float)
    s = Sketch("i", i=n, j=m)
    with s.loop("j"):
        total = s.reduce("sum", s.load(x, "ij") + 1.0)
    s.store(out, "i", total)
    return s, out, (x + 1).sum(1)


def column_ranges(n, m):
    x, out = random((n, m), "float32"), fenced((m,), "float32")
    s = Sketch("j", i=n, j=m)
    with s.loop("i"):
        value = s.load(x, "ij") - 20.0
        most, total = s.reduce("max", value), s.reduce("sum", value + 20.0)
    s.store(out, "j", total - most)
    return s, out, x.sum(0) - (x - 20).max(0)


def centred(rows, loop, n, m):
    """Three loops, each of which needs the one before."""
    x, out, axis = random((n, m)), fenced((n, m), float), "ij".index(loop)
    s = Sketch(rows, i=n, j=m)
    with s.loop(loop):
        least = s.reduce("min", s.load(x, "ij"))
    with s.loop(loop):
        total = s.reduce("sum", s.load(x, "ij") - least)
    with s.loop(loop):
        s.store(out, "ij", s.load(x, "ij") + total)
    return s, out, x + (x - x.min(axis, keepdims=True)).sum(axis, keepdims=True)


def centred_rows(n, m):
    return centred("i", "j", n, m)


def centred_columns(n, m):
    return centred("j", "i", n, m)


def whole_sum(n, m):
    x, out = random((n, m + 1), "int32")[:, 1:], fenced((), "int64")
    s = Sketch("", i=n, j=m)
    with s.loop("ij"):
        total = s.reduce("sum", s.load(x, "ij").cast("int64") + 1)
    s.store(out, "", total * 2)
    return s, out, 2 * (x + 1).sum()


def pair_forces(n, m):
    """A loop inside a loop, with a second axis of the same extent as a row."""
    n, m = min(n, 150 if m < 9 else 20), min(m, 40)
    r, out = random((n, m)), fenced((n, m), float)
    s = Sketch("ic", i=n, c=m, j=n, k=m)
    with s.loop("j"):
        with s.loop("k"):
            d = s.load(r, "ik") - s.load(r, "jk")
            square, most = s.reduce("sum", d * d), s.reduce("max", d)
        total = s.reduce("sum", (square + most) * (s.load(r, "ic") - s.load(r, "jc")))
    s.store(out, "ic", total)
    d = r[:, None] - r
    return s, out, (((d * d).sum(-1) + d.max(-1))[..., None] * d).sum(1)


CASES = [
    *(broadcast, strided, transposed_in_place, row_sums, column_ranges),
    *(centred_rows, centred_columns, whole_sum, pair_forces),
]
FIRST_SIZES = [(5, 7), (30_000, 3), (3, 30_000)]
LATER_SIZES = [(2, 2), (9, 3), (3, 17), (37, 65), (701, 301), (20_011, 3), (9_001, 19), (2, 70_001), (67, 2_051)]


@pytest.mark.parametrize("first", FIRST_SIZES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_kernel_serves_every_size(engine, case, first, empty_cache):
    sketch, out, expected = case(*first)
    builds, launch = [], sketch.launch()
    engine.prepare([launch], lambda: builds.append(first))(*sketch.arrays)
    np.testing.assert_array_equal(out, expected)
    for size in LATER_SIZES:
        sketch, out, expected = case(*size)
        assert sketch.launch().kernel == launch.kernel
        engine.prepare([sketch.launch()], lambda size=size: builds.append(size))(*sketch.arrays)
        np.testing.assert_array_equal(out, expected, err_msg=str(size))
    assert builds in ([first], [first, first])


def test_a_much_used_run_gets_a_kernel_for_its_sizes(engine, empty_cache):
    small = pair_forces(2, 2)[0].launch()
    engine.prepare([small], lambda: None)
    sketch, out, expected = pair_forces(150, 3)
    builds = []
    run = engine.prepare([sketch.launch()], lambda: builds.append(call))
    for call in range(2000):  # noqa: B007
        out[:] = 0
        run(*sketch.arrays)
        np.testing.assert_array_equal(out, expected)
        if builds:
            break
    assert len(builds) == 1 and builds[0] >= 9


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("reads_again", [False, True])
def test_a_value_is_kept_between_loops_only_where_that_is_safe(engine, in_place, reads_again):
    for shape in [(20_000, 3), (37, 45), (2, 90_001)]:
        x = random(shape)
        out = x if in_place else fenced(shape, float)
        expected = np.exp(x) / np.exp(x).sum(1, keepdims=True) + x * reads_again
        s = Sketch("i", i=shape[0], j=shape[1])
        with s.loop("j"):
            total = s.reduce("sum", s.load(x, "ij").call("exp"))
        with s.loop("j"):
            share = s.load(x, "ij").call("exp") / total
            s.store(out.view(), "ij", share + s.load(x, "ij") if reads_again else share)
        s.run(engine)
        np.testing.assert_allclose(out, expected, rtol=1e-14, atol=1e-15)
    statements = walk(stash(s.launch().kernel).body)
    assert sum(isinstance(each, Let) and each.op == "exp" for each in statements) == 1 + reads_again


def permuted(x):
    letters = "abcdefghijklmnopqrstuvwxyz"[: x.ndim]
    out = fenced(x.shape, x.dtype)
    sketch = Sketch(letters, **dict(zip(letters, x.shape, strict=True)))
    sketch.store(out, letters, sketch.load(x, letters))
    return sketch, out


@pytest.mark.parametrize("dtype", ["bool", "uint16", "float32", "float64", "complex64", "complex128"])
def test_permutations_of_any_rank(engine, dtype):
    rng = np.random.default_rng(0)
    shapes = [(2,) * 15, (3,) * 9, (5, 2, 7, 3, 2, 9, 4), (301, 515), (3, 5000), (5000, 3), (33, 2, 700), (2, 1, 3)]
    for shape in shapes:
        x = random(shape, dtype).transpose(np.roll(rng.permutation(len(shape)), 1) if len(shape) > 2 else (1, 0))
        sketch, out = permuted(x)
        sketch.run(engine)
        np.testing.assert_array_equal(out, x, err_msg=str(shape))


@pytest.mark.parametrize("shape", [(1024, 1024), (3 << 20,), ((3 << 20) + 1,)], ids=str)
def test_large_results_bypass_the_cache_intact(engine, shape):
    x = np.arange(np.prod(shape), dtype=float).reshape(shape).T
    sketch, out = permuted(x)
    sketch.run(engine)
    np.testing.assert_array_equal(out, x)


def test_a_reduction_keeps_many_rows_apart(engine):
    x, out = random((3, 4, 2, 50, 5, 3, 6)), fenced((6, 3, 5, 2, 4, 3), float)
    sketch = Sketch("gfecba", **dict(zip("abcdefg", x.shape, strict=True)))
    with sketch.loop("d"):
        total = sketch.reduce("sum", sketch.load(x, "abcdefg"))
    sketch.store(out, "gfecba", total)
    sketch.run(engine)
    np.testing.assert_array_equal(out, x.sum(3).T)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_masked_lanes_touch_nothing(engine, dtype):
    """Reads that would be far outside the table, or just past its end, and writes that would be past the result's."""
    table, n = random((21,), dtype), 45
    indices = np.where(np.arange(n) % 3 == 0, 1 << 50, np.arange(n) % 21)
    gathered, padded, cropped = fenced((n,), dtype), fenced((n,), dtype), fenced((21,), dtype)
    s = Sketch("i", i=n)
    index, inside = s.load(indices, "i"), s.index("i") < s.param(21)
    element = s.load(table, "", offset=index, mask=index < 21)
    s.store(gathered, "i", element)
    s.store(padded, "i", s.load(table, "i", mask=inside))
    s.store(cropped, "i", element, mask=inside)
    s.run(engine)
    np.testing.assert_array_equal(gathered, np.where(indices < 21, table[indices % 21], table.dtype.type(0)))
    np.testing.assert_array_equal(padded, np.pad(table, (0, n - 21)))
    np.testing.assert_array_equal(cropped, gathered[:21])


SCATTERS = {None: None, "sum": np.add, "max": np.maximum}


@pytest.mark.parametrize(("combine", "width"), list(itertools.product(SCATTERS, [0, 19])))
def test_scatters_visit_points_in_order(engine, combine, width):
    n, tail, letters = 20_000, (width,) if width else (), "ij" if width else "i"
    rows = np.random.default_rng(0).integers(0, 7, n)
    values, out = np.random.default_rng(1).standard_normal((n, *tail)), random((7, *tail))
    expected = out.copy()
    if combine is None:
        expected[rows] = values
    else:
        SCATTERS[combine].at(expected, rows, values)
    s = Sketch(letters, **dict(zip(letters, values.shape, strict=True)))
    s.store(out, letters[1:], s.load(values, letters), offset=s.load(rows, "i") * (width or 1), combine=combine)
    s.run(engine)
    np.testing.assert_array_equal(out, expected)
