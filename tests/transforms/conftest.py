from functools import partial

import pytest

import tensorbackend as tb


@pytest.fixture(params=["plain", "jit"])
def wrap(request):
    """Runs a function as it is, or compiled."""
    return partial(tb.jit, strict=True) if request.param == "jit" else lambda f: f
