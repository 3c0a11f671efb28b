"""Seeded random programs with nested loops, branches, exits, views and writes.

    source = program(seed)                        # or program(seed, FEATURES - {"prints"})
    expected = outcome(function(source), seed, size)
    assert outcome(jit(function(source)), seed, size) == expected

Every operation is exact in IEEE arithmetic and in a fixed order, so any faithful execution gives the same bits. All
loops end. Most calls return; some raise an IndexError, a ZeroDivisionError, or an error of their own.
"""

import builtins
import contextlib
import hashlib
import io
import linecache
import random
import re
import warnings

import numpy as np

FEATURES = frozenset(
    (
        *("while", "iterators", "branches", "logic", "jumps", "else", "returns", "raises", "errors", "helpers"),
        *("python numbers", "mixed types", "writes", "slices", "views", "swaps", "lists", "comprehensions"),
        *("attributes", "prints"),
    )
)
"""Without any, a program is `for` loops over ranges, which compute NumPy scalars from the elements of arrays.

"python numbers" starts variables as Python's own. "mixed types" lets one hold an int in one turn and a float in the
next. "errors" allows indices and divisors that may fail.
"""
SIZES = (3, 5, 9)

# A row is a template, and the features that it needs. In a template, `{kind}` is a random expression of that kind.
# `x` and `y` are vectors of one length, as are `a`, `b` and the ints `p`; `m` is a matrix with as many rows, and 3
# columns; `n` is an int from 0 to 4, `w` one from 1 to 3, and `h` a float.
EXPRESSIONS = {
    "float": [
        *(("{vector}[{index}]", ""),) * 3,
        *(("m[{index}, {column}]", ""), ("({float} + {float})", ""), ("({float} - {float})", "")),
        *(("({float} * {small})", ""), ("({float} / (1.5 + abs({float})))", ""), ("({float} + {int})", "")),
        *(("min({float}, {float})", ""), ("max({float}, {small})", ""), ("abs({float})", ""), ("(-{float})", "")),
        *(("float({float})", "python numbers"), ("({int} / 4)", "python numbers"), ("{int}", "mixed types")),
        *(("({float} if {test} else {float})", "logic"), ("({float} or {float})", "logic")),
        *(("limited({float}, {float})", "helpers"), ("first_above({vector}, {float})", "helpers")),
        *(("state.total", "attributes"), ("m[{index}][{column}]", "views"), ("{vector}[::-1][{index}]", "views")),
        *(("(kept[-1] if kept else {float})", "lists, logic"), ("(h / float({int} - 3))", "errors, python numbers")),
        ("sum(e * {small} for e in {vector} if e > {small})", "comprehensions, mixed types"),
        ("sum({vector}[c] * {small} for c in range(len(x)))", "comprehensions"),
        ("max(abs(e - {float}) for e in {vector})", "comprehensions"),
    ],
    "int": [
        *(("p[{index}]", ""), ("({int} + {int})", ""), ("({int} - {digit})", ""), ("({int} * {digit} % 11)", "")),
        *(("({int} // 2)", ""), ("min({int}, {int})", ""), ("abs({int})", ""), ("q[{index}, {column}]", "")),
        *(("int(p[{index}])", "python numbers"), ("({int} if {test} else {int})", "logic")),
        *(("({int} and {int})", "logic"), ("state.count", "attributes"), ("len(kept)", "lists")),
        *(("halvings({int})", "helpers"), ("(7 // int({int} - 4))", "errors, python numbers")),
        ("sum(1 for e in {vector} if e > {float})", "comprehensions"),
    ],
    "test": [
        *(("{float} < {float}", ""), ("{float} >= {small}", ""), ("{int} % 2 == 0", ""), ("{int} > {digit}", "")),
        *(("({test} and {test})", "logic"), ("({test} or {test})", "logic"), ("not {test}", "logic")),
        *(("-1 < {float} <= {float}", "logic"), ("{int} % 3", "logic")),
        *(("any(e > {float} for e in {vector})", "comprehensions"), ("all(e < 4 for e in p)", "comprehensions")),
    ],
    "array": [
        *(("{vector} * {small} + {float}", ""), ("{vector} - {vector}", ""), ("{vector}.copy()", "")),
        *(("{vector}[::-1]", "views"), ("m[:, {column}]", "views"), ("{vector}", "swaps")),
        *(("({vector} if {test} else {vector})", "swaps, logic"), ("smoothed({vector}, {small})", "helpers, writes")),
        ("np.array([{vector}[c] * {small} + {float} for c in range(len(x))])", "comprehensions"),
    ],
}
STATEMENTS = [
    *(("{float variable} = {float}", ""), ("{float variable} += {float}", "")) * 2,
    *(("{int variable} = {int} % 50", ""), ("{int variable} += 1", ""), ("{array variable} = {array}", "")),
    *(("s, t = t, {float}", ""), ("{vector}[{index}] = {float}", "writes"), ("{vector}[{index}] += {float}", "writes")),
    *(("m[{index}, {column}] -= {float}", "writes"), ("p[{index}] = {int} % 5", "writes")),
    *(("{vector}[1:] = {vector}[:-1] * {small}", "writes, slices"), ("{vector}[:{index}] = {float}", "writes, slices")),
    *(("{vector}[{index}:] *= {small}", "writes, slices"), ("m[{index}] = m[{index}] + {float}", "writes, slices")),
    ("cut = {index}\n{vector}[:cut] += {vector}[:cut] * {small}", "writes, slices"),
    ("{float variable} += len({vector}[{index}:])", "slices"),
    ("view = {vector}[1:]\nview[0] = {float}", "writes, views"),
    ("view = m[{index}]\nview *= {small}\n{float variable} = view[{column}]", "writes, views"),
    *(
        ("a, b = b, a", "swaps"),
        ("{array variable} *= {small}", "writes"),
        ("nudge({vector}, {float})", "helpers, writes"),
    ),
    *(("kept.append({float})", "lists"), ("frames.append({vector} + {small})", "lists")),
    *(("state.total += {float}", "attributes"), ("state.count += 1", "attributes")),
    *(("state.u = {array}", "attributes"), ("state.add({float})", "attributes, helpers")),
    *(("print('at', {int}, {float})", "prints"), ("print(f'{({float}):.3f}')", "prints")),
    ("assert {float} < 4 or {test}, 'too large'", "raises"),
    ("if {float} > 3:\n    raise ValueError(f'at {({int})}')", "raises"),
]
# The head of a loop, and the variables that it gives. `#` stands for a number that is the loop's own.
LOOPS = [
    *(("for i# in range(len(x)):", ""), ("for i# in range(1, len(x) - 1):", ""), ("for i# in range(3):", "")),
    *(("for j# in range(n):", ""), ("for i# in range(0, len(x), w):", ""), ("for i# in range({index} % len(x)):", "")),
    *(("for i# in range(len(x) - 1, -1, -2):", ""), ("for j# in range({int} % 4, -2, -w):", "")),
    *(("for e# in {vector}:", "iterators"), ("for j# in p:", "iterators"), ("for row# in m:", "iterators")),
    *(("for i#, e# in enumerate({vector}):", "iterators"), ("for e#, j# in zip({vector}, p):", "iterators")),
    *(("for i# in reversed(range(len(x))):", "iterators"), ("for e# in reversed({vector}):", "iterators")),
    ("for i#, (e#, f#) in enumerate(zip({vector}[1:], {vector})):", "iterators, slices"),
    ("for e# in ({float}, {float}):", "iterators"),
    ("j# = 0\nwhile j# < n + 2:\n    j# += 1", "while"),
    ("j# = 0\nwhile j# < 5 and {test}:\n    j# += 1", "while, logic"),
    ("e# = 4.0 + h\nwhile e# > 1:\n    e# = e# / 2", "while"),
    ("j# = n\nwhile True:\n    j# -= 1\n    if j# < 0:\n        break", "while, jumps"),
]
_GIVEN = {"i": ("index", "int"), "j": ("int",), "e": ("float",), "f": ("float",), "row": ()}

PRELUDE = """\
import numpy as np


def limited(a, b):
    if a * b <= 0:
        return 0.0 * a
    return a if abs(a) < abs(b) else b


def first_above(v, level):
    for e in v:
        if e > level:
            return e
    return v[0]


def halvings(k):
    count = 0
    while k > 1:
        k, count = k // 2, count + 1
    return count


def smoothed(v, weight):
    out = v.copy()
    for i in range(1, len(v)):
        out[i] += weight * out[i - 1]
    return out


def nudge(v, by):
    if by > 0:
        v[0] += by


class State:
    def __init__(self, u):
        self.u, self.total, self.count = u, u[0], 0

    def add(self, amount):
        if amount > 0:
            self.count += 1
        self.total = self.total * 0.5 + amount


"""


class _Writer:
    def __init__(self, seed, features):
        self.random, self.features, self.serial = random.Random(seed), features, 0
        self.names = {"float": ["s", "t", "h"], "int": ["k", "r", "n"], "index": ["0", "1", "-1"]}
        """Those in scope here. Each is sure to have a value."""

    def has(self, needs):
        return all(need in self.features for need in needs.split(", ") if need)

    def pick(self, rows):
        return self.random.choice([template for template, needs in rows if self.has(needs)])

    def filled(self, template, depth=2):
        return re.sub(r"\{([a-z ]+)\}", lambda found: self.expression(found[1], depth), template)

    def expression(self, kind, depth):
        choice, chance = self.random.choice, self.random.random()
        fixed = {
            "small": ["0.5", "-0.25", "0.75", "0.1"],
            "digit": "123",
            "column": ["0", "1", "-1", "w - 1"],
            "vector": ["x", "y", "a", "b", *(["state.u"] if self.has("attributes") else [])],
            "float variable": "st",
            "int variable": "kr",
            "array variable": "ab",
        }
        if kind in fixed:
            return choice(fixed[kind])
        if kind == "index":
            if chance < 0.02 and self.has("errors"):
                return f"{choice(self.names['int'])} + 1"
            return f"{self.expression('int', depth - 1)} % len(x)" if chance < 0.2 else choice(self.names[kind][-4:])
        if kind in self.names and (depth <= 0 or chance < 0.3):
            return choice(self.names[kind])
        rows = EXPRESSIONS[kind] if depth > 0 else EXPRESSIONS[kind][:3]
        return self.filled(self.pick(rows), depth - 1)

    def suite(self, depth, in_loop, least=1):
        """What it defines is forgotten at its end, since it may not have run."""
        outer = {kind: list(names) for kind, names in self.names.items()}
        lines = [line for _ in range(self.random.randint(least, least + 2)) for line in self.statement(depth, in_loop)]
        self.names = outer
        return ["    " + line for line in lines]

    def statement(self, depth, in_loop):
        chance = self.random.random()
        if depth > 0 and chance < (0.2 if in_loop else 0.5):
            return self.loop(depth, in_loop)
        if depth > 0 and chance < (0.5 if in_loop else 0.6) and self.has("branches"):
            return self.branch(depth, in_loop)
        if 0.6 < chance < 0.7 and (jump := self.jump(in_loop)):
            return [self.filled("if {test}:"), *jump]
        if chance > 0.9:
            self.serial += 1
            line = f"v{self.serial} = {self.expression('float', 2)}"
            self.names["float"].append(f"v{self.serial}")
            return [line]
        return self.filled(self.pick(STATEMENTS)).splitlines()

    def jump(self, in_loop):
        jumps = ["break", "continue"] * 2 if in_loop and self.has("jumps") else []
        if self.has("returns") and self.random.random() < 0.5:
            jumps.append(self.result())
        return ["    " + self.random.choice(jumps)] if jumps else []

    def branch(self, depth, in_loop):
        heads = ["if {test}:", *self.random.choice([[], [], ["else:"], ["elif {test}:"], ["elif {test}:", "else:"]])]
        lines = []
        for head in heads:
            lines += [self.filled(head), *self.suite(depth - 1, in_loop)]
            lines += self.jump(in_loop) if self.random.random() < 0.2 else []
        return lines

    def loop(self, depth, in_loop):
        self.serial += 1
        serial, template = str(self.serial), self.pick(LOOPS)
        outer = {kind: list(names) for kind, names in self.names.items()}
        lines = self.filled(template.replace("#", serial), 1).splitlines()
        for letter in dict.fromkeys(re.findall(r"(\w+)#", template)):
            for kind in _GIVEN[letter]:
                self.names[kind].append(letter + serial)
        self.names["float"] += [f"row{serial}[1]"] if "row#" in template else []
        lines += self.suite(depth - 1, True, least=2)
        self.names = outer
        if self.has("else") and self.random.random() < 0.2:
            lines += ["else:", *self.suite(depth - 1, in_loop)]
        return lines

    def result(self):
        return "return s, t, k, r, a, b" + (", state.total, state.count, state.u" if self.has("attributes") else "")

    def function(self, depth):
        starts = ["s, t, k, r = x[0], y[1], p[0], p[1]"]
        starts += ["s, t, k, r = 0.0, h, 0, n", "s, t, k, r = 1.0, y[0], p[0], 1"] if self.has("python numbers") else []
        starts += ["s, t, k, r = 0, 1, 0, p[1]"] if self.has("mixed types") else []
        lines = [self.random.choice(starts), "a, b = x + 1.0, y" if self.has("swaps") else "a, b = x + 1.0, y * 0.5"]
        lines += ["kept, frames = [], [x * 1.0]"] if self.has("lists") else []
        lines += ["state = State(y - x)"] if self.has("attributes") else []
        lines += self.loop(depth, False)
        lines += [line for _ in range(self.random.randint(0, 2)) for line in self.statement(depth, False)]
        lines.append(self.result() + (", np.array(kept, float), np.stack(frames)" if self.has("lists") else ""))
        return "def f(x, y, m, p, q, h, n, w):\n" + "".join(f"    {line}\n" for line in lines)


def program(seed, features=FEATURES, depth=3):
    """The text of a module that defines `f`, whose constructs nest up to `depth` deep."""
    return PRELUDE + _Writer(seed, frozenset(features)).function(depth)


def function(source):
    """A new `f`, whose source `linecache` can find."""
    filename = f"<random loops {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    scope = {"__name__": "random_loops_program", "__builtins__": dict(vars(builtins))}
    exec(compile(source, filename, "exec"), scope)
    return scope["f"]


def arguments(seed, size):
    """New arguments for `f`, with vectors of length `size`, which is at least 3."""
    rng = np.random.default_rng([seed, size])
    floats = rng.standard_normal(size), rng.standard_normal(size), rng.standard_normal((size, 3))
    ints = rng.integers(0, 5, size), rng.integers(-3, 6, (size, 3))
    return *floats, *ints, float(rng.uniform(-1, 2)), int(rng.integers(0, 5)), int(rng.integers(1, 4))


def outcome(f, seed, size):
    """All that a call shows, in a form that `==` compares exactly: types, bits, errors, writes and prints."""
    given = arguments(seed, size)
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(overflow|invalid value|divide by zero) encountered", RuntimeWarning)
        try:
            returned = f(*given)
        except (IndexError, ZeroDivisionError, ValueError, AssertionError) as error:
            returned, raised = (), (type(error), str(error))
        else:
            raised = None
    return {
        "returned": [_exactly(value) for value in returned],
        "is an argument": [type(value) is np.ndarray and any(value is x for x in given) for value in returned],
        "raised": raised,
        "arguments": [_exactly(value) for value in given[:5]],
        "printed": printed.getvalue(),
    }


def _exactly(value):
    """A float's `repr` has all its bits, but for those of a NaN."""
    array = np.asarray(value)
    return type(value).__name__, array.dtype.name, array.shape, repr(array.tolist())
