import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest

from slopes import check_derivatives

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_network_learns_the_spirals_with_one_trace():
    example = runpy.run_path(str(EXAMPLES / "train_network.py"))
    assert example["main"]() > 0.98
    assert example["step"].stats()["traces"] == 1


def test_the_gradient_of_max_plus_marks_the_heaviest_path():
    example = runpy.run_path(str(EXAMPLES / "max_plus.py"))
    edges = np.random.default_rng(1).normal(size=(5, 3, 3))
    weights = {path: edges[range(5), path[:-1], path[1:]].sum() for path in itertools.product(range(3), repeat=6)}
    best = max(weights, key=weights.get)
    assert example["decode"](edges) == (pytest.approx(weights[best]), list(best))
    check_derivatives(lambda x: np.sum(np.sin(example["MaxPlus"]()(x[0], x[1]))), edges)
