"""Runs a function on a tape, with marked arguments that otherwise behave as the caller's own."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.errors import DTypeError, TensorBackendError, UnsupportedError
from tensorbackend.frontend import labelled
from tensorbackend.frontend.labelled import LabelledTemplate as Template
from tensorbackend.ops.checks import Require
from tensorbackend.ops.elementwise import ChainMultiply
from tensorbackend.ops.transfer import Side
from tensorbackend.ops.views import inverse
from tensorbackend.program.sizes import Shape
from tensorbackend.program.spec import Spec
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import as_array, as_kept, constant, filled, is_numeric
from tensorbackend.tracing.layout import in_order, laid_out, memory_order
from tensorbackend.tracing.sides import inside, on_side, side_of
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import Prunable, Trace, Value, refuse
from tensorbackend.tracing.views import transposed
from tensorbackend.transforms import masks
from tensorbackend.transforms.direct import pull_directly
from tensorbackend.transforms.indeterminate import unknown
from tensorbackend.transforms.roots import plan_limits
from tensorbackend.transforms.rules import fitted
from tensorbackend.transforms.singularities import power_of, singularity
from tensorbackend.transforms.survey import Channel, Survey
from tensorbackend.transforms.sweeps import Entry, Forward, Reverse, Values, demanded, reached, replay
from tensorbackend.transforms.tape import Tape, detach, mark, tape_of, taping


@dataclass(frozen=True)
class Port:
    """An input or an output of a taped function: a value that holds an array's axes in `order`."""

    spec: Spec
    kind: Kind
    order: tuple[int, ...]
    side: Side | None

    @classmethod
    def of(cls, trace: Trace, x: Array) -> tuple[Port, Value]:
        """The port for `x`, and its value with the axes in the order of its memory."""
        order = memory_order(x)
        value = trace.adopt(in_order(x, order))
        # Until the function meets a device, all is the host's.
        return cls(value.spec, x._kind, order, "host" if trace.root.sides is None else side_of(x)), value

    @property
    def shape(self) -> Shape:
        """That of the array, as opposed to the value."""
        return tuple([self.spec.shape[axis] for axis in inverse(self.order)])

    def array(self, value: Value) -> Array:
        """An array like this one, from a value like this one's."""
        x = laid_out(on_side(value, self.side), self.order)
        x._kind = self.kind
        return x

    def value(self, array: Any, what: str) -> Value:
        """The reverse, for a tangent or a cotangent from the user."""
        return transposed(fitted(array, Spec(self.spec.dtype, self.shape), what), self.order)


@dataclass(frozen=True)
class Linearized:
    """A call that has been taped. Its derivatives can be taken any number of times."""

    entries: Sequence[Entry]
    values: Values
    active: set[int]
    inputs: list[tuple[Port, int]]
    """Each with its number on the tape."""
    input_nesting: Template
    outputs: list[tuple[Port, int]]
    output_nesting: Template
    rolled_outputs: Sequence[Value] = ()
    """See `Tape.rolled_outputs`."""

    def pull(self, trace: Trace, cotangents: Any) -> tuple[Any, ...]:
        with inside():
            leaves = self.output_nesting.leaves_of(cotangents, "cotangent")
            seeds = [
                (number, port.value(leaf, "the cotangent"))
                for (port, number), leaf in zip(self.outputs, leaves, strict=True)
                if leaf is not None and port.spec.dtype.kind in "fc"
            ]
            return self._nested(self._directly(trace, seeds) or self._recorded(trace, seeds))

    def gradient(self, trace: Trace) -> tuple[Any, ...]:
        """`pull` for one real output, and a cotangent of 1. No other derivative may follow it."""
        ((port, number),) = self.outputs
        with inside():
            count = len(self.values)
            if totals := self._directly(trace, [(number, None)], is_last=True):
                return self._nested(totals)
            if len(self.values) < count:
                replay(trace, self.entries, self.values)
            return self._nested(self._recorded(trace, [(number, constant(np.ones((), port.spec.dtype)))]))

    def _nested(self, totals: Sequence[Value]) -> tuple[Any, ...]:
        return self.input_nesting.filled([port.array(x) for (port, _), x in zip(self.inputs, totals, strict=True)])

    def _directly(
        self, trace: Trace, seeds: Sequence[tuple[int, Value | None]], *, is_last: bool = False
    ) -> list[Value] | None:
        inputs = [number for _, number in self.inputs]
        return pull_directly(trace, self.entries, self.values, self.active, seeds, inputs, is_last=is_last)

    def _recorded(self, trace: Trace, seeds: list[tuple[int, Value]]) -> list[Value]:
        plan_limits(survey := self._survey(trace))
        looks_near = any(x.singularity and (x.has_limit or trace.tape) for link in survey.links for x in link.results)
        sweep = Reverse(trace, self._values_in(trace) if looks_near else self.values, self.active, survey)
        for number, seed in seeds:
            sweep.add(number, seed)
        sweep.run(self.entries)
        self._unroll_if_nan(trace, survey, totals := [sweep.total(number) for _, number in self.inputs])
        return totals

    @inside()
    def push(self, trace: Trace, tangents: Any) -> Any:
        leaves = self.input_nesting.leaves_of(tangents, "tangents")
        given = {n: port.value(leaf, "a tangent") for (port, n), leaf in zip(self.inputs, leaves, strict=True)}
        needed = demanded(self.entries, self.active, [number for _, number in self.outputs])
        sweep = Forward(trace, dict(self.values), given, needed, self._survey(trace, is_forward=True))
        sweep.run(self.entries)
        self._warn_as_in_reverse(trace)
        self._unroll_if_nan(trace, sweep.survey, totals := [self._checked_tangent(sweep, n) for _, n in self.outputs])
        return self.output_nesting.filled([port.array(x) for (port, _), x in zip(self.outputs, totals, strict=True)])

    def _unroll_if_nan(self, trace: Trace, survey: Survey, derivatives: list[Value]) -> None:
        """Limits at roots are not found across a loop's turns. If that gives a NaN, Python takes over the call."""
        rolled_outputs = list(self.rolled_outputs)
        if not rolled_outputs and any(x.is_suspect for link in survey.links for x in link.results):
            rolled_outputs = [self.values[n] for _, n in self.outputs] * any(entry.is_rolled for entry in self.entries)
        if (outer := tape_of(trace)) is not None:
            outer.rolled_outputs += rolled_outputs
        elif rolled_outputs and trace.root.can_retrace:
            is_finite = reduce(xp.logical_and, [xp.all(xp.isfinite(wrap(x))) for x in rolled_outputs])
            has_nan = reduce(xp.logical_or, [xp.any(xp.isnan(wrap(x))) for x in derivatives])
            Require("body", "a derivative is NaN at a root, and may not be once unrolled")(~(is_finite & has_nan))

    def _values_in(self, trace: Trace) -> Values:
        """At a root a sweep looks at the ops near it, in its own trace. In a body, they have to be recorded again."""
        if all(self.values[number].trace is trace for _, number in self.inputs):
            return self.values
        made = {number for entry in self.entries for number in entry.results}
        made.difference_update(*[entry.kept for entry in self.entries])
        values = {number: value for number, value in self.values.items() if number not in made}
        replay(trace, self.entries, values)
        return values

    def _survey(self, trace: Trace, *, is_forward: bool = False) -> Survey:
        outer = tape_of(trace)
        survey = Survey(1 if outer is None else outer.depth + 1, is_forward=is_forward)
        if any(singularity(op, power_of(op)) for entry in self.entries for op in entry.ops()):
            survey.constant_of = lambda n: wrap(self.values[n])._repeated_number() if n in self.values else None
            for _, number in self.inputs:
                survey[number].is_active = True
            for entry in self.entries:
                entry.outline(survey)
            survey.finish([number for _, number in self.outputs])
        return survey

    def _checked_tangent(self, sweep: Forward, number: int) -> Value:
        """The tangent of an output, with NaN for what a singularity may have hidden."""
        tangent = wrap(sweep.total(number))
        if (lost := sweep.mask(number, Channel.LOST)) is not None:
            tangent = xp.where(lost & xp.isfinite(tangent), math.nan, tangent)
        if (lost := sweep.mask(number, Channel.LOST_HIGHER)) is not None:
            nan = xp.astype(xp.where(lost, math.nan, 0), tangent.dtype)
            moved = xp.broadcast_to(xp.astype(self._displacement(sweep.trace), tangent.dtype), tangent.shape)
            tangent = tangent + ChainMultiply()(nan, moved)
        return tangent._value

    def _displacement(self, trace: Trace) -> Array:
        """Zero, with derivatives of NaN along all that the function reads."""
        made = {number for entry in self.entries for number in entry.results}
        total = xp.asarray(0.0)
        for number in sorted({number for entry in self.entries for number in entry.operands} - made):
            if (x := wrap(self.values[number])).dtype.kind in "fc":
                step = xp.where(xp.isfinite(x), x - wrap(detach(trace, x._value)), 0)
                total = total + xp.real(xp.sum(unknown(masks.full(x), step, 2, keeps_value=True)))
        return total

    def _warn_as_in_reverse(self, trace: Trace) -> None:
        """Some rules warn if certain results are used, which only cotangents can tell. Only that is ever run."""
        warns = [any(getattr(op, "_vjp_warns", False) for op in entry.ops()) for entry in self.entries]
        if True not in warns:
            return
        sweep = Reverse(trace, self.values, self.active)
        for port, number in self.outputs:
            sweep.add(number, filled(port.spec.shape, constant(np.ones((), port.spec.dtype)))._value)
        with suppress(UnsupportedError):
            sweep.run(self.entries[warns.index(True) :], Prunable.NONE)


def linearize(
    trace: Trace,
    f: Callable[..., Any],
    args: Sequence[Any],
    positions: Sequence[int],
    *,
    has_aux: bool,
    check: Callable[[Any], None] = lambda output: None,
) -> tuple[Any, Any, Linearized]:
    """The output of `f(*args)`, its auxiliary one, and the call as a function of the arguments at `positions`."""
    for position in positions:
        _require_differentiable(args[position], position)
    # Marks belong on an enclosing tape, which must see through them, and not on ours.
    marked = _MarkedArguments(trace, args, positions)
    try:
        with taping(trace) as tape:
            given = dict(zip(positions, marked.nested(), strict=True))
            output, aux = f(*[given.get(position, argument) for position, argument in enumerate(args)]), None
            if has_aux:
                output, aux = _split_aux(output)
            check(labelled.unlabelled(output))
            leaves, output_nesting = Template.of(output, _is_inexact)
            outputs = [Port.of(trace, as_kept(leaf)) for leaf in leaves]
    except Exception:
        if trace.refusal is None and trace.open:
            with suppress(TensorBackendError):
                marked.write_back(tape)  # What was done before the function's own error stays done.
        raise
    if trace.refusal is not None:
        raise trace.refusal
    marked.write_back(tape)
    values = {value.number: value for _, value in marked.ports + outputs} | tape.values
    active = reached(tape.entries, [value.number for _, value in marked.ports])
    ins, outs = ([(port, value.number) for port, value in ports] for ports in (marked.ports, outputs))
    return (
        output,
        aux,
        Linearized(tape.entries, values, active, ins, marked.nesting, outs, output_nesting, tape.rolled_outputs),
    )


def _split_aux(output: Any) -> tuple[Any, Any]:
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise DTypeError("with has_aux=True, the function must return a pair: the output and the auxiliary data")
    return output[0], output[1]


def _is_inexact(leaf: Any) -> bool:
    return is_numeric(leaf) and type(leaf) not in (int, SymInt) and as_array(leaf).dtype.kind in "fc"


def _require_differentiable(argument: Any, position: int) -> None:
    if type(argument) is Array and argument.dtype.kind in "fc":
        return
    leaves, template = Template.of(argument, _is_inexact)
    for place, leaf in enumerate(leaves):
        if not is_numeric(leaf):
            kind, advice = type(leaf).__name__, "Pass arrays and floats, in tuples, lists, dicts and dataclasses."
        elif (dtype := as_array(leaf).dtype if type(leaf) is not int else np.dtype(int)).kind not in "fc":
            kind, advice = f"{dtype.name} ({'a bool' if dtype.kind == 'b' else 'an integer'})", "Convert it to floats."
        else:
            continue
        name = template.names(f"argument {position}")[place]
        raise DTypeError(f"cannot differentiate with respect to {name}, which is {kind}. {advice}")


class _MarkedArguments:
    def __init__(self, trace: Trace, given: Sequence[Any], positions: Sequence[int]) -> None:
        self._trace, args = trace, tuple([given[position] for position in positions])
        self._others = [argument for position, argument in enumerate(given) if position not in positions]
        self.ports: list[tuple[Port, Value]] = []
        self._originals: list[tuple[Array, Value]] = []
        self._leaves, self.nesting = Template.of(args, _is_inexact)
        self._marks = list(map(self._marked, self._leaves))
        self._args = args
        self._containers: list[tuple[Any, Any, Any]] = []
        self._unchanged: list[tuple[Any, Callable[[], bool]]] = []

    def nested(self) -> tuple[Any, ...]:
        """Call it on the tape: putting labels on an array runs a library's code, which must keep the marks."""
        marks = set(map(id, self._marks))
        tree = self.nesting.filled(self._marks)
        if self.nesting.nesting.num_nodes > 1 + len(marks):
            tree = nested.sharing(self._args, tree, lambda x: id(x) in marks or labelled.is_labelled(x))
        for given, own in _containers(self._args, tree):
            before = labelled.Copy(given, own) if labelled.is_labelled(own) else _contents(own)
            self._containers.append((given, own, before))
            if not labelled.is_labelled(own):
                self._unchanged.append((given, _watched(given)))
        return tree

    def _marked(self, leaf: Any) -> Array:
        x = as_kept(leaf)
        port, value = Port.of(self._trace, x)
        self.ports.append((port, value := mark(self._trace, value)))
        self._originals.append((x, x._storage.value))
        marked = port.array(value)
        marked._writeable = x._writeable
        return marked

    def write_back(self, tape: Tape) -> None:
        """Do to the caller's arrays and containers what was done to their stand-ins."""
        for x, before in self._originals:
            if x._storage.written and x._storage.value is not before:
                raise refuse("cannot follow a write to a differentiated argument through another name for its memory")
        for (x, before), marked in zip(self._originals, self._marks, strict=True):
            if not marked._storage.written:
                continue
            sharers = sum(other._storage is x._storage for other, _ in self._originals)
            if sharers > 1 or (before.trace is self._trace and before.number in tape.values):
                raise refuse("cannot follow a write to a differentiated argument whose memory has another name too")
            if x._kind is Kind.SCALAR:
                x[...] = marked
            else:
                x._write(marked._value)
        if not self._containers:
            return
        for given, is_unchanged in self._unchanged:
            if not is_unchanged():
                kind = given.__class__.__name__
                raise refuse(f"cannot follow a change to a differentiated {kind} through another name for it")
        pairs = [*zip(self._leaves, self._marks, strict=True), *[pair[:2] for pair in self._containers]]
        originals = {id(own): given for given, own in pairs}
        for given, own, parts in self._containers:
            if type(parts) is labelled.Copy:
                parts.write_back()
                continue
            now = _contents(own)
            if nested.are_identical(nested.parts_of(now), nested.parts_of(parts)):  # type: ignore[arg-type]
                continue
            if sum(other is given for other in [*self._others, *[pair[0] for pair in self._containers]]) > 1:
                kind = given.__class__.__name__
                raise refuse(f"cannot follow a change to a differentiated {kind} that is passed more than once")
            if type(now) is not dict:
                nested.refill(given, [originals.get(id(part), part) for part in now])
                continue
            for name in [name for name in parts if name not in now]:
                delattr(given, name)
            for name in [name for name in now if name not in parts or now[name] is not parts[name]]:
                setattr(given, name, originals.get(id(now[name]), now[name]))


def _contents(container: Any) -> Any:
    return nested.attributes_of(container) if (parts := nested.parts_of(container)) is None else parts


def _watched(container: Any) -> Callable[[], bool]:
    """Tells later whether it is as it is now. A shadow is not read again: an outside call gives it new items."""
    if (state := nested.state_of(container)) is None:
        parts = nested.parts_of(_contents(container)) or []
        return lambda: nested.are_identical(parts, nested.parts_of(_contents(container)) or [])
    edits, stored = getattr(state, "_edits", 0), {id(x): x for x in state.pending(container)}
    return lambda: edits == getattr(state, "_edits", 0) and all(id(x) in stored for x in state.pending(container))


def _containers(given: Any, own: Any) -> Iterator[tuple[Any, Any]]:
    """Each list, dict, dataclass or labelled array of the caller's, with the copy that the function gets."""
    if type(own) is Array or own is given:
        return
    if labelled.is_labelled(own):
        yield given, own
    elif (attributes := nested.attributes_of(own)) is not None:
        yield given, own
        for name, part in attributes.items():
            yield from _containers(getattr(given, name), part)
    if isinstance(own, list | dict | deque):
        yield given, own
    if isinstance(own, list | dict | deque | tuple):
        for key in own if isinstance(own, dict) else range(len(own)):
            yield from _containers(given[key], own[key])
