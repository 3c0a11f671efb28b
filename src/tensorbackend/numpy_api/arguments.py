"""The arguments that many of NumPy's functions share: `out`, `order`, `dtype`, `axis` and `device`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.ops.checks import Require
from tensorbackend.ops.elementwise import ChainMultiply
from tensorbackend.ops.reductions import Min, Sum
from tensorbackend.program.dtypes import BOOL, DTYPES, INT64, DType, as_dtype
from tensorbackend.program.sizes import Shape
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.layout import (
    arranged,
    copy,
    failure,
    is_contiguous,
    kept_order,
    trace_for,
)
from tensorbackend.tracing.symint import holds
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import elementwise, reduced, store

MISSING: Any = object()
"""The default of an argument for which None means something."""


def dtype_of(dtype: Any) -> DType:
    """The dtype that an argument names. One that a result could not have is refused."""
    named = np.dtype(dtype)
    if named not in DTYPES.values():
        raise refuse(f"dtype {named} is not supported")
    return as_dtype(named)


def array_of(obj: Any, dtype: Any = None) -> Array:
    """As `as_array`, but never a scalar: what NumPy's functions do to their operands first."""
    x = as_array(obj, None if dtype is None else dtype_of(dtype))
    return x if x._kind is Kind.ARRAY else arranged(x, ())


def indices_of(obj: Any) -> Array:
    """As `as_array`, but an empty list holds integers rather than floats."""
    return as_array(obj, INT64 if isinstance(obj, list | tuple) and not obj else None)


def unboxed(x: Array) -> Array:
    """A scalar in place of a 0-d array."""
    return x if x.ndim else x[()]


def kind_kept(x: Array, original: Array) -> Array:
    """What a method gives that leaves a scalar a scalar, and a 0-d array an array."""
    return x if original._kind is Kind.ARRAY else unboxed(x)


def on_axis(axis: int, item: Any) -> tuple[Any, ...]:
    """The key that applies `item` to one axis."""
    return (*[slice(None)] * axis, item)


def same_shape(x: Array, shape: Shape) -> bool:
    """For where a different shape is an error."""
    return x.ndim == len(shape) and all(holds(a == b, trace_for(x)) for a, b in zip(x._spec.shape, shape, strict=True))


def lacking(x: Array, zeros: Array) -> Array:
    """`x`, from which `zeros` have been left out. Its derivatives in them are NaN, rather than a false zero."""
    terms = elementwise(ChainMultiply(), zeros, as_array(np.nan, zeros.dtype))
    return x + reduced(Sum, terms, range(zeros.ndim))


def require(condition: Array, problem: str) -> None:
    """Raise a `ValueError` on every call on which some element of `condition` is false."""
    apply(Require("value", problem), reduced(Min, condition, range(condition.ndim))._value)


def target_of(out: Any, name: str) -> Array:
    """An argument that is to be written to."""
    target = as_array(out) if hasattr(out, "shape") else None
    if target is None or target._kind is not Kind.ARRAY:
        raise DTypeError(f"{name} can only write to an array, not to {out.__class__.__name__}")
    return target


def deliver(new: Array, out: Any, name: str, casting: str = "unsafe") -> Any:
    """`new`, or `out` once it holds that. The shapes must be the same."""
    if out is None:
        return new
    target = target_of(out, name)
    if not same_shape(target, new._spec.shape):
        raise failure(ShapeError("the output array has the wrong shape"), name, target, new)
    store(target, new, name, casting=casting)
    return out


def mask_of(where: Any) -> Array:
    """A `where=` argument. Unlike a list, an array must be of bools already."""
    if hasattr(where, "dtype") and where.ndim and where.dtype != BOOL:
        raise DTypeError(f"where= must be an array of bool, not of {where.dtype}")
    return as_array(where, BOOL)


def check_cast(source: DType, target: DType, casting: Any) -> None:
    if casting == "same_value":
        raise refuse("casting='same_value' is not supported")
    if not np.can_cast(source, target, casting):
        raise DTypeError(f"cannot cast array data from {source} to {target} according to the rule {casting!r}")


def one_of(name: str, given: Any, choices: Sequence[Any]) -> None:
    if given not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, not {given!r}")


def order_letter(order: Any, default: str, allowed: str = "CFAK") -> str:
    if order is not None and not isinstance(order, str):
        raise DTypeError(f"order must be str, not {type(order).__name__}")
    letter = default if order is None else order.upper()
    one_of("order", letter, tuple(allowed))
    return letter


def is_fortran(x: Array) -> bool:
    """Whether `x` lies in Fortran order with no gaps."""
    return is_contiguous(arranged(x, range(x.ndim)[::-1]))


def axes_in_order(x: Array, letter: str) -> tuple[int, ...]:
    """The axes, outermost first, of a new array that lies as an `order=` argument says."""
    if letter == "K":
        return kept_order(x)
    backwards = letter == "F" or (letter == "A" and not is_contiguous(x) and is_fortran(x))
    return tuple(range(x.ndim))[:: -1 if backwards else 1]


def lies_in_order(x: Array, letter: str) -> bool:
    return letter == "K" or (letter != "F" and is_contiguous(x)) or (letter != "C" and is_fortran(x))


def copy_in_order(x: Array, letter: str = "C") -> Array:
    return copy(x, axes_in_order(x, letter))


def is_sequence(given: Any) -> bool:
    return isinstance(given, list | tuple | range) or getattr(given, "ndim", 0) > 0
