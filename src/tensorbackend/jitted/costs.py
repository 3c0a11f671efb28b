"""Decides when tracing and compiling pay, so that the decorator costs a bounded wait and is never worse after it.

All times are rough seconds, worked out from counts and sizes and not read from a clock, so that runs repeat exactly.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache

from tensorbackend.ops.checks import Require
from tensorbackend.ops.elementwise.base import Elementwise
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.reductions import Reduce
from tensorbackend.ops.views import Concatenate, Copy, Update
from tensorbackend.program.program import Node, Program
from tensorbackend.program.sizes import Extent, Shape, Symbol, substitute, symbols_of
from tensorbackend.program.source import Source
from tensorbackend.runtime.nesting import NestingOp

# NumPy, for each op of a program and each element that it passes over.
OP, ELEMENT = 0.5e-6, 1e-9
# Tracing: an op, a read from outside, a name that is looked up, and making a segment callable.
TRACED_OP, TRACED_READ, TRACED_NAME, SEGMENT = 100e-6, 40e-6, 5e-6, 2e-3
# Compiling: the first kernel, planning an op, and filling in a plan for new sizes.
_FIRST_KERNEL, _PLANNED_OP, _NEW_SIZES = 0.15, 200e-6, 100e-6
# A pass over so many elements is no small work, and its temporaries are worth avoiding.
_LARGE = 250_000
_LONGEST_TRACE, _MOST_WASTE = 0.5, 0.3
# Of the time that plain calls take, this share may go to further attempts.
_SHARE = 0.1
# With its derivative, a function has at most about so many times its own ops.
_WITH_DERIVATIVE = 10
_MOST_SEEN = 512

Sizes = Mapping[Symbol, int]


def plain_time(program: Program) -> Callable[[Sizes], tuple[float, int]]:
    """Gives the time that library calls take for what kernels could fuse, and the elements of the largest pass."""
    passes = Counter(shape for node in program.nodes if (shape := _pass_of(program, node)) is not None)
    source = Source()
    elements = ["*".join(["1", *[source.size(_at_most(extent)) for extent in shape]]) for shape in passes]
    source.lines += ["total = largest = 0"]
    for count, text in zip(passes.values(), elements, strict=True):
        source.lines += [f"n = {text}", f"total += {count} * n", "if n > largest: largest = n"]
    # A size may be too large for a float.
    return source.function(["sizes"], f"{len(program.nodes) * OP} + min(total, 10**18) * {ELEMENT}, largest")


def _pass_of(program: Program, node: Node) -> Shape | None:
    op = node.op
    if isinstance(op, Elementwise | Reduce | Update | Scatter):
        return program._specs[node.operands[isinstance(op, Update | Scatter)]].shape
    return program._specs[node.results[0]].shape if isinstance(op, Concatenate | Copy | Gather) else None


@lru_cache(maxsize=1024)
def _at_most(extent: Extent) -> Extent:
    """`extent` with each size from data at its bound, or at 1 if it has none."""
    bounds = {s: 1 if s.bound is None else s.bound for s in symbols_of([extent]) if s.from_data}
    return substitute(extent, {symbol: _at_most(bound) for symbol, bound in bounds.items()})


class Patience:
    """Says when a segment that is not strict is compiled for some sizes.

    That is when its work is large, when the same sizes come again, or when doing without has cost as much as compiling.
    """

    def __init__(self, program: Program) -> None:
        self._plain_time = plain_time(program)
        self.latest = 0.0
        """What the last call would have taken as plain code."""
        self.decides = any(isinstance(node.op, Require) and node.op.error == "guard" for node in program.nodes)
        # A loop's sizes do not show its work.
        self._loops = any(isinstance(node.op, NestingOp) for node in program.nodes)
        self._owed = _FIRST_KERNEL + _PLANNED_OP * len(program.nodes)
        self._seen: set[Hashable] = set()

    def is_familiar(self, key: Hashable) -> bool:
        if key in self._seen:
            return True
        if len(self._seen) >= _MOST_SEEN:
            self._seen.clear()
        self._seen.add(key)
        return False

    def compiles(self, sizes: Sizes, *, is_repeated: bool) -> bool:
        self.latest, largest = self._plain_time(sizes)
        if is_repeated or self._loops or largest >= _LARGE:
            self._owed = 0
            return True
        if self.latest < _NEW_SIZES:
            return False
        self._owed -= self.latest
        return self._owed <= 0


class Budget:
    """The work that a function may still waste on traces that serve no call, and on trying those."""

    def __init__(self) -> None:
        self.left = _MOST_WASTE
        self.longest = _LONGEST_TRACE
        """What one trace may take. An attempt that is given up doubles it, once the calls since have paid for it."""
        self.has_given_up = False
        self._plain = 0.0
        self._is_first = True

    def traced(self, cost: float, plain: float, *, is_given_up: bool) -> None:
        """`plain` is what a call that runs as plain Python is now thought to take."""
        self.left -= cost * (is_given_up or not self._is_first)
        self.longest *= 1 + is_given_up
        self.has_given_up |= is_given_up
        self._plain, self._is_first = plain, False

    def missed(self, plain: float) -> None:
        """A program that takes so long as plain code was run only to find that it does not hold."""
        self.left -= plain

    def can_trace(self, savings: Callable[[], float]) -> bool:
        if self.left <= 0:
            self.left += savings()
        return self.left > 0

    def ran_plainly(self) -> None:
        self.left += _SHARE * self._plain

    def allowance(self, plain: float, taped: float) -> float:
        """For a trace whose ops so far take `plain` as library calls.

        `taped` is the cost of the longest function that it differentiates. Plain code would trace that too.
        """
        return self.longest + _SHARE * plain + _WITH_DERIVATIVE * taped
