"""Shadows of objects, classes, modules and libraries' functions.

Data attributes are read, and so watched, only as they are used. Whatever runs code is a call, which is followed if
the code is the user's.
"""

from __future__ import annotations

import enum
import inspect
import operator
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from types import (
    ClassMethodDescriptorType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tensorbackend.frontend import calls, trust
from tensorbackend.frontend.bytecode import is_loading
from tensorbackend.frontend.shadows import OPERATORS, State, assigned_to, new_shadow
from tensorbackend.frontend.trust import is_python
from tensorbackend.frontend.watch import MISSING, Place
from tensorbackend.tracing.nested import attribute_names, is_cached, is_tuple, state_of
from tensorbackend.tracing.trace import refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture
    from tensorbackend.frontend.results import Results

_DESCRIPTIVE = ("__dataclass_fields__", "__dataclass_params__", "__match_args__", "__array_priority__")
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("__len__", "__index__", "__int__", "__hash__"), int),
    **dict.fromkeys(("__str__", "__repr__", "__format__", "__fspath__"), str),
    "__bool__": bool,
    "__float__": float,
    "__complex__": complex,
}
"""Python accepts no stand-in from these."""
_MEMOISED = type(cache(len))
_GENERIC = (object, dict, list, tuple, int, float, str, bytes, set, SimpleNamespace, BaseException, np.ndarray)
"""Classes whose `__getattribute__` and `__setattr__` are the ordinary ones."""
_RUN_NO_CODE = (MemberDescriptorType, ClassMethodDescriptorType, staticmethod, classmethod)


class Member(enum.Enum):
    """What a class holds under a name."""

    ABSENT = enum.auto()
    DATA = enum.auto()
    """Also a slot, and a static or class method: fetching it runs no code."""
    FUNCTION = enum.auto()
    COMPILED = enum.auto()
    PROPERTY = enum.auto()
    CACHED = enum.auto()
    DESCRIPTOR = enum.auto()


def lookup(bases: tuple[type, ...], name: str) -> tuple[type | None, Any]:
    return next(((base, vars(base)[name]) for base in bases if name in vars(base)), (None, MISSING))


def _member(bases: tuple[type, ...], name: str) -> tuple[Member, type | None]:
    owner, found = lookup(bases, name)
    kind = type(found)
    if owner is None:
        return Member.ABSENT, None
    if kind in _RUN_NO_CODE or not hasattr(kind, "__get__"):
        return Member.DATA, owner
    known = {FunctionType: Member.FUNCTION, property: Member.PROPERTY, cached_property: Member.CACHED}
    is_compiled = kind in (MethodDescriptorType, WrapperDescriptorType) or (callable(found) and not is_python(kind))
    return known.get(kind) or (Member.COMPILED if is_compiled else Member.DESCRIPTOR), owner


def is_record(kind: type) -> bool:
    """Whether all the state of an instance is in its attributes."""
    return kind is not object and all(base is SimpleNamespace or is_python(base) for base in kind.__mro__[:-1])


class Object(State):
    def __init__(self, capture: Capture, kind: type, place: Place | None) -> None:
        super().__init__(capture, kind, place)
        is_followed = place is None or kind is SimpleNamespace or trust.is_ours(kind)
        self._is_foreign = not is_followed and capture.is_library(trust.home_of(kind))
        self._read: dict[str, Any] = {}
        self._dict: Any = None
        """The shadow of its `__dict__`, once that has been fetched. Attributes then go through it."""

    @property
    def is_foreign(self) -> bool:
        return self._is_foreign

    @property
    def label(self) -> str:
        return self.place.label if self.place else f"a new {self.kind.__name__}"

    def get(self, shadow: Any, name: str, frame: FrameType) -> Any:
        capture = self.capture
        if name == "__class__":
            # `isinstance` asks too, and must get the real one.
            return capture.fetched(capture.root(self.kind), frame) if is_loading(frame, name) else self.kind
        if name in _DESCRIPTIVE and hasattr(self.kind, name):
            return getattr(self.kind, name)
        if (value := self.attribute(shadow, name)) is MISSING:
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        return capture.fetched(value, frame)

    def attribute(self, shadow: Any, name: str) -> Any:
        capture, assigned = self.capture, assigned_to(shadow)
        if name == "__dict__" and self.kind.__dictoffset__:
            return self._open_dict(shadow)
        if lookup(self.kind.__mro__, "__getattribute__")[0] not in _GENERIC:
            return self._outside(getattr, shadow, name, MISSING)
        member, owner = self.member(name)
        if member is Member.PROPERTY or self._intercepts(member, name):
            return bound(capture, self.kind, name, member, shadow)
        if self._dict is not None and name in self._dict:
            return self._dict[name]
        if assigned.get(name, MISSING) is not MISSING:
            return assigned[name]
        if name not in self._read:
            if self.is_foreign and member in (Member.ABSENT, Member.DATA):
                capture.flush()  # A progress bar has yet to be told.
            is_own = self.place is not None and name not in assigned and self._holds(name, member, owner)
            is_own &= self._dict is None  # Otherwise it has been deleted from that.
            if is_own or (member is Member.DATA and self.place is not None and name not in assigned):
                assert self.place is not None
                self._read[name] = capture.shadow(capture.watch.attribute(self.place, name))
            elif member is Member.DATA and type(vars(owner)[name]) is MemberDescriptorType:
                return MISSING
            elif member is not Member.ABSENT:
                return bound(capture, self.kind, name, member, shadow)
        value = self._read.get(name, MISSING)
        if value is MISSING and (fallback := self.member("__getattr__")[0]) is not Member.ABSENT:
            if fallback is Member.FUNCTION and not self.is_foreign:
                return bound(capture, self.kind, "__getattr__", fallback, shadow)(name)
            return self._outside(getattr, shadow, name, MISSING)
        return value

    def set(self, shadow: Any, name: str, value: Any) -> None:
        capture, hook = self.capture, "__delattr__" if value is MISSING else "__setattr__"
        arguments = (name,) if value is MISSING else (name, value)
        setter, owner = self.member(hook)
        if self.is_foreign and self.place is not None:
            capture.flush()  # It may be a logger's level, say.
        if setter is Member.FUNCTION and (
            capture.following or not capture.is_library(trust.home_of(vars(owner)[hook]))
        ):
            bound(capture, self.kind, hook, setter, shadow)(*arguments)
        elif owner not in _GENERIC:
            # A library's own `__setattr__` may copy the data, and so drop a derivative.
            holds = setter is not Member.FUNCTION or not capture.is_differentiating
            self._outside(delattr if value is MISSING else setattr, shadow, *arguments, holds=holds)
        else:
            self.set_past_hooks(shadow, name, value)

    def set_past_hooks(self, shadow: Any, name: str, value: Any = MISSING) -> None:
        """As `object.__setattr__` or `object.__delattr__` does."""
        capture, (member, _) = self.capture, self.member(name)
        if name == "__class__":
            raise refuse(f"cannot follow {self.label} when its class is changed")
        if member is Member.PROPERTY and value is not MISSING:
            if (function := of_class(capture, self.kind, name, ".fset")) is None:
                raise AttributeError(f"property {name!r} of {self.kind.__name__!r} object has no setter")
            function(shadow, value)
        elif member is Member.PROPERTY or self._intercepts(member, name) or name == "__dict__":
            descriptor = of_class(capture, self.kind, name) if member is Member.DESCRIPTOR else None
            if descriptor is not None and value is not MISSING and name != "__dict__" and not _is_foreign(descriptor):
                descriptor.__set__(shadow, value)
            else:
                self._outside(_store_attribute, shadow, name, value, holds=True)
                self._dict = None if name == "__dict__" else self._dict
        elif not self.kind.__dictoffset__ and member is not Member.DATA:
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        elif value is MISSING:
            self._delete(shadow, name)
        else:
            self.attributes(shadow)[name] = value

    def operate(self, shadow: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        answer = self.special(shadow, name, args, kwargs)
        return answer if (convert := _CONVERSIONS.get(name)) is None else convert(answer)

    def special(self, shadow: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As `operate`, but a number or a text may stay traced."""
        capture, (member, _) = self.capture, self.member(name)
        if name == "__array__":
            raise refuse(f"code that cannot be traced asks for the data of {self.label}")
        call = calls.Call(OPERATORS[name], (shadow, *args), kwargs, self._name_of(name))
        if name == "__next__":
            call = call._replace(args=(shadow, MISSING))
        if member is Member.FUNCTION or member is Member.DESCRIPTOR:
            method = bound(capture, self.kind, name, member, shadow)
            if not isinstance(state := state_of(getattr(method, "__func__", None)), Function):
                return method(*args, **kwargs)
            answer = state.call(method.__func__, (shadow, *args), kwargs, otherwise=call)
        else:
            answer = calls.outside(capture, call)
        if answer is MISSING:
            raise StopIteration
        return answer

    def as_array(self, shadow: Any) -> Any:
        call = calls.Call(np.asanyarray, (shadow,), {}, "numpy.asarray", holds=not self.capture.is_differentiating)
        if issubclass(self.kind, Sequence) and self.capture.objection(call) is not None:
            return list(shadow)  # Its items keep their derivatives.
        converted = calls.outside(self.capture, call)
        if state_of(converted) is not None:
            raise refuse(f"{self.label} is a {self.kind.__name__}, which cannot be traced as an array")
        return converted

    def pending(self, shadow: Any) -> list[Any]:
        return list(assigned_to(shadow).values())

    def containers(self, shadow: Any) -> list[tuple[Any, Callable[[Any], Any] | None, dict[Any, Any]]]:
        return (
            []
            if isinstance(self, Class | Module | Function)
            else [(assigned_to(shadow), partial(self.attribute, shadow), {})]
        )

    def commit(self, shadow: Any, results: Results) -> None:
        assert self.place is not None
        assigned = assigned_to(shadow)
        for name, value in assigned.items():
            results.store(self.place, _store_attribute, name, value)
        assigned.clear()
        self._read = {}

    def attributes(self, shadow: Any) -> Any:
        """Where an assignment goes."""
        return assigned_to(shadow) if self._dict is None else self._dict

    def attribute_names(self, shadow: Any) -> tuple[str, ...]:
        """As `nested.attribute_names` gives them for a dataclass."""
        watch, names = self.capture.watch, ()
        if self.place is not None:
            names = watch.look(self.place, attribute_names)
            watch.demand(self.place, f"{watch.constant(attribute_names)}({{0}}) == {watch.constant(names)}")
        given = [name for name in self.attributes(shadow) if not is_cached(self.kind, name)]
        fields = [name for name in self.kind.__dataclass_fields__ if name in names or name in given]  # type: ignore[attr-defined]
        return tuple(dict.fromkeys([*fields, *names, *given]))

    def member(self, name: str) -> tuple[Member, Any]:
        return self.capture.watch.ask(lambda: _member(self.kind.__mro__, name))

    def _intercepts(self, member: Member, name: str) -> bool:
        return member is Member.DESCRIPTOR and hasattr(type(lookup(self.kind.__mro__, name)[1]), "__set__")

    def _holds(self, name: str, member: Member, owner: type | None) -> bool:
        """Whether the object itself has the attribute. If not, that is demanded."""
        assert self.place is not None
        watch = self.capture.watch
        if member is Member.DATA:
            return False
        holds = bool(self.kind.__dictoffset__) and watch.look(self.place, lambda obj: name in vars(obj))
        if not holds and self.kind.__dictoffset__ and not (owner and trust.is_ours(owner)):
            label = self.place._replace(label=f"{self.label}.{name}")
            watch.demand(label, f"{watch.constant(name)} not in {{0}}.__dict__")
        if member is Member.ABSENT and is_python(self.kind) and not holds and not hasattr(type(self.kind), name):
            watch.demand(watch.fixed(self.kind, self.kind.__name__), f"not hasattr({{0}}, {watch.constant(name)})")
        return holds

    def _delete(self, shadow: Any, name: str) -> None:
        if self.place is not None:
            self._outside(_store_attribute, shadow, name, MISSING, holds=True)
        elif self.attributes(shadow).pop(name, MISSING) is MISSING:
            raise AttributeError(name)

    def _open_dict(self, shadow: Any) -> Any:
        if self._dict is None:
            if self.capture.flow.bodies:
                raise refuse(f"the __dict__ of {self.label} is used in a loop or a branch on data")
            assigned = assigned_to(shadow)
            place = self.place and self.capture.watch.part(self.place, ".__dict__", self.label)
            self._dict = {} if place is None else self.capture.shadow(place)
            self._dict.update(assigned)
            assigned.clear()
            self._read.clear()
            if place is None:
                assigned["__dict__"] = self._dict  # The real object will be given that very dict.
            elif (state := state_of(self._dict)) is not None:
                state.owner = shadow  # A new shadow for the object would not know of the dict.
        return self._dict

    def _outside(self, function: Callable[..., Any], shadow: Any, name: str, *rest: Any, holds: bool = False) -> Any:
        return calls.outside(self.capture, calls.Call(function, (shadow, name, *rest), {}, self._name_of(name), holds))

    def _name_of(self, member: str) -> str:
        kind = trust.full_name(self.kind)
        return kind if member == "__call__" else f"{kind}.{member}"


def _store_attribute(obj: Any, name: str, value: Any) -> None:
    """MISSING deletes. The class's own `__setattr__` has been followed already."""
    base: Any = next(base for base in type(obj).__mro__ if not is_python(base))
    base.__delattr__(obj, name) if value is MISSING else base.__setattr__(obj, name, value)


def _is_foreign(obj: Any) -> bool:
    state = state_of(obj)
    return state is not None and state.is_foreign


def of_class(capture: Capture, kind: type, name: str, suffix: str = "", after: type | None = None) -> Any:
    """The shadow of a member of a class, or of a part of one. The search begins `after` that base, if one is given."""
    watch, label = capture.watch, f"{kind.__name__}.{name}"
    if (key := (kind, name, suffix, after)) not in capture.members:
        bases = kind.__mro__[0 if after is None else kind.__mro__.index(after) + 1 :]
        is_fixed, holder, member = watch.ask(lambda: _describe(*lookup(bases, name)))
        if is_fixed:
            place = watch.fixed(member, label)
        elif holder is FunctionType and after is None:
            place = watch.attribute(watch.fixed(kind, kind.__name__), name)
        else:
            place = watch.read(f"{watch.constant(lookup)}({watch.constant(bases)}, {watch.constant(name)})[1]", label)
        if suffix:
            watch.same_type(place, holder)
            place = watch.part(place, suffix, label)
        capture.members[key] = capture.shadow(place)
    return capture.members[key]


def _describe(owner: Any, member: Any) -> tuple[bool, type, Any]:
    """Whether the member can never be replaced, its type, and if so the member."""
    is_fixed = not is_python(owner) or trust.is_ours(owner)
    return is_fixed, type(member), member if is_fixed else None


def bound(capture: Capture, kind: type, name: str, member: Member, shadow: Any, after: type | None = None) -> Any:
    """What an instance gets from its class under `name`."""
    part = partial(of_class, capture, kind, name, after=after)
    if member in (Member.FUNCTION, Member.COMPILED):
        return MethodType(part(), shadow)
    if member is Member.PROPERTY:
        return part(".fget")(shadow)
    if member is Member.CACHED and not _is_foreign(shadow):
        value = part(".func")(shadow)
        if capture.plain is None:
            state_of(shadow).attributes(shadow)[name] = value
        else:
            vars(shadow)[name] = value
        return value
    if member is Member.DATA:
        bases = kind.__mro__[0 if after is None else kind.__mro__.index(after) + 1 :]
        holder = capture.watch.ask(lambda: type(lookup(bases, name)[1]))
        value = part(".__func__" if holder in (staticmethod, classmethod) else "")
        return MethodType(value, capture.root(kind)) if holder is classmethod else value
    if member is Member.DESCRIPTOR and not _is_foreign(descriptor := part()):
        return descriptor.__get__(shadow, capture.root(kind))
    if after is not None:
        raise refuse(f"cannot follow super().{name}")
    return calls.outside(capture, calls.Call(getattr, (shadow, name, MISSING), {}, f"{trust.full_name(kind)}.{name}"))


class Super:
    """What `super()` gives in a method that is followed."""

    def __init__(self, capture: Capture, after: type, instance: Any) -> None:
        self._state = capture, after, instance

    def __getattribute__(self, name: str) -> Any:
        capture, after, instance = object.__getattribute__(self, "_state")
        state = state_of(instance)
        if capture.plain is not None:
            return getattr(capture.plain.call(super, after, instance), name)
        own = capture.twins.get(type(instance), type(instance))
        kind = own if state is None else state.real if isinstance(state, Class) else state.kind
        bases = kind.__mro__[kind.__mro__.index(after) + 1 :]
        member, owner = capture.watch.ask(lambda: _member(bases, name))
        if member is Member.ABSENT:
            raise AttributeError(f"'super' object has no attribute {name!r}")
        if owner is object and name in ("__setattr__", "__delattr__") and type(state) is Object:
            return partial(state.set_past_hooks, instance)
        if (owner is object and not isinstance(state, Class)) or (state is None and not is_python(owner)):
            return vars(owner)[name].__get__(instance)
        return bound(capture, kind, name, member, instance, after)


class Function(Object):
    """A library's function or method."""

    def __init__(self, capture: Capture, kind: type, place: Place, route: str | None) -> None:
        super().__init__(capture, kind, place)
        watch = capture.watch
        self.name, self.home = watch.look(place, lambda f: (_name_of_function(f, route), trust.home_of(f)))
        self._is_foreign, self.is_python = True, kind is FunctionType
        self._wraps_users = watch.look(place, lambda f: trust.wraps_users(f, capture.is_library))
        # Another function may serve as well, but whether it is followed, or only keeps the books, goes by its name.
        watch.same_type(place, kind)
        if not place.is_fixed:
            mark = "__code__" if self.is_python else "__name__"
            watch.demand(place, f"{{0}}.{mark} == {watch.constant(watch.look(place, operator.attrgetter(mark)))}")

    def special(self, shadow: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.call(shadow, args, kwargs) if name == "__call__" else super().special(shadow, name, args, kwargs)

    def call(
        self,
        shadow: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        is_used: bool = True,
        otherwise: calls.Call | None = None,
    ) -> Any:
        """`otherwise` is the outside call to make if the function is not followed."""
        call = otherwise or calls.Call(shadow, args, kwargs, self.name, is_used=is_used)
        capture = self.capture
        assert self.place is not None
        if self.kind is _MEMOISED and capture.following and capture.is_library(self.home):
            given = calls.reached(call._replace(function=None))
            if all(map(capture.is_constant, given)):
                # A library that memoises a function has said that it is pure.
                return capture.root(capture.watch.look(self.place, lambda f: f(*args, **kwargs)), self.name)
        if self._wraps_users and any(map(calls.varies, calls.handed(call, opens=True))):
            return self._followed(*args, **kwargs)
        if not self.is_python or trust.is_standard(self.home):
            return calls.outside(capture, call)
        return calls.follow(capture, call, lambda: self._followed(*args, **kwargs))

    @cached_property
    def _followed(self) -> Any:
        assert self.place is not None
        is_trusted = trust.is_trusted(self.home) and not self._wraps_users
        return self.capture.watch.look(self.place) if is_trusted else self.capture.rebuilt(self.place)


class Quiet(Object):
    """A function that `np.errstate` has decorated."""

    def __init__(self, capture: Capture, kind: type, place: Place, modes: dict[str, Any]) -> None:
        super().__init__(capture, kind, place)
        self._modes = modes

    def special(self, shadow: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name != "__call__":
            return super().special(shadow, name, args, kwargs)
        with self.capture.for_use(self.capture.root(np.errstate), True)(**self._modes):
            return self.capture.for_use(self.attribute(shadow, "__wrapped__"), True)(*args, **kwargs)


def _name_of_function(function: Any, route: str | None) -> str:
    """The user's own spelling, unless that is only an alias for one that we know."""
    public = trust.public_name(function)
    return route if route and public is None else public or trust.full_name(function)


class Class(Object):
    def __init__(self, capture: Capture, real: type, place: Place) -> None:
        super().__init__(capture, type(real), place)
        self.real = real
        self._is_foreign = capture.is_library(real.__module__)

    def get(self, shadow: Any, name: str, frame: FrameType) -> Any:
        if name in (*_DESCRIPTIVE, "__name__", "__qualname__", "__module__"):
            return getattr(self.real, name)
        return super().get(shadow, name, frame)

    def attribute(self, shadow: Any, name: str) -> Any:
        assert self.place is not None
        if name not in self._read:
            if name == "__new__" and self.real.__new__ is object.__new__:
                return bare_instance
            self._read[name] = self.capture.shadow(self.capture.watch.attribute(self.place, name))
        return self._read[name]

    def set(self, shadow: Any, name: str, value: Any) -> None:
        # Instances and subclasses see it, so all that was read has to be read again.
        self._outside(*((delattr, shadow, name) if value is MISSING else (setattr, shadow, name, value)), holds=True)

    def special(self, shadow: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "__instancecheck__" and Protocol in self.real.__bases__:
            return isinstance(args[0], self.real)  # It may go by the attributes of the instance.
        if name == "__instancecheck__":
            return issubclass(args[0].__class__ if state_of(args[0]) is None else state_of(args[0]).kind, self.real)
        if name == "__subclasscheck__":
            return issubclass(real_class(args[0]), self.real)
        if name == "__getitem__" and not hasattr(self.kind, name):
            return shadow  # Its parameters are for type checkers.
        if name != "__call__":
            return super().special(shadow, name, args, kwargs)
        call = calls.Call(shadow, args, kwargs, trust.full_name(self.real))
        if is_tuple(self.real) and "__new__" not in trust.own_methods(self.real):
            return self.capture.twin(self.real)(*args, **kwargs)
        if not self._is_simply_made() or trust.is_standard(self.real.__module__):
            return calls.outside(self.capture, call)
        if not self.is_foreign:
            return self._construct(args, kwargs)
        return calls.follow(self.capture, call, lambda: self._construct(args, kwargs))

    def as_base(self) -> type:
        if self.capture.watch.is_kept:
            raise refuse(f"cannot follow a class that derives from {self.real.__name__} inside the function")
        return self.real

    def _is_simply_made(self) -> bool:
        """Whether an instance is a bare object that `__init__` fills in, and that nothing hears the end of."""
        real = self.real
        is_bare = real.__new__ is object.__new__ and type(real).__call__ is type.__call__
        return is_bare and is_record(real) and not hasattr(real, "__del__") and not inspect.isabstract(real)

    def _construct(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shadow = new_shadow(state := Object(self.capture, self.real, None))
        member, owner = state.member("__init__")
        if owner is object:
            self.real(*args, **kwargs)  # It takes no arguments, and says so.
        else:
            bound(self.capture, self.real, "__init__", member, shadow)(*args, **kwargs)
        return shadow


def bare_instance(kind: Any) -> Any:
    """`object.__new__`, which would make an instance of a class's shadow itself."""
    if (state := state_of(kind)) is None:
        return object.__new__(kind)
    if state.capture.plain is None and is_record(state.real) and not hasattr(state.real, "__del__"):
        return new_shadow(Object(state.capture, state.real, None))
    return calls.outside(state.capture, calls.Call(object.__new__, (kind,), {}, "object.__new__"))


def real_class(kind: Any) -> Any:
    state = state_of(kind)
    return kind if state is None else state.real


def twin_of(capture: Capture, kind: type) -> type:
    """A subclass of a named tuple whose methods are followed. Its instances must be true tuples, so are no shadows."""

    def forward(name: str) -> Callable[..., Any]:
        return lambda self: bound(capture, kind, name, capture.watch.ask(lambda: _member(kind.__mro__, name))[0], self)

    members: dict[str, Any] = {name: property(forward(name)) for name in trust.own_methods(kind) if name != "__new__"}
    return type(kind.__name__, (kind,), {**members, "__slots__": (), "__module__": kind.__module__})


class Module(Object):
    """Its attributes are the globals of its functions."""

    def __init__(self, capture: Capture, real: ModuleType, place: Place) -> None:
        super().__init__(capture, type(real), place)
        self.name = real.__name__
        self._globals = capture.root(vars(real), f"the module {self.name}")

    def attribute(self, shadow: Any, name: str) -> Any:
        if name == "__dict__":
            return self._globals
        route, is_lazy = f"{self.name}.{name}", self.name.partition(".")[0] in ("numpy", "scipy", "cupy", "cupyx")
        assert self.place is not None
        if is_lazy:
            # Importing a submodule adds it to the globals, which would not then be as they were read.
            self.capture.watch.look(
                self.place, lambda module: name in getattr(module, "__all__", ()) and hasattr(module, name)
            )
        value = state_of(self._globals).item(name, route, route)
        if value is not MISSING or name.startswith("__") or "__getattr__" not in self._globals:
            return value
        if not is_lazy:
            return self._outside(getattr, shadow, name, MISSING)
        return self.capture.shadow(self.capture.watch.attribute(self.place, name, route), route)

    def set(self, shadow: Any, name: str, value: Any) -> None:
        if value is MISSING:
            self._outside(delattr, shadow, name)
        else:
            if self.capture.is_library(self.name):
                self.capture.flush()  # It may be `sys.stdout`.
            self._globals[name] = value

    def _name_of(self, member: str) -> str:
        return f"{self.name}.{member}"
