"""Workloads from `scipy.ndimage`, `scipy.signal`, `scipy.fft` and `scipy.spatial.distance`."""

import numpy as np
from scipy import fft, ndimage, signal
from scipy.spatial import distance


def normal(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return lambda: tuple(rng.standard_normal(shape).astype(dtype) for shape in shapes)


def photograph():
    return (np.random.default_rng(0).integers(0, 256, (1024, 1024), np.uint8),)


def low_pass(output):
    def make_args():
        design = signal.butter(6, 0.2, output=output)
        return *([design] if output == "sos" else design), *normal(1_000_000)()

    return make_args


WORKLOADS = {
    "gaussian_filter 2048x2048": (lambda a: ndimage.gaussian_filter(a, 2.0), normal((2048, 2048))),
    "gaussian_filter of bytes": (lambda a: ndimage.gaussian_filter(a, 2.0), photograph),
    "uniform_filter": (lambda a: ndimage.uniform_filter(a, 9), normal((1024, 1024))),
    "sobel": (lambda a: np.hypot(ndimage.sobel(a, 0), ndimage.sobel(a, 1)), normal((1024, 1024), dtype=np.float32)),
    "laplace": (lambda a: ndimage.laplace(a, mode="wrap"), normal((96, 96, 96))),
    "ndimage.convolve": (lambda a, w: ndimage.convolve(a, w), normal((1024, 1024), (5, 5))),
    "convolve2d": (lambda a, w: signal.convolve2d(a, w, "same"), normal((512, 512), (7, 7))),
    "signal.convolve": (lambda x, w: signal.convolve(x, w, "same"), normal(1_000_000, 31)),
    "fftconvolve": (lambda a, w: signal.fftconvolve(a, w, "same"), normal((512, 512), (65, 65))),
    "oaconvolve": (lambda x, w: signal.oaconvolve(x, w), normal(1_000_000, 500)),
    "lfilter": (lambda b, a, x: signal.lfilter(b, a, x), low_pass("ba")),
    "sosfilt": (lambda sos, x: signal.sosfilt(sos, x), low_pass("sos")),
    "dctn": (lambda a: fft.idctn(fft.dctn(a, norm="ortho") ** 2, norm="ortho"), normal((512, 512))),
    "cdist in 3 dimensions": (lambda a, b: distance.cdist(a, b), normal((1500, 3), (1500, 3))),
    "cdist in 64 dimensions": (lambda a, b: distance.cdist(a, b, "cosine"), normal((500, 64), (500, 64))),
    "pdist": (lambda a: distance.pdist(a), normal((1500, 3))),
}
