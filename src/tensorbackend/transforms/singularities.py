"""What each op does to a small change in an operand, near the points where its derivative is zero or infinite."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from tensorbackend import array_api as xp
from tensorbackend.ops import cumulative, fft, indexing, partition, reductions, sorting, views
from tensorbackend.ops.elementwise import Cast, Elementwise, Imag, MakeComplex, Real, Special, Where
from tensorbackend.ops.elementwise import arithmetic as ar
from tensorbackend.ops.elementwise import comparisons as cmp
from tensorbackend.ops.elementwise import exponentials as ex
from tensorbackend.ops.elementwise import powers as pw
from tensorbackend.ops.elementwise import trigonometry as tr
from tensorbackend.ops.linalg.lengths import Length, SquaredLength
from tensorbackend.program.op import Op
from tensorbackend.tracing.array import Array


class Singular(enum.IntFlag):
    """The ways in which an op can fail to be smooth at a point."""

    KINK = 1
    """A magnitude at zero, as of `abs` or a norm. Its slope is bounded, so only higher derivatives can go wrong."""
    ROOT = 2
    """A finite value with an infinite derivative, of the first order or a higher one."""
    POLE = 4
    """An infinite value, which a division can make finite again."""
    LOG = 8
    """An infinite value, which an exponential can make finite again too."""


NONE, FINITE, ANY = Singular(0), Singular.KINK | Singular.ROOT, ~Singular(0)


class Singularity(NamedTuple):
    kind: Singular
    exponent: float = 1
    """What the op makes of a change `h` in the operand is, once finite, about `h ** exponent`. 0 if not known."""
    position: int = 0
    """Of that operand."""
    is_at_zero: bool = True


CLAMPS = (cmp.Maximum, cmp.Minimum, cmp.FMax, cmp.FMin)
VIEWS = (views.Copy, views.Broadcast, views.Reshape, views.Transpose)
MOVING = (*VIEWS, views.Slice, views.Update, views.Concatenate, indexing.Gather)
SELECTING = (
    *MOVING,
    *CLAMPS,
    Where,
    indexing.Scatter,
    reductions.Sum,
    reductions.Max,
    reductions.Min,
    cumulative.CumulativeSum,
    cumulative.CumulativeMax,
    cumulative.CumulativeMin,
    sorting.Sort,
    partition.Partition,
)
"""Each element of the result is a sum of chosen elements of the operands. See `selects`."""
FOURIER = (fft.Fft, fft.RealFft, fft.InverseRealFft)
ODD = (ar.Negative, ar.Conjugate, Cast, Real, Imag, tr.Sin, tr.Tan, tr.Sinh, tr.Tanh, tr.ArcTan, tr.ArcSinh, ex.Expm1)
"""Near zero, they are proportional to their operand."""

_LINEAR = (ar.Add, ar.Subtract, ar.Negative, ar.Conjugate, Cast, Real, Imag, MakeComplex, SquaredLength, *FOURIER)
_FLAT_AT_INFINITY = (ex.Exp, ex.Exp2, ex.Expm1, tr.Tanh)
_FIXED: dict[type[Op], Singularity] = {
    ar.Absolute: Singularity(Singular.KINK),
    pw.Hypot: Singularity(Singular.KINK),
    Length: Singularity(Singular.KINK, 1 / 2),
    pw.Sqrt: Singularity(Singular.ROOT, 1 / 2),
    pw.Cbrt: Singularity(Singular.ROOT, 1 / 3),
    ar.Reciprocal: Singularity(Singular.POLE),
    ar.Divide: Singularity(Singular.POLE, position=1),
    **dict.fromkeys([tr.ArcSin, tr.ArcCos, tr.ArcCosh], Singularity(Singular.ROOT, 1 / 2, is_at_zero=False)),
    **dict.fromkeys([ex.Log, ex.Log2, ex.Log10], Singularity(Singular.LOG, 0)),
    **dict.fromkeys([ex.Log1p, tr.ArcTanh], Singularity(Singular.LOG, 0, is_at_zero=False)),
}
_UNBOUNDED = "log1p logit ndtri erfinv erfcinv gamma gammaln loggamma psi exp1 expi y0 y1 k0 k1 k0e k1e"
_UNBOUNDED_IN_SECOND = "xlogy xlog1py rel_entr yv yn kv kn _zeta"
_SPECIAL = {
    "cbrt": _FIXED[pw.Cbrt],
    "entr": Singularity(Singular.ROOT),
    **dict.fromkeys(_UNBOUNDED.split(), Singularity(Singular.LOG, 0, 0, is_at_zero=False)),
    **dict.fromkeys(_UNBOUNDED_IN_SECOND.split(), Singularity(Singular.LOG, 0, 1, is_at_zero=False)),
}


def selects(op: Op | None) -> bool:
    return isinstance(op, SELECTING) and getattr(op, "combine", None) != "prod"


def singularity(op: Op | None, exponent: float | None = None) -> Singularity | None:
    """`exponent` is what `power_of` gives for the op."""
    if isinstance(op, Special):
        return _SPECIAL.get(op.name)
    if not isinstance(op, pw.Power | pw.IntegerPower | pw.HalfIntegerPower):
        return _FIXED.get(type(op))  # type: ignore[arg-type]
    if exponent is None:
        return Singularity(Singular.ROOT | Singular.POLE, 0)
    if exponent < 0:
        return Singularity(Singular.POLE, -exponent)
    return Singularity(Singular.ROOT, exponent) if exponent % 1 else None


def power_of(op: Op | None, last: Any = None) -> float | None:
    """`p` if `op` raises the size of its operand to that power. `last` is its last operand, if a known number."""
    if isinstance(op, pw.IntegerPower | pw.HalfIntegerPower):
        return op.n if isinstance(op, pw.IntegerPower) else op.n / 2
    if isinstance(op, pw.Power):
        return None if last is None or last.imag else float(last.real)
    if isinstance(op, ar.AbsoluteSquare):
        return 2
    if isinstance(op, ar.Absolute | pw.Sqrt | pw.Cbrt | Length):
        return _FIXED[type(op)].exponent
    return 1 if isinstance(op, (*ODD, SquaredLength)) else None


def undoes(op: Op | None, position: int, exponent: float | None) -> Singular:
    """The singularities in an operand that the op may meet with a derivative of zero. Products are not judged here."""
    if selects(op) or isinstance(op, _LINEAR) or (isinstance(op, ar.Divide) and position == 0):
        return NONE
    if isinstance(op, ar.Divide | ar.Reciprocal | tr.ArcTan | tr.ArcTan2 | Special) or not isinstance(op, Elementwise):
        return ANY
    if isinstance(op, pw.Power) and exponent is None:
        return ANY
    if isinstance(op, (*_FLAT_AT_INFINITY, ex.LogAddExp, ex.LogAddExp2)):
        return FINITE | Singular.LOG
    return ANY if exponent is not None and exponent < 0 else FINITE


def passes(op: Op | None) -> Singular:
    """The singularities that still matter after the op. Every derivative of `exp(-1 / x)` is zero at zero."""
    return ~Singular.POLE if isinstance(op, _FLAT_AT_INFINITY) else ANY


def where_singular(op: Op, found: Singularity, result: Array, operands: list[Array]) -> Array:
    x = operands[found.position]
    if found.kind == Singular.LOG:
        return xp.isinf(result)
    if found.kind == Singular.KINK:
        return result == 0
    if isinstance(op, pw.Power) and not found.exponent:
        y = xp.real(operands[1])
        return (x == 0) & ((y < 0) | (y != xp.floor(y)))
    return x == 0 if found.is_at_zero else (x == 1) | (x == -1)
