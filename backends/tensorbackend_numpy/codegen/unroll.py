"""Specialise a kernel for some tiny extents, such as the 3 of a position, by writing out each of their positions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tensorbackend.loops.form import FLOATS, Access, Kernel, Let, Load, Loop, Reduction, Statement, Store
from tensorbackend.loops.launch import Launch, Window

_Point = dict[int, int]
"""A position along some of the unrolled axes."""


class Unrolled(NamedTuple):
    kernel: Kernel
    """Keeps the numbers of the original's axes, but uses none of the unrolled ones."""
    original: Kernel
    extents: Mapping[int, int]
    sources: list[tuple[int, _Point]]
    """For each access, the original's access and where along it this one is."""

    def fits(self, launch: Launch) -> bool:
        return all(launch.extents[axis] == extent for axis, extent in self.extents.items())

    def launch(self, launch: Launch) -> Launch:
        """The same work as `launch`, for the unrolled kernel."""
        windows = []
        for index, point in self.sources:
            buffer, offset, strides = launch.windows[index]
            pairs = list(zip(self.original.accesses[index].axes, strides, strict=True))
            offset += sum(point[axis] * stride for axis, stride in pairs if axis in point)
            windows.append(Window(buffer, offset, tuple(stride for axis, stride in pairs if axis not in point)))
        return Launch(self.kernel, launch.extents, tuple(windows), launch.params)


def unroll(kernel: Kernel, extents: Mapping[int, int]) -> Unrolled:
    """A statement is repeated only along the axes that it varies on, and a loop that remains serves every copy."""
    rewriter = _Rewriter(kernel, extents)
    body = rewriter.body(kernel.body, frozenset(kernel.rows))
    rewritten = Kernel(
        kernel.axis_count, rewriter.kept(kernel.rows), tuple(rewriter.accesses), kernel.param_count, body
    )
    return Unrolled(rewritten, kernel, extents, rewriter.sources)


class _Rewriter:
    def __init__(self, kernel: Kernel, extents: Mapping[int, int]) -> None:
        self.kernel, self.extents = kernel, extents
        self.accesses: list[Access] = []
        self.sources: list[tuple[int, _Point]] = []
        self._numbers = itertools.count()
        self._copies: dict[tuple[int, ...], int] = {}

    def kept(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(axis for axis in axes if axis not in self.extents)

    def _points(self, axes: frozenset[int] | tuple[int, ...]) -> Iterator[_Point]:
        unrolled = [axis for axis in axes if axis in self.extents]
        for positions in itertools.product(*(range(self.extents[axis]) for axis in unrolled)):
            yield dict(zip(unrolled, positions, strict=True))

    def _key(self, value: int, point: _Point) -> tuple[int, ...]:
        return value, *(point[axis] for axis in sorted(self.kernel.varies[value]) if axis in self.extents)

    def _define(self, value: int, point: _Point) -> int:
        number = self._copies[self._key(value, point)] = next(self._numbers)
        return number

    def _use(self, value: int, point: _Point) -> int:
        return self._copies[self._key(value, point)]

    def _placed(self, transfer: Load | Store, point: _Point) -> tuple[int, int | None, int | None]:
        """A new access for `transfer` at `point`, with its offset and its mask."""
        access = self.kernel.accesses[transfer.access]
        contiguous = None if access.contiguous in self.extents else access.contiguous
        self.accesses.append(access._replace(axes=self.kept(access.axes), contiguous=contiguous))
        self.sources.append((transfer.access, point))
        offset, mask = (
            None if value is None else self._use(value, point) for value in (transfer.offset, transfer.mask)
        )
        return len(self.accesses) - 1, offset, mask

    def body(self, statements: tuple[Statement, ...], enclosing: frozenset[int]) -> tuple[Statement, ...]:
        copies: list[Statement] = []
        for statement in statements:
            if isinstance(statement, Loop):
                copies += self._loop(statement, enclosing)
            elif isinstance(statement, Let):
                copies += (self._let(statement, point) for point in self._points(self.kernel.varies[statement.result]))
            elif isinstance(statement, Load):
                for point in self._points(self.kernel.varies[statement.results[0]]):
                    placed = self._placed(statement, point)
                    copies.append(Load(tuple(self._define(value, point) for value in statement.results), *placed))
            else:
                for point in self._points(enclosing):
                    access, offset, mask = self._placed(statement, point)
                    copies.append(Store(access, tuple(self._use(x, point) for x in statement.values), offset, mask))
        return tuple(copies)

    def _let(self, let: Let, point: _Point) -> Let:
        if let.op == "index" and let.literal in point:
            return Let(self._define(let.result, point), let.dtype, "const", (), point[let.literal])
        operands = tuple(self._use(operand, point) for operand in let.operands)
        return let._replace(result=self._define(let.result, point), operands=operands)

    def _loop(self, loop: Loop, enclosing: frozenset[int]) -> list[Statement]:
        body = list(self.body(loop.body, enclosing.union(loop.axes)))
        remaining = self.kept(loop.axes)
        reductions = []
        products = [s for s in loop.body if isinstance(s, Let) and s.op == "mul"]
        for reduction in loop.reductions:
            # Starting from +0.0 matters only if every term can be -0.0.
            is_square = any(s.result == reduction.value and s.operands[0] == s.operands[1] for s in products)
            for point in self._points(self.kernel.varies[reduction.result]):
                terms = [self._use(reduction.value, point | inner) for inner in self._points(loop.axes)]
                if not remaining and reduction.combine == "sum" and reduction.dtype in FLOATS and not is_square:
                    terms.insert(0, self._append(body, reduction.dtype, "const"))
                total = terms[0]
                for term in terms[1:]:
                    total = self._combine(body, reduction, total, term)
                if remaining:
                    reductions.append(reduction._replace(result=self._define(reduction.result, point), value=total))
                else:
                    self._copies[self._key(reduction.result, point)] = total
        return [Loop(remaining, tuple(body), tuple(reductions))] if remaining else body

    def _append(self, body: list[Statement], dtype: str, op: str, *operands: int) -> int:
        result = next(self._numbers)
        body.append(Let(result, dtype, op, operands))
        return result

    def _combine(self, body: list[Statement], reduction: Reduction, total: int, term: int) -> int:
        dtype, how = reduction.dtype, reduction.combine
        if dtype == "bool":
            return self._append(body, dtype, "or" if how in ("sum", "max") else "and", total, term)
        if how in ("sum", "prod"):
            return self._append(body, dtype, "add" if how == "sum" else "mul", total, term)
        wins = self._append(body, "bool", "lt", *((total, term) if how == "max" else (term, total)))
        if dtype in FLOATS:
            wins = self._append(body, "bool", "or", wins, self._append(body, "bool", "ne", term, term))
        return self._append(body, dtype, "select", wins, term, total)
