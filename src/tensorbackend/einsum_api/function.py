"""`tb.einsum`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tensorbackend.einsum.equation import (
    Term,
    split_arguments,
)
from tensorbackend.einsum.paths import strategy_of
from tensorbackend.einsum.structured import is_structured, through_payloads
from tensorbackend.einsum_api.sliced import contract_in_slices
from tensorbackend.jit.function import jit
from tensorbackend.numpy_api.arguments import (
    unboxed,
)
from tensorbackend.numpy_api.einsum import contracted, parsed_call
from tensorbackend.program.dtypes import as_dtype
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import as_array, is_numeric, like_given
from tensorbackend.tracing.trace import CURRENT
from tensorbackend.tracing.ufuncs import common_dtype


def einsum(
    equation: Any, *operands: Any, optimize: Any = "auto", memory_limit: int | None = None, executor: Any = None
) -> Any:
    """The contraction of any number of operands, as in `np.einsum`, but with any characters or integers as labels.

    `optimize` is the name of an opt_einsum search, a path in its form, or an optimiser. The result's axes may lie in
    memory in any order. With one operand and nothing to sum, it is a view. A `StructuredTensor` costs what its payload
    does, and the result is one too if such operands tie some of its axes together.

    `memory_limit` is the largest intermediate in bytes: the work is cut into slices to meet it. They run on `executor`,
    which is a `dask.distributed.Client` or a `concurrent.futures` executor, or else here.
    """
    terms, output, given = split_arguments((equation, *operands))
    if any(map(is_structured, given)):
        plain = partial(einsum, optimize=optimize, memory_limit=memory_limit, executor=executor)
        return through_payloads(plain, terms, output, given)
    strategy = strategy_of(optimize)
    if (trace := CURRENT.get()) is not None and (capture := trace.root.frontend) is not None:
        strategy = capture.payload(strategy)
    if memory_limit is not None or executor is not None:
        parsed, arrays = parsed_call(terms, output, given)
        answer = unboxed(contract_in_slices(parsed, arrays, common_dtype(*arrays), strategy, memory_limit, executor))
        return like_given(answer, *given)
    if trace is not None:
        return contracted(terms, output, given, strategy)
    compiled = _compiled if isinstance(strategy, Hashable) else _compiled.__wrapped__
    return compiled(tuple(terms), output, strategy)(*map(_as_operand, given))


@lru_cache(maxsize=256)
def _compiled(terms: tuple[Term, ...], output: Term | None, strategy: Any) -> Callable[..., Any]:
    def einsum(*operands: Any) -> Any:
        # `jit` may run this as it is, on plain arrays.
        return like_given(contracted(terms, output, operands, strategy), *operands)

    return jit(einsum)


def _as_operand(x: Any) -> Any:
    """A number or an array: `jit` would take a list apart, and only warn of a dtype that it cannot hold."""
    if type(x) is np.ndarray:
        as_dtype(x.dtype)
        return x
    if type(x) is Array or (is_numeric(x) and not isinstance(x, np.ndarray)):
        return x
    converted = as_array(x)
    return converted if converted._value.trace is not None else converted._concrete()
