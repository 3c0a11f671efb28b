"""Write the statements of a routine.

Fuel is a rough count of the nanoseconds until the next look for Ctrl-C. Every loop spends some.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce

from tensorbackend.kernels.form import BYTES, Let
from tensorbackend.kernels.routine import (
    Ask,
    Body,
    Branch,
    Exit,
    Get,
    Leave,
    Poll,
    Read,
    Repeat,
    Reserve,
    Routine,
    Sample,
    Set,
    Start,
    Swap,
    Which,
    Write,
    walk,
)
from tensorbackend_numpy.native.ir import Function, Value, Variable
from tensorbackend_numpy.native.machine import Processor
from tensorbackend_numpy.random.agreement import agreeing_way
from tensorbackend_numpy.random.samplers import write
from tensorbackend_numpy.routines import scalars
from tensorbackend_numpy.routines.costs import is_innermost, turn_nanoseconds
from tensorbackend_numpy.routines.launches import Launcher
from tensorbackend_numpy.routines.state import GIL_NS, LaunchSite, Service, State

# An innermost loop runs so many turns between polls, which leaves LLVM a plain loop to vectorise.
_STRIP = 1 << 14
_FEW_TURNS = 256


class Memory:
    def __init__(self, address: Value, which: int, capacity: Value) -> None:
        self.address, self.which, self.capacity = self.fields = [
            Variable(x) for x in (address, address.code.constant(which), capacity)
        ]


class Writer:
    def __init__(
        self, code: Function, routine: Routine, launchers: Mapping[int, Launcher], processor: Processor
    ) -> None:
        self.code, self.routine, self.launchers, self.processor = code, routine, launchers, processor
        self.state = code.arguments[0]
        self.values: dict[int, Value] = {}
        self.dtypes: dict[int, str] = {}
        self.literals: dict[int, int] = {}
        self.exits: dict[int | None, str] = {None: code.name()}
        self.fuel = Variable(code.constant(0))
        self.variables = [
            Variable(Value(code, scalars.type_of(dtype), 0, "zeroinitializer")) for dtype in routine.variables
        ]
        self.memories: dict[int, Memory] = {}
        self.streams: dict[int, Value] = {}
        self.kinds = _kinds_of_memory(routine)
        self._lanes_for: Processor | None = None

    def statements(self, body: Sequence[object]) -> None:
        code, values = self.code, self.values
        for statement in body:
            match statement:
                case Let():
                    self._let(statement)
                case Read(result, dtype, memory, offset):
                    scalar = "i8" if dtype == "bool" else scalars.type_of(dtype)
                    value = code.let(scalar, 0, f"load {scalar}, {self._element(scalar, dtype, memory, offset)}")
                    self._define(result, dtype, value.ne(0) if dtype == "bool" else value)
                case Write(number, dtype, memory, offset):
                    value = values[number].convert("zext", "i8") if dtype == "bool" else values[number]
                    code.do(f"store {value}, {self._element(value.scalar, dtype, memory, offset)}")
                case Get(result, variable):
                    self._define(result, self.routine.variables[variable], self.variables[variable].get())
                case Set(variable, number):
                    self.variables[variable].set(values[number])
                case Which(result, memory):
                    self._define(result, "int64", self.memories[memory].which.get())
                case Branch():
                    self._branch(statement)
                case Repeat():
                    self.repeat(statement)
                case Exit():
                    self.exit(statement)
                case Poll():
                    with code.when(self.fuel.get() < 0, is_rare=True):
                        self.poll(statement)
                case Ask(request, label, changed):
                    self.leave_unless(
                        code.call("ask", self.state, Service.REQUEST.value, request, 0, 0, returns="i1"), label
                    )
                    self.fuel.set(code.constant(GIL_NS))
                    for cell in changed:
                        self._reload(cell)
                case Sample():
                    self._sample(statement)
                case Reserve():
                    self._reserve(statement)
                case Swap(first, second):
                    for ours, theirs in zip(self.memories[first].fields, self.memories[second].fields, strict=True):
                        held = ours.get()
                        ours.set(theirs.get())
                        theirs.set(held)
                case Start():
                    self._start(statement)

    def _define(self, number: int, dtype: str, value: Value) -> None:
        self.values[number], self.dtypes[number] = value, dtype

    def _let(self, let: Let) -> None:
        if let.op == "const":
            self.literals[let.result] = let.literal
        operands, last = [self.values[operand] for operand in let.operands], let.operands[-1] if let.operands else -1
        value = scalars.apply(
            self.code, let, operands, self.dtypes.get(last, let.dtype), self.literals.get(last), self._lanes_for
        )
        self._define(let.result, let.dtype, value)

    def _sample(self, sample: Sample) -> None:
        way = agreeing_way(sample.sampler)
        assert way is not None
        arguments = [self.values[number] for number in sample.arguments]
        self._define(sample.result, sample.dtype, write(way, self.streams[sample.generator], arguments))

    # Memory.

    def local(self, size: int) -> Value:
        return self.code.reserve(f"[{size} x i8], align 16")

    def _element(self, scalar: str, dtype: str, memory: int, offset: int) -> str:
        """The end of a load or a store. LLVM takes accesses of different kinds to be apart."""
        base = self.memories[memory].address.get()
        address = self.code.let("ptr", 0, f"getelementptr inbounds {scalar}, {base}, {self.values[offset]}")
        kind = f'!{{!"m{self.kinds[memory]}", !{{!"memories"}}, i64 0}}'
        return f"{address}, align {BYTES[dtype]}, !tbaa !{{{kind}, {kind}, i64 0}}"

    def _reload(self, cell: int) -> None:
        memory = self.memories[cell]
        entry = self.state.word(memory.which.get() * 2 + State.END.value)
        memory.address.set(entry.pointer(0))
        memory.capacity.set(entry[1])

    def _reserve(self, reserve: Reserve) -> None:
        code, memory, size = self.code, self.memories[reserve.cell], self.values[reserve.size]
        service, kept = (
            Service.ZEROS if reserve.is_zero else Service.GROW,
            0 if reserve.kept is None else self.values[reserve.kept],
        )
        with code.when(code.constant(1, "i1") if reserve.is_zero else size > memory.capacity.get(), is_rare=True):
            self.leave_unless(
                code.call("serve", self.state, service.value, memory.which.get(), size, kept, returns="i1"),
                reserve.label,
            )
            self._reload(reserve.cell)

    def _start(self, start: Start) -> None:
        code, launcher, values = self.code, self.launchers[id(start)], self.values
        extents = [values[extent] for extent in start.extents]
        pointers = [self.memories[span.memory].address.get() + values[span.offset] for span in start.spans]
        strides = [values[stride] for span in start.spans for stride in span.strides]
        has_work = reduce(operator.and_, [extent > 0 for extent in launcher.needed(extents)], code.constant(1, "i1"))
        with code.when(has_work):
            frame = self._table(launcher.frame(pointers))
            numbers = self._table(launcher.numbers(extents, strides, [values[param] for param in start.params]))
            nanoseconds, site = (
                launcher.nanoseconds(extents) if extents else code.constant(0),
                self.state.word(launcher.word),
            )
            self._spend(nanoseconds + 20)
            with code.when(nanoseconds < launcher.most_direct_ns):
                code.call(site.pointer(LaunchSite.FUNCTION.value), frame, numbers)
                code.jump(done := code.name())
            self.leave_unless(
                code.call("start", self.state, site, frame, numbers, nanoseconds, returns="i1"), start.label
            )
            code.place(done)

    def _table(self, words: Sequence[Value | int]) -> Value:
        table = self.code.reserve(f"[{len(words)} x i64]")
        for index, word in enumerate(words):
            table[index] = word
        return table

    # Control.

    def _branch(self, branch: Branch) -> None:
        code, after = self.code, self.code.name()
        with code.when(self.values[branch.condition], is_rare=branch.is_rare):
            last = branch.if_true[-1] if branch.if_true else None
            with self.failing(last.label) if isinstance(last, Leave) else nullcontext():
                self.statements(branch.if_true)
            code.jump(after)
        self.statements(branch.if_false)
        code.place(after)

    @contextmanager
    def failing(self, label: int | None) -> Iterator[None]:
        """Around the statements before a `Leave`."""
        yield
        self.code.jump(self.exits[label])

    def exit(self, exit: Exit) -> None:
        code, after = self.code, self.code.name()
        code.jump(after)
        self.exits[exit.label] = code.name()
        code.place(self.exits[exit.label])
        self.statements(exit.body)
        code.jump(self.exits[None])
        code.place(after)

    def leave_unless(self, succeeded: Value, label: int | None) -> None:
        with self.code.when(~succeeded, is_rare=True):
            self.code.jump(self.exits[label])

    def _spend(self, nanoseconds: Value | int) -> None:
        self.fuel.set(self.fuel.get() - nanoseconds)

    def poll(self, poll: Poll) -> None:
        self.fuel.set(fuel := self.code.call("poll", self.state, returns="i64"))
        self.leave_unless(fuel > 0, poll.label)

    def is_brief(self, loop: Repeat) -> bool:
        """Whether it needs no poll."""
        return loop.length is not None and self.literals.get(loop.length, _STRIP) <= _FEW_TURNS and is_innermost(loop)

    def repeat(self, loop: Repeat) -> None:
        self.turns(loop, self.code.constant(0), None if loop.length is None else self.values[loop.length])

    def turns(self, loop: Repeat, first: Value, stop: Value | None) -> None:
        code, cost = self.code, turn_nanoseconds(loop)
        if stop is not None and self.is_brief(loop):
            self._spend((stop - first) * cost)
            self._plain_turns(loop, first, stop, _without_poll(loop), 0)
        elif stop is not None and not any(isinstance(statement, Poll) for statement in loop.body):
            self._spend(stop * cost)
            self.before_unstoppable(stop * cost)
            self._plain_turns(loop, first, stop, loop.body, 0)
        elif stop is not None and loop.going is None and is_innermost(loop) and split_at_poll(loop) is not None:
            start = Variable(first)
            with code.forever() as done:
                code.jump_if(~(start.get() < stop), done)
                start.set(self.strip(loop, start.get(), stop))
        else:
            self._plain_turns(loop, first, stop, loop.body, cost)

    def before_unstoppable(self, nanoseconds: Value) -> None:
        with self.code.when(nanoseconds > GIL_NS, is_rare=True):
            self.code.call("drop_gil", self.state)

    def strip(self, loop: Repeat, first: Value, stop: Value) -> Value:
        """Poll, and run some turns that do not. Gives the next."""
        count = (stop - first).at_most(_STRIP)
        self._spend(count * turn_nanoseconds(loop))
        self.poll_before(loop, first)
        self._plain_turns(loop, first, end := first.binary("add nuw nsw", count), _without_poll(loop), 0)
        return end

    def poll_before(self, loop: Repeat, turn: Value) -> None:
        parts = split_at_poll(loop)
        assert parts is not None
        with self.code.when(self.fuel.get() < 0, is_rare=True):
            self.turn(loop, turn, parts[0], 0)
            self.poll(parts[1])

    def _plain_turns(self, loop: Repeat, first: Value, stop: Value | None, body: Body, cost: int) -> None:
        code, counter = self.code, Variable(first)
        with code.forever(may_unroll=not loop.is_short) as done:
            turn = counter.get()
            if stop is not None:
                code.jump_if(~(turn < stop), done)
            if loop.going is not None:
                code.jump_if(~self.variables[loop.going].get(), done)
            self.turn(loop, turn, body, cost)
            counter.set(turn.binary("add nuw nsw", 1))

    def turn(self, loop: Repeat, turn: Value, body: tuple[object, ...], cost: int) -> None:
        self._define(loop.counter, "int64", turn)
        if cost:
            self._spend(cost)
        outside, self._lanes_for = self._lanes_for, self.processor if _suits_vectors(loop) else None
        self.statements(body)
        self._lanes_for = outside


def split_at_poll(loop: Repeat) -> tuple[Body, Poll] | None:
    """What comes before a loop's poll, and that. None if the former cannot be run twice."""
    for at, statement in enumerate(loop.body):
        if isinstance(statement, Poll):
            return loop.body[:at], statement
        if not isinstance(statement, Let | Read | Get | Exit):
            break
    return None


def _without_poll(loop: Repeat) -> Body:
    return tuple([statement for statement in loop.body if not isinstance(statement, Poll)])


def _suits_vectors(loop: Repeat) -> bool:
    return loop.is_parallel and not any(isinstance(statement, Repeat | Leave) for statement in walk(loop.body))


def _kinds_of_memory(routine: Routine) -> list[int]:
    """A number for each memory, which is the same for those that may ever hold the same array."""
    kinds = list(range(len(routine.memories)))
    for statement in walk(routine.body):
        if isinstance(statement, Swap):
            old, new = kinds[statement.first], kinds[statement.second]
            kinds = [new if kind == old else kind for kind in kinds]
    return kinds
