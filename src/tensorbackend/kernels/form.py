"""Kernels as loop nests over real scalars, with no size, stride or address in them.

A kernel runs `body` once for each point of its `rows`. Rows are independent, so a backend may order, vectorise and
thread them as it likes. A `Loop` in the body walks further axes, to reduce over them or to store along them:

    x * y              rows (0,)   load, load, mul, store
    sum(x, axis=0)     rows (0,)   Loop (1,) [load] sum, store
    softmax(x)         rows (0,)   Loop (1,) [...] max, Loop (1,) [...] sum, Loop (1,) [... store]
    sum(f(sum(d, 2)))  rows ()     Loop (0, 1) [Loop (2,) [...] sum, f] sum, store

What the planner promises:

- Values are numbered from 0, defined once, and used only later in the same body or in one nested in it. A
  reduction's result belongs to the body that holds its loop.
- Axes are listed outermost first, as the stores (else the loads) lie in memory. Sibling loops may share axes.
- A kernel without rows has at most one loop at the top of its body, so a backend can always split that loop.
- A store overlaps no other access, except a load of the same element at the same point, before it.
- A launch has no row of extent 0. A loop may be empty: its reductions then give their identity.

Kernels compare by content, which is what backends cache them by.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

FLOATS = ("float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
SCALAR_TYPES = ("bool", *INTEGERS, *FLOATS)
BYTES = {name: np.dtype(name).itemsize for name in SCALAR_TYPES}

# The scalar vocabulary, as name: operand count. Operands have one type, which is also the result's, unless noted.
# No operation is contracted, regrouped or flushed to zero, and none may trap.
ARITHMETIC = {
    "add": 2, "sub": 2, "mul": 2, "neg": 1,  # Integers wrap.
    "div": 2, "rem": 2,  # As in C. An integer divisor is never 0, nor -1 under the least integer.
    "lt": 2, "le": 2, "eq": 2, "ne": 2,  # Give bool. With a NaN, only `ne` holds.
    "and": 2, "or": 2, "xor": 2, "not": 1,  # Integers and bool.
    "shl": 2, "shr": 2,  # The count is within the width. `shr` keeps the sign of a signed type.
    "select": 3,  # A bool, then the values for true and for false. Keeps every bit.
    "cast": 1,  # As in C, to `Let.dtype`. Float to integer gives any value when out of range.
    "bitcast": 1,  # To a type of the same width.
    "fma": 3, "sqrt": 1, "abs": 1, "copysign": 2, "floor": 1, "ceil": 1, "trunc": 1, "rint": 1,  # Floats, exact.
}  # fmt: skip

# Functions of floats, with the names and special values that they have in C.
FUNCTIONS = {
    "exp": 1, "exp2": 1, "expm1": 1, "log": 1, "log2": 1, "log10": 1, "log1p": 1,
    "sin": 1, "cos": 1, "tan": 1, "asin": 1, "acos": 1, "atan": 1, "atan2": 2,
    "sinh": 1, "cosh": 1, "tanh": 1, "asinh": 1, "acosh": 1, "atanh": 1,
    "pow": 2, "hypot": 2, "cbrt": 1, "erf": 1, "erfc": 1,
}  # fmt: skip

SHORT_SUM = 8
"""NumPy adds fewer numbers than this from left to right."""

Combine = Literal["sum", "prod", "max", "min"]


class Access(NamedTuple):
    """Memory that a kernel reads or writes. A launch supplies its address and a stride for each of `axes`."""

    dtype: str
    """A scalar type. In memory a bool is a byte, true unless 0; float16 travels as uint16."""
    parts: int
    """2 for complex elements, which are a real and an imaginary part side by side; otherwise 1."""
    axes: tuple[int, ...]
    contiguous: int | None = None
    """The axis whose stride is one element in every launch, if there is one."""
    by_value: bool = False
    """The buffer is a 0-d NumPy array on the host, whatever the backend: a Python number that the caller passed."""

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return BYTES[self.dtype] * self.parts


class Let(NamedTuple):
    """Defines `result` by an operation of the vocabulary, or by one of three that take `literal` alone.

    "const": the integer, or the bits of the float as an unsigned integer.
    "param": which of the launch's int64 parameters.
    "index": the axis whose position this is, as an int64.
    """

    result: int
    dtype: str
    op: str
    operands: tuple[int, ...] = ()
    literal: int = 0


class Load(NamedTuple):
    """Defines one value for each part of an element."""

    results: tuple[int, ...]
    access: int
    offset: int | None = None
    """An int64 value: so many elements past the place that the strides give."""
    mask: int | None = None
    """A bool value. Where it is false, memory is not touched (the address may be wild) and the results are 0."""


class Store(NamedTuple):
    """Writes one value to each part of an element. Where `mask` is false, memory is not touched.

    A store with an `offset` scatters: points may collide, and the outcome is that of visiting them in order, each
    replacing the element or joining it by `combine`. Its kernel has no loops and no other store.
    """

    access: int
    values: tuple[int, ...]
    offset: int | None = None
    mask: int | None = None
    combine: Combine | None = None


class Reduction(NamedTuple):
    """Defines `result` as `value` combined over a loop.

    Float sums start from +0.0 and are at least as accurate as pairwise ones; a float max or min spreads NaN; on bool,
    max is "any" and min is "all". The bits do not depend on the number of threads.
    """

    result: int
    dtype: str
    combine: Combine
    value: int


class Loop(NamedTuple):
    axes: tuple[int, ...]
    body: tuple[Statement, ...]
    reductions: tuple[Reduction, ...] = ()


Statement = Let | Load | Store | Loop


@dataclass(frozen=True)
class Kernel:
    axis_count: int
    rows: tuple[int, ...]
    accesses: tuple[Access, ...]
    param_count: int
    body: tuple[Statement, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        # Looked up at every new size, and a body can hold thousands of statements.
        return hash((self.rows, self.accesses, self.body))

    @cached_property
    def dtypes(self) -> dict[int, str]:
        """The type of each value."""
        found: dict[int, str] = {}
        for statement in walk(self.body):
            if isinstance(statement, Let):
                found[statement.result] = statement.dtype
            elif isinstance(statement, Load):
                found.update(dict.fromkeys(statement.results, self.accesses[statement.access].dtype))
            elif isinstance(statement, Loop):
                found.update({reduction.result: reduction.dtype for reduction in statement.reductions})
        return found

    @cached_property
    def varies(self) -> dict[int, frozenset[int]]:
        """The axes along which each value can change."""
        found: dict[int, frozenset[int]] = {}

        def joined(*values: int | None) -> frozenset[int]:
            return frozenset().union(*(found[value] for value in values if value is not None))

        for statement in walk(self.body):
            if isinstance(statement, Let):
                is_index = statement.op == "index"
                found[statement.result] = frozenset({statement.literal}) if is_index else joined(*statement.operands)
            elif isinstance(statement, Load):
                axes = joined(statement.offset, statement.mask).union(self.accesses[statement.access].axes)
                found.update(dict.fromkeys(statement.results, axes))
            elif isinstance(statement, Loop):
                for reduction in statement.reductions:
                    found[reduction.result] = found[reduction.value].difference(statement.axes)
        return found


def walk(body: tuple[Statement, ...]) -> Iterator[Statement]:
    """Every statement, each loop after its own body: the order in which values are defined."""
    for statement in body:
        if isinstance(statement, Loop):
            yield from walk(statement.body)
        yield statement
