"""Every CuPy name and keyword in our source exists in the installed CuPy, on paths that no test here can run too.

The stand-in checks the rest as it goes: methods, cuBLAS, and names that are looked up at run time.
"""

import ast
import re
from functools import reduce
from pathlib import Path

import cupy
import pytest

from cupy_stand_in.installed import check_call

ROOT = Path(__file__).parents[2]
PATTERNS = ("backends/tensorbackend_cupy/*.py", "benchmarks/gpu_check/*.py", "examples/cupy_*.py")
SOURCES = [str(path.relative_to(ROOT)) for pattern in PATTERNS for path in sorted(ROOT.glob(pattern))]
# What we call CuPy and its modules.
ROOTS = {"cupy": cupy, "_cupy": cupy, "cp": cupy, "runtime": cupy.cuda.runtime, "cuda": cupy.cuda}


def resolve(node):
    """The CuPy object that an expression such as `self._cupy.cuda.alloc` names, or None if it is not one."""
    if not isinstance(node, ast.Attribute) or not re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
        return None
    names = text.split(".")
    start = next((place for place, name in enumerate(names) if name in ROOTS), None)
    return None if start is None else reduce(getattr, names[start + 1 :], ROOTS[names[start]])


def check(source):
    for node in ast.walk(ast.parse(source)):
        resolve(node)
        if isinstance(node, ast.Call) and (function := resolve(node.func)):
            keywords = {keyword.arg: None for keyword in node.keywords}
            if None not in keywords and not any(isinstance(each, ast.Starred) for each in node.args):
                check_call(function, node.args, keywords)


@pytest.mark.parametrize("path", SOURCES)
def test_cupy_has_what_we_use(path):
    check((ROOT / path).read_text())


@pytest.mark.parametrize("source", ["self._cupy.cuda.allocate", "cupy.RawModule(file=x)", "runtime.getDevice(0)"])
def test_a_wrong_name_or_argument_is_caught(source):
    with pytest.raises((AttributeError, TypeError)):
        check(source)
