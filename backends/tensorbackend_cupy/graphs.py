"""Captures launches of our own kernels as a CUDA graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorbackend.runtime.engine import Graph
from tensorbackend_cupy.modules import Entry


def captured(cupy: Any, launches: Sequence[tuple[Entry, tuple[int, ...], int, list[Any]]]) -> Graph | None:
    """None if CUDA will not capture them. The graph is launched on the stream that is then current.

    All memory has been allocated beforehand on the caller's stream, so it goes back to the pool in that stream's order.
    """
    if not launches:
        return None
    # The default stream cannot capture, and a blocking one would stop other threads from using that meanwhile.
    callers, stream = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True)
    try:
        stream.use()  # The end of a `with` would forget a stream that the caller chose by `use`.
        try:
            stream.begin_capture()
            for entry, grid, threads, arguments in launches:
                entry(grid, (threads,), arguments)
        finally:
            graph = stream.end_capture()
    except RuntimeError:  # Another thread can spoil a capture. Nothing has run, so launching them one by one will do.
        return None
    finally:
        callers.use()
    return Graph(graph.launch, launches)
