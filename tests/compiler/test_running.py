"""Calling compiled graphs: new sizes, writes to inputs, library calls and failures."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest

import tensorbackend as tb
from compiler.strict_engine import StrictBackend
from tensorbackend.errors import GuardError
from tensorbackend.program.dtypes import NAMES
from tensorbackend.runtime.arena import Block, pack
from tensorbackend.runtime.executable import Executable
from tensorbackend_numpy import NumpyBackend

VECTOR, MATRIX = tb.Spec("float64", ("n",)), tb.Spec("float64", ("n", "m"))


class NoKernels(NumpyBackend):
    def _engine(self, threads, device):
        return None


@pytest.fixture(params=[NumpyBackend, StrictBackend, NoKernels])
def context(request):
    return tb.Context(request.param())


def run(executable, context, *inputs):
    return executable.run(context, inputs, lambda: None)


def test_a_new_size_builds_nothing():
    graph, context = tb.compile(tb.trace(lambda x: np.tanh(x - np.sum(x, axis=0)).T @ x, MATRIX)), tb.Context()
    counts = set()
    for shape in (9, 7), (7, 9), (33, 2), (1, 1), (3, 3):
        x = np.random.default_rng(0).random(shape)
        np.testing.assert_allclose(graph(x, backend=context), np.tanh(x - x.sum(0)).T @ x)
        counts.add(context.stats()["kernels"])
    assert len(counts) == len(graph._executable._runners) == 1


@pytest.mark.parametrize("dtype", NAMES)
@pytest.mark.parametrize("inner", [0, 1, 5])
def test_products_of_every_dtype(dtype, inner):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 3, (2, 3, inner)).astype(dtype), rng.integers(0, 3, (inner, 4)).astype(dtype)
    graph = tb.compile(tb.trace(lambda a, b: a @ b, tb.Spec(dtype, (2, "m", "k")), tb.Spec(dtype, ("k", "n"))))
    np.testing.assert_array_equal(graph(a, b), a @ b, strict=True)


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min"])
@pytest.mark.parametrize("length", [1, 3, 9])
def test_short_reductions_treat_special_values_as_numpy_does(name, length):
    x = np.full((4, length), -0.0)
    x[1, 0], x[2, -1], x[3, -1] = np.nan, np.nan, -np.inf
    function = getattr(np, name)
    result = tb.compile(tb.trace(lambda x: function(x, axis=1), tb.Spec("float64", ("n", length))))(x)
    with np.errstate(invalid="ignore"):
        expected = function(x, axis=1)
    np.testing.assert_array_equal(result, expected)
    assert np.signbit(result[0]) == np.signbit(expected[0])


def test_half_precision_sums_accumulate_in_single_precision():
    x = np.ones(4096, "float16")
    assert tb.compile(tb.trace(np.sum, x))(x) == 4096


def test_strides_that_split_an_element():
    records = np.zeros(5, [("z", "complex128"), ("x", "float64")])
    records["z"] = np.arange(5) * 1j
    graph = tb.compile(tb.trace(lambda z: z + 1, tb.Spec("complex128", ("n",))))
    np.testing.assert_array_equal(graph(records["z"]), records["z"] + 1)


def test_guards_and_overflows_are_refused_before_anything_is_allocated():
    context = tb.Context(StrictBackend())
    with pytest.raises(GuardError):
        tb.compile(tb.trace(np.add, VECTOR, VECTOR))(np.ones(3), np.ones(4), backend=context)
    with pytest.raises(tb.ShapeOverflowError):
        graph = tb.compile(tb.trace(lambda x: np.sum(x[:, None] * x), VECTOR))
        graph(np.broadcast_to(1.0, 2**40), backend=context)
    assert not context._engine.allocated


def edited(x):
    x = x.copy()
    old = x[0].copy()
    x[0] = x[1] * 2
    x[1] = old
    x[2] += x[1]
    return x, old


def test_a_write_to_an_input_costs_its_slice():
    x, context = np.arange(600.0).reshape(60, 10), tb.Context(StrictBackend())
    expected = edited(x)
    results = run(Executable(tb.trace(edited, x), {0: 0}), context, x)
    assert results[0] is x
    np.testing.assert_equal(results, expected)
    assert max(math.prod(step.extents) for step in context._engine.launched) == 10


def test_a_whole_input_is_replaced_without_allocating():
    x, context = np.arange(6.0), tb.Context(StrictBackend())
    run(Executable(tb.trace(lambda x: x * x, x), {0: 0}), context, x)
    np.testing.assert_array_equal(x, np.arange(6.0) ** 2)
    assert not context._engine.allocated


def test_inputs_can_swap(context):
    x, y = np.zeros(5), np.ones(5)
    program = tb.trace(lambda x, y: (y, x, x), VECTOR, VECTOR)
    old = run(Executable(program, {0: 0, 1: 1}), context, x, y)[2]
    assert x.all() and not y.any() and not old.any()


def test_a_failed_check_leaves_no_write(context):
    def function(x, table, index):
        x = x.copy()
        x[0] = 7
        return x, table[index]

    x, table = np.zeros(5), np.ones(3)
    executable = Executable(tb.trace(function, x, table, np.array([0, 1])), {0: 0})
    with pytest.raises(IndexError):
        run(executable, context, x, table, np.array([0, 3]))
    assert not x.any()
    run(executable, context, x, table, np.array([0, 2]))
    assert x[0] == 7


def test_sizes_from_data_change_from_call_to_call(context):
    graph = tb.compile(tb.trace(lambda x: (y := x[x > 0] * 2, np.sum(y[:, None] * y, axis=0)), VECTOR))
    for x in np.array([[1.0, -1, 2], [-1, -1, -1], [1, 2, 3], [3, -1, 2]]):
        y = x[x > 0] * 2
        np.testing.assert_equal(graph(x, backend=context), (y, y * y.sum()))


def test_a_guard_on_sizes_from_data_is_checked_on_every_call(context):
    graph = tb.compile(tb.trace(lambda x: np.stack([x[x > 0], x[x < 0]]), VECTOR))
    for _ in range(2):
        np.testing.assert_array_equal(graph(np.array([1.0, -2, 0]), backend=context), [[1], [-2]])
        with pytest.raises(tb.ShapeError):
            graph(np.array([1.0, -2, 3]), backend=context)


def test_a_number_on_the_host_is_only_ever_read_by_value():
    def function(number, x):
        same = np.broadcast_to(number, x.shape)
        return number, x * number, np.sort(same), same @ x, same[np.argsort(x)]

    inputs = np.array(2.0), np.array([3.0, 1, 2])
    executable = Executable(tb.trace(function, *inputs), by_value=[0])
    np.testing.assert_equal(run(executable, tb.Context(), *inputs), function(*inputs))
    plan = executable.plan()
    for step in plan.steps():
        on_host = [operand.buffer is plan.inputs[0].buffer for operand in step.operands]
        by_value = [a.by_value for a in step.kernel.accesses] if hasattr(step, "kernel") else [False] * len(on_host)
        assert on_host == by_value


@dataclass(frozen=True)
class Misbehaving(tb.Op):
    family = "tests.misbehaving.v1"
    how: str

    def infer(self, guards, x):
        return x

    def evaluate(self, xp, x):
        if self.how == "writes":
            x[...] = 0
        return {"operand": x, "reversed": x[::-1], "fortran": np.asfortranarray(x + 0)}[self.how]


@pytest.mark.parametrize("how", ["operand", "reversed", "fortran"])
def test_what_an_extension_returns_is_neither_overwritten_nor_handed_out(how):
    def function(x):
        y = Misbehaving(how)(x)
        return y, Misbehaving(how)(y + 1) * 2

    x = np.arange(6.0).reshape(2, 3)
    results = tb.compile(tb.trace(function, x))(x)
    np.testing.assert_equal(results, function(np.arange(6.0).reshape(2, 3)))
    assert all(result.flags.c_contiguous and not np.shares_memory(result, x) for result in results)


def test_an_extension_cannot_write_to_its_operand():
    x = np.ones(3)
    with pytest.raises(ValueError, match="read-only"):
        tb.compile(tb.trace(Misbehaving("writes"), x))(x)
    assert x.all()


LOG = []


@dataclass(frozen=True)
class Logged(tb.Op):
    family = "tests.logged.v1"
    effects = ("log",)

    def infer(self, guards, x):
        return ()

    def evaluate(self, xp, x):
        LOG.append(("evaluate", x))

    def implementation(self, backend_name):
        return lambda x: LOG.append((backend_name, x))


def test_effects_keep_their_order_and_their_operands_and_use_the_implementation(context):
    def function(x):
        for _ in range(2):
            x = x + 1
            Logged()(x)
            Logged()(x)
        return x * 5

    LOG.clear()
    tb.compile(tb.trace(function, VECTOR))(np.zeros(2), backend=context)
    assert [(name, x[0]) for name, x in LOG] == [("numpy", 1)] * 2 + [("numpy", 2)] * 2


@dataclass(frozen=True)
class KeepsItsOwnKernel(tb.Op):
    family = "tests.keeps_its_own_kernel.v1"
    _compiled = _executables = _repeats = staticmethod(np.negative)

    def infer(self, guards, x):
        return x

    def evaluate(self, xp, x):
        return self._compiled(x)


def test_an_extension_is_not_taken_for_a_loop_by_the_names_of_its_members(context):
    graph = tb.compile(tb.trace(lambda x: KeepsItsOwnKernel()(x), VECTOR))
    assert graph(np.ones(2), backend=context).tolist() == [-1, -1]
    assert graph.kernel_sources("numpy") == []


def test_one_graph_serves_many_threads():
    graph = tb.compile(tb.trace(lambda x: np.sort(np.tanh(x @ x.T) @ x, axis=0) + 1, MATRIX))
    arrays = [np.random.default_rng(seed).random((5 + seed % 3, 4)) for seed in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(arrays, pool.map(graph, arrays), strict=True):
            np.testing.assert_allclose(result, np.sort(np.tanh(x @ x.T) @ x, axis=0) + 1)


def test_a_graph_describes_itself_and_pickles_as_its_program():
    builder = tb.ProgramBuilder()
    x, y = builder.input(VECTOR), builder.input(VECTOR)
    builder.bind(y, np.arange(3.0))
    graph = pickle.loads(pickle.dumps(tb.compile(builder.finish([x * y, np.sort(x)]))))
    assert (graph.input_count, graph.output_count, len(graph.bindings)) == (2, 2, 1)
    np.testing.assert_array_equal(graph(np.full(3, 2.0))[0], [0, 2, 4])
    assert "kernel 0" in graph.describe("cupy") and "library sort" in graph.describe("numpy")
    (source,) = graph.kernel_sources("cupy")
    assert "__global__" in source


def test_the_kernels_of_a_loop_are_listed():
    graph = tb.compile(tb.trace(lambda x: tb.scan(lambda c, _: (np.sin(c), None), x, length=5)[0], VECTOR))
    assert any("sin" in source for source in graph.kernel_sources("cupy"))
    assert "inner plan" in graph.describe("cupy")


def test_an_empty_result_can_have_a_size_from_data():
    graph = tb.compile(tb.trace(lambda x: np.exp(x[:0]).reshape(len(x[x > 0]), 0), VECTOR))
    assert graph(np.array([1.0, -1, 2])).shape == (2, 0)


def test_a_malformed_program_is_refused():
    program = tb.trace(lambda x: x + 1, VECTOR)
    with pytest.raises(tb.TensorBackendError, match="malformed") as caught:
        tb.compile(replace(program, nodes=program.nodes[1:]))
    assert caught.value.phase == "compile"


@pytest.mark.parametrize("seed", range(20))
def test_blocks_overlap_only_if_their_lifetimes_do_not(seed):
    rng = np.random.default_rng(seed)
    blocks = [Block(int(rng.integers(2000)), *sorted(rng.integers(0, 12, 2).tolist())) for _ in range(18)]
    results = [Block(3000, first, 12) for first in (4, 11)]
    homes, arena = pack(blocks, results)
    for step in range(13):
        used = [np.full(result.size, step >= result.first) for result in results] + [np.zeros(arena, bool)]
        for (size, first, last), (home, offset) in zip(blocks, homes, strict=True):
            if first <= step <= last:
                assert offset + size <= len(used[home]) and not used[home][offset : offset + size].any()
                used[home][offset : offset + size] = True
