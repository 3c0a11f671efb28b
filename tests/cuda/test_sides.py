"""Each value lives where plain CuPy code would put it."""

from functools import partial
from itertools import groupby
from types import SimpleNamespace

import array_api_compat
import cupy
import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, real
from cuda.both_ways import arguments, both_ways, shown


def writes_both(x, h):
    x[1:] += cupy.asarray(h)[:-1]
    h[0] = float(x.sum())
    h[1] = x[2]


def writes_before_a_check(x, batch):
    x[0] = 5
    return np.linalg.inv((x.get()[:4] * np.eye(4)) + batch[:, :4])


def keeps_the_old(x):
    old = x.get()
    x *= 2
    return old, x.get()


def sets(x, h):
    x.set(h * 2)


def shares_a_sum(x):
    total = x.sum()
    other = total
    total += 1
    return other


def swaps_views(x):
    first = x[0]
    x[0] = x[1]
    x[1] = first
    return first


def scatters(x, index, picks, h):
    x[index[:2]] = 0
    x[picks[:2]] = h[:2]


def asks(x, h):
    made = np.ones(2), cupy.ones(2), x.get(), cupy.asarray(h), x.sum(), h.sum()
    return [(isinstance(each, cupy.ndarray), cupy.get_array_module(each).__name__) for each in made]


def in_batches(batch, w):
    return sum((cupy.asarray(batch[i]) @ w) ** 2 for i in range(4))


PROGRAMS = {
    "made on the device": lambda n: cupy.arange(n) * 2.0,
    "made on the host": lambda x, n: (np.arange(n), x * 2),
    "made like another": lambda x, h: (np.zeros_like(x), cupy.ones_like(h), np.ones_like(h), np.r_[h, 1.0]),
    "made from numbers": lambda a: (cupy.sqrt(a), np.sqrt(a), a * 2, cupy.array([1, a]), cupy.sin(2.0)),
    "uploaded": lambda h: cupy.asarray(h) * 2,
    "uploaded for a product": lambda batch, w: cupy.asarray(batch) @ w,
    "uploaded transposed": lambda batch: cupy.asarray(batch.T, dtype="float32"),
    "uploaded beside an argument": lambda x, h: x * cupy.asarray(h),
    "downloaded": lambda w: (cupy.asnumpy(w), w.T.get(), cupy.asnumpy([1, 2])),
    "a sum downloaded": lambda x: (x.sum().get(), cupy.asnumpy(x[0])),
    "compared": lambda x, y: (cupy.allclose(x, y), np.array_equal(x, x), cupy.array_equiv(x, y), np.allclose(1, 1)),
    "there and back": lambda x, h: cupy.asarray(np.sort((x * 2).get()) + h) + x,
    "indices on the host": lambda x, picks: (x[picks], x[picks[0]]),
    "a mask on the host": lambda x, h: x[h > 0],
    "a size from the device": lambda x, h: h[: len(x[x > 0])] * 2,
    "a scalar of the host's": lambda x, h: x * h[0] + h.sum(),
    "a number from the device": lambda x, h: (h * float(x.sum()), np.sqrt(abs(x[0].item())), np.full(2, float(x[1]))),
    "numbers that are checked": lambda x, a: x * (1 / a),
    "indices wrap": lambda x, index: (x[index], x[index[0]], x.take(index), x[[9, -9]]),
    **{f.__name__: f for f in (writes_both, writes_before_a_check, keeps_the_old, sets, shares_a_sum, swaps_views)},
    **{f.__name__: f for f in (scatters, asks, in_batches)},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_the_same_with_no_more_traffic(gpu, name):
    jitted, ours, plain = both_ways(gpu, PROGRAMS[name], partial(tb.jit, strict=True))
    assert jitted.stats().traces == 1, jitted.explain()
    assert ours <= plain


REFUSED = {
    "operator": lambda x, h: x * h,
    "reflected": lambda x, h: h + x,
    "made on the host": lambda x: x + np.arange(6),
    "made before any device": lambda n: np.arange(n) * cupy.arange(n),
    "function": lambda h: cupy.sin(h),
    "conversion": lambda x: np.asarray(x),
    "index": lambda h, index: h[index],
    "assignment": lambda x, h: h.__setitem__(slice(None), x),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_what_cupy_refuses_is_an_error(gpu, name, strict):
    function = REFUSED[name]
    for each in function, tb.jit(function, strict=strict):
        with pytest.raises(TypeError):
            each(*arguments(function, 0))


def test_captured_arrays_stay_where_they_are(gpu):
    weights, shift = cupy.asarray(real(6, 3)), real(6)
    _, ours, plain = both_ways(gpu, lambda batch: (cupy.asarray(batch + shift) @ weights, shift * 2))
    assert ours == plain == {"upload": 4 * 6 * 8}


def test_a_named_backend_has_everything(gpu):
    def f(x, h):
        return x * h + np.arange(6), cupy.asarray(h) + x

    x, h = arguments(f, 0)
    for backend, home in ("cupy", cupy.asarray), ("numpy", np.asarray):
        want = home(x.host * h + np.arange(6)), home(h + x.host)
        assert_same(shown(tb.jit(f, backend=backend, strict=True)(x, h)), shown(want))


def test_the_array_api_follows_the_data(gpu):
    def f(x, h):
        xp = tb.array_api
        return xp.ones(6) * x, xp.ones(6) * h, xp.zeros(2), xp.zeros(2, device=h.device), xp.sum(x)

    got = tb.jit(f, strict=True)(*arguments(f, 0))
    assert [type(each) for each in got] == [cupy.ndarray, np.ndarray, cupy.ndarray, np.ndarray, cupy.ndarray]


def by_namespace(x, h):
    ours, hosts = array_api_compat.array_namespace(x), array_api_compat.array_namespace(h)
    return ours.zeros(6, device=x.device) + ours.asarray(h), hosts.arange(3), ours.arange(3)


def with_a_table(x, h, steps):
    energies = np.zeros(steps)
    for step in range(steps):
        x = cupy.roll(x, 1) * h[step % 6]
        energies[step] = float(x.sum())
    return x, energies


def with_histories(x, steps):
    numbers, scalars, arrays = [], [], []
    for step in range(steps):
        x = cupy.roll(x, 1) * 0.5 + 1
        numbers.append(float(x.sum()))
        scalars.append(np.sqrt(step))
        arrays.append(x.max())
    return numbers, scalars, arrays, np.array(numbers), cupy.stack(arrays)


def on_the_host(x, h, steps):
    for _ in range(steps):
        h = np.cos(h)
    return x + cupy.asarray(h)


@pytest.mark.parametrize("function", [by_namespace, with_a_table, with_histories, on_the_host])
def test_namespaces_and_loops_keep_to_their_sides(gpu, function):
    jitted, _, _ = both_ways(gpu, function, partial(tb.jit, strict=True))
    assert jitted.stats().traces == 1


def test_buffers_that_change_places_are_told_apart_with_no_wait(gpu):
    @tb.jit
    def advance(state, steps):
        for _ in range(steps):
            state.new[1:] = state.old[:-1] + 1
            state.old, state.new = state.new, state.old

    state = SimpleNamespace(old=(first := cupy.zeros(6)), new=cupy.zeros(6))
    for steps in 3, 4, 5:
        gpu.log.clear()
        advance(state, steps)
    assert state.old is first and first.host.tolist() == [0, 1, 2, 3, 4, 5] and not gpu.log.of("wait")


def test_a_loop_over_batches_has_one_on_the_device_at_a_time(gpu):
    def train(batch, w, steps):
        for step in range(steps):
            w -= 0.1 * cupy.tanh(cupy.asarray(batch[step % 4]) @ w)

    jitted, ours, plain = both_ways(gpu, train)
    assert ours == plain and "Python runs a loop" in jitted.explain()
    given = arguments(in_batches, 0)
    gpu.log.clear()
    tb.jit(in_batches)(*given)
    assert [kind for kind, _ in groupby(gpu.log.kinds, lambda kind: kind == "upload")] == [True, False] * 4


LOSSES = {
    "of the device's": lambda w, batch: ((cupy.asarray(batch) @ w) ** 2).sum(),
    "through an upload": lambda batch, w: ((cupy.asarray(batch * batch) @ w) ** 2).sum(),
    "through a download": lambda x, h: np.sin((x * x).get() * h).sum(),
    "through a scalar": lambda h, x: (x * h[0] * h[1]).sum(),
    "unused": lambda h, x: x.sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_gradient_is_where_its_argument_is(gpu, name):
    loss = LOSSES[name]
    x, other = arguments(loss, 0)
    direction = real(*x.shape, seed=5)
    step = cupy.asarray(direction * 1e-6) if isinstance(x, cupy.ndarray) else direction * 1e-6
    slope = float(loss(x + step, other) - loss(x - step, other)) / 2e-6
    pulled = lambda x, other: tb.vjp(lambda x: loss(x, other), x)[1](1.0)[0]  # noqa: E731
    for gradient in tb.grad(loss), tb.jit(tb.grad(loss), strict=True), pulled:
        assert type(got := gradient(x, other)) is type(x)
        assert np.sum(getattr(got, "host", got) * direction) == pytest.approx(slope, rel=1e-6)


def test_vmap_goes_through_a_transfer(gpu):
    def rows(batch, w):
        return tb.vmap(lambda row: (cupy.asarray(row) @ w, row * 2))(batch)

    for decorate in partial(tb.jit, strict=True), lambda f: f:
        both_ways(gpu, rows, decorate, lambda batch, w: (cupy.asarray(batch) @ w, batch * 2))


def test_results_stay_on_a_named_backend_after_a_loop(gpu):
    def f(h):
        h = h * 2
        for i in range(1, len(h)):
            h[i] += h[i - 1]
        return h

    assert_same(shown(tb.jit(f, backend="cupy", strict=True)(real(6))), shown(cupy.asarray(f(real(6)))))
