"""The ways in which users reach a backend: `jit` and `grad` on its own arrays, and the eager namespace."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tensorbackend as tb
from tensorbackend import array_api as xp
from tensorbackend_conformance import rules
from tensorbackend_conformance.case import download
from tensorbackend_conformance.layouts import contiguous

X = np.arange(15.0).reshape(3, 5) - 4


def _centred(x: Any) -> Any:
    x[1:, ::2] -= 1
    return x - x.__array_namespace__().max(x, axis=0)


def jit_writes_to_its_argument(context: tb.Context) -> list[tuple[Any, np.ndarray]]:
    ours, numpys = contiguous(context, X), X.copy()
    return [(tb.jit(_centred, strict=True)(ours), _centred(numpys)), (ours, numpys)]


def jit_moves_arguments(context: tb.Context) -> list[tuple[Any, np.ndarray]]:
    return [(tb.jit(lambda x, y: x * y + X, backend=context._backend, strict=True)(X, 0.5), X * 0.5 + X)]


def grad(context: tb.Context) -> list[tuple[Any, np.ndarray]]:
    slope = tb.grad(lambda x: np.sum(x * x))
    return [(function(contiguous(context, X)), 2 * X) for function in (slope, tb.jit(slope, strict=True))]


def eager_namespace(context: tb.Context) -> list[tuple[Any, np.ndarray]]:
    ours = xp.reshape(xp.arange(15.0), (3, 5)) - 4
    return [(_centred(ours)._concrete(), _centred(X.copy()))]


CALLS = (jit_writes_to_its_argument, jit_moves_arguments, grad, eager_namespace)


def check_call(call: Callable[[tb.Context], list[tuple[Any, np.ndarray]]], context: tb.Context) -> Iterator[str]:
    """`call` gives pairs: an array, which must be the backend's own, and NumPy's answer."""
    for array, wanted in call(context):
        if problem := rules.fault(download(context, array), wanted, rules.exact):
            yield problem
