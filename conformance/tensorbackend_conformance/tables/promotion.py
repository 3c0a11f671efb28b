"""Operands of two dtypes, and Python's numbers, which take the dtype of the array."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbackend.program.dtypes import DTYPES, NAMES
from tensorbackend_conformance.rows import Row, of_kinds
from tensorbackend_conformance.rules import Rule, exact, near, ulps
from tensorbackend_conformance.samples import Sample, spiked

X = spiked((37,))


def _other(name: str) -> Sample:
    return Sample(lambda _: spiked((37,), 1).make(DTYPES[name]))


def _alike(note: str, function: Callable[..., Any], *others: Sample, kinds: str = "biufc", rule: Rule = exact) -> Row:
    """The same function is traced, and called on NumPy's arrays."""
    return Row(function, [X, *others], function, of_kinds(kinds), rule, note=note, shift=None)


PROMOTION = [
    *(_alike(f"x + {name}, x < {name}", lambda x, y: (x + y, x < y), _other(name)) for name in NAMES),
    _alike("x + True, 3, 0.1 and 2j", lambda x: (x + True, x + 3, x + 0.1, x + 2j)),
    _alike("x + a NumPy scalar", lambda x: (x + np.int16(3), x + np.float32(0.1))),
    _alike("x < a number beyond its range", lambda x: (x < 2**70, x < -1), kinds="iu"),
    _alike("where(mask, x, 0.5)", lambda x, mask: np.where(mask, x, 0.5), _other("bool")),
    _alike("x / 3", lambda x: x / 3, rule=ulps(8)),
    _alike("sum(x)", lambda x: np.sum(x), kinds="biu", rule=near(0)),
]
