"""Linear algebra on a tiny matrix, written out entry by entry as a kernel's scalar code.

A kernel has no branches, so rows are swapped by selecting. Its lanes are then different matrices of a stack.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, ClassVar, NamedTuple

from tensorbackend.kernels.scalars import Complex, Scalar
from tensorbackend.ops.batching import Stackable
from tensorbackend.ops.elementwise import complex_math
from tensorbackend.ops.elementwise.floats import Ldexp
from tensorbackend.ops.elementwise.scalar_math import clamp

_MANTISSA, _BIAS = 52, 1023


class _Complex(NamedTuple):
    """With the operators of a real `Scalar`."""

    real: Scalar
    imag: Scalar

    def __neg__(self) -> _Complex:
        return _Complex(-self.real, -self.imag)

    def __sub__(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Any) -> _Complex:
        return _Complex(*complex_math.multiply(Complex(*self), Complex(*other)))

    def __truediv__(self, other: _Complex) -> _Complex:
        return _Complex(*complex_math.divide(Complex(*self), Complex(*other)))


Entry = Any
"""A real `Scalar`, or a complex number that acts like one."""
Matrix = list[list[Entry]]


class WrittenOut(Stackable):
    """An op on stacks of matrices that also has scalar code, for when those are tiny and many."""

    longest: ClassVar[int] = 8
    """Of the sides that are worth writing out. The code grows as their cube."""
    failure: ClassVar[str | None] = None
    """The message of its `LinAlgError`, if it has one."""

    def entries(self, *matrices: Matrix) -> Sequence[Any]:
        """Each result, as a matrix or as one entry. If the op has a `failure`, then a bool that is false for that."""
        raise NotImplementedError


def entry_of(parts: Sequence[Scalar]) -> Entry:
    """In double precision, as NumPy computes whatever it is given."""
    wide = [part.cast("float64") for part in parts]
    return wide[0] if len(wide) == 1 else _Complex(*wide)


def parts_of(x: Entry) -> Sequence[Scalar]:
    return [x] if isinstance(x, Scalar) else x


def _each(function: Any, *entries: Entry) -> Entry:
    return entry_of([function(*parts) for parts in zip(*map(parts_of, entries), strict=True)])


def choose(condition: Scalar, if_true: Entry, if_false: Entry) -> Entry:
    return _each(condition.select, if_true, if_false)


def number(value: float, like: Entry) -> Entry:
    return like.constant(value) if isinstance(like, Scalar) else _Complex(*map(like.real.constant, (value, 0)))


def _size(x: Entry) -> Scalar:
    """What LAPACK pivots by."""
    return reduce(operator.add, map(abs, parts_of(x)))


def transposed(a: Matrix) -> Matrix:
    return [list(column) for column in zip(*a, strict=True)]


def _conjugate(x: Entry) -> Entry:
    return x if isinstance(x, Scalar) else _Complex(x.real, -x.imag)


def adjoint(a: Matrix) -> Matrix:
    return [list(map(_conjugate, row)) for row in transposed(a)]


def identity(like: Matrix) -> Matrix:
    return [[number(i == j, like[0][0]) for j in range(len(like))] for i in range(len(like))]


def _eliminated(a: Matrix) -> tuple[Matrix, Scalar]:
    """`a` made upper triangular, with partial pivoting; and whether that took an odd number of swaps.

    It may have more columns than rows. What lies below the diagonal means nothing.
    """
    a, is_odd = [list(row) for row in a], parts_of(a[0][0])[0].constant(False, "bool")
    for j, top in enumerate(a):
        for row in a[j + 1 :]:
            swaps = _size(row[j]) > _size(top[j])
            pairs = list(zip(top[j:], row[j:], strict=True))
            top[j:], row[j:] = [choose(swaps, y, x) for x, y in pairs], [choose(swaps, x, y) for x, y in pairs]
            is_odd = is_odd ^ swaps
        # Under a pivot of zero there are only zeros.
        pivot = choose(_size(top[j]).eq(0), number(1, top[j]), top[j])
        for row in a[j + 1 :]:
            factor = row[j] / pivot
            row[j + 1 :] = [x - factor * y for x, y in zip(row[j + 1 :], top[j + 1 :], strict=True)]
    return a, is_odd


def _are_nonzero(pivots: Sequence[Entry]) -> Scalar:
    return reduce(operator.and_, [_size(x).ne(0) for x in pivots])


def _diagonal(a: Matrix) -> list[Entry]:
    return [row[i] for i, row in enumerate(a)]


def substituted(a: Matrix, b: Matrix, *, lower: bool, unit_diagonal: bool = False) -> Matrix:
    """The inverse of one triangle of `a`, times `b`."""
    x: dict[int, list[Entry]] = {}
    for i in range(len(b))[:: 1 if lower else -1]:
        row = b[i]
        for j, known in x.items():
            row = [y - a[i][j] * z for y, z in zip(row, known, strict=True)]
        x[i] = row if unit_diagonal else [y / a[i][i] for y in row]
    return [x[i] for i in range(len(b))]


def solved(a: Matrix, b: Matrix) -> tuple[Matrix, Scalar]:
    """The solution, and whether there is one."""
    upper, _ = _eliminated([left + right for left, right in zip(a, b, strict=True)])
    return substituted(upper, [row[len(a) :] for row in upper], lower=False), _are_nonzero(_diagonal(upper))


def determinant(a: Matrix) -> Entry:
    upper, is_odd = _eliminated(a)
    product = _product_in_range(_diagonal(upper))
    # Adding zero leaves no zero with a sign.
    return _each(lambda part: part + 0, choose(is_odd, -product, product))


def _product_in_range(factors: Sequence[Entry]) -> Entry:
    """It overflows only if the whole product does. With two factors that takes no care."""
    if len(factors) <= 2:
        return reduce(operator.mul, factors)
    exponents = [clamp((_size(x).bitcast("int64") >> _MANTISSA) - _BIAS, 1 - _BIAS, _BIAS - 1) for x in factors]
    scales = [((_BIAS - exponent) << _MANTISSA).bitcast("float64") for exponent in exponents]
    near_one = [_each(scale.__mul__, x) for x, scale in zip(factors, scales, strict=True)]
    return _each(lambda part: Ldexp().on_real(part, reduce(operator.add, exponents)), reduce(operator.mul, near_one))


def sign_and_logarithm(a: Matrix) -> tuple[Entry, Scalar]:
    """Of the determinant."""
    upper, is_odd = _eliminated(a)
    pivots, is_regular = _diagonal(upper), _are_nonzero(_diagonal(upper))
    sizes = [abs(x) if isinstance(x, Scalar) else complex_math.absolute(Complex(*x)) for x in pivots]
    signs = [
        (x < 0).select(-1, x.constant(1)) if isinstance(x, Scalar) else _Complex(x.real / size, x.imag / size)
        for x, size in zip(pivots, sizes, strict=True)
    ]
    sign, total = reduce(operator.mul, signs), reduce(operator.add, [size.call("log") for size in sizes])
    return choose(is_regular, choose(is_odd, -sign, sign), number(0, sign)), is_regular.select(total, -math.inf)


def adjugate(a: Matrix) -> Matrix:
    def cofactor(i: int, j: int) -> Entry:
        minor = determinant([row[:j] + row[j + 1 :] for row in a[:i] + a[i + 1 :]])
        return -minor if (i + j) % 2 else minor

    return identity(a) if len(a) == 1 else [[cofactor(j, i) for j in range(len(a))] for i in range(len(a))]


def cholesky(a: Matrix) -> tuple[Matrix, Scalar]:
    """The lower factor, from that triangle of `a`; and whether there is one."""
    lower, squares = [[number(0, x) for x in row] for row in a], []
    for j, row in enumerate(lower):
        for i in range(j, len(a)):
            rest = reduce(operator.sub, [a[i][j], *[lower[i][k] * _conjugate(row[k]) for k in range(j)]])
            if i == j:
                squares.append(parts_of(rest)[0])
                root = squares[-1].call("sqrt")
                row[j] = root if isinstance(rest, Scalar) else _Complex(root, root.constant(0))
            else:
                lower[i][j] = _each(lambda part, root=root: part / root, rest)
    return lower, ~reduce(operator.or_, [x <= 0 for x in squares])
