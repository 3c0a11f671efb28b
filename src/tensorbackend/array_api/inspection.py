"""What the namespace says about itself."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.array_api.devices import Device, DeviceLike, context_for
from tensorbackend.program.dtypes import DTYPES, FLOAT64, INT64, DType
from tensorbackend.program.spec import MAX_RANK
from tensorbackend.runtime.context import ENTERED, context_on, current_context
from tensorbackend.runtime.registry import available_backends, find_backend


class Info:
    """The namespace's capabilities, devices and dtypes."""

    def capabilities(self) -> dict[str, Any]:
        """Sizes may come from data, in compiled programs too."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        """The current context's."""
        return Device(current_context())

    def default_dtypes(self, *, device: DeviceLike | None = None) -> dict[str, DType]:
        """NumPy's defaults, on every device."""
        if device is not None:
            context_for(device)
        return {
            "real floating": FLOAT64,
            "complex floating": DTYPES["complex128"],
            "integral": INT64,
            "indexing": INT64,
        }

    def devices(self) -> tuple[Device, ...]:
        """The default device of each backend that works here, and those of the contexts that are entered."""
        defaults = [context_on(find_backend(name)) for name in available_backends()]
        return tuple(dict.fromkeys(map(Device, [*defaults, *ENTERED.get()])))

    def dtypes(
        self, *, device: DeviceLike | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes by name; with `kind`, those for which `isdtype` holds."""
        if device is not None:
            context_for(device)
        standard = {name: dtype for name, dtype in DTYPES.items() if name != "float16"}
        return {name: dtype for name, dtype in standard.items() if kind is None or np.isdtype(dtype, kind)}


def __array_namespace_info__() -> Info:
    """An object that tells of the namespace's capabilities, devices and dtypes."""
    return Info()
