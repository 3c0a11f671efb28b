"""Seeded random programs that move values between the host and a device agree with plain CuPy."""

import linecache
import random
import time

import cupy
import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same
from cuda.both_ways import arguments, shown

# D and H stand for any variable with an array on that side, N for one with a number, and I for an index.
STATEMENTS = [
    *("D = D * 0.5 + cupy.sin(D)", "D = cupy.asarray(H) - D", "D = D * H[I]", "D = D / (1 + N * N)", "D = D[picks6]"),
    *("D = cupy.zeros(n) + N", "D = D[::-1]", "D = D - D.mean()", "D = cupy.asarray(np.arange(n) * N)", "D = D"),
    *("H = H * 0.5 + np.cos(H)", "H = D.get()", "H = cupy.asnumpy(D * 2) + H", "H = np.full(n, N)", "H = np.sort(H)"),
    *("H = H[::-1]", "H = H * N", "H = np.zeros(n)", "H = H.copy()", "D = D.copy()"),
    *("D[I] = N", "D[1:] += D[:-1] * 0.5", "D[...] = cupy.asarray(H)", "D[D > 0.5] = N", "D[I] = H[I]", "D *= 0.5"),
    *("H[I] = N", "H[I] = D[I]", "H[:3] = D[3:].get()", "H *= 0.5", "H[H < 0] = N", "D[H > 0] = 0.25"),
    *("N = float(D.sum())", "N = float(H.max())", "N = D[I].item() * 0.5", "N = N / (N * N + 1)"),
    *("N = float(len(D[D > 0]))", "N = float(H[: int((D > 0).sum())].sum())", "N = float(D[: len(H[H > 0])].sum())"),
    *("time.time()", "kept.append(D.max())", "kept.append(H[I])", "kept.append(N)", "kept.append(D.get())"),
    "H[int((D > 0).sum()) + 2] = 1",
]
BLOCKS = ["for _ in range(steps):", "for _ in range(2):", "if D.sum() > 0:", "if H[I] > 0:", "with stream:"]
NAMES = {"D": ["x", "y", "z"], "H": ["h", "g"], "N": ["a", "b"], "I": ["0", "2", "-1"]}


def program(seed):
    choose = random.Random(seed)

    def spelled(text):
        return "".join(choose.choice(NAMES[letter]) if letter in NAMES else letter for letter in text)

    def block(length, depth):
        for _ in range(length):
            if depth < 2 and choose.random() < 0.12:
                yield spelled(choose.choice(BLOCKS))
                yield from ("    " + line for line in block(choose.randint(1, 3), depth + 1))
            else:
                yield spelled(choose.choice(STATEMENTS))

    lines = ["z, g, b, kept, picks6 = cupy.ones(n), np.ones(n), 0.5, [], np.arange(n) * 5 % n", *block(10, 0)]
    text = "\n    ".join(["def f(x, y, h, n, steps, a):", *lines, "return x, y, z, h, g, a, b, kept\n"])
    name = f"<sides {seed}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope = {"np": np, "cupy": cupy, "time": time, "stream": cupy.cuda.Stream(), "__name__": __name__}
    exec(compile(text, name, "exec"), scope)
    return scope["f"], text


def outcome(function, given):
    try:
        answer = function(*given)
    except IndexError:
        return "IndexError", shown(given)
    identities = [[ours is theirs for theirs in given[:3]] for ours in answer[:5]]
    return shown((answer, given)), identities


def agrees(seed):
    function, text = program(seed)
    print(text)
    jitted = tb.jit(function)
    for data in range(3):
        assert_same(*[outcome(each, arguments(function, data)) for each in (jitted, function)])
    return jitted


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_agrees(gpu, backend, monkeypatch, seed):
    # The stages are what is tested here, and building their kernels would take most of the time.
    monkeypatch.setattr(type(backend), "_engine", lambda *_: None)
    agrees(seed)
