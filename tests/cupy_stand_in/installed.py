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
_UFUNC = cupy.ufunc
UFUNC_KEYWORDS = {"out", "dtype", "casting"}


@cache
def installed(name):
    return {"cupy.cuda:cublas": _cublas, "cupyx.scipy.linalg:": _scipy_linalg}.get(
        name, partial(pkgutil.resolve_name, name)
    )()


_MEMBERS = {}


def members(module):
    """What it held before any stand-in was put there."""
    if id(module) not in _MEMBERS:
        _MEMBERS[id(module)] = dict(vars(module))
    return _MEMBERS[id(module)]


def original(module, name):
    found = members(module)
    return found[name] if name in found else getattr(module, name)


def _scipy_linalg():
    """Read from the source."""
    folder = SITE / "cupyx/scipy/linalg"
    exported = re.findall(r"\w+", (folder / "__init__.py").read_text())
    statements = [statement for path in folder.glob("*.py") for statement in ast.parse(path.read_text()).body]
    functions = [each for each in statements if isinstance(each, ast.FunctionDef) and each.name in exported]
    return SimpleNamespace(
        **{each.name: _function(ast.unparse(each.args), each.name, "cupyx.scipy.linalg") for each in functions}
    )


def _cublas():
    """Read from the docstrings that Cython put in the extension module."""
    binary = next(SITE.glob("cupy_backends/cuda/libs/cublas.*.so")).read_bytes()
    found = re.findall(rb"\0(\w+)\((intptr_t handle[ -~]*)\)\0", binary)
    functions = {name.decode(): _function(parameters.decode()) for name, parameters in found}
    assert b"CUBLAS_OP_N" in binary and b"CUBLAS_OP_T" in binary
    return SimpleNamespace(**functions, CUBLAS_OP_N=0, CUBLAS_OP_T=1)


def _function(parameters, name="function", module="cupy"):
    """One that takes these Cython parameters."""
    names = [re.sub(r"=.*", "=None", each).split()[-1] for each in re.split(r",(?![^(]*\))", parameters) if each]
    exec(f"def {name}({', '.join(names)}): pass", scope := {"__name__": module})
    return scope[name]


def check_call(real, arguments, keywords):
    """Raises `TypeError` unless CuPy's function takes these arguments."""
    if not isinstance(real, _UFUNC):
        _signature(real).bind(*arguments, **keywords)
    elif len(arguments) not in (real.nin, real.nargs) or not keywords.keys() <= UFUNC_KEYWORDS:
        raise TypeError(f"{real.name} does not take {len(arguments)} arguments and {list(keywords)}")


@cache
def _signature(real):
    try:
        return inspect.signature(real)
    except ValueError:
        stated = re.match(r"[\w.]+\((.*)\)", real.__doc__ or "")
        return inspect.signature(_function(stated[1] if stated else "*arguments, **keywords"))
