"""Kernels whose points may store to the same element.

The outcome must be that of visiting the points in order. For wide integers, order makes no difference and atomic
instructions do. Otherwise each point notes its target and value, a stable sort brings together those that collide,
and one thread applies each such run from first to last. That gives NumPy's bits for every dtype.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorbackend.kernels.form import Kernel, Store
from tensorbackend.kernels.launch import Launch
from tensorbackend_cupy.kernels import sizes
from tensorbackend_cupy.kernels.scalars import TYPES, element_type
from tensorbackend_cupy.kernels.sizes import BLOCK, Configuration, Schedule, ceil_divide
from tensorbackend_cupy.kernels.writer import Writer

_ATOMICS = {"sum": "atomicAdd", "max": "atomicMax", "min": "atomicMin"}
_BOOL_COMBINES = {"sum": "Any", "max": "Any", "prod": "All", "min": "All"}
# Points are sorted this many at a time, which bounds the scratch memory.
_BATCH = 1 << 24


class HalfKernel(Kernel):
    """A scatter that combines its elements as float16. To any other kernel those are mere bits."""


class SortedSchedule(NamedTuple):
    """For each batch: `note`, a stable sort of its keys, `arrange` and `apply`, all on one grid with one `Sizes`."""

    target: int
    """The access that is stored to."""
    value_bytes: int
    batches: tuple[tuple[int, Configuration], ...]
    """The number of points in each, and its call of `note`."""


def scattering_store(kernel: Kernel) -> Store | None:
    stores = (statement for statement in kernel.body if isinstance(statement, Store))
    return next((store for store in stores if store.offset is not None or store.combine is not None), None)


class Scatter:
    headers = ("scatter",)

    def __init__(self, kernel: Kernel, store: Store) -> None:
        self.kernel, self._store = kernel, store
        self._target = kernel.accesses[store.access]
        self._is_atomic = store.combine in _ATOMICS and self._target.dtype in ("int32", "int64", "uint32", "uint64")
        self.entries = ("scatter",) if self._is_atomic else ("note", "arrange", "apply")

    def text(self) -> str:
        out = Writer(self.kernel)
        rows = sizes.nest_field("rows", self.kernel.rows)
        out.structure("Sizes", [*sizes.launch_fields(self.kernel), rows, "i64 start, count;"])
        if self._is_atomic:
            self._write_atomic(out)
        else:
            self._write_sorted(out)
        return out.text

    def _write_point(self, out: Writer) -> None:
        out.line("typedef i64 I;")
        _write_thread_number(out)
        out.apply_offsets()
        out.positions(self.kernel.rows, "rows", "s.start + n")
        for statement in self.kernel.body:
            if statement != self._store:
                out.statement(statement)

    def _write_atomic(self, out: Writer) -> None:
        store, dtype = self._store, TYPES[self._target.dtype]
        assert store.combine is not None
        if store.combine == "sum":
            dtype = dtype.replace("i", "u")  # There is no signed 64-bit addition, and the bits are the same.
        with out.block(f"ENTRY void scatter({out.parameters('const Sizes s')})"):
            self._write_point(out)
            call = f"{_ATOMICS[store.combine]}(({dtype}*)({out.address(store)}), {dtype}(v{store.values[0]}));"
            out.line(f"if ({out.condition(store, None) or 'true'}) {call}")

    def _write_sorted(self, out: Writer) -> None:
        store = self._store
        out.line(f"typedef {element_type(self._target)} Value;", "")
        with out.block(f"ENTRY void note({out.parameters('i64* keys', 'Value* values', 'const Sizes s')})"):
            self._write_point(out)
            key = " + ".join(out.byte_offsets(store)) or "0"
            out.line(f"keys[n] = {out.condition(store, None) or 'true'} ? {key} : NOWHERE;")
            out.line(f"values[n] = {out.element(store)};")
        out.line("")
        inputs, outputs = "const i64* order, const i64* keys, const Value* values", "i64* new_keys, Value* new_values"
        with out.block(f"ENTRY void arrange({inputs}, {outputs}, const Sizes s)"):
            _write_thread_number(out)
            out.line("new_keys[n] = keys[order[n]];", "new_values[n] = values[order[n]];")
        out.line("")
        with out.block("ENTRY void apply(char* target, const i64* keys, const Value* values, const Sizes s)"):
            _write_thread_number(out)
            out.line(
                "if (keys[n] == NOWHERE || (n > 0 && keys[n - 1] == keys[n])) return;",
                f"char* at = target + s.offset{store.access} + keys[n];",
                f"apply_run({self._combination()}(), at, values + n, end_of_run(keys, n, s.count) - n);",
            )

    def _combination(self) -> str:
        combine = self._store.combine
        if combine is None:
            return "Replace"
        if isinstance(self.kernel, HalfKernel):
            return f"OfHalves<{combine.title()}>"
        return _BOOL_COMBINES[combine] if self._target.dtype == "bool" else combine.title()

    def schedule(self, launch: Launch) -> Schedule | SortedSchedule:
        rows = sizes.nest_words(launch, self.kernel.rows, 1, wide=True)
        words, entry = [*sizes.launch_words(launch), *rows], self.entries[0]
        batches = []
        for start in range(0, rows[0], _BATCH):
            count = min(_BATCH, rows[0] - start)
            batches.append(
                (count, Configuration(entry, (ceil_divide(count, BLOCK),), (sizes.structure([*words, start, count]),)))
            )
        if self._is_atomic:
            return Schedule(tuple(call for _, call in batches))
        return SortedSchedule(self._store.access, self._target.itemsize, tuple(batches))


def _write_thread_number(out: Writer) -> None:
    out.line("const int n = blockIdx.x * BLOCK + threadIdx.x;", "if (n >= s.count) return;")
