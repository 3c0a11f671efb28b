"""Bad arguments raise what NumPy raises, eagerly and under `jit`."""

import array_api_compat.numpy as numpy
import numpy as np
import pytest

import tensorbackend as tb
from array_api.expressions import function_of, operands
from tensorbackend import array_api as xp

ERRORS = {
    ValueError: """
        xp.zeros((2, -v.shape[0]))
        xp.zeros((2**40, 2**40))
        xp.full(v.shape, m)
        xp.eye(-1)
        xp.asarray([1, 2], copy=False)
        xp.asarray(v, dtype=xp.int8, copy=False)
        xp.asarray([[1], [2, 3]])
        xp.ones(3, device="gpu")
        xp.meshgrid(v, indexing="yx")
        xp.arange(0, xp.nan)
        xp.arange(0, xp.inf)
        xp.linspace(0, 1, -v.shape[0])
        xp.broadcast_to(m, v.shape)
        xp.broadcast_shapes(m.shape, (2,))
        xp.broadcast_arrays(x, v)
        xp.concat([])
        xp.concat([m, v])
        xp.concat([m, m.T])
        xp.concat([v[0], v[1]])
        xp.stack([v, v[1:]])
        xp.expand_dims(v, axis=(0, 0))
        xp.moveaxis(x, (0, 1), 2)
        xp.permute_dims(x, (0, 1))
        xp.reshape(m, (7, -1))
        xp.roll(x, (1, 2), axis=(0, 1, 2))
        xp.squeeze(m, axis=0)
        xp.tile(v, (-1,))
        xp.repeat(v, -1)
        xp.repeat(v, i - 1)
        xp.repeat(m, xp.abs(i), axis=0)
        xp.max(m[:0], axis=0)
        xp.min(v[v > 9])
        xp.max(v[:0] > 0)
        xp.argmax(m[:0])
        xp.cumulative_sum(m)
        xp.diff(v, n=-1)
        xp.nonzero(v[0])
        xp.searchsorted(m, v)
        xp.searchsorted(v, v, side="middle")
        xp.searchsorted(v, v, sorter=i + 9)
        xp.take_along_axis(m, i, axis=0)
        xp.matrix_transpose(v)
        m @ m
        v @ 2
        x @ xp.stack([x[0].T] * 2)
        xp.tensordot(m, x, axes=1)
        xp.vecdot(m, v[:1])
        xp.result_type()
    """,
    np.exceptions.AxisError: """
        xp.sum(m, axis=2)
        xp.mean(v[0], axis=0)
        xp.sort(v, axis=1)
        xp.argmin(m, axis=-3)
        xp.flip(v, axis=1)
        xp.stack([v, v], axis=2)
    """,
    IndexError: """
        xp.take(v, i + 5, axis=0)
        xp.take(v[:0], i, axis=0)
        xp.take_along_axis(v, i - 9, axis=0)
        xp.take_along_axis(v, v, axis=0)
    """,
    TypeError: """
        xp.zeros(2.0)
        xp.sum(m, axis=1.0)
        xp.take(v, v, axis=0)
        xp.repeat(v, v)
        xp.arange(3, dtype=xp.bool)
        xp.tril(v[0])
        xp.expand_dims(v, axis=None)
    """,
    OverflowError: """
        xp.asarray(-1, dtype=xp.uint8)
    """,
    ZeroDivisionError: """
        xp.arange(0, v.shape[0], 0)
        xp.arange(0.0, 1.0, 0.0)
    """,
}


@pytest.mark.parametrize(
    ("expression", "error"),
    [(line.strip(), error) for error, text in ERRORS.items() for line in text.strip().split("\n")],
)
def test_bad_arguments_raise_as_in_numpy(expression, error):
    args, ours = operands(4, 5), function_of(expression, xp)
    with pytest.raises(error):
        function_of(expression, numpy)(*args)
    with pytest.raises(error):
        ours(*map(xp.asarray, args))
    with pytest.raises(error):
        tb.jit(ours, strict=True)(*args)


@pytest.mark.parametrize(
    ("function", "bad", "error"),
    [
        (lambda v, i: xp.take(v, i), [0, 3, 1], IndexError),
        (lambda v, i: xp.take_along_axis(v, i), [0, -4, 1], IndexError),
        (lambda v, i: xp.repeat(v, i), [2, -1, 1], ValueError),
        (lambda v, i: xp.repeat(v, i), [-2, -1, 1], ValueError),
        (lambda v, i: xp.repeat(v, i), [2**63 - 1, 2**63 - 1, 3], ValueError),
        (lambda v, i: xp.searchsorted(v, v, sorter=i), [0, 1, 3], ValueError),
    ],
)
def test_a_compiled_program_checks_the_data_of_each_call(function, bad, error):
    v, good = np.arange(3.0), np.arange(3)
    graph = tb.compile(tb.trace(function, v, good))
    np.testing.assert_array_equal(graph(v, good), function(v, good))
    with pytest.raises(error):
        graph(v, np.array(bad))
