"""What all elementwise ops share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from tensorbackend.errors import DTypeError
from tensorbackend.kernels.scalars import Element, Scalar
from tensorbackend.ops.base import require_kind, require_shape
from tensorbackend.ops.batching import Stackable
from tensorbackend.ops.elementwise.half import from_half, to_half
from tensorbackend.program.dtypes import BOOL, DType
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import name_of
from tensorbackend.program.spec import Spec

_RULES = {"b": "on_bool", "i": "on_integer", "u": "on_integer", "f": "on_real", "c": "on_complex"}


@dataclass(frozen=True)
class Elementwise(Stackable):
    """Operands of one shape, and one result of that shape whose every element depends on theirs at its place alone.

    A subclass says how to compute one element in `on_bool`, `on_integer`, `on_real` and `on_complex`, by the kind of
    its first operand. A kind without its method is left to `evaluate`. `on_real` never sees float16: as in NumPy,
    that is computed in float32 and rounded afterwards.
    """

    arity: ClassVar[int] = 1
    kinds: ClassVar[str] = "biufc"
    """NumPy's letters for the kinds of dtype that it takes."""
    work: ClassVar[int] = 1
    """`cost` for real operands."""

    def infer(self, guards: Guards, *specs: Spec) -> Spec:
        if len(specs) != self.arity:
            raise DTypeError(f"takes {self.arity} operands, but got {len(specs)}")
        for spec in specs[1:]:
            require_shape(guards, spec.shape, specs[0].shape)
        dtypes = [spec.dtype for spec in specs]
        require_kind(specs[0], self.kinds)
        if not self.takes(*dtypes):
            raise DTypeError(f"cannot take operands of {', '.join(map(str, dtypes))}")
        return Spec(self.result_dtype(*dtypes), specs[0].shape)

    def takes(self, *dtypes: DType) -> bool:
        """Whether these dtypes go together, given that the first is of one of `kinds`."""
        return len(set(dtypes)) == 1

    def result_dtype(self, *dtypes: DType) -> DType:
        return dtypes[0]

    def fuses(self, *dtypes: DType) -> bool:
        """Whether `element` handles operands of these dtypes. If not, a plan calls `evaluate`."""
        return hasattr(self, _RULES[dtypes[0].kind])

    def element(self, dtypes: tuple[DType, ...], *operands: Element) -> Element:
        """One element of the result, in the loop form's vocabulary."""
        result = getattr(self, _RULES[dtypes[0].kind])(*map(widened, dtypes, operands))
        return to_half(result) if self.result_dtype(*dtypes) == np.float16 else result

    def cost(self, *dtypes: DType) -> int:
        """Rough time for an element, counted in additions: the planner weighs computing it again against storing it."""
        if dtypes[0].kind == "c":
            return 4 * self.work
        return self.work + 20 * (dtypes[0] == np.float16)


class Ufunc(Elementwise):
    """An op that means what the NumPy ufunc in its family's name means."""

    standard: ClassVar[str | None] = None
    """What the array API calls it, if that differs."""
    standard_kinds: ClassVar[str] = "iufc"
    """The kinds for which the array API has it. The others take a library call."""

    def evaluate(self, xp: Any, *arrays: Any) -> Any:
        return self.library_function(xp, xp.dtype_of(arrays[0]))(*arrays)

    def library_function(self, xp: Any, dtype: DType) -> Callable[..., Any]:
        """What `evaluate` calls, if the first operand has that dtype."""
        if dtype.kind in self.standard_kinds:
            return getattr(xp, self.standard or name_of(self))
        return partial(xp.call, getattr(np, name_of(self)))


class Predicate(Ufunc):
    """A ufunc that gives bools."""

    def result_dtype(self, *dtypes: DType) -> DType:
        return BOOL


class Stepwise(Ufunc):
    """A ufunc that is constant between its jumps, so that its derivative is zero."""

    def vjp(self, xp: Any, cotangent: Any, result: Any, *operands: Any) -> tuple[None, ...]:
        return (None,) * len(operands)


def widened(dtype: DType, x: Element) -> Element:
    """An element of `dtype` as arithmetic takes it: a float16 becomes a float32."""
    return from_half(x) if dtype == np.float16 and isinstance(x, Scalar) else x
