"""The convolutions and linear filters of `scipy.signal`."""

from functools import partial

import numpy as np
import pytest
from scipy import signal

import tensorbackend as tb
from agreement import real
from numpy_api import judge
from scipy_api.one_liners import check_left_to_scipy, check_slope, check_traced


def rows(table):
    filters = {
        "B": "[0.2, 0.3, 0.1]",
        "A": "[2.0, -0.5, 0.25, 0.1]",
        "SOS": "np.c_[b[:3, :3], np.ones(3), b[:3, 2:4] / 4]",
    }
    return judge.rows(table.replace("sg.", "scipy.signal.").format(**filters))


IN_EACH_MODE = rows("""
    sg.convolve(v, w, MODE), sg.convolve(w, v, MODE), sg.correlate(z, z[:3, :2], MODE)
    sg.correlate(a[:2, :3], b, MODE), sg.convolve(single, single, MODE)
    sg.correlate(a, b[:2, :3], MODE, "direct"), sg.correlate(w, v, MODE, "direct"), sg.convolve(t, t[:2], MODE, "fft")
    sg.convolve(ints, small[:2, :3], MODE), sg.correlate(small, small, MODE, "direct")
    sg.fftconvolve(a, b[:3, :2], MODE), sg.fftconvolve(w, z[:, 0], MODE)
    sg.fftconvolve(ints // 4, mask[:1], MODE, 1)
    sg.oaconvolve(a, b[:3, :2], MODE), sg.oaconvolve(np.outer(long / 4, w), b[:4, :1], MODE, 0)
    sg.convolve2d(a, b[:2, :3], MODE, fillvalue=x), sg.correlate2d(z, z[:2, :4], MODE, "wrap")
    sg.convolve2d(a[:2, :3], b, MODE, "symm"), sg.convolve2d(octets, octets[:2], MODE, fillvalue=3)
""")
LINES = rows("""
    sg.convolve(point, point), sg.fftconvolve(a[:1], b[:, :1]), sg.correlate2d(a[:2, :3], b, "same")
    sg.convolve(v, [1, 2]), sg.correlate2d(z[:2, :3], z, "valid"), sg.correlate2d(z, z[:2, :3], "valid")
    ~ sg.convolve(long / 8, long[:200] / 8, "same"), sg.correlate(ties.astype(int), ties[:150].astype(int))
    ~ sg.convolve(odd, w), sg.convolve(holes, b[:2, :2], method="direct"), sg.convolve2d(holes, b[:2, :2])
    sg.lfilter({B}, {A}, a), sg.lfilter(w, [1, x], f, 0), sg.lfilter([1j], {A}, ints), sg.lfilter({B}, {A}, holes, 0)
    sg.lfilter({B}, {A}, t, 1, t[:1, :3]), sg.lfilter(single[0], single[1, :2] + 4, single, zi=single[:, 1:])
    sg.lfilter(w, 2, a, 0), sg.lfilter({B}, [x], t, 1, t[:, :2]), sg.lfilter(2.0, 1, v), sg.lfilter(w, 1, odd)
    sg.sosfilt({SOS}, f), sg.sosfilt({SOS}, a, 0, np.stack([a[:2]] * 3)), sg.sosfilt([1, 2, 1, 1, 0.5, 0], z)
    sg.filtfilt({B}, {A}, long), sg.filtfilt({B}, [1, x], a, 0, "even", 3)
""")
LEFT_TO_SCIPY = rows("""
    sg.convolve(a, v)
    sg.convolve(a, b.T, "valid")
    sg.convolve(v, w, "wide")
    sg.convolve(mask, mask)
    sg.convolve(odd, w, method="fft")
    sg.convolve(v, odd)
    sg.fftconvolve(empty, a)
    sg.fftconvolve(a, b[:2], axes=1)
    sg.oaconvolve(odd, w)
    sg.convolve2d(a, b, boundary="mirror")
    sg.convolve2d(ints, ints, fillvalue=0.5)
    sg.convolve2d(small, small, fillvalue=300)
    sg.lfilter(w, [0.0, 1], v)
    sg.lfilter([1, 2], [1, 1], ints)
    sg.lfilter({B}, {A}, v, zi=v)
    sg.sosfilt(np.ones((2, 6)) * x, v)
""")
SLOPES = rows("""
    sg.convolve(v, w, "same"), sg.correlate(z, z[:3, :2]), sg.correlate2d(a, b[:2, :3], "same", "symm")
    sg.fftconvolve(a, b[:3, :2], "valid"), sg.oaconvolve(np.outer(long, w), b[:4, :1], "same", 0)
    sg.lfilter(w, u[:3] + [4, 0, 0], a, 0), *sg.lfilter(z[0, :2], z[1, :3] + [5, 0, 0], z, zi=z[:, :2])
    *sg.lfilter(w, x, a, 0, b[:3]), *sg.lfilter(w, [1, x], v[:2], zi=u[:3])
    *sg.sosfilt({SOS}, a, 0, np.stack([a[:2]] * 3)), sg.filtfilt(w[:2], [1, x], v, padlen=3)
""")


@pytest.mark.parametrize(
    "line", LINES + [line.replace("MODE", repr(mode)) for line in IN_EACH_MODE for mode in ("full", "same", "valid")]
)
def test_a_line_gives_what_scipy_gives(line):
    check_traced(line)


def test_kernels_give_what_scipy_gives():
    judge.check("scipy.signal.fftconvolve(v, w), scipy.signal.lfilter(w, [1, x], v), scipy.signal.correlate(v, w)")


@pytest.mark.parametrize("line", LEFT_TO_SCIPY)
def test_the_rest_is_as_in_scipy(line):
    check_left_to_scipy(line)


@pytest.mark.parametrize("line", SLOPES)
def test_the_gradient_gives_the_slope(line):
    check_slope(line)


def test_a_compiled_gradient_gives_the_slope():
    check_slope("scipy.signal.lfilter(w, [1, x], v)", partial(tb.jit, strict=True))


def test_each_in_a_batch_may_have_a_filter_of_its_own():
    def smoothed(pole, x):
        return signal.fftconvolve(signal.lfilter([1.0, 0.5], np.array([1, pole]), x), x[:3])

    poles, signals = real(4) / 3, real(4, 9)
    np.testing.assert_allclose(tb.vmap(smoothed)(poles, signals), list(map(smoothed, poles, signals)), atol=1e-12)
