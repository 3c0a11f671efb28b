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

from tensorbackend.numpy_api.arguments import array_of, copy_in_order, unboxed
from tensorbackend.numpy_api.empties import is_empty
from tensorbackend.tracing.array import Array, implements, wrap
from tensorbackend.tracing.convert import cast, constant
from tensorbackend.tracing.layout import copy
from tensorbackend.tracing.numbers import as_number
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import refuse

_Function = TypeVar("_Function", bound=Callable[..., Any])

_PAIRS = ("c_and_lower", "cb_and_lower", "lu_and_piv")
"""Parameters that hold a factorisation and something more."""
_FOR_SMALL = {"l_and_u": (1, 0), "subset_by_index": (0, 1), "subset_by_value": (-99, 99), "atol": 0, "rtol": 0}
"""What suits the small matrices, for the parameters whose values need not."""


def as_scipys(ours: _Function) -> _Function:
    """Register `ours` for SciPy's function of that name. It comes back as it is, for `tb.linalg`."""

    @implements(f"scipy.linalg.{ours.__name__}")
    @wraps(ours)
    def function(*args: Any, **options: Any) -> Any:
        import scipy.linalg

        try:
            given = signature(ours).bind(*args, **options).arguments
        except TypeError as error:  # The installed release may take what others do not.
            raise refuse(f"scipy.linalg.{ours.__name__}: {error}") from None

        def theirs(given: dict[str, Any], stand_in: Callable[[Array], np.ndarray]) -> Any:
            arguments = {key: _replaced(key, value, stand_in) for key, value in given.items()}
            first = arguments.pop(next(iter(arguments)))  # `solveh_banded` does not take it by name.
            return getattr(scipy.linalg, ours.__name__)(first, **arguments)

        key, first = next(item for item in given.items() if item[0] != "l_and_u")
        a = array_of(first[0] if key in _PAIRS else first)
        if is_empty(a):
            return optree.tree_map(_traced, theirs(given, lambda x: np.ones(tuple(map(int, x.shape)), x.dtype)))
        found = ours(*args, **options)
        if a.ndim < 2:
            return found
        fitting = {key: _FOR_SMALL[key] for key in given.keys() & _FOR_SMALL.keys() if given[key] is not None}
        # Some releases give a list for a stack.
        leaves, nesting = optree.tree_flatten(theirs(given | fitting, _small))
        return nesting.unflatten(map(like, optree.tree_leaves(found), leaves))

    return ours


def _replaced(parameter: str, value: Any, stand_in: Callable[[Array], np.ndarray]) -> Any:
    if parameter in _PAIRS:
        factor, other = value
        factor = stand_in(array_of(factor))
        return factor, np.zeros(factor.shape[:-1], np.int32) if parameter == "lu_and_piv" else bool(other)
    if parameter in ("a", "A", "ab", "b") and value is not None:
        return stand_in(array_of(value))
    return int(value) if type(value) in (SymInt, Array) else value


def _traced(leaf: Any) -> Any:
    if type(leaf) is not np.ndarray:
        return leaf
    return copy_in_order(wrap(constant(leaf.copy())), "F" if leaf.flags.fnc else "C")


def _small(x: Array) -> np.ndarray:
    """Of the rank and dtype of `x`. It has no structure. Its triangles and bands are positive definite."""
    matrix = np.eye(2) if x.dtype.kind == "b" else np.array([[5, 1], [2, 3]])
    return np.array(matrix if x.ndim >= 2 else np.ones((2,) * x.ndim), x.dtype, ndmin=x.ndim)


def like(ours: Any, theirs: Any) -> Any:
    """Our result with the type, the dtype and the order in memory of SciPy's."""
    if type(ours) is not Array:
        return _traced(theirs)  # The flag of `cho_factor`.
    if not ours.ndim:
        if not isinstance(theirs, np.ndarray | np.generic):
            return as_number(ours)
        ours = cast(ours, theirs.dtype)
        return array_of(ours) if isinstance(theirs, np.ndarray) else unboxed(ours)
    order = list(range(ours.ndim))
    if ours.ndim >= 2 and theirs.strides[-1] > theirs.strides[-2]:
        order[-2:] = order[:-3:-1]
    return copy(cast(ours, theirs.dtype), tuple(order))
