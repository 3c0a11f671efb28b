"""A call that fails part way leaves what plain Python would leave."""

import contextlib
import os
import re
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, real
from jit.random_effects import outside
from tensorbackend import frontend
from tensorbackend.jit.handover import _NEED_TRACED

FAILURES = {
    "its own error": lambda x: {}["key"] if x[0] > 1 else x,
    "a bad index": lambda x: x[x.astype(int) * 9],
    "a singular matrix": lambda x: np.linalg.inv(np.diag(x - 2)),
    "the callee's error": lambda x: outside(lambda v: 1 / int(v[0] - 2))(x),
    "what cannot be traced": lambda x: x.view(np.int64) if x[0] > 1 else x,
    "an interrupt": lambda x: outside(_interrupt)(x[0] > 1),
}


def _interrupt(now):
    if now:
        raise KeyboardInterrupt


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("case", FAILURES)
def test_a_failure_after_an_effect_leaves_what_plain_python_leaves(tell, case, first):
    def story(jit):
        lock, jobs, seen = threading.Lock(), iter(range(99)), []

        @jit
        def step(x):
            seen.append(next(jobs))
            with lock:
                x += 1
                y = FAILURES[case](x)
                x[-1] = 0
            return y

        for start in (first, 1 - first) * 2:
            try:
                seen.append(step(x := np.full(2, start - 0.5 * (not start))))
            except (ArithmeticError, LookupError, ValueError, KeyboardInterrupt) as error:
                seen.append(next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins").__name__)
            seen += [x, lock.locked()]
        return seen

    tell(story, may_fall_back=True)


def test_an_interrupt_in_a_kernel_leaves_the_functions_with_block():
    lock = threading.Lock()

    @tb.jit(strict=True)
    def step(x):
        with lock:
            return np.exp(x)

    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_name == "prepare" and lock.locked():
            raise KeyboardInterrupt

    step(real(3))
    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            step(real(4))
    finally:
        sys.setprofile(None)
    assert not lock.locked()
    assert_same(step(real(4)), np.exp(real(4)))


@pytest.mark.parametrize("case", ["its own error", "a bad index", "a singular matrix"])
def test_under_strict_what_came_before_an_error_stays(case, capsys):
    history = []

    @tb.jit(strict=True)
    def step(x):
        x += 1
        history.append(x[0])
        print("before")
        y = FAILURES[case](x)
        x[-1] = 0
        return y

    for start in (1.0, -0.5, 1.0):
        with pytest.raises((LookupError, ValueError)) if start > 0 else contextlib.nullcontext():
            step(x := np.full(2, start))
        assert list(x) == ([2, 2] if start > 0 else [0.5, 0])
    assert history == [2, 0.5, 2] and capsys.readouterr().out == "before\n" * 3


UNTRACEABLE = {
    "a flag": lambda y, flat, flags: y.flags.owndata,
    "a flag that was held": lambda y, flat, flags: flags.owndata,
    "setting one": lambda y, flat, flags: (setattr(flags, "writeable", False), y.flags.writeable),
    "an iterator that was held": lambda y, flat, flags: (next(flat), flat.coords, np.array(flat)),
}


def _doubled(x):
    os.getpid()
    return 2 * x


OUTSIDE_CALLS = {
    "of a function": lambda y: outside(len)(y),
    "for an attribute": lambda y: y.base,
    "in a callback": lambda y: np.apply_along_axis(_doubled, 0, y),
    "in a generator": lambda y: np.fromiter((_doubled(x) for x in y[0]), float),
    "in a derivative": tb.grad(lambda y: _doubled(y * y).sum()),
}


@pytest.mark.filterwarnings("ignore::tensorbackend.errors.FallbackWarning")
@pytest.mark.parametrize("call", OUTSIDE_CALLS)
@pytest.mark.parametrize("case", UNTRACEABLE)
def test_python_takes_over_after_an_outside_call(call, case):
    def function(x):
        y = x * 2
        flat, flags = y.flat, y.flags
        first, place = next(flat), flat.coords
        return first, place, OUTSIDE_CALLS[call](y), UNTRACEABLE[case](y, flat, flags)

    compiled = tb.jit(function)
    for n in 2, 2, 3:
        assert_same(compiled(real(n, 2)), function(real(n, 2)))


def test_the_names_that_need_traced_operands_exist():
    paths = list(Path(frontend.__file__).parent.rglob("*.py"))
    defined = {name for path in paths for name in re.findall(r"def (\w+)", path.read_text("utf-8"))}
    assert {name for name in _NEED_TRACED if name not in defined and not ("." in name and find_spec(name))} == set()
