"""Stand-ins for the library functions that no dispatch protocol reaches."""

from __future__ import annotations

import builtins
import importlib
import sys
from collections.abc import Callable
from functools import partial, reduce
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend import array_api
from tensorbackend.capture.bytecode import CLOCK_METHODS, UFUNC_METHODS, is_calling
from tensorbackend.capture.origins import is_impure, module_name
from tensorbackend.program.dtypes import DTYPES, FLOAT64
from tensorbackend.tracing.array import FUNCTIONS, Array, Kind, result
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.layout import copy
from tensorbackend.tracing.numbers import as_float, as_integer, as_number, expect, read_back
from tensorbackend.tracing.protocols import call_ufunc, leave_to
from tensorbackend.tracing.symint import SymInt, extent_of, larger, public, smaller, trace_in
from tensorbackend.tracing.trace import CURRENT, refuse
from tensorbackend.tracing.ufuncs import ufunc

if TYPE_CHECKING:
    from tensorbackend.capture.shadows import Capture

_PACKAGES = ("numpy", "cupy", "cupyx", "scipy", "array_api_compat", "math", "cmath", "builtins")
_MATH_UFUNCS = {
    **{name: name for name in ("sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "hypot")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "copysign", "fmod", "degrees", "radians")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "pow": "power",
    "fabs": "absolute",
    "isnan": "isnan",
    "isinf": "isinf",
    "isfinite": "isfinite",
}


class LibraryModule:
    """A module whose functions, fetched while tracing, are the stand-ins."""

    __slots__ = ("_capture", "_module")

    def __init__(self, capture: Capture, module: ModuleType) -> None:
        self._capture, self._module = capture, module

    def __getattribute__(self, name: str) -> Any:
        capture, module = (object.__getattribute__(self, slot) for slot in LibraryModule.__slots__)
        value = getattr(module, name)
        if name.startswith("__") or not capture.trace.open:
            return value
        return stand_in(capture, value, is_calling(sys._getframe(1)), f"{module.__name__}.{name}")


class _Indexed:
    """Stands in for an object such as `np.r_`, which is indexed rather than called."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, key: Any) -> Any:
        return self._function(key)


class _StandIn:
    """Calls our version of a library's function, and equals the real one, which a set or a dict may hold."""

    def __init__(self, real: Callable[..., Any], ours: Callable[..., Any], name: str) -> None:
        self._real, self._ours = real, ours
        self.__name__ = self.__qualname__ = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A function that was stored away may be called after the trace, or by another thread.
        return (self._real if CURRENT.get() is None else self._ours)(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return self._real is (other._real if isinstance(other, _StandIn) else other)

    def __hash__(self) -> int:
        return hash(self._real)


def stand_in(capture: Capture, obj: Any, is_called: bool, name: str | None = None) -> Any:
    """What traced code gets for a library's module, function or class, which it knows by the dotted `name`.

    Classes and ufuncs are replaced only where they are called, so that `is` and `dtype=` see the real one.
    """
    if isinstance(obj, ModuleType):
        is_followed = obj.__name__.partition(".")[0] in (*_PACKAGES, "os") or is_impure(obj.__name__)
        return capture.module(obj) if is_followed else obj
    if not callable(obj):
        package, _, rest = (name or "").partition(".")
        indexed = FUNCTIONS.get(f"{rest}[]") if package in ("numpy", "cupy") else None
        return obj if indexed is None else _Indexed(indexed)
    if isinstance(getattr(obj, "__self__", None), np.ndarray | np.generic):
        return obj  # An array's method, which may have the name of one of NumPy's functions.
    name = name or _public_name(obj)
    ours = _choose(capture, obj, name)
    if ours is None or (not is_called and (isinstance(obj, type | np.ufunc))):
        return obj
    if (known := capture.stand_ins.get((id(obj), name))) is None:
        known = _StandIn(obj, ours, name.rpartition(".")[2])
        if isinstance(twin := getattr(np, known.__name__, None), np.ufunc):
            vars(known).update({method: partial(_ufunc_method, twin, method) for method in UFUNC_METHODS})
        for method in filter(partial(hasattr, obj), CLOCK_METHODS):
            vars(known)[method] = _impure(capture, getattr(obj, method), f"{name}.{method}")
        capture.stand_ins[id(obj), name] = known
        capture.remember(known, obj, None)
    return known


def _public_name(obj: Any) -> str:
    """The name of something that came by `from library import ...`: its package's, without private modules."""
    name, parts = getattr(obj, "__name__", ""), module_name(obj).split(".")
    for depth in range(1, len(parts) + 1):
        if getattr(sys.modules.get(module := ".".join(parts[:depth])), name, None) is obj:
            return f"{module}.{name}"
    return f"{module_name(obj)}.{name}"


def _choose(capture: Capture, obj: Any, name: str) -> Callable[..., Any] | None:
    package, _, rest = name.partition(".")
    if package == "numpy" and isinstance(obj, np.ufunc) and getattr(np, obj.__name__, None) is not obj:
        return None  # Another library's ufunc has no module of its own, and may have the name of one of NumPy's.
    if is_impure(name):
        return _impure(capture, obj, name)
    if name in ("builtins.eval", "builtins.exec"):
        capture.not_reusable(f"cannot watch what {rest} reads")
    if package == "builtins":
        return _BUILTINS.get(rest)
    if package in ("math", "cmath"):
        return _math(obj, _MATH_UFUNCS[rest], package == "cmath") if rest in _MATH_UFUNCS else None
    if package == "array_api_compat":
        library, _, function = rest.partition(".")
        found = _member(array_api, function)
        is_function = library in ("numpy", "cupy") and callable(found) and not isinstance(obj, type)
        return found if is_function else _choose(capture, obj, rest) if library in ("numpy", "cupy") else None
    if name.startswith("cupyx.scipy.special."):
        return getattr(importlib.import_module("scipy.special"), name.rpartition(".")[2], None)
    if package in ("scipy", "cupyx"):
        return FUNCTIONS.get(name.removeprefix("cupyx."))
    return _array_function(capture, obj, package, rest) if package in ("numpy", "cupy") else None


def _array_function(capture: Capture, obj: Any, package: str, name: str) -> Callable[..., Any] | None:
    """Ours for one of NumPy's or CuPy's functions. CuPy's have NumPy's names."""
    if name == "get_array_module":
        return lambda *arrays: capture.module(sys.modules[(capture.trace.array_type or np.ndarray).__module__])
    if name in ("errstate", "seterr"):
        return lambda **modes: _quietly(obj, modes)
    twin = _member(np, name)
    if isinstance(twin, np.ufunc):
        return lambda *args, **kwargs: _ufunc(twin, args, kwargs)
    if isinstance(obj, type):
        return _scalar_type(obj) if obj in _SCALAR_TYPES else FUNCTIONS.get(name) if name == "ndenumerate" else None
    # An alias, such as `np.concat`, is registered under its function's own name.
    key = name if name in FUNCTIONS else f"{name.rpartition('.')[0]}.{getattr(twin, '__name__', '')}".lstrip(".")
    if key in FUNCTIONS:
        return FUNCTIONS[key]
    if not hasattr(obj, "__name__"):
        return None
    return lambda *args, **kwargs: leave_to(twin if callable(twin) else obj, f"{package}.{name}", args, kwargs)


def _member(module: Any, dotted: str) -> Any:
    for part in dotted.split("."):
        module = getattr(module, part, None)
    return module


def _quietly(function: Callable[..., Any], modes: dict[str, str]) -> Any:
    if {"raise", "call"} & set(modes.values()):
        raise refuse("compiled kernels raise no floating-point errors, so np.errstate cannot ask for them")
    return function(**modes)


def _ufunc(function: np.ufunc, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if all(type(x) not in (Array, SymInt) and np.isscalar(x) for x in args) and not kwargs:
        return function(*args)
    out = args[function.nin :] or kwargs.pop("out", None)
    if out is not None:
        kwargs["out"] = out if isinstance(out, tuple) else (out,)
    return call_ufunc(function, "__call__", args[: function.nin], kwargs)


def _ufunc_method(function: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    # NumPy's own dispatch would miss traced arrays in a list.
    return call_ufunc(function, method, args, kwargs)


_SCALAR_TYPES = {dtype.type for dtype in DTYPES.values()}


def _scalar_type(kind: type) -> Callable[..., Any]:
    def convert(*args: Any) -> Any:
        if not trace_in(*args):
            return kind(*map(read_back, args))
        x = copy(as_array(args[0], kind))
        return x if x.ndim else result(x._value)

    return convert


def _impure(capture: Capture, function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        # A generator that starts from a seed gives the same numbers on every call.
        is_generator = isinstance(function, type) or name.endswith("default_rng")
        seeds = [kwargs.get(key) for key in ("seed", "rng", "entropy", "key", "bit_generator")]
        seeds += [] if name.startswith("scipy.") else args[:1]
        is_seeded = is_generator and any(seed is not None for seed in seeds)
        if capture.reused and not is_seeded:
            raise refuse(f"{name} gives something new on each call, which a trace would freeze")
        args = tuple([int(x) if type(x) is SymInt else x for x in args])
        return function(*args, **kwargs)

    return call


def _math(function: Callable[..., Any], name: str, is_complex: bool) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        if not trace_in(*args) or any(
            type(x) is Array and (x.ndim or (x.dtype.kind == "c") > is_complex) for x in args
        ):
            return function(*args)
        if name == "log" and len(args) == 2:
            return call(args[0]) / call(args[1])
        if len(args) != getattr(np, name).nin:
            return function(*args)
        answer = ufunc(name, *(as_array(x, DTYPES["complex128"] if is_complex else FLOAT64) for x in args))
        # Where NumPy gives a NaN or an infinity, Python may raise instead: let it.
        return as_number(answer) if answer.dtype.kind == "b" or expect(ufunc("isfinite", answer)) else function(*args)

    return call


def _len(x: Any) -> int:
    return x.shape[0] if type(x) is Array and x.ndim else len(x)


def _int(*args: Any, **kwargs: Any) -> Any:
    kind = type(args[0]) if len(args) == 1 and not kwargs else None
    return args[0] if kind is SymInt else as_integer(args[0]) if kind is Array else int(*args, **kwargs)


def _float(x: Any = 0.0, /) -> Any:
    return as_float(as_array(x)) if type(x) in (Array, SymInt) else float(read_back(x))


def _complex(*parts: Any) -> Any:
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


def _extreme(function: Callable[..., Any], pick: Callable[..., Any]) -> Callable[..., Any]:
    """`min` or `max`. Of integers it takes no decision, so a kept rank can differ on every call."""

    def call(*args: Any, **kwargs: Any) -> Any:
        items = args[0] if len(args) == 1 and type(args[0]) in (list, tuple) else args
        if kwargs or not all(type(x) in (int, SymInt) for x in items) or (trace := trace_in(*items)) is None:
            return function(*args, **kwargs)
        return public(reduce(lambda a, b: pick(a, b, trace.guards), map(extent_of, items)), trace)

    return call


def _type(*args: Any, **kwargs: Any) -> Any:
    if len(args) != 1:
        return type(*args, **kwargs)
    trace = CURRENT.get()
    capture: Any = trace and trace.root.capture_of_python
    # It may be called next, and then its methods run as they are.
    is_shadow = capture and id(args[0]) in capture.origins and type(args[0]) is not Array
    return capture.for_use(args[0].__class__) if is_shadow else args[0].__class__


def _hasattr(obj: Any, name: str) -> bool:
    # Our arrays have every attribute, but a number that one stands for does not.
    return hasattr(obj.__class__ if type(obj) is Array and obj._kind is not Kind.ARRAY else obj, name)


def _print(*args: Any, **kwargs: Any) -> None:
    # Showing a value would make the program depend on it.
    def shown(x: Any) -> Any:
        trace = x._storage.value.trace if type(x) is Array else None
        is_traced = trace is not None and not trace.is_single_use and x._storage.value.varies
        return f"<traced {x._spec}>" if is_traced else x._trace.guards._hint(x._extent) if type(x) is SymInt else x

    builtins.print(*map(shown, args), **kwargs)


_BUILTINS: dict[str, Callable[..., Any]] = {
    "len": _len,
    "int": _int,
    "float": _float,
    "complex": _complex,
    "min": _extreme(min, smaller),
    "max": _extreme(max, larger),
    "type": _type,
    "hasattr": _hasattr,
    "print": _print,
}
