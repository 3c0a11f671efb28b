"""Random nests of every way to leave a statement. Each read is logged, so a variable that is emptied too soon shows."""

import random
from contextlib import suppress

import pytest

from rewriter.flows import Forgetful, defined, rewrite_all

# `V` is a variable, `C` a condition that is tossed for, `N` a new number, and `...` a suite.
SIMPLE = [
    *["V = N"] * 6,
    "note(V)",
    "note(V)",
    "V += N",
    "del V",
    "note(C and (V := N))",
    "note([V for _ in 'a' if C])",
]
LEAVING = ["return V", "raise KeyError", "assert C", "1 / C"]
COMPOUND = [
    *(["if C:"], ["if C:", "else:"], ["if C and note(V):", "elif (V := N) and C:", "else:"]),
    *(["for V in range(2 * C):"], ["for _ in 'ab':", "else:"], ["while C:"], ["while (V := N) and C:", "else:"]),
    *(["try:", "except KeyError:"], ["try:", "except ArithmeticError as V:", "except Exception:", "else:"]),
    *(["try:", "finally:"], ["try:", "except KeyError:", "else:", "finally:"], ["with suppress(KeyError):"]),
]


def suite(rng, depth, in_loop):
    lines = []
    for _ in range(rng.randint(1, 3)):
        chance = rng.random()
        if depth and chance < 0.45:
            for head in rng.choice(COMPOUND):
                lines += [head, *suite(rng, depth - 1, in_loop or head.startswith(("for", "while")))]
        else:
            lines.append(rng.choice(SIMPLE if chance < 0.8 else LEAVING + ["break", "continue"] * 2 * in_loop))
    return [" " + line for line in lines]


def program(seed):
    rng = random.Random(seed)
    text = "\n".join(["def f():", " a = b = c = 0", *suite(rng, 4, False), *suite(rng, 2, False), " return V"])
    spelt = {"V": lambda: rng.choice("abc"), "C": lambda: "toss()", "N": lambda: str(rng.randrange(1, 1000))}
    return "".join(spelt[letter]() if letter in spelt else letter for letter in text)


def log_of(source, flow):
    log, rng = [], random.Random(0)
    scope = defined(
        source, note=lambda x: log.append(repr(x)) or x, toss=lambda: rng.random() < 0.55, suppress=suppress
    )
    f = (scope if flow is None else rewrite_all(scope, flow))["f"]
    for _ in range(12):
        try:
            log.append(repr(f()))
        except Exception as error:
            # Whether a comprehension's is an UnboundLocalError depends on the version of Python.
            log.append(NameError if isinstance(error, NameError) else type(error))
    return log


@pytest.mark.parametrize("seed", range(60))
def test_no_variable_is_emptied_before_it_is_read(seed):
    source = program(seed)
    assert log_of(source, Forgetful()) == log_of(source, None), source
