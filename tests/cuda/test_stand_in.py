"""The stand-in runs plain CuPy programs with CuPy's meaning, and passes for CuPy with the frontend."""

import cupy
import cupyx.scipy.ndimage
import cupyx.scipy.special
import numpy as np
import pytest

import tensorbackend as tb
from tensorbackend.frontend import trust

MEANINGS = {
    "x.sum()": 6,
    "x[cupy.asarray([5, -6])]": [1, 2],
    "x[np.array([4, 1])]": [0, 1],
    "np.float64(2) * x // 4": [0, 0, 1, 1],
    "np.float64(2) < x": [False, False, False, True],
    "cupy.ones(1) // 0.1": [10],
    "np.sqrt(x * x).max()": 3,
    "np.concatenate([x, x])[3:5]": [3, 0],
    "cupy.linalg.solve(cupy.eye(4), x) @ x": 14,
    "cupy.fft.fft(x)[0].real": 6,
    "cupy.allclose(x, x)": True,
    "cupy.random.default_rng(0).random(2, dtype=np.float32) < cupy.random.rand(2) + 1": [True, True],
    "cupyx.scipy.ndimage.maximum_filter(x, 3)": [1, 2, 3, 3],
    "cupy.ElementwiseKernel('T x, T a', 'T z', 'T d = x - a; z = d * d')(x, 1)": [1, 0, 1, 4],
    "cupy.ReductionKernel('T x', 'T y', 'x * x', 'a + b', 'y = a / 2', '0')(x)": 7,
    "cupy.fuse(lambda x: x * x + 1)(x)": [1, 2, 5, 10],
}


def evaluated(expression):
    return eval(expression, {"np": np, "cupy": cupy, "cupyx": cupyx, "x": cupy.arange(4.0)})


@pytest.mark.parametrize("expression", MEANINGS)
def test_an_expression_stays_on_the_device(gpu, expression):
    result = evaluated(expression)
    assert type(result) is cupy.ndarray and not gpu.log.of("wait")
    assert result.get().tolist() == MEANINGS[expression] and gpu.log.kinds[-2:] == ["download", "wait"]


@pytest.mark.parametrize("expression", ["x + np.ones(4)", "np.ones(4) * x", "x + np.array(1.0)", "x + [1]"])
def test_host_arrays_are_no_operands(gpu, expression):
    with pytest.raises(TypeError):
        evaluated(expression)


def test_an_element_is_a_view_on_its_arrays_device(gpu):
    with cupy.cuda.Device(1), cupy.cuda.Stream() as stream:
        x = cupy.asarray([1.0, 2.0])
        first = x[0]
        first += 4
    assert [entry[:3] for entry in gpu.log] == [("upload", stream, 1), ("library", stream, 1)]
    assert x[:1].device.id == 1 and cupy.asnumpy(x).tolist() == [5, 2]
    with pytest.raises(ValueError, match="different from the current device"):
        x + 1


def test_captured_work_is_done_by_the_graph(gpu):
    text = 'extern "C" __global__ void add(double* x, int n) { x[threadIdx.y * 2 + threadIdx.x] += n; }'
    x = cupy.zeros(4)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        cupy.RawKernel(text, "add")((1,), (2, 2), (x, 3))
        x[1:] *= 2
        total = (x + 1).sum()
        for refused in x.get, stream.synchronize, lambda: x @ x, lambda: cupy.asarray([1]), cupy.random.rand:
            with pytest.raises(RuntimeError, match="capturing"):
                refused()
        graph = stream.end_capture()
    assert not x.any()
    for expected in 25, 64:
        graph.launch()
        assert total == expected


def looks():
    names = ["sin", "abs", "sum", "matmul", "ndarray", "RawKernel", "fuse", "linalg.inv", "random.rand", "cuda.Stream"]
    found = [*(eval(f"cupy.{name}") for name in names), cupyx.scipy.special.erf, cupyx.scipy.ndimage.convolve]
    return [(trust.full_name(x), trust.home_of(x), isinstance(x, type) and trust.is_python(x)) for x in found]


def test_the_frontend_cannot_tell(backend):
    with backend.gpu.as_cupy():
        disguised = looks()
    assert disguised == looks()


def test_a_jitted_function_runs_on_it(gpu):
    def spread(x):
        assert isinstance(x, cupy.ndarray)
        return cupy.sin(x) * cupy.get_array_module(x).sqrt(x)

    x = cupy.arange(4.0)
    gpu.log.clear()
    result = tb.jit(spread, strict=True)(x)
    assert gpu.log.kinds == ["launch"] and cupy.allclose(result, spread(x))
