"""Tensor networks to contract: generated, or read from a JSON file. Every engine gets the same path."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import opt_einsum


class Network(NamedTuple):
    equation: str
    shapes: list[tuple[int, ...]]
    path: list[tuple[int, ...]]

    def operands(self) -> list[np.ndarray]:
        """Positive, and scaled so that a long contraction neither overflows nor goes subnormal."""
        terms, output = self.equation.split("->")
        sizes = dict(zip(terms.replace(",", ""), itertools.chain(*self.shapes), strict=True))
        scale = math.exp(-sum(math.log(n) for label, n in sizes.items() if label not in output) / len(self.shapes))
        rng = np.random.default_rng(0)
        return [np.asarray(scale * rng.uniform(0.5, 1.5, shape)) for shape in self.shapes]

    def flops(self) -> float:
        return float(opt_einsum.contract_path(self.equation, *self.shapes, shapes=True, optimize=self.path)[1].opt_cost)


def read_networks(path: Path) -> dict[str, Network]:
    """From `{name: {"equation": ..., "shapes": [...], "path": [...]}}`. Without a path, a greedy one is used."""
    return {
        name: _with_path(entry["equation"], list(map(tuple, entry["shapes"])), entry.get("path"))
        for name, entry in json.loads(path.read_text("utf-8-sig")).items()
    }


def mps_overlap(sites: int, bond: int, physical: int) -> Network:
    """Two matrix product states, whose bonds grow from the ends to `bond`."""
    bonds = [min(bond, physical ** min(i, sites - i)) for i in range(sites + 1)]
    tensors = [
        {(state, i): bonds[i], ("site", i): physical, (state, i + 1): bonds[i + 1]}
        for i in range(sites)
        for state in ("bra", "ket")
    ]
    # From left to right: each step takes the next tensor and the result so far, which is last in the list.
    return _network(tensors, path=[(0, 1), *((0, left) for left in range(len(tensors) - 2, 0, -1))])


def lattice(side: int, bond: int) -> Network:
    """A square lattice with open edges, as in a partition function."""
    points = list(itertools.product(range(side), repeat=2))
    return _network([{frozenset((p, q)): bond for q in points if math.dist(p, q) == 1} for p in points])


def random_circuit(qubits: int, gates: int) -> Network:
    """The state after two-qubit gates on random pairs."""
    rng, wires = np.random.default_rng(0), [(qubit, 0) for qubit in range(qubits)]
    tensors: list[dict[Any, int]] = [{wire: 2} for wire in wires]
    for gate in range(1, gates + 1):
        pair = rng.choice(qubits, 2, replace=False).tolist()
        tensors.append(dict.fromkeys([*(wires[q] for q in pair), *((q, gate) for q in pair)], 2))
        for qubit in pair:
            wires[qubit] = qubit, gate
    return _network(tensors, wires)


def matrix_chain(count: int, largest: int) -> Network:
    sizes = np.random.default_rng(0).integers(largest // 8, largest, count + 1).tolist()
    return _network([{i: sizes[i], i + 1: sizes[i + 1]} for i in range(count)], [0, count])


def _network(tensors: Sequence[dict[Any, int]], output: Sequence[Hashable] = (), path: Any = None) -> Network:
    letters = {label: opt_einsum.get_symbol(i) for i, label in enumerate(dict.fromkeys(itertools.chain(*tensors)))}
    *terms, result = ("".join(letters[label] for label in labels) for labels in (*tensors, output))
    return _with_path(f"{','.join(terms)}->{result}", [tuple(tensor.values()) for tensor in tensors], path)


def _with_path(equation: str, shapes: list[tuple[int, ...]], path: Any) -> Network:
    path = path or opt_einsum.contract_path(equation, *shapes, shapes=True, optimize="greedy")[0]
    return Network(equation, shapes, list(map(tuple, path)))
