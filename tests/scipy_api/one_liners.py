"""Checks of lines of SciPy code, written with the operands of `numpy_api.judge`."""

import warnings

import array_api_compat.numpy
import numpy as np
import pytest

import tensorbackend as tb
from numpy_api import judge


class Interpreter(tb.Backend):
    """It builds no kernels. And with a backend of its own, `jit` cannot leave small calls to the plain function."""

    name = "interpreter"
    namespace = array_api_compat.numpy

    def owns(self, array):
        return isinstance(array, np.ndarray)

    def from_host(self, array, device):
        return array

    def to_host(self, array):
        return array


def check_traced(line):
    """As SciPy, with no outside call."""
    function, names = judge.function_of(line.removeprefix("~ "))
    compiled = tb.jit(function, backend=Interpreter())
    for sizes in judge.SIZES:
        _compare(function, compiled, names, sizes)
    stats = compiled.stats()
    assert not stats.fallbacks and "outside call" not in compiled.explain(), compiled.explain()
    assert line.startswith("~") or stats.traces == 1, compiled.explain()


def check_left_to_scipy(line):
    """What we do not cover still has SciPy's result, or its error."""
    function, names = judge.function_of(line)
    with warnings.catch_warnings(action="ignore"):
        want = judge.outcome(function, *judge.operands(names, judge.SIZES[0]))
        if isinstance(want, Exception):
            assert not isinstance(want, NameError)
            with pytest.raises(type(want)):
                tb.jit(function, backend=Interpreter())(*judge.operands(names, judge.SIZES[0]))
        else:
            _compare(function, tb.jit(function, backend=Interpreter()), names, judge.SIZES[0])


def _compare(function, compiled, names, sizes):
    ours, theirs = judge.operands(names, sizes), judge.operands(names, sizes)
    with np.errstate(all="ignore"):
        judge.assert_same(compiled(*ours), function(*theirs), ours, theirs)
    judge.assert_same(ours, theirs)


def check_slope(line, wrap=lambda f: f):
    """The gradient for all the operands gives the slope of SciPy's own function, along a random direction."""
    function, names = judge.function_of(line)
    operands, rng, step = judge.operands(names, judge.SIZES[0]), np.random.default_rng(0), 1e-6

    def loss(operands):
        results = function(*operands)
        return sum(np.sum(np.sin(y.real) + y.imag**2) for y in (results if isinstance(results, tuple) else [results]))

    directions = [rng.normal(size=np.shape(x)) * (1 + 2j if np.iscomplexobj(x) else 1) for x in operands]
    ahead, behind = (loss([x + h * d for x, d in zip(operands, directions, strict=True)]) for h in (step, -step))
    found = sum(np.vdot(g, d).real for g, d in zip(wrap(tb.grad(loss))(operands), directions, strict=True))
    np.testing.assert_allclose(found, (ahead - behind) / (2 * step), rtol=1e-5)
