"""The rules for ops that compute: elementwise, along axes, and on matrices."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorbackend.export import tensors
from tensorbackend.export.elements import complex_of, elementwise, every, identity_of, joiner, parts_of
from tensorbackend.export.module import Tensor, Type, module_of, shape_of
from tensorbackend.export.padded import Padded, Target, alike, rule
from tensorbackend.export.tensors import emit, fit, number, part, positions, resized, swapped
from tensorbackend.kernels.scalars import Complex
from tensorbackend.ops.cumulative import CumulativeMax, CumulativeMin, CumulativeProd, CumulativeSum, Recurrence
from tensorbackend.ops.elementwise import ChainMultiply, Elementwise
from tensorbackend.ops.fft import Fft, InverseRealFft, RealFft
from tensorbackend.ops.linalg.triangular import Cholesky, SolveTriangular
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.reductions import Reduce
from tensorbackend.program.dtypes import real_of

_CUMULATIVE = {CumulativeSum: "sum", CumulativeProd: "prod", CumulativeMax: "max", CumulativeMin: "min"}


@rule(Elementwise)
def _elementwise(op: Elementwise, target: Target, *operands: Padded) -> Tensor:
    return elementwise(op, *[x.tensor for x in alike(operands)])


@rule(Reduce)
def _reduce(op: Reduce, target: Target, x: Padded) -> Tensor:
    dtype = _for_sums(x.tensor.dtype)
    identity = identity_of(op.combine, dtype)
    total = tensors.reduced(x.filled(identity, op.axes).cast(dtype), op.axes, joiner(op.combine, dtype), identity)
    return total.cast(x.tensor.dtype)


@rule(*_CUMULATIVE)
def _cumulative(op: CumulativeSum, target: Target, x: Padded) -> Tensor:
    combine, result = _CUMULATIVE[type(op)], x.tensor
    join, length = joiner(combine, result.dtype), x.shape[op.axis]
    # A stretch of a product may overflow where the product from the start does not; float16 rounds visibly.
    if (combine == "prod" and np.dtype(result.dtype).kind in "fc") or (combine, result.dtype) == ("sum", "float16"):
        return _in_turn(result, op.axis, join)
    # Each round doubles the stretch of the axis that an element has taken in.
    for reach in _reaches(length):
        early, late = part(result, op.axis, 0, length - reach), part(result, op.axis, reach, length)
        result = tensors.concatenate([part(result, op.axis, 0, reach), join(early, late)], op.axis)
    return result


@rule(Recurrence)
def _recurrence(op: Recurrence, target: Target, *operands: Padded) -> Tensor:
    factors, terms = (x.tensor for x in alike(operands))
    axis, length = op.axis, shape_of(terms)[op.axis]
    for reach in _reaches(length):
        late = part(factors, axis, reach, length)
        more, longer = (elementwise(ChainMultiply(), late, part(x, axis, 0, length - reach)) for x in (terms, factors))
        terms = tensors.concatenate([part(terms, axis, 0, reach), part(terms, axis, reach, length) + more], axis)
        factors = tensors.concatenate([part(factors, axis, 0, reach), longer], axis)
    return terms


@rule(MatMul)
def _matmul(op: MatMul, target: Target, left: Padded, right: Padded) -> Tensor:
    dtype, inner, rank = left.tensor.dtype, min(left.shape[-1], right.shape[-2]), len(target.shape)
    wide, batch = "int32" if dtype == "bool" else _for_sums(dtype), list(range(rank - 2))
    sides = [
        x.fitted(resized(target.shape, axis, inner)).filled(0, [axis]).cast(wide)
        for x, axis in ((left, rank - 1), (right, rank - 2))
    ]
    numbers = (
        f"#stablehlo.dot<lhs_batching_dimensions = {batch}, rhs_batching_dimensions = {batch}, "
        f"lhs_contracting_dimensions = [{rank - 1}], rhs_contracting_dimensions = [{rank - 2}]>"
    )
    # Accelerators would otherwise round the operands to fewer bits.
    precision = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"
    return emit("dot_general", sides, target.shape, dot_dimension_numbers=numbers, precision_config=precision).cast(
        dtype
    )


@rule(Cholesky)
def _cholesky(op: Cholesky, target: Target, a: Padded) -> Tensor:
    a = a.fitted(target.shape)
    square = _with_identity(a) if op.lower else swapped(_with_identity(a), -2, -1)
    rows, columns = (positions(square, len(a.shape) - back) for back in (2, 1))
    # The diagonal of a Hermitian matrix is real, whatever is stored there.
    square = rows.eq(columns).select(
        _real(square).cast(square.dtype), (rows > columns).select(square, number(0, square))
    )
    factor = (rows >= columns).select(emit("cholesky", [square], a.shape, lower=True), number(0, square))
    target.require(every(rows.ne(columns) | (_real(factor) > 0)))
    return factor if op.lower else swapped(factor, -2, -1)


@rule(SolveTriangular)
def _solve_triangular(op: SolveTriangular, target: Target, a: Padded, b: Padded) -> Tensor:
    *batch, rows, columns = target.shape
    side, axis = (columns, len(batch) + 1) if op.from_right else (rows, len(batch))
    return emit(
        "triangular_solve",
        [_with_identity(a.fitted((*batch, side, side))), b.fitted(target.shape).filled(0, [axis])],
        target.shape,
        left_side=not op.from_right,
        lower=op.lower,
        unit_diagonal=op.unit_diagonal,
        transpose_a="#stablehlo<transpose NO_TRANSPOSE>",
    )


@rule(Fft)
def _fft(op: Fft, target: Target, x: Padded) -> Tensor:
    result = x.tensor
    for axis in reversed(op.axes):
        length = x.fixed_length(axis)
        result = _fourier(result, "IFFT" if op.inverse else "FFT", axis, length, length, result.dtype, op.norm)
    return result


@rule(RealFft)
def _real_fft(op: RealFft, target: Target, x: Padded) -> Tensor:
    length, dtype = x.fixed_length(op.axis), np.promote_types(x.tensor.dtype, np.complex64).name
    return _fourier(x.tensor, "RFFT", op.axis, length, length // 2 + 1, dtype, op.norm)


@rule(InverseRealFft)
def _inverse_real_fft(op: InverseRealFft, target: Target, x: Padded) -> Tensor:
    length, dtype = Padded(x.tensor, target.lengths).fixed_length(op.axis), real_of(np.dtype(x.tensor.dtype)).name
    spectrum = fit(x.tensor, resized(x.shape, op.axis, length // 2 + 1))
    return _fourier(spectrum, "IRFFT", op.axis, length, length, dtype, op.norm)


def _fourier(x: Tensor, kind: str, axis: int, points: int, length: int, dtype: str, norm: str) -> Tensor:
    x = swapped(x, axis, -1)
    types = [Type(dtype, (*shape_of(x)[:-1], length))]
    (result,) = module_of(x).emit("fft", [x], types, fft_type=f"#stablehlo<fft_type {kind}>", fft_length=[points])
    if power := {"backward": 0, "ortho": 0.5, "forward": 1}[norm]:
        factor = points ** (power if kind.startswith("I") else -power)
        parts = parts_of(result)
        result = complex_of(*[each * factor for each in parts]) if isinstance(parts, Complex) else parts * factor
    return swapped(result, axis, -1)


def _for_sums(dtype: str) -> str:
    """As in NumPy, float16 is summed in float32."""
    return "float32" if dtype == "float16" else dtype


def _real(x: Tensor) -> Tensor:
    return parts.real if isinstance(parts := parts_of(x), Complex) else parts


def _with_identity(a: Padded) -> Tensor:
    """Square matrices that go on as the identity in the padding."""
    if all(isinstance(length, int) for length in a.lengths):
        return a.tensor
    rank = len(a.shape)
    identity = positions(a.tensor, rank - 2).eq(positions(a.tensor, rank - 1)).cast(a.tensor.dtype)
    return a.filled(identity, range(rank))


def _reaches(length: int) -> list[int]:
    return [2**power for power in range(max(length - 1, 0).bit_length())]


def _in_turn(x: Tensor, axis: int, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    shape = shape_of(x)
    row = resized(shape, axis, 1)

    def turn(index: Tensor, before: Tensor, result: Tensor) -> list[Tensor]:
        corner = [index if at == axis else 0 for at in range(len(shape))]
        total = join(before, tensors.window(x, corner, row))
        return [index + 1, total, tensors.with_window(result, corner, total)]

    state = [number(1, x, "int64"), part(x, axis, 0, 1), x]
    return tensors.repeat(state, lambda index, *_: index < shape[axis], turn)[2]
