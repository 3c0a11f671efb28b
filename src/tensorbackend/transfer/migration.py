"""The ops that only files of format version 1 hold, and what each becomes on loading.

Their bodies take a value for each operand and then an int for each size, and have been migrated already.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorbackend.ops.checks import CheckSizes
from tensorbackend.ops.control import If, Loop
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.guards import Guard
from tensorbackend.program.payload import map_sizes
from tensorbackend.program.program import Program, with_size_inputs
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.sizes import Extent, Shape, Symbol, substitute
from tensorbackend.program.spec import Spec
from tensorbackend.transfer.rebuilding import Rebuilder

_COUNTER = Symbol("t#")


class Retired(ControlFlow):
    """It is never a node, so nothing saves it."""

    _can_be_saved = False

    def migrate(self, into: Rebuilder, operands: Sequence[int]) -> Sequence[int]:
        """Record what takes its place, and give the values that stand for its results."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Scan(Retired):
    """A `Loop` whose body takes no counter."""

    family = "tensorbackend.scan.v1"
    carries: int
    sliced: int
    length: Extent
    reverse: bool

    def migrate(self, into: Rebuilder, operands: Sequence[int]) -> Sequence[int]:
        bodies = tuple(map(_counting, self.bodies))
        loop = Loop(bodies, self.sizes, self.carries, self.length, sliced=self.sliced, reverse=self.reverse)
        return into.add(loop, operands).results


@dataclass(frozen=True)
class _While(Retired):
    """Replaces its first `carries` operands by what the second body gives, for as long as the first gives true."""

    family = "tensorbackend.while.v1"
    carries: int

    def migrate(self, into: Rebuilder, operands: Sequence[int]) -> Sequence[int]:
        condition, body = self.bodies
        turn = Rebuilder()
        turn.take(Spec(BOOL))
        inputs = [turn.take(body._specs[value]) for value in body._inputs[: len(operands)]]
        for _, symbol in body._size_inputs:
            turn.give_size(turn.take(Spec("int64")), symbol)
        for guard in body.guards:
            if guard.symbols <= turn.known:
                turn.assume(guard)
        sizes = tuple([symbol.size for _, symbol in body._size_inputs])
        following = _inlined(turn, body, inputs, sizes)
        (goes_on,) = _inlined(turn, condition, [*following, *inputs[self.carries :]], sizes)
        (begins,) = _inlined(into, condition, operands, self.sizes)
        loop = Loop((_counting(turn.freeze([goes_on, *following])),), self.sizes, self.carries + 1, None, stops=True)
        return into.add(loop, [begins, *operands]).results[1:]


@dataclass(frozen=True)
class _Cond(Retired):
    """An `If` whose bodies give results of the same shapes."""

    family = "tensorbackend.cond.v1"

    def migrate(self, into: Rebuilder, operands: Sequence[int]) -> Sequence[int]:
        return into.add(If(self.bodies, self.sizes), operands).results


RETIRED: dict[str, type[Retired]] = {kind.family: kind for kind in (_Scan, _While, _Cond)}


def _counting(body: Program) -> Program:
    """`body`, now taking the number of the turn as its last size."""
    return with_size_inputs(body, [_COUNTER])


def _inlined(into: Rebuilder, body: Program, operands: Sequence[int], sizes: Shape) -> list[int]:
    """The outputs of a copy of `body`'s nodes. Its guards become checks, and the sizes that it gives get new names."""
    values = dict(zip(body._inputs[: len(body._inputs) - len(sizes)], operands, strict=True))
    spelled = {symbol: size for (_, symbol), size in zip(body._size_inputs, sizes, strict=True)}
    waiting = list(body.guards)

    def respelled(extent: Extent) -> Extent:
        return substitute(extent, spelled)

    def check(guard: Guard) -> None:
        if not into.guards._prove(relation := guard.relation.map(respelled)):
            into.add(CheckSizes(relation.left, relation.operator, relation.right, guard.reason), ())  # type: ignore[arg-type]

    def check_those_due() -> None:
        for guard in [guard for guard in waiting if guard.symbols <= spelled.keys()]:
            check(guard)
            waiting.remove(guard)

    check_those_due()
    for node in body.nodes:
        copy = into.add(map_sizes(node.op, respelled), [values[x] for x in node.operands], ragged=node.ragged_axes)
        values.update(zip(node.results, copy.results, strict=True))
        if node.binds:
            spelled.update({old[0]: new[0].size for old, new in zip(node.binds, copy.binds, strict=True)})
            check_those_due()
    return [values[value] for value in body._outputs]
