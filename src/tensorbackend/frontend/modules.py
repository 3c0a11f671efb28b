"""Shadows of modules, and of the functions that libraries keep in them."""

from __future__ import annotations

import operator
from functools import cache, cached_property
from types import (
    FunctionType,
    ModuleType,
)
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend import calls, following, scipy_code, trust
from tensorbackend.frontend.objects import Object
from tensorbackend.frontend.watch import MISSING, Place
from tensorbackend.tracing.nested import mapped, state_of

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

_PAST_HOOKS = ("builtins.object.__setattr__", "builtins.object.__delattr__")
_MEMOISED = type(cache(len))


class Module(Object):
    """Its attributes are the globals of its functions."""

    is_instance = False

    def __init__(self, capture: Capture, real: ModuleType, place: Place) -> None:
        super().__init__(capture, type(real), place)
        self.name = real.__name__
        self._is_lazy = self.name.partition(".")[0] in ("numpy", "scipy", "cupy", "cupyx")
        self._globals = capture.root(vars(real), f"the module {self.name}")

    def attribute(self, shadow: Any, name: str) -> Any:
        if name == "__dict__":
            return self._globals
        route, is_lazy, entries = f"{self.name}.{name}", self._is_lazy, state_of(self._globals)
        assert self.place is not None
        if is_lazy:
            # Importing a submodule adds it to the globals, which would not then be as they were read.
            self.capture.watch.look(
                self.place,
                lambda module: (
                    name in vars(module) or (name in getattr(module, "__all__", ()) and hasattr(module, name))
                ),
            )
        value = entries.item(name, route, route)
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


class Function(Object):
    """A library's function or method."""

    is_instance, is_function = False, True

    def __init__(self, capture: Capture, kind: type, place: Place, route: str | None) -> None:
        super().__init__(capture, kind, place)
        watch = capture.watch
        self.name, self.home = watch.look(place, lambda f: (_name_of_function(f, route), trust.home_of(f)))
        self._is_foreign, self.is_python = True, kind is FunctionType
        self._wrapped = watch.look(place, trust.wrapped_package)
        self._wraps_users = self._wrapped is not None and not capture.is_library(self._wrapped)
        # Another function may serve as well, but whether it is followed, or put off like `print`, goes by its name.
        watch.same_type(place, kind)
        if not place.is_fixed:
            mark = "__code__" if self.is_python else "__name__"
            watch.demand(place, f"{{0}}.{mark} == {watch.constant(watch.look(place, operator.attrgetter(mark)))}")

    def attribute(self, shadow: Any, name: str) -> Any:
        if name == "__annotations__" and self.is_python and self.place is not None:
            # `functools.wraps` gives it to a function, which takes only a real dict.
            return self.capture.watch.look(self.place, lambda function: dict(function.__annotations__))
        return super().attribute(shadow, name)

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
        if self.name in _PAST_HOOKS and args and type(state := state_of(args[0])) is Object:
            return state.set_past_hooks(*args)
        if self.kind is _MEMOISED and capture.following and capture.is_library(self.home):
            given = calls.reached(call._replace(function=None))
            if all(map(capture.is_constant, given)):
                # A library that memoises a function has said that it is pure.
                args, kwargs = mapped(capture.unshadowed, (args, kwargs))
                return capture.root(capture.watch.look(self.place, lambda f: f(*args, **kwargs)), self.name)
        scipy_code.stop_at_lapack(capture, call)
        if otherwise is None and scipy_code.host_version(self.name):
            return scipy_code.on_device(capture, call)
        if (product := scipy_code.sparse_product_on_device(capture, self.name, call)) is not None:
            return product
        if self._wraps_users and any(map(calls.varies, calls.handed(call, opens=True))):
            return self._followed(*args, **kwargs)
        if self._wrapped is not None and not self._wraps_users and capture.objection(call):
            return following.follow(capture, call, lambda: self._followed(*args, **kwargs))
        if not self.is_python or trust.is_standard(self.home):
            return calls.outside(capture, call)
        return following.follow(capture, call, lambda: self._followed(*args, **kwargs))

    @cached_property
    def _followed(self) -> Any:
        assert self.place is not None
        # SciPy's would convert its arguments. A function inside one of its decorators comes this way.
        is_trusted = trust.is_trusted(self.home) and self._wrapped is None and not self.home.startswith("scipy.linalg.")
        return self.capture.watch.look(self.place) if is_trusted else self.capture.rebuilt(self.place)


class WithErrstate(Object):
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
