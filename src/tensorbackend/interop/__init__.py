"""What libraries that take any array need in order to take ours, through the hooks that they offer for that.

einops and autoray look for no plug-ins, so they are imported here if they are installed.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tensorbackend.interop import contractions

WITH_TRACED_SIZES: dict[str, Callable[..., Any]] = {
    "opt_einsum.contract": contractions.contract,
    "opt_einsum.contract_expression": contractions.contract_expression,
}
"""By their dotted names, versions of the functions that would otherwise need the value of each size."""

with suppress(ImportError):
    from tensorbackend.interop import einops_backend

    WITH_TRACED_SIZES |= einops_backend.STANDARD

with suppress(ImportError):
    from tensorbackend.interop import autoray_backend  # noqa: F401
