"""Runs users' Python for a trace that will not run again: a derivative or a loop outside `jit`, or a `Program`.

Outside calls are made at once, on values that the interpreter computes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np

from tensorbackend.compiler.stores import write_changes
from tensorbackend.errors import TensorBackendError, UnsupportedError
from tensorbackend.frontend import calls, undoing
from tensorbackend.frontend.capture import Capture
from tensorbackend.frontend.leaves import Form, Leaf, is_native_array, lying, repeats_elements
from tensorbackend.frontend.plain import Plain
from tensorbackend.frontend.results import Results
from tensorbackend.frontend.watch import Place, variables_in
from tensorbackend.program.sizes import Symbol
from tensorbackend.runtime.context import Context, choose_context, owner_of_array, to_host
from tensorbackend.tracing import nested
from tensorbackend.tracing.apply import eager
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import with_layout
from tensorbackend.tracing.once import SingleUseTrace
from tensorbackend.tracing.symint import trace_in
from tensorbackend.tracing.trace import CURRENT, Trace, Value, check_alive, made_current


class Immediate(Capture):
    """Runs each segment as soon as it is traced, and keeps nothing for a later call."""

    _is_calling = False

    def input(self, array: Any) -> Value:
        raise NotImplementedError

    def computed(self, values: list[Value], written: list[Any]) -> list[Any]:
        """Data that share no memory. The arrays in `written` are about to change."""
        raise NotImplementedError

    def array(self, given: Place, place: Place, form: Form) -> Array:
        with made_current(self.trace):
            x = with_layout(self.input(lying(self.watch.value(place), form.layout)), form.layout)
        x._kind = self.watch.value(given)._kind if given is not place else Kind.ARRAY
        x._writeable = form.is_writeable
        self.leaves.append(Leaf.for_storage(place, x._storage, form.layout))
        return self.remember(x, given)

    def size_of(self, symbol: Symbol) -> str | None:
        return f"{self.trace.guards._hint(symbol.size):d}"

    def outside(self, call: calls.Call) -> Any:
        if self._is_calling:
            self.pull_mirrors()  # What the outer callee has changed so far.
        return super().outside(call)

    def cut(self, results: Results, call: calls.Call, arguments: str) -> Place | None:
        handed = [x._storage.external for x in calls.handed(call) if type(x) is Array and not call.holds]
        lines = results.lines()
        values = self._run(results, [*lines, *self.prepare_mirrors(), f"call = {arguments}"], handed)
        self.leaves = self.prune(self.leaves + results.leaves)
        self.watch.next_segment()
        place = Place(self.watch.variable(), f"the result of {call.name}", is_result=True)
        # The callee may run a generator of the function's, as joblib does, and that may make outside calls of its own.
        self.begin_segment({name: values[name] for name in self.variables(self.leaves)})
        for leaf in self.leaves:
            if leaf.storage is not None and self.has_data(leaf.storage.value):
                leaf.committed = leaf.storage.value
        was_calling, self._is_calling = self._is_calling, True
        try:
            with made_current(None):
                answer = call.via(*values["call"])  # type: ignore[misc]
            self.watch.values[place.name] = answer
        finally:
            self._is_calling = was_calling
            for leaf in self.leaves:
                self._read_again(leaf)
            self.pull_mirrors()
        return place if call.is_used else None

    def _read_again(self, leaf: Leaf) -> None:
        storage = leaf.storage
        assert storage is not None
        # A generator may have given the callee the traced array, and a write to that has yet to be made for real.
        is_as_before = storage.value is leaf.committed and self.has_data(storage.value)
        if is_as_before and not (storage.value.has_derivative and self.is_differentiating):
            side = storage.value.side
            storage.value = leaf.committed = self.input(self._memory(leaf))
            storage.value.side = side
            storage.written = False

    def _memory(self, leaf: Leaf) -> Any:
        return lying(self.watch.value(leaf.place), leaf.layout)

    def _run(self, results: Results, lines: list[str], handed: list[Leaf | None]) -> dict[str, Any]:
        """Write to the real arrays and run `lines`. Gives the variables."""
        watch = self.watch
        known = [leaf for leaf in self.leaves if leaf in results.writes or leaf in handed]
        out = self.computed(results.outputs, list(map(self._memory, known)))
        if self.trace.sides is not None:
            out = [self.trace.context_of(side).asarray(x) for x, side in zip(out, results.sides, strict=True)]
        results.outputs.clear()
        for leaf in results.writes:
            _require_apart(self._memory(leaf), [self._memory(other) for other in self.leaves if other is not leaf])
        for leaf, output in results.writes.items():
            assert leaf.committed is not None
            home = choose_context([target := self._memory(leaf)])
            write_changes(target, home.asarray(self.trace.example(leaf.committed)), home.asarray(out[output]))
        names = [name for name in variables_in(lines) if name in watch.values]
        with made_current(None):
            function = watch.function(["out", *names], lines, "locals()")
            return watch.values | function(out, *[watch.values[name] for name in names])

    def finish(self, returned: Any) -> Any:
        """Make all changes for real, and give the real counterpart of `returned`."""
        results = Results(self, is_last=True)
        results.commit()
        answer = results.build(returned)
        values = self._run(results, [*results.lines(), f"answer = {answer}"], [])
        return values["answer"]

    def _finish_with(self, error: BaseException) -> None:
        """What was done before the function's own error stays done, and the error holds real values."""
        held = calls.handed(calls.Call(None, error.args, vars(error), ""))
        if not held or not all(map(self.can_call_with, held)):
            self.finish(None)
        else:
            error.args, error.__dict__ = self.finish((error.args, dict(vars(error))))

    @contextmanager
    def following_python(self) -> Iterator[None]:
        self.trace.frontend = self
        try:
            yield
        except BaseException as error:
            if not isinstance(error, UnsupportedError):
                with suppress(TensorBackendError):
                    self._finish_with(error)
            raise
        finally:
            # A pullback may hold functions of this trace.
            self.prune([])
            Plain(self).close()
            self.release()


class SingleUse(Immediate):
    trace: SingleUseTrace

    def __init__(self, trace: SingleUseTrace) -> None:
        super().__init__(trace)
        self.has_views = hasattr(trace.context._array_class, "strides")
        trace.may_roll = True

    def meet_device(self, device: Context) -> None:
        super().meet_device(device)
        for value in self.trace.users_values():
            value.side = "host" if value.spec.ndim else None

    def hosting(self) -> AbstractContextManager[None]:
        def find(position: int) -> Any:
            watch, expression = self.watch, self.hosted[position]
            names = [name for name in variables_in([expression]) if name in watch.values]
            return watch.function(names, [], expression)(*[watch.values[name] for name in names])

        return undoing.hosting(find, Exception)

    def input(self, array: Any) -> Value:
        trace = self.trace
        return trace.capture(array) if trace.outlived else trace.given(trace.taken(array))

    def computed(self, values: list[Value], written: list[Any]) -> list[Any]:
        return self.trace.handed_out(values, written)

    def as_given(self, expression: str, kind: Kind) -> str:
        if not self.trace.takes_our_arrays or kind is Kind.NUMBER:
            return expression
        return f"{self.watch.constant(self._wrapped)}({expression}, {self.watch.constant(kind)})"

    def _wrapped(self, data: Any, kind: Kind) -> Array:
        return wrap(eager(self.trace.context.asarray(data), self.trace.context), kind)

    def cut(self, results: Results, call: calls.Call, arguments: str) -> Place | None:
        if not call.holds:
            self.trace.compute_all()  # The call may write to any array that it can reach.
        return super().cut(results, call, arguments)


class Pure(Immediate):
    """For a `Program`. The arrays that the function reaches by itself are constants, as they are now."""

    is_pure = True

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        trace.may_roll = True

    def input(self, array: Any) -> Value:
        return self.trace.capture(array)

    def array(self, given: Place, place: Place, form: Form) -> Array:
        x = super().array(given, place, form)
        if not place.is_result:
            x._storage.unwritable = "the traced function did not create or receive"
        return x

    def has_data(self, value: Value) -> bool:
        return value.trace is None or not value.varies

    def computed(self, values: list[Value], written: list[Any]) -> list[Any]:
        return [np.array(to_host(self.trace.example(value))) for value in values]


def _require_apart(target: Any, others: list[Any]) -> None:
    if repeats_elements(target):
        raise UnsupportedError("cannot follow a write to an array that overlaps itself. Pass a copy.")
    same = [other for other in others if type(other) is type(target)]
    if hasattr(target, "strides") and any(np.shares_memory(target, other) for other in same):
        raise UnsupportedError("cannot follow a write to an array that shares memory with another. Pass a copy.")


def traced_call(
    function: Callable[..., Any], *args: Any, context: Context | None = None, outlived: bool = False
) -> Any:
    """`function(trace, *args)`, in the trace that is in progress or else in one for this call alone.

    In that case the arrays among `args` are traced and their writes copied back, and the results are computed.
    `outlived` says that `function` keeps data of that trace, which must then share no memory with the caller's.
    """
    found = [] if CURRENT.get() else nested.flatten(args)[0]
    if (trace := CURRENT.get() or trace_in(found)) is not None:
        check_alive(trace)
        with made_current(trace):
            answer = function(trace, *args)
        if trace.root.frontend is not None:
            trace.root.frontend.has_returned()
        return answer
    ours = [x._value.context for x in found if type(x) is Array]
    arrays = [x for x in found if type(x) is not Array and is_native_array(x)]
    on_device = [x for x in arrays if owner_of_array(x)._array_type]  # type: ignore[union-attr]
    home = context or (ours[0] if ours else None) or choose_context(on_device or arrays)
    once = SingleUseTrace(home, outlived=outlived)
    once.takes_our_arrays = bool(ours)
    once.array_type = None if ours else home._array_class
    capture = SingleUse(once)
    has_device = bool(on_device or context) and home._backend._array_type is not None
    capture.keeps_sides = not ours and (has_device or once.array_type is np.ndarray)
    if capture.keeps_sides and has_device:
        capture.meet_device(home)
    with once.active(), capture.following_python(), undoing.counting():
        given = [capture.root(arg, "an argument") for arg in args]
        returned = function(once, *given)
        if once.refusal is not None:
            raise once.refusal
        answer = capture.finish(returned)
        del given, returned
        once.release_survivors()
    return answer
