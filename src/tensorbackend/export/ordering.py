"""The rules for ops that sort or search. The order is NumPy's, which XLA's is not at NaNs and the signs of zeros."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorbackend.export.elements import elementwise, joiner, parts_of
from tensorbackend.export.module import Tensor, Type, module_of, shape_of, type_of
from tensorbackend.export.padded import Padded, Target, rule
from tensorbackend.export.tensors import Index, fit, full, number, positions, reduced, reshape, take
from tensorbackend.kernels.scalars import Complex
from tensorbackend.ops.elementwise import UFUNCS
from tensorbackend.ops.elementwise.scalar_math import is_nan
from tensorbackend.ops.order_statistics import OrderStatistics
from tensorbackend.ops.partition import ArgPartition, Partition
from tensorbackend.ops.reductions import FindFirst
from tensorbackend.ops.sorting import ArgSort, IsIn, SearchSorted, Sort


def sorted_by(keys: Sequence[Tensor], others: Sequence[Tensor], axis: int) -> list[Tensor]:
    """`others` in the stable order of `keys`, of which the first counts most."""
    module, operands = module_of(keys[0]), [*keys, *others]
    types = [Type(x.dtype) for x in operands for _ in range(2)]
    count = 2 * len(keys)
    region = module.region(types, lambda *pairs: [_precedes(pairs[:count:2], pairs[1:count:2])])
    results = module.emit("sort", operands, list(map(type_of, operands)), region, dimension=axis, is_stable=True)
    return results[len(keys) :]


def nonzero(mask: Padded) -> tuple[Tensor, Tensor]:
    """The positions at which a vector is true, with padding, and their number."""
    is_set = mask.filled(False, [0])
    count = reduced(is_set.cast("int64"), [0], joiner("sum", "int64"), 0)
    return sorted_by([~is_set], [positions(is_set, 0)], 0)[0], count


@rule(Sort, Partition)
def _sort(op: Sort | Partition, target: Target, x: Padded) -> Tensor:
    return _in_order(x, x.tensor, op.axis)


@rule(ArgSort, ArgPartition)
def _argsort(op: ArgSort | ArgPartition, target: Target, x: Padded) -> Tensor:
    return _in_order(x, positions(x.tensor, op.axis), op.axis)


@rule(OrderStatistics)
def _order_statistics(op: OrderStatistics, target: Target, x: Padded, ranks: Padded) -> Tensor:
    places = fit(ranks.tensor, (x.shape[0], ranks.shape[1]))
    return take(reshape(_in_order(x, x.tensor, 1), [math.prod(x.shape)]), positions(places, 0) * x.shape[1] + places)


@rule(SearchSorted)
def _search_sorted(op: SearchSorted, target: Target, ascending: Padded, wanted: Padded) -> Tensor:
    return _search(ascending.tensor, ascending.lengths[0], wanted.tensor, right=op.right)


@rule(IsIn)
def _is_in(op: IsIn, target: Target, wanted: Padded, members: Padded) -> Tensor:
    flat, is_member = (reshape(x, [math.prod(members.shape)]) for x in (members.tensor, members.inside()))
    (ascending,) = sorted_by([~is_member, *_keys(flat)], [flat], 0)
    count = reduced(is_member.cast("int64"), [0], joiner("sum", "int64"), 0)
    place = _search(ascending, count, wanted.tensor, right=False)
    return (place < count) & elementwise(UFUNCS["equal"], take(ascending, place), wanted.tensor)


@rule(FindFirst)
def _find_first(op: FindFirst, target: Target, x: Padded) -> Tensor:
    axis, beyond = len(x.shape) - 1, x.shape[-1]
    places = x.filled(not op.wanted, [axis]).eq(op.wanted).select(positions(x.tensor, axis), beyond)
    first = reduced(places, [axis], joiner("min", "int64"), beyond)
    return first.eq(beyond).select(0, first)


def _in_order(x: Padded, carried: Tensor, axis: int) -> Tensor:
    is_padding = [] if isinstance(x.lengths[axis], int) else [~x.inside([axis])]
    return sorted_by([*is_padding, *_keys(x.tensor)], [carried], axis)[0]


def _keys(x: Tensor) -> list[Tensor]:
    """They hold no NaN."""
    if not x.dtype.startswith(("float", "complex")):
        return [x]
    parts = list(each) if isinstance(each := parts_of(x), Complex) else [x]
    return [*map(is_nan, parts), *[is_nan(part).select(0, part) for part in parts]]


def _precedes(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    is_less = first[-1] < second[-1]
    for a, b in zip(first[-2::-1], second[-2::-1], strict=True):
        is_less = a.eq(b).select(is_less, a < b)
    return is_less


def _search(ascending: Tensor, length: Index, wanted: Tensor, *, right: bool) -> Tensor:
    """The count is found bit by bit, from the highest."""
    count, keys = full(shape_of(wanted), number(0, wanted, "int64")), _keys(wanted)
    for bit in reversed(range(shape_of(ascending)[0].bit_length())):
        more = count + 2**bit
        met = _keys(take(ascending, more - 1))
        count = ((more <= length) & (~_precedes(keys, met) if right else _precedes(met, keys))).select(more, count)
    return count
