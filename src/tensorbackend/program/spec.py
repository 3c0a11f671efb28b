"""The type of a value: a dtype and a shape that may be symbolic."""

from __future__ import annotations

import ast
import math
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tensorbackend.errors import Phase, ShapeError, ShapeOverflowError
from tensorbackend.program.dtypes import DType, as_dtype
from tensorbackend.program.sizes import Extent, Shape, Size, Symbol, evaluate, maximum, minimum

MAX_RANK = 64

_OPERATORS: dict[type, Callable[[Any, Any], Extent]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


@dataclass(frozen=True, init=False, repr=False)
class AtMost:
    """An axis whose length comes from data and is at most `extent`."""

    extent: Extent

    def __init__(self, extent: Extent | str) -> None:
        object.__setattr__(self, "extent", as_extent(extent))

    def __repr__(self) -> str:
        return f"<={self.extent}"


_KEPT = (Size, AtMost, type(None))
"""The axes that need no conversion."""


@dataclass(frozen=True, init=False, repr=False, slots=True)
class Spec:
    """A dtype and a shape: `Spec("float64", ("n", 3))`.

    An axis is an int, a name, an expression such as "2*n + 1", `AtMost(extent)`, or None when nothing is known.
    """

    dtype: DType
    # Inside a program every axis is an extent: recording gives each bounded or unknown one a symbol.
    shape: Shape

    def __init__(self, dtype: Any, shape: Iterable[Extent | str | AtMost | None] = ()) -> None:
        if type(shape) is not tuple and (not isinstance(shape, Iterable) or isinstance(shape, str)):
            raise ShapeError(f"a shape is a tuple of axes, such as ('n', 3), but got {shape!r}")
        axes = tuple([axis if isinstance(axis, _KEPT) else as_extent(axis) for axis in shape])
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "shape", axes)
        check_addressable([axis if isinstance(axis, int) else 1 for axis in axes], self.dtype, axes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if axis is None else str(axis) for axis in self.shape)}]"


def concrete_shape(spec: Spec, sizes: Mapping[Symbol, int]) -> tuple[int, ...]:
    return tuple([evaluate(extent, sizes) for extent in spec.shape])


def check_addressable(lengths: list[int], dtype: DType, shape: object, phase: Phase = "trace") -> None:
    """Refuse a shape that no array can have. As in NumPy, an empty axis does not excuse the others."""
    if len(lengths) > MAX_RANK:
        raise ShapeError(f"an array has at most {MAX_RANK} axes, but this shape has {len(lengths)}", phase=phase)
    count = math.prod(filter(None, lengths))
    if count * dtype.itemsize > sys.maxsize:
        raise ShapeOverflowError(
            f"shape {shape} overflows: {count} elements of {dtype} take {count * dtype.itemsize} bytes, "
            f"and an array can address at most {sys.maxsize}",
            phase=phase,
        )


def as_extent(axis: Any) -> Extent:
    """An int that is not negative, a size, or the size that a text such as "n + 1" spells."""
    if type(axis) is int and axis >= 0:
        return axis
    if isinstance(axis, str):
        try:
            axis = Symbol(axis).size if axis.isidentifier() else _parse(ast.parse(axis.strip(), mode="eval").body)
        except (SyntaxError, ValueError, ZeroDivisionError, RecursionError):
            raise ShapeError(f"{axis!r} is not a size. Use names, integers, + - * // %, min and max.") from None
    axis = getattr(axis, "_extent", axis)  # What `x.shape` holds while tracing.
    if isinstance(axis, Size):
        return axis
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise ShapeError(f"an axis is an int, a name, AtMost(...) or None, but got {axis!r}")
    if (length := operator.index(axis)) < 0:
        raise ShapeError(f"negative dimensions are not allowed, but got {length}")
    return length


def _parse(node: ast.expr) -> Extent:
    match node:
        case ast.Name(name):
            return Symbol(name).size
        case ast.Constant(int(value)):
            return int(value)
        case ast.UnaryOp(ast.USub(), operand):
            return -_parse(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_parse(left), _parse(right))
        case ast.Call(ast.Name("min" | "max" as name), arguments, []) if arguments:
            return (minimum if name == "min" else maximum)(*map(_parse, arguments))
    raise SyntaxError
