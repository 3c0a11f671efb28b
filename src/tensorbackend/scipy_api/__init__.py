"""Our versions of SciPy's functions, registered under its names. SciPy is imported only once one is called."""

from tensorbackend.scipy_api import integrate, interpolate, linalg, sparse, special, stats  # noqa: F401
