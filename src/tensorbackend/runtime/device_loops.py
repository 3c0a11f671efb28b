"""Chooses how a loop over a device's arrays runs.

Independent turns become one kernel. A loop over single numbers whose turns depend on each other is the host's routine.
Any other works on whole arrays, or holds a loop that is a kernel, and Python drives it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property, partial
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorbackend.compiler.ownership import Lease
from tensorbackend.compiler.routines.grids import without_savepoints
from tensorbackend.compiler.routines.plan import RoutinePlan
from tensorbackend.compiler.routines.registers import TINY, is_tiny
from tensorbackend.compiler.routines.survey import Survey, at_most, surveyed
from tensorbackend.compiler.routines.versions import Fixed, Versions, detached
from tensorbackend.program.program import Node, Program
from tensorbackend.program.sizes import Shape, Symbol
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.caches import keep
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.driven import Driven
from tensorbackend.runtime.engine import QueueingEngine
from tensorbackend.runtime.grids import Attempt, Grid, longest_axis
from tensorbackend.runtime.leases import Nested
from tensorbackend.runtime.numbers import is_number
from tensorbackend.runtime.on_host import OnHost

if TYPE_CHECKING:
    from tensorbackend.runtime.executable import Executable

# What can be done in the time that Python takes to drive one turn, roughly.
_ELEMENTS_IN_A_THREAD = 256
_BYTES_MOVED = 1 << 18

_MOST_VERSIONS = 32
_MOST_CALLS = 64


class _Version(NamedTuple):
    program: Program
    survey: Survey
    grid: Grid | None
    """If its turns are independent."""


class _Choice(NamedTuple):
    """With neither an attempt nor a wait, Python drives the loop."""

    attempt: Attempt | None = None
    waits: bool = False
    """The host runs the loop, or does so if the attempt fails."""


class DeviceLoop:
    def __init__(self, node: Node, specs: Sequence[Spec], lease: Lease, executable: type[Executable]) -> None:
        self._has_savepoints = "savepoint" in node.op.effects
        self._node, self._specs, self._lease, self._executable = detached(node), specs, lease, executable
        self._versions = Versions(without_savepoints(node), specs, lease.unused)
        self._known: dict[Fixed, _Version] = {}

    @cached_property
    def _driven(self) -> Driven:
        return Driven(self._node, self._specs, self._lease, self._executable)

    @cached_property
    def _on_host(self) -> OnHost:
        return OnHost(self._node, self._specs, self._lease)

    def _version(self, fixed: Fixed) -> _Version:
        if (version := self._known.get(fixed)) is None:
            program = self._versions.program(fixed)
            survey, grid = surveyed(program), None
            if survey.is_parallel and not survey.calls_python:
                grid = Grid(program, self._lease, len(self._node.results), self._has_savepoints)
            version = keep(self._known, fixed, _Version(program, survey, grid), _MOST_VERSIONS)
        return version

    def usual_way(self) -> RoutinePlan | Driven:
        """For operands in C order, whose lengths are neither short nor far apart."""
        _, survey, grid = self._version(frozenset())
        if grid and (plan := grid.plan()):
            return plan
        return self._on_host.plan() if _is_scalar(survey, is_tiny) else self._driven

    def on(self, context: Context, on_build: Callable[[], None]) -> Nested:
        choices: dict[Hashable, _Choice] = {}
        symbols, engine = self._versions.symbols, context._engine
        assert isinstance(engine, QueueingEngine)
        driven = cache(lambda: self._driven.on(context, on_build))
        on_host = cache(lambda: self._on_host.on(context, on_build))
        choose = partial(self._choose, context, on_build)

        def call(operands: Sequence[Any], sizes: dict[Symbol, int]) -> Sequence[Any]:
            key = *[sizes[symbol] for symbol in symbols], *[x.strides or is_number(x) for x in operands]
            if (choice := choices.get(key)) is None:
                choice = keep(choices, key, choose(operands, sizes), _MOST_CALLS)
            # Nothing can be waited for while the caller captures a graph.
            attempt, waits = _Choice() if choice.waits and engine.is_capturing() else choice
            if attempt and (results := attempt(operands)) is not None:
                return results
            return (on_host if waits else driven)()(operands, sizes)

        return call

    def _choose(
        self, context: Context, on_build: Callable[[], None], operands: Sequence[Any], sizes: dict[Symbol, int]
    ) -> _Choice:
        if self._versions.too_large(sizes):
            return _Choice()
        program, survey, grid = self._version(self._versions.to_fix(sizes))
        own = {new: sizes[old] for old, (_, new) in zip(self._versions.symbols, program._size_inputs, strict=True)}
        longest = longest_axis(operands)

        def count(shape: Shape) -> int:
            return prod([at_most(extent, own, longest) for extent in shape])

        if grid:
            # A few turns over long rows are better done one by one, each by the whole device.
            turns = count(survey.parallel[0])
            has_long_rows = turns and any(count(shape) > _ELEMENTS_IN_A_THREAD * turns for shape in survey.arrays)
            if not has_long_rows and (prepared := grid.prepare(context, on_build, operands, own)):
                return _Choice(*prepared)
        if not _is_scalar(survey, lambda nest: count(nest) <= TINY):
            return _Choice()
        if None in survey.lengths:
            return _Choice(waits=True)
        # Nor are large arrays worth moving for a few turns.
        moved = sum([operands[at].nbytes for at in self._on_host.fetched(operands)])
        turns = prod([max(count((length,)), 1) for length in survey.lengths if length is not None])
        return _Choice(waits=moved <= _BYTES_MOVED * turns)


def _is_scalar(survey: Survey, is_short: Callable[[Shape], bool]) -> bool:
    """Whether no part of it is work for a device."""
    is_for_device = survey.arrays or survey.has_extensions or not all(map(is_short, survey.parallel))
    return bool(survey.lengths) and not is_for_device
