"""What CuPy lacks, or computes differently, is still done on the device."""

from functools import partial

import cupy
import cupyx.scipy.special
import numpy as np
import optree
import pytest
import scipy.linalg
import scipy.special

import tensorbackend as tb
from benchmarks.gpu_check.special import operands_of
from cupy_stand_in.mirror import wrap
from cupy_stand_in.quirks import QUIRKS
from cupy_stand_in.special import from_source
from tensorbackend.ops import indexing
from tensorbackend.ops.elementwise.special import special_function
from tensorbackend.ops.linalg import determinants, least_squares, solving, triangular
from tensorbackend_cupy.special import CORRECTIONS

inf, nan = np.inf, np.nan
REALS = np.array([0.5, -0.0, 3.0, -2.25, 1e-310, nan, inf])
COMPLEX = np.array([1 + 2j, 0, -0.5j, 3, complex(nan, 1), complex(1, nan), 1 + 2j])
STACK = np.random.default_rng(0).standard_normal((3, 4, 5, 2)) @ [1, 1j]
SINGULAR = np.array([[1.0, 2, 4], [2, 4, 1], [4, 8, 2]])


FUNCTIONS = {
    "complex power": (lambda z, w: z**w, COMPLEX, np.array([0.5j, 2, -3, 0, 1, 7, 2.5])),
    "complex expm1 and log1p": (lambda z: (np.expm1(z), np.log1p(z)), COMPLEX),
    "nextafter and spacing": (lambda x: (np.nextafter(x, 1), np.spacing(x)), REALS),
    "integer reciprocal": (lambda n: np.reciprocal(n), np.array([1, -1, 0, 5])),
    "frexp": (lambda x: np.frexp(x), np.float32([0.3, 1e-42, -8])),
    "complex searchsorted": (
        lambda z, w: [np.searchsorted(z, w, side) for side in ("left", "right")],
        *(np.sort(COMPLEX), np.stack([COMPLEX, COMPLEX + 1])),
    ),
    "complex isin": (lambda z, w: np.isin(z, w), COMPLEX, COMPLEX[2:]),
    "complex extremes": (lambda z: (z.max(0), z.min(1), z.max()), COMPLEX[1:].reshape(3, 2)),
    "lu of a stack": (lambda a: scipy.linalg.lu(a, check_finite=False), np.stack([SINGULAR, STACK[0, :3, :3].real])),
    "special": (lambda x: (scipy.special.psi(x), scipy.special.zeta(3, x), scipy.special.sici(x)), REALS),
    "special in single precision": (lambda x: scipy.special.erfinv(x), np.float32([1e-40, 0.5, 1])),
}


@pytest.mark.parametrize("case", FUNCTIONS)
def test_nothing_is_transferred_and_nothing_waits(backend, case):
    function, *arrays = FUNCTIONS[case]
    compiled = partial(tb.jit(function, strict=True, backend="cupy"), *wrap(arrays))
    backend.gpu.build_ahead([compiled])
    backend.gpu.log.clear()
    results = compiled()
    assert not backend.gpu.log.of("upload", "download", "wait")
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    for result, wanted in zip(*map(optree.tree_leaves, (results, expected)), strict=True):
        for part in np.real, np.imag:
            np.testing.assert_allclose(part(result.host), part(wanted), 1e-14, 1e-320, strict=True)


@pytest.mark.parametrize("name", ["j0", "digamma", "zeta", "gammainc", "lambertw", "softmax", "logsumexp"])
def test_a_cupy_program_gets_cupys_special_function_and_nothing_else(backend, monkeypatch, request, name):
    monkeypatch.setitem(QUIRKS, "cupyx.scipy.special.j0", lambda x: np.where(x == inf, 0, scipy.special.j0(x)))
    gpu = request.getfixturevalue("gpu")

    def function(x):
        return getattr(cupyx.scipy.special, name)(*[x] * (2 if name in ("zeta", "gammainc") else 1))

    x, compiled = cupy.asarray([1.5, 2.5, inf if name == "j0" else 3]), tb.jit(function)
    compiled(x)
    gpu.log.clear()
    result = compiled(x)
    assert gpu.log.kinds == ["library"] or (name in ("softmax", "logsumexp") and set(gpu.log.kinds) == {"launch"})
    np.testing.assert_allclose(result.host, function(x).host, 1e-14, strict=True)


HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


@pytest.mark.parametrize("combine", ["sum", "prod", "max"])
def test_a_float16_scatter_rounds_at_every_step(backend, combine):
    random = np.random.default_rng(0)
    base, index = random.choice(HALVES, 2000), random.integers(0, 2000, 3000)
    new = np.where(index % 2, random.choice(HALVES, 3000), random.normal(size=3000).astype(np.float16))
    result = backend.call(indexing.scatter, 0, *wrap((base.copy(), new, index)), combine=combine)
    assert not backend.gpu.log.of("upload", "download", "wait")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(result.host, indexing.scatter(base, new, index, combine=combine), strict=True)


FACTORISATIONS = {
    "a wide stack": (triangular.lu, (STACK,), {}),
    "a tall stack": (triangular.lu, (STACK.mT.real,), {}),
    "few large matrices": (triangular.lu, (np.random.default_rng(1).random((2, 1, 9, 9)),), {}),
    "an empty stack": (triangular.lu, (STACK[:0],), {}),
    "singular": (triangular.lu, (SINGULAR,), {}),
    "singular and packed": (solving.lu_factor, (SINGULAR,), {}),
    "no inverse": (solving.lu_inverse, solving.lu_factor(SINGULAR), {}),
    "a determinant": (determinants.slogdet_from_pivots, (np.array([2, -3, 0.5]), np.array([2, 1, 2])), {}),
    "a complex determinant": (determinants.slogdet_from_pivots, (COMPLEX[2:4], np.array([0, 1])), {}),
    "a zero determinant": (determinants.slogdet_from_pivots, (COMPLEX[:2], np.array([1, 1])), {}),
    "no unknowns": (least_squares.least_squares, (SINGULAR[:, :0], SINGULAR), {"rcond": 1e-9}),
    "no right-hand sides": (least_squares.least_squares, (SINGULAR, SINGULAR[:, :0]), {"rcond": 1e-9}),
}


@pytest.mark.parametrize("case", FACTORISATIONS)
def test_a_factorisation_sends_the_host_no_more_than_its_status(backend, case):
    function, arrays, options = FACTORISATIONS[case]
    results = backend.call(function, 0, *wrap(arrays), **options)
    assert {entry.size for entry in backend.gpu.log.of("upload", "download")} <= {1}
    for result, wanted in zip(*map(optree.tree_leaves, (results, function(*arrays, **options))), strict=True):
        np.testing.assert_allclose(result.host, wanted, 1e-12, 1e-14, strict=True)


@pytest.mark.parametrize("number", [np.True_, np.float16(-0.0), np.int64(-5), np.complex128(complex(-0.0, nan))])
def test_one_number_needs_no_transfer(backend, number):
    there = backend.from_host(np.array(number), 0)
    assert (there.shape, there.dtype, there.host.tobytes()) == ((), number.dtype, number.tobytes())
    assert not backend.gpu.log.of("upload")


@pytest.mark.filterwarnings("ignore:floating point number truncated")
def test_corrections_turn_cupys_special_functions_into_scipys(backend, monkeypatch, tmp_path):
    def unless_dry(function, *arrays):
        # A dry run leaves operands unset, and on a NaN some of these count to the largest integer.
        return arrays[0].copy() if backend.gpu.is_dry else function(*arrays)

    calls = {}
    for name, original in from_source(CORRECTIONS, tmp_path).items():
        monkeypatch.setitem(QUIRKS, f"cupyx.scipy.special.{name}", partial(unless_dry, original))
        operands = operands_of(name)
        calls[name] = operands, partial(backend.call, special_function, 0, *wrap([*operands]), name=name, output=0)
    backend.gpu.build_ahead([call for _, call in calls.values()])
    for name, (operands, call) in calls.items():
        np.testing.assert_allclose(call().host, getattr(scipy.special, name)(*operands), 1e-9, 1e-300, err_msg=name)
    assert not backend.gpu.log.of("upload", "download", "wait")
