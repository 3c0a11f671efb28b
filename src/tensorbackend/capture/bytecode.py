"""The few things that we need to know of a function and can learn only from its instructions."""

from __future__ import annotations

import builtins
import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CACHE = dis.opmap["CACHE"]
UFUNC_METHODS = ("reduce", "accumulate", "reduceat", "outer", "at")
CLOCK_METHODS = ("now", "utcnow", "today")


def is_calling(frame: FrameType) -> bool:
    """Whether the name or attribute that `frame` is loading is about to be called.

    `float(x)` needs a stand-in, while `dtype is float` needs the real thing.
    """
    return _offset(frame) in _callees(frame.f_code)


def _offset(frame: FrameType) -> int:
    """Of the instruction that is running. Once Python 3.12 has specialised one, it may point into its cache."""
    offset, instructions = frame.f_lasti, frame.f_code.co_code
    while offset > 0 and instructions[offset] == _CACHE:
        offset -= 2
    return offset


@lru_cache(maxsize=1024)
def _callees(code: CodeType) -> frozenset[int]:
    # Opcodes for calls differ between versions, but source positions do not: of the expressions that start where a
    # load does, the next longer one is the call of it, if there is one.
    by_start: dict[tuple[int | None, int | None], list[tuple[tuple[int, int], dis.Instruction]]] = {}
    for instruction in _instructions(code):
        place = instruction.positions
        if place is not None and place.end_lineno is not None and place.end_col_offset is not None:
            end = place.end_lineno, place.end_col_offset
            by_start.setdefault((place.lineno, place.col_offset), []).append((end, instruction))
    offsets = set()
    for group in by_start.values():
        calls = {end for end, instruction in group if instruction.opname.startswith("CALL")}
        following = dict(pairwise(sorted({end for end, _ in group})))
        offsets |= {i.offset for end, i in group if following.get(end) in calls and i.opname in _LOADS + _ATTRIBUTES}
    # The same goes for a ufunc or a clock whose method is fetched.
    offsets |= {offset for offset, name in _attributes_read(code).items() if name in UFUNC_METHODS + CLOCK_METHODS}
    return frozenset(offsets)


def attribute_wanted(frame: FrameType) -> str | None:
    """The attribute that is read next, of the name or attribute that `frame` is loading."""
    return _attributes_read(frame.f_code).get(_offset(frame))


@lru_cache(maxsize=1024)
def _attributes_read(code: CodeType) -> dict[int, str]:
    return {load.offset: after.argval for load, after in _steps(code) if after.opname in _ATTRIBUTES}


@lru_cache(maxsize=1024)
def compares_identity(code: CodeType) -> bool:
    """Whether `code` has an `is` other than with a constant, or uses `id`."""
    return "id" in loaded_globals(code) or any(
        after.opname == "IS_OP" and load.opname != "LOAD_CONST" and load.argval not in vars(builtins)
        for part in _with_nested(code)
        for load, after in _steps(part)
    )


@lru_cache(maxsize=32)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Decoding is slow, and the questions about one function come together."""
    return list(dis.get_instructions(code))


def _steps(code: CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    """Each instruction with the next."""
    return pairwise(step for step in _instructions(code) if step.opname != "EXTENDED_ARG")


@lru_cache(maxsize=1024)
def only_appended_to(code: CodeType) -> frozenset[str]:
    """The globals and closure variables that `code` uses as `name.append(...)` and in no other way."""
    return frozenset(name for name, uses in attributes_used(code).items() if uses == {"append"})


@lru_cache(maxsize=1024)
def attributes_used(code: CodeType) -> dict[str, set[str | None]]:
    """What `code` reads from each global and closure variable. None stands for any other use."""
    uses: dict[str, set[str | None]] = {}
    for part in _with_nested(code):
        for step, after in _steps(part):
            if step.opname in (*_LOADS, "STORE_DEREF", "DELETE_DEREF"):
                is_read = step.opname in _LOADS and after.opname in _ATTRIBUTES
                uses.setdefault(step.argval, set()).add(after.argval if is_read else None)
    return uses


def assigned_globals(code: CodeType) -> frozenset[str]:
    return _names(code, "STORE_GLOBAL", "DELETE_GLOBAL")


def loaded_globals(code: CodeType) -> frozenset[str]:
    return _names(code, "LOAD_GLOBAL", "LOAD_NAME")


@lru_cache(maxsize=2048)
def _names(code: CodeType, *opnames: str) -> frozenset[str]:
    return frozenset(
        instruction.argval
        for part in _with_nested(code)
        for instruction in _instructions(part)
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
