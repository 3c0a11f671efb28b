"""Records ops without guarding their sizes again.

In the derivative of a loop, a guard could be checked only by running that loop, and would keep unused logs alive.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tensorbackend.program.guards import Guards
from tensorbackend.program.sizes import Relation
from tensorbackend.tracing.trace import Trace


class _Trusting(Guards):
    """For ops whose sizes fit for one example, and so for all. What showed that may no longer be at hand."""

    def __init__(self, known: Guards) -> None:
        vars(self).update(vars(known))
        self._prove = known._prove  # type: ignore[method-assign]
        self._learn = known._learn  # type: ignore[method-assign]

    def require(self, relation: Relation | bool, reason: str = "") -> None:
        pass


@contextmanager
def trusted(trace: Trace) -> Iterator[None]:
    before, trace.recorder.guards = trace.recorder.guards, _Trusting(trace.guards)
    try:
        yield
    finally:
        trace.recorder.guards = before
