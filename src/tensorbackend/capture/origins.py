"""Tells the user's code from libraries, and what can change from what cannot."""

from __future__ import annotations

import enum
import random
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, ModuleType
from typing import Any

import numpy as np

_ALWAYS_LIBRARIES = frozenset(
    {"tensorbackend", "numpy", "scipy", "cupy", "cupyx", "array_api_compat", "array_api_extra", "opt_einsum"}
)
_IMMUTABLE = (str, bytes, int, float, complex, range, frozenset, np.generic, np.dtype, enum.Enum, type(...))

# Modules and functions whose answers differ from one call to the next.
_IMPURE = (
    *("random", "_random", "secrets", "uuid", "time", "datetime", "numpy.random", "cupy.random"),
    *(f"scipy.stats.qmc.{name}" for name in ("Halton", "Sobol", "LatinHypercube", "PoissonDisk")),
    *("posix.urandom", "nt.urandom", "os.urandom", "os.getenv", "io.open", "_io.open", "builtins.input"),
    *("numpy.load", "numpy.loadtxt", "numpy.genfromtxt", "numpy.fromfile", "numpy.fromregex", "cupy.load"),
)


def module_name(obj: Any) -> str:
    if isinstance(obj, ModuleType):
        return obj.__name__
    if isinstance(obj, BuiltinFunctionType) and obj.__module__ is None:
        return type(obj.__self__).__module__
    # A gradient or a jitted function bears its function's module, and must not be taken for that function.
    is_ours = type(obj).__module__.startswith("tensorbackend.")
    name = getattr(obj, "__module__", None) if callable(obj) and not is_ours else None
    return name if isinstance(name, str) else type(obj).__module__


def is_library(module: str, own_packages: set[str]) -> bool:
    """Whether code there is left as it is and trusted to be pure. The user's own package may be installed too."""
    package = module.partition(".")[0]
    if package in _ALWAYS_LIBRARIES:
        return True
    if package in own_packages:
        return False
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_standard = package in sys.stdlib_module_names and (not path or path.startswith(sys.base_prefix))
    return is_standard or "site-packages" in path or "dist-packages" in path


def is_immutable(obj: Any) -> bool:
    """By the convention that only what cannot change hashes by value."""
    kind = type(obj)
    by_value = kind.__hash__ not in (None, object.__hash__) and kind.__eq__ is not object.__eq__ and _hashes(obj)
    return isinstance(obj, _IMMUTABLE) or kind in (object, slice) or (by_value and not isinstance(obj, tuple))


def _hashes(obj: Any) -> bool:
    """A wrapper, such as a mapping proxy, has a hash only if what it wraps has."""
    try:
        hash(obj)
    except TypeError:
        return False
    return True


def is_impure(name: str) -> bool:
    """`name` is dotted, from its package."""
    return any(name == known or name.startswith(known + ".") for known in _IMPURE)


def is_stream(obj: Any) -> bool:
    """A random generator or an iterator: using it changes it."""
    return isinstance(obj, random.Random | Iterator) or type(obj).__module__.startswith(("numpy.random", "cupy.random"))
