"""StableHLO text in MLIR's generic syntax, which does not change between releases.

A tensor is a `Scalar` of the kernels' vocabulary that has a shape as well, so the scalar code of an elementwise op
writes whole tensors. A 0-d operand is broadcast.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.export.functions import COMPOSED
from tensorbackend.kernels.scalars import Scalar

Tensor = Scalar

_NAMES = {
    "add": "add", "sub": "subtract", "mul": "multiply", "neg": "negate", "div": "divide", "rem": "remainder",
    "and": "and", "or": "or", "xor": "xor", "not": "not", "shl": "shift_left", "select": "select", "cast": "convert",
    "bitcast": "bitcast_convert", "sqrt": "sqrt", "abs": "abs", "floor": "floor", "ceil": "ceil",
    "rint": "round_nearest_even", "exp": "exponential", "expm1": "exponential_minus_one", "log": "log",
    "log1p_near_zero": "log_plus_one", "sin": "sine", "cos": "cosine", "tan": "tan", "atan2": "atan2", "tanh": "tanh",
    "pow": "power", "cbrt": "cbrt",
}  # fmt: skip


class Type(NamedTuple):
    dtype: str
    shape: tuple[int, ...] = ()

    def __str__(self) -> str:
        kind, bits = np.dtype(self.dtype).kind, 8 * np.dtype(self.dtype).itemsize
        element = {"b": "i1", "u": f"ui{bits}", "c": f"complex<f{bits // 2}>"}.get(kind, f"{kind}{bits}")
        return f"tensor<{''.join(f'{length}x' for length in self.shape)}{element}>"


class Block:
    """The body of the function, or a region of an op."""

    def __init__(self, arguments: list[Tensor]) -> None:
        self.arguments = arguments
        self.lines: list[str] = []
        self.written: dict[str, list[Tensor]] = {}
        """The results of each op so far, by its text."""

    @property
    def signature(self) -> str:
        return ", ".join(f"%{x.number}: {type_of(x)}" for x in self.arguments)


class Module:
    def __init__(self) -> None:
        self.types: list[Type] = []
        self._open: list[Block] = []
        self._zeros: set[int] = set()

    def block(self, types: Sequence[Type] = ()) -> Block:
        return Block(list(map(self._new, types)))

    @contextmanager
    def inside(self, block: Block) -> Iterator[list[Tensor]]:
        """Write at the end of `block`. Gives its arguments."""
        self._open.append(block)
        try:
            yield block.arguments
        finally:
            self._open.pop()

    def region(self, types: Sequence[Type], body: Callable[..., Sequence[Tensor]]) -> Block:
        with self.inside(block := self.block(types)) as arguments:
            self.emit("return", body(*arguments), [])
        return block

    def emit(
        self, name: str, operands: Sequence[Tensor], types: Sequence[Type], /, *regions: Block, **attributes: Any
    ) -> list[Tensor]:
        """The results of the op `stablehlo.name`."""
        block, text = self._open[-1], f'"stablehlo.{name}"({_names(operands)})'
        if regions:
            text += f" ({', '.join(map(_region, regions))})"
        if attributes:
            text += f" {{{', '.join(f'{key} = {_attribute(value)}' for key, value in attributes.items())}}}"
        text += f" : ({_types(operands)}) -> ({', '.join(map(str, types))})"
        if text not in block.written:
            results = block.written[text] = list(map(self._new, types))
            block.lines.append(f"{_names(results)} = {text}" if results else text)
        return block.written[text]

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        array = np.asarray(value, dtype)
        kind = Type(array.dtype.name, array.shape)
        if array.ndim and array.dtype == bool:  # Releases differ in how they pack bools.
            return self.constant(array, np.uint8).ne(0)
        if not array.size:
            return self.zeros(kind)
        data = array.astype(array.dtype.newbyteorder("<")).tobytes().hex().upper()
        literal = f'"0x{data}"' if array.ndim else _literal(array)
        return self.emit("constant", [], [kind], value=f"dense<{literal}> : {kind}")[0]

    def zeros(self, kind: Type) -> Tensor:
        return self.spread(self.constant(0, kind.dtype), kind.shape)

    def spread(self, x: Tensor, shape: tuple[int, ...], axes: Sequence[int] = ()) -> Tensor:
        """`x` with that shape. `axes` says where its own go."""
        if shape_of(x) == shape:
            return x
        return self.emit("broadcast_in_dim", [x], [Type(x.dtype, shape)], broadcast_dimensions=tuple(axes))[0]

    def let(self, dtype: str, op: str, operands: tuple[int, ...] = (), literal: int = 0) -> int:
        """An operation of the kernels' vocabulary."""
        if op == "const":
            bits = np.array(literal, f"u{np.dtype(dtype).itemsize}" if dtype.startswith("float") else dtype)
            number = self.constant(bits.view(dtype)).number
            self._zeros.update([number] * (literal == 0))
            return number
        given = [Tensor(self, number, self.types[number].dtype) for number in operands]
        if op in COMPOSED:
            return COMPOSED[op](*given).number
        if op == "add" and dtype.startswith("float") and given[1].number in self._zeros:
            # Scalar code adds 0 to lose the sign of a zero, and XLA would drop that.
            return given[0].eq(0).select(0, given[0]).number
        shape = max(map(shape_of, given), key=len)
        given, types = [self.spread(x, shape) for x in given], [Type(dtype, shape)]
        if op in ("lt", "le", "eq", "ne"):
            direction = f"#stablehlo<comparison_direction {op.upper()}>"
            return self.emit("compare", given, types, comparison_direction=direction)[0].number
        if op == "shr":
            return self.emit(f"shift_right_{'logical' if dtype[0] == 'u' else 'arithmetic'}", given, types)[0].number
        return self.emit(_NAMES[op], given, types)[0].number

    def text(self, main: Block, results: Sequence[Tensor]) -> str:
        lines = _indented([*main.lines, f'"func.return"({_names(results)}) : ({_types(results)}) -> ()'])
        function = f"func.func public @main({main.signature}) -> ({_types(results)}) {{\n{lines}\n}}"
        return f"module @tensorbackend {{\n{_indented([function])}\n}}\n"

    def _new(self, kind: Type) -> Tensor:
        self.types.append(kind)
        return Tensor(self, len(self.types) - 1, kind.dtype)


def module_of(x: Tensor) -> Module:
    assert isinstance(x.emitter, Module)
    return x.emitter


def type_of(x: Tensor) -> Type:
    return module_of(x).types[x.number]


def shape_of(x: Tensor) -> tuple[int, ...]:
    return type_of(x).shape


def _names(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"%{x.number}" for x in tensors)


def _types(tensors: Sequence[Tensor]) -> str:
    return ", ".join(str(type_of(x)) for x in tensors)


def _region(block: Block) -> str:
    label = f"^bb0({block.signature}):\n" if block.arguments else ""
    return f"{{\n{label}{_indented(block.lines)}\n}}"


def _indented(lines: Sequence[str]) -> str:
    return "  " + "\n".join(lines).replace("\n", "\n  ")


def _attribute(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"array<i64: {', '.join(map(str, value))}>" if value else "array<i64>"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value} : i64" if isinstance(value, int) else value


def _literal(number: np.ndarray) -> str:
    """Floats are given by their bits."""
    if number.dtype.kind == "c":
        return f"({_literal(number.real)}, {_literal(number.imag)})"
    if number.dtype.kind == "f":
        return f"0x{int(number.view(f'u{number.itemsize}')):0{2 * number.itemsize}X}"
    return str(number.item()).lower()
