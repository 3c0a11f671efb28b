"""Logs of what a loop reads, so that its turns can be computed again without the arrays that it edits.

To go back through a turn, a reverse pass needs what that turn began with. Keeping a large array for each turn that
changes one element would take quadratic time. So such an array is *omitted*: a body is rewritten once to log what it
reads from it, and once to play that back. Each place in the body that reads has a log of its own, and a cursor into it,
which is one more carry. The compiler drops the logs that no derivative uses.

Random numbers are played back in the same way.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorbackend.compiler.routines.registers import is_tiny
from tensorbackend.ops.control import Callback, Loop
from tensorbackend.ops.elementwise import UFUNCS
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.random import Draw
from tensorbackend.ops.views import Concatenate, Copy, Reshape, Slice, Transpose, Update
from tensorbackend.program.dtypes import INT64, DType
from tensorbackend.program.sizes import product
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.regions import refitted, unchecked
from tensorbackend.tracing.symint import int64_of
from tensorbackend.tracing.trace import Prunable, Trace, Value
from tensorbackend.transforms.compound import Compound
from tensorbackend.transforms.cotangents import is_large, zeros
from tensorbackend.transforms.recipes import Recipe, appended, number_of, placeholder, size_from
from tensorbackend.transforms.sweeps import Entry, Inert, Values
from tensorbackend.transforms.tape import OpEntry


class Log(NamedTuple):
    """That of one place in a body, by the numbers of its values there."""

    dtype: DType
    is_tiny: bool
    """It gains a few elements at a time."""
    taken: tuple[int, ...]
    given: tuple[int, ...]
    """Before and afterwards: the cursor, and the log itself if it is being written."""
    shared: tuple[int, ...]
    """The log, if it is being played."""


def empty_logs(logs: Iterable[Log]) -> list[Value]:
    """What is taken by a body that writes them, to begin with."""
    return [x for log in logs for x in (int64_of(0), zeros(Spec(log.dtype, (0,))))]


def split(recipe: Recipe, op: Loop) -> tuple[Recipe, Recipe, list[Log]]:
    """A loop's body as it writes logs, and as it plays them; and the logs. Their carries follow the loop's own."""
    recipe, reader = recipe.opened(), _Reader()
    edited, unread = [], []
    fates = [reader.fate(recipe, position) for position in range(op.carries)]

    def comes_back(position: int) -> bool:
        """Whether it is passed on in parts, perhaps by way of other carries, as buffers are that trade places."""
        reached, waiting = set[int](), [position]
        while waiting:
            if (at := waiting.pop()) < op.carries and fates[at].whole is not _Whole.ALWAYS:
                waiting += fates[at].outputs - reached
                reached |= fates[at].outputs
        return position in reached

    for position, fate in enumerate(fates):
        spec = recipe.specs[recipe.inputs[position]]
        if position in recipe.omitted or is_tiny(spec.shape):
            continue
        if fate == _Fate(frozenset([position])):
            unread.append(position)
        elif recipe.changing_axes(position) or comes_back(position):
            edited.append(position)
    if unread:
        recipe, _ = _Rewriter(reader, _Mode.PLAY).loop(recipe, op.carries, unread)
    if not edited:
        return recipe, recipe, []
    writing, logs = _Rewriter(reader, _Mode.WRITE).loop(recipe, op.carries, edited)
    return writing, _Rewriter(reader, _Mode.PLAY).loop(recipe, op.carries, edited)[0], logs


def cursor_steps(recipe: Recipe, carries: int) -> dict[int, int]:
    """By its position, each carry that is a cursor and moves as far on every turn, and how far."""
    plays = {entry.log.given[0]: entry for entry in recipe.entries if isinstance(entry, _Play)}
    found = {
        at: product(plays[number].spec.shape) for at, number in enumerate(recipe.outputs[:carries]) if number in plays
    }
    return {position: stride for position, stride in found.items() if isinstance(stride, int)}


def draws_in(entry: Entry) -> bool:
    """Whether it takes numbers from a generator, or from a clock."""
    return any(isinstance(op, Draw) or (isinstance(op, Callback) and op.results) for op in entry.ops())


def with_draws_logged(entry: Compound, outer: Recipe, *, is_played: bool) -> tuple[Compound, list[Log]]:
    """`entry` for its first run, with all its checks and effects; or else for later ones. It is part of `outer`."""
    return _Rewriter(_Reader(), _Mode.PLAY if is_played else _Mode.FIRST, logs_draws=True).compound(entry, outer, set())


# Which arrays to omit.


class _Use(enum.Enum):
    EDIT = "the result is the same array, changed or viewed, and the op's derivative needs none of its data"
    READ = "the result is a small part of it"
    WHOLE = "anything else"


def _use(entry: Entry, position: int) -> _Use:
    if not isinstance(entry, OpEntry) or position:
        return _Use.WHOLE
    op = entry.node.op
    if isinstance(op, Gather) or (
        isinstance(op, Slice) and not is_large(op.shape, entry.specs[entry.operands[0]].shape)
    ):
        return _Use.READ
    is_linear = isinstance(op, Scatter) and op.combine in (None, "sum")
    return _Use.EDIT if is_linear or isinstance(op, Update | Concatenate | Copy | Reshape | Transpose) else _Use.WHOLE


class _Whole(enum.IntEnum):
    NEVER = 0
    IN_A_BRANCH = 1
    ALWAYS = 2


class _Fate(NamedTuple):
    """What a body does with one of its inputs."""

    outputs: frozenset[int]
    """The positions of those that are the same array, on some path."""
    is_read: bool = False
    whole: _Whole = _Whole.NEVER
    """When it uses all of it."""


class _Reader:
    def __init__(self) -> None:
        self._known: dict[tuple[int, int], tuple[Recipe, _Fate]] = {}

    def fate(self, recipe: Recipe, position: int) -> _Fate:
        if (key := (id(recipe), position)) not in self._known:
            self._known[key] = recipe, self._fate(recipe, position)
        return self._known[key][1]

    def stays_omitted(self, entry: Compound, position: int) -> bool:
        """Whether an inner loop can do without an operand. If it needs all of it, it had better keep that itself."""
        fate = self.fate(entry.recipes[0], position)
        outputs = {position} if position < entry.carries else set()
        return position not in entry.sliced and not fate.whole and fate.outputs == outputs

    def _fate(self, recipe: Recipe, start: int) -> _Fate:
        same, is_read, whole = {recipe.inputs[start]}, False, _Whole.NEVER
        for entry in recipe.opened(wholly=True).entries:
            for position in [position for position, number in enumerate(entry.reads) if number in same]:
                if not isinstance(entry, Compound):
                    use = _use(entry, position)
                    same.update(entry.results if use is _Use.EDIT else ())
                    is_read, whole = is_read or use is _Use.READ, _Whole.ALWAYS if use is _Use.WHOLE else whole
                elif isinstance(entry.node.op, Loop) and not self.stays_omitted(entry, position):
                    whole = _Whole.ALWAYS
                else:
                    for fate in [self.fate(inner, position) for inner in entry.recipes]:
                        same.update([entry.results[output] for output in fate.outputs])
                        is_read, whole = is_read or fate.is_read, max(whole, min(fate.whole, _Whole.IN_A_BRANCH))
        return _Fate(frozenset([at for at, number in enumerate(recipe.outputs) if number in same]), is_read, whole)


# Rewriting.


class _Mode(enum.Enum):
    FIRST = "write logs, on the one run that the user sees"
    WRITE = "write logs"
    PLAY = "play them back"


class _Rewriter:
    def __init__(self, reader: _Reader, mode: _Mode, *, logs_draws: bool = False) -> None:
        self._reader, self._mode, self._logs_draws = reader, mode, logs_draws

    def loop(self, recipe: Recipe, carries: int, positions: Collection[int]) -> tuple[Recipe, list[Log]]:
        """Omits the inputs at `positions`."""
        entries, logs, omitted = self._body(recipe, positions)
        kept = [position for position in positions if position < carries]
        self._restore(recipe, [x for at, x in enumerate(recipe.outputs) if at not in kept], entries, logs, omitted)
        axes = {position: recipe.changing_axes(position) for position in kept}
        return self._threaded(recipe, entries, logs, carries, carries, axes), logs

    def compound(self, entry: Compound, outer: Recipe, omitted: set[int]) -> tuple[Compound, list[Log]]:
        """Its results that are omitted are added to `omitted`."""
        positions = [position for position, number in enumerate(entry.operands) if number in omitted]
        if isinstance(entry.node.op, Loop):
            recipe, inside = self.loop(entry.recipes[0], entry.carries, positions)
            recipes, gone = [recipe], [position for position in positions if position < entry.carries]
        else:
            recipes, inside, gone = self._arms(entry, positions)
        omitted.update([entry.results[position] for position in gone])
        logs = [self._new_log(outer, log.dtype, log.is_tiny) for log in inside]
        return entry.with_more(recipes, *_columns(logs)), logs

    def _arms(self, entry: Compound, positions: list[int]) -> tuple[list[Recipe], list[Log], list[int]]:
        arms = [(recipe, *self._body(recipe, positions)) for recipe in entry.recipes]
        gone = sorted({at for recipe, _, _, omitted in arms for at, x in enumerate(recipe.outputs) if x in omitted})
        axes = {at: tuple([a for _, p, a in entry.node.binds if p == at and a is not None]) for at in gone}
        recipes = []
        for recipe, entries, own, _ in arms:
            # The logs of the other arm pass through.
            logs = [
                log if theirs is own else self._new_log(recipe, log.dtype, log.is_tiny, is_idle=True)
                for _, _, theirs, _ in arms
                for log in theirs
            ]
            recipes.append(self._threaded(recipe, entries, logs, len(recipe.inputs), len(recipe.outputs), axes))
        return recipes, logs, gone

    def _body(self, recipe: Recipe, positions: Collection[int]) -> tuple[list[Entry], list[Log], set[int]]:
        """Its new entries, their logs, and the values that are omitted at its end."""
        omitted, entries, logs = {recipe.inputs[position] for position in positions}, list[Entry](), list[Log]()
        for entry in recipe.opened(wholly=True).entries:
            self._restore(recipe, self._needed_whole(entry), entries, logs, omitted)
            is_touched = not omitted.isdisjoint(entry.reads)
            draws = self._logs_draws and draws_in(entry)
            if isinstance(entry, Compound) and (is_touched or draws):
                entry, inside = self.compound(entry, recipe, omitted)
                entries.append(entry)
                logs += inside
                continue
            kept = _Verbatim(entry) if self._mode is _Mode.FIRST and isinstance(entry, OpEntry) else entry
            if draws or (is_touched and _use(entry, 0) is _Use.READ):
                logs.append(log := self._log_of(recipe, number := entry.results[0]))
                # An entry whose result is there already is not recorded again, but has its derivative all the same.
                logger = self._logger(recipe, number, log)
                entries += [logger, kept] if self._mode is _Mode.PLAY else [kept, logger]
            elif is_touched:
                omitted.add(number := entry.results[0])
                entries += [_Omit(number, recipe.specs[number]), kept] if self._mode is _Mode.PLAY else [kept]
            else:
                entries.append(kept)
        return entries, logs, omitted

    def _needed_whole(self, entry: Entry) -> list[int]:
        if not isinstance(entry, Compound):
            return [number for position, number in enumerate(entry.reads) if _use(entry, position) is _Use.WHOLE]
        if not isinstance(entry.node.op, Loop):
            return []
        arrays = [(at, number) for at, number in enumerate(entry.operands) if entry.specs[number].ndim]
        return [number for position, number in arrays if not self._reader.stays_omitted(entry, position)]

    def _restore(
        self, recipe: Recipe, numbers: Iterable[int], entries: list[Entry], logs: list[Log], omitted: set[int]
    ) -> None:
        """Log all of those of `numbers` that are omitted, which they then are no longer."""
        for number in numbers:
            if number in omitted:
                omitted.remove(number)
                logs.append(log := self._log_of(recipe, number))
                entries.append(self._logger(recipe, number, log))

    def _logger(self, recipe: Recipe, number: int, log: Log) -> Entry:
        return _Play(number, recipe.specs[number], log) if self._mode is _Mode.PLAY else _Write(number, log)

    def _log_of(self, recipe: Recipe, number: int) -> Log:
        return self._new_log(recipe, recipe.specs[number].dtype, is_tiny(recipe.specs[number].shape))

    def _new_log(self, recipe: Recipe, dtype: DType, is_tiny: bool, *, is_idle: bool = False) -> Log:
        specs, count = [Spec(INT64), Spec(dtype, (None,))], 1 if self._mode is _Mode.PLAY else 2
        taken, shared = tuple(map(recipe.new_value, specs[:count])), tuple(map(recipe.new_value, specs[count:]))
        return Log(dtype, is_tiny, taken, taken if is_idle else tuple(map(recipe.new_value, specs[:count])), shared)

    def _threaded(
        self,
        recipe: Recipe,
        entries: list[Entry],
        logs: list[Log],
        first: int,
        last: int,
        axes: dict[int, tuple[int, ...]],
    ) -> Recipe:
        """The logs enter at the position `first`, and leave at `last`."""
        taken, given, shared = _columns(logs)
        return recipe._replace(
            entries=entries,
            inputs=(*recipe.inputs[:first], *taken, *recipe.inputs[first:], *shared),
            outputs=(*recipe.outputs[:last], *given, *recipe.outputs[last:]),
            omitted={**recipe.omitted, **axes} if self._mode is _Mode.PLAY else recipe.omitted,
        )


def _columns(logs: Sequence[Log]) -> tuple[list[int], list[int], list[int]]:
    return (
        [number for log in logs for number in log.taken],
        [number for log in logs for number in log.given],
        [number for log in logs for number in log.shared],
    )


# The entries that rewriting adds.


@dataclass(frozen=True, eq=False)
class _Write(Inert):
    number: int
    log: Log

    def again(self, trace: Trace, values: Values) -> None:
        (cursor, log), x = [values[number] for number in self.log.taken], values[self.number]
        values.update(zip(self.log.given, (_advanced(trace, cursor, x.spec), appended(trace, log, x)), strict=True))


@dataclass(frozen=True, eq=False)
class _Play(Inert):
    number: int
    spec: Spec
    log: Log

    def again(self, trace: Trace, values: Values) -> None:
        (cursor, log), shape = [values[n] for n in self.log.taken + self.log.shared], (product(self.spec.shape),)
        part = unchecked(trace, Slice((size_from(trace, cursor),), (1,), shape), [log], Spec(self.spec.dtype, shape))
        values[self.number] = refitted(trace, part, self.spec.shape)
        values[self.log.given[0]] = _advanced(trace, cursor, self.spec)


def _advanced(trace: Trace, cursor: Value, spec: Spec) -> Value:
    return trace.record(UFUNCS["add"], [cursor, number_of(product(spec.shape))])


@dataclass(frozen=True, eq=False)
class _Omit(Inert):
    number: int
    spec: Spec

    def again(self, trace: Trace, values: Values) -> None:
        values[self.number] = placeholder(self.spec)


@dataclass(frozen=True, eq=False)
class _Verbatim(Inert):
    """A node as it is, whatever it checks or does."""

    entry: OpEntry

    def again(self, trace: Trace, values: Values) -> None:
        node, before = self.entry.node, trace.prunable
        trace.prunable = Prunable.NONE
        results = trace.repeat(node, self.entry.specs, [values[number] for number in node.operands])
        trace.prunable = before
        values.update(zip(node.results, results, strict=True))
