"""A kernel as a tree of loop nests, with what each costs and how it is to be walked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tensorbackend.kernels.form import BYTES, FLOATS, Kernel, Let, Load, Loop, Reduction, Statement, Store, walk
from tensorbackend_numpy.codegen.arithmetic import is_call


class Walk(NamedTuple):
    """How one nest is run."""

    order: tuple[int, ...]
    """Its axes, outermost first. Rows may be left out: a tile is then one point wide along them."""
    vector: int | None = None
    """The axis along which lanes lie, for this nest and all that is inside it."""


class Schedule(NamedTuple):
    """All that decides a kernel's code. The code is right for any sizes."""

    kernel: Kernel
    walks: tuple[Walk, ...]
    """One for each nest, in the order of `Nest.all`."""
    tabled: frozenset[tuple[int, int]] = frozenset()
    """The accesses and axes whose stride is replaced by the address of a table, with an offset for each position."""


@dataclass(frozen=True, eq=False)
class Nest:
    """A kernel's rows, or one of its loops."""

    kernel: Kernel
    axes: tuple[int, ...]
    body: tuple[Statement, ...]
    reductions: tuple[Reduction, ...] = ()

    @cached_property
    def children(self) -> list[Nest]:
        return [Nest(self.kernel, *statement) for statement in self.body if isinstance(statement, Loop)]

    def all(self) -> Iterator[Nest]:
        yield self
        for child in self.children:
            yield from child.all()

    @cached_property
    def transfers(self) -> list[Load | Store]:
        """The loads and stores in this nest and those inside it."""
        return [statement for statement in walk(self.body) if isinstance(statement, Load | Store)]

    @cached_property
    def calls(self) -> int:
        """Of math functions, in this nest and those inside it."""
        return sum(map(is_call, walk(self.body)))

    @cached_property
    def instructions(self) -> float:
        """Roughly how many one point takes, without the loops inside."""
        return sum(map(_instructions, self.body)) + len(self.reductions) + 1

    def work(self, extents: Sequence[int]) -> float:
        """Instructions for the whole nest, one point at a time."""
        inner = self.instructions
        for child in self.children:
            inner += child.work(extents)
        for axis in self.axes:
            inner *= extents[axis]
        return inner

    @cached_property
    def widest(self) -> int:
        """Bytes in the widest scalar that is computed for each point."""
        dtypes, varies = self.kernel.dtypes, self.kernel.varies
        sizes = [BYTES[self.kernel.accesses[transfer.access].dtype] for transfer in self.transfers]
        sizes += [BYTES[s.dtype] for s in walk(self.body) if isinstance(s, Let) and varies[s.result]]
        sizes += [BYTES[dtypes[reduction.value]] for reduction in self.reductions]
        return max(sizes, default=8)


def rows_of(kernel: Kernel) -> Nest:
    return Nest(kernel, kernel.rows, kernel.body)


class Edge(NamedTuple):
    """Where a comparison of a position changes its answer, as between the pieces of a roll or at a padding."""

    comparison: int
    bound: Let
    shift: int
    """From the bound to the first position with the new answer."""


def edges_of(nest: Nest, axis: int) -> tuple[Edge, ...]:
    """If they decide what is loaded. A masked load is slow, and far slower when it points at untouched memory."""
    masks = [each.mask for each in nest.transfers if isinstance(each, Load) and each.mask is not None]
    if not any(axis in nest.kernel.varies[mask] for mask in masks):
        return ()
    lets = {let.result: let for let in walk(nest.kernel.body) if isinstance(let, Let)}
    found = []
    for let in walk(nest.body):
        if isinstance(let, Let) and let.op in ("lt", "le") and all(operand in lets for operand in let.operands):
            sides = [lets[operand] for operand in let.operands]
            for side, (position, bound) in enumerate((sides, sides[::-1])):
                if (position.op, position.literal) == ("index", axis) and bound.op in ("const", "param"):
                    found.append(Edge(let.result, bound, int(side != (let.op == "le"))))
    return tuple(found)


def _instructions(statement: Statement) -> float:
    if isinstance(statement, Loop):
        return 0
    if not isinstance(statement, Let):
        return 2 if statement.offset is None else 8
    if is_call(statement):
        return 20 if statement.dtype == "float32" else 30
    if statement.op in ("div", "rem", "sqrt"):
        return 8 if statement.dtype in FLOATS else 40
    return 0 if statement.op in ("const", "param", "bitcast") else 1


def inputs_of(statement: Let | Load | Store) -> tuple[int, ...]:
    if isinstance(statement, Let):
        return statement.operands
    values = statement.values if isinstance(statement, Store) else ()
    return (*values, *(value for value in (statement.offset, statement.mask) if value is not None))


def results_of(statement: Statement) -> tuple[int, ...]:
    if isinstance(statement, Loop):
        return tuple(reduction.result for reduction in statement.reductions)
    return (
        (statement.result,) if isinstance(statement, Let) else () if isinstance(statement, Store) else statement.results
    )


def levels(nest: Nest, order: tuple[int, ...]) -> list[list[Statement]]:
    """The statements to run outside all of `order`, then inside each of its axes: each as far out as it can go."""
    kernel, innermost = nest.kernel, len(order)
    found: list[list[Statement]] = [[] for _ in range(innermost + 1)]
    level_of: dict[int, int] = {}
    for statement in nest.body:
        if isinstance(statement, Loop | Store):
            level = innermost
        else:
            axes = kernel.varies[results_of(statement)[0]]
            level = max([depth + 1 for depth, axis in enumerate(order) if axis in axes], default=0)
            level = max([level, *(level_of.get(value, 0) for value in inputs_of(statement))])
        level_of.update(dict.fromkeys(results_of(statement), level))
        found[level].append(statement)
    # Nothing reads what a store wrote, so stores can wait until the point is finished.
    found[innermost].sort(key=lambda statement: isinstance(statement, Store))
    return found
