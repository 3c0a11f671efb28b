"""Ops that are library calls in a plan, and in a routine a short loop: a call of Python would cost far more."""

from __future__ import annotations

from collections.abc import Sequence

from tensorbackend.compiler.indices import dense_strides
from tensorbackend.compiler.places import Buffer, Place
from tensorbackend.compiler.plan import LibraryStep
from tensorbackend.compiler.routines.elements import joined
from tensorbackend.compiler.routines.storage import Storage
from tensorbackend.kernels.scalars import Scalar
from tensorbackend.ops.cumulative import CumulativeProd, CumulativeSum
from tensorbackend.ops.sorting import SearchSorted
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.sizes import Extent, Shape

_MOST_HALVINGS = 64


def write_sequential(storage: Storage, step: LibraryStep) -> None:
    """For a node that `is_sequential`."""
    op = step.node.op
    if isinstance(op, SearchSorted):
        _search(storage, step, op)
    elif isinstance(op, CumulativeSum | CumulativeProd):
        _accumulate(storage, step, op)
    else:
        _nonzero(storage, step)


def _search(storage: Storage, step: LibraryStep, op: SearchSorted) -> None:
    writer, (ascending,) = storage.writer, step.operands
    memory, found = storage.memory(ascending.buffer), []
    for (wanted,) in storage.elements(step.node.operands[1]):
        length = storage.sizes.wrapped(ascending.shape[0])
        low, high, going = map(writer.started, (writer.integer(0), length, length > 0))
        with writer.counting(writer.integer(_MOST_HALVINGS), going):
            start, stop = writer.get(low), writer.get(high)
            middle = (start + stop) >> 1
            (there,) = writer.read(ascending.buffer.dtype, memory, storage.offset(ascending, [middle]))
            is_beyond = ~_sorts_before(wanted, there) if op.right else _sorts_before(there, wanted)
            writer.set(low, start := is_beyond.select(middle + 1, start))
            writer.set(high, stop := is_beyond.select(stop, middle))
            writer.set(going, start < stop)
        found.append([writer.get(low)])
    storage.registers[step.node.results[0]] = list(found)


def _sorts_before(a: Scalar, b: Scalar) -> Scalar:
    return (a < b) | (b.ne(b) & a.eq(a)) if a.dtype.startswith("float") else a < b


def _accumulate(storage: Storage, step: LibraryStep, op: CumulativeSum | CumulativeProd) -> None:
    writer, (x,), (buffer,), axis = storage.writer, step.operands, step.results, op.axis
    result = Place(buffer, 0, x.shape, dense_strides(buffer.shape))
    source, target = storage.memory(x.buffer), storage.memory(buffer)

    def lengths(along: Extent) -> Shape:
        return (*x.shape[:axis], along, *x.shape[axis + 1 :])

    def read(place: Place, memory: int, point: Sequence[Scalar]) -> Sequence[Scalar]:
        return writer.read(buffer.dtype, memory, storage.offset(place, point))

    with writer.when(storage.sizes.wrapped(x.shape[axis]) > 0):
        with storage.points(lengths(1)) as point:
            writer.write(read(x, source, point), target, storage.offset(result, point))
        with storage.points(lengths(x.shape[axis] - 1)) as before:
            point = [*before[:axis], before[axis] + 1, *before[axis + 1 :]]
            how = "sum" if isinstance(op, CumulativeSum) else "prod"
            total = joined(how, read(result, target, before), read(x, source, point))  # type: ignore[arg-type]
            writer.write(total, target, storage.offset(result, point))


def _nonzero(storage: Storage, step: LibraryStep) -> None:
    writer, (mask,), (buffer,) = storage.writer, step.operands, step.results
    source = storage.memory(mask.buffer)
    storage.assign(buffer)
    target, count = storage.memories[buffer], writer.started(writer.integer(0))
    with storage.points(mask.shape) as point:
        (is_set,) = writer.read(mask.buffer.dtype, source, storage.offset(mask, point))
        writer.set(count, writer.get(count) + is_set.cast("int64"))
    storage.sizes.bind(found := step.node.binds[0][0], total := writer.get(count))
    # Every position is written, and the next overwrites it unless it counts. That takes no branch, and one word more.
    storage.reserve(target, Buffer(INT64, (found.size + 1,)))
    writer.set(count, writer.integer(0))
    with storage.points(mask.shape) as point:
        (is_set,) = writer.read(mask.buffer.dtype, source, storage.offset(mask, point))
        writer.write(point, target, before := writer.get(count))
        # Another thread may be changing the mask.
        writer.set(count, (before < total).select(before + is_set.cast("int64"), total))
