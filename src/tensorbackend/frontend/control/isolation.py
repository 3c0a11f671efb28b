"""Traces a function in a region of its own, to see that it does nothing but compute."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from tensorbackend.frontend.control.bodies import Body
from tensorbackend.frontend.control.patterns import Scope
from tensorbackend.frontend.control.slots import Grows
from tensorbackend.tracing.regions import Region
from tensorbackend.tracing.trace import refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

_Answer = TypeVar("_Answer")


def in_isolation(
    capture: Capture, roots: Iterable[Any], run: Callable[[Region], _Answer], use: Callable[[Region, _Answer], Any]
) -> Any:
    """What `use` makes, in the current trace, of a region in which `run` has given its answer.

    `roots` lead to all that `run` could change. If it changes anything, or fails, that is taken back, and this raises
    `Refused`.
    """

    def record(scope: Scope) -> Any:
        body = Body(capture.flow, scope)
        try:
            with body.entered() as region:
                body.run(run, region)
                body.note_changes()
            if body.storages:
                raise refuse("the function writes to an array from outside")
            if body.slots or any(node.op.effects for node in region.recorder.nodes):
                raise refuse("the function changes a variable or an object from outside")
            return use(region, body.answer)
        except Grows:
            raise refuse("the function adds to a list from outside") from None
        finally:
            body.close()

    return capture.flow.region(record, roots, None)
