"""The module's signature, what becomes of checks, and what is refused."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import sparse

import tensorbackend as tb
from export.xla import loaded

X = np.array([0.5, -1.0, 2.0])


def test_arguments_and_results_are_flat_and_bindings_are_constants():
    weights = np.arange(300.0).reshape(100, 3)
    program = tb.trace(lambda p, s: {"y": weights @ p["x"] * s, "n": p["k"] + 1}, {"x": X, "k": np.int8(1)}, 2.0)
    run = loaded(tb.to_stablehlo(program, {"x": X, "k": np.int8(1)}, 2.0))
    n, y = run(np.int8(4), -X, 3.0)
    assert n == 5
    np.testing.assert_allclose(y, weights @ X * -3)


def test_an_input_with_a_default_is_a_parameter_only_if_it_is_given():
    builder = tb.ProgramBuilder()
    x, w = (builder.input(tb.Spec("float64", ("n",))) for _ in range(2))
    builder.bind(w, X)
    program = builder.finish(x * w)
    np.testing.assert_array_equal(loaded(tb.to_stablehlo(program, X))(X + 1)[0], (X + 1) * X)
    np.testing.assert_array_equal(loaded(tb.to_stablehlo(program, X, X))(X, X + 2)[0], X * (X + 2))


def searching(x, i):
    while x[i] < 1:
        i = i + 1
    return x * i


def multiplying(x, factor):
    total, factor = 1, int(factor)
    for _ in range(x.size):
        total = total * factor
    return x * total


CHECKS = {
    "an index": (lambda x, i: x * x[i], np.int64(-3), np.int64(3)),
    "an index in an endless loop": (lambda x, i: searching(np.minimum(x, x[i] + 2), i), np.int64(0), np.int64(5)),
    "a Cholesky factor": (lambda x, s: x + np.linalg.cholesky(s * np.eye(2))[0, 1], 1.0, -1.0),
    "a decision of tracing": (lambda x, s: x * len(str(bool(s > 0))), np.float64(1), np.float64(-1)),
    "a Python int": (lambda x, n: x * x[:n].sum(), 2, 3),
    "overflow": (multiplying, np.int64(1000), np.int64(2**30)),
}


@pytest.mark.parametrize("case", CHECKS)
def test_a_failed_check_gives_nan(case):
    f, good, bad = CHECKS[case]
    run = loaded(tb.to_stablehlo(tb.trace(f, X, good), X, good))
    np.testing.assert_allclose(run(X, good)[0], f(X, good))
    assert np.isnan(run(X, bad)[0]).all()


def test_a_failed_check_marks_integers_and_bools():
    program = tb.trace(lambda x, i: (x[i].astype(np.int8), x[i].astype(np.uint8), x[i] < 9), X, np.int64(0))
    assert loaded(tb.to_stablehlo(program, X, np.int64(0)))(X, np.int64(7)) == [-128, 255, False]


@pytest.mark.parametrize(
    ("f", "bad"),
    [
        (lambda x: x[1:] + x[:2], np.ones(5)),
        (lambda x: x[2], np.ones(2)),
        (lambda x: x, np.ones(3, np.float32)),
        (lambda x: x * len(str(bool(x[0] > 0))), -X),
    ],
)
def test_arguments_that_the_program_rejects_get_its_error(f, bad):
    program = tb.trace(f, X)
    with pytest.raises(tb.TensorBackendError) as usual:
        tb.interpret(program, bad)
    with pytest.raises(type(usual.value)) as ours:
        tb.to_stablehlo(program, bad)
    assert str(ours.value) == str(usual.value)


@dataclass(frozen=True)
class Twice(tb.Op):
    family = "tests.export.twice.v1"

    def infer(self, guards, x):
        return x

    def evaluate(self, xp, x):
        return x + x


REFUSED = {
    "svd": lambda x: np.linalg.svd(np.outer(x, x))[1],
    "tests.export.twice.v1": lambda x: tb.scan(lambda y, _: (Twice()(y), None), x, x)[0],
    "nonzero": lambda x: x[x > 0],
    "iota": lambda x: np.arange(x[2].astype(int)).sum(),
    "real_fft": lambda x: np.fft.rfft(x[x > 0]).sum(),
    "nextafter": lambda x: np.nextafter(x, 0),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_expressed_is_named(name):
    with pytest.raises(tb.UnsupportedError, match=rf"(?s)cannot export {name} to StableHLO.*test_function.py"):
        tb.to_stablehlo(tb.trace(REFUSED[name], X), X)


def test_a_function_is_no_program():
    with pytest.raises(TypeError, match=r"tb\.trace"):
        tb.to_stablehlo(np.sin, X)


def test_exporting_needs_no_jax():
    code = "import sys, tensorbackend as tb; tb.to_stablehlo(tb.trace(abs, 1.0), 1.0); print('jaxlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize(
    ("f", "x", "cause"),
    [
        (lambda x: sparse.csr_array(x), np.eye(3), "a result is a sparse csr_array"),
        (lambda a: a.toarray(), sparse.eye_array(3), "an argument is a sparse dia_array"),
    ],
)
def test_a_sparse_argument_or_result_is_named_as_the_cause(f, x, cause):
    with pytest.raises(tb.UnsupportedError, match=cause):
        tb.to_stablehlo(tb.trace(f, x), x)
