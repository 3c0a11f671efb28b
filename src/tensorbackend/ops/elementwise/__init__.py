"""The elementwise primitives."""

from __future__ import annotations

from tensorbackend.ops.elementwise import (  # noqa: F401 (importing them fills UFUNCS)
    arithmetic,
    comparisons,
    division,
    exponentials,
    floats,
    logic,
    powers,
    trigonometry,
)
from tensorbackend.ops.elementwise.base import Elementwise, Ufunc
from tensorbackend.ops.elementwise.chain import ChainMultiply
from tensorbackend.ops.elementwise.conversions import Cast, Imag, MakeComplex, Real, Where
from tensorbackend.ops.elementwise.powers import IntegerPower
from tensorbackend.ops.elementwise.special import Special
from tensorbackend.program.op import FAMILIES, name_of

UFUNCS: dict[str, Elementwise] = {name_of(op()): op() for op in FAMILIES.values() if issubclass(op, Ufunc)}
"""The primitives that are ufuncs, by NumPy's names for them. The namespace composes the other ufuncs."""

__all__ = [
    "UFUNCS",
    "Cast",
    "ChainMultiply",
    "Elementwise",
    "Imag",
    "IntegerPower",
    "MakeComplex",
    "Real",
    "Special",
    "Where",
]
