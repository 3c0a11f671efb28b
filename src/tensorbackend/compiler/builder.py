"""Collects scalar statements and makes a kernel of them, in one canonical form."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorbackend.compiler.indices import Affine, Axis, Scope
from tensorbackend.compiler.places import Buffer
from tensorbackend.compiler.plan import KernelStep, Operand
from tensorbackend.kernels.form import Access, Combine, Kernel, Let, Load, Loop, Reduction, Statement, Store
from tensorbackend.kernels.scalars import Scalar, constant, storage
from tensorbackend.program.sizes import Extent, magnitude

_storage = cache(storage)


class Reference(NamedTuple):
    """Memory that a kernel touches."""

    buffer: Buffer
    address: Affine
    scope: Scope
    is_plain: bool = True
    """It has no offset and no mask."""


class _Entry(NamedTuple):
    scope: Scope
    level: float
    """Of the last loop that it waits for."""
    statement: Let | Load | Store | Reduction


class Builder:
    """An `Emitter` that defines each value once, in the outermost scope that binds its axes."""

    def __init__(self, rows: Scope) -> None:
        self.rows = rows
        self.loads: list[Reference] = []
        self.stores: list[Reference] = []
        self.entries: list[_Entry] = []
        self.params: dict[Extent, int] = {}
        self.indexed: dict[Axis, int] = {}
        self._homes: list[tuple[Scope, float]] = []
        self._numbers: dict[Hashable, tuple[int, ...]] = {}
        self._constants: dict[int, int] = {}

    def let(self, dtype: str, op: str, operands: tuple[int, ...] = (), literal: int = 0) -> int:
        if op == "div" and (reciprocal := self._exact_reciprocal(operands[1], dtype)) is not None:
            op, operands = "mul", (operands[0], constant(self, reciprocal, dtype).number)
        key = dtype, op, operands, literal
        if key not in self._numbers:
            (number,) = self._numbers[key] = self._define(1, *self._home(operands, self.rows))
            self.entries.append(_Entry(*self._homes[number], Let(number, dtype, op, operands, literal)))
            if op == "const":
                self._constants[number] = literal
        return self._numbers[key][0]

    def size(self, extent: Extent) -> Scalar:
        """Even a constant is a parameter, so that kernels do not differ by their positions in an array."""
        return Scalar(self, self.let("int64", "param", (), self.params.setdefault(extent, len(self.params))), "int64")

    def position(self, affine: Affine) -> Scalar:
        total = None if affine.terms and affine.constant == 0 else self.size(affine.constant)
        for axis, coefficient in affine.terms:
            if axis not in self.indexed:
                (number,) = self._define(1, axis.scope, 0)
                self.entries.append(_Entry(axis.scope, 0, Let(number, "int64", "index", (), len(self.indexed))))
                self.indexed[axis] = number
            term = Scalar(self, self.indexed[axis], "int64")
            term = term if coefficient == 1 else term * self.size(coefficient)
            total = term if total is None else total + term
        assert total is not None
        return total

    def load(
        self, buffer: Buffer, address: Affine, scope: Scope, offset: Scalar | None = None, mask: Scalar | None = None
    ) -> list[Scalar]:
        """The parts of an element."""
        dtype, parts = _storage(buffer.dtype)
        extras = _number(offset), _number(mask)
        key = buffer, address, scope, extras
        if key not in self._numbers:
            scope, level = self._home([number for number in extras if number is not None], scope)
            self._numbers[key] = self._define(parts, scope, level)
            self.entries.append(_Entry(scope, level, Load(self._numbers[key], len(self.loads), *extras)))
            self.loads.append(Reference(buffer, address, scope, extras == (None, None)))
        return [Scalar(self, number, dtype) for number in self._numbers[key]]

    def reduce(self, loop: Scope, combine: Combine, value: Scalar) -> Scalar:
        assert loop.parent is not None
        key = loop, combine, value.number
        if key not in self._numbers:
            (number,) = self._numbers[key] = self._define(1, loop.parent, loop.level)
            self.entries.append(_Entry(loop, math.inf, Reduction(number, value.dtype, combine, value.number)))
        return Scalar(self, self._numbers[key][0], value.dtype)

    def store(
        self,
        target: Reference,
        parts: Sequence[Scalar],
        offset: Scalar | None = None,
        mask: Scalar | None = None,
        combine: Combine | None = None,
    ) -> None:
        values = tuple([part.number for part in parts])
        statement = Store(len(self.stores), values, _number(offset), _number(mask), combine)
        self.entries.append(_Entry(target.scope, math.inf, statement))
        self.stores.append(target)

    def finish(self) -> KernelStep:
        return _Assembly(self).step()

    def _home(self, operands: Sequence[int], scope: Scope) -> tuple[Scope, float]:
        level: float = 0
        for operand in operands:
            other, other_level = self._homes[operand]
            if other is not scope and scope in other.outward():
                scope = other
            level = max(level, other_level)
        return scope, level

    def _define(self, count: int, scope: Scope, level: float) -> tuple[int, ...]:
        self._homes += [(scope, level)] * count
        return tuple(range(len(self._homes) - count, len(self._homes)))

    def _exact_reciprocal(self, number: int, dtype: str) -> float | None:
        """Dividing by a modest power of two and multiplying by its reciprocal give the same bits."""
        if number not in self._constants or not dtype.startswith("float"):
            return None
        divisor = float(np.array(self._constants[number], dtype.replace("float", "uint")).view(dtype))
        fraction, exponent = math.frexp(divisor)
        return 1 / divisor if abs(fraction) == 0.5 and abs(exponent) < 100 else None


def _number(scalar: Scalar | None) -> int | None:
    return None if scalar is None else scalar.number


@dataclass
class _Nest:
    """The live contents of one scope."""

    items: list[tuple[float, int, Let | Load | Store | Scope]] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)


class _Assembly:
    """Drops dead statements, orders and merges axes, and numbers everything by first use."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.nests: dict[Scope, _Nest] = {builder.rows: _Nest()}
        self.values: dict[int, int] = {}
        self.axes: dict[Axis, int] = {}
        self.extents: list[Extent] = []
        self.shared: dict[Hashable, tuple[int, ...]] = {}
        self.accesses: dict[tuple[bool, Access, Operand], int] = {}
        self.params: list[Extent] = []
        entries = _live(builder.entries)
        for entry in entries:
            self._file(entry)
        statements = [entry.statement for entry in entries]
        loads = [builder.loads[statement.access] for statement in statements if isinstance(statement, Load)]
        loads.sort(key=lambda reference: -len(reference.address.terms))
        self.strides = [dict(reference.address.terms) for reference in builder.stores + loads]
        self.index_axes = list(builder.indexed)
        self.indexed = {self.index_axes[s.literal] for s in statements if isinstance(s, Let) and s.op == "index"}
        self.param_extents = list(builder.params)

    def step(self) -> KernelStep:
        rows = self._number_axes(self.builder.rows)
        body = self._body(self.builder.rows)
        accesses = tuple([access for _, access, _ in self.accesses])
        kernel = Kernel(len(self.extents), rows, accesses, len(self.params), body)
        return KernelStep(kernel, tuple(self.extents), tuple([key[2] for key in self.accesses]), tuple(self.params))

    def _file(self, entry: _Entry) -> None:
        for scope in reversed(entry.scope.outward()):
            if scope not in self.nests and scope.parent is not None:
                self.nests[scope] = _Nest()
                self.nests[scope.parent].items.append((scope.level, 0, scope))
        if isinstance(entry.statement, Reduction):
            self.nests[entry.scope].reductions.append(entry.statement)
        else:
            self.nests[entry.scope].items.append((entry.level, 1, entry.statement))

    def _number_axes(self, scope: Scope) -> tuple[int, ...]:
        def stride(axis: Axis) -> float:
            return next((magnitude(strides[axis]) for strides in self.strides if axis in strides), math.inf)

        def continues(outer: Axis, inner: Axis) -> bool:
            return self.indexed.isdisjoint((outer, inner)) and all(
                strides.get(outer, 0) == strides.get(inner, 0) * inner.extent for strides in self.strides
            )

        # The outcome of a scatter depends on the order.
        scatters = not all(reference.is_plain for reference in self.builder.stores)
        kept: list[Axis] = []
        extents: list[Extent] = []
        for axis in scope.axes if scatters else sorted(scope.axes, key=stride, reverse=True):
            if kept and continues(kept[-1], axis):
                kept[-1], extents[-1] = axis, extents[-1] * axis.extent
            else:
                kept.append(axis)
                extents.append(axis.extent)
        key = scope.parent, *extents
        if key not in self.shared:
            self.shared[key] = tuple(range(len(self.extents), len(self.extents) + len(kept)))
            self.extents += extents
        self.axes.update(zip(kept, self.shared[key], strict=True))
        return self.shared[key]

    def _body(self, scope: Scope) -> tuple[Statement, ...]:
        items = sorted(self.nests[scope].items, key=lambda item: item[:2])
        return tuple([self._loop(item) if isinstance(item, Scope) else self._renumber(item) for _, _, item in items])

    def _loop(self, scope: Scope) -> Loop:
        axes, body = self._number_axes(scope), self._body(scope)
        reductions = [
            Reduction(self._define(result), dtype, combine, self.values[value])
            for result, dtype, combine, value in self.nests[scope].reductions
        ]
        return Loop(axes, body, tuple(reductions))

    def _define(self, value: int) -> int:
        return self.values.setdefault(value, len(self.values))

    def _renumber(self, statement: Let | Load | Store) -> Statement:
        values = self.values
        if isinstance(statement, Let):
            result, dtype, op, operands, literal = statement
            if op == "index":
                literal = self.axes[self.index_axes[literal]]
            elif op == "param":
                self.params.append(self.param_extents[literal])
                literal = len(self.params) - 1
            return Let(self._define(result), dtype, op, tuple([values[operand] for operand in operands]), literal)
        offset, mask = (None if extra is None else values[extra] for extra in (statement.offset, statement.mask))
        if isinstance(statement, Load):
            access = self._access(self.builder.loads[statement.access], False)
            return Load(tuple(map(self._define, statement.results)), access, offset, mask)
        access = self._access(self.builder.stores[statement.access], True)
        return Store(access, tuple([values[value] for value in statement.values]), offset, mask, statement.combine)

    def _access(self, reference: Reference, is_store: bool) -> int:
        strides = {self.axes[axis]: stride for axis, stride in reference.address.terms if axis in self.axes}
        axes = tuple(sorted(strides))
        contiguous = next((axis for axis in axes if strides[axis] == 1), None)
        access = Access(*_storage(reference.buffer.dtype), axes, contiguous, reference.buffer.origin == "host")
        operand = Operand(reference.buffer, reference.address.constant, tuple([strides[axis] for axis in axes]))
        return self.accesses.setdefault((is_store, access, operand), len(self.accesses))


def _live(entries: list[_Entry]) -> list[_Entry]:
    used: set[int | None] = set()
    kept = []
    for entry in reversed(entries):
        statement = entry.statement
        if isinstance(statement, Store):
            used.update(statement.values, (statement.offset, statement.mask))
        elif isinstance(statement, Load) and not used.isdisjoint(statement.results):
            used.update((statement.offset, statement.mask))
        elif not isinstance(statement, Load) and statement.result in used:
            used.update(statement.operands if isinstance(statement, Let) else (statement.value,))
        else:
            continue
        kept.append(entry)
    return kept[::-1]
