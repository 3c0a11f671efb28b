"""What a jitted function keeps, and for how long."""

import gc
import sys
import warnings
import weakref
from contextlib import suppress

import numpy as np
import pytest

import tensorbackend as tb


@pytest.fixture
def no_cycle_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def written(x):
    x += 1
    return x * 2


USES = {
    "plain": lambda x: np.sum(np.exp(x)) * x,
    "a view": lambda x: x[1:],
    "a write": written,
    "a decision on data": lambda x: x * 2 if (x * x).sum() > 0 else x,
    "a size from data": lambda x: x[x > 0] * 2,
    "a gradient": tb.grad(lambda x: np.sum(np.sin(x))),
    "a loop": lambda x: tb.scan(lambda total, _: (total + x, None), x * 2, length=3)[0],
    "a fallback": lambda x: x + np.random.default_rng(0).normal(),
    "an error while tracing": lambda x: x + x[1:],
    "an error while running": lambda x: x[(x * 1e9).astype(int)],
}


@pytest.mark.parametrize("case", USES)
def test_arguments_and_results_go_as_soon_as_the_caller_drops_them(no_cycle_collection, case):
    f = tb.jit(USES[case])
    for _ in range(2):
        x, result = np.ones(40_000), np.empty(0)
        with suppress(ValueError, IndexError), warnings.catch_warnings(action="ignore"):
            result = f(x)
        references = weakref.ref(x), weakref.ref(result)
        del x, result
        assert [reference() is None for reference in references] == [True, True]


def test_a_captured_array_goes_when_it_is_replaced(no_cycle_collection):
    state = {"weights": np.ones(40_000)}
    f = tb.jit(lambda x: x * state["weights"])
    f(2.0)
    reference, state["weights"] = weakref.ref(state["weights"]), np.zeros(40_000)
    assert reference() is None
    assert not f(2.0).any()


@pytest.mark.parametrize("case", ["plain", "a size from data", "a gradient", "a loop"])
def test_a_dropped_function_frees_its_kernels_and_buffers(case):
    with tb.Context() as context:
        f = tb.jit(USES[case])
        f(np.ones(400_000))
        assert context.stats()["kernels"] > 0
        del f
        gc.collect()
        assert (context.stats()["kernels"], context.stats()["pooled_bytes"]) == (0, 0)


NEW_EACH_TIME = {
    "sizes": (lambda x: np.sum(x * x), lambda n: np.ones(n)),
    "ints": (lambda n: np.arange(n % 7).sum() + n, lambda n: n),
    "sizes from data": (lambda x: np.sum(x[x > 0] * 2), lambda n: np.arange(4000.0) - n),
}


@pytest.mark.parametrize("case", NEW_EACH_TIME)
def test_memory_stays_flat(case):
    function, argument = NEW_EACH_TIME[case]
    f, blocks = tb.jit(function, strict=True), []
    for n in range(2, 2049):
        assert f(argument(n)) == function(argument(n))
        if n % 512 == 0:  # The caches are then equally full.
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[-1] - blocks[1] < 500
    assert f.stats().traces == 1
