"""From a canonical loop whose turns are independent to one kernel, with a thread of a device for each turn."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorbackend.compiler.canonical import given_symbols
from tensorbackend.compiler.places import Layout
from tensorbackend.compiler.routines.bodies import write_loop
from tensorbackend.compiler.routines.elements import lengths, points
from tensorbackend.compiler.routines.handover import Lent, Target, Variables, whole
from tensorbackend.compiler.routines.overwritten import overwritten
from tensorbackend.compiler.routines.plan import RoutinePlan
from tensorbackend.compiler.routines.sizes import Sizes
from tensorbackend.compiler.routines.writer import Thread, Writer
from tensorbackend.kernels.form import Access, Kernel
from tensorbackend.kernels.routine import Body, Leave, LoopKernel, Repeat, Routine, Start, Swap, touched, walk
from tensorbackend.kernels.scalars import Scalar, storage
from tensorbackend.ops.control import Loop, Savepoint
from tensorbackend.program.program import Node, Program
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.sizes import Extent, Symbol, evaluate, symbols_of

_STATUS = Access("int32", 1, ())
_MOST_ROWS = 6


@dataclass(frozen=True, eq=False)
class GridPlan(RoutinePlan):
    """The kernel takes the operands of the program's loop, and then the stacks that it fills."""

    kernel: LoopKernel
    rows: tuple[tuple[Symbol, Extent], ...]
    """The counter and the length of each loop that is spread over the threads."""
    reserved: tuple[Extent, ...]
    """The bytes of each array that a turn makes."""
    positive: tuple[Extent, ...]
    """The turns are independent only if each of these is at least 1."""

    def kernels(self) -> list[Kernel]:
        return [self.kernel]

    def extents(self, sizes: Mapping[Symbol, int]) -> list[int]:
        """How many threads each row gets. For a length that follows counters, the most at their ends and middles."""
        extents: list[int] = []
        samples = [dict(sizes)]
        for counter, length in self.rows:
            counts = [evaluate(length, sample) for sample in samples]
            # An outer turn has checks to make even if its inner loop is empty.
            extents.append(max(*counts, 1 if extents else 0))
            samples = [
                {**sample, counter: turn}
                for sample, count in zip(samples, counts, strict=True)
                for turn in {0, max(count // 2, 0), max(count - 1, 0)}
            ]
        return extents


def without_savepoints(node: Node) -> Node:
    """A kernel's turns are in no order, so Python cannot take over among them."""
    if not isinstance(op := node.op, ControlFlow):
        return node
    bodies = [
        replace(body, nodes=tuple([without_savepoints(n) for n in body.nodes if not isinstance(n.op, Savepoint)]))
        for body in op.bodies
    ]
    return node._replace(op=replace(op, bodies=tuple(bodies)))


def plan_grid(program: Program, layouts: Sequence[Layout], by_value: Collection[int]) -> GridPlan | None:
    """`program` is a canonical loop without savepoints, with inputs of those `layouts`. Carries are edited in place.

    The inputs at the positions in `by_value` are numbers on the host. None if its turns cannot run at once.
    """
    (node,), specs = program.nodes, program._specs
    op = node.op
    assert isinstance(op, Loop)
    symbols, given = given_symbols(node, specs), []
    for at, value in enumerate(node.operands):
        position = program._inputs.index(value)
        symbols += layouts[position].stride_symbols(position, specs[value].ndim).values()
        place = layouts[position].place(position, specs[value], False)
        given.append(Lent.at(1 + at, "edit" if at < op.carries else "read", place))
    stacks = node.results[op.carries :]
    targets: list[Target] = [*given[: op.carries]]
    targets += [whole(memory, specs[value].shape) for memory, value in enumerate(stacks, 1 + len(given))]

    writer = Writer(len(given) + len(stacks), 0, lambda sampler: False)
    *params, room = [Scalar(writer, writer.let("int64", "param", (), at), "int64") for at in range(len(symbols) + 1)]
    writer.thread, sizes = Thread(room), Sizes(writer)
    for symbol, param in zip(symbols, params, strict=True):
        sizes.bind(symbol, param)
    homes = {at: given[at] for at in overwritten(op).carries}
    variables = {at: Variables.new(writer, specs[node.results[at]]) for at in homes}
    firsts = [variables[at].get(writer) if at in homes else x for at, x in enumerate(given)]
    write_loop(writer, sizes, node, specs, firsts, [variables.get(at, x) for at, x in enumerate(targets)])
    outermost = writer.statements[-1]
    assert isinstance(outermost, Repeat)
    if not outermost.is_parallel:
        return None
    for at, home in homes.items():
        for point, parts in zip(points(lengths(specs[node.results[at]])), variables[at].get(writer), strict=True):
            writer.write(parts, home.memory, sizes.wrapped(sum(map(operator.mul, point, home.strides))))

    body = tuple(writer.statements)
    rows: dict[int, tuple[Symbol, Extent]] = {}
    needed: list[Extent] = []
    for loop in _nest(outermost):
        counter, length, last_values = writer.thread.loops[loop.counter]
        assert length is not None
        # The last thread has the last values only if it has the last turn.
        known = {*symbols, *[each for each, _ in rows.values() if not last_values.carries]}
        if len(rows) == _MOST_ROWS or not symbols_of([length]) <= known:
            break
        rows[loop.counter] = counter, length
        needed += last_values.lengths
    numbers = {program._inputs[position] for position in by_value}
    accesses = [Access(*storage(specs[x].dtype), (), by_value=x in numbers) for x in node.operands + stacks]
    routine = Routine(body, tuple(writer.variables), tuple(writer.memories), len(accesses), 0, False)
    can_fail = any(isinstance(statement, Leave) for statement in walk(body))
    covered = tuple([symbols_of([length]) <= set(symbols) for _, length in rows.values()])
    kernel = LoopKernel(
        len(rows),
        tuple(range(len(rows))),
        (*accesses, *[_STATUS] * can_fail),
        len(symbols) + 1,
        (),
        routine,
        tuple(rows),
        covered,
    )
    heading = f"  one kernel, with a thread for each of {[length for _, length in rows.values()]} turns"
    lines = heading + ", which the host waits for, since a check may fail" * can_fail + ":", *writer.lines
    reserved = tuple(writer.thread.reserved)
    return GridPlan(routine, tuple(symbols), (), (), lines, kernel, tuple(rows.values()), reserved, tuple(needed))


def _nest(loop: Repeat) -> Iterator[Repeat]:
    """A parallel loop, and each that is all the work of the one before. The code around that is run by every thread."""
    yield loop
    for at, inner in enumerate(loop.body):
        if isinstance(inner, Repeat):
            if inner.is_parallel and _can_be_repeated(loop.body[:at] + loop.body[at + 1 :], inner):
                yield from _nest(inner)
            return


def _can_be_repeated(around: Body, inner: Repeat) -> bool:
    """Whether it is brief, writes nothing, and reads nothing that `inner` writes."""
    read, written = touched(around)
    is_brief = not any(isinstance(statement, Repeat | Start | Swap) for statement in walk(around))
    return is_brief and not written and read.isdisjoint(touched(inner.body)[1])
