"""Fits an ODE to noisy data, and reads the error bars off the Hessian.

The solver is a plain Runge-Kutta loop. SciPy's optimiser gets its Jacobian, and `vmap` runs it for many parameters.
"""

import numpy as np
from scipy.optimize import least_squares

import tensorbackend as tb

NAMES = ("amplitude", "frequency", "damping")
TRUTH = np.array([1.5, 2.0, 0.15])
TIMES = np.linspace(0, 10, 201)
NOISE = 0.05


def positions(parameters, times):
    """Of a damped oscillator that is let go at `times[0]`."""
    amplitude, frequency, damping = parameters

    def slope(x, v):
        return v, -(frequency**2) * x - 2 * damping * v

    x, v, path = amplitude, 0.0, [amplitude]
    for h in np.diff(times):
        dx1, dv1 = slope(x, v)
        dx2, dv2 = slope(x + h / 2 * dx1, v + h / 2 * dv1)
        dx3, dv3 = slope(x + h / 2 * dx2, v + h / 2 * dv2)
        dx4, dv4 = slope(x + h * dx3, v + h * dv3)
        x = x + h / 6 * (dx1 + 2 * dx2 + 2 * dx3 + dx4)
        v = v + h / 6 * (dv1 + 2 * dv2 + 2 * dv3 + dv4)
        path.append(x)
    return np.array(path)


def residuals(parameters, times, observed):
    return (positions(parameters, times) - observed) / NOISE


def negative_log_likelihood(parameters, times, observed):
    return 0.5 * np.sum(residuals(parameters, times, observed) ** 2)


def fit(times, observed):
    """The likeliest parameters, and their covariance."""
    jacobian = tb.jit(tb.jacobian(residuals))
    best = least_squares(tb.jit(residuals), [1.0, 1.8, 0.3], jac=jacobian, args=(times, observed)).x
    return best, np.linalg.inv(tb.jit(tb.hessian(negative_log_likelihood))(best, times, observed))


def main():
    rng = np.random.default_rng(0)
    observed = positions(TRUTH, TIMES) + rng.normal(0, NOISE, TIMES.shape)
    best, covariance = fit(TIMES, observed)
    for name, value, error, truth in zip(NAMES, best, np.sqrt(np.diag(covariance)), TRUTH, strict=True):
        print(f"{name:>9} = {value:.4f} +- {error:.4f}   (truly {truth})")

    paths = tb.jit(tb.vmap(positions, in_axes=(0, None)))(rng.multivariate_normal(best, covariance, 1000), TIMES)
    print(f"the last position is {paths[:, -1].mean():.4f} +- {paths[:, -1].std():.4f}")
    return observed, best, covariance


if __name__ == "__main__":
    main()
