"""The primitives behind filters and distances."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, signal

from tensorbackend.ops.cosine_transform import CosineTransform
from tensorbackend.ops.filters import Correlate, RecursiveFilter
from tensorbackend.ops.triangles import UpperTriangle
from tensorbackend_conformance.rows import REALS, WITHOUT_HALF, Row
from tensorbackend_conformance.rules import near
from tensorbackend_conformance.samples import Sample, plain

IMAGE, WEIGHTS, SQUARES = plain((7, 21), 1), plain((3, 5), 2), plain((2, 7, 7), 3)
WIDE = Sample(plain((4, 145), 1).make, IMAGE.make)
HOLED = Sample(lambda dtype: np.where(np.arange(145) == 0, np.nan, WIDE.make(dtype)).astype(dtype), IMAGE.make)
SPARSE = Sample(lambda dtype: np.where(np.arange(5) == 0, 0, WEIGHTS.make(dtype)).astype(dtype), WEIGHTS.make)


def _slid(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    terms = np.where(weights == 0, 0, sliding_window_view(x, weights.shape) * weights)
    return terms.sum((2, 3), x.dtype)


def _in_sections(x: Any, coefficients: Any, state: Any) -> Any:
    # The derivative goes through the sections in Python, so their number must be known.
    coefficients, state = coefficients[[0, 1]], state[..., [0, 1]]
    return RecursiveFilter(1)(coefficients, coefficients[:, 1:] / 8, x, state)


def _one_by_one(x: np.ndarray, coefficients: np.ndarray, state: np.ndarray) -> Any:
    last = np.empty_like(state)
    for section, b in enumerate(coefficients):
        x, last[..., section] = signal.lfilter(b, np.r_[1, b[1:] / 8].astype(b.dtype), x, zi=state[..., section])
    return x, last


SLIDING = [
    Row(Correlate(), [WIDE, WEIGHTS], _slid, ("int64", *WITHOUT_HALF), near(16)),
    Row(Correlate(negligible=0.0), [HOLED, SPARSE], _slid, REALS, near(16)),
]
FILTERS = [
    Row(
        _in_sections,
        [IMAGE, plain((2, 3), 4), plain((7, 2, 2), 5)],
        _one_by_one,
        WITHOUT_HALF,
        near(16),
        primitive=RecursiveFilter,
    ),
    Row(CosineTransform(False, 2, (0, 1), "backward", False), [IMAGE], fft.dctn, REALS, near(16)),
    Row(
        CosineTransform(True, 3, (0,), "ortho", True),
        [IMAGE],
        partial(fft.dst, type=3, axis=0, norm="ortho"),
        REALS,
        near(16),
    ),
    Row(UpperTriangle(), [SQUARES], lambda x: x[:, *np.triu_indices(7, 1)], ["float64"]),
]
