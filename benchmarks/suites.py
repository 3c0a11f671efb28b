"""The workloads on the CPU, by suite."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import functions as f
from benchmarks import loops, networks, ports

Calls = list[list[Any]]
PLAIN = ("scalar", "stepping", "adjoint")
"""The suites whose functions are plain NumPy, and take no `xp`."""


class Workload(NamedTuple):
    """`function(xp, *arrays)` for each of `calls()`. "grad" and "adjoint" time its gradient, "shapes" a cold start."""

    suite: str
    function: Callable[..., Any]
    calls: Callable[[], Calls]
    flops: Callable[[], float] | None = None
    port: Callable[..., Any] | None = None
    """For JAX, of a plain function."""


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


def plain(suite: str, name: str, *args: Any) -> dict[str, Workload]:
    """Among `args`, a function gives several arrays."""

    def calls() -> Calls:
        return [[x for arg in args for x in (arg()[0] if callable(arg) else [arg])]]

    return {name: Workload(suite, getattr(loops, name), calls, port=getattr(ports, name, None))}


def _items() -> Calls:
    rng = np.random.default_rng(0)
    return [[rng.integers(1, 200, 400), rng.random(400)]]


def _sparse() -> Calls:
    rng, rows = np.random.default_rng(0), 100_000
    starts = np.concatenate([[0], np.cumsum(rng.integers(0, 20, rows))])
    return [[starts, rng.integers(0, rows, starts[-1]), rng.random(starts[-1]), rng.random(rows)]]


def _covariance() -> Calls:
    ((a,),) = normal((120, 120))()
    return [[a @ a.T]]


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
    **plain("scalar", "hailstones", 30_000),
    **plain("scalar", "gauss_seidel", normal((300, 300)), 20),
    **plain("scalar", "knapsack", _items, 10_000),
    **plain("scalar", "potentials", normal((1500, 3))),
    **plain("scalar", "sparse_product", _sparse),
    **plain("scalar", "metropolis", 64, 0.42, 400_000),
    **plain("stepping", "ripples", normal((200, 200)), 1000),
    **plain("stepping", "burgers", normal(2000, scale=0.3), 5000),
    **plain("stepping", "pendulums", normal(4), 50_000),
    **plain("stepping", "power_iteration", _covariance, 1e-13),
    **plain("stepping", "gram_schmidt", normal((200, 1000))),
    **plain("adjoint", "ripples_energy", normal((120, 120)), 1000),
    **plain("adjoint", "burgers_energy", normal(2000, scale=0.3), 2000),
    **plain("adjoint", "pendulums_spread", normal(4), 20_000),
    "point_slopes": Workload("batch", f.point_slopes, normal((32, 48), (2000, 48), scale=0.3)),
    "chain_hessian": Workload("batch", f.chain_hessian, normal(600, scale=0.3)),
    "peak_jacobian": Workload("batch", f.peak_jacobian, normal((3, 6), 30_000)),
    "element_strains": Workload("batch", f.element_strains, normal((40_000, 3, 3), (40_000, 3, 3))),
    "add": Workload("call", f.add, normal(8, 8)),
    "environment": Workload("shapes", f.environment, _bonds),
    "attention_pool": Workload("shapes", f.attention_pool, _lengths),
}


def workloads(instances: Path | None = None) -> dict[str, Workload]:
    """Ours, or else the networks in a JSON file."""
    if instances is None:
        return _BUILT_IN
    return {name: contraction(lambda n=network: n) for name, network in networks.read_networks(instances).items()}
