"""How many lanes a nest runs at once."""

from __future__ import annotations

from tensorbackend.kernels.form import Load, Store, walk
from tensorbackend_numpy.codegen.nests import Nest
from tensorbackend_numpy.native.machine import Processor

MOST_LANES = 64
"""Every width divides this."""

# Past this many statements, a second copy of the body takes longer to compile than it is likely to save.
_LONG_BODY = 600


def register_lanes(nest: Nest, processor: Processor) -> int:
    # Processors lack masked moves of bytes, so LLVM writes a branch for each lane. Keep those few.
    return min(processor.vector_bytes // nest.widest, 16)


def is_scattered(nest: Nest, transfer: Load | Store, axis: int) -> bool:
    """Whether lanes along `axis` must be moved one by one."""
    access = nest.kernel.accesses[transfer.access]
    if transfer.offset is not None and axis in nest.kernel.varies[transfer.offset]:
        return True
    if axis in access.axes:
        return axis != access.contiguous
    return transfer.mask is not None and axis in nest.kernel.varies[transfer.mask]


def vector_widths(nest: Nest, axis: int, processor: Processor) -> tuple[int, int]:
    """The width of the main loop (0 for none) and that of the masked loop which finishes the axis.

    The main loop works on several registers at once, so that their chains of dependent instructions overlap.
    """
    narrow = register_lanes(nest, processor)
    statements = list(walk(nest.body))
    if len(statements) > _LONG_BODY:
        return 0, 2 * narrow
    if any(is_scattered(nest, transfer, axis) for transfer in nest.transfers):
        return max(narrow, min(64 // nest.widest, 16)), narrow
    registers = 4 if nest.calls <= 1 and len(statements) <= 300 else 2
    return min(registers * narrow, MOST_LANES), narrow
