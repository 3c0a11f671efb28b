"""The workloads on the CPU, by suite."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import functions as f
from benchmarks import networks

Calls = list[list[np.ndarray]]


class Workload(NamedTuple):
    """`function(xp, *arrays)` for each of `calls()`. The "grad" suite times its gradient, and "shapes" a cold start."""

    suite: str
    function: Callable[..., Any]
    calls: Callable[[], Calls]
    flops: Callable[[], float] | None = None


def normal(*shapes: Any, dtype: str = "float64", scale: float = 1.0) -> Callable[[], Calls]:
    def calls() -> Calls:
        rng = np.random.default_rng(0)
        arrays = [rng.standard_normal(shape) for shape in shapes]
        if np.dtype(dtype).kind == "c":
            arrays = [x + 1j * rng.standard_normal(x.shape) for x in arrays]
        return [[(scale * x).astype(dtype) for x in arrays]]

    return calls


def contraction(make: Callable[[], networks.Network]) -> Workload:
    network = cache(make)
    return Workload("einsum", partial(_contract, network), lambda: [network().operands()], lambda: network().flops())


def _contract(network: Callable[[], networks.Network], xp: Any, *operands: Any) -> Any:
    return xp.contract(network().equation, operands, network().path)


def _bonds() -> Calls:
    bonds = np.random.default_rng(1).permutation(np.arange(8, 160)).tolist()
    return [normal((a, a), (a, 4, b))()[0] for a, b in itertools.pairwise(bonds)]


def _lengths() -> Calls:
    return [normal((n, 128), 128)()[0] for n in range(500, 4250, 25)]


def _process() -> Calls:
    return [[*normal(400, (400, 1))()[0], np.eye(400)]]


NETWORKS: dict[str, Callable[[], networks.Network]] = {
    "mps_overlap": partial(networks.mps_overlap, 60, 96, 3),
    "lattice": partial(networks.lattice, 8, 4),
    "random_circuit": partial(networks.random_circuit, 20, 60),
    "matrix_chain": partial(networks.matrix_chain, 40, 400),
}
N = 1 << 22
_BUILT_IN = {
    "rational": Workload("fused", f.rational, normal(N, N)),
    "gelu": Workload("fused", f.gelu, normal(N, dtype="float32")),
    "chord": Workload("fused", f.chord, normal(*[N // 4] * 4)),
    "softmax": Workload("fused", f.softmax, normal((4096, 1024), dtype="float32")),
    "layer_norm": Workload("fused", f.layer_norm, normal((4096, 1024), 1024, 1024, dtype="float32")),
    "stencil": Workload("fused", f.stencil, normal((2048, 2048))),
    "pair_energy": Workload("fused", f.pair_energy, normal((1500, 3), scale=5.0)),
    "column_likelihood": Workload("fused", f.column_likelihood, normal((8192, 512), 512)),
    "nonlinear_phase": Workload("fused", f.nonlinear_phase, normal(N // 4, dtype="complex128")),
    "transpose_2d": Workload("permute", partial(f.permuted_copy, None), normal((2048, 2048))),
    "rotate_3d": Workload("permute", f.rotated_copy, normal((256, 256, 256))),
    "reverse_14d": Workload("permute", partial(f.permuted_copy, None), normal((3,) * 14)),
    **{name: contraction(make) for name, make in NETWORKS.items()},
    "network": Workload(
        "grad", f.network_loss, normal((256, 512), (512, 10), (512, 256), (512, 10), dtype="float32", scale=0.1)
    ),
    "rosenbrock": Workload("grad", f.rosenbrock, normal(N // 4)),
    "pair_forces": Workload("grad", f.pair_energy, normal((1000, 3), scale=5.0)),
    "truncated_svd": Workload("grad", f.truncated_weight, normal((128, 128), (128, 128))),
    "qr": Workload("grad", f.qr_overlap, normal((512, 128), (512, 128))),
    "gaussian_process": Workload("grad", f.process_likelihood, _process),
    "oscillators": Workload("small", f.oscillators, normal(64, 64)),
    "recurrence": Workload("small", f.recurrence, normal((8, 8), (8, 8), scale=0.4)),
    "add": Workload("call", f.add, normal(8, 8)),
    "environment": Workload("shapes", f.environment, _bonds),
    "attention_pool": Workload("shapes", f.attention_pool, _lengths),
}


def workloads(instances: Path | None = None) -> dict[str, Workload]:
    """Ours, or else the networks in a JSON file."""
    if instances is None:
        return _BUILT_IN
    return {name: contraction(lambda n=network: n) for name, network in networks.read_networks(instances).items()}
