"""Changes that traced code made to shadows, which the real objects have yet to get."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from tensorbackend.capture.watch import MISSING


class Assignment(NamedTuple):
    """`target.key = value`, `target[key] = value`, or new contents for a whole list or dict. MISSING deletes."""

    kind: Literal["attribute", "item", "contents"]
    name: str
    """What the watch's code calls the target."""
    target: Any
    key: Any
    value: Any


def assign(kind: str, target: Any, key: Any, value: Any) -> None:
    if kind == "item":
        target[key] = value
    elif kind == "attribute":
        if value is MISSING:
            delattr(target, key)
        else:
            setattr(target, key, value)
    elif isinstance(target, list):
        target[:] = value
    else:
        target.clear()
        target.update(value)
