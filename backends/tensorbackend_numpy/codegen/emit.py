"""Write a scheduled kernel as a function that runs one tile.

Its `frame` holds a pointer for each access, one to saved totals for each top loop, and the tile's origin on each axis.
Its `numbers` are, in order: each axis's extent; each axis's block, which is the most that a tile spans; each access's
strides; the kernel's parameters; whether stores stream past the cache; a `Phase` for each top loop; and, if totals are
saved, the bytes in a plane of them and their stride along each row.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from tensorbackend.kernels.form import FLOATS, SHORT_SUM, Let, Load, Loop, Statement, Store
from tensorbackend_numpy.codegen import arithmetic, memory
from tensorbackend_numpy.codegen.division import divide
from tensorbackend_numpy.codegen.memory import Addresses, Lanes
from tensorbackend_numpy.codegen.nests import Edge, Nest, Schedule, Walk, edges_of, levels, rows_of
from tensorbackend_numpy.codegen.speculation import Retry, speculated, uses_in
from tensorbackend_numpy.codegen.totals import RUN, Total, across_lanes, is_float_sum, plane_count
from tensorbackend_numpy.codegen.widths import vector_widths
from tensorbackend_numpy.native.ir import Function, Module, Value, Variable
from tensorbackend_numpy.native.machine import Processor

# Each copy of a math function takes milliseconds to compile.
_MOST_INLINED = 6
_ROWS_AHEAD, _BYTES_AHEAD = 6, 256


class Phase(NamedTuple):
    """What a step does at one top loop. Saving totals lets a loop be cut into parts, which later steps join."""

    runs: bool
    joins: int
    """How many saved totals to add to the loop's own."""
    saves: bool
    """Save the totals and go on to the next row."""


def kernel_module(schedule: Schedule, processor: Processor) -> Module:
    module = Module()
    with module.function("kernel", "ptr", "ptr") as code:
        _Writer(code, schedule, processor).write()
    return module


class _Span(NamedTuple):
    """Positions along one axis that run at one vector width, or as scalars if that is 0."""

    start: Value
    stop: Value
    step: Value
    width: int
    is_masked: bool = False
    edges: tuple[Edge, ...] = ()
    """None of them lies inside a vector."""


class _Writer:
    def __init__(self, code: Function, schedule: Schedule, processor: Processor) -> None:
        self.code, self.schedule, self.processor = code, schedule, processor
        self.kernel = kernel = schedule.kernel
        self.rows = rows_of(kernel)
        self.walks = dict(zip(self.rows.all(), schedule.walks, strict=True))
        self.uses = uses_in(kernel)
        self.is_copy = len(self.rows.transfers) == len(kernel.body)
        self.inlines = self.rows.calls <= _MOST_INLINED
        self.loaded = {transfer.access for transfer in self.rows.transfers if isinstance(transfer, Load)}
        self.stored = {transfer.access for transfer in self.rows.transfers if isinstance(transfer, Store)}
        has_dense_load = any(kernel.accesses[index].contiguous is not None for index in self.loaded)
        self.reads_across_tiles = bool(schedule.tabled) and has_dense_load
        revisits = [loop for loop in self.rows.children[1:] if loop.reductions and self.walks[self.rows].order]
        self.busiest = max(revisits, key=lambda loop: loop.instructions, default=None)

        frame, self.numbers = code.arguments
        self.saved = frame.word(len(kernel.accesses))
        origins = self.saved.word(len(self.rows.children))
        words = (self.numbers[index] for index in itertools.count())
        extents = [next(words) for _ in range(kernel.axis_count)]
        self.origins = [origins[axis] for axis in range(kernel.axis_count)]
        self.counts = [(extent - self.origins[axis]).at_most(next(words)) for axis, extent in enumerate(extents)]
        self.strides = [{axis: next(words) for axis in access.axes} for access in kernel.accesses]
        self.params = [next(words) for _ in range(kernel.param_count)]
        self.streams = next(words).ne(0) if processor.is_x86 else None
        self.phases = self.numbers.word(2 * kernel.axis_count + sum(map(len, self.strides)) + kernel.param_count + 1)

        # The point being written. `_at` changes these and puts them back.
        self.places = [Addresses(frame.pointer(index)) for index in range(len(kernel.accesses))]
        self.positions = list(self.origins)
        self.lanes: Lanes | None = None
        self.values: dict[int, Value] = {}

    def write(self) -> None:
        self._nest(self.rows, [])
        if self.streams is not None:
            with self.code.when(self.streams):
                self.code.call("llvm.x86.sse.sfence")

    def _nest(self, nest: Nest, totals: list[Total]) -> None:
        walk = self.walks[nest]
        statements = levels(nest, walk.order)

        def run(depth: int) -> None:
            """Everything inside the first `depth` axes."""
            self._statements(nest, statements[depth])
            if depth == len(walk.order):
                return
            axis = walk.order[depth]
            spans = self._spans(nest, walk, axis)
            edges = edges_of(nest, axis) if not totals and len(spans) == 2 else ()
            for span in self._around(edges, axis, *spans) if edges else spans:
                if totals and depth + 1 == len(walk.order):
                    self._reduce(nest, span, totals, lambda: run(depth + 1))
                else:
                    with self.code.range(span.start, span.stop, span.step) as position, self._at(axis, position, span):
                        run(depth + 1)

        run(0)
        if not walk.order:
            for total in totals:
                total.add(self.values[total.reduction.value])

    def _around(self, edges: tuple[Edge, ...], axis: int, wide: _Span, tail: _Span) -> Iterator[_Span]:
        """Those two spans again and again: each wide vector that has an edge inside it is left to the narrow ones."""
        code, done = self.code, Variable(wide.start)
        places = [self._let(edge.bound) + edge.shift - self.origins[axis] for edge in edges]
        with code.forever() as end:
            start, stop = done.get(), wide.stop
            for place in places:
                is_ahead = (place > start) & (place & wide.width - 1).ne(0)
                stop = is_ahead.select(stop.at_most(place & -wide.width), stop)
            yield wide._replace(start=start, stop=stop, edges=edges)
            done.set((stop + wide.width).at_most(tail.stop))
            yield tail._replace(start=stop, stop=done.get())
            code.jump_if(done.get().eq(tail.stop), end)

    def _spans(self, nest: Nest, walk: Walk, axis: int) -> list[_Span]:
        """Wide vectors as far as they go, then narrow masked ones."""
        code, count = self.code, self.counts[axis]
        if axis != walk.vector:
            return [_Span(code.constant(0), count, code.constant(1), 0)]
        wide, narrow = vector_widths(nest, axis, self.processor)
        split = count & -wide if wide else code.constant(0)
        step = code.constant(narrow)
        if axis == walk.order[-1] and any(map(is_float_sum, nest.reductions)):
            is_short = count < SHORT_SUM
            split, step = is_short.select(code.constant(0), split), is_short.select(code.constant(1), step)
        tail = _Span(split, count, step, narrow, is_masked=True)
        return [_Span(code.constant(0), split, code.constant(wide), wide), tail] if wide else [tail]

    def _reduce(self, nest: Nest, span: _Span, totals: list[Total], body: Callable[[], None]) -> None:
        """The innermost axis of a loop with reductions, in runs that are each added to the totals."""
        code, walk, reductions = self.code, self.walks[nest], nest.reductions
        width = span.width or (self.lanes.width if self.lanes else 0)
        stores = any(isinstance(transfer, Store) for transfer in nest.transfers)
        searches = walk.vector is not None and not stores and all(each.dtype == "bool" for each in reductions)
        with self._runs(span, RUN if searches or any(map(is_float_sum, reductions)) else None) as (start, stop):
            if searches:
                # Once `any` or `all` has its answer, the rest of the loop is not read.
                code.jump_if(reduce(operator.and_, [total.is_decided() for total in totals]), decided := code.name())
            identities = [arithmetic.identity(code, each.combine, each.dtype) for each in reductions]
            runs = [Variable(identity.spread(width)) for identity in identities]
            with code.range(start, stop, span.step) as position, self._at(walk.order[-1], position, span):
                body()
                if nest is self.busiest and span.width and not span.is_masked:
                    self._prefetch_next_row(span.width)
                for reduction, run, identity in zip(reductions, runs, identities, strict=True):
                    value = self.values[reduction.value]
                    if walk.vector is not None and self.lanes is not None and self.lanes.live is not None:
                        value = self.lanes.live.select(value, identity)
                    run.set(arithmetic.combine(reduction.combine, reduction.dtype, run.get(), value))
            for total, run in zip(totals, runs, strict=True):
                total.add(run.get() if walk.vector is None else across_lanes(total.reduction, run.get()))
        if searches:
            code.place(decided)

    @contextmanager
    def _runs(self, span: _Span, steps: int | None) -> Iterator[tuple[Value, Value]]:
        """The start and stop of each run of so many steps, or of the whole span."""
        if steps is None:
            yield span.start, span.stop
            return
        with self.code.range(span.start, span.stop, span.step * steps) as start:
            yield start, (start + span.step * steps).at_most(span.stop)

    def _prefetch_ahead(self, load: Load) -> None:
        """Hardware foresees long runs only, so ask for what comes after a run that may be short."""
        access, place = self.kernel.accesses[load.access], self.places[load.access]
        order = self.walks[self.rows].order
        if self.lanes is None or not place.adjacent or load.offset is not None or self.schedule.tabled:
            return
        walks_columns = order[-1:] == (self.lanes.axis,) and not set(access.axes) <= set(self.kernel.rows)
        if walks_columns:
            memory.prefetch(access, place.base + _BYTES_AHEAD, self.lanes.width)
        elif self.is_copy and len(order) > 1 and order[-2] in access.axes:
            memory.prefetch(access, place.base + self.strides[load.access][order[-2]] * _ROWS_AHEAD, self.lanes.width)

    def _prefetch_next_row(self, width: int) -> None:
        """Memory is idle while a loop revisits a row, so fetch the next one, and the place for this one's results."""
        row = self.walks[self.rows].order[-1]
        for index, access in enumerate(self.kernel.accesses):
            if row in access.axes and self.places[index].adjacent:
                base = self.places[index].base
                memory.prefetch(access, base if index in self.stored else base + self.strides[index][row], width)

    @contextmanager
    def _at(self, axis: int, position: Value, span: _Span) -> Iterator[None]:
        """Move the point to `position` along `axis`."""
        outside = self.places, self.positions, self.lanes
        self.positions = [*self.positions[:axis], self.origins[axis] + position, *self.positions[axis + 1 :]]
        lanes = [self.code.constant(lane) for lane in range(span.width)]
        if span.is_masked:
            left = (span.stop - position).at_most(span.step)
            lanes = [(left - 1).at_most(lane) for lane in lanes]
            live = self.code.iota(span.width, "i32") < left.convert("trunc", "i32")
            self.lanes = Lanes(axis, span.width, live, left.eq(span.width))
        elif span.width:
            self.lanes = Lanes(axis, span.width, even=frozenset(edge.comparison for edge in span.edges))
        self.places = [self._moved(index, axis, position, lanes) for index in range(len(self.places))]
        yield
        self.places, self.positions, self.lanes = outside

    def _moved(self, index: int, axis: int, position: Value, lanes: list[Value]) -> Addresses:
        access, place = self.kernel.accesses[index], self.places[index]
        if axis not in access.axes:
            return place
        stride = self.strides[index][axis]
        if (index, axis) in self.schedule.tabled:
            table = stride.convert("inttoptr", "ptr").word(position)
            if lanes:
                return place._replace(offsets=[table[lane] for lane in lanes])
            return place._replace(base=place.base + table[0])
        if axis == access.contiguous:
            base = place.base + position * access.itemsize
            return place._replace(base=base, adjacent=place.adjacent or bool(lanes))
        offsets = [stride * lane for lane in lanes] or place.offsets
        return place._replace(base=place.base + position * stride, offsets=offsets)

    def _statements(self, nest: Nest, statements: list[Statement]) -> None:
        loops = iter(nest.children)
        finished = self.code.name()
        for statement in speculated(statements, self.uses) if self.processor.has_fma else statements:
            if isinstance(statement, Loop):
                self._loop(next(loops), finished if nest is self.rows else None)
            elif isinstance(statement, Retry):
                self._retry(statement)
            else:
                self._statement(statement)
        self.code.place(finished)

    def _statement(self, statement: Let | Load | Store) -> None:
        if isinstance(statement, Let):
            self.values[statement.result] = self._let(statement)
        else:
            self._transfer(statement)

    def _retry(self, retry: Retry) -> None:
        before, guesses = dict(self.values), [self.values[value] for value in retry.results]
        results = dict(zip(retry.results, map(Variable, guesses), strict=True))
        is_nan = reduce(operator.or_, [guess.binary("fcmp uno", guess, "i1") for guess in guesses])
        if is_nan.lanes:
            is_nan = self.code.call(f"llvm.vector.reduce.or.{is_nan.mangled}", is_nan, returns="i1")
        with self.code.when(is_nan, is_rare=True):
            for statement in retry.statements:
                self._statement(statement)
            for value, result in results.items():
                result.set(self.values[value])
        self.values = before | {value: result.get() for value, result in results.items()}

    def _let(self, let: Let) -> Value:
        if let.op == "const":
            return arithmetic.constant(self.code, let.dtype, let.literal)
        if let.op == "param":
            return self.params[let.literal]
        if let.op == "index":
            position = self.positions[let.literal]
            is_across = self.lanes is not None and self.lanes.axis == let.literal
            return position + self.code.iota(self.lanes.width) if self.lanes and is_across else position
        operands = [self.values[operand] for operand in let.operands]
        if self.lanes is not None and let.result in self.lanes.even:
            operands = [self.positions[self.lanes.axis] if operand.lanes else operand for operand in operands]
        if arithmetic.is_call(let):
            return arithmetic.call(let.op, let.dtype, operands, self.processor, self.inlines)
        is_division = let.op in ("div", "rem") and let.dtype not in FLOATS
        if is_division and operands[1].lanes and self.lanes is not None and self.lanes.live is not None:
            operands[1] = self.lanes.live.select(operands[1], operands[1].like(1))
        if is_division and any(operand.lanes for operand in operands):
            return divide(let.op, let.dtype, *operands)
        return arithmetic.apply(let.op, let.dtype, self.kernel.dtypes[let.operands[-1]], operands)

    def _transfer(self, transfer: Load | Store) -> None:
        access, place = self.kernel.accesses[transfer.access], self.places[transfer.access]
        mask = None if transfer.mask is None else self.values[transfer.mask]
        if transfer.offset is not None:
            offset = self.values[transfer.offset] * access.itemsize
            place = place._replace(indices=offset) if offset.lanes else place._replace(base=place.base + offset)
        if self.reads_across_tiles and place.adjacent:
            # A tile is walked downwards, so each row's next cache lines are wanted long after these.
            self.code.prefetch(place.base + 2 * memory.CACHE_LINE)
        if isinstance(transfer, Load):
            self._prefetch_ahead(transfer)
            load = memory.load_window if transfer.offset is not None and place.adjacent else memory.load
            self.values.update(zip(transfer.results, load(access, place, self.lanes, mask), strict=True))
        elif transfer.combine is not None and mask is not None and not mask.lanes:
            # A branch is foreseen, where a choice of address would hold up the load.
            with self.code.when(mask):
                self._store(transfer, place, None)
        else:
            self._store(transfer, place, mask)

    def _store(self, transfer: Store, place: Addresses, mask: Value | None) -> None:
        access = self.kernel.accesses[transfer.access]
        parts = [self.values[value] for value in transfer.values]
        if transfer.combine is not None:
            assert access.parts == 1 or transfer.combine == "sum"
            old = memory.load(access, place, self.lanes, mask)
            parts = [arithmetic.combine(transfer.combine, access.dtype, *pair) for pair in zip(old, parts, strict=True)]
        memory.store(access, place, self.lanes, mask, parts, None if transfer.access in self.loaded else self.streams)

    def _loop(self, nest: Nest, next_row: str | None) -> None:
        """`next_row` is given for a top loop, which has a `Phase`."""
        code = self.code
        totals = [Total(code, reduction, self.lanes.width if self.lanes else 0) for reduction in nest.reductions]
        runs = code.constant(1, "i1") if next_row is None else self._phase(nest)[0].ne(0)
        for axis in nest.axes:
            runs &= self.counts[axis] > 0
        with code.when(runs):
            self._nest(nest, totals)
        if next_row is not None:
            self._join_and_save(nest, totals, next_row)
        self.values.update({total.reduction.result: total.result() for total in totals})

    def _phase(self, nest: Nest) -> Value:
        return self.phases.word(len(Phase._fields) * self.rows.children.index(nest))

    def _join_and_save(self, nest: Nest, totals: list[Total], next_row: str) -> None:
        code, phase = self.code, self._phase(nest)
        layout = self.phases.word(len(Phase._fields) * len(self.rows.children))

        def each_total(part: Value | int, act: Callable[[Total, list[Value], Value], None]) -> None:
            counts = [plane_count(total.reduction) for total in totals]
            first = self.saved.pointer(self.rows.children.index(nest)) + layout[0] * part * sum(counts)
            planes = (first + layout[0] * plane for plane in itertools.count())
            row = code.constant(0)
            for index, axis in enumerate(self.kernel.rows):
                row += self.positions[axis] * layout[1 + index]
            for total, count in zip(totals, counts, strict=True):
                act(total, list(itertools.islice(planes, count)), row)

        if totals:
            with code.range(0, phase[1]) as part:
                each_total(part, Total.add_saved)
        with code.when(phase[2].ne(0)):
            each_total(0, Total.save)
            code.jump(next_row)
