"""Stand-ins for those of Python's own functions that would freeze a traced value, or see through a shadow."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from functools import partial, reduce
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend import calls, errors, text
from tensorbackend.frontend.bytecode import is_before_dot
from tensorbackend.frontend.classes import Class, Super, real_class
from tensorbackend.frontend.control.conditions import negated
from tensorbackend.frontend.control.either import is_number, merged
from tensorbackend.frontend.control.folds import FOLDS
from tensorbackend.frontend.control.growing import Growing
from tensorbackend.frontend.objects import Object
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.layout import copy
from tensorbackend.tracing.nested import is_undecided, mapped, state_of
from tensorbackend.tracing.numbers import as_float, as_integer, as_number, read_back
from tensorbackend.tracing.symint import SymInt, extent_of, larger, public, smaller, trace_in
from tensorbackend.tracing.trace import CURRENT, refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

_CONSUMERS = (
    *("list", "tuple", "dict", "set", "frozenset", "sorted", "sum", "min", "max", "any", "all"),
    *("int", "float", "complex", "round", "bytes", "bytearray", "memoryview"),
)
"""Given a library's object, each is one outside call, where it would otherwise make one for every item."""


def stand_in(capture: Capture, obj: Any, dotted: str) -> Callable[..., Any] | None:
    package, _, name = dotted.partition(".")
    if dotted == "dataclasses.replace":
        return partial(_replace, capture)
    if dotted == "dataclasses.is_dataclass":
        return lambda x: obj(x if (state := state_of(x)) is None or isinstance(state, Class) else state.kind)
    if dotted in ("dataclasses.asdict", "dataclasses.astuple"):
        return partial(_unpack, capture, obj, dotted)
    if errors.is_watched(capture, obj):
        return errors.constructor(capture, obj)
    if package != "builtins":
        return None
    if name in ("str", "repr", "ascii", "format"):
        return partial(text.made, capture, obj)
    if name in _CONSUMERS:
        return partial(_consume, capture, obj, _BY_VALUE.get(name, obj))
    return partial(_WITH_CAPTURE[name], capture, obj) if name in _WITH_CAPTURE else _BY_VALUE.get(name)


def _consume(capture: Capture, real: Any, ours: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if real in FOLDS and capture.flow.is_on and (answer := _folded(capture, real, args, kwargs)) is not None:
        return answer
    for x in args:
        if type(state := state_of(x)) is Growing:
            state.is_made_real(x)
    gives_number = real in (float, complex) or (real is round and len(args) + len(kwargs) > 1)
    call = calls.Call(real, args, kwargs, real.__name__, holds=not gives_number)
    is_foreign = any((state := state_of(x)) is not None and state.is_foreign for x in args)
    # Python rounds a float in decimal, which no kernel does.
    number: Any = args[0] if args else kwargs.get("number")
    is_rounded = (
        real is round and gives_number and capture.repeats and calls.varies(number) and number._kind is Kind.NUMBER
    )
    if (is_foreign or is_rounded) and capture.objection(call._replace(holds=False)) is None:
        return calls.outside(capture, call)
    return ours(*args, **kwargs)


def _folded(capture: Capture, real: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`sum`, `min` and their like, with no decision on data. None if they are better left as they are."""
    if real in (min, max) and len(args) > 1:
        args = (args,)
    if not args or (real is not sum and (kwargs or len(args) > 1)):
        return None
    items = args[0]
    if type(items) in (tuple, list) and real in (min, max):
        is_traced = any(calls.varies(x) or is_undecided(x) or type(x) is SymInt for x in items)
        if not is_traced or not all(map(is_number, items)) or all(type(x) in (int, SymInt) for x in items):
            return None
        best = items[0]
        for item in items[1:]:
            is_better = capture.flow.truth(item < best if real is min else item > best)
            best = merged(capture, [(is_better, item), (negated(is_better), best)])
        return best
    if (type(items) is Array and items.ndim and calls.varies(items)) or _is_of_numbers(items):
        return capture.rebuilt(capture.watch.fixed(FOLDS[real], real.__name__))(*args, **kwargs)
    return None


def _is_of_numbers(items: Any) -> bool:
    return type(state := state_of(items)) is Growing and state.can_be_folded


def _map(capture: Capture, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A class has its stand-in only where it is seen to be called."""
    return real(*[capture.for_use(function, True) for function in args[:1]], *args[1:], **kwargs)


def _for_real(capture: Capture, real: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that would look past a shadow at its type."""
    if not any(map(state_of, args)):
        return real(*args, **kwargs)
    return calls.outside(capture, calls.Call(real, args, kwargs, name))


def _len(x: Any) -> int:
    if (state := state_of(x)) is not None and hasattr(type(x), "__len__") and state.kind is not str:
        return state.special(x, "__len__", (), {})
    return x.shape[0] if type(x) is Array and x.ndim else len(x)


def _int(*args: Any, **kwargs: Any) -> Any:
    kind = type(args[0]) if len(args) == 1 and not kwargs else None
    return args[0] if kind is SymInt else as_integer(args[0]) if kind is Array else int(*args, **kwargs)


def _bool(x: Any = False, /) -> Any:
    trace = CURRENT.get()
    return bool(x) if trace is None or trace.root.frontend is None else trace.root.frontend.flow.truth(x)


def _float(x: Any = 0.0, /) -> Any:
    if isinstance(state := state_of(x), Object) and hasattr(type(x), "__float__"):
        return state.special(x, "__float__", (), {})
    return as_float(as_array(x)) if type(x) in (Array, SymInt) else float(read_back(text.forced(x)))


def _complex(*parts: Any, **named: Any) -> Any:
    if named:
        return complex(*parts, **named)
    if not trace_in(*parts):
        return complex(*map(read_back, parts))
    number = as_array(parts[0], "complex128")
    if len(parts) == 1:
        return as_number(number) if not number.ndim else complex(number)
    if any(isinstance(part, complex) for part in parts):
        return _complex(parts[0]) + 1j * _complex(parts[1])
    number = copy(number)
    number.imag = parts[1]
    return as_number(number)


def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    """With a modulus, Python asks only the base."""
    return pow(*[int(x) if mod is not None and type(x) is SymInt else x for x in (base, exp, mod)])


def _extreme(function: Callable[..., Any], pick: Callable[..., Any]) -> Callable[..., Any]:
    """`min` or `max`. Of integers it takes no decision, so a kept rank can differ on every call."""

    def call(*args: Any, **kwargs: Any) -> Any:
        items = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
        if kwargs or not all(type(x) in (int, SymInt) for x in items) or (trace := trace_in(*items)) is None:
            return function(*args, **kwargs)
        return public(reduce(lambda a, b: pick(a, b, trace.guards), map(extent_of, items)), trace)

    return call


def _type(capture: Capture, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1:
        return type(*args, **kwargs)
    obj = args[0]
    if errors.is_watched(capture, type(obj)) and is_before_dot(next(calls.followed_frames())):
        return errors.Attributes(capture, type(obj))
    kind = capture.twins.get(type(obj)) or getattr(state_of(obj), "kind", None)
    if kind is None and isinstance(obj, enum.Enum):
        kind = type(obj)
    return obj.__class__ if kind is None else capture.root(kind)


def _hasattr(obj: Any, name: str) -> bool:
    if type(obj) is SymInt:
        return hasattr(int, name)
    # Our arrays have every attribute, but what one stands for may not.
    if type(obj) is Array and (obj._kind is not Kind.ARRAY or hasattr(obj.__class__, name)):
        return hasattr(obj.__class__, name)
    return hasattr(obj, name)


def _getattr(obj: Any, name: str, /, *default: Any) -> Any:
    is_number = type(obj) is SymInt or (type(obj) is Array and obj._kind is Kind.NUMBER)
    is_missing = is_number and not _hasattr(obj, name)
    return getattr(obj.__class__() if is_missing else obj, name, *default)


def _isinstance(obj: Any, kinds: Any) -> bool:
    # An abstract class such as `Iterable` also asks the true type, which has all that an array has.
    is_scalar = type(obj) is Array and obj._kind is not Kind.ARRAY and issubclass(obj.__class__, Number | np.generic)
    return isinstance(obj.__class__() if is_scalar else obj, kinds)


def _issubclass(kind: Any, parents: Any) -> bool:
    return issubclass(real_class(kind), parents)


def super_arguments() -> tuple[Any, Any]:
    frame = next(calls.followed_frames())
    return frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]


def _super(capture: Capture, real: Any, /, *args: Any) -> Any:
    kind, instance = args or super_arguments()
    is_error = isinstance(instance, BaseException) and capture.watch.is_kept
    is_followed = state_of(instance) is not None or type(instance) in capture.twins or is_error
    return Super(capture, real_class(kind), instance) if is_followed else super(real_class(kind), instance)


def _globals(capture: Capture, real: Any, /) -> Any:
    return next(calls.followed_frames()).f_globals["__builtins__"].entries


def _evaluate(capture: Capture, real: Any, source: Any, scope: Any = None, names: Any = None, /) -> Any:
    if capture.repeats or capture.is_pure:
        raise refuse(f"cannot watch what {real.__name__} reads")
    frame = next(calls.followed_frames())
    return real(source, frame.f_globals, frame.f_locals) if scope is None else real(source, scope, names)


def _import(capture: Capture, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    return capture.root(real(*args, **kwargs))


def _unpack(capture: Capture, real: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """`asdict` or `astuple`, which go by the type of an object, and copy all that is no dataclass or container."""

    def unshadowed(leaf: Any) -> Any:
        if (state := state_of(leaf)) is None or not dataclasses.is_dataclass(state.kind):
            return leaf
        made = object.__new__(state.kind)  # type: ignore[arg-type]
        for field in dataclasses.fields(made):
            object.__setattr__(made, field.name, mapped(unshadowed, getattr(leaf, field.name)))
        return made

    if capture.objection(calls.Call(real, args, kwargs, name)) is None:
        return _for_real(capture, real, name, *args, **kwargs)
    return real(*mapped(unshadowed, args), **kwargs)


def _replace(capture: Capture, obj: Any, /, **changes: Any) -> Any:
    """The real one would find the real class, whose methods are not followed."""
    if (state := state_of(obj)) is None or isinstance(state, Class):
        return dataclasses.replace(obj, **changes)
    fields = [field for field in dataclasses.fields(state.kind) if field.init and field.name not in changes]
    return capture.root(state.kind)(**{field.name: getattr(obj, field.name) for field in fields}, **changes)


_BY_VALUE: dict[str, Callable[..., Any]] = {
    "len": _len,
    "int": _int,
    "float": _float,
    "complex": _complex,
    "min": _extreme(min, smaller),
    "max": _extreme(max, larger),
    "bool": _bool,
    "abs": abs,
    "pow": _pow,
    "isinstance": _isinstance,
    "getattr": _getattr,
    "hasattr": _hasattr,
    "issubclass": _issubclass,
}
_WITH_CAPTURE: dict[str, Callable[..., Any]] = {
    "type": _type,
    "map": _map,
    "super": _super,
    "globals": _globals,
    "eval": _evaluate,
    "exec": _evaluate,
    "__import__": _import,
}
