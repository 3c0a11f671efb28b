"""A call sees what has changed since the trace was made, and undoes no change of another thread's."""

import dataclasses
import datetime
import functools
import operator
import sys
import threading
import typing
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, real


class Scaled(typing.NamedTuple):
    x: np.ndarray

    def value(self):
        return np.zeros(len(self.x)) + self.x * GAIN

    def __neg__(self):
        return Scaled(-self.x)


@dataclasses.dataclass(frozen=True)
class Point:
    x: np.ndarray
    weight: float = 2.0


class Model:
    rate = property(lambda self: 1.0)

    def __mul__(self, x):
        return x * 2


X, GAIN, MODEL = real(4), 1.0, Model()
REPLACED = {
    "a property": (lambda x: x * MODEL.rate, lambda: mock.patch.object(Model, "rate", 5.0)),
    "an operator": (lambda x: MODEL * x, lambda: mock.patch.object(Model, "__mul__", lambda self, x: -x)),
    "a builtin": (lambda x: x * sum([1, 2]), lambda: mock.patch("builtins.sum", lambda items, start=0: 7)),
    "a library's member": (lambda x: np.cbrt(x), lambda: mock.patch("numpy.cbrt", np.cos)),
    "behind a named tuple": (lambda x: (-Scaled(x)).value(), lambda: mock.patch.dict(globals(), GAIN=3.0)),
    "a default": (lambda x: Point(x).weight * x, lambda: mock.patch.object(Point.__init__, "__defaults__", (4.0,))),
}


@pytest.mark.parametrize("case", REPLACED)
def test_what_is_replaced_after_tracing_is_noticed(case):
    function, replaced = REPLACED[case]
    compiled = tb.jit(function, strict=True)
    before = compiled(X)
    with replaced():
        got, want = compiled(X), function(X)
    assert_same(got, want)
    assert not np.allclose(got, before)


NOON = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)
EQUALS = {
    "times": (lambda when: when.hour, [NOON, NOON.astimezone(datetime.timezone(datetime.timedelta(hours=5)))]),
    "keys": (lambda table: [np.arange(3) * key for key in table], [{1: 0}, {1.0: 0}, {True: 0}]),
    "sets": (lambda items: [np.arange(3) * item for item in items], [frozenset([1]), frozenset([1.0])]),
    "ranges": (lambda span: span.stop, [range(0, 3, 2), range(0, 4, 2)]),
}


@pytest.mark.parametrize("case", EQUALS)
def test_equal_values_that_differ_share_no_trace(case):
    function, values = EQUALS[case]
    assert_same(list(map(tb.jit(function, strict=True), values)), list(map(function, values)))


def test_threads_keep_their_own_slots_and_masks():
    owner, start = np.arange(4000) % 4, threading.Barrier(4)

    @tb.jit
    def work(slots, table, field, i):
        first = slots[0]
        start.wait(60)
        slots[i], table[f"slot {i}"], field[owner == i] = i + 0.5, first, 1

    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            slots, table, field = [None] * 4, {}, np.zeros(4000)
            list(pool.map(functools.partial(work, slots, table, field), range(4)))
            assert (slots, len(table), field.min()) == ([0.5, 1.5, 2.5, 3.5], 4, 1)


def test_a_change_to_one_slot_stores_no_other():
    slots = [np.ones(1), np.ones(1), np.ones(1)]

    @tb.jit(strict=True)
    def compiled():
        slots[0] = sum(slots)

    compiled()

    def other_thread(frame, event, callee):
        if event == "c_call" and callee is operator.setitem:
            slots[2] = "theirs"

    sys.setprofile(other_thread)
    try:
        compiled()
    finally:
        sys.setprofile(None)
    assert slots[0] == 5 and slots[2] == "theirs"
