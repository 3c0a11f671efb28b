"""Records a saved program anew, and holds it to what kernels rely on: each size is given once, before it is used."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence

from tensorbackend.errors import FormatError
from tensorbackend.ops.control import If
from tensorbackend.program.guards import Guard, Guards
from tensorbackend.program.op import Op
from tensorbackend.program.payload import symbols_in
from tensorbackend.program.program import Node
from tensorbackend.program.recorder import Recorder
from tensorbackend.program.sizes import Symbol, symbols_of
from tensorbackend.program.spec import Spec


class Rebuilder(Recorder):
    def __init__(self) -> None:
        super().__init__(Guards(), self._next_name)
        self.known: set[Symbol] = set()
        """The sizes that a run will have by now."""
        self.given: dict[str, Symbol] = {}
        """By name, those that nodes give. The names of each body are its own."""
        self._names: list[str] = []
        self._counter = itertools.count()
        self._integers: set[int] = set()

    def take(self, spec: Spec, *, is_constant: bool = False) -> int:
        (self.constants if is_constant else self.inputs).append(value := self.value(spec))
        self.known |= symbols_of(spec.shape)
        return value

    def give_size(self, value: int, symbol: Symbol) -> None:
        """Make an input a Python int."""
        if value not in self.inputs or value in self._integers or self.specs[value] != Spec("int64"):
            raise FormatError(f"its value %{value} cannot give a size")
        if any(symbol == other for _, other in self.size_inputs):
            raise FormatError(f"its size {symbol.name} is given twice")
        self.size_inputs.append((value, symbol))
        self._integers.add(value)
        self.known.add(symbol)

    def assume(self, guard: Guard) -> None:
        if not guard.symbols <= self.known:
            raise FormatError(f"nothing gives the sizes of its guard {guard}")
        self.guards._assume(guard)

    def add(
        self, op: Op, operands: Sequence[int], names: Iterable[str] = (), ragged: Collection[tuple[int, int]] = ()
    ) -> Node:
        """A new node, with `names` for the sizes that it gives. `ragged` is for an `If`: see its `infer`."""
        if not symbols_in(op) <= self.known:
            raise FormatError(f"its {op.family} uses a size before anything gives it")
        self.require_arrays(operands)
        self._names = list(names)
        if isinstance(op, If):
            self.append(op, tuple(operands), op.infer(self.guards, *[self.specs[x] for x in operands], ragged=ragged))
        else:
            self.record(op, tuple(operands), merge=False)
        for symbol, _, _ in (node := self.nodes[-1]).binds:
            if self.given.setdefault(symbol.name, symbol) is not symbol:
                raise FormatError(f"its size {symbol.name} is given twice")
            self.known.add(symbol)
        return node

    def require_arrays(self, values: Iterable[int]) -> None:
        if not self._integers.isdisjoint(values):
            raise FormatError("it uses an input that is a size as an array")

    def _next_name(self, prefix: str) -> str:
        # No trace and no user gives a name like this.
        return self._names.pop(0) if self._names else f"{prefix}#{next(self._counter)}"
