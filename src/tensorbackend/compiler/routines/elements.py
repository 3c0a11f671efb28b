"""Ops on arrays whose elements are in registers. Such an array is a list of its elements, in C order."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tensorbackend.compiler.lowering import applied, constant_parts, fold, multiplied
from tensorbackend.compiler.routines.writer import Writer
from tensorbackend.kernels.form import SHORT_SUM, Combine
from tensorbackend.kernels.scalars import Parts, Scalar
from tensorbackend.ops.creation import Constant, Iota
from tensorbackend.ops.elementwise import Elementwise
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.reductions import Reduce
from tensorbackend.ops.views import Reshape, Update
from tensorbackend.program.op import Op
from tensorbackend.program.spec import Spec

Elements = list[Parts]


def lengths(spec: Spec) -> tuple[int, ...]:
    """The shape of a spec that has no symbols."""
    return tuple([extent for extent in spec.shape if isinstance(extent, int)])


def points(shape: Sequence[int]) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, shape)))


def computed(writer: Writer, op: Op, specs: Sequence[Spec], operands: Sequence[Elements]) -> Elements:
    """`specs` are those of the operands."""
    if isinstance(op, Constant):
        return [constant_parts(writer, op.value)]
    if isinstance(op, Iota):
        assert isinstance(op.length, int)
        return [[writer.integer(number)] for number in range(op.length)]
    if isinstance(op, Reshape):
        return operands[0]
    if isinstance(op, Elementwise):
        return [applied(op, specs, each) for each in zip(*operands, strict=True)]
    # The rest pick from the elements of their operands, and can do so among numbers that stand for them.
    pool = [element for operand in operands for element in operand]
    ends = itertools.accumulate(map(len, operands))
    numbers: list[Any] = [
        np.arange(e - math.prod(s), e).reshape(s) for e, s in zip(ends, map(lengths, specs), strict=True)
    ]
    if isinstance(op, Reduce):
        kept = [axis for axis in range(specs[0].ndim) if axis not in op.axes]
        rows = numbers[0].transpose(*kept, *op.axes).reshape(math.prod(numbers[0].shape[axis] for axis in kept), -1)
        return [_reduced(op.combine, [pool[number] for number in row]) for row in rows]
    if isinstance(op, MatMul):
        left, right = np.broadcast_arrays(numbers[0][..., :, None, :], numbers[1].mT[..., None, :, :])
        pairs = np.stack([left, right], -1).reshape(-1, left.shape[-1], 2)
        return [_reduced("sum", [multiplied(pool[a], pool[b]) for a, b in row]) for row in pairs]
    picked = op.evaluate_in_place(np, *numbers) if isinstance(op, Update) else op.evaluate(np, *numbers)
    return [pool[number] for number in np.ravel(picked)]


def joined(how: Combine | None, old: Parts, new: Parts) -> Parts:
    """What a scatter leaves."""
    if how is None:
        return new
    return [a + b if how == "sum" else fold(how, [a, b]) for a, b in zip(old, new, strict=True)]


def _reduced(how: Combine, elements: Elements) -> Parts:
    def total(scalars: Sequence[Scalar]) -> Scalar:
        if how != "sum" or len(scalars) < SHORT_SUM:
            return fold(how, scalars)
        return reduce(operator.add, map(total, [scalars[: len(scalars) // 2], scalars[len(scalars) // 2 :]]))

    return [total(column) for column in zip(*elements, strict=True)]
