"""Derivatives that the user overrides: with a rule of their own, or with zero."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, Self
from weakref import ref

import numpy as np
import optree

from tensorbackend.errors import DTypeError, UnsupportedError
from tensorbackend.frontend import followed, labelled, reach
from tensorbackend.frontend.leaves import is_native_array
from tensorbackend.frontend.wrappers import P, R, Wrapper, require_callable
from tensorbackend.ops.views import Copy
from tensorbackend.program.sizes import Size
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import as_kept, constant
from tensorbackend.tracing.storage import Link
from tensorbackend.tracing.symint import SymInt, public, trace_in
from tensorbackend.tracing.trace import CURRENT, Trace, Value, made_current
from tensorbackend.transforms.cotangents import zeros
from tensorbackend.transforms.indeterminate import pull_masks
from tensorbackend.transforms.linearize import Port
from tensorbackend.transforms.rules import require_count
from tensorbackend.transforms.survey import Survey
from tensorbackend.transforms.sweeps import Reverse, Values
from tensorbackend.transforms.tape import Tape, Transposed, detach, tape_of

_ORDERS_LEFT: ContextVar[Mapping[CustomVjp, int]] = ContextVar("tensorbackend.orders", default=MappingProxyType({}))
"""A forward rule usually calls its own function. This is what ends the recursion."""


def stop_gradient(x: R) -> R:
    """The values of `x`, which may be nested, as constants to every derivative. Its float arrays are copies."""

    def stopped(leaf: Any) -> Any:
        trace = CURRENT.get() or trace_in(leaf)
        frontend = None if trace is None or type(leaf) is Array else trace.root.frontend
        if labelled.is_labelled(leaf):
            if frontend is None:
                return leaf.copy()
            arrays, labels = labelled.Labels.of(leaf)
            return labels.around(list(map(stopped, arrays)))
        if frontend is not None and reach.holds_derivative(frontend, leaf):
            raise DTypeError(f"stop_gradient cannot look inside a {leaf.__class__.__name__}. Pass it the arrays")
        if not (type(leaf) is Array or is_native_array(leaf)) or getattr(leaf.dtype, "kind", "f") not in "fc":
            return leaf
        if trace is None or type(leaf) is not Array:
            return copy.copy(leaf)  # As in a trace, where a write to one does not reach the other.
        port, value = Port.of(trace, leaf)
        return port.array(detach(trace, value))

    return nested.rebuilt(stopped, x)


def custom_vjp(f: Callable[P, R], nondiff_argnums: Sequence[int] = ()) -> CustomVjp[P, R]:
    """`f`, with the derivative that `.defvjp(forward, backward)` then gives it.

    `forward(*args)` returns the output of `f` and any residuals. `backward(residuals, cotangent)` returns a tuple with
    a cotangent, or None, for each argument. Those at `nondiff_argnums` get none, and are passed to `backward` first.
    """
    return CustomVjp(f, nondiff_argnums)


class CustomVjp(Wrapper, Generic[P, R]):
    def __init__(self, f: Callable[P, R], nondiff_argnums: Sequence[int]) -> None:
        super().__init__(f)
        self._fixed = tuple(sorted(nondiff_argnums))
        self._name = getattr(f, "__name__", "the function")
        self._forward_rule: Callable[..., Any] | None = None
        self._backward: Callable[..., Any] | None = None

    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> Self:
        """Set the derivative."""
        require_callable(forward)
        require_callable(backward)
        self._forward_rule, self._backward = forward, backward
        return self

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        trace = CURRENT.get()
        tape = None if trace is None else tape_of(trace)
        if trace is None or tape is None or not (orders := _ORDERS_LEFT.get().get(self, tape.depth)):
            return followed(self._f)(*args, **kwargs)
        arguments, operands = _Tree.of(trace, given := self._by_position(args, kwargs))
        # The forward rule runs between two stops, where it may hand its data to any code.
        stand_ins = arguments.read_only([detach(trace, x) for x in operands])
        sources = {x._storage: (own, not own._view) for x, own in zip(_arrays(stand_ins), _arrays(given), strict=True)}
        output, residuals = self._forward(stand_ins, 0)
        if orders > 1:
            # The backward rule will be differentiated too, so the residuals need their own derivatives.
            residuals = self._forward(arguments.read_only(operands), orders - 1)[1]
        outputs, computed = _Tree.of(trace, output := nested.rebuilt(as_kept, output))
        results = [detach(trace, value) for value in computed]
        for value in results:
            value.varies = value.has_derivative = True
        kept, saved = _Tree.of(trace, residuals)
        saved = [trace.record(Copy(), [value], merge=False) for value in saved]
        call = _Signature(self._name, self._backward, self._fixed, arguments, outputs, kept)
        Custom.append(tape, call, operands, computed, saved, results)
        answer = outputs.filled(results)
        for x, result in zip(_arrays(output), _arrays(answer), strict=True):
            source, is_whole = sources.setdefault(x._storage, (result, not x._view))
            if source is not result and result._kind is Kind.ARRAY:
                _share(trace, result, source, is_whole=is_whole and not x._view)
        return answer

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if not kwargs and not getattr(inspect.unwrap(self), "__defaults__", None):
            return args
        bound = inspect.signature(self).bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise DTypeError(f"{self._name} has a custom derivative, so it can take no keyword-only arguments")
        return bound.args

    def _forward(self, args: tuple[Any, ...], orders: int) -> tuple[Any, Any]:
        """The output and the residuals. A call of this function inside the rule is good for so many derivatives."""
        if self._forward_rule is None:
            return followed(self._f)(*args), None
        token = _ORDERS_LEFT.set({**_ORDERS_LEFT.get(), self: orders})
        try:
            answer = followed(self._forward_rule)(*args)
        finally:
            _ORDERS_LEFT.reset(token)
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise DTypeError(f"the forward rule of {self._name} must return a pair: the output and the residuals")
        return answer[0], answer[1]


def _arrays(tree: Any) -> list[Array]:
    return [leaf for leaf in nested.flatten(tree)[0] if type(leaf) is Array]


def _share(trace: Trace, result: Array, source: Array, *, is_whole: bool) -> None:
    """The two are one memory with two derivatives. A write reaches the other, or is refused if they differ in form."""
    ends: list[tuple[Any, bool]] = [(source._storage, is_whole)]
    for link in source._storage.links(trace):
        other = link.other() if link.storage() is source._storage else link.storage()
        ends.append((other, is_whole and link.view == () and not link.condition._value.varies))
    result._writeable, result._storage.unwritable = source._writeable, source._storage.unwritable
    with made_current(trace.root):
        always = wrap(constant(np.array(True)), Kind.NUMBER)
    for storage, is_alike in ends:
        kept = trace.root.frontend and trace.root.frontend.arrays_over(storage)
        trace.links.append(Link(ref(result._storage), ref(storage), () if is_alike else None, always, kept))


class _Tree(NamedTuple):
    """A nested value without its traced arrays, so that it can be made again in another trace."""

    nesting: optree.PyTreeSpec
    leaves: list[Any]
    """With a port for each traced array, and an extent for each traced size."""

    @classmethod
    def of(cls, trace: Trace, tree: Any) -> tuple[_Tree, list[Value]]:
        leaves, nesting = nested.flatten(tree)
        values = []
        for position, leaf in enumerate(leaves):
            if type(leaf) is SymInt:
                leaves[position] = leaf._extent
            elif type(leaf) is Array:
                leaves[position], value = Port.of(trace, leaf)
                values.append(value)
        return cls(nesting, leaves), values

    def filled(self, values: Sequence[Value]) -> Any:
        remaining = iter(values)
        return self.nesting.unflatten(
            [x.array(next(remaining)) if type(x) is Port else public(x) if type(x) is Size else x for x in self.leaves]
        )

    def read_only(self, values: Sequence[Value]) -> Any:
        tree = self.filled(values)
        for leaf in nested.flatten(tree)[0]:
            if type(leaf) is Array:
                leaf._storage.unwritable = "a function with a custom derivative received"
        return tree


class _Signature(NamedTuple):
    """All of one call but its values."""

    name: str
    backward: Callable[..., Any] | None
    fixed: tuple[int, ...]
    arguments: _Tree
    outputs: _Tree
    residuals: _Tree


@dataclass(frozen=True, eq=False)
class Custom(Transposed):
    """Leads from a call's arguments to its results, past the stops around the forward rule."""

    call: _Signature
    operands: tuple[int, ...]
    computed: tuple[int, ...]
    """What the forward rule gave, before the second stop."""
    saved: tuple[int, ...]
    results: tuple[int, ...]
    may_raise = True

    @classmethod
    def append(cls, tape: Tape, call: _Signature, *groups: Sequence[Value]) -> None:
        entry = cls(call, *[tuple([value.number for value in group]) for group in groups])
        tape.append(entry, [value for group in groups for value in group])

    @property
    def reads(self) -> tuple[int, ...]:
        return self.operands + self.computed + self.saved + self.results

    @property
    def unproven(self) -> str:
        return f"the backward rule of {self.call.name}"

    def activate(self, active: set[int]) -> None:
        if not active.isdisjoint(self.computed):
            raise UnsupportedError(
                f"{self.call.name} has a custom derivative, which would miss a differentiated value that it reads from "
                "outside. Pass that value as an argument."
            )
        if not active.isdisjoint(self.operands):
            ports = zip(self.results, self.call.outputs.leaves, strict=True)
            active.update([number for number, port in ports if port.spec.dtype.kind in "fc"])

    def outline(self, survey: Survey) -> None:
        survey.add(None, self.operands, self.results)

    def again(self, trace: Trace, values: Values) -> None:
        if (tape := tape_of(trace)) is not None:
            groups = self.operands, self.computed, self.saved, self.results
            self.append(tape, self.call, *[[trace.adopt(values[number]) for number in group] for group in groups])

    def pull(self, sweep: Reverse) -> None:
        call = self.call
        if call.backward is None:
            raise UnsupportedError(f"{call.name} has no derivative yet: call {call.name}.defvjp(forward, backward)")
        arrived, has_zeros = sweep.take(self.results)
        start, pulled = len(sweep.trace.recorder.nodes), []
        cotangents = [value or zeros(port.spec) for value, port in zip(arrived, call.outputs.leaves, strict=True)]
        if sweep.trace.tape is None:
            cotangents = [detach(sweep.trace, value) for value in cotangents]
        args = call.arguments.filled([sweep.values[number] for number in self.operands])
        residuals = call.residuals.filled([sweep.values[number] for number in self.saved])
        terms = followed(call.backward)(*[args[i] for i in call.fixed], residuals, call.outputs.filled(cotangents))
        require_count(terms, len(args) - len(call.fixed), self.unproven)
        for number, (position, port, term) in zip(self.operands, self._by_operand(list(terms)), strict=True):
            if number in sweep.active and position in call.fixed:
                raise UnsupportedError(f"argument {position} of {call.name} is differentiated, but in nondiff_argnums")
            if number in sweep.active and term is not None:
                what = f"the cotangent from {self.unproven} for argument {position}"
                pulled.append((number, port.value(term, what)))
        sweep.note_rule(self, start, cotangents, [value for _, value in pulled])
        for number, value in pulled:
            sweep.add(number, value, has_zeros=has_zeros)
        pull_masks(sweep, self, arrived)

    def _by_operand(self, terms: list[Any]) -> Iterator[tuple[int, Port, Any]]:
        """For each operand: the argument that it is in, its port, and what the backward rule gave for it."""
        leaves = iter(self.call.arguments.leaves)
        for position, argument in enumerate(self.call.arguments.nesting.children()):
            term = None if position in self.call.fixed else terms.pop(0)
            what = f"cotangent from {self.unproven} for argument {position}"
            for part in [None] * argument.num_leaves if term is None else nested.leaves_like(argument, term, what):
                if type(leaf := next(leaves)) is Port:
                    yield position, leaf, part
