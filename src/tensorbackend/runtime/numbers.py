"""Single numbers that the host computes for itself while an engine has the arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from tensorbackend.ops.checks import CheckSizes, Holds
from tensorbackend.ops.creation import Constant, SizeValue
from tensorbackend.ops.elementwise import Cast
from tensorbackend.ops.elementwise.base import Ufunc
from tensorbackend.program.op import name_of
from tensorbackend.program.payload import size_resolver
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.source import Source, as_tuple
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.engine import QueueingEngine
from tensorbackend.runtime.namespace import Namespace
from tensorbackend.runtime.registry import find_backend

Evaluator = Callable[[Sequence[Any], Sequence[Any], dict[Symbol, int]], Any]


@cache
def host_namespace() -> Namespace:
    backend = find_backend("numpy")
    return Namespace(backend, backend.device(None))


def is_number(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) and not x.ndim


def as_number(context: Context, x: Any) -> np.ndarray:
    return np.asarray(x) if is_number(x) else context._backend.to_host(x)


def as_array(context: Context, x: Any) -> Any:
    """The backend's array for a number. It goes as a kernel's argument, since a graph could not capture a copy."""
    if not is_number(x):
        return x
    if not isinstance(engine := context._engine, QueueingEngine):
        return context._xp.from_host(np.array(x))
    array = engine.allocate((), x.dtype)
    engine.write(array, np.asarray(x))
    return array


def evaluator(
    nodes: Sequence[Node], specs: Sequence[Spec], inputs: Mapping[int, str], results: Sequence[Sequence[int | Symbol]]
) -> Evaluator:
    """A function of `numbers`, `values` and `sizes` that does `nodes`, and gives a tuple for each of `results`.

    `inputs` has an expression for each value that it starts from. It adds to `sizes` those that the nodes give.
    """
    source, names = Source(), dict(inputs)
    xp, as_0d = source.name(host_namespace()), source.name(np.asarray)
    for node in nodes:
        op, operands = node.op, [names[value] for value in node.operands]
        if isinstance(op, Constant):
            names[node.results[0]] = source.name(op.value)
            continue
        arrays = "".join([f", {as_0d}({name})" for name in operands])
        text = f"{source.name(size_resolver(op))}(sizes).evaluate({xp}{arrays})"
        # What nearly every turn has is spelled out.
        if isinstance(op, SizeValue):
            text = f"{source.name(np.int64)}({source.size(op.size)})"
        elif isinstance(op, Holds | CheckSizes):
            test = f"{source.size(op.left)} {op.operator} {source.size(op.right)}"
            text = f"{source.name(np.bool_)}({test})" if node.results else f"{test} or {text}"
        elif isinstance(op, Cast) and specs[node.operands[0]].dtype.kind != "c":
            text = f"{operands[0]}.astype({source.name(op.dtype)})"
        elif type(op).evaluate is Ufunc.evaluate:
            text = f"{source.name(getattr(np, name_of(op)))}{as_tuple(operands)}"
        names.update({value: f"v{value}" for value in node.results})
        source.lines.append("".join([f"v{value} = " for value in node.results]) + text)
        source.lines += [f"sizes[{source.name(symbol)}] = int(v{node.results[0]})" for symbol, _, _ in node.binds]
    groups = [[source.size(x.size) if isinstance(x, Symbol) else names[x] for x in group] for group in results]
    return source.function(["numbers", "values", "sizes"], as_tuple(map(as_tuple, groups)))
