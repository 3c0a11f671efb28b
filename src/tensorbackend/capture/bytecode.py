"""The few things that we need to know of a function and can learn only from its instructions."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
UFUNC_METHODS = ("reduce", "accumulate", "reduceat", "outer", "at")


def is_calling(frame: FrameType) -> bool:
    """Whether the name or attribute that `frame` is loading is about to be called.

    `float(x)` needs a stand-in, while `dtype is float` needs the real thing.
    """
    return frame.f_lasti in _callees(frame.f_code)


@lru_cache(maxsize=1024)
def _callees(code: CodeType) -> frozenset[int]:
    # Opcodes for calls differ between versions, but source positions do not: of the expressions that start where a
    # load does, the next longer one is the call of it, if there is one.
    by_start: dict[tuple[int | None, int | None], list[tuple[tuple[int, int], dis.Instruction]]] = {}
    for instruction in dis.get_instructions(code):
        place = instruction.positions
        if place is not None and place.end_lineno is not None and place.end_col_offset is not None:
            end = place.end_lineno, place.end_col_offset
            by_start.setdefault((place.lineno, place.col_offset), []).append((end, instruction))
    offsets = set()
    for group in by_start.values():
        calls = {end for end, instruction in group if instruction.opname.startswith("CALL")}
        following = dict(pairwise(sorted({end for end, _ in group})))
        offsets |= {i.offset for end, i in group if following.get(end) in calls and i.opname in _LOADS + _ATTRIBUTES}
    # The same goes for a ufunc whose method is fetched.
    offsets |= {
        load.offset
        for load, after in pairwise(step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
        if after.opname in _ATTRIBUTES and after.argval in UFUNC_METHODS
    }
    return frozenset(offsets)


@lru_cache(maxsize=1024)
def only_appended_to(code: CodeType) -> frozenset[str]:
    """The globals and closure variables that `code` uses as `name.append(...)` and in no other way."""
    appended: set[str] = set()
    used: set[str] = set()
    for part in _with_nested(code):
        instructions = [
            instruction for instruction in dis.get_instructions(part) if instruction.opname != "EXTENDED_ARG"
        ]
        for load, after in pairwise(instructions):
            if load.opname in _LOADS:
                (appended if after.opname in _ATTRIBUTES and after.argval == "append" else used).add(load.argval)
    return frozenset(appended - used)


def assigned_globals(code: CodeType) -> frozenset[str]:
    return _names(code, "STORE_GLOBAL", "DELETE_GLOBAL")


def loaded_globals(code: CodeType) -> frozenset[str]:
    return _names(code, "LOAD_GLOBAL", "LOAD_NAME")


@lru_cache(maxsize=2048)
def _names(code: CodeType, *opnames: str) -> frozenset[str]:
    return frozenset(
        instruction.argval
        for part in _with_nested(code)
        for instruction in dis.get_instructions(part)
        if instruction.opname in opnames
    )


def names_in(code: CodeType) -> set[str]:
    """Every global and attribute name that `code` mentions."""
    return {name for part in _with_nested(code) for name in part.co_names}


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
