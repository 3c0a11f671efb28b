"""The fused and permuting workloads, at sizes for a GPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.functions import (
    chord,
    column_likelihood,
    gelu,
    layer_norm,
    nonlinear_phase,
    pair_energy,
    permuted_copy,
    rational,
    rotated_copy,
    softmax,
    stencil,
    sum_of_squares,
)

Shapes = tuple[tuple[int, ...], ...]


class Workload(NamedTuple):
    kind: str
    """Which targets apply: "stream" is bound by memory, "chain" fuses arithmetic, "permute" moves elements, and "rows"
    has rows that are too short or too long for a warp."""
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


N = 1 << 25
reversed_copy = partial(permuted_copy, None)
WORKLOADS = {
    "rational": Workload("stream", rational, "float64", ((N,),) * 2, ((1001,),) * 2),
    "gelu": Workload("stream", gelu, "float32", ((2 * N,),), ((1001,),)),
    "softmax": Workload("stream", softmax, "float32", ((65536, 1024),), ((3, 3001),)),
    "softmax_of_10": Workload("rows", softmax, "float32", ((N // 5, 10),), ((301, 10),)),
    "softmax_of_32768": Workload("rows", softmax, "float32", ((2048, 32768),), ((2, 8193),)),
    "layer_norm": Workload(
        "stream", layer_norm, "float32", ((65536, 1024), (1024,), (1024,)), ((9, 203), (203,), (203,))
    ),
    "stencil": Workload("stream", stencil, "float64", ((8192, 4096),), ((19, 41),)),
    "sum_of_squares": Workload("stream", sum_of_squares, "float32", ((4 * N,),), ((20_001,),)),
    "chord": Workload("chain", chord, "float64", ((N // 2,),) * 4, ((1001,),) * 4),
    "pair_energy": Workload("chain", pair_energy, "float64", ((4000, 3),), ((70, 3),)),
    "column_likelihood": Workload("chain", column_likelihood, "float64", ((65536, 512), (512,)), ((701, 37), (37,))),
    "nonlinear_phase": Workload("chain", nonlinear_phase, "complex128", ((N // 2,),), ((1001,),)),
    "transpose_2d": Workload("permute", reversed_copy, "float64", ((8192, 4096),), ((45, 71),)),
    "rotate_3d": Workload("permute", rotated_copy, "float64", ((512, 256, 256),), ((17, 5, 40),)),
    "reverse_6d": Workload("permute", reversed_copy, "float64", ((17, 20, 13, 24, 15, 21),), ((3, 5, 2, 7, 4, 3),)),
    "reverse_15d": Workload("permute", reversed_copy, "float64", ((3,) * 15,), ((3,) * 8,)),
    "shuffle_24d": Workload("permute", partial(permuted_copy, 0), "float64", ((2,) * 24,), ((2,) * 13,)),
}
