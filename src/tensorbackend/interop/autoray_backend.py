"""autoray, and so quimb and cotengra, look for an array's functions under the name of its package."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from autoray import get_lib_fn, register_function
from autoray.autoray import register_module_alias

from tensorbackend import array_api as xp
from tensorbackend import numpy_api, scipy_api  # noqa: F401  (these register their functions)
from tensorbackend.runtime.context import to_host
from tensorbackend.tracing.array import FUNCTIONS

_NAME = "tensorbackend"
_CREATING = ("arange", "array", "asarray", "empty", "eye", "full", "identity", "linspace", "ones", "zeros")
_SCIPY = {"linalg.expm": "expm", "linalg.lu": "lu", "scipy.linalg.solve_triangular": "solve_triangular"}


def _as_for_numpy(name: str, *args: Any, **kwargs: Any) -> Any:
    return get_lib_fn("numpy", name)(*args, **kwargs)


def _drawn(name: str, *args: Any, **kwargs: Any) -> Any:
    return xp.asarray(_as_for_numpy(name, *args, **kwargs))


def _register(name: str, function: Callable[..., Any]) -> None:
    register_function(_NAME, name, function)


# NumPy's functions reach ours, unless they are given no array to ask, or are SciPy's.
register_module_alias(f"{_NAME}.scipy", "scipy")
register_module_alias(_NAME, "numpy")
for _name in _CREATING:
    _register(_name, FUNCTIONS[_name])
for _name in ("random.normal", "random.uniform"):
    _register(_name, partial(_drawn, _name))
for _name, _own in {**_SCIPY, "scipy.linalg.expm": "expm"}.items():
    _register(_name, FUNCTIONS[f"scipy.linalg.{_own}"])
_register("linalg.svd", partial(np.linalg.svd, full_matrices=False))
_register("complex", lambda real, imag: real + 1j * imag)
_register("to_numpy", to_host)
