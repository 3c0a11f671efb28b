"""The rules for ops that make or move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorbackend.export import tensors
from tensorbackend.export.elements import joiner
from tensorbackend.export.module import Tensor, Type, module_of, shape_of
from tensorbackend.export.ordering import sorted_by
from tensorbackend.export.padded import Padded, Target, alike, rule
from tensorbackend.export.tensors import Index, fit, full, number, part, positions, reshape, resized, take
from tensorbackend.ops.creation import Constant, Iota
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.views import Broadcast, Concatenate, Copy, Reshape, Slice, Transpose, Update


@rule(Constant)
def _constant(op: Constant, target: Target) -> Tensor:
    return target.module.constant(op.value)


@rule(Iota)
def _iota(op: Iota, target: Target) -> Tensor:
    return target.module.emit("iota", [], [Type("int64", target.shape)], iota_dimension=0)[0]


@rule(Copy)
def _copy(op: Copy, target: Target, x: Padded) -> Tensor:
    return x.tensor


@rule(Transpose)
def _transpose(op: Transpose, target: Target, x: Padded) -> Tensor:
    return tensors.transpose(x.tensor, op.axes)


@rule(Broadcast)
def _broadcast(op: Broadcast, target: Target, x: Padded) -> Tensor:
    pairs = zip(x.lengths, target.shape, strict=True)
    source = fit(x.tensor, [1 if _is_one(length) else wanted for length, wanted in pairs])
    return target.module.spread(source, target.shape, range(len(target.shape)))


@rule(Reshape)
def _reshape(op: Reshape, target: Target, x: Padded) -> Tensor:
    if _is_packed(x.lengths) and _is_packed(target.lengths):
        if math.prod(x.shape) == math.prod(target.shape):
            return reshape(x.tensor, target.shape)
        return reshape(fit(reshape(x.tensor, [math.prod(x.shape)]), [math.prod(target.shape)]), target.shape)
    if list(map(_key, _without_ones(x.lengths))) == list(map(_key, _without_ones(target.lengths))):
        room = iter([size for size, length in zip(x.shape, x.lengths, strict=True) if not _is_one(length)])
        return reshape(x.tensor, [1 if _is_one(length) else next(room) for length in target.lengths])
    rest = _flat([positions(x.tensor, axis, target.shape) for axis in range(len(target.shape))], target.lengths, x)
    places = []
    for length in reversed(x.lengths):
        places.append(rest.call("rem", length))
        rest /= length
    return take(reshape(x.tensor, [math.prod(x.shape)]), _flat(places[::-1], x.shape, x))


@rule(Slice)
def _slice(op: Slice, target: Target, x: Padded) -> Tensor:
    starts, result = list(map(target.size, op.starts)), x.tensor
    moving = [
        not isinstance(start, int) and step == 1 and isinstance(length, int)
        for start, step, length in zip(starts, op.steps, target.lengths, strict=True)
    ]
    if any(moving):
        corner = [start if moves else 0 for start, moves in zip(starts, moving, strict=True)]
        result = tensors.window(result, corner, [(target if moves else x).shape[at] for at, moves in enumerate(moving)])
    for axis, (start, step, length) in enumerate(zip(starts, op.steps, target.shape, strict=True)):
        if moving[axis]:
            continue
        if not isinstance(start, int):
            result = take(result, positions(result, 0, [min(length, x.shape[axis])]) * step + start, axis)
        elif start or step != 1 or isinstance(target.lengths[axis], int):
            if step < 0:
                result = tensors.emit("reverse", [result], shape_of(result), dimensions=[axis])
                start, step = x.shape[axis] - 1 - start, -step
            result = part(result, axis, max(start, 0), max(start + length * step, 0), step)
    return result


@rule(Update)
def _update(op: Update, target: Target, base: Padded, new: Padded) -> Tensor:
    return _updated(base.tensor, list(map(target.size, op.starts)), op.steps, new)


@rule(Concatenate)
def _concatenate(op: Concatenate, target: Target, *pieces: Padded) -> Tensor:
    axis, rank = op.axis, len(target.shape)
    if all(isinstance(x.lengths[axis], int) for x in pieces[:-1]):
        return tensors.concatenate([fit(x.tensor, resized(target.shape, axis, x.shape[axis])) for x in pieces], axis)
    # A stack that has room already grows in place.
    result = fit(pieces[0].tensor, list(map(max, target.shape, pieces[0].shape)))
    end = number(pieces[0].lengths[axis], result, "int64")
    for x in pieces[1:]:
        result = _updated(result, [end if at == axis else 0 for at in range(rank)], [1] * rank, x)
        end += x.lengths[axis]
    return result


@rule(Gather)
def _gather(op: Gather, target: Target, x: Padded, *indices: Padded) -> Tensor:
    index = _rows_named(x, alike(indices))
    picked = take(_as_rows(x.tensor, len(indices)), index)
    is_inside = target.module.spread(index >= 0, shape_of(picked), range(len(shape_of(index))))
    return is_inside.select(picked, number(0, picked))


@rule(Scatter)
def _scatter(op: Scatter, target: Target, base: Padded, new: Padded, *indices: Padded) -> Tensor:
    places, rows = alike(indices), _as_rows(base.tensor, len(indices))
    count, given = math.prod(places[0].shape), fit(new.tensor, places[0].shape + base.shape[len(indices) :])
    index = reshape(places[0].inside().select(_rows_named(base, places), -1), [count])
    given = _as_rows(given, len(places[0].shape))
    if op.combine is not None:
        return reshape(tensors.put(rows, index, given, joiner(op.combine, rows.dtype)), base.shape)
    if count > 1:
        # XLA writes in any order, so of the writes to one place all but the last are left out.
        index, order = sorted_by([index], [index, positions(index, 0)], 0)
        following = tensors.concatenate([part(index, 0, 1, count), full([1], index.constant(-1))], 0)
        index, given = index.ne(following).select(index, -1), take(given, order)
    return reshape(tensors.put(rows, index, given, lambda old, more: more), base.shape)


def _updated(base: Tensor, starts: Sequence[Index], steps: Sequence[int], new: Padded) -> Tensor:
    shape = shape_of(base)
    new = new.fitted(list(map(min, new.shape, shape)))
    if all(isinstance(n, int) and (step == 1 or n == 1) for n, step in zip(new.lengths, steps, strict=True)):
        return tensors.with_window(base, starts, new.tensor)
    places = [positions(new.tensor, axis) * steps[axis] + start for axis, start in enumerate(starts)]
    index, count = new.inside().select(_flat(places, shape, new), -1), [math.prod(new.shape)]
    flat = reshape(base, [math.prod(shape)])
    return reshape(tensors.put(flat, reshape(index, count), reshape(new.tensor, count), lambda old, more: more), shape)


def _flat(places: Sequence[Tensor], lengths: Sequence[Index], like: Padded) -> Tensor:
    """Positions in row-major order, from those along each axis."""
    total = places[0] if places else module_of(like.tensor).constant(0, "int64")
    for place, length in zip(places[1:], lengths[1:], strict=True):
        total = total * length + place
    return total


def _as_rows(x: Tensor, count: int) -> Tensor:
    """With so many leading axes as one."""
    return reshape(x, (math.prod(shape_of(x)[:count]), *shape_of(x)[count:]))


def _rows_named(x: Padded, indices: Sequence[Padded]) -> Tensor:
    """The rows that indices of the leading axes stand for, and -1 where they lie outside."""
    is_inside = number(True, x.tensor, "bool")
    for index, length in zip(indices, x.lengths, strict=False):
        is_inside &= (index.tensor >= 0) & (index.tensor < length)
    return is_inside.select(_flat([index.tensor for index in indices], x.shape[: len(indices)], x), -1)


def _is_one(length: Index) -> bool:
    return isinstance(length, int) and length == 1


def _without_ones(lengths: Sequence[Index]) -> list[Index]:
    return [length for length in lengths if not _is_one(length)]


def _key(length: Index) -> int | str:
    return length if isinstance(length, int) else f"%{length.number}"


def _is_packed(lengths: Sequence[Index]) -> bool:
    """Whether all padding comes after the last element."""
    return all(isinstance(length, int) for length in _without_ones(lengths)[1:])
