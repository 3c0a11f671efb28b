"""Checks that the special functions that stay on the device are SciPy's, with CUDA's own functions beneath them."""

from __future__ import annotations

import warnings
from itertools import product
from typing import Any

import numpy as np

import tensorbackend as tb
from tensorbackend.ops.elementwise.special import Special, scipy_ufuncs
from tensorbackend_cupy.special import AGREEING, CORRECTIONS

NAMES = [*AGREEING, *CORRECTIONS]
_SIZES = np.array([0, 0.1, 0.5, 1, 1.5, 2, 3, 30, np.inf])
_FURTHER = {1: [90, 180, 699, 701, 800], 2: [1e-4]}
"""By the number of operands."""
_WITH_LIMITS = ("yn", "betaincinv")
"""For an infinite order or shape SciPy gives a limit, and we a NaN."""


def operands_of(name: str) -> np.ndarray:
    """Every combination of zeros, poles, infinities, NaNs and ordinary numbers, as a row for each operand."""
    count = scipy_ufuncs()[name].nin
    sizes = np.concatenate([_SIZES, _FURTHER.get(count, [])])
    rows = np.array(list(product([*sizes, *-sizes, np.nan], repeat=count))).T
    return rows[:, ~np.isinf(rows[:-1]).any(axis=0)] if name in _WITH_LIMITS else rows


def special_functions_are_scipys(cupy: Any) -> None:
    wrong = []
    for name in NAMES:
        ufunc, operands = scipy_ufuncs()[name], operands_of(name)
        with warnings.catch_warnings(action="ignore"):
            expected = np.reshape(ufunc(*operands), (ufunc.nout, -1))
        for output, wanted in enumerate(expected):
            program = tb.trace(Special(name, output), *operands)
            got = tb.interpret(program, *map(cupy.asarray, operands)).get()
            if not (agree := np.isclose(got, wanted, 1e-9, 1e-300, equal_nan=True)).all():
                wrong.append(f"{name}{tuple(operands[:, agree.argmin()].tolist())}")
    assert not wrong, " ".join(wrong)


CHECKS = [special_functions_are_scipys]
