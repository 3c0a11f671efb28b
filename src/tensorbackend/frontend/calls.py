"""Calls of code that is not the user's, and is not followed: put off until the kernels have run, or made outside."""

from __future__ import annotations

import builtins
import io
import re
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from importlib import import_module
from types import CellType, FrameType, FunctionType, MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorbackend.frontend import trust
from tensorbackend.frontend.bytecode import is_block, is_guarded
from tensorbackend.frontend.undoing import at_most_once
from tensorbackend.frontend.watch import MISSING
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.nested import is_undecided, leaves, mapped, state_of
from tensorbackend.tracing.numbers import note_text
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

_LEVELS = ("debug", "info", "warning", "error", "critical", "log")
_PROGRESS = ("update", "refresh", "write", "set_description", "set_description_str", "set_postfix", "set_postfix_str")
_SILENT = frozenset(
    ["builtins.print", *(f"logging.{owner}{level}" for owner in ("", "Logger.", "LoggerAdapter.") for level in _LEVELS)]
)
"""They give None, and nothing that the function reads depends on them."""
_WRITERS = re.compile(
    r"numpy\.(save|savez|savez_compressed|savetxt)|time\.sleep|_?warnings\.warn|_?io\.\w+\.(write|writelines|flush)"
)
"""Beside printing and logging, the calls that keep nothing that they are given, and change nothing that is traced."""
_INSPECTORS = ("heapq", "bisect", "inspect")
"""Their functions do nothing but compare, arrange and look at what they are given, which may as well be traced."""
HOLDERS = (
    *("builtins", "collections", "_collections", "queue", "_queue", "weakref", "warnings", "_warnings", "logging"),
    *("tqdm", *_INSPECTORS),
)
"""Their calls keep or show what they are given, and give back nothing that is computed from it."""
_SUMS = re.compile(r"collections\.Counter\.(total|update|subtract|__[ir]?(add|sub|neg)__)")
"""Except for these."""


class Call(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    name: str
    holds: bool = False
    """It only keeps or shows its arguments, so any value may go to it, even under `strict` or a derivative."""
    is_used: bool = True
    via: Callable[..., Any] | None = None
    """Makes the call from frames that look like the user's."""


class ShownArray:
    """An array as it is now, for a text that is made later."""

    __slots__ = ("array", "copy", "held")

    def __init__(self, array: Array) -> None:
        self.array, self.held, self.copy = array, array._storage.value, wrap(array._value, array._kind)


def outside(capture: Capture, call: Call) -> Any:
    """What a call gives that is made for real, on every call of the function, in its turn."""
    if capture.plain is not None:
        return capture.plain.call(call.function, *call.args, **call.kwargs)
    if capture.following and _is_in_scipy() and (answer := capture.for_scipy(call)) is not MISSING:
        return answer
    package, _, rest = call.name.partition(".")
    if package == "cytoolz" and is_forced(capture) and (original := getattr(import_module("toolz"), rest, None)):
        # It is a translation of toolz, and is often given generators, which cannot go outside.
        return capture.for_use(capture.root(original), True)(*call.args, **call.kwargs)
    call = call._replace(holds=call.holds or _only_holds(call.name))
    if package in _INSPECTORS and not all(map(capture.can_call_with, given := handed(call))):
        shadows = [state for leaf in given if (state := state_of(leaf))]
        if shadows == [state_of(call.function)]:
            return capture.watch.look(shadows[0].place)(*call.args, **call.kwargs)
    if package in ("logging", "traceback", "sys") and sys.exception() is not capture.outer_exception:
        capture.not_repeatable(f"{call.name} may ask which exception is being handled")
    is_rolled = bool(capture.flow.bodies)
    if trust.is_changing(call.name) and not _is_seeded(call) and not capture.sees_each_call and not is_rolled:
        raise refuse(f"{call.name} gives something new on each call, which a program would freeze. Pass that in")
    is_silent = call.name in _SILENT or (package == "tqdm" and not call.is_used and call.name.endswith(_PROGRESS))
    frames = list(_user_frames())
    call = call._replace(via=_from_frames(frames if call.holds else frames[:1]))
    if capture.is_differentiating and (is_silent or is_writer(call)):
        call = call._replace(via=at_most_once(call.via))  # type: ignore[arg-type]
    if call.name == "builtins.print" and getattr(state_of(call.kwargs.get("file")), "kind", None) is io.StringIO:
        for x in (x for x in call.args if type(x) is Array and x._storage.value.has_derivative):
            note_text(x._value, "")  # The function may read it back.
    if is_rolled:
        # A stream or a handler of the user's would see the function's objects as they were before the loop.
        return capture.call_back(call, is_silent=is_silent and _only_writes(capture, call))
    if is_silent:
        args, kwargs = mapped(lambda leaf: _shown(capture, leaf), (call.args, call.kwargs), opens=False)
        call = call._replace(args=args, kwargs=kwargs, is_used=False)
        # What it might raise must reach the function's own handlers.
        may_wait = capture.watch.is_kept and not is_in_handler()
        if may_wait and (later := by_value(call)) is not None and _only_writes(capture, call):
            return capture.deferred.append(later)
    return capture.outside(call)


def _is_in_scipy() -> bool:
    frame = next(followed_frames(), None)
    return frame is not None and frame.f_globals["__name__"].startswith("scipy.")


def _only_holds(name: str) -> bool:
    package, _, rest = name.partition(".")
    # A compiled class that names no module, as that of f2py's functions does, seems to be one of Python's.
    is_unknown = package == "builtins" and "." not in rest and not hasattr(builtins, rest)
    return package in HOLDERS and not is_unknown and not _SUMS.match(name)


def is_writer(call: Call) -> bool:
    return not call.is_used and bool(_WRITERS.fullmatch(call.name))


def _only_writes(capture: Capture, call: Call) -> bool:
    """Whether it runs no stream or handler of the user's, which could read the function's state. That is watched."""
    watch = capture.watch
    check: Callable[[Any], bool]
    if call.name == "builtins.print":
        sink, check = call.kwargs.get("file"), _is_plain_stream
    elif call.name.startswith("logging."):
        sink, check = call.args[0] if ".Logger" in call.name else None, _is_plain_log
    else:
        return True
    place = watch.fixed(None, call.name) if sink is None else getattr(state_of(sink), "place", None)
    if place is None or not watch.look(place, check):
        return False
    watch.demand(place._replace(label=f"where {call.name} writes"), f"{watch.constant(check)}({{0}})")
    return True


def _is_plain_stream(stream: Any) -> bool:
    stream = sys.stdout if stream is None else stream
    return _is_librarys(stream) and not getattr(stream, "closed", False)


def _is_plain_log(log: Any) -> bool:
    log = sys.modules["logging"].root if log is None else getattr(log, "logger", log)
    while log is not None:
        for part in (log, *log.handlers):
            if part.filters or not _is_librarys(part) or not _is_librarys(getattr(part, "formatter", None)):
                return False
        log = log.parent
    return True


def _is_librarys(obj: object) -> bool:
    return _is_library(type(obj).__module__)


@lru_cache(maxsize=64)
def _is_library(module: str) -> bool:
    return trust.is_library(module, ())


def by_value(call: Call) -> Call | None:
    """`call` with its arguments as they are now. None if they may have changed by the time that it is made."""
    is_method = ".Logger" in call.name or call.name.startswith("tqdm.")
    shown = call.args[is_method:], {name: value for name, value in call.kwargs.items() if name != "file"}
    for leaf in leaves(shown, opens=False):
        if not _is_value(leaf):
            return None
    args, kwargs = mapped(
        lambda leaf: ShownArray(leaf) if type(leaf) is Array else leaf,
        (call.args, call.kwargs),
        opens=False,
        copies=True,
    )
    return call._replace(args=args, kwargs=kwargs)


def _is_value(leaf: Any) -> bool:
    if is_undecided(leaf):
        return all(_is_value(x) and not getattr(x, "ndim", 0) for x in state_of(leaf).parts(leaf))
    return type(leaf) in (Array, SymInt) or trust.is_value(leaf) or getattr(state_of(leaf), "kind", None) is str


def _shown(capture: Capture, leaf: Any) -> Any:
    """A program's inputs, and what changes from one turn of a loop to the next, have no value to show."""
    if capture.can_call_with(leaf):
        return leaf
    if type(leaf) is Array:
        return f"<traced {leaf._spec}>"
    return leaf._extent if (hint := leaf._trace.guards._hint(leaf._extent)) is None else hint


def _is_seeded(call: Call) -> bool:
    """Whether it makes a generator from a seed, or uses an object that the function itself has made."""
    if call.args and (place := getattr(state_of(call.args[0]), "place", None)) is not None:
        return bool(place.is_result)
    seeds = [call.kwargs.get(key) for key in ("seed", "rng", "entropy", "key", "bit_generator")]
    seeds += [] if call.name.startswith("scipy.") else call.args[:1]
    return _constructs(call) and any(seed is not None for seed in seeds)


def _constructs(call: Call) -> bool:
    name = call.name.rpartition(".")[2]
    return name[0].isupper() or name in ("default_rng", "date", "datetime", "timedelta")


def is_repeatable(call: Call) -> bool:
    """Whether it only reads a clock, or makes or uses a generator of random numbers that is the function's own.

    That holds if all outside calls before it were repeatable too, since its objects are then no others.
    """
    given = [state_of(x) for x in handed(call._replace(function=None)) if type(x) is not Array or x.ndim]
    if not all(state is not None and state.place is not None and state.place.is_result for state in given):
        return False
    return trust.is_clock(call.name) or (call.name.startswith("numpy.random.") and (bool(given) or _constructs(call)))


def is_in_handler() -> bool:
    """Whether the code that is being followed is inside a `try` or a `with`."""
    return any(map(is_guarded, followed_frames()))


def is_asked_by_followed_code() -> bool:
    """Whether the nearest frame that is not ours is of code that is being followed."""
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("tensorbackend."):
        frame = frame.f_back
    return hasattr(frame.f_globals, "is_users")


def called(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def call_method(name: str, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(obj, name)(*args, **kwargs)


def _user_frames() -> Iterator[FrameType]:
    """One for each call that plain Python would be in. A function's innermost block has its name and current line."""
    is_covered = False
    for frame in followed_frames():
        if not is_covered:
            yield frame
        is_covered = is_block(frame.f_code)


def followed_frames() -> Iterator[FrameType]:
    """Those of the code that is being followed, from the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if hasattr(frame.f_globals, "is_users"):
            yield frame
        frame = frame.f_back


_DIRECT = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
_THROUGH = (lambda function, args, kwargs, inner: inner(function, args, kwargs)).__code__


def _from_frames(frames: list[FrameType]) -> Callable[..., Any]:
    """Logging, warnings and tracebacks name their caller's file, line and module."""
    via: Any = None if frames else FunctionType(_DIRECT, {})
    for frame in frames:
        code, found = frame.f_code, frame.f_globals["__builtins__"]
        place = {"co_filename": code.co_filename, "co_name": code.co_name, "co_firstlineno": frame.f_lineno}
        scope = found.capture.watch.value(found.real) if found.real.is_fixed else {"__name__": found.name}
        via = FunctionType((_DIRECT if via is None else _THROUGH).replace(**place), scope, None, via and (via,))  # type: ignore[arg-type]
    return via


def as_the_user(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _from_frames(list(_user_frames()))(function, args, kwargs)


def handed(call: Call, *, opens: bool = False) -> list[Any]:
    """The arrays and shadows that the callee gets."""
    return [leaf for leaf in reached(call, opens=opens) if type(leaf) is Array or state_of(leaf) is not None]


def reached(call: Call, *, opens: bool = False) -> list[Any]:
    """All that the callee gets, also inside the objects and closures that traced code made."""
    found: dict[int, Any] = {}
    trees = [(call.function, call.args, call.kwargs)]
    while trees:
        for leaf in leaves(trees.pop(), opens=opens):
            if id(leaf) not in found:
                found[id(leaf)] = leaf
                trees.append(_inside(leaf))
    return list(found.values())


def _inside(obj: Any) -> Any:
    kind = type(obj)
    if (state := state_of(obj)) is not None:
        return state.pending(obj) if state.place is None else ()
    if kind is FunctionType and hasattr(obj.__globals__, "is_users"):
        return [cell.cell_contents for cell in obj.__closure__ or () if cell != CellType()], obj.__defaults__
    if kind is MethodType:
        return obj.__self__, obj.__func__
    return (obj.func, obj.args, obj.keywords) if kind is partial else vars(obj) if kind is SimpleNamespace else ()


def varies(leaf: Any) -> bool:
    """Whether `leaf` is an array that may differ from call to call; in a trace for one call, that has a derivative."""
    return type(leaf) is Array and leaf._storage.value.varies and leaf._storage.value.trace is not None


def is_forced(capture: Capture) -> bool:
    """Whether we are in a library's call that cannot be made outside, though some of those that it makes can."""
    return capture.following > 0 and capture.on_trial is None and capture.sees_each_call


def no_derivative(name: str) -> str:
    return (
        f"cannot differentiate through {name}, which cannot be traced. "
        "Give the call a derivative with custom_vjp, or pass its arguments through stop_gradient"
    )
