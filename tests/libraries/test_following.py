"""What a derivative meets in libraries' Python."""

import copy
import functools
import sys

import array_api_compat.numpy
import joblib
import numpy as np
import pandas as pd
import pytest

import tensorbackend as tb
from libraries import cases
from libraries.cases import real

UNITS = """
import numpy as np


class Length:
    def __new__(cls, value, scale):
        made = super().__new__(cls)
        made.value, made.scale = np.asarray(value), scale
        return made

    def __array__(self, dtype=None, copy=None):
        return self.value

    def __array_ufunc__(self, ufunc, method, *inputs):
        return Length(getattr(ufunc, method)(self.value), self.scale**2)

    def __array_function__(self, function, types, args, kwargs):
        return Length(function(self.value), self.scale)

    def frozen(self):
        self.__class__ = Metres
        return self


class Metres(Length):
    def __float__(self):
        return float(self.value * self.scale)
"""


@pytest.fixture
def units(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "their_units.py").write_text(UNITS)
    monkeypatch.syspath_prepend(folder)
    yield __import__("their_units")
    del sys.modules["their_units"]


@pytest.mark.parametrize("check", [cases.grad, cases.jit_of_grad])
def test_a_class_that_overrides_numpys_functions(units, check):
    check(lambda x: float(np.sum(np.square(units.Length(x, 0.3))).frozen()), real(4))


@pytest.mark.parametrize("check", [cases.jit, cases.grad, cases.jit_of_grad])
def test_an_arrays_namespace_is_all_of_numpy(check):
    check(lambda x: np.sum(x.__array_namespace__().pad(x, 1, mode="edge") ** 2), real(4))


@pytest.mark.parametrize("wrap", [tb.grad, lambda f: tb.jit(tb.grad(f))])
@pytest.mark.filterwarnings("ignore::tensorbackend.FallbackWarning")
def test_an_outside_call_that_runs_the_functions_generator(wrap):
    def loss(x):
        squares = x * x
        parts = joblib.Parallel()(joblib.delayed(np.multiply)(scale, k, out=scale) for k in (2, -3))
        return np.sum(squares * scale) * len(parts)

    scale, x = np.ones(4), real(4)
    gradient = wrap(loss)
    for factor in -6, 36:
        np.testing.assert_allclose(gradient(x), 4 * factor * x)
        assert scale.tolist() == [factor] * 4


def test_pandas_holds_a_differentiated_array():
    cases.grad(lambda x: pd.Series(x * x).sum(), real(4))


class Doubling:
    def __setattr__(self, name, value):
        object.__setattr__(self, name, value)

    value = property(lambda self: self._value, lambda self, x: setattr(self, "_value", 2 * x))


def through_a_property(x):
    holder = Doubling()
    holder.value = x
    holder.value = holder.value * x
    return np.sum(holder.value)


def by_another_name(x, store=object.__setattr__):
    store(holder := Doubling(), "value", x * x)
    return np.sum(holder.value)


def in_fortran_order(x):
    made = array_api_compat.numpy.zeros((2, len(x)), order="F")
    made[0] = x * x
    return np.sum(made.ravel("K")[::2])


IDIOMS = {
    "object.__setattr__ meets a property": through_a_property,
    "so does an alias of it": by_another_name,
    "wraps of a library's function": lambda x: functools.wraps(joblib.cpu_count)(lambda: np.sum(x * x))(),
    "a keyword that only NumPy has": in_fortran_order,
}


@pytest.mark.parametrize("check", [cases.jit, cases.grad])
@pytest.mark.parametrize("case", IDIOMS)
def test_an_idiom_of_libraries(case, check):
    check(IDIOMS[case], real(4))


def test_a_shallow_copy_shares_what_is_inside():
    def loss(x):
        copy.copy(settings)["seen"].append(1)
        return np.sum(x) * len(settings["seen"])

    settings = {"seen": []}
    assert [wrap(loss)(1.0) for wrap in (tb.grad, lambda f: tb.jit(tb.grad(f)))] == [1, 2]
    assert settings == {"seen": [1, 1]}


@pytest.mark.filterwarnings("ignore::tensorbackend.FallbackWarning")
def test_a_generator_outlives_a_call_that_takes_one_item():
    def f(x):
        counts = (n for n in range(5))
        joblib.cpu_count()
        x.view(np.int64)  # Python takes over here.
        return next(counts), next(counts, None), list(counts)

    assert tb.jit(f)(real(3)) == (0, 1, [2, 3, 4])
