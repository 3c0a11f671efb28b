"""The one door to CuPy: nothing else in this package imports it, so tests with no GPU can stand in for it here."""

from __future__ import annotations

import pkgutil
from functools import cached_property
from typing import Any

import numpy as np

from tensorbackend.errors import BackendUnavailableError

INSTALL = (
    'pip install ".[cuda13]" in your clone of tensorbackend, '
    'or ".[cuda12]" if nvidia-smi shows CUDA 12 or the GPU is older than a T4, as a V100 is'
)

_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100  # Of cudaError_t.


class Library:
    """CuPy's modules, each imported when it is first used."""

    def module(self, name: str) -> Any:
        """As `pkgutil.resolve_name` spells it. What follows a colon is an attribute, which is how CuPy is told to
        load a CUDA library first."""
        try:
            return pkgutil.resolve_name(name)
        except ImportError as error:
            # CuPy raises this too for a CUDA library that it cannot find.
            raise BackendUnavailableError(
                f"the cupy backend needs CuPy and CUDA's libraries, but an import failed ({error}).\nRun {INSTALL}."
            ) from error

    @cached_property
    def cupy(self) -> Any:
        return self.module("cupy:")

    @cached_property
    def cublas(self) -> Any:
        return self.module("cupy.cuda:cublas")

    @cached_property
    def nvrtc(self) -> Any:
        return self.module("cupy.cuda:nvrtc")

    def upload(self, array: np.ndarray) -> Any:
        """The same bits on the current device."""
        if array.ndim:
            return self.cupy.asarray(array)
        # One number goes as the argument of a kernel, which a graph can capture. As a float, any zero would be +0.0.
        words = array.reshape(1).view(f"u{min(array.itemsize, 8)}")
        there = self.cupy.empty(words.shape, words.dtype)
        for place, word in enumerate(words):
            there[place : place + 1].fill(word)
        return there.view(array.dtype).reshape(())

    @cached_property
    def device_count(self) -> int:
        """At least 1. Raises `BackendUnavailableError`, saying what is missing, if there is no GPU to use."""
        runtime = self.cupy.cuda.runtime
        try:
            count = runtime.getDeviceCount()
        except runtime.CUDARuntimeError as error:
            raise BackendUnavailableError(_no_gpu_message(error.status, str(error))) from error
        if count == 0:
            raise BackendUnavailableError(_no_gpu_message(_NO_DEVICE, "no devices"))
        return count


def _no_gpu_message(status: int, detail: str) -> str:
    if status == _INSUFFICIENT_DRIVER:
        return (
            f"the cupy backend found no NVIDIA driver, or one too old for this CuPy ({detail}).\n"
            f"Install or update the driver, or match CuPy to it: {INSTALL}."
        )
    if status == _NO_DEVICE:
        return (
            f"the cupy backend found no GPU ({detail}).\n"
            "Check that nvidia-smi lists one, and that CUDA_VISIBLE_DEVICES does not hide it."
        )
    return f"the cupy backend could not start CUDA ({detail}).\nCheck that nvidia-smi works."
