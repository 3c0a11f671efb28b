"""The NumPy backend: host arrays, with kernels compiled in process by LLVM."""

from tensorbackend_numpy.backend import NumpyBackend

__all__ = ["NumpyBackend"]
