"""Between SciPy's objects and our matrices.

Its releases differ in the class, the format and the dtypes of a result, in what that shares with an operand, and in
which methods sum duplicates on the way. None of that depends on the data, so we call SciPy on small samples and follow.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from tensorbackend.numpy_api.arguments import is_fortran
from tensorbackend.program.sizes import Extent
from tensorbackend.scipy_api.sparse.matrices import Matrix, canonical, is_in_order
from tensorbackend.tracing.array import Array, Kind, implements
from tensorbackend.tracing.convert import cast
from tensorbackend.tracing.layout import copy
from tensorbackend.tracing.nested import mapped, state_of
from tensorbackend.tracing.numbers import expect
from tensorbackend.tracing.symint import SymInt, extent_of, holds, is_from_data, public
from tensorbackend.tracing.trace import Value, current, refuse

_Function = TypeVar("_Function", bound=Callable[..., Any])

COMPRESSED = "csr", "csc"
_CLASSES = frozenset(f"{format}_{kind}" for format in (*COMPRESSED, "coo", "dia") for kind in ("array", "matrix"))
_LARGEST_INDEX = np.iinfo(np.int32).max

_stored: WeakKeyDictionary[Any, tuple[Value, Matrix]] = WeakKeyDictionary()
"""By the state of a shadow, the values and the matrix that we gave it. That knows more than the attributes say."""


class _Unmet(Exception):
    """Says what would have to hold."""


def covers(*names: str) -> Callable[[_Function], _Function]:
    """As `implements`, for names in `scipy.sparse`. A call that the function cannot take is left to SciPy."""

    def register(function: _Function) -> _Function:
        for name in names:
            implements(f"scipy.sparse.{name}")(partial(_call, f"scipy.sparse.{name}", function))
        return function

    return register


def _call(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        try:
            signature(function).bind(*args, **kwargs)
        except TypeError:
            raise _Unmet("it has its usual arguments") from None
        return function(*args, **kwargs)
    except _Unmet as unmet:
        raise refuse(f"{name} is traced only if {unmet}. Otherwise a derivative needs custom_vjp") from None


def method(*names: str) -> Callable[[_Function], _Function]:
    """Of all the sparse classes."""
    return covers(*[f"sparray.{name}" for name in names])


def ensure(condition: Any, what: str) -> None:
    """Leave the call to SciPy, which has its own error or its own way, unless a fact about sizes or data holds."""
    if not (expect(condition) if type(condition) is Array else holds(condition, current())):
        raise _Unmet(what)


def is_sparse(obj: Any) -> bool:
    sparse, state = sys.modules["scipy.sparse"], state_of(obj)
    return state is not None and issubclass(state.kind, sparse.sparray | sparse.spmatrix)


def format_of(a: Any) -> str:
    kind = getattr(state_of(a), "kind", type(a))
    if not is_sparse(a) or kind.__name__ not in _CLASSES or not kind.__module__.startswith("scipy."):
        raise _Unmet(f"a matrix is SciPy's own CSR, CSC, COO or DIA, and no {kind.__name__}")
    return kind.__name__[:3]


def matrix_of(a: Any) -> Matrix:
    format, state = format_of(a), state_of(a)
    pattern, values, shape = _pattern_of(a, format), a.data, a._shape
    ranks = [x.ndim if type(x) is Array else None for x in (*pattern, values)]
    ensure(len(shape) == 2 and ranks == [1] * len(pattern) + [1 + (format == "dia")], "a matrix has two axes")
    ensure({x.dtype.name for x in pattern} <= {"int32", "int64"} and values.dtype != "float16", "it has its own dtypes")
    m = Matrix(format, (extent_of(shape[0]), extent_of(shape[1])), tuple(pattern), values)
    lengths = [m.shape[format == "csc"] + 1] if format in COMPRESSED else values._spec.shape[:1] * len(pattern)
    for x, length in zip(pattern, lengths, strict=False):
        ensure(x._spec.shape[0] == length, "the arrays of a matrix have the right lengths")
    if format == "coo" and state.place is None:
        # On an object from outside the flag comes and goes, and each change would take a new trace.
        m = m._replace(is_canonical=a.has_canonical_format)
    given, stored = _stored.get(state, (None, m))
    if given is not None and all(
        x is y and not x._storage.written for x, y in zip(pattern, stored.pattern, strict=True)
    ):
        is_canonical = m.is_canonical if format == "coo" else stored.is_canonical
        m = m._replace(is_canonical=is_canonical, with_zeros=stored.with_zeros if given is values._value else None)
    return m


def _pattern_of(a: Any, format: str) -> tuple[Any, ...]:
    return tuple(a.coords) if format == "coo" else (a.offsets,) if format == "dia" else (a.indptr, a.indices)


def sample_of(a: Any, *, repeats: bool = False) -> Any:
    """A real 3 by 3 matrix with the class and the dtypes of `a`, and three entries. Two may be at one place."""
    m, kind = matrix_of(a), state_of(a).kind
    rows, columns, values = [0, 0, 2], [1, 1 if repeats else 2, 0], np.ones(3, m.values.dtype)
    if m.format == "dia":
        return kind((values[None], [0]), shape=(3, 3))
    lists = (rows, columns) if m.format == "coo" else ([0, 2, 2, 3], columns)
    pattern = tuple([np.array(items, x.dtype) for items, x in zip(lists, m.pattern, strict=True)])
    # The constructor may narrow indices that an existing matrix has kept wide.
    sample = kind((values, pattern) if m.format == "coo" else (values, *pattern[::-1]), shape=(3, 3))
    if m.format == "coo":
        sample.coords, sample.has_canonical_format = pattern, not repeats
    else:
        sample.indptr, sample.indices = pattern
    return sample


def small(leaf: Any) -> Any:
    """What stands for an argument in a call on samples."""
    if is_sparse(leaf):
        return sample_of(leaf)
    if type(leaf) is SymInt:
        return 1
    if type(leaf) is not Array:
        ensure(state_of(leaf) is None, "its arguments are arrays, numbers and sparse matrices")
        return leaf
    ones = np.ones((3,) * leaf.ndim, leaf.dtype, "F" if leaf.ndim > 1 and is_fortran(leaf) else "C")
    return ones if leaf._kind is Kind.ARRAY else ones[()] if leaf._kind is Kind.SCALAR else ones.item()


def asked(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What SciPy gives for samples of the arguments."""
    args, kwargs = mapped(small, (args, kwargs))
    try:
        answer = function(*args, **kwargs)
    except (TypeError, ValueError, IndexError, NotImplementedError, ArithmeticError) as error:
        raise _Unmet(f"SciPy accepts the call ({error})") from None
    ensure(not isinstance(answer, np.matrix), "it gives no np.matrix, as the classes that end in _matrix do")
    ensure(answer is not NotImplemented, "it knows the other operand")
    return answer


def fill(a: Any, like: Any, m: Matrix, given: tuple[np.ndarray, ...] = ()) -> Any:
    """Make the bare object `a` hold `m` as SciPy's `like` holds a sample, sharing what that shares with `given`."""
    ensure(like.format == m.format and like.ndim == 2, f"the result is not of the format {like.format}")
    arrays = []
    for x, sample in zip((*m.pattern, m.values), arrays_of(like), strict=True):
        is_shared = any(np.shares_memory(sample, other) for other in given)
        arrays.append(cast(x, sample.dtype) if is_shared or x.dtype != sample.dtype else copy(x))
    if arrays[0].dtype == "int32":
        require_narrow(*m.shape, m.values._spec.shape[0])
    a._shape, a.maxprint = tuple(map(public, m.shape)), like.maxprint
    _store(a, m._replace(pattern=tuple(arrays[:-1]), values=arrays[-1]))
    if m.format == "coo":
        a.has_canonical_format = like.has_canonical_format and m.is_canonical
    return a


def built(like: Any, m: Matrix, given: tuple[np.ndarray, ...] = ()) -> Any:
    """As `fill`, for a new object."""
    ensure(type(like).__name__ in _CLASSES, f"the result is no {type(like).__name__}")
    return fill(current().root.frontend.instance(type(like)), like, m, given)


def arrays_of(sample: Any) -> tuple[np.ndarray, ...]:
    return *_pattern_of(sample, sample.format), sample.data


def require_narrow(*sizes: Extent) -> None:
    for size in sizes:
        if not is_from_data(size):
            ensure(size <= _LARGEST_INDEX, "indices of 32 bits need not grow")


def _store(a: Any, m: Matrix) -> None:
    a.data = m.values
    if m.format in COMPRESSED:
        a.indptr, a.indices = m.pattern
    elif m.format == "coo":
        a.coords = m.pattern
    else:
        (a.offsets,) = m.pattern
    remember(a, m)


def remember(a: Any, m: Matrix) -> None:
    """For as long as the arrays of `a`, which are those of `m`, stay as they are."""
    _stored[state_of(a)] = m.values._value, m


@method("sum_duplicates")
def sum_duplicates(a: Any) -> None:
    m = matrix_of(a)
    if m.format == "dia" or m.is_canonical is True:
        return
    if m.format == "coo":
        if not a.has_canonical_format:
            _store(a, canonical(m))
            a.has_canonical_format = True
        return
    if current().parent is not None and state_of(a).place is None:
        _store(a, canonical(m))  # The body of a loop cannot look at the pattern.
    elif not expect(is_in_order(m)):
        # SciPy works in place, which whoever shares the arrays can see.
        summed = canonical(m)
        starts, indices, values = summed.compressed
        m.pattern[0][...] = starts
        front = [x[: values.shape[0]] for x in (m.pattern[1], m.values)]
        front[0][...], front[1][...] = indices, values
        _store(a, summed._replace(pattern=(m.pattern[0], front[0]), values=front[1]))
        a._has_canonical_format = a._has_sorted_indices = True
