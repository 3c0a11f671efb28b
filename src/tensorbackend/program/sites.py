"""The line of the user's code that is being traced."""

from __future__ import annotations

import linecache
import sys
from functools import lru_cache
from types import FrameType, TracebackType
from typing import Any, NamedTuple

_OURS: dict[int, dict[str, Any]] = {}
"""By their ids, the globals of our modules that have been seen on the stack. Every op asks about a dozen."""


class Site(NamedTuple):
    filename: str
    line: int

    def __str__(self) -> str:
        source = linecache.getline(self.filename, self.line).strip()
        return f"{self.filename}:{self.line}" + (f": {source}" if source else "")


def user_frame() -> FrameType | None:
    """The innermost on the stack that is not ours or a library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (id(frame.f_globals) in _OURS or not _is_users(frame)):
        frame = frame.f_back
    return frame


def user_site() -> Site | None:
    frame = user_frame()
    return None if frame is None else tuple.__new__(Site, (frame.f_code.co_filename, frame.f_lineno))


def site_of(error: BaseException) -> Site | None:
    """The innermost such line that `error` passed through."""
    site = None
    entry: TracebackType | None = error.__traceback__
    while entry is not None:
        if _is_users(entry.tb_frame):
            site = Site(entry.tb_frame.f_code.co_filename, entry.tb_lineno)
        entry = entry.tb_next
    return site


def _is_users(frame: FrameType) -> bool:
    # The globals of a function that is followed say whose it is, wherever it is installed.
    scope: Any = frame.f_globals
    if type(scope) is not dict and hasattr(scope, "is_users"):
        return bool(scope.is_users)
    module = scope.get("__name__") or ""
    if module.startswith("tensorbackend.") and module in sys.modules and vars(sys.modules[module]) is scope:
        _OURS[id(scope)] = scope
    return not _is_library(module, frame.f_code.co_filename)


@lru_cache(maxsize=4096)
def _is_library(module: str, filename: str) -> bool:
    package = module.partition(".")[0]
    is_standard = package in sys.stdlib_module_names and filename.startswith((sys.base_prefix, "<frozen"))
    return package == "tensorbackend" or is_standard or "site-packages" in filename or "dist-packages" in filename
