"""What a jitted function calls in place of its latest segment, when it has none or runs as plain Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbackend.frontend.watch import Miss
from tensorbackend.jit.runs import NOT_YET
from tensorbackend.jit.segment import Settings

FIRST = Miss("the first call", progress=-1)


class Nothing:
    """Stands for the latest segment while there is none."""

    def call(self, *_: Any) -> Miss:
        return FIRST


class Resting:
    """Stands for the latest segment while the function runs as it is. A far larger argument ends that early."""

    def __init__(self, calls: int, settings: Settings, wake: Callable[[], None]) -> None:
        self._calls, self._wake = calls, wake
        self._size: int | None = None
        self._budget, self._report = settings.budget, settings.report
        self._is_fallback = settings.budget.has_given_up

    def call(self, args: tuple[Any, ...], *_: Any) -> Any:
        self._calls -= 1
        if self._size is None:
            self._size = 4 * _largest(args)
        if self._calls < 0 or _largest(args) > self._size:
            self._wake()
            return FIRST
        self._budget.ran_plainly()
        if self._is_fallback:
            self._report.fell_back()
        return NOT_YET


def _largest(args: tuple[Any, ...]) -> int:
    largest = 0
    for x in args:
        if type(x) is np.ndarray and x.size > largest:
            largest = x.size
    return largest
