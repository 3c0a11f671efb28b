"""How memory and time grow: `python -m benchmarks.growth [memory | time] [--instances FILE]`."""

from __future__ import annotations

import argparse
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import opt_einsum

import tensorbackend as tb
from benchmarks import functions as f
from benchmarks.measure import median_time
from benchmarks.networks import Network, lattice, matrix_chain, mps_overlap, random_circuit, read_networks
from benchmarks.suites import NETWORKS, normal

Case = tuple[Callable[..., Any], list[np.ndarray], float]
"""A function, its arguments, and its work in any unit."""


def peak_bytes(function: Callable[..., Any], operands: list[np.ndarray], calls: int = 1) -> int:
    """The most that Python and NumPy hold at once during the calls, beyond what they held before."""
    tracemalloc.start()
    try:
        for _ in range(calls):
            function(*operands)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def peaks(function: Callable[..., Any], operands: list[np.ndarray]) -> tuple[int, int]:
    """Of the first call, with the objects of the trace and the plan; and of later ones, which fill an empty pool."""
    with tb.Context() as context:
        first = peak_bytes(function, operands)
        for _ in range(4):  # By then, even small work has been compiled.
            function(*operands)
        context.clear()
        return first, peak_bytes(function, operands, calls=2)


def contraction(network: Network) -> Callable[..., Any]:
    equation, _, path = network
    return lambda *operands: tb.einsum(equation, *operands, optimize=path)


def print_memory(networks: dict[str, Network]) -> None:
    print("| Peak MB | opt_einsum | jit, first | jit, later | eager, first | eager, later |\n|---|" + "---:|" * 5)
    for name, network in networks.items():
        operands, ours = network.operands(), contraction(network)
        plain = opt_einsum.contract_expression(network.equation, *network.shapes, optimize=network.path)
        theirs = peak_bytes(plain, operands)
        cells = [
            f"{peak / 1e6:.2f} ({peak / theirs:.2f}x)" for g in (tb.jit(ours), ours) for peak in peaks(g, operands)
        ]
        print(f"| {name} | {theirs / 1e6:.2f} | {' | '.join(cells)} |", flush=True)


def _network(make: Callable[..., Network], *sizes: int) -> Case:
    network = make(*sizes)
    return contraction(network), network.operands(), network.flops()


def _arrays(function: Callable[..., Any], *shapes: tuple[int, ...], power: int = 1, grad: bool = False) -> Case:
    """The work is the size of the first argument, to that power."""
    (arrays,), bound = normal(*shapes)(), partial(function, np)
    return tb.grad(bound) if grad else bound, arrays, arrays[0].size ** power


def _factorised(function: Callable[..., Any], m: int, n: int) -> Case:
    return *_arrays(function, (m, n), (m, n), grad=True)[:2], m * n * n


# Each takes 1 or 10. Data that outgrow a cache on the way take up to twice as long for each element.
GROWING: dict[str, Callable[[int], Case]] = {
    "mps_overlap, operands": lambda s: _network(mps_overlap, 50 * s, 32, 3),
    "matrix_chain, operands": lambda s: _network(matrix_chain, 50 * s, 64),
    "random_circuit, operands": lambda s: _network(random_circuit, 12, 40 * s),
    "mps_overlap, elements": lambda s: _network(mps_overlap, 30, round(64 * s**0.5), 3),
    "matrix_chain, elements": lambda s: _network(matrix_chain, 20, round(300 * s**0.5)),
    "lattice, elements": lambda s: _network(lattice, 4, round(9 * s**0.25)),
    "rational": lambda s: _arrays(f.rational, (s << 21,), (s << 21,)),
    "softmax, rows": lambda s: _arrays(f.softmax, (4000 * s, 1000)),
    "softmax, columns": lambda s: _arrays(f.softmax, (1000, 4000 * s)),
    "column_likelihood": lambda s: _arrays(f.column_likelihood, (8000 * s, 500), (500,)),
    "pair_energy": lambda s: _arrays(f.pair_energy, (1000 * s, 3), power=2),
    "transpose_2d": lambda s: _arrays(partial(f.permuted_copy, None), (round(2000 * s**0.5),) * 2),
    "rotate_3d": lambda s: _arrays(f.rotated_copy, (round(160 * s ** (1 / 3)),) * 3),
    "grad rosenbrock": lambda s: _arrays(f.rosenbrock, (s << 22,), grad=True),
    "grad pair_forces": lambda s: _arrays(f.pair_energy, (1000 * s, 3), power=2, grad=True),
    "grad qr": lambda s: _factorised(f.qr_overlap, 512 * s, 128),
    "grad truncated_svd": lambda s: _factorised(f.truncated_weight, *[round(128 * s**0.5)] * 2),
}


def _figures(case: Case) -> np.ndarray:
    """The number of arguments, the work, and the seconds of the first call and of a later one."""
    function, arrays, work = case
    with tb.Context():
        call = partial(tb.jit(function, strict=True), *arrays)
        start = time.perf_counter()
        call()
        return np.array([len(arrays), work, time.perf_counter() - start, median_time(call, 0.2)])


def print_time(names: list[str]) -> None:
    print("| Ten times the size | Arguments | Work | First call, s | Later calls, ms |\n|---|" + "---:|" * 4)
    for name in names:
        small, large = (_figures(GROWING[name](scale)) for scale in (1, 10))
        arguments, work, first, later = large / small
        cells = f"{small[2]:.2f} to {large[2]:.2f} ({first:.1f}x) | {small[3] * 1e3:.2f} to {large[3] * 1e3:.1f}"
        print(f"| {name} | {arguments:.1f}x | {work:.1f}x | {cells} ({later:.1f}x) |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("table", nargs="?", choices=["memory", "time"], help="default: both")
    parser.add_argument("--instances", type=Path, help="a JSON file of networks whose memory to measure instead")
    parser.add_argument("--only", default="", help="the rows whose names hold this text")
    options = parser.parse_args()
    # Loading the compiler is no part of any figure.
    tb.jit(lambda a: np.tanh(tb.einsum("ij,jk,kl", a, a, a)), strict=True)(np.eye(9))
    if options.table != "time":
        networks = read_networks(options.instances) if options.instances else {n: m() for n, m in NETWORKS.items()}
        print_memory({name: network for name, network in networks.items() if options.only in name})
        print()
    if options.table != "memory":
        print_time([name for name in GROWING if options.only in name])


if __name__ == "__main__":
    main()
