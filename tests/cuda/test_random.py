"""The planner's random programs give on the stand-in what the interpreter gives on NumPy."""

from functools import partial

import numpy as np
import pytest

import tensorbackend as tb
from compiler.random_programs import Generator, random_inputs
from cupy_stand_in.mirror import wrap
from tensorbackend.program.dtypes import NAMES
from tensorbackend.runtime.executable import Executable


def check(context, seed):
    least = 2 * (seed % 3 > 0)
    program, writes = Generator(seed, NAMES[seed % len(NAMES)], least).program(3 + seed % 13)
    inputs = random_inputs(program, np.random.default_rng(seed), least)
    expected = tb.interpret(program, *inputs)
    results = Executable(program, writes).run(context, wrap(inputs), lambda: None)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.get(), wanted, strict=True, err_msg=f"seed {seed}")


@pytest.mark.parametrize("first", [1000, 1014])
def test_compiled_equals_interpreted(backend, first):
    checks = [partial(check, tb.Context(backend), seed) for seed in range(first, first + len(NAMES))]
    backend.gpu.build_ahead(checks)
    for each in checks:
        each()
