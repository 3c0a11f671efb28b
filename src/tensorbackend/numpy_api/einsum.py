"""`np.einsum`, with its dtypes, views and orders in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorbackend.einsum.equation import (
    Equation,
    Label,
    Term,
    equation_for,
    require_numpy_labels,
    split_arguments,
)
from tensorbackend.einsum.operands import Operands, contract
from tensorbackend.einsum.structured import as_numpy_einsum, is_structured
from tensorbackend.errors import ShapeError
from tensorbackend.numpy_api.arguments import (
    array_of,
    check_cast,
    dtype_of,
    is_fortran,
    order_letter,
    target_of,
    unboxed,
)
from tensorbackend.ops import installed
from tensorbackend.ops.views import inverse
from tensorbackend.program.dtypes import DTYPES, DType
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import cast
from tensorbackend.tracing.layout import arranged, copy, failure, memory_order
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import common_dtype, store

_MOST_OPERANDS_SHOWN = 8


def contracted(terms: Sequence[Term], output: Term | None, given: Sequence[Any], strategy: Any) -> Array:
    """As NumPy's with no options, but for any labels and in any order in memory."""
    equation, operands = parsed_call(terms, output, given)
    if _is_view(equation):
        return _view(equation, operands)
    return unboxed(_computed(equation, operands, common_dtype(*operands), strategy))


@implements("einsum")
def _numpy_einsum(
    *arguments: Any, out: Any = None, dtype: Any = None, order: Any = "K", casting: Any = "safe", optimize: Any = False
) -> Any:
    if arguments and isinstance(arguments[0], bytes):
        arguments = arguments[0].decode("ascii"), *arguments[1:]
    terms, output, given = split_arguments(arguments)
    if any(map(is_structured, given)):
        options = {"dtype": dtype, "order": order, "casting": casting, "optimize": optimize}
        return as_numpy_einsum(_numpy_einsum, arguments, out=out, **options)
    require_numpy_labels([*terms, output or ()], isinstance(arguments[0], str))
    equation, operands = parsed_call(terms, output, given)
    letter = order_letter(order, "K")
    is_cast = dtype is not None and dtype_of(dtype) != operands[0].dtype and not installed.einsum_views_ignore_dtype()
    if out is None and _is_view(equation) and not is_cast:
        return _view(equation, operands)
    targets = [] if out is None else [target_of(out, "einsum")]
    common = common_dtype(*operands, *targets) if dtype is None else dtype_of(dtype)
    for x in operands + targets:
        check_cast(x.dtype, common, casting)
    if optimize and dtype is None and _has_narrow_steps(equation, operands, common):
        raise refuse(
            f"np.einsum with optimize= may add up bools or small integers as they are. Convert them to {common}"
        )
    axes = _result_order(equation, operands, letter)
    ordered = equation._replace(output=tuple([equation.output[axis] for axis in axes]))
    # Where NumPy optimises, the order is whatever its last product leaves.
    keeps_order = out is None and (letter != "K" or optimize is False)
    answer = arranged(_computed(ordered, operands, common, optimize, keeps_order=keeps_order), inverse(axes))
    if out is None:
        # Optimised, NumPy gives a 0-d array rather than a scalar if its last step is a product of matrices.
        is_optimised = optimize is not False and len(operands) > 1 and not answer.ndim
        if is_optimised and installed.optimised_einsum_gives_arrays(is_connected=_is_connected(equation)):
            return answer
        return unboxed(answer)
    if answer.ndim != targets[0].ndim:
        raise failure(ShapeError("the output array has the wrong number of axes"), "einsum", targets[0], answer)
    store(targets[0], answer, "einsum", casting=casting)
    return out


def parsed_call(terms: Sequence[Term], output: Term | None, given: Sequence[Any]) -> tuple[Equation, list[Array]]:
    operands = [array_of(x) for x in given]
    try:
        return equation_for(terms, output, [x.ndim for x in operands]), operands
    except ShapeError as error:
        raise failure(error, "einsum", *operands[:_MOST_OPERANDS_SHOWN]) from None


def _has_narrow_steps(equation: Equation, operands: Sequence[Array], common: DType) -> bool:
    """Whether NumPy, which gives each step of a path the dtype of its own operands, may wrap around in one."""
    is_narrow = [x.dtype.kind in "biu" and x.itemsize < 8 and x.dtype != common for x in operands]
    narrow = [x.dtype.kind for x, is_so in zip(operands, is_narrow, strict=True) if is_so]
    if len(operands) > 2 and len(narrow) > 1 and set(narrow) != {"b"}:
        return True
    wide = [term for term, is_so in zip(equation.terms, is_narrow, strict=True) if not is_so]
    return len(operands) > 1 and bool(set().union(*equation.terms).difference(equation.output, *wide))


def _is_view(equation: Equation) -> bool:
    return len(equation.terms) == 1 and set(equation.terms[0]) == set(equation.output)


def _is_connected(equation: Equation) -> bool:
    """Whether there are several operands, and shared labels join them all."""
    parts: list[set[Label]] = []
    for term in equation.terms:
        touched = [part for part in parts if not part.isdisjoint(term)]
        parts = [*(part for part in parts if part.isdisjoint(term)), set(term).union(*touched)]
    return len(parts) == 1 and len(equation.terms) > 1


def _view(equation: Equation, operands: Sequence[Array]) -> Array:
    return unboxed(Operands(equation, operands).tensors[0].viewed(equation.output))


def _computed(
    equation: Equation, operands: Sequence[Array], dtype: DType, optimize: Any, *, keeps_order: bool = False
) -> Array:
    """A new array. As in NumPy, float16 is summed in float32."""
    wide = DTYPES["float32"] if dtype == np.float16 else dtype
    answer = contract(equation, [cast(cast(x, dtype), wide) for x in operands], optimize, keeps_order=keeps_order)
    if len(operands) == 1:
        answer = copy(answer, tuple(range(answer.ndim)) if keeps_order else None)
    return cast(answer, dtype)


def _result_order(equation: Equation, operands: Sequence[Array], letter: str) -> tuple[int, ...]:
    """The axes of NumPy's result, from the outermost in memory."""
    axes = tuple(range(len(equation.output)))
    if letter == "F" or (letter == "A" and all(map(is_fortran, operands))):
        return axes[::-1]
    if letter != "K" or len(axes) < 2:
        return axes
    summed = sorted({label for term in equation.terms for label in term} - set(equation.output), key=str)
    views = [tensor.viewed([*equation.output, *summed]) for tensor in Operands(equation, operands).tensors]
    return tuple([axis for axis in memory_order(*views) if axis in axes])
