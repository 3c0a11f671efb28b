"""Rewritten code does what CPython does: the same result or error, and the same effects in the same order."""

import sys
import textwrap
from contextlib import contextmanager, suppress

import pytest

from rewriter.flows import Forgetful, defined, rewrite_all
from tensorbackend.frontend import rewriter
from tensorbackend.frontend.bytecode import with_nested

# Each is the body of `f(n)`. `note(x)` logs and gives `x`; `T(x)` logs whenever its truth is taken or it is compared.
BODIES = {
    "if": "if n > 1: x = 1\nelif n: x = 2\nelse: x = 3\nreturn x",
    "falls off the end": "if n > 1: return 1\nnote(n)",
    "bare return": "for i in range(n):\n if i == 2: return\n note(i)\nreturn 5",
    "for else": "for i in range(n):\n if i == 2: break\nelse: return 'none'\nreturn i",
    "while else": "while n < 3:\n n += 1\n if n == 1: continue\n if note(n) == 3: break\nelse: note('else')\nreturn n",
    "else leaves the outer loop": """
        for i in range(4):
            for j in range(i):
                if j == n: break
            else:
                if i == 1: continue
                if i == 3: break
            note(i)
        return i""",
    "jump in a nested if": """
        while True:
            x = n
            if n > 1:
                if n % 2: break
            x, n = -1, n + 1
        return x""",
    "both arms jump": "for i in range(3):\n if i < n: continue\n else: break\n note('dead')\nreturn i",
    "targets": "d = {}\nfor d[n], (a, *b) in [(1, 'xyz'), (2, 'uv')]: note(b)\nreturn d, a",
    "iterator is shared": "it = iter(range(9))\nfor i in it:\n if i == n: break\n next(it, 0)\nreturn list(it)",
    "list grows": "xs = [n]\nfor x in xs:\n if x: xs.append(x - 1)\nreturn xs",
    "sources": "return [p for p in enumerate(zip(reversed(range(n)), *[range(len('abc'))]), start=note(1))]",
    "unbound after no turn": "for i in range(n): pass\nreturn i",
    "unbound in a block": "if n > 1: x = 1\nfor _ in 'ab':\n note(x)",
    "unbound and augmented": "if n > 1: x = 1\nif n: x += note(1)",
    "del": "x = y = 1\nfor i in range(n):\n del y, x\n y = 2\nreturn y",
    "del of an item": "xs = [1, 2, 3]\nfor i in range(n): del xs[i]\nreturn xs",
    "annotated": "x: int\nif n:\n y: float = n\n x = 1\n z: str\n (w): int = 3\nelse: y = w = 0\nreturn y, w",
    "global": "global g\ng = 0\nfor g in range(n):\n if g: g += 10\n note(g)\nreturn g",
    "global declared late": "if n:\n global g\n g = n\ng = note(1) if n > 2 else 0\nreturn g",
    "nonlocal": """
        count = 0
        def bump():
            nonlocal count
            for _ in range(n):
                if count < 4: count += 1
        for _ in range(2): bump()
        return count""",
    "imports": "if n:\n import os.path\n from math import floor as down\nreturn os.sep, down(n)",
    "late binding": "fs = []\nfor i in range(n):\n k = i\n fs.append(lambda: (i, k))\nreturn [g() for g in fs]",
    "generator kept": "k = 0\ng = (k + v for v in 'a' * 0 or [1])\nfor k in range(n): pass\nreturn list(g)",
    "nested def": """
        for i in range(n):
            def g(a=i if i else -1):
                "Its own."
                return a if a > 1 else g.__qualname__
            note((g(), g.__doc__, g.__name__))""",
    "nested class": """
        for i in range(n):
            class A:
                k = i if i else 7
                if k > 1: big = True
                def get(self):
                    for _ in 'a': return self.k + i, (lambda: 0).__qualname__
            note((A().get(), A.__qualname__, A.get.__qualname__, sorted(vars(A))))""",
    "recursion": "return n if n < 2 else f(n - 1) + f(n - 2)",
    "and or": "return note(T(n) and T(n - 1) and T(n - 2)), T(n) or T(n - 1) or 5, T(n) or (T(1) and T(0))",
    "tests": "if T(n) and (T(n - 1) or not T(n - 2)): return 1\nreturn 2 if not (T(n) or T(0)) else 3",
    "conditional as a test": "while T(n - 3) if T(n) else T(0) or T(0): n += 1 if n < 3 else -1\nreturn n",
    "not": "return not T(n), not not T(n)",
    "as statements": "T(n) and T(n - 1) and note(1)\nT(n) or note(2)\nnote(3) if T(n) else note(4)",
    "chains": "return note(T(0)) < note(T(n)) < note(T(3)) < note(T(n + 2)), 1 in [n] != [1] is not None",
    "chain as a test": "if T(0) < T(n) < T(3): return 1",
    "walrus": "while (m := n - 1) > 0 and (k := m % 3):\n n = note(m + k) - 3\nreturn m",
    "walrus that is skipped": "y = 0\nfor i in range(3):\n if T(i < n) and T(1) and T(y := i): note(1)\n note(y)",
    "walrus in a comprehension": "y = -1\nfor _ in 'ab':\n note([y := v for v in range(n)])\nreturn y",
    "assert": "for i in range(n):\n assert T(i < 2) or T(0), note('why')\nassert n\nreturn 1",
    "assert is not a name": "AssertionError = KeyError\nassert n, AssertionError",
    "items": "xs = [[1, 2], [len]]\nif n: xs[n - 1][0] += 1\nreturn xs[n][-1], xs[n]('ab') if n > 5 else 0",
    "try": """
        for i in range(4):
            try:
                if i == n: continue
                x = 6 // (i - 1)
                if i > n + 1: break
            except ZeroDivisionError as error:
                if n: note(str(error)); continue
                x = 0
            else:
                if x == 6: return note('else')
                1 / (n - 3)
            finally:
                note(i)
            note(x)""",
    "handler reads": "x = 0\ntry:\n for i in range(3):\n  x = i\n  1 / (i - n)\n  x = 9\nexcept Exception: return x",
    "handler's name goes": "e = 1\nif n:\n try: 1 / (n - 1)\n except Exception as e: pass\nif True: return e",
    "bare raise": "try: 1 / 0\nexcept Exception:\n for i in range(n):\n  if i: raise\nreturn 1",
    "raise from": "try: [][n]\nexcept IndexError as e:\n if n: raise KeyError(n) from e",
    "finally jumps": """
        for i in range(4):
            try:
                if i == 1: raise KeyError
                if i == 2: return 'body'
            finally:
                if i < n: continue
                for j in range(2):
                    if n == 2: return 'finally'
            note(i)
        return 'end'""",
    "finally reads": "try:\n for i in range(n):\n  x = i\n  if i == 2: return 1\n  x = -1\nfinally: note(x)",
    "through finally": """
        while True:
            try:
                x = n
                break
            finally:
                if n > 1: x = 10
        return x""",
    "groups": """
        x = 0
        try: raise ExceptionGroup('', [KeyError(), OSError()])
        except* KeyError:
            if n: x = 1
        except* OSError:
            note(x)""",
    "with": """
        for i in range(3):
            with logged(i) as j, logged(j + 1):
                if j == n: break
                if j == n - 2: return note('out')
            note('after')
        with logged(9): return 1""",
    "with swallows": "x = 0\nwith suppress(Exception):\n for i in range(3):\n  x = i\n  1 / (i - n)\n  x = 9\nreturn x",
    "with swallows a return": "with suppress(Exception):\n if n: return 1 / (n - 1)\n return 7",
    "match": """
        for v in [n, (n, 1), {'k': n, 'm': 0}, 'z']:
            match v:
                case 0: continue
                case int(x) if x > 2 and x < 4: break
                case (a, *b):
                    if a == 2: return b
                case {'k': 1, **others}: note(others)
            note(v)""",
    "list comprehension": "x = 5\nreturn [(x, y) for x in range(note(n)) if T(x) if x != 2 for y in range(x)], x",
    "nested comprehensions": "return [[sum(k for k in range(j)) for j in range(i)] for i in range(n)]",
    "comprehension binds late": "return [g() for g in [lambda: i for i in range(n)]]",
    "comprehension is skipped": "return n and [note(i) for i in range(n)]",
    "comprehension in a test": "while any(v > n for v in (1, 3)): n += 1\nreturn n",
    "comprehension in a lambda": "return (lambda m: [i if i else m for i in range(m)])(n)",
    "other comprehensions": "return {i: [j for j in range(i)] for i in range(n) if i and T(i)}, {n or i for i in [2]}",
    "sum": "return sum(0.1 for _ in range(10 * n)), sum(([i] for i in range(n)), []), sum((n for _ in 'a'), start=0.5)",
    "sum cancels": "return sum(v for v in [1e100, n, 1.0, -1e100, True, 1j])",
    "sum of strings": "return sum((c for c in 'ab'), '')",
    "any and all": "return any(T(i) for i in range(n)), all(T(2 - i) for i in range(n))",
    "min and max": "return max((i for i in range(n)), default=9), min(-i for i in range(n))",
    "with a key": "return max((i for i in range(n + 1)), key=lambda i: note(-i))",
    "list and tuple": "return list(i for i in range(n)), tuple(i for i in range(n))",
    "not the builtin": "sum = lambda g: g\nk = 0\ng = sum(k for _ in 'a')\nfor k in range(n): pass\nreturn list(g)",
    "stop iteration": "return sum(next(iter(range(n))) for _ in 'a')",
    "stop iteration in a loop": "for _ in 'a':\n return [next(iter(range(n))) for _ in 'a']",
    "generator": """
        def g():
            for i in range(n):
                t = 0
                for j in range(i):
                    if j == 2: break
                    t += j
                if t > 0 and i > 2: return 'early'
                if i == 1: continue
                got = (yield t) if i else (yield -1)
                note(got or 0)
        def outer(): note((yield from g()))
        return list(outer())""",
    "coroutine": """
        async def one(): return 1 if n else 0
        async def g():
            t = 0
            for i in range(n): t += i and await one()
            for i in range(n): t += i
            return [await one() for _ in 'ab'], t
        try: g().send(None)
        except StopIteration as stop: return stop.value""",
    "locals": "for i in range(n): x = i\nreturn sorted(locals())",
    "eval": "for i in range(n):\n x = i\n note(eval('x + n'))",
    "long elif": "if n == -1: x = 0\n" + "".join(f"elif n == {k - 97}: x = {k}\n" for k in range(100)) + "return x",
    "many guards": "".join(f"if n == {300 - k}: return {k}\n" for k in range(300)),
    "long or": "return " + " or ".join(f"n == {300 - k}" for k in range(300)),
    "deep nest": "".join(f"{' ' * k}for i{k} in [n]:\n" for k in range(19)) + " " * 19 + "if n: return i0 + i18",
}
MODULES = {
    "super": """
        class A:
            def get(self, n): return n
        class B(A):
            def get(self, n):
                for i in range(n):
                    if i: return super().get(i) + (n and super().get(10))
                return __class__.__name__
        def f(n): return B().get(n)""",
    "private names": """
        __g = _A__g = 4
        class _A:
            def __twice(self, __v): return 2 * __v if __v else __g
            def get(self, n):
                __t = 0
                for __i in range(n):
                    def __h(): return __i
                    self.__last = __t = __t + self.__twice(__h())
                return __t, vars(self), [__k + __t for __k in range(n)]
        def f(n): return _A().get(n)""",
    "lambdas on one line": "g, h = (lambda n: n or 'g'), (lambda n: n and 'h')\ndef f(n): return g(n), h(n)",
    "decorated": "def same(f): return f\n@same\n@same\ndef f(n, /, k=2, *r, m=1, **o):\n return k if n else (m, r, o)",
    "shadowed builtin": "def any(g): return type(g).__name__\ndef f(n): return any(i for i in range(n))",
    "imported module": "try: import math\nfinally: pass\ndef f(n): return math.sqrt(n) if n else 0",
    "postponed annotations": """
        from __future__ import annotations
        def f(n):
            if n:
                def g(x: a if b else c[d]): pass
                return g.__annotations__""",
}
if sys.version_info >= (3, 12):
    MODULES["type parameters"] = """
        def f[U](n: U):
            for i in range(n):
                type Alias = list[i]
                def g[V](x: V): return x or U.__name__
                note(g(i))
            return Alias.__value__"""
SOURCES = {name: textwrap.dedent(text) for name, text in MODULES.items()}
SOURCES |= {name: "def f(n):\n" + textwrap.indent(textwrap.dedent(body), "  ") for name, body in BODIES.items()}


def outcomes(source, flow):
    log = []

    def note(value):
        log.append(repr(value))
        return value

    class T:
        def __init__(self, value):
            self.value = value

        def __bool__(self):
            return bool(note(("truth", self.value))[1])

        def __lt__(self, other):
            return T(note(("less", self.value, other.value)) and self.value < other.value)

        def __repr__(self):
            return f"T({self.value})"

    @contextmanager
    def logged(value):
        try:
            yield note(value)
        finally:
            note(("exit", value))

    scope = defined(source, note=note, T=T, logged=logged, suppress=suppress)
    if flow is not None:
        before = scope["f"].__code__
        rewrite_all(scope, flow)
        assert rewriter.original(scope["f"].__code__) is before
    for n in range(5):
        try:
            note(scope["f"](n))
        except Exception as error:
            note((error, error.__cause__))
    return log, scope


@pytest.mark.parametrize("flow", [rewriter.Flow, Forgetful])
@pytest.mark.parametrize("case", SOURCES)
def test_rewritten_code_does_what_python_does(case, flow):
    assert outcomes(SOURCES[case], flow())[0] == outcomes(SOURCES[case], None)[0]


@pytest.mark.parametrize("case", BODIES)
def test_control_flow_is_rewritten_unless_the_function_reads_its_frame(case):
    code = outcomes(SOURCES[case], rewriter.Flow())[1]["f"].__code__
    is_rewritten = any(rewriter.FLOW in part.co_names for part in with_nested(code))
    assert is_rewritten == (case not in ("locals", "eval", "long or", "with a key"))
    assert rewriter.has_source(code) == (case not in ("locals", "eval"))
