"""New sparse matrices from traced arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.numpy_api.arguments import array_of
from tensorbackend.numpy_api.conversion import with_rank
from tensorbackend.program.dtypes import INT64, is_supported
from tensorbackend.program.sizes import Extent
from tensorbackend.scipy_api.sparse import matrices
from tensorbackend.scipy_api.sparse.matrices import Matrix
from tensorbackend.scipy_api.sparse.methods import in_format
from tensorbackend.scipy_api.sparse.objects import (
    COMPRESSED,
    arrays_of,
    asked,
    built,
    covers,
    ensure,
    fill,
    format_of,
    is_sparse,
    method,
    sample_of,
)
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import cast, iota
from tensorbackend.tracing.nested import state_of
from tensorbackend.tracing.symint import SymInt, decide, extent_of, larger, public, smaller
from tensorbackend.tracing.trace import current

Shape = tuple[Extent, Extent]
Made = tuple[Matrix, Any, tuple[np.ndarray, ...]]
"""A matrix, SciPy's for samples of its arrays, and those samples."""


@method("__init__")
def initialise(a: Any, arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False, **options: Any) -> None:
    format, is_tuple = format_of(a), type(arg1) is tuple
    make = partial(asked, state_of(a).kind, dtype=dtype, copy=copy, **options)
    if is_sparse(arg1):
        like = make(sample := sample_of(arg1))
        m, given = in_format(arg1, like), arrays_of(sample)
    elif not is_tuple:
        ensure(type(arg1) in (Array, list) and format != "dia", "CSR, CSC or COO is made of an array")
        like, given = make(x := array_of(arg1)), ()
        m = _from_dense(x, format)
    elif all(map(_is_integer, arg1)):
        m, like, given = _empty(format, _shape(arg1)), make((3, 3)), ()
    else:
        way = _from_diagonals if format == "dia" else _from_entries if len(arg1) == 2 else _from_compressed
        m, like, given = way(make, format, arg1, shape)
    if shape is not None:
        for ours, theirs in zip(m.shape, _shape(shape), strict=True):
            ensure(ours == theirs, "a matrix keeps its shape")
    fill(a, like, m.mapped(lambda x: cast(x, _dtype_of(like))), given)


def _is_integer(x: Any) -> bool:
    return (
        not x.ndim and x.dtype.kind in "iu"
        if type(x) is Array
        else type(x) is SymInt or isinstance(x, int | np.integer)
    )


def _dtype_of(like: Any) -> Any:
    ensure(is_supported(like.dtype) and like.dtype != "float16", f"the dtype is not {like.dtype}")
    return like.dtype


def _shape(given: Any) -> Shape:
    ensure(type(given) in (tuple, list) and len(given) == 2 and all(map(_is_integer, given)), "a shape is two integers")
    height, width = map(extent_of, given)
    for length in (height, width):
        ensure(length >= 0, "no length is negative")
    return height, width


def _vectors(*given: Any) -> list[Array]:
    """The values, and then arrays of indices."""
    ensure(all(type(x) in (Array, list, tuple, range) for x in given), "a matrix is made of arrays")
    arrays = list(map(array_of, given))
    ensure(all(x.ndim == 1 for x in arrays), "a matrix is made of vectors")
    ensure(all(x.dtype.kind in "iu" for x in arrays[1:]), "indices are integers")
    ensure(arrays[0]._spec.shape[0] == arrays[1]._spec.shape[0], "each value has its index")
    return arrays


def _reach(indices: Array) -> Array:
    ensure(indices._spec.shape[0] >= 1, "a matrix without a shape has entries")
    return cast(xp.max(indices), INT64) + 1


def _empty(format: str, shape: Shape) -> Matrix:
    ensure(format != "dia", "a DIA matrix has diagonals")
    first = xp.zeros(0 if format == "coo" else public(shape[format == "csc"] + 1), dtype=INT64)
    return Matrix(format, shape, (first, xp.zeros(0, dtype=INT64)), xp.zeros(0), True)


def _from_entries(make: Callable[..., Any], format: str, parts: tuple[Any, ...], shape: Any) -> Made:
    ensure(type(parts[1]) in (tuple, list, Array) and len(parts[1]) == 2, "entries have two indices")
    values, rows, columns = _vectors(parts[0], *parts[1])
    ensure(columns._spec.shape[0] == values._spec.shape[0], "each value has its index")
    given = np.ones(1, values.dtype), np.zeros(1, rows.dtype), np.zeros(1, columns.dtype)
    like = make((given[0], given[1:]), shape=(3, 3))
    height, width = _shape((_reach(rows), _reach(columns)) if shape is None else shape)
    is_inside = (rows >= 0) & (rows < public(height)) & (columns >= 0) & (columns < public(width))
    ensure(xp.all(is_inside), "all entries lie inside the matrix")
    pattern = tuple([cast(x, arrays_of(like)[0].dtype) for x in (rows, columns)])
    m = Matrix("coo", (height, width), pattern, cast(values, _dtype_of(like)))
    return matrices.converted(m, format), like, given


def _from_compressed(make: Callable[..., Any], format: str, parts: tuple[Any, ...], shape: Any) -> Made:
    ensure(len(parts) == 3 and format in COMPRESSED, "CSR or CSC is made of data, indices and indptr")
    values, indices, starts = _vectors(*parts)
    given = np.ones(1, values.dtype), np.zeros(1, indices.dtype), np.array([0, 1], starts.dtype)
    like = make(given, shape=(1, 1))
    if shape is None:
        shape = (starts.shape[0] - 1, _reach(indices))[:: 1 if format == "csr" else -1]
    m = Matrix(format, _shape(shape), (starts, indices), values)
    ensure(starts._spec.shape[0] == m.shape[format == "csc"] + 1, "indptr has the right length")
    ensure((starts[0] == 0) & (starts[-1] == values.shape[0]), "indptr spans all the entries")
    return m, like, given


def _from_diagonals(make: Callable[..., Any], format: str, parts: tuple[Any, ...], shape: Any) -> Made:
    ensure(len(parts) == 2 and shape is not None, "diagonals come with their offsets and a shape")
    values, offsets = with_rank(array_of(parts[0]), 2), with_rank(array_of(parts[1]), 1)
    ensure(values.ndim == 2 and offsets.ndim == 1 and offsets.dtype.kind == "i", "offsets are integers")
    ensure(offsets._spec.shape[0] == values._spec.shape[0], "each diagonal has an offset")
    ensure(xp.sum(offsets[:, None] == offsets) == offsets.shape[0], "no offset is repeated")
    given = np.ones((1, 1), values.dtype), np.zeros(1, offsets.dtype)
    return Matrix(format, _shape(shape), (offsets,), values), make(given, shape=(3, 3)), given


def _from_dense(x: Array, format: str) -> Matrix:
    ensure(x.ndim == 2, "a matrix has two axes")
    shape = x._spec.shape[0], x._spec.shape[1]
    m = Matrix("coo", shape, places := tuple(xp.nonzero(x)), x[places], True)
    if matrices.is_differentiated(m):
        everywhere = xp.broadcast_arrays(iota(shape[0])[:, None], iota(shape[1]))
        m = matrices.beside(m, Matrix("coo", shape, tuple([each.ravel() for each in everywhere]), x.flatten(), True))
    return matrices.converted(m, format)


# Diagonals.


def _sparse(name: str) -> Any:
    import scipy.sparse

    return getattr(scipy.sparse, name)


def _diags(name: str, diagonals: Any, offsets: Any = 0, shape: Any = None, format: Any = None, **options: Any) -> Any:
    ensure(type(diagonals) in (Array, list, tuple), "diagonals are arrays and numbers")
    if _is_integer(offsets):
        bands, offsets = [array_of(diagonals)], [offsets]
    else:
        bands, offsets = [with_rank(array_of(band), 1) for band in diagonals], list(offsets)
    ensure(all(band.ndim == 1 for band in bands), "each diagonal is a vector")
    ensure(len(bands) == len(offsets) > 0 and all(map(_is_integer, offsets)), "each diagonal has an offset")
    # Releases that make floats of other dtypes warn of it.
    ensure("dtype" in options or any(x.dtype.kind in "fc" for x in bands), "diagonals are floats, or have a dtype")
    samples = [np.ones(1, band.dtype) for band in bands]
    like = asked(_sparse(name), samples, offsets=range(len(bands)), shape=(len(bands),) * 2, format=format, **options)
    if shape is None:
        shape = (bands[0].shape[0] + abs(offsets[0]),) * 2
    return _banded(like, _shape(shape), bands, list(map(extent_of, offsets)))


def _banded(like: Any, shape: Shape, bands: list[Array], offsets: list[Extent]) -> Any:
    """A band of one element is repeated."""
    (height, width), guards = shape, current().guards
    starts = [k if decide(k >= 0, current()) else 0 for k in offsets]
    lengths = [smaller(height + k - start, width - start, guards) for k, start in zip(offsets, starts, strict=True)]
    room: Extent = 0
    for at, k in enumerate(offsets):
        ensure(lengths[at] >= 0, "each diagonal meets the matrix")
        for other in offsets[:at]:
            ensure(k != other, "no offset is repeated")
        room = larger(room, smaller(height + k, width - k, guards) + starts[at], guards)
    values = xp.zeros((len(bands), public(room)), dtype=_dtype_of(like))
    for at, (band, start, length) in enumerate(zip(bands, starts, lengths, strict=True)):
        if not decide(band._spec.shape[0] == 1, current()):
            ensure(band._spec.shape[0] >= length, "each diagonal is long enough")
            band = band[: public(length)]
        values[at, public(start) : public(start + length)] = band
    m = Matrix("dia", shape, (array_of(list(map(public, offsets)), np.int32),), values)
    ensure(like.format in (*COMPRESSED, "coo", "dia"), f"the result is not of the format {like.format}")
    return built(like, matrices.converted(m, like.format))


@covers("diags")
def diags(diagonals: Any, offsets: Any = 0, shape: Any = None, format: Any = None, *dtype: Any, **options: Any) -> Any:
    return _diags("diags", diagonals, offsets, shape, format, **dict(zip(["dtype"], dtype, strict=False)), **options)


@covers("diags_array")
def diags_array(diagonals: Any, /, **options: Any) -> Any:
    ensure(options.keys() <= {"offsets", "shape", "format", "dtype"}, "diags_array gets its own arguments")
    return _diags("diags_array", diagonals, **options)


def _eye(name: str, m: Any, n: Any = None, k: Any = 0, dtype: Any = float, format: Any = None) -> Any:
    shape, k = _shape((m, m if n is None else n)), operator.index(k)
    like = asked(_sparse(name), 3, dtype=dtype, format=format)
    if k == 0 and like.format != "dia" and decide(shape[0] == shape[1], current()):
        first = iota(shape[0] + (like.format != "coo"))
        return built(like, Matrix(like.format, shape, (first, iota(shape[0])), xp.ones(m, dtype=_dtype_of(like)), True))
    return _banded(like, shape, [xp.ones(1, dtype=_dtype_of(like))], [k])


covers("eye")(partial(_eye, "eye"))
covers("eye_array")(lambda m, n=None, *, k=0, dtype=float, format=None: _eye("eye_array", m, n, k, dtype, format))
covers("identity")(lambda n, dtype="d", format=None: _eye("identity", n, n, 0, dtype, format))
