"""The functions of `scipy.linalg` that our primitives do, with SciPy's checks.

An `overwrite_*` argument is a permission, which these never use.
"""

from tensorbackend.scipy_api.linalg import banded, decompositions, matrices, norms, solving  # noqa: F401
