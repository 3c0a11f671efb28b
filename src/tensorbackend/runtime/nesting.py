"""What the runtime knows of ops that run programs of their own: loops and branches."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from tensorbackend.program.op import Op

if TYPE_CHECKING:
    from tensorbackend.runtime.context import Context
    from tensorbackend.runtime.executable import Executable


class NestingOp(Op):
    _repeats: ClassVar[bool] = True
    """A body runs many times, so compiling it pays even for a single call."""

    @abstractmethod
    def _compiled(self, context: Context, on_build: Callable[[], None]) -> Callable[..., tuple[Any, ...]]:
        """As `evaluate`, for operands whose shapes and strides are the same on every call."""

    @abstractmethod
    def _executables(self) -> list[Executable]:
        """One for each body."""
