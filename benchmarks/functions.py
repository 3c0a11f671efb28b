"""The functions that are timed, each written once against an array API namespace `xp`."""

from __future__ import annotations

from typing import Any

import numpy as np


def rational(xp: Any, x: Any, y: Any) -> Any:
    return 2.0 * x + 3.0 * y - x * y / (1.0 + x * x)


def gelu(xp: Any, x: Any) -> Any:
    return 0.5 * x * (1.0 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def chord(xp: Any, lat1: Any, lon1: Any, lat2: Any, lon2: Any) -> Any:
    h = xp.sin((lat2 - lat1) / 2) ** 2 + xp.cos(lat1) * xp.cos(lat2) * xp.sin((lon2 - lon1) / 2) ** 2
    return 2.0 * xp.sqrt(xp.abs(h))


def softmax(xp: Any, x: Any) -> Any:
    e = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return e / xp.sum(e, axis=-1, keepdims=True)


def layer_norm(xp: Any, x: Any, gain: Any, bias: Any) -> Any:
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + 1e-5) * gain + bias


def stencil(xp: Any, u: Any) -> Any:
    return u[1:-1, 1:-1] + 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4.0 * u[1:-1, 1:-1])


def sum_of_squares(xp: Any, x: Any) -> Any:
    return xp.sum(x * x)


def pair_energy(xp: Any, r: Any) -> Any:
    d = r[:, None, :] - r[None, :, :]
    s = 1.0 / (xp.sum(d * d, axis=-1) + 0.5)
    s3 = s * s * s
    return xp.sum(s3 * s3 - s3)


def column_likelihood(xp: Any, x: Any, mu: Any) -> Any:
    return xp.sum(xp.log(1.0 + (x - mu) ** 2), axis=0)


def nonlinear_phase(xp: Any, psi: Any) -> Any:
    return psi * xp.exp(-0.01j * (xp.real(psi) ** 2 + xp.imag(psi) ** 2))


def permuted_copy(seed: int | None, xp: Any, x: Any) -> Any:
    """Shuffles the axes; without a seed, reverses them."""
    axes = range(x.ndim)[::-1] if seed is None else np.random.default_rng(seed).permutation(x.ndim).tolist()
    return _in_c_order(xp.permute_dims(x, tuple(axes)))


def rotated_copy(xp: Any, x: Any) -> Any:
    return _in_c_order(xp.permute_dims(x, (2, 0, 1)))


def _in_c_order(x: Any) -> Any:
    return x.contiguous() if type(x).__module__ == "torch" else x.copy()


def add(xp: Any, x: Any, y: Any) -> Any:
    return x + y


def oscillators(xp: Any, q: Any, p: Any) -> Any:
    for _ in range(25):
        p = p - 0.01 * (q + 0.1 * q * q * q)
        q = q + 0.01 * p
    return q * q + p * p


def recurrence(xp: Any, h: Any, w: Any) -> Any:
    for _ in range(20):
        h = xp.tanh(h @ w)
    return h


def environment(xp: Any, left: Any, site: Any) -> Any:
    half = xp.tensordot(left, site, axes=((1,), (0,)))
    new = xp.tensordot(site, half, axes=((0, 1), (0, 1)))
    return new / xp.sqrt(xp.sum(new * new))


def attention_pool(xp: Any, x: Any, query: Any) -> Any:
    score = xp.sum(xp.tanh(x) * query, axis=1)
    weight = xp.exp(score - xp.max(score))
    return xp.sum(x * (weight / xp.sum(weight))[:, None], axis=0)


def network_loss(xp: Any, w1: Any, w2: Any, x: Any, y: Any) -> Any:
    return xp.mean((xp.tanh(x @ w1) @ w2 - y) ** 2)


def rosenbrock(xp: Any, x: Any) -> Any:
    return xp.sum(100.0 * (x[1:] - x[:-1] ** 2) ** 2 + (1.0 - x[:-1]) ** 2)


def truncated_weight(xp: Any, a: Any, b: Any) -> Any:
    u, s, vh = xp.linalg.svd(a, full_matrices=False)
    return xp.sum(((u[:, :32] * s[:32]) @ vh[:32, :]) * b)


def qr_overlap(xp: Any, a: Any, b: Any) -> Any:
    return xp.sum((xp.linalg.qr(a)[0] * b) ** 2)


def process_likelihood(xp: Any, x: Any, y: Any, noise: Any) -> Any:
    k = xp.exp(-0.5 * (x[:, None] - x[None, :]) ** 2) + noise
    return xp.sum(y * xp.linalg.solve(k, y)) + xp.linalg.slogdet(k)[1]


def point_slopes(xp: Any, w: Any, x: Any) -> Any:
    """The gradient of a small network's output with respect to its weights, for each point."""
    return xp.vmap(xp.grad(lambda w, point: xp.sum(xp.tanh(w @ point) ** 2)), in_axes=(None, 0))(w, x)


def chain_hessian(xp: Any, q: Any) -> Any:
    return xp.hessian(lambda q: xp.sum(xp.exp(q[:-1] - q[1:])) + xp.sum(q**2) ** 2)(q)


def peak_jacobian(xp: Any, p: Any, t: Any) -> Any:
    return xp.jacfwd(lambda p: xp.sum(p[0] / (1 + (t[:, None] - p[1]) ** 2 * p[2] ** 2), axis=1))(p)


def element_strains(xp: Any, shapes: Any, moves: Any) -> Any:
    def strain(shape: Any, move: Any) -> Any:
        stretch = xp.linalg.solve(shape + 6 * xp.eye(3), move)
        return xp.linalg.det(shape) * (stretch.T @ stretch)

    return xp.vmap(strain)(shapes, moves)
