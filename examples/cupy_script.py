"""An existing CuPy script that gains `@tb.jit`: Gray-Scott reaction and diffusion. Needs an NVIDIA GPU.

The import and the decorator are the only changes. CuPy alone launches a kernel for each operator in `step`, and
allocates an array for each too; compiled, the arithmetic is fused.
"""

import cupy as cp

import tensorbackend as tb


def laplacian(z):
    return z[:-2, 1:-1] + z[2:, 1:-1] + z[1:-1, :-2] + z[1:-1, 2:] - 4 * z[1:-1, 1:-1]


@tb.jit
def step(u, v, feed, kill):
    inner_u, inner_v = u[1:-1, 1:-1], v[1:-1, 1:-1]
    reaction = inner_u * inner_v * inner_v
    du = 0.16 * laplacian(u) - reaction + feed * (1 - inner_u)
    dv = 0.08 * laplacian(v) + reaction - (feed + kill) * inner_v
    inner_u += du
    inner_v += dv


def simulate(size=1024, steps=2000):
    u, v = cp.ones((size, size), cp.float32), cp.zeros((size, size), cp.float32)
    seed = slice(size // 2 - 5, size // 2 + 5)
    u[seed, seed], v[seed, seed] = 0.5, 0.25
    for _ in range(steps):
        step(u, v, 0.035, 0.06)
    return v


if __name__ == "__main__":
    print(f"The pattern covers {float((simulate() > 0.1).mean()):.2%} of the plate.")
