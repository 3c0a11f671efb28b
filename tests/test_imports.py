"""`tb.jit` and `tb.einsum` share their names with subpackages, and must stay functions whatever is imported."""

import pickle
import subprocess
import sys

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
