"""What a call of one of our functions records, kept so that a like call need not work it out again.

Without `jit` a function is traced on every call, and most of that time would go on promoting, broadcasting and
checking. With sizes that are ints, all of that follows from the call's signature. So the function is first run on
stand-ins that have no data. If it needs more than the signature holds it fails there, and is traced in the usual way.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorbackend.ops.creation import Constant
from tensorbackend.program.dtypes import DType
from tensorbackend.program.payload import exact, op_key
from tensorbackend.program.program import Node
from tensorbackend.program.sites import user_site
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.inferred import Inferred, are_fixed, inferred, keep
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.trace import Trace, Value, made_current
from tensorbackend.tracing.views import ViewStep

if TYPE_CHECKING:
    from tensorbackend.tracing.once import SingleUseTrace

_Looks = tuple[tuple[ViewStep, ...], Spec, Kind, bool]
"""All of an array but its storage."""

ARITHMETIC: set[Callable[..., Any]] = set()
"""The operators that do the same with every float."""

_NUMBERS = (float, np.float64)
_OWN_KEYS = frozenset({int, str, type(None), type(...)})
_MOST_ITEMS = 32
_VALUE = attrgetter("value")
_known: dict[Hashable, Composition | None] = {}


class _Unknowable(Exception):
    """The signature does not say what the call does."""


class _Made(NamedTuple):
    """An array that a call gives."""

    storage: int
    looks: _Looks


class Composition(NamedTuple):
    """Values are numbered from those of the operands' storages on, and storages likewise."""

    nodes: list[tuple[Inferred, tuple[int, ...]]]
    writes: list[tuple[int, int]]
    """Each storage of an operand that is written, and the value that it then holds."""
    storages: list[tuple[int, tuple[bool, ...] | None]]
    """The value of each new one, and how it is packed."""
    results: list[int | _Made]
    """An int is for an operand itself."""
    container: Any
    """The type of what the function gives."""


class Call:
    """A call of a function that has no effects but on the arrays that it is given."""

    __slots__ = ("args", "arrays", "function", "key", "kwargs", "storages")

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.key: list[Any] = [function, *kwargs]
        self.arrays: list[Array] = []
        self.storages: list[Storage] = []

    @classmethod
    def of(cls, trace: Trace | None, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Call | None:
        """None if an argument can be no part of a signature, or is an array of another trace."""
        call = cls(function, args, kwargs)
        try:
            _describe(trace, (*args, *kwargs.values()) if kwargs else args, call.key, call.arrays, call.storages)
        except _Unknowable:
            return None
        return call

    def composition(self, setting: Hashable, rehearsal: Callable[[], Trace]) -> Composition | None:
        """`setting` stands for all that a function may ask of the trace that `rehearsal` makes."""
        try:
            return _known[signature := (setting, *self.key)]
        except KeyError:
            return keep(_known, signature, _rehearsed(rehearsal(), self))

    def results(self, composition: Composition, values: Any) -> Any:
        """What the function gives, from the values by their numbers."""
        storages, results = self.storages, []
        for number, packed in composition.storages:
            storages.append(Storage(values[number], packed))
        for x in composition.results:
            results.append(self.arrays[x] if isinstance(x, int) else Array(storages[x.storage], *x.looks))
        if (container := composition.container) is Array:
            return results[0]
        if container is type(None):
            return None
        return container(results) if container in (tuple, list) else container(*results)


def composed(trace: SingleUseTrace, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`, recorded in `trace`."""
    if function in ARITHMETIC and (number := as_operand(*args)) is not None:
        (value,) = trace.record_inferred(number, [], None)
        args = args[0], Array(Storage(value), (), None, Kind.SCALAR)
    call = Call.of(trace, function, args, kwargs)
    setting = trace.context._backend, trace.array_type, trace.takes_our_arrays
    composition = None if call is None else call.composition(setting, trace.rehearsal)
    if call is None or composition is None or (composition.writes and trace.links):
        return function(*args, **kwargs)
    values, site = list(map(_VALUE, call.storages)), user_site() if composition.nodes else None
    for known, operands in composition.nodes:
        values += trace.record_inferred(known, list(map(values.__getitem__, operands)), site)
    for position, written in composition.writes:
        call.storages[position].hold(values[written], trace)
    return call.results(composition, values)


def as_operand(x: Array, number: Any) -> Inferred | None:
    """The constant for a float that meets `x`. A time or a step may be new on every call, so it is in no signature."""
    if type(number) not in _NUMBERS or (dtype := x._spec.dtype).char not in "fd" or x._kind is Kind.NUMBER:
        return None
    takes_dtype = (type(number) is float or dtype.char == "d") and abs(number) < 1e38
    return _constant(dtype, number.hex()) if takes_dtype else None


@lru_cache(maxsize=1024)
def _constant(dtype: DType, digits: str) -> Inferred:
    op = Constant(dtype.type(float.fromhex(digits)))
    return Inferred(op, (Constant, op_key(op)), ())


def _describe(trace: Trace | None, items: Iterable[Any], key: list[Any], arrays: list[Array], storages: Any) -> None:
    """Add to `key` all that a function may know of `items`, and note their arrays and the storages of those."""
    for x in items:
        kind = type(x)
        if kind is Array:
            value = (storage := x._storage).value
            if value.trace is not trace or storage.unwritable:
                raise _Unknowable
            if storage in storages:
                # A function may ask whether two operands are one array, or share memory.
                key += storages.index(storage), next((at for at, other in enumerate(arrays) if other is x), None)
            else:
                storages.append(storage)
                maker = (source := value.source) and source.inferred is not None and source.inferred.as_maker
                key += value.spec.dtype, value.spec.shape, storage.packed, value.varies, value.has_derivative, maker
            key += x._view, x._kind, x._writeable
            arrays.append(x)
        elif kind in _OWN_KEYS:
            key += kind, x
        elif kind is slice or ((kind is tuple or kind is list) and len(x) <= _MOST_ITEMS):
            parts = (x.start, x.stop, x.step) if kind is slice else x
            key += kind, len(parts)
            _describe(trace, parts, key, arrays, storages)
        elif kind is float:
            key += kind, x.hex()
        elif kind in (bool, complex) or issubclass(kind, np.integer | np.floating | np.bool | np.dtype):
            # NumPy's complex scalars are left out: a cast of one may warn.
            key += kind, exact(x)
        elif kind is type and (x in (bool, int, float, complex) or issubclass(x, np.generic)):
            key += kind, x
        else:
            raise _Unknowable


class _Hidden:
    """What a stand-in has in the place of all that is not in the signature."""

    def __getattr__(self, name: Any) -> Any:
        raise _Unknowable

    __getitem__ = __getattr__


def _rehearsed(trace: Trace, call: Call) -> Composition | None:
    function, args, kwargs, arrays, storages = call.function, call.args, call.kwargs, call.arrays, call.storages
    if not are_fixed([*[x._spec for x in arrays], *[storage.value.spec for storage in storages]]):
        return None
    # A number that overflows its dtype is for the real call, which warns or raises as the caller has set.
    with made_current(trace), np.errstate(all="raise"):
        given = [_stand_in(trace, storage.value) for storage in storages]
        memory = [Storage(value, storage.packed) for value, storage in zip(given, storages, strict=True)]
        twins = {id(x): Array(memory[storages.index(x._storage)], *_looks(x)) for x in arrays}

        def replaced(x: Any) -> Any:
            if type(x) is slice:
                return slice(*replaced((x.start, x.stop, x.step)))
            return type(x)(map(replaced, x)) if type(x) in (tuple, list) else twins.get(id(x), x)

        try:
            answer = function(*map(replaced, args), **{name: replaced(x) for name, x in kwargs.items()})
            operands = [twins[id(x)] for x in arrays]
            if (
                trace.refusal is None
                and not trace.guards._guards
                and list(map(_looks, operands)) == list(map(_looks, arrays))
            ):
                return _composition(trace, answer, operands, memory)
        except Exception:
            pass  # The real call says what is wrong, if anything is.
    return None


def _stand_in(trace: Trace, real: Value) -> Value:
    value = Value(real.spec, trace, trace.recorder.value(real.spec), real.varies)
    value.has_derivative = real.has_derivative
    if real.source is not None:
        # A function may look at the op that made an operand, as `square` does for `abs`.
        source: Any = _Hidden()
        if real.source.inferred is not None and real.source.inferred.as_maker:
            source.node, source.operands = Node(real.source.node.op, (), ()), _Hidden()
        value.source = source
    return value


def _looks(x: Array) -> _Looks:
    return x._view, x._spec, x._kind, x._writeable


def _composition(trace: Trace, answer: Any, operands: list[Array], memory: list[Storage]) -> Composition:
    recorder, count = trace.recorder, len(memory)
    nodes = [(inferred(node.op, [recorder.specs[x] for x in node.operands]), node.operands) for node in recorder.nodes]
    is_complete = count + sum(len(node.results) for node in recorder.nodes) == len(recorder.specs)
    parts = [] if answer is None else [answer] if type(answer) is Array else answer
    is_plain = type(parts) in (list, tuple) or (isinstance(parts, tuple) and not hasattr(parts, "__dict__"))
    if not (is_complete and is_plain and all(known for known, _ in nodes) and all(type(x) is Array for x in parts)):
        raise _Unknowable
    writes = [(position, storage.value.number) for position, storage in enumerate(memory) if storage.written]
    memory = list(dict.fromkeys([*memory, *[x._storage for x in parts]]))
    if any(storage.unwritable or storage.value.trace is not trace for storage in memory):
        raise _Unknowable
    positions = {id(x): position for position, x in enumerate(operands)}
    results = [positions.get(id(x), _Made(memory.index(x._storage), _looks(x))) for x in parts]
    new = [(storage.value.number, storage.packed) for storage in memory[count:]]
    return Composition(nodes, writes, new, results, type(answer))  # type: ignore[arg-type]
