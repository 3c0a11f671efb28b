"""Writes version1_loops.tb. It must be run with the code of release 0.1.0, which wrote format version 1.

The file holds, by name, a program and some calls of it: the arguments, and the results or the name of the error.
"""

from pathlib import Path

import numpy as np
import optree

import tensorbackend as tb


def running(x, xs):
    return tb.scan(lambda c, row: (np.sin(c) * row + x, {"c": c, "sum": row.sum()}), x, xs)


def backwards(x, xs):
    return tb.scan(lambda c, rows: (c * 0.5 + rows[0] * rows[1], c[1:]), x, (xs, xs[::-1]), reverse=True)


def nested(x, xs):
    def outer(c, row):
        total, partial = tb.scan(lambda t, e: (t * 0.9 + e * c.sum(), t), 0.0, row)
        return np.tanh(c + partial), total

    return tb.scan(outer, x, xs)


def counted(x, xs):
    def step(u, _):
        u[1:-1] += 0.2 * (u[2:] - 2 * u[1:-1] + u[:-2])
        return u, None

    return tb.scan(step, x, length=xs.shape[0] * 2)[0], tb.scan(step, x, length=0)[0]


def masked(x, xs):
    kept = x[x > -0.9]

    def step(c, row):
        return c + np.sum(row[row > 0] ** 2) + np.sum(kept * c) * 0.1, kept * c

    return tb.scan(step, 1.0, xs)


def guarded(x, xs):
    return tb.scan(lambda c, row: (c + row[row > 0].max() + row[3], None), x[0], xs)[0]


def checkpointed(x, xs):
    return tb.scan(tb.checkpoint(lambda c, row: (np.sin(c * row) + x, c)), x, xs)


def halving(x, xs):
    return tb.while_loop(lambda s: np.sum(s[0] ** 2) > 0.1, lambda s: (s[0] * 0.5, s[1] + xs.sum()), (x, 0.0))


def never(x, xs):
    return tb.while_loop(lambda v: v.sum() > 100, lambda v: v - 1, x)


def masked_condition(x, xs):
    kept = xs[xs > 0]

    def turn(v):
        return v * 0.7 - np.sum(v[v > 0.2]) * 0.01 + kept.sum() * 1e-6

    last = tb.while_loop(lambda v: v[v > -0.5].max() > 0.1 + kept.sum() * 1e-3, turn, x)
    return last, last[last > 0] * 2, kept


def loops_in_a_condition(x, xs):
    def is_large(v):
        small = tb.while_loop(lambda w: np.sum(w[w > 0]) > 0.5, lambda w: w * 0.9, v)
        return tb.scan(lambda c, row: (c + abs(row * (v - small)).sum(), None), 0.0, xs)[0] > 0

    return tb.scan(lambda c, row: (tb.while_loop(is_large, lambda v: v * 0.5, c + row), c), x, xs)


def branching(x, xs):
    def step(c, row):
        return tb.cond(row.sum() > 0, lambda: np.sin(c) + row[row > 0].sum(), lambda: c * row), c

    return tb.cond(x[0] > 0, lambda: tb.scan(step, x, xs), lambda: (x * x, xs * x))


def equal_by_guard(x, xs):
    return tb.cond(x[0] > 0, lambda a, b: a * a, lambda a, b: b * b, x[x > -9], x[x < 9])


def loss_of(f):
    return lambda x, xs: sum(np.sum(np.sin(y)) for y in optree.tree_leaves(f(x, xs)))


def derivatives(f, *, forward_only=False):
    loss = loss_of(f)
    yield "jvp", lambda x, xs: tb.jvp(loss, (x, xs), (x, xs))
    if not forward_only:
        yield "grad", tb.grad(loss, argnums=(0, 1))
        yield "hvp", lambda x, xs: tb.hvp(lambda x: loss(x, xs), x, x)


def programs():
    specs = tb.Spec("float64", ["n"]), tb.Spec("float64", ["turns", "n"])
    scans = running, backwards, nested, counted, masked, guarded, checkpointed, branching, equal_by_guard
    for f in (*scans, halving, never, masked_condition, loops_in_a_condition):
        yield f.__name__, tb.trace(f, *specs)
    for f in (running, nested, masked, checkpointed, branching, halving, masked_condition):
        for name, derivative in derivatives(f, forward_only=f not in scans):
            if name != "hvp" or f in (running, branching):
                yield f"{name} of {f.__name__}", tb.trace(derivative, *specs)
    yield (
        "an int argument",
        tb.trace(lambda x, xs, k: tb.scan(lambda c, _: (c * x + k, c), x, length=k), *ARGUMENTS[0], 3),
    )


def arguments(turns, n, seed):
    rng = np.random.default_rng(seed)
    return rng.uniform(-1, 1, n), rng.uniform(-1, 1, (turns, n))


ARGUMENTS = [arguments(5, 6, 0), arguments(1, 4, 2), arguments(0, 5, 4), arguments(3, 2, 3)]
ARGUMENTS.append((np.full(4, -0.75), -np.ones((2, 4))))


def outcome(program, args):
    try:
        return tb.interpret(program, *args)
    except tb.TensorBackendError as error:
        return type(error).__name__


def calls(program):
    every = ARGUMENTS if len(program.inputs) == 2 else [(*ARGUMENTS[0], k) for k in (0, 4)]
    return [(args, outcome(program, args)) for args in every]


if __name__ == "__main__":
    tb.save(Path(__file__).with_suffix(".tb"), {name: (program, calls(program)) for name, program in programs()})
