"""Guards and errors: what NumPy refuses must raise NumPy's exception, and leave the program fit for use."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

import tensorbackend as tb
from tensorbackend import Spec
from tensorbackend_conformance import rules
from tensorbackend_conformance.case import MODES, download, unraised


class Misuse(NamedTuple):
    """Traced with `specs`, `function` raises `error` on `bad` arguments, and gives NumPy's answer on `good` ones."""

    function: Callable[..., Any]
    specs: list[Spec]
    good: list[Any]
    bad: list[Any]
    error: type[Exception]


def _written(x: Any, places: Any) -> Any:
    x = x.copy()
    x[places] = 7
    return x


def _ramp(*shape: int) -> np.ndarray:
    return np.arange(np.prod(shape), dtype=np.float64).reshape(shape)


N, M, PAIRS = Spec("float64", ["n"]), Spec("float64", ["m"]), Spec("float64", ["2 * n"])
MATRIX, OTHER, PLACES = Spec("float64", ["n", "m"]), Spec("float64", ["k", "l"]), Spec("int64", ["k"])

GUARDS = {
    "one name one length": Misuse(np.add, [N, N], [_ramp(3), _ramp(3)], [_ramp(3), _ramp(4)], tb.ShapeError),
    "two names that must agree": Misuse(np.add, [N, M], [_ramp(3), _ramp(3)], [_ramp(3), _ramp(4)], tb.ShapeError),
    "a fixed length": Misuse(np.negative, [Spec("float64", [3])], [_ramp(3)], [_ramp(4)], tb.ShapeError),
    "an even length": Misuse(np.negative, [PAIRS], [_ramp(4)], [_ramp(5)], tb.ShapeError),
    "the rank": Misuse(np.negative, [N], [_ramp(3)], [_ramp(3, 1)], tb.ShapeError),
    "the dtype": Misuse(np.negative, [N], [_ramp(3)], [np.arange(3)], TypeError),
    "inner dimensions": Misuse(
        np.matmul, [MATRIX, OTHER], [_ramp(2, 3), _ramp(3, 4)], [_ramp(2, 3), _ramp(4, 3)], tb.ShapeError
    ),
    "reshape": Misuse(lambda x: x.reshape(-1, 3), [N], [_ramp(6)], [_ramp(7)], tb.ShapeError),
    "maximum of nothing": Misuse(np.max, [N], [_ramp(1)], [_ramp(0)], tb.ShapeError),
    "a length that comes from data": Misuse(
        lambda x, y: x[x > 1] + y, [N, M], [_ramp(5), _ramp(3)], [_ramp(6), _ramp(3)], tb.ShapeError
    ),
}

ERRORS = {
    "a constant index": Misuse(lambda x: x[4], [N], [_ramp(5)], [_ramp(4)], IndexError),
    "reading past the end": Misuse(lambda x, i: x[i], [N, PLACES], [_ramp(4), [-4, 3]], [_ramp(4), [0, 4]], IndexError),
    "reading far before the start": Misuse(
        lambda x, i: x[i], [N, PLACES], [_ramp(4), [-1]], [_ramp(4), [-(2**62)]], IndexError
    ),
    "reading from nothing": Misuse(lambda x, i: x[i], [N, PLACES], [_ramp(1), [0]], [_ramp(0), [0]], IndexError),
    "writing past the end": Misuse(_written, [N, PLACES], [_ramp(4), [-4, 3]], [_ramp(4), [1, 2**40]], IndexError),
    "a negative integer power": Misuse(np.power, [PLACES, PLACES], [[2, 3], [3, 0]], [[2, 3], [3, -1]], ValueError),
    "a singular matrix": Misuse(np.linalg.inv, [MATRIX], [np.diag([2.0, 4.0])], [np.ones((2, 2))], LinAlgError),
    "an indefinite matrix": Misuse(np.linalg.cholesky, [MATRIX], [4 * np.eye(2)], [-np.eye(2)], LinAlgError),
    "singular values of a NaN": Misuse(
        np.linalg.svdvals, [MATRIX], [np.eye(2)], [np.full((2, 2), np.nan)], LinAlgError
    ),
}


def check_misuse(misuse: Misuse, context: tb.Context) -> Iterator[str]:
    program = tb.trace(misuse.function, *misuse.specs)
    good, bad = ([np.asarray(x) for x in arguments] for arguments in (misuse.good, misuse.bad))
    for mode in MODES:
        faults = list(unraised(misuse.error, partial(mode, program, *bad, backend=context)))
        result = download(context, mode(program, *good, backend=context))
        faults += filter(None, [rules.fault(result, np.asarray(misuse.function(*good)), rules.near(4))])
        yield from (f"{mode.__name__}: {problem}" for problem in faults)
