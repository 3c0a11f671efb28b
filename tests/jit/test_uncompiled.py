"""What a function that is not strict does before it compiles, and when that ends."""

import subprocess
import sys

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, real
from tensorbackend.jit import costs


def overwritten_view(x):
    y = x + 1
    return y.T, y * 2


def returned_and_used(x):
    y = np.exp(x)
    return y, y.reshape(-1) + 1


def read_through_a_slice(x):
    y = x * x
    row = y[0]
    return (y + 1) * row


def mixed_with_its_transpose(x):
    y = x @ x.T
    return y - 2 * y.T


def written_argument(x):
    x *= 2
    x[0] += x[1]
    return x + 1


def long_enough_to_be_written_in_pieces(x):
    for turn in range(60):
        x = x[::-1] * 0.5 + turn
    return x


FUNCTIONS = [
    overwritten_view,
    returned_and_used,
    read_through_a_slice,
    mixed_with_its_transpose,
    written_argument,
    lambda x: x[:, :1] * x[:1] ** 3,
    lambda x: (x[x > 0] + 1) * x.sum(),
    lambda x: (np.any(x[:0] > 0), np.all(x[:0] > 0, axis=0), np.zeros(()), np.ones((1, 1))),
    lambda x: np.abs((x + 1j) * x).astype(np.float32) > 1,
    tb.grad(lambda x: np.sum(np.where(x > 0, np.sqrt(x), 0) * np.tanh(x))),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_library_calls_give_what_numpy_gives_in_arrays_of_their_own(function, monkeypatch):
    monkeypatch.setattr(costs, "_LARGE", 10**9)
    jitted, kept = tb.jit(function, backend=tb.Context()), []
    for shape in (5, 4), (3, 6), (9, 2), (150, 120), (140, 125):
        ours, theirs = real(*shape), real(*shape)
        with np.errstate(all="ignore"):
            kept.append(((jitted(ours), ours), (function(theirs), theirs)))
    for got, wanted in kept:
        assert_same(got, wanted)
    assert jitted.stats().fallbacks == 0 and jitted._settings.backend.stats()["kernels"] == 0


def test_a_long_program_gives_the_same_before_and_after_compiling():
    jitted, has_kernels = tb.jit(long_enough_to_be_written_in_pieces, backend=(context := tb.Context())), []
    for size in 5, 7, 7, 7, 9:
        assert_same(jitted(real(size)), long_enough_to_be_written_in_pieces(real(size)))
        has_kernels.append(context.stats()["kernels"] > 0)
    assert has_kernels[-1] and not has_kernels[0]


def test_a_function_without_ops_can_be_called_for_ever():
    jitted, x = tb.jit(lambda x: x), real(2)
    assert all(jitted(x) is x for _ in range(300))


def test_a_constant_result_is_new_each_time():
    jitted = tb.jit(lambda x: np.ones((1, 1)))
    jitted(real(2))[...] = 5
    assert jitted(real(3)) == 1


SIZES = {
    "large at once": ([2_000_000], 0),
    "the same twice": ([5000, 6000, 5000], 2),
    "tiny, again and again": ([4] * 5, 1),
    "small and all different": ([300 + 37 * n % 101 for n in range(100)], None),
    "one larger among many": ([*range(400, 380, -1), 150_000, 300], None),
    "growing until it is large": (range(100_000, 400_000, 50_000), 3),
}


@pytest.mark.parametrize("case", SIZES)
def test_compiling_starts_when_it_is_likely_to_pay(case):
    sizes, expected = SIZES[case]
    jitted, has_kernels = tb.jit(lambda x: x * x + x, backend=(context := tb.Context())), []
    for size in sizes:
        jitted(np.ones(size))
        has_kernels.append(context.stats()["kernels"] > 0)
    assert (has_kernels.index(True) if any(has_kernels) else None) == expected


@pytest.mark.parametrize(("function", "compiles"), [(np.negative, False), (np.tanh, True)])
def test_a_costly_function_is_compiled_for_fewer_elements(function, compiles):
    tb.jit(lambda x: function(x) + x, backend=(context := tb.Context()))(np.ones(50_000))
    assert (context.stats()["kernels"] > 0) == compiles


def test_new_sizes_that_add_up_are_compiled_in_the_end():
    jitted, has_kernels = tb.jit(lambda x: x * x + x, backend=(context := tb.Context())), []
    for size in range(240_000, 240_500):
        jitted(np.zeros(size, np.float32))
        has_kernels.append(context.stats()["kernels"] > 0)
    assert not has_kernels[50] and has_kernels[-1]


def test_a_small_first_call_loads_no_compiler_and_no_other_backend():
    script = """
import gc, sys
gc.disable = gc.enable = gc.freeze = None
import numpy as np, tensorbackend as tb
tb.jit(lambda x, options: np.sum(x * options["scale"]))(np.ones(3), {"scale": 2.0})
print({"llvmlite", "tensorbackend_cupy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_what_is_left_of_an_earlier_install_hides_no_backend(tmp_path):
    (info := tmp_path / "tensorbackend-0.0.1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: tensorbackend\nVersion: 0.0.1\n")
    script = "import tensorbackend as tb; print('numpy' in tb.available_backends(), tb.jit(abs, strict=True)(-2.0))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path).strip() == "True 2.0"


def test_every_call_answers_in_its_arguments_kind_though_it_reads_an_array_of_ours():
    weights = tb.array_api.asarray([1.0, 2.0, 3.0])
    weighted = tb.jit(lambda x: x * weights)
    for _ in range(3):
        assert_same(weighted(np.full(3, 2.0)), np.array([2.0, 4.0, 6.0]))
