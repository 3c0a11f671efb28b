"""Functions that work in blocks, parts or windows, at the sizes where those begin and end."""

import itertools

import numpy as np
import pytest

import tensorbackend as tb
from numpy_api.judge import assert_same
from slopes import assert_close, check_derivatives, slope
from tensorbackend.ops.order_statistics import order_statistics

RNG = np.random.default_rng(0)


def agree(function, calls, traces=1):
    compiled = tb.jit(function, strict=True)
    for args in calls:
        with np.errstate(all="ignore"):
            assert_same(compiled(*args), function(*args))
    assert compiled.stats().traces <= traces, compiled.explain()


def marked(length, places, value):
    x = np.zeros(length)
    x[places] = value
    return (x,)


def test_argmax_finds_the_first_in_any_block():
    cases = [(1, [0]), (1023, [1022]), (1024, [1023]), (1025, [1024]), (2100, [1500, 2099]), (3072, [2048, 2049])]
    agree(np.argmax, [marked(*case, value) for case in cases for value in (1, np.nan, -1)])


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_a_convolution_adds_nothing_for_what_hangs_over(mode):
    calls = [(RNG.normal(size=n), RNG.normal(size=m)) for n, m in [(90, 4), (90, 5), (40, 40), (3, 2), (7, 1), (1, 1)]]
    calls[0][0][-1] = calls[1][1][0] = np.inf
    agree(lambda x, kernel: np.convolve(x, kernel, mode), calls, traces=2)


def test_reduceat_takes_uneven_and_overlapping_segments():
    x = RNG.integers(-9, 0, 300)
    starts = [[0, 1, 2, 250], [299, 0, 299, 0, 5, 5], [0, 100, 200], [7], []]
    agree(lambda x, i: (np.add.reduceat(x, i), np.maximum.reduceat(x, i)), [(x, np.array(i, int)) for i in starts], 3)


REDUCEAT = {
    "negative zeros": (np.add, [-0.0, -0.0, -0.0, -0.0, 0.0, -0.0, -1, 1]),
    "complex zeros": (np.add, [complex(-0.0, 0.0)] * 4 + [complex(0.0, -0.0)] * 4),
    "difference": (np.subtract, [1e308, 1e308, 1e308, 0, -0.0, -0.0, 0.0, 0.0]),
    "product": (np.multiply, [0, 1e200, 1e200, 1, 2, 3, 4, 5]),
    "complex infinity": (np.multiply, [1, 1, 1, 1j, 1 + 1j, 1 + 1j, 1 + 1j, complex(np.inf, 1)]),
}


@pytest.mark.parametrize("case", REDUCEAT)
def test_reduceat_keeps_the_signs_of_zeros_and_overflows_as_numpy_does(case):
    function, x = REDUCEAT[case]
    args = np.array(x), np.array([0, 3, 5])
    with np.errstate(all="ignore"):
        got, want = tb.jit(lambda x, i: function.reduceat(x, i), strict=True)(*args), function.reduceat(*args)
    assert str(got.tolist()) == str(want.tolist())


def test_interp_keeps_the_parts_of_complex_heights_apart():
    args = np.array([0.5, 1.5, np.nan]), np.arange(3.0), np.array([1j, complex(np.inf, 3), 5j])
    assert str(tb.jit(np.interp, strict=True)(*args).tolist()) == str(np.interp(*args).tolist())


def test_interp_takes_even_uneven_and_repeated_knots():
    even, x = np.linspace(-2, 2, 41), np.concatenate([RNG.normal(size=200), [np.nan, np.inf, -np.inf]])
    agree(np.interp, [(np.append(x, knots), knots, np.cos(3 * even)) for knots in (even, even**3, np.round(even))])


def test_interp_differentiates_inside_a_loop():
    knots = np.array([-3.0, -0.1, 0.0, 0.2, 3.0])

    def loss(x):
        return np.sum(tb.scan(lambda c, _: (np.interp(c, knots, np.sin(knots)) * c, None), x, length=2)[0])

    x = np.array([-1.0, 0.1, 0.7])
    assert_close(np.sum(tb.grad(loss)(x)), slope(loss, x, np.ones(3)))


def test_a_histogram_keeps_values_on_its_edges():
    x = np.append(RNG.integers(-4, 5, 100), [np.nan, np.inf])
    agree(np.histogram, [(x, np.array(edges)) for edges in ([-3.0, 0, 0, 2], [-np.inf, 4, np.inf], [1.0, 1])])


def quantiles(x, q):
    return np.median(x, 1), np.quantile(x, q, 1), np.nanmedian(x, 1), np.nanquantile(x, q, 1), np.nanpercentile(x, 30)


@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_quantiles_of_short_and_long_rows_at_few_and_many_ranks(dtype):
    calls = []
    for length, count in itertools.product([2, 255, 256, 1001, 5000], [2, 5, 40]):
        x = (RNG.normal(size=(3, length)) * RNG.choice([3, 1e6])).astype(dtype)
        x[1].sort()
        if dtype == "float64" and count != 2:
            x[2, 1 :: 2 + count] = np.nan
        calls.append((x, np.append(RNG.random(count - 2), [1, 0])))
    agree(quantiles, calls, traces=2)


def test_a_few_quantiles_are_selected_with_no_long_sort():
    sorted_lengths = []

    class Watched(np.ndarray):
        def sort(self):
            sorted_lengths.append(self.shape[-1])
            super().sort()

    x, ranks = RNG.normal(size=(1, 5000)), np.array([[2500, 3, 1, 2499, 4750]])
    np.testing.assert_array_equal(order_statistics(x.view(Watched), ranks), np.sort(x)[:, ranks[0]])
    assert 0 < sum(sorted_lengths) < 256
    program = tb.trace(quantiles, x, np.array([0.1, 0.9]))
    assert not any("sort" in node.op.family for node in program.nodes)


def test_quantiles_differentiate_twice_in_the_data_and_in_q():
    def loss(both):
        return np.sum(np.quantile(both[2:], both[:2]) ** 3) + np.median(both) ** 3

    check_derivatives(loss, np.random.default_rng(0).permutation(np.linspace(0.1, 0.9, 300) ** 2))
