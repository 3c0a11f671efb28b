"""Derivatives that the user overrides: with a rule of their own, or with zero."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import optree

from tensorbackend.autodiff.cotangents import zeros
from tensorbackend.autodiff.linearize import Port, leaves_like
from tensorbackend.autodiff.rules import require_count
from tensorbackend.autodiff.sweeps import Reverse, Values
from tensorbackend.autodiff.tape import Transposed, detach, tape_of
from tensorbackend.capture import reaching
from tensorbackend.capture.wrappers import Wrapper, require_callable
from tensorbackend.errors import DTypeError, UnsupportedError
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import as_kept
from tensorbackend.tracing.symint import trace_in
from tensorbackend.tracing.trace import CURRENT, Trace, Value


def stop_gradient(x: Any) -> Any:
    """The values of `x`, which may be nested, as constants to every derivative. Treat them as read-only."""

    def stopped(leaf: Any) -> Any:
        trace = (CURRENT.get() or trace_in(leaf)) if type(leaf) is Array else None
        if trace is None or leaf.dtype.kind not in "fc":
            return leaf
        port, value = Port.of(trace, leaf)
        return port.array(detach(trace, value))

    return optree.tree_map(stopped, x)


def custom_vjp(f: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> CustomVjp:
    """`f`, with the derivative that `.defvjp(forward, backward)` then gives it.

    `forward(*args)` returns the output of `f` and any residuals. `backward(residuals, cotangent)` returns a tuple with
    a cotangent, or None, for each argument. Those at `nondiff_argnums` get none, and are passed to `backward` first.
    """
    return CustomVjp(f, nondiff_argnums)


class CustomVjp(Wrapper):
    def __init__(self, f: Callable[..., Any], nondiff_argnums: Sequence[int]) -> None:
        super().__init__(f)
        self._fixed = tuple(sorted(nondiff_argnums))
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> Self:
        """Set the derivative."""
        require_callable(forward)
        require_callable(backward)
        self._rules = forward, backward
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trace = CURRENT.get()
        if trace is None or (tape := tape_of(trace)) is None:
            return reaching(self._f)(*args, **kwargs)
        bound = inspect.signature(self).bind(*args, **kwargs) if kwargs or _has_defaults(self) else None
        if bound is not None:
            bound.apply_defaults()
        name = getattr(self, "__name__", "the function")
        if bound is not None and bound.kwargs:
            raise DTypeError(f"{name} has a custom derivative, so it can take no keyword-only arguments")
        leaves, nesting = optree.tree_flatten(args if bound is None else bound.args)  # type: ignore[arg-type]
        found = {i: Port.of(trace, leaf) for i, leaf in enumerate(leaves) if type(leaf) is Array}
        template = [found[i][0] if i in found else leaf for i, leaf in enumerate(leaves)]
        operands = [value for _, value in found.values()]
        detached = [detach(trace, value) for value in operands]
        outputs, output_nesting = optree.tree_flatten(reaching(self._f)(*_arguments(nesting, template, detached)))
        ports, computed = zip(*[Port.of(trace, as_kept(x)) for x in outputs], strict=True) if outputs else ((), ())
        results = [detach(trace, value) for value in computed]
        for value in results:
            value.varies = True
        call = _Call(name, self._rules, self._fixed, nesting, template, output_nesting, ports)
        tape.append(_Custom.over(call, operands, detached, computed, results), [*operands, *detached, *computed])
        return output_nesting.unflatten([port.array(value) for port, value in zip(ports, results, strict=True)])


def _has_defaults(f: Any) -> bool:
    return bool(getattr(inspect.unwrap(f), "__defaults__", None))


def _arguments(nesting: optree.PyTreeSpec, template: Sequence[Any], values: Sequence[Value]) -> Any:
    """The arguments of a call, with read-only arrays of `values` in the places of the ports."""
    remaining = iter(values)
    leaves = [item.array(next(remaining)) if type(item) is Port else item for item in template]
    for leaf, item in zip(leaves, template, strict=True):
        if type(item) is Port:
            leaf._storage.pinned = "a function with a custom derivative received"
    return nesting.unflatten(leaves)


@dataclass(frozen=True)
class _Call:
    """All of one call but its values."""

    name: str
    rules: tuple[Callable[..., Any], Callable[..., Any]] | None
    fixed: tuple[int, ...]
    nesting: optree.PyTreeSpec
    template: Sequence[Any]
    """The leaves of the arguments, with a port for each array."""
    output_nesting: optree.PyTreeSpec
    outputs: Sequence[Port]


@dataclass(frozen=True, eq=False)
class _Custom(Transposed):
    """Leads from a call's arguments to its results. The function itself ran between two stops.

    The forward rule runs only when a cotangent arrives. What it shares with the function is merged, and a call of the
    function inside it gets the custom derivative again, at the next order.
    """

    call: _Call
    arguments: tuple[int, ...]
    detached: tuple[int, ...]
    computed: tuple[int, ...]
    """What the function gave, before the second stop."""
    results: tuple[int, ...]

    @classmethod
    def over(cls, call: _Call, *groups: Sequence[Value]) -> _Custom:
        return cls(call, *[tuple([value.number for value in group]) for group in groups])

    @property
    def operands(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.arguments

    @property
    def unproven(self) -> str:
        return f"the backward rule of {self.call.name}"

    def activate(self, active: set[int]) -> None:
        if not active.isdisjoint(self.computed):
            raise UnsupportedError(
                f"{self.call.name} has a custom derivative, which would miss a differentiated value that it reads from "
                "outside. Pass that value as an argument."
            )
        if not active.isdisjoint(self.arguments):
            ports = zip(self.results, self.call.outputs, strict=True)
            active.update([number for number, port in ports if port.spec.dtype.kind in "fc"])

    def again(self, trace: Trace, values: Values) -> None:
        if (tape := tape_of(trace)) is not None:
            numbers = self.arguments, self.detached, self.computed, self.results
            groups = [[trace.adopt(values[number]) for number in group] for group in numbers]
            tape.append(self.over(self.call, *groups), [value for group in groups for value in group])

    def pull(self, sweep: Reverse) -> None:
        call, trace = self.call, sweep.trace
        if call.rules is None:
            raise UnsupportedError(f"{call.name} has no derivative yet: call {call.name}.defvjp(forward, backward)")
        forward, backward = map(reaching, call.rules)
        # Unless this pass is differentiated in turn, the rules need no more than data, and may hand them to any code.
        is_last = trace.tape is None
        values = [sweep.values[number] for number in (self.detached if is_last else self.arguments)]
        args = _arguments(
            call.nesting,
            call.template,
            [detach(trace, x) if x.varies and is_last and trace.is_single_use else x for x in values],
        )
        answer = forward(*args)
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise DTypeError(f"the forward rule of {call.name} must return a pair: the output and the residuals")
        arrived, gaps = sweep.take(self.results)
        totals = [value or zeros(port.spec) for value, port in zip(arrived, call.outputs, strict=True)]
        cotangents = [
            port.array(detach(trace, x) if is_last else x) for port, x in zip(call.outputs, totals, strict=True)
        ]
        terms = backward(*[args[i] for i in call.fixed], answer[1], call.output_nesting.unflatten(cotangents))
        require_count(terms, len(args) - len(call.fixed), self.unproven)
        self._add(sweep, list(terms), gaps)

    def _add(self, sweep: Reverse, terms: list[Any], gaps: bool) -> None:
        call, numbers = self.call, iter(self.arguments)
        for position, argument in enumerate(call.nesting.children()):
            term = None if position in call.fixed else terms.pop(0)
            what = f"cotangent that {self.unproven} gave for argument {position}"
            leaves = [None] * argument.num_leaves if term is None else leaves_like(argument, term, what)
            start = sum(other.num_leaves for other in call.nesting.children()[:position])
            for item, leaf in zip(call.template[start:], leaves, strict=False):
                if type(item) is not Port or (number := next(numbers)) not in sweep.active:
                    continue
                if position in call.fixed:
                    raise UnsupportedError(
                        f"argument {position} of {call.name} is differentiated, but in nondiff_argnums"
                    )
                sweep.add(number, None if leaf is None else item.value(leaf, f"the {what}"), gaps=gaps)
