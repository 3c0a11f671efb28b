"""Loops as users write them. NumPy, numba and tensorbackend get the same text; `ports` has JAX's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

# Loops over single numbers.


def hailstones(most: int) -> Any:
    lengths = np.zeros(most, np.int64)
    for start in range(1, most):
        n, length = start, 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            length += 1
        lengths[start] = length
    return lengths


def gauss_seidel(source: Any, sweeps: int) -> Any:
    u = np.zeros_like(source)
    for _ in range(sweeps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] + source[i, j])
    return u


def knapsack(weights: Any, values: Any, room: int) -> Any:
    best = np.zeros(room + 1)
    for item in range(len(weights)):
        for left in range(room, weights[item] - 1, -1):
            best[left] = max(best[left], best[left - weights[item]] + values[item])
    return best


def potentials(r: Any) -> Any:
    out = np.zeros(len(r))
    for i in range(len(r)):
        total = 0.0
        for j in range(len(r)):
            if j != i:
                dx, dy, dz = r[i, 0] - r[j, 0], r[i, 1] - r[j, 1], r[i, 2] - r[j, 2]
                total += 1 / math.sqrt(dx * dx + dy * dy + dz * dz)
        out[i] = total
    return out


def sparse_product(starts: Any, columns: Any, entries: Any, x: Any) -> Any:
    y = np.zeros(len(starts) - 1)
    for row in range(len(y)):
        for k in range(starts[row], starts[row + 1]):
            y[row] += entries[k] * x[columns[k]]
    return y


def metropolis(n: int, beta: float, flips: int) -> Any:
    np.random.seed(0)
    spins = np.ones((n, n))
    for _ in range(flips):
        i, j = int(np.random.random() * n), int(np.random.random() * n)
        cost = 2 * spins[i, j] * (spins[i - 1, j] + spins[(i + 1) % n, j] + spins[i, j - 1] + spins[i, (j + 1) % n])
        if cost <= 0 or np.random.random() < math.exp(-beta * cost):
            spins[i, j] = -spins[i, j]
    return spins


# Loops whose turns work on whole arrays.


def ripples(start: Any, steps: int) -> Any:
    old, now = start.copy(), start.copy()
    for _ in range(steps):
        around = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2]
        old[1:-1, 1:-1] = 1.2 * now[1:-1, 1:-1] + 0.2 * around - old[1:-1, 1:-1]
        old, now = now, old
    return now


def burgers(u: Any, steps: int) -> Any:
    for _ in range(steps):
        left, right = np.roll(u, 1), np.roll(u, -1)
        u = u - 0.05 * u * (right - left) + 0.2 * (left - 2 * u + right)
    return u


def pendulums(y: Any, steps: int) -> Any:
    """Two that are coupled, by the midpoint rule."""
    path = np.empty((steps, 4))
    for step in range(steps):
        pull = 0.3 * (y[1] - y[0])
        half = y + 0.005 * np.array([y[2], y[3], pull - np.sin(y[0]), -pull - np.sin(y[1])])
        pull = 0.3 * (half[1] - half[0])
        y = y + 0.01 * np.array([half[2], half[3], pull - np.sin(half[0]), -pull - np.sin(half[1])])
        path[step] = y
    return path


def power_iteration(a: Any, tolerance: float) -> Any:
    v, change = np.ones(len(a)), 1.0
    while change > tolerance:
        w = a @ v
        w /= np.sqrt(np.sum(w * w))
        change, v = np.max(np.abs(w - v)), w
    return v


def gram_schmidt(a: Any) -> Any:
    q = a.copy()
    for k in range(len(q)):
        q[k] /= np.sqrt(np.sum(q[k] * q[k]))
        for j in range(k + 1, len(q)):
            q[j] -= np.sum(q[j] * q[k]) * q[k]
    return q


# Their gradients are timed.


def ripples_energy(start: Any, steps: int) -> Any:
    return np.sum(ripples(start, steps) ** 2)


def burgers_energy(u: Any, steps: int) -> Any:
    return np.sum(burgers(u, steps) ** 2)


def pendulums_spread(y: Any, steps: int) -> Any:
    return np.sum(pendulums(y, steps) ** 2)
