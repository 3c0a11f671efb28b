"""Plain dicts as bounded caches, for look-ups that are too frequent or have too many arguments for `lru_cache`."""

from __future__ import annotations

from typing import TypeVar

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


def keep(cache: dict[_Key, _Item], key: _Key, item: _Item, most: int) -> _Item:
    """Put `item` in `cache`, and give it back. A full cache is emptied first, so that a hit needs no bookkeeping."""
    if len(cache) >= most:
        cache.clear()
    cache[key] = item
    return item
