"""Other libraries' objects never go stale, and keep nothing of a trace."""

import sys

import numpy as np
import opt_einsum
import pytest

import tensorbackend as tb
from agreement import assert_same, real

XS = [real(4, seed=k) for k in range(6)]


def test_pandas(tell):
    pd = pytest.importorskip("pandas")

    def story(jit):
        frame, seen = pd.DataFrame({"gain": np.arange(4.0), "kind": list("abab")}), []

        @jit
        def step(x, given):
            frame["last"] = x * 2
            means = frame.groupby("kind")["gain"].mean()
            return x * frame["gain"].to_numpy() + frame.loc[1, "gain"] + means["a"] + given.gain.values, x + frame.gain

        for k, x in enumerate(XS):
            frame.loc[k % 4, "gain"] += 1
            array, series = step(x, frame)
            seen.append((array, type(series), series.to_numpy(), frame["last"].to_numpy()))
        return seen

    tell(story)


def test_h5py(tell):
    h5py = pytest.importorskip("h5py")

    def story(jit):
        with h5py.File("run.h5", "w") as file:
            frames, weights = (
                file.create_dataset("frames", (6, 4), float),
                file.create_dataset("weights", data=np.ones(4)),
            )

            @jit
            def step(x, k):
                frames[k] = x * weights[:] * file.attrs["gain"]
                x += weights
                return frames[k] + x

            seen = []
            for k, x in enumerate(XS):
                file.attrs["gain"], weights[0] = k, k
                seen.append(step(x.copy(), k))
            return seen, frames[:]

    tell(story)


def test_torch(tell):
    torch = pytest.importorskip("torch")

    def story(jit):
        torch.manual_seed(0)
        layer, scale, seen = torch.nn.Linear(4, 4, dtype=torch.float64), torch.ones(4), []

        @jit
        def step(x):
            with torch.no_grad():
                mapped = layer(torch.from_numpy(x * 2)).numpy()
            return mapped * scale.numpy() + torch.randn(4).numpy()

        for x in XS:
            scale += 1
            torch.nn.init.normal_(layer.weight)
            seen.append(step(x))
        return seen

    tell(story)


def test_einops_keeps_no_traced_size():
    einops = pytest.importorskip("einops")

    def halves(x):
        return einops.rearrange(x * 2, "(a b) c -> a (b c)", a=2)

    compiled = tb.jit(halves, strict=True)
    compiled(real(2, 2))
    tb.trace(halves, real(4, 5))
    for shape in (4, 3), (6, 2), (4, 5):
        assert_same(compiled(real(*shape)), halves(real(*shape)))
    assert compiled.stats().traces == 1


def searched_by_cotengra(a):
    import cotengra

    return tb.einsum(
        "ab,bc,cd,da", a, a, a, a, optimize=cotengra.HyperOptimizer(["greedy"], max_repeats=2, optlib="random")
    )


EXPRESSION = opt_einsum.contract_expression("ab,bc,ca", *[(3, 3)] * 3)
SEARCHES = {
    "by name": lambda a: opt_einsum.contract("ab,bc,cd,da", a, a, a, a, optimize="random-greedy"),
    "an optimiser": lambda a: np.einsum("ab,bc,cd,da", a, a, a, a, optimize=opt_einsum.RandomGreedy(max_repeats=2)),
    "an expression": lambda a: EXPRESSION(a, a, a) * 2,
    "cotengra": searched_by_cotengra,
}


@pytest.mark.filterwarnings("ignore::UserWarning:cotengra")
@pytest.mark.parametrize("case", SEARCHES)
def test_a_random_search_for_a_path_is_no_draw(case):
    if case == "cotengra":
        pytest.importorskip("cotengra")
    compiled, a = tb.jit(SEARCHES[case], strict=True), real(3, 3)
    want = np.trace(a @ a @ a) * 2 if case == "an expression" else np.trace(a @ a @ a @ a)
    assert [compiled(a) for _ in range(3)] == pytest.approx([want] * 3)
    assert compiled.stats().traces == 1


LIBRARY = """
import os
import numpy as np

SETTINGS, calls = {"gain": 2.0}, []

def scaled(x):
    calls.append(len(x))
    out = np.zeros(len(x))
    out[1:] = x[:-1] * SETTINGS["gain"]
    return out

def with_a_foreign_call(x):
    calls.append(0)
    return x * os.getpid() / os.getpid()
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "their_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield __import__("their_library")
    del sys.modules["their_library"]


def test_an_installed_library_is_followed_when_it_is_handed_a_traced_array(installed):
    compiled = tb.jit(lambda x: installed.scaled(x) + 1, strict=True)
    for installed.SETTINGS["gain"] in (2.0, 3.0, 4.0):
        assert_same(compiled(XS[0]), np.append(0, XS[0][:-1]) * installed.SETTINGS["gain"] + 1)
    assert installed.calls == [4] * 3 and "outside call" not in compiled.explain()


def test_a_library_that_cannot_be_followed_is_one_outside_call(installed):
    compiled = tb.jit(lambda x: installed.with_a_foreign_call(x) + 1)
    assert_same(list(map(compiled, XS)), [x + 1 for x in XS])
    assert installed.calls == [0] * 6
    assert [line for line in compiled.explain().splitlines() if line.startswith("outside")] == [
        "outside call: their_library.with_a_foreign_call"
    ]
