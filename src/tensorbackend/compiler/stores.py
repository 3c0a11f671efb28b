"""Writes to a caller's array. They happen in place, and touch no element but those that were assigned to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from tensorbackend.compiler.places import Place
from tensorbackend.kernels.form import Combine
from tensorbackend.ops.elementwise import Cast, Imag, Real
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.views import Reshape, Slice, copy_of
from tensorbackend.program.op import Op

Path = tuple[tuple[Any, ...], ...]
"""From an array to a view of it. A step is the class of an op and then its fields; `Cast` reinterprets the memory."""


@dataclass(frozen=True)
class Store(Op):
    """Takes an array and new elements for a view of it. Its result stands for that same array afterwards.

    It changes its operand, so no program that a user holds has one: see `with_stores`. Its further operands are
    nothing for "all"; a bool array for "mask"; index arrays for "indices"; and for "changes", what those indices
    picked before, and then the indices.
    """

    family = "tensorbackend.store.v1"
    _can_be_saved = False
    path: Path
    picks: Literal["all", "mask", "indices", "changes"] = "all"
    combine: Combine | None = None
    saves: bool = False
    """Something may yet fail, so what it overwrites must be kept."""
    fits_kernel: bool = True

    @property
    def undoing(self) -> Store:
        return replace(self, combine=None, saves=False)

    @property
    def window(self) -> Slice | None:
        """The slice that it fills, if it does no more than that."""
        is_slice = self.picks == "all" and len(self.path) == 1 and self.path[0][0] is Slice
        return Slice(*self.path[0][1:]) if is_slice else None

    def evaluate(self, xp: Any, array: Any, *operands: Any) -> tuple[Any, ...]:
        """If it `saves`, gives the operands after the first with which `undoing` takes the write back."""
        return _through(xp, array, self.path, lambda view: self._write(xp, view, *operands))

    def _write(self, xp: Any, view: Any, new: Any, *others: Any) -> tuple[Any, ...]:
        saved: tuple[Any, ...] = ()
        if self.saves and self.picks == "changes":
            saved = tuple([copy_of(xp, x) for x in (others[0], new, *others[1:])])
        elif self.saves:
            old = Gather().evaluate(xp, view, *others) if self.picks == "indices" else copy_of(xp, view)
            saved = old, *[copy_of(xp, x) for x in others]
        if self.picks == "all":
            view[...] = new
        elif self.picks == "mask":
            _write_where(view, new, *others)
        elif self.picks == "indices":
            _scatter(xp, view, new, others, self.combine)
        else:
            _scatter_changes(xp, view, others[0], new, others[1:])
        return saved


def place_at(place: Place, path: Path) -> Place | None:
    """None if a kernel cannot address that view."""
    for kind, *fields in path:
        if kind in (Real, Imag, Cast) or (view := place.viewed(kind(*fields))) is None:
            return None
        place = view
    return place


def write_changes(array: Any, before: Any, after: Any) -> None:
    """Store in `array` the numbers whose bits differ between `before` and `after`, and no others."""
    if not hasattr(array, "strides"):
        array[...] = after
        return
    for part, old, new in zip(_parts(array), _parts(before), _parts(after), strict=True):
        _write_where(part, new, _differ(old, new))


def _parts(x: Any) -> tuple[Any, ...]:
    return (x.real, x.imag) if x.dtype.kind == "c" else (x,)


def _differ(a: Any, b: Any) -> Any:
    bits = f"uint{8 * a.itemsize}"
    return a.view(bits) != b.view(bits)


def _through(xp: Any, array: Any, path: Path, write: Callable[[Any], tuple[Any, ...]]) -> tuple[Any, ...]:
    for position, (kind, *fields) in enumerate(path):
        if kind is Cast:
            is_packed = not array.ndim or array.shape[-1] <= 1 or array.strides[-1] == array.itemsize
            view = array.view(*fields) if is_packed or fields[0].itemsize == array.itemsize else None
        elif kind in (Real, Imag):
            view = _parts(array)[kind is Imag]
        else:
            view = kind(*fields).evaluate(xp, array)
        if array.size and (view is None or (kind is Reshape and not np.may_share_memory(view, array))):
            # These strides allow no such view, as when `flat` is assigned to.
            before = copy_of(xp, array)
            saved = _through(xp, after := copy_of(xp, before), path[position:], write)
            write_changes(array, before, after)
            return saved
        array = copy_of(xp, array).view(*fields) if view is None else view
    return write(array)


def _write_where(array: Any, new: Any, mask: Any) -> None:
    if hasattr(array, "__array_function__"):
        np.copyto(array, new, where=mask)
    else:
        array[mask] = new[mask]


def _scatter(xp: Any, array: Any, new: Any, indices: Sequence[Any], combine: Combine | None = None) -> None:
    result = Scatter(combine).evaluate_in_place(xp, array, new, *indices)
    if result is not array:  # The backend worked on a copy.
        nowhere, everywhere = xp.zeros(array.shape, dtype=xp.bool), xp.ones(new.shape, dtype=xp.bool)
        _write_where(array, result, Scatter().evaluate_in_place(xp, nowhere, everywhere, *indices))


def _scatter_changes(xp: Any, array: Any, before: Any, after: Any, indices: Sequence[Any]) -> None:
    """`array[indices] = after`, but for the numbers that are in `before` too."""
    if not after.size or not array.size:
        return
    indices = [xp.reshape(index, (-1,)) for index in indices]
    flat, inside = xp.zeros_like(indices[0]), xp.ones(indices[0].shape, dtype=xp.bool)
    for index, extent in zip(indices, array.shape, strict=False):
        flat, inside = flat * extent + index, inside & (index >= 0) & (index < extent)
    # Of the writes to one place only the last counts, whether or not it is a change.
    flat = xp.where(inside, flat, -1)
    order = xp.argsort(flat, stable=True)
    flat = flat[order]
    last = order[xp.concat([flat[1:] != flat[:-1], xp.ones((1,), dtype=xp.bool)]) & (flat >= 0)]
    shape = (-1, *array.shape[len(indices) :])
    for part, old, new in zip(_parts(array), _parts(before), _parts(after), strict=True):
        old, new = (xp.reshape(x, shape)[last] for x in (old, new))
        rows, *others = xp.nonzero(changed := _differ(old, new))
        part[(*[index[last][rows] for index in indices], *others)] = new[changed]
