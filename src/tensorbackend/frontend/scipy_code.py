"""SciPy's own Python is followed, as far as the functions of which `scipy_api` has versions."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend import calls, following, trust
from tensorbackend.frontend.objects import Object
from tensorbackend.frontend.shadows import assigned_to, new_shadow
from tensorbackend.frontend.watch import MISSING
from tensorbackend.numpy_api.shapes import broadcast_arrays
from tensorbackend.scipy_api.following import Follow
from tensorbackend.scipy_api.sparse.on_device import product
from tensorbackend.tracing.array import FUNCTIONS
from tensorbackend.tracing.nested import state_of
from tensorbackend.tracing.sides import inside
from tensorbackend.tracing.trace import refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

FREEZE = "scipy.stats.rv_generic.freeze"
_INSPECTING = ("inspect.signature", "inspect.getfullargspec")
_FILTERING = ("warnings.simplefilter", "warnings.filterwarnings")


def has_version(name: str | None) -> bool:
    return name in FUNCTIONS or name == FREEZE


def version_of(capture: Capture, obj: Any, name: str) -> Callable[..., Any] | None:
    """What is called for the function of that dotted name, unless it is to run or be followed as it is."""
    if name.startswith("scipy._lib.") and name.endswith(".array_namespace"):
        # A traced array stands for NumPy's, whether or not SciPy has been told to take others.
        return lambda *arrays, **options: capture.root(obj(np.empty(0)))
    if type(obj) is FunctionType and isinstance(inner := inspect.unwrap(obj), np.ufunc):
        return inner  # SCIPY_ARRAY_API has wrapped it.
    if name == FREEZE:
        return partial(_frozen, capture, obj)
    ours = FUNCTIONS.get(name) or FUNCTIONS.get(trust.scipy_name(obj) or "")

    def call(*args: Any, **kwargs: Any) -> Any:
        assert ours is not None
        if (answer := ours(*args, **kwargs)) is NotImplemented and not name.startswith("scipy.sparse"):
            return follow(capture, calls.Call(obj, args, kwargs, name))
        if type(answer) is not Follow:
            return answer
        run = lambda: capture.root(answer.function)(*answer.args)  # noqa: E731
        return following.follow(capture, calls.Call(obj, args, kwargs, name), run)

    return ours and call


def is_to_follow(call: calls.Call) -> bool:
    """Whether it is one of SciPy's trusted functions that, left to itself, would ask for traced data."""
    function = call.function
    is_scipys = type(function) is FunctionType and call.name.startswith("scipy.")
    is_scipys &= not trust.reads_patterns(call.name)
    return is_scipys and any(map(calls.varies, calls.handed(call._replace(function=None), opens=True)))


def stop_at_lapack(capture: Capture, call: calls.Call) -> None:
    """Where a function of `scipy.linalg` turns to compiled code, the whole of it is better left to SciPy."""
    if capture.following and call.name.startswith("scipy.linalg.") and any(map(calls.varies, calls.handed(call))):
        is_python = type(call.function) is FunctionType or state_of(call.function) is not None
        if call.name.endswith(("get_lapack_funcs", "get_blas_funcs")) or not is_python:
            raise refuse(f"{call.name} cannot be traced")


def follow(capture: Capture, call: calls.Call) -> Any:
    def run() -> Any:
        function, watch = call.function, capture.watch
        known = watch.ask(lambda: capture.place_of(function))
        rebuilt = capture.by_place[known].shadow if known else capture.rebuilt(watch.fixed(function, call.name))
        return rebuilt(*call.args, **call.kwargs)

    if call.name.endswith(".xp_promote") and call.kwargs.get("broadcast"):
        # It puts the shapes in a set, which would fix them.
        promoted = follow(capture, call._replace(kwargs={**call.kwargs, "broadcast": False}))
        if len(call.args) == 1:
            return promoted
        alike = iter(broadcast_arrays(*[x for x in promoted if x is not None]))
        return tuple([None if x is None else next(alike) for x in promoted])
    return following.follow(capture, call, run)


def host_version(name: str) -> Any:
    """SciPy's function for one of `cupyx.scipy`, or None."""
    if name.startswith("cupyx.scipy.sparse."):
        return None  # SciPy's would give its own classes.
    with suppress(ImportError, AttributeError, ValueError):
        found = pkgutil.resolve_name(name.removeprefix("cupyx.")) if name.startswith("cupyx.scipy.") else None
        return found if type(found) is FunctionType else None
    return None


def on_device(capture: Capture, call: calls.Call) -> Any:
    """One of `cupyx.scipy` is CuPy's own call wherever that can be made, and else SciPy's code on the device."""
    if capture.objection(call) is None:
        return calls.outside(capture, call)
    scipys = capture.for_use(capture.root(host_version(call.name)), True)
    sides = capture.trace.sides
    run = partial(scipys, *call.args, **call.kwargs)
    return run() if sides is None else sides.all_on_device(run)


def sparse_product_on_device(capture: Capture, name: str, call: calls.Call) -> Any:
    """Ours for a method of CuPy's sparse classes, if a derivative needs it and we have one. Otherwise None."""
    is_needed = name.startswith("cupyx.scipy.sparse.") and capture.is_differentiating and capture.objection(call)
    if not is_needed or len(call.args) != 2 or call.kwargs:
        return None
    with inside():
        return product(name.rpartition(".")[2], *call.args)


def instead_of_outside(capture: Capture, call: calls.Call) -> Any:
    """What SciPy's code gets for a call that need not be made on each of ours. MISSING for any other."""
    if call.name in _INSPECTING and (origin := capture.origins.get(id(call.args[0]))) is not None:
        function = pkgutil.resolve_name(call.name)
        return capture.watch.look(origin.place, lambda real: function(real, *call.args[1:], **call.kwargs))
    name = call.name.removeprefix("_py").removeprefix("_")  # Where `warnings` has its functions from.
    if name == "warnings.catch_warnings" and not (call.args or call.kwargs):
        return _filtering(capture)
    if capture.filters_warnings and name == "warnings.warn":
        raise refuse("SciPy warns where it has changed the filters")
    return None if capture.filters_warnings and name in _FILTERING else MISSING


@contextmanager
def _filtering(capture: Capture) -> Iterator[None]:
    """Compiled code gives none of NumPy's warnings, which are what SciPy mostly filters."""
    capture.filters_warnings += 1
    try:
        yield
    finally:
        capture.filters_warnings -= 1


class Frozen(Object):
    """A frozen distribution. SciPy gives each a new instance of its family, which takes it most of a millisecond.

    This one shares the family's, and SciPy makes the real one if that is ever needed.
    """

    def __init__(self, capture: Capture, kind: type, recipe: calls.Call) -> None:
        super().__init__(capture, kind, None)
        self.recipe, self._is_foreign = recipe, True

    def set(self, shadow: Any, name: str, value: Any) -> None:
        self._outside(*((delattr, shadow, name) if value is MISSING else (setattr, shadow, name, value)), holds=True)

    def made_real(self, plain: Any) -> Any:
        return self.recipe.function(*plain.real(self.recipe.args), **plain.real(self.recipe.kwargs))


def _frozen(capture: Capture, freeze: Any, family: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = state_of(family)
    if state is None or state.place is None:
        raise refuse("a distribution is frozen whose family the function has made")
    kind = capture.watch.look(state.place, lambda real: type(real.freeze(*[1] * real.numargs)))
    shadow = new_shadow(Frozen(capture, kind, calls.Call(freeze, (family, *args), kwargs, FREEZE)))
    low, high = family._get_support(*family._parse_args(*args, **kwargs)[0])
    assigned_to(shadow).update(args=args, kwds=kwargs, dist=family, a=low, b=high)
    return shadow
