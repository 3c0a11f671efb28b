"""The methods, operators and properties of the sparse classes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.numpy_api.arguments import array_of, copy_in_order
from tensorbackend.ops.indexing import Gather
from tensorbackend.program.dtypes import INT64
from tensorbackend.scipy_api.sparse import matrices
from tensorbackend.scipy_api.sparse.matrices import Matrix
from tensorbackend.scipy_api.sparse.objects import (
    COMPRESSED,
    arrays_of,
    asked,
    built,
    covers,
    ensure,
    format_of,
    is_sparse,
    matrix_of,
    method,
    remember,
    sample_of,
    sum_duplicates,
)
from tensorbackend.tracing.array import FUNCTIONS, Array, implements
from tensorbackend.tracing.convert import cast, iota
from tensorbackend.tracing.nested import state_of
from tensorbackend.tracing.numbers import as_number
from tensorbackend.tracing.symint import SymInt, decide, public
from tensorbackend.tracing.trace import current

# Questions.


@covers("issparse")
def issparse(x: Any) -> bool:
    import scipy.sparse

    ensure(is_sparse(x) or state_of(x) is None, "issparse gets an array or a sparse matrix")
    return is_sparse(x) or (type(x) is not Array and scipy.sparse.issparse(x))


implements("scipy.issparse")(FUNCTIONS["scipy.sparse.issparse"])  # Newer releases define it in their common code.


@method("shape", "get_shape", "<lambda>")  # The last is what SciPy 1.13 has made the property of.
def shape(a: Any) -> tuple[int, ...]:
    format_of(a)
    return tuple(a._shape)


@method("nnz", "size", "getnnz")
def nnz(a: Any) -> int:
    m = matrix_of(a)
    ensure(m.format != "dia", "nnz is not that of diagonals")
    if m.format in COMPRESSED:
        ensure(m.pattern[0][-1] == m.values.shape[0], "a matrix has no room to spare")
    return m.values.shape[0]


def _coordinate(axis: int) -> Callable[[Any], Array]:
    return lambda a: matrix_of(a).pattern[axis]


method("ndim")(lambda a: len(shape(a)))
method("dtype")(lambda a: matrix_of(a).values.dtype)
method("format", "getformat")(format_of)
method("row")(_coordinate(0))
method("col")(_coordinate(1))

# Formats.


def _call(sample: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    member = getattr(sample, name)
    return asked(member, *args, **kwargs) if callable(member) else member


def in_format(a: Any, like: Any) -> Matrix:
    """The matrix of `a` in the format of SciPy's `like`."""
    m = matrix_of(a)
    ensure(like.format in (m.format, *COMPRESSED, "coo"), f"the result is not of the format {like.format}")
    new = matrices.converted(m, like.format)
    if like.format != "coo" or not like.has_canonical_format or new.is_canonical is True:
        return new
    if m.format == "coo":
        return new._replace(is_canonical=a.has_canonical_format)
    return new._replace(is_canonical=as_number(matrices.is_in_order(m))) if m.format == "csr" else new


def _convert(name: str, a: Any, *args: Any, **kwargs: Any) -> Any:
    like = _call(sample := sample_of(a), name, *args, **kwargs)
    return a if like is sample else built(like, in_format(a, like), arrays_of(sample))


def _transpose(name: str, a: Any, *args: Any, **kwargs: Any) -> Any:
    like = _call(sample := sample_of(a), name, *args, **kwargs)
    ensure(sample.format != "dia" and not (like != sample.T).nnz, "both axes of CSR, CSC or COO trade places")
    return built(like, matrices.transposed(matrix_of(a)), arrays_of(sample))


for _name in ("tocsr", "tocsc", "tocoo", "asformat"):
    method(_name)(partial(_convert, _name))
for _name in ("T", "transpose"):
    method(_name)(partial(_transpose, _name))


@method("__getitem__")
def getitem(a: Any, key: Any) -> Any:
    """Whole rows and columns: by slices, by vectors of indices or bools, and by `np.ix_`."""
    m, keys = matrix_of(a), key if type(key) is tuple else (key, slice(None))
    ensure(m.format in COMPRESSED and len(keys) == 2, "CSR or CSC is indexed along its two axes")
    ensure(all(type(x) in (slice, list, Array) for x in keys), "indices are slices and arrays")
    keys = tuple([x if type(x) is slice else array_of(x) for x in keys])
    ranks = [None if type(x) is slice else x.ndim for x in keys]
    is_outer = ranks == [2, 2] and all(decide(keys[k]._spec.shape[1 - k] == 1, current()) for k in (0, 1))
    ensure(is_outer or ranks in ([None, None], [None, 1], [1, None]), "indices take whole rows and columns")
    like = sample_of(a)[:, [0, 1]]
    # SciPy takes what `indptr` counts first.
    for axis in (0, 1) if m.format == "csr" else (1, 0):
        x, length = keys[axis], public(m.shape[axis])
        if type(x) is not slice:
            m = matrices.taken(m, axis, _places(x.ravel(), length, takes_bools=not is_outer))
        elif any(end is not None for end in (x.start, x.stop, x.step)):
            m = matrices.taken(m, axis, iota(m.shape[axis])[x])
    return built(like, m)


def _places(x: Array, length: int, *, takes_bools: bool) -> Array:
    if x.dtype.kind == "b" and takes_bools:
        ensure(x.shape[0] == length, "a mask is as long as its axis")
        return xp.nonzero(x)[0]
    ensure(x.dtype.kind in "iu", "indices are integers")
    ensure(xp.all((x >= -length) & (x < length)), "indices lie on their axes")
    return xp.where(x < 0, cast(x, INT64) + length, cast(x, INT64))


# Functions of the values.


def _is_scalar(x: Any) -> bool:
    return (
        not x.ndim
        if type(x) is Array
        else type(x) is SymInt or isinstance(x, int | float | complex | np.number | np.bool)
    )


def _summing_as_scipy(name: str, a: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """A sample, and what the method gives for it. If that sums the sample's duplicates, so are those of `a`."""
    like = _call(sample := sample_of(a, repeats=True), name, *args, **kwargs)
    if sample.nnz < 3:
        sum_duplicates(a)
    return sample, like


def _mapped(function: Callable[[Array, Any], Array], name: str, a: Any, *args: Any, **kwargs: Any) -> Any:
    """`function` takes the values and the dtype of the result."""
    sample, like = _summing_as_scipy(name, a, *args, **kwargs)
    if like is sample:
        return a
    ensure(like.dtype != "float16", "it has its own dtypes")
    m = in_format(a, like) if like.format != sample.format else matrix_of(a)
    m = m.mapped(lambda x: cast(function(x, like.dtype), like.dtype))
    return built(like, matrices.canonical(m) if like.nnz < sample.nnz else m, arrays_of(sample))


_OF_VALUES: dict[str, Callable[[Array, Any], Array]] = {
    **dict.fromkeys(("copy", "astype", "asfptype"), lambda x, _: x),
    **dict.fromkeys(("conj", "conjugate"), lambda x, _: x.conjugate()),
    "__neg__": lambda x, _: -x,
    "__abs__": lambda x, _: abs(x),
    "real": lambda x, _: x.real,
    "imag": lambda x, _: x.imag,
}
for _name, _function in _OF_VALUES.items():
    method(_name)(partial(_mapped, _function, _name))


def _scaled(name: str, a: Any, factor: Any) -> Any:
    return _mapped(lambda x, _: x * factor, name, a, factor)


@method("__truediv__")
def divide(a: Any, divisor: Any) -> Any:
    ensure(_is_scalar(divisor), "a matrix is divided by a number")
    reciprocal = 1 / divisor
    return _mapped(lambda x, dtype: cast(x, dtype) * reciprocal, "__truediv__", a, divisor)


def _power(name: str, a: Any, n: Any) -> Any:
    ensure(type(n) in (int, float) and n >= 1, "an exponent is a constant, and at least 1")
    ensure(name == "power" or _is_array(a), "** is that of the classes that end in _array")
    return _mapped(lambda x, _: x**n, name, a, n)


def _scale_in_place(name: str, a: Any, number: Any) -> Any:
    m = matrix_of(a)
    if is_sparse(number) or (type(number) is Array and number.ndim):
        return NotImplemented
    _call(sample_of(a), name, number)
    factor, values = number if name == "__imul__" else 1.0 / number, m.values
    whole = m.with_zeros and m.whole.mapped(lambda x: cast(x * factor, x.dtype))
    values *= factor
    remember(a, m._replace(with_zeros=whole))
    return a


for _name in ("power", "__pow__"):
    method(_name)(partial(_power, _name))
for _name in ("__imul__", "__itruediv__"):
    method(_name)(partial(_scale_in_place, _name))
method("__iadd__", "__isub__")(lambda a, other: format_of(a) and NotImplemented)

# Arithmetic.


def _is_array(a: Any) -> bool:
    return bool(state_of(a).kind.__name__.endswith("_array"))


def _dense(x: Any) -> Array:
    ensure(type(x) in (Array, list, tuple), "the other operand is an array, a number or a sparse matrix")
    return array_of(x)


def _between(how: str, name: str, a: Any, b: Any) -> Any:
    like = _call(sample_of(a), name, b)
    is_banded = like.format == "dia" and how in ("add", "subtract")
    ensure(is_banded or like.format in COMPRESSED, f"the product is not of the format {like.format}")
    first, second = (matrix_of(x) for x in ((b, a) if name.startswith("__r") else (a, b)))
    for ours, theirs in zip(first.shape[how == "matmul" :], second.shape, strict=False):
        ensure(ours == theirs, "the shapes of two matrices agree")
    if is_banded:
        second = second.mapped(lambda x: -cast(x, like.dtype) if how == "subtract" else x)
        return built(like, matrices.added_diagonals(first, second, like.dtype))
    return built(like, matrices.combined(how, first, second, like.format, like.dtype))


def _sum(name: str, a: Any, other: Any) -> Any:
    how = "add" if name.endswith("add__") else "subtract"
    if is_sparse(other):
        return _between(how, name, a, other)
    if _is_scalar(other):
        return _mapped(lambda x, _: -x if name == "__rsub__" else x, name, a, other)  # SciPy takes only zero.
    m, x = matrix_of(a), _dense(other)
    like = _call(sample_of(a), name, x)
    pair = cast(matrices.dense(m), like.dtype), cast(xp.broadcast_to(x, shape(a)), like.dtype)
    return _laid_out(getattr(xp, how)(*pair[:: -1 if name == "__rsub__" else 1]), like)


def _product(name: str, a: Any, other: Any) -> Any:
    if _is_scalar(other):
        return _scaled(name, a, other)
    if name == "multiply" or (name in ("__mul__", "__rmul__") and _is_array(a)):
        return _between("multiply", name, a, other) if is_sparse(other) else _weighted(name, a, _dense(other))
    if is_sparse(other):
        return _between("matmul", name, a, other)
    m, x = matrix_of(a), _dense(other)
    like = _call(sample_of(a), name, x)
    ensure(x.ndim in (1, 2), "the other operand has one or two axes")
    if is_reflected := name.startswith("__r"):
        m, x = matrices.transposed(matrices.converted(m, "csr") if m.format == "dia" else m), x.T
    ensure(x._spec.shape[0] == m.shape[1], "the inner dimensions agree")
    if m.format == "coo" and _is_array(a):
        ensure(m.shape[0] != 1, "a COO array has several rows")  # With one, SciPy gives a number.
    y = matrices.times(m, cast(x, like.dtype))
    return y.T if is_reflected and y.ndim == 2 else y


def _weighted(name: str, a: Any, weights: Array) -> Any:
    like = _call(sample := sample_of(a), name, weights)
    ensure(weights.ndim <= 2 and like.format == "coo", "it is multiplied by a vector or a matrix")
    m = matrix_of(a)
    for size in (*m.shape, weights.size):
        ensure(size != 1, "neither operand of multiply is spread out")
    weights = xp.broadcast_to(weights, shape(a))

    def weighted(m: Matrix) -> Matrix:
        picked = Gather()(weights, *[cast(x, INT64) for x in m.pattern])
        return m._replace(values=m.values * picked, with_zeros=m.with_zeros and weighted(m.whole))

    entries = in_format(a, like) if m.format in COMPRESSED else matrices.converted(matrices.converted(m, "csr"), "coo")
    return built(like, weighted(entries), arrays_of(sample))


for _name in ("__add__", "__radd__", "__sub__", "__rsub__"):
    method(_name)(partial(_sum, _name))
for _name in ("__matmul__", "__rmatmul__", "__mul__", "__rmul__", "dot", "multiply"):
    method(_name)(partial(_product, _name))

# Dense results.


def _laid_out(x: Array, like: np.ndarray) -> Array:
    return copy_in_order(x, "F" if like.flags.fnc else "C")


def _to_dense(name: str, a: Any, order: str | None = None) -> Array:
    like, m = _call(sample_of(a), name, order), matrix_of(a)
    return (
        matrices.dense(matrices.transposed(m)).T
        if like.flags.fnc and m.format != "dia"
        else _laid_out(matrices.dense(m), like)
    )


for _name in ("toarray", "todense"):
    method(_name)(partial(_to_dense, _name))


@method("diagonal")
def diagonal(a: Any, k: int = 0) -> Array:
    ensure(format_of(a) != "dia", "a diagonal is no view, as those of DIA are")
    return matrices.diagonal(matrix_of(a), operator.index(k))


@method("trace")
def trace(a: Any, offset: int = 0) -> Array:
    return diagonal(a, offset).sum()


@method("sum")
def total(a: Any, axis: Any = None, dtype: Any = None) -> Array:
    axis = int(axis) if type(axis) is SymInt else axis
    _, like = _summing_as_scipy("sum", a, axis, dtype)
    m = matrix_of(a).whole
    m = matrices.converted(m, "csr").whole if m.format == "dia" else m
    if not np.ndim(like):
        return m.values.sum(dtype=like.dtype)
    m = matrices.transposed(m) if np.ravel(axis)[0] % 2 == 0 else m
    ones = xp.ones(public(m.shape[1]), dtype=np.ones(1, m.values.dtype).sum().dtype)
    return cast(matrices.times(m, ones), like.dtype)
