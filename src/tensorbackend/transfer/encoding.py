"""From objects to a manifest's JSON. Anything that JSON has no form for is a list that starts with a tag."""

from __future__ import annotations

import struct
from collections import OrderedDict
from typing import Any

import numpy as np
import optree

from tensorbackend.einsum.structured import StructuredTensor
from tensorbackend.errors import UnsupportedError
from tensorbackend.ops.control import If
from tensorbackend.program.dtypes import as_dtype
from tensorbackend.program.guards import Guard
from tensorbackend.program.op import FAMILIES, Op, is_builtin, name_of
from tensorbackend.program.payload import payload
from tensorbackend.program.program import Node, Program
from tensorbackend.program.sizes import Atom, Size, Symbol
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.calls import check_well_formed
from tensorbackend.runtime.context import owner_of_array, to_host
from tensorbackend.tracing.array import Array
from tensorbackend.transfer.logical import LogicalTensor

MOST_DEPTH = 64
MOST_TERMS = 4096


class Encoder:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self._numbers: dict[int, tuple[Any, int]] = {}

    def encode(self, obj: Any, depth: int = 0) -> Any:
        if depth > MOST_DEPTH:
            raise UnsupportedError(f"cannot save more than {MOST_DEPTH} levels of nesting", phase="run")

        def each(items: Any) -> list[Any]:
            return [self.encode(item, depth + 1) for item in items]

        kind = type(obj)
        if obj is None or kind in (bool, int, str):
            return obj
        if kind in (float, complex):
            return [kind.__name__, struct.pack(">dd", obj.real, obj.imag).hex()[: 16 if kind is float else 32]]
        if kind is bytes:
            return ["bytes", obj.hex()]
        if kind in (tuple, list, frozenset):
            return [kind.__name__, *each(obj)]
        if isinstance(obj, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", kind.__name__, list(kind._fields), *each(obj)]
        if kind in (dict, OrderedDict):
            return [kind.__name__, *map(each, obj.items())]
        if isinstance(obj, np.dtype):
            return ["dtype", as_dtype(obj).name]
        if isinstance(obj, np.generic):
            return ["scalar", as_dtype(obj.dtype).name, np.array(obj, obj.dtype.newbyteorder("<")).tobytes().hex()]
        if kind is LogicalTensor:
            snapshot = ["snapshot", self._array(obj, obj._held)]
            return snapshot if obj.axis_classes is None else ["structured", list(obj.axis_classes), snapshot]
        if kind is StructuredTensor:
            return ["structured", list(obj.axis_classes), self.encode(obj.payload, depth + 1)]
        if _is_plain_array(obj):
            return ["array", self._array(obj, to_host(obj))]
        if kind is Size and len(obj.terms) <= MOST_TERMS:
            return ["size", *([c, *(self._atom(atom, depth + 1) for atom in atoms)] for atoms, c in obj.terms)]
        if kind is Spec:
            return ["spec", obj.dtype.name, *each(obj.shape)]
        if isinstance(obj, Op):
            if is_builtin(obj) and obj.family not in FAMILIES:
                raise UnsupportedError(
                    f"cannot save a program with a {name_of(obj)}: that belongs to one jitted call", phase="run"
                )
            return ["op", obj.family, dict(zip(payload(obj), each(payload(obj).values()), strict=True))]
        if kind is Program:
            return ["program", self._program(obj, depth + 1)]
        if kind is optree.PyTreeSpec:
            return ["nesting", self.encode(obj.unflatten(range(obj.num_leaves)), depth + 1)]
        advice = " Save its .program." if hasattr(obj, "program") else ""
        raise UnsupportedError(
            f"cannot save a {kind.__name__}: a file holds only data and programs.{advice}", phase="run"
        )

    def _array(self, owner: Any, array: np.ndarray) -> int:
        as_dtype(array.dtype)
        if id(owner) not in self._numbers:
            self._numbers[id(owner)] = owner, len(self.arrays)
            self.arrays.append(array)
        return self._numbers[id(owner)][1]

    def _atom(self, atom: Atom, depth: int) -> list[Any]:
        if isinstance(atom, Symbol):
            # The node that gives a size from data also says what bounds it.
            return ["given", atom.name] if atom.from_data else ["symbol", atom.name, atom.signed]
        return [atom.function, *(self.encode(argument, depth + 1) for argument in atom.arguments)]

    def _program(self, program: Program, depth: int) -> dict[str, Any]:
        def encode(obj: Any) -> Any:
            return self.encode(obj, depth + 1)

        check_well_formed(program)
        given_by = {symbol: count for count, node in enumerate(program.nodes, 1) for symbol in node.new_symbols}

        def guard(guard: Guard) -> list[Any]:
            relation, nodes_before = guard.relation, max((given_by.get(s, 0) for s in guard.symbols), default=0)
            return [nodes_before, encode(relation.left), relation.operator, encode(relation.right), guard.reason]

        def row(node: Node) -> list[Any]:
            names = [symbol.name for symbol in node.new_symbols]
            return [
                encode(node.op),
                node.operands,
                node.results,
                names,
                *(node.ragged_axes if type(node.op) is If else ()),
            ]

        return {
            "inputs": [[value, encode(program._specs[value])] for value in program._inputs],
            "constants": [[value, encode(program._specs[value])] for value in program._constants],
            "sizes": [[value, encode(symbol.size)] for value, symbol in program._size_inputs],
            "bindings": [[value, self._array(array, array)] for value, array in program._bindings.items()],
            "guards": [guard(each) for each in program.guards if not each.is_implied],
            "nodes": list(map(row, program.nodes)),
            "outputs": program._outputs,
            "nesting": encode(program._nesting),
        }


def _is_plain_array(obj: Any) -> bool:
    if type(obj) is Array:
        return True
    return type(obj) in (np.ndarray, np.memmap) if isinstance(obj, np.ndarray) else owner_of_array(obj) is not None
