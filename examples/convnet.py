"""Teach a small convolutional network to tell shapes apart. The whole training loop is NumPy under one decorator."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tensorbackend as tb

SIDE = 12
SHAPES = ("ring", "disc", "cross")


def pictures(count, rng):
    """Noisy pictures, each with one shape of some size somewhere, and the numbers of those shapes."""
    labels, radius = rng.integers(len(SHAPES), size=count), rng.uniform(2.5, 3.5, (count, 1, 1))
    y, x = np.indices((SIDE, SIDE))[:, None] - rng.uniform(3.5, SIDE - 4.5, (2, count, 1, 1))
    distance = np.hypot(y, x)
    drawn = [
        abs(distance - radius) < 0.7,
        distance < radius,
        (distance < radius + 1) & (np.minimum(abs(y), abs(x)) < 0.7),
    ]
    return np.choose(labels[:, None, None], drawn) + rng.normal(0, 0.2, distance.shape), labels


def initial_weights(rng, channels=8):
    shapes = {
        "first": (1, 3, 3, channels),
        "second": (channels, 3, 3, 2 * channels),
        "last": (2 * channels, len(SHAPES)),
    }
    weights = {name: rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape) for name, shape in shapes.items()}
    return weights | {f"{name} bias": np.zeros(shape[-1]) for name, shape in shapes.items()}


def convolved(images, kernels):
    """From `[picture, y, x, channel]` and `[channel, dy, dx, new channel]`."""
    return np.tensordot(sliding_window_view(images, (3, 3), axis=(1, 2)), kernels, 3)


def pooled(images):
    """The largest in each square of 2 by 2."""
    count, height, width, channels = images.shape
    return images.reshape(count, height // 2, 2, width // 2, 2, channels).max(axis=(2, 4))


def scores(weights, images):
    x = pooled(np.maximum(convolved(images[..., None], weights["first"]) + weights["first bias"], 0))
    x = np.maximum(convolved(x, weights["second"]) + weights["second bias"], 0).mean(axis=(1, 2))
    return x @ weights["last"] + weights["last bias"]


def cross_entropy(weights, images, labels):
    z = scores(weights, images)
    z = z - z.max(axis=1, keepdims=True)
    return np.mean(np.log(np.exp(z).sum(axis=1)) - z[np.arange(len(labels)), labels])


@tb.jit
def train(weights, images, labels, rng, steps, batch=32, rate=0.02):
    """Adam on random batches. It gives the new weights, and the loss at each step."""
    weights = dict(weights)
    mean = {name: np.zeros_like(w) for name, w in weights.items()}
    square = {name: np.zeros_like(w) for name, w in weights.items()}
    losses = np.zeros(steps)
    for step in range(1, steps + 1):
        chosen = rng.integers(len(labels), size=batch)
        losses[step - 1], gradient = tb.value_and_grad(cross_entropy)(weights, images[chosen], labels[chosen])
        for name, slope in gradient.items():
            mean[name] = 0.9 * mean[name] + 0.1 * slope
            square[name] = 0.999 * square[name] + 0.001 * slope**2
            spread = np.sqrt(square[name] / (1 - 0.999**step)) + 1e-8
            weights[name] = weights[name] - rate * mean[name] / (1 - 0.9**step) / spread
    return weights, losses


def main():
    rng = np.random.default_rng(0)
    weights, losses = train(initial_weights(rng), *pictures(2000, rng), rng, 300)
    for start in range(0, len(losses), 50):
        print(f"steps {start:3} on: loss {losses[start : start + 50].mean():.4f}")
    images, labels = pictures(1000, rng)
    accuracy = np.mean(scores(weights, images).argmax(axis=1) == labels)
    print(f"right on {accuracy:.1%} of new pictures")
    return accuracy


if __name__ == "__main__":
    main()
