"""A derivative is never lost through a value that the function has put somewhere: it is right, or an error."""

import copy
import functools
import io
import json
import pickle
import statistics
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from scipy.linalg.blas import ddot
from scipy.sparse import bsr_array

import tensorbackend as tb
from agreement import assert_same

X = np.array([0.312, 0.7, 1.1])
LATEST, HISTORY, TOTALS, BUFFER, MATRIX = deque(maxlen=1), [], Counter(), np.zeros(3), bsr_array(np.eye(3))
RNG = np.random.default_rng(0)


@dataclass
class Box:
    item: object = None


BOX = Box()


def read_buffer():
    return BUFFER * 1


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def keep(y):
    LATEST.append(y)
    HISTORY[:] = []
    HISTORY.append(float(y[0]))
    BOX.item, BUFFER[:] = y, y
    RNG.random()


uncached = functools.lru_cache(0)(read_buffer)
RIGHT = {
    "sum of a deque": lambda y: sum(LATEST),
    "array of a deque": lambda y: np.array(LATEST),
    "mean of a deque": lambda y: np.mean(LATEST, axis=0),
    "deep copy of a new object": lambda y: copy.deepcopy(Box(y)).item,
    "deep copy of a captured object": lambda y: copy.deepcopy(BOX).item,
    "a callee that reaches none of them": lambda y: y * in_a_thread(lambda: X[0] / X[0]),
}
REFUSED = {
    "fmean": lambda y: statistics.fmean(HISTORY),
    "dumps": lambda y: pickle.loads(pickle.dumps(LATEST))[0],
    "read_buffer": lambda y: uncached(),
    "submit": lambda y: in_a_thread(read_buffer),
    "Counter.update": lambda y: TOTALS.update(a=float(y[0])) or TOTALS["a"],
    "toarray": lambda y: MATRIX.data.__setitem__((..., 0, 0), y) or MATRIX.toarray(),
    "getvalue": lambda y: print(y[0], file=(text := io.StringIO())) or float(text.getvalue()),
    "custom_vjp": lambda y: json.loads(f"{y[0]}"),
}


def gradient(use, jit):
    def loss(x):
        keep(y := x * x)
        return np.sum(use(y))

    return tb.jit(tb.grad(loss), strict=True) if jit else tb.grad(loss)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("case", RIGHT)
def test_it_is_right(case, jit):
    function = gradient(RIGHT[case], jit)
    for x in (X + 1, X):
        assert_same(function(x), 2 * x)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("callee", REFUSED)
def test_the_error_names_the_callee(callee, jit):
    with pytest.raises(tb.UnsupportedError, match="custom_vjp") as caught:
        gradient(REFUSED[callee], jit)(X)
    assert callee in str(caught.value)


@pytest.mark.parametrize("jit", [tb.jit, lambda function: function])
def test_an_error_holds_real_values(jit):
    def loss(x):
        error = ValueError(x * 2)
        error.total = np.sum(x)
        raise error

    with pytest.raises(ValueError) as caught:
        jit(tb.grad(loss))(X)
    assert type(caught.value.args[0]) is np.ndarray and type(caught.value.total) is np.float64
    assert_same((caught.value.args[0], caught.value.total), (X * 2, np.sum(X)))


def test_a_fortran_function_is_not_taken_for_one_of_pythons():
    with pytest.raises(tb.UnsupportedError, match=r"cannot differentiate through .*ddot"):
        tb.grad(lambda x: ddot(x, x) + x.sum())(np.ones(2))
