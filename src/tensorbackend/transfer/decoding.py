"""From a manifest's JSON to objects. The file is not trusted: a program is recorded anew, op by op.

Kernels rely on specs and guards for their memory safety, so those are inferred here and never read.
"""

from __future__ import annotations

import struct
import types
import typing
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import numpy as np
import optree

from tensorbackend.einsum.structured import StructuredTensor, checked_classes, unchecked
from tensorbackend.errors import FormatError
from tensorbackend.program.dtypes import DTYPES
from tensorbackend.program.guards import Guard
from tensorbackend.program.op import FAMILIES, Op, is_builtin
from tensorbackend.program.payload import field_names
from tensorbackend.program.program import Program, frozen
from tensorbackend.program.sizes import Extent, Relation, Size, Symbol, maximum, minimum, product
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.calls import check_well_formed
from tensorbackend.tracing import nested
from tensorbackend.transfer.container import Container
from tensorbackend.transfer.encoding import MOST_DEPTH, MOST_TERMS
from tensorbackend.transfer.logical import LogicalTensor
from tensorbackend.transfer.migration import RETIRED
from tensorbackend.transfer.rebuilding import Rebuilder

_MOST_FACTORS = 256

_Op = TypeVar("_Op", bound=Op)


class Decoder:
    def __init__(self, container: Container) -> None:
        self._container = container
        self._programs: list[Rebuilder] = []
        """Those being read, the innermost last."""
        # One array may be named many times, and must not be copied as often.
        self._snapshot = cache(lambda number: LogicalTensor.from_array(container.array(number)))
        self._structured_snapshot = cache(
            lambda number, classes: LogicalTensor.from_array(StructuredTensor(container.array(number), classes))
        )
        self._is_in_nesting = False
        self._binding = cache(lambda number: frozen(container.array(number)))

    def decode(self, item: Any, depth: int = 0) -> Any:
        if depth > MOST_DEPTH:
            raise FormatError(f"it has more than {MOST_DEPTH} levels of nesting")

        def each(items: list[Any]) -> list[Any]:
            return [self.decode(part, depth + 1) for part in items]

        match item:
            case None | int() | str():
                return item
            case ["float", str(digits)]:
                return struct.unpack(">d", bytes.fromhex(digits))[0]
            case ["complex", str(digits)]:
                return complex(*struct.unpack(">dd", bytes.fromhex(digits)))
            case ["bytes", str(digits)]:
                return bytes.fromhex(digits)
            case ["tuple" | "list" | "frozenset" as kind, *parts]:
                return {"tuple": tuple, "list": list, "frozenset": frozenset}[kind](each(parts))
            case ["namedtuple", str(name), list(fields), *parts]:
                return _named_tuple(name, *fields)(*each(parts))
            case ["dict" | "OrderedDict" as kind, *pairs]:
                return (dict if kind == "dict" else OrderedDict)(map(each, pairs))
            case ["dtype", str(name)]:
                return DTYPES[name]
            case ["scalar", str(name), str(digits)]:
                (scalar,) = np.frombuffer(bytes.fromhex(digits), DTYPES[name].newbyteorder("<"))
                return scalar
            case ["snapshot", int(number)]:
                return self._snapshot(number)
            case ["array", int(number)]:
                return self._container.array(number)
            case ["structured", list(classes), ["snapshot", int(number)]]:
                return self._structured_snapshot(number, checked_classes(classes))
            case ["structured", list(classes), ["array" | "spec", *_] as payload]:
                return StructuredTensor(self.decode(payload, depth + 1), classes)
            case ["structured", list(classes), int(output)] if self._is_in_nesting:
                return unchecked(output, checked_classes(classes))
            case ["size", *terms] if len(terms) <= MOST_TERMS:
                return sum(self._term(term, depth + 1) for term in terms)
            case ["spec", str(name), *shape]:
                return Spec(DTYPES[name], [self._extent(axis, depth + 1) for axis in shape])
            case ["op", str(family), dict(fields)]:
                return _op(_op_class(family), self._fields(fields, depth))
            case ["program", dict(program)]:
                self._programs.append(Rebuilder())
                try:
                    return self._program(program, self._programs[-1], depth + 1)
                finally:
                    self._programs.pop()
            case ["nesting", tree]:
                self._is_in_nesting = True
                tree, self._is_in_nesting = self.decode(tree, depth + 1), False
                return nested.flatten(tree)[1]
        raise FormatError(f"it holds something unknown: {str(item)[:80]}")

    def _expect(self, item: Any, kind: Any, depth: int) -> Any:
        value = self.decode(item, depth)
        if not _fits(value, kind):
            raise FormatError(f"it has {str(item)[:80]} in the place of {kind}")
        return value

    def _extent(self, item: Any, depth: int) -> Extent:
        return self._expect(item, Extent, depth)

    def _term(self, term: Any, depth: int) -> Extent:
        match term:
            case [int(coefficient), *atoms] if len(atoms) <= _MOST_FACTORS:
                factors = [self._atom(atom, depth + 1) for atom in atoms]
                # Were a factor a sum, multiplying out could take for ever.
                plain = [factor for factor in factors if isinstance(factor, Size) and factor.atom]
                if len(plain) == len(factors):
                    return coefficient * product(plain)
        raise FormatError(f"it holds a malformed size: {str(term)[:80]}")

    def _atom(self, atom: Any, depth: int) -> Extent | None:
        match atom:
            case ["symbol", str(name), bool(signed)]:
                return Symbol(name, signed).size
            case ["given", str(name)] if self._programs and name in self._programs[-1].given:
                return self._programs[-1].given[name].size
            case ["min" | "max" as function, *arguments] if len(arguments) <= _MOST_FACTORS:
                return (minimum if function == "min" else maximum)(*(self._extent(a, depth) for a in arguments))
            case ["floordiv", dividend, divisor]:
                return self._extent(dividend, depth) // self._extent(divisor, depth)
        return None

    def _fields(self, saved: dict[str, Any], depth: int) -> dict[str, Any]:
        return {name: self.decode(item, depth + 1) for name, item in saved.items()}

    def _program(self, saved: dict[str, Any], recorder: Rebuilder, depth: int) -> Program:
        values: dict[int, int] = {}

        def define(saved_values: list[int], ours: Sequence[int]) -> None:
            for value, number in zip(saved_values, ours, strict=True):
                if values.setdefault(value, number) != number:
                    raise FormatError(f"its value %{value} has two producers")

        for column in ("inputs", "constants"):
            for value, spec in saved[column]:
                define([value], [recorder.take(self._expect(spec, Spec, depth + 1), is_constant=column == "constants")])
        for value, size in saved["sizes"]:
            symbol = self._expect(size, Size, depth + 1).atom
            if not isinstance(symbol, Symbol):
                raise FormatError(f"its value %{value} cannot give a size")
            recorder.give_size(values[value], symbol)
            if not symbol.signed and len(self._programs) == 1:
                # The op that owns a body sees to this. A caller may pass any int.
                recorder.assume(Guard(Relation(symbol.size, ">=", 0)))
        recorder.bindings.update({values[value]: self._binding(number) for value, number in saved["bindings"]})
        if not recorder.bindings.keys() <= {*recorder.inputs, *recorder.constants}:
            raise FormatError("it binds a value that is computed")

        due: dict[int, list[int]] = {}
        for position, (nodes_before, *_) in enumerate(saved["guards"]):
            due.setdefault(nodes_before, []).append(position)
        assumed: dict[int, Guard] = {}

        def assume_checked(nodes_before: int) -> None:
            """A run will have checked these guards by now, and no others."""
            for position in due.get(nodes_before, ()):
                assumed[position] = self._guard(saved["guards"][position][1:], depth + 1)
                recorder.assume(assumed[position])

        assume_checked(0)
        for count, (item, operands, results, *sizes) in enumerate(saved["nodes"], 1):
            define(results, self._node(recorder, item, [values[value] for value in operands], sizes, depth + 1))
            assume_checked(count)
        guards = [assumed[position] for position in range(len(saved["guards"]))]

        nesting = self._expect(saved["nesting"], optree.PyTreeSpec | None, depth + 1)
        program = recorder.freeze([values[value] for value in saved["outputs"]], nesting)
        recorder.require_arrays(program._outputs)
        if nesting is not None and nesting.num_leaves != len(program._outputs):
            raise FormatError("its outputs do not fill their nesting")
        # In this order of assumptions, inference may have failed to prove something and asked for it to be checked.
        added = [replace(guard, is_implied=True) for guard in set(program.guards).difference(guards)]
        program = replace(program, guards=(*guards, *sorted(added, key=repr)))
        check_well_formed(program)
        return program

    def _node(self, recorder: Rebuilder, item: Any, operands: list[int], sizes: list[Any], depth: int) -> Sequence[int]:
        """The results of a saved node."""
        match item:
            case ["op", str(family), dict(fields)] if self._container.version == 1 and family in RETIRED:
                return _op(RETIRED[family], self._fields(fields, depth)).migrate(recorder, operands)
        names, *ragged = sizes
        return recorder.add(self._expect(item, Op, depth), operands, map(str, names), set(map(tuple, ragged))).results

    def _guard(self, saved: Any, depth: int) -> Guard:
        left, operator, right, reason = saved
        if operator not in ("==", "!=", "<=", ">="):
            raise FormatError(f"it has a guard with {operator!r}")
        return Guard(Relation(self._extent(left, depth), operator, self._extent(right, depth)), str(reason))


def _op_class(family: str) -> type[Op]:
    if family not in FAMILIES:
        is_ours = family.startswith("tensorbackend.")
        advice = "A later release may have written it" if is_ours else "Import the module that defines it first"
        raise FormatError(f"it uses the op {family!r}, which is not defined. {advice}")
    return FAMILIES[family]


def _op(kind: type[_Op], fields: dict[str, Any]) -> _Op:
    family = kind.family
    if fields.keys() != set(field_names(kind)):
        raise FormatError(f"its {family} has the fields {sorted(fields)}, not {sorted(field_names(kind))}")
    op = kind(**fields)
    for name, value in fields.items() if is_builtin(op) else ():
        if not _fits(value, _annotations(kind)[name]):
            raise FormatError(f"its {family} has {name}={value!r}")
    return op


_annotations: Callable[[type], dict[str, Any]] = cache(typing.get_type_hints)


def _fits(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, argument) for argument in arguments)
    if origin is typing.Literal:
        return isinstance(value, str | int) and value in arguments
    if origin is tuple and type(value) is tuple:
        kinds = arguments[:1] * len(value) if arguments[-1:] == (...,) else arguments
        return len(kinds) == len(value) and all(map(_fits, value, kinds))
    if annotation is float:
        return isinstance(value, int | float)
    return annotation is Any or isinstance(value, origin or annotation)


@cache
def _named_tuple(name: str, *fields: str) -> Any:
    """A class with the saved name and fields. The original's is not imported."""
    return namedtuple(name, fields, rename=True)
