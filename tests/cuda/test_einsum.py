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
