"""What `scipy.fft` has beyond `numpy.fft`."""

import itertools

import numpy as np
import pytest
from scipy import fft

import tensorbackend as tb
from numpy_api import judge
from scipy_api.one_liners import check_left_to_scipy, check_slope, check_traced


def rows(table):
    return judge.rows(table.replace("ft.", "scipy.fft."))


KINDS = list(itertools.product(("dct", "dst"), (1, 2, 3, 4)))
LINES = rows("""
    ft.dct(f), ft.idst(ints, 3, 3, 0), ft.dctn(single, s=(n + 1, 3)), ft.dst(half), ft.idct(z, norm="ortho")
    ft.dstn(t, axes=1), ft.idctn(t, 4, (2, -1)), ft.dctn(t, axes=(2, 0), workers=2), ft.dctn(a, axes=())
    ft.fftn(half, axes=())
    ft.dct(z.T), ft.dct(ints.T), ft.dctn(ints.T, s=(3, 3)), ft.dctn(z.T, s=(2, 3)), ft.dct(ints.T, n=30)
    ft.hfft2(z), ft.ihfftn(t, norm="ortho"), ft.hfftn(z, (5,), 0, "forward"), ft.ihfft2(a, (3, 4))
    ft.irfft(ft.rfft(v, ft.next_fast_len(2 * n + 1, real=True)))[:n], ft.next_fast_len(n * 13), ft.next_fast_len(13)
""")
LEFT_TO_SCIPY = rows("""
    ft.dct(a, 5)
    ft.dct(a[:, :1], 1)
    ft.dst(a, n=0)
    ft.dct(a, axis=2)
    ft.dctn(a, axes=(0, 0))
    ft.dct(a, norm="unit")
    ft.dct(z, orthogonalize=True)
    ft.next_fast_len(-n)
    ft.fft(a, workers=0)
    ft.fftn(a, axes=(0, 0))
    ft.dctn(a, s=(None, 3))
    ft.irfftn(a[:, :1])
""")


@pytest.mark.parametrize(("name", "kind"), KINDS)
def test_each_type_has_scipys_values_and_slope(name, kind):
    options = ["", "norm='ortho'", "norm='forward', orthogonalize=True", "norm='ortho', orthogonalize=False"]
    calls = [f"scipy.fft.{form}(a / 4, {kind}, {option})" for form in (name, f"i{name}n") for option in options]
    check_traced(", ".join(calls))
    check_slope(", ".join(calls))


@pytest.mark.parametrize("line", LINES)
def test_a_line_gives_what_scipy_gives(line):
    check_traced(line)


def test_a_plan_gives_what_scipy_gives():
    judge.check("scipy.fft.idst(scipy.fft.dctn(f, norm='ortho'), 1), scipy.fft.dct(single, 4, axis=0)")


@pytest.mark.parametrize("line", LEFT_TO_SCIPY)
def test_the_rest_is_as_in_scipy(line):
    check_left_to_scipy(line)


@pytest.mark.parametrize("real", [False, True])
def test_one_program_finds_every_fast_length(real):
    program = tb.trace(lambda x: np.zeros(fft.next_fast_len(x.shape[0], real)), tb.Spec("bool", ("n",)))
    for length in (1, 7, 13, 97, 1024, 1025, 100_003):
        assert len(tb.interpret(program, np.zeros(length, bool))) == fft.next_fast_len(length, real)
