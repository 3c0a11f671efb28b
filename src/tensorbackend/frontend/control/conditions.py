"""Truth values that may be known while tracing, or only to the program."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from tensorbackend.ops.checks import Holds
from tensorbackend.ops.elementwise import UFUNCS, Where
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.sizes import Relation
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import constant
from tensorbackend.tracing.regions import constant_of, select
from tensorbackend.tracing.trace import Value, current

Condition = bool | Array
"""An array is a Python bool that is traced."""


def condition_of(value: Value) -> Condition:
    known = constant_of(value)
    return wrap(value, Kind.NUMBER) if known is None else bool(known)


def value_of(condition: Condition) -> Value:
    return condition._value if type(condition) is Array else constant(np.array(condition, BOOL))


def negated(condition: Condition) -> Condition:
    if type(condition) is not Array:
        return not condition
    source = condition._value.source
    if source is not None and type(op := source.node.op) is Holds:
        opposite = op.relation.negated()
        return condition_of(apply(Holds(opposite.left, opposite.operator, opposite.right)))  # type: ignore[arg-type]
    return condition_of(apply(UFUNCS["logical_not"], condition._value))


def both(first: Condition, second: Condition) -> Condition:
    if type(first) is not Array or type(second) is not Array:
        known, other = (second, first) if type(first) is Array else (first, second)
        return other if known else False
    return condition_of(chosen([(first, second._value), (True, value_of(False))]))


def any_of(conditions: Iterable[Condition]) -> Condition:
    conditions = [condition for condition in conditions if condition is not False]
    if not conditions or any(condition is True for condition in conditions):
        return bool(conditions)
    return condition_of(
        chosen([*[(each, value_of(True)) for each in conditions[:-1]], (True, value_of(conditions[-1]))])
    )


def chosen(cases: list[tuple[Condition, Value]]) -> Value:
    """The first 0-d value whose condition holds, or else the last."""
    trace, value = current(), cases[-1][1]
    for condition, other in reversed(cases[:-1]):
        if condition is not False:
            value = other if condition is True else select(trace, value_of(condition), other, value)
    return value


def facts_of(value: Value, truth: bool) -> Iterator[Relation]:
    """What is known of sizes where a bool is `truth`."""
    if (source := value.source) is None:
        return
    op, operands = source.node.op, source.operands
    if type(op) is Holds:
        yield op.relation if truth else op.relation.negated()
    elif op == UFUNCS["logical_not"] and operands:
        yield from facts_of(operands[0], not truth)
    elif type(op) is Where and operands:
        # As from `and` and `or`: one way gives the other answer, so it went this way.
        for way, taken, other in (True, operands[1], operands[2]), (False, operands[2], operands[1]):
            if constant_of(other) is not None and bool(constant_of(other)) != truth:
                yield from facts_of(operands[0], way)
                yield from facts_of(taken, truth)
