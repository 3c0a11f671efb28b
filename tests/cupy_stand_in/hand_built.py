"""Kernels written by hand, so that tests choose shapes of loop nests and strides that a planner seldom would."""

import numpy as np

from tensorbackend.kernels.form import Access, Kernel, Let, Load, Loop, Reduction, Store
from tensorbackend.kernels.launch import Launch, Window
from tensorbackend.kernels.scalars import Scalar, storage


class Draft:
    """One launch in the making. Arrays are the backend's, and axes are named by digits: `draft.load(x, "10")`."""

    def __init__(self, extents, rows):
        self.extents, self.rows = tuple(extents), tuple(map(int, rows))
        self.buffers, self.params = [], []
        self._accesses, self._windows, self._bodies, self._count = [], [], [[]], 0

    def let(self, dtype, op, operands=(), literal=0):
        self._bodies[-1].append(Let(number := self._value(), dtype, op, operands, literal))
        return number

    def index(self, axis):
        return Scalar(self, self.let("int64", "index", (), axis), "int64")

    def param(self, value):
        self.params.append(value)
        return Scalar(self, self.let("int64", "param", (), len(self.params) - 1), "int64")

    def load(self, array, axes, offset=None, mask=None):
        """A scalar, or a pair for a complex array. A NumPy array goes by value."""
        dtype, parts = storage(array.dtype)
        results = tuple(self._value() for _ in range(parts))
        self._bodies[-1].append(Load(results, self._access(array, axes), *_numbers(offset, mask)))
        scalars = tuple(Scalar(self, number, dtype) for number in results)
        return scalars if parts == 2 else scalars[0]

    def store(self, array, axes, value, offset=None, mask=None, combine=None):
        values = _numbers(*(value if isinstance(value, tuple) else (value,)))
        self._bodies[-1].append(Store(self._access(array, axes), values, *_numbers(offset, mask), combine))

    def loop(self, axes, body, combine=None):
        """Calls `body` for the loop's statements. With `combine`, gives the reduction of what that returns."""
        self._bodies.append([])
        value = body()
        reductions = (Reduction(self._value(), value.dtype, combine, value.number),) if combine else ()
        statements = tuple(self._bodies.pop())
        self._bodies[-1].append(Loop(tuple(map(int, axes)), statements, reductions))
        return Scalar(self, reductions[0].result, value.dtype) if combine else None

    @property
    def launch(self):
        kernel = Kernel(len(self.extents), self.rows, tuple(self._accesses), len(self.params), tuple(self._bodies[0]))
        return Launch(kernel, self.extents, tuple(self._windows), tuple(self.params))

    def run(self, engine):
        engine.prepare([self.launch], lambda: None)(*self.buffers)

    def _value(self):
        self._count += 1
        return self._count - 1

    def _access(self, array, axes):
        axes = tuple(map(int, axes))
        for number, (buffer, access) in enumerate(zip(self.buffers, self._accesses, strict=True)):
            if buffer is array and access.axes == axes:
                return number
        strides = array.strides[: len(axes)]
        unit = [axis for axis, stride in zip(axes, strides, strict=True) if stride == array.dtype.itemsize]
        by_value = isinstance(array, np.ndarray)
        self._accesses.append(Access(*storage(array.dtype), axes, unit[-1] if unit else None, by_value))
        self._windows.append(Window(len(self.buffers), 0, strides))
        self.buffers.append(array)
        return len(self._accesses) - 1


def _numbers(*scalars):
    return tuple(None if scalar is None else scalar.number for scalar in scalars)
