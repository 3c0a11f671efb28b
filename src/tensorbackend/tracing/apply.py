"""Applies an op to values: recorded inside a trace, and run at once outside one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from tensorbackend.errors import DTypeError
from tensorbackend.ops.views import Copy
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Op
from tensorbackend.program.payload import op_key
from tensorbackend.program.recorder import Recorder
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.caches import keep
from tensorbackend.runtime.context import Context, current_context
from tensorbackend.runtime.interpreter import run_node
from tensorbackend.tracing.trace import CURRENT, Trace, Value

_compiled: dict[Hashable, Any] = {}
_MOST_COMPILED = 1024


def apply(op: Op, *operands: Value, trace: Trace | None = None) -> Any:
    """The value, or tuple of them, that `op` gives. `trace` is for an op whose sizes alone are traced."""
    trace = trace_of(operands) or trace
    return _run_now(op, operands) if trace is None else trace.record(op, operands)


def trace_of(values: Sequence[Value]) -> Trace | None:
    """The trace that an op on `values` belongs to. A `ProgramBuilder` is never current: its values lead to it."""
    if (trace := CURRENT.get()) is not None:
        return trace
    return next((value.trace for value in values if value.trace is not None), None)


def guards_of(*values: Value) -> Guards:
    trace = trace_of(values)
    return Guards() if trace is None else trace.guards


def eager(data: Any, context: Context, *, varies: bool = True) -> Value:
    value = Value(Spec(context._xp.dtype_of(data), data.shape), None, -1, varies, data)
    value.context = context
    return value


def unshared(value: Value) -> Value:
    """`value`, fit to be a new array's storage. Eager data is written in place, so it needs memory of its own."""
    return apply(Copy(), value) if trace_of([value]) is None else value


def _run_now(op: Op, operands: Sequence[Value]) -> Any:
    context = _place(operands)
    recorder = Recorder(Guards(), lambda prefix: f"{prefix}{len(recorder.specs)}")
    position, several = recorder.record(op, tuple([recorder.input(value.spec) for value in operands]), merge=False)
    node = recorder.nodes[position]
    arrays = [value.data if value.context is context else context.asarray(value.data) for value in operands]
    with context._backend.on_device(context._device):
        # A view must stay a view, and there is nothing in one to compile.
        if context._compiles_eager_ops and not op.aliases:
            results = _executable(op, operands, recorder).run(context, arrays, lambda: None)
        else:
            results = run_node(node, recorder.specs, context._xp, arrays, {})
    values = [eager(result, context, varies=any(value.varies for value in operands)) for result in results]
    return tuple(values) if several else values[0]


def _executable(op: Op, operands: Sequence[Value], recorder: Recorder) -> Any:
    from tensorbackend.runtime.executable import Executable

    key = (type(op), op_key(op), *(value.spec for value in operands))
    if (executable := _compiled.get(key)) is None:
        executable = keep(_compiled, key, Executable(recorder.freeze(recorder.nodes[0].results)), _MOST_COMPILED)
    return executable


def _place(operands: Sequence[Value]) -> Context:
    """Where the data are. Constants follow the data, and among themselves a context that was chosen on purpose."""
    placed = [value.context for value in operands if value.varies and value.context is not None]
    for other in placed[1:]:
        if (other._backend, other._device) != (placed[0]._backend, placed[0]._device):
            raise DTypeError(f"the operands are on {placed[0]} and {other}. Move one with to_device.", phase="run")
    if placed:
        return placed[0]
    current = current_context()
    return next((value.context for value in operands if value.context not in (None, current)), None) or current
