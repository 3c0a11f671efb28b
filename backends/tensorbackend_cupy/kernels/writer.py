"""Writes the statements of a kernel as CUDA.

In the text, `mn` is the memory of access n, `vn` is value n, `xn` the position on axis n, `s` the sizes, and `I` the
index type. A thread visits a chunk of `LANES` neighbouring points at a time. To keep the code free of branches, lanes
past the end are computed too, and only their effects are skipped.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import resources

from tensorbackend.kernels.form import FUNCTIONS, Kernel, Let, Load, Loop, Statement, Store, walk
from tensorbackend_cupy.kernels.scalars import (
    TYPES,
    accumulator,
    element_type,
    expression,
    memory_type,
)

_VECTOR_BYTES = 16
# A body is built once for each lane. Past this cost a thread has enough to do, and lanes would only slow the build.
_LANE_BUDGET = 400
_FUNCTION_COST, _ACCESS_COST = 20, 6


@cache
def header(name: str) -> str:
    """The text of one of the .cuh files in this package."""
    return resources.files(__package__).joinpath(f"{name}.cuh").read_text("utf-8")


def cost(body: tuple[Statement, ...]) -> int:
    """Roughly how many instructions `body` is."""
    ops = [statement.op for statement in walk(body) if isinstance(statement, Let)]
    accesses = sum(isinstance(statement, Load | Store) for statement in walk(body))
    return sum(_FUNCTION_COST if op in FUNCTIONS else op != "const" for op in ops) + accesses * _ACCESS_COST


def lanes_for(kernel: Kernel, axis: int, body: tuple[Statement, ...]) -> int:
    """How many points along `axis` make a chunk: enough for 16 bytes of the widest element, if `body` is light."""
    accesses = [kernel.accesses[statement.access] for statement in body if isinstance(statement, Load | Store)]
    # Strided elements are fetched one by one whatever their width, and four then share the cost of a step.
    widths = [min(a.itemsize, _VECTOR_BYTES if a.contiguous == axis else 4) for a in accesses if axis in a.axes]
    lanes, each = _VECTOR_BYTES // max(widths, default=_VECTOR_BYTES), cost(body)
    while lanes > 1 and lanes * each > _LANE_BUDGET:
        lanes //= 2
    return lanes


def index_widths(kernel: Kernel) -> tuple[int, ...]:
    """The bits of the index in each entry point. Beside heavy arithmetic a narrow one would only slow the build."""
    return (32, 64) if kernel.axis_count and cost(kernel.body) <= _LANE_BUDGET else (64,)


def is_plain(statement: Load | Store) -> bool:
    """Whether the strides alone say which element every point touches."""
    return statement.offset is None and statement.mask is None


def is_packed(kernel: Kernel, statement: Load | Store, axis: int) -> bool:
    """Whether a chunk along `axis` touches neighbouring elements."""
    return is_plain(statement) and kernel.accesses[statement.access].contiguous == axis


class Writer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._lines: list[str] = []
        self._depth = 0

    @property
    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    def line(self, *lines: str) -> None:
        self._lines += ("    " * self._depth + line if line else "" for line in lines)

    @contextmanager
    def block(self, opening: str = "", closing: str = "}") -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line(closing)

    def structure(self, name: str, fields: Sequence[str]) -> None:
        with self.block(f"struct {name}", "};"):
            self.line(*fields)
        self.line("")

    def parameters(self, *others: str) -> str:
        """The parameters of an entry point: one for each access, then `others`."""
        accesses = enumerate(self.kernel.accesses)
        memory = [f"{element_type(access) if access.by_value else 'char*'} m{number}" for number, access in accesses]
        return ", ".join([*memory, *others])

    def entry(self, name: str, function: str, *others: str, kind: str = "ENTRY") -> None:
        """An entry point that hands its arguments to `function`."""
        arguments = [f"m{number}" for number in range(len(self.kernel.accesses))]
        arguments += (other.split()[-1] for other in others)
        self.line("")
        with self.block(f"{kind} void {name}({self.parameters(*others)})"):
            self.line(f"{function}({', '.join(arguments)});")

    def apply_offsets(self) -> None:
        accesses = enumerate(self.kernel.accesses)
        self.line(*(f"m{number} += s.offset{number};" for number, access in accesses if not access.by_value))

    def positions(self, axes: Sequence[int], nest: str, number: str, last: str = "") -> None:
        """Find the position on each axis of a `Nest`'s point `number`. That on the last may get another name."""
        if not axes:
            return
        names = [f"x{axis}" for axis in axes]
        names[-1] = last or names[-1]
        self.line(f"I {names[0]} = {number};")
        for place in range(len(axes) - 1, 0, -1):
            self.line(f"const I {names[place]} = take_digit({names[0]}, s.{nest}.by[{place}]);")

    def find_chunk(self, loop: Loop, nest: str) -> None:
        """Find where chunk number `chunk` of the loop starts, and the `count` of its points."""
        axis = loop.axes[-1]
        self.positions(loop.axes, nest, "chunk", last="along")
        self.line(
            f"const I first = along * LANES, x{axis} = first;",
            f"const int count = int(least<I>(LANES, I(s.extent{axis}) - first));",
        )

    def chunk(self, loop: Loop, nest: str, held: Collection[int] = (), live: str | None = None) -> None:
        """Run the loop's body on the points of chunk number `chunk`, and feed its reductions.

        For each of the accesses in `held`, the chunk is already in `held<access>[n]`. Where `live` is false, nothing
        takes effect.
        """
        axis = loop.axes[-1]
        self.find_chunk(loop, nest)
        self.line(f"const int kept = {f'{live} ? count : 0' if live else 'count'};")
        packed = [s for s in loop.body if isinstance(s, Load | Store) and is_packed(self.kernel, s, axis)]
        names = {statement: f"pack{number}" for number, statement in enumerate(packed)}
        for statement, name in names.items():
            if isinstance(statement, Load):
                value = f"held{statement.access}[n]" if statement.access in held else self.load_pack(statement)
                self.line(f"const auto {name} = {value};")
            else:
                self.line(f"{self.pack_type(statement)} {name};")
        self.line("#pragma unroll")
        with self.block("for (int lane = 0; lane < LANES; ++lane)"):
            self.line(f"const I x{axis} = first + least(lane, count - 1);")
            for each in loop.body:
                if isinstance(each, Load | Store) and each in names:
                    self._lane_of_pack(each, names[each])
                else:
                    self.statement(each, "lane < kept")
            self.line(*(f"r{r.result}.take(v{r.value}, lane < kept);" for r in loop.reductions))
        for statement, name in names.items():
            if isinstance(statement, Store):
                self.line(f"store<{self._shape(statement)}, LANES>({self.address(statement)}, {name}, kept);")

    def pack_type(self, statement: Load | Store) -> str:
        return f"Pack<{self._shape(statement)} * LANES>"

    def load_pack(self, load: Load) -> str:
        return f"load<{self._shape(load)}, LANES>({self.address(load)}, count)"

    def statement(self, statement: Statement, live: str | None = None) -> None:
        """One thread runs all of it. Where `live` is false it stores nothing, and gathers nothing."""
        if isinstance(statement, Let):
            self.line(
                f"const {TYPES[statement.dtype]} v{statement.result} = {expression(statement, self.kernel.dtypes)};"
            )
        elif isinstance(statement, Load):
            self._load(statement, live)
        elif isinstance(statement, Store):
            call = f"store<{self._shape(statement)}>({self.address(statement)}, {self.element(statement)});"
            condition = self.condition(statement, live)
            self.line(f"if ({condition}) {call}" if condition else call)
        else:
            self._serial_loop(statement, live)

    def address(self, statement: Load | Store) -> str:
        return " + ".join([f"m{statement.access}", *self.byte_offsets(statement)])

    def byte_offsets(self, statement: Load | Store) -> list[str]:
        """The terms that lead from the start of an access to the statement's element."""
        terms = [f"({strided})"] if (strided := self.strided_offset(statement.access)) else []
        if statement.offset is not None:
            size = self.kernel.accesses[statement.access].itemsize
            terms.append(f"mul(v{statement.offset}, i64({size}))")
        return terms

    def strided_offset(self, number: int) -> str:
        access = self.kernel.accesses[number]
        return " + ".join(
            f"x{axis} * {access.itemsize if axis == access.contiguous else f'I(s.stride{number}_{axis})'}"
            for axis in access.axes
        )

    def element(self, store: Store) -> str:
        return f"{{{{{', '.join(f'v{value}' for value in store.values)}}}}}"

    def condition(self, statement: Load | Store, live: str | None) -> str:
        return " && ".join(filter(None, [live, None if statement.mask is None else f"v{statement.mask}"]))

    def unpack(self, load: Load, pack: str, start: str = "") -> None:
        """Define the results of `load` as the parts of `pack` from `start` on."""
        dtype = TYPES[self.kernel.accesses[load.access].dtype]
        self.line(
            *(f"const {dtype} v{result} = {pack}.part[{start}{part}];" for part, result in enumerate(load.results))
        )

    def _load(self, load: Load, live: str | None) -> None:
        access, name = self.kernel.accesses[load.access], f"element{load.results[0]}"
        value = f"m{load.access}" if access.by_value else f"load<{self._shape(load)}>({self.address(load)})"
        if condition := self.condition(load, None if load.offset is None else live):
            self.line(f"{element_type(access)} {name} = {{}};", f"if ({condition}) {name} = {value};")
        else:
            self.line(f"const auto {name} = {value};")
        self.unpack(load, name)

    def _lane_of_pack(self, statement: Load | Store, pack: str) -> None:
        start = f"{self.kernel.accesses[statement.access].parts} * lane + "
        if isinstance(statement, Load):
            self.unpack(statement, pack, start)
        else:
            self.line(*(f"{pack}.part[{start}{part}] = v{value};" for part, value in enumerate(statement.values)))

    def _serial_loop(self, loop: Loop, live: str | None) -> None:
        self.line(*map(accumulator, loop.reductions))
        with self.block():
            self.before_loop(loop)
            heads = [f"for (I x{axis} = 0; x{axis} < I(s.extent{axis}); ++x{axis})" for axis in loop.axes]
            with self.block(" ".join(heads)):
                for statement in loop.body:
                    self.statement(statement, live)
                self.line(*(f"r{r.result}.take(v{r.value});" for r in loop.reductions))
                self.settle(loop, every=8)
        self.line(*(f"const {TYPES[r.dtype]} v{r.result} = r{r.result}.result();" for r in loop.reductions))

    def before_loop(self, loop: Loop) -> None:
        """Comes just before the `for` of a loop whose body ends in `settle`."""
        self.line(*["u32 steps = 0;"] * bool(loop.reductions), "#pragma unroll 1")

    def settle(self, loop: Loop, every: int) -> None:
        if loop.reductions:
            with self.block(f"if (++steps % {every} == 0)"):
                self.line(*(f"r{reduction.result}.settle();" for reduction in loop.reductions))

    def _shape(self, statement: Load | Store) -> str:
        access = self.kernel.accesses[statement.access]
        return f"{memory_type(access)}, {access.parts}"
