import contextlib
import copy
import io

import pytest

import tensorbackend as tb
from agreement import assert_same


def shown(function, args):
    """All that a call shows: its result or its error, its arguments afterwards, and what it prints."""
    args = copy.deepcopy(args)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            result = function(*args)
        except Exception as error:
            result = type(error).__name__, str(error)
    leaves = result if isinstance(result, tuple) else (result,)
    which = [[leaf is arg for arg in args if not isinstance(arg, int | float)] for leaf in leaves]
    return result, which, args, printed.getvalue()


@pytest.fixture
def rolls():
    """Make each call, a tuple of arguments, both ways. Its loops must be compiled as loops, within `traces`."""

    def rolls(function, *calls, traces=1, fallbacks=0, strict=False):
        jitted = tb.jit(function, strict=strict)
        for args in calls:
            assert_same(shown(jitted, args), shown(function, args))
        stats, why = jitted.stats(), jitted.explain()
        assert stats.traces <= traces and stats.fallbacks <= fallbacks, why
        assert "compiled loop" in why and "unrolled" not in why and "Python runs" not in why, why
        return jitted

    return rolls
