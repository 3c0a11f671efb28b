"""Native functions that multiply one tile of a `Product`.

Their frame holds the addresses of left, right and out, then the tile's origin along each `Axis`.
"""

from __future__ import annotations

from enum import IntEnum
from functools import cache

from tensorbackend_numpy.codegen.arithmetic import BYTES, TYPES
from tensorbackend_numpy.native.ir import Function, Module, Value, Variable
from tensorbackend_numpy.native.machine import Code, Processor

DIRECT_DEPTH = 512
"""The longest sums that `direct` takes."""

_TILE_ROWS = 4
# Hardware does not foresee short rows that are read side by side.
_ROWS_AHEAD, _BYTES_AHEAD = 16, 256


class Axis(IntEnum):
    M = 0
    N = 1
    K = 2
    BATCH = 3  # The last batch axis. Only `direct` loops over it.


class BlasNumber(IntEnum):
    """The words that `gemm` and `gemv` take after each axis's extent and block."""

    ROUTINE = 8
    LEFT_TRANSPOSED = 9  # The letter "T" or "N".
    LEFT_STRIDE = 10  # In elements, between rows or, if transposed, columns.
    RIGHT_TRANSPOSED = 11
    RIGHT_STRIDE = 12
    ONE = 13  # Two words each, enough for any dtype.
    ZERO = 15
    UNIT_STRIDE = 17


class DirectNumber(IntEnum):
    """The words that `direct` takes after each axis's extent and block: strides in bytes."""

    LEFT_BATCH = 8
    LEFT_M = 9
    LEFT_K = 10
    RIGHT_BATCH = 11
    RIGHT_K = 12
    RIGHT_N = 13
    OUT_BATCH = 14


def _counts(code: Function) -> list[Value]:
    frame, numbers = code.arguments
    return [(numbers[axis] - frame[3 + axis]).at_most(numbers[len(Axis) + axis]) for axis in Axis]


def _by_address(value: Value) -> Value:
    address = value.code.reserve("i64")
    address.store(value)
    return address


def _define_gemm(module: Module) -> None:
    """Fortran is column-major, so it is asked for the transpose: right before left."""
    with module.function("gemm", "ptr", "ptr") as code:
        frame, numbers = code.arguments
        left, right, out = map(frame.pointer, range(3))
        m, n, k, _ = map(_by_address, _counts(code))
        word = numbers.word
        code.call(
            numbers.pointer(BlasNumber.ROUTINE),
            *(word(BlasNumber.RIGHT_TRANSPOSED), word(BlasNumber.LEFT_TRANSPOSED), n, m, k, word(BlasNumber.ONE)),
            *(right, word(BlasNumber.RIGHT_STRIDE), left, word(BlasNumber.LEFT_STRIDE)),
            *(word(BlasNumber.ZERO), out, word(Axis.N)),
        )


def _define_gemv(module: Module) -> None:
    """For a left operand of one row, whose LEFT_STRIDE is between its elements."""
    with module.function("gemv", "ptr", "ptr") as code:
        frame, numbers = code.arguments
        left, right, out = map(frame.pointer, range(3))
        _, n, k, _ = _counts(code)
        transposed = numbers[BlasNumber.RIGHT_TRANSPOSED].eq(ord("T"))
        rows, columns = _by_address(transposed.select(k, n)), _by_address(transposed.select(n, k))
        word = numbers.word
        code.call(
            numbers.pointer(BlasNumber.ROUTINE),
            *(word(BlasNumber.RIGHT_TRANSPOSED), rows, columns, word(BlasNumber.ONE)),
            *(right, word(BlasNumber.RIGHT_STRIDE), left, word(BlasNumber.LEFT_STRIDE)),
            *(word(BlasNumber.ZERO), out, word(BlasNumber.UNIT_STRIDE)),
        )


@cache
def blas_callers(processor: Processor) -> Code:
    module = Module()
    _define_gemm(module)
    _define_gemv(module)
    return Code(str(module), processor, ("gemm", "gemv"), optimise=False)


class _Direct:
    """Real products without BLAS, whose set-up and copying outweigh the arithmetic when a matrix is small or thin.

    It takes a panel of the right operand's columns at a time, and keeps a few rows of the result in registers.
    """

    def __init__(self, code: Function, dtype: str, processor: Processor) -> None:
        self.code, self.scalar, self.size, self.processor = code, TYPES[dtype], BYTES[dtype], processor
        self.frame, self.numbers = code.arguments
        self.m, self.n, self.k, self.batch = _counts(code)
        self.strides = {number: self.numbers[number] for number in DirectNumber}
        self.out_row = self.numbers[Axis.N] * self.size
        along = self.strides[DirectNumber.LEFT_K]
        self.prefetch_step = along.eq(self.size).select(along * _TILE_ROWS, along)
        self.out_ahead = (self.m > 2 * _ROWS_AHEAD).select(self.out_row * _ROWS_AHEAD, code.constant(_BYTES_AHEAD))
        self.widest = 2 * processor.vector_bytes // self.size
        self.packed = code.reserve(f"[{DIRECT_DEPTH} x <{self.widest} x {self.scalar}>]")

    def write(self) -> None:
        code, strides = self.code, self.strides
        with code.range(0, self.batch) as index:
            left = self.frame.pointer(0) + index * strides[DirectNumber.LEFT_BATCH]
            right = self.frame.pointer(1) + index * strides[DirectNumber.RIGHT_BATCH]
            out = self.frame.pointer(2) + index * strides[DirectNumber.OUT_BATCH]
            done = code.name()
            for width in (self.widest >> halvings for halvings in range(self.widest.bit_length())):
                # The widest panel that fits. The last one overlaps its neighbour, which needs no masks.
                with code.when(self.n > width - 1):
                    with code.range(0, self.n, width) as column:
                        self._panel(left, right, out, column.at_most(self.n - width), width)
                    code.jump(done)
            code.place(done)

    def _panel(self, left: Value, right: Value, out: Value, column: Value, width: int) -> None:
        code, strides = self.code, self.strides
        panel, panel_row = self._adjacent(right + column * strides[DirectNumber.RIGHT_N], width)
        with code.range(0, self.m, _TILE_ROWS) as first:
            # Rows past the end repeat the last one.
            rows = [first, *((first + row).at_most(self.m - 1) for row in range(1, _TILE_ROWS))]
            lefts = [left + row * strides[DirectNumber.LEFT_M] for row in rows]
            totals = [Variable(code.constant("0.0", self.scalar, width)) for _ in rows]
            ahead = lefts[0] + strides[DirectNumber.LEFT_M] * _ROWS_AHEAD
            with code.range(0, self.k) as depth:
                code.prefetch(ahead + depth * self.prefetch_step)
                factors = (panel + depth * panel_row).load(self.scalar, width)
                for start, total in zip(lefts, totals, strict=True):
                    factor = (start + depth * strides[DirectNumber.LEFT_K]).load(self.scalar)
                    total.set(code.intrinsic("fmuladd", factor, factors, total.get()))
            for row, total in zip(rows, totals, strict=True):
                address = out + (row * self.out_row + column * self.size)
                address.store(total.get())
                code.prefetch(address + self.out_ahead)

    def _adjacent(self, right: Value, width: int) -> tuple[Value, Value]:
        """The panel with its columns side by side, copied if need be, and the stride between its rows."""
        code, down, across = self.code, self.strides[DirectNumber.RIGHT_K], self.strides[DirectNumber.RIGHT_N]
        if width == 1:
            return right, down
        # Rows that are far apart evict one another, which matters if they are read more than once.
        is_apart = across.ne(self.size) | ((down > 512) & (self.m > _TILE_ROWS))
        with code.when(is_apart), code.range(0, self.k) as depth:
            start = right + depth * down
            code.prefetch(start + _BYTES_AHEAD)
            row = code.vector([(start + across * lane).load(self.scalar) for lane in range(width)])
            (self.packed + depth * (width * self.size)).store(row)
        return is_apart.select(self.packed, right), is_apart.select(code.constant(width * self.size), down)


@cache
def direct(dtype: str, processor: Processor) -> Code:
    module = Module()
    with module.function("direct", "ptr", "ptr") as code:
        _Direct(code, dtype, processor).write()
    return Code(str(module), processor, ("direct",))
