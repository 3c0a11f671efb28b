"""The most direct NumPy calls for the commonest ops, for programs that are not compiled yet."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorbackend.ops.elementwise.base import Predicate, Ufunc
from tensorbackend.ops.elementwise.chain import ChainMultiply
from tensorbackend.ops.elementwise.powers import IntegerPower
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.reductions import Max, Min, Prod, Sum
from tensorbackend.ops.views import Reshape, Transpose
from tensorbackend.program.dtypes import DType
from tensorbackend.program.op import Op, name_of
from tensorbackend.runtime.backend import Shortcut
from tensorbackend_numpy.buffers import BufferPool

_REDUCING: dict[type[Op], np.ufunc] = {Sum: np.add, Prod: np.multiply, Max: np.maximum, Min: np.minimum}


class NumpyShortcuts:
    """Implements `Shortcuts`. The buffers that were kept for a function go when it does."""

    def __init__(self, buffers: BufferPool) -> None:
        self._buffers = buffers
        self.allocate: Callable[..., np.ndarray] = lambda shape, dtype, is_brief: np.empty(shape, dtype)
        weakref.finalize(self, buffers.clear).atexit = False

    def end_call(self) -> None:
        """Later calls use the pool. The first gains nothing from it, and takes the least memory without."""
        self.allocate = self._buffers.allocate

    def find(self, op: Op, dtypes: Sequence[DType]) -> Shortcut | None:
        match op:
            case Reshape():
                return Shortcut(np.ndarray.reshape, takes="shape")
            case Transpose():
                return Shortcut(np.ndarray.transpose, (op.axes,))
            case MatMul():
                return Shortcut(np.matmul, takes="out")
            case Max() | Min() if dtypes[0].kind == "b":
                return Shortcut(_reduce, (np.logical_or if type(op) is Max else np.logical_and, op.axes))
            case Sum() | Prod() | Max() | Min():
                return Shortcut(_reduce, (_REDUCING[type(op)], op.axes))
            case IntegerPower():
                return Shortcut(np.power, (np.asarray(op.n, dtypes[0]),), "out", is_elementwise=True)
            case ChainMultiply():
                return Shortcut(_chain_multiply, takes="out")
            case Ufunc() if isinstance(op, Predicate) or type(op).evaluate is Ufunc.evaluate:
                ufunc = vars(np).get(name_of(op))
                return Shortcut(ufunc, takes="out", is_elementwise=True) if isinstance(ufunc, np.ufunc) else None
        return None


def _reduce(x: np.ndarray, ufunc: np.ufunc, axes: tuple[int, ...]) -> np.ndarray:
    # NumPy picks the order of its loops by the operand alone only if it makes the result itself.
    return np.asarray(ufunc.reduce(x, axes, x.dtype))


def _chain_multiply(x: np.ndarray, y: np.ndarray, out: np.ndarray) -> Any:
    np.multiply(x, y, out=out)
    np.copyto(out, 0, where=(x == 0) | (y == 0))
    return out
