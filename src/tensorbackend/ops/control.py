"""Loops and branches, and the ops that only their bodies hold."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.ops.base import require_lengths, require_same_dtype, require_shape
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Op
from tensorbackend.program.program import Program
from tensorbackend.program.regions import ControlFlow, Run
from tensorbackend.program.sizes import Extent, Shape, Size, Symbol, substitute, symbols_of
from tensorbackend.program.spec import Spec

HOST: ContextVar[Sequence[Any]] = ContextVar("tensorbackend.host", default=())
"""The functions and generators of the call in flight, which ops name by their positions."""


@dataclass(frozen=True)
class Loop(ControlFlow):
    """Runs its body `length` times, or with None for ever. With `stops`, it ends once the first carry is false.

    The operands are the `carries`, then `sliced` stacks of which each turn gets a row, then the rest. After its sizes
    the body takes the number of the turn, which counts down if `reverse`. It gives the next carries, and then rows
    that are stacked. An axis of a carry may change its length, if the body's input has a symbol of its own there.
    """

    family = "tensorbackend.loop.v1"
    _repeats = True
    carries: int
    length: Extent | None
    """Less than 0 counts as 0."""
    stops: bool = False
    sliced: int = 0
    reverse: bool = False

    def infer(self, guards: Guards, *specs: Spec) -> tuple[Spec, ...]:
        carries, stacks, rest = self.split(specs)
        if len(self.bodies) != 1 or (len(carries), len(stacks)) != (self.carries, self.sliced):
            raise ArgumentError(f"needs one body, {self.carries} carries and {self.sliced} stacks")
        (body,) = self.bodies
        given = _given_sizes(guards, self, body, len(specs), has_counter=True)
        rows = [Spec(x.dtype, x.shape[1:]) for x in stacks]
        taken = [_outside(body._specs[value], given) for value in body._inputs[: len(specs)]]
        outputs = [_outside(body._specs[value], given) for value in body._outputs]
        _require_own_symbols(body, self.carries, given)
        _require_alike(guards, [*carries, *rows, *rest], taken)
        _require_alike(guards, outputs[: self.carries], taken[: self.carries])
        if self.stops:
            _require_alike(guards, carries[:1], [Spec(BOOL)])
        made = outputs[self.carries :]
        if stacks or made or self.reverse:
            if self.length is None or self.stops or any(None in row.shape for row in made):
                raise ArgumentError("can take or give rows only for a known number of turns, and all of one shape")
            # With no turns, nothing in the body has made sure of the rows' lengths.
            require_lengths(guards, (self.length, *[length for row in made for length in row.shape]))
            for stack in stacks:
                require_shape(guards, stack.shape[:1], (self.length,))
        return *taken[: self.carries], *[Spec(row.dtype, (self.length, *row.shape)) for row in made]

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """The carries, the stacks and the rest."""
        end = self.carries + self.sliced
        return operands[: self.carries], operands[self.carries : end], operands[end:]

    @cached_property
    def stacked(self) -> list[Spec]:
        """The results that follow the carries."""
        (body,) = self.bodies
        given = {symbol: size for (_, symbol), size in zip(body._size_inputs, self.sizes, strict=False)}
        rows = [_outside(body._specs[value], given) for value in body._outputs[self.carries :]]
        return [Spec(row.dtype, (self.length, *row.shape)) for row in rows]

    def run(self, xp: Any, bodies: Sequence[Run], operands: Sequence[Any]) -> tuple[Any, ...]:
        carries, stacks, rest = self.split(operands)
        results = [xp.empty(x.shape, dtype=xp.native_dtype(x.dtype), device=xp.device) for x in self.stacked]
        rest, (body,) = (*rest, *self.sizes), bodies
        assert not isinstance(self.length, Size)
        for turn in count() if self.length is None else range(self.length)[:: -1 if self.reverse else 1]:
            if self.stops and not carries[0]:
                break
            index = turn, ...
            carries = body(*carries, *[stack[index] for stack in stacks], *rest, turn)
            if results:
                for result, row in zip(results, carries[self.carries :], strict=True):
                    result[index] = row
                carries = carries[: self.carries]
        return *carries, *results


@dataclass(frozen=True)
class If(ControlFlow):
    """Runs the first body if its first operand is true, and else the second.

    Where they give different lengths, or one that comes from their data, the result's is known only afterwards.
    """

    family = "tensorbackend.if.v1"

    def infer(
        self, guards: Guards, *specs: Spec, ragged: Collection[tuple[int, int]] | None = None
    ) -> tuple[Spec, ...]:
        """`ragged` has each result and axis where the lengths may differ: by default, all not sure to agree.

        What is sure depends on what is known at the time, so whoever records a node again must say what it had.
        """
        _require_alike(guards, specs[:1], [Spec(BOOL)])
        if len(self.bodies) != 2:
            raise ArgumentError("needs two bodies")
        arms = []
        for body in self.bodies:
            given = _given_sizes(guards, self, body, len(specs), has_counter=False)
            _require_own_symbols(body, 0, given)
            _require_alike(guards, specs, [_outside(body._specs[value], given) for value in body._inputs[: len(specs)]])
            arms.append([_outside(body._specs[value], given) for value in body._outputs])
        _require_alike(guards, arms[1], [Spec(x.dtype, [None] * x.ndim) for x in arms[0]])
        if ragged is None:
            return tuple([_joined(guards, a, b) for a, b in zip(*arms, strict=True)])
        results = [
            Spec(x.dtype, [None if (position, axis) in ragged else length for axis, length in enumerate(x.shape)])
            for position, x in enumerate(arms[0])
        ]
        _require_alike(guards, arms[1], results)
        return tuple(results)

    def run(self, xp: Any, bodies: Sequence[Run], operands: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(bodies[0 if operands[0] else 1](*operands, *self.sizes))


# The rest belong to one jitted call, so no file can name them.


@dataclass(frozen=True)
class Savepoint(Op):
    """Where Python can take over. It does nothing, but its operands and `sizes` must last for as long as it holds.

    It holds until the next savepoint of its body, and inside later bodies until their first. Whatever fails meanwhile,
    Ctrl-C included, leaves the run with `Interrupted`. No op with effects comes between it and what may fail.
    """

    family = "tensorbackend.savepoint.v1"
    _can_be_saved = False
    effects = ("savepoint",)
    point: int
    sizes: Shape

    def infer(self, guards: Guards, *specs: Spec) -> tuple[()]:
        return ()

    def evaluate(self, xp: Any, *arrays: Any) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class Callback(Op):
    """Calls a function of `HOST` with the operands and then `sizes`. It keeps no operand and writes to none."""

    family = "tensorbackend.callback.v1"
    _can_be_saved = False
    effects = ("callback",)
    position: int
    sizes: Shape
    results: tuple[Spec, ...] = ()

    def infer(self, guards: Guards, *specs: Spec) -> tuple[Spec, ...]:
        return self.results

    def evaluate(self, xp: Any, *arrays: Any) -> tuple[Any, ...]:
        return tuple([xp.from_host(x) for x in HOST.get()[self.position](*arrays, *self.sizes) or ()])


def _given_sizes(
    guards: Guards, op: ControlFlow, body: Program, operands: int, *, has_counter: bool
) -> dict[Symbol, Extent]:
    sizes = len(op.sizes) + has_counter
    if len(body._size_inputs) != sizes or len(body._inputs) != operands + sizes:
        raise ArgumentError(f"has {operands} operands and {sizes} sizes for {body!r}")
    if body._constants or body._inputs[operands:] != tuple(value for value, _ in body._size_inputs):
        raise ArgumentError("needs a body that has no constants and takes its sizes last")
    if len({symbol for _, symbol in body._size_inputs}) != sizes:
        raise ArgumentError("needs a body whose sizes have a name each")
    given = {symbol: size for (_, symbol), size in zip(body._size_inputs, op.sizes, strict=False)}
    # The body takes it for granted that these are not negative.
    require_lengths(guards, tuple([size for symbol, size in given.items() if not symbol.signed]))
    return given


def _outside(spec: Spec, given: dict[Symbol, Extent]) -> Spec:
    """A body's spec in the sizes around it, with None for a length that only the body knows."""
    return Spec(spec.dtype, [substitute(e, given) if symbols_of([e]) <= given.keys() else None for e in spec.shape])


def _require_own_symbols(body: Program, carries: int, given: dict[Symbol, Extent]) -> None:
    """Kernels trust the lengths of inputs, so one that is not given must be a carry's own, and used for no other."""
    seen = {symbol for _, symbol in body._size_inputs}
    for position, value in enumerate(body._inputs):
        for extent in body._specs[value].shape:
            if isinstance(extent, Size) and not extent.symbols <= given.keys():
                if position >= carries or not isinstance(extent.atom, Symbol) or extent.atom in seen:
                    raise ShapeError(f"nothing gives the length {extent} of its body's input {position}")
                seen.add(extent.atom)


def _require_alike(guards: Guards, specs: Sequence[Spec], wanted: Sequence[Spec]) -> None:
    """Any length will do where None is wanted."""
    if len(specs) != len(wanted):
        raise DTypeError(f"needs {len(wanted)} values, but got {len(specs)}")
    for spec, other in zip(specs, wanted, strict=True):
        require_same_dtype(other, spec)
        if spec.ndim != other.ndim or any(
            a is None and b is not None for a, b in zip(spec.shape, other.shape, strict=False)
        ):
            raise ShapeError(f"needs {other}, but got {spec}")
        for ours, theirs in zip(spec.shape, other.shape, strict=True):
            if theirs is not None:
                require_shape(guards, (ours,), (theirs,))


def _joined(guards: Guards, a: Spec, b: Spec) -> Spec:
    pairs = zip(a.shape, b.shape, strict=True)
    return Spec(a.dtype, [x if x is not None and y is not None and guards._prove(x == y) else None for x, y in pairs])
