"""The namespace as other libraries meet it: names, devices, DLPack, and code that is written for any `xp`."""

import array
import inspect

import array_api_compat
import array_api_extra as xpx
import array_api_strict
import numpy as np
import pytest

import tensorbackend as tb
from agreement import check, real
from array_api.strict_backend import StrictBackend
from tensorbackend import array_api as xp

EXTRA = {
    "apply_where": lambda m: xpx.apply_where(m > 0, m, lambda m: m**0.5, fill_value=0),
    "at": lambda m: xpx.at(m)[0, 1:].add(2.0, copy=True),
    "at a mask": lambda m: xpx.at(m)[m < 0].set(1.0, copy=True),
    "atleast_nd": lambda m: xpx.atleast_nd(m, ndim=4),
    "cov": xpx.cov,
    "create_diagonal": lambda m: xpx.create_diagonal(m, offset=1),
    "isclose": lambda m: xpx.isclose(m, m[0], atol=0.5),
    "isin": lambda m: xpx.isin(m, m[0]),
    "kron": lambda m: xpx.kron(m, m),
    "nan_to_num": lambda m: xpx.nan_to_num(m / (m > 0)),
    "nunique": lambda m: xpx.nunique(m // 1)[()],
    "one_hot": lambda m: xpx.one_hot((m > 0) * 2, 3),
    "pad": lambda m: xpx.pad(m, (1, 2), constant_values=7),
    "setdiff1d": lambda m: xpx.setdiff1d(m, m[0]),
    "sinc": xpx.sinc,
    "union1d": lambda m: xpx.union1d(m[0], m[1]),
}


@pytest.fixture
def other():
    """A second backend's context: entered, so that its arrays are recognised, but not current."""
    with tb.Context(StrictBackend()) as context, tb.Context("numpy"):
        yield context


def test_the_public_names_are_the_standards():
    settings = {name for name in array_api_strict.__all__ if "flags" in name.lower()}
    assert set(xp.__all__) - {"Array"} == set(array_api_strict.__all__) - settings - {"Device", "__version__"}


def test_every_function_has_a_docstring():
    assert [name for name in xp.__all__ if inspect.isfunction(f := getattr(xp, name)) and not f.__doc__] == []


def test_a_dtype_equals_its_arrays_and_nothing_else():
    dtypes = [getattr(xp, name) for name in xp.__array_namespace_info__().dtypes()]
    for dtype in dtypes:
        assert [other for other in [*dtypes, None] if other == dtype] == [dtype]
        assert [other for other in dtypes if other == xp.ones(1, dtype=dtype).dtype] == [dtype]


def test_our_arrays_lead_to_the_namespace():
    assert array_api_compat.array_namespace(xp.ones(2), 1.0) is xp
    assert array_api_compat.array_namespace(tb.ProgramBuilder().input(tb.Spec("int8"))) is xp
    assert xp.ones(2).__array_namespace__(api_version=xp.__array_api_version__) is xp
    with pytest.raises(ValueError, match="1999"):
        xp.ones(2).__array_namespace__(api_version="1999.12")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", EXTRA)
def test_array_api_extra_runs_traces_and_compiles(name):
    function, small, large = EXTRA[name], real(3, 4), real(5, 6)
    np.testing.assert_allclose(function(xp.asarray(small)), function(small), rtol=1e-13)
    np.testing.assert_allclose(tb.interpret(tb.trace(function, small), small), function(small), rtol=1e-13)
    check(function, (small,), (large,))


def test_devices_are_equal_for_one_backend_and_device(other):
    host = xp.ones(2).device
    assert host == xp.ones(2, device=tb.Context(threads=1)).device == xp.__array_namespace_info__().default_device()
    assert {host: 1}["cpu"] == 1
    with other:
        away = xp.asarray(np.ones(2)).device
        assert {host, away} <= set(xp.__array_namespace_info__().devices())
    assert away != host
    x = xp.arange(3, device=away)
    made = [
        x + 1,
        xp.zeros_like(x),
        xp.eye(2, device=away),
        xp.linspace(0, 1, 3, device=away),
        xp.asarray(1, device=away),
    ]
    made += [xp.argmax(x), xp.tril(x), xp.repeat(x, x), *xp.unique_all(x), xp.cumulative_sum(x, include_initial=True)]
    assert [y.device for y in made] == [away] * len(made)


def test_moving_copies_and_staying_does_not(other):
    source = np.arange(6).reshape(2, 3).T
    x = xp.asarray(source)
    assert x.to_device(x.device) is x
    moved = x.to_device(other)
    moved[0, 0] = 9
    np.testing.assert_array_equal(moved.to_device("cpu"), [[9, 3], [1, 4], [2, 5]])
    assert source[0, 0] == 0
    with pytest.raises(TypeError, match="to_device"):
        moved + x


def test_a_program_stays_on_its_device(other):
    check(lambda x: (x.to_device(x.device) * 2, x.device == "cpu"), (real(2),))
    with pytest.raises(tb.UnsupportedError, match="one device"):
        tb.trace(lambda x: x.to_device(other), real(2))


def test_numpy_takes_an_array_by_dlpack():
    source = np.zeros((2, 3))
    assert np.shares_memory(np.from_dlpack(xp.asarray(source).T), source)


@pytest.mark.skipif(not np.from_dlpack(np.zeros(1)).flags.writeable, reason="this NumPy imports DLPack as read-only")
def test_dlpack_shares_memory_both_ways():
    class Foreign:
        def __init__(self, data):
            self.__dlpack__, self.__dlpack_device__ = data.__dlpack__, data.__dlpack_device__

    source = np.zeros((2, 3))
    x = xp.from_dlpack(Foreign(source))
    x[0] = 1
    np.from_dlpack(x.T[1:])[...] += 2
    xp.from_dlpack(Foreign(source), copy=True)[...] = 7
    np.testing.assert_array_equal(source, [[1, 3, 3], [0, 2, 2]])
    assert not np.from_dlpack(xp.broadcast_to(x, x.shape)).flags.writeable
    with pytest.raises(tb.UnsupportedError, match="no data"):
        tb.trace(lambda x: x.__dlpack__(), source)


def test_asarray_shares_a_buffer_unless_told_to_copy():
    buffer = array.array("i", [1, 2])
    xp.asarray(buffer, copy=False)[0] = 5
    xp.asarray(buffer, copy=True)[1] = 6
    assert list(buffer) == [5, 2]


def test_parts_are_views_that_can_be_assigned():
    def write(z):
        z.real = 1
        z.imag[0] *= 2
        z.T.imag = z.imag.T + 1
        return 1 in z.real, 5 in z

    check(write, (real(2, 3) * 1j,))
    with pytest.raises(TypeError, match="imaginary"):
        xp.ones(2).imag = 1


def test_sizes_from_data_need_one_trace():
    def summary(x):
        values, counts = xp.unique_counts(x[x > 0])
        return xp.repeat(values, counts - 1), xp.roll(values, 1), xp.cumulative_sum(counts)

    compiled = tb.jit(summary, strict=True)
    for data, wanted in [([3, 1, 3, 0, 3], [[3, 3], [3, 1], [1, 4]]), ([0, 0], [[]] * 3), ([2, 2], [[2], [2], [2]])]:
        assert [part.tolist() for part in compiled(np.array(data))] == wanted
    assert compiled.stats().traces == 1, compiled.explain()


@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0), (0, 0)])
def test_an_empty_axis_of_a_mask_fits_any_length(shape):
    def pick_and_put(x, mask):
        x[mask] = 7
        return x[mask]

    x, mask = real(2, 3), np.zeros(shape, bool)
    check(pick_and_put, (x, mask), (x, x > 0))
    assert pick_and_put(xp.asarray(x), xp.asarray(mask)).shape == x[mask].shape
    with pytest.raises(IndexError):
        xp.asarray(x)[xp.zeros((0, 4), dtype=xp.bool)]


def test_isin_tells_large_signed_and_unsigned_integers_apart():
    signed, unsigned = np.array([2**62 + 1, 2**62, -1]), np.array([2**62, 2**64 - 1], np.uint64)
    assert xp.isin(signed, unsigned).tolist() == [False, True, False]
    assert xp.isin(unsigned, signed).tolist() == [True, False]


def test_a_stack_times_one_matrix_is_one_product():
    program = tb.trace(xp.matmul, tb.Spec("float32", ("b", "n", 4)), tb.Spec("float32", (4, 5)))
    assert "float32[b*n, 5] = matmul" in str(program)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64", "float32", "bool"])
@pytest.mark.parametrize("number", [300, -1, 2**63, 2**70])
def test_where_takes_a_python_int_that_does_not_fit_as_numpy_does(number, dtype):
    def outcome(where):
        try:
            chosen = np.asarray(where(np.array([True, False]), number, np.ones(2, dtype)))
        except OverflowError:
            return OverflowError
        return chosen.dtype, chosen.tolist()

    assert outcome(tb.array_api.where) == outcome(np.where)
    if number < 2**63:
        assert outcome(tb.jit(lambda *args: np.where(*args), strict=True)) == outcome(np.where)
