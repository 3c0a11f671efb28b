"""The scalar code of a body: checks, arithmetic in registers, and a few elements of arrays in memory."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from tensorbackend.compiler.places import Place, fresh
from tensorbackend.compiler.plan import LibraryStep
from tensorbackend.compiler.routines.elements import Elements, computed, joined
from tensorbackend.compiler.routines.exchange import fail_unless
from tensorbackend.compiler.routines.plan import LONGEST
from tensorbackend.compiler.routines.storage import Storage
from tensorbackend.compiler.savepoints import LookForSignals
from tensorbackend.kernels.routine import Poll
from tensorbackend.kernels.scalars import Scalar
from tensorbackend.kernels.scalars import storage as scalar_type
from tensorbackend.ops.checks import AsSize, CheckIndex, CheckSizes, Holds, Position, Require
from tensorbackend.ops.creation import SizeValue
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.views import Copy, Slice, Update
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import Relation, product


def on_sizes(storage: Storage, node: Node) -> None:
    op, sizes, result = node.op, storage.sizes, None
    operands = [storage.elements(value)[0][0] for value in node.operands]
    if isinstance(op, LookForSignals):
        storage.writer.add(Poll(storage.label))
    elif isinstance(op, Require):
        fail_unless(storage, operands[0], node)
    elif isinstance(op, CheckSizes):
        if not sizes.is_sure(op.relation):
            fail_unless(storage, sizes.holds(op.relation), node)
        sizes.learn(op.relation)
    elif isinstance(op, CheckIndex):
        (least, greatest), extent = operands, sizes.wrapped(op.extent)
        fits = greatest < extent.cast("uint64") if greatest.dtype == "uint64" else greatest.cast("int64") < extent
        fail_unless(storage, fits if least.dtype == "uint64" else fits & (least.cast("int64") >= -extent), node)
    elif isinstance(op, Holds):
        result = sizes.holds(op.relation)
    elif isinstance(op, SizeValue):
        result = sizes.wrapped(op.size)
    else:
        assert isinstance(op, AsSize | Position)
        result = operands[0] if isinstance(op, AsSize) else _position(storage, node, op)
        sizes.bind(node.binds[0][0], result)
    if result is not None:
        storage.registers[node.results[0]] = [[result]]


def _position(storage: Storage, node: Node, op: Position) -> Scalar:
    sizes = storage.sizes
    # An index that wraps around in 64 bits still lands outside every array, unless it goes nearly all the way.
    is_near = op.role == "element" and max(map(abs, sizes.range(op.index))) < 2**64 - LONGEST
    bits = 64 if is_near else sizes.bits(op.index)
    place, extent = sizes.wrapped(op.index, bits), sizes.wrapped(op.extent, bits)
    zero = sizes.wrapped(0, bits)
    if sizes.range(op.index)[0] < 0:
        place = (place < zero).select(place + extent, place)
    if op.role == "element":
        if not sizes.is_index(op.index, op.extent):
            inside = place.cast("uint64") < extent.cast("uint64") if bits == 64 else (place >= zero) & (place < extent)
            fail_unless(storage, inside, node)
        sizes.learn(Relation(op.extent, ">=", 1))
        return place.cast("int64")
    shift = sizes.wrapped(int(op.role == "backward"), bits)
    return (place < extent).select((place < zero).select(zero, place + shift), extent).cast("int64")


def on_elements(storage: Storage, step: LibraryStep) -> None:
    node, specs = step.node, storage.specs
    op, (result,) = node.op, node.results
    given = [storage.elements(value) for value in node.operands[len(step.operands) :]]
    if not step.operands and isinstance(op, Copy):
        storage.store(given[0], fresh(specs[result].dtype, specs[result].shape)._replace(buffer=step.results[0]))
    elif not step.operands:
        storage.registers[result] = computed(storage.writer, op, [specs[value] for value in node.operands], given)
    elif isinstance(op, Update):
        storage.store(given[0], step.operands[0].sliced(op.starts, op.steps, specs[node.operands[1]].shape))
    elif isinstance(op, Scatter):
        _scatter(storage, op, step.operands[0], specs[node.operands[1]].shape, given[0], given[1:])
    elif isinstance(op, Gather):
        storage.registers[result] = _gather(storage, step.operands[0], specs[result].shape, given)
    elif isinstance(op, Copy | Slice):
        place = step.operands[0].viewed(op) if isinstance(op, Slice) else step.operands[0]
        assert place is not None
        storage.registers[result] = storage.load(place._replace(shape=specs[result].shape))
    else:
        storage.registers[result] = _view(storage, node, step.operands[0])


def _view(storage: Storage, node: Node, place: Place) -> Elements:
    """A reshape, a transpose or a broadcast."""
    if all(isinstance(extent, int) for extent in place.shape):
        return computed(storage.writer, node.op, [storage.specs[node.operands[0]]], [storage.load(place)])
    shape = storage.specs[node.results[0]].shape
    view = place.viewed(node.op) or fresh(place.buffer.dtype, shape)._replace(buffer=storage.copied(place).buffer)
    return storage.load(view._replace(shape=shape))


def _picks(storage: Storage, place: Place, indices: Sequence[Elements]) -> list[tuple[Scalar, Scalar]]:
    """For each position in the index arrays, whether it lies in `place`, and how far it leads."""
    picks, sizes = [], storage.sizes
    for elements in zip(*indices, strict=True):
        axes = list(zip([parts[0] for parts in elements], place.shape, place.strides, strict=False))
        inside = [index.cast("uint64") < sizes.wrapped(extent).cast("uint64") for index, extent, _ in axes]
        shifts = [index * sizes.wrapped(stride) for index, _, stride in axes]
        picks.append((reduce(operator.and_, inside), reduce(operator.add, shifts)))
    return picks


def _row(place: Place, leading: int, picked: Sequence[object]) -> Place:
    """What one position picks, if it is 0. The lengths are taken from `picked`, where they are constants."""
    strides = place.strides[leading:]
    return place._replace(shape=tuple(picked[len(picked) - len(strides) :]), strides=strides)  # type: ignore[arg-type]


def _gather(storage: Storage, place: Place, shape: Sequence[object], indices: Sequence[Elements]) -> Elements:
    writer, row, (dtype, parts) = storage.writer, _row(place, len(indices), shape), scalar_type(place.buffer.dtype)
    found: Elements = []
    for inside, shift in _picks(storage, place, indices):
        variables = [[writer.variable(dtype) for _ in range(parts)] for _ in range(product(row.shape))]  # type: ignore[arg-type]
        for variable in [variable for element in variables for variable in element]:
            writer.set(variable, inside.constant(0, dtype))
        with writer.when(inside):
            for element, loaded in zip(variables, storage.load(row, shift), strict=True):
                for variable, part in zip(element, loaded, strict=True):
                    writer.set(variable, part)
        found += [list(map(writer.get, element)) for element in variables]
    return found


def _scatter(
    storage: Storage, op: Scatter, place: Place, shape: Sequence[object], new: Elements, indices: Sequence[Elements]
) -> None:
    row, count = _row(place, len(indices), shape), len(new) // len(indices[0])
    for position, (inside, shift) in enumerate(_picks(storage, place, indices)):
        elements = new[position * count : (position + 1) * count]
        with storage.writer.when(inside):
            if op.combine is not None:
                elements = [joined(op.combine, *pair) for pair in zip(storage.load(row, shift), elements, strict=True)]
            storage.store(elements, row, shift)
