"""Decides when compiling pays. Until then, a jitted function that is not strict runs on library calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tensorbackend.ops.elementwise.base import Elementwise
from tensorbackend.ops.reductions import Reduce
from tensorbackend.program.program import Program
from tensorbackend.program.sizes import Symbol, evaluate, product, symbols_of
from tensorbackend.runtime.calls import bind_sizes
from tensorbackend.runtime.nesting import NestingOp

# Fusion saves a nanosecond or two on each element that an op passes over, and a few microseconds on each op.
# Compiling takes some tens of milliseconds at the least.
_WORTH_COMPILING = 30_000_000
_PER_OP = 4_000
# Past this many elements, the temporaries that fusion avoids no longer stay in the cache.
_LARGE = 32_768


class Patience:
    """Counts the work that fusion would have saved. It goes by sizes and not by a clock, so runs repeat exactly."""

    def __init__(self, program: Program) -> None:
        self._program = program
        fusable = [node for node in program.nodes if isinstance(node.op, Elementwise | Reduce)]
        counts = Counter(product(program._specs[node.operands[0]].shape) for node in fusable)
        self._counts = {size: n for size, n in counts.items() if not any(s.from_data for s in symbols_of([size]))}
        has_loop = any(isinstance(node.op, NestingOp) for node in program.nodes)
        self._left = 0 if has_loop else _WORTH_COMPILING

    def sizes_if_waiting(self, inputs: Sequence[Any]) -> dict[Symbol, int] | None:
        """The sizes of a call that is better interpreted; None once it is time to compile. May raise `GuardError`."""
        if self._left <= 0:
            return None
        sizes = bind_sizes(self._program, inputs)
        elements = [(evaluate(size, sizes), count) for size, count in self._counts.items()]
        self._left -= _PER_OP * (len(self._program.nodes) + 1) + sum(size * count for size, count in elements)
        if any(size > _LARGE for size, _ in elements):
            return None
        return sizes if self._left > 0 else None
