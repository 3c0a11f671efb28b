"""A loop whose turns are held to be independent gives the same in any order."""

import linecache
import random

import numpy as np
import pytest

import tensorbackend as tb
from tensorbackend.compiler.routines import bodies

INDICES = [
    "i",
    "i + 1",
    "2 * i",
    "2 * i + 1",
    "2 * i + 2",
    "n - i",
    "j",
    "i + j",
    "i * m + j",
    "i * m + j + 1",
    "i // 2",
    "3",
]
SOURCE = """
def function(out, x, order=range):
    out, (n, m) = out.copy(), x.shape
    for i in order(n):
        {first}
        for j in range(m):
            if x[i, j] > -1:
                {second}
    return out
"""


def random_function(seed):
    rng = random.Random(seed)
    near = rng.randrange(len(INDICES) - 1)

    def element(has_j):
        rows = [index for index in INDICES[near : near + 2] if has_j or "j" not in index] or ["i"]
        axes = [rng.choice(rows), rng.choice(["0", "j", "i"] if has_j else ["0", "1", "2:4"])]
        return f"out[{', '.join(axes[:: -1 if seed % 2 else 1])}]"

    first = rng.choice(["pass", "pass", f"{element(False)} += x[i, 0]", f"{element(False)} = i"])
    source = SOURCE.format(first=first, second=f"{element(True)} = {element(True)} * 0.5 + x[i, j]")
    name, scope = f"<independence {seed}>", {}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), scope)
    return scope["function"]


@pytest.mark.parametrize("seed", range(24))
def test_independent_turns_can_be_reversed(seed, monkeypatch):
    verdicts, decide = [], bodies.turns_are_independent
    monkeypatch.setattr(bodies, "turns_are_independent", lambda *given: verdicts.append(decide(*given)) or verdicts[-1])
    function, rng = random_function(seed), np.random.default_rng(seed)
    out, x = rng.standard_normal((60, 60)), rng.standard_normal((7, 6))
    tb.compile(tb.trace(function, out, x)).describe()
    if verdicts[-1]:
        np.testing.assert_array_equal(function(out, x, lambda n: reversed(range(n))), function(out, x))
