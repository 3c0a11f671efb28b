"""Native functions that multiply one tile of a `Product`.

Their frame holds the addresses of left, right and out, then the tile's origin along each `Axis`.
"""

from __future__ import annotations

from enum import IntEnum
from functools import cache
from typing import NamedTuple

from tensorbackend.kernels.form import BYTES
from tensorbackend_numpy.codegen.arithmetic import TYPES
from tensorbackend_numpy.native.ir import Function, Module, Value, Variable
from tensorbackend_numpy.native.machine import Code, Processor

DIRECT_DEPTH = 512
"""The longest sums that `direct` takes."""

_PATCH_ROWS, PATCH_VECTORS = 4, 3
# Hardware does not foresee short rows that are read side by side.
_ROWS_AHEAD = 16


class Axis(IntEnum):
    M = 0
    N = 1
    K = 2
    BATCH = 3  # The last batch axis. Only `direct` loops over it.


class BlasNumber(IntEnum):
    """The words that `gemm`, `gemv` and `gram` take after each axis's extent and block."""

    ROUTINE = 8
    LEFT_TRANSPOSED = 9  # The letter "T" or "N".
    LEFT_STRIDE = 10  # In elements, between rows or, if transposed, columns.
    RIGHT_TRANSPOSED = 11
    RIGHT_STRIDE = 12
    ONE = 13  # Two words each, enough for any dtype.
    ZERO = 15
    UNIT_STRIDE = 17
    SYRK = 18  # Only `gram` takes the rest.
    COPY = 19
    LOWER = 20  # The letter "L".
    ELEMENT_BYTES = 21


class DirectNumber(IntEnum):
    """The words that `direct` takes after each axis's extent and block. Strides and distances are in bytes."""

    LEFT_BATCH = 8
    LEFT_M = 9
    LEFT_K = 10
    RIGHT_BATCH = 11
    RIGHT_K = 12
    RIGHT_N = 13
    OUT_BATCH = 14
    BAND = 15  # How many columns it takes at a time.
    COPIES = 16  # Whether it copies them first. It must, unless they are adjacent.
    RIGHT_AHEAD = 17  # How far ahead it prefetches.
    OUT_AHEAD = 18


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


def _define_gram(module: Module) -> None:
    """For a matrix times its own transpose, in square tiles. Those on and above the diagonal fill in the others."""
    with module.function("gram", "ptr", "ptr") as code:
        frame, numbers = code.arguments
        right, out, word = frame.pointer(1), frame.pointer(2), numbers.word
        m, n, k, _ = _counts(code)
        beyond = frame[3 + Axis.N] - frame[3 + Axis.M]
        with code.when(beyond < 0):
            code.give()
        with code.when(beyond > 0):
            code.call("gemm", frame, numbers)
        with code.when(beyond.eq(0)):
            code.call(
                numbers.pointer(BlasNumber.SYRK),
                *(word(BlasNumber.LOWER), word(BlasNumber.RIGHT_TRANSPOSED), _by_address(n), _by_address(k)),
                *(word(BlasNumber.ONE), right, word(BlasNumber.RIGHT_STRIDE), word(BlasNumber.ZERO), out, word(Axis.N)),
            )
        size, width = numbers[BlasNumber.ELEMENT_BYTES], numbers[Axis.N]
        with code.range(0, n) as column:
            count = _by_address(m.at_most(beyond + column))
            source, target = out + column * size, out + ((beyond + column) * width - beyond) * size
            code.call(
                numbers.pointer(BlasNumber.COPY), count, source, word(Axis.N), target, word(BlasNumber.UNIT_STRIDE)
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
    _define_gram(module)
    _define_gemv(module)
    return Code(str(module), processor, ("gemm", "gram", "gemv"), optimise=False)


class _Direct:
    """Real products without BLAS, whose set-up and copying outweigh the arithmetic when a matrix is small or thin.

    It takes a band of the right operand's columns at a time, and goes along the rows of the result, of which it keeps
    a patch in registers. Patches at an edge overlap their neighbours, which needs no masks.
    """

    def __init__(self, code: Function, dtype: str, processor: Processor) -> None:
        self.code, self.scalar, self.size = code, TYPES[dtype], BYTES[dtype]
        self.frame, self.numbers = code.arguments
        self.m, self.n, self.k, self.batch = _counts(code)
        self.given = {number: self.numbers[number] for number in DirectNumber}
        self.out_row = self.numbers[Axis.N] * self.size
        along = self.given[DirectNumber.LEFT_K]
        self.prefetch_step = along.eq(self.size).select(along * _PATCH_ROWS, along)
        self.lanes = processor.vector_bytes // self.size
        self.packed = code.reserve(f"[{DIRECT_DEPTH * PATCH_VECTORS} x <{self.lanes} x {self.scalar}>]")

    def write(self) -> None:
        code, given = self.code, self.given
        with code.range(0, self.batch) as index:
            left = self.frame.pointer(0) + index * given[DirectNumber.LEFT_BATCH]
            right = self.frame.pointer(1) + index * given[DirectNumber.RIGHT_BATCH]
            out = self.frame.pointer(2) + index * given[DirectNumber.OUT_BATCH]
            with code.range(0, self.n, given[DirectNumber.BAND]) as column:
                count = (self.n - column).at_most(given[DirectNumber.BAND])
                band = self._adjacent(right + column * given[DirectNumber.RIGHT_N], count)
                self._multiply(left, band, out + column * self.size)

    def _adjacent(self, right: Value, count: Value) -> _Band:
        """So many columns side by side, which may take a copy."""
        code, down, across = self.code, self.given[DirectNumber.RIGHT_K], self.given[DirectNumber.RIGHT_N]
        copies, copy = self.given[DirectNumber.COPIES].ne(0), _Band(self.packed, count * self.size, count)
        with code.when(copies):
            done, is_wide = code.name(), count > self.lanes - 1
            with code.when(is_wide & across.eq(self.size)):
                self._copy_rows(right, copy)
                code.jump(done)
            with code.when(is_wide & down.eq(self.size) & (self.k > self.lanes - 1)):
                self._copy_columns(right, copy)
                code.jump(done)
            with code.range(0, self.k) as depth, code.range(0, count) as column:
                element = (right + (depth * down + column * across)).load(self.scalar)
                (copy.start + (depth * copy.row_bytes + column * self.size)).store(element)
            code.place(done)
        return _Band(copies.select(copy.start, right), copies.select(copy.row_bytes, down), count)

    def _copy_rows(self, right: Value, copy: _Band) -> None:
        code, lanes = self.code, self.lanes
        with code.range(0, self.k) as depth, code.range(0, copy.columns, lanes) as column:
            offset = column.at_most(copy.columns - lanes) * self.size
            source = right + (depth * self.given[DirectNumber.RIGHT_K] + offset)
            code.prefetch(source + self.given[DirectNumber.RIGHT_AHEAD])
            (copy.start + (depth * copy.row_bytes + offset)).store(source.load(self.scalar, lanes))

    def _copy_columns(self, right: Value, copy: _Band) -> None:
        """In squares that are transposed in registers."""
        code, lanes, across = self.code, self.lanes, self.given[DirectNumber.RIGHT_N]
        with code.range(0, copy.columns, lanes) as position:
            column = position.at_most(copy.columns - lanes)
            starts = [right + (column + lane) * across for lane in range(lanes)]
            with code.range(0, self.k, lanes) as level:
                depth = level.at_most(self.k - lanes)
                sources = [start + depth * self.size for start in starts]
                for source in sources:
                    code.prefetch(source + across * _ROWS_AHEAD)
                for lane, row in enumerate(_transposed([source.load(self.scalar, lanes) for source in sources])):
                    (copy.start + ((depth + lane) * copy.row_bytes + column * self.size)).store(row)

    def _multiply(self, left: Value, band: _Band, out: Value) -> None:
        code, lanes = self.code, self.lanes
        with code.range(0, self.m, _PATCH_ROWS) as first:
            rows = [first, *((first + row).at_most(self.m - 1) for row in range(1, _PATCH_ROWS))]
            lefts = [left + row * self.given[DirectNumber.LEFT_M] for row in rows]
            outs = [out + row * self.out_row for row in rows]
            column = Variable(code.constant(0))
            with code.forever() as finished:
                start, following = column.get(), code.name()
                rest = band.columns - start
                code.jump_if(rest < 1, finished)
                # Three vectors and one would leave the second patch too few sums to hide their latency.
                suits_three = (rest > 2 * lanes) & ((rest < 3 * lanes + 1) | (rest > 4 * lanes))
                choices = [(suits_three, 3, lanes), (rest > lanes, 2, lanes), (band.columns > lanes - 1, 1, lanes)]
                narrow = [lanes >> halvings for halvings in range(1, lanes.bit_length())]
                choices += [(band.columns > width - 1, 2 if width > 1 else 1, width) for width in narrow]
                for condition, vectors, width in choices:
                    with code.when(condition):
                        columns = [start + vector * width for vector in range(vectors)]
                        columns[-1] = columns[-1].at_most(band.columns - width)
                        self._patch(lefts, band, outs, [each * self.size for each in columns], width)
                        column.set(start + vectors * width)
                        code.jump(following)
                code.place(following)

    def _patch(self, lefts: list[Value], band: _Band, outs: list[Value], offsets: list[Value], width: int) -> None:
        code = self.code
        totals = [[Variable(code.constant("0.0", self.scalar, width)) for _ in offsets] for _ in lefts]
        ahead = lefts[0] + self.given[DirectNumber.LEFT_M] * _ROWS_AHEAD
        starts = [band.start + offset for offset in offsets]
        with code.range(0, self.k) as depth:
            code.prefetch(ahead + depth * self.prefetch_step)
            down, along = depth * band.row_bytes, depth * self.given[DirectNumber.LEFT_K]
            vectors = [(start + down).load(self.scalar, width) for start in starts]
            for left, row in zip(lefts, totals, strict=True):
                factor = (left + along).load(self.scalar).spread(width)
                for vector, total in zip(vectors, row, strict=True):
                    total.set(code.intrinsic("fmuladd", factor, vector, total.get()))
        for out, row in zip(outs, totals, strict=True):
            for offset, total in zip(offsets, row, strict=True):
                (out + offset).store(total.get())
            code.prefetch(out + offsets[0] + self.given[DirectNumber.OUT_AHEAD])


class _Band(NamedTuple):
    start: Value
    row_bytes: Value
    columns: Value


def _transposed(rows: list[Value]) -> list[Value]:
    """Of a square, by swapping the corners of ever larger blocks."""
    lanes, rows = len(rows), list(rows)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        for low in (row for row in range(lanes) if not row & bit):
            a, b = rows[low], rows[low + bit]
            rows[low] = a.shuffle([lanes + i - bit if i & bit else i for i in range(lanes)], b)
            rows[low + bit] = a.shuffle([lanes + i if i & bit else i + bit for i in range(lanes)], b)
    return rows


def packed_bytes(processor: Processor) -> int:
    """The room that `direct` has for a band that it copies."""
    return DIRECT_DEPTH * PATCH_VECTORS * processor.vector_bytes


@cache
def direct(dtype: str, processor: Processor) -> Code:
    module = Module()
    with module.function("direct", "ptr", "ptr") as code:
        _Direct(code, dtype, processor).write()
    return Code(str(module), processor, ("direct",))
