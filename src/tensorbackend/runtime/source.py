"""Writes Python functions of sizes. What every new size has to go through is fastest as one straight line."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby
from types import CodeType
from typing import Any

from tensorbackend.program.sizes import ON_INTEGERS, Extent, Size, Symbol, as_python

_FILE = "<tensorbackend>"
# Python takes over a hundred bytes for each character that it compiles at once, so longer bodies go piece by piece.
_PIECE_LENGTH = 3000


class Source:
    """A function's body, with no branch that sizes are computed in. It finds symbols in a mapping named `sizes`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {"__name__": __name__, **ON_INTEGERS}
        self._objects: dict[int, str] = {}
        self._sizes: dict[Size, str] = {}

    def name(self, obj: object) -> str:
        """The name under which the body sees `obj`."""
        name = self._objects.setdefault(id(obj), f"c{len(self._objects)}")
        self.scope[name] = obj
        return name

    def size(self, extent: Extent) -> str:
        """The name of its value. The first time, this adds the line that computes it."""
        if not isinstance(extent, Size):
            return f"{extent:d}"
        if extent not in self._sizes:
            is_symbol = type(extent.atom) is Symbol
            text = f"sizes[{self.name(extent.atom)}]" if is_symbol else as_python(extent, lambda s: self.size(s.size))
            self._sizes[extent] = f"s{len(self._sizes)}"
            self.lines.append(f"{self._sizes[extent]} = {text}")
        return self._sizes[extent]

    def sizes(self, extents: Iterable[Extent]) -> str:
        return as_tuple(map(self.size, extents))

    def function(self, parameters: Sequence[str], result: str) -> Callable[..., Any]:
        """The lines are single statements, made of numbers and our own names alone. `result` is an expression."""
        if sum(map(len, self.lines)) > _PIECE_LENGTH:
            return partial(_run_pieces, self.scope, parameters, list(self._pieces()), compile(result, _FILE, "eval"))
        text = "\n    ".join([f"def function({', '.join(parameters)}):", *self.lines, f"return {result}"])
        exec(compile(text, _FILE, "exec"), self.scope)
        return self.scope.pop("function")

    def _pieces(self) -> Iterator[CodeType]:
        ends = accumulate(map(len, self.lines))
        for _, lines in groupby(self.lines, lambda line: next(ends) // _PIECE_LENGTH):
            yield compile("\n".join(lines), _FILE, "exec")


def _run_pieces(
    scope: dict[str, Any], parameters: Sequence[str], pieces: list[CodeType], result: CodeType, *arguments: Any
) -> Any:
    variables = dict(zip(parameters, arguments, strict=True))
    for piece in pieces:
        exec(piece, scope, variables)
    return eval(result, scope, variables)


def as_tuple(expressions: Iterable[str]) -> str:
    return f"({''.join([f'{expression}, ' for expression in expressions])})"
