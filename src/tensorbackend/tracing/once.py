"""Tracing for a single call: how derivatives and loops work on plain arrays, outside `jit`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from tensorbackend.ops.views import copy_of
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.context import Context, choose_context
from tensorbackend.tracing.examples import _Source
from tensorbackend.tracing.trace import Trace, Value


class SingleUseTrace(Trace):
    """A trace that never becomes a program: its examples are the results.

    So sizes are ints, checks and effects happen at once, and the rest is computed only when it is needed. A value
    `varies` only if a derivative may pass through it, and Python may do as it likes with all the others.
    """

    context: Context
    is_single_use = compiles_loops = True

    def __init__(self, context: Context, *, outlived: bool) -> None:
        super().__init__(context)
        self.outlived = outlived
        self._sources: WeakValueDictionary[int, _Source] = WeakValueDictionary()
        self._given: WeakSet[Value] = WeakSet()
        self._users: WeakSet[Value] = WeakSet()
        """The living values that the user's code made, as opposed to a derivative's rules."""

    def given(self, data: Any) -> Value:
        """A value for one of the context's arrays that will not change."""
        spec = Spec(self.context._xp.dtype_of(data), data.shape)
        self._users.add(value := Value(spec, self, self.recorder.value(spec), False, data))
        self._given.add(value)
        return value

    def constant(self, array: np.ndarray) -> Value:
        return self.capture(array)

    def capture(self, array: Any) -> Value:
        # A copy, since Python may write to the array before it is used.
        return self.given(self._copied(self.taken(array)))

    def taken(self, array: Any) -> Any:
        """An array of the caller's, where the trace needs it."""
        return self._home_of(array).asarray(array)

    def _home_of(self, array: Any) -> Context:
        return self.context if self.sides is None else choose_context([array])

    def compute(self, values: Sequence[Value]) -> list[Any]:
        """The data of `values`, which may share memory."""
        self._run([value.source for value in values if value.source is not None])
        return [self._known(value) for value in values]

    def compute_all(self) -> None:
        """Leave nothing that Python holds to be computed from data that may change."""
        self.compute([value for value in self._users if value.trace is self])

    def handed_out(self, values: Sequence[Value], changing: Sequence[Any]) -> list[Any]:
        """The data of `values`, each in memory of its own. The caller's arrays in `changing` are let go of."""
        self.memo.clear()
        if changing:
            self._let_go_of(changing)
        seen: set[int] = set()
        outputs = []
        for value, data in zip(values, self.compute(values), strict=True):
            is_shared = value.source is None or value.position in value.source.node.op.aliases or id(data) in seen
            outputs.append(self._copied(data) if is_shared or self.outlived or self.tape is not None else data)
            seen.add(id(data))
        return outputs

    def _let_go_of(self, arrays: Sequence[Any]) -> None:
        def own(data: Any) -> Any:
            alike = [array for array in arrays if type(array) is type(data)]
            is_shared = any(not hasattr(data, "strides") or np.may_share_memory(data, array) for array in alike)
            return self._copied(data) if is_shared else data

        for value in list(self._given):
            value.data = own(value.data)
        for source in list(self._sources.values()):
            source.results = source.results and list(map(own, source.results))

    def _copied(self, data: Any) -> Any:
        context = self._home_of(data)
        with context._backend.on_device(context._device):
            return copy_of(context._xp, data)

    def catch_up(self, values: Iterable[Value]) -> None:
        # What has been done need not be remembered. With a million ops, that would be most of the memory.
        self.compute(list(values))
        self.recorder.forget()
        self._sources.clear()

    def release_survivors(self) -> None:
        """Turn the values that a library has kept into eager ones, which outlive the trace."""
        survivors = list(self._users)
        for value, data in zip(survivors, self.compute(survivors), strict=True):
            data = data if value.source is None else self._copied(data)
            value.trace, value.source, value.data, value.context = None, None, data, self._home_of(data)

    def _results(self, position: int, operands: Sequence[Value], *, is_new: bool) -> list[Value]:
        results = super()._results(position, operands, is_new=is_new)
        if self.recorder.nodes[position].binds:
            for value, data in zip(results, self.compute(results), strict=True):
                value.spec = self.recorder.specs[value.number] = Spec(value.spec.dtype, data.shape)
        varies = any(value.varies for value in operands)
        for value in results:
            value.varies = varies and value.spec.dtype.kind in "fc"
        if not self.prunable:
            self._users.update(results)
        return results

    def _source(self, position: int, operands: Sequence[Value]) -> _Source:
        return self._sources.setdefault(position, super()._source(position, operands))

    def _must_run(self, source: _Source) -> None:
        self._run([source])

    def _compute(self, source: _Source, operands: list[Any], context: Context) -> list[Any]:
        return self._run_node(source, operands, context)
