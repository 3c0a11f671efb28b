"""An op of your own, with its own derivative: the max-plus product.

It gives the weight of the heaviest path through a layered graph, and the gradient of that weight marks the path.
"""

from dataclasses import dataclass

import numpy as np

import tensorbackend as tb


@dataclass(frozen=True)
class MaxPlus(tb.Op):
    """`result[i, k] = max(a[i, j] + b[j, k] for j in ...)`."""

    family = "examples.max_plus.v1"

    def infer(self, guards, a, b):
        if (a.ndim, b.ndim) != (2, 2) or a.dtype != b.dtype:
            raise tb.ShapeError("needs two matrices of one dtype")
        guards.require(a.shape[1] == b.shape[0], "the inner dimensions must agree")
        guards.require(a.shape[1] >= 1, "there must be a term to choose")
        return tb.Spec(a.dtype, (a.shape[0], b.shape[1]))

    def evaluate(self, xp, a, b):
        return xp.max(a[:, :, None] + b[None, :, :], axis=1)

    def vjp(self, xp, cotangent, result, a, b):
        # Each result passes its cotangent to the term that won, and ties share it.
        won = xp.astype(a[:, :, None] + b[None, :, :] == result[:, None, :], a.dtype)
        shares = won * (cotangent / xp.sum(won, axis=1))[:, None, :]
        return xp.sum(shares, axis=2), xp.sum(shares, axis=0)


def heaviest_path(edges):
    """`edges[t, i, j]` is the weight from node i of layer t to node j of the next."""
    best, _ = tb.scan(lambda best, layer: (MaxPlus()(best, layer), None), np.zeros((1, edges.shape[1])), edges)
    return np.max(best)


def decode(edges):
    """The weight of the heaviest path, and its node in each layer."""
    weight, used = tb.jit(tb.value_and_grad(heaviest_path))(edges)
    _, sources, targets = np.nonzero(used)
    return weight, [int(node) for node in (sources[0], *targets)]


if __name__ == "__main__":
    weight, path = decode(np.random.default_rng(0).normal(size=(12, 5, 5)))
    print(f"the heaviest path weighs {weight:.3f}: {path}")
