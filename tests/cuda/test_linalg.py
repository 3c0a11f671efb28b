"""`tb.linalg` on CuPy's arrays, and what of `scipy.linalg` CuPy has routines for."""

import cupy
import scipy.linalg

import tensorbackend as tb
from cupy_stand_in.mirror import wrap
from linalg.samples import assert_same, normal


def test_cupys_arrays_give_cupys_with_the_hosts_values(gpu):
    def factors(a):
        return *tb.linalg.full_pivot_lu(a), *tb.linalg.truncated_svd(a, max_rank=2, fix_gauge=True, broadening=1e-9)

    a = normal(5, 3, dtype="complex128")
    assert_same(tuple(x.get() for x in factors(cupy.asarray(a))), factors(a), ulps=64, types=False)


def test_lu_factors_stay_on_the_device(backend):
    def solution(a, b):
        return scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b, trans=2)

    a, b = normal(4, 4, dtype="complex128"), normal(4, 3, dtype="complex128")
    program, given = tb.trace(solution, a, b), wrap((a, b))
    backend.gpu.log.clear()
    result = tb.interpret(program, *given, backend="cupy")
    assert all(event.size < b.nbytes for event in backend.gpu.log.of("download"))
    assert_same(result.host, solution(a, b), ulps=64)
