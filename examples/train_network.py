"""Train a small network on two interlocked spirals. The parameters are the caller's, and a step is a pure function."""

from itertools import pairwise

import numpy as np

import tensorbackend as tb


def spirals(count, rng):
    """Points, and for each the spiral that it lies on."""
    labels, angle = np.arange(count) % 2, rng.uniform(1, 3 * np.pi, count)
    points = np.stack([angle * np.cos(angle + np.pi * labels), angle * np.sin(angle + np.pi * labels)], axis=1)
    return (points + rng.normal(0, 0.2, points.shape)) / 3, labels


def initial_layers(widths, rng):
    return [
        {"weights": rng.normal(0, inputs**-0.5, (inputs, outputs)), "bias": np.zeros(outputs)}
        for inputs, outputs in pairwise(widths)
    ]


def scores(layers, x):
    for layer in layers[:-1]:
        x = np.tanh(x @ layer["weights"] + layer["bias"])
    return x @ layers[-1]["weights"] + layers[-1]["bias"]


def cross_entropy(layers, points, labels):
    z = scores(layers, points)
    z = z - np.max(z, axis=1, keepdims=True)
    return np.mean(np.log(np.sum(np.exp(z), axis=1)) - z[np.arange(len(labels)), labels])


def blend(a, trees, b, others):
    """`a * trees + b * others`, array by array."""
    return [{name: a * one[name] + b * other[name] for name in one} for one, other in zip(trees, others, strict=True)]


@tb.jit
def step(layers, velocity, points, labels, rate):
    """One step of gradient descent with momentum, compiled as a whole."""
    loss, gradient = tb.value_and_grad(cross_entropy)(layers, points, labels)
    velocity = blend(0.9, velocity, 1, gradient)
    return blend(1, layers, -rate, velocity), velocity, loss


def main():
    rng = np.random.default_rng(0)
    layers = initial_layers([2, 32, 32, 2], rng)
    velocity = blend(0, layers, 0, layers)
    points, labels = spirals(400, rng)
    for turn in range(1001):
        layers, velocity, loss = step(layers, velocity, points, labels, 0.2 / (1 + turn / 500))
        if turn % 200 == 0:
            print(f"step {turn:4}: loss {loss:.4f}")
    points, labels = spirals(1000, rng)
    accuracy = np.mean(np.argmax(scores(layers, points), axis=1) == labels)
    print(f"right on {accuracy:.1%} of new points")
    return accuracy


if __name__ == "__main__":
    main()
