"""Write a routine as a function of its state, the list of its arrays, and the function that answers for Python.

Fuel is a rough count of the nanoseconds until the next look for Ctrl-C. Every loop spends some.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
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
from tensorbackend_numpy.codegen.arithmetic import is_call
from tensorbackend_numpy.native.ir import Function, Module, Value, Variable
from tensorbackend_numpy.random.agreement import agreeing_way
from tensorbackend_numpy.random.generators import Stream
from tensorbackend_numpy.random.samplers import SAMPLERS
from tensorbackend_numpy.routines import scalars
from tensorbackend_numpy.routines.launches import Launcher
from tensorbackend_numpy.routines.support import GIL_NS, Service, Site, State

# An innermost loop runs so many turns between polls, which leaves LLVM a plain loop to vectorise.
_STRIP = 1 << 14
_FEW_TURNS = 256


def routine_module(routine: Routine, launchers: Mapping[int, Launcher]) -> Module:
    """`launchers` has one for the `id` of each `Start`."""
    module = Module()
    with module.function("routine", "ptr", "ptr", "ptr") as code:
        _Writer(code, routine, launchers).write()
    return module


def generators_of(routine: Routine) -> list[int]:
    """The positions in `HOST` of those that it draws from, in the order of their streams."""
    return sorted({statement.generator for statement in walk(routine.body) if isinstance(statement, Sample)})


def turn_nanoseconds(body: Body) -> int:
    """Without the loops and launches in it, which pay for themselves."""

    def cost(statements: Body) -> float:
        total = 0.0
        for statement in statements:
            if isinstance(statement, Branch):
                total += 0.3 + (not statement.is_rare) * max(cost(statement.if_true), cost(statement.if_false))
            elif isinstance(statement, Let):
                is_slow = statement.op in ("div", "rem", "sqrt", "floor_div", "floor_mod")
                total += 8 if is_call(statement) else 2 if is_slow else 0.15 * (statement.op != "const")
            elif isinstance(statement, Sample):
                total += SAMPLERS[statement.sampler].nanoseconds
            else:
                total += 0.3 * isinstance(statement, Read | Write)
        return total

    return int(cost(body)) + 1


class _Memory:
    def __init__(self, address: Value, which: Value, capacity: Value) -> None:
        self.address, self.which, self.capacity = self.fields = [Variable(x) for x in (address, which, capacity)]


class _Writer:
    def __init__(self, code: Function, routine: Routine, launchers: Mapping[int, Launcher]) -> None:
        self.code, self.routine, self.launchers = code, routine, launchers
        self.state = code.arguments[0]
        self.values: dict[int, Value] = {}
        self.dtypes: dict[int, str] = {}
        self.literals: dict[int, int] = {}
        self.exits: dict[int | None, str] = {None: code.name()}
        self.fuel = Variable(code.constant(GIL_NS))
        self.variables = [
            Variable(Value(code, scalars.type_of(dtype), 0, "zeroinitializer")) for dtype in routine.variables
        ]
        self.memories: list[_Memory] = []
        self.streams: dict[int, Value] = {}
        self.kinds = _kinds_of_memory(routine)

    def write(self) -> None:
        code, state = self.code, self.state
        state[State.ARRAYS], state[State.ANSWER] = code.arguments[1:]
        code.call("find_arrays", state)
        for number, size in enumerate(self.routine.memories):
            entry = state.word(State.END + 2 * number)
            address = entry.pointer(0) if size is None else code.reserve(f"[{size} x i8], align 16")
            self.memories.append(_Memory(address, code.constant(number), entry[1]))
        for at, generator in enumerate(generators_of(self.routine)):
            self.streams[generator] = state.pointer(State.STREAMS).word(at * Stream.END)
        if self.streams:
            self._leave_unless(code.call("lock", state, returns="i1"), None)
        self.statements(self.routine.body)
        code.place(self.exits[None])
        code.call("finish", state)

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
                    self._repeat(statement)
                case Exit():
                    self._exit(statement)
                case Leave(label):
                    code.jump(self.exits[label])
                case Poll():
                    with code.when(self.fuel.get() < 0, is_rare=True):
                        self._poll(statement)
                case Ask(request, label, changed):
                    self._leave_unless(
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
        value = scalars.apply(self.code, let, operands, self.dtypes.get(last, let.dtype), self.literals.get(last))
        self._define(let.result, let.dtype, value)

    def _sample(self, sample: Sample) -> None:
        way = agreeing_way(sample.sampler)
        assert way is not None
        arguments = [self.values[number] for number in sample.arguments]
        self._define(sample.result, sample.dtype, way(self.streams[sample.generator], *arguments))

    # Memory.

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
            self._leave_unless(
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
                code.call(site.pointer(Site.FUNCTION.value), frame, numbers)
                code.jump(done := code.name())
            self._leave_unless(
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
            self.statements(branch.if_true)
            code.jump(after)
        self.statements(branch.if_false)
        code.place(after)

    def _exit(self, exit: Exit) -> None:
        code, after = self.code, self.code.name()
        code.jump(after)
        self.exits[exit.label] = code.name()
        code.place(self.exits[exit.label])
        self.statements(exit.body)
        code.jump(self.exits[None])
        code.place(after)

    def _leave_unless(self, succeeded: Value, label: int | None) -> None:
        with self.code.when(~succeeded, is_rare=True):
            self.code.jump(self.exits[label])

    def _spend(self, nanoseconds: Value | int) -> None:
        self.fuel.set(self.fuel.get() - nanoseconds)

    def _poll(self, poll: Poll) -> None:
        self.fuel.set(fuel := self.code.call("poll", self.state, returns="i64"))
        self._leave_unless(fuel > 0, poll.label)

    def _repeat(self, loop: Repeat) -> None:
        code, cost = self.code, turn_nanoseconds(loop.body)
        at = next((index for index, statement in enumerate(loop.body) if isinstance(statement, Poll)), None)
        if at is None:
            self._unstoppable(loop, cost)
            return
        head, poll, rest = loop.body[:at], loop.body[at], loop.body[at + 1 :]
        assert isinstance(poll, Poll)
        is_innermost = not any(isinstance(statement, Repeat | Start | Ask) for statement in walk(loop.body))
        if is_innermost and loop.length is not None and self.literals.get(loop.length, _STRIP) <= _FEW_TURNS:
            self._spend(cost * max(self.literals[loop.length], 0))
            self._turns(loop, 0, self.values[loop.length], head + rest, 0)
        elif (
            is_innermost
            and loop.length is not None
            and loop.going is None
            and all(isinstance(s, Let | Read | Get | Exit) for s in head)
        ):
            length, start = self.values[loop.length], Variable(code.constant(0))
            with code.forever() as done:
                first = start.get()
                code.jump_if(~(first < length), done)
                count = (length - first).at_most(_STRIP)
                self._spend(count * cost)
                with code.when(self.fuel.get() < 0, is_rare=True):
                    self._define(loop.counter, "int64", first)
                    self.statements(head)
                    self._poll(poll)
                start.set(first.binary("add nsw", count))
                self._turns(loop, first, start.get(), head + rest, 0)
        else:
            self._turns(loop, 0, None if loop.length is None else self.values[loop.length], loop.body, cost)

    def _unstoppable(self, loop: Repeat, cost: int) -> None:
        assert loop.length is not None
        length = self.values[loop.length]
        self._spend(length * cost)
        with self.code.when(length * cost > GIL_NS, is_rare=True):
            self.code.call("drop_gil", self.state)
        self._turns(loop, 0, length, loop.body, 0)

    def _turns(self, loop: Repeat, start: Value | int, stop: Value | None, body: Body, cost: int) -> None:
        code, counter = self.code, Variable(self.code.value(start))
        with code.forever() as done:
            turn = counter.get()
            if stop is not None:
                code.jump_if(~(turn < stop), done)
            if loop.going is not None:
                code.jump_if(~self.variables[loop.going].get(), done)
            self._define(loop.counter, "int64", turn)
            if cost:
                self._spend(cost)
            self.statements(body)
            counter.set(turn.binary("add nuw nsw", 1))


def _kinds_of_memory(routine: Routine) -> list[int]:
    """A number for each memory, which is the same for those that may ever hold the same array."""
    kinds = list(range(len(routine.memories)))
    for statement in walk(routine.body):
        if isinstance(statement, Swap):
            old, new = kinds[statement.first], kinds[statement.second]
            kinds = [new if kind == old else kind for kind in kinds]
    return kinds
