"""Which single numbers the host can compute for itself, so that it need not wait for a device to learn them.

They are those that follow from constants, sizes and the inputs that come by value, through loops and branches too.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tensorbackend.compiler.kinds import HostOp, Kind, kind_of
from tensorbackend.ops.checks import AsSize, Check, CheckSizes, Holds, Position
from tensorbackend.ops.control import If, Loop, Savepoint
from tensorbackend.ops.creation import Constant, SizeValue
from tensorbackend.ops.elementwise import Elementwise
from tensorbackend.ops.views import Copy
from tensorbackend.program.op import is_builtin
from tensorbackend.program.program import Node, Program, without_dead_nodes
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.spec import Spec

_SCALAR_OPS = (Constant, SizeValue, Holds, Position, AsSize, Check, CheckSizes, Elementwise, Copy)


def is_scalar(node: Node, specs: Sequence[Spec]) -> bool:
    """Whether the host could do it, if it had the operands."""
    is_known = isinstance(node.op, _SCALAR_OPS) and is_builtin(node.op)
    return is_known and not any(specs[value].ndim for value in node.results)


def host_values(program: Program, given: Collection[int]) -> set[int]:
    """All that the host can have, if it has the inputs at those positions."""
    found = {program._inputs[position] for position in given}
    for node in program.nodes:
        if isinstance(node.op, Loop | If):
            operands = {at for at, value in enumerate(node.operands) if value in found}
            found.update([node.results[at] for at in host_positions(node.op, operands)[1]])
        elif found.issuperset(node.operands) and is_scalar(node, program._specs):
            found.update(node.results)
    return found


def host_positions(op: ControlFlow, operands: Collection[int]) -> tuple[frozenset[int], frozenset[int]]:
    """The inputs and outputs of its bodies that the host has, if it has those operands. It drives them, so it knows
    which arm runs, and how many turns."""

    def outputs_of(body: Program) -> frozenset[int]:
        found = host_values(body, inputs)
        return frozenset([at for at, value in enumerate(body._outputs) if value in found])

    inputs = frozenset(operands)
    if not isinstance(op, Loop):
        return inputs, frozenset.intersection(*map(outputs_of, op.bodies))
    while carries := inputs.intersection(range(op.carries)):
        if not (lost := carries - outputs_of(op.bodies[0])):
            break
        inputs -= lost
    return inputs, carries


def with_host_ops(program: Program, given: Collection[int], outputs: Collection[int]) -> tuple[Program, set[int]]:
    """`program` with a `HostOp` for each number that the host needs and can have, and the values that it then has.

    It needs those outputs, and what loops, branches and library calls take. Kernels still compute their own.
    """
    available, specs = host_values(program, given), list(program._specs)
    needed = available.intersection([program._outputs[position] for position in outputs])
    moved: set[int] = set()
    for at, node in reversed(list(enumerate(program.nodes))):
        can_move = is_scalar(node, specs) and available.issuperset(node.operands)
        if can_move and (_is_call(node, specs) or not needed.isdisjoint(node.results)):
            moved.add(at)
        if at in moved or isinstance(node.op, ControlFlow | Savepoint):
            needed.update(available.intersection(node.operands))

    nodes: list[Node] = []
    twins: dict[int, int] = {}
    # Host ops go back to the last call that they may depend on, so that they come between no two kernels.
    earliest = 0
    for at, node in enumerate(program.nodes):
        op, taking = node.op, node.renamed(twins)
        if at not in moved or not node.results:
            nodes.append(taking if at in moved or isinstance(op, ControlFlow | Savepoint) else node)
        elif op._checks or node.binds:
            nodes.append(taking._replace(op=HostOp.of(op)))
        else:
            if not _is_call(node, specs):
                nodes.append(node)
                twins[node.results[0]], taking = len(specs), taking._replace(results=(len(specs),))
                specs.append(specs[node.results[0]])
            nodes.insert(earliest, taking._replace(op=HostOp.of(op)))
            earliest += 1
        if op._checks or node.binds or isinstance(op, ControlFlow):
            earliest = len(nodes)
    given_out = [twins.get(value, value) if at in outputs else value for at, value in enumerate(program._outputs)]
    results = [value for node in nodes if isinstance(node.op, HostOp | ControlFlow) for value in node.results]
    on_host = {*twins.values(), *available.intersection(results)}
    program = replace(program, nodes=tuple(nodes), _specs=tuple(specs), _outputs=tuple(given_out))
    return without_dead_nodes(program), on_host


def _is_call(node: Node, specs: Sequence[Spec]) -> bool:
    return kind_of(node, specs) is Kind.LIBRARY and not isinstance(node.op, Copy)
