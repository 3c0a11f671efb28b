"""Tracing for a single call: how derivatives and loops work on plain arrays, outside `jit`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import numpy as np
import optree

from tensorbackend.errors import NativeCodeError, UnsupportedError
from tensorbackend.ops.views import copy_of
from tensorbackend.program.dtypes import DTYPES
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.context import Context, choose_context, owner_of_array, to_host
from tensorbackend.runtime.fallback import warn_of
from tensorbackend.runtime.interpreter import run_node
from tensorbackend.runtime.nesting import NestingOp
from tensorbackend.tracing.apply import eager
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import with_layout
from tensorbackend.tracing.examples import _Source
from tensorbackend.tracing.stand_ins import StandIns
from tensorbackend.tracing.storage import layout_of
from tensorbackend.tracing.symint import SymInt, trace_in
from tensorbackend.tracing.trace import CURRENT, Trace, Value, check_alive


class SingleUseTrace(Trace):
    """A trace that never becomes a program: its examples are the results.

    So sizes are ints, checks and effects happen at once, and the rest is computed only when it is needed. A value
    `varies` only if a derivative may pass through it, and Python may do as it likes with all the others.
    """

    context: Context
    is_single_use = True

    def __init__(self, context: Context, *, outlived: bool) -> None:
        super().__init__(context)
        self.outlived = outlived
        self.borrowed: dict[int, tuple[Any, Array]] = {}
        """By its id, each of the caller's arrays and what stands in for it."""
        self.attributes: list[tuple[Any, str]] = []
        """Each object among the results, with the name of an attribute that holds traced arrays."""
        self._sources: WeakValueDictionary[int, _Source] = WeakValueDictionary()
        self._users: WeakSet[Value] = WeakSet()
        """The living values that the user's code made, as opposed to a derivative's rules."""

    def given(self, data: Any) -> Value:
        """A value for one of the context's arrays that will not change."""
        spec = Spec(self.context._xp.dtype_of(data), data.shape)
        self._users.add(value := Value(spec, self, self.recorder.value(spec), False, data))
        return value

    def borrow(self, leaf: Any) -> Array:
        """What stands in for one of the caller's arrays. Writes to it are copied back at the end."""
        if id(leaf) not in self.borrowed:
            array = leaf._concrete() if type(leaf) is Array else leaf
            layout = layout_of(array)
            lying = array if layout is None else array.transpose(layout.order)
            x = with_layout(self.capture(lying) if self.outlived else self.given(self.context.asarray(lying)), layout)
            x._kind = leaf._kind if type(leaf) is Array else Kind.ARRAY
            x._writeable = getattr(getattr(array, "flags", None), "writeable", True)
            self.borrowed[id(leaf)] = leaf, x
        return self.borrowed[id(leaf)][1]

    def constant(self, array: np.ndarray) -> Value:
        return self.capture(array)

    def capture(self, array: Any) -> Value:
        # A copy, since Python may write to the array before it is used.
        with self.context._backend.on_device(self.context._device):
            return self.given(copy_of(self.context._xp, self.context.asarray(array)))

    def compute(self, values: Sequence[Value]) -> list[Any]:
        """The data of `values`, which may share memory."""
        self._run([value.source for value in values if value.source is not None])
        return [self._known(value) for value in values]

    def catch_up(self, values: Iterable[Value]) -> None:
        # What has been done need not be remembered. With a million ops, that would be most of the memory.
        self.compute(list(values))
        self.recorder.forget()
        self._sources.clear()

    def release_survivors(self) -> None:
        """Turn the values that Python has kept, in a log for instance, into eager ones, which outlive the trace."""
        survivors = list(self._users)
        for value, data in zip(survivors, self.compute(survivors), strict=True):
            if value.source is not None:
                with self.context._backend.on_device(self.context._device):
                    data = copy_of(self.context._xp, data)
            value.trace, value.source, value.data, value.context = None, None, data, self.context

    def _results(self, position: int, operands: Sequence[Value], *, is_new: bool) -> list[Value]:
        results = super()._results(position, operands, is_new=is_new)
        if self.recorder.nodes[position].binds:
            for value, data in zip(results, self.compute(results), strict=True):
                value.spec = self.recorder.specs[value.number] = Spec(value.spec.dtype, data.shape)
        varies = any(value.varies for value in operands)
        for value in results:
            value.varies = varies and value.spec.dtype.kind in "fc"
        if not self.spare:
            self._users.update(results)
        return results

    def _source(self, position: int, operands: Sequence[Value]) -> _Source:
        return self._sources.setdefault(position, super()._source(position, operands))

    def _must_run(self, source: _Source) -> None:
        self._run([source])

    def _compute(self, source: _Source, operands: list[Any], context: Context) -> list[Any]:
        op = source.node.op
        if isinstance(op, NestingOp) and op._repeats:
            compiled = op._compiled(context, lambda: None)
            try:
                return run_node(source.node, source.specs, context._xp, operands, self.sizes, compiled)
            except NativeCodeError as error:
                warn_of(error)
        return run_node(source.node, source.specs, context._xp, operands, self.sizes)


def traced_call(
    function: Callable[..., Any], *args: Any, context: Context | None = None, outlived: bool = False
) -> Any:
    """`function(trace, *args)`, in the trace that is in progress or else in one for this call alone.

    In that case the arrays among `args` are traced and their writes copied back, and the results are computed.
    `outlived` says that `function` keeps data of that trace, which must then share no memory with the caller's.
    """
    trace = CURRENT.get() or trace_in(optree.tree_leaves(list(args)))
    if trace is None:
        return _call_once(function, args, context, outlived)
    with _current(trace):
        return function(trace, *args)


@contextmanager
def _current(trace: Trace) -> Iterator[None]:
    check_alive(trace)
    token = CURRENT.set(trace)
    try:
        yield
    finally:
        CURRENT.reset(token)


def _call_once(function: Callable[..., Any], args: tuple[Any, ...], context: Context | None, outlived: bool) -> Any:
    arrays = [leaf for leaf in optree.tree_leaves(list(args)) if _is_array(leaf)]
    ours = [x._value.context for x in arrays if type(x) is Array]
    trace = SingleUseTrace(context or (ours[0] if ours else None) or choose_context(arrays), outlived=outlived)
    trace.array_type = None if ours else type(trace.context.asarray(np.empty(0)))
    with trace.active():
        given = StandIns(args, lambda leaf: trace.borrow(leaf) if _is_array(leaf) else leaf)
        outputs = function(trace, *given.tree)
        if trace.refusal is not None:
            raise trace.refusal
        written = [pair for pair in trace.borrowed.values() if pair[1]._storage.written]
        for target, _ in written:
            _require_apart(target, [array for array, _ in trace.borrowed.values()])
        held = [getattr(obj, name) for obj, name in trace.attributes]
        outputs, held, contents, changes = _computed(trace, (outputs, held, [x for _, x in written], given.changes()))
        trace.release_survivors()
    for (target, _), content in zip(written, contents, strict=True):
        target[...] = content
    for (obj, name), value in zip(trace.attributes, held, strict=True):
        object.__setattr__(obj, name, value)
    given.apply(changes)
    return outputs


def _is_array(leaf: Any) -> bool:
    """Whether `leaf` is an array that a program can hold. Anything else is passed on as it is."""
    if type(leaf) is Array:
        return True
    if isinstance(leaf, np.ndarray | np.generic):
        return type(leaf) in (np.ndarray, np.memmap) and leaf.dtype.name in DTYPES
    return hasattr(leaf, "shape") and owner_of_array(leaf) is not None


def _require_apart(target: Any, arrays: list[Any]) -> None:
    natives = [x._concrete() if type(x) is Array else x for x in [target, *[x for x in arrays if x is not target]]]
    if hasattr(natives[0], "strides") and any(np.shares_memory(natives[0], other) for other in natives[1:]):
        raise UnsupportedError("cannot follow a write to an array that shares memory with another. Pass a copy.")


def _computed(trace: SingleUseTrace, tree: Any) -> Any:
    """`tree` with what its traced arrays stand for, each in memory of its own."""
    leaves, nesting = optree.tree_flatten(tree)
    traced = {i: x for i, x in enumerate(leaves) if type(x) is Array and x._storage.value.trace is not None}
    values = [trace.adopt(x._value) for x in traced.values()]
    trace.memo.clear()
    seen: set[int] = set()
    context = trace.context
    for (position, x), value, data in zip(traced.items(), values, trace.compute(values), strict=True):
        is_shared = value.source is None or value.position in value.source.node.op.aliases or id(data) in seen
        if is_shared or trace.outlived:
            with context._backend.on_device(context._device):
                data = copy_of(context._xp, data)
        seen.add(id(data))
        if x._kind is Kind.NUMBER:
            leaves[position] = to_host(data).item()
        elif trace.array_type is None:
            leaves[position] = wrap(eager(data, context), x._kind)
        else:
            leaves[position] = data[()] if x._kind is Kind.SCALAR and type(data) is np.ndarray else data
    return nesting.unflatten([int(leaf) if type(leaf) is SymInt else leaf for leaf in leaves])
