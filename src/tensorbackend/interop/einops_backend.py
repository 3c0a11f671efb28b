"""einops finds its backends among the subclasses of its own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import einops
from einops._backends import NumpyBackend

from tensorbackend import array_api as xp
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.symint import trace_in


class Backend(NumpyBackend):
    """NumPy's functions reach ours."""

    framework_name = "tensorbackend"

    def is_appropriate_type(self, tensor: Any) -> bool:
        return type(tensor) is Array


class _Standard(NamedTuple):
    """An array that is to be treated as `einops.array_api` treats it."""

    array: Array


def _bare(x: Any) -> Any:
    return x.array if type(x) is _Standard else x


class StandardBackend(NumpyBackend):
    """`einops.array_api` keeps what it works out for a shape. The main functions do not, if a size is traced."""

    framework_name = "tensorbackend.array_api"

    def is_appropriate_type(self, tensor: Any) -> bool:
        return type(tensor) is _Standard

    def is_float_type(self, x: Any) -> bool:
        return True  # So a mean takes integers too.

    def shape(self, x: Any) -> tuple[int, ...]:
        return _bare(x).shape

    def reshape(self, x: Any, shape: list[int]) -> Array:
        return xp.reshape(_bare(x), tuple(shape))

    def transpose(self, x: Any, axes: list[int]) -> Array:
        return xp.permute_dims(_bare(x), tuple(axes))

    def reduce(self, x: Any, operation: str, axes: tuple[int, ...]) -> Array:
        return getattr(xp, operation)(_bare(x), axis=axes)

    def add_axes(self, x: Any, n_axes: int, pos2len: dict[int, int]) -> Array:
        x = xp.expand_dims(_bare(x), axis=tuple(pos2len))
        return xp.broadcast_to(x, tuple([pos2len.get(axis, size) for axis, size in enumerate(x.shape)]))


def _standard(name: str, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    from einops import array_api

    if not trace_in(tensor) or any(map(callable, (*args, *kwargs.values()))):
        return getattr(array_api, name)(tensor, *args, **kwargs)
    x = xp.stack(tensor) if isinstance(tensor, list) else tensor
    return _bare(getattr(einops, name)(_Standard(x), *args, **kwargs))


STANDARD: dict[str, Callable[..., Any]] = {
    f"einops.array_api.{name}": partial(_standard, name) for name in ("rearrange", "reduce", "repeat")
}
