"""What Python does on entering and leaving a loop or a branch, so that its bodies may overwrite what they are given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from tensorbackend.compiler.ownership import Lease
from tensorbackend.ops.control import Loop
from tensorbackend.ops.views import copy_of
from tensorbackend.program.program import Node
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.spec import Spec

Nested = Callable[[Sequence[Any], dict[Symbol, int]], Sequence[Any]]
"""A loop or a branch, ready to run. It takes the operands and the sizes so far, and gives the results."""
Nester = Callable[[Node, Sequence[Spec], Lease], Nested]


def owned_by(lease: Lease) -> frozenset[int]:
    return lease.donated.union([operand for _, operand in lease.kept])


def owned_inside(op: ControlFlow, owned: Collection[int]) -> list[int]:
    """The positions of the inputs that its bodies may overwrite, if it may those operands."""
    body = op.bodies[0]
    positions = range(op.carries) if isinstance(op, Loop) else sorted(owned)
    return [position for position in positions if body._specs[body._inputs[position]].ndim]


def with_own_carries(xp: Any, op: ControlFlow, owned: Collection[int], operands: Sequence[Any]) -> list[Any]:
    carries = op.carries if isinstance(op, Loop) else 0
    return [copy_of(xp, x) if at < carries and at not in owned else x for at, x in enumerate(operands)]


def settled(xp: Any, lease: Lease, operands: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
    """The results, with those that are to be kept in an operand put there."""
    if all(results[result] is operands[operand] for result, operand in lease.kept):
        return results
    # Any other result may lie there now.
    homes = {result: operands[operand] for result, operand in lease.kept}
    results = [x if x is None or x is homes.get(at) else copy_of(xp, x) for at, x in enumerate(results)]
    for result, home in homes.items():
        if results[result] is not home:
            home[...], results[result] = results[result], home
    return results
