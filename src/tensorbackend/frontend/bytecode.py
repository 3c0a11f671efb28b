"""The few things that we need to know of a function and can learn only from its instructions."""

from __future__ import annotations

import builtins
import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_CACHE = dis.opmap["CACHE"]
UFUNC_METHODS = ("reduce", "accumulate", "reduceat", "outer", "at")
BLOCK_SUFFIX = ".<block>"
"""It ends the qualified names of the functions that the rewriter adds."""
_DECISIONS = frozenset(
    code for name, code in dis.opmap.items() if "JUMP" in name or name in ("FOR_ITER", "UNARY_NOT", "IS_OP")
)
_IS = dis.opmap["IS_OP"]


def is_calling(frame: FrameType) -> bool:
    """Whether the name or attribute that `frame` is loading is about to be called.

    `float(x)` needs a stand-in, while `dtype is float` needs the real thing.
    """
    return _offset(frame) in _callees(frame.f_code)


def is_statement(frame: FrameType) -> bool:
    """Whether it is about to be called, and the result thrown away."""
    return _callees(frame.f_code).get(_offset(frame), False)


def is_loading(frame: FrameType, name: str) -> bool:
    """Whether `frame` itself asks for that attribute, as opposed to a builtin that it has called."""
    return type(frame.f_globals) is not dict and _attributes(frame.f_code).get(_offset(frame)) == name


def is_before_dot(frame: FrameType) -> bool:
    """Whether what `frame` is loading only serves to have an attribute fetched or assigned."""
    return _consumers(frame.f_code).get(_offset(frame)) in (*_ATTRIBUTES, "STORE_ATTR", "DELETE_ATTR")


def is_raising(frame: FrameType) -> bool:
    """Whether it is about to be raised."""
    return _consumers(frame.f_code).get(_offset(frame)) == "RAISE_VARARGS"


@lru_cache(maxsize=1024)
def _attributes(code: CodeType) -> dict[int, str]:
    """Their names, by the offsets of their loads."""
    return {step.offset: step.argval for step in _instructions(code) if step.opname in _ATTRIBUTES}


@lru_cache(maxsize=1024)
def _consumers(code: CodeType) -> dict[int, str]:
    """By the offset of each instruction, the next. `a.b += 1` copies `a` first."""
    steps = (step for step in _instructions(code) if step.opname not in ("EXTENDED_ARG", "COPY"))
    return {step.offset: after.opname for step, after in pairwise(steps)}


def is_for_attribute(frame: FrameType, name: str) -> bool:
    """Whether that attribute is about to be fetched from what `frame` is loading."""
    offset, code = _offset(frame), frame.f_code
    return name in code.co_names and any(s.offset == offset and t.argval == name for s, t in _steps(code))


def _offset(frame: FrameType) -> int:
    """Of the instruction that is running. Once Python 3.12 has specialised one, it may point into its cache."""
    offset, instructions = frame.f_lasti, frame.f_code.co_code
    while offset > 0 and instructions[offset] == _CACHE:
        offset -= 2
    return offset


@lru_cache(maxsize=1024)
def _callees(code: CodeType) -> dict[int, bool]:
    """The offsets of the loads of callees, and for each whether the result of the call is dropped."""
    # Opcodes for calls differ between versions, but source positions do not: of the expressions that start where a
    # load does, the next longer one is the call of it, if there is one.
    by_start: dict[tuple[int | None, int | None], list[tuple[tuple[int, int], dis.Instruction]]] = {}
    for instruction in _instructions(code):
        place = instruction.positions
        if place is not None and place.end_lineno is not None and place.end_col_offset is not None:
            end = place.end_lineno, place.end_col_offset
            by_start.setdefault((place.lineno, place.col_offset), []).append((end, instruction))
    dropped = {step.offset for step, after in _steps(code) if after.opname == "POP_TOP"}
    callees = {}
    for group in by_start.values():
        # The calls that `with` or a decorator makes bear the position of its expression, and come after it.
        firsts = {end: step for end, step in reversed(group) if step.opname in _CALLS + _ATTRIBUTES}
        calls = {end: step.offset in dropped for end, step in firsts.items() if step.opname in _CALLS}
        following = dict(pairwise(sorted({end for end, _ in group})))
        for end, step in group:
            if step.opname in _LOADS + _ATTRIBUTES and following.get(end) in calls:
                callees[step.offset] = calls[following[end]]
        # From Python 3.12, one instruction calls `super` and fetches from the result.
        if any(step.opname == "LOAD_SUPER_ATTR" for _, step in group):
            callees.update({step.offset: False for _, step in group if step.opname in _LOADS})
    # The same goes for a ufunc whose method is fetched.
    for step, after in _steps(code):
        if after.opname in _ATTRIBUTES and after.argval in UFUNC_METHODS:
            callees[step.offset] = False
    return callees


@lru_cache(maxsize=1024)
def compares_identity(code: CodeType) -> bool:
    """Whether `code` has an `is` other than with a constant."""
    return any(
        after.opname == "IS_OP" and load.opname != "LOAD_CONST" and load.argval not in vars(builtins)
        for part in with_nested(code)
        if _IS in part.co_code[::2]
        for load, after in _steps(part)
    )


@lru_cache(maxsize=1024)
def singletons_tested(code: CodeType) -> frozenset[type]:
    """The types of None and of the bools, as far as `code` asks whether something `is` one of those."""
    steps = [pair for part in with_nested(code) for pair in _steps(part)]
    found = {type(load.argval) for load, after in steps if after.opname == "IS_OP" and load.opname == "LOAD_CONST"}
    found.update([type(None) for _, step in steps if step.opname.endswith("_NONE")])
    return frozenset(found & {bool, type(None)})


def has_control_flow(code: CodeType) -> bool:
    return any(not _DECISIONS.isdisjoint(part.co_code[::2]) for part in with_nested(code))


def is_block(code: CodeType) -> bool:
    """Whether the rewriter has made it, of a part of the function whose frame is the next that is no block's."""
    return code.co_qualname.endswith(BLOCK_SUFFIX)


@lru_cache(maxsize=32)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Decoding is slow, and the questions about one function come together."""
    return list(dis.get_instructions(code))


def _steps(code: CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    """Each instruction with the next."""
    return pairwise(step for step in _instructions(code) if step.opname != "EXTENDED_ARG")


@lru_cache(maxsize=1024)
def deletes_globals(code: CodeType) -> bool:
    return any(dis.opmap["DELETE_GLOBAL"] in part.co_code[::2] for part in with_nested(code))


def is_guarded(frame: FrameType) -> bool:
    """Whether `frame` is inside a `try` or a `with`."""
    return any(start <= frame.f_lasti < end for start, end in _guarded(frame.f_code))


@lru_cache(maxsize=1024)
def _guarded(code: CodeType) -> list[tuple[int, int]]:
    return [(entry.start, entry.end) for entry in dis.Bytecode(code).exception_entries]  # type: ignore[attr-defined]


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)
