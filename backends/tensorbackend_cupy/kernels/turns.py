"""Kernels made of a user's loops: each thread takes one turn of the innermost that is parallel, and runs it alone.

In the text, `mn` is memory n, `vn` value n, `wn` variable n, `xn` the thread's position on row n, and `s` the sizes.
"""

from __future__ import annotations

from itertools import takewhile
from math import prod

from tensorbackend.kernels.form import Kernel, Let, Loop, Statement, Store
from tensorbackend.kernels.launch import Launch
from tensorbackend.kernels.routine import (
    Body,
    Branch,
    Get,
    Leave,
    LoopKernel,
    Poll,
    Read,
    Repeat,
    Set,
    Start,
    Swap,
    Write,
    walk,
)
from tensorbackend_cupy.kernels import sizes
from tensorbackend_cupy.kernels.scalars import TYPES, c_type, element_type, expression, memory_type
from tensorbackend_cupy.kernels.sizes import BLOCK, Configuration, Schedule
from tensorbackend_cupy.kernels.writer import Writer

_ALIGNMENT = 16
# Threads that make arrays run in batches, which take turns at so much memory.
_SCRATCH_BYTES = 1 << 28
_TURNS_BETWEEN_POLLS = 1024
# Of statements that are written more than once.
_MOST_REPEATED, _MOST_PEELED = 256, 600
_MOST_SPECULATED = 64
_CHEAP = frozenset({"const", "add", "sub", "mul", "neg", "abs", "lt", "le", "eq", "ne", "and", "or", "not", "select"})


class Turns:
    entries = ("turns",)

    def __init__(self, kernel: LoopKernel) -> None:
        self.kernel = kernel
        lets = [statement for statement in walk(kernel.routine.body) if isinstance(statement, Let)]
        has_integers = any(let.dtype not in TYPES or let.op in ("floor_div", "floor_mod") for let in lets)
        self.headers: tuple[str, ...] = ("integers",) * has_integers

    def text(self) -> str:
        return _TurnWriter(self.kernel).whole()

    def schedule(self, launch: Launch) -> Schedule:
        kernel, count = self.kernel, prod(launch.extents)
        wide, room = sizes.is_wide(launch, [kernel.rows]), sizes.ceil_divide(launch.params[-1], _ALIGNMENT) * _ALIGNMENT
        each = room * len(kernel.cells)
        batch = min(max(_SCRATCH_BYTES // each, BLOCK), count) if each else count
        words = [*sizes.launch_words(launch), *sizes.nest_words(launch, kernel.rows, 1, wide), wide, room]
        calls = []
        for first in range(0, count, batch):
            threads = min(batch, count - first)
            grid = (sizes.ceil_divide(threads, BLOCK),)
            calls.append(Configuration("turns", grid, (sizes.structure([*words, first, threads]),)))
        return Schedule(tuple(calls), batch * each if kernel.cells else None)


class _SerialWriter(Writer):
    """A whole kernel as a function for one thread, which visits its points in order."""

    def function(self, name: str) -> str:
        kernel = self.kernel
        self.structure(f"{name}_sizes", sizes.launch_fields(kernel))
        with self.block(f"DEVICE void {name}({self.parameters(f'const {name}_sizes& s')})"):
            self.line("typedef i64 I;")
            self.apply_offsets()
            for statement in (Loop(kernel.rows, kernel.body),) if kernel.rows else kernel.body:
                self.statement(statement)
        return self.text

    def statement(self, statement: Statement, live: str | None = None) -> None:
        if not (isinstance(statement, Store) and statement.combine):
            super().statement(statement, live)
            return
        access = self.kernel.accesses[statement.access]
        with self.block(f"if ({self.condition(statement, live) or 'true'})"):
            self.line(f"auto at = ({memory_type(access)}*)({self.address(statement)});")
            for part, value in enumerate(statement.values):
                self.line(f"at[{part}] = {statement.combine.title()}::join(at[{part}], v{value});")


class _TurnWriter(Writer):
    kernel: LoopKernel

    def __init__(self, kernel: LoopKernel) -> None:
        super().__init__(kernel)
        self._routine = kernel.routine
        self._dtypes: dict[int, str] = {}
        self._functions: dict[Kernel, str] = {}

    def whole(self) -> str:
        kernel = self.kernel
        fields = [
            *sizes.launch_fields(kernel),
            sizes.nest_field("rows", kernel.rows),
            "i64 is_wide, room, first, count;",
        ]
        self.structure("Sizes", fields)
        # No memory that is written overlaps another.
        shared = [f"m{1 + number}" for number in range(kernel.routine.arguments)]
        numbers = {name: element_type(x) for name, x in zip(shared, kernel.accesses, strict=False) if x.by_value}
        others = ["status"] * kernel.can_fail + ["scratch"] * bool(kernel.cells)
        parameters = [*[f"char* __restrict__ {name}" for name in shared], *[f"char* {name}" for name in others]]
        with self.block(f"DEVICE void turn({', '.join([*parameters, 'const Sizes& s'])})"):
            self.line("const i64 thread = i64(blockIdx.x) * BLOCK + threadIdx.x;", "if (thread >= s.count) return;")
            self.line(*(f"{name} += s.offset{number};" for number, name in enumerate(shared) if name not in numbers))
            self._find_turn()
            self._declare()
            body = self._routine.body
            end = 1 + next(at for at, statement in enumerate(body) if isinstance(statement, Repeat))
            self._statements(body[:end])
            if body[end:]:
                with self.block("if (s.first + thread == s.rows.count - 1)"):
                    self._statements(body[end:])
        self.line("")
        declared = "".join(f"{numbers.get(name, 'char*')} {name}, " for name in shared + others)
        with self.block(f"ENTRY void turns({declared}const Sizes s)"):
            self.line(f"turn({''.join(f'(char*)&{x}, ' if x in numbers else f'{x}, ' for x in shared + others)}s);")
        functions = [_SerialWriter(inner).function(name) for inner, name in self._functions.items()]
        return "\n".join(["#pragma nv_diag_suppress 177, 550  // Not every value is used.\n", *functions, self.text])

    def _find_turn(self) -> None:
        """Neighbouring threads take neighbouring turns of the innermost loop."""
        rows = self.kernel.rows
        self.line(f"i64 x0 = s.first + thread{''.join(f', x{row}' for row in rows[1:])};")
        for heading, index in (("if (s.is_wide)", "i64"), ("else", "i32")) if rows[1:] else ():
            with self.block(heading):
                self.line(f"{index} rest = {index}(x0);")
                self.line(*(f"x{row} = take_digit(rest, s.rows.by[{row}]);" for row in rows[:0:-1]), "x0 = rest;")

    def _declare(self) -> None:
        cells = self.kernel.cells
        for place, cell in enumerate(cells):
            self.line(f"char* m{cell} = scratch + (thread * {len(cells)} + {place}) * s.room;")
        for memory, size in enumerate(self._routine.memories):
            if size is not None:
                self.line(f"alignas({_ALIGNMENT}) char m{memory}[{size}];")
        self.line(*(f"{c_type(dtype)} w{number}(0);" for number, dtype in enumerate(self._routine.variables)))

    def _statements(self, body: Body) -> None:
        for statement in body:
            match statement:
                case Let(result, dtype):
                    self._define(result, dtype, expression(statement, self._dtypes))
                case Read(result, dtype, memory, offset):
                    self._define(result, dtype, _element(dtype, memory, offset))
                case Write(value, dtype, memory, offset):
                    self.line(f"{_element(dtype, memory, offset)} = v{value};")
                case Get(result, variable):
                    self._define(result, self._routine.variables[variable], f"w{variable}")
                case Set(variable, value):
                    self.line(f"w{variable} = v{value};")
                case Swap(first, second):
                    self.line(f"{{ char* held = m{first}; m{first} = m{second}; m{second} = held; }}")
                case Branch(condition, if_true, if_false):
                    if _is_light(if_true):
                        # As the right side of an `and` is. Later code can then use its values again.
                        self._statements(tuple([each for each in if_true if isinstance(each, Let)]))
                        if_true = tuple([each for each in if_true if not isinstance(each, Let)])
                    with self.block(f"if (v{condition})"):
                        self._statements(if_true)
                    if if_false:
                        with self.block("else"):
                            self._statements(if_false)
                case Repeat():
                    self._repeat(statement)
                case Start():
                    self._start(statement)
                case Leave():
                    self.line("atomicMax((int*)status, 1);", "return;")
                case _:
                    assert isinstance(statement, Poll), statement

    def _define(self, number: int, dtype: str, value: str) -> None:
        self._dtypes[number] = dtype
        self.line(f"const {c_type(dtype)} v{number} = {value};")

    def _repeat(self, loop: Repeat) -> None:
        kernel, counter = self.kernel, f"v{loop.counter}"
        self._dtypes[loop.counter] = "int64"
        tests = [f"{counter} < v{loop.length}"] * (loop.length is not None)
        test = " && ".join(tests + [f"w{loop.going}"] * (loop.going is not None)) or "true"
        if loop.counter in kernel.loops:
            row = kernel.loops.index(loop.counter)
            if kernel.covered[row]:
                self._turn(loop, f"if (const i64 {counter} = x{row}; {test})")
            else:
                self.line("#pragma unroll 1")
                self._turn(loop, f"for (i64 {counter} = x{row}; {test}; {counter} += s.extent{row})")
        elif self._changes_types(loop):
            with self.block("do", "} while (false);"):
                self._turn(loop, f"if (const i64 {counter} = 0; {test})")
                self.line("else break;")
                self._turn(loop, f"for (i64 {counter} = 1; {test}; ++{counter})")
        else:
            self._turn(loop, f"for (i64 {counter} = 0; {test}; ++{counter})")

    def _changes_types(self, loop: Repeat) -> bool:
        """Whether it is a short innermost loop that carries flags, so that its first turn is best written apart.

        After `x = 0.0`, a flag says that `x` is still Python's float, and each sum is made for both types. From the
        second turn on, the compiler then sees that the flag is false.
        """
        inside = list(walk(loop.body))
        carried = [each.variable for each in takewhile(lambda each: isinstance(each, Get), loop.body)]  # type: ignore[union-attr]
        has_flags = any(self._routine.variables[variable] == "bool" for variable in carried if variable != loop.going)
        return has_flags and len(inside) <= _MOST_PEELED and not any(isinstance(each, Repeat) for each in inside)

    def _turn(self, loop: Repeat, heading: str) -> None:
        with self.block(heading):
            if self.kernel.can_fail and (loop.length is None or loop.going is not None):
                # Python would never have begun a turn after one that fails, so this one need not end by itself.
                is_due = f"(v{loop.counter} & {_TURNS_BETWEEN_POLLS - 1}) == {_TURNS_BETWEEN_POLLS - 1}"
                self.line(f"if ({is_due} && *(volatile int*)status) return;")
            if loop.going is None:
                self._statements(loop.body)
            else:
                self._until_stopped(loop.body, loop.going, _MOST_REPEATED)

    def _until_stopped(self, body: Body, going: int, budget: int) -> None:
        """A `while` or a `break` is a branch whose arms set flags, and then a few statements that look at those.

        With these repeated in each arm, the compiler finds the plain loop, and moves loads out of it.
        """
        at = max([at for at, statement in enumerate(body) if not isinstance(statement, Let | Get | Set)], default=0)
        branch, tail = body[at] if body else None, body[at + 1 :]
        if not isinstance(branch, Branch) or branch.is_rare or len(tail) >= budget:
            self._statements(body)
            self.line(f"if (!w{going}) break;")
            return
        self._statements(body[:at])
        for heading, arm in (f"if (v{branch.condition})", branch.if_true), ("else", branch.if_false):
            with self.block(heading):
                self._until_stopped(arm + tail, going, budget // 2)

    def _start(self, start: Start) -> None:
        assert isinstance(start.work, Kernel)
        name = self._functions.setdefault(start.work, f"kernel{len(self._functions)}")
        words = [
            *start.extents,
            *[word for span in start.spans for word in (span.offset, *span.strides)],
            *start.params,
        ]
        memories = "".join(f"m{span.memory}, " for span in start.spans)
        self.line(f"{name}({memories}{{{', '.join(f'v{word}' for word in words)}}});")


def _is_light(arm: Body) -> bool:
    """Whether it only sets variables, by a little arithmetic that is safe on any values."""
    is_cheap = [isinstance(each, Set) or (isinstance(each, Let) and each.op in _CHEAP) for each in arm]
    return all(is_cheap) and len(arm) <= _MOST_SPECULATED


def _element(dtype: str, memory: int, offset: int) -> str:
    return f"(({'u8' if dtype == 'bool' else TYPES[dtype]}*)m{memory})[v{offset}]"
