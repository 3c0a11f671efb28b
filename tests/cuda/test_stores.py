"""Writes to arguments on the stand-in."""

from functools import partial

import numpy as np

import tensorbackend as tb
from compiler.test_stores import arguments, check_beside_a_thread, function_of
from cupy_stand_in.mirror import wrap

TEXTS = [
    "x[m] = -1",
    "np.copyto(x.T, y[::-1].T, where=m.T)",
    "np.copyto(x, y - y.sum(1, keepdims=True), where=m)",
    "x[1:][m[1:] & (x[:-1] == x[:-1])] = -1",
    "x[2, i] = -1; x[1] = -2; x[1:][m[1:]] = -3; return np.sort(x[1])",
    "np.einsum('ii->i', x[:, :4])[1:3] = -1",
]


def test_only_the_chosen_elements_are_stored(backend):
    def check(text):
        function = function_of(text)
        jitted = tb.jit(function, strict=True)
        check_beside_a_thread(lambda *args: jitted(*wrap(list(args))), function, lambda: arguments("float64"))

    checks = [partial(check, text) for text in TEXTS]
    backend.gpu.build_ahead(checks)
    for each in checks:
        each()


def test_a_host_array_gets_back_only_what_was_written(backend):
    function = function_of("x[m] = -1")
    check_beside_a_thread(tb.jit(function, strict=True, backend="cupy"), function, lambda: arguments("float64"))


def test_a_masked_assignment_is_one_kernel(backend):
    def clip(x):
        x[x < 0] = 0

    context, x = tb.Context(backend), np.linspace(-1, 1, 9)
    tb.jit(clip, strict=True, backend=context)(wrap(x))
    assert x.min() == 0 and context.stats()["kernels"] == 1
