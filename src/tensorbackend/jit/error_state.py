"""Notices when NumPy has been asked to raise on floating-point errors, which kernels cannot do."""

from __future__ import annotations

import contextvars
from functools import cache
from typing import Any

import numpy as np

from tensorbackend.jit.flight import Plainly
from tensorbackend.program.source import Source

ASKED = Plainly(reason="np.errstate or np.seterr asks for floating-point errors, which only plain NumPy gives")
_harmless: list[Any] = [None]
"""The latest state that was seen to ask for none."""


@cache
def _state() -> contextvars.ContextVar[Any]:
    """NumPy keeps the modes in a context variable. Reading that takes a twentieth of the time of `np.geterr`."""

    def find() -> contextvars.ContextVar[Any]:
        with np.errstate():
            return next(iter(contextvars.copy_context()))

    return contextvars.Context().run(find)


def asks_for_errors() -> bool:
    asks = not {"ignore", "warn"}.issuperset(np.geterr().values())
    if not asks:
        _harmless[0] = _state().get(None)
    return asks


def lines(source: Source) -> list[str]:
    is_new = f"{source.name(_state().get)}(None) is not {source.name(_harmless)}[0]"
    return [f"if {is_new} and {source.name(asks_for_errors)}(): return {source.name(ASKED)}"]
