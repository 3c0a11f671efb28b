"""Expressions that both NumPy and our namespace can evaluate, and operands for them.

`x` has shape (n, k, 3), `m` (n, k) and `v` (k,); `i` is (k,) with integers from -2 to 2.
"""

import numpy as np

CREATION = """
xp.asarray(m)
xp.asarray(m, copy=True)
xp.asarray(m, dtype=xp.complex128)
xp.asarray([v, v])
xp.asarray(v[0])
xp.astype(x, xp.complex64)
xp.astype(x, x.dtype)
xp.astype(x, x.dtype, copy=False)
xp.zeros(m.shape)
xp.ones((2, v.shape[0]), dtype=v.dtype)
xp.full(m.shape, True)
xp.full(v.shape, 2.5, dtype=xp.int8)
xp.full(m.shape, v[0])
xp.full(v.shape, v.shape[0])
xp.zeros_like(x)
xp.ones_like(x, dtype=xp.int16)
xp.full_like(x, 3)
xp.zeros_like(v[0])
xp.empty_like(x).shape
xp.eye(m.shape[0], m.shape[1], k=-1, dtype=m.dtype)
xp.eye(v.shape[0])
xp.tril(x)
xp.triu(m, k=m.shape[0] - 3)
xp.tril(v, k=1)
xp.meshgrid(v, i, m[:, 0])
xp.meshgrid(v, i, indexing="ij")
xp.arange(v.shape[0])
xp.arange(3, m.size, 2, dtype=xp.float32)
xp.arange(v.shape[0], -1, -3)
xp.arange(0, 1, 1 / (v.shape[0] + 3))
xp.arange(0.5, v.shape[0], 0.3, dtype=xp.float32)
xp.linspace(0, 1, v.shape[0])
xp.linspace(-1.5, m.shape[0], v.shape[0], endpoint=False, dtype=xp.int32)
xp.linspace(v[0], v[-1], 7)
"""

MANIPULATION = """
xp.broadcast_arrays(m, v)
xp.broadcast_shapes(m.shape, v.shape, (2, 1, 1))
xp.broadcast_to(v, m.shape)
xp.concat([x, x], axis=1)
xp.concat([v, i, v])
xp.concat([m, x], axis=None)
xp.concat([v, 1], axis=None)
xp.expand_dims(m, axis=(0, -1))
xp.flip(x)
xp.flip(x, axis=1)
xp.moveaxis(x, (0, 1), (-1, 0))
xp.permute_dims(x, (-1, 0, 1))
xp.reshape(x, (-1, 3))
xp.reshape(m, (m.size,), copy=True)
xp.roll(x, 2)
xp.roll(x, -1, axis=1)
xp.roll(x, (1, 11), axis=(0, 2))
xp.roll(x, 1, axis=(0, 0, 1))
xp.roll(x, (1, 2), axis=0)
xp.roll(m, m.shape[1] - 6, axis=0)
xp.roll(v, 0)
xp.squeeze(m[:, None], axis=1)
xp.stack([m, m], axis=-1)
xp.stack([v[0], v[-1]])
xp.tile(m, (2, 1, 3))
xp.tile(x, (2,))
xp.tile(x, (1, 1))
xp.tile(v, m.shape)
xp.unstack(x, axis=-1)
xp.repeat(m, 2)
xp.repeat(x, v.shape[0], axis=1)
xp.repeat(x, xp.abs(i), axis=1)
xp.repeat(v, xp.asarray([2]))
xp.take(x, i, axis=1)
xp.take(x, i[0], axis=2)
xp.take(v, i[0], axis=0)
xp.take(x, xp.stack([i, i]), axis=2)
xp.take_along_axis(x, i[None, None, :], axis=2)
xp.take_along_axis(m, xp.argsort(m, axis=0), axis=0)
(x.T, x.mT, x.real, x.imag)
"""

STATISTICS = """
xp.sum(x)
xp.sum(x, axis=(0, 2), keepdims=True)
xp.sum(x, axis=1)
xp.sum(x, axis=())
xp.sum(v[0], axis=0)
xp.sum(x, axis=0, dtype=x.dtype)
xp.prod(x, axis=-1)
xp.max(x, axis=1)
xp.min(x, keepdims=True)
xp.all(x, axis=0)
xp.any(x)
xp.mean(x)
xp.mean(x, axis=0)
xp.var(x, axis=1, correction=1)
xp.var(x, correction=0.5, keepdims=True)
xp.std(x, axis=(0, 2))
xp.cumulative_sum(x, axis=1)
xp.cumulative_sum(v, dtype=v.dtype)
xp.cumulative_prod(m, axis=0, include_initial=True)
xp.diff(x, axis=0)
xp.diff(m, n=2, prepend=m, append=v[0])
"""

SEARCHING = """
xp.argmax(x)
xp.argmax(x, axis=1)
xp.argmin(x, axis=0, keepdims=True)
xp.argmin(x, keepdims=True)
xp.argmax(v[0])
xp.count_nonzero(x, axis=(0, 1))
xp.nonzero(m)
xp.where(i > 0, m, v)
xp.where(m == v, 1, m)
xp.searchsorted(xp.sort(v), x)
xp.searchsorted(v, m, side="right", sorter=xp.argsort(v))
xp.searchsorted(xp.sort(v), v[0])
xp.searchsorted(xp.sort(v), 300)
xp.sort(x, axis=1)
xp.sort(v, descending=True) * 1
xp.argsort(x, axis=0)
xp.argsort(v, descending=True)
xp.isin(x, v[:2])
xp.isin(v, i, invert=True)
xp.sort(xp.unique_values(x) + 0)
tuple(xp.unique_all(m))
xp.unique_counts(x).counts
xp.unique_inverse(x).inverse_indices
"""

PRODUCTS = """
m @ v
v @ v
v @ m.T
m.T @ m
v @ x
m @ x
x.mT @ v
x.mT @ m.T
x[:, None] @ x.mT
xp.tensordot(m, x)
xp.tensordot(x, m, axes=((1,), (-1,)))
xp.tensordot(v, i, axes=0)
xp.tensordot(v, v, axes=1)
xp.vecdot(m, v)
xp.vecdot(x, m[..., None], axis=-2)
"""

EXPRESSIONS = [line for line in (CREATION + MANIPULATION + STATISTICS + SEARCHING + PRODUCTS).splitlines() if line]


def function_of(expression, xp):
    return eval(f"lambda x, m, v, i: {expression}", {"xp": xp})


def operands(n, k, dtype="float64", order="C", *, special=False):
    """Quarters from -3 to 3, so that there are ties and sums are exact in any order."""
    rng = np.random.default_rng([n, k])

    def array(*shape):
        values = rng.integers(-12, 13, shape) / 4
        if special:
            values[rng.random(shape) < 0.15] = np.nan
        if np.dtype(dtype).kind == "c":
            values = values + 1j * rng.integers(-1, 2, shape)
        return np.asarray(values.astype(int) if np.dtype(dtype).kind in "biu" else values).astype(dtype, order=order)

    return array(n, k, 3), array(n, k), array(k), rng.integers(-2, 3, k)


def leaves(results):
    return [leaf for result in results for leaf in leaves(result)] if isinstance(results, tuple) else [results]
