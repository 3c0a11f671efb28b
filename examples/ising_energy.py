"""The energy of the 2D Ising model, as the derivative of a tensor network's free energy, beside Onsager's solution.

The corner transfer matrix method grows a quadrant of the lattice by a row and a column at a time, and keeps it small
with a truncated SVD. The derivative passes through every one of those.
"""

import numpy as np
from scipy.special import ellipk

import tensorbackend as tb


def log_partition_per_site(beta, max_rank=12, steps=16):
    # The weight of a bond is split between the two spins that it joins.
    even, odd = np.sqrt(np.cosh(beta)), np.sqrt(np.sinh(beta))
    half = np.array([[even, odd], [even, -odd]])
    site = np.einsum("su,sl,sd,sr->uldr", half, half, half, half)
    # Beyond the boundary every spin points up.
    corner = np.outer(half[0], half[0])
    edge = corner[:, :, None] * half[0]

    for _ in range(steps):
        size = 2 * corner.shape[0]
        corner = np.einsum("ab,acu,bel,uldr->cred", corner, edge, edge, site, optimize=True).reshape(size, size)
        edge = np.einsum("abu,uldr->albrd", edge, site).reshape(size, size, 2)
        basis, weights, _, _ = tb.linalg.truncated_svd(corner, max_rank=max_rank, cutoff=1e-8)
        corner = basis.T @ corner @ basis / weights[0]
        edge = np.einsum("abd,ai,bj->ijd", edge, basis, basis, optimize=True)
        edge = edge / np.linalg.norm(edge)

    # The lattice with one more row and one more column, over what each of those adds alone.
    side = np.einsum("ab,bcu,cd->aud", corner, edge, corner, optimize=True)
    bracket = np.einsum("aub,acl->bucl", side, edge)
    with_both = np.einsum("bucl,uldr,cdbr->", bracket, site, bracket, optimize=True)
    return np.log(with_both * np.trace(np.linalg.matrix_power(corner, 4)) / np.sum(side * side) ** 2)


energy = tb.jit(tb.grad(lambda beta: -log_partition_per_site(beta)))


def onsager_energy(beta):
    modulus = 2 * np.sinh(2 * beta) / np.cosh(2 * beta) ** 2
    return -(1 + 2 / np.pi * (2 * np.tanh(2 * beta) ** 2 - 1) * ellipk(modulus**2)) / np.tanh(2 * beta)


def main():
    print("beta  tensor network    Onsager")
    for beta in (0.2, 0.3, 0.55, 0.7):
        print(f"{beta:4.2f}  {energy(beta):14.7f} {onsager_energy(beta):10.7f}")
    print(energy.stats())


if __name__ == "__main__":
    main()
