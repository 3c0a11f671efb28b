"""Where a source is found, and when it is trusted."""

import ast
import doctest
import linecache
import pickle
import subprocess
import sys
from types import FunctionType

import pytest

import tensorbackend as tb
from rewriter.flows import defined, rewrite_all
from tensorbackend.frontend import rewriter

COUNT = "def f(n):\n    t = 0\n    for i in range(n):\n        t += math.floor(i)\n    return t\n"


def is_rewritten(function):
    found = rewriter.rewritten(function.__code__) is not function.__code__
    assert rewriter.has_source(function.__code__) == found
    return found


def test_code_without_a_source_is_left_alone():
    assert not is_rewritten(defined(COUNT, registers=False)["f"])


@pytest.mark.parametrize("edit", [("+=", "-="), ("def f", "\ndef f"), ("def f", "def ("), ("t = 0", "t  = 0")])
def test_a_source_that_has_changed_is_not_trusted(edit):
    f = defined(COUNT)["f"]
    linecache.cache[f.__code__.co_filename] = 0, None, COUNT.replace(*edit).splitlines(True), ""
    assert not is_rewritten(f)


def test_straight_code_needs_no_source(monkeypatch):
    monkeypatch.setattr(linecache, "getlines", None)
    code = (lambda x: x[x] + 1).__code__
    assert rewriter.rewritten(code, with_text=True) is code and rewriter.has_source(code)


def test_equal_code_keeps_its_own_file():
    codes = [defined(COUNT)["f"].__code__ for _ in range(2)]
    assert [rewriter.rewritten(code).co_filename for code in codes] == [code.co_filename for code in codes]


def test_a_cell_is_compiled_one_statement_at_a_time():
    cell, scope = f"import math\n{COUNT}await other()\n", {}
    linecache.cache["<cell>"] = len(cell), None, cell.splitlines(True), "<cell>"
    for statement in ast.parse(cell).body[:2]:
        exec(compile(ast.Module([statement], []), "<cell>", "exec"), scope)
    assert is_rewritten(scope["f"])


def test_a_doctest_has_a_source():
    text = ">>> def f(n):\n...     return n or 1\n>>> is_rewritten(f)\nTrue\n"
    test = doctest.DocTestParser().get_doctest(text, {"is_rewritten": is_rewritten}, "example", None, 0)
    assert doctest.DocTestRunner(verbose=False).run(test).failed == 0


def test_what_rewritten_code_defines_has_an_original():
    source = """
def f(n):
    for i in range(n):
        if i: continue
        def g(): return [i for _ in range(n) if i or n]
        return g, n and (lambda: i or 1), lambda: n and 2, (lambda: lambda: n or 3)()
"""
    scope = defined(source)
    expected = scope["f"](1)
    for made, plain in zip(rewrite_all(scope, rewriter.Flow())["f"](1), expected, strict=True):
        assert made.__code__ != plain.__code__ and made.__qualname__ == plain.__qualname__
        assert rewriter.original(made.__code__) is plain.__code__
        assert FunctionType(plain.__code__, {}, None, None, made.__closure__)() == plain()


def test_a_chain_too_long_to_walk_is_left_alone():
    f = defined("def f(n):\n if n < 0: pass\n" + "".join(f" elif n == {k}: return {k}\n" for k in range(600)))["f"]
    assert not is_rewritten(f)


def test_an_assertion_does_nothing_under_optimisation(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "from tensorbackend.frontend import rewriter\n"
        "__flow__ = rewriter.Flow()\n"
        "def f(n):\n for _ in 'a':\n  assert print(n) or n\n  assert False\n return 'passed'\n"
        "f.__code__ = rewriter.rewritten(f.__code__)\n"
        "print(f(0), rewriter.FLOW in f.__code__.co_names)\n"
    )
    assert subprocess.check_output([sys.executable, "-O", script], text=True) == "passed True\n"


def test_sources_travel_with_a_function_that_is_pickled_by_value():
    cloudpickle = pytest.importorskip("cloudpickle")
    helpers = defined(f"import math\nSECRET = 'hunter2'\n{COUNT}class A:\n def get(self, n): return n and f(n)")
    scope = defined("def g(n):\n return A().get(n) if n else 0", A=helpers["A"])
    data = cloudpickle.dumps(tb.jit(scope["g"]))
    assert b"hunter2" not in data
    for function in helpers["f"], scope["g"]:
        del linecache.cache[function.__code__.co_filename]
        assert not is_rewritten(function)
    g = pickle.loads(data).__wrapped__
    get = g.__globals__["A"].get
    assert all(map(is_rewritten, (g, get, get.__globals__["f"])))
