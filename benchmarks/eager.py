"""What we cost without `jit`: ops of the array API beside NumPy's, and gradients beside autograd's.

Run it with `python -m benchmarks.eager`.
"""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import autograd
import autograd.numpy
import numpy as np

import tensorbackend as tb
from benchmarks.functions import rosenbrock

OPS = (
    *("a + a", "2.0 * a", "a @ a", "xp.sin(a)", "xp.where(a > 0.5, a, 0.0)", "xp.clip(a, 0.2, 0.8)"),
    *("xp.sum(a, axis=0)", "xp.std(a)", "xp.sort(a)", "xp.linalg.solve(a, a)", "xp.fft.fft(a)"),
    *("a[1, :]", "a[0, 1] = 0.5", "xp.reshape(a, (-1,))", "xp.concat([a, a])", "xp.zeros(4)"),
)
_RANDOM = np.random.default_rng(0)
_INPUTS, _WEIGHTS = _RANDOM.normal(size=(32, 20)), _RANDOM.normal(size=(500, 500))


def network(xp: Any, layers: list[Any]) -> Any:
    x = _INPUTS
    for weights in layers:
        x = xp.tanh(x @ weights)
    return xp.mean(xp.log(xp.sum(xp.exp(x), axis=1)) - x[:, 0])


def diffusion(xp: Any, u: Any) -> Any:
    for _ in range(30):
        u = u + 0.1 * (xp.roll(u, 1) - 2 * u + xp.roll(u, -1)) * xp.sqrt(1 + u * u)
    return xp.sum(u**2)


def large_layer(xp: Any, x: Any) -> Any:
    return xp.sum(xp.tanh(x @ _WEIGHTS) ** 2 * x)


LOSSES = {
    "Rosenbrock's function of 100 numbers": (rosenbrock, _RANDOM.random(100)),
    "A network of 3 layers of 20": (network, list(_RANDOM.normal(size=(3, 20, 20)) / 10)),
    "30 steps of diffusion on 100 points": (diffusion, _RANDOM.random(100) / 10),
    "One layer of 500x500": (large_layer, _WEIGHTS / 100),
}


def microseconds(*calls: Callable[[], Any] | timeit.Timer, number: int) -> list[float]:
    """The least of 15 timings of each. They take turns, so that a busy moment falls on all."""
    timers = [call if isinstance(call, timeit.Timer) else timeit.Timer(call) for call in calls]
    return list(np.min([[timer.timeit(number) for timer in timers] for _ in range(15)], axis=0) * 1e6 / number)


def main() -> None:
    extra = {}
    for op in OPS:
        scopes = [{"xp": xp, "a": xp.asarray(_WEIGHTS[:4, :4].copy())} for xp in (np, tb.array_api)]
        plain, ours = microseconds(*[timeit.Timer(op, globals=scope) for scope in scopes], number=200)
        extra[op] = ours - plain
    usual, worst = statistics.median(extra.values()), max(extra, key=extra.__getitem__)
    print(f"Over {len(OPS)} ops on a 4x4 array, the median costs {usual:.1f} us more than NumPy's, ", end="")
    print(f"and the dearest, `{worst}`, {extra[worst]:.1f} us more.\n")
    print("| Gradient, microseconds | autograd | tensorbackend | Ratio |\n|---|---:|---:|---:|")
    for name, (loss, x) in LOSSES.items():
        gradients = autograd.grad(partial(loss, autograd.numpy)), tb.grad(partial(loss, np))
        np.testing.assert_allclose(*[gradient(x) for gradient in gradients], atol=1e-9)
        peer, ours = microseconds(*[partial(gradient, x) for gradient in gradients], number=3)
        print(f"| {name} | {peer:,.0f} | {ours:,.0f} | {ours / peer:.1f} |")


if __name__ == "__main__":
    main()
