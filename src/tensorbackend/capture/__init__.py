"""Runs users' Python for a trace without patching anything.

A function is rebuilt over globals that we control. What it reads through them, its closure and its arguments is
replaced by a shadow: an array by a traced one, `np` by a stand-in, a helper by a rebuilt one. For `jit`, each read is
also written down, so that a later call can check that it would read the same.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from tensorbackend.capture.returned import unshadowed
from tensorbackend.capture.shadows import Capture
from tensorbackend.tracing.trace import CURRENT


def reaching(f: Callable[..., Any], *, reused: bool = False) -> Callable[..., Any]:
    """`f`, such that the current trace also sees calls that no protocol dispatches: `np.zeros`, `math.sqrt`, `int`.

    `reused` says that the program will run again later, so that random numbers and the like must be refused.
    """

    @wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        trace = CURRENT.get()
        if trace is None:
            return f(*args, **kwargs)
        if (capture := trace.root.capture_of_python) is not None:
            with capture.reusing(reused or trace.parent is not None):
                return capture.root(f)(*args, **kwargs)
        with Capture(trace.root, reused=reused or trace.parent is not None) as capture:
            # Functions and objects among the arguments need shadows too.
            result = capture.root(partial(f, *args, **kwargs))()
            capture.write_back()
            return unshadowed(capture, result)

    return call
