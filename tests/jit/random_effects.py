"""Seeded random programs that mix array code with effects, outside calls, decisions on data and errors."""

import collections
import contextlib
import functools
import io
import linecache
import logging
import queue
import random
import threading
import types

import numpy as np

VECTORS = ["x", "y", "a", "b", "state.u", "GRID", "table['v']"]
NUMBERS = ["s", "t", "state.time", "dt", "total", "table['n']", "COUNT", "slots[1]"]

EXPRESSIONS = {
    "vector": [
        *("{vector} * 0.5 + {number}", "np.tanh({vector})", "{vector}[::-1]", "np.roll({vector}, 1) - {vector}"),
        *("{vector}.copy()", "np.where({vector} > 0, {vector}, {number})", "np.zeros(len(x))", "{vector}"),
        *("rng.standard_normal(len(x))", "foreign_sort({vector})", "same({vector})", "helper({vector})"),
        *("Box({vector}).doubled()", "apply(lambda v: v + {number}, {vector})", "unbox(Box({vector}))"),
    ],
    "number": [
        *("float({vector}[0])", "{vector}.sum() / 7", "{number} * 0.5", "rng.random()", "jobs.get() / 100"),
        *(
            "len(history) / 10",
            "{vector}[{vector} > 0].sum()",
            "k / 3",
            "state.energy",
            "float('{{:.1f}}'.format({number}))",
        ),
        *("len(foreign_sort({vector})[:k]) * 0.1", "(history[-1] if history else 0.0)"),
    ],
    "condition": ["{vector}[0] > 0", "{number} > 0.3", "k % 2", "jobs.get() % 3 == 0", "len(x) > 4", "flag.is_set()"],
}
STATEMENTS = [
    *("a = {vector}", "b = {vector}", "s = {number}", "t = {number}", "a = {vector}", "s = {number}"),
    *("x += {number}", "y[1:] = {vector}[:-1]", "a[0] = {number}", "GRID[GRID < 0] = {number}", "b *= 0.5"),
    *("state.u = {vector} + 0", "state.time += 0.25", "table['n'] = {number}", "table['v'] = {vector} * 1"),
    *("COUNT += 1", "total = total / 2 + {number}", "slots[k % 3] = {number}", "state.advance({number})"),
    *("history.append(float({number}))", "frames.append({vector})", "recent.append({number})", "del history[5:]"),
    *("print('at', k, np.round({vector}, 3))", 'print(f"{{{number}:.4f}} of {{len(x)}}")'),
    *(
        "log.warning('step %d: %.3f', k, {number})",
        "out.write('%.3f\\n' % ({number}))",
        "print(state.time, slots[0] > 0)",
    ),
    *("negate({vector})", "meddle()", "keep(mine)", "mine.append({number})", "s = sum(mine) * 0.1", "flag.set()"),
    *("apply(bump, {number})", "s = x[int(abs({number}) * 5)]", "s = np.linalg.cholesky(np.eye(1) * {number})[0, 0]"),
    *("s = 1 / k", "fail_if({condition})", "a = np.asarray({vector}).view(np.int64).view(np.float64) + 0"),
]
BLOCKS = [
    "if {condition}:\n{block}",
    "if {condition}:\n{block}\nelse:\n{block}",
    "if {condition}:\n    raise ValueError(f'at {{k}}')",
    "if {condition}:\n    return {number}, {vector}",
    "for _ in range(2):\n{block}",
    "with section:\n{block}",
    "try:\n{block}\nexcept (IndexError, KeyError, ValueError):\n{block}",
    "try:\n{block}\nfinally:\n{block}",
]
TEMPLATE = """
def make():
    total = 0.0

    @outside
    def meddle():
        nonlocal total
        global COUNT
        total += 1
        COUNT += 2
        state.time -= 1
        GRID[-1] += 1
        table["n"] = 0.5
        for items in kept:
            items.append(0.25)

    def helper(v):
        return v * state.time + total

    def function(x, y, k, dt):
        nonlocal total
        global COUNT
        a, b, s, t, mine = x * 2, y[::-1], 0.0, 1.0, [0.5]

        def bump(step):
            nonlocal t
            t += step

{body}
        return a, s, t, mine

    return function, lambda: total
"""


def _fill(template, rng, depth=0):
    class Parts(dict):
        def __missing__(self, kind):
            if kind == "block":
                return _indented(_block(rng, depth + 1))
            names = {"vector": VECTORS, "number": NUMBERS}.get(kind)
            if names and (depth > 1 or rng.random() < 0.55):
                return rng.choice(names)
            return f"({_fill(rng.choice(EXPRESSIONS[kind]), rng, depth + 1)})"

    return template.format_map(Parts())


def _block(rng, depth):
    count = rng.randint(4, 9) if depth == 0 else rng.randint(1, 3)
    return "\n".join(
        _fill(rng.choice(BLOCKS), rng, depth)
        if depth < 2 and rng.random() < 0.25
        else _fill(rng.choice(STATEMENTS), rng)
        for _ in range(count)
    )


def _indented(text, by=4):
    return "\n".join(" " * by + line for line in text.splitlines())


def source_of(seed):
    return TEMPLATE.replace("{body}", _indented(_block(random.Random(seed), 0), 8))


outside = functools.lru_cache(maxsize=0)
"""No trace looks inside one of these."""


class State:
    def __init__(self, n):
        self.u, self.time = np.linspace(-1, 1, n), 0.0

    @property
    def energy(self):
        return np.mean(self.u**2)

    def advance(self, dt):
        self.u[1:] += 0.1 * dt
        self.time += 0.125


class Box:
    def __init__(self, held):
        self.held = held

    def doubled(self):
        return self.held * 2


class Section:
    def __init__(self):
        self.seen = []

    def __enter__(self):
        outside(self.seen.append)("in")

    def __exit__(self, kind, *_):
        outside(self.seen.append)(kind is None)


def _fail_if(condition):
    if condition:
        raise KeyError("outside")


class World:
    """A program with all that it can reach."""

    def __init__(self, seed, n, *, has_source=True):
        jobs, self.text, kept = queue.Queue(), io.StringIO(), collections.deque(maxlen=2)
        for job in range(5000):
            jobs.put(job)
        log = logging.Logger("random")
        log.addHandler(logging.StreamHandler(self.text))
        self.scope = scope = {
            "np": np,
            "outside": outside,
            "Box": Box,
            "log": log,
            "out": self.text,
            "jobs": jobs,
            "kept": kept,
            "state": State(n),
            "GRID": np.cos(np.arange(n)),
            "COUNT": 0,
            "table": {"n": 0.25, "v": np.ones(n)},
            "history": [],
            "frames": [],
            "recent": collections.deque(maxlen=3),
            "slots": [0.0, 1.0, 2.0],
            "rng": np.random.default_rng(seed),
            "flag": threading.Event(),
            "section": Section(),
            "foreign_sort": outside(np.sort),
            "same": outside(lambda v: v),
            "negate": outside(lambda v: np.negative(v, out=v)),
            "apply": outside(lambda f, v: f(v)),
            "unbox": outside(lambda box: box.held + 1),
            "keep": outside(kept.append),
            "fail_if": outside(_fail_if),
            "__name__": "random_program",
        }
        source, filename = source_of(seed), f"<random program {seed}{' with no source' * (not has_source)}>"
        if has_source:
            linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
        exec(compile(source, filename, "exec"), scope)
        self.function, self._total = scope["make"]()

    def call(self, function, *args):
        """What the user sees of a call."""
        with contextlib.redirect_stdout(self.text):
            try:
                answer = function(*args)
            except (ArithmeticError, LookupError, ValueError) as error:
                answer = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins").__name__
        scope = types.SimpleNamespace(**self.scope)
        held = [scope.GRID, scope.COUNT, scope.table, scope.history, scope.frames, list(scope.recent), scope.slots]
        held += [vars(scope.state), self._total(), list(scope.kept), scope.section.seen, scope.flag.is_set()]
        return answer, args, held, scope.jobs.qsize(), scope.rng.bit_generator.state, self.text.getvalue()
