import runpy
from pathlib import Path

import pytest

import tensorbackend as tb


def test_tebd_finds_the_exact_energy_with_one_trace_while_its_bonds_grow():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tebd.py"))
    update, measure = (tb.jit(example[name], strict=True) for name in ("update_bond", "bond_energy"))
    energy, bond = example["ground_state"](update, measure, length=8, max_rank=10)
    assert energy == pytest.approx(example["exact_energy"](length=8), abs=1e-5)
    assert bond == 10
    assert (update.stats().traces, measure.stats().traces) == (1, 1)
