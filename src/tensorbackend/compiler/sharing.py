"""Makes the steps of a plan use as few distinct kernels as they can."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from tensorbackend.compiler.plan import KernelStep, Step
from tensorbackend.kernels.form import Kernel, Let, Loop, Statement, walk

_MOST_VARIANTS = 2


def share_kernels(steps: Sequence[Step]) -> list[Step]:
    """Equal kernels become one object, which engines find without comparing bodies.

    So do kernels that differ only in constants, as those of an unrolled loop do when it uses its counter.
    """
    families: dict[Hashable, list[Kernel]] = {}
    for kernel in dict.fromkeys(step.kernel for step in steps if isinstance(step, KernelStep)):
        outline = _map_constants(kernel.body, lambda let: [let._replace(literal=0)])
        families.setdefault((kernel.rows, kernel.accesses, outline), []).append(kernel)
    shared: dict[Kernel, tuple[Kernel, tuple[int, ...]]] = {}
    for family in families.values():
        shared.update(_generalised(family) if len(family) > _MOST_VARIANTS else {k: (k, ()) for k in family})

    def rewritten(step: KernelStep) -> KernelStep:
        kernel, params = shared[step.kernel]
        return step._replace(kernel=kernel, params=step.params + params)

    return [rewritten(step) if isinstance(step, KernelStep) else step for step in steps]


def _generalised(family: list[Kernel]) -> dict[Kernel, tuple[Kernel, tuple[int, ...]]]:
    """For each member: one kernel that takes the constants in which they differ as parameters, and those."""
    constants = [{s.result: s.literal for s in walk(k.body) if isinstance(s, Let) and s.op == "const"} for k in family]
    varying = [value for value, literal in constants[0].items() if any(c[value] != literal for c in constants)]
    first = family[0]
    params = {value: first.param_count + number for number, value in enumerate(varying)}
    numbers = itertools.count(len(first.dtypes))

    def from_param(let: Let) -> list[Let]:
        if let.result not in params:
            return [let]
        param = Let(next(numbers), "int64", "param", (), params[let.result])
        if not let.dtype.startswith("float"):
            return [param, Let(let.result, let.dtype, "cast", (param.result,))]
        bits = Let(next(numbers), let.dtype.replace("float", "uint"), "cast", (param.result,))
        return [param, bits, Let(let.result, let.dtype, "bitcast", (bits.result,))]

    general = replace(first, param_count=first.param_count + len(params), body=_map_constants(first.body, from_param))
    return {
        kernel: (general, tuple([(literals[value] + 2**63) % 2**64 - 2**63 for value in varying]))
        for kernel, literals in zip(family, constants, strict=True)
    }


def _map_constants(body: tuple[Statement, ...], change: Callable[[Let], list[Let]]) -> tuple[Statement, ...]:
    statements: list[Statement] = []
    for statement in body:
        if isinstance(statement, Loop):
            statements.append(statement._replace(body=_map_constants(statement.body, change)))
        else:
            statements += change(statement) if isinstance(statement, Let) and statement.op == "const" else [statement]
    return tuple(statements)
