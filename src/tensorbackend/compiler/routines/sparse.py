"""Products with sparse matrices, as loops of a routine. Each row's terms are added in order, as SciPy adds them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tensorbackend.compiler.indices import dense_strides
from tensorbackend.compiler.lowering import copy_step, multiplied
from tensorbackend.compiler.ownership import Once
from tensorbackend.compiler.places import Place
from tensorbackend.compiler.plan import LibraryStep
from tensorbackend.compiler.routines.elements import joined
from tensorbackend.compiler.routines.storage import Storage
from tensorbackend.compiler.routines.writer import Parts
from tensorbackend.kernels.routine import Branch, Poll, Repeat
from tensorbackend.kernels.scalars import Scalar
from tensorbackend.kernels.scalars import storage as scalar_type
from tensorbackend.ops.sparse import SparseProduct
from tensorbackend.program.program import Node, Program, with_size_inputs
from tensorbackend.program.respelling import age_of
from tensorbackend.program.sizes import symbols_of
from tensorbackend.program.spec import Spec


def with_products_as_routines(program: Program) -> Program:
    """`program` with a `Once` around each sparse product that is in no loop or branch."""
    if not any(isinstance(node.op, SparseProduct) for node in program.nodes):
        return program
    nodes = [_as_routine(n, program._specs) if isinstance(n.op, SparseProduct) else n for n in program.nodes]
    return replace(program, nodes=tuple(nodes))


def _as_routine(node: Node, specs: Sequence[Spec]) -> Node:
    own = [specs[value] for value in node.operands + node.results]
    symbols = sorted(symbols_of([extent for spec in own for extent in spec.shape]), key=age_of)
    operands, results = tuple(range(len(node.operands))), (len(node.operands),)
    alone = Program((node._replace(operands=operands, results=results),), (), tuple(own), operands, results)
    body = with_size_inputs(alone, symbols)
    return node._replace(op=Once((body,), tuple([symbol.size for symbol in symbols])))


def write_sparse_product(storage: Storage, step: LibraryStep, op: SparseProduct) -> None:
    loops = _Loops(storage, step)
    storage.writer.note(f"sparse product over {list(loops.values.shape)}")
    if op.transposed_to is not None:
        loops.spread_rows()
    elif len(loops.x.shape) == 1:
        loops.sum_rows()
    else:
        loops.add_rows()


class _Loops:
    def __init__(self, storage: Storage, step: LibraryStep) -> None:
        self.storage, self.writer = storage, storage.writer
        self.starts, self.columns, self.values, x = step.operands
        # The innermost loop runs along a row of it, many times.
        self.x = x if len(x.shape) == 1 or 1 in (x.shape[1], x.strides[1]) else storage.copied(x)
        (buffer,) = step.results
        self.result = Place(buffer, 0, buffer.shape, dense_strides(buffer.shape))
        self._memories = {x.buffer: storage.memory(x.buffer) for x in (*step.operands[:3], self.x, self.result)}
        dtype, parts = scalar_type(buffer.dtype)
        self._zero = [self.writer.integer(0).constant(0, dtype)] * parts

    def sum_rows(self) -> None:
        writer = self.writer
        with self._rows(is_parallel=True) as row:
            total = list(map(writer.started, self._zero))
            with self._entries(row, self.x) as (column, value):
                term = multiplied(value, self._read(self.x, column))
                for variable, part in zip(total, term, strict=True):
                    writer.set(variable, writer.get(variable) + part)
            self._write(list(map(writer.get, total)), row)

    def add_rows(self) -> None:
        with self._rows(is_parallel=True) as row:
            with self.storage.points(self.x.shape[1:]) as rest:
                self._write(self._zero, row, *rest)
            with self._entries(row, self.x) as (column, value):
                self._add(value, column, row)

    def spread_rows(self) -> None:
        """Two rows may add to one place, so they take turns."""
        self.storage.launch(copy_step(None, self.result))
        with self._rows(is_parallel=False) as row:
            element = self._read(self.x, row) if len(self.x.shape) == 1 else None
            with self._entries(row, self.result) as (column, value):
                self._add(value, row, column, element)

    def _add(self, value: Parts, source: Scalar, target: Scalar, element: Parts | None = None) -> None:
        """`element` is that of a vector at `source`, if it has been read."""
        with self.storage.points(self.x.shape[1:]) as rest:
            term = multiplied(value, element or self._read(self.x, source, *rest))
            self._write(joined("sum", self._read(self.result, target, *rest), term), target, *rest)

    @contextmanager
    def _rows(self, *, is_parallel: bool) -> Iterator[Scalar]:
        writer, length = self.writer, self.storage.sizes.wrapped(self.starts.shape[0] - 1)
        with writer.block() as body:
            writer.add(Poll(self.storage.label))
            yield (row := writer.value("int64"))
        writer.add(Repeat(row.number, length.number, None, tuple(body), is_parallel))

    @contextmanager
    def _entries(self, row: Scalar, indexed: Place) -> Iterator[tuple[Scalar, Parts]]:
        """The column and the value of each entry of a row, if `indexed` has that place."""
        count, width = (self.storage.sizes.wrapped(x.shape[0]).cast("uint64") for x in (self.values, indexed))
        # As unsigned numbers, negative ones are too large as well.
        first, stop = (self._read(self.starts, at)[0].cast("int64").cast("uint64") for at in (row, row + 1))
        writer = self.writer
        with self._unless(stop > count), self._unless(first > stop):
            length = (stop - first).cast("int64")
            with writer.block() as body:
                entry = first.cast("int64") + (turn := writer.value("int64"))
                column = self._read(self.columns, entry)[0].cast("int64")
                with self._unless(column.cast("uint64") >= width):
                    yield column, self._read(self.values, entry)
            writer.add(Repeat(turn.number, length.number, None, tuple(body), is_short=True))

    @contextmanager
    def _unless(self, is_corrupt: Scalar) -> Iterator[None]:
        with self.writer.block() as body:
            yield
        self.writer.add(Branch(is_corrupt.number, (), tuple(body), is_rare=True))

    def _read(self, place: Place, *point: Scalar) -> Parts:
        return self.writer.read(place.buffer.dtype, self._memories[place.buffer], self.storage.offset(place, point))

    def _write(self, parts: Parts, *point: Scalar) -> None:
        self.writer.write(parts, self._memories[self.result.buffer], self.storage.offset(self.result, point))
