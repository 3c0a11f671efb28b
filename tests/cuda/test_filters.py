"""Derivatives through `cupyx.scipy`'s filters and transforms stay on the device."""

import cupy
import cupyx.scipy.fft
import cupyx.scipy.ndimage
import numpy as np
import scipy.fft
import scipy.ndimage

import tensorbackend as tb
from agreement import real


def test_a_gradient_is_the_hosts(gpu):
    def loss(x, weights, ndimage, fft):
        blurred = ndimage.gaussian_filter(ndimage.convolve1d(x, weights, mode="wrap"), 0.8)
        return (fft.dct(blurred) ** 3).sum()

    x, weights = real(9), real(3, seed=1)
    wanted = tb.grad(loss, (0, 1))(x, weights, scipy.ndimage, scipy.fft)
    slopes = tb.jit(tb.grad(lambda x, w: loss(x, w, cupyx.scipy.ndimage, cupyx.scipy.fft), (0, 1)), strict=True)
    slopes(*(given := [cupy.asarray(x), cupy.asarray(weights)]))
    gpu.log.clear()
    found = slopes(*given)
    assert not gpu.log.of("upload", "download")
    for got, want in zip(found, wanted, strict=True):
        np.testing.assert_allclose(got.host, want, rtol=1e-10)
