"""Imports form no circle, and none turns `tb.jit` or `tb.einsum` into the subpackage of that name."""

import pickle
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

import tensorbackend as tb

IMPORT_ALL = """
import importlib, inspect, pkgutil, {first}
import tensorbackend as tb

before = {{name: getattr(tb, name) for name in tb.__all__}}
for module in pkgutil.walk_packages(tb.__path__, "tensorbackend."):
    if module.name != "tensorbackend.__main__":
        importlib.import_module(module.name)
from tensorbackend import einsum, jit

assert inspect.isfunction(jit) and inspect.isfunction(einsum)
assert all(getattr(tb, name) is value for name, value in before.items())
"""


@pytest.mark.parametrize("first", ["tensorbackend", "tensorbackend.jit.costs", "tensorbackend.einsum.slicing"])
def test_no_import_replaces_a_public_name(first):
    done = subprocess.run([sys.executable, "-c", IMPORT_ALL.format(first=first)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("module", ["pickle", "cloudpickle"])
def test_public_functions_pickle_by_name(module):
    dumps = pytest.importorskip(module).dumps
    for function in (tb.jit, tb.einsum, tb.scan, tb.grad):
        assert pickle.loads(dumps(function)) is function


@pytest.mark.parametrize("package", ["tensorbackend", "tensorbackend_numpy", "tensorbackend_cupy"])
def test_no_modules_import_each_other(package):
    """import-linter holds the layers, but does not look inside one."""
    graph = pytest.importorskip("grimp").build_graph(package, exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    imports.get("tensorbackend.program.op", set()).discard("tensorbackend.tracing.convert")
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)
