"""Calls outside a trace that go straight to the library, whose arrays then hold the data, the views and the writes.

That is possible where the library's meaning is ours, which is so for NumPy. A call that is at all unusual, or that
the library refuses, is composed from primitives instead, which gives the answer or our own error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.program.dtypes import DTYPES
from tensorbackend.runtime.context import Context, current_context

if TYPE_CHECKING:
    from tensorbackend.tracing.array import Array

BUILDING: set[int] = set()
"""The `ProgramBuilder`s that are open. Their values may be written to eager arrays, which the library cannot hold."""

_SUPPORTED = frozenset(DTYPES.values())
_SCALARS = frozenset(dtype.type for dtype in map(np.dtype, np.typecodes["All"]) if dtype in _SUPPORTED)
_AS_THEY_ARE = frozenset(
    {bool, int, float, complex, str, range, type, type(None), type(...), *_SCALARS, *map(type, _SUPPORTED)}
)
_BOUNDS = frozenset({int, type(None), *_SCALARS})
_new = object.__new__
_REFUSALS = (TypeError, ValueError, IndexError, AttributeError, OverflowError, NotImplementedError)
"""The library raises these before it has written anything."""


class _Declined(Exception):
    """The call has to be composed."""


def call_directly(
    ours: type[Array],
    function: Callable[..., Any] | str,
    args: Sequence[Any],
    kwargs: dict[str, Any] | None = None,
    context: Context | None = None,
) -> Any:
    """What `function`, or the namespace's of that name, gives, with arrays of ours. NotImplemented if declined."""
    if BUILDING:
        return NotImplemented
    operands: list[Any] = []
    try:
        args = _unwrapped(ours, args, operands)
        if kwargs and not _AS_THEY_ARE.issuperset(map(type, kwargs.values())):
            kwargs = dict(zip(kwargs, _unwrapped(ours, kwargs.values(), operands), strict=True))
        varies = False
        for x in operands:
            if type(x) is not ours:
                varies = True
                continue
            if context is None:
                context = x._context
            elif context is not x._context and context._backend is not x._context._backend:
                return NotImplemented
            varies = varies or x._varies
        if context is None:
            context = current_context()
        if not context._is_direct:
            return NotImplemented
        is_standard = type(function) is str
        call: Any = getattr(context._xp, function) if is_standard else function  # type: ignore[arg-type]
        answer = call(*args, **kwargs) if kwargs else call(*args)
        return _wrapped(ours, answer, operands, context, varies, is_standard)
    except (_Declined, *_REFUSALS):
        return NotImplemented


def _unwrapped(ours: type[Array], items: Iterable[Any], operands: list[Any]) -> list[Any]:
    """`items` as the library takes them. Adds the arrays to `operands`, ours and the library's."""
    plain = []
    for item in items:
        kind = type(item)
        if kind is ours:
            operands.append(item)
            if (data := item._data) is None and (data := item._lent()) is None:
                raise _Declined
            plain.append(data)
        elif kind in _AS_THEY_ARE or (
            kind is slice and type(item.start) in _BOUNDS and type(item.stop) in _BOUNDS and type(item.step) in _BOUNDS
        ):
            plain.append(item)
        elif kind is tuple or kind is list:
            plain.append(item if _AS_THEY_ARE.issuperset(map(type, item)) else kind(_unwrapped(ours, item, operands)))
        elif kind is slice:
            plain.append(slice(*_unwrapped(ours, (item.start, item.stop, item.step), operands)))
        elif kind is np.ndarray and item.dtype in _SUPPORTED:
            operands.append(item)
            plain.append(item)
        else:
            raise _Declined
    return plain


def _wrapped(
    ours: type[Array], answer: Any, operands: list[Any], context: Context, varies: bool, is_standard: bool
) -> Any:
    kind = type(answer)
    if kind is np.ndarray:
        for x in operands:
            if x is answer:
                if not is_standard:
                    return x  # As `out` is.
                answer = x.view()  # The caller may go on to change the shape or the flags of their own.
            elif type(x) is ours and x._data is answer:
                return x
        if answer.dtype not in _SUPPORTED:
            raise _Declined
    elif kind not in _SCALARS:
        if not isinstance(answer, tuple) and not (kind is list and answer and type(answer[0]) is np.ndarray):
            return answer
        parts = [_wrapped(ours, part, operands, context, varies, is_standard) for part in answer]
        return kind(parts) if kind in (tuple, list) else kind(*parts)
    x = _new(ours)
    x._data = answer
    x._context = context
    x._varies = varies
    return x
