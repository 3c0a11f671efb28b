"""The short cut to NumPy's own factorisations changes no bit and hides no failure."""

import numpy as np
import pytest

import tensorbackend as tb
from agreement import real

FACTORISATIONS = {
    "svd": lambda a: np.linalg.svd(a, full_matrices=False),
    "svdvals": lambda a: (np.linalg.svdvals(a),),
    "qr": np.linalg.qr,
    "eigh": lambda a: np.linalg.eigh(a[..., :4, :4]),
    "eigvalsh": lambda a: (np.linalg.eigvalsh(a[..., :4, :4]),),
}


@pytest.mark.parametrize("name", FACTORISATIONS)
def test_small_factorisations_have_numpys_bits(name):
    compiled = tb.jit(FACTORISATIONS[name], strict=True)
    for a in (real(7, 4), real(4, 9) + 1j * real(4, 9, seed=1), real(2, 5, 5)):
        assert [x.tobytes() for x in compiled(a)] == [x.tobytes() for x in FACTORISATIONS[name](a)]


def test_a_failure_still_raises():
    with pytest.raises(np.linalg.LinAlgError):
        tb.jit(FACTORISATIONS["svd"], strict=True)(np.full((3, 3), np.nan))
