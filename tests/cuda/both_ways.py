"""The law for CuPy programs: decorated, one gives and does what it did, with no more transfers or waits."""

import inspect
from collections import Counter

import cupy
import numpy as np

import tensorbackend as tb
from agreement import assert_same, real

ON_HOST = {
    "h": lambda seed: real(6, seed=seed + 10),
    "batch": lambda seed: real(4, 6, seed=seed + 20),
    "picks": lambda seed: np.array([4, 0, -1, seed]),
    "n": lambda seed: 6,
    "steps": lambda seed: 5 + seed,
    "a": lambda seed: 0.5 + seed,
}
ON_DEVICE = {
    "x": lambda seed: real(6, seed=seed),
    "y": lambda seed: real(6, seed=seed + 30),
    "w": lambda seed: real(6, 3, seed=seed + 40),
    "index": lambda seed: np.array([7, -8, 2, seed]),
}


def arguments(function, seed):
    """By the names of its parameters."""
    names = inspect.signature(function).parameters
    return [ON_HOST[name](seed) if name in ON_HOST else cupy.asarray(ON_DEVICE[name](seed)) for name in names]


def shown(obj):
    """With each device array as a tuple that `assert_same` can compare."""
    if isinstance(obj, cupy.ndarray):
        return "device", obj.device.id, obj.host.copy()
    if isinstance(obj, dict):
        return {key: shown(each) for key, each in obj.items()}
    return type(obj)(map(shown, obj)) if type(obj) in (tuple, list) else obj


def traffic(gpu):
    """Bytes each way, and waits."""
    totals = Counter()
    for entry in gpu.log.of("upload", "download", "wait"):
        totals[entry.kind] += 1 if entry.kind == "wait" else entry.size
    return totals


def both_ways(gpu, function, decorate=tb.jit, plain=None):
    """Gives the decorated function, and the traffic of its last call and of the plain one's."""
    decorated = decorate(function)
    for seed in range(3):
        outcomes, totals = [], []
        for each in decorated, plain or function:
            given = arguments(function, seed)
            gpu.log.clear()
            answer = each(*given)
            totals.append(traffic(gpu))
            outcomes.append(shown((answer, given)))
        assert_same(*outcomes)
    return decorated, *totals
