"""CuPy's streams, events, generators and raw kernels are used on every call of a jitted function, in their turn."""

import cupy
import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same
from tensorbackend.frontend import trust


def story(backend, monkeypatch):
    """Mocks take the place of what needs a device. They pass for CuPy's own, and note what they can see."""
    seen, upload = [], tb.Context(backend).asarray
    state = upload(np.zeros(4))

    def mock(name, answer=lambda *args: None):
        def method(*args):
            seen.append((name, state.get()))
            return answer(*args)

        scope = {"__name__": "cupy.cuda", "method": method}
        return eval("lambda *args: method(*args)", scope)

    def instance(name, **methods):
        members = {key: mock(f"{name}.{key}", answer) for key, answer in methods.items()}
        return type(name, (), {**members, "__module__": "cupy.cuda"})()

    nothing = lambda *args: None  # noqa: E731
    stream = instance("Stream", __enter__=lambda self: self, __exit__=nothing, synchronize=nothing)
    event = instance("Event", record=nothing)
    kernel = instance("RawKernel", __call__=lambda self, grid, block, arrays: np.add(arrays[0].host, 1, arrays[1].host))
    monkeypatch.setattr(cupy.random, "rand", mock("rand", lambda n: upload(np.full(n, float(len(seen))))))

    @tb.jit
    def step(x):
        with stream:
            state[...] = x * 2 + cupy.random.rand(4)
            event.record(stream)
            kernel((1,), (4,), (state * 3, x))
            state[...] = x - 1
        stream.synchronize()
        return (x + state).get()

    return [step(upload(np.arange(4.0) + k)) for k in range(3)], seen, step


def test_each_is_done_on_every_call(backend, monkeypatch):
    *got, step = story(backend, monkeypatch)
    names = ["Stream.__enter__", "rand", "Event.record", "RawKernel.__call__", "Stream.__exit__", "Stream.synchronize"]
    assert [name for name, _ in got[1]] == names * 3
    assert step.stats().traces == 1 and step.stats().fallbacks == 0
    for k, answer in enumerate(got[0]):
        before = (np.arange(4.0) + k) * 2 + 6 * k + 2
        assert_same([got[1][6 * k + turn][1] for turn in (2, 4)], [before, before * 3])
        assert type(answer) is np.ndarray
        assert_same(answer, before * 6 + 1)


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
