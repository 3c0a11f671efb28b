"""Keep a costly value that two loops in a row compute, such as the exponential in softmax, instead of repeating it.

The first loop leaves it where the second will put its result, so it needs no memory of its own.
"""

from __future__ import annotations

import dataclasses

from tensorbackend.kernels.form import Kernel, Let, Load, Loop, Statement, Store
from tensorbackend_numpy.codegen.arithmetic import is_call
from tensorbackend_numpy.codegen.nests import inputs_of, results_of


def stash(kernel: Kernel) -> Kernel:
    """An equivalent kernel for the same launches. It reads what it has stored, so its loops must stay loops."""
    places = [index for index, statement in enumerate(kernel.body) if isinstance(statement, Loop)]
    if len(places) < 2:
        return kernel
    first, second = (kernel.body[index] for index in places[-2:])
    assert isinstance(first, Loop) and isinstance(second, Loop)
    rewritten = _stashed(kernel, first, second) if first.axes == second.axes else None
    if rewritten is None:
        return kernel
    body = list(kernel.body)
    body[places[-2]], body[places[-1]] = rewritten
    return dataclasses.replace(kernel, body=tuple(body))


def _stashed(kernel: Kernel, first: Loop, second: Loop) -> tuple[Loop, Loop] | None:
    stores = [statement for statement in second.body if isinstance(statement, Store)]
    if len(stores) != 1 or stores[0].mask is not None or len(stores[0].values) != 1:
        return None
    target = stores[0].access
    axes = set(kernel.accesses[target].axes)
    twins = _twins(first, second)
    # The latest value saves the most.
    for index, statement in reversed(list(enumerate(second.body))):
        if not (isinstance(statement, Let) and statement.result in twins):
            continue
        if statement.dtype != kernel.accesses[target].dtype or kernel.varies[statement.result] != axes:
            continue
        body = _needed([*second.body[:index], Load((statement.result,), target), *second.body[index + 1 :]], second)
        # Any other operand of the result's shape may be the very memory that now holds the kept value.
        operands = [kernel.accesses[s.access] for s in body if isinstance(s, Load) and s.access != target]
        saves_calls = sum(map(is_call, body)) < sum(map(is_call, second.body))
        if saves_calls and not any(axes <= set(operand.axes) for operand in operands):
            keeping = first._replace(body=(*first.body, Store(target, (twins[statement.result],))))
            return keeping, second._replace(body=body)
    return None


def _twins(first: Loop, second: Loop) -> dict[int, int]:
    """For each value of `second` that `first` computes too, its number there."""
    numbers: dict[object, int] = {}
    twins: dict[int, int] = {}
    for loop in (first, second):
        for statement in loop.body:
            if isinstance(statement, Loop):
                return {}
            if isinstance(statement, Store):
                continue
            inputs = tuple(twins.get(value, value) for value in inputs_of(statement))
            what = (
                (statement.dtype, statement.op, statement.literal) if isinstance(statement, Let) else statement.access
            )
            for part, result in enumerate(results_of(statement)):
                if loop is first:
                    numbers[what, inputs, part] = result
                elif (what, inputs, part) in numbers:
                    twins[result] = numbers[what, inputs, part]
    return twins


def _needed(statements: list[Statement], loop: Loop) -> tuple[Statement, ...]:
    used = {reduction.value for reduction in loop.reductions}
    kept: list[Statement] = []
    for statement in reversed(statements):
        assert not isinstance(statement, Loop)
        if isinstance(statement, Store) or not used.isdisjoint(results_of(statement)):
            kept.append(statement)
            used.update(inputs_of(statement))
    return tuple(reversed(kept))
