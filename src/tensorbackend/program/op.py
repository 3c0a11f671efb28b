"""The base of every operation, ours and users' alike."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar

from tensorbackend.errors import ArgumentError, UnsupportedError

if TYPE_CHECKING:
    from tensorbackend.program.guards import Guards

_FAMILY = re.compile(r"\S+\.v[0-9]+")

Mapped = tuple[bool, ...]
"""For each operand of an op, whether it differs along a batch."""

FAMILIES: dict[str, type[Op]] = {}
"""The op classes defined in this process, by family. A later definition replaces an earlier one."""


class Op:
    """An operation. Subclass it as a frozen dataclass: the fields are its payload, and equal payloads are one op.

    Call an instance to apply it, to plain arrays or traced ones. Several results are a tuple, in `infer`,
    `evaluate`, `vjp` and `batch` alike.
    """

    family: ClassVar[str]
    """A versioned name, such as "mylab.max_plus.v1". Raise the version when the meaning or the fields change."""

    effects: ClassVar[tuple[str, ...]] = ()
    """Names of what the op does besides giving results. An op with any is never pruned, merged or reordered."""

    aliases: ClassVar[Mapping[int, int]] = MappingProxyType({})
    """Result index to operand index, for each result that may share memory with an operand."""

    _can_be_saved: ClassVar[bool] = True
    """A file may name it, so it is among the `FAMILIES`."""

    _checks: ClassVar[bool] = False
    """The op raises on some data, as NumPy would, so it runs even if its results are unused."""

    _vjp_warns: ClassVar[bool] = False
    """The op's `vjp` may warn, going by which cotangents are zero, so forward mode runs a reverse pass for that."""

    _gives_size: ClassVar[bool] = False
    """The op's result is one integer, which the program then uses as a size."""

    _size_bound: ClassVar[Any] = None
    """If that size is never negative, the most that it can be."""

    _field_names: ClassVar[tuple[str, ...]]
    """Filled in for each class on its first use."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if isinstance(family := cls.__dict__.get("family"), str):
            if not _FAMILY.fullmatch(family):
                raise ArgumentError(f"{cls.__name__}.family must end in a version, as 'mylab.blur.v1' does: {family!r}")
            if cls._can_be_saved:
                FAMILIES[family] = cls

    def __call__(self, *operands: Any) -> Any:
        # Plain arrays, or none, cannot lead to the tracer. This is the one import that points up: see pyproject.toml.
        from tensorbackend.tracing.convert import call

        return call(self, *operands)

    # Each op names its own operands, so the signatures here are loose.
    if TYPE_CHECKING:

        def infer(self, guards: Guards, *specs: Any, **_: Any) -> Any: ...
        def evaluate(self, xp: Any, *arrays: Any, **_: Any) -> Any: ...
        def vjp(self, *arguments: Any, **_: Any) -> Any: ...
        def batch(self, *arguments: Any, **_: Any) -> Any: ...

    else:

        def infer(self, guards, *specs):
            """The `Spec` of the result. State what sizes must satisfy with `guards.require`."""
            raise UnsupportedError(f"{type(self).__name__} must define infer(self, guards, *specs)")

        def evaluate(self, xp, *arrays):
            """The op's meaning, in terms of the array API namespace `xp`. It must not write to its operands."""
            raise UnsupportedError(f"{type(self).__name__} must define evaluate(self, xp, *arrays)", phase="run")

        def vjp(self, xp, cotangent, result, *operands):
            """A tuple with a cotangent, or None, for each operand. This is traced code, so it differentiates too.

            With several results, `cotangent` is a tuple like `result`, with zeros for those that are unused.
            """
            raise UnsupportedError(f"{name_of(self)} has no derivative. Define vjp on {type(self).__name__}.")

        def batch(self, xp, mapped, *operands):
            """The results for a whole batch, stacked along a new first axis. This is traced code, as `vjp` is.

            `mapped` has a bool for each operand, and not all are false. Where it is true the operand has such an axis
            too; the others are the same throughout the batch. NotImplemented asks for a loop over the batch.
            """
            return NotImplemented

    def implementation(self, backend_name: str) -> Callable[..., Any] | None:
        """A faster `evaluate` for compiled graphs, which takes that backend's arrays alone; or None."""
        return None


def name_of(op: Op) -> str:
    """What listings and errors call `op`."""
    return op.family.split(".")[1] if is_builtin(op) else op.family


def is_builtin(op: Op) -> bool:
    return type(op).__module__.startswith("tensorbackend.")
