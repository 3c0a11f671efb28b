"""Finds the stiffest cantilever that a given amount of material can make.

The finite-element model is plain NumPy and SciPy. Its derivative goes back through the sparse solver, the assembly and
the filter, and the adjoint solve uses the factors of the forward one.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

import tensorbackend as tb

POISSON, VOID, PENALTY = 0.3, 1e-6, 3


def element_stiffness():
    """Of a unit square in plane stress, by Gauss's rule. Its corners go anticlockwise from the lower left."""
    elasticity = np.array([[1, POISSON, 0], [POISSON, 1, 0], [0, 0, (1 - POISSON) / 2]]) / (1 - POISSON**2)
    across, up = np.array([-1, 1, 1, -1]), np.array([-1, -1, 1, 1])
    stiffness = np.zeros((8, 8))
    for x, y in zip(across / np.sqrt(3), up / np.sqrt(3), strict=True):
        strain = np.zeros((3, 8))
        strain[0, ::2] = strain[2, 1::2] = across * (1 + up * y) / 2
        strain[1, 1::2] = strain[2, ::2] = up * (1 + across * x) / 2
        stiffness += strain.T @ elasticity @ strain / 4
    return stiffness


class Cantilever:
    """It is clamped along its left side, and pulled down at the middle of its right."""

    def __init__(self, width, height):
        nodes = np.arange((width + 1) * (height + 1)).reshape(width + 1, height + 1)
        corners = np.stack([nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]], axis=-1)
        self.unknowns = (2 * corners[..., None] + [0, 1]).reshape(-1, 8)
        self.element = element_stiffness()
        self.free = np.arange(2 * (height + 1), 2 * nodes.size)
        self.load = np.zeros(2 * nodes.size)
        self.load[2 * nodes[-1, height // 2] + 1] = -1

        # Averaging over neighbours keeps the design from turning into a chequerboard.
        def along(n):
            return sparse.diags_array([1.0, 3.0, 1.0], offsets=[-1, 0, 1], shape=(n, n))

        weights = sparse.csr_array(sparse.kron(along(width), along(height)))
        self.filter = sparse.diags_array(1 / weights.sum(axis=1)) @ weights

    def displacements(self, density):
        moduli = VOID + (1 - VOID) * density**PENALTY
        rows, columns = np.repeat(self.unknowns, 8, axis=1), np.tile(self.unknowns, 8)
        values = moduli[:, None, None] * self.element
        size = len(self.load)
        stiffness = sparse.coo_array((values.ravel(), (rows.ravel(), columns.ravel())), shape=(size, size)).tocsc()
        u = np.zeros(size)
        u[self.free] = spsolve(stiffness[self.free][:, self.free], self.load[self.free])
        return u


def compliance(design, model):
    return model.load @ model.displacements(model.filter @ design)


compliance_and_slope = tb.jit(tb.value_and_grad(compliance))


def improved(design, slope, model, volume):
    """One step of the optimality criteria, with the price of material found by bisection."""
    cost = model.filter.sum(axis=0)
    low, high = 0.0, 1e9
    while high - low > 1e-9 * high:
        price = (low + high) / 2
        new = np.clip(design * np.sqrt(np.maximum(-slope, 0) / (price * cost)), design - 0.2, design + 0.2).clip(0, 1)
        low, high = (price, high) if np.mean(cost * new) > volume else (low, price)
    return new


def main(width=48, height=16, volume=0.4, steps=40):
    model, design, history = Cantilever(width, height), np.full(width * height, volume), []
    for _ in range(steps):
        value, slope = compliance_and_slope(design, model)
        history.append(value)
        design = improved(design, slope, model, volume)
    density = model.filter @ design
    for row in density.reshape(width, height).T[::-1]:
        print("".join(" .:+#"[round(4 * share)] for share in row))
    print(f"the compliance fell from {history[0]:.1f} to {history[-1]:.1f}")
    return density, history


if __name__ == "__main__":
    main()
