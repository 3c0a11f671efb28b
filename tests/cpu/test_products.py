"""Matrix products, by every route, against `np.matmul`."""

import ctypes
import itertools
import time
from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import exhaustive
from cpu.arrays import fenced, random
from processors import RUNNABLE
from tensorbackend.kernels.launch import Product, Window
from tensorbackend_numpy.engine import NumpyEngine
from tensorbackend_numpy.native.c_runtime import function_address
from tensorbackend_numpy.native.driver import driver
from tensorbackend_numpy.native.table import address_of
from tensorbackend_numpy.products import blas, steps

# The batch, then m, n and k.
SIZES = [
    *(((), m, n, k) for m, n, k in itertools.product([1, 5], [1, 7, 31], [1, 6])),
    ((), 150, 130, 300),
    ((), 3001, 3, 5),
    ((), 2, 3001, 9),
    ((), 1, 700, 300),
    ((), 700, 1, 300),
    ((), 1, 1, 90_001),
    ((), 9, 11, 9_001),
    ((), 19, 21, 2_413),
    ((), 70, 133, 17),
    ((), 6, 45, 512),
    *(((), 6, n, 9) for n in range(2, 42, 3)),
    ((2001,), 2, 3, 2),
    ((3, 2), 5, 9, 400),
    ((3,), 4, 1, 30_001),
]


def multiplied(engine, left, right):
    *batch, m, k = left.shape
    out = fenced((*batch, m, right.shape[-1]), left.dtype)
    windows = [Window(index, 0, x.strides) for index, x in enumerate([left, right, out])]
    product = Product(left.dtype.name, tuple(batch), m, right.shape[-1], k, *windows)
    engine.prepare([product], lambda: None)(left, right, out)
    return out


def matrices(batch, rows, columns, dtype, layout):
    if layout == "transposed":
        return random((*batch, columns, rows), dtype).mT
    if layout == "padded and shared":
        return np.broadcast_to(random((rows, columns + 3), dtype, 1)[:, 3:], (*batch, rows, columns))
    return random((*batch, rows, columns), dtype, 2)


# BLAS multiplies complex numbers, whatever the width of our vectors.
@pytest.mark.parametrize(
    ("engine", "dtype"),
    [
        exhaustive.case(width, dtype, is_repeat=dtype.startswith("complex") and width != "32 bytes")
        for width in RUNNABLE
        for dtype in ("float32", "float64", "complex64", "complex128")
    ],
    indirect=["engine"],
)
@pytest.mark.parametrize(
    "layouts", list(itertools.product(["plain", "transposed", "padded and shared"], repeat=2))[1:], ids=str
)
def test_products_agree_with_numpy(engine, dtype, layouts):
    for batch, m, n, k in SIZES:
        left, right = matrices(batch, m, k, dtype, layouts[0]), matrices(batch, k, n, dtype, layouts[1])
        np.testing.assert_array_equal(multiplied(engine, left, right), left @ right, err_msg=str((batch, m, n, k)))


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("layout", ["plain", "transposed", "padded and shared"])
def test_a_matrix_times_its_own_transpose(engine, dtype, layout):
    for batch, n, k in ((), 50, 600), ((), 131, 100), ((), 401, 70), ((), 49, 5_001), ((3,), 101, 99):
        a, out = matrices(batch, n, k, dtype, layout), fenced((*batch, n, n), dtype)
        windows = Window(0, 0, a.strides), Window(0, 0, a.mT.strides), Window(1, 0, out.strides)
        engine.prepare([Product(dtype, batch, n, n, k, *windows)], lambda: None)(a, out)
        np.testing.assert_array_equal(out, a @ a.mT, err_msg=str((batch, n, k)))


@pytest.mark.parametrize(("m", "n", "k"), [(3, 5, 4), (1, 300, 300), (300, 1, 300), (120, 130, 300), (3, 3, 40_000)])
@np.errstate(invalid="ignore")
def test_zero_times_infinity_is_nan(engine, m, n, k):
    left, right = np.zeros((m, k)), np.zeros((k, n))
    left[0, 1], right[2, -1] = np.inf, np.nan
    np.testing.assert_array_equal(multiplied(engine, left, right), np.einsum("ik,kj", left, right))


def test_bits_do_not_depend_on_threads():
    left, right = np.random.default_rng(0).standard_normal((2, 301, 301))
    assert len({multiplied(NumpyEngine(threads), left, right).tobytes() for threads in (1, 2, 3)}) == 1


def test_threads_that_race_to_hold_blas_give_its_threads_back():
    """They let go of the GIL for each step, as if Python had none."""
    hold, release = (
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function_address(function))
        for function in (driver().hold_blas, driver().release_blas)
    )
    counts = [4]

    # In Python, so that other threads get their turn in the middle of a change.
    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def set_count(number):
        time.sleep(1e-5)
        counts.append(number)

    count = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: counts[-1])
    state = array("q", [function_address(count), function_address(set_count), 0, 0, 0])

    def counts_while_held(_):
        seen = set()
        for _ in range(50):
            hold(address_of(state))
            seen.add(counts[-1])
            release(address_of(state))
        return seen

    with ThreadPoolExecutor(4) as pool:
        assert set.union(*pool.map(counts_while_held, range(4))) == {1}
    assert counts[-1] == 4


def test_blas_gets_its_threads_back(engine):
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threadpoolctl.threadpool_info()
        multiplied(engine, np.ones((300, 300)), np.ones((300, 300)))
        assert threadpoolctl.threadpool_info() == before


def test_scipys_blas_serves_where_numpys_cannot_be_reached(engine, monkeypatch):
    monkeypatch.setattr(steps, "blas", blas.scipy_blas)
    for batch, m, n, k in SIZES:
        left, right = matrices(batch, m, k, "complex128", "transposed"), matrices(batch, k, n, "complex128", "plain")
        np.testing.assert_array_equal(multiplied(engine, left, right), left @ right)
