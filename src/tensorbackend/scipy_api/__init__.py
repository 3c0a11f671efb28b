"""Our versions of SciPy's functions, registered under its names. SciPy is imported only once one is called."""

from tensorbackend.scipy_api import (  # noqa: F401
    fft,
    integrate,
    interpolate,
    linalg,
    ndimage,
    signal,
    sparse,
    spatial,
    special,
    stats,
)
