"""CuPy's streams, events, devices, generators and users' kernels are used on every call, in their turn."""

import runpy
from pathlib import Path

import cupy
import cupyx.scipy.ndimage
import numpy as np
import pytest
import scipy.ndimage

import tensorbackend as tb
from agreement import assert_same, real
from cuda.both_ways import arguments, both_ways, shown, traffic
from tensorbackend.frontend import trust
from tensorbackend_cupy.library import Library

DOUBLE = 'extern "C" __global__ void twice(const double* x, double* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }'


def story(gpu):
    """What was done on which stream, with all arithmetic that comes in a row as one piece of work."""
    told = []
    for entry in gpu.log:
        is_work = entry.kind in ("launch", "library") and entry.name != "twice"
        line = "work" if is_work else entry.kind, entry.stream, entry.device
        told += [line] * (told[-1:] != [line] or not is_work)
    return told


def test_streams_and_events_take_effect_in_order(gpu):
    first, second, event = cupy.cuda.Stream(), cupy.cuda.Stream(), cupy.cuda.Event()
    twice = cupy.RawKernel(DOUBLE, "twice")

    def step(x, y):
        with first:
            z = x * 2 + 1
            twice((1,), (6,), (z, y))
            y += cupy.sin(z)
            event.record()
        with second:
            second.wait_event(event)
            z = y * z - 1
        second.synchronize()
        return z + 1

    jitted = tb.jit(step)
    for seed in range(3):
        outcomes, stories = [], []
        for each in jitted, step:
            given = arguments(step, seed)
            gpu.log.clear()
            outcomes.append(shown((each(*given), given)))
            stories.append(story(gpu))
        assert_same(*outcomes)
        assert stories[0] == stories[1]
    kinds = ["work", "launch", "work", "record", "wait_event", "work", "wait", "work"]
    assert [kind for kind, _, _ in stories[0]] == kinds and len({stream for _, stream, _ in stories[0]}) == 3
    assert (jitted.stats().traces, jitted.stats().fallbacks) == (1, 0)


def test_a_number_that_is_read_still_orders_two_streams(gpu):
    first, second = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)

    def normalised(x):
        with first:
            y = x * 2
            total = float(y.sum())
        with second:
            return y / total

    jitted, _, _ = both_ways(gpu, normalised)
    given = arguments(normalised, 0)
    gpu.log.clear()
    jitted(*given)
    assert [line[:2] for line in story(gpu)][-2:] == [("wait", first), ("work", second)]


def test_a_number_for_a_kernel_and_for_later_is_fetched_once(gpu):
    scale = cupy.ElementwiseKernel("T x, T a", "T z", "z = x * a", "scale")

    def step(x):
        dt = float(x.max()) * 0.1
        return scale(x, dt) + dt

    _, ours, plain = both_ways(gpu, step)
    assert ours == plain


def in_order(w):
    for i in range(1, len(w)):
        w[i, 0] += w[i - 1, 0]


def before_a_check(w):
    w[:, 0] += 1
    return np.linalg.inv(np.eye(2) * float(w[0, 0]))


@pytest.mark.parametrize("function", [in_order, before_a_check])
def test_what_another_stream_writes_to_other_elements_is_not_lost(gpu, monkeypatch, function):
    w, want = cupy.ones((20, 2)), np.ones((20, 2))

    def meanwhile(log, entry):
        w.host[:, 1] += 1
        want[:, 1] += 1

    monkeypatch.setattr(type(gpu.log), "append", meanwhile, raising=False)
    tb.jit(function)(w)
    function(want)
    assert want[0, 1] > 1 and (w.host == want).all()


def test_constants_have_arrived_before_another_stream_can_use_them(gpu):
    jitted, x = tb.jit(lambda x: x * cupy.array([1.0, 5.0, 2.0])), cupy.ones(3)
    with cupy.cuda.Stream(non_blocking=True):
        jitted(x)
    kinds = gpu.log.kinds
    assert "upload" in kinds and kinds[-2:] == ["wait", "launch"]
    gpu.log.clear()
    assert jitted(x).host.tolist() == [1, 5, 2] and gpu.log.kinds == ["launch"]


def test_only_the_users_own_uploads_read_the_users_memory(gpu, monkeypatch):
    """An upload from pinned memory happens later, when the host may have written to it."""

    def f(x, table, sent):
        for step in range(len(table)):
            x += table[step]
        return x + cupy.asarray(sent.T)

    jitted, x, table, sent, read = tb.jit(f, strict=True), cupy.zeros(40), np.arange(150.0), np.ones((40, 5)), []
    jitted(x, table, sent)
    upload = Library.upload
    monkeypatch.setattr(Library, "upload", lambda self, array: read.append(array) or upload(self, array))
    assert_same(jitted(x, table, sent).get(), np.full((5, 40), 2 * table.sum() + 1))
    is_shared = {each.size: np.shares_memory(each, table) or np.shares_memory(each, sent) for each in read if each.ndim}
    assert is_shared == {table.size: False, sent.size: True}


def test_a_loop_over_a_table_of_the_hosts_can_be_captured(gpu):
    table, x = np.linspace(0, 1, 150), cupy.zeros(3)

    @tb.jit
    def drive(x):
        for step in range(len(table)):
            x += table[step]

    with cupy.cuda.Stream(non_blocking=True) as stream:
        drive(x)
        stream.begin_capture()
        drive(x)
        stream.end_capture().launch()
    assert_same(x.host, np.full(3, 2 * table.sum()))


def test_cupys_factorisations_neither_wait_nor_raise(gpu):
    def solved(w, x):
        normal = w.T @ w
        return cupy.linalg.solve(normal, x[:3]) * 2, cupy.linalg.cholesky(-normal), cupy.interp(x, x * 0 + 1, x)

    jitted, ours, _ = both_ways(gpu, solved)
    assert not ours and (jitted.stats().traces, jitted.stats().fallbacks) == (1, 0)


def on_each_device(h):
    made = []
    for number in range(2):
        with cupy.cuda.Device(number):
            made.append(cupy.asarray(h) * 2 + cupy.ones(6))
    return made


def to_another_device(x):
    with cupy.cuda.Device(1):
        moved = cupy.asarray(x) + cupy.arange(6)
    return moved, x * 2


def beside_an_array(x):
    with x.device:
        return cupy.ones(6) + x, x.device.id, x.device == cupy.cuda.Device(0), x.device == cupy.cuda.Device(1)


def gathered(h):
    first, second = on_each_device(h)
    return first.get() + second.get()


@pytest.mark.parametrize("function", [on_each_device, to_another_device, beside_an_array, gathered])
def test_arrays_are_made_on_the_current_device(gpu, function):
    jitted, ours, plain = both_ways(gpu, function)
    assert ours == plain and jitted.stats().fallbacks == 0


def test_work_on_two_devices_at_once_is_left_to_cupy(gpu):
    def exchanged(h):
        first, second = on_each_device(h)
        first.set(second.get())
        return first * float(second[0])

    with pytest.warns(tb.FallbackWarning, match="several devices"):
        both_ways(gpu, exchanged)


def test_one_trace_follows_the_current_device(gpu):
    jitted = tb.jit(lambda n: cupy.arange(n) * 2.0, strict=True)
    for number in 0, 1, 0:
        with cupy.cuda.Device(number):
            assert jitted(3).device.id == number
    assert jitted.stats().traces == 1


def test_an_array_on_another_device_is_not_taken_for_one_on_this(gpu):
    jitted, x = tb.jit(lambda x: cupy.asarray(x) * 2), cupy.ones(3)
    for number in 0, 0, 1, 0:
        with cupy.cuda.Device(number):
            assert jitted(x).device.id == number


def drawn(x):
    cupy.random.seed(3)
    return cupy.random.rand(6) * x


OUTSIDE = {
    "elementwise": lambda: cupy.ElementwiseKernel("T x", "T z", "z = x * x", "square"),
    "reduction": lambda: cupy.ReductionKernel("T x", "T z", "x * x", "a + b", "z = a", "0", "norm"),
    "fused": lambda: cupy.fuse()(lambda x: x * x + 1),
    "random": lambda: drawn,
    "generator": lambda: lambda x: cupy.random.default_rng(1).standard_normal(6) + x,
    "filter": lambda: lambda x: cupyx.scipy.ndimage.gaussian_filter(x, 1.0),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_a_call_of_cupys_own_stays_on_the_device(gpu, name):
    call = OUTSIDE[name]()
    jitted, ours, _ = both_ways(gpu, lambda x: call(x * 2 + 1) * 2 + 1)
    assert not ours and (jitted.stats().traces, jitted.stats().fallbacks) == (1, 0)
    assert jitted.stats().compiles > 0


def test_a_loop_that_calls_a_kernel_has_its_turns_compiled(gpu):
    twice = cupy.RawKernel(DOUBLE, "twice")

    def run(x, y, steps):
        for _ in range(steps):
            twice((1,), (6,), (x, y))
            x = cupy.sin(y) * 0.5 + x * x * 0.1
        return x

    jitted, ours, _ = both_ways(gpu, run)
    given = arguments(run, 0)
    gpu.log.clear()
    jitted(*given)
    assert not ours and gpu.log.kinds == ["launch"] * 2 * given[-1]


def test_the_example_is_the_same_without_its_decorator(gpu):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/cupy_simulation.py"))
    jitted, outcomes = example["advance"], []
    for advance in jitted, jitted.__wrapped__:
        gpu.log.clear()
        outcomes.append((example["simulate"](200, 16, 4, advance), traffic(gpu)["wait"]))
    assert outcomes[0] == outcomes[1] and outcomes[0][0][-1] > 2 * outcomes[0][0][0]
    assert (jitted.stats().traces, jitted.stats().fallbacks) == (1, 0) and "compiled loop" in jitted.explain()


@pytest.mark.parametrize(
    "name",
    [
        *("cuda.Stream", "cuda.Event", "cuda.get_current_stream", "cuda.runtime.deviceSynchronize", "RawKernel"),
        *("ElementwiseKernel", "random.rand", "random.default_rng", "get_default_memory_pool", "save", "load"),
        "fft.config.get_plan_cache",
    ],
)
def test_the_real_ones_are_not_trusted(name):
    real = eval(f"cupy.{name}")
    assert not trust.is_trusted(f"cupy.{name}") and not trust.is_trusted(trust.full_name(real))


def test_a_derivative_goes_through_cupyx_on_the_device(gpu):
    def loss(x, ndimage=cupyx.scipy.ndimage):
        return (ndimage.gaussian_filter(x * x, 1.0) ** 2).sum()

    x = real(6)
    want, given = tb.grad(lambda x: loss(x, scipy.ndimage))(x), cupy.asarray(x)
    gpu.log.clear()
    assert_same(tb.jit(tb.grad(loss), strict=True)(given).host, want)
    assert not gpu.log.of("download")


@pytest.mark.parametrize("wait", [lambda y: y.get(), lambda y: float(y.sum()), lambda y: y[0].item()])
def test_a_download_that_is_dropped_still_waits(gpu, wait):
    def f(x):
        wait(y := x * 2)
        return y

    _, ours, plain = both_ways(gpu, f)
    assert ours == plain and ours["wait"] == 1
