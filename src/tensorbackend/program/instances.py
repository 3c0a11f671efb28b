"""Users' dataclasses, which hold nested arguments as tuples and dicts do."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any

from tensorbackend.program.op import Op


def is_users_dataclass(kind: type) -> bool:
    return (
        dataclasses.is_dataclass(kind) and not issubclass(kind, Op) and not kind.__module__.startswith("tensorbackend.")
    )


def attribute_names(instance: Any) -> tuple[str, ...]:
    """Of a real dataclass: its fields, and what else it has been given. What is only cached can be computed again."""
    kind = type(instance)
    fields = [field.name for field in dataclasses.fields(kind) if hasattr(instance, field.name)]
    others = [name for name in getattr(instance, "__dict__", ()) if not is_cached(kind, name)]
    return tuple(dict.fromkeys(fields + others))


def is_cached(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), cached_property)
