"""The warning that machine code cannot be had, and that a call goes on without it."""

from __future__ import annotations

import warnings

from tensorbackend.errors import FallbackWarning, NativeCodeError
from tensorbackend.program.sites import Site, user_site

_reasons: set[str] = set()


def warn_of(error: NativeCodeError) -> None:
    """Once for each reason, which is the machine's and so the same for every function and loop that meets it."""
    reason = str(error).partition("\n  at ")[0]  # Without the line that a failing op adds.
    if reason not in _reasons:
        where = user_site() or Site("<unknown>", 0)
        message = f"tensorbackend runs without its compiled kernels, and so more slowly: {reason}"
        warnings.warn_explicit(message, FallbackWarning, where.filename, where.line)
        _reasons.add(reason)
