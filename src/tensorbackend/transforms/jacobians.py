"""Jacobians and Hessians: a function is taped once, and then swept for a batch of unit vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.einsum.structured import is_structured
from tensorbackend.errors import DTypeError, UnsupportedError
from tensorbackend.frontend import followed
from tensorbackend.frontend.wrappers import P
from tensorbackend.ops.elementwise import UFUNCS, Cast, MakeComplex
from tensorbackend.ops.views import Broadcast, Reshape, Slice
from tensorbackend.program.sizes import Extent, product
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.array import Array, Kind, result, wrap
from tensorbackend.tracing.convert import as_array, cast, iota, size_value
from tensorbackend.tracing.nested import flatten
from tensorbackend.tracing.symint import fix, is_from_data
from tensorbackend.tracing.trace import Trace, Value, withdraw
from tensorbackend.transforms.batching.sweep import over_batch
from tensorbackend.transforms.cotangents import zeros
from tensorbackend.transforms.derivatives import Derivative
from tensorbackend.transforms.linearize import Linearized, Port, linearize

Argnums = int | Sequence[int]
_Blocks = list[list[Array]]


def jacfwd(
    f: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[P, Any]:
    """As `jacobian`, column by column. That is the cheaper way if `f` gives more numbers than it takes."""
    return Jacobian(f, argnums, has_aux, holomorphic, "forward")


def jacrev(
    f: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[P, Any]:
    """As `jacobian`, row by row. That is the cheaper way if `f` takes more numbers than it gives."""
    return Jacobian(f, argnums, has_aux, holomorphic, "reverse")


def jacobian(
    f: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[P, Any]:
    """The function that gives the derivative of each element of `f`'s result by each of the argument at `argnums`.

    It has the result's axes and then the argument's. It is nested as the result is, with the nesting of the argument in
    the place of each array. With `has_aux`, `f` returns `(result, aux)` and this gives `(jacobian, aux)`.

    For a complex argument and a real result, each row is a gradient: d/dRe + i d/dIm. If both are complex, `f` must be
    `holomorphic`, and be declared so.
    """
    return Jacobian(f, argnums, has_aux, holomorphic, "cheaper")


def hessian(
    f: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[P, Any]:
    """The Jacobian of the Jacobian. It has the result's axes, and then the argument's twice."""
    return jacfwd(jacrev(f, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)


class Jacobian(Derivative):
    def __init__(
        self,
        f: Callable[..., Any],
        argnums: Argnums,
        has_aux: bool,
        holomorphic: bool,
        mode: Literal["forward", "reverse", "cheaper"],
    ) -> None:
        super().__init__(f, argnums, has_aux)
        self._is_holomorphic, self._mode = holomorphic, mode

    def _call(self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        f = partial(followed(self._f), **kwargs)
        positions = self._positions(len(args))
        value, aux, taped = linearize(trace, f, args, positions, has_aux=self._has_aux)
        if any(map(is_structured, flatten([value, *[args[at] for at in positions]], is_leaf=is_structured)[0])):
            raise DTypeError("a Jacobian's blocks are arrays: take and give a StructuredTensor's payload in its place")
        inputs, outputs = ([port for port, _ in side] for side in (taped.inputs, taped.outputs))
        if not self._is_holomorphic and _has_complex(inputs) and _has_complex(outputs):
            raise DTypeError(
                "a function from complex numbers to complex numbers has a Jacobian only if it is holomorphic. Say so "
                "with holomorphic=True, or pass the real and imaginary parts as real arrays"
            )
        columns, rows = _Basis(inputs, outputs), _Basis(outputs, inputs)
        if self._mode == "forward" or (self._mode == "cheaper" and _is_no_more(trace, columns.size, rows.size)):
            blocks = _by_columns(trace, taped, columns)
        else:
            blocks = _by_rows(trace, taped, rows)
        nested = [
            taped.input_nesting.filled(map(partial(_finished, y), inputs, row))
            for y, row in zip(outputs, blocks, strict=True)
        ]
        found = taped.output_nesting.filled([each[0] if self._is_single else each for each in nested])
        return (found, aux) if self._has_aux else found


class _Basis:
    """The unit vectors of one side of a function, one after another through all its arrays."""

    def __init__(self, ports: Sequence[Port], others: Sequence[Port]) -> None:
        self.ports, self.others = ports, others
        # Between two complex arrays the derivative along the real axis says all.
        has_real = any(port.spec.dtype.kind == "f" for port in others)
        self._units = [{"f": (1,), "c": (1, 1j)[: 1 + has_real]}.get(port.spec.dtype.kind, ()) for port in ports]
        self._starts: list[Extent] = [0]
        for port, units in zip(ports, self._units, strict=True):
            self._starts.append(self._starts[-1] + len(units) * product(port.spec.shape))
        self.size = self._starts[-1]

    def swept(self, trace: Trace, sweep: Callable[[Trace, list[Array]], list[Any]]) -> list[list[list[Array]]]:
        """For each array of this side and each of the other, the images of the real unit vectors and of any imaginary.

        They have the axes of the first and then those of the second.
        """

        def images(inner: Trace, vector: list[Value]) -> list[Value]:
            return [as_array(x)._value for x in sweep(inner, list(map(wrap, vector)))]

        stacks = _for_each(trace, images, [self._vectors(place) for place in range(len(self.ports))], self.size)
        return [[self._cut(place, wrap(stack)) for stack in stacks] for place in range(len(self.ports))]

    def _vectors(self, place: int) -> Value:
        """What each unit vector has in one array."""
        port, start = self.ports[place], self._starts[place]
        dtype, shape = port.spec.dtype, port.shape
        if self.size == 1 and self._units[place] == (1,) and product(shape) == 1:
            return Reshape((1, *shape))(xp.ones((), dtype=dtype))._value
        count, total = product(shape), wrap(zeros(Spec(dtype, (self.size, *shape))))
        for index, unit in enumerate(self._units[place]):
            own = Reshape((1, *shape))(iota(count) + size_value(start + index * count))
            pair = Reshape((self.size, *[1] * len(shape)))(iota(self.size)), own
            ones = Cast(dtype)(UFUNCS["equal"](*map(Broadcast((self.size, *shape)), pair)))
            total = total + unit * ones if index else ones
        return total._value

    def _cut(self, place: int, stack: Array) -> list[Array]:
        shape, rest = self.ports[place].shape, stack._spec.shape[1:]
        count, parts = product(shape), []
        for index in range(len(self._units[place])):
            window = Slice((self._starts[place] + index * count, *[0] * len(rest)), (1,) * stack.ndim, (count, *rest))
            parts.append(Reshape((*shape, *rest))(window(stack)))
        return parts


def _for_each(
    trace: Trace, function: Callable[[Trace, list[Value]], list[Value]], stacks: list[Value], size: Extent
) -> list[Value]:
    """The stacked outputs of `function`, for a row of each of `stacks`."""
    if size != 1:
        try:
            return over_batch(trace, function, stacks, size)
        except UnsupportedError:
            if trace.refusal is None or not trace.guards._hint(size):
                raise
            withdraw(None)  # A backward rule wants its cotangent for real, to hand it to a library.
    rows = [function(trace, [wrap(x)[index]._value for x in stacks]) for index in range(fix(size, trace))]
    return [xp.stack(list(map(wrap, column)))._value for column in zip(*rows, strict=True)]


def _by_columns(trace: Trace, taped: Linearized, basis: _Basis) -> _Blocks:
    def pushed(inner: Trace, tangents: list[Array]) -> list[Any]:
        return taped.output_nesting.leaves_of(taped.push(inner, taped.input_nesting.filled(tangents)), "tangents")

    images = basis.swept(trace, pushed)
    blocks: _Blocks = [[] for _ in basis.others]
    for x, column in zip(basis.ports, images, strict=True):
        for row, y, parts in zip(blocks, basis.others, column, strict=True):
            block = _joined(parts, y)
            row.append(xp.permute_dims(block, (*range(x.spec.ndim, block.ndim), *range(x.spec.ndim))))
    return blocks


def _by_rows(trace: Trace, taped: Linearized, basis: _Basis) -> _Blocks:
    def pulled(inner: Trace, cotangents: list[Array]) -> list[Any]:
        return taped.input_nesting.leaves_of(taped.pull(inner, taped.output_nesting.filled(cotangents)), "cotangents")

    def block(y: Port, x: Port, parts: list[Array]) -> Array:
        if not parts:
            return wrap(zeros(Spec(x.spec.dtype, y.shape + x.shape)))
        # The gradient of a holomorphic function's real part is the conjugate of its derivative.
        return xp.conj(parts[0]) if y.spec.dtype.kind == x.spec.dtype.kind == "c" else _joined(parts, x)

    return [
        list(map(partial(block, y), basis.others, row))
        for y, row in zip(basis.ports, basis.swept(trace, pulled), strict=True)
    ]


def _joined(parts: list[Array], other: Port) -> Array:
    """From the images of the real unit vectors, and perhaps of the imaginary ones, in an array of the other side."""
    if len(parts) == 1 or other.spec.dtype.kind != "f":
        return parts[0]
    return MakeComplex()(*[cast(part, np.promote_types(part.dtype, np.float32)) for part in parts])


def _finished(y: Port, x: Port, block: Array) -> Array:
    """In memory of its own, and of one dtype whichever way it was found."""
    dtype = np.promote_types(x.spec.dtype, y.spec.dtype) if y.spec.dtype.kind in "fc" else x.spec.dtype
    value = cast(block, dtype)._value
    return wrap(value, Kind.NUMBER) if x.kind is Kind.NUMBER and not block.ndim else result(value)


def _is_no_more(trace: Trace, size: Extent, other: Extent) -> bool:
    """A guard on a size from data would fail at random, and either answer is right."""
    verdict = (trace.guards._guess if is_from_data(size, other) else trace.guards._decide)(size <= other)
    return verdict is not False


def _has_complex(ports: Sequence[Port]) -> bool:
    return any(port.spec.dtype.kind == "c" for port in ports)
