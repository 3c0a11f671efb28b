"""What can be told of a value without its data: its sign, and the powers with which it vanishes and is used."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorbackend.ops.creation import Constant, SizeValue
from tensorbackend.ops.elementwise import Cast, ChainMultiply, IntegerPower, Real, Where
from tensorbackend.ops.elementwise.arithmetic import (
    Absolute,
    AbsoluteSquare,
    Add,
    Conjugate,
    Divide,
    Multiply,
    Negative,
    Reciprocal,
    Subtract,
)
from tensorbackend.ops.elementwise.comparisons import Greater, GreaterEqual, Less, LessEqual, Maximum
from tensorbackend.ops.elementwise.exponentials import Exp, Log
from tensorbackend.ops.elementwise.powers import Hypot, Sqrt
from tensorbackend.ops.elementwise.trigonometry import ArcTan, ArcTan2, Cos, Cosh, Sin, Tan
from tensorbackend.ops.indexing import Gather
from tensorbackend.ops.linalg.lengths import Length
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.reductions import Max, Min, Sum
from tensorbackend.ops.views import Reshape, Slice, Transpose
from tensorbackend.program.op import Op
from tensorbackend.program.sizes import symbols_of, terms_of
from tensorbackend.program.spec import Spec
from tensorbackend.transforms import singularities
from tensorbackend.transforms.singularities import CLAMPS, FINITE, NONE, VIEWS, Singular, Singularity

_ORDERINGS = (Less, LessEqual, Greater, GreaterEqual)
ROUNDING = 1e-6
"""Of an exponent such as 1 / 3, which may be in float32."""


@dataclass(eq=False, slots=True)
class Fact:
    """What is known of one value."""

    number: int
    is_active: bool = False
    constant: Any = None
    """The number that all its elements are."""
    maker: Link | None = None
    users: list[Link] = field(default_factory=list)

    is_positive: bool = False
    is_magnitude: bool = False
    """It is never negative, on either side of a zero. So a function of it is even there, and 0 is its slope."""
    bounds: tuple[Any, ...] = ()
    """The numbers that `maximum` or `minimum` has just held it to."""
    base: Fact | None = None
    """A value that it is a power of, element by element."""
    degree: float = 1
    """Where it is zero, it vanishes like this power of the input, or faster."""
    after: Singular = NONE
    """The singular ops that it comes from."""

    is_wanted: bool = False
    """It leads to an output, other than as a factor in an earlier sweep's chain rule. That sweep checked its own."""
    undone: Singular = NONE
    """The singularities in it that a later op may undo."""
    power: float = math.inf
    """Where it is zero, only this power of it, or a higher one, is used."""
    least_power: float = math.inf
    """The same, should every later root be at zero too."""
    decay: float = math.inf
    """Where it is infinite, only this power of its inverse, or a higher one, is left in a finite output."""
    rate: float = math.inf
    """Where it is infinite, only this power of `exp(-abs(it))`, or a higher one, is left in a finite output."""

    singularity: Singularity | None = None
    """That of the op which makes it."""
    is_suspect: bool = False
    """That singularity may spoil the derivative unseen, so the sweeps check it at run time."""
    is_rough: bool = False
    """It comes from a fractional power that is not checked itself, such as `x ** 1.5`."""
    watched: Singular = NONE
    """The suspect ops that it comes from."""
    feeds_steep: bool = False
    """It leads to a suspect op that may make something of a derivative of zero."""
    feeds_cube_root: bool = False
    """One of those is steeper than a square root."""
    is_elementwise: bool = False
    """A user's rule for it has been seen to keep the elements of its cotangent apart."""
    has_limit: bool = False
    """It is a suspect square root, whose derivative at zero may follow from the ops that use it."""
    keeps_cotangent: bool = False
    """One of those ops makes it."""


class Sign(NamedTuple):
    """Those of a value's facts that can be shown for one that a loop carries, or that either of two arms gives."""

    is_positive: bool = False
    is_magnitude: bool = False
    degree: float = 1

    @classmethod
    def shared_by(cls, facts: Sequence[Fact]) -> Sign:
        if not all(x.is_magnitude for x in facts):
            return cls()
        return cls(all(x.is_positive for x in facts), True, min([x.degree for x in facts if x.is_active], default=2))

    def give(self, fact: Fact) -> None:
        fact.is_positive, fact.is_magnitude, fact.degree = self


class Link(NamedTuple):
    op: Op | None
    """None for code with a rule of the user's own."""
    operands: list[Fact]
    results: list[Fact]
    position: int
    group: tuple[object, ...] | None
    """The checkpoints and bodies that it is in. None where a loop takes a row of a stack."""
    is_edge: bool
    """It leads into a body, out of one, or back to its start."""

    @property
    def is_in_body(self) -> bool:
        return any(isinstance(each, tuple) for each in self.group or ())

    @property
    def exponent(self) -> float | None:
        return singularities.power_of(self.op, self.operands[-1].constant) if self.operands else None

    def undoes(self, position: int) -> Singular:
        if isinstance(self.op, Multiply | ChainMultiply | MatMul):
            return FINITE if self.operands[1 - position].after & FINITE else NONE
        return singularities.undoes(self.op, position, self.exponent)

    def raises_to(self, position: int) -> float | None:
        """The power of an operand that the result vanishes with, if it does."""
        x, result = self.operands[position], self.results[0]
        if isinstance(self.op, Multiply):
            return result.degree / x.degree if result.base is (x.base or x) else 1
        if isinstance(self.op, Add | Subtract) and len({each.base or each for each in self.operands}) == 1:
            return 1
        if isinstance(self.op, (*VIEWS, Slice, Gather)) or (isinstance(self.op, Divide) and position == 0):
            return 1
        return exponent if position == 0 and (exponent := self.exponent) and exponent > 0 else None


def is_deep(result: Fact) -> bool:
    """Whether a root's operand vanishes faster than it takes to make a corner, as in `abs(x * x)`."""
    assert result.singularity is not None and result.maker is not None
    degree = max(x.degree for x in result.maker.operands)
    return bool(result.singularity.kind & FINITE) and not is_linear_or_less(degree * result.singularity.exponent)


def is_steep(result: Fact) -> bool:
    """Whether a root may make a slope of an operand that has none, as in `cbrt(x ** 3)`."""
    assert result.singularity is not None and result.maker is not None
    x = result.maker.operands[result.singularity.position]
    if not result.singularity.kind & (FINITE | (result.undone & Singular.LOG)):
        return False
    # A smooth operand with no slope is even, which makes a corner, or else is a cube at the least.
    return is_linear_or_less(strength(result) * (x.degree if x.degree != 1 or x.is_rough else 3))


def is_steeper_than_sqrt(result: Fact) -> bool:
    assert result.singularity is not None and result.maker is not None
    x = result.maker.operands[result.singularity.position]
    return is_steep(result) and strength(result) < 0.5 and not x.is_magnitude


def strength(result: Fact) -> float:
    """The least power of a singular op's operand that the outputs can change with."""
    found = result.singularity
    assert found is not None and result.maker is not None
    if isinstance(result.maker.op, Log):
        return result.rate
    if not found.kind & FINITE:
        return found.exponent and found.exponent * result.decay
    return found.exponent * (result.power if found.is_at_zero else 1)


def is_linear_or_less(power: float) -> bool:
    return power <= 1 + ROUNDING


def set_constant(fact: Fact, constant: Any) -> None:
    if constant is not None:
        fact.constant = constant
        fact.is_positive = not constant.imag and constant.real > 0
        fact.is_magnitude = not constant.imag and constant.real >= 0


def deduce(link: Link, spec: Spec | None) -> None:
    """Fill in what follows for the result from the operands alone."""
    op, operands, (result,) = link.op, link.operands, link.results
    if isinstance(op, Constant | SizeValue):
        set_constant(result, op.value if isinstance(op, Constant) else None)
        if isinstance(op, SizeValue):
            result.is_magnitude = all(c > 0 for _, c in terms_of(op.size)) and not any(
                symbol.signed for symbol in symbols_of([op.size])
            )
    if not operands:
        return
    x, y, exponent = operands[0], operands[-1], link.exponent
    active = [each for each in operands if each.is_active]
    if isinstance(op, (*VIEWS, Slice, Gather, Sum, Max, Min)) or (isinstance(op, Cast) and op.dtype.kind == "f"):
        result.is_positive, result.is_magnitude = x.is_positive, x.is_magnitude
        if not isinstance(op, Sum):
            result.constant, result.bounds = x.constant, x.bounds
        result.degree = x.degree if x.is_magnitude or not isinstance(op, Sum) else 1
    elif isinstance(op, Add | Hypot):
        result.is_magnitude = isinstance(op, Hypot) or (x.is_magnitude and y.is_magnitude)
        result.is_positive = result.is_magnitude and (x.is_positive or y.is_positive)
        result.degree = min([each.degree for each in active], default=1) if result.is_magnitude else 1
        result.degree = 1 if result.is_positive else result.degree
    elif isinstance(op, CLAMPS):
        combine = any if isinstance(op, Maximum) else all
        result.is_positive = combine(each.is_positive for each in operands)
        result.is_magnitude = combine(each.is_magnitude for each in operands)
        result.bounds = (*x.bounds, *y.bounds, *[each.constant for each in operands if each.constant is not None])
    elif isinstance(op, Where) and (test := x.maker) and isinstance(test.op, _ORDERINGS):
        # As in `d[d < 0] = 0`.
        if set(map(_identity, test.operands)) == set(map(_identity, operands[1:])):
            result.bounds = tuple([each.constant for each in operands[1:] if each.constant is not None])
    elif isinstance(op, Multiply | Divide | MatMul):
        _deduce_product(link, active, spec)
    elif isinstance(op, Exp | Cosh):
        result.is_positive = result.is_magnitude = spec is not None and spec.dtype.kind == "f"
    elif exponent:
        is_even = isinstance(op, IntegerPower) and op.n % 2 == 0 and spec is not None and spec.dtype.kind == "f"
        keeps_sign = not isinstance(op, singularities.ODD) or isinstance(op, Real)
        result.is_positive = x.is_positive and keeps_sign
        result.is_magnitude = (x.is_magnitude and keeps_sign) or isinstance(op, Length)
        result.is_magnitude |= (is_even or isinstance(op, Absolute | AbsoluteSquare)) and x.degree % 1 == 0
        if exponent > 0:
            # A sine has zeros that its operand lacks.
            result.base, result.degree = (None, 1) if isinstance(op, Sin | Tan) else (x.base or x, x.degree * exponent)
    found = singularities.singularity(op, exponent)
    if found and found.kind == Singular.ROOT and isinstance(op, Sqrt) and x.is_magnitude and x.degree >= 2:
        found = found._replace(kind=Singular.KINK)
    if found and (found.kind == Singular.KINK or operands[found.position].is_active) and result.is_active:
        is_clear = result.is_positive if found.kind == Singular.KINK else operands[found.position].is_positive
        result.singularity = None if is_clear and found.is_at_zero else found


def _identity(fact: Fact) -> Any:
    return fact if fact.constant is None else fact.constant


def _deduce_product(link: Link, active: list[Fact], spec: Spec | None) -> None:
    op, (x, y), (result,) = link.op, link.operands, link.results
    assert spec is not None
    result.is_positive, result.is_magnitude = x.is_positive and y.is_positive, x.is_magnitude and y.is_magnitude
    if isinstance(op, MatMul):
        is_square = spec.shape[-2:] == (1, 1) and _is_adjoint(x, y, spec)
        result.degree = x.degree + y.degree if is_square else 1
    elif isinstance(op, Multiply) and len(active) == 2 and (x.base or x) is (y.base or y):
        is_square = _is_adjoint(x, y, spec)
        result.base, result.degree = x.base or x, x.degree + y.degree
    else:
        is_square = False
        if len(active) == 1 and (active[0] is x or isinstance(op, Multiply)):
            result.base, result.degree = active[0].base or active[0], active[0].degree
    result.is_magnitude |= is_square and x.degree % 1 == 0


def _is_adjoint(x: Fact, y: Fact, spec: Spec) -> bool:
    """Whether two factors have the same elements in the same order, and one of them conjugated if they are complex."""
    conjugates, origins = 0, []
    for fact in x, y:
        while (link := fact.maker) and (isinstance(link.op, Conjugate) or _keeps_order(link.op, spec)):
            fact, conjugates = link.operands[0], conjugates + isinstance(link.op, Conjugate)
        origins.append(fact)
    return origins[0] is origins[1] and conjugates % 2 == (spec.dtype.kind == "c")


def _keeps_order(op: Op | None, product: Spec) -> bool:
    """Whether `op` only makes a row or a column of a factor of a dot product."""
    rank = product.ndim
    swapped = (*range(rank - 2), rank - 1, rank - 2)
    return isinstance(op, Reshape) or (product.shape[-2:] == (1, 1) and op == Transpose(swapped))


def powers_used(link: Link, position: int) -> tuple[float, ...]:
    """The `power`, `least_power` and `decay` of an operand, as far as this use of it goes."""
    op, results = link.op, link.results
    power, least, decay = (min(getattr(x, name) for x in results) for name in ("power", "least_power", "decay"))
    if link.is_edge:
        # Around a loop, a power below one would shrink for ever.
        return tuple([each if each >= 1 else 0 for each in (power, least, decay)])
    exponent = -1 if isinstance(op, Reciprocal) or (isinstance(op, Divide) and position == 1) else link.exponent
    if not singularities.passes(op) & Singular.POLE:
        decay = math.inf
    elif exponent and exponent < 0:
        decay = -exponent * least
    elif link.undoes(position) & Singular.POLE:
        decay = min(least, 1) if isinstance(op, ArcTan | ArcTan2) else 0
    else:
        decay *= exponent or 1
    if (exponent := link.raises_to(position)) is not None:
        if isinstance(op, Add | Subtract) and power > 1:
            # All but one factor of a power of the sum may be its larger term.
            power = 1 + (power - 1) * min(x.degree for x in link.operands) / link.operands[position].degree
            least = min(least, power)
        return exponent * power, exponent * least, decay
    # An exponential counts as positive, but that of a logarithm reaches zero.
    follows_log = link.operands[position].after & Singular.LOG
    found = singularities.singularity(op, link.exponent) if follows_log else results[0].singularity
    return 2 if isinstance(op, Cos | Cosh) else 1, min(least, 1) * (min(found.exponent, 1) if found else 1), decay


def rate_used(link: Link, position: int) -> float:
    """The `rate` of an operand, as far as this use of it goes. `exp(2 * log(x))` is as flat as `x ** 2`."""
    op, result, other = link.op, link.results[0], link.operands[position - 1]
    if isinstance(op, Exp):
        return min(result.least_power, result.decay)
    if isinstance(op, Multiply) and other.constant:
        return result.rate * abs(other.constant.real) if other.constant.real else 0
    is_shifted = isinstance(op, Add | Subtract) and not other.after & ~FINITE
    return result.rate if (is_shifted or isinstance(op, (*VIEWS, Negative))) and not link.is_edge else 0
