"""Recovers the speed of sound in the layers of a slab from the echoes that reach its surface.

The solver is a plain time loop that writes in place. Its gradient is the adjoint solver, which nobody had to write.
"""

import numpy as np
from scipy.optimize import minimize

import tensorbackend as tb

TRUTH = np.array([0.50, 0.56, 0.46, 0.60])
"""In cells for each step, from the top layer down."""
THICKNESS, WIDTH, STEPS = 10, 40, 250


def echoes(layers, steps):
    """What a row of microphones under the surface hears after a pulse."""
    speed = np.repeat(layers, THICKNESS)[:, None] * np.ones(WIDTH)
    before, now, heard = np.zeros_like(speed), np.zeros_like(speed), []
    for step in range(steps):
        curve = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * now[1:-1, 1:-1]
        after = 1.99 * now - 0.99 * before
        after[1:-1, 1:-1] += speed[1:-1, 1:-1] ** 2 * curve
        after[3, WIDTH // 2] += np.exp(-(((step - 40) / 15) ** 2))
        before, now = now, after
        heard.append(now[2].copy())
    return np.array(heard)


def misfit(layers, recorded):
    return np.sum((echoes(layers, len(recorded)) - recorded) ** 2)


misfit_and_slope = tb.jit(tb.value_and_grad(misfit))


def main():
    recorded, guess = echoes(TRUTH, STEPS), np.full(len(TRUTH), 0.52)
    found = minimize(misfit_and_slope, guess, (recorded,), jac=True, bounds=[(0.3, 0.7)] * len(guess))
    print(f"after {found.nfev} runs of the solver and its adjoint: speeds {found.x.round(4)}, misfit {found.fun:.1e}")
    return found.x


if __name__ == "__main__":
    main()
