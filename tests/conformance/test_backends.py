"""The suite passes on our own backend, and on a library that has only the standard: the interpreter needs no NumPy."""

from functools import lru_cache

import pytest

import exhaustive
import tensorbackend as tb
from array_api.strict_backend import StrictBackend
from processors import RUNNABLE, BackendFor
from tensorbackend_conformance import derivatives
from tensorbackend_conformance.case import Lacks
from tensorbackend_conformance.suite import cases
from tensorbackend_numpy.tiling import Tiler

CASES = cases()


@pytest.fixture(scope="module")
def contexts():
    """A case runs on one and then on the other, and its derivatives are traced once for both."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(derivatives, "derivatives_of", lru_cache(maxsize=64)(derivatives.derivatives_of))
        yield {"numpy": tb.Context(BackendFor(RUNNABLE["32 bytes"])), "strict": tb.Context(StrictBackend())}


def repeats_on_strict(case):
    """The strict library has no strides to show, and a derivative or a batch is made of the primitives.

    tests/linalg runs the derivatives of linear algebra on it.
    """
    is_derivative = case.area == "derivatives" and (case.dtype == "complex128" or case.topic == "linalg")
    return is_derivative or case.area == "batches" or case.topic == "strided"


@pytest.mark.parametrize(
    ("case", "backend"),
    [
        exhaustive.case(
            case, backend, is_repeat=backend == "strict" and repeats_on_strict(case), id=f"{case.name}-{backend}"
        )
        for case in CASES
        if case.area != "alone"
        for backend in ("numpy", "strict")
    ],
)
def test_a_backend_conforms(case, backend, contexts):
    if backend == "strict" and (case.dtype == "float16" or case.area == "accuracy"):
        with pytest.raises(Lacks):
            case.run(contexts[backend])
    else:
        case.run(contexts[backend])


@pytest.mark.parametrize("case", [case for case in CASES if case.area == "alone"], ids=lambda case: case.name)
def test_each_primitive_conforms_in_the_widest_loop_and_its_tail(case, monkeypatch):
    loops, steps = [], Tiler.steps

    def noting_loops(tiler, launch):
        loops.extend((launch.extents[tiler.walks[nest].vector], width) for nest, width in tiler.widths.items())
        return steps(tiler, launch)

    monkeypatch.setattr(Tiler, "steps", noting_loops)
    case.run(BackendFor(RUNNABLE["64 bytes"]))
    assert loops or case.topic in ("products", "control")  # These may run in routines, with no kernel.
    assert [(extent, width) for extent, width in loops if extent < width or extent % width == 0] == []


def test_each_case_has_a_name_of_its_own():
    assert len({case.name for case in CASES}) == len(CASES)
