"""Compiled random programs give what the interpreter gives."""

import itertools

import numpy as np
import pytest

import exhaustive
import tensorbackend as tb
from compiler.random_programs import Generator, random_inputs
from compiler.strict_engine import StrictBackend
from tensorbackend.compiler.simplify import simplify
from tensorbackend.program.dtypes import NAMES
from tensorbackend.runtime.executable import Executable

DTYPES = ("int64", "float64") * 4 + NAMES


def check(seed, context, compiled=True):
    least = 2 * (seed % 3 > 0)
    program, writes = Generator(seed, DTYPES[seed % len(DTYPES)], least).program(3 + seed % 13)
    executable, rng = Executable(program, writes), np.random.default_rng(seed)
    simplified = simplify(program, tb.Guards._knowing(program.guards))
    for _ in range(2):
        inputs = random_inputs(program, rng, least)
        before = [x.copy() for x in inputs]
        expected = tb.interpret(program, *before)
        for result, wanted in zip(tb.interpret(simplified, *before), expected, strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)
        if compiled:
            results = executable.run(context, inputs, lambda: None)
        else:
            results = executable.interpreted(context, executable.bind_sizes(inputs), lambda: None)(*inputs)
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)
        for position, x in enumerate(inputs):
            if position in writes:
                assert results[writes[position]] is x
            else:
                np.testing.assert_array_equal(x, before[position])
        fresh = [result for index, result in enumerate(results) if index not in writes.values()]
        assert all(result.flags.c_contiguous and result.flags.writeable for result in fresh)
        pairs = [*itertools.combinations(fresh, 2), *itertools.product(fresh, inputs)]
        assert not any(np.may_share_memory(a, b) for a, b in pairs)


@pytest.mark.parametrize("seed", exhaustive.usually_first(24, range(44)))
def test_compiled_equals_interpreted(seed):
    check(seed, tb.Context())


def test_library_calls_equal_interpreted():
    for seed in range(2000, 2060):
        check(seed, tb.Context(), compiled=False)


@pytest.mark.parametrize("first", exhaustive.usually_first(6, range(1000, 1300, 20)))
def test_plans_keep_the_promises_of_the_loop_form(first):
    for seed in range(first, first + 20):
        check(seed, tb.Context(StrictBackend()))
