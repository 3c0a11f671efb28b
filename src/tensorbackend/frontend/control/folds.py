"""Python's own functions over a traced sequence. They are followed as the user's code is, so their loops compile."""

from __future__ import annotations

from typing import Any


def total(items: Any, /, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def least(items: Any, /) -> Any:
    best = items[0] if len(items) else min(())
    for item in items:
        best = item if item < best else best
    return best


def greatest(items: Any, /) -> Any:
    best = items[0] if len(items) else max(())
    for item in items:
        best = item if item > best else best
    return best


def any_of(items: Any, /) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all_of(items: Any, /) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


FOLDS = {sum: total, min: least, max: greatest, any: any_of, all: all_of}
