import runpy
from pathlib import Path

import pytest


def test_the_derivative_of_the_free_energy_is_onsagers_energy():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ising_energy.py"))
    assert example["onsager_energy"](0.440686) == pytest.approx(-(2**0.5), abs=1e-4)  # At the critical point.
    for beta in (0.2, 0.7):
        assert example["energy"](beta) == pytest.approx(example["onsager_energy"](beta), abs=1e-6)
    assert example["energy"].stats()["traces"] == 1
