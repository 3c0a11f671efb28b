"""Write a whole routine, in which each outermost parallel loop is also a function that the workers can run.

Such a loop starts as any other. Once its fuel shows that enough work is left, it goes on in batches. Either way each
turn runs the same operations, so no bit depends on who ran it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tensorbackend.kernels.form import Let
from tensorbackend.kernels.routine import Branch, Exit, Poll, Read, Repeat, Routine, Sample, Set, Write, walk
from tensorbackend_numpy.native.driver import update
from tensorbackend_numpy.native.ir import WORD, Function, Module, Value, Variable
from tensorbackend_numpy.native.machine import Processor
from tensorbackend_numpy.native.table import PARALLEL_NS, POLL_NS
from tensorbackend_numpy.random.generators import Stream
from tensorbackend_numpy.routines.costs import is_innermost, turn_nanoseconds
from tensorbackend_numpy.routines.emit import Memory, Writer, split_at_poll
from tensorbackend_numpy.routines.launches import Launcher
from tensorbackend_numpy.routines.state import GIL_NS, State
from tensorbackend_numpy.routines.teams import NO_TURN, Batch, if_lowest_failure, is_abandoned

_LEAST_NS = 4 * PARALLEL_NS
_BATCH_NS = 20_000_000
_LEAST_BATCH = 16
# A longer body takes too long to compile twice.
_MOST_STATEMENTS = 2000


def routine_module(routine: Routine, launchers: Mapping[int, Launcher], processor: Processor) -> Module:
    """The function takes the state, the list of arrays and the function that answers for Python.

    `launchers` has one for the `id` of each `Start`.
    """
    module = Module()
    with module.function("routine", "ptr", "ptr", "ptr") as code:
        _MainWriter(code, routine, launchers, processor).write()
    return module


def generators_of(routine: Routine) -> list[int]:
    """The positions in `HOST` of those that it draws from, in the order of their streams."""
    return sorted({statement.generator for statement in walk(routine.body) if isinstance(statement, Sample)})


class _MainWriter(Writer):
    def write(self) -> None:
        code, state = self.code, self.state
        self._is_shared = False
        # What a turn took is remembered from one run of a loop to the next.
        loops = [statement for statement in walk(self.routine.body) if isinstance(statement, Repeat)]
        self._averages = {id(loop): Variable(code.real(0)) for loop in loops if loop.is_parallel}
        state[State.ARRAYS], state[State.ANSWER] = code.arguments[1:]
        code.call("find_arrays", state)
        for number, size in enumerate(self.routine.memories):
            entry = state.word(State.END + 2 * number)
            self.memories[number] = Memory(entry.pointer(0) if size is None else self.local(size), number, entry[1])
        for at, generator in enumerate(generators_of(self.routine)):
            self.streams[generator] = state.pointer(State.STREAMS).word(at * Stream.END)
        if self.streams:
            self.leave_unless(code.call("lock", state, returns="i1"), None)
        self.fuel.set(code.constant(GIL_NS))
        self.statements(self.routine.body)
        code.place(self.exits[None])
        code.call("finish", state)

    def repeat(self, loop: Repeat) -> None:
        is_worthwhile = loop.is_parallel and not self.is_brief(loop) and len(list(walk(loop.body))) <= _MOST_STATEMENTS
        if self._is_shared or not is_worthwhile or split_at_poll(loop) is None:
            super().repeat(loop)
            return
        assert loop.length is not None
        code, length, start = self.code, self.values[loop.length], Variable(self.code.constant(0))
        average = Variable(code.real(turn_nanoseconds(loop))) if is_innermost(loop) else self._averages[id(loop)]
        self._is_shared = True
        with code.forever() as done:
            first, following = start.get(), code.name()
            code.jump_if(~(first < length), done)
            left = (length - first).convert("sitofp", "double")
            is_long = left.binary("fmul", average.get()).binary("fcmp oge", code.real(_LEAST_NS), "i1")
            with code.when(is_long & (length - first > 1) & self.state[State.WORKERS.value].ne(0)):
                start.set(self._batch(loop, first, length, average))
                code.jump(following)
            start.set(
                self.strip(loop, first, length) if is_innermost(loop) else self._trial(loop, first, length, average)
            )
            code.place(following)
        self._is_shared = False

    def _trial(self, loop: Repeat, first: Value, length: Value, average: Variable) -> Value:
        """Run some turns alone, and see what they take. Gives the next."""
        code, before, reached = self.code, self.fuel.get(), Variable(first)
        with code.forever() as done:
            turn = reached.get()
            self.turn(loop, turn, loop.body, turn_nanoseconds(loop))
            reached.set(turn.binary("add nuw nsw", 1))
            # Fuel that has been refilled counts as much.
            spent = code.intrinsic("umin", before - self.fuel.get(), code.constant(GIL_NS))
            code.jump_if(~(reached.get() < length) | (spent > PARALLEL_NS // 4), done)
        average.set(
            spent.convert("sitofp", "double").binary("fdiv", (reached.get() - first).convert("sitofp", "double"))
        )
        return reached.get()

    def _batch(self, loop: Repeat, first: Value, length: Value, average: Variable) -> Value:
        """Gives the next turn."""
        code = self.code
        self.poll_before(loop, first)
        fitting = code.real(_BATCH_NS).binary("fdiv", average.get()).convert("fptosi", "i64")
        count = (length - first).at_most(fitting + _LEAST_BATCH)
        turns = count.convert("sitofp", "double")
        values, memories = self._taken_by(loop)
        captured = [
            *[self.values[value] for value in values],
            *[self.memories[memory].address.get() for memory in memories],
        ]
        context = code.reserve(f"[{_slots(captured)[-1]} x i64]")
        for word, value in zip(_slots(captured), captured, strict=False):
            code.do(f"store {value}, {context.word(word)}, align {WORD}")
        name = f"turns.{code.name()}"
        with code.module.function(name, "ptr", "ptr") as tile:
            _TileWriter(tile, self).write(loop, values, memories, captured)
        nanoseconds = turns.binary("fmul", average.get()).convert("fptosi", "i64")
        function = code.constant("@" + name, "ptr")
        self.leave_unless(
            code.call("share_turns", self.state, function, context, first, count, nanoseconds, returns="i1"), None
        )
        self.leave_unless(context[Batch.FAILED.value].eq(NO_TURN), None)
        spent = context[Batch.SPENT.value]
        average.set((spent + 1).convert("sitofp", "double").binary("fdiv", turns))
        # Polls among the turns have let go of the GIL, and may have left an error for the next poll here.
        self.fuel.set(self.state[State.PENDING.value].eq(0).select(self.fuel.get() - spent, code.constant(-1)))
        return is_abandoned(context).select(first, first + count)

    def _taken_by(self, loop: Repeat) -> tuple[list[int], list[int]]:
        """The values and the memories from outside that a loop uses. The locals that it writes are its own."""
        values: dict[int, None] = {}
        memories: dict[int, None] = {}
        defined, written = {loop.counter}, set()
        for statement in _without_exits(loop):
            values.update(dict.fromkeys(_inputs_of(statement)))
            defined.add(statement.counter if isinstance(statement, Repeat) else getattr(statement, "result", -1))
            if isinstance(statement, Read | Write):
                memories[statement.memory] = None
                written.update([statement.memory] if isinstance(statement, Write) else [])
        outside = [memory for memory in memories if self.routine.memories[memory] is None or memory not in written]
        return [value for value in values if value not in defined and value not in self.literals], outside


class _TileWriter(Writer):
    def __init__(self, code: Function, outer: Writer) -> None:
        super().__init__(code, outer.routine, outer.launchers, outer.processor)
        self.dtypes, self.literals = dict(outer.dtypes), dict(outer.literals)
        self.values = {
            value: code.constant(outer.values[value].text, outer.values[value].scalar) for value in self.literals
        }
        self.frame, self.context = code.arguments[0], code.arguments[0].pointer(0)
        self._burnt, self._turn = Variable(code.constant(POLL_NS)), Variable(code.constant(0))
        self._loop: Repeat | None = None

    def write(self, loop: Repeat, values: list[int], memories: list[int], captured: list[Value]) -> None:
        code, numbers, context, self._loop = self.code, self.code.arguments[1], self.context, loop
        pairs = zip(_slots(captured), captured, strict=False)
        loaded = [code.let(x.scalar, 0, f"load {x.scalar}, {context.word(word)}, align {WORD}") for word, x in pairs]
        self.values.update(zip(values, loaded, strict=False))
        addresses = dict(zip(memories, loaded[len(values) :], strict=True))
        for statement in _without_exits(loop):
            if isinstance(statement, Read | Write) and (number := statement.memory) not in self.memories:
                address = addresses[number] if number in addresses else self.local(self.routine.memories[number] or 0)
                self.memories[number] = Memory(address, number, code.constant(0))
        first = numbers[0] + self.frame[1]
        self.fuel.set(code.constant(POLL_NS))
        code.jump_if(is_abandoned(context) | (first > context[Batch.FAILED.value]), self.exits[None])
        self._turn.set(first)
        self.turns(loop, first, first + (numbers[1] - first).at_most(numbers[2]))
        code.place(self.exits[None])
        update(context.word(Batch.SPENT.value), "add", self._burnt.get() - self.fuel.get())

    def turn(self, loop: Repeat, turn: Value, body: tuple[object, ...], cost: int) -> None:
        if loop is self._loop:
            self._turn.set(turn)
        super().turn(loop, turn, body, cost)

    def exit(self, exit: Exit) -> None:
        """Savepoints are left to the routine itself, between batches."""

    def before_unstoppable(self, nanoseconds: Value) -> None:
        """A tile has no GIL to let go of."""

    def poll(self, poll: Poll) -> None:
        self._burnt.set(self._burnt.get() + POLL_NS - self.fuel.get())
        self.fuel.set(self.code.constant(POLL_NS))
        self.leave_unless(self.code.call("look", self.frame, self._turn.get(), returns="i1"), None)

    @contextmanager
    def failing(self, label: int | None) -> Iterator[None]:
        with if_lowest_failure(self.context, self._turn.get()):
            yield
        self.code.jump(self.exits[None])


def _without_exits(loop: Repeat) -> list[object]:
    skipped = {
        id(inner) for statement in walk(loop.body) if isinstance(statement, Exit) for inner in walk(statement.body)
    }
    return [statement for statement in walk(loop.body) if id(statement) not in skipped]


def _inputs_of(statement: object) -> tuple[int, ...]:
    match statement:
        case Let():
            return statement.operands
        case Read():
            return (statement.offset,)
        case Write():
            return statement.value, statement.offset
        case Set():
            return (statement.value,)
        case Branch():
            return (statement.condition,)
        case Repeat() if statement.length is not None:
            return (statement.length,)
    return ()


def _slots(captured: list[Value]) -> list[int]:
    """The word of the context at which each value starts, and then its length."""
    words = [Batch.END.value]
    for value in captured:
        words.append(words[-1] + (max(int(value.scalar[1:]) // 64, 1) if value.scalar[0] == "i" else 1))
    return words
