"""The names and signatures of the installed CuPy, even in modules that cannot be imported without CUDA's libraries."""

import ast
import inspect
import pkgutil
import re
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import cupy

SITE = Path(cupy.__file__).parents[1]
UFUNC_KEYWORDS = {"out", "dtype", "casting"}


@cache
def installed(name):
    return {"cupy.cuda:cublas": _cublas, "cupyx.scipy.linalg:": _scipy_linalg}.get(
        name, partial(pkgutil.resolve_name, name)
    )()


def _scipy_linalg():
    """Read from the source."""
    folder = SITE / "cupyx/scipy/linalg"
    exported = re.findall(r"\w+", (folder / "__init__.py").read_text())
    statements = [statement for path in folder.glob("*.py") for statement in ast.parse(path.read_text()).body]
    functions = [each for each in statements if isinstance(each, ast.FunctionDef) and each.name in exported]
    return SimpleNamespace(**{each.name: _function(ast.unparse(each.args)) for each in functions})


def _cublas():
    """Read from the docstrings that Cython put in the extension module."""
    binary = next(SITE.glob("cupy_backends/cuda/libs/cublas.*.so")).read_bytes()
    found = re.findall(rb"\0(\w+)\((intptr_t handle[ -~]*)\)\0", binary)
    functions = {name.decode(): _function(parameters.decode()) for name, parameters in found}
    assert b"CUBLAS_OP_N" in binary and b"CUBLAS_OP_T" in binary
    return SimpleNamespace(**functions, CUBLAS_OP_N=0, CUBLAS_OP_T=1)


def _function(parameters):
    """One that takes these Cython parameters."""
    names = [re.sub(r"=.*", "=None", each).split()[-1] for each in re.split(r",(?![^(]*\))", parameters) if each]
    return eval(f"lambda {', '.join(names)}: None")


def check_call(real, arguments, keywords):
    """Raises `TypeError` unless CuPy's function takes these arguments."""
    if not isinstance(real, cupy.ufunc):
        _signature(real).bind(*arguments, **keywords)
    elif len(arguments) not in (real.nin, real.nargs) or not keywords.keys() <= UFUNC_KEYWORDS:
        raise TypeError(f"{real.name} does not take {len(arguments)} arguments and {list(keywords)}")


@cache
def _signature(real):
    try:
        return inspect.signature(real)
    except ValueError:
        return inspect.signature(_function(re.match(r"[\w.]+\((.*)\)", real.__doc__)[1]))
