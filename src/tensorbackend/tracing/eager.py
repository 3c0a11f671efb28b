"""Eager calls on a backend whose library does not have NumPy's meaning by itself: their primitives run one by one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorbackend.errors import TensorBackendError
from tensorbackend.ops.views import Update, copy_of
from tensorbackend.runtime.context import Context, current_context
from tensorbackend.runtime.interpreter import as_arrays
from tensorbackend.tracing.apply import eager
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.compositions import ARITHMETIC, Call, Composition, as_operand
from tensorbackend.tracing.direct import BUILDING
from tensorbackend.tracing.once import Rehearsal
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.trace import CURRENT, Value


def eagerly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What one of our functions gives. Outside a trace, it is composed only once for each signature."""
    if CURRENT.get() is not None or BUILDING:
        return function(*args, **kwargs)
    if function in ARITHMETIC and (number := as_operand(*args)) and (home := args[0]._storage.value.context):
        value = eager(number.on(home._xp)(), home, varies=False)
        args = args[0], Array(Storage(value), (), None, Kind.SCALAR)
    if (call := Call.of(None, function, args, kwargs)) is None:
        return function(*args, **kwargs)
    contexts = {storage.value.context for storage in call.storages} or {current_context()}
    if len(contexts) != 1 or (context := contexts.pop()) is None or context._compiles_eager_ops:
        return function(*args, **kwargs)
    composition = call.composition(context._backend, lambda: Rehearsal(context, None, takes_our_arrays=True))
    if composition is not None and _serves(composition, call):
        try:
            with context._backend.on_device(context._device):
                return call.results(composition, _run(composition, context, [x.value for x in call.storages]))
        except TensorBackendError:
            pass  # Nothing has been written, and the error comes again with the user's line.
    return function(*args, **kwargs)


def _serves(composition: Composition, call: Call) -> bool:
    """Not if it gives what only a trace has, or if memory would be shared or overwritten that must not be."""
    if composition.writes and (composition.storages or call.arrays[0]._kind is not Kind.ARRAY):
        return False
    if len(dict(composition.storages)) < len(composition.storages):
        return False  # Equal results have been merged.
    return all(isinstance(x, int) or x.looks[2] is not Kind.NUMBER for x in composition.results)


def _run(composition: Composition, context: Context, operands: Sequence[Value]) -> dict[int, Value]:
    """Does the writes, and gives the values of the new storages."""
    xp = context._xp
    data, specs, varies = [x.data for x in operands], [x.spec for x in operands], [x.varies for x in operands]
    fresh: set[int] = set()
    for node in composition.nodes:
        known, numbers = node
        op, arrays = known.op, [data[number] for number in numbers]
        if type(op) is Update and node is composition.nodes[-1] and composition.writes == [(numbers[0], len(data))]:
            results = [op.evaluate_in_place(xp, *arrays)]
        else:
            results = as_arrays(xp, known.on(xp)(*arrays))
        fresh.update([] if op.aliases else range(len(data), len(data) + len(results)))
        data += results
        specs += known.results
        varies += [any(map(varies.__getitem__, numbers))] * len(results)
    values = {}
    for number, _ in composition.storages:
        # Eager data are written in place, so each storage needs memory of its own.
        own = data[number] if number in fresh else copy_of(xp, data[number])
        value = Value(specs[number], None, -1, varies[number], own)
        values[number], value.context = value, context
    for position, number in composition.writes:
        if data[number] is not data[position]:
            data[position][...] = data[number]
    return values
