import pytest

import tensorbackend as tb
from tensorbackend_conformance.suite import cases

CASES = cases()


@pytest.fixture(scope="module")
def context():
    return tb.Context("numpy")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_numpy_backend_conforms(case, context):
    case.run(context)


def test_each_case_has_a_name_of_its_own():
    assert len({case.name for case in CASES}) == len(CASES)
