"""Your own RawKernel as an op, with a NumPy twin. Runs on a GPU if there is one, and else on NumPy."""

from dataclasses import dataclass
from functools import cache

import numpy as np

import tensorbackend as tb

SOURCE = """
extern "C" __global__ void soft_threshold(const double* x, double* y, double level, long long count) {
    const long long n = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (n < count) y[n] = x[n] - fmin(fmax(x[n], -level), level);
}
"""


@cache
def kernel():
    import cupy

    return cupy.RawKernel(SOURCE, "soft_threshold")


@dataclass(frozen=True)
class SoftThreshold(tb.Op):
    family = "example.soft_threshold.v1"
    level: float

    def infer(self, guards, x):
        if x.dtype != np.float64:
            raise TypeError(f"soft_threshold takes float64, not {x.dtype}")
        return x

    def evaluate(self, xp, x):
        return x - xp.clip(x, -self.level, self.level)

    def implementation(self, backend_name):
        return self.on_gpu if backend_name == "cupy" else None

    def on_gpu(self, x):
        import cupy

        # A kernel sees only an address, so its operands must be contiguous. CuPy does not check argument types.
        y = cupy.empty(x.shape, x.dtype)
        arguments = cupy.ascontiguousarray(x), y, np.float64(self.level), np.int64(y.size)
        kernel()((y.size // 256 + 1,), (256,), arguments)
        return y


@tb.jit(strict=True)
def shrink(weights, gradient):
    return SoftThreshold(0.25)(weights - 0.1 * gradient)


if __name__ == "__main__":
    context = tb.Context("cupy" if "cupy" in tb.available_backends() else "numpy")
    weights = np.linspace(-1, 1, 9)
    print(context, shrink(context.asarray(weights), context.asarray(np.ones(9))), sep="\n")
