"""Contractions on the stand-in: strided stacks, copies and kernels."""

import numpy as np
import pytest

import tensorbackend as tb
from agreement import real
from cupy_stand_in.mirror import wrap


@pytest.mark.parametrize("equation", ["ijk,jl->ilk", "ab,asc,bsd->cd", "ijb,kbj,b->kib", "iij,,k->kj", "ij,ji->"])
def test_einsum_stays_on_the_device(backend, equation):
    terms = equation.partition("->")[0].split(",")
    arrays = [np.asarray(real(*[3 + ord(label) % 4 for label in term])) for term in terms]
    for _ in range(2):  # On library calls, and then compiled.
        np.testing.assert_allclose(tb.einsum(equation, *wrap(arrays)).get(), np.einsum(equation, *arrays), atol=1e-12)


def test_structured_tensors_stay_on_the_device(backend):
    s, x = real(3), real(3, 4)
    diagonal, on_device = tb.StructuredTensor(wrap(s), (0, 0)), wrap(x)

    def square(a):
        return tb.einsum("ij,jk", a, a)

    for f in (square, tb.jit(square)):
        np.testing.assert_allclose(f(diagonal).to_dense().get(), np.diag(s * s))
    np.testing.assert_allclose(tb.jit(lambda a: a.to_dense(), strict=True)(diagonal).get(), np.diag(s))
    slope = tb.grad(lambda a: tb.einsum("ij,jk->", a, on_device))(diagonal)
    np.testing.assert_allclose(slope.payload.get(), x.sum(1))
    batch = tb.vmap(lambda row: square(tb.StructuredTensor(row, (0, 0))))(on_device)
    np.testing.assert_allclose(batch.payload.get(), x * x)
