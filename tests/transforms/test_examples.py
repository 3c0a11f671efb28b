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


def test_the_echoes_give_away_the_speed_of_each_layer():
    example = runpy.run_path(str(EXAMPLES / "echoes.py"))
    np.testing.assert_allclose(example["main"](), example["TRUTH"], atol=1e-3)
    assert example["misfit_and_slope"].stats().traces == 1


def test_the_chain_has_the_moments_of_its_regression():
    example = runpy.run_path(str(EXAMPLES / "hamiltonian_monte_carlo.py"))
    features, observed, samples = example["main"]()
    covariance = np.linalg.inv(features.T @ features / example["NOISE"] ** 2 + np.eye(features.shape[1]))
    mean, spread = covariance @ features.T @ observed / example["NOISE"] ** 2, np.sqrt(np.diag(covariance))
    assert np.all(abs(samples.mean(axis=0) - mean) < 0.05 * spread)
    np.testing.assert_allclose(samples.std(axis=0), spread, rtol=0.05)
    assert example["chain"].stats().traces == 1 and "compiled loop" in example["chain"].explain()
