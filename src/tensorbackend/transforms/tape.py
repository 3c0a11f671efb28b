"""The tape: what a trace records while a derivative is being taken, with the rule for each part.

It lives beside the program and is dropped with the trace. So marks, custom rules and checkpoints leave no op of their
own behind, and no Python function ends up in a payload.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from tensorbackend.errors import UnsupportedError
from tensorbackend.ops.checks import CheckSizes
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.random import Draw
from tensorbackend.ops.views import Copy, Reshape, Slice, Transpose, Update
from tensorbackend.program.op import Op, is_builtin, name_of
from tensorbackend.program.program import Node
from tensorbackend.program.sites import Site, user_site
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.regions import LocalGuards, Traced
from tensorbackend.tracing.sides import inside
from tensorbackend.tracing.trace import Prunable, Trace, Value, refuse
from tensorbackend.tracing.views import reshaped
from tensorbackend.transforms.cotangents import Cotangent, zeros
from tensorbackend.transforms.indeterminate import check_power, check_product, check_root, pull_masks, push_masks
from tensorbackend.transforms.roots import add_curvature, has_curvature, limit
from tensorbackend.transforms.rules import apply_rule
from tensorbackend.transforms.singularities import MOVING
from tensorbackend.transforms.survey import Survey
from tensorbackend.transforms.sweeps import Entry, Forward, Inert, Reverse, Values, demanded, reached, replay


class Tape:
    recorders: ClassVar[dict[type[Op], Callable[..., Sequence[Value]]]] = {}
    """For loops and for branches, what records one together with its rules. Those rules use tapes themselves."""

    def __init__(self, depth: int, *, is_body: bool = False) -> None:
        self.is_body = is_body
        """It is that of a loop's body or of a branch, so what it holds will be recorded again."""
        self.depth = depth
        """How many derivatives are being taken, one of another."""
        self.entries: list[Entry] = []
        self.values: Values = {}
        self.rolled_outputs: list[Value] = []
        """The outputs of functions whose derivatives it holds, and in which a rolled loop may hide a root's limit."""

    def note(self, node: Node, specs: Sequence[Spec], operands: Sequence[Value], results: Sequence[Value]) -> None:
        self.entries.append(OpEntry(node, specs))
        values = self.values
        for value in (*operands, *results):
            if value.number not in values:
                values[value.number] = value

    def note_look(self, value: Value) -> None:
        self.entries.append(Look(value.number, user_site(), value.trace.root.callee if value.trace else None))

    def for_body(self) -> Tape:
        return Tape(self.depth, is_body=True)

    @inside()
    def record_control_flow(
        self, trace: Trace, op: Op, operands: Sequence[Value], bodies: Sequence[Traced]
    ) -> Sequence[Value]:
        return self.recorders[type(op)](trace, op, operands, bodies)

    def append(self, entry: Entry, values: Sequence[Value]) -> None:
        self.entries.append(entry)
        for value in values:
            self.values.setdefault(value.number, value)


def tape_of(trace: Trace) -> Tape | None:
    assert trace.tape is None or isinstance(trace.tape, Tape)
    return trace.tape


@contextmanager
def taping(trace: Trace) -> Iterator[Tape]:
    """A new tape. Whatever it holds at the end is added to the one that it interrupted."""
    outer = tape_of(trace)
    tape = trace.tape = Tape(1 if outer is None else outer.depth + 1)
    try:
        yield tape
    finally:
        trace.tape = outer
        if outer is not None:
            outer.entries += tape.entries
            outer.values.update(tape.values)
            outer.rolled_outputs += tape.rolled_outputs


def mark(trace: Trace, value: Value) -> Value:
    """`value` under a number that nothing else has, to differentiate with respect to."""
    marked = trace.record(Copy(), [value], merge=False)
    marked.varies = marked.has_derivative = True
    return marked


def detach(trace: Trace, value: Value) -> Value:
    """`value`, with no derivative."""
    detached = trace.record(Copy(), [value], merge=False)
    change_last(trace, Stop)
    detached.varies &= not trace.is_single_use
    detached.has_derivative = False
    return detached


def change_last(trace: Trace, kind: type[OpEntry], **fields: object) -> None:
    """Give the node that was just recorded, unmerged, a rule other than its op's."""
    if (tape := tape_of(trace)) is not None:
        entry = tape.entries[-1]
        assert isinstance(entry, OpEntry)
        tape.entries[-1] = kind(entry.node, entry.specs, **fields)


class Transposed(Entry):
    """An entry whose forward rule is the transpose of its reverse one."""

    @property
    def unproven(self) -> str | None:
        """The name of the reverse rule, if it is a user's and so may not be linear."""
        return None

    def push(self, sweep: Forward) -> None:
        trace = sweep.trace
        moving = [number for number in dict.fromkeys(self.operands) if number in sweep.tangents]
        wanted = [number for number in self.results if number in sweep.needed]
        # The reverse rule is recorded for made-up cotangents, only to be differentiated. It is never run.
        with taping(trace) as tape, trace.pruning(Prunable.ALL):
            seeds = [mark(trace, zeros(sweep.values[number].spec)) for number in wanted]
            back = Reverse(trace, sweep.values, set(moving))
            for number, seed in zip(wanted, seeds, strict=True):
                back.sum_for(number).add(seed)
            self.pull(back)
            pulled = [None if value is None else trace.adopt(value) for value in back.take(moving)[0]]
        numbers = [seed.number for seed in seeds]
        transpose = Reverse(trace, tape.values, reached(tape.entries, numbers))
        with taping(trace) as second:
            for number, value in zip(moving, pulled, strict=True):
                if value is not None:
                    transpose.add(value.number, sweep.tangents[number])
            transpose.run(tape.entries[_position_after(tape, numbers[-1]) :])
            tangents = {number: x for number, x in zip(wanted, transpose.take(numbers)[0], strict=True) if x}
        if self.unproven and _depends(tape.entries + second.entries, numbers, list(tangents.values()), trace):
            raise UnsupportedError(f"forward mode needs {self.unproven} to be linear in the cotangent, and it is not")
        sweep.tangents.update(tangents)
        sweep.survey[self.results[0]].is_elementwise = back.survey[self.results[0]].is_elementwise
        push_masks(sweep, self)


def _position_after(tape: Tape, number: int) -> int:
    return next(position + 1 for position, entry in enumerate(tape.entries) if number in entry.results)


def _depends(entries: Sequence[Entry], sources: Sequence[int], values: Sequence[Value], trace: Trace) -> bool:
    """Whether any of `values` is computed from any of `sources`, with a derivative or without."""
    touched = set(sources)
    for entry in entries:
        entry.spread(touched)
    return any(value.trace is trace and value.number in touched for value in values)


@dataclass(eq=False)
class OpEntry(Transposed):
    """One node, with its op's rule."""

    node: Node
    specs: Sequence[Spec]
    """Those of the program that the node is in."""
    is_node = True

    @property
    def operands(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.node.operands

    @property
    def results(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.node.results

    @property
    def kept(self) -> tuple[int, ...]:
        return self.results if self.node.binds or self.node.op.effects else ()

    @property
    def view(self) -> Node | None:
        return self.node if isinstance(self.node.op, Reshape | Transpose) else None

    def ops(self) -> Iterator[Op]:
        yield self.node.op

    @property
    def unproven(self) -> str | None:
        return None if is_builtin(self.node.op) else f"the vjp of {name_of(self.node.op)}"

    def activate(self, active: set[int]) -> None:
        if not active.isdisjoint(self.node.operands):
            for number in self.node.results:
                if self.specs[number].dtype.kind in "fc":
                    active.add(number)

    def outline(self, survey: Survey) -> None:
        survey.add(self.node.op, self.operands, self.results, self.specs)

    def again(self, trace: Trace, values: Values) -> None:
        op = self.node.op
        if isinstance(op, CheckSizes) and isinstance(trace.guards, LocalGuards):
            trace.guards.know(op.relation)
        if not self.results or self.results[0] in values:
            return
        if isinstance(op, Draw) or (op.effects and not is_builtin(op)):
            raise UnsupportedError(
                f"the derivative of a loop or a branch runs its body again, and {name_of(op)} has effects. "
                f"Move it out of the body.\n  at {self.node.site}"
            )
        results = trace.repeat(self.node, self.specs, [values[number] for number in self.operands])
        values.update(zip(self.results, results, strict=True))
        if (tape := tape_of(trace)) is not None:
            tape.entries[-1] = replace(self, node=trace.recorder.nodes[-1], specs=trace.recorder.specs)

    def push(self, sweep: Forward) -> None:
        op = self.node.op
        if not (isinstance(op, MOVING) or (isinstance(op, Scatter) and op.combine in (None, "sum"))):
            return super().push(sweep)
        # These are linear. Transposed twice, an edit would cost its whole array.
        operands = [
            reshaped(sweep.total(number), x.spec.shape) if x.spec.dtype.kind in "fc" else x
            for number in self.operands
            for x in [sweep.values[number]]
        ]
        (sweep.tangents[self.results[0]],) = sweep.trace.repeat(self.node, self.specs, operands)
        push_masks(sweep, self)

    def pull(self, sweep: Reverse) -> None:
        op, operands = self.node.op, [sweep.values[number] for number in self.operands]
        cotangents, has_zeros = sweep.take(self.results)
        wanted = [number in sweep.active for number in self.operands]
        if not any(wanted):
            return
        if cotangents[0] is not None and sweep.survey[self.results[0]].keeps_cotangent:
            sweep.kept[self.results[0]] = self, cotangents[0]
        if isinstance(op, Slice) and cotangents[0] is not None:
            sweep.add_part(self.operands[0], partial(Cotangent.add_slice, window=op, term=cotangents[0]))
        elif isinstance(op, Gather) and cotangents[0] is not None:
            sweep.add_part(self.operands[0], partial(Cotangent.add_at, indices=operands[1:], term=cotangents[0]))
        elif isinstance(op, Update) and cotangents[0] is not None:
            window = Slice(op.starts, op.steps, operands[1].spec.shape)
            sweep.add(self.operands[1], sweep.trace.record(window, [cotangents[0]]), has_zeros=True)
            if wanted[0]:
                sweep.sum_for(self.operands[0], has_zeros=True).add_around(window, cotangents[0])
        else:
            results, start = [sweep.values[number] for number in self.results], len(sweep.trace.recorder.nodes)
            terms = apply_rule(self.node, cotangents, results, operands, wanted, has_zeros=has_zeros)
            if self.unproven:
                sweep.note_rule(self, start, cotangents, terms)
            for number, term in zip(self.operands, terms, strict=True):
                sweep.add(number, term, has_zeros=has_zeros or self.leaves_zeros)
        live = pull_masks(sweep, self, cotangents)
        if cotangents[0] is not None:
            self._check(sweep, sweep.values[self.results[0]], wrap(cotangents[0]), live)

    def _check(self, sweep: Reverse, result: Value, cotangent: Array, live: Array | None) -> None:
        if (link := sweep.survey[self.results[0]].maker) is None:
            return
        if (outer := tape_of(sweep.trace)) is not None and has_curvature(link, result):
            add_curvature(sweep, link, cotangent, live, outer.entries, outer.values, partial(detach, sweep.trace))
        else:
            check_root(sweep, link, cotangent, live, None if live is None else limit(sweep, link, _bend))
        check_power(sweep, link, cotangent)
        check_product(sweep, link, cotangent)


def _bend(sweep: Reverse, root: int, later: list[int]) -> tuple[Value, Values]:
    """Along the zeros of `root`, the slope that the entries which make `later` give its cotangent; and their slopes."""
    trace, moving, entries = sweep.trace, {root, *later}, [sweep.kept[number][0] for number in later]
    values = {number: sweep.values[number] for entry in entries for number in entry.operands if number not in moving}
    with trace.pruning(Prunable.ALL):
        # Each rule is taped with its cotangent held fixed. The mark keeps it apart from what was recorded before.
        with taping(trace) as tape:
            values[root] = mark(trace, sweep.values[root])
            replay(trace, entries, values)
            rules = Reverse(trace, values, moving)
            terms = {}
            for number in reversed(later):
                (terms[number],), _ = rules.take([number])
                rules.add(number, sweep.kept[number][1])
                sweep.kept[number][0].pull(rules)
            terms[root] = rules.total(root)
        start, goals = values[root].number, [x.number for x in (*terms.values(), *values.values()) if x]
        seed = (wrap(sweep.values[root]) == 0).astype(values[root].spec.dtype)._value
        forward = Forward(
            trace, tape.values, {start: seed}, demanded(tape.entries, reached(tape.entries, [start]), goals)
        )
        forward.run(tape.entries[_position_after(tape, start) :])
        slopes = Reverse(trace, sweep.values, moving)
        for number, term in terms.items():
            slopes.add(number, forward.tangents.get(term.number) if term and term.trace is trace else None)
        slopes.run(entries)
        return slopes.total(root), {number: forward.total(values[number].number) for number in moving}


class Stop(OpEntry):
    """A copy that no derivative passes."""

    def outline(self, survey: Survey) -> None:
        pass

    def activate(self, active: set[int]) -> None:
        pass

    def demand(self, needed: set[int], active: set[int]) -> None:
        pass

    def pull(self, sweep: Reverse) -> None:
        pass

    def push(self, sweep: Forward) -> None:
        pass


class Look(Inert):
    """A float that Python took as a plain number."""

    may_raise = True

    def __init__(self, number: int, site: Site | None, callee: str | None) -> None:
        self.number, self.site, self.callee = number, site, callee

    def activate(self, active: set[int]) -> None:
        if self.number in active:
            raise refuse(
                f"the derivative would be lost: {self.callee or 'Python'} takes a differentiated value as a plain "
                f"number. Keep it an array, or use custom_vjp or stop_gradient.\n  at {self.site}"
            )
