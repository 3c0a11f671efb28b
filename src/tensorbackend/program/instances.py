"""Users' dataclasses, which hold nested arguments as tuples and dicts do."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any

from tensorbackend.program.op import Op


def is_users_dataclass(kind: type) -> bool:
    """Those of ours count too that users put their arrays in. They say which of their fields are static."""
    is_users = not kind.__module__.startswith("tensorbackend.") or static_fields(kind)
    return dataclasses.is_dataclass(kind) and not issubclass(kind, Op) and bool(is_users)


def static_fields(kind: type) -> tuple[str, ...]:
    """They belong to the nesting, as the keys of a dict do, and are no leaves."""
    return getattr(kind, "_static_fields", ())


def attribute_names(instance: Any) -> tuple[str, ...]:
    """Of a real dataclass: its fields, and what else it has been given. What is only cached can be computed again."""
    kind = type(instance)
    fields = [field.name for field in dataclasses.fields(kind) if hasattr(instance, field.name)]
    others = [name for name in getattr(instance, "__dict__", ()) if not is_cached(kind, name)]
    return tuple(dict.fromkeys(fields + others))


def is_cached(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), cached_property)
