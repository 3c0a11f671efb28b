"""Gradients, and products with the Jacobian and the Hessian."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorbackend.errors import ArgumentError, DTypeError
from tensorbackend.frontend import followed, traced_call
from tensorbackend.frontend.wrappers import INNER_JIT, P, R, Wrapper, require_callable
from tensorbackend.runtime.context import Context
from tensorbackend.tracing import nested
from tensorbackend.tracing.apply import eager
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.convert import as_array, is_numeric
from tensorbackend.tracing.once import SingleUseTrace
from tensorbackend.tracing.trace import CURRENT, Trace
from tensorbackend.transforms.linearize import Linearized, linearize
from tensorbackend.transforms.rules import shown_shape


def grad(f: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[P, Any]:
    """The function that gives the gradient of `f`, whose result must be one real number.

    The gradient has the nesting, shapes and dtypes of the argument at `argnums`; several positions give a tuple.
    For a complex argument it is dL/dRe + i dL/dIm. With `has_aux`, `f` returns `(loss, aux)` and the result is
    `(gradient, aux)`.
    """
    return Gradient(f, argnums, has_aux, with_value=False)


def value_and_grad(
    f: Callable[P, R], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[P, tuple[R, Any]]:
    """As `grad`, but the result is `(loss, gradient)`, or `((loss, aux), gradient)` with `has_aux`."""
    return Gradient(f, argnums, has_aux, with_value=True)


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(f(*primals), pullback)`, and then `aux` with `has_aux`.

    `pullback` takes a cotangent like the output, and gives a tuple with a cotangent like each of `primals`.
    """
    require_callable(f)

    def call(trace: Trace, *primals: Any) -> tuple[Any, ...]:
        output, aux, taped = linearize(trace, followed(f), primals, range(len(primals)), has_aux=has_aux)
        pullback = _Pullback(taped, trace if is_outermost else None)
        return (output, pullback, aux) if has_aux else (output, pullback)

    is_outermost = CURRENT.get() is None
    return traced_call(call, *primals, outlived=True)


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)` and its derivative along `tangents`, which are like `primals`; and then `aux` with `has_aux`."""
    require_callable(f)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise DTypeError("jvp takes the primals and the tangents as tuples: jvp(f, (x,), (v,))")

    def call(trace: Trace, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, ...]:
        # `f` may write to an argument that is also a tangent.
        tangents = nested.rebuilt(_as_it_is_now, tangents)
        output, aux, taped = linearize(trace, followed(f), primals, range(len(primals)), has_aux=has_aux)
        tangent = taped.push(trace, tangents)
        return (output, tangent, aux) if has_aux else (output, tangent)

    return traced_call(call, tuple(primals), tuple(tangents))


def hvp(f: Callable[..., Any], x: Any, v: Any) -> Any:
    """The Hessian of `f` at `x` times `v`, which is like `x`. The Hessian itself is never formed."""
    return jvp(grad(f), (x,), (v,))[1]


class Derivative(Wrapper):
    """A function that differentiates `f` with respect to some of its arguments."""

    def __init__(self, f: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool) -> None:
        super().__init__(f)
        self._is_single = not isinstance(argnums, Sequence)
        self._argnums = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
        if not all(isinstance(n, int | np.integer) and not isinstance(n, bool) for n in self._argnums):
            raise DTypeError(f"argnums is the position of an argument, or a tuple of them, not {argnums!r}")
        self._has_aux = has_aux

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if CURRENT.get() is None and (compiled := INNER_JIT.get()) is not None:
            return compiled(self, *args, **kwargs)

        def call(trace: Trace, *given: Any) -> Any:
            return self._call(trace, given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True)))

        return traced_call(call, *args, *kwargs.values())

    def _call(self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _positions(self, count: int) -> list[int]:
        if not all(-count <= n < count for n in self._argnums):
            raise DTypeError(f"argnums is {self._argnums}, but the call has {count} positional arguments")
        positions = [int(n) % count for n in self._argnums]
        if len(set(positions)) != len(positions):
            raise ArgumentError(f"argnums names an argument twice: {self._argnums}")
        return positions


class Gradient(Derivative):
    def __init__(self, f: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool, *, with_value: bool) -> None:
        super().__init__(f, argnums, has_aux)
        self._with_value = with_value

    def _call(self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        f = partial(followed(self._f), **kwargs)
        loss, aux, taped = linearize(
            trace, f, args, self._positions(len(args)), has_aux=self._has_aux, check=self._require_real_scalar
        )
        gradients = taped.gradient(trace)
        gradient = gradients[0] if self._is_single else gradients
        if self._with_value:
            return (loss, aux) if self._has_aux else loss, gradient
        return (gradient, aux) if self._has_aux else gradient

    def _require_real_scalar(self, loss: Any) -> None:
        if not is_numeric(loss):
            gave = "None" if loss is None else f"a {type(loss).__name__}"
            advice = "To return more than the loss, pass has_aux=True."
        elif (spec := as_array(loss)._spec).ndim:
            gave, advice = f"an array of shape {shown_shape(spec)}", "Sum it, or use vjp."
        elif spec.dtype.kind != "f":
            gave = f"{'a complex' if spec.dtype.kind == 'c' else 'an integer or bool'} result ({spec.dtype})"
            advice = "Take its real part or its modulus." if spec.dtype.kind == "c" else "It has no derivative."
        else:
            return
        name = getattr(self, "__name__", "the function")
        raise DTypeError(f"a gradient needs a loss that is a real scalar, but {name} gave {gave}. {advice}")


class _Pullback:
    """Takes a cotangent of a call's output, and gives those of its arguments."""

    def __init__(self, taped: Linearized, ending: Trace | None) -> None:
        """`ending` is the call's trace if that ends before the pullback is used."""
        self._context: Context | None = None
        if isinstance(ending, SingleUseTrace):
            self._context = ending.context_of("device")
            data = ending.compute(list(taped.values.values()))
            taped = replace(
                taped, values={n: eager(x, ending.context) for n, x in zip(taped.values, data, strict=True)}
            )
        self._taped = taped

    def __call__(self, cotangent: Any) -> tuple[Any, ...]:
        return traced_call(self._call, cotangent, context=self._context)

    def _call(self, trace: Trace, cotangent: Any) -> tuple[Any, ...]:
        taped = self._taped
        if isinstance(root := trace.root, SingleUseTrace) and root.context is self._context:
            values = {number: root.given(x.data) for number, x in taped.values.items()}
            for value in values.values() if root.sides is not None else ():
                value.side = "host" if isinstance(value.data, np.ndarray) else "device"
            taped = replace(taped, values=values)
            # What a dataclass holds beside floats has outlived its trace too.
            fixed = {place: _traced_again(leaf) for place, leaf in taped.input_nesting.fixed.items()}
            taped = replace(taped, input_nesting=taped.input_nesting._replace(fixed=fixed))
        return taped.pull(trace, cotangent)


def _traced_again(leaf: Any) -> Any:
    return wrap(as_array(leaf._concrete())._value, leaf._kind) if type(leaf) is Array else leaf


def _as_it_is_now(leaf: Any) -> Any:
    return wrap(leaf._value, leaf._kind) if type(leaf) is Array else leaf
