"""NumPy as people type it: our versions of its functions and methods, registered under its names."""

from tensorbackend.numpy_api import special, ufuncs  # noqa: F401
