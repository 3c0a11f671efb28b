"""Snapshots and contexts."""

import asyncio
import pickle
import threading

import numpy as np
import pytest

import tensorbackend as tb
from tensorbackend.program.dtypes import NAMES
from tensorbackend.runtime.context import current_context


def any_bits(dtype, shape):
    raw = np.random.default_rng(0).integers(
        0, 2 if dtype == "bool" else 256, (*shape, np.dtype(dtype).itemsize), "uint8"
    )
    return raw.view(dtype).reshape(shape)


@pytest.mark.parametrize("shape", [(), (0, 3), (40, 3, 9)])
@pytest.mark.parametrize("dtype", NAMES)
def test_a_round_trip_keeps_every_bit_and_shares_nothing(dtype, shape):
    x = any_bits(dtype, shape)
    snapshot = tb.LogicalTensor.from_array(x)
    back = tb.Context().reconstruct(pickle.loads(pickle.dumps(snapshot)))
    assert (back.dtype, back.shape, back.tobytes(), back.flags.writeable) == (x.dtype, x.shape, x.tobytes(), True)
    assert not np.shares_memory(snapshot.data, x) and not np.shares_memory(snapshot.data, back)
    assert snapshot == tb.LogicalTensor.from_array(x.byteswap().view(x.dtype.newbyteorder()))


def test_data_are_column_major_and_cannot_be_changed():
    snapshot = tb.LogicalTensor((2, 3), np.arange(6))
    assert tb.Context().reconstruct(snapshot).tolist() == [[0, 2, 4], [1, 3, 5]]
    with pytest.raises(ValueError):
        snapshot.data.flags.writeable = True
    with pytest.raises(AttributeError):
        snapshot.shape = (6,)


@pytest.mark.parametrize(
    ("shape", "data", "error", "text"),
    [
        ((2**40, 2**40), [1.0], tb.ShapeOverflowError, str(2**80)),
        ((2**62, 0, 4), [], tb.ShapeOverflowError, str(2**62)),
        ((2, 3), np.ones(5), tb.ElementCountError, "6 elements, but got 5"),
        ((-1,), [1.0], tb.ShapeError, "negative"),
        ((2, 2), np.ones((2, 2)), tb.ShapeError, "flat"),
        ((1,), ["text"], tb.UnsupportedError, "dtype"),
    ],
)
def test_a_bad_snapshot_gets_its_own_error(shape, data, error, text):
    with pytest.raises(error, match=text):
        tb.LogicalTensor(shape, data)


def test_a_context_is_current_for_its_thread_or_task_alone():
    seen = []

    async def task():
        with tb.Context(threads=1) as own:
            await asyncio.sleep(0)
            return current_context() is own

    async def both():
        return await asyncio.gather(task(), task())

    with tb.Context(threads=1) as context:
        thread = threading.Thread(target=lambda: seen.append(current_context()))
        thread.start()
        thread.join()
        assert current_context() is context is not seen[0]
    assert current_context() is seen[0]
    assert asyncio.run(both()) == [True, True]


def test_a_backend_is_chosen_by_name_or_environment(monkeypatch):
    assert "numpy" in tb.available_backends()
    with pytest.raises(tb.BackendUnavailableError, match="Installed: numpy"):
        tb.jit(np.sin, backend="abacus")(np.ones(2))
    monkeypatch.setenv("TENSORBACKEND_BACKEND", "abacus")
    with pytest.raises(tb.BackendUnavailableError):
        tb.array_api.zeros(2)
    assert tb.jit(np.negative)(np.ones(1)).tolist() == [-1]
