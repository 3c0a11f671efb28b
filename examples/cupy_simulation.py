"""A CuPy simulation with its own RawKernel and stream, which gains only `@tb.jit`. Needs an NVIDIA GPU.

Cells on a ring release a chemical, and climb its gradient until they clump (the Keller-Segel model). The kernel and the
stream are used on every call as before. The arithmetic around them is fused, and the diffusion is a compiled loop.
"""

import cupy as cp
import numpy as np

import tensorbackend as tb

DEPOSIT = r"""
extern "C" __global__ void deposit(const double* position, int* counts, long long cells, long long bins) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < cells) atomicAdd(&counts[(long long)position[i] % bins], 1);
}
"""
deposit = cp.RawKernel(DEPOSIT, "deposit")


@tb.jit
def advance(position, chemical, release, stream, substeps):
    """`release` is the rate in each bin, on the host. Gives the number of cells in the fullest bin."""
    cells, bins = len(position), len(chemical)
    with stream:
        counts = cp.zeros(bins, cp.int32)
        deposit(((cells + 255) // 256,), (256,), (position, counts, cells, bins))
        source = cp.asarray(release) * counts * (bins / cells)
        for _ in range(substeps):
            chemical += 0.25 * (cp.roll(chemical, 1) + cp.roll(chemical, -1) - 2 * chemical) + source - 0.01 * chemical
        slope = cp.roll(chemical, -1) - cp.roll(chemical, 1)
        position[...] = (position + cp.tanh(slope[position.astype(cp.int64)])) % bins
        return int(counts.max())


def simulate(cells=1_000_000, bins=4096, steps=200, advance=advance):
    position = cp.asarray(np.random.default_rng(0).uniform(0, bins, cells))
    chemical, release, stream = cp.zeros(bins), np.full(bins, 0.1), cp.cuda.Stream()
    return [advance(position, chemical, release, stream, 50) for _ in range(steps)]


if __name__ == "__main__":
    fullest = simulate()
    print(f"The fullest bin went from {fullest[0]} cells to {fullest[-1]}.")
