"""`tb.einsum`, and `np.einsum` while tracing."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.contraction.equation import equation_for, split_arguments
from tensorbackend.contraction.lowering import contract
from tensorbackend.errors import ShapeError
from tensorbackend.numpy_api.arguments import check_cast, copy_in_order, deliver, dtype_of, order_letter, unboxed
from tensorbackend.program.dtypes import as_dtype
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import failure
from tensorbackend.tracing.trace import CURRENT


def einsum(equation: Any, *operands: Any, optimize: Any = "auto") -> Any:
    """Contract any number of operands."""
    answer = _numpy_einsum(equation, *operands, optimize=optimize)
    is_plain = CURRENT.get() is None and not any(type(x) is Array for x in (equation, *operands))
    return answer._concrete()[()] if is_plain else answer


@implements("einsum")
def _numpy_einsum(
    *arguments: Any, out: Any = None, dtype: Any = None, order: str = "K", casting: str = "safe", optimize: Any = False
) -> Any:
    terms, output, given = split_arguments(arguments)
    operands = [as_array(x) for x in given]
    try:
        equation = equation_for(terms, output, [x.ndim for x in operands])
    except ShapeError as error:
        raise failure(error, "einsum", *operands) from None
    dtypes = {x.dtype for x in operands} | ({out.dtype} if out is not None else set())
    common = as_dtype(np.result_type(*dtypes)) if dtype is None else dtype_of(dtype)
    for x in operands:
        check_cast(x.dtype, common, casting)
    answer = contract(equation, [cast(x, common) for x in operands], optimize)
    if (letter := order_letter(order, "K")) != "K":
        answer = copy_in_order(answer, letter)
    return deliver(unboxed(answer), out, "einsum", casting)
