"""`vmap`. Its meaning is a loop, which is also how it runs when the examples cannot go together.

When Python takes over from that loop under `jit`, the code here goes on with real arrays. So it may use nothing of a
traced array's but what NumPy's have too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.errors import ArgumentError, DTypeError, RuleError, ShapeError
from tensorbackend.frontend import followed, shadow_of, traced_call
from tensorbackend.frontend.control.rolling import Refused
from tensorbackend.frontend.wrappers import INNER_JIT, Wrapper
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import is_numeric
from tensorbackend.tracing.nested import leaves_like
from tensorbackend.tracing.symint import extent_of, holds
from tensorbackend.tracing.trace import CURRENT, Trace
from tensorbackend.transforms.batching.arguments import Arguments, Results, axes_in
from tensorbackend.transforms.batching.together import Apart, together


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """The function that calls `f` for each row of its arguments, and stacks the results.

    `in_axes` is the axis to go along, or None for an argument that every call gets whole. A tuple has an entry for each
    positional argument, which may be nested as that is. Keywords go along axis 0. `out_axes` says likewise where the
    batch's axis goes in the results; None is for one that is the same on every call.

    Unless `f` has effects, it is traced once and each of its ops takes the whole batch.
    """
    return Batched(f, in_axes, out_axes)


class Batched(Wrapper):
    def __init__(self, f: Callable[..., Any], in_axes: Any, out_axes: Any) -> None:
        super().__init__(f)
        axes_in(in_axes, "in_axes")
        axes_in(out_axes, "out_axes")
        self._in_axes, self._out_axes = in_axes, out_axes

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (trace := CURRENT.get()) is None:
            return self._untraced(args, kwargs)
        if (capture := trace.root.frontend) is None:
            return followed(self)(*args, **kwargs)
        f, arguments = shadow_of(capture, self._f), Arguments.of(self._in_axes, args, kwargs)
        if trace.refusal is not None:
            raise trace.refusal
        try:
            return together(trace, f, arguments, self._out_axes)
        except Refused as refused:
            reason, copies = str(refused), isinstance(refused, Apart)
        capture.note_loop(f"vmap runs as a loop: {reason}")
        # Followed as a user's would be, the loop is compiled if it can be.
        return capture.rebuilt(capture.watch.fixed(_in_turn, "vmap"))(f, arguments, self._out_axes, reason, copies)

    def _untraced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (compiled := INNER_JIT.get()) is not None:
            return compiled(self, *args, **kwargs)
        arguments = Arguments.of(self._in_axes, args, kwargs)

        def call(trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return together(trace, self._f, Arguments.of(self._in_axes, args, kwargs), self._out_axes)

        try:
            return traced_call(call, args, kwargs)
        except RuleError:
            raise
        except Exception as error:
            reason = str(error)  # Nothing has been done. If the error is the function's own, the loop will meet it.
        return _in_turn(self._f, arguments, self._out_axes, reason)


class _First(NamedTuple):
    """The first example's results, which all others must be like."""

    form: Results
    shapes: tuple[tuple[int, ...], ...]


def _in_turn(f: Callable[..., Any], arguments: Arguments, out_axes: Any, reason: str, copies: bool = False) -> Any:
    """If no call can change an earlier one's results, it `copies` them: a loop that lists views is not compiled."""
    if arguments.size == 0:
        raise ArgumentError(
            f"vmap has an empty batch, and cannot tell the shapes of its results without a call: {reason}"
        )
    leaves, first = _first(f, arguments, out_axes)
    columns = [[leaf] for leaf in leaves]
    for index in range(1, arguments.size):
        for column, leaf in zip(columns, _later(f, arguments, index, first), strict=True):
            column.append(leaf.copy() if copies and np.ndim(leaf) else leaf)
    results = []
    for place, (column, axis) in enumerate(zip(columns, first.form.axes, strict=True)):
        stack = np.stack(column, axis=axis or 0)
        if axis is None and not np.all((stack == stack[0]) | ((stack != stack) & (stack[0] != stack[0]))):
            name = first.form.template.names("the result")[place]
            raise ShapeError(f"out_axes is None for {name}, but that differs along the batch")
        results.append(leaves[place] if axis is None else stack)
    return first.form.stacked.filled(results)


def _first(f: Callable[..., Any], arguments: Arguments, out_axes: Any) -> tuple[list[Any], _First]:
    args, kwargs = arguments.at(0)
    leaves, form = Results.of(out_axes, followed(f)(*args, **kwargs))
    return leaves, _First(form, tuple([getattr(x, "shape", ()) for x in leaves]))


def _later(f: Callable[..., Any], arguments: Arguments, index: int, first: _First) -> list[Any]:
    args, kwargs = arguments.at(index)
    template = first.form.template
    found = leaves_like(template.nesting, followed(f)(*args, **kwargs), "result for each example, as for the first,")
    for place, kept in template.fixed.items():
        if found[place] is not kept and not callable(kept) and (is_numeric(found[place]) or found[place] != kept):
            name = template.nesting.accessors()[place].codify("the result")
            raise DTypeError(f"vmap stacks only a dataclass's arrays and numbers, but {name} differs along the batch")
    leaves = [found[place] for place in template.places]
    for place, (x, shape) in enumerate(zip(leaves, first.shapes, strict=True)):
        if not _has_shape(x, shape):
            raise ShapeError(
                f"vmap needs results of one shape, but {template.names('the result')[place]} has shape {shape} for "
                f"example 0 and {getattr(x, 'shape', ())} for example {index}. Use where, or reduce it first"
            )
        if type(x) is Array and x.ndim:
            leaves[place] = x.reshape(shape)  # Lengths from this turn's data would not outlast it.
    return leaves


def _has_shape(x: Any, shape: tuple[int, ...]) -> bool:
    own = getattr(x, "shape", ())
    pairs = zip(own, shape, strict=True)
    return len(own) == len(shape) and all(holds(extent_of(a) == extent_of(b), CURRENT.get(), "vmap") for a, b in pairs)
