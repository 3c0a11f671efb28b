"""What `Backend.call` can do without leaving the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbackend.ops.elementwise import UFUNCS, MakeComplex
from tensorbackend_cupy.library import Library
from tensorbackend_cupy.single_ops import SingleOps
from tensorbackend_cupy.ufuncs import Ufuncs


class Routines:
    """Each routine is named after the function of `tensorbackend.ops` that it does. One that returns
    `NotImplemented` leaves those operands to the host."""

    def __init__(self, library: Library) -> None:
        self._library, self._cupy = library, library.cupy
        self._single_ops = SingleOps(library)
        self.ufuncs = Ufuncs(library, self._single_ops)
        ours: list[Callable[..., Any]] = [self.gather, self.scatter, self.make_complex, self.special_function]
        self._by_name = {routine.__name__: routine for routine in ours}

    def call(self, function: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
        name = getattr(function, "__name__", "")
        if name in UFUNCS and function is getattr(np, name) and not options:
            return self.ufuncs.apply(name, *arrays)
        if function is np.frexp and arrays[0].dtype == np.float64:  # Narrower subnormals would be flushed.
            return self._cupy.frexp(*arrays)
        # An extension's function may have the name of one of ours.
        if name in self._by_name and function.__module__.startswith("tensorbackend."):
            return self._by_name[name](*arrays, **options)
        return NotImplemented

    def gather(self, x: Any, *indices: Any) -> Any:
        return self._single_ops.gather(x, *indices)

    def scatter(self, base: Any, new: Any, *indices: Any, combine: Any) -> Any:
        if combine is not None and base.dtype == np.float16:  # To a kernel these are mere bits.
            return NotImplemented
        return self._single_ops.scatter(base, new, *indices, combine=combine)

    def make_complex(self, real: Any, imag: Any) -> Any:
        return self._single_ops.elementwise(MakeComplex(), real, imag)

    def special_function(self, *arrays: Any, name: str, output: int) -> Any:
        function = getattr(self._library.module("cupyx.scipy.special:"), name, None)
        dtype = arrays[0].dtype
        loop = f"{dtype.char * len(arrays)}->{dtype.char}"
        if dtype.kind != "f" or any(x.dtype != dtype for x in arrays) or loop not in getattr(function, "types", ()):
            return NotImplemented
        assert function is not None and output == 0
        return function(*arrays)
