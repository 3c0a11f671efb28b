"""Distributions, quadrature, splines and an ODE."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import integrate, interpolate, stats

_KNOTS = np.linspace(-6, 6, 200)
_CUBIC, _B_SPLINE = (make(_KNOTS, np.cos(_KNOTS)) for make in (interpolate.CubicSpline, interpolate.make_interp_spline))


def _samples() -> tuple[Any, ...]:
    return (np.random.default_rng(0).standard_normal(1_000_000),)


def _populations(rates: Any) -> Any:
    def slope(t: Any, y: Any) -> Any:
        return np.array([y[0] * (rates[0] - y[1]), y[1] * (y[0] - rates[1])])

    return integrate.solve_ivp(slope, (0, 20), np.array([1.0, 2.0]), rtol=1e-8, t_eval=np.linspace(0, 20, 50)).y


WORKLOADS: dict[str, tuple[Callable[..., Any], Callable[[], tuple[Any, ...]]]] = {
    "norm.logpdf": (lambda x: stats.norm.logpdf(x, 0.1, 2.0), _samples),
    "gamma.logpdf": (lambda x: stats.gamma.logpdf(x, 3), _samples),
    "t.cdf": (lambda x: stats.t.cdf(x, 3), _samples),
    "zscore": (lambda x: stats.zscore(x), _samples),
    "simpson": (lambda x: integrate.simpson(x), _samples),
    "cumulative_trapezoid": (lambda x: integrate.cumulative_trapezoid(x), _samples),
    "solve_ivp": (_populations, lambda: (np.array([1.1, 0.9]),)),
    "CubicSpline": (lambda x: _CUBIC(x), _samples),
    "CubicSpline, sorted": (lambda x: _CUBIC(x), lambda: (np.sort(*_samples()),)),
    "BSpline": (lambda x: _B_SPLINE(x), _samples),
}
