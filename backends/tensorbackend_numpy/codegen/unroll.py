"""Specialise a kernel for some tiny extents, such as the 3 of a position, by writing out each of their positions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tensorbackend.kernels.form import FLOATS, Access, Kernel, Let, Load, Loop, Reduction, Statement, Store
from tensorbackend.kernels.launch import Launch, Window
from tensorbackend_numpy.codegen.nests import results_of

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
        self._in_scope: dict[Let | Load, tuple[int, ...]] = {}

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

    def _access(self, index: int, point: _Point) -> int:
        """The number of the access that is the original's `index` at `point`."""
        access = self.kernel.accesses[index]
        source = index, {axis: point[axis] for axis in access.axes if axis in self.extents}
        if source not in self.sources:
            contiguous = None if access.contiguous in self.extents else access.contiguous
            self.accesses.append(access._replace(axes=self.kept(access.axes), contiguous=contiguous))
            self.sources.append(source)
        return self.sources.index(source)

    def body(self, statements: tuple[Statement, ...], enclosing: frozenset[int]) -> tuple[Statement, ...]:
        copies: list[Statement] = []
        for statement in statements:
            if isinstance(statement, Loop):
                copies += self._loop(statement, enclosing)
            elif isinstance(statement, Store):
                for point in self._points(enclosing):
                    values = tuple(self._use(value, point) for value in statement.values)
                    mask = None if statement.mask is None else self._use(statement.mask, point)
                    copies.append(Store(self._access(statement.access, point), values, mask=mask))
            else:
                for point in self._points(self.kernel.varies[results_of(statement)[0]]):
                    copies += self._copy(statement, point)
        return tuple(copies)

    def _copy(self, statement: Let | Load, point: _Point) -> list[Statement]:
        """Nothing if the value is there already, as happens when sibling loops are written out."""
        pattern: Let | Load
        if isinstance(statement, Load):
            offset, mask = (None if x is None else self._use(x, point) for x in (statement.offset, statement.mask))
            pattern = Load((), self._access(statement.access, point), offset, mask)
        elif statement.op == "index" and statement.literal in point:
            pattern = Let(0, statement.dtype, "const", (), point[statement.literal])
        else:
            pattern = statement._replace(result=0, operands=tuple(self._use(x, point) for x in statement.operands))
        is_new = pattern not in self._in_scope
        numbers = self._in_scope.setdefault(pattern, tuple(next(self._numbers) for _ in results_of(statement)))
        self._copies.update(zip((self._key(value, point) for value in results_of(statement)), numbers, strict=True))
        if not is_new:
            return []
        return [pattern._replace(results=numbers) if isinstance(pattern, Load) else pattern._replace(result=numbers[0])]

    def _loop(self, loop: Loop, enclosing: frozenset[int]) -> list[Statement]:
        remaining, outside = self.kept(loop.axes), dict(self._in_scope)
        body = list(self.body(loop.body, enclosing.union(loop.axes)))
        if remaining:
            self._in_scope = outside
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
