"""What the passes that rewrite a program have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tensorbackend.program.op import Op
from tensorbackend.program.program import Node, Program
from tensorbackend.program.spec import Spec


class Editor:
    """Collects the nodes that are to replace those of a program. Its values keep their numbers."""

    def __init__(self, program: Program) -> None:
        self.program, self.specs = program, list(program._specs)
        self.nodes: list[Node] = []

    def value(self, spec: Spec) -> int:
        self.specs.append(spec)
        return len(self.specs) - 1

    def add(self, op: Op, operands: Sequence[int], spec: Spec) -> int:
        """Append a node with one result."""
        self.nodes.append(Node(op, tuple(operands), (result := self.value(spec),)))
        return result

    def finished(self, outputs: Iterable[int] | None = None) -> Program:
        """By default, the outputs stay."""
        outputs = self.program._outputs if outputs is None else outputs
        return replace(self.program, nodes=tuple(self.nodes), _specs=tuple(self.specs), _outputs=tuple(outputs))
