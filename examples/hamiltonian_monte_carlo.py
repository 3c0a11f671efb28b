"""Samples the posterior of a regression by Hamiltonian Monte Carlo.

The whole chain is under one decorator: the draws, the leapfrog steps with their gradients, and the decisions.
"""

import numpy as np

import tensorbackend as tb

NOISE = 0.5


def energy(weights, features, observed):
    """Minus the logarithm of the posterior, with a standard normal prior."""
    return 0.5 * np.sum(((features @ weights - observed) / NOISE) ** 2) + 0.5 * weights @ weights


@tb.jit
def chain(start, data, rng, count, step, leaps):
    """`count` samples, and the share of proposals that were accepted."""
    slope = tb.grad(energy)
    here, samples, accepted = start, [], 0
    for _ in range(count):
        momentum = rng.standard_normal(len(here))
        before = energy(here, *data) + 0.5 * momentum @ momentum
        there = here
        for _ in range(rng.integers(1, leaps)):
            there = there + 0.5 * step * momentum
            momentum = momentum - step * slope(there, *data)
            there = there + 0.5 * step * momentum
        if np.log(rng.random()) < before - energy(there, *data) - 0.5 * momentum @ momentum:
            here, accepted = there, accepted + 1
        samples.append(here)
    return np.stack(samples), accepted / count


def main():
    rng = np.random.default_rng(0)
    features = np.vander(np.linspace(-1, 1, 50), 5, increasing=True)
    observed = features @ [0.5, -1, 0, 2, 0.3] + rng.normal(0, NOISE, 50)
    warm, _ = chain(np.zeros(5), (features, observed), rng, 500, 0.05, 40)
    samples, share = chain(warm[-1], (features, observed), rng, 20_000, 0.05, 40)
    print(f"accepted {share:.0%} of {len(samples)} proposals")
    for power, (mean, spread) in enumerate(zip(samples.mean(axis=0), samples.std(axis=0), strict=True)):
        print(f"weight of x**{power}: {mean:6.3f} +- {spread:.3f}")
    return features, observed, samples


if __name__ == "__main__":
    main()
