"""The program: columns of nodes in which operands come before their users."""

from __future__ import annotations

import hashlib
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import optree

from tensorbackend.errors import IndexingError
from tensorbackend.program.guards import Guard
from tensorbackend.program.op import Op, is_builtin, name_of
from tensorbackend.program.payload import map_sizes, op_key, payload, symbols_in
from tensorbackend.program.sites import Site
from tensorbackend.program.sizes import Extent, Size, Symbol, substitute, symbols_of
from tensorbackend.program.spec import AtMost, Spec


class Node(NamedTuple):
    """One op applied. Values are numbers, which index the program's specs."""

    op: Op
    operands: tuple[int, ...]
    results: tuple[int, ...]
    site: Site | None = None
    binds: tuple[tuple[Symbol, int, int | None], ...] = ()
    """Sizes known once this has run: a symbol, a result, and its axis, or None for the integer that it holds."""

    @property
    def new_symbols(self) -> list[Symbol]:
        return [symbol for symbol, _, _ in self.binds]

    @property
    def ragged_axes(self) -> list[tuple[int, int]]:
        """Each result and axis whose length it gives."""
        return [(result, axis) for _, result, axis in self.binds if axis is not None]

    def renamed(self, names: Mapping[int, int]) -> Node:
        """With those of its operands replaced that are in `names`."""
        return self._replace(operands=tuple([names.get(value, value) for value in self.operands]))


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """An immutable, purely functional computation with symbolic sizes. Make one with `trace` or `ProgramBuilder`."""

    nodes: tuple[Node, ...]
    """In an order in which they can run. Their contents may change between releases."""
    guards: tuple[Guard, ...]
    """The relations between sizes that each call must satisfy."""
    _specs: tuple[Spec, ...]
    _inputs: tuple[int, ...]
    _outputs: tuple[int, ...]
    _constants: tuple[int, ...] = ()
    """Values that no node produces and no caller passes: they come from the bindings."""
    _size_inputs: tuple[tuple[int, Symbol], ...] = ()
    """Inputs that are Python ints. Each gives a symbol its value, and no node reads it."""
    _bindings: Mapping[int, np.ndarray] = field(default_factory=dict)
    _nesting: optree.PyTreeSpec | None = None
    """How the outputs are nested; None is a flat tuple."""

    @property
    def inputs(self) -> tuple[Spec, ...]:
        """The spec of each input."""
        return tuple(_declared(self._specs[value]) for value in self._inputs)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        """The spec of each output. An axis whose length comes from data is `AtMost(...)` or None."""
        return tuple(_declared(self._specs[value]) for value in self._outputs)

    @property
    def bindings(self) -> Mapping[int, np.ndarray]:
        """Read-only defaults of inputs and large constants, by their number in the listing."""
        return MappingProxyType({value: frozen(array) for value, array in self._bindings.items()})

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the structure, the same in every process. It leaves out bindings, names and source lines."""
        numbers: dict[int, int] = {}
        names: dict[Symbol, Extent] = {}
        renamed: dict[Extent, Extent] = {}

        def rename(extent: Any) -> Any:
            if not isinstance(extent, Size):
                return extent
            for symbol in sorted(extent.symbols.difference(names), key=lambda symbol: symbol.name):
                names[symbol] = Symbol(f"{'i' if symbol.signed else 's'}{len(names)}").size
            return substitute(extent, names, renamed)

        def define(value: int) -> tuple[Any, ...]:
            numbers[value] = len(numbers)
            return self._specs[value].dtype.name, *map(rename, self._specs[value].shape)

        rows: list[Any] = [list(map(define, self._inputs)), list(map(define, self._constants))]
        rows.append([(numbers[value], rename(symbol.size)) for value, symbol in self._size_inputs])
        for node in self.nodes:
            operands = [numbers.get(value) for value in node.operands]
            rows.append((op_key(map_sizes(node.op, rename)), operands, list(map(define, node.results))))
            rows += [(rename(symbol.size), rename(symbol.bound)) for symbol, _, _ in node.binds]
        rows.append([guard.relation.map(rename) for guard in self.guards if not guard.is_implied])
        rows.append([numbers.get(value) for value in self._outputs])
        return hashlib.sha256(repr(rows).encode()).hexdigest()

    def prune(self, output_indices: Iterable[int]) -> Program:
        """The program that gives those outputs alone, as a tuple. Inputs, guards and effects all stay."""
        outputs = []
        for index in output_indices:
            if not -len(self._outputs) <= index < len(self._outputs):
                raise IndexingError(f"there is no output {index}: the program has {len(self._outputs)}")
            outputs.append(self._outputs[index])
        return pruned(replace(self, _outputs=tuple(outputs), _nesting=None))

    def __str__(self) -> str:
        def typed(values: Sequence[int]) -> str:
            return ", ".join(f"%{value}: {self._specs[value]}" for value in values)

        lines = [f"program({typed(self._inputs)}):"]
        lines += [f"  size {symbol.name} = %{value}" for value, symbol in self._size_inputs]
        lines += [f"  constant {typed([value])}" for value in self._constants]
        lines += [f"  default %{value}" for value in self._inputs if value in self._bindings]
        lines += [f"  guard {guard}" for guard in self.guards]
        for node in self.nodes:
            arguments = [f"%{value}" for value in node.operands] + describe_payload(node.op)
            line = f"  {typed(node.results)}{' = ' * bool(node.results)}{name_of(node.op)}({', '.join(arguments)})"
            bound = [s.name if s.bound is None else f"{s.name} <= {s.bound}" for s, _, _ in node.binds]
            lines.append(line + (f"  # gives {', '.join(bound)}" if bound else ""))
            lines += [f"    {line}" for body in bodies_of(node.op) for line in str(body).splitlines()]
        return "\n".join([*lines, f"  return {', '.join(f'%{value}' for value in self._outputs)}".rstrip()])

    def _repr_html_(self) -> str:
        from tensorbackend.program.display import as_html

        return as_html(self, describe_payload)

    def __repr__(self) -> str:
        return f"<Program {self.inputs} -> {self.outputs}, {len(self.nodes)} nodes>"


def bodies_of(op: Op) -> tuple[Program, ...]:
    """The programs that a loop or a branch runs."""
    return getattr(op, "bodies", ()) if is_builtin(op) else ()


def describe_payload(op: Op) -> list[str]:
    def shown(value: Any) -> str:
        if isinstance(value, np.ndarray) and value.ndim:
            return f"<{value.dtype}{list(value.shape)}>"
        return str(value) if isinstance(value, np.dtype | np.generic) else repr(value)

    return [f"{name}={shown(value)}" for name, value in payload(op).items() if name != "bodies" or not bodies_of(op)]


def ancestors(program: Program, optional: Container[int] = ()) -> list[Node]:
    """The nodes that the outputs, guards, effects and checks need, in order. One descending sweep.

    The effects and checks at the positions in `optional` count for nothing.
    """
    values = set(program._outputs)
    symbols = {symbol for guard in program.guards for symbol in guard.symbols}
    has_data_sizes = any(node.binds for node in program.nodes)
    kept = []
    for position, node in reversed(list(enumerate(program.nodes))):
        gives_size = any(symbol in symbols for symbol, _, _ in node.binds)
        must_run = (node.op.effects or node.op._checks) and position not in optional
        if gives_size or must_run or not values.isdisjoint(node.results):
            kept.append(node)
            values.update(node.operands)
            if has_data_sizes:
                symbols |= symbols_read(node, program._specs)
    return kept[::-1]


def symbols_read(node: Node, specs: Sequence[Spec]) -> set[Symbol]:
    """The symbols in a node's payload, its results' shapes and their bounds."""
    bounds = [symbol.bound for symbol, _, _ in node.binds if symbol.bound is not None]
    return symbols_in(node.op) | symbols_of([*bounds, *(e for value in node.results for e in specs[value].shape)])


def without_dead_nodes(program: Program) -> Program:
    return replace(program, nodes=tuple(ancestors(program)))


def with_size_inputs(program: Program, symbols: Sequence[Symbol]) -> Program:
    """With a further input for each of `symbols`, as a body takes its sizes."""
    added = tuple(enumerate(symbols, len(program._specs)))
    return replace(
        program,
        _specs=(*program._specs, *[Spec("int64")] * len(added)),
        _inputs=(*program._inputs, *[value for value, _ in added]),
        _size_inputs=program._size_inputs + added,
    )


def pruned(program: Program) -> Program:
    """`program` without the nodes and constants that nothing needs. Values keep their numbers."""
    nodes = tuple(ancestors(program))
    used = {*program._inputs, *program._outputs, *(value for node in nodes for value in node.operands)}
    return replace(
        program,
        nodes=nodes,
        _constants=tuple(value for value in program._constants if value in used),
        _bindings={value: array for value, array in program._bindings.items() if value in used},
    )


def frozen(array: np.ndarray) -> np.ndarray:
    """A C-contiguous snapshot whose flag cannot be set writable again; `array` itself if it is one already."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if type(owner) is bytes and array.flags.c_contiguous and array.dtype.isnative:
        return array.view()
    native = array.astype(array.dtype.newbyteorder("="), copy=False)
    return np.frombuffer(native.tobytes(), native.dtype).reshape(native.shape)


def _declared(spec: Spec) -> Spec:
    def axis(extent: Extent) -> Extent | AtMost | None:
        symbol = extent.atom if isinstance(extent, Size) else None
        if isinstance(symbol, Symbol) and symbol.from_data:
            return None if symbol.bound is None else AtMost(symbol.bound)
        return extent

    return Spec(spec.dtype, map(axis, spec.shape))
