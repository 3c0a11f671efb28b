"""Random draws in compiled loops have NumPy's values and types, and leave the generator where NumPy would."""

import platform
import signal
import sys
import threading
import time

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same
from tensorbackend.ops.random import Draw, state_of
from tensorbackend_numpy import NumpyBackend
from tensorbackend_numpy.random import agreement, exported
from tensorbackend_numpy.random.samplers import SAMPLERS

BITS = [np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64]


class WithoutKernels(NumpyBackend):
    _has_routines = False

    def _engine(self, threads, device):
        return None


class WithoutSamplers(NumpyBackend):
    def _can_sample(self, sampler):
        return False


def shuffled(rng, x, **options):
    x = x.copy()
    return rng.shuffle(x, **options), x


def filled(method, out, *args):
    return method(*args, out=out) is out, out.copy()


# Each takes the generator, a vector of positive numbers, and the number of the turn.
OF_BOTH = {
    "uniform": lambda r, x, k: (r.uniform(), r.uniform(-1, k), r.uniform(high=x[0] + 1, size=3), r.uniform(-x, x)),
    "normal": lambda r, x, k: (r.normal(), r.normal(k, x[1]), r.normal(x[:, None], x), r.normal(0, x, (2, len(x)))),
    "standard": lambda r, x, k: (r.random(), r.standard_normal(), r.standard_exponential(), r.standard_normal(x.shape)),
    "sizes": lambda r, x, k: (r.random(()), r.random([2, 0]), r.random(k % 5).sum(), r.random(r.poisson(2)).sum()),
    "lists": lambda r, x, k: (r.normal([1, 2.5], (x[0], 2)), r.exponential(x[::-1].astype("float32"))),
    "counts": lambda r, x, k: (r.poisson(k), r.poisson(x), r.binomial(9 * k, x[0] / 9), r.binomial([3, 400], 0.7)),
    "shapes": lambda r, x, k: (r.laplace(), r.gumbel(k), r.logistic(), r.lognormal(), r.triangular(0, x[0], 9)),
    "gamma": lambda r, x, k: (r.gamma(x[0], 2), r.standard_gamma(x), r.beta(x[0], 0.5), r.chisquare(3), r.f(2, 3)),
    "tails": lambda r, x, k: (r.standard_cauchy(), r.standard_t(3), r.pareto(2), r.weibull(2), r.power(2)),
    "waits": lambda r, x, k: (r.rayleigh(), r.geometric(x / 3), r.negative_binomial(3, 0.5)),
    "choice": lambda r, x, k: (r.choice(k + 1), r.choice(x), r.choice([-1, 1]), r.choice((0.5, k), 3), r.choice(x, ())),
    "distinct": lambda r, x, k: (r.choice(k + 2, 2, False), r.choice(x, (2, 2), False), r.choice(9, replace=False)),
    "weights": lambda r, x, k: (r.choice(x, p=x / x.sum()), r.choice(3, 2, p=[0.25, 0, 0.75])),
    "orders": lambda r, x, k: (
        r.permutation(4),
        r.permutation(x),
        r.permutation(k)[:1].sum(),
        r.permutation(x[:, None] * x),
    ),
    "shuffle": lambda r, x, k: (shuffled(r, x), shuffled(r, x[:, None] - x), r.shuffle(x[::2])),
}
RARER = {
    "noncentral": lambda r, x, k: (r.noncentral_chisquare(2, k), r.noncentral_f(2, 3, 1)),
    "others": lambda r, x, k: (r.vonmises(0, 1), r.wald(1, 2), r.zipf(2), r.logseries(0.5), r.hypergeometric(5, k, 3)),
}
BY_PYTHON = {
    "vectors": lambda r, x, k: (r.dirichlet(x), r.multinomial(k, [0.2, 0.8], 2), r.multivariate_normal(x, np.diag(x))),
    "samples": lambda r, x, k: (r.choice(k + 30, 20, replace=False), r.choice(x, 20, p=x / x.sum())),
}
NATIVE = {
    np.random.Generator: OF_BOTH
    | RARER
    | {
        "integers": lambda r, x, k: (r.integers(k + 1), r.integers(-k, 2**40, 3), r.integers(0, 1, endpoint=True)),
        "wide": lambda r, x, k: (
            r.integers(3 * 2**30),
            r.integers(-(2**63), 2**63 - 1, endpoint=True),
            r.integers(k, size=0),
        ),
        "bounds": lambda r, x, k: (r.integers([1, 2**33]), r.integers([0, 3], 9, dtype="i4"), r.integers(5, dtype=int)),
        "float32": lambda r, x, k: (r.random(dtype=np.float32), r.standard_normal(3, "float32")),
        "out": lambda r, x, k: (filled(r.random, x[1:]), filled(r.standard_normal, np.empty((2, 3), order="F"))),
        "axes": lambda r, x, k: (
            *(r.choice(x[:, None] - x), r.choice(x[:, None] - x, (2, 3), axis=1)),
            *(r.permutation(x[:, None] - x, axis=-1), shuffled(r, x[:, None] - x, axis=1)),
        ),
    },
    np.random.RandomState: OF_BOTH
    | {
        "randint": lambda r, x, k: (
            r.randint(k + 1),
            r.randint(-3, 2**31 - 1, 3),
            r.randint([1, 9]),
            r.randint(5, dtype="u4"),
        ),
        "lengths": lambda r, x, k: (r.rand(), r.randn(), r.rand(2, len(x)), r.randn(3), r.random_sample(2)),
    },
}
OTHERS = {
    np.random.Generator: BY_PYTHON
    | {
        "narrow": lambda r, x, k: (
            r.integers(2, dtype=bool),
            r.integers(9, size=5, dtype="i1"),
            r.integers(2**64, dtype="u8"),
        ),
        "permuted": lambda r, x, k: (r.permuted(x[:, None] - x, axis=1), filled(r.permuted, np.empty_like(x), x)),
        "methods": lambda r, x, k: (r.standard_exponential(method="inv"), r.multivariate_hypergeometric([3, 4], 2)),
        "stacks": lambda r, x, k: r.multinomial([[3], [k]], [[0.5, 0.5], [0.1, 0.9], [1, 0]]),
    },
    np.random.RandomState: BY_PYTHON | RARER | {"tomaxint": lambda r, x, k: (r.tomaxint(), r.tomaxint(2))},
}


def rows(*tables):
    return [
        pytest.param(kind, draw, id=f"{kind.__name__} {name}")
        for table in tables
        for kind, draws in table.items()
        for name, draw in draws.items()
    ]


def assert_same_state(ours, theirs):
    np.testing.assert_equal(state_of(ours), state_of(theirs))


def agree(function, kind, calls, **options):
    """`function` takes a generator and then each of `calls`. One trace must serve all bit generators."""
    compiled = tb.jit(function, strict=True, **options)
    for seed, (bits, make) in enumerate(zip(BITS, calls, strict=True)):
        ours, theirs = (kind(bits(seed)), *make()), (kind(bits(seed)), *make())
        for _ in range(2):
            got, wanted = compiled(*ours), function(*theirs)
            assert_same((got, ours[1:]), (wanted, theirs[1:]))
            assert_same_state(ours[0], theirs[0])
    assert compiled.stats().traces == 1, compiled.explain()


def agree_on(kind, draw, **options):
    def turns(rng, x, count):
        last = None
        for k in range(count):
            last = draw(rng, x, k)
        return last

    agree(turns, kind, [lambda n=n: (np.linspace(0.5, 3, 5 + n), 7 + 4 * n) for n in range(4)], **options)


@pytest.fixture(autouse=True)
def takeovers(monkeypatch):
    """Python going on from a savepoint would hide any fault. A test that expects it empties this list."""
    from tensorbackend.jit.flight import Bailout

    seen, init = [], Bailout.__init__
    monkeypatch.setattr(
        Bailout, "__init__", lambda self, segment, error: (seen.append(repr(error)), init(self, segment, error))[1]
    )
    yield seen
    assert not seen


# This NumPy draws them in a way that we have no native code for.
CHANGED = ["RandomState.binomial"] if np.lib.NumpyVersion(np.__version__) >= "2.5.0" else []


@pytest.fixture
def never_python(monkeypatch):
    def evaluate(op, *args, plain=Draw.evaluate):
        assert f"{op.owner}.{op.method}" in CHANGED, f"{op.method} was left to Python"
        return plain(op, *args)

    monkeypatch.setattr(Draw, "evaluate", evaluate)


@pytest.mark.parametrize(("kind", "draw"), rows(NATIVE))
def test_common_draws_are_native(kind, draw, never_python):
    agree_on(kind, draw)


@pytest.mark.parametrize(("kind", "draw"), rows(OTHERS))
def test_other_draws_call_python(kind, draw):
    agree_on(kind, draw)


@pytest.mark.parametrize(("kind", "draw"), rows(NATIVE, OTHERS))
def test_the_interpreter_draws_alike(kind, draw):
    agree_on(kind, draw, backend=WithoutKernels())


@pytest.mark.parametrize("kind", NATIVE)
def test_a_backend_without_samplers_calls_python(kind):
    agree_on(kind, OF_BOTH["standard"], backend=WithoutSamplers())


@pytest.mark.parametrize("kind", NATIVE)
def test_rare_cases_have_numpys_bits(kind, never_python):
    def many(rng, n):
        total = 0
        for k in range(n // 100):
            total += rng.binomial(k, 0.01 + k % 7 / 7) + rng.choice(2**31 + k)
        for k in range(n // 50_000):
            last = rng.standard_normal(n), rng.exponential(size=n), rng.beta(k / 4 + 0.01, 0.6, n)
        return total, last

    ours, theirs = kind(np.random.PCG64(1)), kind(np.random.PCG64(1))
    np.testing.assert_equal(tb.jit(many, strict=True)(ours, 300_001), many(theirs, 300_001))
    assert_same_state(ours, theirs)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere NumPy may round a product and a sum only once")
@pytest.mark.parametrize("name", [name for name in SAMPLERS if name not in CHANGED])
def test_the_quickest_way_of_each_sampler_agrees(name):
    assert agreement.agreeing_way(name) is SAMPLERS[name].ways[0]


def test_a_sampler_that_disagrees_or_is_missing_is_not_used(monkeypatch):
    right, wrong = SAMPLERS["Generator.laplace"], SAMPLERS["Generator.gumbel"].ways[0]

    def missing(stream, *parameters):
        return exported.call("not_in_numpy", stream, returns="double")

    for ways, chosen in ((wrong, missing), None), ((missing, wrong, *right.ways), right.ways[0]):
        monkeypatch.setitem(SAMPLERS, "Generator.laplace", right._replace(ways=ways))
        assert agreement.agreeing_way.__wrapped__("Generator.laplace") is chosen


def test_native_draws_and_pythons_share_a_spare_normal_number():
    def mixed(rng, count):
        total = 0.0
        for _ in range(count):
            total += rng.randn() + rng.wald(1, 2) + rng.multivariate_normal([0], [[1]])[0]
        return total + rng.randn()

    agree(mixed, np.random.RandomState, [lambda n=n: (5 + n,) for n in range(4)])


def test_draws_in_branches_and_in_loops_with_no_inputs():
    def walk(rng, x):
        steps, place = 0, 0
        while rng.random() < 0.95:
            steps += 1
        for _ in range(50):
            place = rng.normal(place, 1)
        if x.sum() > 0:
            x += rng.random()
        return steps, place

    agree(walk, np.random.Generator, [lambda n=n: (np.full(3, n - 1.5),) for n in range(4)])


def test_turns_that_share_only_a_generator_run_in_order(never_python):
    def fill(rng, out):
        for k in range(len(out)):
            out[k] = np.sin(rng.random()) + rng.standard_normal(3)

    ours, theirs = [(np.random.default_rng(0), np.empty((100_000, 3))) for _ in range(2)]
    tb.jit(fill, strict=True, backend=tb.Context("numpy", threads=2))(*ours)
    fill(*theirs)
    assert_same(ours[1], theirs[1])


def test_the_global_generator_is_followed_through_its_changes(tell, never_python):
    def story(jit):
        @jit
        def walk(count):
            total = 0.0
            for _ in range(count):
                total += np.random.rand() + np.random.randn() + np.random.ranf() + np.random.randint(4)
            return total

        np.random.seed(1)
        seen, original = [walk(11), walk(12), np.random.randn()], np.random.get_bit_generator()
        np.random.seed(2)
        seen.append(walk(13))
        np.random.set_bit_generator(np.random.Philox(3))
        try:
            return [*seen, walk(15), np.random.randn()]
        finally:
            np.random.set_bit_generator(original)

    tell(story)


def test_two_names_may_be_one_generator_or_share_its_bits(tell, never_python):
    def story(jit):
        @jit
        def both(first, second, count):
            return [first.integers(9) - second.normal() for _ in range(count)]

        a, b = np.random.default_rng(0), np.random.default_rng(1)
        calls = (a, b), (a, a), (b, a), (a, np.random.Generator(a.bit_generator))
        return [both(*pair, 9) for pair in calls], a.random(), b.random()

    tell(story)


def test_generators_made_inside_or_held_by_objects(tell, never_python):
    class Walker:
        def __init__(self, seed):
            self.rng, self.place = np.random.default_rng(seed), 0.0

        def step(self):
            self.place += self.rng.normal()

    def story(jit):
        @jit
        def run(walker, seed, count):
            uniform = np.random.default_rng(seed).uniform
            for _ in range(count):
                if uniform() < 0.5:
                    walker.step()
            return uniform()

        walkers = [Walker(seed) for seed in range(3)]
        return [(run(each, seed, 20 + seed), each.place, each.rng.random()) for seed, each in enumerate(walkers)]

    tell(story)


def test_a_subclass_is_not_taken_for_numpys_generator(tell):
    class Loaded(np.random.Generator):
        def integers(self, *args, size=None, **kwargs):
            return np.zeros(size, int)

    def story(jit):
        @jit
        def total(rng, count):
            return sum(rng.choice(6) for _ in range(count))

        return [total(kind(np.random.PCG64(0)), 9) for kind in (np.random.Generator, Loaded)]

    tell(story, may_fall_back=True)


# Each fails on a late turn.
ERRORS = {
    "scale": lambda r, x, k: r.normal(0, 5 - k),
    "negative zero": lambda r, x, k: r.exponential(-0.0 if k == 6 else 1.0),
    "one of many": lambda r, x, k: r.poisson(x[::-1] - k).sum(),
    "range": lambda r, x, k: r.uniform(0, np.inf if k == 6 else 1.0),
    "empty": lambda r, x, k: r.choice(x[k:]),
    "size": lambda r, x, k: r.random(5 - k).sum(),
    "weights": lambda r, x, k: r.choice(2, p=[0.5, 0.5 + (k > 5)]),
    "too few": lambda r, x, k: r.choice(8 - k, 3, replace=False).sum(),
    "too many": lambda r, x, k: r.choice(5, k, replace=False).sum(),
    "after drawing": lambda r, x, k: r.multivariate_normal([0, 0], [[1, k / 5.5], [k / 5.5, 1]], check_valid="raise")[
        0
    ],
    "index": lambda r, x, k: x[k + r.choice(2)],
    "division": lambda r, x, k: r.random() / (6 - k),
}


@pytest.mark.parametrize("backend", [None, WithoutKernels()], ids=["native", "interpreted"])
@pytest.mark.parametrize(("kind", "draw"), rows(dict.fromkeys(NATIVE, ERRORS)))
def test_an_error_leaves_the_generator_where_python_would(kind, draw, backend, takeovers):
    def fill(rng, x, out):
        for k in range(len(out)):
            out[k] = rng.standard_normal()
            out[k] += draw(rng, x, k)

    def outcome(function):
        rng, out = kind(np.random.PCG64(0)), np.zeros(12)
        with pytest.raises((ValueError, OverflowError, IndexError, ZeroDivisionError)) as error:
            function(rng, np.arange(5.0, 13), out)
        return error.type, str(error.value), out, state_of(rng)

    np.testing.assert_equal(outcome(tb.jit(fill, backend=backend)), outcome(fill))
    assert takeovers.pop()


def count_draws(rng, counts, most):
    for _ in range(most):
        rng.standard_normal()
        counts[0] += 1


def is_free(lock):
    answers = []
    thread = threading.Thread(target=lambda: answers.append(lock.acquire(timeout=1) and not lock.release()))
    thread.start()
    thread.join()
    return answers[0]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a timer that sends a signal")
@pytest.mark.parametrize("kind", NATIVE)
def test_ctrl_c_leaves_the_generator_after_the_last_draw(kind, takeovers):
    compiled, counts = tb.jit(count_draws, strict=True), np.zeros(1, int)
    ours, theirs = kind(bits := np.random.PCG64(0)), kind(np.random.PCG64(0))
    compiled(ours, counts, 9)
    was_free = []

    def interrupt(*_):
        was_free.append(is_free(bits.lock))
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        with pytest.raises(KeyboardInterrupt):
            compiled(ours, counts, 10**10)
    finally:
        signal.signal(signal.SIGALRM, previous)
    theirs.standard_normal(counts[0])
    assert_same_state(ours, theirs)
    assert was_free == [True] and is_free(bits.lock) and takeovers.pop()


def test_threads_that_share_a_generator_lose_no_draw():
    compiled, ours, theirs = tb.jit(count_draws, strict=True), np.random.default_rng(0), np.random.default_rng(0)
    counts = [np.zeros(1, int) for _ in range(3)]
    compiled(ours, counts[0], 9)
    threads = [threading.Thread(target=compiled, args=(ours, each, 3_000_000)) for each in counts]
    for thread in threads:
        thread.start()
    singles = 0
    while any(thread.is_alive() for thread in threads):
        ours.standard_normal()
        singles += 1
        time.sleep(0.001)
    theirs.standard_normal(sum(counts)[0] + singles)
    assert_same_state(ours, theirs)
