"""The real arrays and numbers behind traced ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorbackend.frontend.watch import Place
from tensorbackend.runtime.context import choose_context, owner_of_array
from tensorbackend.tracing.storage import Layout, Storage, layout_of
from tensorbackend.tracing.trace import Value


@dataclass(eq=False)
class Leaf:
    """One input of the program, and where each call finds it."""

    place: Place
    kind: Literal["array", "number", "int", "span"]
    """A span is the memory that several arrays share."""
    number: int = -1
    """Its value in the program; -1 for an array that is read through a span."""
    layout: Layout | None = None
    is_static: bool = False
    """The watch already demands its dtype and shape."""
    storage: Storage | None = None
    """If traced code can write to it."""
    committed: Value | None = None
    """What the real memory holds."""
    is_carried: bool = False
    """An earlier segment has left it."""
    is_own: bool = False
    """Traced code made it."""
    span: int | None = None

    @classmethod
    def for_storage(cls, place: Place, storage: Storage, layout: Layout | None = None) -> Leaf:
        storage.external = leaf = cls(place, "array", storage.value.number, layout, False, storage, storage.value)
        return leaf

    @property
    def lying(self) -> str:
        """An expression for the array with its axes in the order of its memory."""
        is_in_order = self.layout is None or self.layout.order == tuple(range(len(self.layout.order)))
        return self.place.name if is_in_order else f"{self.place.name}.transpose({self.layout.order})"  # type: ignore[union-attr]


def is_native_array(obj: Any) -> bool:
    """Whether it is a backend's. Asking all that are installed is slow, so the commonest objects are spared that."""
    is_plain = type(obj).__module__ == "builtins" or isinstance(obj, np.generic) or callable(obj)
    return not is_plain and owner_of_array(obj) is not None


def lying(array: Any, layout: Layout | None) -> Any:
    return array if layout is None else array.transpose(layout.order)


def repeats_elements(x: Any) -> bool:
    """Whether two positions of `x`, whose axes are in memory order, may be one element."""
    span = getattr(x, "itemsize", 0)
    for length, stride in reversed(list(zip(x.shape, getattr(x, "strides", ()), strict=False))):
        if length > 1 and abs(stride) < span and x.size:
            return True
        span += abs(stride) * (length - 1)
    return False


class Form(NamedTuple):
    """All that tracing may know of an array but its data."""

    kind: type
    dtype: Any
    """As its library spells it."""
    shape: tuple[int, ...]
    layout: Layout | None
    is_writeable: bool
    element: np.dtype
    """As programs spell it."""

    @classmethod
    def of(cls, array: Any) -> Form:
        dtype = array.dtype
        element = (
            dtype if isinstance(dtype, np.dtype) else choose_context([array], owner_of_array(array))._xp.dtype_of(array)
        )
        is_writeable = getattr(getattr(array, "flags", None), "writeable", True)
        return cls(type(array), dtype, tuple(array.shape), layout_of(array), is_writeable, element)
