"""Runs a mapped function for the whole batch at once, if the order of the examples cannot matter."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.errors import RuleError
from tensorbackend.frontend import followed, shadow_of
from tensorbackend.frontend.control.either import is_number
from tensorbackend.frontend.control.isolation import in_isolation
from tensorbackend.frontend.control.rolling import Refused
from tensorbackend.ops.checks import Require
from tensorbackend.ops.views import moved
from tensorbackend.program.sizes import Extent
from tensorbackend.program.spec import Spec
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import as_array, as_kept, size_value, with_layout
from tensorbackend.tracing.layout import arranged, in_order, memory_order
from tensorbackend.tracing.regions import Region
from tensorbackend.tracing.sides import inside, on_side
from tensorbackend.tracing.storage import Layout
from tensorbackend.tracing.trace import Trace, Value, refuse
from tensorbackend.transforms.batching.arguments import Arguments, Results
from tensorbackend.transforms.batching.sweep import batched, variation_of

_WORTH_COMPILING = 100
"""Examples. Planning and building a loop takes longer than NumPy does to run its body so often."""


class _Rows(NamedTuple):
    """A mapped array."""

    whole: Array
    order: tuple[int, ...]
    """The batch's axis, and then the others as they lie in memory."""
    stack: Value

    @classmethod
    def of(cls, trace: Trace, x: Array, axis: int) -> _Rows:
        order = (axis, *[other for other in memory_order(x) if other != axis])
        return cls(x, order, trace.adopt(in_order(x, order)))

    def example(self, region: Region) -> Array:
        """One row. Whether a reshape of it is a view goes by its strides, so it has the gaps that the real one has."""
        x, (axis, *others) = self.whole, self.order
        packed: list[bool] = []
        span: Extent = 1
        for other in reversed(others):
            stride, length = x._strides()[other], x._spec.shape[other]
            packed.insert(0, bool(length == 1 or region.guards._prove(stride == span)))
            span = span if length == 1 else stride * length
        layout = Layout(tuple([other - (other > axis) for other in others]), tuple(packed))
        is_usual = all(packed) and others == sorted(others)
        taken = region.take(Spec(x.dtype, self.stack.spec.shape[1:]), self.stack.side)
        row = with_layout(taken, None if is_usual else layout)
        row._kind, row._writeable = Kind.ARRAY if others else Kind.SCALAR, x._writeable
        return row


class _Example(NamedTuple):
    """What tracing the function has left."""

    outputs: list[Value]
    """Its results, the last contents of each row that it has written, and the witnesses that `_widest` has left."""
    form: Results
    kinds: list[Kind]
    written: list[_Rows]


def _widest(witnesses: list[Value], leaf: Any) -> Any:
    """A number whose type depends on data, as in `x if x > 0 else 0`, gets the dtype that stacking would give.

    That is so only if some example has that dtype. Whether this one does is added to `witnesses`.
    """
    if not nested.is_undecided(leaf) or not is_number(leaf):
        return leaf
    state = nested.state_of(leaf)
    dtypes = {id(x): as_array(x).dtype for _, x in state.alternatives}
    widest = np.result_type(*dtypes.values())
    if (condition := state.when(lambda x: dtypes[id(x)] == widest)) is not True:
        witnesses.append(as_array(condition)._value)
    return state.converted(widest)


class Apart(Refused):
    """The examples must take turns, although none of them changes what another has or gives."""


def together(trace: Trace, f: Callable[..., Any], arguments: Arguments, out_axes: Any) -> Any:
    """The stacked results of `f`. Raises `Refused`, having done nothing, if the examples must take turns."""
    capture = trace.root.frontend
    f = shadow_of(capture, f)
    mapped = [_Rows.of(trace, as_array(x), axis) for x, axis in zip(arguments.arrays, arguments.axes, strict=True)]

    def run(region: Region) -> _Example:
        rows = [each.example(region) for each in mapped]
        args, kwargs = arguments.filled(rows)
        witnesses: list[Value] = []
        returned = nested.mapped(partial(_widest, witnesses), followed(f)(*args, **kwargs), opens=False)
        leaves, form = Results.of(out_axes, returned)
        results = list(map(as_kept, leaves))
        written = [at for at, row in enumerate(rows) if row._storage.value is not region.inputs[at]]
        outputs = [x._value for x in results] + [rows[at]._storage.value for at in written] + witnesses
        example = _Example(
            list(map(region.adopt, outputs)), form, [x._kind for x in results], [mapped[at] for at in written]
        )
        for storage in [each.whole._storage for each in example.written]:
            is_read = trace.adopt(storage.value).number in region.closure
            if is_read or sum(each.whole._storage is storage for each in mapped) > 1:
                raise refuse("the function writes to a mapped array that it also has under another name")
            if storage.unwritable or storage.links(trace):
                raise refuse("the function writes to a mapped array that may share its memory")
        return example

    is_isolated = False

    def use(region: Region, example: _Example) -> Any:
        nonlocal is_isolated
        is_isolated = True
        variation, size = variation_of(region, example.outputs), mapped[0].stack.spec.shape[0]
        if trace.is_single_use and variation.diverges and isinstance(size, int) and 0 < size < _WORTH_COMPILING:
            raise refuse("a loop over so few examples is not worth compiling for one call")
        try:
            with inside():
                sweep = batched(region, variation, [each.stack for each in mapped], size)
        except RuleError as error:
            return error  # The loop would hide it.
        results, numbers = [], variation.block.outputs
        for number, axis, kind, row in zip(numbers, example.form.axes, example.kinds, example.outputs, strict=False):
            if axis is None and sweep.is_mapped(number):
                raise refuse("out_axes is None for a result that is computed from the mapped arrays")
            value = on_side(sweep.values[number] if axis is None else sweep.stacked(number), row.side)
            results.append(wrap(value, kind) if axis is None else moved(wrap(value), 0, axis))
        for number in numbers[len(results) + len(example.written) :]:
            is_seen = xp.any(wrap(sweep.stacked(number))) | (size_value(sweep.size) == 0)
            Require("body", "the dtype of a result depends on which numbers the examples give")(is_seen)
        for each, number in zip(example.written, numbers[len(results) :], strict=False):
            arranged(each.whole, each.order)._write(sweep.stacked(number))
        return example.form.stacked.filled(results)

    try:
        answer = in_isolation(capture, [f, arguments], run, use)
    except Refused as refused:
        if is_isolated:
            raise Apart(str(refused)) from None
        raise
    if type(answer) is RuleError:
        raise answer
    return answer
