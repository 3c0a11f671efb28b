"""Writes the code of a body, and of the loops and branches in it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorbackend.compiler.kinds import Kind, kind_of
from tensorbackend.compiler.ownership import Extend, edits
from tensorbackend.compiler.places import Buffer, fresh
from tensorbackend.compiler.plan import KernelStep, LibraryStep, ProductStep, buffers_of
from tensorbackend.compiler.routines import exchange, scalars
from tensorbackend.compiler.routines.draws import write_draw
from tensorbackend.compiler.routines.handover import Given, Lent, Target, Variables, deliver, whole
from tensorbackend.compiler.routines.independence import suits_cores, suits_device, turns_are_independent
from tensorbackend.compiler.routines.overwritten import overwritten
from tensorbackend.compiler.routines.placement import BodyPlacer
from tensorbackend.compiler.routines.plan import LONGEST
from tensorbackend.compiler.routines.registers import ON_SIZES, inlined, is_sequential
from tensorbackend.compiler.routines.sequential import write_sequential
from tensorbackend.compiler.routines.sizes import INT64_RANGE, Sizes
from tensorbackend.compiler.routines.sparse import write_sparse_product
from tensorbackend.compiler.routines.storage import Storage
from tensorbackend.compiler.routines.writer import Counted, Writer
from tensorbackend.compiler.savepoints import Release, with_releases
from tensorbackend.compiler.sharing import share_kernels
from tensorbackend.compiler.simplify import simplify
from tensorbackend.kernels.routine import Body, Branch, Repeat
from tensorbackend.kernels.scalars import Scalar
from tensorbackend.ops.control import If, Loop, Savepoint
from tensorbackend.ops.creation import Constant
from tensorbackend.ops.random import Draw
from tensorbackend.ops.sparse import SparseProduct
from tensorbackend.ops.views import Copy
from tensorbackend.program.guards import Guards
from tensorbackend.program.program import Node, Program
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.sizes import Size, Symbol
from tensorbackend.program.spec import Spec


def write_body(writer: Writer, sizes: Sizes, body: Program, given: Sequence[Given], targets: Sequence[Target]) -> None:
    """`body` is canonical, and its symbols are bound."""
    known = Guards._knowing(body.guards)
    for guard in body.guards:
        if not guard.is_implied:
            sizes.learn(guard.relation)
    body = with_releases(simplify(body, known, for_routine=True))
    inputs = dict(zip(body._inputs, given, strict=False))
    lent = {value: x for value, x in inputs.items() if isinstance(x, Lent)}
    shapes = [target.shape if isinstance(target, Variables) else None for target in targets]
    editable = [value for value, x in lent.items() if x.access != "read"]
    body, registers, outputs = inlined(body, inputs.keys() - lent.keys(), editable, shapes)

    specs = body._specs
    places = {
        v: lent[v].place(specs[v], known) if v in lent else fresh(specs[v].dtype, specs[v].shape, "library")
        for v in inputs
    }
    placer = BodyPlacer(body, known, places, registers)
    storage = Storage(writer, sizes, placer)
    storage.registers.update({value: x for value, x in inputs.items() if not isinstance(x, Lent)})
    storage.memories.update({places[value].buffer: x.memory for value, x in lent.items()})
    for value in editable:
        placer.own(places[value], is_movable=lent[value].access == "own")
    homes = [(value, target) for value, target in zip(outputs, targets, strict=True) if isinstance(target, Lent)]
    for value, home in homes:
        if home.access == "edit" and outputs.count(value) == 1:
            _aim(storage, value, home, [places[v] for v in editable if lent[v].memory == home.memory])
    placer.place_steps(0, len(placer.fused))
    results = [(placer.locate(value), home) for value, home in homes]

    steps = share_kernels(placer.steps)
    last_uses = {buffer: index for index, step in enumerate(steps) for buffer in buffers_of(step)}
    last_uses.update({place.buffer: len(steps) for place, _ in results})
    for index, step in enumerate(steps):
        if isinstance(step, KernelStep):
            storage.launch(step)
        elif isinstance(step, ProductStep):
            storage.multiply(step)
        else:
            _write_step(storage, step)
        storage.release([buffer for buffer in buffers_of(step) if last_uses[buffer] == index])
    for value, target in zip(outputs, targets, strict=True):
        if isinstance(target, Variables):
            target.set(writer, storage.elements(value))
    deliver(storage, results)
    storage.release()


def _aim(storage: Storage, value: int, home: Lent, inputs: Sequence[object]) -> None:
    """Have an output computed where it must end up. `inputs` has the place of the input that lies there, if any."""
    placer, spec = storage.placer, storage.specs[value]
    place = home.place(spec, placer.known)
    if inputs:
        place = place._replace(buffer=inputs[0].buffer)  # type: ignore[attr-defined]
    else:
        placer.own(place, is_movable=False)
        storage.memories[place.buffer] = home.memory
    placer.aim({value: place})


def _write_step(storage: Storage, step: LibraryStep) -> None:
    op = step.node.op
    if isinstance(op, ControlFlow):
        _write_control_flow(storage, step, op)
    elif isinstance(op, ON_SIZES):
        scalars.on_sizes(storage, step.node)
    elif isinstance(op, Savepoint):
        exchange.save(storage, step)
    elif isinstance(op, Release):
        storage.label = None
    elif isinstance(op, Extend):
        old, (new,) = step.operands[0].buffer, step.results
        storage.reserve(storage.memory(old), new, kept=old)
        storage.pass_on(old, new)
    elif isinstance(op, Copy) or kind_of(step.node, storage.specs) is not Kind.LIBRARY:
        scalars.on_elements(storage, step)
    elif is_sequential(step.node, storage.specs):
        write_sequential(storage, step)
    elif isinstance(op, SparseProduct):
        write_sparse_product(storage, step, op)
    elif not (isinstance(op, Draw) and write_draw(storage, step)):
        exchange.call_python(storage, step)


def _write_control_flow(storage: Storage, step: LibraryStep, op: ControlFlow) -> None:
    writer, node, registers = storage.writer, step.node, storage.placer.registers
    places = dict(
        zip([at for at, value in enumerate(node.operands) if value not in registers], step.operands, strict=True)
    )
    kept = dict(step.lease.kept)
    given: list[Given] = []
    for at, value in enumerate(node.operands):
        if at not in places:
            given.append(storage.elements(value))
        elif at in step.lease.donated:
            given.append(Lent(storage.memory(places[at].buffer), "own"))
        else:
            given.append(
                Lent.at(storage.memory(places[at].buffer), "edit" if at in kept.values() else "read", places[at])
            )
    sources = {at: at for at in range(op.carries)} if isinstance(op, Loop) else edits(op)
    targets: list[Target] = []
    for at, (value, buffer) in enumerate(zip(node.results, step.results, strict=True)):
        if value in registers:
            targets.append(Variables.new(writer, storage.specs[value]))
        elif at in kept or sources.get(at) in step.lease.donated:
            home = given[sources[at]]
            assert isinstance(home, Lent)
            targets.append(home)
            if at not in kept:
                storage.pass_on(places[sources[at]].buffer, buffer)
        else:
            targets.append(_new_home(storage, buffer, is_filled=isinstance(op, Loop)))
    lengths = {ragged: writer.variable("int64") for ragged in node.ragged_axes}
    for (at, axis), variable in lengths.items():
        ragged = targets[at]
        assert isinstance(ragged, Lent)
        targets[at] = ragged._replace(lengths={**ragged.lengths, axis: variable})
    if isinstance(op, Loop):
        write_loop(writer, storage.sizes, node, storage.specs, given, targets)
    elif isinstance(op, If):
        _write_if(storage, op, given, targets)
    else:
        write_body(writer, storage.sizes, op.bodies[0], given, targets)
    for value, target in zip(node.results, targets, strict=True):
        if isinstance(target, Variables):
            storage.registers[value] = target.get(writer)
    if isinstance(op, If) and not isinstance(given[0], Lent):
        for value in _false_otherwise(node, op):
            if value in registers:
                storage.sizes.only_if[storage.registers[value][0][0].number] = given[0][0][0].number
    for (symbol, _, _), variable in zip(node.binds, lengths.values(), strict=True):
        storage.sizes.bind(symbol, writer.get(variable))


def _false_otherwise(node: Node, op: If) -> list[int]:
    """The results that its second arm gives as False, as that of `a and b` does."""
    arm = op.bodies[1]
    false = {each.results[0] for each in arm.nodes if isinstance(each.op, Constant) and each.op.value is np.False_}
    return [result for result, value in zip(node.results, arm._outputs, strict=True) if value in false]


def _new_home(storage: Storage, buffer: Buffer, is_filled: bool) -> Lent:
    """One that `is_filled` row by row is made at once."""
    if is_filled:
        storage.memory(buffer)
    elif storage.assign(buffer):
        return Lent(storage.memories[buffer], "own")
    return whole(storage.memories[buffer], buffer.shape)


def _write_if(storage: Storage, op: ControlFlow, given: list[Given], targets: list[Target]) -> None:
    writer, sizes = storage.writer, storage.sizes
    arms: list[Body] = []
    assert not isinstance(given[0], Lent)
    condition = given[0][0][0].number
    for heading, body in zip(("if:", "else:"), op.bodies, strict=True):
        with writer.block(heading) as statements, sizes.scope():
            if not arms:
                sizes.suppose(condition)
            write_body(writer, sizes, body, given, targets)
        arms.append(tuple(statements))
    writer.add(Branch(condition, arms[0], arms[1]))


def write_loop(
    writer: Writer, sizes: Sizes, node: Node, specs: Sequence[Spec], given: Sequence[Given], targets: list[Target]
) -> None:
    op = node.op
    assert isinstance(op, Loop)
    (body,) = op.bodies
    carries, stacks, rest = op.split(given)
    counter = body._size_inputs[-1][1]
    changing: dict[Symbol, int] = {}
    for at, (first, target) in enumerate(zip(carries, targets, strict=False)):
        if isinstance(target, Variables):
            target.set(writer, first)
            continue
        for axis, variable in target.lengths.items():
            writer.set(variable, sizes.wrapped(specs[node.operands[at]].shape[axis]))
            own = body._specs[body._inputs[at]].shape[axis]
            assert isinstance(own, Size) and isinstance(own.atom, Symbol)
            changing[own.atom] = variable
    length = (
        None if op.length is None else sizes.clamped(max(op.length, 0) if isinstance(op.length, int) else op.length)
    )
    writer.loops += 1
    turns = "for ever" if op.length is None else f"{op.length} times"
    with writer.block(f"loop {turns}{', or until it stops' * op.stops}:") as statements, sizes.scope():
        turn: Scalar = writer.value("int64")
        is_reversed = op.reverse and length is not None
        sizes.bind(
            counter,
            length - 1 - turn if is_reversed and length is not None else turn,
            INT64_RANGE[1] if is_reversed else LONGEST,
        )
        for symbol, variable in changing.items():
            sizes.bind(symbol, writer.get(variable))
        inputs = [x.get(writer) if isinstance(x, Variables) else x for x in targets[: op.carries]]
        rows = [_row(stack, counter) for stack in targets[op.carries :]]
        write_body(
            writer, sizes, body, [*inputs, *[_row(x, counter) for x in stacks], *rest], targets[: op.carries] + rows
        )
    writer.loops -= 1
    going = targets[0].numbers[0][0] if op.stops and isinstance(targets[0], Variables) else None
    loop = Repeat(turn.number, None if length is None else length.number, going, tuple(statements))
    if writer.thread:
        last_values = overwritten(op)
        writer.thread.loops[turn.number] = Counted(counter, op.length, last_values)
        memories = {target.memory for target in targets if isinstance(target, Lent)}
        is_parallel = suits_device(loop, memories) and turns_are_independent(node, specs, last_values.carries)
    else:
        is_parallel = turns_are_independent(node, specs) and suits_cores(loop)
    writer.add(loop._replace(is_parallel=is_parallel))


def _row(stack: Given | Target, counter: Symbol) -> Lent:
    assert isinstance(stack, Lent)
    return stack._replace(offset=stack.offset + counter.size * stack.strides[0], strides=stack.strides[1:])
