"""Places a loop or a branch: the part of a `Placer` that decides which of its operands it may overwrite."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tensorbackend.compiler.ownership import Lease, edits, wanted
from tensorbackend.compiler.places import Buffer, Place, fresh
from tensorbackend.ops.control import Loop
from tensorbackend.program.program import Node
from tensorbackend.program.regions import ControlFlow

if TYPE_CHECKING:
    from tensorbackend.compiler.placement import Placer


def donatable(placer: Placer, value: int) -> Place:
    """A movable array with the contents of `value`, which the current step may use up."""
    place = placer.locate(value)
    return place if placer.is_free(place) and placer.is_movable(place) else placer.own_copy(value, is_movable=True)


def lend(placer: Placer, node: Node, arrays: Mapping[int, int]) -> tuple[dict[int, Place], tuple[Buffer, ...], Lease]:
    """The places of the operands in `arrays`, which has their values by position; a buffer for each result; a lease."""
    op, specs = node.op, placer.facts.specs
    assert isinstance(op, ControlFlow)
    is_loop = isinstance(op, Loop)
    edited = {operand: result for result, operand in edits(op).items() if operand in arrays}
    owned = {at: placer.locate(arrays[at]) for at, result in edited.items() if node.results[result] in placer.aliased}
    kept = {edited[at]: at for at in owned}
    for place in owned.values():
        if placer.storer.is_needed(place.buffer):
            placer.storer.move_out(place.buffer)
        placer.writable.add(place.buffer)
    # Of operands that share memory, one that is edited gets it.
    for at in sorted(wanted(op), key=lambda at: at not in edited):
        if at in owned or at not in arrays:
            continue
        place, result = placer.locate(arrays[at]), at if is_loop else edited.get(at)
        is_alike = result is not None and specs[node.results[result]] == specs[arrays[at]]
        is_free = (
            placer.is_free(place) and not place.repeats and all(place.buffer is not p.buffer for p in owned.values())
        )
        if not (is_free and (placer.is_movable(place) or (is_alike and at in edited))):
            if not is_loop:
                continue
            place = placer.own_copy(arrays[at], is_movable=not is_alike)
        owned[at] = place
        if result is not None and not placer.is_movable(place):
            kept[result] = at
    places, lent = dict(owned), {place.buffer for place in owned.values()}
    for at, value in arrays.items():
        if at not in places:
            place = placer.on_device(value)
            places[at] = placer.compacted(place) if place.buffer in lent else place
    results = [fresh(specs[value].dtype, specs[value].shape, "library") for value in node.results]
    for position, value in enumerate(node.results):
        placer.writable.add(
            placer.claim(value, owned[kept[position]] if position in kept else results[position]).buffer
        )
    used = {result for _, result, _ in node.binds} | kept.keys()
    unused = [at for at, value in enumerate(node.results) if at not in used and value not in placer.facts.last_uses]
    lease = Lease(frozenset(owned.keys() - kept.values()), tuple(kept.items()), frozenset(unused))
    return places, tuple([place.buffer for place in results]), lease
