"""Shadows of objects.

Data attributes are read, and so watched, only as they are used. Whatever runs code is a call, which is followed if
the code is the user's.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from functools import cached_property, partial, partialmethod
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
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend import calls, following, trust
from tensorbackend.frontend.bytecode import is_loading
from tensorbackend.frontend.shadows import OPERATORS, State, assigned_to, new_shadow
from tensorbackend.frontend.trust import is_python
from tensorbackend.frontend.watch import MISSING, Place
from tensorbackend.program.instances import attribute_names, is_cached
from tensorbackend.tracing.nested import state_of
from tensorbackend.tracing.trace import refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture
    from tensorbackend.frontend.results import Results

DESCRIPTIVE = ("__dataclass_fields__", "__dataclass_params__", "__match_args__", "__array_priority__")
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("__len__", "__index__", "__int__", "__hash__"), int),
    **dict.fromkeys(("__str__", "__repr__", "__format__", "__fspath__"), str),
    "__bool__": bool,
    "__float__": float,
    "__complex__": complex,
}
"""Python accepts no stand-in from these."""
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


def member_of(bases: tuple[type, ...], name: str) -> tuple[Member, type | None]:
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
    is_instance, is_function = True, False
    _hash: int | None = None

    def __init__(self, capture: Capture, kind: type, place: Place | None) -> None:
        super().__init__(capture, kind, place)
        self._is_foreign = place is not None and (
            kind in (dict, list, ModuleType) or not (kind is SimpleNamespace or trust.is_ours(kind) or self._is_users())
        )
        self._read: dict[str, Any] = {}
        self._dict: Any = None
        """The shadow of its `__dict__`, once that has been fetched. Attributes then go through it."""

    def _is_users(self) -> bool:
        return not self.capture.is_library(trust.home_of(self.kind))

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
        if name in DESCRIPTIVE and hasattr(self.kind, name):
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
                capture.flush()  # Updates of a progress bar may have been put off.
            is_own = self.place is not None and name not in assigned and self._holds(name, member, owner)
            is_own &= self._dict is None  # Otherwise it has been deleted from that.
            if is_own or (member is Member.DATA and self.place is not None and name not in assigned):
                assert self.place is not None
                place = capture.watch.attribute(self.place, name)
                # Another pattern has other lengths, and must need no new trace.
                is_data = place.is_data or trust.reads_patterns(trust.home_of(self.kind))
                self._read[name] = capture.shadow(place._replace(is_data=is_data))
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
        if owner in _GENERIC:
            return self.set_past_hooks(shadow, name, value)
        # A library's own `__setattr__` may copy the data, and so drop a derivative.
        holds = setter is not Member.FUNCTION or not capture.is_differentiating
        builtin = delattr if value is MISSING else setattr
        call = calls.Call(builtin, (shadow, *arguments), {}, self._name_of(name), holds)
        if setter is Member.FUNCTION and (
            capture.following
            or not capture.is_library(trust.home_of(vars(owner)[hook]))
            or (not holds and capture.objection(call) is not None)
        ):
            bound(capture, self.kind, hook, setter, shadow)(*arguments)
        else:
            calls.outside(capture, call)

    def set_past_hooks(self, shadow: Any, name: str, value: Any = MISSING) -> None:
        """As `object.__setattr__` or `object.__delattr__` does."""
        capture, (member, _) = self.capture, self.member(name)
        if name == "__class__":
            self._change_class(shadow, value)
        elif member is Member.PROPERTY and value is not MISSING:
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
        if name == "__hash__" and self.is_foreign:
            # An outside call must not come while a dict's shadow is looking the key up, so that is asked only once.
            self._hash = int(self.special(shadow, name, args, kwargs)) if self._hash is None else self._hash
            return self._hash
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
            if not getattr(state := state_of(getattr(method, "__func__", None)), "is_function", False):
                return method(*args, **kwargs)
            answer = state.call(method.__func__, (shadow, *args), kwargs, otherwise=call)
        elif name == "__call__" and _is_numbas(self.kind) and capture.objection(call) is not None:
            answer = following.follow(capture, call, lambda: self.attribute(shadow, "py_func")(*args, **kwargs))
        else:
            answer = calls.outside(capture, call)
        if answer is MISSING:
            raise StopIteration
        return answer

    def as_array(self, shadow: Any) -> Any:
        call = calls.Call(np.asanyarray, (shadow,), {}, "numpy.asarray", holds=not self.capture.is_differentiating)
        if self.capture.objection(call) is not None:
            if self.member("__array__")[0] is Member.FUNCTION:
                return bound(self.capture, self.kind, "__array__", Member.FUNCTION, shadow)()
            if issubclass(self.kind, Sequence):
                return list(shadow)  # Its items keep their derivatives.
        converted = calls.outside(self.capture, call)
        if state_of(converted) is not None:
            raise refuse(f"{self.label} is a {self.kind.__name__}, which cannot be traced as an array")
        return converted

    def pending(self, shadow: Any) -> list[Any]:
        return list(assigned_to(shadow).values())

    def containers(self, shadow: Any) -> list[tuple[Any, Callable[[Any], Any] | None, dict[Any, Any]]]:
        return [(assigned_to(shadow), partial(self.attribute, shadow), {})] if self.is_instance else []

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
        """As `instances.attribute_names` gives them for a dataclass."""
        watch, names = self.capture.watch, ()
        if self.place is not None:
            names = watch.look(self.place, attribute_names)
            watch.demand(self.place, f"{watch.constant(attribute_names)}({{0}}) == {watch.constant(names)}")
        given = [name for name in self.attributes(shadow) if not is_cached(self.kind, name)]
        fields = [name for name in self.kind.__dataclass_fields__ if name in names or name in given]  # type: ignore[attr-defined]
        return tuple(dict.fromkeys([*fields, *names, *given]))

    def member(self, name: str) -> tuple[Member, Any]:
        return self.capture.watch.ask(lambda: member_of(self.kind.__mro__, name))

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

    def _change_class(self, shadow: Any, new: Any) -> None:
        """Only for a derivative, which cannot leave that to plain Python."""
        capture, kind = self.capture, getattr(state_of(new), "real", None)
        if not capture.is_differentiating or capture.flow.bodies or not (kind and is_record(kind)):
            raise refuse(f"cannot follow {self.label} when its class is changed")
        if self.place is not None:
            self._outside(_store_attribute, shadow, "__class__", new, holds=True)
        self.kind = kind
        object.__setattr__(shadow, "__class__", type(new_shadow(self)))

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


def _is_numbas(kind: type) -> bool:
    """Whether it is the class of numba's compiled functions, which keep their Python as `py_func`."""
    return kind.__module__.startswith("numba.") and kind.__name__.endswith("Dispatcher")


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
    call = calls.Call(getattr, (shadow, name, MISSING), {}, f"{trust.full_name(kind)}.{name}")
    if member is Member.CACHED and (not _is_foreign(shadow) or capture.objection(call)):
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
    if member is Member.DESCRIPTOR and state_of(descriptor).kind is partialmethod:
        function = descriptor.func
        if type(function) is FunctionType or getattr(state_of(function), "is_function", False):
            return partial(function, shadow, *descriptor.args, **descriptor.keywords)
    if after is not None:
        raise refuse(f"cannot follow super().{name}")
    return calls.outside(capture, call)
