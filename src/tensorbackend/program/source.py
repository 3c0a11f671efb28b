"""Writes Python functions. What every call, or every new size, has to go through is fastest as one straight line."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from tensorbackend.program.sizes import ON_INTEGERS, Atom, Extent, Size, Symbol, inner_first


class Source:
    """The body of a function. It holds numbers and our own names alone, never text that a user or a file gave."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        """Statements, indented as if they were at the top level."""
        self.scope: dict[str, Any] = {}
        """The function's globals. Several sources may share one."""
        self._sizes: dict[Size | Atom, str] = {}

    def name(self, obj: object) -> str:
        """The name under which the body sees `obj`. It is the same in every source."""
        name = f"c_{id(obj):x}"
        self.scope[name] = obj
        return name

    def size(self, extent: Extent) -> str:
        """The name of its value, for the symbols in a mapping named `sizes`.

        The first time, this adds the lines that compute it, so it must not be asked for inside a block.
        """
        if not isinstance(extent, Size):
            return f"{extent:d}"
        for size in inner_first(extent, self._sizes.__contains__):
            if size.atom is not None:
                self._sizes[size] = self._atom(size.atom)
            else:
                terms = [[f"{c:d}"] * (c != 1 or not atoms) + list(map(self._atom, atoms)) for atoms, c in size.terms]
                self._let(size, " + ".join(map("*".join, terms)))
        return self._sizes[extent]

    def sizes(self, extents: Iterable[Extent]) -> str:
        return as_tuple(map(self.size, extents))

    def function(self, parameters: Sequence[str], result: str | None = None) -> Callable[..., Any]:
        """`result` is an expression, which it returns if it gets to the end of the lines."""
        text = "\n    ".join([f"def function({', '.join(parameters)}):", *self.lines, f"return {result}"])
        # By this name, a search of the stack for the user's line knows the frame for ours.
        self.scope.setdefault("__name__", __name__)
        defined: dict[str, Any] = {}
        exec(_compiled(text) if len(text) < 1000 else _compiled.__wrapped__(text), self.scope, defined)
        return defined["function"]

    def _atom(self, atom: Atom) -> str:
        if atom not in self._sizes:
            if isinstance(atom, Symbol):
                self._let(atom, f"sizes[{self.name(atom)}]")
            else:
                self._let(atom, self.name(ON_INTEGERS[atom.function]) + self.sizes(atom.arguments))
        return self._sizes[atom]

    def _let(self, size: Size | Atom, expression: str) -> None:
        self._sizes[size] = f"s{len(self._sizes)}"
        self.lines.append(f"{self._sizes[size]} = {expression}")


@lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    """A derivative without `jit` writes the same few lines on every call."""
    return compile(text, "<tensorbackend>", "exec")


def as_tuple(expressions: Iterable[str]) -> str:
    return f"({''.join([f'{expression}, ' for expression in expressions])})"
