"""Calls an op's `vjp`, and checks the number, dtypes and shapes of what it gives."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

from tensorbackend import array_api as xp
from tensorbackend.errors import DTypeError, ShapeError, UnsupportedError
from tensorbackend.frontend import followed
from tensorbackend.ops.linalg import Cholesky, Expm, Inverse, Lu, Qr, Solve, SolveTriangular
from tensorbackend.ops.products import MatMul
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Op, is_builtin, name_of
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import Shape
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.convert import as_kept
from tensorbackend.tracing.symint import holds
from tensorbackend.tracing.trace import CURRENT, Value
from tensorbackend.transforms.cotangents import zeros

_MATRIX_FUNCTIONS = (Cholesky, Expm, Inverse, Lu, Qr, Solve, SolveTriangular)
"""Their rules spread an infinity or a NaN over its whole matrix, even from a cotangent of zero."""


def apply_rule(
    node: Node,
    cotangents: Sequence[Value | None],
    results: Sequence[Value],
    operands: Sequence[Value],
    wanted: Sequence[bool],
    *,
    has_zeros: bool,
) -> list[Value | None]:
    """The cotangent of each `wanted` operand. `has_zeros` says that parts of the results may have been dropped."""
    op, where = node.op, f"\n  at {node.site}" if node.site else ""
    if type(op).vjp is Op.vjp:
        raise UnsupportedError(
            f"{name_of(op)} has no derivative. Define vjp on {type(op).__name__}, wrap it in custom_vjp, "
            f"or pass its operands through stop_gradient.{where}"
        )
    if not is_builtin(op):
        # Our own rules skip the results that are unused. A user's should not have to.
        cotangents = [given or zeros(value.spec) for given, value in zip(cotangents, results, strict=True)]
    cotangent: Any = tuple([None if value is None else wrap(value) for value in cotangents])
    result: Any = tuple(map(wrap, results))
    arrays = list(map(wrap, operands))
    if len(results) == 1 and not _gives_tuple(op, operands):
        cotangent, result = cotangent[0], result[0]
    if has_zeros and isinstance(op, MatMul):
        arrays = op.without_dropped(xp, cotangent, *arrays)
    if has_zeros and isinstance(op, Solve | SolveTriangular):
        # Each right-hand side is a problem of its own.
        axis = -1 if isinstance(op, SolveTriangular) and op.from_right else -2
        result = xp.where(xp.isfinite(result) | xp.any(cotangent != 0, axis=axis, keepdims=True), result, 0)
    terms = (type(op).vjp if is_builtin(op) else followed(type(op).vjp))(op, xp, cotangent, result, *arrays)
    if has_zeros and isinstance(op, _MATRIX_FUNCTIONS):
        terms = _without_dropped_matrices(terms, [wrap(value) for value in cotangents if value is not None])
    rule = f"the vjp of {name_of(op)}"
    require_count(terms, len(operands), rule, where)
    return [
        fitted(term, value.spec, f"{rule} for operand {position}", where) if term is not None and is_wanted else None
        for position, (term, value, is_wanted) in enumerate(zip(terms, operands, wanted, strict=True))
    ]


def _without_dropped_matrices(terms: Sequence[Array | None], cotangents: Sequence[Array]) -> list[Array | None]:
    """`terms`, with zeros for the infinities and NaNs of each matrix whose results are all unused."""
    is_used = reduce(xp.logical_or, [xp.any(x != 0, axis=(-2, -1), keepdims=True) for x in cotangents])
    return [None if term is None else xp.where(is_used | xp.isfinite(term), term, 0) for term in terms]


def _gives_tuple(op: Op, operands: Sequence[Value]) -> bool:
    """Whether an op with one result has it in a tuple. None of ours does."""
    return not is_builtin(op) and isinstance(op.infer(Guards(), *[value.spec for value in operands]), tuple)


def require_count(terms: Any, count: int, rule: str, where: str = "") -> None:
    if type(terms) not in (tuple, list) or len(terms) != count:
        gave = f"{len(terms)}" if type(terms) in (tuple, list) else "no tuple"
        raise DTypeError(f"{rule} must return a tuple of {count}, a cotangent or None for each, but gave {gave}{where}")


def fitted(array: Any, spec: Spec, what: str, where: str = "") -> Value:
    """The value of a tangent or a cotangent, which must have that spec. A Python number takes its dtype."""
    value = as_kept(array, spec.dtype)._value
    require_like(value.spec, spec, what, where)
    return value


def require_like(spec: Spec, wanted: Spec, what: str, where: str = "") -> None:
    trace = CURRENT.get()
    assert trace is not None
    if spec.dtype != wanted.dtype:
        raise DTypeError(f"{what} must be {wanted.dtype}, but is {spec.dtype}{where}")
    if spec.ndim != wanted.ndim or not all(
        length is other or holds(length == other, trace, what)
        for length, other in zip(spec.shape, wanted.shape, strict=True)
    ):
        raise ShapeError(f"{what} must have shape {shown_shape(wanted)}, but has {shown_shape(spec)}{where}")


def shown_shape(spec: Spec) -> Shape:
    """The shape at the example sizes, where there are any."""
    trace = CURRENT.get()
    assert trace is not None
    return tuple(map(trace.guards._shown, spec.shape))
