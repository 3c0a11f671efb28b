"""Fused and permuting workloads, each written once against an array API namespace `xp`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

Shapes = tuple[tuple[int, ...], ...]


class Workload(NamedTuple):
    kind: str
    """Which targets apply: "stream" is bound by memory, "chain" fuses arithmetic, "permute" moves elements."""
    function: Callable[..., Any]
    dtype: str
    large: Shapes
    """For timing: well beyond any GPU's cache."""
    small: Shapes
    """For checking, with ragged ends."""

    def arguments(self, random: Any, shapes: Shapes) -> list[Any]:
        """From a generator of NumPy's or CuPy's."""
        arrays = [random.standard_normal(shape) for shape in shapes]
        if np.dtype(self.dtype).kind == "c":
            arrays = [x + 1j * random.standard_normal(x.shape) for x in arrays]
        return [x.astype(self.dtype, copy=False) for x in arrays]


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


N = 1 << 25
reversed_copy = partial(permuted_copy, None)
WORKLOADS = {
    "rational": Workload("stream", rational, "float64", ((N,),) * 2, ((1001,),) * 2),
    "gelu": Workload("stream", gelu, "float32", ((2 * N,),), ((1001,),)),
    "softmax": Workload("stream", softmax, "float32", ((65536, 1024),), ((9, 203),)),
    "layer_norm": Workload(
        "stream", layer_norm, "float32", ((65536, 1024), (1024,), (1024,)), ((9, 203), (203,), (203,))
    ),
    "stencil": Workload("stream", stencil, "float64", ((8192, 4096),), ((19, 41),)),
    "sum_of_squares": Workload("stream", sum_of_squares, "float32", ((4 * N,),), ((20_001,),)),
    "chord": Workload("chain", chord, "float64", ((N // 2,),) * 4, ((1001,),) * 4),
    "pair_energy": Workload("chain", pair_energy, "float64", ((4000, 3),), ((70, 3),)),
    "column_likelihood": Workload("chain", column_likelihood, "float64", ((65536, 512), (512,)), ((301, 37), (37,))),
    "nonlinear_phase": Workload("chain", nonlinear_phase, "complex128", ((N // 2,),), ((1001,),)),
    "transpose_2d": Workload("permute", reversed_copy, "float64", ((8192, 4096),), ((45, 71),)),
    "rotate_3d": Workload("permute", rotated_copy, "float64", ((512, 256, 256),), ((17, 5, 40),)),
    "reverse_15d": Workload("permute", reversed_copy, "float64", ((3,) * 15,), ((3,) * 8,)),
    "shuffle_24d": Workload("permute", partial(permuted_copy, 0), "float64", ((2,) * 24,), ((2,) * 13,)),
}
