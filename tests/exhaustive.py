"""Cases that mostly repeat others. They run only with `--exhaustive`."""

import pytest


def case(*values, is_repeat, id=None):
    return pytest.param(*values, marks=[pytest.mark.exhaustive] * bool(is_repeat), id=id)


def usually_first(count, seeds):
    """Later seeds of a generator reach next to no code that the first ones and the other tests do not."""
    return [case(seed, is_repeat=position >= count) for position, seed in enumerate(seeds)]
