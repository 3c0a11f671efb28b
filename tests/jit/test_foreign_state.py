"""The state of libraries' objects is read on every call, and a change to it happens once a call."""

import argparse
import array
import collections
import datetime
import enum
import functools
import itertools
import threading
import types

import numpy as np
import pytest
import scipy.signal
import scipy.sparse
import scipy.stats

import tensorbackend as tb
from agreement import assert_same, check, real


def bump(holder, key):
    holder[key] += 1


def local():
    state = threading.local()
    state.a = 1.0
    return state


def dispatcher(table):
    return functools.singledispatch(lambda _: table["a"])


def member(table):
    class Mode(enum.Enum):
        A = 1

        def gain(self):
            return table["a"]

    return Mode.A


# What to make of a table, and how to read the table through that.
READERS = {
    "bound method": (lambda table: table.get, lambda get: get("a")),
    "proxy": (types.MappingProxyType, lambda proxy: proxy["a"]),
    "values": (dict.values, sum),
    "chain": (collections.ChainMap, lambda chain: chain["a"]),
    "vectorize": (lambda table: np.vectorize(lambda t: t * table["a"]), lambda f: f(2.0)),
    "singledispatch": (dispatcher, lambda f: f(0)),
    "enum": (member, lambda mode: mode.gain()),
}
# An object, how to read it, and how to change it.
HOLDERS = {
    "deque": (lambda: collections.deque([1.0]), lambda d: d[0], lambda d: bump(d, 0)),
    "array": (lambda: array.array("d", [1.0]), lambda a: a[0], lambda a: bump(a, 0)),
    "namespace": (lambda: argparse.Namespace(a=1.0), lambda n: n.a, lambda n: bump(vars(n), "a")),
    "thread's own": (local, lambda n: n.a, lambda n: bump(vars(n), "a")),
    "sparse": (lambda: scipy.sparse.eye(3, format="csr"), lambda m: m.diagonal(), lambda m: bump(m.data, 0)),
    "polynomial": (lambda: np.poly1d([1.0, 2.0]), lambda p: p(2.0), lambda p: bump(p.coeffs, 0)),
    "array's method": (lambda: np.ones(2).sum, lambda total: total(), lambda total: bump(total.__self__, 0)),
    "untraceable call": (lambda: np.ones(3), lambda w: scipy.signal.lfilter([1], [1, 0.5], w), lambda w: bump(w, 0)),
}


def assert_follows(held, read, change):
    compiled, x = tb.jit(lambda x: x * read(held), strict=True), real(3)
    for _ in range(4):
        for _ in range(2):
            assert_same(compiled(x), x * read(held))
        change()
    assert compiled.stats().traces <= 2


@pytest.mark.parametrize("case", READERS)
def test_a_table_is_watched_through_what_reads_it(case):
    table, (make, read) = {"a": 1.0}, READERS[case]
    assert_follows(make(table), read, lambda: bump(table, "a"))


@pytest.mark.parametrize("case", HOLDERS)
def test_the_data_of_a_librarys_object_are_watched(case):
    make, read, change = HOLDERS[case]
    held = make()
    assert_follows(held, read, lambda: change(held))


def counting_class():
    class Counter:
        n = 0

    def count():
        Counter.n += 1
        return Counter.n

    return count


def counting_function():
    def count():
        count.n = getattr(count, "n", 0) + 1
        return count.n

    return count


def counting_in(holder, key):
    def count():
        holder[key] += 1
        return holder[key]

    return count


def counting_behind_a_class():
    n = 0

    class Counter(dict):
        def count(self):
            nonlocal n
            n += 1
            return n

    return Counter().count


COUNTERS = {
    "class": counting_class,
    "function": counting_function,
    "deque": lambda: counting_in(collections.deque([0]), 0),
    "Counter": lambda: counting_in(collections.Counter(), "a"),
    "records": lambda: counting_in(np.zeros(1, [("a", "f8")]), "a"),
    "closure of a method": counting_behind_a_class,
    "iterator's method": lambda: itertools.count(1).__next__,
}


@pytest.mark.parametrize("case", COUNTERS)
def test_a_change_happens_once_a_call(case):
    count = COUNTERS[case]()
    compiled = tb.jit(lambda x: x * count())
    assert [compiled(np.ones(1))[0] for _ in range(4)] == [1, 2, 3, 4]


def frozen_distribution():
    distribution = scipy.stats.norm()
    distribution.random_state = np.random.default_rng(0)
    return lambda: distribution.rvs()


DRAWS = {
    "distribution": frozen_distribution,
    "sequence": lambda: lambda: scipy.stats.qmc.Halton(1).random(1)[0, 0],
    "unseeded": lambda: lambda: np.random.default_rng(np.random.SeedSequence(pool_size=4)).random(),
    "clock": lambda: lambda: datetime.datetime.now().timestamp(),
}


@pytest.mark.parametrize("case", DRAWS)
def test_what_differs_on_each_call_is_not_frozen(case):
    draw = DRAWS[case]()
    compiled = tb.jit(lambda x: x + draw())
    assert compiled(np.zeros(1)) != compiled(np.zeros(1))


class Tools:
    gain = 2.0

    @staticmethod
    def padded(x):
        out = np.zeros(len(x) + 1)
        out[1:] = x
        return out * Tools.gain

    @classmethod
    def outer(cls, x):
        return np.array([x[0], x[1]]) * cls.gain


@pytest.mark.parametrize("in_closure", [False, True])
def test_helpers_are_reached_through_their_class(in_closure, monkeypatch):
    tools = Tools
    f = (lambda x: (tools.padded(x), tools.outer(x))) if in_closure else lambda x: (Tools.padded(x), Tools.outer(x))
    compiled = check(f, (real(3),), (real(5),), traces=1)
    monkeypatch.setattr(Tools, "gain", 3.0)
    assert_same(compiled(real(3)), f(real(3)))


def test_attributes_of_a_function_are_watched():
    def f(x):
        return x * f.gain

    compiled = tb.jit(f, strict=True)
    for f.gain in (1.0, 2.0, 3.0):
        assert_same(compiled(real(3)), f(real(3)))


@pytest.mark.parametrize("make", [lambda: np.ones(3), lambda: [1.0]])
@pytest.mark.parametrize("order", [1, -1])
def test_is_tells_one_argument_from_two(make, order):
    check(lambda a, b: a is b, *[lambda: (make(), make()), lambda: (make(),) * 2][::order] * 2, traces=2)


EXPRESSIONS = {
    "repr": lambda x, t, n: (repr(t), repr(x[0]), str([t, n])),
    "repeated list": lambda x, t, n: [1, 2] * x.argmax(),
    "None": lambda x, t, n: (x == None, x != None, x[0] == None, t == None, x == "a"),  # noqa: E711
    "modular power": lambda x, t, n: pow(n, 2, 5),
    "attributes": lambda x, t, n: [hasattr(t, name) for name in ("shape", "dtype", "sum", "real")],
}


@pytest.mark.parametrize("case", EXPRESSIONS)
def test_numbers_act_as_pythons_and_numpys_do(case):
    check(EXPRESSIONS[case], (real(4), 0.5, 3), (real(5, seed=1), 1.5, 4))


def test_a_float_does_not_multiply_a_list():
    with pytest.raises(TypeError):
        tb.jit(lambda t: t * [1, 2], strict=True)(0.5)


def test_a_function_of_numpys_is_found_in_a_set_or_a_dict():
    linear, names = {np.sum, np.mean}, {np.sum: "sum"}
    check(lambda x, f: (f(x), f in linear, np.max in linear, names.get(f)), (real(3), np.sum), (real(3), np.max))


def test_arrays_of_one_name_are_checked_for_overlap():
    def reader(w):
        return lambda: w * 2

    def f(x):
        x += 1
        return first() + second()

    shared = np.ones(3)
    first, second = reader(shared), reader(np.ones(3))
    assert_same(tb.jit(f, strict=True)(shared), np.full(3, 6.0))


def test_a_callable_object_passed_twice_is_one_object():
    class Meter:
        n = 0

        def __call__(self):
            self.n += 1

    check(lambda a, b: (a(), b(), a.n), lambda: (Meter(), Meter()), lambda: (Meter(),) * 2)


@pytest.mark.parametrize("p", [[1.0, -3, 2], [0, 2, 0, 1, 0], [0.0, 0], [3.0], [4, 0], [1j, 2, 3]])
def test_roots(p):
    check(lambda p: np.roots(p), (np.array(p),))


def test_ndenumerate():
    check(lambda a: list(np.ndenumerate(a)), (real(2, 3),), (real(2, 3).T,))


def test_an_error_that_is_caught_is_not_frozen():
    def is_positive(a):
        try:
            return bool(np.linalg.cholesky(a)[0, 0] > 0)
        except np.linalg.LinAlgError:
            return False

    def add(x):
        try:
            return x + np.ones(6)
        except ValueError:
            return x

    compiled = tb.jit(is_positive)
    with pytest.warns(tb.FallbackWarning):
        assert [compiled(sign * np.eye(2)) for sign in (-1, 1, -1)] == [False, True, False]
    check(add, *[(real(n),) for n in (5, 6, 1, 5)])


@pytest.mark.parametrize("make", [lambda: np.ones(1), lambda: [1.0]])
def test_a_subclass_of_a_builtin_sees_a_write(make):
    w = make()

    class Reader(dict):
        def read(self):
            return w[0] * 1

    reader = Reader()

    def f(x):
        w[0] += 1
        return x * reader.read()

    compiled = tb.jit(f, strict=True)
    assert [compiled(np.ones(1)) for _ in range(3)] == [2, 3, 4]


def test_an_attribute_assigned_through_the_dict_is_seen():
    def f(state):
        vars(state)["a"] = state.a + 1
        return state.a

    check(f, (types.SimpleNamespace(a=1.0),))


def test_an_indexed_function_may_be_imported_by_name():
    join = np.r_
    check(lambda x: join[x, 1.0], (real(3),), (real(4),), traces=1)
