"""The ground state of the transverse-field Ising chain by TEBD, beside the exact energy and NumPy's time.

A matrix product state is cooled in imaginary time. Its bonds start at 1 and grow as far as the singular values ask, so
the sizes keep changing, and depend on the data. All of it is ordinary NumPy.
"""

import time

import numpy as np
from scipy.linalg import expm

import tensorbackend as tb

X, Z, ONE = np.array([[0.0, 1.0], [1.0, 0.0]]), np.diag([1.0, -1.0]), np.eye(2)


def update_bond(weights, left, right, gate, max_rank):
    """Apply a gate to two sites. `weights` are the Schmidt values to the left of both."""
    pair = np.einsum("aib,bjc,klij->aklc", left, right, gate, optimize=True)
    rows, columns = 2 * left.shape[0], 2 * right.shape[2]
    matrix = (weights[:, None, None, None] * pair).reshape(rows, columns)
    _, values, vectors = np.linalg.svd(matrix, full_matrices=False)
    rank = np.count_nonzero(values[:max_rank] > 1e-10 * values[0])
    values, vectors = values[:rank], vectors[:rank]
    norm = np.linalg.norm(values)
    # Projecting the pair, rather than dividing by the weights, stays accurate when those are tiny.
    left = pair.reshape(rows, columns) @ vectors.T / norm
    return left.reshape(rows // 2, 2, rank), values / norm, vectors.reshape(rank, 2, columns // 2)


def bond_energy(weights, left, right, term):
    pair = np.einsum("a,aib,bjc->aijc", weights, left, right, optimize=True)
    return np.einsum("aklc,klij,aijc->", pair, term, pair, optimize=True) / np.sum(pair * pair)


def bond_terms(length, field):
    """The Hamiltonian as a sum over bonds. A site shares its field among the bonds that it has."""
    fields = [field, *[field / 2] * (length - 2), field]
    return [-np.kron(Z, Z) - fields[i] * np.kron(X, ONE) - fields[i + 1] * np.kron(ONE, X) for i in range(length - 1)]


def ground_state(update, measure, length=20, field=1.2, max_rank=24, sweeps=30):
    """The energy, and the largest bond."""
    sites, weights = [np.full((1, 2, 1), 0.5**0.5) for _ in range(length)], [np.ones(1) for _ in range(length)]
    terms = bond_terms(length, field)
    bonds = range(length - 1)
    # Sweeps with no step restore the canonical form, which cooling disturbs and `measure` relies on.
    for step, count in (0.1, sweeps), (0.02, sweeps), (0.0, 2):
        gates = [expm(-step / 2 * term).reshape(2, 2, 2, 2) for term in terms]
        for i in [*bonds, *reversed(bonds)] * count:
            sites[i], weights[i + 1], sites[i + 1] = update(weights[i], sites[i], sites[i + 1], gates[i], max_rank)
    energy = sum(measure(weights[i], sites[i], sites[i + 1], terms[i].reshape(2, 2, 2, 2)) for i in bonds)
    return energy, max(map(len, weights))


def exact_energy(length=20, field=1.2):
    """The chain is one of free fermions, whose energies are the singular values of a bidiagonal matrix."""
    return -np.linalg.svdvals(field * np.eye(length) + np.eye(length, k=1)).sum()


def main():
    update, measure = tb.jit(update_bond), tb.jit(bond_energy)
    print(f"{'exact':<14} {exact_energy():.8f}")
    runs = {"NumPy": (update_bond, bond_energy), "jit, at first": (update, measure), "jit, again": (update, measure)}
    for name, functions in runs.items():
        start = time.perf_counter()
        energy, bond = ground_state(*functions)
        print(f"{name:<14} {energy:.8f}  bonds up to {bond}  {time.perf_counter() - start:.2f} s")
    print(update.explain())


if __name__ == "__main__":
    main()
