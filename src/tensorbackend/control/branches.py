"""A choice between two functions, of which only one runs, and its derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tensorbackend.control.bodies import Body
from tensorbackend.control.compound import Compound, positions_in, pushed, slots
from tensorbackend.errors import DTypeError, ShapeError
from tensorbackend.frontend import followed, traced_call
from tensorbackend.frontend.wrappers import require_callable
from tensorbackend.ops.control import If
from tensorbackend.program.dtypes import BOOL, DType
from tensorbackend.program.spec import Spec
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import as_kept, cast, is_numeric
from tensorbackend.tracing.layout import failure
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.tracing.ufuncs import weak_type
from tensorbackend.transforms.rules import require_like
from tensorbackend.transforms.sweeps import Forward, Reverse


def cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands)` if `pred` is true, and else `false_fun(*operands)`.

    Both are traced, and must give the same nesting, shapes and dtypes; only one is run. They may write to the
    operands, which are their own copies.
    """
    require_callable(true_fun)
    require_callable(false_fun)

    def call(trace: Trace, pred: Any, operands: tuple[Any, ...]) -> Any:
        choice = trace.adopt(truth_of(pred, "the predicate of a cond"))
        first, second = _both(trace, choice, (true_fun, false_fun), operands)
        if first.nesting != second.nesting:
            raise DTypeError(f"the branches of a cond must give one nesting, not {first.nesting} and {second.nesting}")
        first, second = first.beside(second), second.beside(first)
        for position, (one, other) in enumerate(zip(first.body.outputs, second.body.outputs, strict=True)):
            require_like(other.spec, one.spec, f"to match the true branch, result {position} of the false one")
        values = _record(trace, choice, first.body, second.body)
        kinds = [b if a is Kind.NUMBER else a for a, b in zip(first.kinds, second.kinds, strict=True)]
        return first.nesting.unflatten(map(wrap, values, kinds))

    return traced_call(call, pred, operands)


def truth_of(condition: Any, what: str) -> Value:
    if not is_numeric(condition):
        raise DTypeError(f"{what} must be one bool, not a {type(condition).__name__}")
    x = as_kept(condition)
    if x.ndim:
        raise failure(ShapeError("must be one bool. Use any or all."), what, x)
    return cast(x, BOOL)._value


def _adopted(trace: Trace, leaf: Any) -> Any:
    return wrap(trace.adopt(leaf._value), leaf._kind) if type(leaf) is Array else leaf


class _Branch:
    """One of the user's functions, traced. Python numbers among its results take `dtypes`, if they can."""

    def __init__(self, trace: Trace, f: Callable[..., Any], operands: Any, dtypes: Sequence[DType | None] = ()) -> None:
        self._again = partial(_Branch, trace, f, operands)

        def function(inner: Trace, _: list[Value]) -> list[Value]:
            own = nested.mapped(lambda x: _adopted(inner, x), operands, copies=True)
            leaves, self.nesting = nested.flatten(followed(f)(*own))
            self._weak = [bool(weak_type(leaf)) for leaf in leaves]
            arrays = list(map(as_kept, leaves, dtypes or [None] * len(leaves)))
            self.kinds = [x._kind for x in arrays]
            return [x._value for x in arrays]

        self.body = Body(trace, [Spec(BOOL)], function)

    def beside(self, other: _Branch) -> _Branch:
        """This branch, traced again if a Python number that it gives should have the other's dtype."""
        dtypes = [value.spec.dtype for value in other.body.outputs]
        ours = zip(self._weak, self.body.outputs, dtypes, strict=True)
        return self._again(dtypes) if any(weak and value.spec.dtype != dtype for weak, value, dtype in ours) else self


def _both(trace: Trace, choice: Value, functions: Sequence[Callable[..., Any]], operands: Any) -> list[_Branch]:
    """One that is sure not to run may raise, as `x[i]` does under `i < len(x)`. The other then stands in."""
    if choice.varies:
        return [_Branch(trace, function, operands) for function in functions]
    taken = 0 if trace.example(choice) else 1
    branches = [_Branch(trace, functions[taken], operands)] * 2
    with suppress(IndexError, ArithmeticError, ValueError):
        branches[1 - taken] = _Branch(trace, functions[1 - taken], operands)
    return branches


def _record(trace: Trace, choice: Value, if_true: Body, if_false: Body) -> tuple[Value, ...]:
    return _IfEntry.record(trace, lambda closed: If(closed.programs, closed.sizes), [choice], if_true, if_false)


class _IfEntry(Compound):
    def pull(self, sweep: Reverse) -> None:
        operands = [sweep.values[number] for number in self.operands]
        moving = [self.moving_inside(recipe, sweep.active, sweep.cotangents) for recipe in self.recipes]
        read = {p for r, inside in zip(self.recipes, moving, strict=True) for p in positions_in(r.inputs, inside)}
        wanted = slots(sorted(read), self.operands, sweep.survey.reverse_channels)
        ends = slots(positions_in(self.results, sweep.cotangents), self.results, sweep.survey.reverse_channels)
        arrived = [sweep.total(self.results[position], channel) for position, channel in ends]
        has_zeros = sweep.take(self.results)[1]

        def branch(index: int, inner: Trace, _: list[Value]) -> list[Value]:
            recipe = self.recipes[index]
            back = Reverse(inner, recipe.replayed(inner, operands), moving[index], sweep.survey.body(self, index))
            for (position, channel), term in zip(ends, arrived, strict=True):
                back.give(recipe.outputs[position], channel, term, has_zeros=has_zeros)
            back.run(recipe.entries)
            return [back.total(recipe.inputs[position], channel) for position, channel in wanted]

        for (position, channel), term in zip(wanted, _choose(sweep.trace, operands[0], branch), strict=True):
            sweep.give(self.operands[position], channel, term, has_zeros=True)

    def push(self, sweep: Forward) -> None:
        operands = [sweep.values[number] for number in self.operands]
        moving = [self.moving_inside(recipe, sweep.tangents, sweep.needed) for recipe in self.recipes]
        inputs = slots(positions_in(self.operands, sweep.tangents), self.operands, sweep.survey.forward_channels)
        given = {(p, channel): sweep.total(self.operands[p], channel) for p, channel in inputs}
        wanted = slots(positions_in(self.results, sweep.needed), self.results, sweep.survey.forward_channels)

        def branch(index: int, inner: Trace, _: list[Value]) -> list[Value]:
            recipe = self.recipes[index]
            step = pushed(inner, recipe, moving[index], sweep.survey.body(self, index), operands, given)
            return [step.total(recipe.outputs[position], channel) for position, channel in wanted]

        for (position, channel), tangent in zip(wanted, _choose(sweep.trace, operands[0], branch), strict=True):
            sweep.give(self.results[position], channel, tangent)


def _choose(trace: Trace, choice: Value, branch: Callable[..., list[Value]]) -> tuple[Value, ...]:
    return _record(trace, choice, *[Body(trace, [Spec(BOOL)], partial(branch, index)) for index in range(2)])
