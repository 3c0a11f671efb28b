"""Fourier transforms of many lines at once. SciPy's pocketfft takes several lines in a vector, and NumPy's only one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbackend.ops.fft import Fft, InverseRealFft, RealFft

_LEAST_SIZE = 1 << 14
"""Below this, the gain would not repay SciPy's checks and its import."""


def in_vectors(op: Fft | RealFft | InverseRealFft, evaluate: Callable[..., Any]) -> Callable[..., Any]:
    """What to call in place of `evaluate`, which does `op` on NumPy arrays."""
    first = op.axes[-1] if isinstance(op, Fft) else op.axis

    def call(x: np.ndarray) -> Any:
        if x.size < _LEAST_SIZE or x.size == x.shape[first]:
            return evaluate(x)
        from scipy import fft

        if isinstance(op, RealFft):
            return fft.rfft(x, None, first, op.norm, workers=1)
        if isinstance(op, InverseRealFft):
            return fft.irfft(x, op.length, first, op.norm, workers=1)
        for done, axis in enumerate(reversed(op.axes)):
            x = (fft.ifft if op.inverse else fft.fft)(x, None, axis, op.norm, overwrite_x=done > 0, workers=1)
        return x

    return call
