"""Without machine code, every call that is not strict warns once and gives its answer."""

import os
import subprocess
import sys
import warnings
from dataclasses import dataclass

import numpy as np
import pytest

import tensorbackend as tb
from tensorbackend.runtime import fallback

# Large enough for `jit` to compile at once.
X = np.linspace(1, 2, 360_000).reshape(600, 600)
ROW, SQUARE = X[0, :5].copy(), np.eye(40) + X[:40, :40]


def running_total(x):
    return tb.scan(lambda total, row: (total + row, total + row), 0.0, x)[1]


def doubled_past_7(x):
    return tb.while_loop(lambda x: x[0] < 7, lambda x: x * 2, x)


def eagerly(monkeypatch):
    monkeypatch.setenv("TENSORBACKEND_EAGER", "compile")
    with tb.Context():
        return np.asarray(tb.array_api.cos(tb.array_api.asarray(ROW)))


def compiled(function, x):
    return tb.compile(tb.trace(function, x))(x)


CALLS = {
    "jit": (lambda _: tb.jit(lambda x: np.sin(x) * 2)(X), np.sin(X) * 2),
    "jit of a product": (lambda _: tb.jit(lambda x: np.sum(x @ x))(X), np.sum(X @ X)),
    "jit of grad": (lambda _: tb.jit(tb.grad(lambda x: np.sum(x**3)))(X), 3 * X**2),
    "jit of scan": (lambda _: tb.jit(running_total)(ROW), np.cumsum(ROW)),
    "scan": (lambda _: running_total(ROW), np.cumsum(ROW)),
    "grad of scan": (lambda _: tb.grad(lambda x: np.sum(running_total(x)))(ROW), [5.0, 4, 3, 2, 1]),
    "while_loop": (lambda _: doubled_past_7(ROW), ROW * 8),
    "einsum": (lambda _: tb.einsum("ij,ij->j", X, X), np.sum(X * X, axis=0)),
    "einsum in slices": (
        lambda _: tb.einsum("ij,jk,ki", *[SQUARE] * 3, memory_limit=4000),
        np.trace(SQUARE @ SQUARE @ SQUARE),
    ),
    "compile": (lambda _: compiled(lambda x: x[x > 0] + 1, ROW), ROW + 1),
    "compile of scan": (lambda _: compiled(running_total, ROW), np.cumsum(ROW)),
    "compile of a factorisation": (
        lambda _: compiled(lambda a: np.linalg.inv(a) * 2, SQUARE),
        np.linalg.inv(SQUARE) * 2,
    ),
    "eager": (eagerly, np.cos(ROW)),
}


def _refuse(*_):
    raise OSError("refused")


@pytest.fixture(autouse=True)
def new_process(monkeypatch, empty_cache):
    """As far as warnings and kernels go."""
    monkeypatch.setattr(fallback, "_reasons", set())
    with tb.Context(threads=2):
        yield


@pytest.fixture
def no_executable_memory(monkeypatch):
    monkeypatch.setattr("llvmlite.binding.check_jit_execution", _refuse)


def break_kernels_that_call(name, monkeypatch):
    """Gives a list that grows with each attempt to build one."""
    from llvmlite.binding import parse_assembly as parse

    attempts = []

    def parse_or_fail(source, context):
        if f"@tb.{name}." in source:
            attempts.append(source := "nonsense")
        return parse(source, context)

    monkeypatch.setattr("llvmlite.binding.parse_assembly", parse_or_fail)
    return attempts


@pytest.mark.parametrize("case", CALLS)
def test_a_call_warns_once_and_gives_its_answer(case, no_executable_memory, monkeypatch):
    call, expected = CALLS[case]
    with pytest.warns(tb.FallbackWarning, match="could not load a kernel: refused") as caught:
        results = [call(monkeypatch), call(monkeypatch)]
    assert [warning.filename for warning in caught] == [__file__]
    for result in results:
        assert type(result) is np.ndarray or isinstance(result, np.generic)
        np.testing.assert_allclose(result, expected, rtol=1e-9)


@pytest.mark.parametrize("function", [np.sin, running_total])
def test_a_strict_call_raises(function, no_executable_memory):
    with pytest.raises(tb.NativeCodeError, match="refused"):
        tb.jit(function, strict=True)(ROW)


def plain_write(x):
    x += 1
    return np.tanh(x)


def write_then_mask(x):
    x += 1
    return np.tanh(x[x > 2.5])


def write_then_loop(x):
    x += 1
    return tb.scan(lambda total, row: (np.tanh(total + row), None), x[0], x[:3])[0]


@pytest.mark.parametrize("function", [plain_write, write_then_mask, write_then_loop])
def test_a_kernel_that_fails_late_has_let_nothing_be_written(function, monkeypatch):
    expected, x = tb.interpret(tb.trace(lambda x: function(x.copy()), X), X), X.copy()
    break_kernels_that_call("tanh", monkeypatch)
    with pytest.raises(tb.NativeCodeError, match="could not build"):
        tb.jit(function, strict=True)(x)
    np.testing.assert_array_equal(x, X)
    with pytest.warns(tb.FallbackWarning):
        np.testing.assert_allclose(tb.jit(function)(x), expected)
    np.testing.assert_array_equal(x, X + 1)


@dataclass(frozen=True)
class Announce(tb.Op):
    family = "test.announce.v1"
    effects = ("output",)

    def infer(self, guards, x):
        return x

    def evaluate(self, xp, x):
        print("announced")
        return x.copy()


def announcing(x):
    """Its only kernel with a `tanh` is the loop's, which is built after the effect."""
    return tb.while_loop(lambda x: x[0] < 7, lambda x: x * 2 + 0 * np.tanh(x), Announce()(x))


def test_a_call_does_not_start_again_after_an_effect(monkeypatch, capsys):
    break_kernels_that_call("tanh", monkeypatch)
    with pytest.raises(tb.TensorBackendError, match="an op with effects has run"):
        tb.compile(tb.trace(announcing, tb.Spec("float64", ["n"])))(X.ravel())
    with pytest.warns(tb.FallbackWarning):
        assert tb.jit(announcing)(np.ones(9)).tolist() == [8] * 9
    assert capsys.readouterr().out == "announced\n" * 2


def test_a_failed_kernel_is_not_tried_again_and_others_still_compile(monkeypatch):
    attempts = break_kernels_that_call("tanh", monkeypatch)
    failing = tb.jit(lambda x: np.tanh(x))
    with pytest.warns(tb.FallbackWarning):
        failing(X), failing(X), failing(X[1:])
    assert (len(attempts), failing.stats().fallbacks) == (1, 3)
    np.testing.assert_array_equal(tb.jit(lambda x: x + 1, strict=True)(X), X + 1)


def test_a_run_goes_on_if_a_better_kernel_cannot_be_built(monkeypatch):
    lengths = tb.jit(lambda x: np.sum(x * x, axis=1), strict=True)
    lengths(np.ones((4, 5)))
    attempts = []
    monkeypatch.setattr("llvmlite.binding.check_jit_execution", lambda: _refuse(attempts.append(1)))
    x = np.ones((100_000, 3))
    with warnings.catch_warnings(action="error"):
        for _ in range(2000):
            assert lengths(x)[-1] == 3
            if attempts:
                break
        assert attempts and lengths(x)[-1] == 3


def test_the_library_works_without_llvmlite():
    script = """
import sys
sys.modules["llvmlite"] = None
import numpy as np, tensorbackend as tb
from cpu.test_fallback import announcing
x = np.ones((600, 600))
assert tb.jit(lambda x: np.sum(x + x))(x) == tb.einsum("ij,ij", x, x) * 2 == 720_000
assert tb.compile(tb.trace(np.linalg.det, x[:50, :50]))(np.eye(50)) == 1
assert tb.linalg.truncated_svd(np.eye(60), max_rank=1)[1] == 1
assert tb.compile(tb.trace(announcing, np.ones(3)))(np.ones(3))[-1] == 8
try:
    tb.jit(np.sin, strict=True)(x)
except tb.NativeCodeError as error:
    print(error)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("announced\nllvmlite failed to load") and done.stderr.count("FallbackWarning") == 1
