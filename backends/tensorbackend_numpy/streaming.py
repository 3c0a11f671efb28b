"""When stores should go straight to memory. That saves reading each line first, but leaves nothing in the cache."""

from __future__ import annotations

from math import prod

from tensorbackend.kernels.form import Kernel, Load, Store, walk
from tensorbackend.kernels.launch import Launch

# Smaller results are likely to be in the last-level cache still when they are read. Scattered writes gain much more.
_LEAST_BYTES, _LEAST_SCATTERED_BYTES = 24 << 20, 6 << 20


def streamable(kernel: Kernel, launch: Launch, scattered: bool = False) -> list[int]:
    """The accesses that the launch stores to, if all are large and none is also read. Otherwise none."""
    least = _LEAST_SCATTERED_BYTES if scattered else _LEAST_BYTES
    windows = launch.windows
    if prod(launch.extents) * 16 < least:
        return []
    statements = list(walk(kernel.body))
    read = {windows[statement.access].buffer for statement in statements if isinstance(statement, Load)}
    stores = [s.access for s in statements if isinstance(s, Store) and kernel.accesses[s.access].contiguous is not None]
    for index in stores:
        access = kernel.accesses[index]
        size = access.itemsize * prod([launch.extents[axis] for axis in access.axes])
        if size * len(stores) < least or windows[index].buffer in read:
            return []
    return stores
