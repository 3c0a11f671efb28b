"""Decides when compiling pays. Until then, a jitted function that is not strict runs on library calls.

All times are rough nanoseconds, worked out from sizes and not read from a clock, so that runs repeat exactly.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import lru_cache
from math import prod

import numpy as np

from tensorbackend.ops.elementwise.base import Elementwise
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.reductions import Reduce
from tensorbackend.ops.views import Broadcast, Concatenate, Copy, Transpose, Update
from tensorbackend.program.program import Node, Program
from tensorbackend.program.sizes import Extent, Shape, Symbol, evaluate, substitute, symbols_of
from tensorbackend.program.source import Source
from tensorbackend.runtime.nesting import NestingOp

# Compiling: loading the compiler, each kernel up to a number past which they mostly repeat, and planning an op.
_START_NS, _KERNEL_NS, _MOST_KERNELS, _PLAN_NS = 110e6, 20e6, 8, 0.3e6
# What a library call takes beyond a kernel: to start, for each row, and for each byte that it passes over.
_CALL_NS, _ROW_NS, _BYTE_NS = 2000, 10, 0.08
# A math function is any op that costs so many additions. Each then takes this long: libraries have quick single ones.
_MATH_COST, _SINGLE_MATH_NS, _MATH_NS = 10, 0.08, 0.6
# A function is expected to meet so many sizes in all, and always to meet a few more.
_CALLS, _LEAST_AHEAD = 160, 16
# Each time that the same sizes return, so many times more calls with them are expected.
_RETURN_FACTOR = 32
# So many calls, each larger than the last, show a trend. Without one, the latest call has this weight in the average.
_TREND_CALLS, _LATEST_WEIGHT = 6, 0.125
_MOST_SEEN = 512
# A first call that passes over so many elements is no small work, and its temporaries are worth avoiding.
_LARGE = 250_000


class Patience:
    """Weighs what kernels would have saved, and would save on the calls to come, against the wait for them."""

    def __init__(self, program: Program) -> None:
        savings: defaultdict[Shape, float] = defaultdict(float, {(): _CALL_NS})
        for node in program.nodes:
            for shape, nanoseconds in _savings(program, node):
                savings[shape] += nanoseconds
        source = Source()
        source.lines.append("total = 0")
        for shape, nanoseconds in savings.items():
            factors = [source.size(_at_most(extent)) for extent in shape]
            source.lines.append(f"total += {'*'.join([str(round(1000 * nanoseconds)), *factors])}")
        # In whole picoseconds, since a size may be too large for a float.
        self._saving = source.function(["sizes"], "min(total, 10**18) / 1000")
        passes = [node for node in program.nodes if isinstance(node.op, Elementwise | Reduce)]
        self._shapes = {program._specs[node.operands[0]].shape for node in passes}
        self._cost = _compile_time(program)
        self._seen: dict[Hashable, int] = {}
        self._calls, self._forgone, self._latest, self._usual = 0, 0.0, 0.0, 0.0
        self._origin: dict[Symbol, int] | None = None
        """The first call's sizes, as long as every call has been larger than the one before."""

    def waits(self, key: Hashable, sizes: dict[Symbol, int]) -> bool:
        """Whether a call is better left to library calls. `key` is the same for calls with the same sizes."""
        if not self._calls and any(_elements(shape, sizes) >= _LARGE for shape in self._shapes):
            return False
        if len(self._seen) >= _MOST_SEEN:
            self._seen.clear()
        saving, returns = self._saving(sizes), self._seen.get(key, 0)
        self._seen[key] = returns + 1
        self._origin = sizes if not self._calls else self._origin if saving > self._latest else None
        self._calls += 1
        self._forgone += saving
        self._latest = saving
        self._usual += (saving - self._usual) * max(_LATEST_WEIGHT, 1 / self._calls)
        expected = saving * _CALLS * _RETURN_FACTOR**returns if returns else self._expected(sizes)
        return max(expected, self._forgone / 2) < self._cost

    def _expected(self, sizes: dict[Symbol, int]) -> float:
        """The saving on the new sizes to come. It is best to compile early or never, so growth is taken to go on."""
        calls, origin = self._calls, self._origin
        ahead = max(_CALLS - calls, _LEAST_AHEAD)
        if origin is None or calls < _TREND_CALLS:
            return ahead * self._usual
        midway = {symbol: size + (size - origin[symbol]) * ahead // (2 * calls) for symbol, size in sizes.items()}
        return ahead * float(self._saving(midway))


@lru_cache(maxsize=1024)
def _at_most(extent: Extent) -> Extent:
    """`extent` with each size from data at its bound, or at 1 if it has none."""
    bounds = {s: 1 if s.bound is None else s.bound for s in symbols_of([extent]) if s.from_data}
    return substitute(extent, {symbol: _at_most(bound) for symbol, bound in bounds.items()})


def _elements(shape: Shape, sizes: dict[Symbol, int]) -> int:
    return prod(evaluate(_at_most(extent), sizes) for extent in shape)


def _compile_time(program: Program) -> float:
    """0 for a program with loops, whose work its sizes do not show."""
    if any(isinstance(node.op, NestingOp) for node in program.nodes):
        return 0
    kernels = sum(isinstance(node.op, Reduce | MatMul) for node in program.nodes)
    return _START_NS + _KERNEL_NS * min(kernels, _MOST_KERNELS) + _PLAN_NS * len(program.nodes)


def _savings(program: Program, node: Node) -> Iterator[tuple[Shape, float]]:
    """Shapes, and the time that a plan saves on `node` for each of their elements."""
    op, operands = node.op, [program._specs[value] for value in node.operands]
    yield (), _CALL_NS
    if isinstance(op, Elementwise):
        cost, dtype = op.cost(*[spec.dtype for spec in operands]), operands[0].dtype
        math = cost * (_SINGLE_MATH_NS if dtype == np.float32 else _MATH_NS) if cost >= _MATH_COST else 0
        yield operands[0].shape, dtype.itemsize * _BYTE_NS + math
    elif isinstance(op, Reduce):
        yield operands[0].shape, operands[0].dtype.itemsize * _BYTE_NS
        yield operands[0].shape[:-1], 2 * _ROW_NS
    elif isinstance(op, Broadcast) and any(extent != 1 for extent in operands[0].shape):
        yield op.shape[:-1], _ROW_NS
    elif isinstance(op, Concatenate | Copy | Gather | Scatter | Transpose | Update):
        result = program._specs[node.results[0]]
        yield result.shape, result.dtype.itemsize * _BYTE_NS
    elif isinstance(op, MatMul):
        yield operands[0].shape[:-2], 4 * _ROW_NS
