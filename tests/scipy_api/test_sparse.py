"""SciPy is the judge of values, entry for entry, and finite differences of derivatives."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import MatrixRankWarning, spsolve

import tensorbackend as tb
from slopes import check_derivatives


def draw(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape)


def matrix(kind, n, seed=0, dtype=float, index=np.int32):
    """It has duplicates if it is COO, and a heavy diagonal."""
    rng = np.random.default_rng([n, seed])
    rows, columns = (np.append(rng.integers(0, n, 3 * n + seed), np.arange(n)).astype(index) for _ in range(2))
    values = np.append(3 * draw(3 * n + seed), np.full(n, 20.0))
    values = (values + 1j * values[::-1] / 9 if np.dtype(dtype).kind == "c" else values).astype(dtype)
    if kind.startswith("dia"):
        return getattr(sparse, kind)((values[::-1][: 3 * n].reshape(3, n), [0, 2 + seed, -1]), shape=(n, n))
    return getattr(sparse, kind)(getattr(sparse, "coo" + kind[3:])((values, (rows, columns)), shape=(n, n)))


def assert_same(got, want):
    assert type(got) is type(want)
    if sparse.issparse(want):
        names = [n for n in ("shape", "data", "indices", "indptr", "coords", "offsets") if hasattr(want, n)]
        for name in names + ["has_canonical_format"] * (want.format != "dia"):
            assert_same(getattr(got, name), getattr(want, name))
    elif isinstance(want, tuple | list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.flags.c_contiguous) == (want.dtype, want.shape, want.flags.c_contiguous)
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
    else:
        assert got == want


def check(function, *calls, strict=False):
    """One trace serves all the `calls`, each of which makes arguments, and SciPy is left nothing to do."""
    jitted = tb.jit(function, strict=strict)
    for make in calls:
        ours, theirs = make(), make()
        assert_same(jitted(*ours), function(*theirs))
        assert_same(ours, theirs)
    assert jitted.stats().traces == 1 and not jitted.stats().fallbacks, jitted.explain()
    assert "outside call" not in jitted.explain()
    return jitted


def pairs(x):
    places = np.arange(len(x))
    return x, (places // 2, places // 3)


CALLS = {
    "products": lambda a, b, x, xs: (a @ x, x @ a, a @ xs, xs.T @ a, a.dot(x), a @ xs[:, :1]),
    "scaling": lambda a, b, x, xs: (2 * a, a * x[0], a / 3, -a, a.conj(), a.copy(), a.real, a.astype(np.complex128)),
    "formats": lambda a, b, x, xs: (a.tocsr(), a.tocsc(), a.tocoo(), sparse.csc_array(a), a.toarray()),
    "sums": lambda a, b, x, xs: (a + b, a - a, a.tocsc() - b, a.tocsr() - a, sum([a.tocsr(), b])),
    "sparse products": lambda a, b, x, xs: (a @ b.tocsc(), a.tocsc().multiply(b), sparse.diags(x) @ a.tocsr()),
    "transposes": lambda a, b, x, xs: (a.tocoo().T, a.tocsr().T @ x, a.tocsc().transpose(copy=True)),
    "totals": lambda a, b, x, xs: (a.sum(), abs(b), *[sparse.csr_array(a).sum(axis) for axis in (0, 1)]),
    "diagonals": lambda a, b, x, xs: (a.tocoo().diagonal(), a.tocsc().diagonal(-2), a.tocsr().trace(1)),
    "questions": lambda a, b, x, xs: (a.shape, a.ndim, a.format, a.dtype, a.tocsr().nnz, sparse.issparse(a), a.data),
    "rows and columns": lambda a, b, x, xs: (a.tocsr()[x > 0][:, x > 0], a.tocsc()[1:-1, ::2], a.tocsr()[:, [0, -1]]),
    "solves": lambda a, b, x, xs: (spsolve(a.tocsr(), x), spsolve(a.tocsc(), xs), spsolve(a.tocsr() @ b, xs[:, :1])),
}
KINDS = [
    ("csr_array", np.float64, np.int32),
    ("csc_matrix", np.complex64, np.int32),
    ("coo_array", np.int64, np.int64),
    ("dia_matrix", np.float32, np.int32),
]


@pytest.mark.parametrize("kind, dtype, index", KINDS)
@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_what_scipy_gives_for_any_pattern(name, kind, dtype, index):
    def arguments(n):
        return lambda: (matrix(kind, n, 0, dtype, index), matrix(kind, n, 1, dtype, index), draw(n), draw(n, 5))

    check(CALLS[name], arguments(7), arguments(10))


MADE = {
    "entries": lambda x: (sparse.coo_matrix(pairs(x)), sparse.csr_array(pairs(x), shape=(len(x), len(x) + 1))),
    "compressed": lambda x: sparse.csc_matrix((x, np.arange(len(x))[::-1], np.arange(len(x) + 1))),
    "dense": lambda x: (sparse.csr_array(np.outer(x, x > 0)), sparse.coo_array(np.outer(x, x > 0)) + np.outer(x, x)),
    "empty": lambda x: sparse.csr_array((len(x), 4), dtype=np.float32),
    "diags": lambda x: (sparse.diags(x), sparse.diags_array([x[1:], x * (x > 0)], offsets=[-1, 0], format="csc")),
    "eye": lambda x: (sparse.eye(len(x), len(x) + 2, k=1), x[0] * sparse.eye_array(len(x), format="csr")),
    "bands": lambda x: sparse.eye(len(x)) - x[0] * sparse.diags([1.0, -2.0, 1.0], [1, 0, -1], (len(x), len(x))),
    "weights": lambda x: sparse.csr_array(pairs(x), shape=(len(x), len(x))) * x[:, None],
}


@pytest.mark.parametrize("name", MADE)
def test_a_matrix_is_made_of_traced_arrays(name):
    check(MADE[name], lambda: (draw(7),), lambda: (draw(10),))


def test_results_share_what_they_share_in_scipy():
    def scale(a):
        view, copy = a.T, a.copy()
        a *= 2
        return view, copy, a.tocsr()

    a = matrix("csr_array", 6)
    view, copy, same = check(scale, lambda: (matrix("csr_array", 6),))(a)
    assert same is a and np.shares_memory(view.data, a.data) and not np.shares_memory(copy.indices, a.indices)


def test_spsolve_puts_its_argument_in_order_as_scipy_does():
    def unordered():
        return sparse.csr_array(([1.0, 2.0, 3.0, 4.0], [1, 0, 0, 1], [0, 3, 4])), np.ones(2)

    check(lambda a, b: spsolve(a, b), unordered)


class Rod:
    def __init__(self, n):
        self.stiffness = (half := matrix("csr_array", n)).T @ half / 400

    def solve(self, b, scale):
        """By conjugate gradients."""
        x, residual, direction = np.zeros_like(b), b, b
        while (size := residual @ residual) > 1e-26:
            image = (scale * self.stiffness) @ direction
            step = size / (direction @ image)
            x, residual = x + step * direction, residual - step * image
            direction = residual + (residual @ residual) / size * direction
        return x


def test_products_in_a_loop_are_native_and_a_new_pattern_compiles_nothing():
    jitted = tb.jit(Rod.solve, strict=True)
    compiles = set()
    for n in (30, 50):
        rod = Rod(n)
        np.testing.assert_allclose(2 * rod.stiffness @ jitted(rod, draw(n), 2.0), draw(n), atol=1e-11)
        compiles.add(jitted.stats().compiles)
    assert jitted.stats().traces == len(compiles) == 1
    rod = Rod(30)
    text = tb.compile(tb.trace(lambda b: rod.solve(b, 2.0), draw(30))).describe("numpy")
    assert "sparse product" in text and "sparse_product" not in text


def test_a_captured_matrix_is_read_on_each_call():
    rod, x = Rod(8), draw(8)
    jitted = tb.jit(lambda x: rod.stiffness @ x, strict=True)
    for seed in range(3):
        rod.stiffness = matrix("csr_array", 8, seed)
        assert_same(jitted(x), rod.stiffness @ x)
    assert jitted.stats().traces == 1


def test_a_product_on_many_cores_has_scipys_values():
    a, x = matrix("csr_array", 100_000), draw(100_000)
    with tb.Context(threads=3):
        np.testing.assert_allclose(tb.jit(lambda a, x: a @ x, strict=True)(a, x), a @ x, rtol=1e-13, atol=1e-13)


A, B, X = matrix("csr_array", 6), matrix("csc_array", 6, 1), draw(6)


def valued(v):
    return sparse.csr_array((A.data + np.resize(v, A.nnz), A.indices, A.indptr), shape=A.shape)


def stepped(v):
    a, u = valued(v) / 20, v
    for _ in range(len(v) - 2):
        u = np.sin(a @ u) + a.T @ u
    return u


SMOOTH = {
    "products": lambda v: valued(v) @ v + v @ valued(v).tocoo() + (valued(v).tocsc() @ np.outer(v, X))[:, 1],
    "solves": lambda v: spsolve(valued(v), v) + spsolve(valued(v).T * (1 + 2j), np.outer(v, X))[:, 0].imag,
    "assembly": lambda v: sparse.coo_array(pairs(v)).tocsc().data,
    "rows and columns": lambda v: valued(v)[[4, 1, 1]][:, 1:].toarray(),
    "sums and products": lambda v: (valued(v) @ B - valued(v) * A / 3).data,
}


@pytest.mark.parametrize("name", SMOOTH)
def test_derivatives_go_through_values_and_dense_operands(name):
    check_derivatives(lambda v: np.sum(np.sin(SMOOTH[name](v) / 9)), draw(6) / 3)


def test_a_derivative_goes_back_through_a_loop_of_products():
    steps = np.eye(6) * 1e-6
    slopes = [(stepped(X + h).sum() - stepped(X - h).sum()) / 2e-6 for h in steps]
    np.testing.assert_allclose(tb.jit(tb.grad(lambda v: stepped(v).sum()), strict=True)(X), slopes, rtol=1e-6)


def test_a_matrix_that_is_made_before_a_loop_is_solved_inside_it():
    def diffuse(u, dt):
        second = sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(len(u), len(u)))
        implicit = (sparse.eye(len(u)) - dt * second).tocsc()
        for _ in range(len(u)):
            u = spsolve(implicit, u)
        return u @ u

    slope = tb.jit(tb.grad(diffuse, argnums=1), strict=True)
    for u, dt in (draw(7), 0.0), (draw(9), 0.1):
        assert slope(u, dt) == pytest.approx((diffuse(u, dt + 1e-6) - diffuse(u, dt - 1e-6)) / 2e-6)
    assert slope.stats().traces == 1


VANISHING = {
    "diags": lambda v: sparse.diags_array(v, format="csr"),
    "difference": lambda v: (valued(v) - A).T,
    "product": lambda v: 2 * (sparse.diags_array(v) @ B)[::-1],
    "dense": lambda v: sparse.csc_array(np.outer(v, X)),
}


@pytest.mark.parametrize("name", VANISHING)
def test_an_entry_that_scipy_drops_as_zero_keeps_its_derivative(name):
    def loss(v):
        a = VANISHING[name](v)
        return X @ (a @ X) + a.nnz

    value, slope = tb.value_and_grad(loss)(np.zeros(6))
    assert value == 0
    np.testing.assert_allclose(slope, [X @ (VANISHING[name](v) @ X) for v in np.eye(6)])


def test_a_dropped_entry_that_a_loop_has_carried_gives_nan_and_no_wrong_derivative():
    def loss(v):
        a = sparse.eye_array(6, k=1, format="csr")
        for _ in range(len(v)):
            a = a + sparse.diags_array(v, format="csr")
        return X @ (a @ X)

    v = np.arange(6.0)
    np.testing.assert_allclose(tb.jit(tb.grad(loss))(v), np.where(v, 6 * X * X, np.nan))


def test_vmap_takes_values_and_right_hand_sides():
    def both(v):
        return valued(v) @ v + A.T @ v + spsolve(A, v) + spsolve(valued(v) + B, v)

    np.testing.assert_allclose(tb.vmap(both)(draw(3, 6)), [both(v) for v in draw(3, 6)])


@pytest.mark.parametrize("transform", [tb.grad, lambda f: tb.jit(tb.grad(f), strict=True)])
def test_a_solve_and_its_adjoint_share_one_factorisation(transform, monkeypatch):
    slope, made, factorise = transform(lambda v: np.sum(spsolve(valued(v), X) ** 2)), [], sparse.linalg.splu
    slope(X)
    monkeypatch.setattr(sparse.linalg, "splu", lambda *args, **kwargs: made.append(1) or factorise(*args, **kwargs))
    slope(X)
    assert len(made) == 1


def test_a_singular_matrix_warns_and_gives_nans():
    with pytest.warns(MatrixRankWarning):
        assert np.isnan(tb.jit(lambda a, b: spsolve(0 * a, b), strict=True)(A, X)).all()


@pytest.mark.parametrize("kind", ["csr_array", "csc_array"])
def test_a_corrupt_pattern_stays_within_its_arrays(kind):
    jitted = tb.jit(lambda a, x: (a @ x, (a + a.T) @ x, a[1:].toarray()), strict=True)
    a, clean, x = matrix(kind, 9), matrix(kind, 9), draw(9)
    a.indices[[0, 5]], clean.data[[0, 5]] = (2**31 - 1, -(2**31)), 0
    assert_same(jitted(a, x), (clean @ x, (clean + clean.T) @ x, clean[1:].toarray()))
    a.indptr[[0, 3, 6, -1]] = -(2**30), 2**30, 1, 2**31 - 1
    assert all(np.isfinite(result).all() for result in jitted(a, x))


ERRORS = {
    "shapes": (lambda a, x: a @ x[1:], ValueError, "mismatch"),
    "entry outside": (lambda a, x: sparse.coo_array(pairs(x), shape=(2, 2)), ValueError, "exceeds"),
    "row outside": (lambda a, x: a[np.argsort(x) + 1], IndexError, "out of"),
    "number": (lambda a, x: a + x[0], NotImplementedError, "nonzero scalar"),
}


@pytest.mark.parametrize("name", ERRORS)
def test_errors_are_scipys(name):
    function, error, text = ERRORS[name]
    with pytest.raises(error, match=text):
        tb.jit(function)(A, X)


def test_what_is_not_covered_is_left_to_scipy_and_named_by_a_derivative():
    def others(a, x):
        return sparse.csr_matrix(a * x[0]).sum(axis=1), a.tolil() @ x, a.tobsr() @ x, sparse.hstack([a, a * x[1]])

    assert_same(tb.jit(others)(A, X), others(A, X))
    with pytest.raises(tb.UnsupportedError, match="tolil"):
        tb.grad(lambda v: valued(v).tolil().sum())(X)


def test_the_cantilever_has_the_adjoint_sensitivity_and_gets_stiffer():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "topology.py"))
    model, design = example["Cantilever"](9, 4), np.random.default_rng(0).uniform(0.2, 1, 36)
    density = model.filter @ design
    u = model.displacements(density)
    energies = np.einsum("ei,ij,ej->e", u[model.unknowns], model.element, u[model.unknowns])
    value, slope = example["compliance_and_slope"](design, model)
    assert value == pytest.approx(model.load @ u)
    np.testing.assert_allclose(slope, -3 * (1 - example["VOID"]) * (density**2 * energies) @ model.filter, rtol=1e-8)

    density, history = example["main"](24, 8, 0.5, 15)
    assert density.mean() == pytest.approx(0.5) and np.all(np.diff(history) < 0) and history[-1] < history[0] / 3
    assert example["compliance_and_slope"].stats().traces == 1
