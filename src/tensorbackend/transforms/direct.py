"""The reverse pass of a first derivative outside `jit`, run on data rather than recorded.

Each op's `vjp` is traced once for its operands' specs, and kept as a plain function. Those multiply as NumPy does, so
a NaN comes out wherever zero meets an infinity. Only then is the care that `Reverse` takes needed, and it takes over.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.errors import TensorBackendError
from tensorbackend.ops.creation import Constant
from tensorbackend.ops.elementwise import UFUNCS, ChainMultiply
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.views import Broadcast, Reshape, Slice, Update, copy_of, python_slices
from tensorbackend.program.program import Node, Program, ancestors
from tensorbackend.program.source import Source, as_tuple
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.interpreter import as_arrays, meaning
from tensorbackend.runtime.namespace import Namespace
from tensorbackend.tracing.inferred import Inferred, inferred
from tensorbackend.tracing.once import SingleUseTrace
from tensorbackend.tracing.trace import Prunable, Trace, Value, made_current
from tensorbackend.transforms.rules import apply_rule
from tensorbackend.transforms.sweeps import Entry, Values
from tensorbackend.transforms.tape import Look, OpEntry, Stop

_PLAIN = frozenset({OpEntry, Stop, Look})
"""Any other entry may run users' code, which must not happen twice."""


class _Rule(NamedTuple):
    function: Callable[..., tuple[Any, ...]]
    """From a list for the checks that are put off, the cotangents and the values that it reads, to the terms."""
    reads: list[int]
    """Positions among the node's operands and then its results."""
    gives: list[bool]
    """For each operand, whether it gets a term."""


_Step = tuple[OpEntry, _Rule | None, list[int]]
"""An entry, its rule unless it takes or changes a part, and the values that are read."""


class _Declined(Exception):
    pass


def pull_directly(
    trace: Trace,
    entries: Sequence[Entry],
    values: Values,
    active: set[int],
    seeds: Sequence[tuple[int, Value | None]],
    inputs: Sequence[int],
    *,
    is_last: bool,
) -> list[Value] | None:
    """The cotangents of `inputs`, given those of some outputs, with None for 1. None if that takes a `Reverse`.

    If this `is_last` of the tape's passes, `values` loses what no rule reads. `replay` can put that back.
    """
    if type(trace) is not SingleUseTrace or trace.tape is not None or trace.sides is not None:
        return None
    if not _PLAIN.issuperset(map(type, entries)) or any(values[number].trace is not trace for number in inputs):
        return None
    context = trace.context
    sums, xp = _Sums(context._xp), context._xp
    try:
        with np.errstate(all="ignore"), context._backend.on_device(context._device):
            seeded = [number for number, _ in seeds]
            steps, read = _plan(entries, values, active, active.intersection(seeded), xp)
            if is_last:
                _drop(values, values.keys() - read.union(inputs, seeded), entries)
            for number, seed in seeds:
                if number in active:
                    sums.add(
                        number, _one(xp, values[number].spec) if seed is None else trace.data_of(trace.adopt(seed))
                    )
            data = dict(zip(read, trace.compute(list(map(values.__getitem__, read))), strict=True))
            checks = sums.run(steps, data, active)
            totals = [sums.own(number, values[number].spec) for number in inputs]
            if not all(xp.all(xp.isfinite(total)) for total in totals):
                return None
            for check, operands in checks:
                check(*operands)
    except (_Declined, TensorBackendError):
        return None  # If it is an error, it comes again with the user's line.
    return list(map(trace.given, totals))


def _plan(
    entries: Sequence[Any], values: Values, active: set[int], reached: set[int], xp: Namespace
) -> tuple[list[_Step], set[int]]:
    """The steps that take cotangents back from the `reached` values, and all that those read. Nothing is computed."""
    steps: list[_Step] = []
    read: set[int] = set()
    place: Any = xp._backend, xp.device
    for entry in reversed(entries):
        if type(entry) is not OpEntry or reached.isdisjoint((node := entry.node).results):
            continue
        source = values[node.results[0]].source
        known = (source and source.inferred) or inferred(node.op, [values[x].spec for x in node.operands])
        if known is None:
            raise _Declined
        if (kind := type(node.op)) is Slice or kind is Gather or kind is Update:
            rule, reads = None, list(node.operands[1:]) if kind is Gather else []
            reached.update(active.intersection(node.operands))
        else:
            key = *place, *map(reached.__contains__, node.results), *map(active.__contains__, node.operands)
            if (rule := known.rules.get(key)) is None:
                rule = known.rules[key] = _rule(known, xp, key[2:])
            reads = list(map((node.operands + node.results).__getitem__, rule.reads))
            reached.update(compress(node.operands, rule.gives))
        steps.append((entry, rule, reads))
        read.update(reads)
    return steps, read


def _drop(values: Values, unread: set[int], entries: Sequence[Any]) -> None:
    """A value holds its data once that is computed, so a linear loop would keep every one of its states."""
    for entry in entries:
        if type(entry) is OpEntry and len(results := entry.node.results) == 1 and results[0] in unread:
            source = values[results[0]].source
            if source is not None and source.inferred is not None and source.operands:
                del values[results[0]]


def _one(xp: Namespace, spec: Spec) -> Any:
    return xp.from_host(np.array(1, spec.dtype))


class _Sums:
    """What has reached each value so far."""

    def __init__(self, xp: Namespace) -> None:
        self._xp = xp
        self._sums: dict[int, Any] = {}
        self._owned: set[int] = set()
        """The values whose sums are in memory of their own, so that a part can be changed at the cost of that part."""

    def add(self, number: int, term: Any) -> None:
        if number in self._owned:
            self._sums[number] += term
        elif number in self._sums:
            total = self._sums[number] + term
            self._sums[number] = total if total.ndim else self._xp.asarray(total)
        else:
            self._sums[number] = term

    def own(self, number: int, spec: Spec) -> Any:
        if number not in self._owned:
            xp = self._xp
            if number in self._sums:
                self._sums[number] = copy_of(xp, self._sums[number])
            else:
                self._sums[number] = xp.zeros(spec.shape, dtype=xp.native_dtype(spec.dtype), device=xp.device)
            self._owned.add(number)
        return self._sums[number]

    def run(self, steps: Sequence[_Step], data: dict[int, Any], active: set[int]) -> list[Any]:
        """Gives the checks that the rules ask for, each with its operands."""
        sums = self._sums
        checks: list[Any] = []
        for entry, rule, reads in steps:
            node, arrays = entry.node, map(data.__getitem__, reads)
            if rule is None:
                self._pull_part(node, entry.specs, arrays, active)
                continue
            cotangents = map(sums.pop, node.results, repeat(None))
            for number, term in zip(node.operands, rule.function(checks, *cotangents, *arrays)):  # noqa: B905
                if term is not None and number in sums:
                    self.add(number, term)
                elif term is not None:
                    sums[number] = term
        return checks

    def _pull_part(self, node: Node, specs: Sequence[Spec], indices: Iterable[Any], active: set[int]) -> None:
        """Their ops' own rules would cost the whole array."""
        op: Any = node.op
        (base, *rest), (result,) = node.operands, node.results
        if type(op) is Update:
            whole, index = self.own(result, specs[result]), python_slices(op.starts, op.steps, specs[rest[0]].shape)
            if rest[0] in active:
                self.add(rest[0], copy_of(self._xp, whole[index]))
            whole[index] = 0
            if base in active:
                is_first = base not in self._sums
                self.add(base, whole)
                self._owned.update([base] * is_first)
        elif type(op) is Slice:
            self.own(base, specs[base])[python_slices(op.starts, op.steps, op.shape)] += self._sums[result]
        else:
            whole = self.own(base, specs[base])
            self._sums[base] = Scatter("sum").evaluate_in_place(self._xp, whole, self._sums[result], *indices)
        del self._sums[result]


def _rule(known: Inferred, xp: Namespace, flags: Sequence[bool]) -> _Rule:
    """`flags` say which results are given a cotangent, and then for which operands one is wanted."""
    trace, given, wanted = Trace(), flags[: len(known.results)], flags[len(known.results) :]
    with made_current(trace), trace.pruning(Prunable.CHECKS_WITH_RESULTS):
        cotangents, operands, results = (
            list(map(trace.input, specs)) for specs in (known.results, known.operands, known.results)
        )
        present = [x if is_given else None for x, is_given in zip(cotangents, given, strict=True)]
        terms = apply_rule(Node(known.op, (), ()), present, results, operands, wanted, has_zeros=False)
        numbers = [None if term is None else trace.adopt(term).number for term in terms]
    program = trace.recorder.freeze([number for number in numbers if number is not None])
    if program.guards or any(node.binds or node.op.effects for node in program.nodes):
        raise _Declined
    source, names, used = _statements(program, xp)
    reads = [at for at, x in enumerate(operands + results) if x.number in used]
    parameters = [
        "checks",
        *[names[x.number] for x in cotangents],
        *[names[(operands + results)[at].number] for at in reads],
    ]
    function = source.function(parameters, as_tuple("None" if x is None else names[x] for x in numbers))
    return _Rule(function, reads, [x is not None for x in numbers])


def _statements(program: Program, xp: Namespace) -> tuple[Source, dict[int, str], set[int]]:
    """The lines that compute the outputs, the name of each value in them, and the values that they use."""
    source, used = Source(), set(program._outputs)
    fixed = {number: xp.from_host(array) for number, array in program.bindings.items()}
    names = {number: f"v{number}" for number in range(len(program._specs))}
    for node in ancestors(program):
        used.update(node.operands)
        op = UFUNCS["multiply"] if type(node.op) is ChainMultiply else node.op
        known = inferred(op, [program._specs[x] for x in node.operands])
        function = meaning(op, xp) if known is None else known.on(xp)
        if isinstance(node.op, Constant | Reshape | Broadcast) and all(x in fixed for x in node.operands):
            (fixed[node.results[0]],) = as_arrays(xp, function(*[fixed[x] for x in node.operands]))
            continue
        operands = as_tuple(source.name(fixed[x]) if x in fixed else names[x] for x in node.operands)
        if not node.results:
            source.lines.append(f"checks.append(({source.name(function)}, {operands}))")
        elif known and not known.several and known.results[0].shape:
            source.lines.append(f"{names[node.results[0]]} = {source.name(function)}{operands}")
        else:
            call = f"{source.name(as_arrays)}({source.name(xp)}, {source.name(function)}{operands})"
            source.lines.append(f"{as_tuple(names[x] for x in node.results)} = {call}")
    return source, names | {number: source.name(array) for number, array in fixed.items()}, used
