"""The sizes of one body as int64 tensors, and the checks that it makes as it runs."""

from __future__ import annotations

from functools import reduce
from typing import Any

from tensorbackend.errors import UnsupportedError
from tensorbackend.export.elements import elementwise
from tensorbackend.export.facts import Facts
from tensorbackend.export.module import Module, Tensor
from tensorbackend.export.spans import any_of
from tensorbackend.export.tensors import Index
from tensorbackend.ops.elementwise import UFUNCS
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.sizes import Atom, Extent, Relation, Size, Symbol, inner_first

_INT64 = any_of(INT64)
_UFUNCS = {"min": "minimum", "max": "maximum", "floordiv": "floor_divide"}


class Sizes:
    def __init__(self, module: Module, facts: Facts) -> None:
        self._module, self._facts = module, facts
        self._symbols: dict[Symbol, Index] = {}
        self._written: dict[Size, Index] = {}
        self.is_valid: Tensor | None = None
        """Whether every check so far has passed. None if none can fail."""

    def bind(self, symbol: Symbol, value: Index) -> None:
        if symbol in self._symbols:
            self._written.clear()
        self._symbols[symbol] = value

    def has(self, symbols: frozenset[Symbol]) -> bool:
        return symbols <= self._symbols.keys()

    def of(self, extent: Extent) -> Index:
        if not isinstance(extent, Size):
            return extent
        if (known := self._facts.span(extent).value) is not None:
            return known
        for size in inner_first(extent, lambda size: size in self._written or self._facts.span(size).value is not None):
            self._written[size] = self._polynomial(size)
        return self._written[extent]

    def tensor(self, value: Index) -> Tensor:
        if isinstance(value, int) and not _INT64.low <= value <= _INT64.high:
            raise UnsupportedError(f"the integer {value} does not fit in int64")
        return self._module.constant(value, INT64) if isinstance(value, int) else value

    def holds(self, relation: Relation) -> Tensor:
        if (known := self._facts.holds(relation).value) is not None:
            return self._module.constant(bool(known))
        left, right = (self.tensor(self.of(side)) for side in (relation.left, relation.right))
        compare = {"==": Tensor.eq, "!=": Tensor.ne, "<=": Tensor.__le__, ">=": Tensor.__ge__}[relation.operator]
        return compare(left, right)

    def require(self, condition: Tensor | Relation | None) -> None:
        if isinstance(condition, Relation):
            condition = None if self._facts.holds(condition).value == 1 else self.holds(condition)
        if condition is not None:
            self.is_valid = condition if self.is_valid is None else self.is_valid & condition

    def _polynomial(self, size: Size) -> Tensor:
        terms = [(scale, [self.tensor(self._atom(atom)) for atom in monomial]) for monomial, scale in size.terms]
        # Wrapping on the way does no harm if the total fits.
        total = _sum([self._product((scale + 2**63) % 2**64 - 2**63, "int64", factors) for scale, factors in terms])
        if not self._facts.span(size).lies_in(_INT64):
            # A total that has wrapped is off by 2**64 at least, which floats can tell if the terms are not vast.
            rough = [self._product(float(scale), "float64", factors) for scale, factors in terms]
            self.require(
                (abs(_sum(rough) - total.cast("float64")) < 2.0**62) & (_sum(list(map(abs, rough))) < 2.0**100)
            )
        return total

    def _product(self, scale: Any, dtype: str, factors: list[Tensor]) -> Tensor:
        first = [] if scale == 1 and factors else [self._module.constant(scale, dtype)]
        return reduce(Tensor.__mul__, first + [factor.cast(dtype) for factor in factors])

    def _atom(self, atom: Atom) -> Index:
        if isinstance(atom, Symbol):
            return self._symbols[atom]
        op = UFUNCS[_UFUNCS[atom.function]]
        return reduce(lambda a, b: elementwise(op, a, b), [self.tensor(self.of(each)) for each in atom.arguments])


def _sum(terms: list[Tensor]) -> Tensor:
    return reduce(Tensor.__add__, terms)
