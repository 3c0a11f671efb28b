"""The code for those random draws that a routine can make without Python.

It checks all parameters first, and then takes one `Sample` for each element, in C order as NumPy does.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tensorbackend.compiler.places import Place, fresh
from tensorbackend.compiler.plan import LibraryStep
from tensorbackend.compiler.routines.exchange import fail_unless
from tensorbackend.compiler.routines.registers import is_tiny
from tensorbackend.compiler.routines.storage import Storage
from tensorbackend.kernels.routine import Sample
from tensorbackend.kernels.scalars import Scalar, constant
from tensorbackend.ops.random import Draw, Rejected
from tensorbackend.program.dtypes import FLOAT64, INT64
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import product
from tensorbackend.program.spec import Spec

# A little inside NumPy's own limits. Beyond them Python takes over, and NumPy decides.
_MOST_EVENTS, _MOST_BALLS, _SUM_TOLERANCE = 9e18, 10**9, 1.4e-8
_LEAST_CHANCE = 1e-15
"""Below it, a count of trials may not fit in int64."""


def _not_negative(x: Scalar) -> Scalar:
    """To NumPy, -0.0 is negative and no NaN is."""
    return (x.bitcast("int64") >= 0) | x.ne(x)


def _positive(*numbers: Scalar) -> Scalar:
    return reduce(operator.and_, [~(x <= 0) for x in numbers])


def _is_chance(p: Scalar) -> Scalar:
    return (p >= 0) & (p <= 1)


class _Rule(NamedTuple):
    parameters: tuple[str, ...] = ()
    accepts: Callable[..., Scalar] | None = None
    """Never what NumPy would reject."""
    integers: int = 0
    """So many of the first parameters are int64, and the rest float64."""


_RULES = {
    **dict.fromkeys(("random", "random_sample", "standard_normal", "standard_exponential", "standard_cauchy"), _Rule()),
    **dict.fromkeys(
        ("normal", "laplace", "gumbel", "logistic"), _Rule(("loc", "scale"), lambda _, scale: _not_negative(scale))
    ),
    **dict.fromkeys(("exponential", "rayleigh"), _Rule(("scale",), _not_negative)),
    **dict.fromkeys(("chisquare", "standard_t"), _Rule(("df",), _positive)),
    **dict.fromkeys(("pareto", "power"), _Rule(("a",), _positive)),
    "uniform": _Rule(("low", "high"), lambda low, high: abs(high - low) < math.inf),
    "lognormal": _Rule(("mean", "sigma"), lambda _, sigma: _not_negative(sigma)),
    "vonmises": _Rule(("mu", "kappa"), lambda _, kappa: _not_negative(kappa)),
    "standard_gamma": _Rule(("shape",), _not_negative),
    "gamma": _Rule(("shape", "scale"), lambda shape, scale: _not_negative(shape) & _not_negative(scale)),
    "weibull": _Rule(("a",), _not_negative),
    "beta": _Rule(("a", "b"), _positive),
    "f": _Rule(("dfnum", "dfden"), _positive),
    "wald": _Rule(("mean", "scale"), _positive),
    "noncentral_chisquare": _Rule(("df", "nonc"), lambda df, nonc: _positive(df) & _not_negative(nonc)),
    "noncentral_f": _Rule(("dfnum", "dfden", "nonc"), lambda a, b, nonc: _positive(a, b) & _not_negative(nonc)),
    "triangular": _Rule(
        ("left", "mode", "right"), lambda left, mode, right: (left <= mode) & (mode <= right) & (left < right)
    ),
    "poisson": _Rule(("lam",), lambda lam: (lam >= 0) & (lam <= _MOST_EVENTS)),
    "binomial": _Rule(("n", "p"), lambda n, p: (n >= 0) & _is_chance(p), 1),
    "negative_binomial": _Rule(
        ("n", "p"),
        lambda n, p: (n > 0) & (p > 0) & (p <= 1) & ((1 - p) / p * (n + 10 * n.call("sqrt")) <= _MOST_EVENTS),
    ),
    "geometric": _Rule(("p",), lambda p: (p >= _LEAST_CHANCE) & (p <= 1)),
    "logseries": _Rule(("p",), lambda p: (p >= 0) & (p < 1)),
    "zipf": _Rule(("a",), lambda a: a > 1),
    "hypergeometric": _Rule(
        ("ngood", "nbad", "nsample"),
        lambda good, bad, n: (
            (good.cast("uint64") < _MOST_BALLS) & (bad.cast("uint64") < _MOST_BALLS) & (n >= 0) & (n <= good + bad)
        ),
        3,
    ),
    **dict.fromkeys(("integers", "randint"), _Rule(("low", "high"), None, 2)),
    "permutation": _Rule(),
    "distinct": _Rule(("a",), None, 1),
    "choice": _Rule(("a", "p"), None, 1),
}


def write_draw(storage: Storage, step: LibraryStep) -> bool:
    """Gives False, and writes nothing, if it takes Python."""
    op = step.node.op
    assert isinstance(op, Draw)
    is_distinct = op.method == "choice" and "p" not in op.names
    method = "distinct" if is_distinct else op.method
    sampler = f"{op.owner}.{method}" + ".float32" * (op.dtype == np.float32)
    specs = dict(zip(op.names, [storage.specs[value] for value in step.node.operands], strict=True))
    if not _fits(op, method, specs) or not storage.writer.can_sample(sampler):
        return False
    drawing = _Drawing(storage, step, op, _RULES[method], sampler)
    special = {"permutation": drawing.permutation, "choice": drawing.choice, "distinct": drawing.distinct}
    special.get(method, drawing.distribution)()
    storage.writer.note(f"draw {sampler}")
    return True


def _fits(op: Draw, method: str, specs: dict[str, Spec]) -> bool:
    constants = dict(op.constants)
    # Narrower integers share the bits of one draw between them.
    least = 4 if op.dtype.kind == "f" or method in ("integers", "randint") else 8
    if (rule := _RULES.get(method)) is None or op.dtype.itemsize < least or constants.get("method", "zig") != "zig":
        return False
    if method == "distinct" and not (constants["shuffle"] and is_tiny(op.shape)):
        return False
    if method == "choice":
        # Each element takes a pass over `p`.
        is_weighted = "p" in specs and specs["p"].dtype == FLOAT64 and specs["p"].ndim == 1
        if not (is_weighted and constants["replace"] and is_tiny(op.shape)):
            return False
    for position, name in enumerate(rule.parameters):
        dtype = specs[name].dtype if name in specs else np.asarray(constants[name]).dtype
        if dtype == np.float16 or not np.can_cast(dtype, INT64 if position < rule.integers else FLOAT64):
            return False
    return True


class _Drawing:
    def __init__(self, storage: Storage, step: LibraryStep, op: Draw, rule: _Rule, sampler: str) -> None:
        self.storage, self.writer, self.op, self.sampler = storage, storage.writer, op, sampler
        self.site, self.rule, self.constants = step.node.site, rule, dict(op.constants)
        self.numbers: dict[str, Scalar] = {}
        self.arrays: dict[str, Place] = {}
        places = iter(step.operands)
        for name, value in zip(op.names, step.node.operands, strict=True):
            spec, is_in_registers = storage.specs[value], value in storage.placer.registers
            if not spec.ndim:
                self.numbers[name] = (storage.elements(value) if is_in_registers else storage.load(next(places)))[0][0]
            elif is_in_registers:
                self.arrays[name] = fresh(spec.dtype, spec.shape)
                storage.store(storage.elements(value), self.arrays[name])
            else:
                self.arrays[name] = next(places)
        self.memories = {name: storage.memory(place.buffer) for name, place in self.arrays.items()}
        self.result = storage.memory(step.results[0])

    def distribution(self) -> None:
        shape = self.op.shape if self.arrays or not self.op.shape else (product(self.op.shape),)
        if self.arrays:
            is_accepted = self.writer.started(constant(self.writer, True, "bool"))
            with self.storage.points(shape) as point:
                self.writer.set(is_accepted, self.writer.get(is_accepted) & self._accepts(self._parameters(point)))
            self._require(self.writer.get(is_accepted))
        elif self.rule.parameters:
            self._require(self._accepts(self._parameters(())))
        with self.storage.points(shape) as point:
            parameters = self._parameters(point)
            if self.constants.get("endpoint"):
                parameters[1] += 1
            self._write(self._sample(parameters), self.storage.offset(fresh(self.op.dtype, shape), point))

    def permutation(self) -> None:
        with self.storage.points(self.op.shape) as (position,):
            self._write(position, position)
        self._shuffle()

    def distinct(self) -> None:
        """Floyd's way to choose a few without replacement: whichever is taken already gives way to the largest yet."""
        writer, length = self.writer, product(self.op.shape)
        first = (count := self._parameter("a", "int64", ())) - self.storage.sizes.wrapped(length)
        self._require(count >= self.storage.sizes.wrapped(length))
        with self.storage.points((length,)) as (position,):
            chosen = writer.started(drawn := self._sample([first + position]))
            with writer.counting(position, None) as earlier:
                is_taken = writer.read(INT64, self.result, earlier)[0].eq(drawn)
                writer.set(chosen, is_taken.select(first + position, writer.get(chosen)))
            self._write(writer.get(chosen), position)
        self._shuffle()

    def _shuffle(self) -> None:
        """Fisher and Yates's, from the far end."""
        length, writer = product(self.op.shape), self.writer
        with self.storage.points((length - 1,)) as (turn,):
            last = self.storage.sizes.wrapped(length - 1) - turn
            other = self._sample([last])
            ours, theirs = [writer.read(INT64, self.result, position)[0] for position in (last, other)]
            self._write(theirs, last)
            self._write(ours, other)

    def choice(self) -> None:
        """The first position at which the running sum of `p`, as a share of the whole, is above a uniform number."""
        writer, shape = self.writer, self.arrays["p"].shape
        zero, true = constant(writer, 0, "float64"), constant(writer, True, "bool")
        running, is_accepted = writer.started(zero), writer.started(true)
        with self.storage.points(shape) as point:
            writer.set(running, writer.get(running) + (p := self._parameter("p", "float64", point)))
            writer.set(is_accepted, writer.get(is_accepted) & (p >= 0))
        total, count = writer.get(running), self._parameter("a", "int64", ())
        is_whole = (abs(total - 1) < _SUM_TOLERANCE) & count.eq(self.storage.sizes.wrapped(shape[0]))
        self._require(writer.get(is_accepted) & is_whole)
        with self.storage.points((product(self.op.shape),)) as (position,):
            uniform, is_below = self._sample([], "float64"), writer.started(true)
            writer.set(running, zero)
            with self.storage.points(shape, going=is_below) as point:
                writer.set(running, share := writer.get(running) + self._parameter("p", "float64", point))
                writer.set(is_below, share / total <= uniform)
                self._write(point[0], position)

    def _accepts(self, parameters: Sequence[Scalar]) -> Scalar:
        if self.rule.accepts is not None:
            accepts = self.rule.accepts(*parameters)
            is_ordered = self.sampler == "Generator.uniform"
            return accepts & _not_negative(parameters[1] - parameters[0]) if is_ordered else accepts
        (low, high), limits = parameters, np.iinfo(self.op.dtype)
        is_closed = bool(self.constants.get("endpoint"))
        accepts = (low <= high if is_closed else low < high) & (low >= limits.min)
        accepts &= high <= min(limits.max + (not is_closed), 2**63 - 1)
        return accepts | self.storage.sizes.wrapped(product(self.op.shape)).eq(0)

    def _require(self, holds: Scalar) -> None:
        fail_unless(self.storage, holds, Node(Rejected(), (), (), self.site))

    def _parameters(self, point: Sequence[Scalar]) -> list[Scalar]:
        names = enumerate(self.rule.parameters)
        return [self._parameter(name, "int64" if at < self.rule.integers else "float64", point) for at, name in names]

    def _parameter(self, name: str, dtype: str, point: Sequence[Scalar]) -> Scalar:
        if name in self.arrays:
            place = self.arrays[name]
            return self.writer.read(place.buffer.dtype, self.memories[name], self.storage.offset(place, point))[0].cast(
                dtype
            )
        return (
            self.numbers[name].cast(dtype)
            if name in self.numbers
            else constant(self.writer, self.constants[name], dtype)
        )

    def _sample(self, parameters: Sequence[Scalar], dtype: str | None = None) -> Scalar:
        value = self.writer.value(dtype or (self.op.dtype.name if self.op.dtype.kind == "f" else "int64"))
        numbers = tuple([parameter.number for parameter in parameters])
        self.writer.add(Sample(value.number, value.dtype, self.op.position, self.sampler, numbers))
        return value

    def _write(self, value: Scalar, offset: Scalar) -> None:
        self.writer.write([value.cast(self.op.dtype.name)], self.result, offset)
