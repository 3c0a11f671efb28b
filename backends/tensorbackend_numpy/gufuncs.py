"""Small factorisations by the very loops that `np.linalg` calls, without its Python, which takes as long as they do."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tensorbackend.ops import linalg
from tensorbackend.program.op import Op

_MOST_ELEMENTS = 2**13
# Private to NumPy, so nothing here counts on them being there.
_LOOPS: Any = getattr(np.linalg, "_umath_linalg", None)
_USED = ("svd", "svd_s", "eigh_lo", "eigvalsh_lo", "qr_r_raw", "qr_reduced")


def direct(op: Op, plain: Callable[..., Any]) -> Callable[..., Any]:
    """`plain`, which does `op`, with a short cut where there is one. Failures are left to `plain`."""
    loop = _loop_for(op) if all(hasattr(_LOOPS, name) for name in _USED) else None
    if loop is None:
        return plain
    # The loops report a failure as an invalid operation.
    guarded = np.errstate(all="ignore", invalid="raise")(loop)

    def call(a: np.ndarray) -> Any:
        if 0 < a.size < _MOST_ELEMENTS and a.dtype.char in "dD":
            try:
                return guarded(a)
            except FloatingPointError:
                pass
        return plain(a)

    return call


def _loop_for(op: Op) -> Callable[[np.ndarray], Any] | None:
    match op:
        case linalg.Svd("thin" | "values" as mode):
            return partial(_LOOPS.svd_s if mode == "thin" else _LOOPS.svd)
        case linalg.Eigh(lower=True, vectors=vectors):
            return partial(_LOOPS.eigh_lo if vectors else _LOOPS.eigvalsh_lo)
        case linalg.Qr("reduced"):
            return _qr
    return None


def _qr(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    packed, k = a.copy(), min(a.shape[-2:])
    q = _LOOPS.qr_reduced(packed, _LOOPS.qr_r_raw(packed))
    return q, np.where(_below_diagonal(k, a.shape[-1]), 0, packed[..., :k, :])


@lru_cache(maxsize=128)
def _below_diagonal(rows: int, columns: int) -> np.ndarray:
    return np.tri(rows, columns, -1, bool)
