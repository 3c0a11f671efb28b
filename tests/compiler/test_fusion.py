"""What plans look like: how many kernels they launch, and what they allocate."""

import math

import numpy as np
import pytest

import tensorbackend as tb
from compiler.strict_engine import StrictBackend
from tensorbackend.compiler.planner import make_plan
from tensorbackend.kernels.form import walk
from tensorbackend.kernels.launch import Launch
from tensorbackend.ops.indexing import Gather


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


def watched(function, *args):
    """The engine on which `function` has run, once its results are found to be the interpreter's."""
    program, context = tb.trace(function, *args), tb.Context(StrictBackend())
    results, expected = tb.compile(program)(*args, backend=context), tb.interpret(program, *args)
    for result, wanted in zip(*[x if isinstance(x, tuple) else (x,) for x in (results, expected)], strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-9, atol=1e-12, strict=True)
    context._engine.result_bytes = sum(x.nbytes for x in (results if isinstance(results, tuple) else (results,)))
    return context._engine


def softmax(x):
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


def layer_norm(x, gain):
    centred = x - np.mean(x, axis=-1, keepdims=True)
    return centred / np.sqrt(np.mean(centred * centred, axis=-1, keepdims=True) + 1e-5) * gain


def pair_energy(r):
    d = r[:, None, :] - r[None, :, :]
    s = 1.0 / (np.sum(d * d, axis=-1) + 0.5)
    return np.sum(s * s * s - s)


def smooth(u):
    return u[1:-1, 1:-1] + 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])


def cross_entropy(x):
    top = np.max(x, axis=1, keepdims=True)
    return np.sum(np.log(np.sum(np.exp(x - top), axis=1)) + top[:, 0] - x[:, 0])


def oscillators(q, p):
    for _ in range(25):
        p = p - 0.01 * (q + 0.1 * q * q * q)
        q = q + 0.01 * p
    return q, p


ONE_KERNEL = {
    "chain": (lambda x, y: 2 * x + np.sin(y) / (1 + x * x), [(9, 7), (9, 7)]),
    "broadcast": (lambda x, y: x * y + 1, [(9, 7), (7,)]),
    "two results": (oscillators, [(9,), (9,)]),
    "stencil": (smooth, [(9, 7)]),
    "softmax": (softmax, [(5, 9, 7)]),
    "layer norm": (layer_norm, [(9, 7), (7,)]),
    "pairs": (pair_energy, [(9, 3)]),
    "columns": (lambda x, mu: np.sum(np.log(1 + (x - mu) ** 2), axis=0), [(9, 7), (7,)]),
    "cross entropy": (cross_entropy, [(9, 7)]),
    "moments": (lambda x: (np.sum(x), np.sum(x * x), np.max(x)), [(9, 7)]),
    "value and its sum": (lambda x: (e := np.exp(x), np.sum(e, axis=1)), [(9, 7)]),
    "permuted copy": (lambda x: (x + 1).transpose(2, 0, 1).copy(), [(5, 9, 7)]),
    "merged axes": (lambda x, y: (x + y).T.reshape(-1) * 2, [(9, 7), (7,)]),
    "roll": (lambda x: np.concatenate([x[1:], x[:1]]) - x, [(9, 7)]),
    "stack": (lambda x: np.stack([np.sin(x), np.cos(x)], axis=-1), [(9,)]),
    "gradient of slices": (lambda x: tb.grad(lambda x: np.sum((x[1:] - x[:-1] ** 2) ** 2))(x), [(9,)]),
    "curvature of pairs": (lambda r, v: tb.hvp(pair_energy, r, v), [(9, 3), (9, 3)]),
    "forces": (lambda r: tb.grad(pair_energy)(r), [(9, 3)]),
}


@pytest.mark.parametrize("case", ONE_KERNEL)
def test_one_kernel_allocates_only_its_results(case):
    function, shapes = ONE_KERNEL[case]
    engine = watched(function, *normal(*shapes))
    assert len(engine.launched) == 1
    assert sum(engine.allocated) == engine.result_bytes


def test_contiguous_axes_merge_whatever_their_order():
    (x,) = normal((5, 9, 7))
    kernels = set()
    for array, axes in (x, (0, 1, 2)), (x.T, (2, 1, 0)), (x.transpose(1, 0, 2), (1, 0, 2)), (x.ravel(), (0,)):
        (launch,) = watched(lambda x, axes=axes: (x * x + 1).transpose(axes), array).launched
        assert launch.extents == (x.size,)
        kernels.add(launch.kernel)
    assert len(kernels) == 1


def work(engine):
    """Statements times points, as if every loop were nested in the others."""
    launches = [step for step in engine.launched if isinstance(step, Launch)]
    return sum(math.prod(step.extents) * len(list(walk(step.kernel.body))) for step in launches)


def test_a_chain_of_stencils_costs_in_proportion_to_its_length():
    def chain(steps):
        def function(u):
            for _ in range(steps):
                u = smooth(u)
            return u

        return watched(function, *normal((60, 61)))

    long = chain(16)
    assert work(long) <= 2 * 16 * work(chain(1))
    assert len({step.kernel for step in long.launched}) <= 3
    assert sum(long.allocated) <= 3 * 60 * 61 * 8


def test_what_is_broadcast_is_not_computed_for_every_element():
    engine = watched(lambda x, y: np.exp(np.sin(x))[:, None] * np.exp(np.cos(y)), *normal(50, 60))
    assert sorted(step.extents for step in engine.launched) == [(50,), (50, 60), (60,)]


def test_a_growing_outer_product_is_built_in_stages():
    def function(*vectors):
        total = vectors[0]
        for vector in vectors[1:]:
            total = total[..., None] * vector
        return total

    assert len(watched(function, *normal(5, 6, 7, 5, 6, 7)).launched[-1].windows) <= 4


def test_pairs_of_long_vectors_are_stored_rather_than_computed_for_each_component():
    def forces(size):
        return work(watched(lambda r: tb.grad(pair_energy)(r), *normal((9, size))))

    assert forces(80) <= 4.1 * forces(20)


def test_products_read_views_where_they_lie():
    engine = watched(lambda a, b: (a[1:].T @ b[1:, 2:]).T.copy(), *normal((9, 7), (9, 8)))
    assert [type(step).__name__ for step in engine.launched] == ["Product"]


def test_a_batch_with_one_shared_matrix_is_one_product():
    (step,) = watched(lambda a, b: a @ b, *normal((5, 9, 7), (7, 8))).launched
    assert (step.batch, step.m) == ((), 45)


def test_temporaries_of_a_chain_of_products_share_memory():
    def recurrence(h, w):
        for _ in range(20):
            h = np.tanh(h @ w)
        return h

    engine = watched(recurrence, *normal((32, 16), (16, 16)))
    assert sum(engine.allocated) == 2 * engine.result_bytes


def test_rotated_buffers_are_never_copied():
    def wave(steps):
        def function(u0):
            u, old, new = u0.copy(), u0.copy(), np.zeros_like(u0)
            total = 0.0
            for t in range(steps):
                new[1:-1, 1:-1] = smooth(u) - old[1:-1, 1:-1]
                new[1:-1, 1:-1] *= 1 / (t + 1.5)
                new[0, :] = 0.0
                old, u, new = u, new, old
                total += np.sum(u * u)
            return u, total

        return watched(function, *normal((40, 41)))

    def passes(engine):
        return sum(math.prod(step.extents) > 1000 for step in engine.launched)

    short, long = wave(6), wave(18)
    assert passes(long) - passes(short) == 2 * 12
    assert sum(long.allocated) < 4 * 40 * 41 * 8
    assert len({step.kernel for step in long.launched}) <= len({step.kernel for step in short.launched}) + 1


def test_the_gradient_of_filling_rows_costs_the_rows():
    def gradient(steps):
        def loss(x):
            rows = np.zeros((steps, len(x)))
            for t in range(steps):
                rows[t] = x = np.sin(x)
            return np.sum(rows * rows)

        return work(watched(tb.grad(loss), *normal(7)))

    assert gradient(60) < 3.5 * gradient(20)


def test_a_long_unrolled_loop_needs_few_kernels():
    def function(q, p):
        for t in list(range(900)):
            p = p - (t + 3) * 1e-7 * q
            q = q + 0.01 * p
        return q

    engine = watched(function, *normal(5, 5))
    assert len({step.kernel for step in engine.launched}) <= 6
    assert max(len(step.kernel.body) for step in engine.launched) < 1000


def test_a_value_used_twice_is_not_expanded_twice():
    def function(x):
        for _ in [None] * 200:
            x = x[1:] * 0.5 + x[:-1] * 0.5
        return x

    plan = make_plan(tb.trace(function, *normal(300)))
    assert sum(len(step.kernel.body) for step in plan.steps()) < 200 * 20


def test_a_deep_chain_of_views_hits_no_recursion_limit():
    def function(x):
        for _ in range(1200):
            x = x[::-1].copy()
        return x @ x.T

    watched(function, *normal((3, 5)))


@pytest.mark.parametrize("backend", [StrictBackend, lambda: "numpy"])
def test_gathered_windows_run_either_way_and_read_zeros_outside(backend):
    def windows(x, starts):
        steps, starts = np.arange(starts.shape[0]), starts[:, None]
        places = starts + steps, starts - steps, 40 - (steps - starts), steps[:, None] + steps
        return [Gather()(x, place) for place in places]

    args = *normal(60), np.arange(-30, 70, 2)
    program = tb.trace(windows, *args)
    results = tb.compile(program)(*args, backend=tb.Context(backend()))
    np.testing.assert_array_equal(results, tb.interpret(program, *args))
