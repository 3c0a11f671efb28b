"""The CuPy backend: programs on NVIDIA GPUs, with generated CUDA kernels. Importing this does not import CuPy."""

from tensorbackend_cupy.backend import CupyBackend

__all__ = ["CupyBackend"]
