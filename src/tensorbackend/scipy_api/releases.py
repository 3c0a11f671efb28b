"""Fits our versions of `scipy.linalg`'s functions to the SciPy that is installed.

Its releases differ in dtypes, in order in memory, in whether they take stacks, and in all that concerns empty matrices.
None of that depends on the data, so SciPy's own function is called on small matrices, and ours follows it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, TypeVar

import numpy as np
import optree

from tensorbackend.numpy_api.arguments import array_of, copy_in_order
from tensorbackend.numpy_api.empties import is_empty
from tensorbackend.tracing.array import Array, implements, wrap
from tensorbackend.tracing.convert import cast, constant
from tensorbackend.tracing.layout import copy
from tensorbackend.tracing.symint import SymInt

_Function = TypeVar("_Function", bound=Callable[..., Any])


def as_scipys(ours: _Function) -> _Function:
    """Register `ours` for SciPy's function of that name. It comes back as it is, for `tb.linalg`."""

    @implements(f"scipy.linalg.{ours.__name__}")
    @wraps(ours)
    def function(*args: Any, **options: Any) -> Any:
        import scipy.linalg

        given = signature(ours).bind(*args, **options).arguments

        def theirs(stand_in: Callable[[Array], np.ndarray]) -> Any:
            arguments = {key: _replaced(key, value, stand_in) for key, value in given.items()}
            return getattr(scipy.linalg, ours.__name__)(**arguments)

        first = next(iter(given.values()))
        a = array_of(first[0] if "c_and_lower" in given else first)
        if is_empty(a):
            return optree.tree_map(_traced, theirs(lambda x: np.ones(tuple(map(int, x.shape)), x.dtype)))
        found = ours(*args, **options)
        return found if a.ndim < 2 else optree.tree_map(_like, found, theirs(_small))

    return ours


def _replaced(parameter: str, value: Any, stand_in: Callable[[Array], np.ndarray]) -> Any:
    if parameter == "c_and_lower":
        return stand_in(array_of(value[0])), bool(value[1])
    if parameter in ("a", "A", "b") and value is not None:
        return stand_in(array_of(value))
    return int(value) if type(value) in (SymInt, Array) else value


def _traced(leaf: Any) -> Any:
    if type(leaf) is not np.ndarray:
        return leaf
    return copy_in_order(wrap(constant(leaf.copy())), "F" if leaf.flags.fnc else "C")


def _small(x: Array) -> np.ndarray:
    """Of the rank and dtype of `x`. As a matrix it has no structure, and either triangle is positive definite."""
    matrix = np.eye(2) if x.dtype.kind == "b" else np.array([[4, 1], [2, 3]])
    return np.array(matrix if x.ndim >= 2 else np.ones((2,) * x.ndim), x.dtype, ndmin=x.ndim)


def _like(ours: Any, theirs: Any) -> Any:
    if type(ours) is not Array:
        return _traced(theirs)  # The flag of `cho_factor`.
    if not ours.ndim:
        return ours
    order = list(range(ours.ndim))
    if ours.ndim >= 2 and theirs.strides[-1] > theirs.strides[-2]:
        order[-2:] = order[:-3:-1]
    return copy(cast(ours, theirs.dtype), tuple(order))
