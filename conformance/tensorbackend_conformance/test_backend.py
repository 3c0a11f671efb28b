from __future__ import annotations

import pytest

import tensorbackend as tb
from tensorbackend_conformance.case import Case, Lacks


def test_case(case: Case, context: tb.Context) -> None:
    try:
        case.run(context)
    except Lacks as reason:
        pytest.skip(str(reason))
    except AssertionError as faults:
        raise pytest.fail.Exception(str(faults) or repr(faults), pytrace=not faults.args) from None
