"""Launches written by hand, so that tests choose loop nests and strides that a planner seldom would."""

from contextlib import contextmanager

import numpy as np

from tensorbackend.kernels.form import Access, Kernel, Let, Load, Loop, Reduction, Store
from tensorbackend.kernels.launch import Launch, Window
from tensorbackend.kernels.scalars import Complex, Scalar, constant, storage


class Sketch:
    """Each axis has a letter: `Sketch("i", i=3, j=5).load(x, "ji")`."""

    def __init__(self, rows, **extents):
        self.axes = {letter: axis for axis, letter in enumerate(extents)}
        self.extents = tuple(extents.values())
        self.rows = self._axes(rows)
        self.arrays, self.accesses, self.windows, self.params = [], [], [], []
        self.bodies, self.reductions = [[]], []
        self.known, self.count = {}, 0
        self.is_on_device = False

    @classmethod
    def on_device(cls, extents, rows):
        """Its axes go by their numbers, as in "10" or `range(2)`. A NumPy array is passed by value."""
        sketch = cls(rows, **{str(axis): extent for axis, extent in enumerate(extents)})
        sketch.is_on_device = True
        return sketch

    def _axes(self, letters):
        return tuple(self.axes[str(letter)] for letter in letters)

    def _new(self, dtype):
        self.count += 1
        return Scalar(self, self.count - 1, dtype)

    def let(self, dtype, op, operands=(), literal=0):
        number = self._new(dtype).number
        self.bodies[-1].append(Let(number, dtype, op, operands, literal))
        return number

    def constant(self, value, dtype):
        return constant(self, value, dtype)

    def index(self, letter):
        return Scalar(self, self.let("int64", "index", (), *self._axes([letter])), "int64")

    def param(self, value):
        self.params.append(value)
        return Scalar(self, self.let("int64", "param", (), len(self.params) - 1), "int64")

    def _access(self, array, letters):
        """The letters name the array's last axes."""
        if (id(array), letters) in self.known:
            return self.known[id(array), letters]
        self.known[id(array), letters] = len(self.accesses)
        axes, strides = self._axes(letters), array.strides[array.ndim - len(letters) :]
        unit = [axis for axis, stride in zip(axes, strides, strict=True) if stride == array.itemsize]
        by_value = self.is_on_device and isinstance(array, np.ndarray)
        self.accesses.append(Access(*storage(array.dtype), axes, unit[-1] if unit else None, by_value))
        self.windows.append(Window(len(self.arrays), 0, strides))
        self.arrays.append(array)
        return len(self.accesses) - 1

    def load(self, array, letters, offset=None, mask=None):
        dtype, count = storage(array.dtype)
        parts = [self._new(dtype) for _ in range(count)]
        self.bodies[-1].append(Load(_numbers(*parts), self._access(array, letters), *_numbers(offset, mask)))
        return Complex(*parts) if count == 2 else parts[0]

    def store(self, array, letters, value, offset=None, mask=None, combine=None):
        parts = value if isinstance(value, Complex) else (value,)
        self.bodies[-1].append(Store(self._access(array, letters), _numbers(*parts), *_numbers(offset, mask), combine))

    @contextmanager
    def loop(self, letters):
        self.bodies.append([])
        self.reductions.append([])
        yield
        body = tuple(self.bodies.pop())
        self.bodies[-1].append(Loop(self._axes(letters), body, tuple(self.reductions.pop())))

    def reduce(self, combine, value):
        """The result, for use after the enclosing loop."""
        result = self._new(value.dtype)
        self.reductions[-1].append(Reduction(result.number, value.dtype, combine, value.number))
        return result

    def over(self, letters, body, combine=None):
        """A loop that calls `body` for its statements. With `combine`, gives the reduction of what that returns."""
        with self.loop(letters):
            value = body()
            return self.reduce(combine, value) if combine else None

    def launch(self):
        kernel = Kernel(len(self.extents), self.rows, tuple(self.accesses), len(self.params), tuple(self.bodies[0]))
        return Launch(kernel, self.extents, tuple(self.windows), tuple(self.params))

    def run(self, engine):
        engine.prepare([self.launch()], lambda: None)(*self.arrays)


def _numbers(*scalars):
    return tuple(None if scalar is None else scalar.number for scalar in scalars)
