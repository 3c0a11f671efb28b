import pytest

import tensorbackend as tb
from processors import RUNNABLE, BackendFor
from tensorbackend_conformance.suite import cases
from tensorbackend_numpy.tiling import Tiler

CASES = cases()


@pytest.fixture(scope="module")
def context():
    return tb.Context(BackendFor(RUNNABLE["32 bytes"]))


@pytest.mark.parametrize("case", [case for case in CASES if case.area != "alone"], ids=lambda case: case.name)
def test_the_numpy_backend_conforms(case, context):
    case.run(context)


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
