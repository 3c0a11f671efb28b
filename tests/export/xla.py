"""Runs StableHLO text in jaxlib, on the CPU."""

import numpy as np
import optree
import pytest

import tensorbackend as tb

jax = pytest.importorskip("jax")
xla_client = pytest.importorskip("jaxlib.xla_client")


def loaded(text):
    """A function from the module's arguments to the list of its results."""
    device = jax.devices("cpu")[0]
    executable = device.client.compile_and_load(text, [device], xla_client.CompileOptions())

    def run(*args):
        with jax.enable_x64():
            arrays = [jax.device_put(np.asarray(x), device) for x in optree.tree_leaves(args)]
            return [np.asarray(x) for x in executable.execute(arrays)]

    return run


def assert_exported(program, *calls, rtol=1e-11):
    """The module for the first of `calls` gives what the interpreter does, on each."""
    run = loaded(tb.to_stablehlo(program, *calls[0]))
    for args in calls:
        with np.errstate(all="ignore"):
            wanted = optree.tree_leaves(tb.interpret(program, *args))
        for position, (got, expected) in enumerate(zip(run(*args), wanted, strict=True)):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape), position
            if expected.dtype.kind in "fc":
                loose = max(rtol, 8 * float(np.finfo(expected.dtype).eps))
                np.testing.assert_allclose(got, expected, loose, loose * 1e-2, err_msg=f"output {position}")
            else:
                np.testing.assert_array_equal(got, expected, f"output {position}")
