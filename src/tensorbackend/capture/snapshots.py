"""Undoes what traced code did to objects that have no shadow. Such a change cannot be replayed, so `jit` falls back."""

from __future__ import annotations

import array
import operator
import pickle
import random
from collections import deque
from collections.abc import Callable
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.capture.watch import MISSING
from tensorbackend.runtime.context import to_host


class Snapshot(NamedTuple):
    label: str
    undo: Callable[[], bool]
    """Puts the object back as it was, and says whether there was anything to put back."""


def of_contents(label: str, obj: Any) -> Snapshot:
    """Of a mutable container, one level deep."""
    before = list(obj.items()) if isinstance(obj, dict) else list(obj)
    flat = _flat(obj)
    same = operator.eq if isinstance(obj, bytearray | array.array) else operator.is_

    def undo() -> bool:
        now = _flat(obj)
        if len(now) == len(flat) and all(map(same, now, flat)):
            return False
        if isinstance(obj, dict | set | deque):
            obj.clear()
        else:
            del obj[:]
        if isinstance(obj, dict):
            for key, value in before:
                obj[key] = value
        else:
            (obj.update if isinstance(obj, set) else obj.extend)(before)
        return True

    return Snapshot(label, undo)


def _flat(obj: Any) -> list[Any]:
    return [part for pair in obj.items() for part in pair] if isinstance(obj, dict) else list(obj)


def of_attributes(label: str, obj: Any, *, may_gain_private: bool = False) -> Snapshot:
    """Python and libraries keep caches in attributes that they add on first use, which is no change."""
    before = dict(vars(obj))
    harmless = "_" if may_gain_private else "__"

    def undo() -> bool:
        now = vars(obj)
        added = [name for name in now if name not in before and not name.startswith(harmless)]
        changed = [name for name in before if name not in now or now[name] is not before[name]]
        is_class = isinstance(obj, type)
        for name in added:
            (type.__delattr__ if is_class else operator.delitem)(obj if is_class else now, name)
        for name in changed:
            (type.__setattr__ if is_class else operator.setitem)(obj if is_class else now, name, before[name])
        return bool(added or changed)

    return Snapshot(label, undo)


def of_item(label: str, mapping: dict[str, Any], *, key: str) -> Snapshot:
    before = dict.get(mapping, key, MISSING)

    def undo() -> bool:
        if dict.get(mapping, key, MISSING) is before:
            return False
        if before is MISSING:
            del mapping[key]
        else:
            mapping[key] = before
        return True

    return Snapshot(label, undo)


def of_cell(label: str, cell: CellType) -> Snapshot:
    before = cell.cell_contents

    def undo() -> bool:
        if changed := cell == CellType() or cell.cell_contents is not before:
            cell.cell_contents = before
        return changed

    return Snapshot(label, undo)


def of_array(label: str, obj: Any) -> Snapshot:
    before = obj.copy()

    def undo() -> bool:
        if to_host(obj).tobytes() == to_host(before).tobytes():
            return False
        obj[...] = before
        return True

    return Snapshot(label, undo)


def of_generator(label: str, obj: np.random.Generator | np.random.RandomState | random.Random) -> Snapshot:
    read: Callable[[], Any]
    write: Callable[[Any], None]
    if isinstance(obj, np.random.Generator):
        bits = obj.bit_generator
        read, write = lambda: bits.state, lambda state: setattr(bits, "state", state)
    elif isinstance(obj, np.random.RandomState):
        read, write = lambda: obj.get_state(legacy=False), obj.set_state
    else:
        read, write = obj.getstate, obj.setstate
    before: Any = read()

    def undo() -> bool:
        if changed := pickle.dumps(read()) != pickle.dumps(before):
            write(before)
        return changed

    return Snapshot(label, undo)
