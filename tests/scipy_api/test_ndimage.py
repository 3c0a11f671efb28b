"""The linear filters of `scipy.ndimage`."""

from functools import partial

import numpy as np
import pytest
from scipy import ndimage

import tensorbackend as tb
from numpy_api import judge
from scipy_api.one_liners import check_left_to_scipy, check_slope, check_traced


def rows(table):
    return judge.rows(table.replace("nd.", "scipy.ndimage."))


MODES = ("reflect", "mirror", "nearest", "wrap", "constant", "grid-mirror", "grid-wrap")
IN_EACH_MODE = rows("""
    nd.correlate1d(a, w, 0, mode=MODE, cval=x, origin=-1), nd.convolve1d(a, long[:19], mode=MODE, origin=2)
    nd.correlate(a, b[:3, :2], mode=MODE, cval=2.5, origin=(1, -1)), nd.convolve(a, q, mode=MODE, origin=1)
    nd.uniform_filter(a, (3, 11), mode=MODE, cval=x, origin=(1, -2)), nd.gaussian_filter(a[:1], 2.0, mode=MODE)
""")
LINES = rows("""
    nd.gaussian_filter(t, (1.0, 0, 0.7), order=(2, 0, 1), truncate=3), nd.gaussian_filter(f, 1.5, radius=2, axes=1)
    nd.gaussian_filter(a, [x, 1]), nd.gaussian_filter1d(a, 2 * x, 0, 3), nd.gaussian_filter1d(v, x, order=1, radius=k)
    nd.laplace(t), nd.sobel(a, 0), nd.prewitt(f, mode=("wrap", "nearest")), nd.uniform_filter1d(v, k)
    nd.gaussian_laplace(a, 0.8), nd.gaussian_gradient_magnitude(a, (0.8, 1.1), mode="mirror")
    nd.gaussian_filter(single, 1.2), nd.correlate(single, b), nd.uniform_filter(single)
    nd.sobel(single, output=np.float64), nd.convolve(ints, ints)
    nd.gaussian_filter(octets, 1.2), nd.gaussian_filter(0 * octets + 100, 0.9), nd.gaussian_filter(ints, 1, order=1)
    nd.sobel(octets), nd.laplace(small), nd.uniform_filter(octets, 3), nd.correlate1d(mask, [1, 2], output="i2")
    nd.convolve(0 * ints + 9, np.ones((3, 3)) / 9), nd.correlate1d(0 * ints + 10, [0.1, 0.7, 0.2])
    nd.correlate1d(z, w, mode="constant", cval=1j), nd.correlate1d(a, z[0]), nd.convolve(z, z[:2]), nd.correlate(z, z)
    nd.uniform_filter(z), nd.gaussian_filter(z, 1.0), nd.convolve1d(single, z[0])
    nd.correlate(holes, [[0, 1.0], [1e-17, 0]]), nd.correlate1d(holes, [0, 1.0, 0]), nd.uniform_filter1d(holes, 2, 0)
    nd.uniform_filter1d(odd, 2), nd.uniform_filter1d(long, 60), nd.uniform_filter(9 * a, 3, output=np.int64)
    nd.gaussian_filter(a, 1.0, output=a), nd.correlate(b, [[1, 2]], f), nd.convolve1d(v, [1, 2, 4], output=u[::-1])
""")
LEFT_TO_SCIPY = rows("""
    nd.correlate1d(a, w, origin=9)
    nd.correlate(a, w)
    nd.correlate1d(a, w, mode="unknown")
    nd.correlate1d(a, w, mode="grid-constant")
    nd.gaussian_filter(half, 1.0)
    nd.gaussian_filter(empty, 1.0)
    nd.uniform_filter1d(a, 0)
    nd.correlate1d(a, w, output=v)
    nd.correlate(t, b[:3, :2], axes=(0, 2), origin=(1, 0))
    nd.convolve(t, b[:3, :2], axes=(2, 0))
""")
SLOPES = rows("""
    nd.correlate1d(a, w, 0, mode="constant", cval=x), nd.convolve1d(a, long[:19], mode="mirror"), nd.convolve1d(z, z[0])
    nd.correlate(a, b[:3, :2] - b[0, 0] * np.eye(3, 2), origin=(1, -1)), nd.convolve(t, t[:2, :3], mode="nearest")
    nd.gaussian_filter(a, (2 * x, x), (1, 0)), nd.uniform_filter(a, 4, mode="wrap")
    nd.gaussian_gradient_magnitude(a, 1.0), nd.laplace(t)
""")


@pytest.mark.parametrize("line", LINES + [line.replace("MODE", repr(mode)) for line in IN_EACH_MODE for mode in MODES])
def test_a_filter_gives_what_scipy_gives(line):
    check_traced(line)


def test_kernels_give_what_scipy_gives():
    judge.check("scipy.ndimage.gaussian_filter(octets, 0.6), scipy.ndimage.correlate(holes, b[:3] * mask[:3])")


@pytest.mark.parametrize("line", LEFT_TO_SCIPY)
def test_the_rest_is_as_in_scipy(line):
    check_left_to_scipy(line)


@pytest.mark.parametrize("line", SLOPES)
def test_the_gradient_gives_the_slope(line):
    check_slope(line)


def test_a_compiled_gradient_gives_the_slope():
    check_slope("scipy.ndimage.convolve(a, b[:3], mode='wrap')", partial(tb.jit, strict=True))


def test_a_filter_stores_no_windows():
    program = tb.trace(ndimage.correlate1d, tb.Spec("float64", ("n",)), tb.Spec("float64", ("m",)))
    assert ", " not in "".join(
        line for line in tb.compile(program).describe("numpy").splitlines() if "allocate" in line
    )


def test_a_derivative_that_is_not_covered_names_the_filter():
    with pytest.raises(tb.UnsupportedError, match="ndimage"):
        tb.grad(lambda x: ndimage.correlate1d(x, [1, 2], output=np.bool).sum() * x[0])(np.ones(3))
