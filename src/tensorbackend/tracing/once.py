"""Tracing for a single call: how derivatives and loops work on plain arrays, outside `jit`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar
from weakref import ref

import numpy as np

from tensorbackend.ops.indexing import Scatter
from tensorbackend.ops.views import Update, copy_of
from tensorbackend.program.op import Op
from tensorbackend.program.sites import Site, user_site
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.context import Context, choose_context
from tensorbackend.runtime.interpreter import as_arrays
from tensorbackend.tracing.compositions import composed
from tensorbackend.tracing.examples import Computation
from tensorbackend.tracing.inferred import Inferred, inferred
from tensorbackend.tracing.trace import CURRENT, Trace, Value, refuse

_T = TypeVar("_T")
_IN_PLACE = (Update, Scatter)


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
        self._sources: dict[int, ref[Computation]] = {}
        self._given: list[ref[Value]] = []
        self._users: list[ref[Value]] = []
        """The values that the user's code made, as opposed to a derivative's rules."""

    def given(self, data: Any) -> Value:
        """A value for one of the context's arrays that will not change."""
        spec = Spec(self.context._xp.dtype_of(data), data.shape)
        self._users.append(link := ref(value := Value(spec, self, self.recorder.value(spec), False, data)))
        self._given.append(link)
        return value

    def users_values(self) -> list[Value]:
        """Those that the user's code made and that are alive."""
        return _living(self._users)

    def rehearsal(self) -> Trace:
        return Rehearsal(self.context, self.array_type, takes_our_arrays=self.takes_our_arrays)

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return composed(self, function, args, kwargs) if self.sides is None else function(*args, **kwargs)

    def record(self, op: Op, operands: Sequence[Value], *, merge: bool = True) -> Any:
        operands = [value if value.trace is self else self.adopt(value) for value in operands]
        known = inferred(op, [value.spec for value in operands]) if self.sides is None and self.open else None
        if known is None or op._checks:
            return super().record(op, operands, merge=merge)
        results = self.record_inferred(known, operands, user_site(), merge=merge)
        return tuple(results) if known.several else results[0]

    def record_inferred(
        self, known: Inferred, operands: list[Value], site: Site | None, *, merge: bool = True
    ) -> Sequence[Value]:
        """The results of an op. Every op of a derivative outside `jit` comes this way, so it does only what it must."""
        recorder, op, tape = self.recorder, known.op, self.tape
        if op._checks:
            given = super().record(op, operands)
            return given if known.several else [given]
        numbers, varies, has_derivative = [], False, False
        for value in operands:
            numbers.append(value.number)
            varies, has_derivative = varies or value.varies, has_derivative or value.has_derivative
        count, identity = len(recorder.nodes), known.identity if merge else None
        position = recorder.record_fixed(op, identity, tuple(numbers), known.results, known.several, site)
        node = recorder.nodes[position]
        if position == count or (source := self._sources[position]()) is None:
            source = Computation(node, recorder.specs, operands, known)
            self._sources[position] = ref(source)
        results: list[Value] = []
        for spec, number, is_inexact in zip(known.results, node.results, known.inexact):  # noqa: B905
            value = Value(spec, self, number, varies and is_inexact)
            value.source, value.position = source, len(results)
            value.has_derivative = has_derivative and is_inexact and tape is not None
            results.append(value)
            if not self.prunable:
                self._users.append(ref(value))
        if position == count and tape is not None:
            tape.note(node, recorder.specs, operands, results)
        return results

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
        if waiting := [value.source for value in values if value.source is not None and value.source.results is None]:
            self._run(waiting)
        return [self._known(value) for value in values]

    def data_of(self, value: Value) -> Any:
        """As `compute`, for one value of a trace without sides."""
        if (source := value.source) is None:
            return value.data
        if source.results is None:
            self._run([source])
        return source.results[value.position]  # type: ignore[index]

    def compute_all(self) -> None:
        """Leave nothing that Python holds to be computed from data that may change."""
        self.compute([value for value in self.users_values() if value.trace is self])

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

        for value in _living(self._given):
            value.data = own(value.data)
        for source in _living(list(self._sources.values())):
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
        self._users, self._given = (
            [link for link in links if link() is not None] for links in (self._users, self._given)
        )

    def release_survivors(self) -> None:
        """Turn the values that a library has kept into eager ones, which outlive the trace."""
        survivors = self.users_values()
        for value, data in zip(survivors, self.compute(survivors), strict=True):
            data = data if value.source is None else self._copied(data)
            value.trace, value.source, value.data, value.context = None, None, data, self._home_of(data)
        # A trace is part of a cycle, and all this would wait for the collector.
        self.recorder.forget()
        self._sources, self._users, self._given = {}, [], []

    def _results(self, position: int, operands: Sequence[Value], *, is_new: bool) -> list[Value]:
        results = super()._results(position, operands, is_new=is_new)
        if self.recorder.nodes[position].binds:
            for value, data in zip(results, self.compute(results), strict=True):
                value.spec = self.recorder.specs[value.number] = Spec(value.spec.dtype, data.shape)
        varies = any(value.varies for value in operands)
        for value in results:
            value.varies = varies and value.spec.dtype.kind in "fc"
        if not self.prunable:
            self._users += map(ref, results)
        return results

    def _source(self, position: int, operands: Sequence[Value]) -> Computation:
        source = self._sources[position]() if position in self._sources else None
        if source is None or source.node is not self.recorder.nodes[position]:
            self._sources[position] = ref(source := super()._source(position, operands))
        return source

    def _run_one(self, source: Computation, context: Context) -> None:
        if (known := source.inferred) is None or self.sides is not None or type(known.op) in _IN_PLACE:
            return super()._run_one(source, context)
        operands = []
        for x in source.operands:
            operands.append(x.data if x.source is None else x.source.results[x.position])  # type: ignore[index]
        result = known.on(context._xp)(*operands)
        source.results = [result] if type(result) is np.ndarray else as_arrays(context._xp, result)
        source.operands = ()

    def _must_run(self, source: Computation) -> None:
        self._run([source])

    def _compute(self, source: Computation, operands: list[Any], context: Context) -> list[Any]:
        return self._run_node(source, operands, context)


class Rehearsal(SingleUseTrace):
    """For finding a `Composition`. Its inputs have no data, and nothing is run unless it is looked at."""

    call = Trace.call

    def __init__(self, context: Context, array_type: type | None, *, takes_our_arrays: bool) -> None:
        super().__init__(context, outlived=False)
        self.array_type, self.takes_our_arrays = array_type, takes_our_arrays

    def _must_run(self, source: Computation) -> None:
        pass

    def _run_one(self, source: Computation, context: Context) -> None:
        Trace._run_one(self, source, context)  # This one says so if there are no data.


def before_warning() -> None:
    """For a function that is about to do what may warn. A composition would not do that again, so it gets none."""
    if type(CURRENT.get()) is Rehearsal:
        raise refuse("a warning cannot be rehearsed")


def _living(links: list[ref[_T]]) -> list[_T]:
    return [target for link in links if (target := link()) is not None]
