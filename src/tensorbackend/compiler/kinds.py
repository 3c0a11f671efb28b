"""How a plan treats each op."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tensorbackend.compiler.stores import Store
from tensorbackend.compiler.tiny import Entries
from tensorbackend.ops.creation import Constant, Iota, SizeValue
from tensorbackend.ops.elementwise import Elementwise
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.reductions import Reduce
from tensorbackend.ops.views import Barrier, Broadcast, Concatenate, Copy, Reshape, Slice, Transpose, Update
from tensorbackend.program.op import Op
from tensorbackend.program.payload import payload
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import Extent
from tensorbackend.program.spec import Spec

SHORT = 4
"""The longest axis that is written out, element by element, rather than looped over."""


class Kind(enum.Enum):
    SOURCE = "a number or an index, which costs nothing"
    VIEW = "index arithmetic"
    MAP = "elementwise"
    FOLD = "a reduction over so few elements that it needs no loop"
    REDUCE = "a reduction in a loop"
    GATHER = "a load at an offset"
    CONCATENATE = "a choice between pieces, or a store for each"
    UPDATE = "a choice between old and new, or a store in place"
    SCATTER = "a store at an offset"
    ENTRIES = "scalar code for all the entries of a tiny matrix"
    PRODUCT = "the engine's matrix product"
    LIBRARY = "a call of the backend's library"


@dataclass(frozen=True, eq=False)
class Inline(Op):
    """A node that a routine does itself. To fusion it is a library call, of the operands that are in memory."""

    node: Node
    overwrites: tuple[int, ...] = ()
    """The values that it would like to use up."""
    is_brief: bool = True
    """It is scalar code, which should not keep kernels apart."""


@dataclass(frozen=True)
class HostOp(Op):
    """An op on single numbers, which the host does whatever the backend. With its fields laid out, so are its sizes."""

    family = "tensorbackend.on_host.v1"
    _can_be_saved = False
    kind: type[Op]
    fields: tuple[Any, ...]

    @classmethod
    def of(cls, op: Op) -> HostOp:
        return cls(type(op), tuple(payload(op).values()))

    @cached_property
    def op(self) -> Op:
        return self.kind(*self.fields)

    if not TYPE_CHECKING:

        @property
        def _checks(self):
            return self.op._checks


_BY_TYPE: dict[type, Kind] = {
    **dict.fromkeys((Constant, SizeValue, Iota), Kind.SOURCE),
    **dict.fromkeys((Broadcast, Reshape, Transpose, Slice), Kind.VIEW),
    Gather: Kind.GATHER,
    Entries: Kind.ENTRIES,
    Concatenate: Kind.CONCATENATE,
    Update: Kind.UPDATE,
}


def kind_of(node: Node, specs: Sequence[Spec]) -> Kind:
    op = node.op
    if kind := _BY_TYPE.get(type(op)):
        return kind
    if isinstance(op, Elementwise):
        return Kind.MAP if op.fuses(*[specs[value].dtype for value in node.operands]) else Kind.LIBRARY
    if isinstance(op, Store):
        if not op.fits_kernel or (op.saves and op.picks != "all"):
            return Kind.LIBRARY
        return kind_of(node._replace(op=Scatter(op.combine)), specs) if op.picks == "indices" else Kind.UPDATE
    if not isinstance(op, Reduce | Scatter | MatMul):
        return Kind.LIBRARY
    x = specs[node.operands[0]]
    if isinstance(op, MatMul):
        return Kind.LIBRARY if x.dtype == "float16" else Kind.PRODUCT
    if x.dtype.kind == "c" and op.combine not in (None, "sum"):
        return Kind.LIBRARY
    if isinstance(op, Scatter):
        return Kind.LIBRARY if op.combine and x.dtype.name in ("bool", "float16") else Kind.SCATTER
    return Kind.FOLD if is_short(*[x.shape[axis] for axis in op.axes]) else Kind.REDUCE


def can_fail(node: Node, specs: Sequence[Spec]) -> bool:
    if isinstance(node.op, HostOp):
        return node.op._checks or bool(node.binds)
    return kind_of(node, specs) is Kind.LIBRARY and not isinstance(node.op, Store | Barrier | Copy)


def is_short(*extents: Extent) -> bool:
    """Whether axes of these extents are known to hold just a few elements, and at least one."""
    constants = [extent for extent in extents if isinstance(extent, int)]
    return len(constants) == len(extents) and 1 <= math.prod(constants) <= SHORT
