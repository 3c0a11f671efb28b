"""Stand-ins for the functions of trusted libraries: ours where we have one, and theirs where that can be traced."""

from __future__ import annotations

import importlib
import inspect
import operator
import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from array_api_compat import is_writeable_array

from tensorbackend import array_api
from tensorbackend.einsum.structured import is_structured
from tensorbackend.errors import UnsupportedError
from tensorbackend.frontend import calls, devices, following, python_builtins, scipy_code, trust
from tensorbackend.frontend.bytecode import UFUNC_METHODS
from tensorbackend.frontend.control.growing import Growing
from tensorbackend.frontend.overrides import overridden
from tensorbackend.frontend.text import forced
from tensorbackend.interop import WITH_TRACED_SIZES
from tensorbackend.program.dtypes import DTYPES, FLOAT64
from tensorbackend.tracing.array import FUNCTIONS, Array, Kind, in_trace, result
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.layout import copy
from tensorbackend.tracing.nested import DICTS, is_undecided, leaves, mapped, parts_of, state_of
from tensorbackend.tracing.numbers import as_number, expect, read_back
from tensorbackend.tracing.protocols import as_traced, call_ufunc, leave_to
from tensorbackend.tracing.symint import SymInt, trace_in
from tensorbackend.tracing.trace import refuse, withdraw
from tensorbackend.tracing.ufuncs import ufunc

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

INDEXED = {id(getattr(np, name)): f"numpy.{name}" for name in ("r_", "c_", "mgrid", "ogrid", "s_", "index_exp")}
"""These are indexed rather than called."""
_BY_PROTOCOL = ("floor", "ceil", "trunc", "prod", "sumprod")
"""The functions of `math` that work on any object with the right methods."""
_DECORATED = np.errstate()(np.geterr).__code__
_TRACED = frozenset({Array, SymInt})
_SIMPLE = frozenset({Array, SymInt, bool, int, float, complex, type(None)})
_TAKE_NAMESPACES = ("array_api_compat.", "array_api_extra.", "scipy._lib.")
_QUESTIONS: dict[str, Callable[..., Any]] = {
    "size": operator.attrgetter("size"),
    "is_lazy_array": lambda x: False,
    "is_writeable_array": lambda x: (
        x._kind is Kind.ARRAY and x._writeable if type(x) is Array else is_writeable_array(x)
    ),
}
"""Of `array_api_compat`, whose own would fix an array's size, or take a scalar for an array."""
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


class StandIn:
    """Does what a library's function does, and equals it, since a set or a dict may hold the real one."""

    def __init__(self, capture: Capture, real: Any, name: str, run: Callable[..., Any]) -> None:
        self.real, self._capture, self._run = real, capture, run
        self.gives_arrays = name.startswith(("numpy.", "cupy.", "scipy."))
        self.__name__ = self.__qualname__ = name.rpartition(".")[2]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (plain := self._capture.plain) is not None:
            return plain.call(self.real, *args, **kwargs)
        for argument in (*args, *kwargs.values()):
            if (
                type(argument) is not Array
                and is_undecided(argument)
                and self.real not in (str, repr, format, ascii, min, max, bool)
            ):
                answer = state_of(argument).call(self, args, kwargs)
                break
        else:
            answer = self._run(*args, **kwargs)
        if self._capture.flow.bodies and self._capture.flow.bodies[-1].region.is_dirty:
            self._capture.flow.save(sys._getframe(1))
        self._capture.has_returned()
        return answer

    def __getitem__(self, key: Any) -> Any:
        return self._run(key) if (plain := self._capture.plain) is None else plain.call(self.real.__getitem__, key)

    def __getattr__(self, name: str) -> Any:
        real = getattr(self.real, name)
        numpys = getattr(np, self.__name__, None)
        if name not in UFUNC_METHODS or not isinstance(numpys, np.ufunc):
            return real
        # NumPy's own dispatch would miss traced arrays in a list.
        ours = lambda *args, **kwargs: call_ufunc(numpys, name, args, kwargs)  # noqa: E731
        dotted = f"numpy.{self.__name__}.{name}"
        return StandIn(self._capture, real, dotted, partial(_call, self._capture, real, dotted, ours))

    def __eq__(self, other: object) -> bool:
        return self.real is (other.real if isinstance(other, StandIn) else other)

    def __hash__(self) -> int:
        return hash(self.real)


def stand_in(capture: Capture, obj: Any, name: str) -> StandIn | None:
    """What traced code calls for a trusted function or class of that dotted name. None if the real one will do."""
    if id(obj) in INDEXED:
        indexed = FUNCTIONS.get(f"{name.partition('.')[2]}[]")
        call = calls.Call(obj, (), {}, name)
        return indexed and StandIn(capture, obj, name, partial(devices.library_call, capture, call, indexed))
    name = trust.unvendored(name)
    if not name or trust.is_transparent(name):
        ours = python_builtins.stand_in(capture, obj, name)
        return ours and StandIn(capture, obj, name, ours)
    return StandIn(capture, obj, name, partial(_call, capture, obj, name, _ours(capture, obj, name)))


def _call(capture: Capture, real: Any, name: str, ours: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    if name.startswith(("math.", "cmath.")) and all(type(x) in (int, float, complex) for x in args):
        return real(*args, **kwargs)
    call = calls.Call(real, args, kwargs, name, holds=name == "copy.copy")
    if name == "copy.deepcopy":
        call = call._replace(holds=not capture.is_differentiating)  # Its copies would have no derivatives.
    ours = ours and partial(devices.library_call, capture, call, ours)
    if ours is None and scipy_code.host_version(name):
        return scipy_code.on_device(capture, call)
    if ours is None:
        scipy_code.stop_at_lapack(capture, call)
    if ours is None and scipy_code.is_to_follow(call):
        return scipy_code.follow(capture, call)
    if name.startswith(_TAKE_NAMESPACES):
        args, kwargs = mapped(partial(_real_module, capture), (args, kwargs), opens=False)
    if "optimize" in kwargs:
        kwargs["optimize"] = capture.payload(kwargs["optimize"])  # A search for a path is part of tracing.
    if name == "numpy.datetime64":
        return calls.outside(capture, call)
    given = [*args, *kwargs.values()]
    if not _SIMPLE.issuperset(map(type, given)):
        if (other := next(filter(is_undecided, leaves(given, opens=False)), None)) is not None:
            return state_of(other).call(capture.trusted.get(id(real)) or real, args, kwargs)
        package, _, rest = name.partition(".")
        if name == "copy.copy" and args:
            outer = args[0] if (state := state_of(args[0])) is None else state.opened(args[0])
            if parts_of(outer) is not None:
                return real(outer)  # The containers inside it are shared with the copy, so they are not opened.
        is_grown = package in ("numpy", "cupy") and args and type(state_of(args[0])) is Growing
        if is_grown and (answer := state_of(args[0]).joined(rest, ours, args, kwargs)) is not None:
            return answer
        is_opaque = not (ours and package == "scipy") and any(map(_is_opaque, leaves(given, opens=False)))
        is_opaque &= not (name == "numpy.einsum" and any(map(is_structured, given)))
        if is_opaque and capture.objection(call) is None:
            return calls.outside(capture, call)
        if is_opaque and (answer := overridden(capture, call, is_ours=ours is not None)) is not NotImplemented:
            return answer
        args, kwargs = mapped(lambda leaf: read_back(forced(leaf)), (args, kwargs))
        given = leaves((args, kwargs))
        call = call._replace(args=args, kwargs=kwargs)
    if ours is None and _is_better_outside(capture, call, given):
        return calls.outside(capture, call)
    cuts, refusal, followed_calls = capture.cuts, capture.trace.refusal, capture.followed_calls
    try:
        answer = ours(*args, **kwargs) if ours else _as_it_is(capture, call)
        # An array of strings, say, which the library may hand on. Only one that is made anew on each call can be.
        is_untraced = type(answer) is np.ndarray and capture.repeats and calls.is_forced(capture)
        return calls.outside(capture, call) if is_untraced and capture.objection(call) is None else answer
    except Exception as error:
        is_refused = capture.trace.refusal is not refusal
        # A function among the arguments may have had effects already.
        calls_back = any(callable(x) and not isinstance(x, type | np.poly1d) for x in given) or capture.cuts != cuts
        calls_back &= not (ours and name.startswith("scipy.") and capture.followed_calls == followed_calls)
        if (
            calls_back
            or capture.is_abandoned
            or not (is_refused or (ours is None and capture.repeats and any(map(calls.varies, given))))
        ):
            raise
        if (why := capture.objection(call)) is not None:
            if ours is not None and scipy_code.is_to_follow(call):
                withdraw(refusal)
                return scipy_code.follow(capture, call)
            if not is_refused or (
                ours is not None and isinstance(error, UnsupportedError) and "asks for" not in str(error)
            ):
                raise
            withdraw(refusal)
            raise refuse(why) from None
    withdraw(refusal)
    return calls.outside(capture, call)


def _real_module(capture: Capture, leaf: Any) -> Any:
    state = state_of(leaf)
    return capture.watch.value(state.place) if state is not None and state.kind is ModuleType else leaf


def _is_opaque(leaf: Any) -> bool:
    """Whether it is the shadow of something that a library can only make sense of for real."""
    state = state_of(leaf)
    if state is None or state.kind is str or callable(leaf):
        return False
    return state.is_foreign or state.kind not in (list, *DICTS)


def _is_better_outside(capture: Capture, call: calls.Call, given: list[Any]) -> bool:
    """Whether a function that we lack would only ask for the data that it is given."""
    package, _, rest = call.name.partition(".")
    arrays = [x for x in given if type(x) is Array and (calls.varies(x) or capture.trace.is_single_use)]
    if arrays and call.function is np.nditer:
        return True  # That of NumPy 2.0 crashes if an operand refuses to be converted.
    if not arrays or isinstance(call.function, type | np.ufunc) or rest in _BY_PROTOCOL:
        return False
    if package in ("numpy", "cupy", "cupyx"):
        return all(map(capture.can_call_with, arrays))
    is_scalar = package in ("scipy", "math", "cmath") and not any(x.ndim for x in arrays)
    return is_scalar and capture.repeats and capture.objection(call) is None


def _as_it_is(capture: Capture, call: calls.Call) -> Any:
    function, args, kwargs, name = call[:4]
    package, _, rest = name.partition(".")
    if package in ("numpy", "cupy") and not isinstance(function, type):
        run = lambda *args, **kwargs: leave_to(_member(np, rest) or function, name, args, kwargs)  # noqa: E731
        return devices.library_call(capture, call, run, *args, **kwargs)
    if package in ("math", "cmath", "copy", "optree"):
        return function(*args, **kwargs)
    function = WITH_TRACED_SIZES.get(name, function)
    run = lambda *args, **kwargs: as_traced(following.without_hashed_sizes(capture, function, args, kwargs))  # noqa: E731
    return devices.library_call(capture, call, run, *args, **kwargs)


def _ours(capture: Capture, obj: Any, name: str) -> Callable[..., Any] | None:
    package, _, rest = name.partition(".")
    if package == "numpy" and isinstance(obj, np.ufunc) and getattr(np, obj.__name__, None) is not obj:
        return None  # Another library's ufunc has no module of its own, and may have the name of one of NumPy's.
    if package in ("math", "cmath"):
        return _math(obj, _MATH_UFUNCS[rest], package == "cmath") if rest in _MATH_UFUNCS else None
    if package == "array_api_compat" and rest.rpartition(".")[2] in ("array_namespace", "get_namespace"):
        return partial(devices.array_namespace, capture, obj)
    if package == "array_api_compat" and rest.removeprefix("common.").removeprefix("_helpers.") in _QUESTIONS:
        return _QUESTIONS[rest.rpartition(".")[2]]
    if package == "array_api_compat":
        library, _, function = rest.partition(".")
        found = _member(array_api, function)
        is_function = library in ("numpy", "cupy") and callable(found) and not isinstance(obj, type)
        if is_function and library == "numpy" and obj is _member(np, function):
            return _ours(capture, obj, rest) or found  # NumPy's own, which takes more arguments than the standard's.
        if is_function and library == "numpy" and (wider := _ours(capture, obj, rest)) is not None:
            return partial(_standard_or_wider, found, wider)
        return found if is_function else _ours(capture, obj, rest) if library in ("numpy", "cupy") else None
    if name.startswith("cupyx.scipy.special.") and hasattr(obj, "nin"):  # A ufunc.
        return getattr(importlib.import_module("scipy.special"), name.rpartition(".")[2], None)
    if package in ("scipy", "cupyx"):
        return scipy_code.version_of(capture, obj, name.removeprefix("cupyx."))
    return _array_function(capture, obj, rest) if package in ("numpy", "cupy") else None


def _standard_or_wider(standard: Any, wider: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`array_api_compat` passes the keywords that the standard lacks, such as `order`, on to NumPy."""
    is_standard = not kwargs or kwargs.keys() <= inspect.signature(standard).parameters.keys()
    return (standard if is_standard else wider)(*args, **kwargs)


def _array_function(capture: Capture, obj: Any, name: str) -> Callable[..., Any] | None:
    """Ours for one of NumPy's or CuPy's functions. CuPy's have NumPy's names."""
    if name == "get_array_module":
        return partial(_array_module, capture)
    if name == "asnumpy":
        return partial(devices.asnumpy, capture)
    if name == "errstate":
        return partial(_ErrorState, capture)
    numpys = _member(np, name)
    if isinstance(numpys, np.ufunc):
        return partial(_ufunc, numpys)
    if isinstance(obj, type):
        return _scalar_type(obj) if obj in _SCALAR_TYPES else FUNCTIONS.get(name) if name == "ndenumerate" else None
    # An alias, such as `np.concat`, is registered under its function's own name.
    key = name if name in FUNCTIONS else f"{name.rpartition('.')[0]}.{getattr(numpys, '__name__', '')}".lstrip(".")
    return partial(in_trace, FUNCTIONS[key]) if key in FUNCTIONS else None


def _array_module(capture: Capture, *arrays: Any) -> Any:
    kinds = [x.__class__ for x in arrays if type(x) is Array and x._kind is not Kind.NUMBER]
    on_device = any(kind is not Array and not issubclass(kind, np.ndarray | np.generic) for kind in kinds)
    return capture.root(sys.modules["cupy" if on_device else "numpy"])


def _member(module: Any, dotted: str) -> Any:
    for part in dotted.split("."):
        module = getattr(module, part, None)
    return module


class _ErrorState(np.errstate):
    """Outside calls that are made inside it get its modes."""

    def __init__(self, capture: Capture, **modes: Any) -> None:
        super().__init__(**modes)
        self._capture, self._modes = capture, modes

    def __enter__(self) -> None:
        capture = self._capture
        if capture.plain is None and {"raise", "call", "print", "log"} & set(self._modes.values()):
            raise refuse("compiled kernels raise no floating-point errors, so np.errstate cannot ask for them")
        self._before = capture.error_modes
        capture.error_modes = self._modes if "all" in self._modes else {**self._before, **self._modes}
        super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._capture.error_modes = self._before
        super().__exit__(*exception)


def modes_of(function: Any) -> dict[str, Any] | None:
    """What `np.errstate` sets, if it has decorated `function`."""
    if type(function) is not FunctionType or function.__code__ is not _DECORATED:
        return None
    state = next(cell.cell_contents for cell in function.__closure__ or () if type(cell.cell_contents) is np.errstate)
    first, second = (np.errstate(all=mode)(state(np.geterr))() for mode in ("ignore", "warn"))
    return dict(first.items() & second.items())


def _ufunc(function: np.ufunc, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs and _TRACED.isdisjoint(map(type, args)) and all(map(np.isscalar, args)):
        return function(*args)
    out = args[function.nin :] or kwargs.pop("out", None)
    if out is not None:
        kwargs["out"] = out if isinstance(out, tuple) else (out,)
    return call_ufunc(function, "__call__", args[: function.nin], kwargs)


_SCALAR_TYPES = {dtype.type for dtype in DTYPES.values()}


def _scalar_type(kind: type) -> Callable[..., Any]:
    def convert(*args: Any) -> Any:
        if not trace_in(*args):
            return kind(*args)
        x = copy(as_array(args[0], kind))
        return x if x.ndim else result(x._value)

    return convert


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
