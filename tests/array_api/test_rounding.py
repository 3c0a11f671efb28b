"""Functions that take several floating-point steps give NumPy's bits."""

import numpy as np
import pytest

import tensorbackend as tb
from tensorbackend import array_api as xp

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

RANGES = [
    (0.1, 7.3, 0.37),
    (5.0, -3.0, -0.1),
    (-0.0, 3.0, 1.0),
    (1.0, 1.3, 0.1),
    (2.0, 1.0, 0.5),
    (0.0, 1.0, np.inf),
    (0.0, 1.0, -np.inf),
    (-3, 3, 0.5),
    (1e16, 1e16 + 10, 1.0),
    (120, 140, 3),
    (127, 128, 5),
    (300, 0, 1),
    (7, -9, -4),
    (np.float32(0.1), np.float32(2), np.float32(0.3)),
    (np.uint8(3), np.uint8(9), np.uint8(2)),
    (2**63 - 3, 2**63 - 1, 1),
]

SPACES = [(0.1, 7.3), (3, -8), (2.0, 2.0), (0.0, 1e-323), (1 + 2j, -0.3j), (np.float32(0.1), 0.7), (0.0, np.inf)]


def assert_bits(got, want):
    got, want = np.asarray(got), np.asarray(want)
    np.testing.assert_array_equal(got, want, strict=True)
    if want.dtype.kind == "f":
        assert (np.signbit(got) == np.signbit(want))[want == 0].all()


@pytest.mark.parametrize("dtype", [None, "int8", "uint64", "float16", "float32", "complex64"])
@pytest.mark.parametrize("args", RANGES, ids=str)
def test_arange(args, dtype):
    def arange(*args):
        return xp.arange(*args, dtype=dtype)

    for function in (arange, tb.jit(arange, strict=True)):
        try:
            want = np.arange(*args, dtype=dtype)
        except OverflowError:
            with pytest.raises(OverflowError):
                function(*args)
        else:
            assert_bits(function(*args), want)


@pytest.mark.parametrize("endpoint", [True, False])
@pytest.mark.parametrize("ends", SPACES, ids=str)
def test_linspace(ends, endpoint):
    def linspace(start, stop, num):
        return xp.linspace(start, stop, num, endpoint=endpoint)

    program = tb.trace(linspace, *ends, 5)
    for num in (0, 1, 2, 50):
        assert_bits(linspace(*ends, num), np.linspace(*ends, num, endpoint=endpoint))
        assert_bits(tb.interpret(program, *ends, num), np.linspace(*ends, num, endpoint=endpoint))


@pytest.mark.parametrize("dtype", ["int16", "float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std"])
def test_statistics(name, dtype):
    real, imag = np.random.default_rng(0).standard_normal((2, 37, 23)) * 3
    x = (real + 1j * imag if dtype == "complex64" else real).astype(dtype)
    assert_bits(getattr(xp, name)(-0.0), getattr(np, name)(-0.0))
    for operand in (x, x.T, x[::-2]):
        for axis in (None, 0, 1):
            assert_bits(getattr(xp, name)(operand, axis=axis), getattr(np, name)(operand, axis=axis))
