"""Runs a loop over a device's arrays as the host's routine. They go there once, and come back once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from tensorbackend.compiler.ownership import Lease
from tensorbackend.compiler.routines.plan import RoutinePlan
from tensorbackend.compiler.routines.registers import TINY
from tensorbackend.compiler.routines.survey import only_held
from tensorbackend.compiler.stores import write_changes
from tensorbackend.kernels.form import Kernel
from tensorbackend.ops.control import HOST, Callback, Loop
from tensorbackend.ops.views import copy_of
from tensorbackend.program.program import Node, Program, bodies_of
from tensorbackend.program.regions import Interrupted
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.context import Context, context_on
from tensorbackend.runtime.leases import Nested
from tensorbackend.runtime.numbers import is_number
from tensorbackend.runtime.registry import find_backend
from tensorbackend.runtime.routines import Routines


@dataclass(frozen=True, eq=False)
class _HostPlan(RoutinePlan):
    def kernels(self) -> list[Kernel]:
        """It has none for the device."""
        return []


class OnHost:
    def __init__(self, node: Node, specs: Sequence[Spec], lease: Lease) -> None:
        assert isinstance(node.op, Loop)
        self._backend, self._kept, self._carries = find_backend("numpy"), dict(lease.kept), node.op.carries
        self._routines = Routines(node, specs, lease, self._backend._can_sample)

    @cached_property
    def _only_held(self) -> set[int]:
        return only_held(self._routines.versions.general).difference(self._kept.values())

    def fetched(self, operands: Sequence[Any]) -> list[int]:
        """The operands that the routine reads. It hands on what only savepoints hold, unless that fits in registers."""
        return [at for at, x in enumerate(operands) if at not in self._only_held or x.size <= TINY]

    @cached_property
    def _callbacks(self) -> set[int]:
        return set(_callbacks(self._routines.versions.general))

    def plan(self) -> RoutinePlan:
        plan = self._routines.plan()
        lines = "  on the host, with one copy of its arrays each way:", *plan.lines
        return _HostPlan(plan.routine, plan.symbols, plan.requests, plan.outputs, lines)

    def on(self, context: Context, on_build: Callable[[], None]) -> Nested:
        return partial(self._run, context, self._routines.on(context_on(self._backend), on_build))

    def _run(self, context: Context, routine: Nested, operands: Sequence[Any], sizes: dict[Symbol, int]) -> list[Any]:
        download, upload, fetched = context._backend.to_host, context._xp.from_host, self.fetched(operands)
        # Only changes are stored, since another stream may be writing to the rest of an array.
        before = {at: copy_of(context._xp, operands[at]) for at in self._kept.values()}
        # The pages of an empty array are never touched.
        copies = [
            np.array(x)
            if is_number(x)
            else download(before.get(at, x))
            if at in fetched
            else np.empty(x.shape, x.dtype)
            for at, x in enumerate(operands)
        ]
        unmoved = [at for at in range(len(operands)) if at not in fetched or at in self._kept.values()]

        def taken_back(x: np.ndarray) -> Any:
            same = [at for at in unmoved if x.dtype == copies[at].dtype and _face(x) == _face(copies[at])]
            return operands[same[0]] if same else upload(x)

        try:
            with _callbacks_given(self._callbacks, upload):
                results = routine(copies, sizes)
        except Interrupted as error:
            error.values = list(map(taken_back, error.values))
            raise
        finally:
            for at, old in before.items():
                write_changes(operands[at], old, upload(copies[at]))
        back = []
        for at, x in enumerate(results):
            if at in self._kept or x is None:
                back.append(operands[self._kept[at]] if at in self._kept else None)
            else:
                # A carry that came as the host's number goes on as one.
                back.append(x[()] if at < self._carries and is_number(operands[at]) else upload(x))
        return back


def _face(x: np.ndarray) -> tuple[Any, ...]:
    strides = [stride for stride, length in zip(x.strides, x.shape, strict=True) if length > 1]
    return x.ctypes.data, x.shape, strides


def _callbacks(program: Program) -> Iterator[int]:
    for node in program.nodes:
        if isinstance(node.op, Callback):
            yield node.op.position
        for body in bodies_of(node.op):
            yield from _callbacks(body)


@contextmanager
def _callbacks_given(positions: set[int], upload: Callable[[np.ndarray], Any]) -> Iterator[None]:
    """The functions that a loop calls, such as `print`, were written for the device's arrays."""

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*[upload(x) if isinstance(x, np.ndarray) else x for x in arguments])

    token = HOST.set([partial(call, each) if at in positions else each for at, each in enumerate(HOST.get())])
    try:
        yield
    finally:
        HOST.reset(token)
