"""The errors and warnings that users see."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

Phase = Literal["trace", "compile", "run"]


class TensorBackendError(Exception):
    """Base of every error that the library raises. `phase` says when: "trace", "compile" or "run"."""

    phase: Phase = "trace"

    def __init__(self, *args: Any, phase: Phase | None = None) -> None:
        super().__init__(*args)
        if phase is not None:
            self.phase = phase


class ShapeError(TensorBackendError, ValueError):
    """Shapes that do not fit together, or sizes that break a guard."""


class ShapeOverflowError(ShapeError, OverflowError):
    """A shape with more elements or bytes than an array can address."""


class ElementCountError(ShapeError):
    """Data whose number of elements is not that of its shape."""


class UnsupportedError(TensorBackendError, NotImplementedError):
    """Something valid that the library cannot do."""


class NativeCodeError(UnsupportedError):
    """Machine code could not be built or loaded. The call has written nothing."""

    phase: Phase = "compile"


class BackendUnavailableError(TensorBackendError, RuntimeError):
    """A backend that is unknown, not installed or without its device."""

    phase: Phase = "run"


class FormatError(TensorBackendError, ValueError):
    """A file that is damaged, too new or not ours."""

    phase: Phase = "run"


class RuleError(TensorBackendError):
    """An extension op's batching rule has failed, or has given the wrong results for its operands."""


class FallbackWarning(UserWarning):
    """Something could not be compiled, and runs as plain Python or on library calls."""


class DegenerateSpectrumWarning(UserWarning):
    """A derivative passed through the vectors of repeated eigenvalues or singular values, and may be incomplete."""


# The rest are ours and NumPy's at once, so that users' `except` clauses keep working.


class ArgumentError(TensorBackendError, ValueError):
    """A bad value, where NumPy raises `ValueError`."""


class DTypeError(TensorBackendError, TypeError):
    """A bad dtype or type, where NumPy raises `TypeError`."""


class NumberOverflowError(TensorBackendError, OverflowError):
    """A number that does not fit the integer dtype in which it is to be stored."""


class IndexingError(TensorBackendError, IndexError):
    """A bad index."""


class AxisError(ShapeError, np.exceptions.AxisError):
    """An axis that the array does not have."""

    def __init__(self, message: str) -> None:
        np.exceptions.AxisError.__init__(self, message)


class LinAlgError(TensorBackendError, np.linalg.LinAlgError):
    """A matrix of the wrong shape, or a factorisation that failed."""


class GuardError(ShapeError):
    """A call on which something that was assumed while tracing does not hold."""

    phase: Phase = "run"


class IndexGuardError(GuardError, IndexingError):
    """A call on which an index that was assumed to fit its axis does not."""


class BodyError(GuardError):
    """A check inside a loop or a branch has failed. Another trace would fail there too."""


class BodyIndexError(BodyError, IndexingError):
    """That check was of an index."""
