"""The frontend asks whose code a function is, and whether it is Python. The stand-ins must answer as CuPy's own do."""

import ctypes
from types import FunctionType, MethodType

_FLAGS_OFFSET, _IMMUTABLE = 21 * ctypes.sizeof(ctypes.c_void_p), 1 << 8


def _freeze(kind):
    """Mark a class as an extension type is marked. Python has no way to ask for that."""
    flags = ctypes.c_ulong.from_address(id(kind) + _FLAGS_OFFSET)
    assert flags.value == kind.__flags__
    flags.value |= _IMMUTABLE
    return kind


@_freeze
class CythonFunction:
    __module__ = "_cython"

    def __init__(self, run, module, qualified_name):
        self._run, self.__module__, self.__qualname__ = run, module, qualified_name
        self.__name__ = qualified_name.rpartition(".")[2]

    def __call__(self, /, *arguments, **keywords):
        return self._run(*arguments, **keywords)

    def __get__(self, instance, kind=None):
        return self if instance is None else MethodType(self, instance)


_FORWARDER = compile("lambda *arguments, **keywords: run(*arguments, **keywords)", "<cupy>", "eval").co_consts[0]


def function_like(real, run):
    module, name = getattr(real, "__module__", None) or "cupy", getattr(real, "__name__", "function")
    if type(real) is not FunctionType:
        return CythonFunction(run, module, name)
    function = FunctionType(_FORWARDER, {"__name__": real.__globals__.get("__name__", module), "run": run}, name)
    function.__module__, function.__qualname__ = module, real.__qualname__
    return function


def class_like(real):
    """A decorator, after which no member can be added."""

    def disguise(kind):
        for name, member in list(vars(kind).items()):
            if type(member) is FunctionType:
                setattr(kind, name, CythonFunction(member, real.__module__, f"{real.__name__}.{name}"))
            elif type(member) is property:
                setattr(kind, name, property(CythonFunction(member.fget, real.__module__, name), member.fset))
        kind.__module__, kind.__name__, kind.__qualname__ = real.__module__, real.__name__, real.__qualname__
        return _freeze(kind) if real.__flags__ & _IMMUTABLE else kind

    return disguise
