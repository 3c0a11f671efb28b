"""`scan`, `while_loop` and `cond`: from nested arguments to the regions of a `Loop` or an `If`, and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from numbers import Integral
from typing import Any

import numpy as np

from tensorbackend.einsum.stacks import stacked, unstacked
from tensorbackend.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from tensorbackend.frontend import followed, traced_call
from tensorbackend.frontend.wrappers import require_callable
from tensorbackend.ops.checks import Require
from tensorbackend.ops.views import moved
from tensorbackend.program.dtypes import BOOL, DType
from tensorbackend.program.sites import user_site
from tensorbackend.program.sizes import Extent, symbols_of
from tensorbackend.program.spec import Spec
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array, Kind, result, wrap
from tensorbackend.tracing.convert import as_array, as_kept, cast, is_numeric
from tensorbackend.tracing.layout import failure
from tensorbackend.tracing.symint import extent_of, holds
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.tracing.ufuncs import weak_type
from tensorbackend.transforms.bodies import Body, record_if, record_loop, trace_turn
from tensorbackend.transforms.rules import require_like


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each `x` along the leading axis of `xs`. Gives the last carry and every `y`.

    All three may be nested, and the `y` are stacked. With no `xs`, `length` says how often. `f` is traced once, so the
    carry must keep its shapes and dtypes. It may write to its arguments, which are its own copies. `unroll` is a
    hint that changes no result, and for now nothing else.
    """
    require_callable(f)
    if not isinstance(unroll, Integral) or unroll < 0:
        raise ArgumentError(f"unroll must be a bool or an int that is not negative, not {unroll!r}")

    def call(trace: Trace, init: Any, xs: Any, length: Any) -> tuple[Any, Any]:
        carry = _Carry(init)
        xs, axes = unstacked(xs, repeat(0))
        leaves, nesting = nested.flatten(xs)
        leaves = [moved(as_kept(x), axes[place], 0) if place in axes else x for place, x in enumerate(leaves)]
        stacks = [trace.adopt(as_kept(leaf)._value) for leaf in leaves]
        turns = _length(trace, stacks, length)
        nestings = []

        def turn(_: Trace, carries: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            answer = followed(f)(carry.nested(carries), nesting.unflatten(map(result, rows)))
            if not isinstance(answer, tuple | list) or len(answer) != 2:
                raise DTypeError("the body of a scan must return a pair: the next carry, and an output or None")
            outputs, output_nesting = nested.flatten(answer[1])
            nestings.append(output_nesting)
            return carry.flat(answer[0]), [as_kept(output)._value for output in outputs]

        body = carry.settled(lambda: trace_turn(trace, turn, carry.values, stacks, turns))
        last, ys = record_loop(trace, body, carry.values, stacks, turns, bool(reverse))
        return carry.final(last), stacked(nestings[-1].unflatten(map(wrap, ys)), repeat(0))[0]

    return traced_call(call, init, xs, length)


def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """`while cond_fun(carry): carry = body_fun(carry)`, from `init_val`, which may be nested. Gives the last carry.

    Both functions are traced once, so the carry must keep its shapes and dtypes.
    """
    require_callable(cond_fun)
    require_callable(body_fun)

    def call(trace: Trace, init: Any) -> Any:
        carry = _Carry(init)

        def goes_on(state: Sequence[Value]) -> Value:
            return _truth_of(followed(cond_fun)(carry.nested(state)), "the condition of a while_loop")

        def turn(_: Trace, state: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            following = carry.flat(followed(body_fun)(carry.nested(state[1:])))
            return [goes_on(following) if carry.is_settled else state[0], *following], []

        def traced() -> Body:
            return trace_turn(trace, turn, [as_kept(True)._value, *carry.values], [], None)

        body = carry.settled(traced, first=1)
        return carry.final(record_loop(trace, body, [goes_on(carry.values), *carry.values], [], None, False)[0][1:])

    return traced_call(call, init_val)


def cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands)` if `pred` is true, and else `false_fun(*operands)`.

    Both are traced, and must give the same nesting, shapes and dtypes; only one is run. They may write to the
    operands, which are their own copies.
    """
    require_callable(true_fun)
    require_callable(false_fun)

    def call(trace: Trace, pred: Any, operands: tuple[Any, ...]) -> Any:
        choice = trace.adopt(_truth_of(pred, "the predicate of a cond"))
        first, second = _both(trace, choice, (true_fun, false_fun), operands)
        if first.nesting != second.nesting:
            raise DTypeError(f"the branches of a cond must give one nesting, not {first.nesting} and {second.nesting}")
        first, second = first.beside(second), second.beside(first)
        for position, (one, other) in enumerate(zip(first.body.outputs, second.body.outputs, strict=True)):
            require_like(other.spec, one.spec, f"to match the true branch, result {position} of the false one")
        values = record_if(trace, choice, first.body, second.body)
        kinds = [b if a is Kind.NUMBER else a for a, b in zip(first.kinds, second.kinds, strict=True)]
        return first.nesting.unflatten(map(wrap, values, kinds))

    return traced_call(call, pred, operands)


class _Carry:
    """A loop's state. A Python number in it takes the dtype that the body gives it."""

    def __init__(self, init: Any) -> None:
        self._leaves, self._nesting = nested.flatten(init)
        self._names = [accessor.codify("the carry") for accessor in self._nesting.accessors()]
        self._arrays = [as_kept(leaf) for leaf in self._leaves]
        self._returned: list[Array] = []

    @property
    def values(self) -> list[Value]:
        return [x._value for x in self._arrays]

    @property
    def is_settled(self) -> bool:
        """Whether what the body gave last is like what it took, in dtypes and ranks."""
        return all((a.dtype, a.ndim) == (b.dtype, b.ndim) for a, b in zip(self._returned, self._arrays, strict=True))

    def nested(self, values: Sequence[Value]) -> Any:
        """What a body receives."""
        return self._nesting.unflatten([wrap(value, x._kind) for value, x in zip(values, self._arrays, strict=True)])

    def flat(self, returned: Any) -> list[Value]:
        """The values of what a body gave for its next turn."""
        leaves = nested.leaves_like(self._nesting, returned, "carry that the body returns")
        self._returned = [as_kept(leaf, x.dtype) for leaf, x in zip(leaves, self._arrays, strict=True)]
        return [x._value for x in self._returned]

    def settled(self, trace_body: Callable[[], Body], first: int = 0) -> Body:
        """A body that returns a carry like the one that it takes. It is traced again if a Python number must widen.

        `first` is the position of the carry among its outputs.
        """
        body = _of_fixed_shapes(trace_body())
        while self._widen():
            body = _of_fixed_shapes(trace_body())
        for name, value, x in zip(self._names, body.outputs[first:], self._arrays, strict=False):
            require_like(value.spec, x._spec, f"after each turn, {name}")
        return body

    def final(self, values: Sequence[Value]) -> Any:
        """What the loop gives."""
        pairs = zip(values, self._returned, self._arrays, strict=True)
        return self._nesting.unflatten(
            [wrap(value, old._kind if new._kind is Kind.NUMBER else new._kind) for value, new, old in pairs]
        )

    def _widen(self) -> bool:
        changed = False
        for position, (leaf, old, new) in enumerate(zip(self._leaves, self._arrays, self._returned, strict=True)):
            if weak_type(leaf) and new.dtype != old.dtype and np.can_cast(old.dtype, new.dtype, "same_kind"):
                # An int is held as an int64, which may be all that made the result so wide. Try a Python float first.
                is_trial = old.dtype.kind == "i" and new.dtype.name in ("float64", "complex128")
                widened = wrap(as_array(leaf, new.dtype)._value, Kind.NUMBER if is_trial else Kind.SCALAR)
                self._leaves[position] = self._arrays[position] = widened
                changed = True
        return changed


def _of_fixed_shapes(body: Body) -> Body:
    bound = {symbol for node in body.trace.recorder.nodes for symbol in node.new_symbols}
    if bound & symbols_of(extent for value in body.outputs for extent in value.spec.shape):
        raise ShapeError(
            "the result of a loop's body or of a branch cannot have a shape that depends on its data. "
            f"Use where, or reduce it first.\n  at {user_site()}"
        )
    return body


def _length(trace: Trace, stacks: Sequence[Value], length: Any) -> Extent:
    if any(not stack.spec.ndim for stack in stacks):
        problem = "each array in xs needs an axis to loop over. A list holds several arrays: np.asarray makes it one"
        raise failure(ShapeError(problem), "scan", *map(wrap, stacks))
    lengths = [stack.spec.shape[0] for stack in stacks] + ([] if length is None else [extent_of(length)])
    if not lengths:
        raise ArgumentError("scan needs xs or a length")
    if not all(holds(other == lengths[0], trace, "scan") for other in lengths[1:]):
        problem = "the leading axes of xs" + " and length" * (length is not None) + " must be equal"
        raise failure(ShapeError(problem), "scan", *map(wrap, stacks))
    if not holds(lengths[0] >= 0, trace, "scan"):
        raise ArgumentError(f"scan cannot run {length} times")
    return lengths[0]


def _truth_of(condition: Any, what: str) -> Value:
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
            given, nesting = nested.flatten(operands)
            own = nesting.unflatten([_adopted(inner, x) for x in given])
            leaves, self.nesting = nested.flatten(followed(f)(*own))
            self._weak = [bool(weak_type(leaf)) for leaf in leaves]
            arrays = list(map(as_kept, leaves, dtypes or [None] * len(leaves)))
            self.kinds = [x._kind for x in arrays]
            return [x._value for x in arrays]

        self.body = _of_fixed_shapes(Body(trace, [Spec(BOOL)], function))

    def beside(self, other: _Branch) -> _Branch:
        """This branch, traced again if a Python number that it gives should have the other's dtype."""
        dtypes = [value.spec.dtype for value in other.body.outputs]
        ours = zip(self._weak, self.body.outputs, dtypes, strict=True)
        return self._again(dtypes) if any(weak and value.spec.dtype != dtype for weak, value, dtype in ours) else self


def _both(trace: Trace, choice: Value, functions: Sequence[Callable[..., Any]], operands: Any) -> list[_Branch]:
    """One may fail as it is traced, as `x[5]` does under `len(x) > 5`. The other then stands in for it."""
    if not choice.varies:
        taken = 0 if trace.example(choice) else 1
        branches = [_Branch(trace, functions[taken], operands)] * 2
        with suppress(IndexError, ArithmeticError, ValueError):
            branches[1 - taken] = _Branch(trace, functions[1 - taken], operands)
        return branches
    branches = []
    for is_first, function in zip((True, False), functions, strict=True):
        try:
            branches.append(_Branch(trace, function, operands))
        except IndexingError as error:
            if not is_first and not branches:
                raise
            Require("index", str(error))(~wrap(choice) if is_first else wrap(choice))
    return [branches[0], branches[-1]]
