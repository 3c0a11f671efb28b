"""Traces both arms of a branch on data, and merges what they leave."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import CellType
from typing import TYPE_CHECKING, Any

from tensorbackend.errors import UnsupportedError
from tensorbackend.frontend.control import conditions
from tensorbackend.frontend.control.bodies import Body
from tensorbackend.frontend.control.cases import fitted
from tensorbackend.frontend.control.merging import Merge
from tensorbackend.frontend.control.patterns import Pattern, Scope
from tensorbackend.frontend.control.slots import Slot, empty
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.regions import record_if

if TYPE_CHECKING:
    from tensorbackend.frontend.control.rolling import Rolling

Arms = Sequence[Callable[[], Any]]


class ArmFails(BaseException):
    """One arm raises or cannot be traced, so the program can only check that it is not taken."""

    def __init__(self, arm: int, refusal: str | None) -> None:
        self.arm, self.refusal = arm, refusal


def record_branch(flow: Rolling, scope: Scope, condition: Array, arms: Arms, dead: list[CellType]) -> Any:
    """What the arm that is taken gives. `dead` are the variables that nothing reads afterwards."""
    trace, value = scope.trace, scope.trace.adopt(condition._value)
    bodies = [Body(flow, scope) for _ in arms]
    holders = bodies[0].snapshot.holders
    try:
        for position, (body, arm) in enumerate(zip(bodies, arms, strict=True)):
            with body.entered() as region:
                region.take(value.spec)
                for fact in conditions.facts_of(condition._value, position == 0):
                    region.assume(fact)
                try:
                    body.run(arm)
                except Exception as error:
                    if flow.capture.plain is not None or flow.capture.is_abandoned:
                        raise
                    is_refusal = region.refusal is not None or isinstance(error, UnsupportedError)
                    raise ArmFails(position, str(region.refusal or error) if is_refusal else None) from None
                empty(dead)
                body.note_changes()

        changed = dict.fromkeys(slot for body in bodies for slot in body.slots)
        slots = [slot for slot in changed if not any(slot.holder.container is cell for cell in dead)]
        ends: list[dict[Any, Any]] = [
            {None: body.answer, **{slot: body.slots[slot] if slot in body.slots else slot.get() for slot in slots}}
            for body in bodies
        ]
        scope.note_assigned([*slots, *[Slot(holders[id(cell)], 0) for cell in dead if id(cell) in holders]])
        merge = Merge(scope, {key: Pattern(scope, [end[key] for end in ends]) for key in ends[0]})
        storages = list(dict.fromkeys(storage for body in bodies for storage in body.storages))
        shapes = [storage.value.spec.shape for storage in storages]
        for body, end in zip(bodies, ends, strict=True):
            with body.entered():
                merge.note(end)
        outputs = []
        for body, end in zip(bodies, ends, strict=True):
            with body.entered() as region:
                values = [fitted(storage.value, shape) for storage, shape in zip(storages, shapes, strict=True)]
                outputs.append((region, list(map(region.adopt, values + merge.flatten(end)))))
        results = iter(record_if(trace, value, outputs))
    finally:
        for body in bodies:
            body.close()
    for storage in storages:
        storage.hold(next(results), trace)
    objects = merge.build(results)
    empty(dead)
    for slot in slots:
        slot.set(objects[slot])
    return objects[None]
