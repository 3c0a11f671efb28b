"""Where SciPy's own code for a distribution would give a poor derivative."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.scipy_api.following import Follow, followed
from tensorbackend.tracing.array import Array, implements


@implements("scipy.stats.multivariate_normal_gen._process_parameters")
def normal_parameters(family: Any, mean: Any, cov: Any, allow_singular: Any = True) -> Any:
    """SciPy takes the covariance apart into eigenvectors, which have no derivative where two eigenvalues meet."""
    if allow_singular or type(cov) is not Array or cov.ndim != 2 or not cov._value.has_derivative:
        return NotImplemented
    return Follow(_by_cholesky, (family, mean, cov))


@followed
def _by_cholesky(family: Any, mean: Any, cov: Any) -> Any:
    from scipy import stats

    return family._process_parameters(mean, stats.Covariance.from_cholesky(np.linalg.cholesky(cov)), False)
