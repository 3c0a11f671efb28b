import pytest

import tensorbackend as tb
from tensorbackend_numpy import NumpyBackend


class ComposingBackend(NumpyBackend):
    """NumPy, whose eager calls are composed of primitives as those of any other backend are."""

    _is_numpy = False


@pytest.fixture(params=["direct", "composed"])
def either_way(request):
    with tb.Context("numpy" if request.param == "direct" else ComposingBackend()):
        yield
