"""Chooses what traced code gets for a real object, and has the watch demand whatever the choice depended on."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import lru_cache, partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend import errors, scipy_code, trust
from tensorbackend.frontend.classes import Class
from tensorbackend.frontend.containers import Dict, List
from tensorbackend.frontend.functions import builtins_of, rebuild
from tensorbackend.frontend.leaves import Form, is_native_array
from tensorbackend.frontend.libraries import INDEXED, StandIn, modes_of, stand_in
from tensorbackend.frontend.modules import Function, Module, WithErrstate
from tensorbackend.frontend.objects import Object
from tensorbackend.frontend.shadows import State, new_shadow
from tensorbackend.frontend.watch import MISSING, Place
from tensorbackend.program.dtypes import is_supported
from tensorbackend.program.instances import is_users_dataclass
from tensorbackend.program.op import Op
from tensorbackend.program.payload import payload
from tensorbackend.runtime.context import choose_context
from tensorbackend.scipy_api.following import FOLLOWED
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.nested import DICTS, state_of
from tensorbackend.tracing.symint import SymInt

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture


def shadow_of(capture: Capture, place: Place, route: str | None) -> Any:
    kind, known, make, detail = capture.watch.look(place, lambda obj: _sort(capture, obj, route))
    if known is None:
        return make(capture, place, kind, detail)
    if known != place.name:
        capture.watch.demand(place, f"{{0}} is {known}")
    return capture.by_place[known].shadow


def _sort(capture: Capture, obj: Any, route: str | None) -> tuple[type, str | None, Callable[..., Any], Any]:
    """The type, the place if it has a shadow already, the function that makes one, and what that needs to know."""
    kind, known = type(obj), capture.place_of(obj)
    if known is None and (make := _BY_TYPE.get(kind)) is not None:
        return kind, None, make, obj if kind is ModuleType else None
    if known is None and kind is FunctionType and route is None and _is_plainly_users(capture, obj):
        return kind, None, _function, None
    if known is None and kind in _LASTING and (name := _lasting_name(obj, route)) is not None:
        return kind, None, _trusted, (obj, name)
    is_array = kind is Array or kind is np.ndarray or is_native_array(obj)
    if known is not None and not (is_array and capture.may_differ(capture.by_place[known])):
        return kind, known, _same, None
    if is_array and not _is_traced(obj):
        return kind, None, _array, _problem_with(obj)
    if obj is None or obj is MISSING or kind in (bool, SymInt, StandIn) or state_of(obj) is not None or _is_traced(obj):
        return kind, None, _same, obj
    if kind in (int, float, complex) or (trust.is_value(obj) and _is_number(obj)):
        return kind, None, _number, None
    if nested.is_tuple(kind) and not (kind is tuple and all(type(item) is str for item in obj)):
        return kind, None, _tuple, len(obj)
    if kind is str or trust.is_value(obj):
        return kind, None, _value, None if kind is str else obj
    if kind in (partial, MethodType):
        return kind, None, _bound, None
    if isinstance(obj, Op):
        return kind, None, _op, obj
    if kind is FunctionType and obj in FOLLOWED:
        return kind, None, _function, None
    if (name := _trusted_name(obj, route)) is not None:
        return kind, None, _trusted, (obj, name)
    if kind is FunctionType and builtins_of(obj) is not None:
        return kind, None, _same, obj
    if kind is FunctionType and not capture.is_library(trust.home_of(obj)):
        return kind, None, _function, None
    if (modes := modes_of(obj)) is not None:
        return kind, None, _with_modes, modes
    if kind is ModuleType or issubclass(kind, type):
        return kind, None, _singular, obj
    if kind is FunctionType or (callable(obj) and not trust.is_python(kind) and hasattr(obj, "__name__")):
        return kind, None, _foreign_function, route
    return kind, None, _object, trust.package_of(obj) if trust.is_ours(kind) else None


def _is_plainly_users(capture: Capture, function: FunctionType) -> bool:
    scope = function.__globals__
    home = scope.get("__name__") if type(scope) is dict else None
    return type(home) is str and function.__module__ == home and not capture.is_library(home)


def _trusted_name(obj: Any, route: str | None) -> str | None:
    """An empty name is for what needs no stand-in."""
    if id(obj) in INDEXED:
        return INDEXED[id(obj)]
    if trust.is_ours(obj) and not isinstance(obj, ModuleType) and not is_users_dataclass(type(obj)):
        name = trust.public_name(obj) or ""
        is_wrapper = not isinstance(obj, FunctionType | type) and "__wrapped__" in getattr(obj, "__dict__", ())
        return None if is_wrapper or (name and not trust.is_trusted(name)) else name and "tensorbackend"
    if not callable(obj):
        return None
    if isinstance(obj, type) and (issubclass(obj, BaseException | Op) or _is_bare_tuple(obj)):
        return ""
    if isinstance(getattr(obj, "__self__", None), np.ufunc) and trust.public_name(obj.__self__):
        return ""
    if scipy_code.has_version(key := trust.scipy_name(obj)) and not isinstance(obj, type):
        return key
    found = route if route and trust.is_trusted(route) and not route.startswith("builtins.") else None
    if found is None or trust.is_transparent(found):
        found = trust.public_name(obj)
    elif trust.is_impure(trust.public_name(obj) or ""):
        return None  # A trusted module has only imported it.
    return found if found is not None and trust.is_trusted(found) else None


_LASTING = (np.ufunc, type(np.sum))
"""NumPy's functions, whose names are worth remembering."""
_lasting_name = lru_cache(maxsize=1024)(_trusted_name)


def _same(capture: Capture, place: Place, kind: type, obj: Any) -> Any:
    return capture.watch.same_object(place, obj)


def _number(capture: Capture, place: Place, kind: type, _: None) -> Any:
    return capture.number(place, kind)


def _value(capture: Capture, place: Place, kind: type, value: Any) -> Any:
    if kind is str:
        return capture.text(place)
    if place.is_result and capture.is_varying(place.label):
        return _object(capture, place, kind, None)
    return capture.watch.same_value(place, value, varying=place.is_result)


def _array(capture: Capture, place: Place, kind: type, problem: str | None) -> Any:
    watch = capture.watch
    watch.same_type(place, kind)
    if problem is None:
        inner = watch.part(place, "._concrete()", place.label) if kind is Array else place
        return _placed(capture, place, inner, watch.look(inner, Form.of))
    watch.demand(place, f"{{0}}.dtype == {watch.constant(watch.look(place, lambda x: x.dtype))}", of_type=True)
    if place.is_argument:
        capture.not_repeatable(f"{place.label} is {problem}")
    return _new(capture, Object(capture, kind, place))


def _placed(capture: Capture, given: Place, place: Place, form: Form) -> Array:
    is_host = issubclass(form.kind, np.ndarray)
    if capture.keeps_sides and capture.trace.sides is None and (given is not place or not is_host):
        context = capture.watch.look(place, lambda x: choose_context([x]))
        # Our own arrays, and those of other backends, are for code that runs on any one device.
        capture.keeps_sides = given is place and context._backend._array_type is not None
        if capture.keeps_sides:
            capture.meet_device(context)
    x = capture.array(given, place, form)
    if capture.trace.sides is not None:
        x._storage.value.side = "host" if is_host else "device"
    return x


def _tuple(capture: Capture, place: Place, kind: type, length: int) -> Any:
    watch = capture.watch
    watch.same_type(place, kind)
    if not place.is_fixed:
        watch.demand(place, f"len({{0}}) == {length}")
    names = getattr(kind, "_fields", None)
    labels = [f"{place.label}.{name}" for name in names] if names else [None] * length
    items = [capture.for_use(capture.shadow(watch.part(place, f"[{i}]", label))) for i, label in enumerate(labels)]
    return tuple(items) if kind is tuple else tuple.__new__(capture.twin(kind), items)


def _bound(capture: Capture, place: Place, kind: type, _: None) -> Any:
    def part(name: str) -> Any:
        return capture.for_use(capture.shadow(capture.watch.part(place, f".{name}", place.label)), "func" in name)

    capture.watch.same_type(place, kind)
    if kind is MethodType:
        return MethodType(part("__func__"), part("__self__"))
    ours = partial(part("func"), *capture.shadow(capture.watch.part(place, ".args")))
    capture.remember(ours, place)
    capture.mirror(ours.keywords, capture.watch.part(place, ".keywords")).pull(capture)
    capture.mirror(vars(ours), capture.watch.part(place, ".__dict__", place.label)).pull(capture)
    return ours


def _op(capture: Capture, place: Place, kind: type, op: Op) -> Op:
    """Its methods run with the program, so it is the real one."""
    capture.uses_own_functions = True
    is_fixed = dataclasses.is_dataclass(op) and trust.is_value(tuple(payload(op).values()))
    capture.watch.same_type(place, kind)
    capture.watch.same_contents(place, f"{{0}} is {capture.watch.constant(op)} or " if is_fixed else "")
    return op if is_fixed else capture.watch.same_object(place, op)


def _trusted(capture: Capture, place: Place, kind: type, detail: tuple[Any, str]) -> Any:
    obj, name = detail
    capture.uses_own_functions |= trust.is_ours(obj)
    if kind is BuiltinFunctionType and not name:
        return capture.watch.same_value(place, obj)  # A ufunc's method is made anew each time.
    capture.watch.same_object(place, obj)
    if errors.is_watched(capture, obj):
        errors.watch_data(capture, obj)
    if id(obj) not in capture.trusted:
        capture.trusted[id(obj)] = stand_in(capture, obj, name)
    return capture.for_use(obj)


def _function(capture: Capture, place: Place, kind: type, _: None) -> Any:
    capture.watch.same_type(place, kind)
    return rebuild(capture, place)


def _with_modes(capture: Capture, place: Place, kind: type, modes: dict[str, Any]) -> Any:
    """A function that `np.errstate` has decorated."""
    watch = capture.watch
    if not place.is_fixed:
        watch.demand(place, f"{watch.constant(modes_of)}({{0}}) == {watch.constant(modes)}")
    return _new(capture, WithErrstate(capture, kind, place, modes))


def _singular(capture: Capture, place: Place, kind: type, obj: Any) -> Any:
    """A module or a class, which lasts."""
    capture.watch.same_object(place, obj)
    fixed = capture.watch.fixed(obj, obj.__name__)
    return _new(capture, Module(capture, obj, fixed) if kind is ModuleType else Class(capture, obj, fixed))


def _foreign_function(capture: Capture, place: Place, kind: type, route: str | None) -> Any:
    return _new(capture, Function(capture, kind, place, route))


def _object(capture: Capture, place: Place, kind: type, wrapped_package: str | None) -> Any:
    capture.watch.same_type(place, kind)
    if wrapped_package is not None:
        capture.uses_own_functions = True
        capture.note_owner(wrapped_package)
    return _new(capture, (List if kind is list else Dict if kind in DICTS else Object)(capture, kind, place))


def _new(capture: Capture, state: State) -> Any:
    assert state.place is not None
    return capture.remember(new_shadow(state), state.place)


def _is_traced(obj: Any) -> bool:
    return type(obj) is Array and obj._storage.value.trace is not None


def _is_number(obj: Any) -> bool:
    return isinstance(obj, np.generic) and is_supported(obj.dtype)


def _is_bare_tuple(kind: type) -> bool:
    return nested.is_tuple(kind) and kind is not tuple and not trust.own_methods(kind)


def _problem_with(array: Any) -> str | None:
    if isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap):
        return f"a {type(array).__name__}, which has a meaning of its own"
    return None if not isinstance(array.dtype, np.dtype) or is_supported(array.dtype) else f"of {array.dtype}"


_BY_TYPE: dict[type, Callable[..., Any]] = {
    dict: _object,
    list: _object,
    int: _number,
    float: _number,
    ModuleType: _singular,
}
"""The commonest objects, of which the type says all."""
