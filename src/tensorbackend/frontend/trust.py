"""Whose code a function is, and so what becomes of a call to it.

The user's is followed. A short list of libraries is trusted to be pure. Everything else is outside.
"""

from __future__ import annotations

import enum
import operator
import re
import sys
from collections.abc import Collection
from fractions import Fraction
from functools import lru_cache, partial
from itertools import takewhile
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tensorbackend.array_api.devices import Device
from tensorbackend.program.dtypes import is_supported

# These only call what they are given, or make containers, so they may be handed shadows as they are.
_TRANSPARENT = (
    *("builtins", "abc", "collections", "dataclasses", "enum", "fractions", "functools", "itertools", "numbers"),
    *("operator", "types", "typing", "contextlib.nullcontext", "contextlib.suppress", "tensorbackend"),
    "contextlib._GeneratorContextManager",
)
_PURE = (
    *("numpy", "math", "cmath", "copy", "einops", "opt_einsum", "optree", "array_api_compat", "array_api_extra"),
    *("scipy.special", "scipy.linalg", "scipy.fft", "scipy.constants"),
    *("scipy._lib._array_api", "scipy._lib._array_api_override"),
    *("cupy.get_array_module", "cupy.asnumpy", "cupyx.scipy.special", "cupyx.scipy.linalg", "cupyx.scipy.fft"),
)
# Their answers differ from one call to the next even in a program that is otherwise left alone.
_CHANGING = (
    *("random", "_random", "secrets", "uuid", "time", "datetime", "numpy.random", "cupy.random", "scipy.stats._qmc"),
    *("scipy.stats.qmc", "posix.urandom", "nt.urandom", "os.urandom", "os.getenv", "io.open", "_io.open"),
    *("builtins.open", "builtins.input", "numpy.load", "numpy.loadtxt", "numpy.genfromtxt", "numpy.fromfile"),
    *("numpy.fromregex", "scipy.linalg.clarkson_woodruff_transform"),
)
# What in the packages above has effects, reads a setting, or calls back when it is used later.
_IMPURE = (
    *_CHANGING,
    *(f"builtins.{name}" for name in ("print", "id", "breakpoint", "help", "exit", "quit")),
    *(f"numpy.{name}" for name in ("save", "savez", "savez_compressed", "savetxt", "memmap", "testing", "ctypeslib")),
    *(f"numpy.{name}" for name in ("seterr", "seterrcall", "geterr", "geterrcall", "setbufsize", "getbufsize", "info")),
    *(f"numpy.{name}" for name in ("set_printoptions", "get_printoptions", "printoptions", "show_config", "test")),
    *(f"numpy.{name}" for name in ("array2string", "array_repr", "array_str", "vectorize", "frompyfunc", "f2py")),
    *(f"numpy.{name}" for name in ("lib.format", "lib.npyio", "lib._format_impl", "lib._npyio_impl", "show_runtime")),
    *("numpy.matlib.rand", "numpy.matlib.randn", "numpy.rec.fromfile", "numpy.polynomial.set_default_printstyle"),
    *(f"scipy.linalg.{name}" for name in ("lapack", "blas", "interpolative", "get_lapack_funcs", "get_blas_funcs")),
    *(f"scipy.special.{name}" for name in ("errstate", "seterr", "geterr")),
    *(f"scipy.fft.{name}" for name in ("set_workers", "get_workers", "set_backend", "set_global_backend")),
    *("scipy.fft.register_backend", "scipy.fft.skip_backend", "opt_einsum.shared_intermediates"),
    *("numpy.ma.mrecords", "numpy.distutils", "cupyx.scipy.fft.get_fft_plan", "einops.layers"),
    *("opt_einsum.testing", "opt_einsum.helpers", "array_api_extra.testing", "optree.dict_insertion_ordered"),
    *(f"numpy.fft.{name}" for name in ("config", "_config", "_cache", "_callback")),  # CuPy has those.
    *(f"tensorbackend.{name}" for name in ("save", "load", "interpret", "available_backends")),
)
_FOR_ANY_ARRAY = ("autoray", "cotengra", "quimb", "pandas")
_NEVER_THE_USERS = frozenset(
    {"tensorbackend", "numpy", "scipy", "cupy", "cupyx", "array_api_compat", "array_api_extra", "opt_einsum", "einops"}
)
_VALUES = (str, bytes, int, float, complex, bool, range, Fraction, re.Pattern, type(...), type(None), object, Device)
_SPARSE_BASES = re.compile(r"^(_spbase|spmatrix|IndexMixin|_(data|cs)_matrix|_(csr|csc|coo|dia)_base)\.")
"""Methods move among these from one release of SciPy to the next, so they all go by one name."""
_GETTERS = (operator.itemgetter, operator.attrgetter)


@lru_cache(maxsize=4096)
def _is_under(name: str, prefixes: tuple[str, ...]) -> bool:
    return any(name == prefix or name.startswith(prefix + ".") for prefix in prefixes)


def unvendored(name: str) -> str:
    """SciPy and scikit-learn have their own copies of the array API's helpers. xarray only has a file of that name."""
    found = re.search(r"\.array_api_(compat|extra)(?=\.)", name)
    is_copy = found and hasattr(sys.modules.get(name[: found.end()]), "__path__")
    return name[found.start() + 1 :] if found and is_copy else name


@lru_cache(maxsize=4096)
def is_trusted(name: str) -> bool:
    """Whether the function or class of this dotted name may run once, while tracing, in the place of every call."""
    if name.startswith("scipy.") and ".array_api_extra" in name:
        return False  # SciPy's copy takes every array for NumPy's, so it has to be followed.
    package, _, rest = (name := unvendored(name)).partition(".")
    if package == "array_api_compat" and rest.startswith(("numpy.", "cupy.")) and _is_under(rest, _IMPURE):
        return False
    if package == "cotengra":
        return name.endswith("Optimizer")  # The search for a path is part of tracing.
    if package == "cupy" and hasattr(np, rest.partition(".")[0]):
        return is_trusted(f"numpy.{rest}")
    return _is_under(name, _TRANSPARENT + _PURE) and not _is_under(name, _IMPURE)


def is_impure(name: str) -> bool:
    return _is_under(name, _IMPURE)


def is_transparent(name: str) -> bool:
    return _is_under(name, _TRANSPARENT)


def takes_any_array(name: str) -> bool:
    """Whether the library can hold an array of ours as it is, without converting it."""
    return _is_under(name, _FOR_ANY_ARRAY)


def reads_patterns(name: str) -> bool:
    """Such code is not followed. It would fix the pattern, and lose the derivatives of entries that are zero."""
    return name.startswith(("scipy.sparse.", "cupyx.scipy.sparse.")) and ".sparse.linalg." not in name


def is_clock(name: str) -> bool:
    return name.removesuffix("_ns") in ("time.time", "time.perf_counter", "time.monotonic", "time.process_time")


def is_changing(name: str) -> bool:
    """Whether it draws random numbers or reads a clock or a file, which a program or a loop's body would freeze."""
    return _is_under(name, _CHANGING) or (name.startswith("scipy.stats.") and name.endswith(".rvs"))


def home_of(obj: Any) -> str:
    """The module whose code this is. `functools.wraps` may have given a function another's name."""
    if type(obj) is FunctionType:
        return dict.get(obj.__globals__, "__name__") or ""
    if isinstance(obj, ModuleType):
        return obj.__name__
    owner = obj if isinstance(obj, type) else getattr(obj, "__objclass__", None)
    if isinstance(obj, BuiltinFunctionType):
        owner = obj if obj.__module__ else obj.__self__ if isinstance(obj.__self__, type) else type(obj.__self__)
    elif owner is None and not is_python(type(obj)) and isinstance(getattr(obj, "__module__", None), str):
        owner = obj  # A function of Cython's or NumPy's.
    module = (type(obj) if owner is None else owner).__module__
    return module if isinstance(module, str) else "builtins"


def is_python(kind: type) -> bool:
    return bool(kind.__flags__ & (1 << 9)) and not kind.__flags__ & (1 << 8)  # A heap type that is not immutable.


def public_name(obj: Any) -> str | None:
    """The dotted name under which a package offers a function or a class, without its private modules."""
    name, module = getattr(obj, "__name__", None), getattr(obj, "__module__", None)
    if isinstance(obj, np.ufunc):
        modules = ["numpy", "scipy.special", "scipy.special._ufuncs"]
    elif str(type(obj).__module__).startswith("cupy") and isinstance(name, str) and not isinstance(obj, type):
        modules, name = ["cupy"], name.removeprefix("cupy_")
    elif isinstance(module, str):
        parts = module.split(".")
        modules = [module.removeprefix("_"), *(".".join(parts[:depth]) for depth in range(1, len(parts) + 1))]
        modules.sort(key=len)
    else:
        return None
    for module in modules if isinstance(name, str) else ():
        if getattr(sys.modules.get(module), "__dict__", {}).get(name) is obj:
            return f"{module}.{name}"
    return None


def scipy_name(obj: Any) -> str | None:
    """The key in `FUNCTIONS` for one of SciPy's functions or methods.

    Python's go by their public package, as "scipy.ndimage.correlate1d" and "scipy.interpolate.PPoly._evaluate" do, so
    a wrapper and what it wraps have one name. Compiled ones keep their module.
    """
    module = getattr(obj, "__module__", None) if type(obj) is FunctionType else home_of(obj)
    name = getattr(obj, "__qualname__", None)
    if not isinstance(module, str) or not module.startswith("scipy.") or not isinstance(name, str):
        return None
    parts = takewhile(lambda part: part[0] != "_", module.split("."))
    if module.startswith("scipy.sparse."):
        name = _SPARSE_BASES.sub("sparray.", name)
    return f"{'.'.join(parts) if type(obj) is FunctionType else module}.{name}"


def full_name(obj: Any) -> str:
    """What to call a function, a method or a class."""
    name = getattr(obj, "__qualname__", None) or getattr(obj, "__name__", None) or type(obj).__qualname__
    return public_name(obj) or f"{home_of(obj)}.{name}"


def is_standard(module: str) -> bool:
    package = module.partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in sys.stdlib_module_names and (not path or path.startswith(sys.base_prefix))


def is_library(module: str, own_packages: Collection[str]) -> bool:
    """The user's own package may be installed too."""
    package = module.partition(".")[0]
    if package in _NEVER_THE_USERS or package.startswith("namedtuple_"):
        return True
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package not in own_packages and (is_standard(package) or "site-packages" in path or "dist-packages" in path)


def package_of(f: Any) -> str:
    """Of the function inside any wrappers."""
    while isinstance(f, partial | MethodType) or "__wrapped__" in getattr(f, "__dict__", ()):
        f = f.func if isinstance(f, partial) else f.__func__ if isinstance(f, MethodType) else f.__wrapped__
    package = home_of(f).partition(".")[0]
    return "__main__" if package in sys.stdlib_module_names else package


def wrapped_package(f: Any) -> str | None:
    """If a decorator of NumPy's or of the standard library has made `f` of another's function, whose that is."""
    home = home_of(f)
    is_known = type(f) is FunctionType and "__wrapped__" in vars(f) and (is_standard(home) or is_trusted(home))
    package = package_of(f) if is_known else None
    return None if package in _NEVER_THE_USERS else package


def is_ours(obj: Any) -> bool:
    return home_of(obj).partition(".")[0] in ("tensorbackend", "tensorbackend_numpy", "tensorbackend_cupy")


def own_methods(kind: type) -> dict[str, Any]:
    """What a named tuple or an enum has beyond its fields, and beyond what the standard library gave it."""
    found = {}
    for base in reversed(kind.__mro__):
        for name, member in vars(base).items():
            function = function_of(member)
            if type(function) is FunctionType and not is_library(home_of(function), ()):
                found[name] = member
    return found


def function_of(member: Any) -> Any:
    return getattr(member, "fget", None) or getattr(member, "__func__", member)


def is_value(obj: Any) -> bool:
    """Whether `obj` can never change, and nothing that it offers reads or changes anything else."""
    kind = type(obj)
    if kind in (tuple, frozenset):
        return all(map(is_value, obj))
    if kind is slice:
        return is_value((obj.start, obj.stop, obj.step))
    if isinstance(obj, np.generic):
        return kind.__module__ == "numpy" and (is_supported(obj.dtype) or obj.dtype.kind != "V")
    if isinstance(obj, enum.Enum):
        return is_value(obj._value_) and not own_methods(kind) and all(name[0] == "_" for name in vars(obj))
    is_type = kind.__module__ in ("typing", "types") and hasattr(obj, "__args__")
    return kind in _VALUES or kind in _GETTERS or is_type or isinstance(obj, np.dtype) or obj is NotImplemented
