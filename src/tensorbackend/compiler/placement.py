"""Buffer assignment: gives each stored value a place, in the order in which steps run, and reuses dead memory."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tensorbackend.compiler.facts import Facts
from tensorbackend.compiler.groups import Group, Write
from tensorbackend.compiler.indices import dense_strides
from tensorbackend.compiler.kinds import HostOp, Kind, can_fail
from tensorbackend.compiler.lending import donatable, lend
from tensorbackend.compiler.lowering import Lowering, copy_step
from tensorbackend.compiler.ownership import Extend
from tensorbackend.compiler.places import Buffer, Place, fresh, fresh_like, margins_of
from tensorbackend.compiler.plan import LibraryStep, Operand, ProductStep, Step
from tensorbackend.compiler.savepoints import Release
from tensorbackend.compiler.stores import Store
from tensorbackend.compiler.storing import Storer
from tensorbackend.ops.checks import Check
from tensorbackend.ops.control import Savepoint
from tensorbackend.ops.views import Barrier, Update
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import is_builtin
from tensorbackend.program.program import Node, Program
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.sizes import Shape, product, symbols_of


class Placer:
    """`steps` and `storer.undo` are its results."""

    def __init__(
        self, program: Program, facts: Facts, known: Guards, fused: Sequence[Group | Node], inputs: Mapping[int, Place]
    ) -> None:
        self.program, self.facts, self.known, self.fused, self.inputs = program, facts, known, fused, inputs
        self.steps: list[Step] = []
        self.places = dict(inputs)
        self.holders = {place.buffer: value for value, place in inputs.items()}
        """The value that each buffer holds now."""
        self.writable: set[Buffer] = set()
        self.donated: set[Buffer] = set()
        self.staying: set[Buffer] = set()
        """Memory that is lent for editing, and holds an output in the end."""
        self.aliased: Collection[int] = ()
        """See `aliased_results`."""
        self.on_host: Collection[int] = ()
        """The results of calls that are numbers on the host."""
        self.numbers: Collection[int] = ()
        """The positions of the outputs that may stay there."""
        self.destinations: dict[int, Place] = {}
        self.now = 0
        self.run = 0
        """Goes up wherever a run may end: at a library call, and before new zeros."""
        self.last_reads = self._last_reads(program, fused)
        self.storer = Storer(self, inputs)

    def own(self, place: Place, is_movable: bool) -> None:
        """Let steps overwrite memory that exists beforehand. If it is movable, it may end up holding any output."""
        self.writable.add(place.buffer)
        self.holders.setdefault(place.buffer, -1)
        (self.donated if is_movable else self.staying).add(place.buffer)

    def place_steps(self, start: int, stop: int) -> None:
        for index in range(start, stop):
            self.now, step = index, self.fused[index]
            if isinstance(step, Group):
                self.kernel(step)
            elif self._is_product(step):
                self.product(step)
            elif isinstance(step.op, Barrier):
                # Fusion has kept work from crossing it, which is all that it asks.
                self.places.update(zip(step.results, map(self.locate, step.operands), strict=False))
            else:
                self.storer.call(step, step.op) if isinstance(step.op, Store) else self.call(step)
                self.run += 1
        self.now = stop

    def place_with_writes(self, writes: Mapping[int, int], stored: Collection[int]) -> tuple[Place, ...]:
        """Place every step, and give the places of the outputs.

        `writes` maps positions of inputs to those of their new contents. Those in `stored` get them by `Store` nodes.
        """
        outputs, inputs, specs = self.program._outputs, list(self.inputs.values()), self.facts.specs
        targets = {output: inputs[at] for at, output in writes.items() if at not in stored}
        self.aim({outputs[i]: place for i, place in targets.items()})
        fallible = [i + 1 for i, step in enumerate(self.fused) if isinstance(step, Node) and can_fail(step, specs)]
        self.place_steps(0, max(fallible, default=0))
        self.writable.update(place.buffer for place in targets.values())
        self.place_steps(self.now, len(self.fused))
        for position in stored:
            self.storer.finish(outputs[writes[position]])
        return self._hand_out(outputs, inputs, writes)

    def _is_product(self, node: Node) -> bool:
        return bool(node.results) and self.facts.kinds[node.results[0]] is Kind.PRODUCT

    def _last_reads(self, program: Program, fused: Sequence[Group | Node]) -> dict[int, float]:
        """For each value with memory of its own, the last step that reads it or a view of it."""
        self.stored = {write.value for step in fused if isinstance(step, Group) for write in step.writes}
        self.bases: dict[int, int] = {}
        for value, node in self.facts.producers.items():
            if self.facts.kinds[value] is Kind.VIEW and value not in self.stored:
                self.bases[value] = self.base(node.operands[0])
            elif isinstance(node.op, Barrier):
                self.bases[value] = self.base(node.operands[node.results.index(value)])
        last: dict[int, float] = {}
        for index, step in enumerate(fused):
            last.update(
                {self.base(value): index for value in (step.reads if isinstance(step, Group) else step.operands)}
            )
        return last | {self.base(value): math.inf for value in program._outputs}

    def aim(self, targets: Mapping[int, Place]) -> None:
        """Note where outputs must end up. What becomes one of them is best computed there."""
        for value, place in targets.items():
            while self.facts.kinds.get(value) in (Kind.UPDATE, Kind.SCATTER):
                value = self.facts.producers[value].operands[0]
            self.destinations[value] = place

    # Places.

    def base(self, value: int) -> int:
        return self.bases.get(value, value)

    def locate(self, value: int) -> Place:
        views = []
        while value not in self.places:
            views.append(self.facts.producers[value])
            value = views[-1].operands[0]
        place = self.places[value]
        for node in reversed(views):
            # A value that was computed in a written input has that input's strides, which a reshape may not follow.
            view = place.viewed(node.op) or self.copied(place).viewed(node.op)
            assert view is not None
            place = self.places[node.results[0]] = view
        return place

    def on_device(self, value: int) -> Place:
        place = self.locate(value)
        return self.compacted(place) if place.buffer.origin == "host" else place

    def claim(self, value: int, place: Place) -> Place:
        self.places[value], self.holders[place.buffer] = place, value
        if place.buffer.origin == "plan":
            self.writable.add(place.buffer)
        return place

    def is_free(self, place: Place) -> bool:
        """Whether the current step may overwrite `place`, as far as other steps care."""
        buffer = place.buffer
        return buffer in self.writable and self.last_reads.get(self.holders[buffer], -1) <= self.now

    def is_movable(self, place: Place) -> bool:
        """Whether `place` is all of an array that can be handed to another owner."""
        return place.is_whole and (place.buffer.origin in ("plan", "library") or place.buffer in self.donated)

    def own_copy(self, value: int, is_movable: bool = False) -> Place:
        """A new array in C order. The placer of a routine has some that cannot be moved."""
        place = self.locate(value)
        return self.zeros_like(place) if value in self.facts.zeros else self.copied(place)

    def copied(self, source: Place) -> Place:
        target = fresh(source.buffer.dtype, source.shape)
        self.steps.append(copy_step(source, target))
        return target

    def compacted(self, source: Place, among: int | None = None) -> Place:
        """A copy in C order, but for those of the first `among` axes that repeat one element: they still do."""
        repeats = [axis for axis, stride in enumerate(source.strides[:among]) if stride == 0]
        shape = tuple([1 if axis in repeats else extent for axis, extent in enumerate(source.shape)])
        if any(source.shape[axis] == 0 for axis in repeats):
            return self.copied(source)
        copy = self.copied(source._replace(shape=shape))
        strides = tuple([0 if axis in repeats else stride for axis, stride in enumerate(copy.strides)])
        return Place(copy.buffer, 0, source.shape, strides)

    # Steps.

    def lowered(self, group: Group) -> Lowering:
        for term in group.computed:
            if term.node is not None and self.facts.kinds[term.value] is Kind.GATHER:
                self.places[term.node.operands[0]] = self.on_device(term.node.operands[0])
        return Lowering(group, self.facts, self.known, self.locate)

    def kernel(self, group: Group) -> None:
        if group.update is not None and isinstance(group.update.op, Store):
            body, afterwards = self.storer.kernel(group, group.update, group.update.op)
        else:
            body = self.lowered(group)
            afterwards = [] if group.update is None else self.update(body, group.update, group.writes[0])
        for write in group.writes[group.update is not None :]:
            if write.value not in self.places:
                is_alone = sum(other.value == write.value for other in group.writes) == 1 and group.update is None
                self.claim(write.value, (is_alone and self.reusable(body, write)) or self.new_place(write.value))
            place = self.places[write.value]
            body.store(write, place if place.shape == write.shape else _as_dense(place, write.shape))
        self.steps += [body.builder.finish(), *afterwards]

    def new_place(self, value: int) -> Place:
        return fresh(self.facts.specs[value].dtype, self.facts.specs[value].shape)

    def reusable(self, body: Lowering, write: Write) -> Place | None:
        """Memory that exists and can take the whole of a value: a written input, or an operand at its last use."""
        spec = self.facts.specs[write.value]
        if self.facts.kinds[write.value] is Kind.CONCATENATE or write.shape != spec.shape:
            return None
        candidates = [self.destinations[write.value]] if write.value in self.destinations else []
        for buffer in dict.fromkeys(load.buffer for load in body.builder.loads if load.address.terms):
            if buffer.origin == "plan" and buffer.dtype == spec.dtype and product(buffer.shape) == product(spec.shape):
                candidates.append(Place(buffer, 0, spec.shape, dense_strides(spec.shape)))
        taken = {store.buffer for store in body.builder.stores}
        for place in candidates:
            if place.buffer not in taken and self.is_free(place) and not body.conflicts(write, place):
                return place
        return None

    def update(self, body: Lowering, node: Node, write: Write) -> list[Step]:
        """Store the new elements, in the old array if it is free. Gives the steps that must follow the kernel."""
        base, op = self.locate(node.operands[0]), node.op
        shape = self.facts.specs[node.operands[1]].shape
        is_free = self.is_free(base) and not base.repeats
        # A second array for a stencil would have to be copied back, frame and all.
        must_stay = is_free and base.buffer in self.staying
        margins = margins_of(op, base.shape, shape) if isinstance(op, Update) and not must_stay else None
        if is_free and not body.conflicts(write, base):
            body.store(write, self.claim(write.value, base))
            return []
        if is_free and margins is None and isinstance(op, Update):
            new = fresh(base.buffer.dtype, shape)
            body.store(replace(write, index=write.term.index), new)
            return [copy_step(new, self.claim(write.value, base).sliced(op.starts, op.steps, shape))]
        is_zero = margins is None and node.operands[0] in self.facts.zeros
        body.store(
            write, self.claim(write.value, self.zeros_like(base) if is_zero else self.copied_around(base, margins))
        )
        return []

    def zeros_like(self, place: Place) -> Place:
        zeros = fresh(place.buffer.dtype, place.shape)
        zeros.buffer.starts_zero = True
        self.run += 1
        self.steps.append(copy_step(None, zeros))
        return zeros

    def copied_around(self, base: Place, margins: Sequence[tuple[Shape, Shape]] | None = None) -> Place:
        """A new array that is laid out like `base`, with those slices of it or else with all."""
        place, ones = fresh_like(base), (1,) * len(base.shape)
        for starts, extents in [((0,) * len(ones), base.shape)] if margins is None else margins:
            self.steps.append(copy_step(base.sliced(starts, ones, extents), place.sliced(starts, ones, extents)))
        return place

    def product(self, node: Node) -> None:
        left, right = [self.on_device(value) for value in node.operands]
        left, right = [place if place.holds_matrices() else self.compacted(place, -2) for place in (left, right)]
        out = whole = self.claim(node.results[0], self.new_place(node.results[0]))
        *batch, m, k = left.shape
        n = out.shape[-1]
        if batch and all(stride == 0 or extent == 1 for extent, stride in zip(batch, right.strides, strict=False)):
            # One matrix serves the whole batch, so that this can be one tall product.
            tall = left.reshaped((product(batch) * m, k))
            if tall is not None and tall.holds_matrices():
                left, right = tall, right._replace(shape=right.shape[-2:], strides=right.strides[-2:])
                batch, m, out = [], tall.shape[0], _as_dense(out, (tall.shape[0], n))
        operands = tuple([_matrix_operand(place) for place in (left, right, out)])
        self.steps.append(ProductStep((*batch, m, n, k), operands, copy_step(None, whole)))

    def call(self, node: Node) -> None:
        if isinstance(node.op, ControlFlow):
            arrays = {at: value for at, value in enumerate(node.operands) if self.facts.specs[value].ndim}
            places, buffers, lease = lend(self, node, arrays)
            given = [places.get(at) or self.locate(value) for at, value in enumerate(node.operands)]
            self.steps.append(LibraryStep(node, tuple(given), buffers, lease))
            self._leave_on_host(node)
            return
        if isinstance(node.op, Extend):
            operands: tuple[Place, ...] = (donatable(self, node.operands[0]),)
        else:
            takes_numbers = isinstance(node.op, HostOp | Check | Savepoint | Release)
            operands = tuple(
                [
                    self.locate(value) if takes_numbers and not self.facts.specs[value].ndim else self.on_device(value)
                    for value in node.operands
                ]
            )
        specs = [self.facts.specs[value] for value in node.results]
        results = [fresh(spec.dtype, spec.shape, "library") for spec in specs]
        for value, place in zip(node.results, results, strict=True):
            self.claim(value, place)
        if is_builtin(node.op):
            self.writable.update(place.buffer for place in results)
        else:
            # It may keep its operands.
            self.writable.difference_update(place.buffer for place in operands)
        self.steps.append(LibraryStep(node, operands, tuple([place.buffer for place in results])))
        self._leave_on_host(node)

    def _leave_on_host(self, node: Node) -> None:
        for buffer in [self.places[value].buffer for value in node.results if value in self.on_host]:
            buffer.origin = "host"
            self.writable.discard(buffer)

    def _hand_out(self, values: Sequence[int], inputs: Sequence[Place], writes: Mapping[int, int]) -> tuple[Place, ...]:
        """Give each output a whole buffer of its own, and only then finish the writes to inputs."""
        written = {inputs[position].buffer for position in writes}
        targets = {output: inputs[position] for position, output in writes.items()}
        taken: set[Buffer] = set()
        outputs = []
        for index, value in enumerate(values):
            place = self.locate(value)
            if index in targets or (index in self.numbers and place.buffer.origin == "host" and not place.shape):
                outputs.append(targets.get(index, place))
                continue
            is_ours = self.is_movable(place) or (place.buffer in self.donated and place in inputs)
            if not is_ours or place.buffer in taken:
                place = self.own_copy(value)
            # An empty array can get a size from data after its buffer was made.
            if place.buffer.origin == "plan" and symbols_of(place.shape) <= symbols_of(place.buffer.shape):
                place.buffer.shape = place.shape
            taken.add(place.buffer)
            outputs.append(place)
        copies = []
        for position, output in writes.items():
            source, target = self.locate(values[output]), inputs[position]
            if source[:2] != target[:2] or not source.has_strides(target.strides):
                copies.append((self.copied(source) if source.buffer in written else source, target))
        self.steps += [copy_step(source, target) for source, target in copies]
        return tuple(outputs)


def _as_dense(place: Place, shape: Shape) -> Place:
    return Place(place.buffer, place.offset, shape, dense_strides(shape))


def _matrix_operand(place: Place) -> Operand:
    """An axis of extent 1 has no stride to speak of; one element suits BLAS."""
    strides = [1 if extent == 1 else stride for extent, stride in zip(place.shape, place.strides, strict=True)]
    return Operand(place.buffer, place.offset, tuple(strides))
