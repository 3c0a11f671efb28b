"""Each strategy's CUDA text, run on the stand-in through the real engine, at sizes that reach each of its paths."""

from math import fsum, prod

import numpy as np
import pytest

from cupy_stand_in.mirror import wrap
from sketch import Sketch
from tensorbackend.kernels.launch import Product, Window
from tensorbackend_cupy.kernels import sizes, strategy_for


def sample(shape, dtype="float64", seed=0):
    rng = np.random.default_rng(seed)
    parts = 8 * rng.standard_normal((2, *np.atleast_1d(shape)))
    if np.dtype(dtype).kind in "iub":
        return parts[0].astype(np.int64).astype(dtype)
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def shifted(array, scalars):
    """A copy that starts so many scalars past a 16-byte boundary."""
    start = scalars * array.real.itemsize
    memory = np.empty(array.nbytes + 16 + start, np.uint8)
    start += -memory.ctypes.data % 16
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def axes_of(array):
    return range(array.ndim)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "float32", "int64", "complex64", "complex128"])
def test_a_copy_is_exact_at_every_length_and_alignment(engine, backend, bits, dtype):
    for length in (1, 3, 16, 17, 1031):
        for source_shift, target_shift in [(0, 0), (1, 0), (0, 1), (3, 3)]:
            x = shifted(sample((3, length), dtype), source_shift)
            out = shifted(np.zeros_like(x), target_shift)
            sketch = Sketch.on_device(x.shape, "01")
            sketch.store(wrap(out), "01", sketch.load(wrap(x), "01"))
            sketch.run(engine)
            assert out.tobytes() == x.tobytes()
    assert set(backend.gpu.launches) == {f"flat{bits}"}


def test_broadcasts_reversals_indices_parameters_and_host_numbers(engine, bits):
    x, row, out = sample((5, 14))[::-1, ::-2], sample(7), np.zeros((5, 7))
    sketch = Sketch.on_device(x.shape, "01")
    real, imag = sketch.load(np.array(2 - 3j), "")
    position = (sketch.index(0) * sketch.param(-(2**40)) + sketch.index(1)).cast("float64")
    sketch.store(wrap(out), "01", sketch.load(wrap(x), "01") * real + sketch.load(wrap(row), "1") * imag + position)
    sketch.run(engine)
    np.testing.assert_array_equal(out, x * 2 + row * -3 + (np.arange(5)[:, None] * -(2**40) + np.arange(7)))


def test_elements_far_apart_get_wide_indices(engine, backend):
    step = 2**29 + 64
    x, out = np.zeros(4 * step + 1, np.uint8)[::step], np.zeros(5, np.uint8)
    x[:] = [1, 2, 3, 4, 5]
    sketch = Sketch.on_device((5,), "0")
    sketch.store(wrap(out), "0", sketch.load(wrap(x), "0") * 2)
    sketch.run(engine)
    assert (out.tolist(), list(backend.gpu.launches)) == ([2, 4, 6, 8, 10], ["flat64"])


@pytest.mark.parametrize("wide", [False, True])
def test_division_by_multiplication_is_exact(wide):
    width = 64 if wide else 32
    largest = 2 ** (width - 1) - 1
    for extent in (1, 2, 3, 7, 256, 641, 65_537, largest // 2 + 2, largest):
        _, magic, shift = sizes.divisor_words(extent, wide)
        for n in (0, 1, extent - 1, extent, largest // extent * extent - 1, largest):
            assert ((n * (magic % 2**width) >> width) + n) % 2**width >> shift == n // extent


def test_a_masked_gather_touches_nothing_outside(engine):
    table, index, out = sample(9, "complex64"), np.array([0, 8, 9, -1, 2**62, -(2**63), 4]), np.ones(7, "complex64")
    sketch = Sketch.on_device((7,), "0")
    at = sketch.load(wrap(index), "0")
    sketch.store(wrap(out), "0", sketch.load(wrap(table), "", offset=at, mask=(at >= 0) & (at < 9)))
    sketch.run(engine)
    np.testing.assert_array_equal(out, [table[0], table[8], 0, 0, 0, 0, table[4]])


REDUCTIONS = {
    # Rows, length, and the team that they should get along a row: members and whether it is split.
    "thread": (300, 2, 1, False),
    "part of a warp": (70, 13, 8, False),
    "warp": (9, 61, 32, False),
    "two warps": (5, 101, 64, False),
    "block": (3, 1001, 256, False),
    "many blocks": (2, 9001, 256, True),
    "empty": (3, 0, 1, False),
}


def row_reduction(x, out, combine):
    sketch = Sketch.on_device(x.shape, "0")
    sketch.store(wrap(out), "0", sketch.over("1", lambda: sketch.load(wrap(x), "01"), combine))
    return sketch


@pytest.mark.parametrize("case", REDUCTIONS)
def test_rows_get_the_team_that_suits_them(engine, order, bits, case):
    rows, length, members, is_split = REDUCTIONS[case]
    x, out = sample((rows, length + 1), "int64")[:, 1:], np.ones(rows, np.int64)
    sketch = row_reduction(x, out, "sum")
    sketch.run(engine)
    np.testing.assert_array_equal(out, x.sum(axis=1))
    call = strategy_for(sketch.launch().kernel).schedule(sketch.launch()).calls[0]
    assert (call.structures[0].view(np.int64)[-6], call.grid[1] > 1) == (members, is_split)


@pytest.mark.parametrize("shape", [(2, 5), (3, 2000), (33, 7), (70, 400), (600, 3)])
def test_columns_are_reduced_too(engine, order, shape):
    x, out = np.asfortranarray(sample(shape, "int32")), np.ones(shape[0], np.int32)
    row_reduction(x, out, "sum").run(engine)
    np.testing.assert_array_equal(out, x.sum(axis=1))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float32"])
@pytest.mark.parametrize("combine", ["prod", "max", "min"])
def test_every_combination_wraps_and_spreads_nan_as_numpy_does(engine, dtype, combine):
    x = sample((4, 700), dtype)
    if dtype == "float32":
        x = np.sign(x) if combine == "prod" else x
        x[1, 0] = x[2, 699] = np.nan
    else:
        x |= True
        x[1, 77] = 0
    out = np.zeros(4, dtype)
    if (dtype, combine) == ("bool", "prod"):
        combine = "min"
    row_reduction(x, out, combine).run(engine)
    np.testing.assert_array_equal(out, getattr(np, combine)(x, axis=1).astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("nested", [False, True])
def test_long_sums_do_not_drift(engine, dtype, nested):
    x, out = np.full((1, 60_000), 0.3, dtype), np.zeros((), dtype)
    sketch = Sketch.on_device(x.shape, "")

    def element():
        return sketch.load(wrap(x), "01")

    total = (
        sketch.over("0", lambda: sketch.over("1", element, "sum"), "sum")
        if nested
        else sketch.over("01", element, "sum")
    )
    sketch.store(wrap(out), "", total)
    sketch.run(engine)
    assert abs(float(out) - fsum(x[0].tolist())) <= 2 * np.spacing(out)


def test_sums_keep_infinities_and_start_from_positive_zero(engine):
    x, out = np.ones((4, 9000), np.float32), np.zeros(4, np.float32)
    x[0, 5], x[1, :2], x[2], x[3] = np.inf, (np.inf, -np.inf), -0.0, 3e38
    row_reduction(x, out, "sum").run(engine)
    np.testing.assert_array_equal(out, [np.inf, np.nan, 0, np.inf])
    assert not np.signbit(out[2])


SOFTMAXES = {
    (21, 101): {"held": 1},
    (5, 7): {"teams32": 1},
    (3, 700): {"held": 1},
    (2, 1024): {"held": 1},
    (2, 4101): {"held_by_block": 1},
    (2, 16_385): {"held_by_block": 1},
    (2, 32_769): {"teams32": 1},
    (300, 10): {"short_rows": 1},
    (131, 19): {"short_rows": 1},
    (131, 33): {"teams32": 1},
    (1, 50_001): {"teams32": 4},
}


@pytest.mark.parametrize("shape", SOFTMAXES)
def test_softmax_in_place_is_one_launch_unless_rows_are_few_and_long(engine, backend, order, monkeypatch, shape):
    if shape[0] > 1:  # Teams as they are when there are rows enough to fill the device.
        monkeypatch.setattr("tensorbackend_cupy.kernels.teams._BLOCKS_WANTED", 0)
    x, largest = sample(shape, "float32"), np.zeros(shape[0], np.float32)
    powers, expected_largest = np.exp(x - x.max(axis=1, keepdims=True)), x.max(axis=1)
    sketch, there = Sketch.on_device(shape, "0"), wrap(x)

    def element():
        return sketch.load(there, "01")

    top = sketch.over("1", element, "max")
    sketch.store(wrap(largest), "0", top)
    total = sketch.over("1", lambda: (element() - top).call("exp"), "sum")
    sketch.over("1", lambda: sketch.store(wrap(x), "01", (element() - top).call("exp") / total))
    sketch.run(engine)
    np.testing.assert_allclose(x, powers / powers.sum(axis=1, keepdims=True), rtol=2e-6)
    np.testing.assert_array_equal(largest, expected_largest)
    assert backend.gpu.launches == SOFTMAXES[shape]


@pytest.mark.parametrize(("dtype", "padding"), [("int8", 0), ("complex64", 0), ("float64", 0), ("float64", 1)])
def test_short_rows_pass_through_shared_memory_if_they_lie_end_to_end(engine, backend, order, dtype, padding):
    x, gain = shifted(sample((259, 7 + padding), dtype), 1)[:, :7], sample(7, "int64")
    out, totals = shifted(np.zeros(x.shape, dtype), 3), np.zeros(259, np.int64)
    sketch, there = Sketch.on_device(x.shape, "0"), wrap(x)
    total = sketch.over("1", lambda: sketch.load(wrap(gain), "1") + sketch.index(0), "sum")
    sketch.store(wrap(totals), "0", total)
    sketch.over("1", lambda: sketch.store(wrap(out), "01", sketch.load(there, "01")))
    sketch.run(engine)
    assert (out.tolist(), totals.tolist()) == (x.tolist(), (gain.sum() + 7 * np.arange(259)).tolist())
    assert list(backend.gpu.launches) == ["teams32" if padding else "short_rows"]


def test_a_graph_launches_a_large_block_whole(engine, backend):
    x = sample((1, 8193), "int32")
    sketch, there, expected = Sketch.on_device(x.shape, "0"), wrap(x), x - x.max()
    top = sketch.over("1", lambda: sketch.load(there, "01"), "max")
    sketch.over("1", lambda: sketch.store(there, "01", sketch.load(there, "01") - top))
    engine.graph([([sketch.launch()], sketch.arrays)], lambda: None).launch()
    assert (x.tolist(), backend.gpu.launches) == (expected.tolist(), {"held_by_block": 1})


def test_a_row_may_replace_what_it_loaded(engine, order):
    x, out = sample((3, 500), "int64"), np.arange(3)
    sketch = Sketch.on_device(x.shape, "0")
    total = sketch.over("1", lambda: sketch.load(wrap(x), "01"), "sum")
    sketch.store(wrap(out), "0", total + sketch.load(wrap(out), "0"))
    sketch.run(engine)
    np.testing.assert_array_equal(out, x.sum(axis=1) + np.arange(3))


PERMUTATIONS = {
    "square": ((64, 64), (1, 0), "float32"),
    "ragged": ((45, 71), (1, 0), "uint8"),
    "thin": ((3, 1500), (1, 0), "complex128"),
    "tall": ((1500, 3), (1, 0), "complex64"),
    "rotation": ((17, 5, 40), (2, 0, 1), "float64"),
    "short last axis stays": ((40, 33, 3), (1, 0, 2), "float32"),
    "odd reversal": ((3,) * 8, range(7, -1, -1), "float64"),
    "shuffle": ((2,) * 13, np.random.default_rng(0).permutation(13), "float64"),
    "even axes before odd ones": ((3, 4, 2, 5, 2, 8, 3), (3, 6, 0, 5, 1, 4, 2), "float32"),
    "rank 24": ((2, 1) * 12, np.random.default_rng(1).permutation(24), "int16"),
}


def permuted_copy(x, out):
    sketch = Sketch.on_device(x.shape, axes_of(x))
    sketch.store(wrap(out), axes_of(x), sketch.load(wrap(x), axes_of(x)))
    return sketch


@pytest.mark.parametrize("case", PERMUTATIONS)
def test_permutations_go_through_tiles(engine, backend, order, bits, case):
    shape, axes, dtype = PERMUTATIONS[case]
    x = sample(shape, dtype).transpose(tuple(axes))
    out = np.zeros(x.shape, dtype)
    permuted_copy(x, out).run(engine)
    np.testing.assert_array_equal(out, x)
    assert list(backend.gpu.launches) == [f"tiles{bits}"]


def test_random_permutations_when_blocks_visit_many_tiles(engine, monkeypatch):
    monkeypatch.setattr("tensorbackend_cupy.kernels.tiles._MIN_BLOCKS", 1)
    rng = np.random.default_rng(2)
    for _ in range(40):
        while not 1000 < prod(shape := rng.choice([1, 2, 3, 5, 20, 33, 70], 4)) < 12_000:
            pass
        x = sample(shape, "int32")[:, :: rng.choice([1, -1])].transpose(rng.permutation(4))
        out = np.zeros(x.shape, x.dtype)
        permuted_copy(x, out).run(engine)
        np.testing.assert_array_equal(out, x)


def test_arithmetic_in_place_and_indices_fuse_with_a_transpose(engine, backend, order):
    x, y, out = sample((50, 37)).T, sample((50, 37), "int8").T, sample((37, 50), seed=1)
    expected = np.where(np.arange(37)[:, None] < np.arange(50), out + x * y, out)
    sketch = Sketch.on_device(out.shape, "01")
    value = sketch.load(wrap(out), "01") + sketch.load(wrap(x), "01") * sketch.load(wrap(y), "01").cast("float64")
    sketch.store(wrap(out), "01", value, mask=sketch.index(0) < sketch.index(1))
    sketch.run(engine)
    np.testing.assert_array_equal(out, expected)
    assert list(backend.gpu.launches) == ["tiles32"]


UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


@pytest.mark.parametrize("dtype", ["bool", "int8", "int32", "uint64", "float32", "complex128"])
@pytest.mark.parametrize("combine", [None, *UFUNCS])
def test_a_scatter_is_as_if_in_order(engine, order, monkeypatch, dtype, combine):
    monkeypatch.setattr("tensorbackend_cupy.kernels.scatter._BATCH", 500)
    index = np.random.default_rng(3).geometric(0.1, 300) - 3
    values, out = sample((300, 2), dtype), sample((20, 2), dtype, seed=1)
    if values.dtype.kind in "fc":
        values /= 8
        values[7] = np.nan
    inside, expected = (index >= 0) & (index < 20), out.copy()
    if combine:
        with np.errstate(invalid="ignore"):
            UFUNCS[combine].at(expected, index[inside], values[inside])
    else:
        expected[index[inside]] = values[inside]
    sketch = Sketch.on_device(values.shape, "01")
    at = sketch.load(wrap(index), "0")
    value = sketch.load(wrap(values), "01")
    sketch.store(wrap(out), "1", value, offset=at * 2, mask=(at >= 0) & (at < 20), combine=combine)
    sketch.run(engine)
    # NumPy's complex product may or may not use fused multiply-add.
    np.testing.assert_allclose(out, expected, rtol=1e-13 if (dtype, combine) == ("complex128", "prod") else 0)


PRODUCTS = {
    "plain": lambda a, b: (a[0, 0], b[0, 0]),
    "transposed and sliced": lambda a, b: (a[0, 0, :4, 1:].T, b[0, 0, 1:5, :3].T.copy().T),
    "row by column": lambda a, b: (a[0, 0, :1], b[0, 0, :, 2:3]),
    "column by row": lambda a, b: (a[0, 0, :, 1:2], b[0, 0, :1]),
    "strided vectors": lambda a, b: (a[0, 0, :, 1:2].T, b[0, 0, :5, :1]),
    "batch": lambda a, b: (a, b),
    "broadcast batch": lambda a, b: (np.broadcast_to(a[:, :1], a.shape), np.broadcast_to(b[:1], b.shape)),
}


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("case", PRODUCTS)
def test_products_reach_cublas_without_copies(engine, case, dtype):
    left, right = PRODUCTS[case](sample((2, 3, 5, 6), dtype).round(), sample((2, 3, 6, 4), dtype, seed=1).round())
    expected = left @ right
    out = np.zeros(expected.shape, dtype)
    windows = [Window(number, 0, array.strides) for number, array in enumerate((left, right, out))]
    product = Product(dtype, out.shape[:-2], *out.shape[-2:], left.shape[-1], *windows)
    engine.prepare([product], lambda: None)(*wrap((left, right, out)))
    np.testing.assert_array_equal(out, expected)


def test_a_new_size_builds_nothing(engine):
    builds = []
    for length in (5, 300, 9001):
        sketch = row_reduction(sample((3, length)), np.zeros(3), "sum")
        engine.prepare([sketch.launch()], lambda: builds.append(None))
    assert (len(builds), engine.stats()["compiles"], engine.stats()["kernels"]) == (1, 1, 1)


def test_a_prepared_run_outlives_clear(engine):
    x, out = sample((3, 5), "int64"), np.zeros(3, np.int64)
    sketch = row_reduction(x, out, "sum")
    run = engine.prepare([sketch.launch()], lambda: None)
    engine.clear()
    run(*sketch.arrays)
    assert (out.tolist(), engine.stats()["kernels"]) == (x.sum(axis=1).tolist(), 0)
