import runpy
from pathlib import Path

import numpy as np
import pytest

import tensorbackend as tb
from slopes import assert_close, draw, inner, slope


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "convnet.py"))


def test_the_gradient_of_the_network_gives_its_slope(example):
    rng = np.random.default_rng(1)
    weights, (images, labels) = example["initial_weights"](rng), example["pictures"](5, rng)

    def loss(weights):
        return example["cross_entropy"](weights, images, labels)

    direction = draw(weights, 2)
    assert_close(inner(tb.grad(loss)(weights), direction), slope(loss, weights, direction))


def test_one_compiled_loop_teaches_it_the_shapes(example):
    assert example["main"]() > 0.97
    told = example["train"].explain()
    assert example["train"].stats().traces == 1 and "compiled loop" in told and "outside call" not in told
