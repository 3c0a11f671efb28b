"""Every ufunc at every dtype agrees with NumPy, in whole vectors and in a tail, at every width."""

from contextlib import suppress
from functools import cache

import numpy as np
import pytest

import exhaustive
import tensorbackend as tb
from processors import RUNNABLE, BackendFor
from tensorbackend.ops.elementwise import UFUNCS as PRIMITIVES
from tensorbackend.program.dtypes import DTYPES, NAMES
from tensorbackend_conformance import rules
from tensorbackend_conformance.samples import edges, ordinary
from tensorbackend_conformance.tables import TABLES

LENGTH = 333
ROWS = [row for table in TABLES.values() for row in table]
UFUNCS = {x.__name__: x for x in vars(np).values() if isinstance(x, np.ufunc) and x.signature is None}
# NumPy leaves the sign of a zero open in the first four, and the next two cancel.
RULES = dict.fromkeys(["maximum", "minimum", "fmax", "fmin"], rules.equal)
RULES |= dict.fromkeys(["logaddexp", "logaddexp2"], rules.ulps(8, least=0.25))


@cache
def operands(dtype):
    """Special values lie among ordinary ones, so that any lane may take a rare path. The last two are exponents."""
    x, y = (ordinary(DTYPES[dtype], LENGTH, seed) for seed in (1, 2))
    if x.dtype.kind != "c":
        x[::4], y[::5] = (np.resize(edges(x.dtype), len(part)) for part in (x[::4], y[::5]))
    return x, y, np.maximum(y, 0) if y.dtype.kind == "i" else y, np.arange(LENGTH, dtype=np.int32) % 41 - 20


def apply(name, x, y, exponents, whole_exponents):
    second = {"power": exponents, "ldexp": whole_exponents}.get(name, y)
    results = UFUNCS[name](*[x, second][: UFUNCS[name].nin])
    return results if isinstance(results, tuple) else (results,)


@cache
@np.errstate(all="ignore")
def answers(dtype):
    found = {}
    for name in UFUNCS:
        with suppress(TypeError):
            found[name] = apply(name, *operands(dtype))
    return found


@cache
def graph(dtype, names):
    return tb.compile(tb.trace(lambda *arrays: [apply(name, *arrays) for name in names], *operands(dtype)))


def is_in_conformance(name, dtype, width):
    """That suite builds its primitives together for 32 bytes, and each alone for 64."""
    is_primitive = any(row.apply == PRIMITIVES.get(name) and dtype in row.dtypes for row in ROWS)
    return is_primitive and (width == "64 bytes" or (width == "32 bytes" and dtype != "float32"))


def groups(dtype, names):
    """Kernels take long to build, so ufuncs share them, except where math functions get the most lanes."""
    return [(name,) for name in names] if dtype == "float32" else [names]


# For 32 bytes, that suite leaves only ufuncs that are composed of its primitives. The other widths try those.
@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        exhaustive.case(dtype, width, is_repeat=width == "32 bytes" and dtype != "float32")
        for dtype in NAMES
        for width in RUNNABLE
    ],
)
@np.errstate(all="ignore")
def test_every_ufunc_agrees_with_numpy(dtype, width, pytestconfig):
    context, faults = tb.Context(BackendFor(RUNNABLE[width])), {}
    is_exhaustive = pytestconfig.getoption("exhaustive")
    chosen = tuple(name for name in answers(dtype) if is_exhaustive or not is_in_conformance(name, dtype, width))
    for names in groups(dtype, chosen):
        for name, results in zip(names, graph(dtype, names)(*operands(dtype), backend=context), strict=True):
            for got, wanted in zip(results, answers(dtype)[name], strict=True):
                if fault := rules.fault(got, wanted, RULES.get(name, rules.ulps(8)), operands(dtype)[:2]):
                    faults[name] = fault
    assert len(answers(dtype)) > 40 and context.stats()["kernels"] and not faults
