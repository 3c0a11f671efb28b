"""The running total of a reduction.

A loop adds a short run of values in their own type, and then adds that run to a `Total`. The total of a float sum
loses next to nothing, so the error is that of one run, whatever the length: float32 is kept in float64, and float64
with the rounding errors beside it.
"""

from __future__ import annotations

from tensorbackend.kernels.form import BYTES, FLOATS, Reduction
from tensorbackend_numpy.codegen.arithmetic import cast, combine, identity
from tensorbackend_numpy.native.ir import Function, Value, Variable

RUN = 16
"""Values that a float sum adds one after another, as many as in NumPy's pairwise sum."""


def is_float_sum(reduction: Reduction) -> bool:
    return reduction.combine == "sum" and reduction.dtype in FLOATS


def plane_count(reduction: Reduction) -> int:
    """How many numbers make up its total."""
    return 2 if is_float_sum(reduction) and reduction.dtype == "float64" else 1


def across_lanes(reduction: Reduction, vector: Value) -> Value:
    """The lanes combined pairwise."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        low, high = vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half))
        vector = combine(reduction.combine, reduction.dtype, low, high)
    return vector.lane(0)


class Total:
    def __init__(self, code: Function, reduction: Reduction, lanes: int) -> None:
        self.reduction = reduction
        self._dtype = "float64" if is_float_sum(reduction) else reduction.dtype
        self._stored = "uint8" if self._dtype == "bool" else self._dtype
        start = identity(code, reduction.combine, self._dtype).spread(lanes)
        self._planes = [Variable(start) for _ in range(plane_count(reduction))]

    def add(self, value: Value) -> None:
        self._add(cast(value, self.reduction.dtype, self._dtype))

    def _add(self, value: Value) -> None:
        old = self._planes[0].get()
        new = combine(self.reduction.combine, self._dtype, old, value)
        self._planes[0].set(new)
        if len(self._planes) == 2:  # Knuth's two-sum gives the rounding error exactly.
            taken = new.binary("fsub", old)
            self._add_error(old.binary("fsub", new.binary("fsub", taken)).binary("fadd", value.binary("fsub", taken)))

    def _add_error(self, error: Value) -> None:
        self._planes[1].set(self._planes[1].get().binary("fadd", error))

    def is_decided(self) -> Value:
        """Whether no further value can change this total, which is of bools."""
        total = self._planes[0].get()
        return total if self.reduction.combine == "max" else ~total

    def result(self) -> Value:
        total = self._planes[0].get()
        if len(self._planes) == 2:
            # An infinity makes the error NaN, and is the answer by itself.
            error = self._planes[1].get()
            total = error.binary("fcmp ord", error, "i1").select(total.binary("fadd", error), total)
        return cast(total, self._dtype, self.reduction.dtype)

    def save(self, planes: list[Value], row: Value) -> None:
        """Write this total to element `row` of one array for each plane."""
        for address, plane in zip(planes, self._planes, strict=True):
            (address + row * BYTES[self._stored]).store(cast(plane.get(), self._dtype, self._stored))

    def add_saved(self, planes: list[Value], row: Value) -> None:
        like = cast(self._planes[0].get(), self._dtype, self._stored)
        saved = [(address + row * BYTES[self._stored]).load(like.scalar, like.lanes) for address in planes]
        self._add(cast(saved[0], self._stored, self._dtype))
        if len(saved) == 2:
            self._add_error(saved[1])
