"""Runs compiled loops and branches: as routines, as suits a device, or else body by body from Python."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from tensorbackend.compiler.ownership import Lease
from tensorbackend.compiler.plan import Plan
from tensorbackend.compiler.routines.plan import RoutinePlan
from tensorbackend.ops.control import Loop
from tensorbackend.program.program import Node, Program
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.device_loops import DeviceLoop
from tensorbackend.runtime.driven import Driven
from tensorbackend.runtime.routines import Routines

if TYPE_CHECKING:
    from tensorbackend.runtime.executable import Executable

Region = Routines | DeviceLoop | Driven

_KNOWN: WeakKeyDictionary[Program, dict[Hashable, Region]] = WeakKeyDictionary()


def planned(node: Node, specs: Sequence[Spec], lease: Lease, backend: Backend, executable: type[Executable]) -> Region:
    """What is kept of a loop or a branch, for as long as its first body lives."""
    op = node.op
    assert isinstance(op, ControlFlow)
    # A program without jit, and each layout of one with it, meets the same op again.
    known = _KNOWN.setdefault(op.bodies[0], {})
    fields = [value for name, value in vars(op).items() if name in op.__dataclass_fields__ and name != "bodies"]
    way = backend._has_routines, backend._has_loop_kernels
    key = way, lease, *op.bodies[1:], *fields, *[specs[v] for v in node.operands + node.results]
    if key not in known:
        if backend._has_routines:
            known[key] = Routines(node, specs, lease, backend._can_sample)
        elif backend._has_loop_kernels and isinstance(op, Loop):
            known[key] = DeviceLoop(node, specs, lease, executable)
        else:
            known[key] = Driven(node, specs, lease, executable)
    return known[key]


def plans_of(region: Region, backend: Backend) -> list[Plan | RoutinePlan]:
    """Those that it runs for operands in C order, and of lengths that are not short."""
    if isinstance(region, Routines):
        return [region.plan()]
    way = region.usual_way() if isinstance(region, DeviceLoop) else region
    return [plan for body in way.bodies for plan in body.plans(backend)] if isinstance(way, Driven) else [way]
