"""A backend whose library has the standard and nothing else, on a device that NumPy cannot read."""

import array_api_strict as strict
import numpy as np

import tensorbackend as tb

_ARRAY = type(strict.asarray(0))


class StrictBackend(tb.Backend):
    name = "strict"
    namespace = strict

    def owns(self, array):
        return isinstance(array, _ARRAY)

    def device(self, requested):
        return strict.Device("device1")

    def from_host(self, array, device):
        return strict.asarray(array, device=device)

    def to_host(self, array):
        return np.asarray(array.to_device(strict.Device("CPU_DEVICE")))
