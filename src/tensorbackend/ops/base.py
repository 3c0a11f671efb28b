"""What the primitives' `infer` methods share.

Primitives are strict: they neither broadcast nor promote, and their axes are already normalised. Those conveniences
belong to the namespace. In `evaluate`, `xp` is the backend's namespace with some additions (`runtime.namespace`),
chiefly `xp.call(function, *arrays, **options)` for what the standard cannot express.
"""

from __future__ import annotations

from collections.abc import Iterable

from tensorbackend.errors import AxisError, DTypeError, ShapeError
from tensorbackend.program.guards import Guards
from tensorbackend.program.sizes import Shape
from tensorbackend.program.spec import Spec

_KINDS = {"b": "bool", "i": "integer", "u": "integer", "f": "real", "c": "complex"}


def require_kind(x: Spec, kinds: str) -> None:
    """`kinds` holds NumPy's letters for them: "b", "i", "u", "f", "c"."""
    if x.dtype.kind not in kinds:
        raise DTypeError(f"needs {' or '.join(dict.fromkeys(_KINDS[kind] for kind in kinds))} operands, not {x.dtype}")


def require_same_dtype(first: Spec, *others: Spec) -> None:
    for other in others:
        if other.dtype != first.dtype:
            raise DTypeError(f"needs one dtype, but got {first.dtype} and {other.dtype}")


def require_shape(guards: Guards, shape: Shape, wanted: Shape) -> None:
    if shape is wanted:
        return
    if len(shape) != len(wanted):
        raise ShapeError(f"needs {len(wanted)} axes, but got {len(shape)}")
    for extent, other in zip(shape, wanted, strict=True):
        if extent is not other:
            guards.require(extent == other)


def require_axes(x: Spec, axes: Iterable[int]) -> None:
    axes = list(axes)
    if len(set(axes)) != len(axes) or not all(0 <= axis < x.ndim for axis in axes):
        raise AxisError(f"needs distinct axes of an array of dimension {x.ndim}, but got {tuple(axes)}")


def require_lengths(guards: Guards, shape: Shape) -> None:
    for extent in shape:
        guards.require(extent >= 0, "negative dimensions are not allowed")
