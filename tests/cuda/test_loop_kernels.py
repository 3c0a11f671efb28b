"""Python's loops over single numbers, on a device: one kernel if their turns are independent, and else the host's."""

import copy
import itertools
import re
from functools import cache, partial

import cupy
import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same
from benchmarks.gpu_check import loops
from cupy_stand_in.shim import joined
from rewriter import random_loops
from tensorbackend.ops.control import Loop
from tensorbackend.ops.creation import SizeValue
from tensorbackend.program.program import Node, Program
from tensorbackend.program.sizes import Symbol, evaluate, maximum
from tensorbackend.runtime.context import to_host
from tensorbackend_cupy import nvrtc
from tensorbackend_cupy.library import Library


def whole(*shape):
    """Small whole numbers, whose sums are the same in any order."""
    return np.random.default_rng(shape).integers(1, 9, shape).astype(float)


def uniform(*shape):
    return np.random.default_rng(shape).random(shape)


def escape_times(re, im, most):
    out = np.zeros((len(im), len(re)), np.int64)
    for i in range(len(im)):
        for j in range(len(re)):
            x = y = 0.0
            n = 0
            while n < most and x * x + y * y <= 4.0:
                x, y = x * x - y * y + re[j], 2.0 * x * y + im[i]
                n += 1
            out[i, j] = n
    return out


def blur(image):
    out = np.zeros_like(image)
    for i in range(1, image.shape[0] - 1):
        for j in range(1, image.shape[1] - 1):
            around = image[i - 1, j] + image[i + 1, j] + image[i, j - 1] + image[i, j + 1]
            out[i, j] = 0.5 * image[i, j] + 0.125 * around
    return out


def last_counter(c, most):
    out, n = np.zeros(c.shape), -1
    for i in range(c.shape[0]):
        for j in range(c.shape[1]):
            z = c[i, j]
            for n in range(most):  # noqa: B007
                if z.real > 2:
                    break
                z = z + c[i, j]
            out[i, j] = n
    return out, np.full(2, n)


def lopsided(a):
    """The longest inner loop is at neither end, nor in the middle."""
    out = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(i * 5 % len(a)):
            out[i, j] = a[i, j] - a[j, i]
    return out


def periodic(u):
    out = np.empty_like(u)
    for i in range(u.shape[0]):
        for j in reversed(range(u.shape[1])):
            for k in range(u.shape[2]):
                out[i, j, k] = u[i, j, k] - u[(i + 1) % u.shape[0], j, k - 1]
    return out


def every_index(u):
    out = np.empty_like(u)
    for i, j, k in np.ndindex(u.shape):
        out[i, j, k] = u[i, j, k] * i + j - 0.5 * k
    return out


def pivoted(a):
    """Each row's first element is read before the inner loop overwrites it."""
    a = a.copy()
    for i in range(len(a)):
        first = a[i, 0]
        for j in range(a.shape[1]):
            a[i, j] /= first
    return a


def pair_forces(r):
    force = np.zeros_like(r)
    for i in range(len(r)):
        for j in range(len(r)):
            if i != j:
                d = r[i] - r[j]
                force[i] += d / np.sqrt(np.sum(d * d))
    return force


def sparse_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for i in range(len(y)):
        y[i] = values[starts[i] : starts[i + 1]] @ x[columns[starts[i] : starts[i + 1]]]
    return y


def own_scratch(d, bins):
    out = np.empty_like(d)
    for i in range(len(d)):
        c = np.zeros(d.shape[1])
        np.add.at(c, bins, d[i])
        for k in range(1, len(c)):
            c[k] -= 0.5 * c[k - 1]
        out[i] = c[::-1]
    return out


def collatz(n):
    steps = 0
    while n != 1:
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
    return steps


def mapped(x):
    return tb.vmap(collatz)(x)


SPARSE = np.arange(31) ** 2 // 15, np.arange(60) * 7 % 20, whole(60), whole(20)
# The arguments, how many of the loops are spread over threads, and whether a check can fail.
KERNELS = {
    escape_times: ((np.linspace(-2, 1, 30), np.linspace(-1, 1, 20), 30), 2, False),
    blur: ((uniform(19, 23),), 2, False),
    last_counter: ((uniform(7, 9) + 1j, 12), 2, False),
    lopsided: ((uniform(21, 21),), 2, True),
    periodic: ((uniform(7, 8, 9),), 3, False),
    every_index: ((uniform(7, 8, 9),), 1, False),
    pivoted: ((uniform(20, 9),), 1, False),
    pair_forces: ((uniform(18, 3),), 1, False),
    sparse_product: (SPARSE, 1, True),
    own_scratch: ((whole(300, 20), np.arange(20) // 3), 1, True),
    mapped: ((np.arange(1, 40),), 1, True),
}


@cache
def compiled(function):
    return tb.compile(tb.trace(function, *KERNELS[function][0]))


@cache
def loop_source(function):
    [source] = [text for text in compiled(function).kernel_sources("cupy") if "void turns(" in text]
    return source


def on_device(backend, *arguments):
    return [tb.Context(backend).asarray(x) if isinstance(x, np.ndarray) else x for x in copy.deepcopy(arguments)]


def on_host(results):
    return tuple(map(on_host, results)) if isinstance(results, tuple) else results.get()


def loop_launches(gpu):
    return [entry.name for entry in gpu.log.of("launch")].count("turns")


@pytest.mark.parametrize("function", KERNELS, ids=lambda function: function.__name__)
def test_independent_turns_are_one_kernel_with_pythons_bits(backend, shim, monkeypatch, function):
    (arguments, depth, can_fail), graph, gpu = KERNELS[function], compiled(function), backend.gpu
    shim.build(graph.kernel_sources("cupy"))
    [(lengths, waits)] = re.findall(
        r"one kernel, with a thread for each of \[(.*)\] turns(.*):", graph.describe("cupy")
    )
    assert (lengths.count(",") + 1, bool(waits)) == (depth, can_fail)
    for backwards in False, True:
        monkeypatch.setattr(shim, "backwards", backwards)
        given = on_device(backend, *arguments)
        gpu.log.clear()
        results = graph(*given, backend=backend)
        assert loop_launches(gpu) == 1
        assert_same(on_host(results), function(*arguments))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_kernels_build_without_spills_or_warnings(architecture):
    unit, _ = joined([*map(loop_source, KERNELS), *tb.compile(long_arithmetic()).kernel_sources("cupy")])
    log = nvrtc.build(Library(), unit, architecture, "--ptxas-options=-v").log
    assert "warning" not in log and set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}
    assert len(re.findall(r"Used \d+ registers", log)) == len(KERNELS) + 1


# Under CuPy's rules, `x` and `y` change from Python's floats to arrays in the first turn.
@pytest.mark.parametrize(("function", "operations"), [(escape_times, [9]), (blur, [])])
def test_a_plain_loop_comes_out_as_if_written_by_hand(backend, function, operations):
    with backend.gpu.as_cupy():
        jitted = tb.jit(partial(getattr(loops, function.__name__), cupy), strict=True)
        result = jitted(*on_device(backend, *KERNELS[function][0]))
    assert_same(result.get(), function(*KERNELS[function][0]))
    [for_cupy] = [text for text in backend.gpu.texts if "void turns(" in text]
    for source in for_cupy, loop_source(function):
        ptx = nvrtc.build(Library(), source, "compute_90").image.decode()
        assert not re.search(r"\b(div|rem|fma|atom|red|call)\b", ptx)
        bodies = [body for _, body in re.findall(r"^(\$\w+):$(.*?)bra\s+\1;", ptx, re.MULTILINE | re.DOTALL)]
        assert [len(re.findall(r"(?:add|sub|mul|setp)\S*\.f64", body)) for body in bodies] == operations
        assert not any(re.search(r"\b(ld\.global|selp)", body) for body in bodies)


def test_other_sizes_and_strides_need_no_new_kernel_and_no_wait(backend, bits):
    gpu, jitted = backend.gpu, tb.jit(blur, strict=True)
    for shape in (9, 30), (40, 7), (2, 9), (9, 2):
        [image] = on_device(backend, uniform(*shape))
        gpu.log.clear()
        result = jitted(image[::-1, ::-1])
        assert loop_launches(gpu) == (shape[0] > 2) and not gpu.log.of("wait", "download")
        assert_same(result.get(), blur(uniform(*shape)[::-1, ::-1]))
    assert sum("void turns(" in text for text in gpu.texts) == 1


def test_threads_that_make_arrays_take_turns_at_the_memory(backend, monkeypatch):
    monkeypatch.setattr("tensorbackend_cupy.kernels.turns._SCRATCH_BYTES", 1)
    arguments = KERNELS[own_scratch][0]
    assert_same(compiled(own_scratch)(*arguments, backend=backend).get(), own_scratch(*arguments))
    assert loop_launches(backend.gpu) == 2


def test_a_variable_outlives_an_inner_loop_of_no_turns(backend):
    arguments = uniform(7, 9) + 1j, 0
    assert_same(on_host(compiled(last_counter)(*arguments, backend=backend)), last_counter(*arguments))


A, B = Symbol("a", signed=True), Symbol("b", signed=True)
_WIDE = A.size * 6364136223846793005 + 1
LONG = [
    *(A.size // B.size, (A.size + 1) % B.size, _WIDE // B.size, _WIDE * _WIDE % (B.size * B.size - 3)),
    maximum(_WIDE * B.size, -A.size),
]
PIECES = [size // 2**shift % 2**62 for size in LONG for shift in (0, 124)]


@cache
def long_arithmetic():
    """A loop that stacks each of the pieces."""
    number, count = tb.Spec("int64"), len(PIECES)
    nodes = tuple([Node(SizeValue(size), (), (3 + at,)) for at, size in enumerate(PIECES)])
    sizes = (0, A), (1, B), (2, Symbol("turn"))
    body = Program(nodes, (), (number,) * (3 + count), (0, 1, 2), tuple(range(3, 3 + count)), _size_inputs=sizes)
    loop = Node(Loop((body,), (A.size, B.size), 0, 17), (), tuple(range(2, 2 + count)))
    specs = (number, number, *[tb.Spec("int64", (17,))] * count)
    return Program((loop,), (), specs, (0, 1), loop.results, _size_inputs=sizes[:2])


def test_pythons_ints_are_exact_however_large(backend):
    graph, edges = tb.compile(long_arithmetic()), [0, -1, 7, -13, 9, 0x7FFFFFFF00000001, 2**63 - 1, -(2**63)]
    for pair in itertools.product(edges, repeat=2):
        expected = [evaluate(size, dict(zip((A, B), pair, strict=True))) for size in PIECES]
        assert [x.get()[-1] for x in graph(*pair, backend=backend)] == expected, pair
    assert loop_launches(backend.gpu) == len(edges) ** 2


def past_the_end(a, shift):
    for i in range(len(a)):
        for j in range(a.shape[1]):
            a[i, j] += a[i, (j + 1) % a.shape[1]] if i < 11 else a[i, j + shift]


def by_zero(a, shift):
    for i in range(len(a)):
        for j in range(a.shape[1]):
            a[i, j] += 100 // (i * j - 77 // shift)


def too_large(a, shift):
    for i in range(len(a)):
        n = 1
        for _ in range(i):
            n *= 3 + 99 * (shift == 1)
        a[i, 0] += n % 1000


def raises_before_a_turn_that_never_ends(a, shift):
    for i in range(len(a)):
        if i == 5 and shift == 1:
            raise ValueError(i)
        while i == 9 and shift == 1:
            a[i, 0] += 1
        a[i, 1] = i


def outcome(function, a, shift):
    try:
        function(a, shift)
    except (IndexError, ZeroDivisionError, ValueError) as error:
        return type(error), a.tolist()
    return None, a.tolist()


@pytest.mark.parametrize("function", [past_the_end, by_zero, too_large, raises_before_a_turn_that_never_ends])
def test_a_failing_turn_leaves_what_python_would(gpu, function):
    jitted = tb.jit(function, strict=True)
    for shift in -2, 1:
        a = cupy.asarray(whole(18, 12))
        gpu.log.clear()
        assert outcome(jitted, a, shift) == outcome(function, whole(18, 12), shift)
        assert loop_launches(gpu) == 1
    assert jitted.stats().traces == 1


def test_a_stepping_loop_launches_a_kernel_for_each_inner_loop_and_never_waits(gpu):
    def relax(u, steps):
        for _ in range(steps):
            for start in 1, 2:
                for i in range(start, len(u) - 1, 2):
                    u[i] = (u[i - 1] + u[i + 1]) / 2

    jitted, expected = tb.jit(relax, strict=True), uniform(90)
    jitted(u := cupy.asarray(expected), 4)
    gpu.log.clear()
    jitted(u, 5)
    assert loop_launches(gpu) == 10 and not gpu.log.of("wait")
    relax(expected, 9)
    assert_same(u.get(), expected)


def test_a_few_long_rows_each_get_the_whole_device(backend):
    def norms(a):
        out = np.zeros(len(a))
        for i in range(len(a)):
            out[i] = np.sum(a[i] * a[i])
        return out

    graph = tb.compile(tb.trace(norms, whole(9, 9)))
    for shape, launches in ((5, 2000), 0), ((5, 200), 1):
        assert_same(graph(whole(*shape), backend=backend).get(), norms(whole(*shape)))
        assert loop_launches(backend.gpu) == launches


def recurrence(x, decay, stop):
    total = 0.0
    for i in range(1, len(x)):
        x[i] += decay[i] * x[i - 1]
        total += x[i]
        if i % 100 == 50:
            print(i, f"{float(total):.9f}")
        if i == stop:
            raise ValueError(i)
    return total


def test_dependent_turns_run_on_the_host_with_one_copy_each_way(gpu, capsys):
    jitted, counts = tb.jit(recurrence, strict=True), []
    for n in 60, 61, 140:
        x, decay, expected = cupy.asarray(uniform(n)), cupy.asarray(uniform(n) / 2), uniform(n)
        gpu.log.clear()
        total = jitted(x, decay, -1)
        counts.append(len(gpu.log))
        moved = [entry.kind for entry in gpu.log.of("upload", "download") if entry.size == x.nbytes]
        assert moved == ["download", "download", "upload"]
        printed = capsys.readouterr().out
        assert float(total) == recurrence(expected, uniform(n) / 2, -1) and printed == capsys.readouterr().out
        assert_same(x.get(), expected)
    assert counts[1] == counts[2]


def test_an_error_on_the_host_leaves_the_earlier_turns_on_the_device(gpu):
    jitted, expected = tb.jit(recurrence, strict=True), uniform(80)
    jitted(cupy.ones(160)[::2], cupy.ones(80), -1)
    x = cupy.asarray(np.repeat(expected, 2))
    for function, arguments in (jitted, (x[::2], cupy.ones(80))), (recurrence, (expected, np.ones(80))):
        with pytest.raises(ValueError, match="20"):
            function(*arguments, 20)
    assert_same(x.get(), np.stack([expected, uniform(80)], 1).ravel())


def test_what_only_a_savepoint_holds_stays_on_the_device(gpu):
    def count(x, field, scale):
        field, scale = field * 2, scale + 1
        try:
            for i in range(1, len(x)):
                x[i] += x[i - 1] + 7 // (40 - i)
        except ZeroDivisionError:
            field += scale
        return field

    jitted = tb.jit(count, strict=True)
    for n in 30, 50:
        x, expected = cupy.ones(n), np.ones(n)
        result = jitted(x, cupy.asarray(whole(999)), cupy.asarray(whole(1))[0])
        assert not any(entry.size == result.nbytes for entry in gpu.log.of("download"))
        assert_same((result.host, x.host), (count(expected, whole(999), whole(1)[0]), expected))


def test_pythons_numbers_go_to_the_kernel_as_arguments(gpu):
    def shrink(a, rate, shift):
        for i in range(len(a)):
            a[i] = np.sum(a[i] * rate) + shift

    jitted, expected = tb.jit(shrink, strict=True), whole(20, 30) + 0j
    a = cupy.asarray(expected)
    for rate in 0.5, 0.25:
        gpu.log.clear()
        jitted(a, rate, 2j), shrink(expected, rate, 2j)
    assert [entry.name for entry in gpu.log] == ["turns"]
    assert_same(a.get(), expected)


def test_a_number_that_the_host_has_summed_goes_on_to_a_kernel(backend):
    def normalised(x):
        total = np.float64(0)
        for element in x:
            total += element
        return x / total

    result = tb.compile(tb.trace(normalised, uniform(30)))(uniform(30), backend=backend)
    assert_same(result.get(), normalised(uniform(30)))


def running_sum(x, turns):
    x = x.copy()
    for i in range(turns):
        x[i + 1] += x[i]
    return x


def test_a_large_array_stays_on_the_device_for_a_few_turns(backend):
    graph, x = tb.compile(tb.trace(running_sum, np.ones(9), 5)), np.ones(100_000)
    assert "on the host" in graph.describe("cupy")
    for turns, moves in (2, False), (50, True):
        result = graph(x, turns, backend=backend)
        assert any(entry.size == x.nbytes for entry in backend.gpu.log.of("download")) == moves
        assert_same(result.host, running_sum(x, turns))


def test_a_loop_stays_on_the_device_while_a_graph_is_captured(gpu):
    jitted, x = tb.jit(running_sum, strict=True), cupy.ones(20)
    with cupy.cuda.Stream() as stream:
        jitted(x, 9)
        stream.begin_capture()
        result = jitted(x, 9)
        stream.end_capture().launch()
    assert_same(result.get(), running_sum(np.ones(20), 9))


# Each of twenty turns runs a random program on its own rows.
IN_ROWS = """
one = f


def f(x, y, m, p, q, h, n, w):
    rows = np.arange(20)[:, None]
    xs, ys, ms, ps, out = x * rows / 8, y + rows / 4, m + rows[..., None], (p + rows) % 5, np.zeros((20, 4))
    for i in range(len(xs)):
        out[i, 0], out[i, 1], out[i, 2], out[i, 3], _, _ = one(xs[i], ys[i], ms[i], ps[i], q, h, n, w)
    return out, xs, ys, ms, ps
"""


@pytest.mark.parametrize("seed", [4, 5, 10, 24])
def test_random_programs_give_cpythons_bits(backend, seed):
    features = random_loops.FEATURES - {"lists", "prints", "attributes", "comprehensions", "swaps"}
    source = random_loops.program(seed, features, depth=2) + IN_ROWS
    jitted = tb.jit(random_loops.function(source), backend=backend)
    for size in 5, 9:
        got = random_loops.outcome(lambda *given: list(map(to_host, jitted(*given))), seed, size)
        assert got == random_loops.outcome(random_loops.function(source), seed, size)
    assert loop_launches(backend.gpu) == 2
