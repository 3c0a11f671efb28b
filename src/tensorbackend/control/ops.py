"""The ops that run programs of their own.

A body takes a value for each of the op's operands and then an int for each of its `sizes`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from tensorbackend.errors import ArgumentError, DTypeError
from tensorbackend.ops.base import require_lengths, require_same_dtype, require_shape
from tensorbackend.ops.indexing import Scatter
from tensorbackend.ops.views import Update, copy_of
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.guards import Guards
from tensorbackend.program.program import Program
from tensorbackend.program.sizes import Extent, Shape, substitute, symbols_of
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.executable import Executable
from tensorbackend.runtime.interpreter import Interpreter
from tensorbackend.runtime.nesting import NestingOp

Run = Callable[..., Sequence[Any]]

_KNOWN: WeakKeyDictionary[Program, Executable] = WeakKeyDictionary()


@dataclass(frozen=True)
class Control(NestingOp):
    bodies: tuple[Program, ...]
    sizes: Shape

    if not TYPE_CHECKING:  # To the rest of the library these are plain attributes of any op.

        @cached_property
        def effects(self):
            names = [name for body in self.bodies for node in body.nodes for name in node.op.effects]
            return tuple(dict.fromkeys(names))

        @cached_property
        def _checks(self):
            return any(node.op._checks for body in self.bodies for node in body.nodes)

    def evaluate(self, xp: Any, *operands: Any) -> tuple[Any, ...]:
        def interpreted(interpreter: Interpreter) -> Run:
            return lambda *inputs: interpreter.run(xp, inputs)

        return self._run(xp, [interpreted(Interpreter(body)) for body in self.bodies], operands)

    def _compiled(self, context: Context, on_build: Callable[[], None]) -> Callable[..., tuple[Any, ...]]:
        runs: list[Run] = []

        def first_run(position: int) -> Run:
            def run(*inputs: Any) -> Sequence[Any]:
                runs[position] = self._executable(position).prepare(context, inputs, on_build)
                return runs[position](*inputs)

            return run

        runs += map(first_run, range(len(self.bodies)))
        return lambda *operands: self._run(context._xp, runs, operands)

    def _executables(self) -> list[Executable]:
        return list(map(self._executable, range(len(self.bodies))))

    def _executable(self, position: int) -> Executable:
        body = self.bodies[position]
        if body not in _KNOWN:
            # A twin, so that the entry does not keep its own key alive.
            _KNOWN[body] = Executable(replace(body), self._in_place(position))
        return _KNOWN[body]

    def _in_place(self, position: int) -> Mapping[int, int]:
        """The inputs of a body that it may overwrite, each with its output."""
        return {}

    def _run(self, xp: Any, runs: Sequence[Run], operands: Sequence[Any]) -> tuple[Any, ...]:
        raise NotImplementedError

    def _outputs(self, guards: Guards, body: Program, operands: Sequence[Spec]) -> list[Spec]:
        """What `body` gives, in our sizes, once it is sure to take `operands`."""
        if len(body._size_inputs) != len(self.sizes) or len(body._inputs) != len(operands) + len(self.sizes):
            raise ArgumentError(f"has {len(operands)} operands and {len(self.sizes)} sizes for {body!r}")
        if body._constants or body._inputs[len(operands) :] != tuple(value for value, _ in body._size_inputs):
            raise ArgumentError("needs a body that has no constants and takes its sizes last")
        given = {symbol: size for (_, symbol), size in zip(body._size_inputs, self.sizes, strict=True)}

        def outside(value: int) -> Spec:
            spec = body._specs[value]
            if not symbols_of(spec.shape) <= given.keys():
                raise ArgumentError(f"needs results whose shapes do not depend on the body's data, but got {spec}")
            return Spec(spec.dtype, [substitute(extent, given) for extent in spec.shape])

        _require_alike(guards, operands, [outside(value) for value in body._inputs[: len(operands)]])
        return [outside(value) for value in body._outputs]


@dataclass(frozen=True)
class Scan(Control):
    """Runs its body `length` times. The operands are the `carries`, then `sliced` stacks, then the rest.

    The body gives the next carries, and then rows that are stacked.
    """

    family = "tensorbackend.scan.v1"
    carries: int
    sliced: int
    length: Extent
    reverse: bool

    def infer(self, guards: Guards, *specs: Spec) -> tuple[Spec, ...]:
        (body,) = self.bodies
        carries, stacks, rest = self.split(specs)
        if (len(carries), len(stacks)) != (self.carries, self.sliced):
            raise ArgumentError(f"cannot find {self.carries} carries and {self.sliced} stacks in {len(specs)} operands")
        require_lengths(guards, (self.length,))
        for stack in stacks:
            require_shape(guards, stack.shape[:1], (self.length,))
        outputs = self._outputs(guards, body, [*carries, *[Spec(x.dtype, x.shape[1:]) for x in stacks], *rest])
        _require_alike(guards, outputs[: self.carries], carries)
        return *carries, *[Spec(row.dtype, (self.length, *row.shape)) for row in outputs[self.carries :]]

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """The carries, the stacks and the rest."""
        end = self.carries + self.sliced
        return operands[: self.carries], operands[self.carries : end], operands[end:]

    def _in_place(self, position: int) -> Mapping[int, int]:
        return _edited_carries(self.bodies[0], self.carries)

    @cached_property
    def _stacked(self) -> list[tuple[Any, tuple[Extent, ...]]]:
        """The dtype and shape of each stacked result, once the sizes are ints."""
        (body,) = self.bodies
        given = {symbol: size for (_, symbol), size in zip(body._size_inputs, self.sizes, strict=True)}
        rows = [body._specs[value] for value in body._outputs[self.carries :]]
        return [(row.dtype, (self.length, *[substitute(extent, given) for extent in row.shape])) for row in rows]

    def _run(self, xp: Any, runs: Sequence[Run], operands: Sequence[Any]) -> tuple[Any, ...]:
        first, stacks, rest = self.split(operands)
        carries: Sequence[Any] = [copy_of(xp, x) for x in first]
        results = [xp.empty(shape, dtype=xp.native_dtype(dtype), device=xp.device) for dtype, shape in self._stacked]
        rest, count = (*rest, *self.sizes), self.carries
        assert isinstance(self.length, int)
        for turn in range(self.length)[:: -1 if self.reverse else 1]:
            index = turn, ...
            carries = runs[0](*carries, *[stack[index] for stack in stacks], *rest)
            if results:
                for result, row in zip(results, carries[count:], strict=True):
                    result[index] = row
                carries = carries[:count]
        return *carries, *results


@dataclass(frozen=True)
class While(Control):
    """Replaces its first `carries` operands by what the second body gives, for as long as the first gives true."""

    family = "tensorbackend.while.v1"
    carries: int

    def infer(self, guards: Guards, *specs: Spec) -> tuple[Spec, ...]:
        condition, body = self.bodies
        _require_alike(guards, self._outputs(guards, condition, specs), [Spec(BOOL)])
        if not 0 <= self.carries <= len(specs):
            raise ArgumentError(f"cannot find {self.carries} carries in {len(specs)} operands")
        _require_alike(guards, self._outputs(guards, body, specs), specs[: self.carries])
        return specs[: self.carries]

    def _in_place(self, position: int) -> Mapping[int, int]:
        return _edited_carries(self.bodies[1], self.carries) if position else {}

    def _run(self, xp: Any, runs: Sequence[Run], operands: Sequence[Any]) -> tuple[Any, ...]:
        carries: Sequence[Any] = [copy_of(xp, x) for x in operands[: self.carries]]
        rest = *operands[self.carries :], *self.sizes
        while runs[0](*carries, *rest)[0]:
            carries = runs[1](*carries, *rest)
        return tuple(carries)


@dataclass(frozen=True)
class Cond(Control):
    """Runs the first body if its first operand is true, and else the second."""

    family = "tensorbackend.cond.v1"
    _repeats = False

    def infer(self, guards: Guards, *specs: Spec) -> tuple[Spec, ...]:
        _require_alike(guards, specs[:1], [Spec(BOOL)])
        if_true, if_false = [self._outputs(guards, body, specs) for body in self.bodies]
        _require_alike(guards, if_false, if_true)
        return tuple(if_true)

    def _run(self, xp: Any, runs: Sequence[Run], operands: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(runs[0 if operands[0] else 1](*operands, *self.sizes))


def _require_alike(guards: Guards, specs: Sequence[Spec], wanted: Sequence[Spec]) -> None:
    if len(specs) != len(wanted):
        raise DTypeError(f"needs {len(wanted)} values, but got {len(specs)}")
    for spec, other in zip(specs, wanted, strict=True):
        require_same_dtype(other, spec)
        require_shape(guards, spec.shape, other.shape)


def _edited_carries(body: Program, count: int) -> dict[int, int]:
    """The carries that are passed on whole or with parts replaced. In place, they cost only those parts."""
    bases = {value: value for value in body._inputs}
    for node in body.nodes:
        if isinstance(node.op, Update | Scatter) and node.operands[0] in bases:
            bases[node.results[0]] = bases[node.operands[0]]
    return {i: i for i in range(count) if bases.get(body._outputs[i]) == body._inputs[i]}
