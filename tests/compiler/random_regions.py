"""Seeded programs with loops and branches, built from the ops themselves, and their meaning with nothing in place.

Floats stay small whole numbers, so that every way of running a program must give the same bits.
"""

import itertools
import random

import numpy as np

from tensorbackend.errors import TensorBackendError
from tensorbackend.ops.checks import AsSize, CheckIndex, CheckSizes, Holds, Position, Require
from tensorbackend.ops.control import Callback, If, Loop, Savepoint
from tensorbackend.ops.creation import Constant, Iota, SizeValue
from tensorbackend.ops.cumulative import CumulativeProd, CumulativeSum
from tensorbackend.ops.elementwise import UFUNCS, Cast, Where
from tensorbackend.ops.indexing import Gather, Nonzero, Scatter
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.reductions import Max, Sum
from tensorbackend.ops.sorting import SearchSorted, Sort
from tensorbackend.ops.views import Broadcast, Concatenate, Copy, Reshape, Slice, Transpose, Update
from tensorbackend.program.dtypes import NAMES
from tensorbackend.program.guards import Guards
from tensorbackend.program.payload import with_sizes
from tensorbackend.program.recorder import Recorder
from tensorbackend.program.regions import ControlFlow, Interrupted
from tensorbackend.program.sizes import Symbol, maximum, minimum, substitute, symbols_of
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.calls import bind_sizes

N, M, K = Symbol("n"), Symbol("m"), Symbol("k", signed=True)
SHAPES = [(), (), (3,), (2, 2), (20,), (N.size,), (N.size,), (M.size,), (N.size, M.size), (N.size, 3), (N.size, N.size)]
ACTIONS = {
    "combine": 6, "load": 3, "store": 5, "store_row": 2, "stencil": 2, "swap": 2, "reduce": 2, "multiply": 1,
    "pick": 1, "scatter": 1, "count": 2, "view": 2, "append": 2, "select": 1, "triangle": 1,
    "accumulate": 2, "search": 2, "check": 3, "call": 1, "loop": 3, "branch": 4,
}  # fmt: skip


class Scope:
    """A body while it is built. Its variables hold values, as Python's do, and keep their dtypes and ranks."""

    def __init__(self, rng, names, specs, symbols, depth, has_savepoints):
        self.rng, self.names, self.depth, self.has_savepoints = rng, names, depth, has_savepoints
        self.recorder = Recorder(Guards(), lambda prefix: f"{prefix}{next(names)}")
        self.variables = [self.recorder.value(spec) for spec in specs]
        self.recorder.size_inputs = [(self.recorder.value(Spec("int64")), symbol) for symbol in symbols]
        self.recorder.inputs = self.variables + [value for value, _ in self.recorder.size_inputs]
        self.symbols = sorted({*symbols, *symbols_of([e for spec in specs for e in spec.shape])}, key=str)
        self.may_grow = set()

    def spec(self, value):
        return self.recorder.specs[value]

    def results(self, op, *operands):
        node = self.recorder.nodes[self.recorder.record(op, operands, merge=False)[0]]
        self.symbols += [symbol for symbol, _, _ in node.binds]
        return node.results

    def do(self, op, *operands):
        return self.results(op, *operands)[0]

    def require(self, relation):
        if not self.recorder.guards._prove(relation):
            self.results(CheckSizes(relation.left, relation.operator, relation.right, "a test"))

    def some(self, test=lambda spec: True):
        found = [at for at, value in enumerate(self.variables) if test(self.spec(value))]
        if not found:
            raise LookupError
        return self.rng.choice(found)

    def integer(self):
        a, b = (self.rng.choice(self.symbols).size for _ in range(2))
        wide = a * 6364136223846793005 + b
        return self.rng.choice([a, a, a + b, a - 2, a * b % 5, (a - 3) // (b - 1), wide % 2**63, wide * wide % (b - 2)])

    def length(self):
        return self.rng.choice([symbol for symbol in self.symbols if not symbol.signed]).size

    def index(self, extent):
        """A place on an axis, which seldom lies outside it."""
        self.do(Position(self.integer() % extent - extent * self.rng.randint(0, 1), extent, "element"))
        return self.symbols[-1].size

    def small(self, value):
        spec = self.spec(value)
        if spec.dtype.kind == "c":
            return self.do(Cast(spec.dtype), self.small(self.do(Cast("float64"), value)))
        return self.do(UFUNCS["fmod"], value, self.filled(7, spec)) if spec.dtype.kind == "f" else value

    def filled(self, number, spec):
        return self.spread(self.do(Constant(spec.dtype.type(number))), spec.shape)

    def spread(self, scalar, shape):
        return self.do(Broadcast(shape), self.do(Reshape((1,) * len(shape)), scalar))

    def cast(self, value, dtype):
        return self.do(Cast(dtype), self.do(Cast("int8"), value) if self.spec(value).dtype != dtype else value)

    def like(self, spec):
        """Some value of that spec."""
        alike = [value for value in self.variables if self.spec(value).shape == spec.shape]
        if alike and self.rng.random() < 0.7:
            return self.cast(self.rng.choice(alike), spec.dtype)
        if self.rng.random() < 0.3:
            return self.filled(self.rng.randint(0, 2), spec)
        return self.spread(self.cast(self.do(SizeValue(self.integer() % 6)), spec.dtype), spec.shape)

    def mixed(self, value):
        spec = self.spec(value)
        names = ["add", "subtract", "multiply"] if spec.dtype.kind != "b" else ["bitwise_xor", "bitwise_or"]
        return self.small(self.do(UFUNCS[self.rng.choice(names)], value, self.like(spec)))

    def truth(self):
        if self.rng.random() < 0.5:
            return self.do(Holds(self.integer() % 3, self.rng.choice(["==", "!=", "<=", ">="]), 1))
        return self.like(Spec("bool"))

    def sliced(self, value, starts, shape):
        return self.do(Slice(tuple(starts), (1,) * len(shape), tuple(shape)), value)

    def put(self, at, starts, new):
        self.variables[at] = self.do(Update(tuple(starts), (1,) * len(starts)), self.variables[at], new)
        self.save(always=False)

    def assign(self, value):
        at = self.some(lambda spec: spec.shape == self.spec(value).shape)
        self.variables[at] = self.cast(value, self.spec(self.variables[at]).dtype)

    def array(self, *ranks):
        at = self.some(lambda spec: spec.ndim in (ranks or (1, 2)))
        return at, self.variables[at], self.spec(self.variables[at])

    def save(self, always=True):
        if self.has_savepoints and self.depth and (always or self.rng.random() < 0.8):
            self.results(Savepoint(next(self.names), (self.integer(),)), *self.variables)

    # Actions.

    def combine(self):
        at = self.some()
        new = self.mixed(old := self.variables[at])
        is_masked = self.rng.random() < 0.2
        self.variables[at] = (
            self.do(Where(), self.like(Spec("bool", self.spec(old).shape)), new, old) if is_masked else new
        )

    def load(self):
        _, x, spec = self.array()
        self.assign(self.do(Reshape(()), self.sliced(x, list(map(self.index, spec.shape)), (1,) * spec.ndim)))

    def store(self):
        at, x, spec = self.array()
        old = self.sliced(x, list(map(self.index, spec.shape)), (1,) * spec.ndim)
        self.put(at, list(map(self.index, spec.shape)), self.mixed(old))
        if self.rng.random() < 0.3:
            self.assign(self.do(Reshape(()), old))

    def store_row(self):
        at, x, spec = self.array(2)
        first, second = ((self.index(spec.shape[0]), 0) for _ in range(2))
        a, b = (self.sliced(x, starts, (1, spec.shape[1])) for starts in (first, second))
        self.put(at, first, self.rng.choice([b, self.mixed(b)]))
        self.put(at, second, a)

    def stencil(self):
        at, x, spec = self.array()
        self.require(spec.shape[0] >= 1)
        shape, rest = (spec.shape[0] - 1, *spec.shape[1:]), (0,) * (spec.ndim - 1)
        self.put(at, (1, *rest), self.mixed(self.sliced(x, (self.rng.randint(0, 1), *rest), shape)))

    def triangle(self):
        at, x, spec = self.array()
        start, rest = self.index(spec.shape[0]), (0,) * (spec.ndim - 1)
        tail = self.sliced(x, (start, *rest), (spec.shape[0] - start, *spec.shape[1:]))
        self.put(at, (0, *rest), self.mixed(tail))
        self.assign(self.do(Sum(tuple(range(spec.ndim))), self.do(Cast("int64"), tail)))

    def swap(self):
        a = self.some()
        b = self.some(lambda spec: spec == self.spec(self.variables[a]))
        self.variables[a], self.variables[b] = self.variables[b], self.variables[a if self.rng.random() < 0.8 else b]

    def reduce(self):
        _, x, spec = self.array()
        axes = self.rng.choice([(0,), (spec.ndim - 1,), tuple(range(spec.ndim))])
        wide = self.cast(x, np.dtype(self.rng.choice(["float64", "int64", "bool"])))
        self.assign(self.small(self.do((Max if self.spec(wide).dtype == bool else Sum)(axes), wide)))

    def multiply(self):
        _, x, spec = self.array(2)
        dtype = np.dtype(self.rng.choice(["float64", "float32", "int64", "complex128"]))
        x = self.small(self.cast(x, dtype))
        inner = self.rng.choice([spec.shape[1], self.index(spec.shape[1])])
        columns = self.rng.choice([1, spec.shape[0]])
        left, right = self.sliced(x, (0, 0), (spec.shape[0], inner)), self.do(Transpose((1, 0)), x)
        result = self.do(MatMul(), left, self.sliced(right, (0, 0), (inner, columns)))
        self.assign(self.small(self.do(Reshape(spec.shape[:1]), result) if columns == 1 else result))

    def pick(self):
        _, x, spec = self.array()
        index = self.like(Spec("int64", self.rng.choice([(), (3,)])))
        if not self.spec(index).ndim and self.rng.random() < 0.2:
            self.results(CheckIndex(0, spec.shape[0] + 5), index, index)
        self.assign(self.do(Gather(), x, index))

    def scatter(self):
        at, x, spec = self.array()
        shape = self.rng.choice([(), (3,), (20,)])
        index, new = self.like(Spec("int64", shape)), self.like(Spec(spec.dtype, shape + spec.shape[1:]))
        how = self.rng.choice([None, "sum", "max"] if spec.dtype.kind in "iu" else [None])
        self.variables[at] = self.do(Scatter(how), x, new, index)
        self.save(always=False)

    def count(self):
        role = self.rng.choice([None, "forward", "backward"])
        self.do(Position(self.integer(), self.length(), role)) if role else self.do(AsSize(), self.like(Spec("int64")))
        self.assign(self.do(SizeValue(minimum(maximum(self.integer(), -5), 9))))

    def view(self):
        _, x, spec = self.array()
        flipped = Slice(tuple([e - 1 for e in spec.shape]), (-1,) * spec.ndim, spec.shape)
        self.assign(self.do(self.rng.choice([Copy(), Transpose(tuple(range(spec.ndim))[::-1]), flipped]), x))

    def append(self):
        if not self.may_grow:
            raise LookupError
        at = self.rng.choice(sorted(self.may_grow))
        spec = self.spec(x := self.variables[at])
        row = Spec(spec.dtype, (1, *spec.shape[1:]))
        is_own = self.rng.random() < 0.3
        new = (
            self.sliced(x, (self.index(spec.shape[0]), *[0] * (spec.ndim - 1)), row.shape) if is_own else self.like(row)
        )
        self.variables[at] = self.do(Concatenate(0), x, new)
        self.save(always=False)

    def select(self):
        _, x, _ = self.array(1)
        found = self.do(Nonzero(), self.cast(x, np.dtype(bool)))
        self.assign(self.do(Sum((0,)), self.do(UFUNCS["add"], found, self.do(Iota(self.spec(found).shape[0])))))

    def accumulate(self):
        at, x, spec = self.array()
        is_product = spec.dtype.kind in "iu" and self.rng.random() < 0.5
        if spec.dtype.kind != "b":
            self.variables[at] = self.small(
                self.do((CumulativeProd if is_product else CumulativeSum)(self.rng.randrange(spec.ndim)), x)
            )

    def search(self):
        _, x, spec = self.array(1)
        wanted = self.like(Spec(spec.dtype, self.rng.choice([(), (3,), (20,)])))
        self.assign(self.do(SearchSorted(self.rng.random() < 0.5), self.do(Sort(0, False), x), wanted))

    def check(self):
        if self.rng.random() < 0.5:
            self.results(Require("value", "a test"), self.do(Holds(self.integer() % 7, "!=", 2)))
        else:
            self.require(self.integer() % 9 != 1)

    def call(self):
        self.results(Callback(0, (self.integer(),)), self.variables[self.some()])
        self.save()

    def inner(self, specs, extra=()):
        """A scope whose inputs have these specs, in its own symbols. None is a length that changes."""
        own = {s: Symbol(f"s{next(self.names)}", s.signed) for s in self.symbols}
        sizes = {old: new.size for old, new in own.items()}
        shapes = [
            [Symbol(f"t{next(self.names)}").size if e is None else substitute(e, sizes) for e in x.shape] for x in specs
        ]
        specs = [Spec(spec.dtype, shape) for spec, shape in zip(specs, shapes, strict=True)]
        scope = Scope(self.rng, self.names, specs, [*own.values(), *extra], self.depth + 1, self.has_savepoints)
        return scope, sizes

    def closed(self, outputs):
        return self.recorder.freeze(outputs)

    def loop(self):
        rng, count = self.rng, len(self.variables)
        stops = rng.random() < 0.3
        length = rng.choice([2, 3, minimum(self.length(), 5), self.integer() % 4 - 1])
        stack = None if stops or rng.random() < 0.6 else self.variables[self.array()[0]]
        if stack is not None:
            length = self.spec(stack).shape[0]
            if self.depth and not isinstance(length, int):
                stack, length = (
                    self.sliced(stack, (0,) * self.spec(stack).ndim, (minimum(length, 3), *self.spec(stack).shape[1:])),
                    minimum(length, 3),
                )
        growing = self.may_grow if self.depth else {count - 1}
        specs = [self.spec(value) for value in self.variables]
        specs = [Spec(x.dtype, (None, *x.shape[1:])) if at in growing else x for at, x in enumerate(specs)]
        rows = [] if stack is None else [Spec(self.spec(stack).dtype, self.spec(stack).shape[1:])]
        body, _ = self.inner([Spec("bool")] * stops + specs + rows, [Symbol(f"t{next(self.names)}")])
        given, body.may_grow = body.variables, growing
        body.variables = given[stops : stops + count]
        # A loop without savepoints of its own is left to the one outside.
        body.has_savepoints &= not self.depth or rng.random() < 0.85
        body.save()
        made = [body.mixed(given[-1])] if rows else []
        body.run()
        made += [body.variables[body.some(lambda spec: not spec.ndim)]] if rows else []
        going = [body.truth()] * stops
        program = body.closed([*going, *body.variables, *made])
        sizes = tuple([symbol.size for symbol in self.symbols])
        op = Loop((program,), sizes, stops + count, length, stops, len(rows), bool(rows) and rng.random() < 0.5)
        results = self.results(op, *[self.truth() for _ in going], *self.variables, *[stack] * len(rows))
        self.variables = list(results[stops : stops + count])
        self.save()
        for result in results[stops + count :] if self.depth or not self.has_savepoints else ():
            self.assign(result)

    def branch(self):
        condition, bodies = self.truth(), []
        for _ in range(2):
            arm, _ = self.inner([Spec("bool"), *map(self.spec, self.variables)])
            arm.variables, arm.may_grow, arm.has_savepoints = arm.variables[1:], self.may_grow, self.has_savepoints
            if self.rng.random() < 0.7:
                arm.run()
            bodies.append(arm.closed(arm.variables))
        self.variables = list(
            self.results(If(tuple(bodies), tuple([s.size for s in self.symbols])), condition, *self.variables)
        )
        self.save()

    def run(self):
        for _ in range(self.rng.randint(1, 6)):
            (action,) = self.rng.choices(list(ACTIONS), list(ACTIONS.values()))
            if self.depth < 3 or action not in ("loop", "branch"):
                try:
                    getattr(self, action)()
                except (LookupError, TensorBackendError, AttributeError):
                    continue  # Nothing suits it, or its sizes are constants that do not fit.


def random_program(seed):
    """A program, and the inputs that it writes. Its last array input is a list that may grow."""
    rng = random.Random(seed)
    dtypes = [rng.choice(NAMES) for _ in range(2)] + ["float64"]
    specs = [Spec("int64"), Spec(dtypes[0], (N.size, M.size))]
    specs += [Spec(rng.choice(dtypes), rng.choice(SHAPES)) for _ in range(rng.randint(1, 3))]
    specs += [rng.choice(specs), Spec(rng.choice(dtypes), rng.choice([(1,), (2, 3), (N.size, M.size)]))]
    scope = Scope(rng, itertools.count(), specs, [K], 0, rng.random() < 0.6)
    for _ in range(rng.randint(0, 2)):
        scope.combine()
    writes = {at: at for at in range(1, len(specs) - 1) if rng.random() < 0.4 and scope.variables[at] == at}
    try:
        scope.loop() if rng.random() < 0.85 else scope.branch()
    except LookupError:
        scope.combine()
    outputs = [value for at, value in enumerate(scope.variables) if at <= max(writes, default=0) or rng.random() < 0.8]
    return scope.closed(outputs), writes


def random_inputs(program, rng):
    sizes = {N: rng.choice([1, 2, 5, 9, 37]), M: rng.choice([1, 3, 4, 18])}
    inputs = []
    for spec in program.inputs[:-1]:
        shape = [substitute(extent, sizes) for extent in spec.shape]
        x = rng.integers(0, 5, [2 * length for length in shape]).astype(spec.dtype)
        x = np.asarray(x[(*[slice(None, None, rng.choice([2, -2]))] * len(shape), ...)])
        inputs.append(x if rng.random() < 0.25 else np.array(x, order=rng.choice(["C", "C", "F"])))
    return [*inputs, int(rng.choice([-3, 0, 2, 7, 2**62, -(2**63)]))]


def meaning(program, xp, inputs):
    """Every node makes a new array, and nothing is dropped."""
    late = [guard for guard in program.guards if any(symbol.from_data for symbol in guard.symbols)]
    sizes, values, holding = bind_sizes(program, inputs), dict(zip(program._inputs, inputs, strict=True)), None
    for node in program.nodes:
        op, operands = with_sizes(node.op, sizes), [values[value] for value in node.operands]
        try:
            if isinstance(op, Savepoint):
                holding = op.point, operands, op.sizes
            if isinstance(op, ControlFlow):
                results = op.run(xp, [lambda *given, b=b: meaning(b, xp, given) for b in op.bodies], operands)
            else:
                results = op.evaluate(xp, *operands)
            results = [np.array(x) for x in (results if isinstance(results, tuple) else [results])]
            sizes |= {s: int(results[at]) if axis is None else results[at].shape[axis] for s, at, axis in node.binds}
            for guard in late if node.binds else ():
                if guard.symbols <= sizes.keys():
                    guard.check(sizes)
        except Exception as error:
            if holding is None or isinstance(error, Interrupted):
                raise
            raise Interrupted(*holding) from error
        values.update(zip(node.results, results, strict=True))
    return [values[value] for value in program._outputs]
