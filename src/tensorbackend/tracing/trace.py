"""A trace in progress, and the immutable values that it records."""

from __future__ import annotations

import copy
import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, Protocol
from weakref import ref

import numpy as np

from tensorbackend.errors import TensorBackendError, UnsupportedError
from tensorbackend.ops.creation import Constant
from tensorbackend.ops.transfer import Side, Transfer
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Op, name_of
from tensorbackend.program.payload import symbols_in
from tensorbackend.program.program import Node, frozen
from tensorbackend.program.recorder import Recorder
from tensorbackend.program.sites import Site, user_site
from tensorbackend.program.sizes import Relation, Symbol
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.context import Context, to_host
from tensorbackend.tracing.examples import Computation, Evaluator

CURRENT: ContextVar[Trace | None] = ContextVar("tensorbackend.trace", default=None)


class Value:
    """One immutable array: a value of a trace, or, with no trace, eager data on a context."""

    __slots__ = (
        *("__weakref__", "context", "data", "has_derivative", "number"),
        *("position", "side", "source", "spec", "trace", "varies"),
    )

    def __init__(self, spec: Spec, trace: Trace | None, number: int, varies: bool, data: Any = None) -> None:
        self.spec = spec
        self.trace = trace
        self.number = number
        self.varies = varies
        """False if it follows from constants alone, and so is the same on every call and at home on any device."""
        self.has_derivative = False
        """It follows from what is being differentiated."""
        self.data = data
        """A backend's array: the eager data, or the example of an input."""
        self.context: Context | None = None
        self.source: Computation | None = None
        self.position = 0
        self.side: Side | None = None
        """Where plain code would have it, once a trace has met a device. See `sides`."""

    def labelled(self, side: Side) -> Value:
        """The same value, said to be on that side."""
        other = copy.copy(self)
        other.side = side
        if self.trace is not None:
            self.trace.root.note(other)
        return other


class Watcher(Protocol):
    """What a derivative in progress needs to hear of."""

    entries: list[Any]

    def note(self, node: Node, specs: Sequence[Spec], operands: Sequence[Value], results: Sequence[Value]) -> None:
        """A new node was recorded."""

    def note_look(self, value: Value) -> None:
        """Python took a float as a plain number, which no derivative can follow."""

    def for_body(self) -> Watcher:
        """A new one, for the body of a loop or a branch."""

    def record_control_flow(
        self, trace: Trace, op: Op, operands: Sequence[Value], bodies: Sequence[Any]
    ) -> Sequence[Value]:
        """Record a loop or a branch, whose `bodies` are each a `regions.Traced`. Gives its results."""


class Prunable(enum.IntEnum):
    """Which checks and effects are dropped if nothing uses their results. A user's never are; a derivative's may be."""

    NONE = 0
    CHECKS_WITH_RESULTS = 1
    ALL = 2


class Trace(Evaluator):
    """Records ops. Where the inputs have examples, it can also say what any value is for those."""

    array_type: type | None = None
    """What its arrays tell `isinstance` they are, when they stand in for a library's."""
    takes_our_arrays = False
    """On the root: an argument was one of our own eager arrays, so the results are too."""
    can_retrace = False
    """A guard that fails leads to another trace, and not to an error."""
    is_rolled = False
    """It is the body of one of Python's own loops or branches, which may write to what is outside it."""
    is_dirty = False
    """It has written to memory since its last savepoint."""
    may_roll = False
    """On the root: Python's loops and branches on data are to become regions."""
    has_looped = False
    """On the root: one of Python's loops has become a region."""
    sides: Any = None
    """On the root, once it has met a device that it keeps apart from the host: its `Sides`."""

    def __init__(self, context: Context | None = None, parent: Trace | None = None) -> None:
        super().__init__(context, parent.sizes if parent else {})
        self.parent = parent
        self.root = parent.root if parent else self
        if parent:
            self.array_type = parent.array_type
        self.frontend: Any = None
        """On the root, while the user's function runs: the `Capture` that holds its shadows."""
        self.callee: str | None = None
        """On the root: the library's function that is running on traced arrays."""
        self.hashing: Literal["allowed", "refused", "tried", "fixed"] = "allowed"
        """On the root: what becomes of a size that is hashed, and so could end up in a library's cache."""
        self.names: set[str] = parent.names if parent else set()
        self._counter: Iterator[int] = parent._counter if parent else itertools.count()
        self.homes: dict[str, Trace] = parent.homes if parent else {}
        """By its name, the body in which each size that is its own can be used."""
        self.guards: Guards = Guards(self._example_size)
        self.recorder = Recorder(self.guards, self.fresh_name)
        self.open = True
        self.began = user_site()
        self.refusal: UnsupportedError | None = None
        """Kept because the user's own `except` may swallow it."""
        self.closure: dict[int, tuple[Value, Value]] = {}
        """By its number, each value of the parent that this trace uses, and the value here that stands for it."""
        self.view_guesses: list[tuple[list[Relation | bool], Sequence[Any], Site | None]] = []
        """Relations that decided between a view and a copy, and the storages concerned. See `guard_view_guesses`."""
        self.links: list[Any] = []
        """The arrays of this trace that may be others, as `storage.Link`s."""
        self.written: dict[Any, Value] = {}
        """In a rolled body: each storage from outside that it has written, with what that held before."""
        self.tape: Watcher | None = None
        self.prunable: Prunable = parent.prunable if parent else Prunable.NONE
        self.memo: dict[Any, Any] = {}
        """The windows of slices, and broadcast numbers, which an unrolled loop asks for on every turn."""
        self.texts: dict[str, Value] = {}
        """The digits of each float with a derivative that has been spelled in full."""
        self.other_texts: dict[int, str] = {}
        """By their ids, strings that are known to come from elsewhere, whatever digits they have."""
        self._snapshots: dict[int, tuple[np.ndarray, Value]] = {}

    @contextmanager
    def active(self) -> Iterator[Trace]:
        """Record every op in this thread, even those without a traced operand; on leaving, the trace is over."""
        try:
            with made_current(self):
                yield self
        finally:
            self.open = False

    @contextmanager
    def pruning(self, prunable: Prunable) -> Iterator[None]:
        before, self.prunable = self.prunable, max(self.prunable, prunable)
        try:
            yield
        finally:
            self.prunable = before

    @property
    def rolls(self) -> bool:
        """Whether a loop or a branch on data may become a region here."""
        return self.root.frontend is not None and (self.parent is not None or self.may_roll)

    def around(self) -> Iterator[Trace]:
        """This trace, and those that it lies in."""
        trace: Trace | None = self
        while trace is not None:
            yield trace
            trace = trace.parent

    def ask(self, question: Callable[[], Any]) -> Any:
        """For what may differ when the same Python is traced again, such as whether an object is still alive."""
        return question() if self.root.frontend is None else self.root.frontend.watch.ask(question)

    def fresh_name(self, prefix: str) -> str:
        while (name := f"{prefix}{next(self._counter)}") in self.names:
            pass
        return name

    def input(self, spec: Spec, example: Any = None) -> Value:
        number = self.recorder.input(spec)
        return Value(self.recorder.specs[number], self, number, True, example)

    def example_input(self, example: Any) -> Value:
        """An input like one of the context's arrays, with a new symbol for each axis."""
        assert self.context is not None
        shape = [self.new_symbol(length).size for length in example.shape]
        return self.input(Spec(self.context._xp.dtype_of(example), shape), example)

    def size_input(self, example: int) -> Symbol:
        """An input that is a Python int."""
        symbol = self.new_symbol(example, signed=True)
        self.recorder.size_inputs.append((self.input(Spec("int64")).number, symbol))
        return symbol

    def new_symbol(self, example: int, *, signed: bool = False) -> Symbol:
        symbol = Symbol(self.fresh_name("i" if signed else "n"), signed=signed)
        self.sizes[symbol] = example
        return symbol

    def constant(self, array: np.ndarray) -> Value:
        """A binding that holds `array` as it is now."""
        if self.parent:
            return self.adopt(self.parent.constant(array))
        snapshot = frozen(array)
        spec = Spec(snapshot.dtype, snapshot.shape)
        known = self._snapshots.get(key := hash((spec, snapshot.tobytes())))
        if known is not None and known[1].spec == spec and known[0].tobytes() == snapshot.tobytes():
            return known[1]
        value = Value(spec, self, self.recorder.value(spec), False, snapshot)
        self.recorder.constants.append(value.number)
        self.recorder.bindings[value.number] = snapshot
        self._snapshots[key] = snapshot, value
        return value

    def capture(self, array: Any) -> Value:
        """A value for a backend's array that the traced code reached by itself."""
        return self.adopt(self.parent.capture(array)) if self.parent else self.constant(to_host(array))

    def adopt(self, value: Value) -> Value:
        """`value` as one of this trace's."""
        if value.trace is self and self.open:
            return value
        check_alive(value.trace)
        check_alive(self)
        if value.trace is None:
            if value.varies or value.spec.shape:
                return self.capture(value.data)
            return self.record(Constant(to_host(value.data).flat[0]), ())
        if self.parent is None:
            raise TensorBackendError(
                f"this value belongs to another builder or trace (begun at {value.trace.began}). "
                f"A program can use only its own values.\n  at {user_site()}"
            )
        outer = self.parent.adopt(value)
        if outer.number not in self.closure:
            inner = Value(outer.spec, self, self.recorder.value(outer.spec), outer.varies, outer.data)
            inner.source, inner.position, inner.has_derivative = outer.source, outer.position, outer.has_derivative
            inner.side = outer.side
            self.closure[outer.number] = outer, inner
            self.root.note(inner)
        return self.closure[outer.number][1]

    def record(self, op: Op, operands: Sequence[Value], *, merge: bool = True) -> Any:
        """The value, or tuple of them, that `op` gives."""
        operands = [value if value.trace is self else self.adopt(value) for value in operands]
        check_alive(self)
        count = len(self.recorder.nodes)
        position, several = self.recorder.record(op, tuple([value.number for value in operands]), merge=merge)
        # In a body, checks of its sizes may have come first.
        results = self._results(position, operands, is_new=position >= count)
        return tuple(results) if several else results[0]

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """One of our functions, which has no effects but on the arrays that it is given."""
        return function(*args, **kwargs)

    def repeat(self, node: Node, specs: Sequence[Spec], operands: Sequence[Value]) -> list[Value]:
        """The results of a new node like `node`, which is of the program with those specs, on other operands."""
        operands = [self.adopt(value) for value in operands]
        results = tuple([self.recorder.value(specs[number]) for number in node.results])
        self.recorder.nodes.append(node._replace(operands=tuple([x.number for x in operands]), results=results))
        return self._results(len(self.recorder.nodes) - 1, operands, is_new=True)

    def _results(self, position: int, operands: Sequence[Value], *, is_new: bool) -> list[Value]:
        node = self.recorder.nodes[position]
        op = node.op
        varies = any(value.varies for value in operands) or bool(op.effects or symbols_in(op))
        source = self._source(position, operands)
        if self.parent is None and self.context is not None and not self.is_single_use:
            self._backlog.unrun.append(ref(source))
        for symbol, _, _ in node.binds:
            self._size_sources.setdefault(symbol, source)
            if self.parent is not None:
                self.homes[symbol.name] = self
        if op._checks or op.effects:
            if self.prunable < (Prunable.CHECKS_WITH_RESULTS if node.results and not op.effects else Prunable.ALL):
                self.recorder.optional.discard(position)
                self._must_run(source)
            elif is_new:
                self.recorder.optional.add(position)
        results = []
        has_derivative = self.tape is not None and any(value.has_derivative for value in operands)
        if (sides := self.root.sides) is not None:
            source.side = op.target if isinstance(op, Transfer) else _side_of(operands) or sides.making
        for index, number in enumerate(node.results):
            results.append(value := Value(self.recorder.specs[number], self, number, varies))
            value.source, value.position, value.side = source, index, source.side
            value.has_derivative = has_derivative and value.spec.dtype.kind in "fc"
        if is_new and self.tape is not None:
            self.tape.note(node, self.recorder.specs, operands, results)
        if is_new:
            self.root.count(op, results, self)
        return results

    def _source(self, position: int, operands: Sequence[Value]) -> Computation:
        return Computation(self.recorder.nodes[position], self.recorder.specs, operands)

    def note(self, traced: Any) -> None:
        """Told of each new array, size, `flat` and `flags`, and of each value of a body that shares an example."""

    def count(self, op: Op, results: list[Value], trace: Trace) -> None:
        """Told of each new node, of this trace or of one inside it."""

    def catch_up(self, values: Iterable[Value]) -> None:
        """A hint, between the parts of a long computation, that `values` are all that the next part needs."""

    def guard_view_guesses(self) -> None:
        """Guard a choice between a view and a copy only where a write, or the caller, could tell the two apart."""
        for relations, storages, site in self.view_guesses:
            if any(storage.written or storage.external is not None for storage in storages):
                for relation in relations:
                    self.guards._decide(relation, f"whether the reshape at {site} is a view")
        self.view_guesses.clear()

    def _compute(self, source: Computation, operands: list[Any], context: Context) -> list[Any]:
        if source.node.op.effects:
            raise refuse(f"Python looks at data that needs {name_of(source.node.op)}, which has effects")
        return self._run_node(source, operands, context)

    def _no_data(self) -> UnsupportedError:
        if (trace := CURRENT.get()) is not None and trace.is_rolled:
            return refuse("Python needs the value of something that depends on data, in a loop or a branch")
        return refuse(
            "Python needs the value of a traced array, and there is none here: a spec has no data, and the body of a "
            "loop runs many times. Use where, or trace with example arrays"
        )


def _side_of(operands: Sequence[Value]) -> Side | None:
    sides = {value.side for value in operands}
    return "device" if "device" in sides else "host" if "host" in sides else None


class made_current:
    """`trace` is the current one inside a `with`."""

    __slots__ = ("_token", "_trace")

    def __init__(self, trace: Trace | None) -> None:
        self._trace = trace

    def __enter__(self) -> None:
        self._token = CURRENT.set(self._trace)

    def __exit__(self, *exception: object) -> None:
        CURRENT.reset(self._token)


def innermost(trace: Trace) -> Trace:
    """Where what follows from a value of `trace` is recorded now."""
    current = CURRENT.get()
    return current if current is not None and current.root is trace.root and trace.open else trace


def check_alive(trace: Trace | None) -> None:
    if trace is not None and not trace.open:
        raise TensorBackendError(
            f"this traced value has outlived its trace (begun at {trace.began}). Return it from the traced function "
            f"instead of keeping it.\n  at {user_site()}"
        )


def current() -> Trace:
    """For code that runs only while something is traced."""
    trace = CURRENT.get()
    assert trace is not None
    return trace


def refuse(what: str) -> UnsupportedError:
    """The error for something that cannot be traced. `jit` answers it by running the function itself."""
    site = user_site()
    error = UnsupportedError(what + (f"\n  at {site}" if site and "\n  at " not in what else ""))
    trace = CURRENT.get()
    while trace is not None:
        trace.refusal = trace.refusal or error
        trace = trace.parent
    return error


def withdraw(earlier: UnsupportedError | None) -> None:
    """Take back a refusal that has been dealt with, leaving the one that came before."""
    trace = CURRENT.get()
    while trace is not None:
        trace.refusal, trace = earlier, trace.parent
