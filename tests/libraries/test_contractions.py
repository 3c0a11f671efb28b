"""einops and opt_einsum take our arrays, and need no trace for a new size."""

import subprocess
import sys

import einops
import einops.array_api
import numpy as np
import opt_einsum
import pytest

import tensorbackend as tb
from libraries import cases
from libraries.cases import real

CALLS = {
    "rearrange": lambda x: einops.rearrange(x, "(a b) c -> a (b c)", a=2),
    "reduce": lambda x: einops.reduce(x, "(a 2) (c 2) -> a c", "max"),
    "repeat": lambda x: einops.repeat(x, "a c -> a (c 2) k", k=x.shape[0]),
    "pack": lambda x: einops.pack([x, x[:, 0]], "a *")[0],
    "einsum": lambda x: einops.einsum(x, x, "a b, c b -> a c"),
    "standard rearrange": lambda x: einops.array_api.rearrange([x, x * x], "n (a b) c -> a (b c n)", a=2),
    "standard reduce": lambda x: einops.array_api.reduce(x, "a (c 2) -> c", "mean"),
    "standard repeat": lambda x: einops.array_api.repeat(x, "a c -> k a r c", k=3, r=x.shape[0]),
    "contract": lambda x: opt_einsum.contract("ab,cb,cd->ad", x, x, x),
    "to a number": lambda x: opt_einsum.contract("ab,ab", x, x),
    "interleaved": lambda x: opt_einsum.contract(x, [0, 1], x, [2, 1], [2, 0]),
    "dots and a factor": lambda x: opt_einsum.contract("...b,cb,c,", x, x, x[:, 0], 2.0, optimize="greedy"),
    "broadcast": lambda x: opt_einsum.contract("ab,ab,cb->ac", x, x[:1], x),
    "expression": lambda x: opt_einsum.contract_expression("ab,cb,cd", x.shape, x.shape, x.shape)(x, x, x),
}


@pytest.mark.parametrize("case", CALLS)
def test_one_trace_serves_all_sizes(case):
    compiled = tb.jit(CALLS[case])
    for x in real(4, 6), real(6, 10), real(8, 12):
        got, want = compiled(x), CALLS[case](x)
        assert type(got) is type(want) and got.flags.writeable == want.flags.writeable
        np.testing.assert_allclose(got, want, strict=True)
    assert compiled.stats().traces == 1 and "outside call" not in compiled.explain()


@pytest.mark.parametrize("check", [cases.eager, cases.grad, cases.jit_of_grad])
@pytest.mark.parametrize("case", CALLS)
def test_values_and_gradients(case, check):
    check(lambda x: np.sum(CALLS[case](x) ** 2), real(4, 6))


def test_sizes_that_disagree_are_an_error_for_that_call_alone():
    compiled = tb.jit(lambda a, b: opt_einsum.contract("ab,ab", a, b))
    with pytest.raises(ValueError, match="does not match previous terms"):
        compiled(real(2, 3), real(2, 4))
    for a, b in (real(2, 3), real(2, 3)), (real(2, 3), real(1, 3)):
        assert compiled(a, b) == pytest.approx(np.sum(a * b))


def test_a_path_that_has_become_poor_is_chosen_again():
    compiled = tb.jit(lambda a, b, c: opt_einsum.contract("ab,bc,cd", a, b, c))
    compiled(real(2, 30), real(30, 31), real(31, 32))
    a, b, c = real(500, 501), real(501, 502), real(502, 2)
    np.testing.assert_allclose(compiled(a, b, c), a @ (b @ c))
    assert "the path that einsum chose" in compiled.explain()


@pytest.mark.parametrize("imports", ["tensorbackend, einops, autoray", "autoray, einops, tensorbackend"])
def test_in_a_fresh_process(imports):
    script = f"""import {imports}
x = tensorbackend.array_api.ones((2, 3))
for y in einops.rearrange(x, "a b -> b a"), autoray.do("sum", x), autoray.do("trace", x):
    print(type(y).__name__, y.tolist())"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"Array {[[1.0, 1.0]] * 3}", "Array 6.0", "Array 2.0"], done.stderr
