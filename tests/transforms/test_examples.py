import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import curve_fit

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


def test_the_fit_of_the_oscillator_is_that_of_its_closed_form():
    example = runpy.run_path(str(EXAMPLES / "fit_ode.py"))
    observed, best, covariance = example["main"]()

    def exact(t, amplitude, frequency, damping):
        w = np.sqrt(frequency**2 - damping**2)
        return amplitude * np.exp(-damping * t) * (np.cos(w * t) + damping / w * np.sin(w * t))

    noise = np.full_like(observed, example["NOISE"])
    wanted, spread = curve_fit(exact, example["TIMES"], observed, example["TRUTH"], noise, absolute_sigma=True)
    np.testing.assert_allclose(best, wanted, rtol=1e-4)
    # SciPy leaves out the curvature of the residuals, which the noise keeps small.
    np.testing.assert_allclose(np.diag(covariance), np.diag(spread), rtol=0.03)
    assert np.all(abs(best - example["TRUTH"]) < 3 * np.sqrt(np.diag(covariance)))
