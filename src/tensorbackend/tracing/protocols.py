"""How NumPy's own functions reach ours."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np

from tensorbackend.errors import ArgumentError
from tensorbackend.program.dtypes import UnsupportedDTypeError, is_supported
from tensorbackend.runtime.context import to_host
from tensorbackend.tracing.array import FUNCTIONS, Array, Kind, implements, in_trace, unchanged, wrap
from tensorbackend.tracing.convert import as_array, constant
from tensorbackend.tracing.direct import call_directly
from tensorbackend.tracing.foreign_ufuncs import foreign_ufunc
from tensorbackend.tracing.layout import copy
from tensorbackend.tracing.nested import mapped
from tensorbackend.tracing.numbers import look_at
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import CURRENT, check_alive, refuse
from tensorbackend.tracing.ufuncs import COMPOSED, UFUNCS, ufunc

_CONSTANTS = (np.empty_like, np.zeros_like, np.ones_like)
"""What these give holds none of their operand's data, so it follows other data to any device."""


def numpy_name(function: Callable[..., Any]) -> str:
    """The key in `FUNCTIONS` of one of NumPy's functions: "sum", "linalg.svd"."""
    return f"{function.__module__}.{function.__name__}".removeprefix("numpy.")


@implements("ndarray.__array_function__")
def _array_function(x: Any, function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    is_direct = CURRENT.get() is None and (function is not np.put or x._kind is Kind.ARRAY)  # It would drop the write.
    if is_direct and (answer := call_directly(Array, function, args, kwargs)) is not NotImplemented:
        if function in _CONSTANTS:
            answer._varies = False
        return answer
    name = numpy_name(function)
    if name in FUNCTIONS:
        with _unless_beyond_us():
            return in_trace(FUNCTIONS[name], *args, **kwargs)
    return leave_to(function, f"np.{name}", args, kwargs)


@implements("ndarray.__array_ufunc__")
def _array_ufunc(x: Any, function: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    call = getattr(function, method)
    if CURRENT.get() is None and (answer := call_directly(Array, call, inputs, kwargs)) is not NotImplemented:
        return answer
    with _unless_beyond_us():
        return call_ufunc(function, method, inputs, kwargs)
    return leave_to(call, f"the ufunc {function.__name__}", inputs, kwargs)


def _unless_beyond_us() -> AbstractContextManager[None]:
    """An eager call is left to NumPy if it meets objects, strings or dates, as those of a plotting library do."""
    return suppress(UnsupportedDTypeError) if CURRENT.get() is None else nullcontext()


def call_ufunc(function: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A ufunc's method, with the arguments as `__array_ufunc__` receives them."""
    name = function.__name__
    is_numpys = getattr(np, name, None) is function
    if is_numpys and (name in UFUNCS or name in COMPOSED):
        if method == "__call__" and not kwargs:
            return in_trace(ufunc, name, *inputs)
        if handler := FUNCTIONS.get(f"ufunc.{method}"):
            return handler(function, *inputs, **kwargs)
    elif not is_numpys and (answer := foreign_ufunc(function, method, *inputs, **kwargs)) is not NotImplemented:
        return answer
    return leave_to(getattr(function, method), f"the ufunc {name}", inputs, kwargs)


def leave_to(function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Let a pure function that we lack do its own work, which it can if its arguments are the same on every call."""

    def plain(leaf: Any) -> Any:
        if type(leaf) is SymInt:
            return int(leaf)
        if type(leaf) is not Array:
            return leaf
        if leaf._storage.value.trace is None and CURRENT.get() is None:
            return to_host(leaf)
        if not _can_lend(leaf):
            raise refuse(f"{name} is not supported on traced arrays")
        data = _lend(leaf, name)
        return data if leaf._kind is Kind.ARRAY else data.item() if leaf._kind is Kind.NUMBER else data[()]

    args, kwargs = mapped(plain, (args, kwargs))
    return as_traced(function(*args, **kwargs))


def as_traced(answer: Any) -> Any:
    """What a library gave, with an array of ours for each of NumPy's."""

    def ours(leaf: Any) -> Any:
        is_numeric = type(leaf) is np.ndarray and is_supported(leaf.dtype)
        return wrap(constant(leaf.copy())) if is_numeric else leaf

    return mapped(ours, answer, opens=False)


@implements("ndarray.__array__")
def _to_numpy(x: Array, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    if type(x._data) is np.ndarray:
        return np.array(x._data.view(), dtype, copy=copy)  # A view, whose shape and flags are the caller's to change.
    if x._data is not None and copy is not False:
        return np.array(x._data, dtype)
    if x._storage.value.trace is None:
        return np.array(to_host(x), dtype, copy=copy)
    check_alive(x._storage.value.trace)
    if not _can_lend(x):
        raise refuse("code that cannot be traced asks for the data of a traced array")
    if copy is False:
        raise ArgumentError("a traced array cannot be converted without a copy")
    if x._kind is Kind.NUMBER:
        return np.array(look_at(x).item(), dtype)  # Unlike an array, a Python number has to fit.
    return np.array(look_at(x), dtype) if copy else np.asarray(_lend(x, "np.asarray"), dtype)


def _can_lend(x: Array) -> bool:
    return not x._value.varies or x._kind is Kind.NUMBER


def _lend(x: Array, name: str) -> np.ndarray:
    """The data of `x` for code that may keep a view of them. Neither side would see the other's writes."""
    data = look_at(x).view()
    data.flags.writeable = False
    if x._kind is Kind.ARRAY:
        x._storage.unwritable = f"was handed to {name}"
    return data


@implements("ndarray.__copy__", "ndarray.__deepcopy__")
def _copy(x: Array, memo: Any = None) -> Array:
    return copy(x) if x._kind is Kind.ARRAY else unchanged(x)


@implements("ndarray.__reduce_ex__")
def _reduce(x: Array, protocol: int) -> tuple[Any, ...]:
    return as_array, (to_host(x),)
