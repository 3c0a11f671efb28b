"""Writes a program node by node, and the bodies of its loops and branches likewise."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tensorbackend.errors import UnsupportedError
from tensorbackend.export import arithmetic, movement, tensors  # noqa: F401 (importing them fills RULES)
from tensorbackend.export.facts import Facts, array_inputs, own_symbols, span_of
from tensorbackend.export.module import Module, Tensor, Type, shape_of, type_of
from tensorbackend.export.ordering import nonzero
from tensorbackend.export.padded import RULES, Padded, Target
from tensorbackend.export.sizes import Sizes
from tensorbackend.export.tensors import Index, fit, reshape
from tensorbackend.export.turns import LARGEST_BOUND, Turns, changing_axes
from tensorbackend.ops import checks
from tensorbackend.ops.control import If, Loop
from tensorbackend.ops.creation import SizeValue
from tensorbackend.ops.indexing import Nonzero
from tensorbackend.ops.views import Barrier
from tensorbackend.program.op import is_builtin, name_of
from tensorbackend.program.program import Node, ancestors
from tensorbackend.program.sizes import Relation, Symbol


def refusal(node: Node, why: object) -> UnsupportedError:
    name = getattr(node.op, "name", None) if is_builtin(node.op) else None
    where = f"\n  at {node.site}" if node.site else ""
    return UnsupportedError(f"cannot export {name or name_of(node.op)} to StableHLO: {why}{where}", phase="compile")


class Writer:
    """Of one program or body, into the block that is open."""

    def __init__(
        self, module: Module, facts: Facts, inputs: Sequence[Padded], sizes: Iterable[tuple[Symbol, Index]]
    ) -> None:
        """`inputs` leaves out those that are sizes."""
        self._module, self._facts, self._program = module, facts, facts.program
        self.sizes, self._values = Sizes(module, facts), dict[int, Padded]()
        self._guards = [guard for guard in self._program.guards if not guard.is_given]
        for symbol, size in sizes:
            self.sizes.bind(symbol, size)
        given = dict(zip(array_inputs(self._program), inputs, strict=True))
        for value, x in given.items():
            for axis, symbol in own_symbols(self._program, value):
                self.sizes.bind(symbol, x.lengths[axis])
        for value, x in given.items():
            self._define(value, x.tensor)
        self._check_guards()
        for node in ancestors(self._program):
            try:
                self._write(node)
            except UnsupportedError as error:
                # One from inside a body has its phase, and names its op already.
                raise error if error.phase == "compile" else refusal(node, error) from None
        self.outputs = [self._values[value] for value in self._program._outputs]

    def _write(self, node: Node) -> None:
        op, operands = node.op, [self._values[value] for value in node.operands]
        if not is_builtin(op):
            raise UnsupportedError("it is an extension, and only its own Python can run it")
        if isinstance(op, Loop):
            results = self._loop(node, op, operands)
        elif isinstance(op, If):
            results = self._branch(node, op, operands)
        elif isinstance(op, Barrier):
            held = [x.tensor for x in operands]
            held = self._module.emit("optimization_barrier", held, list(map(type_of, held)))
            results = [Padded(tensor, x.lengths) for tensor, x in zip(held[: op.count], operands, strict=False)]
        elif isinstance(op, Nonzero):
            places, count = nonzero(operands[0])
            results = [Padded(places, (count,))]
        elif (numbers := self._on_sizes(node, [x.tensor for x in operands])) is not None:
            results = [Padded(x, ()) for x in numbers]
        else:
            results = [self._by_rule(node, operands)]
        for symbol, position, axis in node.binds:
            self.sizes.bind(symbol, results[position].tensor if axis is None else results[position].lengths[axis])
        for value, x in zip(node.results, results, strict=True):
            self._define(value, x.tensor)
        if node.binds:
            self._check_guards()

    def _define(self, value: int, x: Tensor) -> None:
        lengths = self._lengths(value)
        shape = [length if isinstance(length, int) else room for length, room in zip(lengths, shape_of(x), strict=True)]
        self._values[value] = Padded(fit(x, shape), lengths)

    def _lengths(self, value: int) -> tuple[Index, ...]:
        lengths = map(self.sizes.of, self._program._specs[value].shape)
        return tuple([max(length, 0) if isinstance(length, int) else length for length in lengths])

    def _bounds(self, value: int) -> tuple[int, ...]:
        spans = self._facts.known(value).shape
        if any(span.value is None and span.high > LARGEST_BOUND for span in spans):
            raise UnsupportedError("a length of its result comes from data, and nothing bounds it")
        return tuple([max(span.high, 0) for span in spans])

    def _check_guards(self) -> None:
        for guard in [guard for guard in self._guards if self.sizes.has(guard.symbols)]:
            self.sizes.require(guard.relation)
        self._guards = [guard for guard in self._guards if not self.sizes.has(guard.symbols)]

    def _by_rule(self, node: Node, operands: list[Padded]) -> Padded:
        if (rule := next((RULES[kind] for kind in type(node.op).__mro__ if kind in RULES), None)) is None:
            raise UnsupportedError("it has effects" if node.op.effects else "there is no op for it")
        (value,) = node.results
        target = Target(self._module, self._lengths(value), self._bounds(value), self.sizes.of, self.sizes.require)
        if not math.prod(target.shape):
            return Padded(
                self._module.zeros(Type(self._program._specs[value].dtype.name, target.shape)), target.lengths
            )
        return Padded(rule(node.op, target, *operands), target.lengths)

    def _on_sizes(self, node: Node, operands: list[Tensor]) -> list[Tensor] | None:
        """The results of a check, or of an op between numbers and sizes. None for any other."""
        sizes = self.sizes
        match op := node.op:
            case checks.Require():
                sizes.require(None if span_of(self._facts.values[node.operands[0]]).value == 1 else operands[0])
            case checks.CheckSizes():
                sizes.require(op.relation)
            case checks.CheckIndex():
                extent, (low, high) = sizes.tensor(sizes.of(op.extent)), [x.cast("int64") for x in operands]
                is_small = [x >= 0 for x in (low, high) if operands[0].dtype == "uint64"]
                for condition in (low >= -extent, high < extent, *is_small):
                    sizes.require(condition)
            case checks.Holds():
                return [sizes.holds(op.relation)]
            case SizeValue(size):
                return [sizes.tensor(sizes.of(size))]
            case checks.AsSize():
                return operands
            case checks.Position():
                if op.role == "element":
                    sizes.require(Relation(op.index, "<=", op.extent - 1))
                    sizes.require(Relation(op.index, ">=", -op.extent))
                return [self._position(op)]
            case _:
                return None
        return []

    def _position(self, op: checks.Position) -> Tensor:
        index, extent = (self.sizes.tensor(self.sizes.of(size)) for size in (op.index, op.extent))
        place = (index < 0).select(index + extent, index)
        if op.role == "backward":
            return (place < 0).select(0, (place < extent).select(place + 1, extent))
        return (place < 0).select(0, (place < extent).select(place, extent))

    # Loops and branches.

    def _body(self, facts: Facts, inputs: Sequence[Padded], sizes: Sequence[Index]) -> Writer:
        symbols = [symbol for _, symbol in facts.program._size_inputs]
        return Writer(self._module, facts, inputs, zip(symbols, sizes, strict=True))

    def _verdict(self) -> Tensor:
        return self._module.constant(True) if self.sizes.is_valid is None else self.sizes.is_valid

    def _branch(self, node: Node, op: If, operands: list[Padded]) -> list[Padded]:
        arms, sizes = self._facts.inside[id(node)], list(map(self.sizes.of, op.sizes))
        if len(arms) == 1:
            only = self._body(next(iter(arms.values())), operands, sizes)
            self.sizes.require(only.sizes.is_valid)
            return only.outputs
        module, blocks, bodies = self._module, [self._module.block(), self._module.block()], []
        for block, facts in zip(blocks, arms.values(), strict=True):
            with module.inside(block):
                bodies.append(self._body(facts, operands, sizes))
        pairs = zip(bodies[0].outputs, bodies[1].outputs, strict=True)
        shapes = [list(map(max, a.shape, b.shape)) for a, b in pairs]
        ragged = node.ragged_axes
        for block, body in zip(blocks, bodies, strict=True):
            with module.inside(block):
                given = [body._verdict(), *body._flattened(body.outputs, shapes, ragged)]
                module.emit("return", given, [])
        is_valid, *results = module.emit("if", [operands[0].tensor], list(map(type_of, given)), *blocks)
        self.sizes.require(is_valid if any(body.sizes.is_valid is not None for body in bodies) else None)
        return _unflattened(results, bodies[0].outputs, ragged)

    def _loop(self, node: Node, op: Loop, operands: list[Padded]) -> list[Padded]:
        module, (carries, stacks, rest) = self._module, op.split(operands)
        turns: Turns = self._facts.inside[id(node)]
        sizes, ragged = list(map(self.sizes.of, op.sizes)), changing_axes(op)
        types = [Type(self._program._specs[v].dtype.name, self._bounds(v)) for v in node.results[op.carries :]]
        rows = list(map(module.zeros, types))
        if (facts := turns.body) is None:
            return [*carries, *[Padded(x, ()) for x in rows]]
        shapes = self._room(op, turns, facts, carries)
        length = turns.number.value if turns.number.value is not None or op.length is None else self.sizes.of(op.length)
        count = self.sizes.tensor(turns.number.high if length is None else length)
        bodies = []

        def turn(done: Tensor, is_valid: Tensor, *state: Tensor) -> list[Tensor]:
            counter = count - 1 - done if op.reverse else done
            given = [*_unflattened(state[len(rows) :], carries, ragged), *[_row(x, counter) for x in stacks], *rest]
            bodies.append(body := self._body(facts, given, [*sizes, counter]))
            longer = [_with_row(x, counter, row) for x, row in zip(state, body.outputs[op.carries :], strict=False)]
            return [done + 1, body._verdict(), *longer, *body._flattened(body.outputs[: op.carries], shapes, ragged)]

        def goes_on(done: Tensor, is_valid: Tensor, *state: Tensor) -> Tensor:
            # The tensors have room for so many turns, even if XLA's rounding would make the flag last longer.
            is_due = is_valid & (done < count) & (done < min(turns.number.high, 2**63 - 1))
            return is_due & state[len(rows)] if op.stops and turns.number.value is None else is_due

        state = [self.sizes.tensor(0), self._verdict(), *rows, *self._flattened(carries, shapes, ragged)]
        _, is_valid, *state = turn(*state) if turns.number.value == 1 else tensors.repeat(state, goes_on, turn)
        self.sizes.require(None if bodies[0].sizes.is_valid is None else is_valid)
        return [*_unflattened(state[len(rows) :], carries, ragged), *[Padded(x, ()) for x in state[: len(rows)]]]

    def _room(self, op: Loop, turns: Turns, facts: Facts, carries: Sequence[Padded]) -> list[list[int]]:
        """The shapes of tensors that hold the carries throughout."""
        shapes = [list(x.shape) for x in carries]
        for (position, axis), last in zip(changing_axes(op), turns.last[op.carries :], strict=True):
            most = max(facts.known(facts.program._inputs[position]).shape[axis].high, span_of(last).high)
            if most > LARGEST_BOUND:
                raise UnsupportedError(
                    "an array grows in it, as a gradient's record of the turns does, and nothing bounds its length. "
                    "Limit the number of turns, as in `for _ in range(most)` with a `break`"
                )
            shapes[position][axis] = max(shapes[position][axis], most)
        return shapes

    def _flattened(
        self, arrays: Sequence[Padded], shapes: Sequence[Sequence[int]], ragged: Sequence[tuple[int, int]]
    ) -> list[Tensor]:
        """Tensors of those shapes, and then the length of each of the `ragged` axes."""
        lengths = [self.sizes.tensor(arrays[position].lengths[axis]) for position, axis in ragged]
        return [*[fit(x.tensor, shape) for x, shape in zip(arrays, shapes, strict=True)], *lengths]


def _unflattened(flat: Sequence[Tensor], like: Sequence[Padded], ragged: Sequence[tuple[int, int]]) -> list[Padded]:
    lengths = [list(x.lengths) for x in like]
    for (position, axis), length in zip(ragged, flat[len(like) :], strict=True):
        lengths[position][axis] = length
    return [Padded(x, tuple(each)) for x, each in zip(flat, lengths, strict=False)]


def _row(stack: Padded, index: Tensor) -> Padded:
    shape = stack.shape[1:]
    row = tensors.window(stack.tensor, [index, *[0] * len(shape)], (1, *shape))
    return Padded(reshape(row, shape), stack.lengths[1:])


def _with_row(stack: Tensor, index: Tensor, row: Padded) -> Tensor:
    return tensors.with_window(stack, [index, *[0] * len(row.shape)], reshape(row.tensor, (1, *row.shape)))
