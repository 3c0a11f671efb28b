"""Holds off Python's collector of cycles while our modules load, and while a function is traced or compiled.

Nearly all that is made then lives on, so collecting finds nothing. Yet making so much soon sets off a pass over every
object in the process, which can take longer than the work itself.
"""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing: set[int] = set()
"""The threads that turned the collector off, and will turn it on again."""


@contextmanager
def collector_paused() -> Iterator[None]:
    """Does nothing if it is off already, so threads that overlap cannot keep it off for long."""
    if not gc.isenabled():
        yield
        return
    thread = threading.get_ident()
    try:
        _pausing.add(thread)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing.discard(thread)


@contextmanager
def loading_modules() -> Iterator[None]:
    """As `collector_paused`, and what was made counts as old at once, which saves two passes over it.

    So does all else that is young. That puts off collecting it, which is why this is for what happens once.
    """
    with collector_paused():
        yield
        if gc.get_freeze_count() == 0:
            gc.freeze()
            gc.unfreeze()


def _resume_in_child() -> None:
    if _pausing:
        _pausing.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
