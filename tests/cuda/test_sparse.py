"""Sparse matrices in CuPy programs. cuSPARSE has no stand-in, so SciPy says what is right."""

import cupy
import cupyx.scipy.sparse
import numpy as np
import pytest
from scipy import sparse

import tensorbackend as tb

DENSE = np.triu(np.arange(20.0).reshape(4, 5) % 3)


def on_device(kind):
    """As its constructor would leave it, but for cuSPARSE's descriptor."""
    host, matrix = getattr(sparse, kind)(DENSE), object.__new__(getattr(cupyx.scipy.sparse, kind))
    matrix.data, matrix.indices, matrix.indptr = map(cupy.asarray, (host.data, host.indices, host.indptr))
    matrix._shape = host.shape
    return matrix


@pytest.mark.parametrize("kind, decorate", [("csr_matrix", tb.jit), ("csc_matrix", lambda f: f)])
def test_a_derivative_goes_through_cupys_products_on_the_device(gpu, kind, decorate):
    a, x = on_device(kind), np.arange(5.0)
    slope = decorate(tb.grad(lambda x: cupy.sum((a @ x) ** 2) + cupy.sum(x[:4] @ a)))
    given = cupy.asarray(x)
    gpu.log.clear()
    np.testing.assert_allclose(slope(given).host, 2 * DENSE.T @ DENSE @ x + np.append(DENSE.sum(axis=1), 0))
    assert not gpu.log.of("download")


def test_scipys_matrices_stay_on_the_host(gpu):
    def mixed(x, a):
        shifted = a + sparse.diags_array(x.get()[:4], shape=a.shape)
        return shifted, x[:4] + cupy.asarray(shifted @ x.get())

    x = np.arange(5.0)
    shifted, y = tb.jit(mixed, strict=True)(cupy.asarray(x), sparse.csr_array(DENSE))
    assert {type(part) for part in (shifted.data, shifted.indices, shifted.indptr)} == {np.ndarray}
    np.testing.assert_allclose(y.host, x[:4] + DENSE @ x + x[:4] ** 2)
