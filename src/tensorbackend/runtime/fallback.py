"""What happens when machine code cannot be had: a call warns and goes on without it, unless it has had an effect."""

from __future__ import annotations

import warnings

from tensorbackend.errors import FallbackWarning, NativeCodeError, TensorBackendError
from tensorbackend.program.sites import Site, user_site

_reasons: set[str] = set()


def after_effect(error: NativeCodeError) -> TensorBackendError:
    """What to raise instead. Callers answer `error` by starting again, which would repeat the effect."""
    message = f"an op with effects has run, so the call cannot start again without its kernels: {error}"
    return TensorBackendError(message, phase="compile")


def warn_of(error: NativeCodeError) -> None:
    """Once for each reason, which is the machine's and so the same for every function and loop that meets it."""
    reason = str(error).partition("\n  at ")[0]  # Without the line that a failing op adds.
    if reason not in _reasons:
        where = user_site() or Site("<unknown>", 0)
        message = f"tensorbackend runs without its compiled kernels, and so more slowly: {reason}"
        warnings.warn_explicit(message, FallbackWarning, where.filename, where.line)
        _reasons.add(reason)
