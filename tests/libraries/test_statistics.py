"""scikit-learn and SciPy, with and without their switch for the array API, which is read on import."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sklearn
from scipy import stats
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from libraries import cases
from libraries.cases import real

DATA = real(30, 3)
RIDGE = make_pipeline(StandardScaler(), Ridge()).fit(DATA, DATA @ real(3))
LOGISTIC = LogisticRegression().fit(DATA, DATA @ real(3) > 0)
MODELS = {
    "pipeline": lambda x: np.sum(RIDGE.predict(x) ** 2),
    "probabilities": lambda x: np.sum(LOGISTIC.predict_proba(x) ** 2),
}
TESTS = {
    "pearsonr": lambda x: stats.pearsonr(x[:, 0], x[:, 1]).statistic,
    "its interval": lambda x: stats.pearsonr(x[:, 0], x[:, 1]).confidence_interval().low,
    "f_oneway": lambda x: stats.f_oneway(x[:, 0], x[:, 1]).statistic,
}


@pytest.mark.parametrize("check", [cases.jit, cases.grad, cases.jit_of_grad])
def test_a_fitted_model(check):
    for f in MODELS.values():
        check(f, real(8, 3))


def test_a_method_of_a_result():
    cases.grad(TESTS["its interval"], real(8, 3))


def test_with_the_array_api():
    paths = os.pathsep.join([str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "SCIPY_ARRAY_API": "1", "PYTHONPATH": paths}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    sklearn.set_config(array_api_dispatch=True)
    for f in TESTS.values():
        cases.eager(f, real(8, 3))
    for f in TESTS["its interval"], MODELS["pipeline"]:
        cases.grad(f, real(8, 3))
