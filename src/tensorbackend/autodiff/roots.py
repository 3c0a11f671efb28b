"""Second derivatives where a root is exactly zero.

`cos(norm(x))` is smooth at zero though the norm is not, and the chain rule gives it no curvature there. For a root
`r` with cotangent `c`, the cotangent of `r * r` is `c / (2 * r)`, which tends to half the slope of `c` along `r`. That
slope comes from a short forward pass over the reverse one. Only a derivative that is itself differentiated pays for it.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorbackend import array_api as xp
from tensorbackend.autodiff.sweeps import Entry, Forward, Values, demanded, reached
from tensorbackend.ops.elementwise import ChainMultiply, Elementwise
from tensorbackend.ops.elementwise.arithmetic import Absolute
from tensorbackend.ops.elementwise.powers import Hypot, Sqrt
from tensorbackend.ops.linalg.lengths import Length
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.reductions import Reduce
from tensorbackend.program.op import Op, is_builtin
from tensorbackend.runtime.nesting import NestingOp
from tensorbackend.tracing.array import wrap
from tensorbackend.tracing.trace import Trace, Value

_REACH = 16
"""How many elementwise ops of the function are followed from a root. Without a bound, time would be quadratic."""


def is_root(op: Op, results: Sequence[Value]) -> bool:
    return isinstance(op, Absolute | Hypot | Length | Sqrt) and results[0].spec.dtype.kind == "f"


def slope_at_zero(
    trace: Trace, function: Sequence[Entry], reverse: Sequence[Entry], values: Values, root: Value, cotangent: Value
) -> Value | None:
    """The slope of `cotangent` along `root` where that is zero, if finite, and 0 elsewhere. None if it has none.

    `function` is the tape up to the reverse pass, and `reverse` is that pass so far.
    """
    entries = _near(function, root) + [entry for entry in reverse if _is_simple(entry)]
    needed = demanded(entries, reached(entries, [root.number]), [cotangent.number])
    if not needed:
        return None
    is_zero = wrap(root) == 0
    sweep = Forward(trace, values, {root.number: xp.astype(is_zero, root.spec.dtype)._value}, needed)
    sweep.run(entries)
    slope = sweep.tangents.get(cotangent.number)
    if slope is None:
        return None
    # An infinite one, as of `r ** 1.5`, would spoil even the gradient where the root stays zero: on a diagonal, say.
    return xp.where(is_zero & xp.isfinite(wrap(slope)), wrap(slope), 0)._value


def terms_at_zero(op: Op, slope: Value, operands: Sequence[Value]) -> list[Value]:
    """What the rule of a root leaves out of each operand's cotangent."""
    if isinstance(op, Length | Sqrt):
        return [(wrap(slope) * 0.5)._value]
    return [ChainMultiply()(xp.astype(wrap(slope), x.spec.dtype), wrap(x))._value for x in operands]


def _near(function: Sequence[Entry], root: Value) -> list[Entry]:
    """The first entries that use `root` element by element. Past a sum, its elements could not be told apart."""
    near, touched, count = [], {root.number}, 0
    for entry in function:
        if touched.isdisjoint(entry.operands) or not _is_simple(entry):
            continue
        if not any(isinstance(op, Reduce | MatMul) for op in entry.ops()):
            near.append(entry)
            touched.update(entry.results)
            count += sum(isinstance(op, Elementwise) for op in entry.ops())
            if count >= _REACH:
                break
    return near


def _is_simple(entry: Entry) -> bool:
    return entry.is_step and all(is_builtin(op) and not isinstance(op, NestingOp) for op in entry.ops())
