import contextlib
import io
import warnings

import pytest

import tensorbackend as tb
from agreement import assert_same


@pytest.fixture
def tell(tmp_path):
    """Run `story(jit)` with the decorator and without, each in an empty folder. All that it shows must agree.

    Gives the jitted functions. Unless `may_fall_back`, they must have stayed compiled, within `traces` each.
    """

    def told(story, jit, folder):
        (tmp_path / folder).mkdir()
        with contextlib.chdir(tmp_path / folder), contextlib.redirect_stdout(io.StringIO()) as printed:
            return story(jit), printed.getvalue()

    def tell(story, *, traces=1, may_fall_back=False, strict=False):
        def jit(function):
            made.append(tb.jit(function, strict=strict))
            return made[-1]

        made = []
        with warnings.catch_warnings():
            if may_fall_back:
                warnings.simplefilter("ignore", tb.FallbackWarning)
            got = told(story, jit, "jitted")
        assert_same(got, told(story, lambda function: function, "plain"))
        for function in [] if may_fall_back else made:
            assert function.stats().fallbacks == 0 and 1 <= function.stats().traces <= traces, function.explain()
        return made

    return tell
