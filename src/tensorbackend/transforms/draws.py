"""Records a loop or a branch on a tape. Its derivatives compute it again, so the numbers that it draws are logged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorbackend.program.op import Op
from tensorbackend.program.recorder import Recorder
from tensorbackend.tracing.regions import Traced
from tensorbackend.tracing.symint import int64_of
from tensorbackend.tracing.trace import Trace, Value, refuse
from tensorbackend.transforms.compound import Compound
from tensorbackend.transforms.logs import draws_in, empty_logs, with_draws_logged
from tensorbackend.transforms.recipes import Recipe
from tensorbackend.transforms.tape import tape_of


def record(
    kind: type[Compound], trace: Trace, op: Op, operands: Sequence[Value], bodies: Sequence[Traced]
) -> Sequence[Value]:
    """The results of `op`, whose entry is a `kind`."""
    tape = tape_of(trace)
    assert tape is not None
    recipes = tuple(map(Recipe.of, bodies))
    if tape.is_body or not (op.effects and any(draws_in(entry) for recipe in recipes for entry in recipe.entries)):
        return kind.record(trace, op, operands, bodies)
    if any(around.tape is not None for around in trace.around() if around is not trace):
        raise refuse("random numbers are drawn in a loop in a derivative, in a loop in another derivative")

    # The op as it stands, in a program of its own.
    alone = Recorder(trace.guards, trace.fresh_name)
    alone.record(op, tuple([alone.value(x.spec) for x in operands]))
    entry = kind(alone.nodes[0], alone.specs, recipes)
    outer = Recipe([entry], entry.operands, entry.results, alone.specs, None, frozenset(), ())
    values = dict(zip(entry.operands, operands, strict=True))

    first, written = with_draws_logged(entry, outer, is_played=False)
    values.update(zip([number for log in written for number in log.taken], empty_logs(written), strict=True))
    trace.tape = None
    try:
        values.update(zip(first.results, first.rerun(trace, [values[n] for n in first.operands]), strict=True))
    finally:
        trace.tape = tape

    # To the tape, those results come from an op that reads the logs.
    later, played = with_draws_logged(entry, outer, is_played=True)
    for log, twin in zip(played, written, strict=True):
        values[log.taken[0]] = int64_of(0)
        values.update(zip(log.given + log.shared, [values[number] for number in twin.given], strict=True))
    taken, given = [values[n] for n in later.operands], [values[n] for n in later.results]
    node = later.node._replace(operands=tuple([x.number for x in taken]), results=tuple([x.number for x in given]))
    tape.append(later := replace(later, node=node, specs=trace.recorder.specs), taken + given)
    later.flag(trace, taken, given)
    return [values[number] for number in entry.results]
