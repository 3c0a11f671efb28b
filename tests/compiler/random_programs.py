"""Seeded random programs of primitives, over the sizes n, m and k."""

import itertools
import random

import numpy as np

from tensorbackend.ops.creation import Constant, Iota, SizeValue
from tensorbackend.ops.elementwise import UFUNCS, Cast, Where
from tensorbackend.ops.indexing import Gather, Nonzero, Scatter
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.reductions import Max, Min, Sum
from tensorbackend.ops.views import Barrier, Broadcast, Concatenate, Copy, Reshape, Slice, Transpose, Update
from tensorbackend.program.guards import Guards
from tensorbackend.program.recorder import Recorder
from tensorbackend.program.sizes import Symbol, evaluate, maximum, never_negative, product
from tensorbackend.program.spec import Spec

SYMBOLS = [Symbol(name) for name in "nmk"]
EXTENTS = [symbol.size for symbol in SYMBOLS] * 2 + [1, 2, 3, 6]
INT64 = np.dtype("int64")


class Generator:
    """Every value is a small integer of one dtype, so that no order of summation changes a result."""

    def __init__(self, seed, dtype, least):
        self.rng, self.dtype, self.least = random.Random(seed), np.dtype(dtype), least
        names = itertools.count()
        self.recorder = Recorder(Guards(), lambda prefix: f"{prefix}{next(names)}")
        for symbol in SYMBOLS:
            self.recorder.guards.require(symbol.size >= least)
        shapes = [self.rng.sample([s.size for s in SYMBOLS], 3), self.shape(), self.shape()]
        self.pool = [self.recorder.input(Spec(dtype, shape)) for shape in shapes]

    def program(self, length):
        """A program, and the inputs that its last outputs could be written to."""
        moves = [self.binary] * 5 + [self.reduce, self.slice, self.update] * 2
        moves += [self.transpose, self.reshape, self.concatenate, self.pad, self.gather, self.scatter, self.matmul]
        moves += [self.normalise, self.shifted, self.source, self.masked, self.stack, self.barrier]
        for _ in range(length):
            value = self.rng.choice(moves)(self.pick())
            if value is not None and self.count(value) <= 20_000 and len(self.dims(value)) <= 5:
                self.pool.append(value)
        outputs = [self.pool[-1], *[self.pick() for _ in range(self.rng.randrange(3))]]
        writes = {}
        for position, value in enumerate(self.recorder.inputs):
            if self.rng.random() < 0.25:
                for _ in range(self.rng.randrange(1, 4)):
                    value = self.rng.choice([self.update, self.update, self.scatter, self.binary])(value) or value
                writes[position] = len(outputs)
                outputs.append(value)
        return self.recorder.freeze(outputs), writes

    def shape(self):
        return tuple(self.rng.choice(EXTENTS) for _ in range(self.rng.choice([0, 1, 1, 2, 2, 2, 3])))

    def pick(self):
        return self.pool[-1 - min(int(self.rng.expovariate(0.4)), len(self.pool) - 1)]

    def dims(self, value):
        return self.recorder.specs[value].shape

    def count(self, value):
        size = product(self.dims(value))
        return evaluate(size, dict.fromkeys(getattr(size, "symbols", ()), 7))

    def apply(self, op, *operands):
        return self.recorder.nodes[self.recorder.record(op, operands)[0]].results[0]

    def full(self, number, shape, dtype=None):
        value = self.apply(Constant((dtype or self.dtype).type(number)))
        return self.apply(Broadcast(shape), self.apply(Reshape((1,) * len(shape)), value))

    def like(self, shape):
        """Some value of the pool, brought to `shape` by transposing, summing and broadcasting."""
        same = [value for value in self.pool if self.dims(value) == shape]
        if same and self.rng.random() < 0.6:
            return self.rng.choice(same)
        value, places = self.pick(), {}
        for axis, extent in enumerate(self.dims(value)):
            free = [place for place, wanted in enumerate(shape) if wanted == extent and place not in places]
            if free:
                places[self.rng.choice(free)] = axis
        kept = sorted(places.values())
        if dropped := tuple(axis for axis in range(len(self.dims(value))) if axis not in kept):
            value = self.summed(value, dropped)
        value = self.apply(Transpose(tuple(kept.index(places[place]) for place in sorted(places))), value)
        ones = tuple(extent if place in places else 1 for place, extent in enumerate(shape))
        return self.apply(Broadcast(shape), self.apply(Reshape(ones), value))

    def small(self, value):
        if self.dtype.kind in "biu":
            return value
        whole = self.apply(Cast(INT64), value)
        folded = self.apply(UFUNCS["bitwise_and"], whole, self.full(3, self.dims(value), INT64))
        value = self.apply(Cast(self.dtype), folded)
        if self.dtype.kind != "c":
            return value
        return self.apply(UFUNCS["multiply"], value, self.full(1 + 1j, self.dims(value)))

    def summed(self, x, axes):
        return self.small(self.apply((Max if self.dtype == bool else Sum)(axes), x))

    def combined(self, x, y):
        name = self.rng.choice(["add", "add", "multiply"] + ["subtract"] * (self.dtype != bool))
        value = self.apply(UFUNCS[name], x, y)
        return self.small(value) if name == "multiply" else value

    def binary(self, x):
        y = self.like(self.dims(x))
        if self.rng.random() < 0.15:
            return self.apply(Where(), self.apply(UFUNCS["equal"], x, y), self.like(self.dims(x)), y)
        return self.combined(x, y)

    def axes(self, x):
        return tuple(axis for axis in range(len(self.dims(x))) if self.rng.random() < 0.5)

    def reduce(self, x):
        axes = self.axes(x)
        if all(self.recorder.guards._prove(self.dims(x)[axis] >= 1) for axis in axes) and self.rng.random() < 0.4:
            return self.apply(self.rng.choice([Max, Min])(axes), x)
        return self.summed(x, axes)

    def normalise(self, x):
        axes = self.axes(x)
        ones = tuple(1 if axis in axes else extent for axis, extent in enumerate(self.dims(x)))
        return self.combined(x, self.apply(Broadcast(self.dims(x)), self.apply(Reshape(ones), self.summed(x, axes))))

    def clipped(self, length):
        return length if self.recorder.guards._prove(length >= 0) else maximum(length, 0)

    def window(self, shape):
        picks = []
        for extent in shape:
            options = [(0, 1, extent)] * 2 + [(start, 1, self.clipped(extent - 1)) for start in (0, 1)]
            options += [(1, 1, self.clipped(extent - 2)), (extent - 1, -1, extent), (0, 2, (extent + 1) // 2)]
            if self.recorder.guards._prove(extent >= 1):
                options += [(0, 1, 1), (extent - 1, 1, 1)]
            picks.append(self.rng.choice(options))
        return tuple(tuple(pick[field] for pick in picks) for field in range(3))

    def slice(self, x):
        return self.apply(Slice(*self.window(self.dims(x))), x)

    def shifted(self, x):
        shape = tuple(self.clipped(extent - 1) for extent in self.dims(x))
        starts = [tuple(self.rng.randrange(2) for _ in shape) for _ in range(2)]
        return self.combined(*[self.apply(Slice(start, (1,) * len(shape), shape), x) for start in starts])

    def update(self, x):
        starts, steps, shape = self.window(self.dims(x))
        new = self.like(shape)
        if self.rng.random() < 0.6:
            # Read the same window, or one that overlaps it.
            at = (starts, steps) if self.rng.random() < 0.5 else ((0,) * len(shape), (1,) * len(shape))
            new = self.combined(new, self.apply(Slice(*at, shape), x))
        x = self.apply(Update(starts, steps), x, new)
        if self.rng.random() < 0.2:
            again = self.combined(self.apply(Slice(starts, steps, shape), x), self.like(shape))
            return self.apply(Update(starts, steps), x, again)
        return x

    def pad(self, x):
        starts = tuple(self.rng.randrange(2) for _ in self.dims(x))
        shape = tuple(n + start + self.rng.randrange(2) for n, start in zip(self.dims(x), starts, strict=True))
        return self.apply(Update(starts, (1,) * len(shape)), self.full(self.rng.randrange(2), shape), x)

    def transpose(self, x):
        rank = len(self.dims(x))
        return self.apply(Copy(), self.apply(Transpose(tuple(self.rng.sample(range(rank), rank))), x))

    def reshape(self, x):
        dims = list(self.dims(x))
        if self.rng.random() < 0.4:
            self.rng.shuffle(dims)
        shape = [1]
        for extent in dims:
            shape[-1:] = self.rng.choice([[shape[-1] * extent], [shape[-1], extent]])
        return self.apply(Reshape(tuple(shape)), x)

    def concatenate(self, x):
        if not (dims := self.dims(x)):
            return None
        axis = self.rng.randrange(len(dims))
        lengths = [self.rng.choice([dims[axis], *EXTENTS]) for _ in range(self.rng.choice([1, 1, 2, 5]))]
        return self.apply(Concatenate(axis), x, *[self.like((*dims[:axis], n, *dims[axis + 1 :])) for n in lengths])

    def stack(self, x):
        axis = self.rng.randrange(len(self.dims(x)) + 1)
        shape = (*self.dims(x)[:axis], 1, *self.dims(x)[axis:])
        return self.apply(Concatenate(axis), *[self.apply(Reshape(shape), v) for v in (x, self.binary(x))])

    def positions(self, x):
        """Index arrays for the leading axes of `x`. Some positions lie outside it."""
        shape = self.shape()[:2]
        count = self.rng.randint(1, min(2, len(self.dims(x))))
        wholes = [self.apply(Cast(INT64), self.like(shape)) for _ in range(count)]
        wrapped = [self.apply(UFUNCS["bitwise_and"], whole, self.full(3, shape, INT64)) for whole in wholes]
        return wrapped, shape + self.dims(x)[count:]

    def gather(self, x):
        return self.apply(Gather(), x, *self.positions(x)[0]) if self.dims(x) else None

    def scatter(self, x):
        if not self.dims(x):
            return None
        positions, shape = self.positions(x)
        new = self.like(shape) if self.rng.random() < 0.7 else self.apply(Gather(), x, *positions)
        combine = self.rng.choice([None, "sum", "max"])
        x = self.apply(Scatter(combine), x, new, *positions)
        return self.small(x) if combine == "sum" else x

    def matmul(self, x):
        if len(dims := self.dims(x)) < 2:
            return None
        result = self.apply(MatMul(), x, self.like((*dims[:-2], dims[-1], self.rng.choice(EXTENTS))))
        return self.small(self.transpose(result) if self.rng.random() < 0.3 else result)

    def barrier(self, x):
        return self.apply(Barrier(1), x, self.pick())

    def source(self, x):
        extent = self.rng.choice(EXTENTS)
        return self.apply(Cast(self.dtype), self.apply(self.rng.choice([Iota, SizeValue])(extent)))

    def masked(self, x):
        """Rows picked by a mask, whose number comes from the data."""
        if not (dims := self.dims(x)) or not never_negative(dims[0], {}):
            return None
        mask = self.apply(Cast(np.dtype(bool)), self.like(dims[:1]))
        return self.apply(Gather(), x, self.apply(Nonzero(), mask))


def random_inputs(program, rng, least):
    """Inputs of fresh sizes, in odd layouts."""
    sizes = {symbol: int(rng.choice([least, least + 1, 3, 4, 5, 7])) for symbol in SYMBOLS}
    inputs = []
    for spec in program.inputs:
        shape = [evaluate(extent, sizes) for extent in spec.shape]
        order = rng.permutation(len(shape)) if rng.random() < 0.3 else np.arange(len(shape))
        steps = [int(rng.choice([1, 2, -1])) for _ in shape] if rng.random() < 0.3 else [1] * len(shape)
        spare = int(rng.random() < 0.2)
        memory = np.asarray(rng.integers(0, 3, [2 * shape[a] if steps[a] == 2 else shape[a] + spare for a in order]))
        x = memory.astype(spec.dtype).transpose(np.argsort(order))
        x = x[(*[slice(None, None, step) for step in steps], ...)]
        inputs.append(x[(*map(slice, shape), ...)])
    return inputs
