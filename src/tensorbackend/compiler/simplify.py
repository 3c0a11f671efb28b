"""Rewrites a program into one that is easier to plan. No bit of a result changes, but for the sums in products."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.compiler.editor import Editor
from tensorbackend.compiler.kinds import Kind, kind_of
from tensorbackend.compiler.tiny import Entries, Stack
from tensorbackend.compiler.windows import sliding_sum
from tensorbackend.ops.checks import Require
from tensorbackend.ops.elementwise import UFUNCS, Cast, Elementwise
from tensorbackend.ops.filters import Correlate
from tensorbackend.ops.linalg.entries import WrittenOut
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.reductions import Max, Min, Reduce, Sum
from tensorbackend.ops.views import Broadcast, Concatenate, Copy, Reshape, Slice, Transpose, Update
from tensorbackend.program.dtypes import BOOL, DTYPES, DType
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Op
from tensorbackend.program.payload import map_sizes, op_key
from tensorbackend.program.program import Node, Program, ancestors, without_dead_nodes
from tensorbackend.program.sizes import Shape, product, symbols_of
from tensorbackend.program.spec import Spec

_FEW_BOOLS = 1 << 16


@dataclass(frozen=True)
class _Search(Op):
    """`any`, or else `all`, as a call of the library, which stops at the first element that decides it."""

    family = "tensorbackend.search.v1"
    _can_be_saved = False
    is_any: bool

    def evaluate(self, xp: Any, x: Any) -> Any:
        if isinstance(x, np.ndarray) and x.flags.c_contiguous and x.size:
            # Quicker to start than a reduction.
            return x.flat[x.argmax() if self.is_any else x.argmin()]
        return xp.any(x) if self.is_any else xp.all(x)


def simplify(program: Program, known: Guards, *, for_routine: bool = False) -> Program:
    """`program` without dead code, repeats and needless views, and with one spelling for each size.

    A routine pays more for a library call than for a kernel, and so it does for a product whose sizes keep changing.
    """
    nodes = ancestors(program)
    rewriter = _Rewriter(program, nodes, known, for_routine)
    for node in nodes:
        rewriter.visit(node)
    return without_dead_nodes(rewriter.finished([rewriter.renamed.get(value, value) for value in program._outputs]))


class _Rewriter(Editor):
    """Builds the new nodes. They use new values, but for inputs, which keep their numbers."""

    def __init__(self, program: Program, nodes: list[Node], known: Guards, for_routine: bool) -> None:
        super().__init__(program)
        self.known, self.for_routine = known, for_routine
        self.renamed: dict[int, int] = {}
        self.producers: dict[int, Node] = {}
        self.seen: dict[object, tuple[int, ...]] = {}
        self.uses = Counter([*program._outputs, *(value for node in nodes for value in node.operands)])
        self.superseded = _superseded_updates(nodes, program._specs, self.uses)
        self.skippable: set[int] = set()
        self.lone: set[int] = set()
        simplified = {spec: Spec(spec.dtype, map(known._simplify, spec.shape)) for spec in set(program._specs)}
        self.specs = [simplified[spec] for spec in program._specs]

    def visit(self, node: Node) -> None:
        node = node.renamed(self.renamed)
        if isinstance(node.op, WrittenOut) and self.is_many_and_tiny(node):
            self.write_out(node, node.op)
            return
        if isinstance(node.op, Correlate):
            self.renamed[node.results[0]] = sliding_sum(node, self.specs, self.rewrite)
            return
        if not isinstance(node.op, Copy) and kind_of(node, self.specs) is Kind.LIBRARY:
            self.renamed.update(zip(node.results, self.keep(node), strict=True))
            return
        (old,) = node.results
        op = node.op if isinstance(node.op, Elementwise) else map_sizes(node.op, self.known._simplify)
        new = self.renamed[old] = self.rewrite(op, node.operands, self.specs[old])
        if old in self.superseded:
            self.skippable.add(new)
        if self.uses[old] == 1 and type(node.op) is MatMul:
            self.lone.add(new)

    def is_many_and_tiny(self, node: Node) -> bool:
        """In a routine even one will do, since a library call returns to Python."""
        stack = Stack.of(node, self.specs)
        return stack is not None and stack.is_tiny and (stack.may_be_many or self.for_routine)

    def write_out(self, node: Node, op: WrittenOut) -> None:
        flags = Spec(BOOL, self.specs[node.operands[0]].shape[:-2])
        extra = () if op.failure is None else (self.value(flags),)
        results = self.keep(node._replace(op=Entries(op), results=node.results + extra))
        self.renamed.update(zip(node.results, results, strict=False))
        if op.failure is not None:
            all_well = self.add(Min(tuple(range(flags.ndim))), results[-1:], Spec(BOOL)) if flags.ndim else results[-1]
            self.keep(Node(Require("linalg", op.failure), (all_well,), (), node.site))

    def keep(self, node: Node) -> tuple[int, ...]:
        """The results of `node`, or of an earlier one that does the same."""
        if not (node.op.effects or node.binds):
            key = type(node.op), op_key(node.op), node.operands
            if key in self.seen:
                return self.seen[key]
            self.seen[key] = node.results
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.results, node))
        return node.results

    def add(self, op: Op, operands: Sequence[int], spec: Spec) -> int:
        return self.keep(Node(op, tuple(operands), (self.value(spec),)))[0]

    def made_by(self, value: int, kind: type[Op]) -> Node | None:
        node = self.producers.get(value)
        return node if node is not None and type(node.op) is kind else None

    def rewrite(self, op: Op, operands: tuple[int, ...], spec: Spec) -> int:
        """A value equal to `op(*operands)`."""
        value = None
        if isinstance(op, Elementwise):
            value = self.before_broadcast(op, operands, spec)
        elif isinstance(op, Copy) or (isinstance(op, Concatenate) and len(operands) == 1):
            value = operands[0]
        elif isinstance(op, Broadcast | Reshape):
            value = self.reshaped(op, operands[0], spec)
        elif isinstance(op, Transpose):
            value = self.transposed(op.axes, operands[0])
        elif isinstance(op, Slice):
            value = self.sliced(op, operands[0])
        elif isinstance(op, Update):
            value = self.updated(op, operands[0], operands[1])
        elif isinstance(op, Max | Min) and spec.dtype == BOOL and not spec.shape and not self.for_routine:
            value = self.searched(operands[0], isinstance(op, Max))
        elif isinstance(op, Reduce) and spec.dtype == "float16":
            wide = self.add(op, (self.cast(operands[0], DTYPES["float32"]),), Spec("float32", spec.shape))
            value = self.cast(wide, spec.dtype)
        elif isinstance(op, MatMul) and self.suits_kernel(operands, spec):
            value = self.summed_products(operands[0], operands[1], spec)
        return self.add(op, operands, spec) if value is None else value

    def cast(self, value: int, dtype: DType) -> int:
        return self.add(Cast(dtype), (value,), Spec(dtype, self.specs[value].shape))

    def broadcast(self, value: int, shape: Shape) -> int:
        return self.reshaped(Broadcast(shape), value, Spec(self.specs[value].dtype, shape))

    def before_broadcast(self, op: Elementwise, operands: tuple[int, ...], spec: Spec) -> int | None:
        """Compute once what all the operands repeat."""
        sources = []
        for value in operands:
            if (node := self.made_by(value, Broadcast)) is None:
                return None
            sources.append(node.operands[0])
        shapes = [self.specs[value].shape for value in sources]
        shape = tuple([1 if all(s[axis] == 1 for s in shapes) else extent for axis, extent in enumerate(spec.shape)])
        if shape == spec.shape:
            return None
        small = self.add(op, tuple([self.broadcast(value, shape) for value in sources]), Spec(spec.dtype, shape))
        return self.broadcast(small, spec.shape)

    def reshaped(self, op: Broadcast | Reshape, x: int, spec: Spec) -> int:
        if inner := self.made_by(x, type(op)):
            (x,) = inner.operands
        return x if self.specs[x].shape == spec.shape else self.add(op, (x,), spec)

    def transposed(self, axes: tuple[int, ...], x: int) -> int:
        if (inner := self.producers.get(x)) and isinstance(inner.op, Transpose):
            axes, x = tuple([inner.op.axes[axis] for axis in axes]), inner.operands[0]
        rank = len(axes)
        if axes == tuple(range(rank)):
            return x
        spec = Spec(self.specs[x].dtype, [self.specs[x].shape[axis] for axis in axes])
        matmul = self.made_by(x, MatMul) if x in self.lone else None
        if matmul and axes == (*range(rank - 2), rank - 1, rank - 2):
            self.lone.discard(x)
            left, right = [self.add_transpose(axes, value) for value in matmul.operands]
            return self.add(matmul.op, (right, left), spec)
        return self.add(Transpose(axes), (x,), spec)

    def add_transpose(self, axes: tuple[int, ...], x: int) -> int:
        return self.add(Transpose(axes), (x,), Spec(self.specs[x].dtype, [self.specs[x].shape[axis] for axis in axes]))

    def sliced(self, op: Slice, x: int) -> int | None:
        window = op.starts, op.steps, op.shape
        if window == _whole(self.specs[x]):
            return x
        inner = self.made_by(x, Update) if x in self.skippable else None
        return inner.operands[1] if inner and _window(inner, self.specs) == window else None

    def updated(self, op: Update, base: int, new: int) -> int:
        window = op.starts, op.steps, self.specs[new].shape
        if window == _whole(self.specs[base]):
            return new
        inner = self.made_by(base, Update) if base in self.skippable else None
        if inner and _window(inner, self.specs) == window:
            base = inner.operands[0]
        # A gradient reads the old contents after it has replaced them. Read here, they let the update be in place.
        old = self.add(Slice(*window), (base,), self.specs[new])
        return base if old == new else self.add(op, (base, new), self.specs[base])

    def searched(self, x: int, wanted: bool) -> int | None:
        """Any or all of an input's bools. A kernel's threads would each read their share, whatever the others found."""
        base, count = x, product(self.specs[x].shape)
        while (node := self.producers.get(base)) and type(node.op) in (Reshape, Slice, Transpose):
            (base,) = node.operands
        if base in self.producers or (isinstance(count, int) and count <= _FEW_BOOLS):
            return None
        return self.add(_Search(wanted), (x,), Spec(BOOL))

    def suits_kernel(self, operands: tuple[int, ...], spec: Spec) -> bool:
        if spec.dtype.kind in "biu" or spec.shape[-2:] == (1, 1):
            return True
        left, stack = operands[0], Stack.of(Node(MatMul(), operands, ()), self.specs)
        is_outer = self.specs[left].shape[-1] == 1
        if stack is not None and (is_outer or (stack.is_tiny and stack.may_be_many)):
            return True
        changes = any(symbol.from_data for symbol in symbols_of(spec.shape + self.specs[left].shape))
        return self.for_routine and changes and 1 in spec.shape[-2:] and spec.dtype != "float16"

    def summed_products(self, left: int, right: int, spec: Spec) -> int:
        """A dot product, an outer one, tiny ones, or one of a dtype that BLAS lacks, as ops that fuse into a kernel."""
        *batch, m, k = self.specs[left].shape
        n = spec.shape[-1]
        cube = Spec(spec.dtype, (*batch, m, k, n))
        factors = []
        for value, shape in (left, (*batch, m, k, 1)), (right, (*batch, 1, k, n)):
            factors.append(self.broadcast(self.reshaped(Reshape(shape), value, Spec(spec.dtype, shape)), cube.shape))
        total = Max if spec.dtype.kind == "b" else Sum
        return self.add(total((len(batch) + 1,)), (self.add(UFUNCS["multiply"], tuple(factors), cube),), spec)


_Window = tuple[Shape, tuple[int, ...], Shape]


def _whole(spec: Spec) -> _Window:
    return (0,) * spec.ndim, (1,) * spec.ndim, spec.shape


def _window(node: Node, specs: Sequence[Spec]) -> _Window:
    """The starts, steps and shape of what a slice reads or an update writes."""
    op = node.op
    assert isinstance(op, Slice | Update)
    return op.starts, op.steps, op.shape if isinstance(op, Slice) else specs[node.operands[1]].shape


def _superseded_updates(nodes: list[Node], specs: Sequence[Spec], uses: Counter[int]) -> set[int]:
    """Updates of which only the new part is ever read or replaced, as in `u[1:] = a; u[1:] += b`."""
    windows: dict[int, _Window] = {}
    matching: Counter[int] = Counter()
    for node in nodes:
        if isinstance(node.op, Slice | Update):
            window = _window(node, specs)
            matching[node.operands[0]] += windows.get(node.operands[0]) == window
            if isinstance(node.op, Update):
                windows[node.results[0]] = window
    return {value for value in windows if matching[value] == uses[value]}
