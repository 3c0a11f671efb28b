"""A loop on the device takes its random numbers from the host's generator."""

import numpy as np

import tensorbackend as tb
from agreement import assert_same


def test_a_langevin_loop_has_numpys_stream(backend):
    def run(x, rng, steps):
        for _ in range(steps):
            x = x - 0.01 * x + rng.normal(0, 1 + x * x) * rng.choice(x)
        return x

    compiled, ours, theirs = tb.jit(run, strict=True, backend=backend), *map(np.random.default_rng, (0, 0))
    for steps in 4, 5:
        x = np.linspace(0, 0.01, 3 + steps)
        assert_same(compiled(x, ours, steps).get(), run(x, theirs, steps))
    assert ours.random() == theirs.random() and compiled.stats().traces == 1
