"""Views that rearrange an array, and the order in memory that NumPy would give a result."""

from __future__ import annotations

import operator
from collections.abc import Container, Sequence
from typing import Any

from tensorbackend.errors import AxisError, DTypeError, ShapeError
from tensorbackend.ops.views import inverse
from tensorbackend.program.guards import Guards
from tensorbackend.program.recorder import explained
from tensorbackend.program.sites import user_site
from tensorbackend.program.sizes import Extent, Relation, Shape, Size, divide_exactly, magnitude, product
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.apply import guards_of, trace_of, unshared
from tensorbackend.tracing.array import Array, Kind, result, wrap
from tensorbackend.tracing.symint import fix, holds
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.tracing.views import Reshaped, Stretched, Window, reshaped


def trace_for(*arrays: Array) -> Trace | None:
    return trace_of([x._storage.value for x in arrays])


def failure(error: Any, name: str, *arrays: Array) -> Exception:
    """`error`, to raise, now naming the operation, its operands and the user's line."""
    error = explained(error, name, [x._spec for x in arrays], guards_of(*(x._storage.value for x in arrays)))
    # The function may catch it and go on, and other sizes may not have failed.
    if (trace := trace_for(*arrays)) is not None and trace.open:
        for extent in (extent for x in arrays for extent in x._spec.shape):
            if isinstance(extent, Size) and trace.guards._hint(extent) is not None:
                fix(extent, trace)
    return error


def normal_axis(axis: Any, ndim: int) -> int:
    try:
        number = operator.index(axis)
    except TypeError:
        raise DTypeError(f"an axis must be an integer, not {type(axis).__name__}") from None
    if not -ndim <= number < ndim:
        raise AxisError(f"axis {number} is out of bounds for array of dimension {ndim}\n  at {user_site()}")
    return number % ndim


def normal_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """One axis, several, or all for None; each from 0, in the order given."""
    if axes is None:
        return tuple(range(ndim))
    is_sequence = isinstance(axes, tuple | list | range) or getattr(axes, "ndim", 0) > 0
    numbers = tuple([normal_axis(axis, ndim) for axis in (axes if is_sequence else [axes])])
    if len(set(numbers)) != len(numbers):
        raise ShapeError(f"repeated axis in {numbers}\n  at {user_site()}")
    return numbers


def arranged(x: Array, axes: Sequence[int | None]) -> Array:
    """The view with those axes of `x`, and a new one for each None. Any that is left out must have length 1."""
    window = Window.over(x._spec.shape, tuple(axes))
    return x._viewed(window, Spec(x.dtype, window.shape))


def with_kept_axes(total: Array, axes: Container[int], rank: int) -> Array:
    """What `keepdims` makes of a reduction along `axes`: a view with `rank` axes, in which those have length 1."""
    others = iter(range(total.ndim))
    return arranged(total, [None if axis in axes else next(others) for axis in range(rank)])


def broadcast_shape(arrays: Sequence[Array], name: str) -> Shape:
    """The shape that `arrays` broadcast to. Two symbolic lengths are taken to be equal, unless an example is 1."""
    shapes = [x._spec.shape for x in arrays if x._spec.shape]
    if all(shape is shapes[0] for shape in shapes):
        return shapes[0] if shapes else ()
    joined = join_shapes(shapes, trace_for(*arrays), name)
    if joined is None:
        raise failure(ShapeError("operands could not be broadcast together"), name, *arrays)
    return joined


def join_shapes(shapes: Sequence[Shape], trace: Trace | None, name: str) -> Shape | None:
    rank = max(map(len, shapes), default=0)
    joined: list[Extent] = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            if _stretches(joined[axis], extent, trace):
                joined[axis] = extent
            elif not _stretches(extent, joined[axis], trace):
                if not holds(joined[axis] == extent, trace, name):
                    return None
                joined[axis] = extent if isinstance(extent, int) else joined[axis]
    return next((shape for shape in shapes if shape == tuple(joined)), tuple(joined))


def _stretches(extent: Extent, wanted: Extent, trace: Trace | None) -> bool:
    """Whether `extent` is a 1 that has to be repeated."""
    if not isinstance(extent, Size):
        return extent == 1
    assert trace is not None
    guards = trace.guards
    if guards._prove(extent == wanted) or not guards._guess(extent == 1) or guards._guess(wanted == 1):
        return False
    return bool(guards._decide(extent == 1, "broadcasting"))


def broadcast_to(x: Array, shape: Shape, name: str = "broadcast_to", trace: Trace | None = None) -> Array:
    """A read-only view; `x` itself if it has that shape. `trace` is for when the shape alone is traced."""
    if x._spec.shape is shape or x._spec.shape == shape:
        return x
    trace = trace_for(x) or trace
    if trace is not None and x._storage.value.trace is None:
        x = wrap(trace.adopt(x._value))
    padded = (1,) * (len(shape) - x.ndim) + x._spec.shape
    repeated = tuple([_stretches(extent, wanted, trace) for extent, wanted in zip(padded, shape, strict=False)])
    if len(padded) != len(shape) or not all(
        holds(wanted >= 0 if stretches else extent == wanted, trace, name)
        for extent, wanted, stretches in zip(padded, shape, repeated, strict=True)
    ):
        hints = shape if trace is None else map(trace.guards._shown, shape)
        raise failure(ShapeError(f"could not broadcast the operand to shape {tuple(hints)}"), name, x)
    if len(shape) != x.ndim:
        x = arranged(x, [None] * (len(shape) - x.ndim) + list(range(x.ndim)))
    if not any(stretches and wanted != 1 for stretches, wanted in zip(repeated, shape, strict=True)):
        return x
    return x._viewed(Stretched(shape, repeated), Spec(x.dtype, shape), writeable=False)


def reshape(x: Array, shape: Shape, *, copy: bool | None = None) -> Array:
    """NumPy's reshape in C order: a view where the strides allow one. One length may be -1."""
    trace = trace_for(x)
    shape = _complete(x, shape, trace)
    assumed: list[Relation | bool] = []
    strides = None if copy else _reshaped_strides(x, shape, trace.guards if trace else Guards(), assumed)
    if strides is not None:
        new = x._viewed(Reshaped(shape, strides), Spec(x.dtype, shape))
    elif copy is False:
        raise failure(ShapeError("unable to avoid creating a copy while reshaping"), "reshape", x)
    else:
        new = wrap(reshaped(unshared(x._value), shape))
    if assumed and trace is not None:
        trace.view_guesses.append((assumed, (x._storage, new._storage), user_site()))
    return new


def _complete(x: Array, shape: Shape, trace: Trace | None) -> Shape:
    guards = trace.guards if trace else Guards()
    count = guards._simplify(product(x._spec.shape))
    unknown = [axis for axis, extent in enumerate(shape) if not holds(extent >= 0, trace, "reshape")]
    if len(unknown) > 1:
        raise failure(ShapeError("can only specify one unknown dimension"), "reshape", x)
    fits = True
    if unknown:
        rest = guards._simplify(product(extent for axis, extent in enumerate(shape) if axis not in unknown))
        if fits := holds(rest != 0, trace, "reshape"):
            missing = divide_exactly(count, rest)
            shape = (*shape[: unknown[0]], count // rest if missing is None else missing, *shape[unknown[0] + 1 :])
    if not (fits and holds(count == product(shape), trace, "reshape")):
        total, *lengths = map(guards._shown, (count, *shape))
        raise failure(ShapeError(f"cannot reshape array of size {total} into shape {tuple(lengths)}"), "reshape", x)
    return shape


def _reshaped_strides(x: Array, shape: Shape, guards: Guards, assumed: list[Relation | bool]) -> Shape | None:
    """The strides of `x` seen with `shape`, or None if there are none. What was guessed is added to `assumed`."""

    def seems(relation: Relation | bool) -> bool:
        verdict = guards._prove(relation)
        if verdict is None and (verdict := guards._guess(relation)) is not None:
            assumed.append(relation)
        return bool(verdict)

    # From the inside out, runs of axes that lie as one: their number of elements, and their stride.
    runs: list[tuple[Extent, Extent]] = []
    for extent, stride in zip(x._spec.shape[::-1], x._strides()[::-1], strict=True):
        if runs and guards._prove(stride == runs[-1][0] * runs[-1][1]):
            runs[-1] = runs[-1][0] * extent, runs[-1][1]
        elif guards._prove(extent == 1) or (runs and seems(extent == 1)):
            continue
        elif runs and seems(runs[-1][0] == 1):
            runs[-1] = extent, stride
        elif runs and seems(stride == runs[-1][0] * runs[-1][1]):
            runs[-1] = runs[-1][0] * extent, runs[-1][1]
        else:
            runs.append((extent, stride))
    strides: list[Extent] = []
    taken: Extent = 1
    for extent in reversed(shape):
        if len(runs) > 1 and seems(taken == runs[0][0]):
            runs, taken = runs[1:], 1
        strides.append(taken * (runs[0][1] if runs else 1))
        taken = taken * extent
    return tuple(strides[::-1]) if len(runs) <= 1 or seems(product(shape) == 0) else None


def memory_order(*arrays: Array) -> tuple[int, ...]:
    """The axes, outermost first, of a new array laid out like `arrays` (NumPy's order "K"). Their ranks may differ."""
    if len(arrays) == 1 and not arrays[0]._view:
        return tuple(range(len(arrays[0]._spec.shape)))
    rank = max(x.ndim for x in arrays)
    if rank < 2 or all(not x._view for x in arrays):
        return tuple(range(rank))
    # An axis of length 1 has no say. Where shapes differ that matters, even for a symbolic one, as in `x[:, :1]`.
    trace = trace_for(*arrays) if any(x._spec.shape not in ((), arrays[0]._spec.shape) for x in arrays) else None

    def is_single(extent: Extent) -> bool:
        if trace is None or not isinstance(extent, Size):
            return bool(extent == 1)
        guards = trace.guards
        return guards._guess(extent == 1) is not False and any(map(guards._prove, (extent == 1, extent <= 1)))

    spacings = [
        [0] * (rank - x.ndim)
        + [0 if is_single(e) else magnitude(s) for e, s in zip(x._spec.shape, x._strides(), strict=True)]
        for x in arrays
    ]
    inward: list[int] = []
    for axis in reversed(range(rank)):
        # An axis moves inside another only if every array that moves along both agrees.
        place = len(inward)
        for position in reversed(range(len(inward))):
            votes = [s[axis] < s[inward[position]] for s in spacings if s[axis] and s[inward[position]]]
            if votes and not all(votes):
                break
            place = position if votes else place
        inward.insert(place, axis)
    return tuple(inward[::-1])


def in_order(x: Array, order: tuple[int, ...]) -> Value:
    """The value of `x` with its axes in that order."""
    return (x if order == tuple(range(x.ndim)) else arranged(x, order))._value


def laid_out(value: Value, order: tuple[int, ...]) -> Array:
    """The new array that lies in memory as `value`, whose axes are the array's in that order. 0-d is a scalar."""
    return result(value) if order == tuple(range(len(order))) else arranged(wrap(value), inverse(order))


def kept_order(x: Array) -> tuple[int, ...]:
    """As `memory_order`, for a copy rather than a ufunc: that has the repeated axes of a broadcast array innermost."""
    repeated = [bool(stride == 0 and extent != 1) for stride, extent in zip(x._strides(), x._spec.shape, strict=True)]
    return tuple(sorted(memory_order(x), key=repeated.__getitem__))


def copy(x: Array, order: tuple[int, ...] | None = None) -> Array:
    """A new array, never a scalar; by default laid out like `x`."""
    order = memory_order(x) if order is None else order
    new = laid_out(unshared(in_order(x, order)), order)
    new._kind = Kind.ARRAY
    return new


def is_contiguous(x: Array) -> bool:
    """Whether `x` lies in C order with no gaps. Guarded where that depends on the sizes."""
    trace, span = trace_for(x), product(())
    for extent, stride in zip(x._spec.shape[::-1], x._strides()[::-1], strict=True):
        guards = trace.guards if trace else Guards()
        if not guards._prove(stride == span) and not guards._decide(extent == 1) and not guards._decide(stride == span):
            return bool(guards._decide(product(x._spec.shape) == 0))
        span = span * extent
    return True


def scalar_if_0d(x: Array) -> Array:
    """For a new array, as a ufunc or a reduction gives it."""
    return x if x.ndim or x._kind is not Kind.ARRAY else result(x._value)
