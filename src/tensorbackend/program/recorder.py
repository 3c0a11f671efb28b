"""Appends nodes to a program, inferring the spec of each result as it goes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import optree

from tensorbackend.errors import AxisError, DTypeError, TensorBackendError
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Op, is_builtin, name_of
from tensorbackend.program.payload import op_key
from tensorbackend.program.program import Node, Program, ancestors
from tensorbackend.program.sites import Site, user_site
from tensorbackend.program.sizes import Extent, Size, Symbol
from tensorbackend.program.spec import AtMost, Spec

_EXTENTS = frozenset([int, Size])


class Recorder:
    """The columns of a program that is still growing."""

    def __init__(self, guards: Guards, fresh_name: Callable[[str], str]) -> None:
        self.guards = guards
        self.nodes: list[Node] = []
        self.specs: list[Spec] = []
        self.inputs: list[int] = []
        self.constants: list[int] = []
        self.size_inputs: list[tuple[int, Symbol]] = []
        self.bindings: dict[int, np.ndarray] = {}
        self.optional: set[int] = set()
        """Positions of nodes that stay only if their results are used, though they check or have effects."""
        self._fresh_name = fresh_name
        self._inferred: dict[object, tuple[tuple[Spec, ...], bool]] = {}
        self._seen: dict[object, tuple[int, bool]] = {}

    def value(self, spec: Spec) -> int:
        self.specs.append(spec)
        return len(self.specs) - 1

    def input(self, spec: Spec) -> int:
        axes = [Symbol(self._fresh_name("?")).size if axis is None else axis for axis in spec.shape]
        self.inputs.append(self.value(self._named(Spec(spec.dtype, axes), {})[0]))
        return self.inputs[-1]

    def record(self, op: Op, operands: tuple[int, ...], *, merge: bool = True) -> tuple[int, bool]:
        """The position of the node that applies `op`, and whether its results are a tuple.

        A repeat of a node without effects is that node, unless `merge` is off.
        """
        identity = type(op), op_key(op)
        key = (identity, operands) if merge and not op.effects else None
        if key in self._seen:
            return self._seen[key]
        # What was required for these specs once is still guarded.
        given = tuple([self.specs[value] for value in operands])
        if (inferred := self._inferred.get((identity, given))) is None:
            inferred = self._inferred[identity, given] = infer(op, self.guards, given)
        specs, several = inferred
        self.append(op, operands, specs)
        if key is not None:
            self._seen[key] = len(self.nodes) - 1, several
        return len(self.nodes) - 1, several

    def record_fixed(
        self,
        op: Op,
        identity: Hashable,
        operands: tuple[int, ...],
        specs: Sequence[Spec],
        several: bool,
        site: Site | None,
    ) -> int:
        """As `record`, for an op that is known to give `specs`, of fixed sizes. With no `identity` it is not merged."""
        position, first = len(self.nodes), len(self.specs)
        if identity is not None:
            found, _ = self._seen.setdefault((identity, operands), (position, several))
            if found < position:
                return found
        self.specs += specs
        self.nodes.append(tuple.__new__(Node, (op, operands, tuple(range(first, len(self.specs))), site, ())))
        return position

    def append(self, op: Op, operands: tuple[int, ...], specs: Sequence[Spec]) -> None:
        """A node whose results have been inferred to have `specs`."""
        results = []
        binds: list[tuple[Symbol, int, int | None]] = []
        shared: dict[int, Symbol] = {}
        for position, declared in enumerate(specs):
            if _EXTENTS.issuperset(map(type, declared.shape)):
                results.append(self.value(declared))
                continue
            spec, fresh = self._named(declared, shared if is_builtin(op) else {})
            results.append(self.value(spec))
            binds += [(symbol, position, axis) for symbol, axis in fresh]
        if op._gives_size:
            binds.append((Symbol(self._fresh_name("k"), op._size_bound is None, True, op._size_bound), 0, None))
        self.nodes.append(Node(op, operands, tuple(results), user_site(), tuple(binds)))

    def forget(self) -> None:
        """Drop the nodes so far, for a trace that has run them."""
        self.nodes.clear()
        self.optional.clear()
        self._seen.clear()

    def retract(self, node: Node) -> None:
        """Take back a node that nothing uses."""
        if self.nodes and self.nodes[-1] is node:
            self.nodes.pop()
            self._seen = {key: seen for key, seen in self._seen.items() if seen[0] < len(self.nodes)}

    def freeze(self, outputs: Sequence[int], nesting: optree.PyTreeSpec | None = None, first_guard: int = 0) -> Program:
        program = Program(
            tuple(self.nodes),
            tuple(self.guards._guards[first_guard:]),
            tuple(self.specs),
            tuple(self.inputs),
            tuple(outputs),
            tuple(self.constants),
            tuple(self.size_inputs),
            dict(self.bindings),
            nesting,
        )
        return replace(program, nodes=tuple(ancestors(program, self.optional))) if self.optional else program

    def _named(self, spec: Spec, shared: dict[int, Symbol]) -> tuple[Spec, list[tuple[Symbol, int]]]:
        """`spec` with a new symbol for each bounded or unknown axis, and where the new symbols stand.

        A built-in op says that axes have one length by giving them the same `AtMost` object; `shared` remembers those.
        """
        axes: list[Any] = list(spec.shape)
        fresh = []
        for position, axis in enumerate(axes):
            if axis is None or isinstance(axis, AtMost):
                if axis is None or id(axis) not in shared:
                    bound = None if axis is None else axis.extent
                    shared[id(axis)] = Symbol(self._fresh_name("k"), from_data=True, bound=bound)
                    fresh.append((shared[id(axis)], position))
                axes[position] = shared[id(axis)].size
        return Spec(spec.dtype, axes) if axes != list(spec.shape) else spec, fresh


def infer(op: Op, guards: Guards, specs: Sequence[Spec]) -> tuple[tuple[Spec, ...], bool]:
    """The specs of `op`'s results, and whether they are a tuple. An error names the op, its operands and the line."""
    guards._reason = name_of(op)
    try:
        results = op.infer(guards, *specs)
    except TensorBackendError as error:
        raise explained(error, name_of(op), specs, guards) from None
    finally:
        guards._reason = ""
    several = isinstance(results, tuple)
    if not all(isinstance(result, Spec) for result in (results if several else [results])):
        raise DTypeError(f"{type(op).__name__}.infer must return a Spec or a tuple of them, but gave {results!r}")
    return results if several else (results,), several


def explained(error: TensorBackendError, name: str, specs: Sequence[Spec], guards: Guards) -> TensorBackendError:
    """`error` again, now naming the operation, its operands at their example sizes, and the user's line."""

    def shown(extent: Extent) -> Extent:
        known = isinstance(extent, Size) and not any(symbol.from_data for symbol in extent.symbols)
        return guards._shown(extent) if known else extent

    lines = [f"{name}: {error}"]
    lines += [f"  operand {i}: {Spec(spec.dtype, map(shown, spec.shape))}" for i, spec in enumerate(specs)]
    if site := user_site():
        lines.append(f"  at {site}")
    error.args = ("\n".join(lines),)
    # NumPy's AxisError keeps its message apart from its arguments.
    return AxisError(error.args[0]) if isinstance(error, AxisError) else error
