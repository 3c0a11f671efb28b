"""Where releases of NumPy or SciPy differ, the one that is installed decides. It is asked with a tiny array."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np


def error_of(function: Callable[..., Any], *args: Any, **options: Any) -> Exception | None:
    """What a call raises, if anything."""
    try:
        with np.errstate(all="ignore"):
            function(*args, **options)
    except Exception as error:
        return error
    return None


@cache
def checks_stored_scalars(dtype: np.dtype[Any]) -> bool:
    """Whether `x[0] = s`, for integers of this dtype, rejects a NumPy scalar that does not fit. If not, it casts."""
    return error_of(np.zeros(1, dtype).__setitem__, 0, np.float64(1e30)) is not None


@cache
def power_has_shortcuts() -> bool:
    """Whether the ufunc, and not just the operator, takes a square root for one exponent of 0.5."""
    return bool(np.signbit(np.power(np.full(2, -0.0), 0.5)[0]))


@cache
def counts_as_python_int() -> bool:
    return type(np.count_nonzero(np.zeros(1))) is int


@cache
def rounds_complex_in_c_order() -> bool:
    return np.round(np.zeros((2, 2), complex, "F"), 1).flags.c_contiguous


@cache
def narrows_quantiles() -> bool:
    """Whether a Python number `q` is rounded to the dtype of the data before it picks an element."""
    return bool(np.quantile(np.arange(2, dtype=np.float16), 1 - 2.0**-14, method="lower"))


@cache
def gives_real_eigenvalues() -> bool:
    """Whether `eig` of a real matrix is real when its spectrum is."""
    return np.linalg.eigvals(np.eye(1)).dtype.kind == "f"


@cache
def dot_mixes_parts(dtype: np.dtype[Any]) -> bool:
    """Whether a complex dot product's real part is NaN when its imaginary part is not finite, as OpenBLAS has it."""
    with np.errstate(all="ignore"):
        return bool(np.isnan(np.dot(np.array([np.inf, 0], dtype), np.full(2, 1 + 1j, dtype)).real))


@cache
def optimised_einsum_gives_arrays(*, is_connected: bool) -> bool:
    """Whether an optimised `einsum` of several operands gives a 0-d array rather than a scalar."""
    return type(np.einsum("i,i->" if is_connected else "i,j->", np.ones(2), np.ones(2), optimize=True)) is np.ndarray


@cache
def operator_narrows_powers() -> bool:
    """Whether `x ** np.float64(2)` has a narrower dtype than the ufunc's."""
    return (np.ones(1, np.float32) ** np.float64(2)).dtype == np.float32


@cache
def round_returns_its_integers() -> bool:
    return np.round(integers := np.zeros(1, int)) is integers


@cache
def outer_keeps_numbers_weak() -> bool:
    return np.add.outer(np.ones(1, np.float32), 1.0).dtype == np.float32


@cache
def unwrap_is_a_gufunc() -> bool:
    """Then its axis lies innermost in the result, and `discont` is broadcast against the others."""
    return not np.unwrap(np.zeros((2, 2)), axis=0).flags.c_contiguous


@cache
def reciprocal_of_complex_zero_is_infinite() -> bool:
    with np.errstate(all="ignore"):
        return bool(np.isinf(np.reciprocal(np.zeros(1, complex))[0]))


@cache
def einsum_views_ignore_dtype() -> bool:
    return np.einsum("i->i", np.ones(1), dtype=complex).dtype != complex


@cache
def cho_factor_keeps_other_triangle(dtype: np.dtype[Any]) -> bool:
    import scipy.linalg

    return bool(scipy.linalg.cho_factor(np.array([[2, 1], [1, 2]], float if dtype.kind == "b" else dtype))[0].all())
