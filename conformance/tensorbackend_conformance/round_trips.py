"""Data must come back with its dtype, its shape and every bit."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tensorbackend as tb
from tensorbackend import array_api as xp
from tensorbackend.ops import installed
from tensorbackend.program.dtypes import DTYPES
from tensorbackend_conformance import rules
from tensorbackend_conformance.case import MODES, described, download, dtypes_of
from tensorbackend_conformance.layouts import LAYOUTS, contiguous, transposed
from tensorbackend_conformance.samples import any_bits, spaced

SHAPES = [(), (0,), (3, 0, 2), (1,), (67,), (3, 5, 7)]
STRUCTURES = [((), ()), ((0,), (0, 0)), ((67,), (0, 0, 0)), ((3, 5), (1, 0, 1))]
"""Shapes of payloads, with classes for them."""

Way = Callable[[Any, tb.Context], Any]
"""Takes an array to a context."""


def by_snapshot(array: Any, target: tb.Context) -> Any:
    return target.reconstruct(tb.LogicalTensor.from_array(array))


def by_asarray(array: Any, target: tb.Context) -> Any:
    return target.asarray(array)


def by_file(array: Any, target: tb.Context) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        tb.save(path := Path(folder, "array.tb"), array)
        return target.asarray(tb.load(path))


class _Foreign:
    """Offers DLPack and nothing else, so that no shortcut for our own arrays is taken."""

    def __init__(self, array: Any) -> None:
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)


def by_dlpack(array: Any, target: tb.Context) -> Any:
    # NumPy 2.0 cannot export a read-only array, as one that it has imported is.
    copy = True if installed.error_of(np.broadcast_to(0, 1).__dlpack__, max_version=(1, 0)) else None
    return target.asarray(xp.from_dlpack(_Foreign(xp.from_dlpack(array, copy=copy))))


def check_transfers(way: Way, dtype: str, context: tb.Context) -> Iterator[str]:
    """To a second context of each backend that is present, this one's included, and back; and starting there."""
    others = [tb.Context(name) for name in tb.available_backends() if name != context._backend.name]
    for other in [tb.Context(context._backend, device=context._device), *others]:
        if dtype in dtypes_of(other):
            for home, away in ((context, other), (other, context)):
                with other:
                    yield from _there_and_back(way, dtype, home, away)


def _there_and_back(way: Way, dtype: str, home: tb.Context, away: tb.Context) -> Iterator[str]:
    for label, x, array in _arrays(dtype, home):
        try:
            there = way(array, away)
            arrived = download(away, there), download(home, way(there, home))
            problem = next(filter(None, (rules.fault(y, x, rules.bits) for y in arrived)), None)
        except Exception as error:
            problem = described(error)
        if problem:
            yield f"{label}, {home._backend.name} to {away._backend.name}: {problem}"


def check_structured(dtype: str, context: tb.Context) -> Iterator[str]:
    """The payload must keep its bits and stay a payload, and the classes their order."""
    host = tb.Context("numpy")
    for shape, classes in STRUCTURES:
        x = any_bits(DTYPES[dtype], shape)
        tensor = tb.StructuredTensor(transposed(context, x), classes)
        identity = tb.trace(lambda x: x, tb.StructuredTensor(tb.Spec(dtype, shape), classes))
        arrived = {way.__name__: way(way(tensor, host), context) for way in (by_asarray, by_snapshot, by_file)}
        arrived |= {mode.__name__: mode(identity, tensor, backend=context) for mode in MODES}
        for name, back in arrived.items():
            if type(back) is not tb.StructuredTensor or back.axis_classes != classes:
                yield f"classes {classes}, {name}: gave {back!r}"
            elif problem := rules.fault(download(context, back.payload), x, rules.bits):
                yield f"classes {classes}, {name}: {problem}"


def check_identity(dtype: str, context: tb.Context) -> Iterator[str]:
    programs = [tb.trace(lambda x: x, tb.Spec(dtype, ["i", "j", "k"][:rank])) for rank in range(4)]
    for label, x, array in _arrays(dtype, context):
        for mode in MODES:
            if problem := rules.fault(download(context, mode(programs[x.ndim], array, backend=context)), x, rules.bits):
                yield f"{label}, {mode.__name__}: {problem}"


def _arrays(dtype: str, context: tb.Context) -> Iterator[tuple[str, np.ndarray, Any]]:
    """For each shape and layout: its name, some elements, and the backend's array of them."""
    for shape in SHAPES:
        x = any_bits(DTYPES[dtype], shape)
        for layout in LAYOUTS:
            yield f"{layout.__name__} {list(shape)}", x, layout(context, x)
    row = any_bits(DTYPES[dtype], (7,))
    yield "broadcast", np.tile(row, (3, 5, 1)), context._xp.broadcast_to(contiguous(context, row), (3, 5, 7))


def check_order(dtype: str, context: tb.Context) -> Iterator[str]:
    """Two mistakes can cancel on a round trip, so the backend's own indexing says where elements have gone."""
    flat = spaced(DTYPES[dtype], (15,))
    matrix = np.stack([flat[start : start + 3] for start in range(0, 15, 3)], axis=1)
    arrays = {layout.__name__: layout(context, matrix) for layout in LAYOUTS}
    arrays["reconstruct"] = context.reconstruct(tb.LogicalTensor((3, 5), flat))
    for name, array in arrays.items():
        if problem := rules.fault(download(context, array[:, 1]), flat[3:6], rules.bits):
            yield f"column 1 of a matrix made by {name}: {problem}"
    if problem := rules.fault(tb.LogicalTensor.from_array(contiguous(context, matrix)).data, flat, rules.bits):
        yield f"a snapshot's data is not column-major: {problem}"
