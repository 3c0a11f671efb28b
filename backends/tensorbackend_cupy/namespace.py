"""array-api-compat's namespace for CuPy, corrected wherever its answers are not NumPy's."""

from __future__ import annotations

from functools import partial
from typing import Any

from tensorbackend.ops.elementwise import UFUNCS, Ufunc
from tensorbackend_cupy.library import Library
from tensorbackend_cupy.ufuncs import Ufuncs


class Corrected:
    """A module in which some names are replaced."""

    def __init__(self, module: Any, corrections: dict[str, Any]) -> None:
        self._module = module
        self.__dict__.update(corrections)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def make_namespace(library: Library, ufuncs: Ufuncs) -> Corrected:
    compat = library.module("array_api_compat.cupy:")
    corrections: dict[str, Any] = {"astype": ufuncs.astype}
    for name, op in UFUNCS.items():
        corrections[name] = partial(ufuncs.apply, name)
        # The standard's `round` is `rint` for floats alone.
        if isinstance(op, Ufunc) and op.standard not in (None, "round"):
            corrections[str(op.standard)] = corrections[name]
    corrections["round"] = lambda x: ufuncs.apply("rint", x) if x.dtype.kind in "fc" else x.copy()
    return Corrected(compat, corrections)
