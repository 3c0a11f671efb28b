"""How compiled graphs call LAPACK on the CPU."""

import numpy as np
import pytest
import scipy.linalg
import threadpoolctl

import tensorbackend as tb
from linalg.samples import assert_same, normal
from tensorbackend.ops.linalg import Qr, Svd
from tensorbackend_numpy.factorisations import tuned


def unreachable(a):
    raise AssertionError("our own call to LAPACK should have served")


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("columns", [75, 128, 270])
def test_the_blocked_qr_gives_numpys_factors(columns, dtype):
    a = normal(columns, 500, dtype=dtype).T
    assert_same(tuned(Qr(), unreachable, 2)(a), tuple(np.linalg.qr(a)), ulps=50)


@pytest.mark.parametrize("shape", [(100, 100), (300, 40), (40, 300)])
def test_the_svd_in_pooled_memory_has_numpys_bits(shape):
    a = normal(*shape)
    assert_same(tuned(Svd(), unreachable, 2)(a), tuple(np.linalg.svd(a, full_matrices=False)))
    with pytest.raises(np.linalg.LinAlgError):
        tb.jit(lambda a: np.linalg.svd(a, full_matrices=False), strict=True)(a * np.nan)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("order", "CF")
def test_solutions_in_bands_do_not_depend_on_the_threads(order, dtype):
    def function(a, b):
        return tb.linalg.solve_triangular(a, b), tb.grad(lambda a: np.linalg.slogdet(a)[1])(a)

    a = (normal(205, 205, dtype=dtype) + 60 * np.eye(205, dtype=dtype)[::-1] + 40 * np.eye(205, dtype=dtype)).copy(
        order
    )
    b, compiled, found = normal(205, 403, dtype=dtype).copy(order), tb.jit(function, strict=True), []
    for threads in 1, 3:
        with tb.Context(threads=threads):
            found.append(compiled(a, b))
    assert_same(found[0], (scipy.linalg.solve_triangular(a, b), np.linalg.inv(a).conj().T), ulps=200)
    assert [x.tobytes() for x in found[0]] == [x.tobytes() for x in found[1]]


LEFT_TO_ROUNDING = {
    "low rank": normal(512, 40) @ normal(40, 64),
    "already triangular": np.triu(normal(512, 64)) + 5 * np.eye(512, 64),
    "zero pivots": scipy.linalg.hadamard(512)[:, :64] * (np.arange(512) > 0)[:, None] * 1.0,
    "not finite": normal(512, 64) * np.nan,
}


@pytest.mark.parametrize("case", LEFT_TO_ROUNDING)
def test_where_rounding_chooses_the_factors_it_is_numpys_rounding(case):
    a = LEFT_TO_ROUNDING[case]
    assert tuned(Qr(), lambda given: given, 2)(a) is a


def blas_threads(*_):
    return [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if "numpy" in pool["filepath"]]


def test_blas_is_held_at_one_thread_only_during_a_small_call():
    def fail(a):
        raise np.linalg.LinAlgError

    with threadpoolctl.threadpool_limits(2):
        if blas_threads() != [2]:
            pytest.skip("NumPy has no threaded BLAS of its own")
        assert tuned(Svd("full"), blas_threads, 2)(np.empty((100, 100))) == [1]
        assert tuned(Svd("full"), blas_threads, 2)(np.empty((900, 900))) == [2]
        assert tuned(Svd("full"), blas_threads, 1)(np.empty((900, 900))) == [1]
        with pytest.raises(np.linalg.LinAlgError):
            tuned(Svd("full"), fail, 2)(np.empty((100, 100)))
        assert blas_threads() == [2]


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_large_compiled_gradients_are_the_interpreters(dtype):
    def loss(a):
        q, r = np.linalg.qr(a)
        square = a[:150]
        return np.sum((q**3).real) + np.linalg.slogdet(square)[1] + np.sum(np.linalg.solve(square, r[0]).real)

    a = normal(300, 150, dtype=dtype)
    program = tb.trace(tb.value_and_grad(loss), a)
    assert_same(tb.compile(program)(a), tb.interpret(program, a), ulps=1e5)
