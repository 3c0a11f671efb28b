"""Arguments, sizes, decisions, errors and fallbacks."""

import enum
import math
import numbers
import pickle
import subprocess
import sys
import warnings
from collections.abc import Iterable
from fractions import Fraction

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, check, real
from allocations import with_peak
from tensorbackend.jit import limits

ANY_SIZE = {
    "stencil": lambda u: u[1:-1, 1:-1] + 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:]),
    "softmax": lambda x: np.exp(x - x.max(-1, keepdims=True)) / np.exp(x).sum(axis=0),
    "reshape": lambda x: (x.T * 2).reshape(-1)[::3] + x.size,
    "head and tail": lambda x: x[:5].sum() + x[-6:, ::-2].sum() / len(x),
    "product": lambda x: np.tanh(x @ x.T),
    "mask": lambda x: x[x > 0] ** 2,
    "rank from data": lambda x: x[:, : np.sum(x[0] > 0) + 1] * 2,
}


@pytest.mark.parametrize("case", ANY_SIZE)
def test_a_new_size_needs_no_trace_and_no_kernel(case):
    compiled = check(ANY_SIZE[case], (real(4, 7),))
    built = compiled.stats().compiles
    for shape in [(9, 5), (33, 70), (300, 129)]:
        assert_same(compiled(real(*shape)), ANY_SIZE[case](real(*shape)))
    assert dict(compiled.stats()) == {"traces": 1, "compiles": built, "fallbacks": 0}


@pytest.mark.parametrize("case", ["stencil", "reshape", "product", "mask"])
def test_empty_and_unit_sizes_are_right_in_any_order(case):
    check(ANY_SIZE[case], *[(real(n, m),) for n, m in [(1, 1), (4, 5), (0, 3), (1, 6), (2, 2), (3, 0), (5, 4)]])


def unaligned():
    return np.frombuffer(bytearray(97), np.float64, 12, 1).reshape(3, 4)


LAYOUTS = {
    "fortran": lambda: np.asfortranarray(real(3, 4)),
    "strided": lambda: real(6, 9)[::2, 1::2],
    "reversed": lambda: real(3, 4)[::-1, ::-1],
    "broadcast": lambda: np.broadcast_to(real(4), (3, 4)),
    "swapped": lambda: real(3, 4).astype(">f8"),
    "unaligned": unaligned,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_numpys_values_in_numpys_order(layout):
    compiled = check(lambda x: x * 2 + 1, (real(3, 4),), lambda: (LAYOUTS[layout](),))
    assert compiled(LAYOUTS[layout]()).strides == (LAYOUTS[layout]() * 2 + 1).strides


@pytest.mark.parametrize("layout", sorted(LAYOUTS.keys() - {"broadcast"}))
def test_a_write_reaches_an_argument_of_any_layout(layout):
    def function(x):
        x[1:, ::2] += 5

    check(function, lambda: (LAYOUTS[layout](),))


def test_a_function_without_ops_still_depends_on_dtype_and_rank():
    check(lambda x: (x.ndim, x.dtype), (real(3),), (real(3, 2),), (np.arange(3),), traces=3)


def test_keywords_and_nesting():
    def function(tree, *, scale=2.0, mode="add", flag=None):
        a, (b,) = tree["a"], tree["b"]
        return {"out": [a + b if mode == "add" else a - b, (scale * a, flag)]}

    compiled, tree = tb.jit(function, strict=True), {"a": real(3), "b": (real(3, seed=1),)}
    for keywords in ({}, {"scale": 3.0}, {"scale": 4.0}, {"mode": "sub"}, {"flag": True}, {"flag": False}):
        assert_same(compiled(tree, **keywords), function(tree, **keywords))
    assert compiled.stats().traces == 5


NUMBERS = {
    "weak float": (lambda x, dt: (x * (dt / 4), dt * 2, -dt), [0.3, 0.5, -1.5], 1),
    "weak int": (lambda x, k: (x * k + k // 2, k % 3, k / 2, k**2), [3, 5, -7], 1),
    "weak complex": (lambda x, z: (x * z, z * z), [1j, 2 + 1j], 1),
    "numpy scalar": (lambda x, s: (x * s, s + 1), [np.float64(2), np.float64(3)], 1),
    "size": (lambda x, n: np.ones(n) * x[0] + x[:n].sum(), [2, 3, 9], 1),
    "slice": (lambda x, n: slice(1, n), [2, 3], 1),
    "loop count": (lambda x, n: [x + i for i in range(n)], [2, 3, 2], 1),
    "branch": (lambda x, dt: x * dt if dt > 0 else x, [0.3, 0.5, -1.0, 0.7, -2.0], 1),
    "complex root": (lambda x, a: a**0.5, [4.0, 9.0, -4.0], 2),
    "key": (lambda x, k: {1: x, 2: -x}[k], [1, 2, 1], 2),
    "text": (lambda x, dt: f"{dt:.2f} {x.shape}", [0.5, 0.25, 0.5], 1),
}


@pytest.mark.parametrize("case", NUMBERS)
def test_python_numbers_are_run_time_values_until_python_needs_them(case):
    function, values, traces = NUMBERS[case]
    check(function, *[(real(4).astype(np.float32), value) for value in values], traces=traces)


ERRORS = {
    "division": (lambda x, a: x * (1 / a), 2.0, 0.0, ZeroDivisionError),
    "integer division": (lambda x, k: x * (1 // k), 2, 0, ZeroDivisionError),
    "domain": (lambda x, a: x * math.sqrt(a), 2.0, -1.0, ValueError),
    "overflow": (lambda x, k: x.astype(np.int8) + k, 5, 300, OverflowError),
    "index": (lambda x, k: x[k], 1, 4, IndexError),
    "index array": (lambda x, i: x[i], np.array([0, -4]), np.array([0, 4]), IndexError),
    "shapes": (lambda x, y: x + y, real(4), real(3), ValueError),
    "casting": (lambda x, y: x.__iadd__(y), real(4), real(4) * 1j, TypeError),
    "empty maximum": (lambda x, y: y.max(), real(4), real(0), ValueError),
    "read-only": (lambda x, y: y.fill(0), real(4), np.broadcast_to(real(4), 4), ValueError),
    "the user's own": (lambda x, a: x if a > 0 else {}["key"], 1.0, -1.0, KeyError),
}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("case", ERRORS)
def test_what_the_function_raises_is_raised(case, strict):
    function, good, bad, error = ERRORS[case]
    compiled = tb.jit(function, strict=strict)
    for _ in range(2):
        with pytest.raises(error):
            compiled(real(4), bad)
        assert_same(compiled(real(4), good), function(real(4), good))


def test_a_mismatch_names_the_op_the_operands_and_the_line():
    def function(a, b):
        return a * b

    with pytest.raises(tb.ShapeError, match=r"(?s)multiply.*float64\[2, 3\].*float64\[4\].*return a \* b") as caught:
        tb.jit(function)(real(2, 3), real(4))
    assert caught.value.phase == "trace"


def test_writes_before_an_error_stay_as_in_numpy():
    def function(x, i):
        x[0] = 7
        return x[i]

    compiled, x = tb.jit(function), np.zeros(3)
    compiled(np.zeros(3), np.array([1]))
    with pytest.raises(IndexError):
        compiled(x, np.array([5]))
    assert x[0] == 7


def relax(u):
    u += 1
    for _ in iter(lambda: bool(np.abs(u).max() > 1), False):  # noqa: B023
        u *= 0.5
    return u.sum()


def test_a_decision_is_checked_on_each_call_and_leaves_no_write_behind():
    check(relax, *[(np.full(n, start),) for n, start in [(3, 2.0), (4, 2.5), (3, 9.0), (5, 2.2), (3, 10.0)]], traces=2)


def scalar_loop(x):
    total = 0.0
    for i, item in enumerate(iter(x)):
        total += item * i
    return total


def swallowed(x):
    try:
        return x.view(np.int64).sum()
    except Exception:
        return -1


FALLBACKS = {
    "a view that we lack": (lambda x: x.view(np.int64), real(5)),
    "masked array": (lambda x: x.sum(), np.ma.masked_less(real(5), 0)),
    "long double": (lambda x: x * 2, real(5).astype(np.longdouble)),
    "scalar loop": (scalar_loop, real(20_000)),
    "swallowed refusal": (swallowed, real(5)),
}


@pytest.mark.parametrize("case", FALLBACKS)
def test_what_cannot_compile_warns_once_and_runs_as_it_is(case, monkeypatch):
    function, x = FALLBACKS[case]
    compiled = tb.jit(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_same(compiled(x), function(x))
    assert [(w.category, w.filename) for w in caught] == [(tb.FallbackWarning, __file__)]
    assert (compiled.stats().traces, compiled.stats().fallbacks) == (1, 3)
    assert __file__ in compiled.explain()
    monkeypatch.setattr(limits, "_MOST_SCALAR_NODES", 500)  # Reaching the real limit takes seconds.
    with pytest.raises(tb.UnsupportedError):
        tb.jit(function, strict=True)(x)


def pair_energy(r):
    d = r[:, None, :] - r[None, :, :]
    return np.sum(1 / (np.sum(d * d, axis=-1) + 0.5) ** 3)


def set_corner(x):
    x[0, :2] = x[1, 1]


@pytest.mark.parametrize(
    ("function", "shape", "results"),
    [(lambda x: np.exp(x * 2) / (1 + x * x), (10**6,), 1), (pair_energy, (3000, 3), 0), (set_corner, (2000, 500), 0)],
)
def test_a_fused_program_allocates_only_its_results(function, shape, results):
    with tb.Context():
        compiled, x = tb.jit(function, strict=True), real(*shape)
        compiled(real(*[3] * len(shape)))
        _, peak = with_peak(compiled, x)
    assert peak < results * x.nbytes * 1.3 + 10**6


@tb.jit
def decorated(x):
    return x + 1


def test_jitted_functions_pickle():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert pickle.loads(pickle.dumps(tb.jit(relax)))(np.ones(2)) == 2


def test_jit_nests_and_takes_eager_arrays():
    check(lambda x: decorated(x) * 2, (real(3),), (real(4),), traces=1)
    result = decorated(tb.array_api.asarray([1.0]))
    assert (result.__array_namespace__(), float(result[0])) == (tb.array_api, 2.0)


def test_importing_loads_no_compiler_and_no_gpu_library():
    script = "import sys, tensorbackend; print({'llvmlite', 'cupy', 'scipy', 'dask'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("runs", range(4))
def test_a_function_that_python_has_specialised_is_traced_alike(runs):
    scope = {"np": np}
    exec("def both(x): return np.logical_and.reduce([x > 0, x < 2]), np.float64(x[0]), np.add(x, [x[0], 1])", scope)
    for _ in range(runs):
        scope["both"](np.ones(2))
    check(scope["both"], (np.array([1.0, 3.0]),))


def test_a_traced_number_is_not_iterable():
    def f(x, a):
        return [isinstance(each, Iterable) for each in (x, a, x[0], float(x[0]))], isinstance(a, numbers.Real)

    assert tb.jit(f, strict=True)(np.ones(2), 1.5) == f(np.ones(2), 1.5)


class Order(enum.IntEnum):
    SECOND = 2


class Sides(enum.IntFlag):
    LEFT = 1
    RIGHT = 2


def at_start(x, n, t):
    try:
        return t[0]
    except TypeError:
        return x * t


def counted(x, n, t):
    total = 0
    for i in range(n):
        total += ~(i > np.int64(2))
    return total


TYPES = {
    "an int against NumPy's": lambda x, n, t: (~(len(x) == np.int64(3)), (n > np.int64(1)) + (n > np.int64(2))),
    "a counter against NumPy's": counted,
    "a complex takes a float64": lambda x, n, t: (x * (1j * np.sqrt(t)), t * 1j / np.float64(2), np.sqrt(t) * 1j),
    "enums": lambda x, n, t: (x * (t * Order.SECOND), n + Order.SECOND, n & Sides.RIGHT),
    "a scalar against a text": lambda x, n, t: x[0] != "auto",
    "what a float lacks": lambda x, n, t: [getattr(t, name, None) for name in ("dtype", "shape", "ndim", "T", "sum")],
    "a float has no items": at_start,
    "the floor of an int64": lambda x, n, t: math.floor(x.astype(np.int64)[0] + 2**53),
    "what a number has": lambda x, n, t: (Fraction(t), x[0].as_integer_ratio(), pow(2, n, 7), complex(t, imag=1)),
}


@pytest.mark.parametrize("case", TYPES)
def test_numbers_keep_their_own_types(case):
    check(TYPES[case], *[(np.ones(4, np.float32), n, t) for n, t in ((2, 0.5), (5, 2.5))])


@pytest.mark.filterwarnings("ignore::tensorbackend.FallbackWarning")
def test_an_unsigned_end_does_not_count_from_the_back():
    head = tb.jit(lambda x, ends: x[: ends[0]])
    assert [len(head(np.ones(4), np.array([end], np.uint64))) for end in (2, 2**64 - 1, 3)] == [2, 4, 3]


def test_a_traced_number_has_the_attributes_of_pythons():
    def function(t, n):
        lengths = [getattr(x, "__len__", None) for x in (t, n)]
        return lengths, getattr(t, "real", None), (t > 1).real, (t > 1).imag, np.real(n)

    compiled = tb.jit(function, strict=True)
    for t in 0.5, 2.0:
        assert_same(compiled(t, 3), function(t, 3))
