"""The fields of ops: comparing them exactly, and finding the sizes in them."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import struct
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from tensorbackend.errors import DTypeError
from tensorbackend.program.op import Op, is_builtin
from tensorbackend.program.sizes import Size, Symbol, evaluate
from tensorbackend.program.spec import Spec


def field_names(kind: type[Op]) -> tuple[str, ...]:
    names = kind.__dict__.get("_field_names")
    if names is None:
        names = kind._field_names = _checked_field_names(kind)
    return names


def _checked_field_names(kind: type[Op]) -> tuple[str, ...]:
    if not dataclasses.is_dataclass(kind) or not kind.__dataclass_params__.frozen:
        raise DTypeError(f"{kind.__name__} must be a frozen dataclass: decorate it with @dataclass(frozen=True)")
    if not hasattr(kind, "family"):
        raise DTypeError(f"{kind.__name__} needs a family: a versioned name such as 'mylab.blur.v1'")
    return tuple(field.name for field in dataclasses.fields(kind) if field.name != "family")


def payload(op: Op) -> dict[str, Any]:
    return {name: getattr(op, name) for name in field_names(type(op))}


def op_key(op: Op) -> Hashable:
    """Equal for two ops only if they are interchangeable. Its `repr` is the same in every process."""
    return op.family, *[exact(getattr(op, name)) for name in field_names(type(op))]


def exact(value: Any) -> Hashable:
    """Equal for two items of a payload only if they are interchangeable."""
    # Python's own equality will not do: 0.0 == -0.0 and 1 == True, yet they give different results.
    kind = type(value)
    if kind is int or kind is str or kind is Size or kind is bytes or value is None:
        return value
    if isinstance(value, tuple | list):
        return kind.__name__, *map(exact, value)
    if isinstance(value, np.dtype):
        return "dtype", value.str
    if isinstance(value, np.ndarray | np.generic):
        return kind.__name__, value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if kind in (bool, float, complex):
        return kind.__name__, struct.pack("<dd", value.real, value.imag)
    if isinstance(value, Op):
        return op_key(value)
    if isinstance(value, Mapping):
        return "mapping", *[(exact(key), exact(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return "set", *sorted(map(exact, value), key=repr)
    if isinstance(value, enum.Enum):
        return kind.__qualname__, value.name
    if hasattr(kind, "fingerprint"):
        return kind.__name__, value.fingerprint
    if dataclasses.is_dataclass(kind):
        return kind.__qualname__, *[exact(getattr(value, field.name)) for field in dataclasses.fields(kind)]
    return _Opaque(value)


class _Opaque:
    """A payload that we cannot look into, such as a function. Its own equality decides."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Opaque) and (self.value is other.value or (self.value == other.value) is True)

    def __repr__(self) -> str:
        name = getattr(self.value, "__qualname__", None)
        return repr(self.value) if name is None else f"{getattr(self.value, '__module__', '')}.{name}"


def map_fields(op: Op, change: Callable[[Any], Any]) -> Op:
    """`op` with `change` applied to each item of its payload, through tuples and specs; `op` itself if none changes."""
    if not field_names(type(op)):
        return op

    def visit(value: Any) -> Any:
        if type(value) is Spec:
            return value if (shape := visit(value.shape)) is value.shape else Spec(value.dtype, shape)
        if type(value) is not tuple:
            return change(value)
        items = tuple([visit(item) for item in value])
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items

    changed = {name: new for name, old in payload(op).items() if (new := visit(old)) is not old}
    return dataclasses.replace(op, **changed) if changed else op  # type: ignore[type-var]


def map_sizes(op: Op, change: Callable[[Size], Any]) -> Op:
    return map_fields(op, lambda item: change(item) if type(item) is Size else item)


def with_sizes(op: Op, sizes: Mapping[Symbol, int]) -> Op:
    """`op` as it is evaluated: with plain ints for the sizes in its payload."""
    return map_sizes(op, lambda size: evaluate(size, sizes))


def size_resolver(op: Op) -> Callable[[Mapping[Symbol, int]], Op]:
    """`with_sizes` for an op that is evaluated many times."""
    if not symbols_in(op):
        return lambda sizes: op
    if not is_builtin(op):
        return lambda sizes: with_sizes(op, sizes)
    kind: Callable[..., Op] = type(op)
    fields = _resolver(tuple(payload(op).values()))
    return lambda sizes: kind(*fields(sizes))


def _resolver(value: Any) -> Callable[[Mapping[Symbol, int]], Any]:
    """For an item of a payload that has sizes in it. It visits nothing else."""
    if type(value) is Size:
        return itemgetter(value.atom) if type(value.atom) is Symbol else partial(evaluate, value)
    if type(value) is Spec:
        shape = _resolver(value.shape)
        return lambda sizes: Spec(value.dtype, shape(sizes))
    varying = [(position, _resolver(item)) for position, item in enumerate(value) if _symbols_among([item])]

    def resolve(sizes: Mapping[Symbol, int]) -> tuple[Any, ...]:
        items = list(value)
        for position, item in varying:
            items[position] = item(sizes)
        return tuple(items)

    return resolve


def symbols_in(op: Op) -> set[Symbol]:
    return _symbols_among([getattr(op, name) for name in field_names(type(op))])


def _symbols_among(items: list[Any]) -> set[Symbol]:
    """It uses up `items`. Every op that is traced comes here, so it builds nothing on the way."""
    found: set[Symbol] = set()
    while items:
        if (kind := type(item := items.pop())) is Size:
            found |= item.symbols
        elif kind is tuple:
            items += item
        elif kind is Spec:
            items += item.shape
    return found
