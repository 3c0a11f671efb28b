"""The backend around the kernels: what it says without CuPy or a GPU, transfers, and corrections to CuPy."""

import subprocess
import sys
from types import SimpleNamespace

import cupy
import numpy as np
import optree
import pytest
import scipy.special

import tensorbackend as tb
from cupy_stand_in.mirror import wrap
from tensorbackend.ops import indexing
from tensorbackend.ops.elementwise.special import special_function
from tensorbackend.ops.linalg import eigen, exponential, least_squares, qr, solving, triangular
from tensorbackend_cupy import CupyBackend, nvrtc
from tensorbackend_cupy.ufuncs import AGREEING_KINDS

WITHOUT_CUPY = """
import sys
sys.modules["cupy"] = None
import tensorbackend as tb
from tensorbackend.kernels.form import Access, Kernel, Load, Store
from tensorbackend.ops.linalg import eigen, exponential, least_squares, qr, solving, triangular
from tensorbackend_cupy import CupyBackend

backend = CupyBackend()
assert not backend.owns([1]) and "cupy" not in tb.available_backends()
kernel = Kernel(1, (0,), (Access("int8", 1, (0,)),) * 2, 0, (Load((0,), 0), Store(1, (0,))))
assert "__global__" in backend._kernel_source(kernel)
tb.Context("cupy")
"""


def test_without_cupy_it_writes_kernels_and_says_what_to_install():
    done = subprocess.run([sys.executable, "-c", WITHOUT_CUPY], capture_output=True, text=True)
    assert "BackendUnavailableError: the cupy backend needs CuPy" in done.stderr
    assert 'pip install ".[cuda13]" in your clone' in done.stderr


@pytest.mark.parametrize(("status", "message"), [(35, "update the driver"), (100, "CUDA_VISIBLE"), (999, "nvidia-smi")])
def test_without_a_gpu_it_says_what_is_missing(monkeypatch, status, message):
    def count():
        raise cupy.cuda.runtime.CUDARuntimeError(status)

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", count)
    with pytest.raises(tb.BackendUnavailableError, match=message):
        CupyBackend().check()


@pytest.mark.parametrize("device", [1, -1, True, "cuda", 0.0])
def test_a_device_must_exist(backend, device):
    with pytest.raises(ValueError, match="a number from 0 to 0"):
        tb.Context("cupy", device=device)


def real_array(shape, device=0):
    """A true `cupy.ndarray`, over memory that is never touched."""
    memory = cupy.cuda.UnownedMemory(4096, 1 << 20, None, device)
    return cupy.ndarray(shape, np.float32, cupy.cuda.MemoryPointer(memory, 0))


def test_real_arrays_are_viewed_without_a_copy():
    backend, x = CupyBackend(), real_array((4, 6), device=3)
    view = backend._engine(None, 3).view(x, np.dtype("complex64"), 88, (2, 3), (-24, -8))
    assert backend.owns(view) and backend.device_of(view) == 3 and view.data.mem is x.data.mem
    assert (view.data.ptr, view.shape, view.strides, view.dtype) == (4096 + 88, (2, 3), (-24, -8), np.complex64)


def test_arrays_on_two_devices_are_refused():
    program = tb.trace(lambda x, y: x + y, *[tb.Spec("float32", ("n",))] * 2)
    with pytest.raises(TypeError, match="cupy device 0 and cupy device 1"):
        tb.compile(program)(real_array((4,), device=0), real_array((4,), device=1))


@pytest.mark.parametrize(
    ("capability", "expected"), [(80, "sm_80"), (90, "sm_90"), (86, "compute_80"), (130, "compute_90")]
)
def test_the_architecture_is_the_devices_or_else_the_nearest_older(capability, expected):
    library = SimpleNamespace(nvrtc=SimpleNamespace(getSupportedArchs=lambda: (80, 90)))
    assert nvrtc.architecture(library, capability) == expected


def test_a_gpu_too_old_for_nvrtc_is_told_so(backend):
    with pytest.raises(tb.BackendUnavailableError, match=r"8\.0 and up, but the GPU has 7\.0"):
        nvrtc.architecture(backend.gpu, 70)


def test_a_lone_negative_zero_arrives_whole(backend):
    assert np.signbit(backend.to_host(backend.from_host(np.array(-0.0), 0)))


inf, nan = np.inf, np.nan
CORRECTIONS = {
    "float //": ("floor_divide", [1.0, -1.0, 5.0], [0.1, inf, 0.0]),
    "float %": ("remainder", [1.0, -1.0, 5.0], [0.1, inf, 0.0]),
    "with a Python number": ("remainder", np.float32([1.0, -3.5]), 0.1),
    "with broadcasting and promotion": ("floor_divide", np.int8([[7], [-7]]), [0.1, -2.0]),
    "the least integer": ("floor_divide", [-(2**63), 7, 7], [-1, 0, -2]),
    "large fmod": ("fmod", [2**62 + 1, -7], [10, 2]),
    "long shifts": ("bitwise_left_shift", np.int32([1, 1, -1]), np.int32([31, 32, 64])),
    "long exponents": ("ldexp", [1.0, 1.0], [2**32, -(2**32)]),
    "subnormals": ("nextafter", np.float32([0, 1e-45]), np.float32([1, 1])),
    "huge complex numbers": ("divide", [3e200 + 4e200j, 1], [3e200 + 4e200j, 0j]),
    "mixed signs": ("less", np.int64([-1, 2**63 - 1]), np.uint64([0, 2**63])),
    "a multiple that wraps": ("lcm", np.int8([2, -2, -128, 0]), np.int8([127, 127, 3, 0])),
    "a negative subnormal": ("log", [-5e-324, 1.0]),
    "the longest side": ("hypot", [0.1, inf, nan], [np.finfo(float).max, nan, 1.0]),
    "a root as a power": ("power", [0.1, -inf], 0.5),
    "an infinite arcsin": ("arcsin", [complex(-inf, nan)]),
    "an infinite arcsinh": ("arcsinh", [complex(nan, -inf)]),
    "an arccosh with a known angle": ("arccosh", [complex(0, nan)]),
    "nothing": ("remainder", np.zeros((0, 2)), 2.0),
}


@pytest.mark.parametrize("case", CORRECTIONS)
def test_the_namespace_gives_numpys_answers(backend, case):
    name, *operands = (np.array(each) if isinstance(each, list) else each for each in CORRECTIONS[case])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*operands)
    result = getattr(backend.namespace, name)(*wrap(operands)).get()
    for part in np.real, np.imag:
        np.testing.assert_array_equal(part(result), part(expected), strict=True)


@pytest.mark.parametrize("name", AGREEING_KINDS)
def test_the_ufuncs_left_to_cupy_give_numpys_dtypes(name):
    ufunc = getattr(np, name)
    loops = [loop.split("->") for loop in getattr(cupy, name).types if set(loop) <= set("?bhilqBHILQefdFD->")]
    for dtype in map(np.dtype, "?bhilBHILefdFD"):
        if dtype.kind in AGREEING_KINDS[name] and any(loop.startswith(dtype.char * ufunc.nin) for loop in ufunc.types):
            # CuPy takes the first loop to which the operands can be cast.
            result = next(out for ins, out in loops if all(np.can_cast(dtype, each) for each in ins))
            assert np.dtype(result) == ufunc.resolve_dtypes((*[dtype] * ufunc.nin, None))[-1]


def refuse_the_host(backend, monkeypatch):
    monkeypatch.setattr(backend, "to_host", lambda array: pytest.fail("an array visited the host"))


INDICES = np.array([[2, 0, 2], [9, -1, 2]]), np.array([[1, 3, 1], [0, 0, 1]])
BLOCK, NEW = np.arange(24.0).reshape(2, 4, 3).T * 1j, np.arange(12.0).reshape(2, 3, 2) + 0j
CALLS = {
    "gather": (indexing.gather, (BLOCK, *INDICES), {}),
    "gather by one number": (indexing.gather, (BLOCK, np.array(1)), {}),
    "gather from nothing": (indexing.gather, (BLOCK[:0], INDICES[0]), {}),
    "scatter": (indexing.scatter, (BLOCK, NEW, *INDICES), {"combine": None}),
    "scatter and add": (indexing.scatter, (BLOCK, NEW, *INDICES), {"combine": "sum"}),
    "a ufunc": (np.gcd, INDICES, {}),
    "running maxima": (np.maximum.accumulate, (np.array([[1, nan, 0, 5, 2], [3, 1, 4, 1, 5]]),), {"axis": 1}),
    "a complex sort": (np.argsort, (NEW * 1j**NEW,), {"axis": 1, "stable": True}),
    "a partition": (np.partition, (np.array([[3, 1, 2], [6, 5, 4]]),), {"kth": np.array([1]), "axis": 1}),
    "a complex maximum": (np.max, (NEW * 1j**NEW,), {"axis": (0, 2)}),
    "a product of bools": (np.matmul, (INDICES[0] > 0, INDICES[1].T > 1), {}),
    "membership": (np.isin, (np.array([0.5, nan, 2]), np.array([nan, 2])), {}),
    "a special function": (special_function, (NEW.real,), {"name": "gamma", "output": 0}),
    "a special function with a kernel": (special_function, (NEW.real * 0, NEW.real), {"name": "xlogy", "output": 0}),
}


@pytest.mark.parametrize("case", CALLS)
def test_library_calls_stay_on_the_device(backend, monkeypatch, case):
    function, arrays, options = CALLS[case]
    expected = function(*map(np.copy, arrays), **options)
    refuse_the_host(backend, monkeypatch)
    result = backend.call(function, 0, *(wrap(array.copy("K")) for array in arrays), **options)
    np.testing.assert_array_equal(result.get(), expected, strict=True)


def test_other_calls_visit_the_host(backend):
    def gather(x):
        return x + 1

    x = np.array([0.5, 2.0])
    np.testing.assert_array_equal(backend.call(gather, 0, wrap(x)).get(), x + 1)
    result = backend.call(special_function, 0, wrap(x), name="dawsn", output=0)
    np.testing.assert_array_equal(result.get(), scipy.special.dawsn(x))


SQUARE = np.random.default_rng(0).standard_normal((4, 4, 2)) @ [1, 1j]
FACTORS = solving.lu_factor(SQUARE)
FACTORISATIONS = {
    "cholesky": (triangular.cholesky_upper, (SQUARE + 9 * np.eye(4),), {}),
    "eigvalsh": (eigen.eigh_upper, (SQUARE,), {"vectors": False}),
    "eigh": (eigen.eigh_upper, (SQUARE,), {"vectors": True}),
    "qr": (qr.qr_triangle, (SQUARE[:3],), {}),
    "lstsq": (least_squares.least_squares, (SQUARE[:, :2], SQUARE[:, 2:]), {"rcond": 1e-9}),
    "lstsq without residuals": (least_squares.least_squares, (SQUARE[:2], SQUARE[2:]), {"rcond": 1e-9}),
    "triangular": (triangular.solve_triangular, (SQUARE, SQUARE[:, :2]), {"lower": True, "unit_diagonal": True}),
    "lu": (triangular.lu, (SQUARE[:, :3],), {}),
    "factor": (solving.lu_factor, (SQUARE,), {}),
    "solve": (solving.lu_solve, (*FACTORS, SQUARE[:, :2]), {"adjoint": False}),
    "solve by the adjoint": (solving.lu_solve, (*FACTORS, SQUARE[:, :2]), {"adjoint": True}),
    "inverse": (solving.lu_inverse, FACTORS, {}),
    "expm": (exponential.expm, (np.stack([SQUARE, 3 * SQUARE]),), {}),
}


@pytest.mark.parametrize("case", FACTORISATIONS)
def test_factorisations_stay_on_the_device(backend, monkeypatch, case):
    function, arrays, options = FACTORISATIONS[case]
    refuse_the_host(backend, monkeypatch)
    results, expected = backend.call(function, 0, *wrap(arrays), **options), function(*arrays, **options)
    for result, wanted in zip(*map(optree.tree_leaves, (results, expected)), strict=True):
        np.testing.assert_allclose(result.get(), wanted, rtol=1e-10, atol=1e-13, strict=True)


FAILURES = {
    "inv": (np.ones((2, 2)), "Singular matrix"),
    "cholesky": (-np.eye(2), "not positive definite"),
    "eigvals": (np.full((2, 2), nan), "infinity or a NaN"),
    "svd": (np.full((2, 2), nan), "SVD did not converge"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failed_factorisation_raises(backend, name):
    a, message = FAILURES[name]
    with pytest.raises(np.linalg.LinAlgError, match=message):
        getattr(backend.namespace.linalg, name)(wrap(a))


@pytest.mark.parametrize("length", [None, 3, 4, 5, 9, 10])
def test_an_inverse_real_fft_ignores_what_numpy_ignores(backend, length):
    result = backend.namespace.fft.irfft(wrap(SQUARE), n=length, axis=0)
    np.testing.assert_allclose(result.get(), np.fft.irfft(SQUARE, length, axis=0), atol=1e-14)


def test_an_empty_batch_of_ffts_is_empty(backend):
    assert backend.namespace.fft.fftn(wrap(np.zeros((0, 2, 3), complex)), axes=(1, 2)).shape == (0, 2, 3)
