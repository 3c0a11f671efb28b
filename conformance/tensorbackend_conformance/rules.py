"""How near to NumPy's answer a result must be. A rule takes both, and says which elements agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

Rule = Callable[[np.ndarray, np.ndarray], np.ndarray]


def bits(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Every bit, even of a NaN."""
    raw = f"V{wanted.itemsize}"
    return np.array(got).view(raw) == np.array(wanted).view(raw)


def exact(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Every bit, except that all NaNs are alike."""
    return _within(got, wanted, 0, signed_zeros=True)


def equal(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The same numbers, where NumPy leaves the sign of a zero to the processor."""
    return _within(got, wanted, 0, signed_zeros=False)


def ulps(count: int | np.ndarray, least: float = 0) -> Rule:
    """The same special values and signs of zeros; otherwise within `count` units in the last place of the magnitude.

    A formula that cancels is measured as if its result were at `least` the size of its terms.
    """

    def rule(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        if wanted.dtype.kind not in "fc":
            return got == wanted
        # float16 is computed in float32, so only its last rounding can differ.
        allowed = 1 if wanted.dtype == np.float16 else count
        size = np.clip(_finite_size(wanted), least, np.finfo(wanted.dtype).max / 2)
        return _within(got, wanted, allowed * np.spacing(size), signed_zeros=True)

    return rule


def near(count: int) -> Rule:
    """For sums in another order: the same special values, and otherwise within `count` epsilons of the largest."""

    def rule(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        if wanted.dtype.kind not in "fc":
            return got == wanted
        slack = count * np.finfo(wanted.dtype).eps * _finite_size(wanted).max(initial=1)
        return _within(got, wanted, slack, signed_zeros=False)

    return rule


def _finite_size(x: np.ndarray) -> np.ndarray:
    return np.maximum(*(np.where(np.isfinite(part), abs(part), 0) for part in (x.real, x.imag)))


def _within(got: np.ndarray, wanted: np.ndarray, slack: np.ndarray | float, *, signed_zeros: bool) -> np.ndarray:
    if wanted.dtype.kind == "c":
        real = _within(got.real, wanted.real, slack, signed_zeros=signed_zeros)
        return real & _within(got.imag, wanted.imag, slack, signed_zeros=signed_zeros)
    if wanted.dtype.kind != "f":
        return got == wanted
    agree = (got == wanted) | (abs(got - wanted) <= slack) | (np.isnan(got) & np.isnan(wanted))
    if signed_zeros:
        agree &= (got != 0) | (wanted != 0) | (np.signbit(got) == np.signbit(wanted))
    return agree


def type_fault(got: np.ndarray, wanted: np.ndarray) -> str | None:
    if (got.dtype, got.shape) == (wanted.dtype, wanted.shape):
        return None
    return f"gave {got.dtype}{list(got.shape)}, expected {wanted.dtype}{list(wanted.shape)}"


def fault(got: np.ndarray, wanted: np.ndarray, rule: Rule, operands: Sequence[np.ndarray] = ()) -> str | None:
    """What is wrong with `got`, if anything. Those `operands` that have its shape are quoted."""
    if problem := type_fault(got, wanted):
        return problem
    wrong = np.argwhere(~rule(got, wanted))
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    given = ", ".join(str(x[at]) for x in operands if x.shape == wanted.shape)
    return (
        f"{len(wrong)} of {wanted.size} elements differ; at {list(at)}{given and f', for {given},'} "
        f"gave {got[at]!s}, expected {wanted[at]!s}"
    )
