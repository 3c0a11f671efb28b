"""The functions of `loops` that JAX can express, rewritten by hand for it. Each takes the module first."""

from __future__ import annotations

from typing import Any


def _repeat(jax: Any, step: Any, state: Any, steps: int) -> Any:
    return jax.lax.scan(lambda state, _: (step(state), None), state, length=steps)[0]


def ripples(jax: Any, start: Any, steps: int) -> Any:
    def step(state: Any) -> Any:
        old, now = state
        around = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2]
        return now, old.at[1:-1, 1:-1].set(1.2 * now[1:-1, 1:-1] + 0.2 * around - old[1:-1, 1:-1])

    return _repeat(jax, step, (start, start), steps)[1]


def burgers(jax: Any, u: Any, steps: int) -> Any:
    def step(u: Any) -> Any:
        left, right = jax.numpy.roll(u, 1), jax.numpy.roll(u, -1)
        return u - 0.05 * u * (right - left) + 0.2 * (left - 2 * u + right)

    return _repeat(jax, step, u, steps)


def pendulums(jax: Any, y: Any, steps: int) -> Any:
    def slope(y: Any) -> Any:
        pull = 0.3 * (y[1] - y[0])
        return jax.numpy.array([y[2], y[3], pull - jax.numpy.sin(y[0]), -pull - jax.numpy.sin(y[1])])

    def step(y: Any, _: None) -> Any:
        y = y + 0.01 * slope(y + 0.005 * slope(y))
        return y, y

    return jax.lax.scan(step, y, length=steps)[1]


def power_iteration(jax: Any, a: Any, tolerance: float) -> Any:
    def step(state: Any) -> Any:
        w = a @ state[0]
        w /= jax.numpy.sqrt((w * w).sum())
        return w, abs(w - state[0]).max()

    return jax.lax.while_loop(lambda state: state[1] > tolerance, step, (jax.numpy.ones(len(a)), 1.0))[0]


def ripples_energy(jax: Any, start: Any, steps: int) -> Any:
    return (ripples(jax, start, steps) ** 2).sum()


def burgers_energy(jax: Any, u: Any, steps: int) -> Any:
    return (burgers(jax, u, steps) ** 2).sum()


def pendulums_spread(jax: Any, y: Any, steps: int) -> Any:
    return (pendulums(jax, y, steps) ** 2).sum()
