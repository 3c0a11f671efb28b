"""What a tracer is told about each construct, and what the frames of blocks look like."""

import logging
import sys
import textwrap
import traceback
import warnings

import numpy as np
import pytest

import tensorbackend as tb
from rewriter.flows import Forgetful, defined, rewrite_all
from tensorbackend.frontend import bytecode, rewriter

# The body of `f(n)`, and for each hook that `f(1)` reaches: its name, what is assigned, and what of that is live.
SITES = {
    "temporary": ("t = 0\nfor i in [n]:\n u = i\n t += u\nreturn t", [("for", "i t u", "t")]),
    "counter is read later": ("for i in [n]: u = i\nreturn i", [("for", "i u", "i")]),
    "read in the next turn": ("u = 0\nfor i in [n]:\n print(u)\n u = i", [("for", "i u", "u")]),
    "read in the else": ("for i in [n]: u = v = i\nelse: print(u)", [("for", "i u v", "u")]),
    "inner temporaries": (
        "for i in [n]:\n t = 0\n for j in [n]: t += j\n print(t)",
        [("for", "i j t", ""), ("for", "j t", "t")],
    ),
    "assigned in both arms": (
        "for i in [n]:\n if i: u = v = 1\n else: u = 2\n print(u)",
        [("for", "i u v", ""), ("branch", "u v", "u")],
    ),
    "assigned before each break": (
        "for i in [n]:\n while True:\n  u = i\n  if u: break\n  v = 1\n print(u)",
        [("for", "i u v", ""), ("while", "u v", "u"), ("branch", "v", "")],
    ),
    "rest after a jump": (
        "for i in [n]:\n if i:\n  if not i: continue\n u = v = 1\nreturn u",
        [("for", "i u v", "u"), ("branch", "", ""), ("branch", "", ""), ("then", "u v", "u")],
    ),
    "walrus": ("for i in [n]:\n if (u := i) > 5 and u: pass", [("for", "i u", ""), ("branch", "", "")]),
    "captured": ("for i in [n]:\n u = v = i\n g = lambda v: u + v", [("for", "g i u v", "u")]),
    "consumed": ("for i in [n]:\n u = i\n print(sorted(u for i in 'a'), {u for _ in 'a'})", [("for", "i u", "")]),
    "kept generator": ("for i in [n]:\n u = i\n print(u for _ in 'a')", [("for", "i u", "u")]),
    "handler": ("try:\n for i in [n]: u = v = i\nexcept Exception: print(u)", [("for", "i u v", "u")]),
    "global": ("global u\nfor i in [n]: u = i", [("for", "i", "")]),
    "sum": ("return sum(v for v in [n])", [("for", "<total> v", "<total>")]),
}


def seen(body):
    source = "def f(n):\n" + textwrap.indent(body, " ")
    rewrite_all(defined(source), flow := Forgetful())["f"](1)
    return flow.seen


@pytest.mark.parametrize("case", SITES)
def test_only_what_may_be_read_is_live(case):
    body, expected = SITES[case]
    assert [(hook, " ".join(site.assigned), " ".join(site.live)) for hook, site in seen(body)] == expected


RAISES = {
    "assert n": (False, True),
    "if not n: print(n); raise KeyError\nreturn 1": (True, False),
    "if n: return 1\nraise KeyError": (False, True),
    "if n: pass\nelif n > 1: raise KeyError\nelse: raise OSError": (False, True),
    "if not n:\n if n: return 1\n raise KeyError": (False, False),
}


@pytest.mark.parametrize("body", RAISES)
def test_a_site_says_which_arms_always_raise(body):
    assert seen(body)[0][1].raises == RAISES[body]


def test_calls_in_the_head_of_a_loop_are_sources():
    called = []
    source = "def f(a):\n for _ in enumerate(zip(a, reversed(range(len(a)))), start=abs(1)): max(a)"
    rewrite_all(defined(source), rewriter.Flow(lambda function: called.append(function) or function))["f"]([1])
    assert called == [range, reversed, zip, enumerate]


def test_a_block_has_the_name_of_its_function_and_the_lines_of_its_statements():
    source = "def f(n):\n for i in [n]:\n  if i:\n   x = (1,\n    i and 1 / 0)"
    with pytest.raises(ZeroDivisionError) as caught:
        rewrite_all(defined(source), rewriter.Flow())["f"](1)
    frames = [(f.f_code, line) for f, line in traceback.walk_tb(caught.tb) if f.f_code.co_name == "f"]
    assert [(rewriter.is_block(code), line) for code, line in frames] == [(False, 2), (True, 3), (True, 5), (True, 5)]


# Whether `m.g` is seen to be called, and to be called as a statement.
USES = {
    "if n: m.g(n)": (True, True),
    "n and m.g(n)": (True, True),
    "for _ in 'a': x = m.g(n)": (True, False),
    "if n: return m.g(n)": (True, False),
    "return [m.g(n) for _ in 'a']": (True, False),
    "return sum(m.g(n) for _ in 'a')": (True, False),
    "if m.g: pass": (False, False),
    "return m.g and n": (False, False),
    "return m.g if n else 0": (False, False),
    "return m.g != n != 2": (False, False),
    "if n: m.g[n](n)": (False, False),
    "for _ in [m.g[n]]: pass": (False, False),
}


@pytest.mark.parametrize("body", USES)
def test_a_call_is_still_known_by_its_position(body):
    class Anything:
        def __call__(self, key):
            return 0

        def __getitem__(self, key):
            return self

    class Module:
        def __getattr__(self, name):
            uses.append((bytecode.is_calling(sys._getframe(1)), bytecode.is_statement(sys._getframe(1))))
            return Anything()

    uses = []
    rewrite_all(defined(f"def f(n):\n {body}", m=Module()), rewriter.Flow())["f"](1)
    assert uses == [USES[body]]


def complain(x):
    for _ in range(1):
        if len(x):
            logging.getLogger("blocks").warning("here")
            warnings.warn("there", stacklevel=2)
    return x + 1


def complains(x):
    if len(x):
        return complain(x)


def test_logs_and_warnings_name_the_lines_that_plain_python_names(caplog):
    with warnings.catch_warnings(record=True, action="always") as caught:
        complains(np.ones(3))
        tb.jit(complains)(np.ones(3))
    assert len(caught) == len(caplog.records) == 2
    assert len({warning.lineno for warning in caught}) == 1
    assert len({(record.funcName, record.lineno) for record in caplog.records}) == 1
