"""Loads and stores of one element in each lane. None touches memory for a lane that is masked or past the end."""

from __future__ import annotations

from typing import NamedTuple

from tensorbackend.kernels.form import BYTES, Access
from tensorbackend_numpy.codegen.arithmetic import TYPES
from tensorbackend_numpy.codegen.widths import MOST_LANES
from tensorbackend_numpy.native.ir import BITS, Function, Value, Variable

CACHE_LINE = 64


class Lanes(NamedTuple):
    """The points that run side by side."""

    axis: int
    width: int
    live: Value | None = None
    """In the last vectors along the axis, which lanes are points."""
    all_live: Value | None = None
    even: frozenset[int] = frozenset()
    """The comparisons of the position that come out alike in all lanes."""


class Addresses(NamedTuple):
    """Where each lane's element is."""

    base: Value
    adjacent: bool = False
    """The lanes' elements follow one another from `base`."""
    offsets: list[Value] | None = None
    """Bytes from `base` for each lane. Lanes past the end repeat the last point's."""
    indices: Value | None = None
    """A vector of further bytes, which may be wild in lanes that are masked or past the end."""


def load(access: Access, place: Addresses, lanes: Lanes | None, mask: Value | None) -> list[Value]:
    """One value for each part of the element."""
    scalar = "i8" if access.dtype == "bool" else TYPES[access.dtype]
    starts = range(0, access.itemsize, BYTES[access.dtype])
    if lanes is None or _is_uniform(place, mask):
        address = place.base if mask is None else mask.select(place.base, _zeros(place.base.code))
        parts = [(address + start).load(scalar) for start in starts]
    elif place.adjacent and place.indices is None:
        address = place.base
        if mask is not None and not mask.lanes:
            address, mask = mask.select(address, _zeros(address.code)), None
        whole = _load_adjacent(address, scalar, lanes.width * access.parts, _element_mask(access, lanes, mask))
        parts = [whole.shuffle(range(part, whole.lanes, access.parts)) for part in range(access.parts)]
    else:
        addresses = _addresses(access, place, lanes, mask, _zeros(place.base.code))
        parts = [place.base.code.vector([(address + start).load(scalar) for address in addresses]) for start in starts]
    return [part.ne(0) for part in parts] if access.dtype == "bool" else parts


def load_window(access: Access, place: Addresses, lanes: Lanes | None, mask: Value | None) -> list[Value]:
    """As `load`, for a mask that is seldom false. Out of the cache, masked loads can take five times as long."""
    if lanes is None or lanes.live is not None or mask is None or not mask.lanes or place.indices is not None:
        return load(access, place, lanes, mask)
    code = place.base.code
    is_whole = code.call(f"llvm.vector.reduce.and.{mask.mangled}", mask, returns="i1")
    parts = [Variable(Value(code, TYPES[access.dtype], lanes.width, "poison")) for _ in range(access.parts)]
    for condition, needed in ((is_whole, None), (~is_whole, mask)):
        with code.when(condition):
            for part, value in zip(parts, load(access, place, lanes, needed), strict=True):
                part.set(value)
    return [part.get() for part in parts]


def store(
    access: Access, place: Addresses, lanes: Lanes | None, mask: Value | None, parts: list[Value], streams: Value | None
) -> None:
    """`streams` says at run time whether whole vectors should bypass the cache."""
    code = place.base.code
    if access.dtype == "bool":
        parts = [part.convert("zext", "i8") for part in parts]
    if mask is not None and not mask.lanes:
        with code.when(mask):
            _store(access, place, lanes, None, parts, None)
    else:
        _store(access, place, lanes, mask, parts, streams)


def _store(
    access: Access, place: Addresses, lanes: Lanes | None, mask: Value | None, parts: list[Value], streams: Value | None
) -> None:
    if lanes is not None and place.adjacent and place.indices is None:
        whole = parts[0].spread(lanes.width)
        if access.parts == 2:
            order = [lane + part * lanes.width for lane in range(lanes.width) for part in range(2)]
            whole = whole.shuffle(order, parts[1].spread(lanes.width))
        done = place.base.code.name()
        if mask is None and lanes.all_live is not None:
            # On some processors a masked store costs as much as ten plain ones.
            with place.base.code.when(lanes.all_live):
                place.base.store(whole)
                place.base.code.jump(done)
        active = _element_mask(access, lanes, mask)
        if mask is not None and active is not None:
            _store_chosen(place.base, whole, active)
        else:
            _store_adjacent(place.base, whole, active, streams)
        place.base.code.place(done)
        return
    if lanes is None or _is_uniform(place, mask):
        addresses = [place.base]
    else:
        addresses = _addresses(access, place, lanes, mask, place.base.code.reserve("[2 x i64]"))
    # Backwards, so that the last point overwrites the lanes past the end, which share its address.
    for lane in reversed(range(len(addresses))):
        for index, part in enumerate(parts):
            (addresses[lane] + index * BYTES[access.dtype]).store(part.lane(lane))


def prefetch(access: Access, address: Value, width: int) -> None:
    for start in range(0, width * access.itemsize, CACHE_LINE):
        address.code.prefetch(address + start)


def _is_uniform(place: Addresses, mask: Value | None) -> bool:
    return not place.adjacent and place.offsets is None and place.indices is None and (mask is None or not mask.lanes)


def _zeros(code: Function) -> Value:
    code.module.definitions["zeros"] = f"@zeros = private constant [{2 * MOST_LANES} x i64] zeroinitializer"
    return code.constant("@zeros", "ptr")


def _lane_mask(lanes: Lanes, mask: Value | None) -> Value | None:
    if mask is None:
        return lanes.live
    return mask.spread(lanes.width) if lanes.live is None else lanes.live & mask


def _element_mask(access: Access, lanes: Lanes, mask: Value | None) -> Value | None:
    active = _lane_mask(lanes, mask)
    return None if active is None else active.shuffle(i // access.parts for i in range(lanes.width * access.parts))


def _addresses(access: Access, place: Addresses, lanes: Lanes, mask: Value | None, dummy: Value) -> list[Value]:
    """An address for each lane. Lanes that must not touch the operand get `dummy`, which needs no branch."""
    code = place.base.code
    if place.offsets is not None and place.indices is None and mask is None:
        return [place.base + offset for offset in place.offsets]
    addresses = place.base
    if place.adjacent:
        addresses += code.iota(lanes.width) * access.itemsize
    if place.offsets is not None:
        addresses += code.vector(place.offsets)
    if place.indices is not None:
        addresses += place.indices
    active = _lane_mask(lanes, mask)
    if active is not None:
        addresses = active.select(addresses, dummy)
    return [addresses.lane(lane) for lane in range(lanes.width)]


def _load_adjacent(address: Value, scalar: str, count: int, mask: Value | None) -> Value:
    if mask is None:
        return address.load(scalar, count)
    zeros = Value(address.code, scalar, count, "zeroinitializer")
    return address.code.call(f"llvm.masked.load.{zeros.mangled}.p0", address, mask, zeros, returns=scalar, lanes=count)


def _store_chosen(address: Value, vector: Value, mask: Value) -> None:
    """For a mask that is data. Those are often true or false for long stretches, and else cannot be foreseen."""
    code, done, size = address.code, address.code.name(), BITS[vector.scalar] // 8
    code.jump_if(~code.call(f"llvm.vector.reduce.or.{mask.mangled}", mask, returns="i1"), done)
    with code.when(code.call(f"llvm.vector.reduce.and.{mask.mangled}", mask, returns="i1")):
        address.store(vector)
        code.jump(done)
    if size >= 4:
        _store_adjacent(address, vector, mask, None)
    else:
        # Few processors can mask such small elements, and LLVM would branch on each. Walk the bits that are set.
        (elements := code.reserve(vector.type)).store(vector)
        bits = code.let(f"i{mask.lanes}", 0, f"bitcast {mask} to i{mask.lanes}")
        left = Variable(bits if mask.lanes == 64 else bits.convert("zext", "i64"))
        with code.forever() as end:
            offset = code.call("llvm.cttz.i64", left.get(), code.constant("true", "i1"), returns="i64") * size
            (address + offset).store((elements + offset).load(vector.scalar))
            left.set(left.get() & (left.get() - 1))
            code.jump_if(left.get().eq(0), end)
    code.place(done)


def _store_adjacent(address: Value, vector: Value, mask: Value | None, streams: Value | None) -> None:
    code = address.code
    if mask is not None:
        code.call(f"llvm.masked.store.{vector.mangled}.p0", vector, address, mask)
        return
    done = code.name()
    if streams is not None and vector.lanes * BITS[vector.scalar] >= 128:
        with code.when(streams), code.when((address.convert("ptrtoint", "i64") & 15).eq(0)):
            code.do(f"store {vector}, {address}, align 16, !nontemporal !{{i32 1}}")
            code.jump(done)
    address.store(vector)
    code.place(done)
