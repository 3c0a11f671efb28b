"""A program as one Python function of library calls, for work that is too small to wait for kernels.

It means what the interpreter means. Where the backend has shortcuts it skips their checks and explicit broadcasts, and
writes results over temporaries that are no longer needed, or into pooled buffers.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorbackend.ops.creation import Constant
from tensorbackend.ops.views import Broadcast, Reshape, Transpose, copy_of, in_c_order
from tensorbackend.program.op import is_builtin
from tensorbackend.program.payload import symbols_in
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.source import Source, as_tuple
from tensorbackend.runtime.backend import Shortcut
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.interpreter import Interpreter, run_node
from tensorbackend.runtime.stages import faster_evaluate


def uncompiled(interpreter: Interpreter, context: Context, on_build: Callable[[], None]) -> Callable[..., Any]:
    """A function of the sizes and then the inputs. Its outputs are new, writable and in C order."""
    return np.errstate(all="ignore")(_Writer(interpreter, context, on_build).function())


class _Writer:
    def __init__(self, interpreter: Interpreter, context: Context, on_build: Callable[[], None]) -> None:
        self.interpreter, self.program, self.specs = interpreter, interpreter.program, interpreter.program._specs
        self.xp, self.source = context._xp, Source()
        self.faster = partial(faster_evaluate, context=context, on_build=on_build)
        self.library = None if context._engine is None else context._backend._shortcuts(context._engine)
        self.shortcuts = list(map(self._shortcut, interpreter.nodes))
        self.names = {value: f"v{value}" for value in self.program._inputs + self.program._constants}
        self.constants: dict[int, Any] = {}
        self.owners: dict[int, int] = {}
        """For each value that is all of a buffer of ours, in C order, the value that the buffer was made for."""
        self.heirs: dict[int, int] = {}
        """For each owner whose buffer is written over, the value that is written."""
        self.narrow = self._needless_broadcasts()
        self.operands = [[self.narrow.get(value, value) for value in node.operands] for node in interpreter.nodes]
        self.last_use, self.last_view = self._lifetimes()

    def function(self) -> Callable[..., Any]:
        parameters, lines = list(self.names.values()), self.source.lines
        if any(node.binds for node in self.interpreter.nodes):
            lines.append("sizes = dict(sizes)")
        for index, node in enumerate(self.interpreter.nodes):
            if node.results and node.results[0] in self.narrow:
                continue
            if not self._fold(node):
                self._write(index, node)
            touched = dict.fromkeys([*self.operands[index], *node.results])
            dead = [self.names[v] for v in touched if self.last_use.get(v, index) == index and v not in self.constants]
            lines += [f"del {', '.join(dead)}"] if dead else []
        if self.library is not None:
            lines.append(f"{self.source.name(self.library)}.end_call()")
        outputs = as_tuple(map(self._output, self.program._outputs, self.interpreter.borrowed))
        is_brief: dict[int, bool] = {}
        for value in reversed([value for value, owner in self.owners.items() if value == owner]):
            outlives = self.last_view.get(value) == len(self.interpreter.nodes)
            is_brief[value] = is_brief[self.heirs[value]] if value in self.heirs else not outlives
        self.source.scope.update({f"is_brief{value}": answer for value, answer in is_brief.items()})
        return self.source.function(["sizes", *parameters], outputs)

    def _shortcut(self, node: Node) -> Shortcut | None:
        if self.library is None or not is_builtin(node.op):
            return None
        return self.library.find(node.op, [self.specs[value].dtype for value in node.operands])

    def _needless_broadcasts(self) -> dict[int, int]:
        """The operand of each broadcast whose users all broadcast for themselves."""
        nodes, wanted = self.interpreter.nodes, set(self.program._outputs)
        for node, shortcut in zip(nodes, self.shortcuts, strict=True):
            wanted.update(() if shortcut and shortcut.is_elementwise else node.operands)
        return {n.results[0]: n.operands[0] for n in nodes if type(n.op) is Broadcast and n.results[0] not in wanted}

    def _lifetimes(self) -> tuple[dict[int, int], dict[int, int]]:
        """The last node that uses each value, and the last that may use its memory through any view."""
        nodes = self.interpreter.nodes
        last_use = dict.fromkeys(self.program._outputs, len(nodes))
        last_view = dict(last_use)
        for index in reversed(range(len(nodes))):
            node, shortcut = nodes[index], self.shortcuts[index]
            if node.results and node.results[0] in self.narrow:
                continue
            end = index
            if not is_builtin(node.op) or node.op.effects:
                end = len(nodes)  # It may keep what it is given.
            elif shortcut is None or node.op.aliases:
                end = max([index, *(last_view.get(value, index) for value in node.results)])
            for value in self.operands[index]:
                last_use.setdefault(value, index)
                last_view[value] = max(last_view.get(value, 0), end)
        return last_use, last_view

    def _fold(self, node: Node) -> bool:
        """Evaluate a number, or a view of one, once for all calls."""
        if type(node.op) not in (Constant, Reshape, Transpose) or any(v not in self.constants for v in node.operands):
            return False
        if symbols_in(node.op):
            return False
        (value,) = node.results
        self.constants[value] = node.op.evaluate(self.xp, *[self.constants[operand] for operand in node.operands])
        self.names[value] = self.source.name(self.constants[value])
        return True

    def _write(self, index: int, node: Node) -> None:
        source, shortcut = self.source, self.shortcuts[index]
        arguments = [self.names[value] for value in self.operands[index]]
        self.names.update({value: f"v{value}" for value in node.results})
        if shortcut is None:
            results = as_tuple(self.names[value] for value in node.results)
            source.lines.append(
                f"{results} = {source.name(self._step(index, node))}({', '.join(['sizes', *arguments])})"
            )
            return
        (value,) = node.results
        arguments += map(source.name, shortcut.arguments)
        if shortcut.takes == "shape":
            arguments.append(source.sizes(self.specs[value].shape))
            self.owners.update({value: self.owners[node.operands[0]]} if node.operands[0] in self.owners else {})
        elif shortcut.takes == "out":
            arguments.append(f"out={self._room(index, value, shortcut)}")
            self.owners[value] = value
        source.lines.append(f"{self.names[value]} = {source.name(shortcut.function)}({', '.join(arguments)})")

    def _room(self, index: int, value: int, shortcut: Shortcut) -> str:
        """An array for a result: an operand that dies here if there is one, which is still in the cache."""
        spec, source = self.specs[value], self.source
        for operand in self.operands[index] if shortcut.is_elementwise else ():
            if operand in self.owners and self.last_view[self.owners[operand]] == index and self.specs[operand] == spec:
                self.heirs[self.owners[operand]] = value
                return self.names[operand]
        arguments = as_tuple([source.sizes(spec.shape), source.name(spec.dtype), f"is_brief{value}"])
        return f"{source.name(self.library)}.allocate{arguments}"

    def _step(self, index: int, node: Node) -> Callable[..., list[Any]]:
        """Does a node as the interpreter would."""
        resolve, check = self.interpreter.resolvers[index], self.interpreter.checks[index]
        specs, xp, faster = self.specs, self.xp, self.faster

        def step(sizes: dict[Symbol, int], *operands: Any) -> list[Any]:
            op = resolve(sizes)
            results = run_node(node, specs, xp, operands, sizes, faster(op) or partial(op.evaluate, xp))
            if check is not None:
                check(sizes)
            return results

        return step

    def _output(self, value: int, is_borrowed: bool) -> str:
        is_shared = is_borrowed or value in self.constants
        if value in self.owners and not is_shared:
            return self.names[value]
        finish = self.source.name(copy_of if is_shared else in_c_order)
        return f"{finish}({self.source.name(self.xp)}, {self.names[value]})"
