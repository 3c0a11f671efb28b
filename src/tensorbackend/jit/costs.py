"""Decides when tracing and compiling pay, so that the decorator costs a bounded wait and is never worse after it.

All times are rough seconds, worked out from counts and sizes and not read from a clock, so that runs repeat exactly.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from tensorbackend.ops.checks import is_decision
from tensorbackend.ops.control import If, Loop
from tensorbackend.ops.elementwise.base import Elementwise
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.reductions import Reduce
from tensorbackend.ops.sparse import SparseProduct
from tensorbackend.ops.views import Concatenate, Copy, Update
from tensorbackend.program.program import Node, Program, bodies_of
from tensorbackend.program.regions import ControlFlow, has_loop
from tensorbackend.program.sizes import Extent, Shape, Symbol, evaluate, substitute, symbols_of
from tensorbackend.program.source import Source
from tensorbackend.runtime.caches import keep

# Plain code, for each op of a program, each addition in a pass over an array, and each name that is looked up.
OP, ELEMENT, NAME = 0.5e-6, 1e-9, 30e-9
# Tracing: an op, a read from outside, a name, handing values over at an outside call, and making a segment callable.
TRACED_OP, TRACED_READ, TRACED_NAME, HANDOVER, SEGMENT = 100e-6, 40e-6, 5e-6, 0.5e-3, 2e-3
REPEATED = {"item": 1e-3, "turn": 5e-3, "branch": 15e-3, "loop": 60e-3}
"""Tracing and compiling one more item of a history, unrolled turn inside a loop, or branch or loop at one site."""
SHARE_IN_BODY = 0.25
"""How much of that counts against a trace in a loop's body, where an op stands for many of plain code's."""
# Compiling: the first kernel, planning an op, and filling in a plan for new sizes.
_FIRST_KERNEL, _PLANNED_OP, _NEW_SIZES = 0.15, 200e-6, 100e-6
# On each call: an op in the interpreter, looking at new sizes, an outside call, a trace that does not hold, and
# one that had to run to show that.
INTERPRETED_OP, LOOKING, CUT, MISS, FAILED_RUN = 5e-6, 20e-6, 5e-6, 2e-6, 15e-6
_CHECK = 10e-6
LEAST_TURN = 30e-6
"""What the turn of a loop must take as plain code, for a jitted call of it to pay."""
# What any call may lose, and for how many calls what has just happened is expected to go on.
_TOLERATED, _CALLS_AHEAD = 12e-6, 32
# A pass that costs so many additions is no small work, and its temporaries are worth avoiding.
_LARGE = 250_000
_LONGEST_TRACE, _MOST_WASTE = 0.5, 0.3
# Of the time that plain calls take, this share may go to further attempts.
_SHARE = 0.1
# With its derivative, a function has at most about so many times its own ops.
_WITH_DERIVATIVE = 10
_MOST_SEEN = 512

Sizes = Mapping[Symbol, int]


def plain_time(program: Program) -> Callable[[Sizes], tuple[float, int]]:
    """Gives the time that library calls take for what kernels could fuse, and the work of the largest pass."""
    passes = Counter(found for node in program.nodes for found in _passes_of(program, node))
    source = Source()
    elements = ["*".join([str(cost), *[source.size(_at_most(n)) for n in shape]]) for cost, shape in passes]
    source.lines += ["total = largest = 0"]
    for count, text in zip(passes.values(), elements, strict=True):
        source.lines += [f"n = {text}", f"total += {count} * n", "if n > largest: largest = n"]
    # A size may be too large for a float.
    return source.function(["sizes"], f"{len(program.nodes) * OP} + min(total, 10**18) * {ELEMENT}, largest")


def is_worth_replaying(programs: Sequence[Program], sizes: Mapping[str, int]) -> bool:
    """Whether tracing them again is quicker than running their loops again as plain code. `sizes` are by name."""
    ops = sum(map(_count_ops, programs))
    return sum(_time_with_loops(program, sizes) for program in programs) > ops * TRACED_OP


def _count_ops(program: Program) -> int:
    return sum(1 + sum(map(_count_ops, bodies_of(node.op))) for node in program.nodes)


def _time_with_loops(program: Program, sizes: Mapping[str, int]) -> float:
    """A loop whose number of turns is not known may take any time."""

    def value(extent: Extent | None, default: float) -> Any:
        symbols = None if extent is None else symbols_of([extent])
        is_known = symbols is not None and all(symbol.name in sizes for symbol in symbols)
        return evaluate(extent, {symbol: sizes[symbol.name] for symbol in symbols or ()}) if is_known else default  # type: ignore[arg-type]

    total = 0.0
    for node in program.nodes:
        if isinstance(op := node.op, ControlFlow):
            turns = max(value(op.length, math.inf), 0) if isinstance(op, Loop) else 1
            for body in op.bodies if turns else ():
                pairs = zip(body._size_inputs, op.sizes, strict=False)
                total += turns * _time_with_loops(body, {symbol.name: value(size, 1) for (_, symbol), size in pairs})
        else:
            cost, shape = _pass_of(program, node) or (0, ())
            total += NAME + cost * ELEMENT * math.prod([value(extent, 1) for extent in shape])
    return total


def _pass_of(program: Program, node: Node) -> tuple[int, Shape] | None:
    """What an element costs, counted in additions, and the shape that is passed over."""
    op, specs = node.op, program._specs
    if isinstance(op, Elementwise):
        return max(1, op.cost(*[specs[x].dtype for x in node.operands])), specs[node.operands[0]].shape
    if isinstance(op, Reduce | Update | Scatter):
        return 1, specs[node.operands[isinstance(op, Update | Scatter)]].shape
    if isinstance(op, SparseProduct):
        return 2, (*specs[node.operands[2]].shape, *specs[node.operands[3]].shape[1:])
    return (1, specs[node.results[0]].shape) if isinstance(op, Concatenate | Copy | Gather) else None


def _passes_of(program: Program, node: Node) -> list[tuple[int, Shape]]:
    """Of a branch, those of both arms."""
    if type(op := node.op) is not If:
        return [found] if (found := _pass_of(program, node)) is not None else []
    passes = []
    for body in op.bodies:
        given = {symbol: size for (_, symbol), size in zip(body._size_inputs, op.sizes, strict=True)}
        inside = [found for inner in body.nodes for found in _passes_of(body, inner)]
        passes += [
            (cost, tuple([substitute(n, given) for n in shape]))
            for cost, shape in inside
            if symbols_of(shape) <= given.keys()
        ]
    return passes


@lru_cache(maxsize=1024)
def _at_most(extent: Extent) -> Extent:
    """`extent` with each size from data at its bound, or at 1 if it has none."""
    bounds = {s: 1 if s.bound is None else s.bound for s in symbols_of([extent]) if s.from_data}
    return substitute(extent, {symbol: _at_most(bound) for symbol, bound in bounds.items()})


class CompilePolicy:
    """Says when a segment that is not strict is compiled for some sizes.

    That is when its work is large, when the same sizes come again, or when doing without has cost as much as compiling.
    """

    def __init__(self, program: Program, *, is_traced_anyway: bool) -> None:
        """`is_traced_anyway` says that plain code would trace it on every call, as it does a gradient."""
        self._plain_time = plain_time(program)
        self.ops = len(program.nodes)
        self._tracing = self.ops * TRACED_OP * is_traced_anyway
        self.plain = 0.0
        """What the last call with new sizes would have taken as plain code."""
        self.decides = any(is_decision(node.op) for node in program.nodes)
        # A loop's sizes do not show its work.
        self.has_loops = any(has_loop(x.op) or (isinstance(x.op, ControlFlow) and x.op.effects) for x in program.nodes)
        self._checks = sum(node.op._checks for node in program.nodes)
        self._owed = _FIRST_KERNEL + _PLANNED_OP * self.ops
        self._seen: dict[Hashable, None] = {}

    @property
    def has_compiled(self) -> bool:
        return self._owed <= 0

    @property
    def saving(self) -> float:
        """The time that a compiled call saves. It may be negative, since each check takes a return to Python."""
        return self.plain / 2 - self._checks * _CHECK if self.has_compiled else 0

    def is_familiar(self, key: Hashable) -> bool:
        if key in self._seen:
            return True
        keep(self._seen, key, None, _MOST_SEEN)
        return False

    def compiles(self, sizes: Sizes, *, is_repeated: bool, is_interpreted: bool, is_urgent: bool) -> bool:
        """Whether to compile now. If not, the interpreter runs if `is_interpreted`, and otherwise the function."""
        library, largest = self._plain_time(sizes)
        self.plain = library + self._tracing
        waiting = library + self.ops * INTERPRETED_OP * is_interpreted
        if is_urgent or self.has_loops or largest >= _LARGE or (is_repeated and self._owed <= 2 * _FIRST_KERNEL):
            self._owed = 0
        elif is_repeated or waiting >= _NEW_SIZES:
            self._owed -= waiting * (_CALLS_AHEAD if is_repeated else 1)
        else:
            return False
        return self.has_compiled


class Budget:
    """How much time a function may still lose to tracing, and to the overhead of its calls.

    Traces that serve no call are paid for from `left`. What recurs on every call is set against what kernels save, and
    when that shows a loss the function rests: it runs as it is until the loss is a small share of its time.
    """

    def __init__(self, savings: Callable[[], float], rest: Callable[[int], None]) -> None:
        """`savings` gives the time that kernels have saved since it was last asked. `rest` takes a number of calls."""
        self.left = _MOST_WASTE
        self.longest = _LONGEST_TRACE
        """What one trace may take. An attempt that is given up doubles it, once the calls since have paid for it."""
        self.has_given_up = False
        self.may_rest = True
        """False if plain Python would run on another backend, or if our estimates do not hold for this one."""
        self._savings, self._rest = savings, rest
        self._plain = self._margin = 0.0
        self._is_first = True

    def traced(self, cost: float, plain: float, *, is_given_up: bool) -> None:
        """`plain` is what a call that runs as plain Python is now thought to take."""
        self.left -= cost * (is_given_up or not self._is_first)
        self.longest *= 1 + is_given_up
        self.has_given_up |= is_given_up
        self._plain, self._is_first = plain, False

    def allowance(self, plain: float, taped: float) -> float:
        """For a trace whose ops so far take `plain` as library calls.

        `taped` is the cost of the longest function that it differentiates. Plain code would trace that too.
        """
        return self.longest + _SHARE * plain + _WITH_DERIVATIVE * taped

    def allow_one_more(self) -> None:
        self.left = _MOST_WASTE / 4

    def can_trace(self) -> bool:
        if self.left <= 0:
            self._collect()
        return self.left > 0

    def ran_plainly(self) -> None:
        self.left += _SHARE * self._plain

    def spend(self, overhead: float) -> None:
        """A call has taken so much longer than its kernels, or than plain Python."""
        tolerated = _TOLERATED + _SHARE * self._plain
        self._margin = min(self._margin + tolerated - overhead, _MOST_WASTE)
        if self._margin < -_CALLS_AHEAD * tolerated:
            self._collect()
        if self._margin < -_CALLS_AHEAD * tolerated and self.may_rest:
            calls, self._margin = int(-self._margin / (_SHARE * tolerated)), 0
            self._rest(calls)

    def _collect(self) -> None:
        saved = self._savings()
        self.left, self._margin = self.left + max(saved, 0), self._margin + saved
