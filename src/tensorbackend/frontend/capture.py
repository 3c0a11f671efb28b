"""Gives each object that traced code reaches its shadow, and brings the real ones up to date for an outside call."""

from __future__ import annotations

import builtins
import dataclasses
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend import calls, choice, devices, errors, rewriter, scipy_code, text, trust
from tensorbackend.frontend.bytecode import is_before_dot, is_calling, is_for_attribute, is_raising, is_statement
from tensorbackend.frontend.classes import OBJECT, bare_instance, twin_of
from tensorbackend.frontend.containers import Stores
from tensorbackend.frontend.control.callbacks import call_back
from tensorbackend.frontend.control.flow import Flow
from tensorbackend.frontend.functions import builtins_of, rebuild
from tensorbackend.frontend.leaves import Leaf
from tensorbackend.frontend.libraries import StandIn
from tensorbackend.frontend.modules import Function
from tensorbackend.frontend.objects import Object
from tensorbackend.frontend.origins import Origins
from tensorbackend.frontend.policy import Policy
from tensorbackend.frontend.reach import reaches_derivative
from tensorbackend.frontend.results import Results
from tensorbackend.frontend.shadows import new_shadow
from tensorbackend.frontend.watch import Place, Watch
from tensorbackend.program.op import Op, name_of
from tensorbackend.program.source import as_tuple
from tensorbackend.runtime.context import Context, choose_context, to_host
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.nested import DICTS, is_undecided, state_of
from tensorbackend.tracing.numbers import read_back
from tensorbackend.tracing.sides import Sides, side_of
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import CURRENT, Trace, made_current, refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.plain import Plain

_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)


class Capture(Policy, Origins):
    """The shadows of one trace. A subclass fills in the `Policy`: what becomes of arrays, and how a segment is run.

    A segment is all that the function does between two outside calls.
    """

    cost = 0.0
    """The time that tracing is thought to have taken."""
    is_abandoned = False
    """The function is being left by an error of ours, and must do nothing more on its way out."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        Origins.__init__(self, Watch(is_kept=self.repeats))
        self.leaves: list[Leaf] = []
        self.deferred: list[calls.Call] = []
        self.texts: list[Any] = []
        """Those that are yet to be formatted."""
        self.members: dict[Hashable, Any] = {}
        """What has been read from classes."""
        self.twins: dict[type, type] = {}
        self.scopes: list[Stores] = []
        self.plain: Plain | None = None
        """Once the trace is over, and its shadows only pass everything on."""
        self.cuts = 0
        self.depth = 0
        """How many functions that were given to `jit`, `grad` or their like are running."""
        self.following = 0
        """How many calls deep we are in a library's Python."""
        self.followed_calls = self.filters_warnings = 0
        self.flow = Flow(self)
        self.hosted: list[str] = []
        """Expressions for the functions and generators that the loops of this segment call."""
        self.entered_devices: list[Any] = []
        self.on_trial: Hashable | None = None
        self.compares_identity = self.has_text = self.uses_own_functions = False
        self.error_modes: dict[str, Any] = {}
        """What `np.errstate` has set inside the function."""
        self.outer_exception = sys.exception()
        self.trusted: dict[int, StandIn | None] = {}
        """By its id, each trusted function or class that was met, and its stand-in if it needs one."""
        self._own_packages: set[str] = set()

    # Shadows.

    @cached_property
    def builtins(self) -> Any:
        return self.root(vars(builtins), "the builtins")

    @cached_property
    def hooks(self) -> dict[str, Any]:
        return {**text.hooks(self), rewriter.FLOW: self.flow}

    def root(self, obj: Any, label: str | None = None) -> Any:
        """The shadow of something that we hold on to, rather than find again on each call."""
        return self.shadow(self.watch.fixed(obj, label or getattr(obj, "__name__", "the function")))

    def note_owner(self, package: str) -> None:
        """The package of a function that is given to `jit`, `grad` or their like is the user's, even if installed."""
        self._own_packages.add(package)

    def is_library(self, module: str) -> bool:
        return trust.is_library(module, self._own_packages)

    def shadow(self, place: Place, route: str | None = None) -> Any:
        """What traced code gets for the object at `place`. The watch demands whatever that choice depended on.

        `route` is the dotted name by which it was fetched from a module.
        """
        if self.plain is not None:
            return self.plain.wrapped(self.watch.value(place))
        return choice.shadow_of(self, place, route)

    def twin(self, kind: type) -> type:
        """What traced code gets for a class of named tuples."""
        is_library_result = nested.is_bunch(kind) and not self.is_pure
        if not is_library_result and not (self.watch.is_kept and (trust.own_methods(kind) or nested.is_bunch(kind))):
            return kind
        known = next((twin for twin, real in self.twins.items() if real is kind), None)
        self.twins[known := known or twin_of(self, kind)] = kind
        return known

    def instance(self, kind: type) -> Any:
        """A new one with no attributes, whose methods are followed."""
        if self.plain is None and trust.is_ours(kind):
            return new_shadow(Object(self, kind, None))  # Our own classes have no shadows to ask.
        return bare_instance(self.root(kind) if self.plain is None and self.is_constant(kind) else kind)

    def rebuilt(self, place: Place) -> Any:
        """A library's function, to be followed."""
        return rebuild(self, place)

    def for_use(self, value: Any, is_called: bool = False) -> Any:
        """A library's class or ufunc has a stand-in only where it is called, so that `is` and `dtype=` see it."""
        ours = self.trusted.get(id(value))
        return value if ours is None or (isinstance(value, type | np.ufunc) and not is_called) else ours

    def fetched(self, value: Any, frame: FrameType) -> Any:
        """As `for_use`, for what `frame` is loading."""
        if value is object and any(is_for_attribute(frame, name) for name in vars(OBJECT)):
            return OBJECT
        if errors.is_watched(self, value):
            if is_before_dot(frame):
                return errors.Attributes(self, value)
            if is_raising(frame) and value is not self.for_use(value, True):
                return self.for_use(value, True)()
        if self.trusted.get(id(value)) is not None:
            return self.for_use(value, is_calling(frame))
        function, bound = (value.__func__, (value.__self__,)) if type(value) is MethodType else (value, ())
        if type(state_of(function)) is Function and is_statement(frame):
            return lambda *args, **kwargs: self._call_unused(function, (*bound, *args), kwargs)
        return value

    def _call_unused(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.plain is not None:
            self.plain.call(function, *args, **kwargs)
        else:
            state_of(function).call(function, args, kwargs, is_used=False)

    def is_constant(self, obj: Any) -> bool:
        """Whether traced code holds the real `obj`, which is the same on every call."""
        if trust.is_value(obj) or id(obj) in self.trusted or isinstance(obj, np.ufunc):
            return True
        if isinstance(obj, type):
            return not any(builtins_of(member) for member in vars(obj).values()) and obj not in self.twins
        if type(obj) is BuiltinFunctionType:
            return isinstance(obj.__self__, ModuleType | type | np.ufunc | None)
        return type(obj) in _FUNCTIONS and builtins_of(obj) is None

    def spelling(self, key: Any) -> str | None:
        """An expression for a key, unless it has no real counterpart."""
        if (origin := self.origins.get(id(key))) is not None:
            return origin.place.name
        if type(key) is StandIn:
            return self.watch.constant(key.real)
        if self.is_constant(key):
            return self.watch.constant(key)
        if isinstance(key, tuple) and state_of(key) is None:
            items = list(map(self.spelling, key))
            return None if None in items else as_tuple(items)  # type: ignore[arg-type]
        if type(key).__eq__ is not object.__eq__:
            raise refuse(f"cannot follow a {key.__class__.__name__} that the function made as the key of a dict")
        return None

    def payload(self, item: Any) -> Any:
        """An item of an op's payload as the op will need it when the program runs."""
        if type(item) is StandIn:
            return item.real
        if (state := state_of(item)) is not None and state.kind in (list, str, *DICTS):
            return nested.mapped(self.payload, text.forced(item))
        origin = self.origins.get(id(item))
        if origin is None or (type(item) is Array and item._storage.written):
            return item
        if type(item) is Array or dataclasses.is_dataclass(getattr(state, "kind", None)):
            self.watch.same_contents(origin.place)
        return self.watch.same_object(origin.place, self.watch.look(origin.place))

    def unshadowed(self, obj: Any) -> Any:
        """The real object, for a call that is not repeated."""
        origin = self.origins.get(id(obj))
        if origin is None or type(obj) is Array or type(obj) is FunctionType:
            return obj
        return obj if (state := state_of(obj)) and state.pending(obj) else self.watch.value(origin.place)

    # Devices.

    def where_it_belongs(self, expression: str, x: Array) -> str:
        """The data of `x` in a running program, where plain code would have it."""
        if self.trace.sides is None or side_of(x) == "device":
            return expression
        return f"{self.watch.constant(to_host)}({expression})"

    def meet_device(self, device: Context) -> None:
        """All arrays so far are the host's."""
        self.trace.sides = Sides(choose_context([np.empty(0)]), device)
        for leaf in self.leaves:
            if leaf.storage is not None and leaf.committed is not None:
                leaf.storage.value.side = leaf.committed.side = "host"

    def keeps_to_current_device(self) -> bool:
        """Whether all arrays on devices are on the current one."""
        return self.trace.sides.contexts["device"]._device == self.trace.sides.contexts["device"]._backend.device(None)

    # Outside calls.

    def has_pending(self) -> bool:
        """Whether anything that has been put off could be seen from outside."""
        return bool(self.deferred) or any(x.storage and x.storage.value is not x.committed for x in self.leaves)

    @property
    def is_differentiating(self) -> bool:
        trace = CURRENT.get()
        return self.trace.tape is not None or (trace is not None and trace.tape is not None)

    @property
    def sees_each_call(self) -> bool:
        """Whether an outside call that is made now is made whenever this code is to run."""
        return not self.is_pure and CURRENT.get() is self.trace

    def not_repeatable(self, why: str) -> None:
        if self.repeats:
            raise refuse(why)

    def can_call_with(self, leaf: Any) -> bool:
        if is_undecided(leaf):
            return all(map(self.can_call_with, nested.leaves(state_of(leaf).parts(leaf), opens=False)))
        if type(leaf) is SymInt:
            return leaf._home is self.trace and not self.is_pure
        return type(leaf) is not Array or self.has_data(leaf._storage.value)

    def objection(self, call: calls.Call) -> str | None:
        """Why the call cannot be made outside."""
        if self.flow.bodies:
            return f"{call.name} cannot be traced, and is called in a loop or a branch on data"
        may_lose_derivative = not call.holds and self.is_differentiating
        for leaf in calls.handed(call):
            if not self.can_call_with(leaf):
                return (
                    f"{call.name} cannot be traced, and its arguments have no values here: a program is for any "
                    "inputs, and the body of a loop for any turn. Call it outside them, or write it as an Op"
                )
            if may_lose_derivative and _has_derivative(leaf, call.is_used):
                return calls.no_derivative(call.name)
        # An attribute comes back as the object that was stored, which is known again.
        may_search = may_lose_derivative and call.function is not getattr
        if may_search and self.watch.ask(lambda: reaches_derivative(self, call)):
            return calls.no_derivative(call.name)
        return None

    def flush(self) -> None:
        """Make the calls that have been put off."""
        if self.deferred:
            self.pause("the bookkeeping so far")

    def pause(self, name: str) -> None:
        """End the segment here."""
        calls.outside(self, calls.Call(bool, (), {}, name, is_used=False))

    def has_returned(self) -> None:
        """Called as a library's function or a transform returns. It may have run the user's code."""

    @contextmanager
    def effect_of(self, op: Op) -> Iterator[None]:
        """While an extension op with effects is recorded. Nothing that could fail may follow it in its segment."""
        if self.flow.bodies:
            raise refuse(f"{name_of(op)} has effects, and is used in a loop or a branch on data")
        is_own_segment = self.watch.is_kept and self.sees_each_call and not self.trace.prunable
        if is_own_segment:
            self.flush()
        yield
        if is_own_segment:
            self.pause(name_of(op))

    def for_scipy(self, call: calls.Call) -> Any:
        return scipy_code.instead_of_outside(self, call)

    def call_back(self, call: calls.Call, *, is_silent: bool) -> Any:
        return call_back(self, call, is_silent=is_silent)

    def outside(self, call: calls.Call) -> Any:
        if (why := self.objection(call)) is not None:
            raise refuse(why)
        if self.error_modes:
            call = call._replace(via=np.errstate(**self.error_modes)(call.via))  # type: ignore[type-var]
        with made_current(self.trace):
            results = Results(self, is_last=False)
            results.commit()
            place = self.cut(results, call, results.arguments(call))
        if not call.holds and place is not None and self.trace.texts and self.watch.look(place, _has_floats):
            nested.mapped(read_back, (call.args, call.kwargs), opens=False)
        return self.resume(call, place)

    def resume(self, call: calls.Call, place: Place | None) -> Any:
        """What traced code gets from `call`, whose result is at `place`."""
        return None if place is None else self.for_use(self.shadow(place))

    def begin_segment(self, values: dict[str, Any]) -> None:
        """After an outside call, when the variables hold `values`."""
        self.cuts, self.hosted = self.cuts + 1, []
        self.flow.next_segment()
        self.find_again(values)

    def pull_mirrors(self) -> None:
        for origin in list(self.origins.values()):
            if origin.mirror is not None:
                origin.mirror.pull(self)

    def release(self) -> None:
        """After the trace: shadows are full of cycles, and the caller's arrays must not wait for their collection."""
        for leaf in self.leaves:
            leaf.storage = leaf.committed = None
        self.origins.clear()
        self.find_again({})
        self.trace.frontend = self.outer_exception = None
        for held in (self.members, self.deferred, self.texts, self.scopes):
            held.clear()

    # What the tracer asks.

    def text_of(self, function: Callable[..., str], x: Array, *rest: Any) -> str | None:
        """None if the tracer is to look at the example."""
        return str(text.made(self, function, x, *rest)) if self.watch.is_kept and self.can_call_with(x) else None

    def method_of(self, x: Array, name: str, is_method: bool) -> Any:
        """A member of NumPy's or CuPy's arrays that ours lack."""
        call = calls.Call(getattr, (x, name), {}, f"ndarray.{name}")
        if not is_method:
            return calls.outside(self, call)

        def outside(*args: Any, **kwargs: Any) -> Any:
            return calls.outside(self, call._replace(function=calls.call_method, args=(name, x, *args), kwargs=kwargs))

        return devices.method_of(self, x, name, outside)

    def namespace_of(self, x: Array, ours: ModuleType) -> Any:
        """Code that is followed may use all of NumPy's, as it would in a plain call. Other code needs ours."""
        is_numpys = issubclass(x.__class__, np.ndarray | np.generic) and self.keeps_sides
        return self.root(np) if is_numpys and calls.is_asked_by_followed_code() else ours

    def device_of(self, x: Array) -> Any:
        return devices.ArrayDevice(self, x)


def _has_floats(result: Any) -> bool:
    return any(isinstance(x, float | np.ndarray) for x in nested.leaves(result))


def _has_derivative(leaf: Any, is_used: bool) -> bool:
    if type(leaf) is Array:
        return leaf._storage.value.has_derivative
    return is_used and isinstance(state := state_of(leaf), text.Text) and bool(state.floats)
