"""Runs compiled loops and branches: as routines where the backend has those, and else body by body from Python."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from tensorbackend.compiler.ownership import Lease
from tensorbackend.compiler.plan import Plan
from tensorbackend.compiler.routines.plan import RoutinePlan
from tensorbackend.program.program import Node, Program
from tensorbackend.program.regions import Nesting
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.driven import Driven
from tensorbackend.runtime.routines import Routines

if TYPE_CHECKING:
    from tensorbackend.runtime.executable import Executable

_KNOWN: WeakKeyDictionary[Program, dict[Hashable, Routines | Driven]] = WeakKeyDictionary()


def planned(
    node: Node, specs: Sequence[Spec], lease: Lease, backend: Backend, executable: type[Executable]
) -> Routines | Driven:
    """What is kept of a loop or a branch, for as long as its first body lives."""
    op = node.op
    assert isinstance(op, Nesting)
    # A program without jit, and each layout of one with it, meets the same op again.
    known = _KNOWN.setdefault(op.bodies[0], {})
    fields = [value for name, value in vars(op).items() if name in op.__dataclass_fields__ and name != "bodies"]
    key = backend._has_routines, lease, *op.bodies[1:], *fields, *[specs[v] for v in node.operands + node.results]
    if key not in known:
        known[key] = (
            Routines(node, specs, lease, backend._can_sample)
            if backend._has_routines
            else Driven(node, specs, lease, executable)
        )
    return known[key]


def plans_of(region: Routines | Driven, backend: Backend) -> list[Plan | RoutinePlan]:
    """Those that it runs for operands in C order."""
    if isinstance(region, Routines):
        return [region.plan()]
    return [plan for body in region.bodies for plan in body.plans(backend)]
