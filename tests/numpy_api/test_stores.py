"""A number that does not fit an integer array raises where NumPy raises, and is cast where NumPy casts."""

from math import inf, nan

import numpy as np
import pytest

import tensorbackend as tb
from numpy_api import judge

pytestmark = pytest.mark.filterwarnings("ignore")

STORES = judge.rows("""
    i[0] = x; i
    i[:] = x; i
    i[[0]] = x; i
    i[i == 0] = x; i
    i[:] = [x, 1]; i
    i.fill(x); i
    i.put(0, x); i
    i.flat[0] = x; i
    i.flat[:] = x; i
    np.putmask(i, i == 0, x); i
    np.copyto(i, x, "unsafe"); i
    np.fill_diagonal(i[None], x); i
    np.full(2, x, i.dtype)
    np.array(x, i.dtype)
    np.array([x, i[0]], i.dtype)
    np.insert(i, 0, x)
    np.pad(i, 1, constant_values=x)
    np.max(i, initial=x)
    np.where(i == 0, x, i)
    np.select([i > 0], [i], x)
    np.choose(i, [x, i])
    np.concatenate([i, x], None)
    np.clip(i, x, None)
""")
FLOATS = [1.5, -0.5, 127.9, 128.0, -1.0, -129.0, 300.0, nan, inf]
NUMBERS = [*FLOATS, 1, -1, 300, 1j, *map(np.float64, FLOATS), *map(np.int64, [1, -1, 300]), np.array(300)]


def with_constant(function):
    return lambda i, x: tb.interpret(tb.trace(lambda i: function(i.copy(), x), i), i)


def assert_stores_alike(ours, theirs, dtype, number):
    got, want = (judge.outcome(function, np.zeros(2, dtype), number) for function in (ours, theirs))
    if isinstance(want, Exception):
        assert judge.is_caught_alike(got, want), f"{number!r}: {got!r}, not {want!r}"
        return
    assert not isinstance(got, Exception) and got.dtype == want.dtype, f"{number!r}: {got!r}, not {want!r}"
    # To cast a float that is out of range is undefined.
    if not isinstance(number, float) or np.iinfo(dtype).min - 1 < number < np.iinfo(dtype).max + 1:
        np.testing.assert_array_equal(got, want, repr(number))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("line", STORES)
def test_a_number_is_checked_as_a_constant_and_on_every_call(line, dtype):
    function, _ = judge.function_of(line)
    compiled = tb.jit(function, strict=True)
    for number in NUMBERS:
        assert_stores_alike(compiled, function, dtype, number)
        assert_stores_alike(with_constant(function), function, dtype, number)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_the_ends_of_the_widest_integers_are_exact(dtype):
    function, _ = judge.function_of(STORES[0])
    compiled = tb.jit(function, strict=True)
    ends = [np.nextafter(end, toward).item() for end in (-(2.0**63), 2.0**63, 2.0**64) for toward in (-inf, end, inf)]
    for number in [*ends, np.uint64(2**63 - 1), np.uint64(2**63)]:
        assert_stores_alike(compiled, function, dtype, number)


def test_an_element_of_another_array_is_checked_too():
    function, _ = judge.function_of("i[1] = v[0]; i[0] = v[1]; i")
    compiled, i = tb.jit(function, strict=True), np.zeros(2, np.int32)
    assert compiled(np.array([1.5, 2.5]), i).tolist() == [2, 1]
    with pytest.raises(ValueError, match="NaN"):
        compiled(np.array([1.5, nan]), i)
    assert i.tolist() == [2, 1] and compiled.stats().traces == 1
