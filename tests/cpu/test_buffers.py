"""The buffer pool, and views."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

FLOAT = np.dtype(float)
SHAPE = (300, 200)

HOLDERS = {
    "itself": lambda x: x,
    "a view of a view": lambda x: x.T[1:][::2],
    "a memoryview": memoryview,
    "DLPack": np.from_dlpack,
    "an iterator": lambda x: x.flat,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_is_reused_only_when_its_last_view_is_gone(engine, holder):
    first = engine.allocate(SHAPE, FLOAT)
    assert type(first) is np.ndarray and first.flags.c_contiguous and first.flags.writeable
    address, held = first.ctypes.data, HOLDERS[holder](first)
    del first
    second = engine.allocate(SHAPE, FLOAT)
    assert second.ctypes.data != address
    del held
    assert engine.allocate(SHAPE[::-1], np.dtype("int64")).ctypes.data == address


def test_threads_never_get_the_same_memory(engine):
    def fill(value):
        for _ in range(300):
            array = engine.allocate(SHAPE, FLOAT)
            array[...] = value
            assert (array == value).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(4)))


def test_ever_new_sizes_hold_little_more_than_the_largest(engine):
    tracemalloc.start()
    try:
        for length in range(20_000, 4_000_000, 9_973):
            engine.allocate((length,), FLOAT)
        assert 32e6 < tracemalloc.get_traced_memory()[1] < 1.3 * 32e6
        engine.clear()
        assert tracemalloc.get_traced_memory()[0] < 1e6
    finally:
        tracemalloc.stop()


def test_a_growing_array_seldom_moves(engine):
    addresses = [engine.allocate((length,), FLOAT).ctypes.data for length in range(20_000, 200_000, 500)]
    assert np.count_nonzero(np.diff(addresses)) < 10


def test_running_out_of_memory_leaves_results_intact(engine):
    kept = engine.allocate(SHAPE, FLOAT)
    kept[...] = 1
    with pytest.raises(MemoryError):
        engine.allocate((1 << 56,), FLOAT)
    engine.allocate(SHAPE, FLOAT)[...] = 2
    assert (kept == 1).all()


VIEWS = {
    "of a contiguous array": (lambda x: x, 8, (2, 3), (8, 32), [[1, 5, 9], [2, 6, 10]]),
    "of a strided array": (lambda x: x[2::2], 16, (2,), (32,), [4, 8]),
    "of a reversed array": (lambda x: x[::-1], -16, (2,), (-8,), [9, 8]),
    "of a broadcast": (lambda x: np.broadcast_to(x, (2, 12)), 8, (2,), (0,), [1, 1]),
}


@pytest.mark.parametrize("case", VIEWS)
def test_a_view_shares_memory_and_writability(engine, case):
    make, offset, shape, strides, expected = VIEWS[case]
    array = make(np.arange(12.0))
    view = engine.view(array, FLOAT, offset, shape, strides)
    assert np.shares_memory(view, array) and view.flags.writeable == array.flags.writeable
    del array
    np.testing.assert_array_equal(view, expected)
