"""What libraries make of the user's functions, and what they make of traced arrays, stays traced."""

import contextlib
import dataclasses
import functools
import heapq
import inspect
import subprocess
import sys
from typing import Protocol, runtime_checkable

import numpy as np
import pytest
import scipy.linalg

import tensorbackend as tb
from agreement import assert_same, real

GAIN = [2.0]


@np.errstate(divide="ignore")
def quiet(x):
    return x * GAIN[0]


@functools.singledispatch
def dispatched(x):
    return x * GAIN[0]


class Layer:
    @np.errstate(all="ignore")
    def apply(self, x):
        return x * GAIN[0]


def made_bare(x):
    layer = object.__new__(Layer)
    layer.x = x
    return layer.apply(layer.x)


@contextlib.contextmanager
def scaled(x):
    yield x * GAIN[0]


def entered(x):
    with scaled(x) as y:
        return y


@runtime_checkable
class Shaped(Protocol):
    shape: tuple


def checked(x):
    return x * GAIN[0] if isinstance(x, Shaped) else x


@dataclasses.dataclass
class Pair:
    first: object
    rest: object


def unpacked(x):
    return dataclasses.asdict(Pair(1, [Pair(x, 2)]))["rest"][0]["first"] * GAIN[0]


def smallest(x):
    heap = []
    heapq.heappush(heap, (2, x))
    heapq.heappush(heap, (1, x * GAIN[0]))
    return heapq.heappop(heap)[1]


def looked_at(x):
    return x if inspect.isfunction(x) else x * GAIN[0]


@pytest.mark.parametrize(
    "function", [quiet, unpacked, checked, made_bare, Layer().apply, dispatched, entered, smallest, looked_at]
)
def test_it_is_followed_and_what_it_reads_is_watched(function):
    def loss(x):
        return np.sum(function(function(x)))

    x, strict, gradient = real(3), tb.jit(function, strict=True), tb.jit(tb.grad(loss), strict=True)
    for GAIN[0] in (2.0, 3.0):
        assert_same(strict(x), x * GAIN[0])
        assert_same(gradient(x), np.full(3, GAIN[0] ** 2))
        assert_same(tb.grad(loss)(x), np.full(3, GAIN[0] ** 2))
    assert_same(tb.interpret(tb.trace(function, x), x + 1), (x + 1) * 3)


def test_a_random_function_in_a_trusted_module_is_not_frozen():
    sketch = tb.jit(lambda x: x + scipy.linalg.clarkson_woodruff_transform(np.eye(40), 2), strict=True)
    assert not np.array_equal(sketch(np.zeros(40)), sketch(np.zeros(40)))


SCIPY = """
import os
os.environ["SCIPY_ARRAY_API"] = "1"
import numpy as np, tensorbackend as tb
from scipy.cluster.vq import whiten
from scipy.integrate import trapezoid

def f(x):
    return trapezoid(whiten(x))

x = np.arange(12.0).reshape(4, 3) ** 2
np.testing.assert_allclose(tb.jit(f, strict=True)(x), f(x))
np.testing.assert_allclose(tb.interpret(tb.trace(trapezoid, x), x + 1), trapezoid(x + 1))
"""


@pytest.mark.skipif(np.lib.NumpyVersion(scipy.__version__) < "1.16.0", reason="it converts to NumPy's arrays")
def test_scipy_is_traced_through_the_array_api():
    subprocess.run([sys.executable, "-c", SCIPY], check=True)
